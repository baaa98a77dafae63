//! The time that probes add to a call: the tracer's, empty programs on the same sites, and bpftrace's.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, TORCH_NPU, UCC_NEWEST, system};
use tracer_tests::job::{Job, Launch, functions};
use tracer_tests::process::{Process, Signal};
use tracer_tests::tracer::{Capture, attach, json, tracer};

use super::measure::{Spread, best_turn, events, median};
use super::table::Table;

const ROUNDS: usize = 9;
const RUNS: usize = 3;
const BURSTS: usize = 51;
/// They fit into the queue of a stream.
const CALLS_A_BURST: usize = 150;

struct Subject<'a> {
    name: &'a str,
    /// Chooses its probes.
    option: &'a str,
    /// Gives the nanoseconds of CPU time that a call takes.
    time: &'a dyn Fn(&mut Job) -> Result<f64>,
    /// How many calls the first rank makes for that.
    calls: usize,
    /// Some hits are dropped in the kernel, so the recording does not show all.
    traps: u8,
    /// For bpftrace: each probe, and what it prints after the time and the thread.
    peer: Vec<(String, Vec<String>)>,
}

fn fields(list: &str) -> Vec<String> {
    list.split(';').map(String::from).collect()
}

fn derived(file: &Path) -> Result<Value> {
    Ok(json(tracer(["probes", "--file"]).arg(file))?["groups"][0]["derived"].take())
}

fn probe(kind: &str, file: &Path, function: &str) -> String {
    format!("{kind}:{}:{function}", file.display())
}

/// One rank by itself launches no kernel, so there are two.
pub fn nccl(table: &mut Table) -> Result<()> {
    const LAUNCH: &str = "_Z16ncclLaunchKernelP8ncclCommP14ncclKernelPlan";
    let nccl = assets::nccl(NCCL_NEWEST, Arch::HOST)?;
    let at = derived(&nccl)?;
    let inside = [("64", "commHash"), ("32", "rank"), ("32", "nRanks"), ("64", "seqNumber")]
        .map(|(bits, name)| format!(";*(uint{bits}*)(arg5+{})", at[name]));
    let peer = vec![
        (probe("uprobe", &nccl, "ncclAllReduce"), fields(&format!("arg2;arg3;arg4;arg5;sarg0{}", inside.concat()))),
        (probe("uretprobe", &nccl, "ncclAllReduce"), fields("retval")),
        (probe("uprobe", &nccl, LAUNCH), fields(&format!("arg0;*(uint8*)(arg1+{})", at["persistent"]))),
        (probe("uretprobe", &nccl, LAUNCH), fields("retval")),
    ];
    let subject = Subject {
        name: "a launching ncclAllReduce",
        option: "--probes=nccl",
        time: &ahead_of_the_device,
        calls: BURSTS * CALLS_A_BURST,
        traps: 4,
        peer,
    };
    compare(table, &mut Launch::nccl(NCCL_NEWEST, 2)?.start()?, &subject)
}

/// The first rank makes each burst before its peer does, so its device waits meanwhile, as that of a host which runs
/// ahead does. The double's threads would otherwise take turns with it on the cores, and be counted too.
fn ahead_of_the_device(job: &mut Job) -> Result<f64> {
    let burst = format!("log on=0; repeat times={CALLS_A_BURST}; allreduce count=1");
    median(BURSTS, || {
        job.send(0, &burst)?;
        let timing = job.wait(0)?;
        job.send(1, &burst)?;
        job.run("sync")?;
        Ok(timing.cpu_ns as f64 / CALLS_A_BURST as f64)
    })
}

pub fn ucc(table: &mut Table) -> Result<()> {
    let ucc = assets::ucc(UCC_NEWEST)?.join("lib/libucc.so.1").canonicalize()?;
    let at = derived(&ucc)?;
    let in_team = ["team.id", "team.rank", "team.size"]
        .map(|name| format!(";*(uint32*)(*(uint64*)(arg0+{})+{})", at["task.team"], at[name]));
    let arguments = [0, 8, 24, 32, 64, 72, 96].map(|offset| format!(";*(uint64*)(arg0+{}+{offset})", at["task.args"]));
    let peer = vec![
        (
            probe("uprobe", &ucc, "ucc_collective_post"),
            fields(&format!("arg0;*(uint32*)(arg0+{}){}{}", at["task.seq_num"], in_team.concat(), arguments.concat())),
        ),
        (probe("uprobe", &ucc, "ucc_event_manager_notify"), fields("arg0;arg1;*(int32*)arg0")),
        (probe("uprobe", &ucc, "ucc_collective_finalize"), fields("arg0;*(int32*)arg0")),
    ];
    let subject = Subject {
        name: "UCC allreduce",
        traps: 3,
        option: "--probes=ucc",
        time: &|job| Ok(best_turn(job, RUNS, "log on=0; repeat times=20000; allreduce count=1")?.cpu_ns),
        peer,
        calls: RUNS * 20_000,
    };
    compare(table, &mut Launch::ucc(UCC_NEWEST, 1)?.start()?, &subject)
}

pub fn function(table: &mut Table) -> Result<()> {
    let program = functions().build()?;
    for form in ["endbr", "sub"] {
        let function = format!("leaf_{form}");
        let peer = ["uprobe", "uretprobe"].map(|kind| (probe(kind, &program, &function), fields("0"))).into();
        let line = format!("repeat times=20000; call form={form}");
        let subject = Subject {
            name: &format!("--function on `{form}`"),
            option: &format!("--function={function}"),
            time: &|job| Ok(best_turn(job, RUNS, &line)?.cpu_ns),
            calls: RUNS * 20_000,
            traps: 2,
            peer,
        };
        compare(table, &mut Launch::functions(1)?.start()?, &subject)?;
    }
    Ok(())
}

