//! The replay of one process, by itself and with ids of its own.

use std::sync::Arc;

use foldhash::HashMap;

use super::calls::Calls;
use super::network;
use super::stacks::Stacks;
use crate::libraries::communicators::Communicators;
use crate::libraries::decode::{OWN, Output, Site};
use crate::libraries::{self, version1};
use crate::probe::{Description, Hit};
use crate::recording::{ProcessRecord, Record, WaitRecord};
use crate::timeline::snapshot::{Look, Snapshot};
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Builder, Call, CallRole, Ending, ExitStatus, Gap, GapCause, Host, HostClock, Interval, Item, Metadata,
    Observed, PROCESS_RUN_BYTES, Part, Process, Store, TrackKind, UnixNanos, Value, counters,
};

/// Losses closer together than this are one gap, and so are all past the limit.
const NEAR_NANOS: u64 = 1_000_000;
const MAX_GAPS: usize = 1 << 12;

struct Attachment {
    description: Arc<Description>,
    on_since: Option<UnixNanos>,
    pause: Option<Pause>,
    /// An index of the gaps.
    last_loss: Option<usize>,
}

struct Pause {
    since: UnixNanos,
    cause: GapCause,
}

pub struct ProcessReplay {
    pub record: ProcessRecord,
    pub first_seen: UnixNanos,
    pub output: Output,
    /// Its place among the processes of its capture.
    order: u64,
    calls: Calls,
    stacks: Stacks,
    attachments: HashMap<u32, Attachment>,
}

/// All that came of one process.
pub struct Replayed {
    pub record: ProcessRecord,
    pub order: u64,
    pub meta: Metadata,
    pub communicators: Communicators,
    pub external_ids: u64,
    /// `None` if it has no item.
    pub items: Option<Part>,
}

impl ProcessReplay {
    pub(super) fn new(
        record: ProcessRecord,
        order: u64,
        first_seen: UnixNanos,
        store: Arc<Store>,
        filter: Option<fn(&Item) -> bool>,
    ) -> Self {
        let mut builder = Builder::sharing(Metadata::default(), store, PROCESS_RUN_BYTES);
        builder.filter = filter;
        builder.meta.sets = libraries::sets();
        let host = builder.meta.add_host(Host::default());
        builder.meta.add_process(Process::new(host, record.pid.into(), ""));
        let output = Output { builder, ..Output::default() };
        Self {
            record,
            first_seen,
            output,
            order,
            calls: Calls::default(),
            stacks: Stacks::default(),
            attachments: HashMap::default(),
        }
    }

    pub fn meta(&mut self) -> &mut Metadata {
        &mut self.output.builder.meta
    }

    pub(super) fn redefine(&mut self, record: ProcessRecord) {
        self.record = record.after(&self.record);
    }

    pub(super) fn attach(&mut self, id: u32, description: Arc<Description>) {
        self.calls.attach(id, &description, &mut self.output);
        self.meta()[OWN].add_unread(&description.unread);
        self.attachments.insert(id, Attachment { description, on_since: None, pause: None, last_loss: None });
    }

    #[inline]
    pub(super) fn hit(&mut self, hit: &Hit, time: UnixNanos) {
        let Some(attachment) = self.attachments.get_mut(&hit.attachment) else { return };
        self.output.builder.meta.events += 1;
        // The record that turned it on may have been in a damaged frame.
        attachment.on_since.get_or_insert(time);
        self.calls.hit(hit, time, &mut self.output);
    }

