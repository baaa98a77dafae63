//! Tells which calls in different ranks' traces are one collective, and which ranks have clocks of their own.
//!
//! A trace often has no `Seq`, and may lack calls that its peers' have. What holds for every trace is that the members
//! of a synchronizing collective are all inside it at one time, and leave it together.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use crate::timeline::{
    Collective, CollectiveKind, CommLibrary, Dtype, Host, Interval, Member, MemberId, Metadata, ProcessId, Timing,
    UnixNanos,
};

/// What the profilers of two ranks may be apart by, once their clocks' offset is taken out.
const SLACK_NANOS: u64 = 100_000;

/// A communicator, as far as a trace tells of it.
pub struct Group {
    pub library: &'static CommLibrary,
    /// `None` where the trace does not say which group a call was made on.
    pub name: Option<String>,
    pub rank: Option<u32>,
    pub size: Option<u32>,
    pub timing: Timing,
}

/// What a call carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Load {
    /// `None` where it is unknown, or may differ between ranks.
    elements: Option<u64>,
    dtype: Option<Dtype>,
}

#[derive(Clone, Copy, Debug)]
struct Call {
    kind: CollectiveKind,
    load: Load,
    time: Interval,
    seq: Option<u64>,
    /// The profiler's step in which it was made.
    step: Option<u64>,
    /// An index of the numbers that [`Lineup::finish`] gives.
    ticket: usize,
}

struct Calls {
    is_named: bool,
    timing: Timing,
    calls: Vec<Call>,
}

#[derive(Default)]
pub struct Lineup {
    ids: HashMap<(ProcessId, String), MemberId>,
    members: BTreeMap<MemberId, Calls>,
    tickets: usize,
}

impl Lineup {
    /// One rank may have several traces, which share their members.
    pub fn member(&mut self, meta: &mut Metadata, process: ProcessId, group: Group) -> MemberId {
        let is_named = group.name.is_some();
        let name = group.name.unwrap_or_else(|| format!("{}-unnamed", group.library.name));
        *self.ids.entry((process, format!("{name} {:?} {:?}", group.size, group.timing))).or_insert_with(|| {
            let member = Member::new(process, group.library, group.rank, group.size);
            let id = meta.add_member(Member { communicator: Some(name), is_profiled: true, ..member });
            self.members.insert(id, Calls { is_named, timing: group.timing, calls: Vec::new() });
            id
        })
    }

    /// Returns its ticket, if all members take part in it.
    pub fn add(&mut self, call: &Collective, time: Interval, step: Option<u64>) -> Option<usize> {
        let own = self.members.get_mut(&call.member?).filter(|_| call.is_meeting())?;
        let elements = call.elements_in.filter(|_| !call.may_be_uneven && !call.kind.is_uneven());
        let load = Load { elements, dtype: call.dtype };
        own.calls.push(Call { kind: call.kind, load, time, seq: call.seq, step, ticket: self.tickets });
        self.tickets += 1;
        Some(self.tickets - 1)
    }

    /// By ticket, a number that is equal on all members of a collective.
    pub fn finish(mut self, meta: &mut Metadata) -> Vec<Option<u64>> {
        let mut numbers = vec![None; self.tickets];
        for own in self.members.values_mut() {
            own.calls.sort_by_key(|call| call.time.from);
            for call in &own.calls {
                numbers[call.ticket] = call.seq;
            }
        }
        let mut communicators: BTreeMap<String, Vec<MemberId>> = BTreeMap::new();
        for &member in self.members.keys() {
            communicators.entry(meta[member].communicator.clone().unwrap_or_default()).or_default().push(member);
        }
        let mut on_other_clocks = BTreeSet::new();
        for (name, mut members) in communicators {
            // A host's enqueue cannot be compared with its peers' kernels.
            if members.iter().any(|member| self.members[member].timing != Timing::HostEnqueue) {
                for member in members.extract_if(.., |member| self.members[member].timing == Timing::HostEnqueue) {
                    meta[member].communicator = None;
                }
            }
            if members.len() > 1 {
                self.line_up(meta, &name, &members, &mut numbers, &mut on_other_clocks);
            }
        }
        for process in on_other_clocks {
            give_own_clock(meta, process);
        }
        numbers
    }

