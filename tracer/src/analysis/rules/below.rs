//! A hang below the hosts: the device, the node or the link that the waits on the connections end at.

use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::links::{self, Link};
use crate::analysis::situation::Posture;
use crate::analysis::waiting::WaitGraph;
use crate::analysis::waiting::wires::{Holder, Wires};
use crate::libraries;
use crate::timeline::connections::{Connections, Medium, NetworkOperation, Pattern, Side};
use crate::timeline::snapshot::{Look, Snapshot};
use crate::timeline::{CollectiveKind, MemberId, Metadata, Standing};

#[derive(Debug)]
pub struct Blockage {
    pub place: Place,
    pub culprits: Ranks,
    /// One of the communicator in which it was found.
    pub member: MemberId,
    pub collective: Option<CollectiveKind>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Device(Start),
    /// One of the culprits' devices.
    Node,
    Links(Vec<Link>),
}

/// Whether a device has started the operation that waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Started,
    NotStarted,
    /// Shared memory does not show which operation its steps are of.
    Unknown,
}

/// Why the connections cannot show the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uncovered {
    Pattern,
    Protocol,
}

pub struct Below<'a> {
    evidence: &'a Evidence<'a>,
    graph: &'a WaitGraph<'a>,
    /// Each communicator's recorded members, and their connections.
    communicators: Vec<(&'a [MemberId], Wires<'a>)>,
}

impl<'a> Below<'a> {
    pub fn new(evidence: &'a Evidence<'a>, graph: &'a WaitGraph<'a>) -> Self {
        let mut communicators = Vec::new();
        for members in evidence.job.communicators.values() {
            let mut wires = Wires::default();
            let mut known = 0;
            for &member in members {
                if let Some(rank) = evidence.meta[member].rank
                    && let Some(connections) = still_connections(evidence, member)
                {
                    wires.add(rank, connections);
                    known += 1;
                }
            }
            wires.is_whole = evidence.meta[members[0]].size == Some(known);
            communicators.push((&members[..], wires));
        }
        Self { evidence, graph, communicators }
    }

    /// A device that has stopped inside an operation, or a link that loses steps. No other wait can explain those.
    pub fn certain(&self) -> Option<Blockage> {
        self.devices(|member, holder| self.ranks_of(member, holder).filter(|_| holder.has_started))
            .or_else(|| self.links())
    }

    /// A device that has not started, and that waits in nothing else. `are_calls_known` says whether a rank's calls have
    /// been compared with its peers', without which a wait that cannot be seen may be a deadlock.
    pub fn unstarted(&self, are_calls_known: impl Fn(Rank) -> bool) -> Option<Blockage> {
        self.devices(|member, holder| self.follow(member, holder, &are_calls_known))
            .or_else(|| self.hidden_node(&are_calls_known))
    }

    pub fn uncovered(&self) -> Option<Uncovered> {
        let running = || self.communicators.iter().flat_map(|(_, wires)| wires.running());
        if running().any(|operation| operation.pattern == Pattern::Other) {
            return Some(Uncovered::Pattern);
        }
        running().any(|operation| !operation.is_counted_by_device).then_some(Uncovered::Protocol)
    }

    fn ranks_of(&self, member: MemberId, holder: &Holder) -> Option<Ranks> {
        let job = &self.evidence.job;
        holder.ranks.iter().map(|&rank| Some(job.owner(job.peer(member, rank)?))).collect()
    }

    /// `suspects` gives the ranks among which a holder's fault lies, if it is at fault.
    fn devices(&self, suspects: impl Fn(MemberId, &Holder) -> Option<Ranks>) -> Option<Blockage> {
        let mut found = Vec::new();
        for (members, wires) in &self.communicators {
            for holder in wires.holders() {
                let Some(culprits) = suspects(members[0], &holder) else { continue };
                let is_own = |it: &&NetworkOperation| {
                    holder.ranks.contains(&it.end.rank) && holder.transfer.is_none_or(|end| end == it.end)
                };
                let oldest = wires.running().filter(is_own).min_by_key(|it| (it.end.is_for_transfers, it.number));
                let place = match culprits.len() {
                    1 if holder.has_started => Place::Device(Start::Started),
                    1 if holder.is_enqueued => Place::Device(Start::NotStarted),
                    1 => Place::Device(Start::Unknown),
                    _ => Place::Node,
                };
                found.push(Blockage {
                    place,
                    culprits,
                    member: members[0],
                    collective: oldest.and_then(|it| it.collective),
                });
            }
        }
        // One channel may show the device where another shows only its node.
        found.sort_by_key(|blockage| blockage.culprits.len());
        let mut found = found.into_iter();
        let mut all = found.next()?;
        for other in found {
            if all.culprits.is_disjoint(&other.culprits) {
                all.culprits.extend(other.culprits);
                all.place = if other.place == Place::Node { Place::Node } else { all.place };
            }
        }
        Some(all)
    }

