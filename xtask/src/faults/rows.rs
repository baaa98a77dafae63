//! The faults, each with the job that it is planted in and what `tracer` must say. The lines are Python, which
//! `tests/workloads/script.py` runs among a workload's own names.

use anyhow::Result;
use serde_json::Value;
use tracer_tests::job::Launch;

use super::score::{self, Fault, Score};
use super::trial::Moment::{self, After, Before, Snapshot};
use super::trial::Truth;

const ALWAYS: &[Moment] = &[Before, After, Snapshot];

/// What becomes of the job, which decides when `tracer` can come to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Course {
    Healthy,
    Slows,
    Hangs,
    Ends,
}

impl Course {
    pub fn moments(self) -> &'static [Moment] {
        match self {
            Self::Healthy | Self::Hangs => ALWAYS,
            Self::Slows => &[Before, After],
            Self::Ends => &[Before],
        }
    }
}

pub struct Row {
    pub name: &'static str,
    pub course: Course,
    pub launch: fn() -> Result<Launch>,
    /// What a rank runs from the first attach on.
    pub line: fn(usize) -> String,
    /// How long an attach lasts.
    pub seconds: u64,
    pub checks: Vec<Check>,
}

impl Row {
    pub fn is_wholly_open(&self) -> bool {
        self.checks.iter().all(|check| self.course.moments().iter().all(|moment| check.open.contains(moment)))
    }
}

type Scorer = dyn Fn(&Value, &Truth, Moment) -> Score;

pub struct Check {
    pub name: &'static str,
    pub score: Box<Scorer>,
    /// The moments at which it is known not to be right yet, or not every time.
    pub open: &'static [Moment],
}

impl Check {
    fn new(name: &'static str, score: impl Fn(&Value, &Truth) -> Score + 'static) -> Self {
        Self { name, score: Box::new(move |report, truth, _| score(report, truth)), open: &[] }
    }

    fn open(self, open: &'static [Moment]) -> Self {
        Self { open, ..self }
    }
}

fn healthy() -> Check {
    Check { name: "no finding", score: Box::new(score::healthy), open: &[] }
}

fn verdict(fault: Fault) -> Check {
    Check::new("verdict", move |report, truth| {
        score::names(report, truth, fault).and(|| score::only_true_ranks(report, truth))
    })
}

fn peers_wait_in(calls: &'static [&'static str]) -> Check {
    Check::new("peers wait", move |report, truth| score::peers_wait_in(report, truth, 1, calls))
}

fn waits_are_measured() -> Check {
    Check::new("waits measured", |report, truth| score::waits_are_measured(report, truth, 1))
}

fn late_by_the_true_time() -> Check {
    let fault = Fault { kind: "straggler", culprits: &[1], ..Fault::default() };
    Check::new("verdict", move |report, truth| {
        score::names(report, truth, fault).and(|| score::delay_and_cost(report, truth))
    })
}

/// `settings` on every rank, `fault` on rank 1 alone, and then steps without end.
fn train(rank: usize, settings: &str, fault: &str) -> String {
    format!("{settings}; {}; repeat(step)", if rank == 1 { fault } else { "pass" })
}

const NEVER_WAITS: &str = "Settings.read = None";
const STUCK_WORKER: &str = "Faults.is_shard_stuck.value = True";
const LATE_LOADER: &str = "Faults.seconds_a_batch.value = 0.2";
const BLOCKS_IN_BACKWARD: &str = "Settings.read = None; Faults.launches_in_backward = 1500";
/// Whatever puts work on a stream can be the call that finds its queue full.
const ENQUEUES: &[&str] = &["cudaLaunch", "cublas", "cudaMem", "cudaEventRecord", "cudaStreamWait", "c10d::"];

pub fn all() -> Vec<Row> {
    [healthy_jobs(), stuck_workers(), late_ranks(), setup_faults(), disagreements()].into_iter().flatten().collect()
}

fn healthy_jobs() -> Vec<Row> {
    let plain = |name, launch| Row {
        name,
        course: Course::Healthy,
        launch,
        line: |_| "repeat(step)".into(),
        seconds: 3,
        checks: vec![healthy()],
    };
    vec![
        plain("healthy DDP", || Launch::gpu("ddp", 2)),
        plain("healthy FSDP2", || Launch::gpu("fsdp", 2)),
        plain("healthy pipeline", || Launch::gpu("pipeline", 4)),
        plain("healthy subgroups", || Launch::gpu("subgroups", 4)),
        Row {
            // The device takes 56 ms over the forward pass.
            line: |rank| train(rank, "Settings.rows = 65536", "Faults.seconds_before_backward = 0.03"),
            seconds: 4,
            checks: vec![healthy().open(ALWAYS)],
            ..plain("31 a host is late, yet ahead of its GPU", || Launch::gpu("ddp", 2))
        },
        Row {
            line: |rank| train(rank, NEVER_WAITS, "pass"),
            // The first steps after a wait for the device are short, until the queue has filled again.
            seconds: 4,
            checks: vec![healthy().open(&[Before, After])],
            ..plain("32 the hosts never wait", || Launch::gpu("ddp", 2))
        },
        Row {
            checks: vec![Check::new("nothing invented", score::plain_mpi)],
            line: |_| "repeat(step, 10 ** 9)".into(),
            seconds: 2,
            ..plain("46 mpi4py, with UCC mapped and unused", || Launch::mpi4py(3))
        },
    ]
}

