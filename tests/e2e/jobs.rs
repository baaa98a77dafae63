//! Finding jobs, and keeping them apart. Whatever looks for jobs by itself runs in a host of the test's own.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::agent::Agent;
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::clickhouse::ClickHouse;
use tracer_tests::command::CommandExt;
use tracer_tests::host::{Host, inner_pid, only_child};
use tracer_tests::job::{Job, Launch};
use tracer_tests::process::wait_for;
use tracer_tests::tracer::{expect_failure, json, tracer};

use crate::verdicts::assert_only;

fn listed_ranks(job: &Job) -> Result<Value> {
    let ranks = job.pids().into_iter().enumerate().map(|(rank, pid)| Ok(json!({"rank": rank, "pid": inner_pid(pid)?})));
    Ok(Value::Array(ranks.collect::<Result<_>>()?))
}

/// Of each job, its name and the kinds of its findings.
fn outcomes(report: &Value) -> Vec<(&str, Vec<&str>)> {
    fn outcome(job: &Value) -> (&str, Vec<&str>) {
        let kinds = job["findings"].as_array().unwrap().iter().map(|finding| finding["kind"].as_str().unwrap());
        (job["job"].as_str().unwrap(), kinds.collect())
    }
    report["jobs"].as_array().unwrap_or_else(|| panic!("{:#}", report["findings"])).iter().map(outcome).collect()
}

#[test]
fn the_only_job_needs_no_target_and_several_are_listed_and_judged_each_by_itself() -> Result<()> {
    const LABEL: &str = "127.0.0.1:29500";
    let host = Host::new("n01")?;
    assert_eq!(json(&mut host.tracer(&["jobs"]))?, json!({"jobs": []}));
    assert!(expect_failure(&mut host.tracer(&["snapshot"]), 2)?.contains("no job was found"));

    let mut hung = Launch::torchrun(2)?.on(&host).start()?;
    hung.hang_on(1)?;
    let listed = json(&mut host.tracer(&["jobs"]))?;
    let [only] = &listed["jobs"].as_array().unwrap()[..] else { panic!("{listed:#}") };
    assert_eq!((&only["job"], &only["ranks"]), (&json!(LABEL), &listed_ranks(&hung)?));
    assert_eq!(only["launcher"], inner_pid(only_child(hung.launcher())?)?);
    assert_eq!(only["libraries"], json!(["gloo", "nccl", "torch"]));
    let report = json(&mut host.tracer(&["snapshot"]))?;
    assert_only(&report, "hang", &[1]);
    assert_eq!(report["findings"][0]["job"], LABEL);
    let attached = host.tracer(&["attach", "--duration=2s"]).current_dir(hung.dir()).read()?;
    assert!(attached.contains("HANG: Rank 1 "), "{attached}");

    let mut healthy = Launch::torchrun(2)?.on(&host).start()?;
    healthy.send_all("repeat(lambda: step(delay=0.02))")?;
    let name = |job: &Job| anyhow::Ok(format!("{LABEL}/pid-{}", inner_pid(job.pids()[0])?));
    let refusal = expect_failure(&mut host.tracer(&["snapshot"]), 2)?;
    assert!(refusal.contains(&name(&hung)?) && refusal.contains(&name(&healthy)?), "{refusal}");
    assert_only(&json(&mut host.tracer(&["snapshot", "--job", &name(&hung)?]))?, "hang", &[1]);
    assert_eq!(json(&mut host.tracer(&["snapshot", "--job", &name(&healthy)?]))?["findings"], json!([]));

    let both = json(host.tracer(&["snapshot", "--job", LABEL, "-o", "both.trec"]).current_dir(hung.dir()))?;
    assert_eq!(outcomes(&both), [(&*name(&hung)?, vec!["hang"]), (&*name(&healthy)?, vec![])]);
    assert_only(&both, "hang", &[1]);
    assert!(both["checks"]["hang"]["state"] == "found" && both["jobs"][1]["checks"]["hang"]["state"] == "clear");
    let analyze = |options: &[&str]| tracer(["analyze", "both.trec"]).args(options).current_dir(hung.dir()).read();
    let text = analyze(&["--html=page.html"])?;
    assert!(text.starts_with(&format!("2 jobs. {}: HANG; {}: no finding\n", name(&hung)?, name(&healthy)?)), "{text}");
    assert!(fs::read_to_string(hung.dir().join("page_2.html"))?.contains(&name(&healthy)?));
    assert!(analyze(&["--job", &name(&healthy)?])?.starts_with("No finding"));
    Ok(())
}