    fn links(&self) -> Option<Blockage> {
        let job = &self.evidence.job;
        let mut all = Vec::new();
        let mut first = None;
        for (members, wires) in &self.communicators {
            for [send, receive] in wires.dead_links() {
                let owner = |rank| job.peer(members[0], rank).map(|member| job.owner(member));
                let Some((from, to)) = owner(send.end.rank).zip(owner(receive.end.rank)) else { continue };
                all.push(Link { from, to, nic: send.nic.clone(), peer_nic: receive.nic.clone() });
                first.get_or_insert((members[0], receive.collective));
            }
        }
        all.sort();
        all.dedup();
        let (member, collective) = first?;
        let culprits = links::common_end(self.evidence, &all).into_iter().map(|(rank, _)| rank).collect();
        Some(Blockage { place: Place::Links(all), culprits, member, collective })
    }

    /// Takes in the ranks that the holder's may wait for unseen. `None` if one of them may wait for any other.
    fn follow(&self, member: MemberId, holder: &Holder, are_calls_known: impl Fn(Rank) -> bool) -> Option<Ranks> {
        let Evidence { meta, job, .. } = self.evidence;
        let mut suspects = self.ranks_of(member, holder)?;
        let is_counted = |rank| self.graph.counts.values().flatten().any(|count| count.rank == rank);
        let has_enqueued = |rank: Rank| is_counted(rank) && !self.graph.behind.contains(&rank);
        // A device that has not been given the operation is at fault only if it keeps its host from giving it.
        if !holder.is_enqueued && !suspects.iter().all(|&rank| has_enqueued(rank) || self.is_in_driver(rank)) {
            return None;
        }
        let mut pending: Vec<_> = suspects.iter().copied().collect();
        while let Some(rank) = pending.pop() {
            if self.graph.posture(rank) != Posture::Waiting {
                return None;
            }
            if self.is_next_on(rank, member, holder) {
                continue;
            }
            let is_on_device =
                |&&other: &&MemberId| meta[other].library.runs_on_device && !meta[other].library.is_wrapper;
            for &other in job.members_of(rank).iter().filter(is_on_device).filter(|&&other| meta[other].size != Some(1))
            {
                let is_holders_own = meta[other].communicator == meta[member].communicator && holder.transfer.is_none();
                let unseen = self.may_wait_for(other, is_holders_own)?;
                if !unseen.is_empty() && !are_calls_known(rank) {
                    return None;
                }
                pending.extend(unseen.into_iter().filter(|&peer| suspects.insert(peer)));
            }
        }
        Some(suspects)
    }

    fn is_in_driver(&self, rank: Rank) -> bool {
        let look = self.evidence.situation.look(rank.process).filter(|_| !self.evidence.job.shares_process(rank));
        let mut calls = look.into_iter().flat_map(Look::callers).filter_map(|thread| thread.inside.as_deref());
        calls.any(|call| libraries::drivers().any(|(_, driver)| (driver.is_api)(call)))
    }

    /// Whether the host's calls show that the holder's operation is the oldest that this rank has not finished.
    fn is_next_on(&self, rank: Rank, member: MemberId, holder: &Holder) -> bool {
        let Evidence { meta, facts, .. } = self.evidence;
        let is_it = |other: MemberId, kind: Option<CollectiveKind>, peer: Option<u32>| {
            let is_same_sort = match holder.transfer {
                Some(end) => {
                    let own = if end.side == Side::Send { CollectiveKind::Send } else { CollectiveKind::Recv };
                    kind == Some(own) && peer == Some(end.peer)
                }
                None => kind.is_some_and(|kind| !kind.is_point_to_point() && kind != CollectiveKind::AllToAll),
            };
            is_same_group(meta, other, member) && is_same_sort
        };
        if facts.activity(rank.process).uses_graphs {
            return false;
        } else if let Some(stuck) = self.evidence.stuck_call(rank) {
            return is_it(stuck.member, stuck.operation.kind(), None);
        }
        let recent = facts.of(rank.process).recent.as_ref();
        let is_watched = |since| recent.and_then(|recent| recent.drain).is_some_and(|drain| since <= drain.from);
        let pending: Vec<_> = recent.and_then(|recent| recent.pending()).into_iter().flatten().collect();
        self.evidence.stance(rank).whole_since.is_some_and(is_watched)
            && !pending.is_empty()
            && pending.iter().all(|call| is_it(call.member, Some(call.kind), call.peer))
    }

