//! Holds what `tracer` reads of PyTorch's Flight Recorder against the job's own dump.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use crate::job::Job;
use crate::tracer::{json, pid_list, tracer};

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A snapshot's report, from looking alone.
pub fn look(job: &Job) -> Result<Value> {
    json(&mut tracer(["snapshot", "--no-probes", "--interval=100ms", "--pid", &pid_list(&job.pids())]))
}

/// The members of a process that have a history, for the library `gloo` or `c10d`.
pub fn members<'a>(process: &'a Value, library: &str) -> Vec<&'a Value> {
    list(&process["members"]).iter().filter(|it| it["library"] == library && !it["history"].is_null()).collect()
}

/// Every call of a process with its group and its operation, oldest first.
pub fn calls(process: &Value, library: &str) -> Vec<Value> {
    let mut calls = Vec::new();
    for member in members(process, library) {
        for call in list(&member["history"]["calls"]) {
            let mut call = call.clone();
            call["operation"] = member["history"]["operations"][call["operation"].as_u64().unwrap() as usize].clone();
            call["group"] = member["process_group"].clone();
            calls.push(call);
        }
    }
    calls.sort_by_key(|call| call["number"].as_u64());
    calls
}

/// `backend` is `nccl` or `gloo`. The job must be at rest, and each of its rings must have wrapped.
pub fn assert_histories_equal_dumps(job: &mut Job, backend: &str) -> Result<()> {
    // PyTorch's watchdog takes up to a second to notice the last calls' end.
    let name = if backend == "nccl" { "backend()" } else { "'gloo'" };
    job.run(&format!("time.sleep(1.5); import dumps; dumps.write({name})"))?;
    let report = look(job)?;
    let library = if backend == "nccl" { "c10d" } else { backend };
    for (rank, pid) in job.pids().into_iter().enumerate() {
        let process = list(&report["processes"]).iter().find(|process| process["pid"] == pid).unwrap();
        let dump: Value = serde_json::from_slice(&fs::read(job.dir().join(format!("json-dumps/rank{rank}.json")))?)?;
        let entries = list(&dump["entries"]);
        assert!(entries[0]["record_id"].as_u64() > Some(0), "the ring has not wrapped");
        // A group that is split from one of `nccl-lazy` has another backend, and so is in another dump.
        let is_dumped =
            |group: &Value| backend == "gloo" || dump["pg_config"].get(group["name"].as_str().unwrap()).is_some();
        let mut calls = calls(process, library);
        calls.retain(|call| is_dumped(&call["group"]));
        assert_calls_equal(&calls, entries, backend, &report["caveats"]);
        for member in members(process, library).into_iter().filter(|member| is_dumped(&member["process_group"])) {
            assert_group_equal(member, &dump, backend);
        }
    }
    Ok(())
}

fn tensors(entry: &Value, side: &str) -> Value {
    let sizes = list(&entry[format!("{side}_sizes")]).iter();
    let dtypes = list(&entry[format!("{side}_dtypes")]);
    sizes.zip(dtypes).map(|(sizes, dtype)| json!({"sizes": sizes, "dtype": dtype})).collect()
}

fn assert_calls_equal(calls: &[Value], entries: &[Value], backend: &str, caveats: &Value) {
    // The entry that ends a batch is no call.
    let is_call = |entry: &&Value| entry["profiling_name"] != "nccl:coalesced";
    assert_eq!(calls.len(), entries.iter().filter(is_call).count(), "{caveats}");
    for (call, entry) in calls.iter().zip(entries.iter().filter(is_call)) {
        let operation = &call["operation"];
        let read = json!([
            call["number"],
            [call["group"]["name"], call["group"]["description"]],
            operation["name"],
            call["created"],
            operation["inputs"],
            operation["outputs"],
        ]);
        let dumped = json!([
            entry["record_id"],
            entry["process_group"],
            entry["profiling_name"],
            entry["time_created_ns"],
            tensors(entry, "input"),
            tensors(entry, "output"),
        ]);
        assert_eq!(read, dumped);

        if entry["is_p2p"] == true {
            let peer = entry["profiling_name"].as_str().unwrap().rsplit(['>', '-']).next().unwrap();
            assert_eq!(operation["peer"].to_string(), peer);
            assert_eq!(call["transfer_seq"], entry["p2p_seq_id"]);
        } else {
            // Gloo's `Seq` is the tag that it gives a collective, which starts at zero.
            let seq = entry["collective_seq_id"].as_u64().unwrap() - u64::from(backend == "gloo");
            assert_eq!(call["seq"], seq);
        }
        // The calls of a batch end when the batch does.
        if call["is_batched"].is_null() {
            assert_eq!(call["state"] == "completed", entry["retired"], "{call} and {entry}");
            assert_eq!(call["completed"].as_u64().unwrap_or(0), entry["time_discovered_completed_ns"]);
        }
    }
}

fn assert_group_equal(member: &Value, dump: &Value, backend: &str) {
    let name = member["process_group"]["name"].as_str().unwrap();
    let history = &member["history"];
    if let Some(entry) = list(&dump["entries"]).iter().find(|entry| entry["process_group"][0] == name) {
        let status = &dump["pg_status"][entry["pg_id"].to_string()];
        for stage in ["enqueued", "started", "completed"] {
            let read = history["status"][stage].as_i64().unwrap_or(-1);
            assert_eq!(read.to_string(), status[format!("last_{stage}_collective")], "{stage} in group {name}");
        }
    }
    // Gloo files the members of all its groups under one empty name.
    if backend == "nccl" {
        let mut ranks = Vec::new();
        for run in history["members"].as_str().unwrap().split(',') {
            let (first, last) = run.trim().split_once('-').unwrap_or((run.trim(), run.trim()));
            ranks.extend(first.parse::<u32>().unwrap()..=last.parse().unwrap());
        }
        assert_eq!(format!("{ranks:?}"), dump["pg_config"][name]["ranks"]);
    }
}
