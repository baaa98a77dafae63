//! `hang`: ranks wait, nothing moves, and someone has not come.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::Facts;
use super::report::{Finding, Kind, capital, culprits, named, named_communicator, ranks};
use super::stacks::{Posture, Situation};
use crate::timeline::{CollectiveKind, CommLibrary, MemberId, Metadata, ProcessId};
use crate::units::show_nanos;

/// A stall is at least this long, and this many times the longest pause that the process had recovered from.
const MIN_STALL_NANOS: u64 = 800_000_000;
const TIMES_USUAL: u64 = 3;
/// A rank that is busy elsewhere is slow, not stuck, until the others have waited this long.
const BUSY_STALL_NANOS: u64 = 10_000_000_000;

type Processes = BTreeSet<ProcessId>;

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
    /// The ranks, and whatever else has a communicator.
    players: Processes,
}

pub fn find(meta: &Metadata, facts: &Facts, situation: &Situation, caveats: &mut Vec<String>) -> Option<Finding> {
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
    let case = Case { meta, facts, situation, players };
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
        let is_still = stance.moved == Some(false) && facts.of(*id).last.is_none();
        meta[*id].exited.is_none()
            && !situation.is_stuck_in_kernel(*id)
            && (stance.moved == Some(true) || !is_still && stance.stalled.is_some_and(|it| it < stalled / 2))
    };
    let busy: Processes = if roots.is_empty() {
        case.players.difference(&waiting).copied().filter(is_busy).collect()
    } else {
        roots.iter().copied().filter(is_busy).collect()
    };
    let (who, time) = (named(meta, waiting.iter().copied()), show_nanos(stalled as f64));
    // Ranks that go round a loop of untraced calls look the same at any two moments. One that has not run at all is stuck.
    if super::caveats::is_plain_mpi(meta) && (roots.is_empty() || roots.iter().any(|&id| situation.may_have_run(id))) {
        return None;
    }
    if !busy.is_empty() && stalled < BUSY_STALL_NANOS {
        caveats.push(format!(
            "{who} waited for {time} while {} still moved: slow, and not known to be stuck",
            named(meta, busy)
        ));
        return None;
    } else if !roots.is_empty() && roots.iter().all(|&id| situation.is_listening(id)) {
        caveats.push(format!("{who} wait for {}, which waits for a request, as in an idle server", named(meta, roots)));
        return None;
    }
    if stalled < BUSY_STALL_NANOS {
        caveats.push(format!("the stall was watched for {time}; a step that takes longer than that looks the same"));
    }
    if splits.is_empty() && waiting.iter().any(|&id| situation.of(id).whole_since.is_none()) {
        caveats.push("with no probes, graph replays, sends and receives are not seen, and a job that makes only those looks stalled".into());
    }
    let split = splits
        .iter()
        .max_by_key(|split| (!split.behind.is_disjoint(&roots), split.ahead.len(), std::cmp::Reverse(split.seq)));
    let mut finding = case.explain(split, &roots, &waiting, !splits.is_empty() && unblocked.is_empty(), &time);
    (finding.waiting_ranks, finding.stalled_seconds) =
        (ranks(meta, waiting), Some((stalled / 100_000_000) as f64 / 10.0));
    Some(finding)
}