#[test]
fn spawned_ranks_get_their_numbers_from_their_group() -> Result<()> {
    let host = Host::new("n01")?;
    // srun has started their parent, as its only task.
    let mut job = Launch::spawned(3)?.envs("SLURM_JOB_ID=88 SLURM_PROCID=0 SLURM_NTASKS=1").on(&host).start()?;
    job.hang_on(2)?;
    let listed = json(&mut host.tracer(&["jobs"]))?;
    assert!(
        listed["jobs"].as_array().unwrap().len() == 1 && listed["jobs"][0]["ranks"] == listed_ranks(&job)?,
        "{listed:#}"
    );
    assert_only(&json(&mut host.tracer(&["snapshot", "--job=88"]))?, "hang", &[2]);
    Ok(())
}

#[test]
fn a_spawned_sibling_that_never_reaches_init_is_the_culprit() -> Result<()> {
    let host = Host::new("n01")?;
    let job = Launch::spawned(3)?.env("STAYS_AWAY", "1").on(&host).spawn()?;
    let pid = |rank| fs::read_to_string(job.dir().join(format!("pid{rank}"))).ok()?.parse::<u32>().ok();
    let pids = wait_for("the ranks", || Ok((0..3).map(pid).collect::<Option<Vec<_>>>()))?;
    let finding = wait_for("a finding", || Ok(json(&mut host.tracer(&["snapshot"]))?["findings"].get(0).cloned()))?;
    let culprits: Vec<_> =
        finding["culprits"].as_array().unwrap().iter().map(|culprit| culprit["pid"].clone()).collect();
    assert!(finding["cause"] == "setup" && culprits == [pids[1]], "{finding:#}");
    let listed = json(&mut host.tracer(&["jobs"]))?;
    let listed: Vec<_> =
        listed["jobs"][0]["ranks"].as_array().unwrap().iter().map(|rank| rank["pid"].clone()).collect();
    assert_eq!(listed, pids);
    Ok(())
}

#[test]
fn two_jobs_on_the_loopback_of_two_hosts_are_two_in_files_and_in_clickhouse() -> Result<()> {
    let server = ClickHouse::two_shards()?;
    let start = || Launch::nccl(NCCL_NEWEST, 2)?.envs("MASTER_ADDR=127.0.0.1 MASTER_PORT=29500").start();
    let mut jobs = [start()?, start()?];
    let watch = |job: &Job, host| {
        Agent::start(&job.pids(), &format!("host = \"{host}\"\nstall_after = 2\nclickhouse.url = {:?}", server.url(0)))
    };
    let mut agents = [watch(&jobs[0], "a")?, watch(&jobs[1], "b")?];
    for (job, agent) in jobs.iter_mut().zip(&agents) {
        agent.wait_for_processes(2)?;
        job.run("repeat times=20; allreduce; sync")?;
    }
    jobs[0].send_all("repeat; allreduce; sync; sleep ms=20")?;
    jobs[1].send(0, "allreduce; sync")?;
    agents[1].wait_for_metric("tracer_finding{cause=\"host\",kind=\"hang\",rank=\"1\"", |value| value == 1.0)?;
    assert_eq!(agents[1].metric("tracer_job_info{host=\"b\",job_host=\"b\"")?, 1.0);
    for agent in &mut agents {
        agent.stop()?;
    }

    let in_files = |job| json(tracer(["analyze", "--job", job]).args(agents.iter().map(Agent::data_dir)));
    let in_fleet = |job| json(&mut tracer(["analyze", "--job", job, "--clickhouse", &server.url(0)]));
    for report in [in_files("127.0.0.1:29500")?, in_fleet("127.0.0.1:29500")?] {
        assert_eq!(outcomes(&report), [("127.0.0.1:29500@b", vec!["hang"]), ("127.0.0.1:29500@a", vec![])]);
    }
    for report in [in_files("127.0.0.1:29500@b")?, in_fleet("127.0.0.1:29500@b")?] {
        assert_only(&report, "hang", &[1]);
        assert_eq!(report["ranks"].as_array().unwrap().len(), 2);
    }
    Ok(())
}

