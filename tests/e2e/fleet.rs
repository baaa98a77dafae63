//! Agents that ship to real ClickHouse, and the verdicts that come back.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::agent::{Agent, free_port};
use tracer_tests::assets::{NCCL_NEWEST, UCC_NEWEST, system};
use tracer_tests::clickhouse::{ClickHouse, PASSWORD};
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::process::{Process, Signal, wait_for};
use tracer_tests::tracer::{Capture, attach, expect_failure, json, tracer};

use crate::verdicts::{assert_only, verdicts};

const JOB: &str = "it's \"7\"; \\' OR 1=1 --é";

/// What each rank is to run.
type Line<'a> = &'a dyn Fn(usize) -> String;

pub fn ask(server: &ClickHouse, job: &str) -> Result<Value> {
    json(&mut tracer(["analyze", "--clickhouse", &server.url(0), "--job", job]))
}

#[track_caller]
pub fn assert_same(fleet: &Value, local: &Value) {
    let brief = |report: &Value| {
        let findings = report["findings"].as_array().unwrap().iter();
        findings
            .map(|it| {
                ["kind", "communicator", "collective", "seq", "field", "waiting_ranks"].map(|key| it[key].clone())
            })
            .collect::<Vec<_>>()
    };
    assert_eq!((verdicts(fleet), brief(fleet)), (verdicts(local), brief(local)), "{:#}", fleet["caveats"]);
    assert_eq!(
        (&fleet["collectives"], &fleet["steps"].as_array().map(Vec::len)),
        (&local["collectives"], &local["steps"].as_array().map(Vec::len))
    );
}

#[test]
fn two_agents_and_two_shards_name_a_straggler_and_then_a_hang() -> Result<()> {
    let (cluster, mut job) = (ClickHouse::two_shards()?, Launch::nccl(NCCL_NEWEST, 4)?.env("TRACER_JOB", JOB).start()?);
    let start = |half: usize| {
        Agent::start(
            &job.pids()[2 * half..][..2],
            &format!("host = \"n{half}\"\nclickhouse.url = \"{}\"", cluster.url(half)),
        )
    };
    let agents = [start(0)?, start(1)?];
    agents.iter().try_for_each(|agent| agent.wait_for_processes(2))?;
    job.run_each(|rank| format!("repeat times=40; sleep ms={}; allreduce; sync", if rank == 2 { 50 } else { 10 }))?;
    let report =
        wait_for("all the rows", || Ok(ask(&cluster, JOB).ok().filter(|it| it["collectives"][0]["calls"] == 160)))?;
    assert_only(&report, "straggler", &[2]);
    assert_eq!(report["findings"][0]["culprits"][0]["host"], "n1");
    let on_shard = |shard| cluster.query(shard, "SELECT count() FROM tracer_shard.calls");
    assert!(on_shard(0)? != "0" && on_shard(1)? != "0");

    job.run("allreduce; sync")?;
    [0, 2, 3].into_iter().try_for_each(|rank| job.send(rank, "allreduce; sync"))?;
    let began = Instant::now();
    let has_hang = |report: &Value| {
        report["findings"][0]["kind"] == "hang" && report["findings"][0]["culprits"][0]["where"].is_string()
    };
    let report = wait_for("the hang", || Ok(Some(ask(&cluster, JOB)?).filter(has_hang)))?;
    println!("the hang was named after {:?}", began.elapsed());
    assert_eq!((verdicts(&report)[0].clone(), &report["findings"][0]["seq"]), (("hang".into(), vec![1]), &41.into()));
    let folders = agents.each_ref().map(Agent::data_dir);
    // The history on disk may be a second behind the rows.
    let local = wait_for("the history", || Ok(Some(json(tracer(["analyze"]).args(&folders))?).filter(has_hang)))?;
    assert_same(&ask(&cluster, JOB)?, &local);
    assert!(expect_failure(&mut tracer(["analyze", "--clickhouse", &cluster.url(0), "--job=x"]), 1)?.contains(JOB));
    Ok(())
}

