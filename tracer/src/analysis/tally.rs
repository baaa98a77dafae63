//! The [`Facts`] that each process's own calls give. An agent gathers these as the calls come.

use foldhash::HashMap;

use super::facts::{Facts, MAX_TRANSFERS, OpenCall, Signature, Standing};
use super::numbering::Numbering;
use super::queue::Queues;
use super::steps::Steps;
use super::waits::Waits;
use crate::timeline::{
    Api, Body, Call, CallRole, Collective, CollectiveKind, DeviceTask, Ending, Item, MemberId, Metadata, ProcessId,
    Timing, UnixNanos,
};

/// Bounds on the search for a collective that recurs once a step.
pub const MAX_RHYTHMS: usize = 256;
pub const MAX_BEATS: usize = 1 << 16;

/// One member's entry into a numbered collective.
pub struct Arrival {
    pub member: MemberId,
    pub series: Option<CollectiveKind>,
    pub seq: u64,
    pub signature: Signature,
}

type Rhythms = HashMap<(Option<MemberId>, Signature), Vec<UnixNanos>>;

#[derive(Default)]
pub struct Tally {
    pub facts: Facts,
    /// By member: its standing in each of its series.
    standings: Vec<Vec<(Option<CollectiveKind>, Standing)>>,
    /// The first process to make a collective, and when it made each sort.
    rhythms: (Option<ProcessId>, Rhythms),
    /// By process.
    waits: Vec<Waits>,
    steps: Steps,
    queues: Queues,
}

impl Tally {
    /// Items come in order of start. `meta` may have grown since the last one.
    #[inline]
    pub fn see(&mut self, meta: &Metadata, item: &Item, numbering: &mut Numbering) -> Option<Arrival> {
        self.fit(meta);
        let mut fold = Fold { meta, tally: self, numbering, arrival: None };
        fold.see(item);
        let arrival = fold.arrival;
        self.steps.see(meta, item, &mut self.facts);
        self.queues.see(meta, item);
        arrival
    }

    #[inline]
    fn fit(&mut self, meta: &Metadata) {
        if self.standings.len() < meta.members.len() || self.facts.activity.len() < meta.processes.len() {
            self.standings.resize_with(meta.members.len(), Vec::new);
            self.waits.resize_with(meta.processes.len(), Waits::default);
            self.facts.lateness.resize_with(meta.members.len(), Default::default);
            self.facts.activity.resize_with(meta.processes.len(), Default::default);
        }
    }

    /// The facts since the last call. Where each process stands is carried on.
    pub fn take(&mut self, meta: &Metadata) -> Facts {
        self.fit(meta);
        let mut facts = std::mem::replace(&mut self.facts, Facts::new(meta));
        for (next, activity) in self.facts.activity.iter_mut().zip(&facts.activity) {
            (next.last, next.last_transfer) = (activity.last, activity.last_transfer);
            (next.uses_graphs, next.has_enqueue_timing) = (activity.uses_graphs, activity.has_enqueue_timing);
        }
        for (member, own) in (0..).map(MemberId).zip(&self.standings) {
            facts.standings.extend(own.iter().map(|&(series, standing)| ((member, series), standing)));
        }
        facts.beats = super::slowdown::rarest(std::mem::take(&mut self.rhythms.1).into_values());
        facts.queues = self.queues.take();
        self.steps.finish(&mut facts);
        facts
    }
}

struct Fold<'a> {
    meta: &'a Metadata,
    tally: &'a mut Tally,
    numbering: &'a mut Numbering,
    arrival: Option<Arrival>,
}

