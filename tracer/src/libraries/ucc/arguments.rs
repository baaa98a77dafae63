//! What a request's arguments mean. Callers leave unused fields uninitialised, so only those that the type of
//! collective, this rank's part in it and the in-place flag make valid are read.

use super::{COUNT_64BIT, DESTINATION, FLAGS, MASK, OP, ROOT, SET_SIZE, SET_START, SET_STRIDE, SOURCE, Side, TYPE};
use crate::libraries::decode::{Call, Event, Output};
use crate::probe::Key;
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::{Collective, Memory, Timing};

/// In the order of their bits, with UCC's names.
const TYPES: [(CollectiveKind, &str); 16] = [
    (AllGather, "ucc_allgather"),
    (AllGatherV, "ucc_allgatherv"),
    (AllReduce, "ucc_allreduce"),
    (AllToAll, "ucc_alltoall"),
    (AllToAllV, "ucc_alltoallv"),
    (Barrier, "ucc_barrier"),
    (Broadcast, "ucc_bcast"),
    (FanIn, "ucc_fanin"),
    (FanOut, "ucc_fanout"),
    (Gather, "ucc_gather"),
    (GatherV, "ucc_gatherv"),
    (Reduce, "ucc_reduce"),
    (ReduceScatter, "ucc_reduce_scatter"),
    (ReduceScatterV, "ucc_reduce_scatterv"),
    (Scatter, "ucc_scatter"),
    (ScatterV, "ucc_scatterv"),
];

const DTYPES: [&str; 18] = [
    "Char",
    "Short",
    "Int",
    "Long",
    "Int128",
    "Byte",
    "UInt16",
    "UInt32",
    "UInt64",
    "UInt128",
    "Half",
    "Float",
    "Double",
    "BFloat16",
    "Float128",
    "ComplexFloat",
    "ComplexDouble",
    "ComplexFloat128",
];
const OPS: [&str; 13] =
    ["sum", "prod", "max", "min", "land", "lor", "lxor", "band", "bor", "bxor", "maxloc", "minloc", "avg"];

const HAS_FLAGS: u32 = 1;
pub const HAS_ACTIVE_SET: u32 = 16;
const IN_PLACE: u32 = 1;

pub fn kind_of(bits: u32) -> Option<(CollectiveKind, &'static str)> {
    TYPES.get(bits.trailing_zeros() as usize).filter(|_| bits.is_power_of_two()).copied()
}

pub struct Arguments {
    pub name: &'static str,
    pub collective: Collective,
    /// Only some of the team take part.
    pub has_active_set: bool,
    /// UCC completes it at once, and gives it no number.
    pub is_empty: bool,
}

/// `place` is this rank and the team's size.
pub fn decode(call: &Call, place: Option<(u32, u32)>, output: &mut Output) -> Option<Arguments> {
    let post = &call.entry;
    let ((kind, mut name), mask, stored_flags) = (kind_of(post.u32(TYPE)?)?, post.u32(MASK)?, post.u32(FLAGS)?);
    let flags = if mask & HAS_FLAGS == 0 { 0 } else { stored_flags };
    let mut collective = call.collective(kind, Timing::HostCompletion, output);
    if matches!(kind, Broadcast | Reduce | Gather | GatherV | Scatter | ScatterV | FanIn | FanOut) {
        collective.root = post.u64(ROOT).and_then(|root| root.try_into().ok());
    }
    if matches!(kind, AllReduce | Reduce | ReduceScatter | ReduceScatterV) {
        collective.reduce_op = output.named(&OPS, post.u64(OP));
    }
    let rank = place.map(|(rank, _)| rank);
    let is_root = rank.zip(collective.root).map(|(rank, root)| rank == root);
    let sizes = Sizes { post, place, is_wide: flags & COUNT_64BIT != 0, was_wide: stored_flags & COUNT_64BIT != 0 };
    if let Some(dtype) = sizes.fill(&mut collective, is_root, flags & IN_PLACE != 0) {
        let after =
            [&SOURCE, &DESTINATION].into_iter().flat_map(|it| [(it.dtype, it.dtype_v), (it.dtype_v, it.memory_v)]);
        if { after }.any(|(own, memory)| own == dtype && post.u32(memory) == Some(0)) {
            collective.memory = Memory::Host;
        }
        // The low bits mark a type that the user defined.
        collective.dtype = output.dtype(&DTYPES, post.u64(dtype).filter(|dtype| dtype % 8 == 0).map(|dtype| dtype / 8));
    }
    let can_be_empty = matches!(kind, AllReduce | AllGather | AllToAll | Broadcast | Gather | Reduce | Scatter);
    let is_empty = can_be_empty && collective.elements_in.max(collective.elements_out) == Some(0);

    let has_active_set = mask & HAS_ACTIVE_SET != 0;
    // A transport may rewrite the root as an index into the active set.
    let root = collective.root.take_if(|_| has_active_set);
    if has_active_set && kind == Broadcast && post.u64(SET_SIZE) == Some(2) {
        let first = post.u64(SET_START)?;
        let pair = [first, first.wrapping_add(post.u64(SET_STRIDE)?)];
        let other = rank.and_then(|rank| pair.into_iter().find(|&member| member != u64::from(rank)));
        // Read either way, a root of 0 or of the first member's rank is the first member, as PyTorch has it.
        let sender = root.map(|root| pair[usize::from(root != 0 && u64::from(root) != first)]);
        if let Some(sends) = rank.zip(sender).map(|(rank, sender)| u64::from(rank) == sender) {
            collective.peer = other.and_then(|other| other.try_into().ok());
            (collective.kind, name) = if sends { (Send, "ucc_send") } else { (Recv, "ucc_recv") };
            *if sends { &mut collective.elements_out } else { &mut collective.elements_in } = None;
        }
    }
    Some(Arguments { name, collective, has_active_set, is_empty })
}