impl Case<'_> {
    fn is_stalled(&self, id: ProcessId) -> bool {
        self.situation.of(id).stalled >= Some(MIN_STALL_NANOS.max(TIMES_USUAL * self.facts.of(id).longest_pause))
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
        for (&(member, series), standing) in &self.facts.standings {
            if self
                .situation
                .of(self.meta[member].process)
                .whole_since
                .is_some_and(|since| since <= standing.start.plus(1_000_000))
            {
                put(member, series, standing.seq.saturating_add(1));
            }
        }
        for look in self.players.iter().filter_map(|&id| self.situation.look(id)) {
            for (comm, member) in look.nccl.iter().filter_map(|comm| Some((comm, comm.member?))) {
                comm.known_counts().for_each(|(kind, count)| put(member, Some(kind), count));
            }
            // The count includes requests that were made and not yet posted, so those in flight come first.
            for (team, member) in look.ucc.iter().filter_map(|team| Some((team, team.member?))) {
                let next = team
                    .in_flight
                    .iter()
                    .filter_map(|task| task.seq)
                    .max()
                    .map(|seq| seq.saturating_add(1))
                    .or(team.count);
                next.into_iter().for_each(|next| put(member, None, next));
            }
        }
        counts
    }

    /// The collectives that a member is known to be inside, each with its `Seq`.
    fn inside(&self, member: MemberId) -> Vec<(String, Option<u64>)> {
        let process = self.meta[member].process;
        let teams = self
            .situation
            .look(process)
            .into_iter()
            .flat_map(|look| &look.ucc)
            .filter(|team| team.member == Some(member));
        let looked = teams.flat_map(|team| &team.in_flight).map(|task| (task.collective.clone(), task.seq));
        let open =
            self.facts.of(process).open.iter().filter_map(|open| open.collective).filter(|open| open.0 == member);
        looked.chain(open.map(|(_, kind, seq)| (kind.name().to_owned(), seq))).collect()
    }

    fn splits(&self) -> Vec<Split<'_>> {
        let splits = self.counts().into_iter().filter_map(|((communicator, series), counts)| {
            // A completed collective waits for no one, and a member that is inside one with its peers is not behind.
            let is_ucc = self.meta[*counts.keys().next()?].library == CommLibrary::Ucc;
            let is_inside = |member| is_ucc && !self.inside(member).is_empty();
            let seq = counts.iter().filter(|(member, _)| !is_inside(**member)).map(|(_, next)| *next).min()?;
            let behind: Processes = counts
                .iter()
                .filter(|&(member, next)| *next == seq && !is_inside(*member))
                .map(|(member, _)| self.meta[*member].process)
                .collect();
            let ahead: Vec<_> = counts
                .iter()
                .filter(|&(member, next)| *next > seq && (!is_ucc || is_inside(*member)))
                .map(|(member, _)| *member)
                .collect();
            let collective = series.map(|kind| kind.name().to_owned()).or_else(|| {
                let last = ahead
                    .iter()
                    .find_map(|member| self.facts.standings.get(&(*member, None)).filter(|last| last.seq == seq));
                let inside = self.inside(*ahead.first()?);
                (last.map(|last| last.kind.name().into()))
                    .or_else(|| inside.iter().find(|it| it.1 == Some(seq)).or(inside.first()).map(|it| it.0.clone()))
            });
            let ahead: Processes = ahead.into_iter().map(|member| self.meta[member].process).collect();
            // One whose recording merely ended sooner is not known to have stayed away.
            let stayed_away = |id: &ProcessId| {
                let until = |id: ProcessId| self.meta[id].observed.iter().map(|it| it.to).max();
                let entered = ahead.iter().filter_map(|&id| self.facts.of(id).last).max();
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
        let (member, peer) =
            self.facts.of(id).last_transfer.filter(|_| self.situation.of(id).posture == Posture::Waiting)?;
        let name = self.meta[member].communicator.as_ref()?;
        self.meta
            .members
            .iter()
            .find(|it| it.communicator.as_ref() == Some(name) && it.rank == Some(peer))
            .map(|it| it.process)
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
        let (elsewhere, teardown) = (self.with(&[Posture::Elsewhere]), self.with(&[Posture::Teardown]));
        // Those that are behind may wait for their own device, or for a rank that was not recorded.
        let behind = unblocked.iter().copied().filter(|_| self.missing() == 0).collect();
        let alone: Processes = self.players.iter().copied().filter(|&id| self.needs_no_peer(id)).collect();
        let candidates = [if waiting.is_empty() { alone.clone() } else { &elsewhere | &teardown }, behind];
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
            self.facts.of(*id).uses_graphs
                || self.facts.of(*id).last_transfer.is_some()
                || self.facts.of(*id).collectives == 0
        };
        let is_numbered =
            |id: ProcessId| self.facts.standings.keys().any(|(member, _)| self.meta[*member].process == id);
        self.meta[id].exited.is_none()
            && is_numbered(id)
            && !waiting.iter().any(has_unseen_work)
            && self.situation.of(id).whole_since <= self.facts.of(id).last
    }

    /// How many of the job's ranks were not recorded.
    fn missing(&self) -> usize {
        super::caveats::job_size(self.meta).map_or(0, |size| (size as usize).saturating_sub(self.players.len()))
    }

    fn explain(
        &self,
        split: Option<&Split>,
        roots: &Processes,
        waiting: &Processes,
        is_cycle: bool,
        time: &str,
    ) -> Finding {
        let (meta, list) = (self.meta, |set: &Processes| named(self.meta, set.iter().copied()));
        let members = (0..).map(MemberId).zip(&meta.members).filter(|(_, member)| waiting.contains(&member.process));
        let shared = members
            .filter_map(|(id, member)| Some((self.inside(id).into_iter().next()?, member.communicator.clone())))
            .next();
        let (collective, seq, communicator) = match (split, shared) {
            (Some(split), _) => (split.collective.clone(), Some(split.seq), Some(split.communicator.to_owned())),
            (None, Some(((collective, seq), communicator))) => (Some(collective), seq, communicator),
            (None, None) => Default::default(),
        };
        let what = [
            collective.clone(),
            seq.map(|seq| format!("#{seq}")),
            communicator.as_ref().map(|name| format!("on {}", named_communicator(meta, name))),
        ];
        let what = what.into_iter().flatten().collect::<Vec<_>>().join(" ");
        let first = waiting.first().and_then(|&id| self.situation.place(id)).unwrap_or_default();
        let verb = |set: &Processes, one: &'static str, many| if set.len() == 1 { one } else { many };
        let waited = format!("{} {} waited for at least {time}", list(waiting), verb(waiting, "has", "have"));
        let place = roots.first().and_then(|&id| self.situation.place(id));
        let place = place
            .map(|place| format!(" {}: {place}.", capital(named(meta, roots.first().copied()))))
            .unwrap_or_default();
        let is_transfer_cycle =
            roots.is_empty() && waiting.len() > 1 && waiting.iter().all(|&id| self.is_unanswered(id));
        let (kind, summary) = match split {
            _ if is_cycle => (
                Kind::Mismatch,
                format!(
                    "{waited}, each for a collective that another has not entered, such as {what}: they call different collectives, or in different orders."
                ),
            ),
            _ if is_transfer_cycle => {
                (Kind::Mismatch, format!("{waited}, each in a send or receive that its peer has not matched."))
            }
            _ if roots.is_empty() && self.missing() > 0 => (
                Kind::Hang,
                format!(
                    "{waited} ({first}). No recorded rank is behind; the cause may be among the {} that were not recorded.",
                    self.missing()
                ),
            ),
            _ if roots.is_empty() => {
                (Kind::Hang, format!("{waited} ({first}), and no rank is behind. Look at the devices and the network."))
            }
            Some(split) if !split.behind.is_disjoint(roots) => (
                Kind::Hang,
                format!("{} {} not entered {what}; {waited}.{place}", list(roots), verb(roots, "has", "have")),
            ),
            _ if waiting.is_empty() && roots.iter().all(|&id| self.situation.is_stuck_in_kernel(id)) => (
                Kind::Hang,
                format!(
                    "{} {} been stuck in the kernel for at least {time}.{place}",
                    list(roots),
                    verb(roots, "has", "have")
                ),
            ),
            _ if waiting.is_empty() => (
                Kind::Hang,
                format!("{} {} been in teardown for at least {time}.{place}", list(roots), verb(roots, "has", "have")),
            ),
            _ => (
                Kind::Hang,
                format!("{waited} ({first}), while {} {} elsewhere.{place}", list(roots), verb(roots, "is", "are")),
            ),
        };
        let field = if is_cycle { Some("order") } else { is_transfer_cycle.then_some("unmatched") };
        let blamed = if is_cycle { split.map(minority).unwrap_or_default() } else { roots.clone() };
        let culprits = culprits(meta, blamed, |id| self.situation.place(id));
        Finding { culprits, collective, seq, communicator, field, ..Finding::new(kind, capital(summary)) }
    }

    /// Whether it waits in a transfer whose peer waits in one that is not its other half.
    fn is_unanswered(&self, id: ProcessId) -> bool {
        let name =
            |id: ProcessId| self.facts.of(id).open.iter().find_map(|open| open.collective).map(|(_, kind, _)| kind);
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
