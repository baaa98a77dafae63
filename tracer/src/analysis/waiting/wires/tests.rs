//! Rings, trees and transfers, played step by step until nothing moves, with a fault on each rank in turn.

use super::*;

const RANKS: u32 = 8;
const STEPS: u64 = 64;
const WINDOW: u64 = 8;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// The device of this rank stops after so many moves.
    Device(u32, u32),
    /// From this rank, nothing gets over the network.
    Link(u32),
}

/// The sender's device has written `tail` steps, of which `arrived` have come and `head` have been read.
struct Connection {
    from: u32,
    to: u32,
    medium: Medium,
    /// What the receiver is to the sender in a tree.
    kin: Option<Kin>,
    tail: u64,
    arrived: u64,
    head: u64,
}

/// A device takes a step from each input and gives one to each output, which are indices of the connections.
struct Task {
    rank: u32,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    /// So many steps are given before the first is taken.
    lead: u64,
    moves: u64,
}

struct Job {
    pattern: Pattern,
    connections: Vec<Connection>,
    tasks: Vec<Task>,
}

impl Job {
    fn new(pattern: Pattern, per_node: u32, inside: Medium) -> Self {
        let mut job = Self { pattern, connections: Vec::new(), tasks: Vec::new() };
        let mut connect = |from: u32, to: u32, kin| {
            let medium = if from / per_node == to / per_node { inside } else { Medium::Network };
            job.connections.push(Connection { from, to, medium, kin, tail: 0, arrived: 0, head: 0 });
        };
        for rank in 0..RANKS {
            match pattern {
                Pattern::Ring => connect(rank, (rank + 1) % RANKS, None),
                Pattern::Transfer if rank % 2 == 0 => connect(rank, rank + 1, None),
                Pattern::Tree if rank > 0 => {
                    // A chain in each node, and a binary tree over the nodes' first ranks.
                    let parent = if rank % per_node > 0 { rank - 1 } else { (rank / per_node - 1) / 2 * per_node };
                    connect(rank, parent, Some(Kin::Parent));
                    connect(parent, rank, Some(Kin::Child));
                }
                _ => {}
            }
        }
        for rank in 0..RANKS {
            job.add_tasks(rank);
        }
        job
    }

    fn add_tasks(&mut self, rank: u32) {
        let kinds: &[_] = match self.pattern {
            Pattern::Tree if rank == 0 => &[[Some(Kin::Parent), Some(Kin::Child)]],
            Pattern::Tree => &[[Some(Kin::Parent); 2], [Some(Kin::Child); 2]],
            _ => &[[None; 2]],
        };
        for &[input, output] in kinds {
            let all = || self.connections.iter().enumerate();
            let inputs = all().filter(|(_, it)| it.to == rank && it.kin == input).map(|(index, _)| index).collect();
            let outputs = all().filter(|(_, it)| it.from == rank && it.kin == output).map(|(index, _)| index).collect();
            let lead = if self.pattern == Pattern::Ring { 4 } else { 0 };
            self.tasks.push(Task { rank, inputs, outputs, lead, moves: 0 });
        }
    }

    fn play(&mut self, fault: Fault) {
        for _ in 0..4 * STEPS * u64::from(RANKS) {
            for task in &mut self.tasks {
                let inputs = if task.moves >= task.lead { &task.inputs[..] } else { &[] };
                let outputs = if task.moves < STEPS { &task.outputs[..] } else { &[] };
                let has_stopped =
                    matches!(fault, Fault::Device(rank, after) if rank == task.rank && task.moves >= after.into());
                let has_data = inputs.iter().all(|&it| self.connections[it].head < self.connections[it].arrived);
                // A socket takes whatever it is given.
                let has_room = |it: &Connection| it.medium == Medium::Network || it.tail < it.head + WINDOW;
                if has_stopped
                    || !has_data
                    || !outputs.iter().all(|&it| has_room(&self.connections[it]))
                    || task.moves == STEPS + task.lead
                {
                    continue;
                }
                for &it in inputs {
                    self.connections[it].head += 1;
                }
                for &it in outputs {
                    self.connections[it].tail += 1;
                }
                task.moves += 1;
            }
            for it in &mut self.connections {
                if it.medium != Medium::Network || !matches!(fault, Fault::Link(from) if from == it.from) {
                    it.arrived = it.tail.min(it.head + WINDOW);
                }
            }
        }
    }

