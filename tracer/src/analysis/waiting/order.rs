//! Deadlocks that no count shows, as when two ranks each receive and then send.
//!
//! A device takes the launches of one stream, and those of one communicator, in order. A launch ends only when the other
//! halves of its calls have started, and so when all that lies before those has ended.

use std::collections::BTreeMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use super::Blocked;
use crate::analysis::Evidence;
use crate::analysis::channels::{self, Balance, Channel};
use crate::analysis::history::{Past, transfers};
use crate::analysis::job::Rank;
use crate::timeline::{CollectiveKind, Interval, Member, MemberId, Topic};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Node<'a> {
    /// By the index of its first call.
    Launch(Rank, usize),
    Collective {
        communicator: &'a str,
        kind: CollectiveKind,
        seq: u64,
    },
    /// It is numbered back from the last send.
    Transfer {
        sender: MemberId,
        receiver: MemberId,
        number: i64,
    },
}

/// Calls that a device takes in order.
#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Communicator(MemberId),
    Stream(u64),
    /// The transfers with one peer, which may have a communicator to themselves.
    Pair(MemberId, u32),
    /// A history has no streams. Ranks must launch their collectives in one order, whatever their groups.
    Collectives,
}

/// A call that may not be over.
struct Pending<'a> {
    member: MemberId,
    kind: CollectiveKind,
    peer: Option<u32>,
    launch: usize,
    lanes: Vec<Lane>,
    /// What it has in common with its other halves.
    shared: Option<Node<'a>>,
}

type PendingCalls<'a> = BTreeMap<Rank, Vec<Pending<'a>>>;

pub fn deadlock(evidence: &Evidence) -> Option<Vec<Blocked>> {
    let stalled = || evidence.job.ranks().filter(|&rank| evidence.stance(rank).is_stalled);
    let probed = stalled().filter_map(|rank| Some((rank, probed(evidence, rank)?))).collect();
    find(evidence, probed, channels::all(evidence).iter().filter_map(Channel::balance)).or_else(|| {
        let remembered = stalled().map(|rank| (rank, remembered(evidence, rank))).collect();
        find(evidence, remembered, transfers::open_pairs(evidence).into_iter().filter_map(|it| it.balance(evidence)))
    })
}

fn find(evidence: &Evidence, mut ranks: PendingCalls, balances: impl Iterator<Item = Balance>) -> Option<Vec<Blocked>> {
    for balance in balances {
        pair_transfers(evidence, &mut ranks, balance);
    }
    let mut graph = DiGraphMap::<Node, (), foldhash::fast::RandomState>::default();
    for (&rank, calls) in &ranks {
        for own in calls {
            let launch = Node::Launch(rank, own.launch);
            if let Some(shared) = own.shared {
                graph.add_edge(launch, shared, ());
            }
            for lane in &own.lanes {
                if let Some(before) = calls[..own.launch].iter().rfind(|other| other.lanes.contains(lane)) {
                    graph.add_edge(own.shared.unwrap_or(launch), Node::Launch(rank, before.launch), ());
                }
            }
        }
    }
    let mut cycle = kosaraju_scc(&graph).into_iter().find(|nodes| nodes.len() > 1)?;
    cycle.sort_unstable();
    let mut calls = Vec::new();
    for node in cycle {
        if let Node::Launch(rank, index) = node {
            calls.push(blocked(evidence, rank, &ranks[&rank][index]));
        }
    }
    calls.dedup_by_key(|call| call.rank);
    (calls.len() > 1).then_some(calls)
}

fn pair_transfers(evidence: &Evidence, ranks: &mut PendingCalls, Balance { sender, receiver, surplus }: Balance) {
    let mut number_back = |end: MemberId, kind, other: MemberId, last: i64| {
        let calls = ranks.get_mut(&evidence.job.owner(end)).into_iter().flatten().rev();
        let own = calls.filter(|it| it.member == end && it.kind == kind && it.peer == evidence.meta[other].rank);
        for (call, number) in own.zip(last..) {
            call.shared = Some(Node::Transfer { sender, receiver, number });
        }
    };
    number_back(sender, CollectiveKind::Send, receiver, 0);
    number_back(receiver, CollectiveKind::Recv, sender, surplus);
}

