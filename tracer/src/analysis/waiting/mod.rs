//! Who waits for whom at the end, as a graph over ranks. Its sinks hold the others up, and its cycles are deadlocks.
//!
//! An edge needs evidence: a collective or a transfer that one rank has entered and another has not. A rank that waits
//! and has no edge waits for its own device, or for something that was not seen. It is no sink, however low its counts.

pub mod counts;
mod order;
pub mod threads;
pub mod wires;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use counts::{Count, Counts, Series, Source};
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use petgraph::visit::{Dfs, NodeFiltered, Reversed};

use super::history::transfers;
use super::job::{Rank, Ranks};
use super::situation::Posture;
use super::{Evidence, channels};
use crate::timeline::{CollectiveKind, MemberId};

/// A collective that some members have entered and others have not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Split<'a> {
    pub series: Series<'a>,
    pub seq: u64,
}

/// A call in which one rank waits for another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blocked {
    pub rank: Rank,
    pub kind: CollectiveKind,
    pub peer: Option<Rank>,
    pub communicator: Option<String>,
}

/// Some ranks wait for others, in one collective or one transfer.
pub struct Edge {
    pub waiting: Ranks,
    pub awaited: Ranks,
    pub kind: Option<CollectiveKind>,
    pub seq: Option<u64>,
}

/// Ranks that each wait for another of them.
pub struct Cycle<'a> {
    pub splits: Vec<Split<'a>>,
    pub calls: Vec<Blocked>,
}

/// A split stands between those that are ahead and those that are behind, so that the edges are as few as the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Node<'a> {
    Rank(Rank),
    Split(Split<'a>),
}

pub struct WaitGraph<'a> {
    evidence: &'a Evidence<'a>,
    pub counts: Counts<'a>,
    /// The ranks that have not entered a collective which another has.
    pub behind: Ranks,
    postures: BTreeMap<Rank, Posture>,
    /// An edge from rank to rank has the transfer that it stands for.
    graph: DiGraphMap<Node<'a>, Option<Blocked>, foldhash::fast::RandomState>,
}

impl<'a> WaitGraph<'a> {
    pub fn of(evidence: &'a Evidence<'a>) -> Self {
        let counts = counts::at_end(evidence);
        let postures = evidence.job.ranks().map(|rank| (rank, threads::posture(evidence, &counts, rank))).collect();
        let mut waits = Self { evidence, counts, behind: Ranks::new(), postures, graph: DiGraphMap::default() };
        for rank in evidence.job.ranks() {
            waits.graph.add_node(Node::Rank(rank));
        }
        waits.presume_waiting();
        waits.add_collectives();
        waits.add_transfers();
        waits
    }

    pub fn posture(&self, rank: Rank) -> Posture {
        self.postures[&rank]
    }

    pub fn with(&self, is_wanted: impl Fn(Posture) -> bool) -> Ranks {
        self.postures.iter().filter(|(_, posture)| is_wanted(**posture)).map(|(rank, _)| *rank).collect()
    }

    pub fn has_edges(&self) -> bool {
        self.with(Posture::waits).into_iter().any(|rank| self.waits_for_a_rank(rank))
    }

    pub fn waits_for_a_rank(&self, rank: Rank) -> bool {
        self.graph.neighbors(Node::Rank(rank)).next().is_some()
    }

    /// The ranks that these wait for, directly or through others, and that do not wait themselves.
    pub fn sinks(&self, waiting: &Ranks) -> Ranks {
        let mut walk = Dfs::empty(&self.graph);
        walk.stack.extend(waiting.iter().copied().map(Node::Rank));
        let reached = std::iter::from_fn(|| walk.next(&self.graph));
        ranks_among(reached).into_iter().filter(|&rank| !self.posture(rank).waits()).collect()
    }

    /// The ranks that wait for these, directly or through others.
    pub fn held_up_by(&self, sinks: &Ranks) -> Ranks {
        let reversed = Reversed(&self.graph);
        let mut walk = Dfs::empty(reversed);
        walk.stack.extend(sinks.iter().copied().map(Node::Rank));
        &ranks_among(std::iter::from_fn(|| walk.next(reversed))) - sinks
    }

