//! Gathers the facts of one process from its items. An agent does this as the calls come.

use foldhash::HashMap;

use super::meetings::Arrival;
use super::numbering;
use super::queue::QueueTally;
use super::rank::{Activity, Failure, LastCall, LastTransfer, MAX_OPEN_CALLS, MAX_TRANSFERS, Message, OpenCall};
use super::steps::StepTally;
use super::waits::Waits;
use super::{RankFacts, Signature};
use crate::timeline::{
    Body, Call, CallRole, Collective, CollectiveKind, Coverage, DeviceTask, Ending, Item, MemberId, Metadata, Status,
    Timing,
};

pub struct Tally {
    pub coverage: Coverage,
    /// By member, the number for its next call, where the library gives none and its calls could be lined up.
    pub counters: HashMap<MemberId, u64>,
    facts: RankFacts,
    waits: Waits,
    steps: StepTally,
    queue: Option<QueueTally>,
}

/// The collective that an item is a call of. With no recording of the host's calls, the kernels stand for them.
#[inline]
pub fn as_call<'a>(meta: &Metadata, item: &'a Item) -> Option<&'a Collective> {
    match &item.body {
        Body::Collective(call) => Some(call),
        Body::Device(task) => task.collective.as_deref().filter(|it| it.member.is_some_and(|id| !meta[id].has_calls)),
        _ => None,
    }
}

impl Tally {
    pub fn new(max_steps: usize) -> Self {
        Self {
            coverage: Coverage::default(),
            counters: HashMap::default(),
            facts: RankFacts::default(),
            waits: Waits::default(),
            steps: StepTally::new(max_steps),
            queue: None,
        }
    }

    /// Items come in order of start. Returns the item as an arrival, if it is a numbered collective.
    #[inline]
    pub fn see(&mut self, meta: &Metadata, item: &Item) -> Option<Arrival> {
        match &item.body {
            Body::Call(call) => self.call(meta, item, call),
            Body::Device(DeviceTask { collective: Some(collective), .. }) => self.on_device(meta, item, collective),
            Body::Range { phase: Some(_), .. } => self.progress(item),
            Body::Queue(_) => _ = self.queue.get_or_insert_default(),
            _ => {}
        }
        self.steps.see(meta, item, &self.coverage);
        if let Some(queue) = &mut self.queue {
            queue.see(meta, item, &self.coverage);
        }
        self.collective(meta, item, as_call(meta, item)?)
    }

    /// The facts since the last call. Where the process stands is carried on.
    pub fn take(&mut self) -> RankFacts {
        let mut facts = std::mem::take(&mut self.facts);
        let Activity { last, uses_graphs, has_enqueue_timing, .. } = facts.activity;
        self.facts.activity = Activity { last, uses_graphs, has_enqueue_timing, ..Activity::default() };
        self.facts.last_transfer = facts.last_transfer;
        for (&member, own) in &facts.members {
            self.facts.members.entry(member).or_default().last_calls.clone_from(&own.last_calls);
        }
        facts.activity.run_queue = self.steps.run_queue(&facts.activity);
        facts.steps = self.steps.take();
        facts.queue = self.queue.as_mut().map(QueueTally::take);
        facts
    }

    #[inline]
    fn progress(&mut self, item: &Item) {
        let activity = &mut self.facts.activity;
        let end = if item.ending == Ending::Seen { item.end() } else { item.start };
        let pause = activity.last.map_or(0, |last| item.start.since(last));
        activity.longest_pause = activity.longest_pause.max(pause).max(end.since(item.start));
        activity.first.get_or_insert(item.start);
        activity.last = activity.last.max(Some(end));
    }

    /// Says whether it reports a failure.
    #[inline]
    fn note_failure(&mut self, meta: &Metadata, item: &Item, status: Option<Status>) -> bool {
        let Some(Status { code, fault: Some(fault), meaning }) = status else { return false };
        let function = meta.texts[item.name].into();
        let meaning = meaning.map(|meaning| meta.texts[meaning].into());
        self.facts.add_failure(Failure { function, code, fault, meaning, count: 1 });
        true
    }

    /// Notes a call that never ended, and returns the note.
    #[inline]
    fn note_if_open(&mut self, meta: &Metadata, item: &Item) -> Option<&mut OpenCall> {
        if item.ending != Ending::Unfinished || self.facts.open.len() >= MAX_OPEN_CALLS {
            return None;
        }
        let name = meta.texts[item.name].into();
        Some(self.facts.open.push_mut(OpenCall { name, is_teardown: false, member: None, kind: None, seq: None }))
    }

