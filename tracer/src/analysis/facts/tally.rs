//! Gathers the facts of one process from its items. An agent does this as the calls come.

use foldhash::HashMap;

use super::meetings::Arrival;
use super::numbering;
use super::profile::ProfileTally;
use super::queue::QueueTally;
use super::rank::{
    Activity, ENTRIES_A_STEP, Failure, LastCall, LastTransfer, MAX_OPEN_CALLS, MAX_TRANSFERS, Message, OpenCall,
};
use super::recent::{Recent, RecentCall};
use super::steps::StepTally;
use super::wait_log::MIN_SILENCE_NANOS;
use super::waits::{BRIEF_NANOS, MIN_BLOCKED_NANOS, Waits};
use super::{RankFacts, Signature};
use crate::timeline::network::Network;
use crate::timeline::{
    Body, Call, CallRole, Collective, CollectiveKind, Coverage, DeviceTask, Ending, Interval, Item, MemberId, Metadata,
    QueueSide, Status, Timing, Topic, TrackId, UnixNanos,
};

pub struct Tally {
    pub coverage: Coverage,
    /// By member, the number for its next call, where the library gives none and its calls could be lined up.
    pub counters: HashMap<MemberId, u64>,
    facts: RankFacts,
    waits: Waits,
    recent: Recent,
    callers: HashMap<MemberId, Caller>,
    threads: HashMap<TrackId, ThreadWaits>,
    steps: StepTally,
    queue: Option<QueueTally>,
    profile: ProfileTally,
    /// Of its waits, and of the samples of a thread.
    max_entries: usize,
    last_collective: Option<UnixNanos>,
}

/// Of the last call on one member.
struct Caller {
    track: TrackId,
    /// Its last collective, if the next must come after the same one on every member.
    previous: Option<LastCall>,
}

#[derive(Default)]
struct ThreadWaits {
    waits: Waits,
    nanos: u64,
}

impl Tally {
    pub fn new(max_steps: usize) -> Self {
        Self {
            coverage: Coverage::default(),
            counters: HashMap::default(),
            facts: RankFacts::default(),
            waits: Waits::default(),
            recent: Recent::default(),
            callers: HashMap::default(),
            threads: HashMap::default(),
            steps: StepTally::new(max_steps),
            queue: None,
            profile: ProfileTally::default(),
            max_entries: max_steps * ENTRIES_A_STEP,
            last_collective: None,
        }
    }

    /// Items come in order of start. Returns the item as an arrival, if it is a numbered collective.
    #[inline]
    pub fn see(&mut self, meta: &Metadata, item: &Item) -> Option<Arrival> {
        match &item.body {
            Body::Call(call) => self.call(meta, item, call),
            Body::Device(DeviceTask { collective: Some(collective), .. }) => {
                self.facts.totals.entry(collective.kind).or_default().device.count(meta, collective, item.duration);
            }
            Body::Network(network) => self.on_network(meta, item, network),
            Body::Sample(sample) => {
                self.profile.see(&meta.sites, Interval::new(item.start, item.end()), *sample, self.max_entries)
            }
            Body::Range { phase: Some(_), .. } | Body::Operator { phase: Some(_), .. } => self.progress(item),
            Body::Queue(task) => {
                self.queue.get_or_insert_default();
                if task.side == QueueSide::Enqueue && item.duration >= MIN_BLOCKED_NANOS {
                    self.blocked_enqueue(item);
                }
            }
            _ => {}
        }
        self.steps.see(meta, item, &self.coverage);
        if let Some(until) = self.steps.take_idle_news() {
            self.facts.waits.extend_idle(until);
        }
        if let Some(queue) = &mut self.queue {
            queue.see(meta, item, &self.coverage);
        }
        self.collective(meta, item, item.as_call(meta)?)
    }

