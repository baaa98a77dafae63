//! Names for ranks, communicators and kinds of finding.

use crate::analysis::rules::Kind;
use crate::text::units::show_runs;
use crate::timeline::{Metadata, ProcessId};

pub fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Hang => "hang",
        Kind::Straggler => "straggler",
        Kind::Mismatch => "mismatch",
        Kind::Slowdown => "slowdown",
        Kind::HostBound => "host_bound",
        Kind::QueueStall => "queue_stall",
        Kind::Error => "error",
    }
}

fn sorted(numbers: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

pub fn ranks<'a>(meta: &Metadata, processes: impl IntoIterator<Item = &'a ProcessId>) -> Vec<u32> {
    sorted(processes.into_iter().filter_map(|&process| meta[process].rank))
}

/// `rank 3`, `ranks 0-2`, or for those that have no rank, `process 4242`.
pub fn named<'a>(meta: &Metadata, processes: impl IntoIterator<Item = &'a ProcessId> + Clone) -> String {
    let others = processes.clone().into_iter().filter(|&&id| meta[id].rank.is_none());
    let pids = sorted(others.map(|&id| meta[id].pid as u32));
    let mut lists = Vec::new();
    for (one, many, numbers) in [("rank", "ranks", ranks(meta, processes)), ("process", "processes", pids)] {
        if !numbers.is_empty() {
            lists.push(format!("{} {}", if numbers.len() == 1 { one } else { many }, show_runs(&numbers)));
        }
    }
    lists.join(" and ")
}

/// `communicator 4ce0…`, or where PyTorch's name is known, `group default_pg (communicator 4ce0…)`.
pub fn named_communicator(meta: &Metadata, communicator: &str) -> String {
    match meta.process_group(communicator) {
        Some(group) => format!("group {} (communicator {communicator})", group.title()),
        None => format!("communicator {communicator}"),
    }
}

/// With a capital, to start a sentence.
pub fn capital(text: String) -> String {
    text.split_at_checked(1).map_or(text.clone(), |(first, rest)| first.to_uppercase() + rest)
}