    fn call(&mut self, meta: &Metadata, item: &Item, call: &Call) {
        use CallRole::*;
        if self.note_failure(meta, item, call.status) {
            return;
        }
        // A sample says where a thread is, and not that it has got anywhere.
        if matches!(call.role, Synchronize | CopyToHost | GraphLaunch | Create | Teardown) {
            self.progress(item);
        }
        if (call.role.is_wait() || matches!(call.role, GroupEnd | Create | Teardown))
            && let Some(open) = self.note_if_open(meta, item)
        {
            open.is_teardown = call.role == Teardown;
        }
        self.facts.activity.uses_graphs |= call.role == GraphLaunch;
        if call.role.is_wait() && item.ending == Ending::Seen && item.origin.is_none() {
            self.facts.activity.blocked += self.waits.add(item);
            if call.role == Synchronize {
                self.facts.last_transfer = None;
            }
        }
    }

    #[inline]
    fn collective(&mut self, meta: &Metadata, item: &Item, call: &Collective) -> Option<Arrival> {
        self.facts.activity.uses_graphs |= call.captured;
        if call.captured {
            return None;
        }
        self.count(item, call);
        self.progress(item);
        self.note_failure(meta, item, call.status);
        if let Some(open) = self.note_if_open(meta, item) {
            open.member = call.member;
            open.kind = Some(call.kind);
            open.seq = call.seq;
        }
        let member = call.member?;
        let own = self.facts.members.entry(member).or_default();
        own.calls += 1;
        let mut signature = Signature::of(call);
        if let Some(peer) = call.peer {
            let side = if call.kind == CollectiveKind::Send { &mut own.sends } else { &mut own.receives };
            let transfers = side.entry(peer).or_default();
            transfers.count += 1;
            if transfers.first.len() < MAX_TRANSFERS {
                let dtype = signature.dtype.map(|dtype| meta.texts[dtype].into());
                transfers.first.push(Message { elements: signature.count, dtype });
            }
            return None;
        }
        own.meetings += 1;
        let (series, seq) = match call.seq {
            Some(seq) => (meta[member].library.series_of(call.kind), seq),
            None => (None, numbering::next(self.counters.get_mut(&member)?, call)?),
        };
        own.numbered += 1;
        if series.is_some() && !call.grouped {
            signature.after = own.last_calls.iter().max_by_key(|last| last.start).map(|last| (last.kind, last.seq));
        }
        own.advance(LastCall { series, seq, kind: call.kind, start: item.start });
        Some(Arrival { member, series, seq, time: item.start, signature })
    }

    #[inline]
    fn count(&mut self, item: &Item, call: &Collective) {
        let is_enqueue = call.timing == Timing::HostEnqueue;
        let duration = if item.ending == Ending::Seen { item.duration } else { 0 };
        let activity = &mut self.facts.activity;
        activity.collectives += 1;
        activity.has_enqueue_timing |= is_enqueue;
        if !is_enqueue {
            activity.blocked = activity.blocked.saturating_add(duration);
        }
        self.facts.last_transfer = match (call.member, call.peer) {
            (Some(member), Some(peer)) if is_enqueue || item.ending != Ending::Seen => {
                Some(LastTransfer { member, peer })
            }
            _ => None,
        };
        let totals = self.facts.totals.entry(call.kind).or_default();
        totals.calls += 1;
        totals.bytes = totals.bytes.saturating_add(call.bytes().unwrap_or(0));
        if call.timing != Timing::Device {
            totals.host_nanos = totals.host_nanos.saturating_add(duration);
        }
    }

    fn on_device(&mut self, meta: &Metadata, item: &Item, collective: &Collective) {
        let device = &mut self.facts.totals.entry(collective.kind).or_default().device;
        device.calls += 1;
        device.bytes = device.bytes.saturating_add(collective.bytes().unwrap_or(0));
        device.nanos = device.nanos.saturating_add(item.duration);
        if let Some(traffic) = collective.traffic(meta)
            && let Some(bus_bytes) = traffic.bus
        {
            device.algorithm_bytes += traffic.algorithm;
            device.bus_bytes += bus_bytes;
            device.traffic_nanos = device.traffic_nanos.saturating_add(item.duration);
        }
    }
}
