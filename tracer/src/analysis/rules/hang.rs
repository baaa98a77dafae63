//! `hang`: ranks wait, nothing moves, and someone has not come.

use std::collections::BTreeMap;

use super::Processes;
use crate::analysis::facts::Facts;
use crate::analysis::facts::channels::Peers;
use crate::analysis::facts::rank::LastTransfer;
use crate::analysis::limits::{is_plain_mpi, job_size};
use crate::analysis::situation::{Posture, Situation};
use crate::timeline::{CollectiveKind, MemberId, Metadata, ProcessId};

/// A stall is at least this long, and this many times the longest pause that the process had recovered from.
const MIN_STALL_NANOS: u64 = 800_000_000;
const TIMES_USUAL: u64 = 3;
/// A rank that is busy elsewhere is slow, not stuck, until the others have waited this long.
const BUSY_STALL_NANOS: u64 = 10_000_000_000;

#[derive(Debug)]
pub struct Hang {
    pub shape: Shape,
    pub culprits: Processes,
    pub stall: Stall,
    /// What the ranks wait in, as far as that is known.
    pub collective: Option<String>,
    pub seq: Option<u64>,
    pub communicator: Option<String>,
}

#[derive(Debug)]
pub struct Stall {
    pub waiting: Processes,
    pub nanos: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Each waits for a collective that another has not entered.
    Crossed,
    UnmatchedTransfers,
    /// No recorded rank is behind, and this many were not recorded.
    AmongUnrecorded(usize),
    NoneBehind,
    NotEntered,
    InKernel,
    InTeardown,
    Elsewhere,
}

impl Shape {
    pub fn is_disagreement(self) -> bool {
        matches!(self, Self::Crossed | Self::UnmatchedTransfers)
    }
}

#[derive(Debug)]
pub enum Doubt {
    StillMoving { stall: Stall, busy: Processes },
    IdleServer { waiting: Processes, servers: Processes },
    BrieflyWatched(u64),
    NoProbes,
}

/// One collective that some members have entered and others have not.
struct Split<'a> {
    communicator: &'a str,
    collective: Option<String>,
    seq: u64,
    ahead: Processes,
    behind: Processes,
}

struct Case<'a> {
    meta: &'a Metadata,
    facts: &'a Facts,
    situation: &'a Situation<'a>,
    peers: Peers<'a>,
    /// The ranks, and whatever else has a communicator.
    players: Processes,
}

