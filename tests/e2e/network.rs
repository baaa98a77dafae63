//! Below the host: rings that the double plays on the real libnccl's connections.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::assets::{self, NCCL_NEWEST};
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::process::wait_for;
use tracer_tests::trace::{Event, Trace};
use tracer_tests::tracer::{Capture, attach, json, pid_list, tracer};

fn snapshot(job: &Job) -> Result<Value> {
    json(&mut tracer(["snapshot", "--no-probes", "--pid", &pid_list(&job.pids())]))
}

/// Runs short rings until the sampler, which starts at a rank's first call, has had time to find them.
fn attach_and_settle(job: &mut Job, options: &[&str]) -> Result<Capture> {
    let capture = Capture::start(attach(&job.pids()).args(options))?;
    job.run("repeat times=4; ring; sync; sleep ms=400")?;
    job.take_log()?;
    Ok(capture)
}

fn analyze(recording: &Path) -> Result<Value> {
    json(tracer(["analyze"]).arg(recording))
}

fn has_arrow(trace: &Trace, from: &Event, to: &Event) -> bool {
    let ids = |phase: &str, span: &Event| -> Vec<_> {
        let ends = trace.events.iter().filter(|it| it.cat == "network" && it.ph == phase && span.contains(it));
        ends.map(|end| end.id.clone()).collect()
    };
    ids("s", from).iter().any(|id| ids("f", to).contains(id))
}

#[test]
fn each_collective_has_the_time_that_its_device_logged_and_is_joined_to_its_call() -> Result<()> {
    let mut job = Launch::ring(NCCL_NEWEST, 2, 1)?.start()?;
    let mut capture = attach_and_settle(&mut job, &[])?;
    // The hosts enqueue all of them at once, and each has another size.
    job.run(
        "ring loops=2 slice_us=30000; ring loops=4 slice_us=30000; ring loops=3 slice_us=30000; sync; sleep ms=200",
    )?;
    let trace = capture.stop()?;

    for (pid, log) in job.pids().into_iter().zip(job.take_log()?) {
        let kernels: Vec<_> = log.iter().filter(|call| call.name == "kernel").collect();
        assert_eq!(kernels.len(), 3);
        for (call, kernel) in log.iter().filter(|call| call.is_collective()).zip(kernels) {
            let with_seq = |category| {
                let spans =
                    trace.spans(|it| it.cat == category && it.pid == pid && it.args.get("Seq") == call.args.get("Seq"));
                assert_eq!(spans.len(), 1, "{category} spans of {call:?}");
                spans[0]
            };
            let span = with_seq("collective_network");
            let logged_micros = (kernel.end_ns - kernel.start_ns) as f64 / 1e3;
            assert!((span.dur / logged_micros - 1.0).abs() < 0.1, "{span:?} took {logged_micros} us");
            assert_eq!(
                [span.arg("Timing"), span.arg("In msg nelems")],
                [&json!("network"), &call.args["In msg nelems"]]
            );
            let bytes = 4.0 * call.args["In msg nelems"].as_f64().unwrap();
            assert!((span.arg("algbw_gbps").as_f64().unwrap() * logged_micros * 1e3 / bytes - 1.0).abs() < 0.1);
            assert!(span.arg("sampling error (us)").as_f64() > Some(0.0));
            assert!(has_arrow(&trace, with_seq("collective_comm"), span));
        }
        let mut lanes: Vec<_> =
            trace.spans(|it| it.cat == "connection" && it.pid == pid).iter().map(|it| it.tid.to_string()).collect();
        lanes.sort();
        lanes.dedup();
        assert_eq!(lanes.len(), 4, "two channels, each with a send and a receive");
    }
    let report = analyze(&capture.path("trace.trec"))?;
    assert_eq!(report["findings"], json!([]));
    assert_eq!(
        [&report["collectives"][0]["timing"], &report["collectives"][0]["calls"]],
        [&json!("network"), &json!(14)]
    );
    let links: Vec<_> =
        report["links"].as_array().unwrap().iter().map(|it| json!([it["from"], it["to"], it["nic"]])).collect();
    assert_eq!(links, [json!([0, 1, "lo"]), json!([1, 0, "lo"])]);
    Ok(())
}

#[test]
fn clocks_that_are_far_apart_make_no_link_slow() -> Result<()> {
    let mut job = Launch::ring(NCCL_NEWEST, 2, 1)?.start()?;
    let start = |pid: u32| Capture::start(attach(&[pid]).args(["-o", "x.trec"]));
    let mut captures = job.pids().into_iter().map(start).collect::<Result<Vec<_>>>()?;
    job.run("repeat times=20; ring loops=2 slice_us=10000; sync")?;
    captures.iter_mut().try_for_each(Capture::interrupt)?;
    let skewed = captures[1].path("skewed.trec");
    for offset in ["--offset-ms=-3000", "--offset-ms=20", "--offset-ms=150"] {
        tracer(["lab", "skew", "--host=second", offset]).args([&captures[1].path("x.trec"), &skewed]).read()?;
        let report = json(tracer(["analyze"]).args([&captures[0].path("x.trec"), &skewed]))?;
        assert_eq!(report["links"].as_array().unwrap().len(), 2, "{offset}");
        assert_eq!(report["findings"], json!([]), "{offset}");
    }
    Ok(())
}

