//! Live jobs with planted faults, and with none.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::assets::{NCCL_NEWEST, UCC_NEWEST, nccl_versions};
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::perfetto::browser;
use tracer_tests::process::{Signal, wait_for};
use tracer_tests::tracer::{Capture, attach, json, pid_list, tracer};

/// Each finding's kind, and its culprits' ranks.
pub fn verdicts(report: &Value) -> Vec<(String, Vec<u64>)> {
    let ranks = |it: &Value| {
        it["culprits"].as_array().unwrap().iter().map(|culprit| culprit["rank"].as_u64().unwrap()).collect()
    };
    report["findings"].as_array().unwrap().iter().map(|it| (it["kind"].as_str().unwrap().into(), ranks(it))).collect()
}

#[track_caller]
pub fn assert_only(report: &Value, kind: &str, culprits: &[u64]) {
    assert_eq!(
        verdicts(report),
        [(kind.to_owned(), culprits.to_vec())],
        "{:#}\n{:#}",
        report["findings"],
        report["caveats"]
    );
}

fn snapshot(job: &Job, options: &[&str]) -> Result<Value> {
    json(tracer(["snapshot", "--pid", &pid_list(&job.pids())]).args(options))
}

/// The first finding of a snapshot, once the job has got as far as to hang.
pub fn eventually(job: &Job, options: &[&str]) -> Result<Value> {
    let (mut report, mut tries) = (Value::Null, 0);
    wait_for("a finding", || {
        (report, tries) = (snapshot(job, options)?, tries + 1);
        anyhow::ensure!(tries < 6, "no finding in {}\n{}", report["stacks"], report["caveats"]);
        Ok(report["findings"].get(0).cloned())
    })
}

fn analyze(inputs: &[&Path]) -> Result<Value> {
    json(tracer(["analyze"]).args(inputs))
}

/// Attaches, gives each rank a line that ends, and analyses the recording.
fn verdict(job: &mut Job, line: impl Fn(usize) -> String) -> Result<Value> {
    let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
    job.run_each(line)?;
    capture.interrupt()?;
    analyze(&[&capture.path("x.trec")])
}

/// As [`verdict`], for lines that never end. Also gives a snapshot's first finding, and an attach's after the hang.
fn hung(job: &mut Job, line: impl Fn(usize) -> String) -> Result<[Value; 3]> {
    let mut before = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
    (0..job.size()).try_for_each(|rank| job.send(rank, &line(rank)))?;
    std::thread::sleep(std::time::Duration::from_secs(3));
    before.interrupt()?;
    let mut after = Capture::start(attach(&job.pids()).arg("--duration=1s"))?;
    after.wait()?;
    Ok([analyze(&[&before.path("x.trec")])?, snapshot(job, &[])?, analyze(&[&after.path("trace.trec")])?])
}

/// The libraries, each with what makes a rank wait for its collectives.
fn libraries() -> Result<[(Launch, &'static str); 3]> {
    let nccl = Launch::nccl(NCCL_NEWEST, 4)?;
    Ok([(nccl.clone(), "sync"), (nccl.env("NCCL_RAS_ENABLE", "0"), "sync"), (Launch::ucc(UCC_NEWEST, 4)?, "")])
}

#[test]
fn the_ranks_that_have_not_entered_are_named_even_if_they_are_the_most() -> Result<()> {
    for ((launch, wait), behind) in libraries()?.into_iter().zip([&[3][..], &[1, 2, 3], &[1]]) {
        let mut job = launch.start()?;
        let (fifo, first) = (job.dir().join("fifo"), if wait.is_empty() { 2 } else { 0 });
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU)?;
        job.run(&format!("repeat times=5; allreduce; {wait}"))?;
        let detour = |rank| {
            if behind.contains(&(rank as u64)) { format!("open path={}", fifo.display()) } else { String::new() }
        };
        for report in hung(&mut job, |rank| format!("allreduce; {wait}; {}; allreduce; {wait}", detour(rank)))? {
            assert_only(&report, "hang", behind);
            let (finding, waiting): (_, Vec<_>) =
                (&report["findings"][0], (0..4).filter(|rank| !behind.contains(rank)).collect());
            assert_eq!(
                [&finding["collective"], &finding["seq"], &finding["waiting_ranks"]],
                [&json!("allreduce"), &json!(first + 6), &json!(waiting)]
            );
            let culprit = &finding["culprits"][0];
            assert!(
                culprit["pid"] == job.pids()[behind[0] as usize]
                    && culprit["where"].as_str().unwrap().contains(fifo.to_str().unwrap())
            );
        }
    }
    Ok(())
}

