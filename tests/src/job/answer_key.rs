//! A workload's own log, and the comparison of a trace with it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::trace::{Event, Trace};

/// One library call, as the workload saw it.
#[derive(Clone, Debug, Deserialize)]
pub struct Call {
    pub name: String,
    pub tid: u64,
    /// Unix time just before the call, and just after it or its completion.
    pub start_ns: i64,
    pub end_ns: i64,
    /// The workload's name for the communicator: alike on its members, and different between communicators.
    pub group: String,
    /// What the trace should say, under the trace's keys.
    pub args: Map<String, Value>,
}

impl Call {
    pub fn is_step(&self) -> bool {
        self.name == "step"
    }

    pub fn is_collective(&self) -> bool {
        self.args.contains_key("Collective name")
    }
}

/// Keys that must be absent from a span unless the log has them.
const ONLY_IF_LOGGED: [&str; 9] =
    ["dtype", "In split size", "Out split size", "Reduce op", "Root", "Src Rank", "Dst Rank", "Seq", "unfinished"];
/// Room for the conversion from the monotonic clock to Unix time.
const CLOCK_SLACK_NS: i64 = 200_000;

/// Holds that the collectives of the trace are exactly those of the logs, which go with `pids` by rank: in order, on
/// the right thread, at the right time and with every argument but those in `ignored`.
#[track_caller]
pub fn assert_trace_equals_log(trace: &Trace, pids: &[u32], logs: &[Vec<Call>], ignored: &[&str]) {
    let mut communicators = BTreeMap::new();
    assert!(logs.iter().flatten().any(Call::is_collective), "the workload logged no collective");
    for (rank, (&pid, log)) in pids.iter().zip(logs).enumerate() {
        let mut calls: Vec<_> = log.iter().filter(|call| call.is_collective()).collect();
        calls.sort_by_key(|call| call.start_ns);
        let spans = trace.collectives(pid);
        let traced: Vec<_> = spans.iter().map(|span| &span.name).collect();
        assert_eq!(traced, calls.iter().map(|call| &call.name).collect::<Vec<_>>(), "the calls of rank {rank}");

        for (call, span) in calls.into_iter().zip(spans) {
            let context = format!("rank {rank}\n  logged {call:?}\n  traced {span:?}");
            let keys = call.args.keys().map(String::as_str).chain(ONLY_IF_LOGGED);
            for key in keys.filter(|key| !ignored.contains(key)) {
                assert_eq!(argument(span, key).as_ref(), call.args.get(key), "{key} on {context}");
            }
            let (start, end) = trace.unix_nanos(span);
            assert!(
                call.start_ns - CLOCK_SLACK_NS <= start && end <= call.end_ns + CLOCK_SLACK_NS,
                "time on {context}"
            );
            // A UCC collective may overlap others, and then has a lane of its own.
            assert!(call.name.starts_with("ucc_") || span.tid == call.tid, "thread on {context}");
            if !ignored.contains(&"Communicator") {
                let id = span.args.get("Communicator").unwrap_or_else(|| panic!("no Communicator on {context}"));
                assert_eq!(*communicators.entry(&call.group).or_insert(id), id, "Communicator on {context}");
            }
        }
    }
    for (group, id) in &communicators {
        let twins = communicators.values().filter(|other| *other == id).count();
        assert_eq!(twins, 1, "{group} is merged with another communicator: {communicators:?}");
    }
}

/// A handle may be written as hexadecimal text, since JSON readers round large numbers.
fn argument(span: &Event, key: &str) -> Option<Value> {
    let value = span.args.get(key)?;
    let handle = value.as_str().and_then(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
    Some(handle.map_or_else(|| value.clone(), Value::from))
}
