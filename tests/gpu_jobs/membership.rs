//! Who belongs to a job, and what each rank is called, where no launcher has put that in its variables.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tracer_tests::agent::Agent;
use tracer_tests::clickhouse::ClickHouse;
use tracer_tests::command::CommandExt;
use tracer_tests::host::{Host, inner_pid};
use tracer_tests::job::{Job, Launch};
use tracer_tests::planted;
use tracer_tests::process::wait_for;
use tracer_tests::tracer::{attach, json, pid_list, tracer};

fn snapshot(job: &Job) -> Result<Value> {
    json(&mut tracer(["snapshot", "--tree", "--pid", &job.launcher().to_string()]))
}

fn attached(job: &Job) -> Result<Value> {
    attach(&[job.launcher()]).args(["--tree", "--duration=4s", "-o", "calls.trec"]).current_dir(job.dir()).read()?;
    json(tracer(["analyze", "calls.trec"]).current_dir(job.dir()))
}

fn agent(job: &Job, server: &ClickHouse) -> Result<Agent> {
    Agent::start(&[job.launcher()], &format!("stall_after = 4\nclickhouse.url = {:?}", server.url(0)))
}

fn in_fleet(server: &ClickHouse, name: &str) -> Result<Value> {
    json(&mut tracer(["analyze", "--clickhouse", &server.url(0), "--job", name]))
}

fn once(what: &str, report: impl Fn() -> Result<Value>, is_it: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut last = String::new();
    let found = wait_for(what, || {
        let report = report();
        last = report
            .as_ref()
            .map_or_else(ToString::to_string, |it| format!("{}\n{}\n{}", it["findings"], it["caveats"], it["ranks"]));
        Ok(report.ok().filter(&is_it))
    });
    found.context(last)
}

/// The first report that names where a rank hangs.
fn once_hung(report: impl Fn() -> Result<Value>) -> Result<Value> {
    let is_hung = |report: &Value| {
        report["findings"][0]["kind"] == "hang" && report["findings"][0]["culprits"][0]["where"].is_string()
    };
    once("a hang", report, is_hung)
}

fn block(job: &mut Job, number: usize, place: &str) -> Result<()> {
    let fifo = job.fifo()?;
    job.send(number, &format!("Fault.place = {place:?}; Fault.fifo = {fifo:?}"))
}

fn only_job(host: &Host) -> Result<Value> {
    let listed = json(&mut host.tracer(&["jobs"]))?;
    let [only] = &listed["jobs"].as_array().unwrap()[..] else { panic!("{listed:#}") };
    Ok(only.clone())
}

/// The `rank` and the `role` of each of these pids.
fn names_in(rows: &Value, pids: &[u32]) -> Value {
    let row = |pid: &u32| rows.as_array().unwrap().iter().find(|row| row["pid"] == *pid);
    pids.iter().map(|pid| row(pid).map_or(Value::Null, |row| json!([row["rank"], row["role"]]))).collect()
}

fn inner_pids(job: &Job) -> Result<Vec<u32>> {
    job.pids().into_iter().map(inner_pid).collect()
}

/// The report is on one whole job, and its first finding blames this process alone.
#[track_caller]
fn assert_blames(report: &Value, kind: &str, pid: u32, name: Value) {
    let finding = &report["findings"][0];
    let shown = format!("{:#}\n{:#}", report["findings"], report["caveats"]);
    assert!(report["jobs"].is_null() && finding["kind"] == kind, "{shown}");
    assert_eq!(finding["culprits"].as_array().unwrap().len(), 1, "{shown}");
    assert_eq!(names_in(&finding["culprits"], &[pid]), json!([name]), "{shown}");
    assert_eq!(finding["absent_ranks"], json!([]), "{shown}");
}

fn lightnings_rank_0_is_named(backend: &str) -> Result<()> {
    let host = Host::new("n01")?;
    let server = ClickHouse::two_shards()?;
    let mut job = Launch::with_own_ranks("lightning_ddp", backend, 2, &host)?.start()?;
    let first = job.pids()[0];
    let listed = only_job(&host)?;
    assert_eq!(names_in(&listed["ranks"], &inner_pids(&job)?), json!([[0, null], [1, null]]));
    let name = listed["job"].as_str().unwrap();
    assert!(name.starts_with("127.0.0.1:"), "{name}");

    job.send(0, "Fault.seconds = 0.08")?;
    assert_blames(&attached(&job)?, "straggler", first, json!([0, null]));
    job.send(0, "Fault.seconds = 0")?;

    let agent = agent(&job, &server)?;
    agent.wait_for_metric("tracer_collectives_total", |count| count > 20.0)?;
    block(&mut job, 0, "step")?;
    let hang = format!("tracer_finding{{cause=\"host\",kind=\"hang\",rank=\"0\",training_job=\"{name}\"}}");
    agent.wait_for_metric(&hang, |value| value == 1.0)?;
    for report in [once_hung(|| snapshot(&job))?, once_hung(|| in_fleet(&server, name))?] {
        assert_blames(&report, "hang", first, json!([0, null]));
        assert_eq!((&report["job"], &report["findings"][0]["waiting_ranks"]), (&json!(name), &json!([1])));
    }
    Ok(())
}