#[test]
fn an_old_nccl_has_no_counts_so_the_stacks_decide() -> Result<()> {
    let mut job = Launch::nccl(&nccl_versions()[0], 3)?.start()?;
    for report in hung(&mut job, |rank| {
        format!("allreduce; sync; sleep ms={}; allreduce; sync", if rank == 1 { 999_000 } else { 0 })
    })? {
        assert_only(&report, "hang", &[1]);
    }
    Ok(())
}

#[test]
fn the_root_of_a_chain_across_communicators_is_blamed_alone() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 4)?.start()?;
    job.run_each(|rank| format!("split comm=pair color={}", rank / 2))?;
    job.processes[3].signal(Signal::STOP)?;
    for report in hung(&mut job, |_| "allreduce comm=pair; sync; allreduce; sync".into())? {
        assert_only(&report, "hang", &[3]);
        assert!(report["findings"][0]["culprits"][0]["where"].as_str().unwrap().starts_with("stopped"));
    }
    Ok(())
}

#[test]
fn ranks_that_all_stall_alike_have_no_culprit_and_an_idle_job_is_not_hung() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    job.run("allreduce; sync")?;
    assert_eq!(snapshot(&job, &[])?["findings"], json!([]));
    for report in hung(&mut job, |_| "jam; allreduce; sync".into())? {
        assert_only(&report, "hang", &[]);
        assert!(report["findings"][0]["summary"].as_str().unwrap().contains("the devices and the network"));
    }
    let mut command = tracer(["snapshot", "--fail-on-finding", "--pid", &job.pids()[0].to_string()]);
    let partial = command.output()?;
    assert!(
        partial.status.code() == Some(3) && String::from_utf8(partial.stdout)?.contains("1 of 2 ranks were recorded")
    );
    Ok(())
}

#[test]
fn a_rank_that_is_stuck_in_teardown_shows_its_open_call() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 3)?.start()?;
    job.run("allreduce; sync")?;
    for report in hung(&mut job, |rank| if rank == 2 { "jam frees; destroy" } else { "allreduce; sync" }.into())? {
        assert_only(&report, "hang", &[2]);
        assert!(
            report["findings"][0]["culprits"][0]["where"].as_str().unwrap().contains("ncclCommDestroy"),
            "{}",
            report["findings"]
        );
    }
    Ok(())
}

#[test]
fn different_collectives_in_one_place_are_a_mismatch() -> Result<()> {
    for (launch, wait) in [(Launch::nccl(NCCL_NEWEST, 3)?, "jam"), (Launch::ucc(UCC_NEWEST, 3)?, "")] {
        let mut job = launch.start()?;
        let line = |rank| {
            format!(
                "{wait}; {} count=300000; {}",
                if rank == 1 { "allgather" } else { "allreduce" },
                if wait.is_empty() { "" } else { "sync" }
            )
        };
        for report in &hung(&mut job, line)? {
            assert_only(report, "mismatch", &[1]);
        }
    }
    Ok(())
}

#[test]
fn each_field_that_differs_is_flagged_although_every_call_returns() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 3)?.start()?;
    let cases = [
        ("count", "allreduce count=409600", "allreduce count=409598"),
        ("dtype", "allgather", "allgather dtype=Int"),
        ("operation", "allreduce", "allreduce op=max"),
        ("root", "broadcast", "broadcast root=1"),
        ("order", "allreduce; allgather", "allgather; allreduce"),
    ];
    for (field, usual, odd) in cases {
        let report =
            verdict(&mut job, |rank| format!("repeat times=3; reduce; {}; sync", if rank == 2 { odd } else { usual }))?;
        assert_only(&report, "mismatch", &[2]);
        assert_eq!(report["findings"][0]["field"], field);
    }
    let report = verdict(&mut job, |rank| {
        format!("sleep ms=100; {}; sync", ["send peer=1 count=8", "recv peer=0 count=9", ""][rank])
    })?;
    assert_only(&report, "mismatch", &[]);
    assert_eq!(
        verdict(&mut job, |rank| format!("allreduce stream=s{rank}; sync stream=s{rank}"))?["findings"],
        json!([])
    );
    assert_only(&verdict(&mut job, |rank| ["reduce root=9 fails", "", ""][rank].into())?, "error", &[0]);
    Ok(())
}

