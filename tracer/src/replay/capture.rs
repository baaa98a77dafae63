//! The records and hits of one capture, in order.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::calls::{Attached, Calls, Sites};
use super::{World, plugin};
use crate::libraries;
use crate::libraries::decode::Site;
use crate::probe::{Description, Hit};
use crate::recording::{Decoder, Entry, Frame, Record, WaitRecord};
use crate::timeline::snapshot::{Look, Snapshot};
use crate::timeline::{
    Api, Body, Call, CallRole, Ending, Gap, GapCause, HostId, Item, MonotonicNanos, Observed, ProcessId, TrackKind,
    UnixNanos, Value, counters,
};

/// Losses closer together than this are one gap, and so are all past the limit.
const NEAR_NANOS: u64 = 1_000_000;
const MAX_GAPS: usize = 1 << 14;

struct Attachment {
    process: u32,
    set: String,
    on_since: Option<UnixNanos>,
    paused_since: Option<(UnixNanos, GapCause)>,
    /// An index of the timeline's gaps.
    last_loss: Option<usize>,
}

#[derive(Default)]
pub struct CaptureReplay {
    host: Option<HostId>,
    is_rolling: bool,
    has_ended: bool,
    next_frame: Option<u32>,
    /// The latest moment that is known to be on record.
    latest: UnixNanos,
    /// Frames are missing from here until the next moment on record.
    damaged_since: Option<UnixNanos>,
    processes: HashMap<u32, Calls>,
    probes: HashMap<u32, (Arc<Description>, Sites)>,
    attachments: BTreeMap<u32, Attachment>,
    plugins: plugin::Plugins,
    left_out: Vec<u32>,
}

impl CaptureReplay {
    /// Passes over these processes, which are in order.
    pub fn without(left_out: Vec<u32>) -> Self {
        Self { left_out, ..Self::default() }
    }

    /// The gaps so far have been handed on, so no later loss widens one.
    pub fn close_gaps(&mut self) {
        self.attachments.values_mut().for_each(|attachment| attachment.last_loss = None);
    }

    /// Each probe set that is on, and since when.
    pub fn live_sets(&self) -> impl Iterator<Item = (&str, UnixNanos)> {
        self.attachments.values().filter_map(|it| Some((&*it.set, it.on_since?)))
    }

    pub fn frame(&mut self, frame: &Frame, world: &mut World) {
        match self.next_frame {
            // The same file was given twice.
            Some(next) if frame.number < next => return,
            Some(next) if frame.number > next => self.damage(world),
            _ => {}
        }
        self.next_frame = frame.number.checked_add(1);
        let mut decoder = Decoder::new(&frame.content);
        while let Some(entry) = decoder.next_entry() {
            match entry {
                Entry::Record(record) => self.record(&record, world),
                Entry::Hit(hit) => self.hit(&hit, world),
                Entry::Garbled => self.damage(world),
            }
        }
    }

    /// Says whether the capture ended in good order.
    pub fn finish(&mut self, world: &mut World) -> bool {
        let ids: Vec<_> = self.attachments.keys().copied().collect();
        ids.into_iter().for_each(|id| self.turn_off(id, self.latest, None, world));
        (self.processes, self.probes, self.attachments) = Default::default();
        self.has_ended || self.is_rolling
    }

    /// Stops waiting for more evidence on what is older than this.
    pub fn settle(&mut self, before: MonotonicNanos, world: &mut World) {
        let Some(before) = self.host.map(|host| world.output.builder.meta[host].clock.unix(before)) else { return };
        self.processes.values_mut().for_each(|calls| calls.settle(before, &mut world.output));
    }

    fn damage(&mut self, world: &mut World) {
        let ids: Vec<_> = self.attachments.keys().copied().collect();
        ids.into_iter().for_each(|id| self.cut(id, self.latest, Ending::Unseen, world));
        self.damaged_since = self.damaged_since.or(self.host.map(|_| self.latest));
        world.output.builder.meta.warn("part of a recording is missing, and shows as a gap");
    }

    #[inline]
    fn unix(&mut self, time: MonotonicNanos, world: &mut World) -> Option<UnixNanos> {
        let meta = &mut world.output.builder.meta;
        let time = meta[self.host?].clock.unix(time);
        self.latest = self.latest.max(time);
        if let Some(from) = self.damaged_since.take() {
            let mut processes: Vec<_> = self.processes.values().map(|calls| Some(calls.process)).collect();
            processes.sort();
            let gap = |process| Gap { process, set: None, from, to: time.max(from), cause: GapCause::Damaged, lost: 0 };
            meta.gaps.extend(processes.into_iter().map(gap));
        }
        Some(time)
    }