pub fn find(meta: &Metadata, facts: &Facts, situation: &Situation, doubts: &mut Vec<super::Doubt>) -> Option<Hang> {
    let mut doubt = |doubt| doubts.push(super::Doubt::Hang(doubt));
    let mut players: Processes = meta.members.iter().map(|member| member.process).collect();
    players.extend(meta.process_ids().filter(|&id| meta[id].device.is_none() && meta[id].rank.is_some()));
    if players.is_empty() {
        players.extend(meta.process_ids().filter(|&id| situation.look(id).is_some_and(|look| look.has_library)));
        // Without ranks, only siblings can be taken for peers: not their launcher, and not their helpers.
        let waiting =
            players.iter().find(|&&id| situation.of(id).posture == Posture::Waiting).map(|&id| meta[id].parent);
        players.retain(|&id| Some(meta[id].parent) == waiting);
    }
    // A rank whose memory is stuck cannot be asked for its number, and is known by its siblings.
    let parents: Vec<_> = players.iter().map(|&id| meta[id].parent).collect();
    let is_peer = |id: ProcessId| parents.is_empty() || parents.contains(&meta[id].parent);
    players.extend(meta.process_ids().filter(|&id| situation.is_stuck_in_kernel(id) && is_peer(id)));
    let case = Case { meta, facts, situation, peers: Peers::new(meta), players };
    let splits = case.splits();
    let mut waiting: Processes = splits.iter().flat_map(|split| &split.ahead).copied().collect();
    let behind: Processes = splits.iter().flat_map(|split| &split.behind).copied().collect();
    let unblocked: Processes = behind.difference(&waiting).copied().collect();
    waiting.extend(case.with(&[Posture::Waiting]).into_iter().filter(|&id| case.is_stalled(id)));
    if splits.is_empty()
        && !case.players.iter().all(|&id| case.is_stalled(id) || situation.of(id).posture != Posture::Waiting)
    {
        return None;
    }
    let roots = case.roots(&unblocked, &waiting, !splits.is_empty());
    waiting.retain(|id| !roots.contains(id));
    let stalled = waiting
        .iter()
        .chain(roots.iter().filter(|_| waiting.is_empty()))
        .filter_map(|&id| situation.of(id).stalled)
        .min()?;
    let is_stuck_alone = !roots.is_empty() && roots.iter().all(|&id| case.needs_no_peer(id) && case.is_stalled(id));
    let has_peers = case.players.len() > 1 || case.players.iter().any(|&id| meta[id].world_size > Some(1));
    if !is_stuck_alone && (waiting.is_empty() || !has_peers) {
        return None;
    }
    let is_busy = |id: &ProcessId| {
        let stance = situation.of(*id);
        // A stall is short also where the probes came late, and then the looks tell.
        let is_still = stance.moved == Some(false) && facts.activity(*id).last.is_none();
        meta[*id].exited.is_none()
            && !situation.is_stuck_in_kernel(*id)
            && (stance.moved == Some(true) || !is_still && stance.stalled.is_some_and(|it| it < stalled / 2))
    };
    let busy: Processes = if roots.is_empty() {
        case.players.difference(&waiting).copied().filter(is_busy).collect()
    } else {
        roots.iter().copied().filter(is_busy).collect()
    };
    // Ranks that go round a loop of untraced calls look the same at any two moments. One that has not run at all is stuck.
    if is_plain_mpi(meta) && (roots.is_empty() || roots.iter().any(|&id| situation.may_have_run(id))) {
        return None;
    }
    if !busy.is_empty() && stalled < BUSY_STALL_NANOS {
        doubt(Doubt::StillMoving { stall: Stall { waiting, nanos: stalled }, busy });
        return None;
    } else if !roots.is_empty() && roots.iter().all(|&id| situation.is_listening(id)) {
        doubt(Doubt::IdleServer { waiting, servers: roots });
        return None;
    }
    if stalled < BUSY_STALL_NANOS {
        doubt(Doubt::BrieflyWatched(stalled));
    }
    if splits.is_empty() && waiting.iter().any(|&id| situation.of(id).whole_since.is_none()) {
        doubt(Doubt::NoProbes);
    }
    let split = splits
        .iter()
        .max_by_key(|split| (!split.behind.is_disjoint(&roots), split.ahead.len(), std::cmp::Reverse(split.seq)));
    Some(case.explain(split, roots, Stall { waiting, nanos: stalled }, !splits.is_empty() && unblocked.is_empty()))
}