    pub(super) fn record(&mut self, record: Record, clock: &HostClock) {
        let interval = |from, to| Interval::new(clock.unix(from), clock.unix(to));
        match record {
            Record::Thread { tid, outer_tid, name, .. } => {
                let meta = self.meta();
                let track = meta.track(OWN, TrackKind::Thread(tid.into()));
                meta[track].outer_tid = outer_tid.filter(|&outer| outer != tid).map(i64::from);
                meta[track].name = name;
            }
            Record::Symbol { address, name, .. } => _ = self.output.symbols.insert(address, name),
            Record::On { attachment, time } => self.turn_on(attachment, clock.unix(time)),
            Record::Off { attachment, time, paused, cause } => {
                self.turn_off(attachment, clock.unix(time), paused.then(|| cause.unwrap_or(GapCause::Paused)));
            }
            Record::Loss { attachment, from, to, count } => self.lose(attachment, interval(from, to), count),
            Record::Gap { set, from, to, cause, .. } => self.add_gap(set, interval(from, to), cause),
            Record::Scheduling { time, run_queue_nanos, throttled_nanos, .. } => {
                self.count(counters::RUN_QUEUE_DELAY, clock.unix(time), run_queue_nanos);
                self.count(counters::CPU_THROTTLED, clock.unix(time), throttled_nanos);
            }
            Record::Look { look, .. } => self.add_look(clock.unix(look.at), *look),
            Record::Sampled { .. } => self.meta()[OWN].is_sampled = true,
            Record::Wait(wait) => self.add_sampled_wait(&wait, interval(wait.from, wait.to)),
            Record::Stacks(record) => self.stacks.add(&record, clock, &mut self.output),
            Record::Network(record) => network::add(*record, clock, &mut self.output),
            _ => {}
        }
    }

    /// `set` is `None` for all.
    pub fn add_gap(&mut self, set: Option<String>, Interval { from, to }: Interval, cause: GapCause) {
        self.meta().gaps.push(Gap { process: Some(OWN), set, from, to, cause, lost: 0 });
    }

    pub(super) fn note_damage(&mut self, from: UnixNanos, to: UnixNanos) {
        self.add_gap(None, Interval::new(from, to), GapCause::Damaged);
    }

    /// What comes next does not follow on from what came before.
    pub(super) fn cut_all(&mut self, time: UnixNanos) {
        for id in self.attachment_ids() {
            self.calls.cut(id, time, Ending::Unseen, &mut self.output);
        }
    }

    pub(super) fn end(&mut self, time: UnixNanos) {
        for id in self.attachment_ids() {
            self.turn_off(id, time, None);
        }
        self.stacks.close(&mut self.output);
        self.output.settle_joins(UnixNanos(i64::MAX));
    }

    pub(super) fn exit(&mut self, time: UnixNanos, status: Option<ExitStatus>) {
        self.meta()[OWN].exited = Some(time);
        self.meta()[OWN].exit_status = status;
    }

    pub(super) fn finish(mut self) -> Result<Replayed, SpillError> {
        if let Some(failure) = self.output.failure {
            return Err(failure);
        }
        let items = self.output.builder.take_parts()?.pop();
        let Output { builder, communicators, external_ids, .. } = self.output;
        Ok(Replayed { record: self.record, order: self.order, meta: builder.meta, communicators, external_ids, items })
    }

    /// Stops waiting for more evidence on what is older than this.
    pub fn settle(&mut self, before: UnixNanos) {
        self.calls.settle(before, &mut self.output);
        self.output.settle_joins(before);
    }

    /// Of the calls that have entered and not left.
    pub fn open_sites(&self) -> impl Iterator<Item = &Site> {
        self.calls.open_sites()
    }

    /// The gaps so far have been handed on, so no later loss widens one.
    pub fn close_gaps(&mut self) {
        for attachment in self.attachments.values_mut() {
            attachment.last_loss = None;
        }
    }

    /// Each probe set that is on, up to this moment.
    pub fn live_sets(&self, now: UnixNanos) -> Vec<Observed> {
        let live = |id| {
            let attachment = &self.attachments[&id];
            Some(Observed { set: attachment.description.set.clone(), from: attachment.on_since?, to: now })
        };
        self.attachment_ids().into_iter().filter_map(live).collect()
    }

    /// Puts the pauses that still last on record as gaps, up to this moment.
    pub fn note_open_pauses(&mut self, now: UnixNanos) {
        for id in self.attachment_ids() {
            let Some(cause) = self.attachments[&id].pause.as_ref().map(|pause| pause.cause) else { continue };
            self.end_pause(id, now);
            if let Some(attachment) = self.attachments.get_mut(&id) {
                attachment.pause = Some(Pause { since: now, cause });
            }
        }
    }