    fn line_up(
        &self,
        meta: &mut Metadata,
        name: &str,
        members: &[MemberId],
        numbers: &mut [Option<u64>],
        on_other_clocks: &mut BTreeSet<ProcessId>,
    ) {
        let all = || members.iter().map(|member| &self.members[member]);
        let Some(reference) = all().rev().max_by_key(|own| own.calls.len()) else { return };
        let has_seq = all().all(|own| own.calls.iter().all(|call| call.seq.is_some()));
        let mut fewest_paired = 1.0f64;
        for (&member, own) in members.iter().zip(all()) {
            let comparison = Comparison::new(own, reference);
            if comparison.is_on_another_clock() {
                on_other_clocks.insert(meta[member].process);
            }
            if has_seq {
                continue;
            }
            let partners = if std::ptr::eq(own, reference) {
                (0..own.calls.len()).map(Some).collect()
            } else {
                comparison.partners()
            };
            for (call, partner) in own.calls.iter().zip(&partners) {
                numbers[call.ticket] = partner.map(|index| index as u64);
            }
            fewest_paired = fewest_paired.min(partners.iter().flatten().count() as f64 / partners.len() as f64);
        }
        if fewest_paired == 0.0 {
            // The analysis may yet line up the hosts' own calls by their arguments.
            for call in all().flat_map(|own| &own.calls) {
                numbers[call.ticket] = None;
            }
        }
        if fewest_paired < 0.5 && reference.timing != Timing::HostEnqueue {
            meta.warn(format!("communicator {name} has no Seq, and on some ranks most of its calls line up with none of their peers'; those are not compared"));
        }
        let world_size = meta[meta[members[0]].process].world_size;
        if !reference.is_named && fewest_paired >= 0.9 && world_size == Some(members.len() as u32) {
            // Every rank was in each of them.
            for &member in members {
                meta[member].size = world_size;
                meta[member].rank = meta[meta[member].process].rank;
            }
        }
    }
}

/// A trace that does not name its host is taken to be of the others' host, until its times show that it is not.
fn give_own_clock(meta: &mut Metadata, process: ProcessId) {
    if !meta[meta[process].host].name.is_empty() {
        return;
    }
    let host = meta.add_host(Host { boot_id: Some(format!("of process {}", process.0)), ..Host::default() });
    for id in meta.process_ids() {
        if id == process || meta[id].parent == Some(process) {
            meta[id].host = host;
        }
    }
}

/// One member's calls beside those of the member that has the most. A pair is an index of each.
struct Comparison<'a> {
    own: &'a Calls,
    reference: &'a Calls,
    /// The pairs that numbers or steps tell, whatever the clocks.
    counted: Vec<(usize, usize)>,
    /// What to add to its own times.
    offset: i64,
    /// The reference's synchronizing calls in order of their ends, by what a partner must have in common with them.
    by_end: HashMap<(CollectiveKind, Option<Load>), Vec<usize>>,
}

impl<'a> Comparison<'a> {
    fn new(own: &'a Calls, reference: &'a Calls) -> Self {
        let counted = counted_pairs(&own.calls, &reference.calls);
        let mut comparison = Self { own, reference, counted, offset: 0, by_end: HashMap::default() };
        for (index, call) in reference.calls.iter().enumerate().filter(|(_, call)| call.kind.synchronizes()) {
            let key = comparison.key(call);
            comparison.by_end.entry(key).or_default().push(index);
        }
        for indices in comparison.by_end.values_mut() {
            indices.sort_by_key(|&index| reference.calls[index].time.to);
        }
        let ahead = |(own, theirs): (&Call, &Call)| theirs.time.to.0.saturating_sub(own.time.to.0);
        let mut offsets: Vec<_> = comparison.timed_pairs().into_iter().map(ahead).collect();
        offsets.sort_unstable();
        comparison.offset = offsets.get(offsets.len() / 2).copied().unwrap_or(0);
        comparison
    }

    /// On a group that is known, a load that differs is a mismatch. Otherwise it is another group's call.
    fn key(&self, call: &Call) -> (CollectiveKind, Option<Load>) {
        (call.kind, (!self.own.is_named).then_some(call.load))
    }

    /// The likeliest pairs of calls that end together.
    fn timed_pairs(&self) -> Vec<(&Call, &Call)> {
        if self.own.timing == Timing::HostEnqueue {
            return Vec::new();
        }
        let counted = self.counted.iter().map(|&(own, theirs)| (&self.own.calls[own], &self.reference.calls[theirs]));
        let mut pairs: Vec<_> = counted.filter(|(own, _)| own.kind.synchronizes()).collect();
        if pairs.is_empty() {
            pairs
                .extend(self.own.calls.iter().filter_map(|own| Some((own, &self.reference.calls[self.nearest(own)?]))));
        }
        pairs
    }

    fn is_on_another_clock(&self) -> bool {
        let pairs = self.timed_pairs();
        let fits = |offset| pairs.iter().filter(|(own, theirs)| overlap(own, theirs, offset)).count();
        pairs.len() >= 3 && fits(0) * 2 < pairs.len() && fits(self.offset) * 10 >= pairs.len() * 9
    }

    fn nearest(&self, own: &Call) -> Option<usize> {
        let end = UnixNanos(own.time.to.0.saturating_add(self.offset));
        let indices = self.by_end.get(&self.key(own))?;
        let end_of = |index: &usize| self.reference.calls[*index].time.to;
        let next = indices.partition_point(|index| end_of(index) < end);
        indices[next.saturating_sub(1)..].iter().take(2).min_by_key(|index| end_of(index).0.abs_diff(end.0)).copied()
    }

