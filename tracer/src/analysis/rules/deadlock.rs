//! A hang in which the ranks disagree on what comes next. It is reported as a `mismatch`.

use std::collections::{BTreeMap, BTreeSet};

use super::hang::{Awaited, awaited};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::waiting::{Blocked, Cycle, WaitGraph};
use crate::timeline::CollectiveKind;
use crate::timeline::snapshot::Duty;

#[derive(Debug)]
pub enum Deadlock {
    /// Each waits for a collective that another has not entered.
    Crossed,
    /// Each waits in a call that another would get to only after its own.
    Calls(Vec<Blocked>),
    /// The stacks show the ranks in these collectives, the largest side first.
    Different(Vec<(CollectiveKind, Ranks)>),
}

/// With its culprits, and what they wait in.
pub fn find(evidence: &Evidence, graph: &WaitGraph) -> Option<(Deadlock, Ranks, Awaited)> {
    if let Some(cycle) = graph.cycle(&Ranks::new()) {
        if cycle.calls.is_empty() {
            let split = *cycle.splits.iter().max_by_key(|&&split| graph.sides(split).0.len())?;
            return Some((Deadlock::Crossed, odd_ones_out(evidence, graph, &cycle), awaited(evidence, graph, split)));
        }
        // Ranks that post their transfers early seem to wait for each other, while it may be for one that is absent.
        if evidence.job.absent.count == 0 {
            return Some(of_calls(cycle.calls));
        }
    }
    if let Some(calls) = graph.crossed_calls() {
        return Some(of_calls(calls));
    }
    // A rank that is behind may be held up in another communicator, if there is one.
    by_stacks(evidence).filter(|_| !graph.has_edges() || evidence.job.communicators.len() == 1)
}

fn of_calls(calls: Vec<Blocked>) -> (Deadlock, Ranks, Awaited) {
    let awaited = Awaited {
        collective: Some(calls[0].kind.name().into()),
        seq: None,
        communicator: calls[0].communicator.clone(),
    };
    (Deadlock::Calls(calls), Ranks::new(), awaited)
}

/// The minority without which there would be no cycle. Only the smallest communicator votes: in a larger one, a victim
/// that was left waiting in the smaller is a minority too.
fn odd_ones_out(evidence: &Evidence, graph: &WaitGraph, cycle: &Cycle) -> Ranks {
    let size = |communicator: &str| evidence.meta[evidence.job.communicators[communicator][0]].size;
    let smallest = cycle.splits.iter().map(|split| size(split.series.communicator)).min();
    let mut minorities = BTreeSet::new();
    for &split in cycle.splits.iter().filter(|split| Some(size(split.series.communicator)) == smallest) {
        let (ahead, behind) = graph.sides(split);
        let (fewer, more) = if ahead.len() < behind.len() { (ahead, behind) } else { (behind, ahead) };
        if evidence.job.is_majority(split.series.communicator, more.len()) {
            minorities.insert(fewer);
        }
    }
    minorities.retain(|ranks| graph.cycle(ranks).is_none());
    let fewest = minorities.iter().min_by_key(|ranks| ranks.len());
    fewest.filter(|fewest| minorities.iter().all(|other| fewest.is_subset(other))).cloned().unwrap_or_default()
}

/// Only a library that runs its collectives on the host shows them on a stack.
fn by_stacks(evidence: &Evidence) -> Option<(Deadlock, Ranks, Awaited)> {
    let running = |rank: Rank| -> BTreeSet<_> {
        let threads = evidence.situation.look(rank.process).into_iter().flat_map(|look| &look.threads);
        threads.filter_map(|thread| if let Some(Duty::Runs(kind)) = thread.duty { Some(kind) } else { None }).collect()
    };
    let mut by_kind: BTreeMap<CollectiveKind, Ranks> = BTreeMap::new();
    for rank in evidence.job.ranks() {
        let kinds = running(rank);
        if kinds.len() != 1 || !evidence.stance(rank).is_stalled {
            return None;
        }
        by_kind.entry(*kinds.first()?).or_default().insert(rank);
    }
    let mut sides: Vec<_> = by_kind.into_iter().collect();
    sides.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
    let [(kind, most), rest @ ..] = &sides[..] else { return None };
    // In another group, the ranks may be waiting for one that is absent.
    if rest.is_empty() || evidence.job.absent.count > 0 {
        return None;
    }
    let has_majority = most.len() * 2 > evidence.job.recorded();
    let culprits = rest.iter().flat_map(|(_, ranks)| ranks).copied().filter(|_| has_majority).collect();
    let awaited = Awaited { collective: Some(kind.name().into()), ..Awaited::default() };
    Some((Deadlock::Different(sides), culprits, awaited))
}