    fn seen_at(&self, rank: u32) -> Connections {
        let mut seen = Connections::default();
        for it in self.connections.iter().filter(|it| it.from == rank || it.to == rank) {
            let side = if it.from == rank { Side::Send } else { Side::Receive };
            let is_for_transfers = self.pattern == Pattern::Transfer;
            let end = End { channel: 0, rank, peer: it.from + it.to - rank, side, is_for_transfers };
            let kin =
                it.kin.map(|kin| if (kin == Kin::Parent) == (side == Side::Send) { Kin::Parent } else { Kin::Child });
            let [tail, head] = if it.medium == Medium::SharedMemory { [it.tail, it.head] } else { [0; 2] };
            if !is_for_transfers {
                seen.hops.push(Hop { end, medium: it.medium, is_in_ring: kin.is_none(), kin, tail, head });
            }
            let [transmitted, done] = if side == Side::Send { [it.tail; 2] } else { [it.arrived, it.head] };
            seen.operations.extend((it.medium == Medium::Network).then(|| NetworkOperation {
                end,
                pattern: self.pattern,
                is_counted_by_device: true,
                limit: STEPS,
                posted: STEPS.min(done + WINDOW),
                received: transmitted,
                transmitted,
                done,
                written: (side == Side::Send).then_some(it.tail),
                ..NetworkOperation::default()
            }));
        }
        seen
    }
}

/// The ranks of all holders, and the senders of all dead links.
fn blamed(pattern: Pattern, per_node: u32, inside: Medium, fault: Fault) -> [BTreeSet<u32>; 2] {
    let mut job = Job::new(pattern, per_node, inside);
    job.play(fault);
    let seen: Vec<_> = (0..RANKS).map(|rank| job.seen_at(rank)).collect();
    let mut wires = Wires { is_whole: true, ..Wires::default() };
    for (rank, connections) in (0..).zip(&seen) {
        wires.add(rank, connections);
    }
    [
        wires.holders().into_iter().flat_map(|holder| holder.ranks).collect(),
        wires.dead_links().into_iter().map(|[send, _]| send.end.rank).collect(),
    ]
}

fn each_stop() -> impl Iterator<Item = (u32, u32)> {
    (0..RANKS).flat_map(|rank| [0, 1, 5, 23].map(|after| (rank, after)))
}

#[test]
fn a_stopped_device_is_the_only_holder_where_every_hop_is_seen() {
    for (pattern, per_node) in
        [(Pattern::Ring, 1), (Pattern::Ring, 4), (Pattern::Ring, 8), (Pattern::Tree, 1), (Pattern::Transfer, 1)]
    {
        for (rank, after) in each_stop() {
            let found = blamed(pattern, per_node, Medium::SharedMemory, Fault::Device(rank, after));
            assert_eq!(found, [[rank].into(), [].into()], "{pattern:?}, {per_node} a node, after {after}");
        }
    }
}

#[test]
fn behind_hidden_hops_its_node_is() {
    for pattern in [Pattern::Ring, Pattern::Tree] {
        for (rank, after) in each_stop() {
            let node = rank / 2 * 2;
            let found = blamed(pattern, 2, Medium::Hidden, Fault::Device(rank, after));
            assert_eq!(found, [[node, node + 1].into(), [].into()], "{pattern:?}, rank {rank} after {after}");
        }
    }
}

#[test]
fn in_a_tree_over_shared_memory_no_other_rank_is() {
    for (rank, after) in each_stop() {
        let [holders, links] = blamed(Pattern::Tree, 2, Medium::SharedMemory, Fault::Device(rank, after));
        assert!(holders.is_subset(&[rank].into()) && links.is_empty(), "rank {rank} after {after}: {holders:?}");
    }
}

#[test]
fn a_dead_link_is_found_and_no_device_is_blamed_for_it() {
    for (pattern, senders) in [(Pattern::Ring, 0..RANKS), (Pattern::Tree, 1..RANKS), (Pattern::Transfer, 2..3)] {
        for from in senders {
            let found = blamed(pattern, 1, Medium::Hidden, Fault::Link(from));
            assert_eq!(found, [[].into(), [from].into()], "{pattern:?}");
        }
    }
    assert_eq!(blamed(Pattern::Ring, 2, Medium::Hidden, Fault::Link(3)), [[].into(), [3].into()]);
}
