//! Deadlocks that no count shows, as when two ranks each receive and then send.
//!
//! A device takes the launches of one stream, and those of one communicator, in order. A launch ends only when the other
//! halves of its calls have started, and so when all that lies before those has ended.

use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use super::Blocked;
use crate::analysis::facts::recent::RecentCall;
use crate::analysis::job::Rank;
use crate::analysis::{Evidence, channels};
use crate::timeline::{CollectiveKind, Interval, MemberId, Topic};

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

/// A call that may not be over.
struct Pending<'a> {
    call: &'a RecentCall,
    launch: usize,
    /// What it has in common with its other halves.
    shared: Option<Node<'a>>,
}

pub fn deadlock(evidence: &Evidence) -> Option<Vec<Blocked>> {
    let mut ranks: std::collections::BTreeMap<_, _> =
        evidence.job.ranks().filter_map(|rank| Some((rank, pending(evidence, rank)?))).collect();
    for channel in channels::all(evidence) {
        let Some(surplus) = channel.surplus() else { continue };
        for (end, kind, last) in
            [(channel.sender, CollectiveKind::Send, 0), (channel.receiver, CollectiveKind::Recv, surplus)]
        {
            let own = ranks.get_mut(&evidence.job.owner(end)).into_iter().flatten().rev();
            for (it, number) in own.filter(|it| it.call.kind == kind && channel.has(it.call)).zip(last..) {
                it.shared = Some(Node::Transfer { sender: channel.sender, receiver: channel.receiver, number });
            }
        }
    }
    let mut graph = DiGraphMap::<Node, (), foldhash::fast::RandomState>::default();
    for (&rank, calls) in &ranks {
        for own in calls {
            let earlier = || calls[..own.launch].iter().rev();
            let on_communicator = earlier().find(|other| other.call.member == own.call.member);
            let on_stream = earlier().find(|other| own.call.stream.is_some() && other.call.stream == own.call.stream);
            let launch = Node::Launch(rank, own.launch);
            if let Some(shared) = own.shared {
                graph.add_edge(launch, shared, ());
            }
            for before in on_communicator.into_iter().chain(on_stream) {
                graph.add_edge(own.shared.unwrap_or(launch), Node::Launch(rank, before.launch), ());
            }
        }
    }
    let mut cycle = kosaraju_scc(&graph).into_iter().find(|nodes| nodes.len() > 1)?;
    cycle.sort_unstable();
    let launches = cycle
        .into_iter()
        .filter_map(|node| if let Node::Launch(rank, index) = node { Some((rank, index)) } else { None });
    let mut calls: Vec<_> = launches.map(|(rank, index)| blocked(evidence, rank, ranks[&rank][index].call)).collect();
    calls.dedup_by_key(|call| call.rank);
    Some(calls).filter(|calls| calls.len() > 1)
}

fn pending<'a>(evidence: &Evidence<'a>, rank: Rank) -> Option<Vec<Pending<'a>>> {
    let meta = evidence.meta;
    let recent = evidence.facts.of(rank.process).recent.as_ref().filter(|_| !evidence.job.shares_process(rank))?;
    let watch = Interval::new(recent.calls.front()?.start, evidence.stance(rank).until?);
    if !evidence.stance(rank).is_stalled || !evidence.coverage(rank).is_whole(Topic::Progress, watch) {
        return None;
    }
    let mut calls: Vec<Pending> = Vec::new();
    for call in recent.calls.iter().filter(|call| recent.is_pending(call) && meta[call.member].library.runs_on_device) {
        let group = calls.last().filter(|_| call.may_share_launch);
        let meeting = meta[call.member].communicator.as_deref().zip(call.seq).filter(|_| call.kind.synchronizes());
        calls.push(Pending {
            call,
            launch: group.map_or(calls.len(), |group| group.launch),
            shared: meeting.map(|(communicator, seq)| Node::Collective { communicator, kind: call.kind, seq }),
        });
    }
    Some(calls)
}

fn blocked(Evidence { meta, job, .. }: &Evidence, rank: Rank, call: &RecentCall) -> Blocked {
    let peer = call.peer.and_then(|peer| job.peer(call.member, peer)).map(|peer| job.owner(peer));
    Blocked { rank, kind: call.kind, peer, communicator: meta[call.member].communicator.clone() }
}