    /// For each of its own calls, the reference's.
    fn partners(&self) -> Vec<Option<usize>> {
        let mut partners = vec![None; self.own.calls.len()];
        let mut is_taken = vec![false; self.reference.calls.len()];
        let has_times = self.own.timing != Timing::HostEnqueue;
        for &(index, partner) in &self.counted {
            // Ranks that are in different groups make like steps too.
            let own = &self.own.calls[index];
            let is_checked = !self.own.is_named && has_times && own.kind.synchronizes();
            if !is_checked || overlap(own, &self.reference.calls[partner], self.offset) {
                partners[index] = Some(partner);
                is_taken[partner] = true;
            }
        }
        for (index, own) in self.own.calls.iter().enumerate().filter(|_| has_times) {
            let Some(partner) = self.nearest(own).filter(|&partner| !is_taken[partner]) else { continue };
            if partners[index].is_none() && overlap(own, &self.reference.calls[partner], self.offset) {
                partners[index] = Some(partner);
                is_taken[partner] = true;
            }
        }
        self.add_neighbours(&mut partners, &mut is_taken);
        partners
    }

    /// The members of a broadcast need not be in it at one time, so it is known by the call before or after it.
    fn add_neighbours(&self, partners: &mut [Option<usize>], is_taken: &mut [bool]) {
        let forwards = (1..partners.len()).map(|index| (index, index - 1, 1));
        let backwards = (1..partners.len()).rev().map(|index| (index - 1, index, -1));
        for (index, neighbour, direction) in forwards.chain(backwards) {
            let Some(partner) = partners[neighbour].and_then(|known| known.checked_add_signed(direction)) else {
                continue;
            };
            let own = &self.own.calls[index];
            let is_alike = self.reference.calls.get(partner).is_some_and(|theirs| are_alike(own, theirs));
            if partners[index].is_none() && !own.kind.synchronizes() && is_alike && !is_taken[partner] {
                partners[index] = Some(partner);
                is_taken[partner] = true;
            }
        }
    }
}

fn are_alike(own: &Call, theirs: &Call) -> bool {
    own.kind == theirs.kind && own.load == theirs.load
}

fn overlap(own: &Call, theirs: &Call, offset: i64) -> bool {
    let moved = |time: UnixNanos| UnixNanos(time.0.saturating_add(offset));
    Interval::new(moved(own.time.from).minus(SLACK_NANOS), moved(own.time.to).plus(SLACK_NANOS)).touches(theirs.time)
}

/// Calls with one `Seq`, or else those of each step in which both made like calls in one order.
fn counted_pairs(own: &[Call], reference: &[Call]) -> Vec<(usize, usize)> {
    let by_seq: HashMap<u64, usize> =
        reference.iter().enumerate().filter_map(|(index, call)| Some((call.seq?, index))).collect();
    if own.iter().all(|call| call.seq.is_some()) && !by_seq.is_empty() {
        return own.iter().enumerate().filter_map(|(index, call)| Some((index, *by_seq.get(&call.seq?)?))).collect();
    }
    let reference_steps = by_step(reference);
    let mut pairs = Vec::new();
    for (step, indices) in by_step(own) {
        let Some(partners) = reference_steps.get(&step).filter(|partners| partners.len() == indices.len()) else {
            continue;
        };
        let in_order = indices.into_iter().zip(partners.iter().copied());
        if in_order.clone().all(|(index, partner)| are_alike(&own[index], &reference[partner])) {
            pairs.extend(in_order);
        }
    }
    pairs
}

fn by_step(calls: &[Call]) -> BTreeMap<u64, Vec<usize>> {
    let mut steps: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (index, call) in calls.iter().enumerate() {
        if let Some(step) = call.step {
            steps.entry(step).or_default().push(index);
        }
    }
    steps
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MILLISECOND: i64 = 1_000_000;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        /// Like allreduces, 20 ms apart, which each rank enters up to 15 ms before they end. Each trace lacks some.
        #[test]
        fn calls_are_paired_with_their_own_collective_whatever_a_trace_lacks(
            collectives in proptest::collection::vec((0..15i64, 0..15i64, 0..8u8), 12..30),
            skew in -9..9i64,
        ) {
            let trace = |rank: u8| {
                let kept = collectives.iter().enumerate().filter(|(_, (.., missing_on))| *missing_on != rank);
                let calls = kept.map(|(number, &(first, second, _))| {
                    let end = (20 * number as i64 + if rank == 0 { 0 } else { skew }) * MILLISECOND;
                    let start = end - if rank == 0 { first } else { second } * MILLISECOND;
                    let time = Interval::new(UnixNanos(start), UnixNanos(end));
                    Call { kind: CollectiveKind::AllReduce, load: Load::default(), time, seq: None, step: None, ticket: number }
                });
                Calls { is_named: false, timing: Timing::Device, calls: calls.collect() }
            };
            let (reference, own) = (trace(0), trace(1));
            for (call, partner) in own.calls.iter().zip(Comparison::new(&own, &reference).partners()) {
                let is_in_both = reference.calls.iter().any(|theirs| theirs.ticket == call.ticket);
                prop_assert_eq!(partner.map(|index| reference.calls[index].ticket), is_in_both.then_some(call.ticket));
            }
        }
    }
}