#[test]
fn the_agent_judges_each_job_and_its_command_is_for_the_one_that_has_stalled() -> Result<()> {
    let mut jobs = [Launch::torchrun(2)?.start()?, Launch::torchrun(2)?.start()?];
    let fifo = jobs[1].fifo()?;
    let flag = jobs[1].dir().join("hang");
    jobs[0].send_all("repeat(lambda: step(delay=0.05))")?;
    jobs[1].send(0, "repeat(lambda: step(delay=0.05))")?;
    jobs[1]
        .send(1, &format!("repeat(lambda: (step(delay=0.05), os.path.exists({flag:?}) and open({fifo:?}).close()))"))?;
    let mut agent = Agent::start(&[jobs[0].launcher(), jobs[1].launcher()], "stall_after = 3")?;
    agent.wait_for_processes(6)?;
    let steps = "tracer_collectives_total";
    let at_first = agent.metric(steps)?;
    // That is longer than it takes the launchers to seem stalled.
    agent.wait_for_metric(steps, |count| count > at_first + 4.0 * 120.0)?;
    assert!(!agent.process.stderr().contains("no progress"), "{}", agent.process.describe());

    fs::write(&flag, "")?;
    let name = format!("127.0.0.1:29500/pid-{}", jobs[1].pids()[0]);
    let line = agent.process.wait_for_line("Job `")?;
    let (said, command) = line.split_once(" For the verdict: tracer ").unwrap();
    assert_eq!(said, format!("Job `{name}` makes no progress."));
    let report = json(&mut tracer(command.split(' ')))?;
    assert!(report["findings"][0]["culprits"][0]["pid"] == jobs[1].pids()[1] && report["jobs"].is_null(), "{report:#}");
    agent.process.wait_for_line(&format!("Verdict on job `{name}`: HANG: Rank 1 "))?;
    let hang = format!("tracer_finding{{cause=\"host\",kind=\"hang\",rank=\"1\",training_job=\"{name}\"}}");
    agent.wait_for_metric(&hang, |value| value == 1.0)?;
    assert_eq!(agent.metric("tracer_finding{cause=\"host\",kind=\"hang\"")?, 1.0);
    assert_only(&json(tracer(["analyze"]).arg(agent.data_dir()))?["jobs"][0], "hang", &[1]);

    fs::remove_file(flag)?;
    fs::write(fifo, "")?;
    agent.wait_for_metric(&hang, |value| value == 0.0)?;
    assert_eq!((agent.metric("tracer_rank_standstill")?, agent.metric("tracer_agent_snapshots_total")?), (0.0, 1.0));
    Ok(())
}

#[test]
fn the_agent_names_a_straggler_and_counts_its_lateness_and_its_peers_waiting_once() -> Result<()> {
    const STEPS: f64 = 300.0;
    const LATE_SECONDS: f64 = 0.04;
    let mut job = Launch::nccl(NCCL_NEWEST, 3)?.env("TRACER_JOB", "slow").start()?;
    let agent = Agent::start(&job.pids(), "stall_after = 1000")?;
    agent.wait_for_processes(3)?;
    job.take_log()?;
    let late = |rank| if rank == 2 { LATE_SECONDS * 1e3 } else { 0.0 };
    job.run_each(|rank| format!("repeat times={STEPS}; sleep ms={}; allreduce; sync", late(rank)))?;
    agent.wait_for_metric("tracer_finding{cause=\"host\",kind=\"straggler\",rank=\"2\"", |value| value == 1.0)?;

    let logs = job.take_log()?;
    let arrivals = |rank: usize| logs[rank].iter().filter(|call| call.is_collective()).map(|call| call.start_ns);
    let waited = arrivals(2).zip(arrivals(0)).map(|(last, own)| (last - own).max(0)).sum::<i64>() as f64 / 1e9;
    let of_rank = |name: &str, rank| format!("tracer_{name}_seconds_total{{pod=\"\",rank=\"{rank}\"");
    let counted = agent.wait_for_metric(&of_rank("waiting", 0), |seconds| seconds > waited * 0.98)?;
    assert!(counted < waited * 1.05 && waited > STEPS * LATE_SECONDS * 0.9, "{counted} against {waited}");
    assert!((agent.metric(&of_rank("late", 2))? / waited - 1.0).abs() < 0.1);
    assert!(agent.metric(&of_rank("blocked", 0))? > waited * 0.9 && agent.metric(&of_rank("late", 0))? < waited * 0.1);
    Ok(())
}
