//! Jobs that stand still, or end.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, TORCH_OLDEST};
use tracer_tests::cgroup::Cgroup;
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::tracer::{pid_list, tracer};

use super::{BLOCKS_IN_BACKWARD, ascend, nccl, on_rank_1, train};
use crate::faults::row::{ALWAYS, Check, Launcher, Line, REMEMBERED, Row};
use crate::faults::score::{self, Fault};
use crate::faults::trial::Moment::{After, Agent, Before, Snapshot};

const STUCK_WORKER: &str = "Faults.is_shard_stuck.value = True";
/// Whatever puts work on a stream can be the call that finds its queue full.
const ENQUEUES: &[&str] = &["cudaLaunch", "cublas", "cudaMem", "cudaEventRecord", "cudaStreamWait", "c10d::"];
const RANK_1_HANGS: Fault = Fault { kind: "hang", culprits: &[1], cause: Some("host"), ..Fault::NONE };

pub fn all() -> Vec<Row> {
    let mut rows: Vec<_> = [stuck_workers(), vec![dead_device()], setup_faults(), hard_to_see(), on_ascend()]
        .into_iter()
        .flatten()
        .map(Row::hangs)
        .collect();
    rows.extend(endings());
    rows
}

fn stuck_workers() -> Vec<Row> {
    const WORKER: Fault =
        Fault { mentions: &["group default_pg", "DataLoader worker", "shard-1), gpu_ddp.py:"], ..RANK_1_HANGS };
    let stuck = |name, launch: Launcher, line: Line, calls: &'static [&'static str]| {
        Row::new(name, launch, line, vec![Check::verdict(WORKER), Check::peers_wait_in(calls)])
    };
    let ddp = || Launch::gpu("ddp", 2);
    vec![
        stuck(
            "hang: a worker is stuck; peers in item()",
            || Launch::gpu("ddp", 4),
            |rank| train(rank, "pass", STUCK_WORKER),
            &["cudaStreamSynchronize"],
        ),
        stuck(
            "hang: a worker is stuck; peers in cpu()",
            ddp,
            |rank| train(rank, "Settings.read = 'cpu'", STUCK_WORKER),
            &["cudaMemcpyAsync"],
        )
        .at(ALWAYS),
        stuck(
            "hang: a worker is stuck; peers spin in a launch",
            ddp,
            |rank| train(rank, "Settings.read = None; double.doubleSpin(1)", STUCK_WORKER),
            ENQUEUES,
        ),
        stuck(
            "hang: a worker is stuck; peers in backward",
            ddp,
            |rank| train(rank, BLOCKS_IN_BACKWARD, STUCK_WORKER),
            &["on pt_autograd"],
        ),
    ]
}

fn dead_device() -> Row {
    Row::new(
        "hang: a device never starts, and PyTorch times its calls",
        || Ok(Launch::gpu_with(TORCH_OLDEST, "ddp", 2)?.env("TORCH_NCCL_ENABLE_TIMING", "1")),
        |rank| train(rank, "step()", "double.doubleStopDevice()"),
        vec![Check::verdict(Fault { cause: Some("device"), ..RANK_1_HANGS })],
    )
    .at(REMEMBERED)
}

/// NCCL is loaded, and has no communicator yet.
fn before_init(ranks: usize) -> Result<Launch> {
    Ok(Launch::nccl(NCCL_NEWEST, ranks)?
        .first_line(&format!("load path={}", assets::nccl(NCCL_NEWEST, Arch::HOST)?.display())))
}

fn setup_faults() -> Vec<Row> {
    const AWAY: Fault = Fault { cause: Some("setup"), ..RANK_1_HANGS };
    const ABSENT: Fault = Fault { culprits: &[], absent: &[1], ..AWAY };
    const JOIN: &str = "dist.all_reduce(token, group=evaluation)";
    // Only the first of PyTorch's NCCL backends makes a communicator lazily.
    let subgroups = || Launch::gpu_with(TORCH_OLDEST, "subgroups", 2);
    let init = |rank| on_rank_1(rank, "sleep ms=999000", "init");
    let row = |name, launch: Launcher, line: Line, fault| Row::new(name, launch, line, vec![Check::verdict(fault)]);
    vec![
        row("setup: a rank never joins a lazy subgroup", subgroups, |rank| on_rank_1(rank, "stay_away()", JOIN), AWAY)
            .at(ALWAYS),
        row("setup: a rank goes on past a lazy subgroup", subgroups, |rank| on_rank_1(rank, "step()", JOIN), AWAY),
        row(
            "setup: a rank never joins a lazy connect",
            subgroups,
            |rank| on_rank_1(rank, "stay_away()", "dist.batch_isend_irecv([dist.P2POp(dist.isend, token, 1)])"),
            AWAY,
        ),
        row(
            "setup: a rank never makes an eager subgroup",
            || Launch::gpu("subgroups", 2),
            |rank| on_rank_1(rank, "stay_away()", "dist.new_group([0, 1])"),
            AWAY,
        ),
        row("setup: a rank never comes to init", || before_init(3), init, AWAY).quick(),
        row("setup: a rank never comes to init, and is not recorded", || before_init(3), init, ABSENT)
            .of_ranks(&[0, 2]),
        row(
            "setup: a rank never comes to the store",
            || Launch::ddp(3),
            |rank| on_rank_1(rank, "pass", "rejoin()"),
            ABSENT,
        )
        .of_ranks(&[0, 2]),
        row(
            "setup: a node never comes to the rendezvous",
            Launch::lone_torchrun,
            |_| String::new(),
            Fault { absent: &[2, 3], ..ABSENT },
        )
        .at(&[Before, After, Snapshot])
        .lasting(8),
    ]
}

