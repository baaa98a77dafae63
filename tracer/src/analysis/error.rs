//! `error`: a library call reported a failure.

use super::facts::Facts;
use super::report::{Finding, Kind, culprits, named};
use crate::timeline::Metadata;

const NCCL: [&str; 7] = [
    "success",
    "unhandled CUDA error",
    "system error",
    "internal error",
    "invalid argument",
    "invalid usage",
    "remote error",
];
const UCC: [&str; 9] = [
    "OK",
    "not supported",
    "not implemented",
    "invalid parameter",
    "no memory",
    "no resource",
    "no message",
    "not found",
    "timed out",
];

pub fn find(meta: &Metadata, facts: &Facts) -> Vec<Finding> {
    let findings = facts.failures.iter().map(|((name, result), failure)| {
        let meaning = match name {
            _ if name.starts_with("nccl") => NCCL.get(*result as usize),
            _ if name.starts_with("ucc_") => UCC.get(result.unsigned_abs() as usize),
            _ => None,
        };
        let (meaning, processes) =
            (meaning.map(|meaning| format!(" ({meaning})")).unwrap_or_default(), failure.processes.iter().copied());
        let times = if failure.count == 1 { String::new() } else { format!(", {} times", failure.count) };
        let summary = format!("{name} returned {result}{meaning} on {}{times}.", named(meta, processes.clone()));
        // These two report another rank's fault.
        let is_victim = meaning.contains("timed out") || meaning.contains("remote");
        let culprits = culprits(meta, processes.filter(|_| !is_victim), |_| Some(format!("in {name}")));
        Finding { culprits, ..Finding::new(Kind::Error, summary) }
    });
    findings.collect()
}
