//! Real gdb on a traced job, with its breakpoint on the very instruction that has a probe.

use std::process::Command;

use anyhow::Result;
use tracer_tests::assets::system;
use tracer_tests::job::{Job, Launch};
use tracer_tests::process::{Process, Signal, wait_for};
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, backends, keepers};

use crate::capture::{functions, is_probed, sum};

const ROUNDS: usize = 20;
const WORK: &str = "repeat times=3; call";

struct Gdb {
    process: Process,
    orders: usize,
}

impl Gdb {
    /// Attaches, sets the breakpoint and lets the job run, which is when gdb saves the byte that is under it.
    fn attach(job: &Job) -> Result<Self> {
        let mut command = Command::new("gdb");
        command.args(["--nx", "--quiet", "--readnever", "-iex=set auto-solib-add off", "-iex=set prompt"]);
        let mut gdb = Self { process: Process::spawn(command.arg(format!("--pid={}", job.pids()[0])))?, orders: 0 };
        for order in ["break *leaf_push", "ignore 1 1000000", "continue &"] {
            gdb.order(order)?;
        }
        Ok(gdb)
    }

    fn order(&mut self, order: &str) -> Result<()> {
        self.orders += 1;
        self.process.say(&format!("{order}\necho \\ndone {}\\n", self.orders))?;
        self.process.wait_for_line(&format!("done {}", self.orders)).map(drop)
    }

    /// It writes the saved byte back as it goes.
    fn leave(mut self) -> Result<()> {
        self.order("interrupt")?;
        self.process.wait_for_line("Program received signal SIGINT")?;
        self.order("detach")?;
        self.process.wait().map(drop)
    }
}

/// Plays an order of coming and leaving again and again on one job, and holds its results against an untouched one's.
fn survives(play: impl Fn(&mut Job, &dyn Fn() -> Result<Capture>) -> Result<()>) -> Result<()> {
    system(&["gdb"])?;
    let mut job = Launch::functions(1)?.start()?;
    let mut plain = Launch::functions(1)?.start()?;
    let pids = job.pids();
    let backends = backends();
    for round in 0..ROUNDS {
        let backend = backends[round % backends.len()];
        play(&mut job, &|| Capture::start(functions(&pids, &["leaf_push"]).env("TRACER_ATTACH", backend)))?;
        job.run(WORK)?;
        wait_for("the keeper to go", || Ok((keepers(pids[0])? == 0).then_some(())))?;
        job.run(WORK)?;
    }
    // Each round has done the work twice itself.
    plain.run(&format!("repeat times={}; {WORK}", 4 * ROUNDS))?;
    assert_eq!(sum(&mut job)?, sum(&mut plain)?);
    // A keeper's links close a moment after it has left the list of processes.
    wait_for("the job's own code to be back", || Ok((!has_trap(&job)?).then_some(())))
}

fn has_trap(job: &Job) -> Result<bool> {
    is_probed(job.pids()[0], &tracer_tests::job::functions().build()?, &["--probes=none", "--function=leaf_push"])
}

/// The trace has these calls and no more, and shows why.
fn assert_recorded(trace: &Trace, calls: usize) {
    assert_eq!(trace.named("leaf_push").len(), calls);
    assert!(trace.tracer.gaps.iter().any(|gap| gap["cause"] == "debugger"), "{:?}", trace.tracer.gaps);
    assert!(trace.tracer.warnings.iter().any(|warning| warning.contains("has a debugger")));
}

fn wait_for_probes(job: &Job) -> Result<()> {
    crate::capture::wait_until_probed(&job.pids(), &tracer_tests::job::functions().build()?, &["--function=leaf_push"])
}

#[test]
fn gdb_comes_second_and_leaves_last() -> Result<()> {
    survives(|job, start| {
        let mut capture = start()?;
        job.run(WORK)?;
        let gdb = Gdb::attach(job)?;
        capture.process.wait_for_line("warning: process")?;
        job.run(WORK)?;
        assert_recorded(&capture.stop()?, 3);
        gdb.leave()
    })
}

#[test]
fn gdb_comes_second_and_leaves_first() -> Result<()> {
    survives(|job, start| {
        let mut capture = start()?;
        let gdb = Gdb::attach(job)?;
        capture.process.wait_for_line("warning: process")?;
        job.run(WORK)?;
        gdb.leave()?;
        wait_for("the keeper to go", || Ok((keepers(job.pids()[0])? == 0).then_some(())))?;
        wait_for_probes(job)?;
        job.run(WORK)?;
        assert_recorded(&capture.stop()?, 3);
        Ok(())
    })
}

#[test]
fn gdb_comes_first_and_leaves_last() -> Result<()> {
    survives(|job, start| {
        let mut gdb = Gdb::attach(job)?;
        let mut capture = start()?;
        job.run(WORK)?;
        assert_recorded(&capture.stop()?, 0);
        job.run(WORK)?;
        gdb.order("info breakpoints")?;
        assert!(gdb.process.stdout().contains("already hit 6 times"), "{}", gdb.process.describe());
        gdb.leave()
    })
}

#[test]
fn gdb_comes_first_and_leaves_first() -> Result<()> {
    survives(|job, start| {
        let gdb = Gdb::attach(job)?;
        let mut capture = start()?;
        job.run(WORK)?;
        gdb.leave()?;
        wait_for_probes(job)?;
        job.run(WORK)?;
        assert_recorded(&capture.stop()?, 3);
        Ok(())
    })
}

#[test]
fn gdb_saves_a_probes_breakpoint_before_the_tracer_can_lift_it() -> Result<()> {
    survives(|job, start| {
        let mut capture = start()?;
        capture.process.signal(Signal::STOP)?;
        let gdb = Gdb::attach(job)?;
        job.run(WORK)?;
        capture.process.signal(Signal::CONT)?;
        capture.interrupt()?;
        assert!(
            capture.process.stderr().contains("may have saved a probe's breakpoint"),
            "{}",
            capture.process.describe()
        );
        job.run(WORK)?;
        gdb.leave()
    })
}
