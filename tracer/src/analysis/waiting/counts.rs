//! How many collectives each member had entered at the end, where that is known.

use std::collections::BTreeMap;

use super::Split;
use crate::analysis::Evidence;
use crate::analysis::job::Rank;
use crate::timeline::{CollectiveKind, MemberId};

/// The probes of one process go live within this of each other.
const TOGETHER_NANOS: u64 = 1_000_000;

/// The collectives of a communicator that are numbered together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Series<'a> {
    pub communicator: &'a str,
    /// `None` for all kinds.
    pub kind: Option<CollectiveKind>,
}

pub struct Count {
    pub rank: Rank,
    pub member: MemberId,
    /// The `Seq` that it would use next.
    pub next: u64,
    /// Where completion shows, a member whose collectives are all done waits for no one, and one that is inside a
    /// collective is not behind.
    pub can_wait: bool,
    pub can_be_awaited: bool,
    pub source: Source,
}

/// Where a count comes from. Of several numbers for one collective, a finding gives that of the last here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Calls,
    Wrapper,
    Library,
}

pub type Counts<'a> = BTreeMap<Series<'a>, Vec<Count>>;

/// A collective that a member is known to be inside.
pub struct Inside {
    pub name: String,
    pub seq: Option<u64>,
}

pub fn at_end<'a>(evidence: &Evidence<'a>) -> Counts<'a> {
    let meta = evidence.meta;
    let mut counts = Counts::new();
    for (&communicator, members) in &evidence.job.communicators {
        for &member in members {
            let library = meta[member].library;
            let shows_completion = library.shows_completion;
            let source = match evidence.standing(member) {
                Some(_) if library.is_wrapper => Source::Wrapper,
                Some(standing) if !standing.series.is_empty() => Source::Library,
                _ => Source::Calls,
            };
            // Such a count may be low by right, so it cannot put a rank that waits into a cycle.
            let may_be_low = library.may_count_transfers && source == Source::Library;
            let is_excused = may_be_low && evidence.situation.of(meta[member].process).posture.waits();
            let is_inside = shows_completion && !inside(evidence, member).is_empty();
            for (kind, next) in of_member(evidence, member) {
                counts.entry(Series { communicator, kind }).or_default().push(Count {
                    rank: evidence.job.owner(member),
                    member,
                    next,
                    can_wait: is_inside || !shows_completion,
                    can_be_awaited: !is_inside && !is_excused,
                    source,
                });
            }
        }
    }
    counts
}

/// By series. A look comes after all calls, so it has the last word.
fn of_member(
    Evidence { meta, facts, situation, .. }: &Evidence,
    member: MemberId,
) -> BTreeMap<Option<CollectiveKind>, u64> {
    let process = meta[member].process;
    let mut counts = BTreeMap::new();
    for last in facts.member(meta, member).iter().flat_map(|own| &own.last_calls) {
        let is_watched_since =
            situation.of(process).whole_since.is_some_and(|since| since <= last.start.plus(TOGETHER_NANOS));
        if is_watched_since && !last.is_outdated {
            counts.insert(last.series, last.seq.saturating_add(1));
        }
    }
    for standing in situation.look(process).iter().flat_map(|look| &look.members).filter(|it| it.member == Some(member))
    {
        counts.extend(standing.enqueued());
        // A count may include requests that were made and not yet posted, so those in flight come first.
        if let Some(seq) = standing.in_flight.iter().filter_map(|task| task.seq).max() {
            counts.insert(None, seq.saturating_add(1));
        }
    }
    counts
}

pub fn inside(Evidence { meta, facts, situation, .. }: &Evidence, member: MemberId) -> Vec<Inside> {
    let process = meta[member].process;
    let mut inside = Vec::new();
    for standing in situation.look(process).iter().flat_map(|look| &look.members).filter(|it| it.member == Some(member))
    {
        inside.extend(standing.in_flight.iter().map(|task| Inside { name: task.collective.clone(), seq: task.seq }));
    }
    for open in facts.of(process).open.iter().filter(|open| open.member == Some(member)) {
        inside.extend(open.kind.map(|kind| Inside { name: kind.name().into(), seq: open.seq }));
    }
    inside
}

/// The kind of a collective, by its series or by a member that has entered it.
pub fn name_of(evidence: &Evidence, counts: &Counts, split: Split) -> Option<String> {
    if let Some(kind) = split.series.kind {
        return Some(kind.name().into());
    }
    let ahead = || {
        counts
            .iter()
            .filter(|(series, _)| **series == split.series)
            .flat_map(|(_, all)| all)
            .filter(|it| it.next > split.seq)
    };
    let called = ahead().find_map(|count| {
        let recent = evidence.facts.of(count.rank.process).recent.iter().flat_map(|recent| &recent.calls);
        let recent = recent.filter(|call| call.member == count.member).map(|call| (call.seq, call.kind));
        let last_calls = &evidence.facts.member(evidence.meta, count.member)?.last_calls;
        last_calls.iter().map(|last| (Some(last.seq), last.kind)).chain(recent).find(|(seq, _)| *seq == Some(split.seq))
    });
    if let Some((_, kind)) = called {
        return Some(kind.name().into());
    }
    let is_in_step = |count: &&Count| evidence.history(count.member).is_some_and(|it| it.counts_like(Some(count.next)));
    let mut remembered = ahead().filter(is_in_step).flat_map(|count| evidence.past_calls(count.member));
    if let Some(past) = remembered.find(|past| past.call.seq == Some(split.seq)) {
        return past.operation.kind().map(|kind| kind.name().into());
    }
    let inside: Vec<_> = ahead().flat_map(|count| inside(evidence, count.member)).collect();
    inside.iter().find(|it| it.seq == Some(split.seq)).or(inside.first()).map(|it| it.name.clone())
}