    /// Lets go of all that it has learnt, and keeps its probes. The calls that are open are lost, which is a gap.
    pub fn start_afresh(&mut self, now: UnixNanos) {
        let filter = self.output.builder.filter;
        let fresh = Self::new(self.record.clone(), self.order, self.first_seen, Arc::default(), filter);
        for (id, attachment) in std::mem::replace(self, fresh).attachments {
            self.attach(id, attachment.description);
            if attachment.on_since.is_some() {
                self.turn_on(id, now);
            }
        }
        self.add_gap(None, Interval::new(now, now), GapCause::Paused);
    }

    fn attachment_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = self.attachments.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    fn turn_on(&mut self, id: u32, time: UnixNanos) {
        self.end_pause(id, time);
        if let Some(attachment) = self.attachments.get_mut(&id) {
            attachment.on_since.get_or_insert(time);
        }
    }

    fn turn_off(&mut self, id: u32, to: UnixNanos, pause: Option<GapCause>) {
        let ending = if pause.is_some() { Ending::Unseen } else { Ending::Unfinished };
        self.calls.cut(id, to, ending, &mut self.output);
        self.end_pause(id, to);
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        attachment.pause = pause.map(|cause| Pause { since: to, cause });
        if let Some(from) = attachment.on_since.take() {
            let meta = &mut self.output.builder.meta;
            meta[OWN].observed.push(Observed { set: attachment.description.set.clone(), from, to });
            meta.cover(from, to);
        }
    }

    fn end_pause(&mut self, id: u32, to: UnixNanos) {
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        if let Some(Pause { since, cause }) = attachment.pause.take() {
            let set = attachment.description.set.clone();
            self.add_gap(Some(set), Interval::new(since, to), cause);
        }
    }

    fn lose(&mut self, id: u32, Interval { from, to }: Interval, lost: u64) {
        self.calls.cut(id, from, Ending::Unseen, &mut self.output);
        let meta = &mut self.output.builder.meta;
        meta.lost = meta.lost.saturating_add(lost);
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        let is_full = meta.gaps.len() >= MAX_GAPS;
        if let Some(gap) = attachment.last_loss.and_then(|index| meta.gaps.get_mut(index))
            && (is_full || from.since(gap.to) < NEAR_NANOS)
        {
            gap.to = gap.to.max(to);
            gap.lost = gap.lost.saturating_add(lost);
            return;
        }
        attachment.last_loss = Some(meta.gaps.len());
        let set = Some(attachment.description.set.clone());
        meta.gaps.push(Gap { process: Some(OWN), set, from, to, cause: GapCause::Lost, lost });
    }

    fn count(&mut self, counter: &str, time: UnixNanos, nanos: Option<u64>) {
        let Some(nanos) = nanos else { return };
        let track = self.output.named_track("counters");
        let name = self.output.text(counter);
        self.output.push(Item::new(track, time, time, name, Body::Counter(nanos as f64 / 1e6)));
    }

    fn add_look(&mut self, time: UnixNanos, mut look: Look) {
        version1::upgrade_look(&mut look);
        if let Some(earlier) = self.meta().snapshots.last_mut() {
            earlier.look.drop_repeated_history(&look);
        }
        self.meta().cover(time, time);
        self.meta().snapshots.push(Snapshot { process: OWN, time, look });
    }

    /// Its edges are known only to within a sample, so it has a lane of its own beside its thread's exact spans.
    fn add_sampled_wait(&mut self, wait: &WaitRecord, time: Interval) {
        let Some((library, driver)) = libraries::drivers().next() else { return };
        let output = &mut self.output;
        let track = output.named_track(format!("blocked, thread {}", wait.tid));
        let category = output.text((library.category)(driver.file_name));
        let body = Body::Call(Call::new(output.text(library.name), category, CallRole::BlockedEnqueue));
        let mut item = Item::new(track, time.from, time.to, output.text(&wait.function), body);
        item.ending = if wait.is_over { Ending::Seen } else { Ending::Unfinished };
        output.arg(&mut item, "sampled", Some(Value::Bool(true)));
        output.push(item);
    }
}