#[test]
fn graph_replays_raise_no_hang_and_are_owned_up_to() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    job.run("allreduce; sync; capture_begin; allreduce; capture_end")?;
    (0..2).try_for_each(|rank| job.send(rank, &format!("repeat; sleep ms={}; replay; sync", rank)))?;
    let report = snapshot(&job, &[])?;
    assert!(
        report["findings"] == json!([]) && report["caveats"].to_string().contains("replays are not seen"),
        "{}",
        report["caveats"]
    );
    let unprobed = snapshot(&job, &["--no-probes"])?;
    assert!(
        unprobed["findings"] == json!([]) || unprobed["caveats"].to_string().contains("with no probes, graph replays"),
        "{unprobed}"
    );
    Ok(())
}

#[test]
fn the_late_rank_is_named_under_an_offset_a_drift_and_a_step_of_its_clock() -> Result<()> {
    for (launch, wait) in libraries()?.into_iter().step_by(2) {
        let mut job = launch.start()?;
        let mut captures = job
            .pids()
            .chunks(2)
            .map(|pids| Capture::start(attach(pids).args(["-o", "x.trec"])))
            .collect::<Result<Vec<_>>>()?;
        job.run_each(|rank| {
            format!("repeat times=30; sleep ms={}; allreduce count=1; {wait}", if rank == 2 { 50 } else { 10 })
        })?;
        captures.iter_mut().try_for_each(Capture::interrupt)?;
        let (first, second, skewed) =
            (captures[0].path("x.trec"), captures[1].path("x.trec"), captures[1].path("skewed.trec"));
        assert_only(&analyze(&[&first, &second])?, "straggler", &[2]);
        for fault in ["--offset-ms=-40", "--offset-ms=3000", "--drift-ppm=20000", "--step-ms=200"] {
            tracer(["lab", "skew", "--host=<img src=x onerror=alert(1)>", fault]).args([&second, &skewed]).read()?;
            let report = analyze(&[&first, &skewed])?;
            assert_only(&report, "straggler", &[2]);
            let row = &report["ranks"][2];
            let lag = row["lateness_ms"].as_f64().unwrap() / row["late"].as_f64().unwrap();
            assert!(
                (30.0..55.0).contains(&lag) && report["findings"][0]["clock_uncertainty_ms"].as_f64() < Some(15.0),
                "{fault}: {lag} ms"
            );
        }
        let page = captures[0].path("verdict.html");
        tracer(["analyze", "--html"]).args([&page, &first, &skewed]).read()?;
        let shown = browser(|command| command.arg("document").arg(&page))?;
        assert!(
            shown["events"] == json!([])
                && shown["text"].as_str().unwrap().contains("<img src=x")
                && shown["cells"].as_u64() > Some(20)
        );
    }
    Ok(())
}

#[test]
fn a_lasting_slowdown_is_found_within_a_recording_and_against_a_baseline() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 2)?.start()?;
    let mut record = |phases: &[u32]| -> Result<Capture> {
        let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
        phases
            .iter()
            .try_for_each(|ms| job.run(&format!("repeat times=15; sleep ms={ms}; allreduce count=1")).map(drop))?;
        capture.interrupt().map(|()| capture)
    };
    let (good, bad, turning) = (record(&[20])?, record(&[100])?, record(&[20, 100])?);
    assert_only(&analyze(&[&turning.path("x.trec")])?, "slowdown", &[]);
    assert_only(
        &json(tracer(["analyze"]).arg(bad.path("x.trec")).arg("--baseline").arg(good.path("x.trec")))?,
        "slowdown",
        &[],
    );
    let text = tracer(["analyze", "--fail-on-finding"]).arg(bad.path("x.trec")).read()?;
    assert!(text.starts_with("No finding. Next: ") && text.contains("Ruled out"), "{text}");
    Ok(())
}