impl Case<'_> {
    fn is_stalled(&self, id: ProcessId) -> bool {
        self.situation.of(id).stalled >= Some(MIN_STALL_NANOS.max(TIMES_USUAL * self.facts.activity(id).longest_pause))
    }

    /// Whether it is hung even if no other rank waits for it.
    fn needs_no_peer(&self, id: ProcessId) -> bool {
        self.situation.of(id).posture == Posture::Teardown || self.situation.is_stuck_in_kernel(id)
    }

    fn with(&self, postures: &[Posture]) -> Processes {
        self.players.iter().copied().filter(|&id| postures.contains(&self.situation.of(id).posture)).collect()
    }

    /// For each series, the `Seq` that each member would use next, where that is known of the end.
    fn counts(&self) -> BTreeMap<(&str, Option<CollectiveKind>), BTreeMap<MemberId, u64>> {
        let mut counts: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        let mut put = |member: MemberId, series, next| {
            if let Some(name) = self.meta[member].communicator.as_deref() {
                counts.entry((name, series)).or_default().insert(member, next);
            }
        };
        for (member, own) in self.facts.members() {
            let whole_since = self.situation.of(self.meta[member].process).whole_since;
            for last in
                own.last_calls.iter().filter(|it| whole_since.is_some_and(|since| since <= it.start.plus(1_000_000)))
            {
                put(member, last.series, last.seq.saturating_add(1));
            }
        }
        for standing in self.players.iter().filter_map(|&id| self.situation.look(id)).flat_map(|look| &look.members) {
            let Some(member) = standing.member else { continue };
            for (series, count) in standing.enqueued() {
                put(member, series, count);
            }
            // A count may include requests that were made and not yet posted, so those in flight come first.
            if let Some(seq) = standing.in_flight.iter().filter_map(|task| task.seq).max() {
                put(member, None, seq.saturating_add(1));
            }
        }
        counts
    }

    /// The collectives that a member is known to be inside, each with its `Seq`.
    fn inside(&self, member: MemberId) -> Vec<(String, Option<u64>)> {
        let process = self.meta[member].process;
        let standings = self.situation.look(process).into_iter().flat_map(|look| &look.members);
        let in_flight = standings.filter(|it| it.member == Some(member)).flat_map(|standing| &standing.in_flight);
        let looked = in_flight.map(|task| (task.collective.clone(), task.seq));
        let open = self.facts.of(process).open.iter().filter(|open| open.member == Some(member));
        looked.chain(open.filter_map(|open| Some((open.kind?.name().to_owned(), open.seq)))).collect()
    }

    fn splits(&self) -> Vec<Split<'_>> {
        let splits = self.counts().into_iter().filter_map(|((communicator, series), counts)| {
            // A completed collective waits for no one, and a member that is inside one with its peers is not behind.
            let shows_completion = self.meta[*counts.keys().next()?].library.shows_completion;
            let is_inside = |member| shows_completion && !self.inside(member).is_empty();
            let seq = counts.iter().filter(|(member, _)| !is_inside(**member)).map(|(_, next)| *next).min()?;
            let behind: Processes = counts
                .iter()
                .filter(|&(member, next)| *next == seq && !is_inside(*member))
                .map(|(member, _)| self.meta[*member].process)
                .collect();
            let ahead: Vec<_> = counts
                .iter()
                .filter(|&(member, next)| *next > seq && (!shows_completion || is_inside(*member)))
                .map(|(member, _)| *member)
                .collect();
            let collective = series.map(|kind| kind.name().to_owned()).or_else(|| {
                let last = ahead.iter().find_map(|member| {
                    self.facts
                        .member(self.meta, *member)?
                        .last_calls
                        .iter()
                        .find(|it| it.series.is_none() && it.seq == seq)
                });
                let inside = self.inside(*ahead.first()?);
                (last.map(|last| last.kind.name().into()))
                    .or_else(|| inside.iter().find(|it| it.1 == Some(seq)).or(inside.first()).map(|it| it.0.clone()))
            });
            let ahead: Processes = ahead.into_iter().map(|member| self.meta[member].process).collect();
            // One whose recording merely ended sooner is not known to have stayed away.
            let stayed_away = |id: &ProcessId| {
                let until = |id: ProcessId| self.situation.of(id).coverage.probed.map(|probed| probed.to);
                let entered = ahead.iter().filter_map(|&id| self.facts.activity(id).last).max();
                self.meta[*id].exited.is_some()
                    || self.is_stalled(*id)
                    || until(*id) >= entered.map(|time| time.plus(MIN_STALL_NANOS))
            };
            let is_stuck =
                !ahead.is_empty() && ahead.iter().all(|&id| self.is_stalled(id)) && behind.iter().all(stayed_away);
            is_stuck.then_some(Split { communicator, collective, seq, ahead, behind })
        });
        splits.collect()
    }

    /// The process that one waits for in a send or a receive.
    fn peer_of(&self, id: ProcessId) -> Option<ProcessId> {
        let is_waiting = self.situation.of(id).posture == Posture::Waiting;
        let LastTransfer { member, peer } = self.facts.of(id).last_transfer.filter(|_| is_waiting)?;
        Some(self.meta[self.peers.of(member, peer)?].process)
    }

    /// Where the chains of waiting end.
    fn roots(&self, unblocked: &Processes, waiting: &Processes, has_counts: bool) -> Processes {
        let follow =
            |&id: &ProcessId| std::iter::successors(Some(id), |&id| self.peer_of(id)).take(256).last().unwrap_or(id);
        let is_free = |id: &ProcessId| !waiting.contains(id);
        let ends: Processes = if has_counts { unblocked } else { waiting }.iter().map(follow).filter(is_free).collect();
        if !ends.is_empty() || has_counts && unblocked.is_empty() {
            return ends;
        }
        let not_waiting = self.with(&[Posture::Elsewhere, Posture::Teardown]);
        // Those that are behind may wait for their own device, or for a rank that was not recorded.
        let behind = unblocked.iter().copied().filter(|_| self.missing() == 0).collect();
        let alone: Processes = self.players.iter().copied().filter(|&id| self.needs_no_peer(id)).collect();
        let candidates = [if waiting.is_empty() { alone.clone() } else { not_waiting }, behind];
        // A rank that has entered all that the others have, and gone on, holds no one up.
        let is_level = |id: &ProcessId| !has_counts && !alone.contains(id) && self.is_level(*id, waiting);
        candidates
            .into_iter()
            .map(|set| set.into_iter().filter(|id| !is_level(id)).collect::<Processes>())
            .find(|set| !set.is_empty())
            .unwrap_or_default()
    }

    fn is_level(&self, id: ProcessId, waiting: &Processes) -> bool {
        let has_unseen_work = |id: &ProcessId| {
            self.facts.activity(*id).uses_graphs
                || self.facts.of(*id).last_transfer.is_some()
                || self.facts.activity(*id).collectives == 0
        };
        let is_numbered = |id: ProcessId| self.facts.of(id).members.values().any(|own| !own.last_calls.is_empty());
        self.meta[id].exited.is_none()
            && is_numbered(id)
            && !waiting.iter().any(has_unseen_work)
            && self.situation.of(id).whole_since <= self.facts.activity(id).last
    }

    /// How many of the job's ranks were not recorded.
    fn missing(&self) -> usize {
        job_size(self.meta).map_or(0, |size| (size as usize).saturating_sub(self.players.len()))
    }

    fn explain(&self, split: Option<&Split>, roots: Processes, stall: Stall, is_cycle: bool) -> Hang {
        let waiting = &stall.waiting;
        let shape = if is_cycle {
            Shape::Crossed
        } else if roots.is_empty() && waiting.len() > 1 && waiting.iter().all(|&id| self.is_unanswered(id)) {
            Shape::UnmatchedTransfers
        } else if roots.is_empty() && self.missing() > 0 {
            Shape::AmongUnrecorded(self.missing())
        } else if roots.is_empty() {
            Shape::NoneBehind
        } else if split.is_some_and(|split| !split.behind.is_disjoint(&roots)) {
            Shape::NotEntered
        } else if !waiting.is_empty() {
            Shape::Elsewhere
        } else if roots.iter().all(|&id| self.situation.is_stuck_in_kernel(id)) {
            Shape::InKernel
        } else {
            Shape::InTeardown
        };
        let mut members = self.meta.member_ids().filter(|&id| waiting.contains(&self.meta[id].process));
        let shared = members.find_map(|id| Some((id, self.inside(id).into_iter().next()?)));
        let (collective, seq, communicator) = match (split, shared) {
            (Some(split), _) => (split.collective.clone(), Some(split.seq), Some(split.communicator.to_owned())),
            (None, Some((member, (collective, seq)))) => {
                (Some(collective), seq, self.meta[member].communicator.clone())
            }
            (None, None) => (None, None, None),
        };
        let culprits = if is_cycle { split.map(minority).unwrap_or_default() } else { roots };
        Hang { shape, culprits, stall, collective, seq, communicator }
    }

    /// Whether it waits in a transfer whose peer waits in one that is not its other half.
    fn is_unanswered(&self, id: ProcessId) -> bool {
        let name = |id: ProcessId| self.facts.of(id).open.iter().find_map(|open| open.kind);
        self.peer_of(id).is_some_and(|peer| {
            self.peer_of(peer).is_some_and(|back| back != id || name(id).is_some() && name(id) == name(peer))
        })
    }
}

/// Where ranks have gone two ways, those on the far less trodden one.
fn minority(split: &Split) -> Processes {
    let (fewer, more) = if split.ahead.len() < split.behind.len() {
        (&split.ahead, &split.behind)
    } else {
        (&split.behind, &split.ahead)
    };
    if fewer.len() * 2 <= more.len() { fewer.clone() } else { Processes::new() }
}