/// The time is that of the operator's own thread, so that of the worker's hits is left out of all three.
pub fn queue(table: &mut Table) -> Result<()> {
    let library = assets::wheel("torch-npu", TORCH_NPU, Arch::HOST)?.join("torch_npu/lib/libtorch_npu.so");
    let at = derived(&library)?;
    let probe = |name: &str| Some(format!("uprobe:{}:{:#x}", library.display(), at[name].as_u64()?));
    let peer = vec![
        (probe("MarkStr").context("no mark")?, fields("arg0;arg2;*(uint64*)*(uint64*)arg1")),
        (probe("MarkSlot").context("no mark")?, fields("arg0")),
    ];
    let subject = Subject {
        name: "queued operator",
        option: "--probes=queue",
        // A step has three operators.
        time: &|job| Ok(best_turn(job, RUNS, "repeat(step, 1000); drain()")?.cpu_ns / 3.0),
        calls: RUNS * 3000,
        traps: 5,
        peer,
    };
    compare(table, &mut Launch::npu()?.start()?, &subject)
}

/// The nanoseconds that each adds to a call. The machine's speed drifts, so a round is compared only with itself.
struct Round {
    empty: f64,
    tracer: f64,
    bpftrace: f64,
    recorded_hits: f64,
}

fn round(job: &mut Job, subject: &Subject) -> Result<Round> {
    let pid = job.pids()[0];
    let alone = (subject.time)(job)?;
    let mut traced = |variable: Option<(&str, &str)>| -> Result<(f64, Capture)> {
        let options = [subject.option, "--max-overhead=100%", "-o", "x.trec"];
        let mut capture = Capture::start(attach(&[pid]).args(options).envs(variable))?;
        // Its first look at the job is over by then.
        std::thread::sleep(std::time::Duration::from_millis(700));
        let added = (subject.time)(job)? - alone;
        capture.interrupt()?;
        Ok((added, capture))
    };
    let (empty, _) = traced(Some(("TRACER_LAB_EMPTY", "1")))?;
    let (tracer, capture) = traced(None)?;
    let recorded_hits = events(&capture)?.0 / subject.calls as f64;
    ensure!(recorded_hits >= 1.0, "only {recorded_hits:.2} hits a call were recorded");

    let mut peer = bpftrace(pid, &subject.peer)?;
    let bpftrace = (subject.time)(job)? - alone;
    peer.signal(Signal::INT)?;
    peer.wait()?;
    Ok(Round { empty, tracer, bpftrace, recorded_hits })
}

fn compare(table: &mut Table, job: &mut Job, subject: &Subject) -> Result<()> {
    system(&["bpftrace"])?;
    let rounds = (0..ROUNDS).map(|_| round(job, subject)).collect::<Result<Vec<_>>>()?;
    let over_rounds = |figure: fn(&Round) -> f64| Spread::of(rounds.iter().map(figure));
    let name = subject.name;
    let hits = over_rounds(|round| round.recorded_hits).median;
    table.row(format!("{name}: empty programs"), over_rounds(|round| round.empty).median, "ns");
    table
        .row(format!("{name}: tracer"), over_rounds(|round| round.tracer).median, "ns")
        .note(format!("{} traps a call, as for the empty programs; {hits:.0} recorded", subject.traps));
    table
        .row(format!("{name}: bpftrace"), over_rounds(|round| round.bpftrace).median, "ns")
        .note(format!("{} probes", subject.peer.len()));
    let ratio = over_rounds(|round| round.tracer / round.empty);
    table.row(format!("{name}: against empty"), ratio.median, "times").at_most(1.3).note(ratio.note());
    let ratio = over_rounds(|round| round.tracer / round.bpftrace);
    table.row(format!("{name}: against bpftrace"), ratio.median, "times").at_most(0.333).note(ratio.note());
    Ok(())
}

/// Its probes go on a file and not on a process, and each file here is the test cache's own copy.
fn bpftrace(pid: u32, probes: &[(String, Vec<String>)]) -> Result<Process> {
    let clause = |(probe, fields): &(String, Vec<String>)| {
        // It takes seven values to a call.
        let values: Vec<_> = ["nsecs", "tid"].into_iter().chain(fields.iter().map(String::as_str)).collect();
        let prints: String = values
            .chunks(7)
            .map(|it| format!("printf(\"{}\\n\", {});", "%lu ".repeat(it.len()), it.join(", ")))
            .collect();
        format!("{probe} /pid == {pid}/ {{ {prints} }}\n")
    };
    let script = probes.iter().map(clause).collect::<String>()
        + "interval:ms:500 { if (@said == 0) { @said = 1; printf(\"Ready\\n\"); } }";
    let mut process = Process::spawn(
        Command::new("bpftrace").args(["--unsafe", "-B", "line", "-e", &script]).env("BPFTRACE_PERF_RB_PAGES", "4096"),
    )?;
    tracer_tests::process::wait_for("bpftrace", || {
        ensure!(process.status()?.is_none(), "{}", process.describe());
        Ok(process.stdout().contains("Ready").then_some(()))
    })?;
    Ok(process)
}
