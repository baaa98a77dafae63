//! The agent on its own: history, metrics, settings, and the files that deploy it.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use tracer_tests::agent::Agent;
use tracer_tests::assets::{Arch, NCCL_NEWEST, UCC_NEWEST, nccl, system};
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::process::{Signal, wait_for};
use tracer_tests::repository;
use tracer_tests::tracer::{binary, expect_failure, export, json, tracer};

use crate::verdicts::assert_only;

fn files(folder: PathBuf) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    files.sort();
    files
}

#[test]
fn alone_it_counts_each_collective_and_keeps_the_history_of_a_hang() -> Result<()> {
    let mut earlier = Launch::ucc(UCC_NEWEST, 2)?.env("TRACER_JOB", "earlier").start()?;
    let mut job = Launch::nccl(NCCL_NEWEST, 3)?.env("TRACER_JOB", "a \"job\"\\\n").start()?;
    let mut agent = Agent::start(&[job.pids(), earlier.pids()].concat(), "stall_after = 2")?;
    agent.wait_for_processes(5)?;
    earlier.run("repeat times=5; barrier")?;
    earlier.finish()?;
    job.run("repeat times=40; allreduce count=100; sync")?;
    agent.wait_for_metric("tracer_collectives_total", |count| count == 130.0)?;
    assert_eq!(agent.metric("tracer_collective_bytes_total")?, 120.0 * 400.0);
    assert!(
        agent.get("/healthz")? == "ok\n"
            && agent.get("/metrics")?.contains(r#"rank="2",slurm_job="",training_job="a \"job\"\\\n"} 40"#)
    );

    (0..2).try_for_each(|rank| job.send(rank, "allreduce count=100; sync"))?;
    let report = wait_for("a verdict from the folder", || {
        Ok(Some(json(tracer(["analyze"]).arg(agent.data_dir()))?)
            .filter(|it| it["findings"][0]["culprits"][0]["where"].is_string()))
    })?;
    assert_only(&report, "hang", &[2]);
    assert!(
        report["findings"][0]["seq"] == 40
            && report["caveats"].to_string().contains("--job chooses among the others: earlier")
    );
    assert_eq!(json(tracer(["analyze", "--job=earlier"]).arg(agent.data_dir()))?["collectives"][0]["calls"], 10);
    assert!(
        expect_failure(tracer(["analyze", "--job=other"]).arg(agent.data_dir()), 1)?.contains("These jobs are there")
    );
    agent.process.wait_for_line("Job `a ")?;
    agent.stop()?;
    assert_only(&json(tracer(["analyze"]).arg(files(agent.data_dir().join("stalls")).pop().unwrap()))?, "hang", &[2]);
    assert_eq!(export(&[&agent.data_dir()], &job.dir().join("all.json"))?.named("ncclAllReduce").len(), 122);
    Ok(())
}

#[test]
fn the_history_is_bounded_and_each_segment_stands_alone() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 1)?.start()?;
    let mut agent = Agent::start(&job.pids(), "history_size = \"64KiB\"\nmax_overhead = \"100%\"")?;
    agent.wait_for_processes(1)?;
    let (history, first) =
        (|| files(agent.data_dir().join("history")), files(agent.data_dir().join("history"))[0].clone());
    job.send(0, "log on=0; repeat; allreduce count=1; sleep ms=1")?;
    wait_for("the first segment to go", || Ok((!first.exists()).then_some(())))?;
    let (segments, output) = (history(), job.dir().join("segment.json"));
    agent.stop()?;
    assert!(
        files(agent.data_dir().join("history")).iter().map(|it| fs::metadata(it).unwrap().len()).sum::<u64>()
            < 96 << 10
    );
    let trace = export(&[&segments[segments.len() - 2]], &output)?;
    let numbers: Vec<_> = trace.named("ucc_allreduce").iter().map(|call| call.arg("Seq").as_u64().unwrap()).collect();
    assert!(
        numbers.len() > 50 && numbers.windows(2).all(|pair| pair[1] == pair[0] + 1) && trace.tracer.warnings.is_empty(),
        "{numbers:?}"
    );
    Ok(())
}