#[test]
fn a_rank_0_that_starts_the_others_is_one_of_them_on_gloo() -> Result<()> {
    lightnings_rank_0_is_named("gloo")
}

#[test]
fn a_rank_0_that_starts_the_others_is_one_of_them_on_nccl() -> Result<()> {
    lightnings_rank_0_is_named("nccl")
}

#[test]
fn a_rank_0_that_starts_the_others_and_never_meets_them_is_the_culprit() -> Result<()> {
    let host = Host::new("n01")?;
    let job = Launch::with_own_ranks("lightning_ddp", "gloo", 2, &host)?.env("STAYS_AWAY", "1").spawn()?;
    let report = once_hung(|| snapshot(&job))?;
    let finding = &report["findings"][0];
    let line = planted::line("own_ranks/lightning_ddp.py", "stays away");
    let place = finding["culprits"][0]["where"].as_str().unwrap();
    assert!(planted::is_named(place, line.rsplit('/').next().unwrap()), "{finding:#}");
    assert_eq!((&finding["culprits"][0]["rank"], &finding["waiting_ranks"]), (&json!(0), &json!([1])), "{finding:#}");
    Ok(())
}

#[track_caller]
fn assert_healthy(report: &Value, rows: &str, job: &Job, names: &Value) {
    // A busy machine does slow the job.
    let is_true = |finding: &Value| finding["kind"] == "slowdown";
    let findings = &report["findings"];
    assert!(report["jobs"].is_null() && findings.as_array().unwrap().iter().all(is_true), "{findings:#}");
    assert_eq!(&names_in(&report[rows], &job.pids()), names, "{:#}", report["caveats"]);
    let caveats = report["caveats"].to_string();
    assert!(["same rank", "share the id", "recorded"].iter().all(|words| !caveats.contains(words)), "{caveats}");
}

/// `roles` gives those of the trainers and of the rollout workers, from the lowest pid of each.
fn two_sets_of_actors_are_told_apart(backend: &str, settings: &str, roles: fn([u32; 2]) -> [String; 2]) -> Result<()> {
    let host = Host::new("n01")?;
    let server = ClickHouse::two_shards()?;
    let mut job = Launch::with_own_ranks("ray_rl", backend, 4, &host)?.envs(settings).start()?;
    let names_by = |pids: &[u32]| {
        let [trainer, rollout] = roles([pids[0].min(pids[1]), pids[2].min(pids[3])]);
        json!([[0, trainer], [1, trainer], [0, rollout], [1, rollout]])
    };
    let listed = only_job(&host)?;
    assert_eq!(names_in(&listed["ranks"], &inner_pids(&job)?), names_by(&inner_pids(&job)?));
    assert_eq!(listed["size"], 4);
    let names = names_by(&job.pids());
    let report = snapshot(&job)?;
    assert_healthy(&report, "processes", &job, &names);
    assert!(!report["caveats"].to_string().contains("came late"), "{:#}", report["caveats"]);
    let report = attached(&job)?;
    assert_healthy(&report, "ranks", &job, &names);
    assert_eq!(report["checks"]["mismatch"]["state"], "clear", "{:#}", report["checks"]);

    let agent = agent(&job, &server)?;
    let name = report["job"].as_str().unwrap();
    let has_names = |report: &Value| names_in(&report["ranks"], &job.pids()) == names;
    let shipped = once("every actor's rows", || in_fleet(&server, name), has_names)?;
    assert_healthy(&shipped, "ranks", &job, &names);

    // A trainer and a rollout worker wait for it, and the other trainer has nothing to do.
    block(&mut job, 2, "weights")?;
    let world = names[2][1].as_str().unwrap();
    let label = if name.starts_with("pid-") { "" } else { name };
    let hang =
        format!("tracer_finding{{cause=\"host\",kind=\"hang\",rank=\"0\",training_job={label:?},world={world:?}}}");
    agent.wait_for_metric(&hang, |value| value == 1.0)?;
    assert_eq!(agent.metric("tracer_finding{cause=\"host\",kind=\"hang\"")?, 1.0);
    let in_folder = || json(tracer(["analyze", "--job", name]).arg(agent.data_dir()));
    for report in [once_hung(|| snapshot(&job))?, once_hung(|| in_fleet(&server, name))?, once_hung(in_folder)?] {
        assert_blames(&report, "hang", job.pids()[2], names[2].clone());
        let summary = report["findings"][0]["summary"].as_str().unwrap();
        assert!(summary.starts_with(&format!("Rank 0 ({world}) has not entered")), "{summary}");
        assert!(summary.contains(&format!("rank 0 ({})", names[0][1].as_str().unwrap())), "{summary}");
    }
    Ok(())
}

