//! Jobs whose file system has stalled, or whose memory lock is held. `tracer` must say so, judge the rest, and end.

use std::fs;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::agent::Agent;
use tracer_tests::assets::{self, Arch, NCCL_NEWEST};
use tracer_tests::command::CommandExt;
use tracer_tests::fuse::Mount;
use tracer_tests::job::{Job, Launch, functions};
use tracer_tests::process::{Process, Signal, wait_for};
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, attach, is_probed, json, keepers, pid_list, tracer};

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn snapshot(job: &Job) -> Result<Value> {
    json(&mut tracer(["snapshot", "--pid", &pid_list(&job.pids())]))
}

/// Makes a rank wait for a page of a file on the mount, which then stalls.
fn strand(job: &mut Job, rank: usize, mount: &Mount, holds_lock: bool) -> Result<()> {
    fs::write(mount.source("data"), [1; 4096])?;
    let (option, line) = if holds_lock { ("dirty", "remap") } else { ("", "fault") };
    job.send(rank, &format!("map path={} {option}", mount.path("data").display()))?;
    job.wait(rank)?;
    mount.stall()?;
    job.send(rank, line)?;
    let status = format!("/proc/{}/status", job.pids()[rank]);
    wait_for("the rank to be stuck", || Ok(fs::read_to_string(&status)?.contains("D (disk sleep)").then_some(())))
}

#[test]
fn a_library_on_a_stalled_file_system_is_named_and_the_agent_watches_the_other_job() -> Result<()> {
    let _turn = alone();
    let mount = Mount::new(None)?;
    let library = mount.add(&assets::nccl(NCCL_NEWEST, Arch::HOST)?, "libnccl.so.2")?;
    let mut stalled = Launch::nccl_at(&library, 2)?.env("TRACER_JOB", "stalled").start()?;
    let mut healthy = Launch::nccl(NCCL_NEWEST, 2)?.env("TRACER_JOB", "healthy").start()?;
    mount.stall()?;
    let named = format!("{} does not answer", library.display());

    let report = snapshot(&stalled)?;
    assert!(report["caveats"].to_string().contains(&format!("ranks 0-1: {named}")), "{}", report["caveats"]);
    assert_eq!(report["processes"][1]["threads"][0]["syscall"]["name"], "read");

    let mut capture = Capture::start(&mut attach(&[stalled.pids(), healthy.pids()].concat()))?;
    healthy.run("repeat times=5; allreduce; sync")?;
    assert_eq!(capture.stop()?.named("ncclAllReduce").len(), 10);
    assert!(capture.process.stderr().contains(&named), "{}", capture.process.describe());

    let mut agent = Agent::start(&[stalled.pids(), healthy.pids()].concat(), "stall_after = 1")?;
    assert!(agent.process.wait_for_line("warning: process")?.contains(&named));
    healthy.run("repeat times=5; allreduce; sync")?;
    agent.wait_for_metric("tracer_collectives_total", |count| count == 10.0)?;
    agent.process.wait_for_line("Job `stalled` makes no progress")?;
    let stuck = agent.metric("tracer_agent_stuck_threads")?;
    // Past the next survey of each process.
    for _ in 0..110 {
        assert_eq!(agent.get("/healthz")?, "ok\n");
        std::thread::sleep(Duration::from_millis(100));
    }
    // For each stalled process, a survey and a look.
    assert!(stuck >= 1.0 && agent.metric("tracer_agent_stuck_threads")? <= 4.0);

    mount.resume()?;
    agent.wait_for_metric("tracer_agent_stuck_threads", |count| count == 0.0)?;
    wait_for("the other job's calls", || {
        stalled.run("allreduce; sync; sleep ms=200")?;
        Ok((agent.metric("tracer_collectives_total")? > 10.0).then_some(()))
    })?;
    agent.stop()
}