#[test]
fn hot_probes_run_in_windows_on_the_wall_clock_and_collectives_all_the_time() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 1)?.start()?;
    let mut agent = Agent::start(
        &job.pids(),
        "max_overhead = \"50%\"\nsampling = { probes = [\"sync\"], period = \"1s\", window = \"300ms\" }",
    )?;
    agent.wait_for_processes(1)?;
    job.run("repeat times=300; allreduce; sync; sleep ms=10")?;
    agent.stop()?;
    let trace = export(&[&agent.data_dir()], &job.dir().join("trace.json"))?;
    let phases: Vec<_> = trace
        .named("cudaStreamSynchronize")
        .iter()
        .map(|call| trace.unix_nanos(call).0 % 1_000_000_000 / 1_000_000)
        .collect();
    let inside = phases.iter().filter(|&&millis| millis < 350).count();
    assert!(trace.named("ncclAllReduce").len() == 300 && inside > 20 && inside * 10 > phases.len() * 8, "{phases:?}");
    Ok(())
}

#[test]
fn a_reload_changes_what_is_watched_and_the_kill_switch_detaches_all() -> Result<()> {
    let job = Launch::ucc(UCC_NEWEST, 3)?.start()?;
    let mut agent = Agent::start(&job.pids()[..1], "")?;
    agent.wait_for_processes(1)?;
    agent.configure(&job.pids(), "stall_after = \"soon\"")?;
    agent.process.signal(Signal::HUP)?;
    assert!(agent.process.wait_for_line("warning: the old settings stay")?.contains("line 4: `stall_after`"));
    agent.configure(&job.pids(), "")?;
    agent.process.signal(Signal::HUP)?;
    agent.wait_for_processes(3)?;

    let pid = agent.process.pid();
    let has_probes = || {
        files(format!("/proc/{pid}/fd").into())
            .iter()
            .flat_map(fs::read_link)
            .any(|it| it.to_string_lossy().contains("bpf"))
    };
    assert!(has_probes());
    fs::write(agent.data_dir().join("disable"), "")?;
    wait_for("the probes to go", || Ok((!has_probes()).then_some(())))?;
    assert_eq!((agent.metric("tracer_agent_enabled")?, agent.metric("tracer_agent_processes")?), (0.0, 0.0));
    fs::remove_file(agent.data_dir().join("disable"))?;
    agent.wait_for_processes(3)?;
    let second = expect_failure(tracer(["agent", "--config"]).arg(agent.data_dir().with_file_name("agent.toml")), 1)?;
    assert!(second.contains("another agent is using"));
    agent.stop()
}

#[test]
fn a_folder_that_is_removed_is_made_again_or_else_the_agent_is_unhealthy() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 1)?.start()?;
    let mut agent = Agent::start(&job.pids(), "stall_after = 1000")?;
    agent.wait_for_processes(1)?;
    let data = agent.data_dir();
    let replace = |with_file: bool| {
        agent.process.signal(Signal::STOP)?;
        fs::remove_dir_all(&data).or_else(|_| fs::remove_file(&data))?;
        if with_file {
            fs::write(&data, "")?;
        }
        agent.process.signal(Signal::CONT)
    };
    replace(true)?;
    let refusal = wait_for("bad health", || Ok(agent.get("/healthz").err()))?.to_string();
    assert!(refusal.contains("503") && refusal.contains(&*data.to_string_lossy()), "{refusal}");
    for _ in 0..2 {
        replace(false)?;
        wait_for("a new history", || Ok((!files(data.join("history")).is_empty()).then_some(())))?;
        wait_for("good health", || Ok(agent.get("/healthz").ok()))?;
    }
    job.run("repeat times=7; barrier")?;
    agent.process.wait_for_line(&format!("warning: {} was removed", data.display()))?;
    agent.stop()?;
    assert_eq!(export(&[&data], &job.dir().join("all.json"))?.named("ucc_barrier").len(), 7);
    Ok(())
}

