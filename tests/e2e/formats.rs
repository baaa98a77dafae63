//! One recording in every format, each read by the tool that it is for.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::assets::{Arch, UCC_NEWEST, venv, wheel};
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::perfetto;
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, attach, expect_failure, tracer};

const HTA: &str = "import sys; from hta.trace_analysis import TraceAnalysis as T; t = T(trace_dir=sys.argv[1]).t
collective = t.symbol_table.get_sym_id_map()['collective_comm']
print({rank: int((t.get_trace(rank).cat == collective).sum()) for rank in sorted(t.traces)})";

#[test]
fn each_format_holds_what_the_job_did() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 3)?.start()?;
    job.take_log()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("repeat times=20; allreduce req=a count=10; bcast root=1 dtype=Long req=b; wait req=a; wait req=b; alltoallv count=2; alltoall count=4; barrier")?;
    job.run("sleep ms=300; allgather count=6")?;
    let (trace, logs) = (capture.stop()?, job.take_log()?);
    let export = |name: &str, options: &[&str]| {
        tracer(["export", "-o"])
            .args([capture.path(name), capture.path("trace.trec")])
            .args(options)
            .read()
            .map(|_| capture.path(name))
    };

    let queries = [
        perfetto::PROBLEMS,
        "select name, category, dur, extract_arg(arg_set_id, 'args.Seq'), extract_arg(arg_set_id, 'debug.Seq') from slice order by ts, dur",
        "select a.name, b.name, b.ts - a.ts from flow join slice a on a.id = slice_out join slice b on b.id = slice_in order by a.ts, b.ts",
        "select count(*) from counter",
    ];
    let mut answers = perfetto::query(&[&capture.path("trace.json"), &export("x.pftrace", &[])?], &queries)?;
    answers.iter_mut().flat_map(|answer| &mut answer[1]).for_each(|row| row.retain(|cell| cell != "null"));
    let calls = answers[0][1].iter().filter(|row| row[1] == "collective_comm").count();
    assert!(answers[0][0].is_empty() && calls == 3 * 101 && answers[0][2].len() == 2 * 101);
    assert_eq!(answers[1], answers[0]);
    assert_eq!(Trace::read(export("x.json.gz", &[])?)?.events, trace.events);

    let (start, _) = trace.unix_nanos(trace.named("ucc_allgather")[0]);
    let part = Trace::read(export("part.json", &["--ranks=0,2", &format!("--from={start}")])?)?;
    assert_eq!(
        part.of_category("collective_comm").iter().map(|it| &*it.name).collect::<Vec<_>>(),
        ["ucc_allgather"; 2]
    );
    assert!(
        expect_failure(tracer(["export", "--ranks=7", "-o", "-"]).arg(capture.path("trace.trec")), 1)?.contains("0-2")
    );

    let python = venv(&["pandas<3", "numpy", "plotly", "networkx", "psutil", "pydot", "pyyaml"])?.join("bin/python");
    let mut hta = Command::new(python);
    hta.args(["-B", "-c", HTA])
        .arg(export("ranks", &["--format=per-rank"])?)
        .env("PYTHONPATH", wheel("HolisticTraceAnalysis", "0.5.0", Arch::HOST)?);
    assert_eq!(hta.read()?.lines().last(), Some("{0: 101, 1: 101, 2: 101}"));

    let (comms, param) = (export("comms", &["--format=comms"])?, export("param", &["--format=param"])?);
    for (rank, mut log) in logs.into_iter().enumerate() {
        log.sort_by_key(|call| call.start_ns);
        let records: Vec<Value> = serde_json::from_slice(&fs::read(comms.join(format!("rank{rank}.json")))?)?;
        let (waits, calls): (Vec<_>, Vec<_>) = records.iter().partition(|record| record["comms"] == "wait");
        assert!(
            calls.len() == log.len()
                && waits.len() == log.len()
                && records.iter().zip(0..).all(|(record, number)| record["seqnum"] == number)
        );
        for (record, call) in calls.iter().zip(&log) {
            let name = call.args["Collective name"]
                .as_str()
                .unwrap()
                .to_uppercase()
                .replace("ALLTOALLV", "ALLTOALL")
                .replace("ALLTOALL", "ALLTOALL_BASE");
            assert!(
                record["comms"] == name
                    && record["world_size"] == 3
                    && (record["devType"] == "CPU" || name == "BARRIER"),
                "{record}"
            );
            for (ours, logged) in [
                ("in_msg_size", "In msg nelems"),
                ("out_msg_size", "Out msg nelems"),
                ("dtype", "dtype"),
                ("root", "Root"),
            ] {
                assert_eq!(record.get(ours), call.args.get(logged), "{record}");
            }
        }
        let replayed: Vec<Value> = serde_json::from_slice(&fs::read(param.join(format!("{rank}.json")))?)?;
        assert_eq!(
            replayed
                .iter()
                .filter(|it| it["comms"] == "all_to_allv" && it["in_split"].is_array() && it["out_split"].is_array())
                .count(),
            40
        );
        // The keys of PARAM's `dtypeMap`.
        let known = ["float", "double", "half", "bfloat16", "int", "long", "short", "char", "byte", "bool"];
        let dtypes: Vec<_> = replayed.iter().filter_map(|it| it["dtype"].as_str()).collect();
        assert!(dtypes.len() >= 40 && dtypes.iter().all(|dtype| known.contains(dtype)), "{dtypes:?}");
    }
    Ok(())
}

#[test]
fn param_is_told_of_every_group_on_every_rank() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 4)?.start()?;
    job.run_each(|rank| format!("team name=half id=5 members={}", ["0,2", "1,3"][rank % 2]))?;
    let mut capture = Capture::start(attach(&job.pids()).args(["-o", "x.trec"]))?;
    job.run("bcast team=half root=1")?;
    capture.interrupt()?;
    tracer(["export", "--format=param", "-o"]).args([capture.path("param"), capture.path("x.trec")]).read()?;
    for rank in 0..4 {
        let records: Vec<Value> = serde_json::from_slice(&fs::read(capture.path(&format!("param/{rank}.json")))?)?;
        let [even, odd, call, _wait] = &records[..] else { panic!("{records:?}") };
        assert_eq!([&even["global_ranks"], &odd["global_ranks"]], [&json!([0, 2]), &json!([1, 3])]);
        assert_eq!((&call["pg_id"], &call["root"]), (&[even, odd][rank % 2]["pg_id"], &json!(2 + rank % 2)));
    }
    Ok(())
}