    #[inline]
    pub fn hit(&mut self, hit: &Hit, world: &mut World) {
        let (Some(time), Some(attachment)) = (self.unix(hit.time, world), self.attachments.get_mut(&hit.attachment))
        else {
            return;
        };
        world.output.builder.meta.events += 1;
        // The record that turned it on may have been in a damaged frame.
        attachment.on_since.get_or_insert(time);
        if let Some(calls) = self.processes.get_mut(&attachment.process) {
            calls.hit(hit, time, &mut world.output);
        }
    }

    /// A record that refers to something unknown is passed over.
    pub fn record(&mut self, record: &Record, world: &mut World) {
        if record.is_definition() {
            self.define(record, world)
        } else {
            self.happen(record, world)
        };
    }

    fn define(&mut self, record: &Record, world: &mut World) -> Option<()> {
        match record {
            Record::Host(host) => {
                (self.host, self.is_rolling) = (Some(world.host(host)), host.rolling);
                world.output.builder.meta[self.host?].clock.add(host.clock);
                self.latest = self.latest.max(world.output.builder.meta[self.host?].clock.unix(host.clock.monotonic));
            }
            Record::Process(process) if self.left_out.binary_search(&process.id).is_err() => {
                let id = world.process(self.host?, process);
                self.processes.entry(process.id).or_insert_with(|| Calls::new(id));
            }
            Record::Thread { process, tid, outer_tid, name } => {
                let meta = &mut world.output.builder.meta;
                let track = meta.track(self.process(*process)?, TrackKind::Thread((*tid).into()));
                meta[track].outer_tid = outer_tid.filter(|outer| outer != tid).map(i64::from);
                meta[track].name.clone_from(name);
            }
            Record::Symbol { process, address, name } => {
                world.output.symbols.insert((self.process(*process)?, *address), name.clone());
            }
            Record::Probes { id, description } if !self.probes.contains_key(id) => {
                let texts = &mut world.output.builder.meta.texts;
                let sites = description.sites.iter().map(|site| Arc::new(Site::new(site, texts))).collect();
                self.probes.insert(*id, (description.clone(), sites));
            }
            Record::Attach { id, process, probes } if !self.attachments.contains_key(id) => {
                let (description, sites) = self.probes.get(probes)?;
                let calls = self.processes.get_mut(process)?;
                match libraries::decoder(description) {
                    Some(decoder) => _ = calls.attachments.insert(*id, Attached { sites: sites.clone(), decoder }),
                    None => world.output.builder.meta.warn(format!(
                        "this release does not know the library {}, so its calls are left out",
                        description.library
                    )),
                }
                let (process, set) = (*process, description.set.clone());
                self.attachments
                    .insert(*id, Attachment { process, set, on_since: None, paused_since: None, last_loss: None });
            }
            _ => {}
        }
        Some(())
    }

    fn happen(&mut self, record: &Record, world: &mut World) -> Option<()> {
        match record {
            Record::Clock(reading) => {
                world.output.builder.meta[self.host?].clock.add(*reading);
                self.unix(reading.monotonic, world);
            }
            &Record::On { attachment, time } => {
                let time = self.unix(time, world)?;
                self.end_pause(attachment, time, world);
                self.attachments.get_mut(&attachment)?.on_since.get_or_insert(time);
            }
            &Record::Off { attachment, time, paused, cause } => {
                let time = self.unix(time, world)?;
                self.turn_off(attachment, time, paused.then(|| cause.unwrap_or(GapCause::Paused)), world);
            }
            &Record::Loss { attachment, from, to, count } => {
                let (from, to) = (self.unix(from, world)?, self.unix(to, world)?);
                self.lose(attachment, (from, to), count, world);
            }
            Record::Gap { process, set, from, to, cause } => {
                let (from, to, process) =
                    (self.unix(*from, world)?, self.unix(*to, world)?, Some(self.process(*process)?));
                world.output.builder.meta.gaps.push(Gap {
                    process,
                    set: set.clone(),
                    from,
                    to,
                    cause: *cause,
                    lost: 0,
                });
            }
            &Record::Scheduling { process, time, run_queue_nanos, throttled_nanos } => {
                let (time, process, output) = (self.unix(time, world)?, self.process(process)?, &mut world.output);
                let track = output.builder.meta.track(process, TrackKind::Named("counters".into()));
                for (name, nanos) in
                    [(counters::RUN_QUEUE_DELAY, run_queue_nanos), (counters::CPU_THROTTLED, throttled_nanos)]
                {
                    let (name, value) = (output.text(name), nanos.map(|nanos| Body::Counter(nanos as f64 / 1e6)));
                    value.into_iter().for_each(|value| output.push(Item::new(track, time, time, name, value)));
                }
            }
            Record::Look { process, look } => {
                let (time, process) = (self.unix(look.at, world)?, self.process(*process)?);
                look_at(process, time, (**look).clone(), world);
            }
            Record::Wait(wait) => self.sampled_wait(wait, world)?,
            Record::Plugin(trace) => self.plugins.add(trace, self.host?, &mut world.output),
            Record::Warning { text } => world.output.builder.meta.warn(text),
            &Record::Exit { process, time } => {
                let (time, process) = (self.unix(time, world)?, self.processes.remove(&process)?.process);
                world.output.builder.meta[process].exited = Some(time);
            }
            Record::Forget { process } => _ = self.processes.remove(process),
            &Record::End { time, overhead } => {
                let meta = &mut world.output.builder.meta;
                meta.overhead = overhead.into_iter().chain(meta.overhead).reduce(f64::max);
                self.unix(time, world);
                self.has_ended = true;
                self.finish(world);
            }
            _ => {}
        }
        Some(())
    }