#[test]
fn ten_healthy_runs_under_contention_and_a_pipeline_raise_no_finding() -> Result<()> {
    let mut hogs = Launch::functions(3)?.start()?;
    hogs.send_all("repeat; call")?;
    // An empty recording has no finding either.
    let assert_healthy = |report: Value, turns: u64| {
        let allreduce = report["collectives"].as_array().unwrap().iter().find(|it| it["name"] == "allreduce");
        assert_eq!(allreduce.map(|it| &it["calls"]), Some(&json!(4 * turns)), "{}", report["collectives"]);
        assert_eq!(report["findings"], json!([]));
    };
    for (launch, wait) in libraries()?.into_iter().step_by(2) {
        let mut job = launch.start()?;
        for run in 0..5 {
            let report = verdict(&mut job, |_| {
                format!(
                    "repeat times=40; {} ms={}; allreduce; allgather; {wait}",
                    ["spin", "sleep"][run % 2],
                    2 + 3 * run
                )
            })?;
            assert_healthy(report, 40);
        }
        let stage = |rank: usize| {
            let (before, after) =
                (format!("recv peer={}; {wait}", rank.wrapping_sub(1)), format!("send peer={}", rank + 1));
            format!(
                "repeat times=10; {}; sleep ms=15; {}; allreduce; {wait}",
                if rank > 0 { &before } else { "" },
                if rank < 3 { &after } else { "" }
            )
        };
        if !wait.is_empty() {
            assert_healthy(verdict(&mut job, stage)?, 10);
        }
    }
    Ok(())
}

#[test]
fn the_slow_stage_of_a_profiled_pipeline_is_named_and_not_the_stages_that_wait_for_it() -> Result<()> {
    // Four stages by four replicas, of which rank 0 computes 2.5 times slower.
    let report = analyze(&[&tracer_tests::repository().join("tests/cases/pipeline-slow-stage")])?;
    assert_only(&report, "straggler", &[0]);
    assert_eq!(report["findings"][0]["waiting_ranks"], json!([4, 8, 12]));
    assert_eq!(report["checks"]["hang"]["state"], "unchecked");
    Ok(())
}

#[test]
fn a_snapshot_rules_out_only_a_hang_and_an_exit_and_its_hint_has_the_targets_that_were_typed() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    job.send_all("repeat; allreduce; sync; sleep ms=5")?;
    let report = snapshot(&job, &[])?;
    let checks = report["checks"].as_object().unwrap();
    let clear: Vec<_> = checks.iter().filter(|(_, check)| check["state"] == "clear").map(|(kind, _)| kind).collect();
    assert_eq!(clear, ["exit", "hang"], "{checks:#?}");
    assert_eq!(report["ruled_out"].as_array().unwrap().len(), 2);
    assert!(checks.values().all(|check| check["why"].is_string()));
    let hint = format!("`tracer attach --pid {} -d 30s`", pid_list(&job.pids()));
    assert!(report["next"].as_str().unwrap().ends_with(&hint), "{}", report["next"]);
    Ok(())
}

#[test]
fn a_whole_recording_of_a_healthy_job_rules_out_what_it_could_have_shown() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 2)?.start()?;
    let report = verdict(&mut job, |_| "repeat times=30; sleep ms=40; allreduce count=1".into())?;
    for kind in ["straggler", "mismatch", "error", "exit"] {
        assert_eq!(report["checks"][kind]["state"], "clear", "{:#}", report["checks"]);
    }
    Ok(())
}

#[test]
fn a_hang_that_begins_while_the_probes_are_paused_is_not_ruled_out() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    let mut capture = Capture::start(attach(&job.pids()).args(["--max-overhead=0.001%", "-o", "x.trec"]))?;
    job.run("log on=0; repeat times=400; allreduce; sync; sleep ms=5")?;
    job.send(0, "allreduce; sync")?;
    std::thread::sleep(std::time::Duration::from_secs(4));
    capture.interrupt()?;
    let report = analyze(&[&capture.path("x.trec")])?;
    assert!(report["ranks"][0]["collectives"].as_u64() > Some(0), "{:#}", report["ranks"]);
    assert!(report["caveats"].to_string().contains("the probes were paused"), "{:#}", report["caveats"]);
    let hang = &report["checks"]["hang"];
    assert!(hang["state"] == "found" || hang["state"] == "unchecked", "{hang:#}");
    assert!(verdicts(&report).iter().all(|(_, culprits)| culprits == &[1]), "{:#}", report["findings"]);
    Ok(())
}
