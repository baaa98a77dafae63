//! Four ranks of real torch_npu on the CANN double, attached to after their communicators were made.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use serde_json::json;
use tracer_tests::job::Launch;
use tracer_tests::recorder::look;
use tracer_tests::tracer::{Capture, attach};

#[test]
fn groups_from_a_rank_table_are_known_in_traces_and_snapshots() -> Result<()> {
    let table = tempfile::NamedTempFile::new()?;
    fs::write(&table, r#"{"version": "1.0", "status": "completed", "server_list": []}"#)?;
    let launch = Launch::npus(4)?.env("RANK_TABLE_FILE", table.path());
    let mut job = launch.first_line("prepare(0); join(); split()").start()?;
    let log = fs::read_to_string(job.dir().join("cann.jsonl"))?;
    assert!(log.contains("HcclCommInitClusterInfoConfig") && log.contains("HcclCreateSubCommConfig"), "{log}");

    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("pipeline()")?;
    let trace = capture.stop()?;
    let report = look(&job)?;
    let mut communicators = BTreeSet::new();
    for (rank, pid) in job.pids().into_iter().enumerate() {
        let stage = rank / 2;
        let spans = trace.collectives(pid);
        let keys = ["Collective name", "Process Group Description", "Rank", "Group size", "Seq"];
        let traced: Vec<_> = spans.iter().map(|span| json!(keys.map(|key| span.arg(key)))).collect();
        // The world has had the allreduce of `join` and that of `split`.
        let expected = [
            json!([if stage == 0 { "send" } else { "recv" }, "pipeline", stage, 2, null]),
            json!(["allreduce", "pipeline", stage, 2, 1]),
            json!(["allreduce", "default_pg", rank, 4, 2]),
        ];
        assert_eq!(traced, expected);
        assert_eq!(spans[0].arg(["Dst Rank", "Src Rank"][stage]), 1 - stage);
        communicators.insert((rank % 2, spans[1].arg("Communicator").as_str().unwrap()));

        let process = report["processes"].as_array().unwrap().iter().find(|it| it["pid"] == pid).unwrap();
        let members = process["members"].as_array().unwrap().iter();
        let found: Vec<_> = members.map(|it| json!([it["rank"], it["size"], it["series"][0]["enqueued"]])).collect();
        assert_eq!(found, [json!([rank, 4, 3]), json!([stage, 2, 2])], "{}", process["unread"]);
    }
    let names: BTreeSet<_> = communicators.iter().map(|(_, name)| name).collect();
    assert_eq!((communicators.len(), names.len()), (2, 2), "each pipeline has one communicator of its own");
    Ok(())
}