struct Sizes<'a> {
    post: &'a Event,
    place: Option<(u32, u32)>,
    is_wide: bool,
    /// How the probe took the counts, which cannot look at the mask.
    was_wide: bool,
}

impl Sizes<'_> {
    fn counts(&self, side: &Side) -> Option<Vec<u64>> {
        let mut counts = self.post.array(side.counts, self.is_wide)?;
        counts.truncate(self.place.filter(|_| self.was_wide || !self.is_wide)?.1 as usize);
        Some(counts)
    }

    /// Sets the elements and the splits, and returns the field that has the type. `None` where the valid side is unknown.
    fn fill(&self, into: &mut Collective, is_root: Option<bool>, in_place: bool) -> Option<Key> {
        let count = |side: &Side| self.post.u64(side.count);
        let share = |total: Option<u64>| total?.checked_div(self.place?.1.into());
        let total = |counts: &Option<Vec<u64>>| counts.as_ref()?.iter().try_fold(0u64, |sum, &it| sum.checked_add(it));
        let own = |counts: &Option<Vec<u64>>| counts.as_ref()?.get(self.place?.0 as usize).copied();
        let (source, destination) = (count(&SOURCE), count(&DESTINATION));
        let (elements_in, elements_out, dtype) = match into.kind {
            Broadcast => (source, source, SOURCE.dtype),
            AllReduce | AllToAll => (destination, destination, DESTINATION.dtype),
            AllGather => (share(destination), destination, DESTINATION.dtype),
            Reduce if is_root? => (destination, destination, DESTINATION.dtype),
            Reduce => (source, source, SOURCE.dtype),
            Gather if is_root? => (share(destination), destination, DESTINATION.dtype),
            GatherV | Gather if !is_root? => (source, None, SOURCE.dtype),
            Scatter if is_root? => (source, share(source), SOURCE.dtype),
            ScatterV | Scatter if !is_root? => (None, destination, DESTINATION.dtype),
            ReduceScatter if in_place => (destination, share(destination), DESTINATION.dtype),
            ReduceScatter => (source, destination, DESTINATION.dtype),
            ScatterV => {
                into.splits_in = self.counts(&SOURCE);
                (total(&into.splits_in), own(&into.splits_in), SOURCE.dtype_v)
            }
            AllGatherV | GatherV | ReduceScatterV | AllToAllV => {
                into.splits_out = self.counts(&DESTINATION);
                let (all, own) = (total(&into.splits_out), own(&into.splits_out));
                if into.kind == AllToAllV {
                    into.splits_in = self.counts(if in_place { &DESTINATION } else { &SOURCE });
                }
                match into.kind {
                    AllToAllV => (total(&into.splits_in), all, DESTINATION.dtype_v),
                    ReduceScatterV => (all, own, DESTINATION.dtype_v),
                    _ => (own, all, DESTINATION.dtype_v),
                }
            }
            _ => return None,
        };
        (into.elements_in, into.elements_out) = (elements_in, elements_out);
        Some(dtype)
    }
}