#[test]
fn idle_connections_keep_no_one_from_an_answer() -> Result<()> {
    let job = Launch::functions(1)?.start()?;
    let agent = Agent::start(&job.pids(), "")?;
    let idle = (0..400).map(|_| TcpStream::connect(&agent.address)).collect::<Result<Vec<_>, _>>()?;
    assert_eq!(agent.get("/healthz")?, "ok\n");
    // The answer did not wait for them to time out: the newest is still open.
    let newest = &idle[idle.len() - 1];
    newest.set_nonblocking(true)?;
    assert_eq!(newest.peek(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    Ok(())
}

#[test]
fn the_time_of_a_step_is_exported() -> Result<()> {
    let mut job = Launch::ddp(2)?.start()?;
    let agent = Agent::start(&job.pids(), "")?;
    agent.wait_for_processes(2)?;
    job.run("repeat(lambda: step(delay=0.1), 4)")?;
    let seconds = agent.wait_for_metric("tracer_step_duration_seconds{pod=\"\",rank=\"1\"", |seconds| seconds > 0.0)?;
    assert!(seconds >= 0.1, "{seconds}");
    Ok(())
}

#[test]
fn a_process_that_loads_its_library_long_after_it_started_is_probed() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 1)?.first_line("").start()?;
    let idle = Launch::functions(40)?.start()?;
    let agent = Agent::start(&[job.pids(), idle.pids()].concat(), "")?;
    // By then it has been set aside.
    job.run("sleep ms=4000")?;
    job.run(&format!("load path={}; init", nccl(NCCL_NEWEST, Arch::HOST)?.display()))?;
    wait_for("a call to be counted", || {
        job.run("allreduce; sync; sleep ms=100")?;
        Ok((agent.metric("tracer_collectives_total")? > 0.0).then_some(()))
    })
}

#[test]
fn the_unit_and_the_example_settings_are_sound() -> Result<()> {
    system(&["systemd"])?;
    let (deploy, folder) = (repository().join("deploy"), tempfile::tempdir()?);
    let (unit, daemonset) = (folder.path().join("tracer-agent.service"), folder.path().join("agent.toml"));
    fs::write(
        &unit,
        fs::read_to_string(deploy.join("tracer-agent.service"))?
            .replace("/usr/bin/tracer", &binary().to_string_lossy()),
    )?;
    let verified = Command::new("systemd-analyze").args(["verify", "--man=no"]).arg(unit).output()?;
    assert!(
        verified.status.success() && !String::from_utf8_lossy(&verified.stderr).contains("tracer-agent"),
        "{verified:?}"
    );
    let manifest = fs::read_to_string(deploy.join("daemonset.yaml"))?;
    fs::write(&daemonset, manifest.split(['|']).nth(1).unwrap().split("---").next().unwrap())?;
    [deploy.join("agent.toml"), daemonset]
        .iter()
        .try_for_each(|config| tracer(["agent", "--check", "--config"]).arg(config).read().map(drop))
}

#[test]
fn a_job_whose_probes_are_paused_is_not_called_stalled_until_it_hangs() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    let settings = "max_overhead = \"0.001%\"\nstall_after = \"1s\"\nsampling.period = \"10m\"";
    let mut agent = Agent::start(&job.pids(), settings)?;
    agent.wait_for_processes(2)?;
    job.run("log on=0; repeat times=2000; allreduce")?;
    job.run("repeat times=1000; allreduce; sync; sleep ms=5")?;
    let log = agent.process.stderr();
    assert!(log.contains("paused") && !log.contains("no progress") && !log.contains("HANG"), "{log}");
    assert_eq!(agent.metric("tracer_rank_standstill")?, 0.0);

    job.send(0, "allreduce; sync")?;
    wait_for("the stall", || Ok(agent.process.stderr().contains("makes no progress").then_some(())))?;
    let verdict = agent.process.wait_for_line("Verdict on job")?;
    assert!(verdict.contains("Rank 1 has not entered"), "{}", agent.process.stderr());
    agent.stop()?;
    crate::verdicts::assert_only(&json(tracer(["analyze"]).arg(agent.data_dir()))?, "hang", &[1]);
    Ok(())
}