#[test]
fn the_collectives_of_a_graph_are_timed_as_it_is_replayed() -> Result<()> {
    let mut job = Launch::ring("2.27.5", 2, 1)?.start()?;
    job.run("capture_begin; ring slice_us=40000; capture_end")?;
    let mut capture = attach_and_settle(&mut job, &[])?;
    job.run("repeat times=3; replay; sync; sleep ms=100")?;
    let trace = capture.stop()?;
    for pid in job.pids() {
        let replayed = trace.spans(|it| {
            it.cat == "collective_network" && it.pid == pid && it.dur > 150e3 && !it.args.contains_key("Seq")
        });
        assert_eq!(replayed.len(), 3, "{:?}", trace.of_category("collective_network"));
    }
    Ok(())
}

#[test]
fn nccls_progress_counters_show_that_a_job_which_only_replays_graphs_gets_on() -> Result<()> {
    let launch =
        Launch::nccl(NCCL_NEWEST, 2)?.envs("NCCL_PROGRESS_COUNTERS=1 NCCL_PROGRESS_COUNTER_MONITOR_POLL_MS=100");
    let mut job = launch.start()?;
    // The double finds the block as NCCL first copies it.
    job.run("allreduce; sync; sleep ms=2000; capture_begin; allreduce; capture_end; repeat times=6; replay; sync")?;
    let counted = |report: &Value| report["processes"][0]["members"][0]["connections"]["device_counters"][0].as_u64();
    wait_for("the copy of the counters", || Ok((counted(&snapshot(&job)?) >= Some(6)).then_some(())))?;

    // Rank 0 is always found waiting, and rank 1 asleep.
    job.send(0, "repeat; replay; sync")?;
    job.send(1, "repeat; sleep ms=100; replay")?;
    let report = snapshot(&job)?;
    assert_eq!(json!([report["findings"], report["processes"][0]["moved"]]), json!([[], true]));
    Ok(())
}

#[test]
fn sampling_can_be_turned_off() -> Result<()> {
    let mut job = Launch::ring(NCCL_NEWEST, 2, 1)?.start()?;
    let trace = attach_and_settle(&mut job, &["--no-network-samples"])?.stop()?;
    assert_eq!([trace.of_category("collective_comm").len(), trace.of_category("connection_samples").len()], [8, 0]);
    Ok(())
}

#[test]
fn a_snapshot_says_whom_each_connection_waits_for_and_names_the_stopped_device() -> Result<()> {
    let mut job = Launch::ring(NCCL_NEWEST, 3, 1)?.start()?;
    job.run_each(|rank| if rank == 2 { "device stop" } else { "" }.into())?;
    job.send_all("ring; sync")?;
    let report = wait_for("a hang", || Ok(Some(snapshot(&job)?).filter(|report| report["findings"] != json!([]))))?;
    let finding = &report["findings"][0];
    assert_eq!(
        json!([finding["cause"], finding["culprits"][0]["rank"], finding["waiting_ranks"]]),
        json!(["device", 2, [0, 1]])
    );

    for process in report["processes"].as_array().unwrap() {
        let operations = process["members"][0]["connections"]["operations"].as_array().unwrap();
        let receives: Vec<_> = operations.iter().filter(|it| it["end"]["side"] == "receive").collect();
        let rank = process["rank"].as_u64().unwrap();
        let expected = json!([(rank + 2) % 3, "allreduce", "lo", if rank == 2 { "device" } else { "peer" }]);
        assert_eq!(receives.len(), 2);
        for it in receives {
            assert_eq!(json!([it["end"]["peer"], it["collective"], it["nic"], it["waits_for"]]), expected);
        }
    }
    Ok(())
}

#[test]
fn a_device_that_waits_in_another_communicator_is_not_blamed() -> Result<()> {
    let mut job = Launch::ring(NCCL_NEWEST, 4, 1)?.start()?;
    job.run_each(|rank| format!("split comm=pair color={}", rank / 2))?;
    job.run("ring comm=pair; sync")?;
    job.run_each(|rank| if rank == 3 { "device stop" } else { "" }.into())?;
    // Rank 2 waits for rank 3 in their pair, and so leaves what rank 1 sends it in the world untouched.
    job.send_all("ring comm=pair; ring; sync")?;
    let report = wait_for("a hang", || Ok(Some(snapshot(&job)?).filter(|report| report["findings"] != json!([]))))?;
    let culprits: Vec<_> = report["findings"][0]["culprits"].as_array().unwrap().iter().map(|it| &it["rank"]).collect();
    assert_eq!(culprits, [3], "{}", report["findings"]);
    Ok(())
}

#[test]
fn what_the_connections_cannot_show_is_said_and_no_one_is_blamed() -> Result<()> {
    let over_sockets = |launch: Launch| launch.envs("NCCL_SHM_DISABLE=1 NCCL_PROTO=LL");
    for (launch, words) in [
        (over_sockets(Launch::nccl(NCCL_NEWEST, 2)?), "protocols for small messages"),
        (over_sockets(Launch::nccl_at(&assets::stripped_nccl("2.27.5")?, 2)?), "connections cannot be read"),
    ] {
        let mut job = launch.start()?;
        job.send(1, "allreduce; sync; device stop; allreduce; sync")?;
        job.send(0, "allreduce; sync; allreduce; sync")?;
        let report =
            wait_for("a hang", || Ok(Some(snapshot(&job)?).filter(|it| it["findings"][0]["cause"] == "unknown")))?;
        assert_eq!(report["findings"][0]["culprits"], json!([]));
        assert!(format!("{} {}", report["findings"], report["caveats"]).contains(words), "{report}");
    }
    Ok(())
}