fn stuck_workers() -> Vec<Row> {
    const WORKER: Fault = Fault {
        kind: "hang",
        culprits: &[1],
        cause: None,
        mentions: &["group default_pg", "DataLoader worker", "shard-1), gpu_ddp.py:"],
    };
    let stuck = |name, launch, line, calls| Row {
        name,
        course: Course::Hangs,
        launch,
        line,
        seconds: 4,
        checks: vec![verdict(WORKER), peers_wait_in(calls)],
    };
    vec![
        stuck(
            "28 a worker is stuck; peers in item()",
            || Launch::gpu("ddp", 4),
            |rank| train(rank, "pass", STUCK_WORKER),
            &["cudaStreamSynchronize"],
        ),
        stuck(
            "28 a worker is stuck; peers in cpu()",
            || Launch::gpu("ddp", 2),
            |rank| train(rank, "Settings.read = 'cpu'", STUCK_WORKER),
            &["cudaMemcpyAsync"],
        ),
        stuck(
            "28 a worker is stuck; peers spin in a launch",
            || Launch::gpu("ddp", 2),
            |rank| train(rank, "Settings.read = None; double.doubleSpin(1)", STUCK_WORKER),
            ENQUEUES,
        ),
        stuck(
            "30 a worker is stuck; peers in backward",
            || Launch::gpu("ddp", 2),
            |rank| train(rank, BLOCKS_IN_BACKWARD, STUCK_WORKER),
            &["on pt_autograd"],
        ),
    ]
}

fn late_ranks() -> Vec<Row> {
    let late = |name, launch, line| Row {
        name,
        course: Course::Slows,
        launch,
        line,
        seconds: 7,
        checks: vec![late_by_the_true_time().open(ALWAYS), waits_are_measured()],
    };
    vec![
        late(
            "29 a loader is late; peers in cpu()",
            || Launch::gpu("ddp", 4),
            |rank| train(rank, "Settings.read = 'cpu'", LATE_LOADER),
        ),
        late(
            "29 a loader is late; peers never wait",
            || Launch::gpu("ddp", 2),
            |rank| train(rank, NEVER_WAITS, LATE_LOADER),
        ),
        late(
            "30 a loader is late; peers spin in backward",
            || Launch::gpu("ddp", 2),
            |rank| train(rank, &format!("{BLOCKS_IN_BACKWARD}; double.doubleSpin(1)"), LATE_LOADER),
        ),
    ]
}

fn setup_faults() -> Vec<Row> {
    const ABSENT: Fault = Fault { kind: "hang", culprits: &[1], cause: Some("setup"), mentions: &[] };
    let absent = |name, line| Row {
        name,
        course: Course::Hangs,
        launch: || Launch::gpu("subgroups", 2),
        line,
        seconds: 4,
        checks: vec![verdict(ABSENT).open(ALWAYS)],
    };
    vec![
        absent("33 a rank never joins a lazy subgroup", |rank| {
            ["dist.all_reduce(token, group=evaluation)", "stay_away()"][rank].into()
        }),
        absent("33 a rank never joins a lazy connect", |rank| {
            let send = "dist.batch_isend_irecv([dist.P2POp(dist.isend, token, 1)])";
            [send, "stay_away()"][rank].into()
        }),
    ]
}

fn disagreements() -> Vec<Row> {
    vec![
        Row {
            name: "34 a rank skips a collective",
            course: Course::Hangs,
            launch: || Launch::gpu("ddp", 4),
            line: |rank| train(rank, NEVER_WAITS, "Faults.skips_metrics = True"),
            seconds: 4,
            checks: vec![verdict(Fault { kind: "mismatch", culprits: &[1], ..Fault::default() }).open(ALWAYS)],
        },
        Row {
            name: "35 two ranks both receive",
            course: Course::Hangs,
            launch: || Launch::gpu("pipeline", 2),
            line: |rank| format!("step(); receive({}); read_back(norm)", 1 - rank),
            seconds: 4,
            checks: vec![
                verdict(Fault { kind: "mismatch", cause: Some("deadlock"), culprits: &[], mentions: &["recv"] })
                    .open(ALWAYS),
            ],
        },
        Row {
            name: "35 matched transfers never end",
            course: Course::Hangs,
            launch: || Launch::gpu("pipeline", 2),
            line: |rank| format!("step(); double.doubleStopDevice(); exchange(norm, {}); read_back(norm)", 1 - rank),
            seconds: 4,
            checks: vec![verdict(Fault { kind: "hang", ..Fault::default() })],
        },
        Row {
            name: "36 a rank is killed",
            course: Course::Ends,
            launch: || Launch::gpu("ddp", 2),
            line: |rank| train(rank, "repeat(step, 5)", "os.kill(os.getpid(), signal.SIGKILL)"),
            seconds: 5,
            checks: vec![
                verdict(Fault { kind: "exit", culprits: &[1], cause: None, mentions: &["SIGKILL"] }).open(ALWAYS),
            ],
        },
    ]
}
