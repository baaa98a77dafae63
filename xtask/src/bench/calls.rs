//! The time that probes add to a call: the tracer's, empty programs on the same sites, and bpftrace's.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, TORCH_NPU, UCC_NEWEST, system};
use tracer_tests::job::{Job, Launch, functions};
use tracer_tests::process::{Process, Signal};
use tracer_tests::tracer::{Capture, attach, json, tracer};

use super::measure::{best_turn, events};
use super::table::Table;

const ROUNDS: usize = 9;
const RUNS: usize = 3;

struct Subject<'a> {
    name: &'a str,
    /// Chooses its probes.
    option: &'a str,
    /// A `repeat` of `calls` calls.
    line: &'a str,
    calls: f64,
    /// How many of those one turn of the loop makes.
    per_turn: f64,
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
        line: "log on=0; repeat times=5000; allreduce count=1",
        calls: 5e3,
        per_turn: 1.0,
        traps: 4,
        peer,
    };
    compare(table, &mut Launch::nccl(NCCL_NEWEST, 2)?.start()?, &subject)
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
        line: "log on=0; repeat times=20000; allreduce count=1",
        peer,
        calls: 2e4,
        per_turn: 1.0,
    };
    compare(table, &mut Launch::ucc(UCC_NEWEST, 1)?.start()?, &subject)
}

pub fn function(table: &mut Table) -> Result<()> {
    let program = functions().build()?;
    for form in ["endbr", "sub"] {
        let function = format!("leaf_{form}");
        let peer = ["uprobe", "uretprobe"].map(|kind| (probe(kind, &program, &function), fields("0"))).into();
        let (name, option, line) = (
            format!("--function on `{form}`"),
            format!("--function={function}"),
            format!("repeat times=20000; call form={form}"),
        );
        compare(
            table,
            &mut Launch::functions(1)?.start()?,
            &Subject { name: &name, option: &option, line: &line, peer, calls: 2e4, per_turn: 1.0, traps: 2 },
        )?;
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
        line: "repeat(step, 1000); drain()",
        calls: 3e3,
        per_turn: 3.0,
        traps: 5,
        peer,
    };
    compare(table, &mut Launch::npu()?.start()?, &subject)
}

fn compare(table: &mut Table, job: &mut Job, subject: &Subject) -> Result<()> {
    system(&["bpftrace"])?;
    let (pid, mut rounds, mut hits) = (job.pids()[0], [[0.0; 3]; ROUNDS], 0.0);
    let time = |job: &mut Job| best_turn(job, RUNS, subject.line).map(|turn| turn.cpu_ns / subject.per_turn);
    // The machine's speed drifts, so each round is compared only with itself.
    for added in &mut rounds {
        let alone = time(job)?;
        for (which, empty) in [(0, Some(("TRACER_LAB_EMPTY", "1"))), (1, None)] {
            let mut capture = Capture::start(
                attach(&[pid]).args([subject.option, "--max-overhead=100%", "-o", "x.trec"]).envs(empty),
            )?;
            // Its first look at the job is over by then.
            std::thread::sleep(std::time::Duration::from_millis(700));
            added[which] = time(job)? - alone;
            capture.interrupt()?;
            hits = events(&capture)?.0 / subject.calls / RUNS as f64;
        }
        let mut peer = bpftrace(pid, &subject.peer)?;
        added[2] = time(job)? - alone;
        peer.signal(Signal::INT)?;
        peer.wait()?;
    }
    let middle = |of: &dyn Fn(&[f64; 3]) -> f64| {
        let mut values = rounds.each_ref().map(of);
        values.sort_by(f64::total_cmp);
        (values[ROUNDS / 2], format!("the middle half is {:.2} to {:.2}", values[ROUNDS / 4], values[ROUNDS * 3 / 4]))
    };
    let ([empty, own, peer], name) = ([0, 1, 2].map(|which| middle(&|added| added[which]).0), subject.name);
    table.row(format!("{name}: empty programs"), empty, "ns");
    table
        .row(format!("{name}: tracer"), own, "ns")
        .note(format!("{} traps a call, as for the empty programs; {hits:.0} recorded", subject.traps));
    table.row(format!("{name}: bpftrace"), peer, "ns").note(format!("{} probes", subject.peer.len()));
    for (other, which, target) in [("empty", 0, 1.3), ("bpftrace", 2, 0.333)] {
        let (ratio, spread) = middle(&|added| added[1] / added[which]);
        table.row(format!("{name}: against {other}"), ratio, "times").at_most(target).note(spread);
    }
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
        anyhow::ensure!(process.status()?.is_none(), "{}", process.describe());
        Ok(process.stdout().contains("Ready").then_some(()))
    })?;
    Ok(process)
}