    /// Of the collectives that these are the next to enter, the one that most ranks have entered.
    pub fn awaited_split(&self, behind: &Ranks) -> Option<Split<'a>> {
        let before =
            behind.iter().flat_map(|&rank| self.graph.neighbors_directed(Node::Rank(rank), petgraph::Incoming));
        let splits: BTreeSet<_> = splits_among(before).into_iter().collect();
        splits.into_iter().max_by_key(|&split| (self.sides(split).0.len(), self.source(split), Reverse(split.seq)))
    }

    fn source(&self, split: Split) -> Option<Source> {
        let all = self.counts.iter().filter(|(series, _)| **series == split.series).flat_map(|(_, counts)| counts);
        all.map(|count| count.source).max()
    }

    /// The ranks that have entered it, and those that have not.
    pub fn sides(&self, split: Split) -> (Ranks, Ranks) {
        let all = self.counts.iter().filter(|(series, _)| **series == split.series).flat_map(|(_, counts)| counts);
        let (ahead, behind): (Vec<&Count>, Vec<_>) = all.partition(|count| count.next > split.seq);
        (ahead.iter().map(|count| count.rank).collect(), behind.iter().map(|count| count.rank).collect())
    }

    /// One that would be left if these ranks were not there.
    pub fn cycle(&self, without: &Ranks) -> Option<Cycle<'a>> {
        let is_stuck = |rank: Rank| self.evidence.stance(rank).is_stalled && !without.contains(&rank);
        let stuck = NodeFiltered::from_fn(&self.graph, |node| !matches!(node, Node::Rank(rank) if !is_stuck(rank)));
        let mut nodes = kosaraju_scc(&stuck).into_iter().find(|nodes| nodes.len() > 1)?;
        nodes.sort_unstable();
        let edges = nodes.iter().flat_map(|&node| self.graph.edges(node));
        let inner = edges.filter(|(_, to, _)| nodes.binary_search(to).is_ok());
        let calls = inner.filter_map(|(_, _, call)| call.clone()).collect();
        Some(Cycle { splits: splits_among(nodes.iter().copied()), calls })
    }

    /// Every edge. Those through one collective come as one, so that they are as few as the ranks.
    pub fn edges(&self) -> Vec<Edge> {
        let mut edges = Vec::new();
        for node in self.graph.nodes() {
            let Node::Split(split) = node else { continue };
            let waiting = ranks_among(self.graph.neighbors_directed(node, petgraph::Incoming));
            let awaited = ranks_among(self.graph.neighbors(node));
            edges.push(Edge { waiting, awaited, kind: split.series.kind, seq: Some(split.seq) });
        }
        for call in self.graph.all_edges().filter_map(|(_, _, call)| call.as_ref()) {
            let awaited = call.peer.into_iter().collect();
            edges.push(Edge { waiting: [call.rank].into(), awaited, kind: Some(call.kind), seq: None });
        }
        edges
    }

    /// Every call has been made on all sides, but in orders that cannot all be kept.
    pub fn crossed_calls(&self) -> Option<Vec<Blocked>> {
        order::deadlock(self.evidence)
    }

    /// A rank may wait in a way that no stack shows, as by polling. If it is ahead of one that does not wait, it does.
    fn presume_waiting(&mut self) {
        let mut presumed = Vec::new();
        for counts in self.counts.values() {
            let awaitable = || counts.iter().filter(|count| count.can_be_awaited);
            let lowest = awaitable().map(|count| count.next).min();
            let lowest_free =
                awaitable().filter(|count| !self.posture(count.rank).waits()).map(|count| count.next).min();
            for count in counts.iter().filter(|count| count.can_wait) {
                let bar = match self.posture(count.rank) {
                    Posture::Unknown => lowest,
                    Posture::Elsewhere | Posture::Teardown => lowest_free,
                    Posture::Gone if self.evidence.stance(count.rank).is_stalled => lowest_free,
                    _ => None,
                };
                presumed.extend(bar.filter(|&bar| count.next > bar).map(|_| count.rank));
            }
        }
        self.postures.extend(presumed.into_iter().map(|rank| (rank, Posture::Waiting)));
    }

    fn add_collectives(&mut self) {
        for (&series, counts) in &self.counts {
            let mut seqs: Vec<_> = counts.iter().filter(|count| count.can_be_awaited).map(|count| count.next).collect();
            seqs.sort_unstable();
            seqs.dedup();
            let split = |seq| Node::Split(Split { series, seq });
            for pair in seqs.windows(2) {
                self.graph.add_edge(split(pair[1]), split(pair[0]), None);
            }
            let highest = counts.iter().filter(|count| count.can_wait).map(|count| count.next).max();
            for count in counts {
                if count.can_be_awaited && Some(count.next) < highest {
                    self.behind.insert(count.rank);
                    self.graph.add_edge(split(count.next), Node::Rank(count.rank), None);
                }
                let entered = seqs[..seqs.partition_point(|&seq| seq < count.next)].last();
                if let Some(&seq) = entered.filter(|_| count.can_wait && self.postures[&count.rank].waits()) {
                    self.graph.add_edge(Node::Rank(count.rank), split(seq), None);
                }
            }
        }
    }

    fn add_transfers(&mut self) {
        let evidence = self.evidence;
        for channel in channels::all(evidence) {
            self.add_transfer(channel.sender, channel.receiver, channel.waiting_end());
        }
        for pair in transfers::open_pairs(evidence) {
            let sender_waits = self.posture(evidence.job.owner(pair.sender)).waits();
            self.add_transfer(pair.sender, pair.receiver, pair.waiting_end(evidence, sender_waits));
        }
    }

    fn add_transfer(&mut self, sender: MemberId, receiver: MemberId, waiting_end: Option<MemberId>) {
        let Evidence { meta, job, .. } = self.evidence;
        let Some(end) = waiting_end else { return };
        let kind = if end == sender { CollectiveKind::Send } else { CollectiveKind::Recv };
        let rank = job.owner(end);
        let peer = job.owner(if end == sender { receiver } else { sender });
        if self.posture(rank) == Posture::Unknown {
            self.postures.insert(rank, Posture::Waiting);
        }
        if self.posture(rank).waits() && rank != peer && !self.graph.contains_edge(Node::Rank(rank), Node::Rank(peer)) {
            let call = Blocked { rank, kind, peer: Some(peer), communicator: meta[end].communicator.clone() };
            self.graph.add_edge(Node::Rank(rank), Node::Rank(peer), Some(call));
        }
    }
}

fn ranks_among<'a>(nodes: impl Iterator<Item = Node<'a>>) -> Ranks {
    nodes.filter_map(|node| if let Node::Rank(rank) = node { Some(rank) } else { None }).collect()
}

fn splits_among<'a>(nodes: impl Iterator<Item = Node<'a>>) -> Vec<Split<'a>> {
    nodes.filter_map(|node| if let Node::Split(split) = node { Some(split) } else { None }).collect()
}
