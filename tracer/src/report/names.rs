//! Names for ranks, communicators and kinds of finding.

use std::collections::BTreeMap;

use crate::analysis::job::{Absent, Rank, Ranks};
use crate::analysis::rules::Kind;
use crate::text::units::show_runs;
use crate::text::with_aside;
use crate::timeline::Metadata;

pub fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Hang => "hang",
        Kind::Straggler => "straggler",
        Kind::Mismatch => "mismatch",
        Kind::Slowdown => "slowdown",
        Kind::HostBound => "host_bound",
        Kind::QueueStall => "queue_stall",
        Kind::Error => "error",
        Kind::Exit => "exit",
        Kind::Stall => "stall",
        Kind::Jitter => "jitter",
    }
}

fn sorted(numbers: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

pub fn numbers<'a>(ranks: impl IntoIterator<Item = &'a Rank>) -> Vec<u32> {
    sorted(ranks.into_iter().filter_map(|rank| rank.number))
}

/// `rank 3 (stage 1)`, `ranks 0-2`, or in a job of several worlds, `rank 1 (ray::Rollout) and ranks 0-1 (ray::Trainer)`.
pub fn named<'a>(meta: &Metadata, ranks: impl IntoIterator<Item = &'a Rank>) -> String {
    let mut worlds: BTreeMap<_, Vec<Rank>> = BTreeMap::new();
    for &rank in ranks {
        worlds.entry(meta[rank.process].world.as_deref()).or_default().push(rank);
    }
    let show = |(world, ranks): (_, Vec<Rank>)| {
        let aside = if let [only] = ranks[..] { meta[only.process].role.as_deref() } else { world };
        with_aside(numbered(meta, &ranks), aside)
    };
    worlds.into_iter().map(show).collect::<Vec<_>>().join(" and ")
}

/// `rank 3`, `ranks 0-2`, or for those that have no number, `process 4242`.
fn numbered(meta: &Metadata, ranks: &[Rank]) -> String {
    let others = ranks.iter().filter(|rank| rank.number.is_none());
    let pids = sorted(others.map(|rank| meta[rank.process].pid as u32));
    let mut lists = Vec::new();
    for (one, many, numbers) in [("rank", "ranks", numbers(ranks)), ("process", "processes", pids)] {
        if !numbers.is_empty() {
            lists.push(format!("{} {}", if numbers.len() == 1 { one } else { many }, show_runs(&numbers)));
        }
    }
    lists.join(" and ")
}

/// As `rank 3 has` or `ranks 0-2 have`.
pub fn subject(meta: &Metadata, ranks: &Ranks, one: &str, many: &str) -> String {
    format!("{} {}", named(meta, ranks), if ranks.len() == 1 { one } else { many })
}

pub fn absent(absent: &Absent) -> String {
    match absent.numbers[..] {
        [] => format!("{} of the ranks", absent.count),
        [only] => format!("rank {only}"),
        _ => format!("ranks {}", show_runs(&absent.numbers)),
    }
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