#[test]
fn both_engines_give_the_findings_of_the_local_path() -> Result<()> {
    let servers = [ClickHouse::two_shards()?, ClickHouse::todays_engine()?];
    let compare = |name: &str, recording: &Path, kind: &str| -> Result<()> {
        let local = json(tracer(["analyze"]).arg(recording))?;
        assert_eq!(local["findings"][0]["kind"].as_str().unwrap_or_default(), kind, "{name}");
        for server in &servers {
            // The second time stands for a batch that is sent again.
            (0..2).try_for_each(|_| tracer(["lab", "ship", &server.url(0)]).arg(recording).read().map(drop))?;
            let fleet = ask(server, name)?;
            assert_same(&fleet, &local);
            assert_eq!(fleet["ranks"], local["ranks"]);
        }
        Ok(())
    };
    let (nccl, ucc) = (Launch::nccl(NCCL_NEWEST, 4)?, Launch::ucc(UCC_NEWEST, 4)?);
    let halves = |rank: usize| format!("team name=half id=7 members={}", ["0,1", "2,3"][rank / 2]);
    let cases: [(_, _, Line, _); 6] = [
        (
            "count",
            &nccl,
            &|rank| format!("allreduce; allreduce count={}; sync", 100 + usize::from(rank == 3)),
            "mismatch",
        ),
        (
            "transfer",
            &nccl,
            &|rank| {
                format!("sleep ms=100; {} peer={} count={}; sync", ["send", "recv"][rank % 2], rank ^ 1, 5 + rank / 3)
            },
            "mismatch",
        ),
        ("error", &nccl, &|rank| ["reduce root=9 fails", "", "", ""][rank].into(), "error"),
        (
            "slower",
            &nccl,
            &|_| ["sleep ms=10; allreduce; sync; ".repeat(15), "sleep ms=100; allreduce; sync; ".repeat(15)].concat(),
            "slowdown",
        ),
        (
            "twins",
            &ucc,
            &|rank| {
                format!(
                    "{}; repeat times=20; sleep ms={}; allreduce team=half count={}",
                    halves(rank),
                    [5, 5, 5, 60][rank],
                    1 + rank / 2
                )
            },
            "straggler",
        ),
        ("steps", &Launch::ddp(2)?, &|_| "repeat(step, 4)".into(), ""),
    ];
    for (name, launch, line, kind) in cases {
        let mut job = launch.clone().env("TRACER_JOB", name).start()?;
        let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
        job.run_each(line)?;
        capture.interrupt()?;
        compare(name, &capture.path("x.trec"), kind)?;
    }
    Ok(())
}