fn by_class(_: [u32; 2]) -> [String; 2] {
    ["ray::Trainer", "ray::Rollout"].map(String::from)
}

#[test]
fn sets_of_actors_that_each_set_their_own_variables_are_one_job_on_gloo() -> Result<()> {
    two_sets_of_actors_are_told_apart("gloo", "SETS_VARIABLES=1", by_class)
}

#[test]
fn sets_of_actors_with_no_variables_are_told_apart_on_nccl() -> Result<()> {
    two_sets_of_actors_are_told_apart("nccl", "", by_class)
}

#[test]
fn sets_of_actors_with_no_variables_and_one_title_are_told_apart_by_their_stores() -> Result<()> {
    let by_pid = |pids: [u32; 2]| pids.map(|pid| format!("ray::Trainer, world of pid {pid}"));
    two_sets_of_actors_are_told_apart("gloo", "ONE_CLASS=1", by_pid)
}

#[test]
fn workers_that_write_over_their_variables_keep_their_jobs_name_and_their_secrets() -> Result<()> {
    const NAME: &str = "serving-7";
    const SECRET: &str = "hunter2";
    let host = Host::new("n01")?;
    let server = ClickHouse::two_shards()?;
    let launch = Launch::with_own_ranks("titled", "gloo", 2, &host)?;
    let mut job = launch.env("TRACER_JOB", NAME).env("EARLY_TOKEN", SECRET).start()?;
    let variables = fs::read(format!("/proc/{}/environ", job.pids()[1]))?;
    assert!(!String::from_utf8_lossy(&variables).contains(NAME));

    assert_eq!(only_job(&host)?["job"], NAME);
    assert_eq!(attached(&job)?["job"], NAME);
    let agent = agent(&job, &server)?;
    agent.wait_for_metric("tracer_collectives_total", |count| count > 20.0)?;
    block(&mut job, 1, "step")?;
    let workers_alone = || json(&mut tracer(["snapshot", "--pid", &pid_list(&job.pids())]));
    let in_folder = || json(tracer(["analyze", "--job", NAME]).arg(agent.data_dir()));
    for report in [once_hung(workers_alone)?, once_hung(|| in_fleet(&server, NAME))?, once_hung(in_folder)?] {
        assert_blames(&report, "hang", job.pids()[1], json!([1, "SERVER::Worker_TP1"]));
        assert_eq!(report["job"], NAME);
    }
    let stored = server.query(0, "SELECT state FROM processes")?;
    assert!(stored.contains(NAME) && !stored.contains(SECRET) && !stored.contains("TOKEN"), "{stored}");
    Ok(())
}

#[test]
fn a_finding_gives_a_ranks_place_in_its_mesh_and_the_step_of_its_loop() -> Result<()> {
    let host = Host::new("n01")?;
    let job = Launch::with_own_ranks("mesh", "gloo", 4, &host)?.start()?;
    let report = once_hung(|| snapshot(&job))?;
    assert_blames(&report, "hang", job.pids()[2], json!([2, "stage 1, tensor 0"]));
    let roles = ["stage 0, tensor 0", "stage 0, tensor 1", "stage 1, tensor 0", "stage 1, tensor 1"];
    assert_eq!(names_in(&report["processes"], &job.pids()), json!((0..).zip(roles).collect::<Vec<_>>()));
    assert_eq!(report["findings"][0]["step"], 4210);
    let text = tracer(["snapshot", "--tree", "--pid", &job.launcher().to_string()]).read()?;
    assert!(text.starts_with("HANG: Rank 2 (stage 1, tensor 0) ") && text.contains("step 4210"), "{text}");
    Ok(())
}