#[test]
fn with_nothing_but_stalled_files_attach_ends_by_itself_and_a_signal_ends_it_sooner() -> Result<()> {
    let _turn = alone();
    let mount = Mount::new(None)?;
    let program = mount.add(&functions().build()?, "functions")?;
    let job = Launch::new(&program, 1).start()?;
    mount.stall()?;
    let mut capture = Capture::start(attach(&job.pids()).arg("--function=leaf_push"))?;
    capture.wait()?;
    assert!(capture.process.stderr().contains(&format!("{} does not answer", program.display())));

    for (command, signal) in [("attach", Signal::INT), ("attach", Signal::TERM), ("snapshot", Signal::INT)] {
        let mut process = Process::spawn(tracer([command, "--pid", &pid_list(&job.pids())]).current_dir(job.dir()))?;
        let threads = format!("/proc/{}/task", process.pid());
        let is_stuck = |entry: fs::DirEntry| {
            fs::read_to_string(entry.path().join("wchan")).is_ok_and(|it| it == "request_wait_answer")
        };
        wait_for("a read to get stuck", || Ok(fs::read_dir(&threads)?.flatten().any(is_stuck).then_some(())))?;
        process.signal(signal)?;
        assert!(!process.wait()?.success() && !process.stderr().contains("Tracing"), "{}", process.describe());
    }
    mount.resume()
}

#[test]
fn a_rank_that_waits_for_a_dead_file_system_or_its_memory_lock_is_the_culprit() -> Result<()> {
    let _turn = alone();
    for (holds_lock, words) in [(false, "held by the kernel"), (true, "its memory lock stays held")] {
        let mount = Mount::new(None)?;
        let mut job = Launch::nccl(NCCL_NEWEST, 3)?.start()?;
        job.run("allreduce; sync")?;
        strand(&mut job, 2, &mount, holds_lock)?;
        for rank in 0..2 {
            job.send(rank, "allreduce; sync")?;
        }
        let mut capture = Capture::start(attach(&job.pids()).arg("--duration=1500ms"))?;
        // The host can still fork, which it could not if a probe waited for the lock.
        std::process::Command::new("sh").args(["-c", "(true); (true)"]).read()?;
        capture.wait()?;
        let waiter = format!("process {} stays in an uninterruptible wait", job.pids()[2]);
        assert!(capture.process.stderr().contains(&waiter), "{}", capture.process.describe());
        let trace = Trace::read(capture.path("trace.json"))?;
        assert!(trace.tracer.events == 0 && trace.tracer.gaps.iter().any(|gap| gap["cause"] == "blocked"));

        for report in [snapshot(&job)?, json(tracer(["analyze"]).arg(capture.path("trace.trec")))?] {
            let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report:#}") };
            let [culprit] = &finding["culprits"].as_array().unwrap()[..] else { panic!("{finding:#}") };
            assert!(finding["kind"] == "hang" && culprit["pid"] == job.pids()[2], "{finding:#}");
            assert!(culprit["where"].as_str().unwrap().contains(words), "{finding:#}");
            let stuck = report["processes"].as_array().unwrap().iter().find(|it| it["pid"] == job.pids()[2]).unwrap();
            assert!(stuck["state"] == "uninterruptible" && stuck["threads"][0]["wait_channel"].is_string(), "{stuck}");
        }
        mount.resume()?;
        job.send(2, "allreduce; sync")?;
        job.wait_all()?;
    }
    Ok(())
}

#[test]
fn probes_that_cannot_be_lifted_safely_outlive_the_tracer_and_go_when_they_can() -> Result<()> {
    let _turn = alone();
    let mount = Mount::new(None)?;
    let mut job = Launch::functions(2)?.start()?;
    let is_there = is_probed(job.pids()[0], &functions().build()?, &["--function=leaf_push"])?;
    let mut capture = Capture::start(attach(&job.pids()[..1]).arg("--function=leaf_push"))?;
    job.run("call")?;
    strand(&mut job, 1, &mount, true)?;
    assert_eq!(capture.stop()?.named("leaf_push").len(), 1);
    assert!(capture.process.stderr().contains("`tracer keep`"), "{}", capture.process.describe());
    assert!(is_there()? && keepers(job.pids()[0])? > 0);

    mount.resume()?;
    wait_for("the probes to go", || Ok((!is_there()? && keepers(job.pids()[0])? == 0).then_some(())))?;
    job.run("call").map(drop)
}