    /// Its edges are known only to within a sample, so it has a lane of its own beside its thread's exact spans.
    fn sampled_wait(&mut self, wait: &WaitRecord, world: &mut World) -> Option<()> {
        let process = self.process(wait.process)?;
        let from = self.unix(wait.from, world)?;
        let to = self.unix(wait.to, world)?;
        let output = &mut world.output;
        let track = output.builder.meta.track(process, TrackKind::Named(format!("blocked, thread {}", wait.tid)));
        let body = Body::Call(Call::new(Api::CudaDriver, CallRole::BlockedEnqueue));
        let mut item = Item::new(track, from, to, output.text(&wait.function), body);
        item.ending = if wait.is_over { Ending::Seen } else { Ending::Unfinished };
        output.arg(&mut item, "sampled", Some(Value::Bool(true)));
        output.push(item);
        Some(())
    }

    fn process(&self, process: u32) -> Option<ProcessId> {
        self.processes.get(&process).map(|calls| calls.process)
    }

    fn cut(&mut self, id: u32, time: UnixNanos, ending: Ending, world: &mut World) {
        let Some(attachment) = self.attachments.get(&id) else { return };
        if let Some(calls) = self.processes.get_mut(&attachment.process) {
            calls.cut(id, &attachment.set, time, ending, &mut world.output);
        }
    }

    fn turn_off(&mut self, id: u32, to: UnixNanos, pause: Option<GapCause>, world: &mut World) {
        self.cut(id, to, if pause.is_some() { Ending::Unseen } else { Ending::Unfinished }, world);
        self.end_pause(id, to, world);
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        attachment.paused_since = pause.map(|cause| (to, cause));
        if let Some((from, calls)) = attachment.on_since.take().zip(self.processes.get(&attachment.process)) {
            let meta = &mut world.output.builder.meta;
            meta[calls.process].observed.push(Observed { set: attachment.set.clone(), from, to });
            meta.cover(from, to);
        }
    }

    fn end_pause(&mut self, id: u32, to: UnixNanos, world: &mut World) {
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        if let Some(((from, cause), calls)) =
            attachment.paused_since.take().zip(self.processes.get(&attachment.process))
        {
            let (process, set) = (Some(calls.process), Some(attachment.set.clone()));
            world.output.builder.meta.gaps.push(Gap { process, set, from, to, cause, lost: 0 });
        }
    }

    fn lose(&mut self, id: u32, (from, to): (UnixNanos, UnixNanos), lost: u64, world: &mut World) {
        self.cut(id, from, Ending::Unseen, world);
        let meta = &mut world.output.builder.meta;
        meta.lost = meta.lost.saturating_add(lost);
        let Some(attachment) = self.attachments.get_mut(&id) else { return };
        let is_full = meta.gaps.len() >= MAX_GAPS;
        match attachment.last_loss.and_then(|at| meta.gaps.get_mut(at)) {
            Some(gap) if gap.cause == GapCause::Lost && (is_full || from.since(gap.to) < NEAR_NANOS) => {
                (gap.to, gap.lost) = (gap.to.max(to), gap.lost.saturating_add(lost));
            }
            _ => {
                let process = self.processes.get(&attachment.process).map(|calls| calls.process);
                attachment.last_loss = Some(meta.gaps.len());
                meta.gaps.push(Gap {
                    process,
                    set: Some(attachment.set.clone()),
                    from,
                    to,
                    cause: GapCause::Lost,
                    lost,
                });
            }
        }
    }
}

/// Its communicators become members when the world concludes.
pub fn look_at(process: ProcessId, time: UnixNanos, look: Look, world: &mut World) {
    let meta = &mut world.output.builder.meta;
    meta.cover(time, time);
    meta.snapshots.push(Snapshot { process, time, look });
}