impl Fold<'_> {
    #[inline]
    fn see(&mut self, item: &Item) {
        let process = self.meta[item.track].process;
        match &item.body {
            Body::Collective(collective) => self.collective(process, item, collective),
            Body::Call(call) => self.call(process, item, call),
            Body::Device(DeviceTask { collective: Some(collective), .. }) => {
                self.on_device(item, collective);
                // With no recording of the host's calls, the kernels stand for them.
                if let Some(member) =
                    collective.member.map(|member| &self.meta[member]).filter(|member| !member.has_calls)
                {
                    self.collective(member.process, item, collective);
                }
            }
            Body::Range { phase: Some(_), .. } => self.progress(process, item),
            _ => {}
        }
    }

    #[inline]
    fn progress(&mut self, process: ProcessId, item: &Item) {
        let activity = &mut self.tally.facts.activity[process.0 as usize];
        let end = if item.ending == Ending::Seen { item.end() } else { item.start };
        let pause = activity.last.map_or(0, |last| item.start.since(last)).max(end.since(item.start));
        activity.first.get_or_insert(item.start);
        (activity.last, activity.longest_pause) = (activity.last.max(Some(end)), activity.longest_pause.max(pause));
    }

    fn fail(&mut self, process: ProcessId, item: &Item, result: i32) {
        let failure = self.tally.facts.failures.entry((self.meta.texts[item.name].into(), result)).or_default();
        failure.count += 1;
        failure.processes.insert(process);
    }

    fn leave_open(&mut self, process: ProcessId, item: &Item, is_teardown: bool, collective: Option<&Collective>) {
        const MAX_OPEN: usize = 64;
        let open = &mut self.tally.facts.activity[process.0 as usize].open;
        if item.ending == Ending::Unfinished && open.len() < MAX_OPEN {
            let collective = collective.and_then(|it| Some((it.member?, it.kind, it.seq)));
            open.push(OpenCall { name: self.meta.texts[item.name].into(), is_teardown, collective });
        }
    }

    fn call(&mut self, process: ProcessId, item: &Item, call: &Call) {
        if let Some(result) = call.result.filter(|_| call.has_failed()) {
            return self.fail(process, item, result);
        }
        // A sample says where a thread is, and not that it has got anywhere.
        let is_probed_wait = call.role.is_wait() && call.role != CallRole::BlockedEnqueue;
        if is_probed_wait || matches!(call.role, CallRole::GraphLaunch | CallRole::Create | CallRole::Teardown) {
            self.progress(process, item);
        }
        if call.role.is_wait() || matches!(call.role, CallRole::GroupEnd | CallRole::Create | CallRole::Teardown) {
            self.leave_open(process, item, call.role == CallRole::Teardown, None);
        }
        let activity = &mut self.tally.facts.activity[process.0 as usize];
        activity.uses_graphs |= call.role == CallRole::GraphLaunch;
        if call.role.is_wait() && item.ending == Ending::Seen && item.origin.is_none() {
            activity.blocked += self.tally.waits[process.0 as usize].add(item);
            if call.role == CallRole::Synchronize && call.api != Api::CudaDriver {
                activity.last_transfer = None;
            }
        }
    }

    #[inline]
    fn collective(&mut self, process: ProcessId, item: &Item, collective: &Collective) {
        let activity = &mut self.tally.facts.activity[process.0 as usize];
        activity.uses_graphs |= collective.captured;
        if collective.captured {
            return;
        }
        let is_waited_for = collective.timing != Timing::HostEnqueue;
        activity.collectives += 1;
        activity.has_enqueue_timing |= !is_waited_for;
        activity.blocked += if is_waited_for && item.ending == Ending::Seen { item.duration } else { 0 };
        activity.last_transfer =
            collective.member.zip(collective.peer).filter(|_| !is_waited_for || item.ending != Ending::Seen);
        self.progress(process, item);
        self.leave_open(process, item, false, Some(collective));
        let totals = self.tally.facts.totals.entry(collective.kind).or_default();
        totals.calls += 1;
        totals.bytes = totals.bytes.saturating_add(collective.bytes().unwrap_or(0));
        totals.host_nanos +=
            if item.ending == Ending::Seen && collective.timing != Timing::Device { item.duration } else { 0 };
        if let Some(result) = collective.result.filter(|_| collective.has_failed()) {
            self.fail(process, item, result);
        }
        let signature = Signature::of(collective);
        if *self.tally.rhythms.0.get_or_insert(process) == process && self.tally.rhythms.1.len() < MAX_RHYTHMS {
            let beats = self.tally.rhythms.1.entry((collective.member, signature.clone())).or_default();
            beats.extend((beats.len() < MAX_BEATS).then_some(item.start));
        }
        let Some(member) = collective.member else { return };
        if let Some(peer) = collective.peer {
            return self.transfer(member, peer, signature);
        }
        let Some(seq) = collective.seq.or_else(|| self.numbering.next(member, collective)) else { return };
        let series = collective.series().filter(|_| collective.seq.is_some());
        let (standings, standing) =
            (&mut self.tally.standings[member.0 as usize], Standing { seq, kind: collective.kind, start: item.start });
        let before = standings
            .iter()
            .map(|(_, it)| it)
            .max_by_key(|it| it.start)
            .filter(|_| series.is_some() && !collective.grouped);
        let signature = Signature { after: before.map(|it| (it.kind, it.seq)), ..signature };
        match standings.iter_mut().find(|(own, _)| *own == series) {
            Some((_, known)) if known.seq < seq => *known = standing,
            Some(_) => {}
            None => standings.push((series, standing)),
        }
        self.arrival = Some(Arrival { member, series, seq, signature });
    }

    fn transfer(&mut self, member: MemberId, peer: u32, Signature { kind, count, dtype, .. }: Signature) {
        let Some((communicator, rank)) = self.meta[member].communicator.clone().zip(self.meta[member].rank) else {
            return;
        };
        let side = match kind {
            CollectiveKind::Send => &mut self.tally.facts.channels.entry((communicator, rank, peer)).or_default().sends,
            _ => &mut self.tally.facts.channels.entry((communicator, peer, rank)).or_default().receives,
        };
        (side.member, side.count) = (Some(member), side.count + 1);
        side.first.extend((side.first.len() < MAX_TRANSFERS).then_some((count, dtype)));
    }

    fn on_device(&mut self, item: &Item, collective: &Collective) {
        let totals = self.tally.facts.totals.entry(collective.kind).or_default();
        totals.device_calls += 1;
        totals.device_bytes = totals.device_bytes.saturating_add(collective.bytes().unwrap_or(0));
        totals.device_nanos += item.duration;
        if let Some((algorithm, bus)) = collective.traffic(self.meta).and_then(|it| Some((it.algorithm, it.bus?))) {
            totals.traffic = (totals.traffic.0 + algorithm, totals.traffic.1 + bus, totals.traffic.2 + item.duration);
        }
    }
}