fn meeting<'a>(evidence: &Evidence<'a>, member: MemberId, kind: CollectiveKind, seq: Option<u64>) -> Option<Node<'a>> {
    let communicator = evidence.meta[member].communicator.as_deref()?;
    kind.synchronizes().then_some(Node::Collective { communicator, kind, seq: seq? })
}

fn probed<'a>(evidence: &Evidence<'a>, rank: Rank) -> Option<Vec<Pending<'a>>> {
    let meta = evidence.meta;
    let recent = evidence.facts.of(rank.process).recent.as_ref().filter(|_| !evidence.job.shares_process(rank))?;
    let watch = Interval::new(recent.calls.front()?.start, evidence.stance(rank).until?);
    if !evidence.coverage(rank).is_whole(Topic::Progress, watch) {
        return None;
    }
    let mut calls: Vec<Pending> = Vec::new();
    for call in recent.calls.iter().filter(|call| recent.is_pending(call) && meta[call.member].library.runs_on_device) {
        let group = calls.last().filter(|_| call.may_share_launch);
        calls.push(Pending {
            member: call.member,
            kind: call.kind,
            peer: call.peer,
            launch: group.map_or(calls.len(), |group| group.launch),
            lanes: [Lane::Communicator(call.member)].into_iter().chain(call.stream.map(Lane::Stream)).collect(),
            shared: meeting(evidence, call.member, call.kind, call.seq),
        });
    }
    Some(calls)
}

fn remembered<'a>(evidence: &Evidence<'a>, rank: Rank) -> Vec<Pending<'a>> {
    let mut calls: Vec<Pending> = Vec::new();
    let mut last_batch = None;
    for past in evidence.pending_calls(rank) {
        let Past { member, call, operation } = past;
        let Some(kind) = operation.kind().filter(|_| evidence.meta[member].library.runs_on_device) else { continue };
        let batch = call.is_batched.then_some((member, call.transfer_seq));
        let is_in_last_batch = batch.is_some() && batch == last_batch;
        let group = calls.last().filter(|_| is_in_last_batch || call.may_join_batch);
        last_batch = batch;
        calls.push(Pending {
            member,
            kind,
            peer: operation.peer,
            launch: group.map_or(calls.len(), |group| group.launch),
            lanes: lanes(evidence, past),
            shared: meeting(evidence, member, kind, call.seq),
        });
    }
    calls
}

fn lanes(evidence: &Evidence, Past { member, call, operation }: Past) -> Vec<Lane> {
    match operation.peer {
        None => vec![Lane::Communicator(member), Lane::Collectives],
        Some(peer) if !call.is_batched && !has_one_communicator(evidence, member) => vec![Lane::Pair(member, peer)],
        Some(_) => vec![Lane::Communicator(member)],
    }
}

/// A group that was made eagerly has its transfers on the communicator of its collectives.
fn has_one_communicator(Evidence { meta, job, .. }: &Evidence, group: MemberId) -> bool {
    let own = job.members_of(job.owner(group)).iter().map(|&member| &meta[member]);
    let is_beneath = |it: &&Member| {
        it.library.runs_on_device && !it.library.is_wrapper && it.process_group == meta[group].process_group
    };
    let sizes: Vec<_> = own.filter(is_beneath).map(|member| member.size).collect();
    sizes == [meta[group].size]
}

fn blocked(Evidence { meta, job, .. }: &Evidence, rank: Rank, call: &Pending) -> Blocked {
    let peer = call.peer.and_then(|peer| job.peer(call.member, peer)).map(|peer| job.owner(peer));
    Blocked { rank, kind: call.kind, peer, communicator: meta[call.member].communicator.clone() }
}