fn hard_to_see() -> Vec<Row> {
    const STEP: &str = "allreduce; sync";
    const STUCK: &str = "open path=FIFO";
    let row = |name, line: Line| Row::new(name, nccl::<3>, line, vec![Check::not_wrong(RANK_1_HANGS)]);
    let stuck = |rank| format!("{STEP}; {}; {STEP}", on_rank_1(rank, STUCK, ""));
    vec![
        Row::new(
            "hang: one of a process's four threads stops",
            || before_init(1),
            |_| String::new(),
            vec![
                Check::verdict(Fault { culprits: &[2], mentions: &["in openat(", "thread "], ..RANK_1_HANGS }),
                Check::new("four ranks", |report, _| score::has_no_absent_ranks(report)),
            ],
        )
        .starting_with(four_threads)
        .at(ALWAYS)
        .quick(),
        row("hang: after an earlier long pause", |rank| {
            format!("{STEP}; sleep ms=2500; {STEP}; {}; {STEP}", on_rank_1(rank, STUCK, ""))
        })
        .lasting(5),
        row("hang: the culprit is busy elsewhere", |rank| {
            format!("{STEP}; {}; {STEP}", on_rank_1(rank, "spin ms=999000", ""))
        }),
        row("hang: the look is short", stuck).recorded_by(|job, folder| snapshot(job, folder, "--interval=100ms")),
        Row {
            checks: vec![Check::verdict(Fault { kind: "hang", absent: &[1, 2], ..Fault::NONE })],
            ..row("hang: one rank is recorded", stuck).of_ranks(&[0])
        },
        Row {
            checks: vec![Check::verdict(Fault { kind: "hang", mentions: &["frozen"], ..Fault::NONE })],
            ..row("hang: the cgroup is frozen", |_| format!("repeat; sleep ms=5; {STEP}"))
        }
        .recorded_by(|job, folder| {
            let _frozen = Cgroup::frozen(&job.pids())?;
            snapshot(job, folder, "--interval=1s")
        })
        .quick(),
    ]
}

fn four_threads(job: &mut Job) -> Result<()> {
    job.send(0, "init_all devices=4")?;
    for device in 0..4 {
        let step = format!("allreduce comm=d{device} stream=d{device}; sync stream=d{device}");
        let detour =
            if device == 2 { format!("open path={}", job.dir().join("fifo").display()) } else { String::new() };
        job.send(0, &format!("spawn; {step}; {step}; {detour}; {step}"))?;
    }
    Ok(())
}

fn snapshot(job: &mut Job, folder: &Path, option: &str) -> Result<Vec<PathBuf>> {
    let path = folder.join("snapshot.trec");
    sleep(Duration::from_millis(500));
    tracer(["snapshot", option, "--pid", &pid_list(&job.pids()), "-o"]).arg(&path).read()?;
    Ok(vec![path])
}

fn on_ascend() -> Vec<Row> {
    let row = |name, line: Line, calls: &'static [&'static str]| {
        Row::new(name, ascend, line, vec![Check::verdict(RANK_1_HANGS), Check::peers_wait_in(calls)]).at(ALWAYS)
    };
    vec![
        row(
            "hang: ranks wait in the task queue",
            |rank| format!("train(); {}", on_rank_1(rank, "stay_away()", "train()")),
            &["on acl_thread"],
        )
        .quick(),
        row(
            "hang: ranks wait in a graph update",
            |rank| format!("update_graph(); {}", on_rank_1(rank, "stay_away()", "update_graph()")),
            &["TaskUpdate", "libascendcl"],
        ),
    ]
}

fn endings() -> Vec<Row> {
    const KILLED: Fault = Fault { kind: "exit", culprits: &[1], mentions: &["SIGKILL"], ..Fault::NONE };
    let over_sockets = || Ok(nccl::<2>()?.env("NCCL_SHM_DISABLE", "1"));
    let cut =
        |rank| format!("allreduce count=1048576; sleep ms=300; {}; await_error; sync", on_rank_1(rank, "cut", ""));
    vec![
        Row::new(
            "exit: a rank is killed",
            || Launch::gpu("ddp", 2),
            |rank| train(rank, "repeat(step, 5)", "os.kill(os.getpid(), script.signal.SIGKILL)"),
            vec![Check::verdict(KILLED)],
        )
        .at(&[Before, Agent])
        .lasting(5)
        .quick(),
        Row::new(
            "exit: a rank ends early, in good order",
            nccl::<3>,
            |rank| format!("allreduce; sync; {}", on_rank_1(rank, "exit", "allreduce; sync")),
            vec![Check::verdict(Fault { mentions: &["status 0"], ..KILLED })],
        )
        .at(&[Before]),
        Row::new(
            "exit: a rank fails, and its peers fail in turn",
            || Launch::ddp(3),
            |rank| format!("step(); {}", on_rank_1(rank, "time.sleep(0.3); os._exit(1)", "step()")),
            vec![Check::verdict(Fault { mentions: &["status 1"], ..KILLED })],
        )
        .at(&[Before]),
        Row::new(
            "error: the network fails",
            over_sockets,
            cut,
            vec![Check::new("witnesses", |report, _| score::has_only_witnesses(report))],
        )
        .hangs()
        .at(ALWAYS)
        .quick(),
    ]
}