    /// The facts since the last call. Where the process stands is carried on.
    pub fn take(&mut self, meta: &Metadata) -> RankFacts {
        let mut facts = std::mem::take(&mut self.facts);
        facts.recent = Some(self.recent.clone());
        for (member, caller) in &self.callers {
            let own = facts.members.entry(*member).or_default();
            own.thread = meta[caller.track].outer_tid.or(meta[caller.track].kind.thread());
            own.thread_blocked = self.threads.get(&caller.track).map_or(0, |thread| thread.nanos);
        }
        for thread in self.threads.values_mut() {
            thread.nanos = 0;
        }
        let Activity { last, uses_graphs, has_enqueue_timing, .. } = facts.activity;
        self.facts.activity = Activity { last, uses_graphs, has_enqueue_timing, ..Activity::default() };
        self.facts.last_transfer = facts.last_transfer;
        for (&member, own) in &facts.members {
            self.facts.members.entry(member).or_default().last_calls.clone_from(&own.last_calls);
        }
        self.steps.add_scheduling(&mut facts.activity);
        facts.profile = self.profile.take();
        facts.steps = self.steps.take();
        facts.queue = self.queue.as_mut().map(|queue| queue.take(meta));
        facts
    }

    #[inline]
    fn progress(&mut self, item: &Item) {
        let activity = &mut self.facts.activity;
        let end = if item.ending == Ending::Seen { item.end() } else { item.start };
        let pause = Interval::new(activity.last.unwrap_or(item.start), item.start);
        if pause.nanos() > activity.longest_pause && self.coverage.is_whole(Topic::Progress, pause) {
            activity.longest_pause = pause.nanos();
        }
        activity.longest_pause = activity.longest_pause.max(end.since(item.start));
        // What one recording left open is over by the time that a later one sees progress.
        self.facts.open.retain(|open| open.until >= Some(item.start));
        activity.first.get_or_insert(item.start);
        activity.last = activity.last.max(Some(end));
    }

    /// Returns the part of it that no earlier wait covers.
    #[inline]
    fn wait(&mut self, item: &Item) -> u64 {
        if item.ending != Ending::Seen {
            return 0;
        }
        let thread = self.threads.entry(item.track).or_default();
        thread.nanos += thread.waits.add(item);
        self.facts.waits.add_wait(Interval::new(item.start, item.end()), self.max_entries);
        let new = self.waits.add(item);
        self.facts.activity.blocked = self.facts.activity.blocked.saturating_add(new);
        new
    }

    fn blocked_enqueue(&mut self, item: &Item) {
        let new = self.wait(item);
        if item.duration < BRIEF_NANOS {
            self.facts.activity.blocked_briefly += new;
        }
    }

    /// Says whether it reports a failure.
    #[inline]
    fn note_failure(&mut self, meta: &Metadata, item: &Item, status: Option<Status>) -> bool {
        let Some(Status { code, fault: Some(fault), meaning }) = status else { return false };
        let function = meta.texts[item.name].into();
        let meaning = meaning.map(|meaning| meta.texts[meaning].into());
        let is_asynchronous = matches!(&item.body, Body::Call(call) if call.role == CallRole::AsyncError);
        self.facts.add_failure(Failure { function, code, fault, meaning, is_asynchronous, count: 1 });
        true
    }

    /// Notes a call that never ended, and returns the note.
    #[inline]
    fn note_if_open(&mut self, meta: &Metadata, item: &Item) -> Option<&mut OpenCall> {
        if item.ending != Ending::Unfinished || self.facts.open.len() >= MAX_OPEN_CALLS {
            return None;
        }
        let name = meta.texts[item.name].into();
        Some(self.facts.open.push_mut(OpenCall {
            name,
            is_teardown: false,
            is_setup: false,
            until: Some(item.end()),
            member: None,
            kind: None,
            seq: None,
        }))
    }

    fn call(&mut self, meta: &Metadata, item: &Item, call: &Call) {
        use CallRole::*;
        if self.note_failure(meta, item, call.status) {
            return;
        }
        // A sample says where a thread is, and not that it has got anywhere.
        if matches!(call.role, Synchronize | CopyToHost | GraphLaunch) {
            self.progress(item);
        } else if matches!(call.role, Create | Teardown) {
            // However long it takes, it says nothing of how long a step may.
            let usual = self.facts.activity.longest_pause;
            self.progress(item);
            self.facts.activity.longest_pause = usual;
        }
        if (call.role.is_wait() || matches!(call.role, GroupEnd | Create | Teardown))
            && let Some(open) = self.note_if_open(meta, item)
        {
            open.is_teardown = call.role == Teardown;
            open.is_setup = call.role == Create;
        }
        self.facts.activity.uses_graphs |= call.role == GraphLaunch;
        // In a profiler's trace the kernels tell how long a rank waited.
        if item.ending != Ending::Seen || item.origin.is_some() {
            return;
        }
        self.facts.activity.has_waits |= call.role.is_wait();
        match call.role {
            BlockedEnqueue => self.blocked_enqueue(item),
            GroupEnd if item.duration >= MIN_BLOCKED_NANOS => self.blocked_enqueue(item),
            CopyToHost | Create => _ = self.wait(item),
            Synchronize => {
                self.wait(item);
                self.facts.last_transfer = None;
            }
            _ => {}
        }
        if call.drains {
            self.facts.activity.drains += 1;
            self.recent.add_drain(Interval::new(item.start, item.end()));
        }
    }