#[test]
fn through_outages_and_a_crash_each_row_arrives_once_or_is_counted_as_dropped() -> Result<()> {
    let (mut cluster, mut job) =
        (ClickHouse::two_shards()?, Launch::ucc(UCC_NEWEST, 1)?.env("TRACER_JOB", JOB).start()?);
    let (password, url) = (job.dir().join("password"), cluster.url(0));
    let settings = |spool| {
        format!(
            "max_overhead = 100\nship_every = \"300ms\"\nspool_size = \"{spool}\"\nclickhouse = {{ url = {url:?}, user = \"agent\", password_file = {password:?} }}"
        )
    };
    let stored =
        |cluster: &ClickHouse| Ok::<f64, anyhow::Error>(cluster.query(1, "SELECT count() FROM calls FINAL")?.parse()?);
    let wait_for_rows =
        |cluster: &ClickHouse, rows| wait_for("the rows", || Ok((stored(cluster)? == rows).then_some(())));

    fs::write(&password, "wrong sesame\n")?;
    let mut agent = Agent::start(&job.pids(), &settings("8MiB"))?;
    agent.wait_for_processes(1)?;
    job.run("log on=0; repeat times=100; barrier")?;
    agent.process.wait_for_line("warning: ClickHouse answered")?;
    cluster.stop()?;
    fs::write(&password, format!("{PASSWORD}\n"))?;
    agent.process.signal(Signal::HUP)?;
    agent.process.wait_for_line("warning: cannot reach ClickHouse")?;
    job.run("repeat times=200; barrier")?;
    agent.wait_for_metric("tracer_collectives_total", |count| count == 300.0)?;
    let spool = agent.data_dir().join("spool");
    let batches = || {
        Ok::<_, anyhow::Error>(
            fs::read_dir(&spool)?
                .flatten()
                .map(|it| it.path())
                .filter(|it| it.to_string_lossy().contains(".calls."))
                .collect::<Vec<_>>(),
        )
    };
    let rows =
        |path: &Path| path.file_name().unwrap().to_str().unwrap().split('.').nth(2).unwrap().parse::<u32>().unwrap();
    let waiting =
        wait_for("the spool", || Ok(Some(batches()?).filter(|all| all.iter().map(|it| rows(it)).sum::<u32>() == 300)))?;
    let copies = waiting.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
    assert!(!agent.process.stderr().contains("sesame"));
    cluster.start()?;
    agent.crash_and_restart()?;
    wait_for_rows(&cluster, 300.0)?;

    // An agent that dies between the server's answer and the removal of the file finds the file again.
    wait_for("the spool to empty", || Ok(batches()?.is_empty().then_some(())))?;
    waiting.iter().zip(copies).try_for_each(|(path, bytes)| fs::write(path, bytes))?;
    agent.crash_and_restart()?;
    agent.wait_for_metric("tracer_agent_shipped_rows_total{table=\"calls\"}", |rows| rows == 300.0)?;
    assert_eq!(stored(&cluster)?, 300.0);

    cluster.stop()?;
    agent.configure(&job.pids(), &settings("24KiB"))?;
    agent.crash_and_restart()?;
    agent.wait_for_processes(1)?;
    job.run("repeat times=3000; barrier; sleep ms=1")?;
    agent.wait_for_metric("tracer_collectives_total", |count| count == 3000.0)?;
    cluster.start()?;
    let dropped = || agent.metric("tracer_agent_dropped_rows_total{table=\"calls\"}");
    wait_for("each row to be accounted for", || Ok((stored(&cluster)? + dropped()? == 3300.0).then_some(())))?;
    assert!(dropped()? > 0.0 && agent.process.stderr().contains("the oldest rows are dropped"));
    Ok(())
}

#[test]
fn over_https_only_a_server_that_is_trusted_gets_the_rows() -> Result<()> {
    system(&["openssl", "socat"])?;
    let (server, mut job, port) = (ClickHouse::todays_engine()?, Launch::ucc(UCC_NEWEST, 1)?.start()?, free_port()?);
    let request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    Command::new("openssl").args(request.split(' ')).current_dir(job.dir()).read()?;
    let ends = [
        format!("OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,cert=cert.pem,key=key.pem,verify=0"),
        server.url(0).replace("http://", "TCP:"),
    ];
    let _front = Process::spawn(Command::new("socat").args(ends).current_dir(job.dir()))?;
    let settings = format!("max_overhead = 100\nship_every = \"300ms\"\nclickhouse.url = \"https://127.0.0.1:{port}\"");
    let mut agent = Agent::start(&job.pids(), &settings)?;
    agent.wait_for_processes(1)?;
    job.run("repeat times=20; barrier")?;
    wait_for("the refusal", || Ok(agent.process.stderr().contains("certificate").then_some(())))?;
    assert_eq!(server.query(0, "SELECT count() FROM calls")?, "0");

    agent.configure(&job.pids(), &format!("{settings}\nclickhouse.ca_file = {:?}", job.dir().join("cert.pem")))?;
    agent.process.signal(Signal::HUP)?;
    wait_for("the rows", || Ok((server.query(0, "SELECT count() FROM calls FINAL")? == "20").then_some(())))?;
    agent.stop()
}