    /// The ranks of its node that a member's device may wait for. `None` if it may wait across the network.
    fn may_wait_for(&self, member: MemberId, only_in_transfers: bool) -> Option<Ranks> {
        let Evidence { meta, job, .. } = self.evidence;
        let connections = still_connections(self.evidence, member)?;
        let own = || connections.running().filter(|it| Some(it.end.rank) == meta[member].rank);
        // Every rank of a ring starts by sending.
        let is_unstarted =
            |it: &NetworkOperation| it.pattern == Pattern::Ring && it.end.side == Side::Send && it.device_steps() == 0;
        let is_behind_unstarted = |it: &NetworkOperation| {
            !it.end.is_for_transfers && own().any(|first| is_unstarted(first) && first.number <= it.number)
        };
        let mut operations = own().filter(|it| it.end.is_for_transfers || !only_in_transfers);
        // A send of a ring or a tree also has nothing to send while its device waits for data.
        let is_idle =
            |it: &NetworkOperation| it.end.is_for_transfers && it.waits_for_device() || is_behind_unstarted(it);
        if !operations.all(is_idle) {
            return None;
        }
        let inner = connections.hops.iter().filter(|hop| hop.medium != Medium::Network && !only_in_transfers);
        let mut peers: Vec<_> = inner.map(|hop| job.peer(member, hop.end.peer)).collect::<Option<_>>()?;
        if connections.has_unseen_transfers {
            let host = |member: MemberId| meta[meta[member].process].host;
            let all = &job.communicators[meta[member].communicator.as_deref()?];
            peers.extend(all.iter().filter(|&&other| host(other) == host(member)));
        }
        Some(peers.into_iter().map(|peer| job.owner(peer)).collect())
    }

    /// A communicator that lies within one node and shows nothing, and on which all its members are stuck.
    fn hidden_node(&self, are_calls_known: impl Fn(Rank) -> bool) -> Option<Blockage> {
        let Evidence { meta, job, .. } = self.evidence;
        let stuck_on = |member: MemberId| {
            self.evidence.stuck_call(job.owner(member)).filter(|stuck| is_same_group(meta, stuck.member, member))
        };
        let is_stuck = |&member: &MemberId| stuck_on(member).is_some() && are_calls_known(job.owner(member));
        let (members, _) = self.communicators.iter().find(|(members, wires)| {
            let is_one_host =
                members.iter().all(|&it| meta[meta[it].process].host == meta[meta[members[0]].process].host);
            wires.is_whole && wires.is_all_hidden() && is_one_host && members.iter().all(is_stuck)
        })?;
        Some(Blockage {
            place: Place::Node,
            culprits: members.iter().map(|&member| job.owner(member)).collect(),
            member: members[0],
            collective: stuck_on(members[0])?.operation.kind(),
        })
    }
}

/// A history is kept by the framework's group, around the library's communicator.
fn is_same_group(meta: &Metadata, one: MemberId, other: MemberId) -> bool {
    let [one, other] = [one, other].map(|member| &meta[member]);
    let is_around = one.library.is_wrapper && one.process_group.is_some() && one.process_group == other.process_group;
    is_around || one.communicator == other.communicator
}

/// Those of a member that are the same in two looks, and that its proxy still serves.
fn still_connections<'a>(evidence: &Evidence<'a>, member: MemberId) -> Option<&'a Connections> {
    let stance = evidence.situation.of(evidence.meta[member].process);
    let standing = |snapshot: Option<&'a Snapshot>| -> Option<&'a Standing> {
        snapshot?.look.members.iter().find(|standing| standing.member == Some(member) && standing.error.is_none())
    };
    let first = standing(stance.first)?.connections.as_ref()?;
    let last = standing(stance.last)?.connections.as_ref()?;
    let is_served = !matches!(stance.posture, Posture::Held | Posture::Gone | Posture::Teardown);
    (is_served && first == last).then_some(last)
}