    #[inline]
    fn collective(&mut self, meta: &Metadata, item: &Item, call: &Collective) -> Option<Arrival> {
        self.facts.activity.uses_graphs |= call.captured;
        if call.captured {
            return None;
        }
        self.count(item, call);
        self.note_silence(item.start);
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
        let caller = self.callers.entry(member).or_insert(Caller { track: item.track, previous: None });
        caller.track = item.track;
        let &Collective { kind, seq, peer, stream, grouped, may_share_launch, .. } = call;
        let is_empty = call.elements_in == Some(0) && !kind.is_uneven() && !call.may_be_uneven && item.origin.is_none();
        if call.has_failed() || is_empty {
            return None;
        }
        self.recent.add(RecentCall { start: item.start, member, kind, seq, peer, stream, may_share_launch });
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
        let previous = caller.previous.take();
        let own_series = meta[member].library.series_of(kind);
        let lined_up = self.counters.get_mut(&member).and_then(|counter| numbering::next(counter, call));
        let (series, seq) = match (seq, lined_up) {
            (Some(seq), _) => (own_series, seq),
            (None, Some(number)) => (None, number),
            (None, None) => {
                own.last_calls.iter_mut().find(|last| last.series == own_series)?.is_outdated = true;
                return None;
            }
        };
        own.numbered += 1;
        let last = LastCall { series, seq, kind, start: item.start, is_outdated: false };
        if series.is_some() && !grouped {
            let follows = |it: &LastCall| self.coverage.is_whole(Topic::Progress, Interval::new(it.start, item.start));
            signature.after = previous.filter(follows).map(|previous| (previous.kind, previous.seq));
            caller.previous = Some(last);
        }
        own.advance(last);
        Some(Arrival { member, series, seq, time: item.start, signature })
    }

    #[inline]
    fn note_silence(&mut self, collective: UnixNanos) {
        let silence = Interval::new(self.last_collective.replace(collective).unwrap_or(collective), collective);
        if silence.nanos() >= MIN_SILENCE_NANOS && self.coverage.is_whole(Topic::Progress, silence) {
            self.facts.waits.add_silence(silence);
        }
    }

    #[inline]
    fn count(&mut self, item: &Item, call: &Collective) {
        let is_enqueue = call.timing == Timing::HostEnqueue;
        let duration = if item.ending == Ending::Seen { item.duration } else { 0 };
        if !is_enqueue {
            self.wait(item);
        } else if duration >= MIN_BLOCKED_NANOS {
            self.blocked_enqueue(item);
        }
        let activity = &mut self.facts.activity;
        activity.collectives += 1;
        activity.with_status += u64::from(call.status.is_some() || item.ending == Ending::Unfinished);
        activity.has_enqueue_timing |= is_enqueue;
        activity.has_waits |= !is_enqueue;
        activity.is_device_timed |= call.timing == Timing::Device;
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

    fn on_network(&mut self, meta: &Metadata, item: &Item, network: &Network) {
        match network {
            Network::Collective(collective) => {
                self.facts.totals.entry(collective.kind).or_default().network.count(meta, collective, item.duration);
                if let Some(member) = collective.member {
                    let own = self.facts.network.entry(member).or_default();
                    own.collective_nanos = own.collective_nanos.saturating_add(item.duration);
                }
            }
            Network::Leg(member, leg, began) => {
                self.facts.network.entry(*member).or_default().add_leg(leg, *began, item.duration)
            }
            Network::Watch(member, watch) => self.facts.network.entry(*member).or_default().watch.add(watch),
        }
    }
}
