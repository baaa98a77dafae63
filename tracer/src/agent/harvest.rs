//! One process's calls, turned into what the metrics and the tables take.

use std::collections::BTreeMap;

use crate::analysis::facts::{Facts, Signature};
use crate::analysis::fold;
use crate::analysis::numbering::Numbering;
use crate::analysis::tally::Tally;
use crate::fleet::{Batch, CallRow, MemberState, Note, State};
use crate::libraries::communicators::{Identity, digest};
use crate::probe::Hit;
use crate::recording::{HostRecord, ProcessRecord, Record};
use crate::replay::{CaptureReplay, World};
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Ending, Gap, GapCause, HostId, Item, MemberId, Metadata, MonotonicNanos, Observed, ProcessId, UnixNanos,
    counters,
};

/// A call waits this long for the evidence that numbers it.
const SETTLE_NANOS: u64 = 2_000_000_000;
/// A process that keeps making names, threads or communicators starts afresh past this many.
const MAX_NAMES: usize = 1 << 15;
const MAX_MEMBERS: usize = 1024;
/// Of the samples that tell twins apart.
const MAX_SAMPLES: usize = 32;
/// A wall clock that has moved this far from the monotonic one was stepped.
const STEP_NANOS: u64 = 2_000_000;
/// Its world has no other.
const OWN: ProcessId = ProcessId(0);

pub struct Harvest {
    /// Names the process for good.
    pub key: u64,
    pub job: String,
    pub rank: Option<u32>,
    pub time: UnixNanos,
    pub state: State,
    pub facts: Facts,
    pub queue_depth: Option<f64>,
    pub notes: Vec<(UnixNanos, Note)>,
    pub has_ended: bool,
    /// Why some of its calls are missing.
    pub spill_failure: Option<SpillError>,
    calls: Vec<CallRow>,
}

impl Harvest {
    /// `with_state` is for the last harvest of a batch, whose state would replace the others.
    pub fn write(&self, with_state: bool, batch: &mut Batch) {
        let owner = (&*self.job, self.key);
        self.calls.iter().for_each(|call| batch.call(owner, call));
        self.facts.activity.iter().for_each(|activity| batch.interval(owner, self.time, activity));
        self.facts.steps.values().flatten().for_each(|step| batch.step(owner, step));
        self.notes.iter().for_each(|(time, note)| batch.note(owner, *time, note));
        if with_state || self.has_ended {
            batch.state(owner, self.time, &self.state);
        }
    }
}

pub struct Subject {
    pub has_ended: bool,
    key: u64,
    process: ProcessRecord,
    first_seen: UnixNanos,
    harvested: MonotonicNanos,
    /// What a fresh start is told again: its probes, and which are on.
    setup: Vec<Record>,
    replay: CaptureReplay,
    world: World,
    tally: Tally,
    /// By member: its key, and what it says of itself.
    members: Vec<(u64, Identity)>,
    /// How many of the world's gaps have been told.
    gaps_told: usize,
}

impl Subject {
    pub fn new(host: &HostRecord, process: &ProcessRecord, now: MonotonicNanos) -> Self {
        let key = digest((&host.name, &host.boot_id, process.pid, process.started));
        let first_seen = host.clock.wall.plus(now.0.saturating_sub(host.clock.monotonic.0));
        let (setup, replay, world, tally, members) = Default::default();
        let mut subject = Self {
            has_ended: false,
            key,
            process: process.clone(),
            first_seen,
            harvested: now,
            setup,
            replay,
            world,
            tally,
            members,
            gaps_told: 0,
        };
        subject.world.output.builder.filter = Some(fold::matters);
        subject.record(&Record::Host(host.clone()));
        subject
    }

    pub fn record(&mut self, record: &Record) {
        match *record {
            Record::Process(ref process) => self.process = process.clone(),
            Record::Probes { .. } | Record::Attach { .. } | Record::On { .. } => self.setup.push(record.clone()),
            Record::Off { attachment: off, .. } => {
                self.setup.retain(|it| !matches!(*it, Record::On { attachment, .. } if attachment == off))
            }
            Record::Exit { .. } | Record::Forget { .. } | Record::End { .. } => self.has_ended = true,
            _ => {}
        }
        self.replay.record(record, &mut self.world);
    }

    #[inline]
    pub fn hit(&mut self, hit: &Hit) {
        self.replay.hit(hit, &mut self.world);
    }

    pub fn harvest(
        &mut self,
        host: &HostRecord,
        clock_error_nanos: Option<u64>,
        now: MonotonicNanos,
        warnings: &[String],
    ) -> Harvest {
        self.replay.settle(MonotonicNanos(now.0.saturating_sub(SETTLE_NANOS)), &mut self.world);
        self.name_members();
        let (mut calls, mut queue_depth, mut numbering) = (Vec::new(), None, Numbering::default());
        let mut spill_failure = self.world.output.failure.take();
        let items = self.world.output.builder.take_items().map_err(|failure| spill_failure = Some(failure));
        let meta = &self.world.output.builder.meta;
        for item in items.iter().flat_map(|items| items.iter()) {
            let Ok(item) = item.map_err(|failure| spill_failure = Some(failure)) else { break };
            let arrival = self.tally.see(meta, &item, &mut numbering);
            calls.extend(self.row(meta, &item, arrival.map(|it| it.signature)));
            if let Body::Counter(depth) = item.body {
                queue_depth = (&meta.texts[item.name] == counters::QUEUE_DEPTH).then_some(depth).or(queue_depth);
            }
        }
        let since = std::mem::replace(&mut self.harvested, now);
        if spill_failure.is_some() {
            self.record(&Record::Gap {
                process: self.process.id,
                set: None,
                from: since,
                to: now,
                cause: GapCause::Lost,
            });
        }
        let meta = &self.world.output.builder.meta;
        let (mut facts, time) = (self.tally.take(meta), meta[HostId(0)].clock.unix(now));
        let was_stepped = meta[HostId(0)].clock.unix(host.clock.monotonic).0.abs_diff(host.clock.wall.0) > STEP_NANOS;
        let is_full = meta.texts.count() + meta.tracks.len() > MAX_NAMES || meta.members.len() > MAX_MEMBERS;
        let notes = self.notes(&mut facts, time);
        let state = self.state(host, clock_error_nanos, &facts, time, warnings);
        let job = self.process.labels.get("job").cloned().unwrap_or_default();
        let rank = self.world.rank_of(OWN);
        if (was_stepped || is_full) && !self.has_ended {
            self.start_afresh(host, now);
        }
        Harvest {
            key: self.key,
            job,
            rank,
            time,
            state,
            facts,
            queue_depth,
            notes,
            has_ended: self.has_ended,
            spill_failure,
            calls,
        }
    }

    /// A key is the same after the agent restarts, unless the process has had two communicators that are alike.
    fn name_members(&mut self) {
        let (meta, evidence) = (&self.world.output.builder.meta, &self.world.output.communicators.evidence);
        for (id, member) in (0..).map(MemberId).zip(&meta.members).skip(self.members.len()) {
            let (address, id) = evidence.get(&id).map_or((0, None), |it| (it.address, it.id));
            let identity = Identity {
                library: member.library,
                address,
                id,
                rank: member.rank.unwrap_or(0),
                size: member.size.unwrap_or(0),
            };
            let namesakes = self.members.iter().filter(|known| known.1 == identity).count();
            self.members.push((digest((self.key, identity, namesakes)), identity));
        }
    }

    fn row(&self, meta: &Metadata, item: &Item, numbered: Option<Signature>) -> Option<CallRow> {
        let Body::Collective(call) = &item.body else { return None };
        let (seq, member) =
            (call.seq.filter(|_| numbered.is_some()), call.member.map(|member| self.members[member.0 as usize]));
        let Signature { kind, count, dtype, op, root, after } = numbered.unwrap_or_else(|| Signature::of(call));
        (!call.captured).then(|| CallRow {
            time: item.start,
            member: member.map_or(self.key, |it| it.0),
            communicator: member.and_then(|it| it.1.id).unwrap_or(0),
            series: call.series(),
            seq,
            kind,
            elements: count,
            dtype: dtype.map(|it| meta.texts.shared(it)),
            op: op.map(|it| meta.texts.shared(it)),
            root,
            peer: call.peer,
            after,
            bytes: call.bytes().unwrap_or(0),
            duration: if item.ending == Ending::Seen { item.duration } else { 0 },
        })
    }

    fn notes(&mut self, facts: &mut Facts, time: UnixNanos) -> Vec<(UnixNanos, Note)> {
        /// The steps and the queue look back at the last few gaps.
        const MAX_CARRIED: usize = 16;
        let meta = &mut self.world.output.builder.meta;
        let gaps = meta.gaps[self.gaps_told..]
            .iter()
            .cloned()
            .map(|Gap { set, from, to, cause, lost, .. }| (to, Note::Gap { set, from, cause, lost }));
        let looks = meta.snapshots.drain(..).map(|it| (it.time, Note::Snapshot { look: Box::new(it.look) }));
        let failures = std::mem::take(&mut facts.failures).into_iter().map(|((function, result), it)| Note::Failure {
            function,
            result,
            count: it.count,
        });
        let queue = facts.queues.remove(&OWN).filter(|queue| queue.tasks > 0).map(Note::Queue);
        let notes = gaps.chain(looks).chain(failures.chain(queue).map(|note| (time, note))).collect();
        meta.gaps.drain(..meta.gaps.len().saturating_sub(MAX_CARRIED));
        self.gaps_told = meta.gaps.len();
        self.replay.close_gaps();
        notes
    }

    fn state(
        &mut self,
        host: &HostRecord,
        clock_error_nanos: Option<u64>,
        facts: &Facts,
        time: UnixNanos,
        warnings: &[String],
    ) -> State {
        let (meta, evidence) = (&mut self.world.output.builder.meta, &mut self.world.output.communicators.evidence);
        let live = self.replay.live_sets().map(|(set, from)| Observed { set: set.into(), from, to: time });
        let observed: BTreeMap<_, _> =
            meta[OWN].observed.drain(..).chain(live).map(|it| (it.set.clone(), it)).collect();
        meta[OWN].observed = observed.into_values().collect();
        let members = (0..).map(MemberId).zip(&self.members).filter_map(|(id, &(key, identity))| {
            let own = evidence.get_mut(&id)?;
            own.transfers.truncate(1);
            let mut evidence = own.clone();
            evidence.samples = evidence.samples.into_iter().take(MAX_SAMPLES).collect();
            let standings = facts.standings.range((id, None)..).take_while(|((member, _), _)| *member == id);
            Some(MemberState {
                key,
                identity,
                evidence,
                standings: standings.map(|(_, it)| (it.kind, it.seq, it.start)).collect(),
            })
        });
        let activity = facts.of(OWN);
        State {
            host: host.clone(),
            clock_error_nanos,
            process: self.process.clone(),
            first_seen: self.first_seen,
            last_call: activity.last,
            exited: meta[OWN].exited,
            observed: meta[OWN].observed.clone(),
            members: members.collect(),
            last_transfer: activity.last_transfer.map(|(member, peer)| (self.members[member.0 as usize].0, peer)),
            uses_graphs: activity.uses_graphs,
            has_enqueue_timing: activity.has_enqueue_timing,
            warnings: warnings.iter().chain(&meta.warnings).cloned().collect(),
        }
    }

    /// The calls that are open are lost, which is a gap.
    fn start_afresh(&mut self, host: &HostRecord, now: MonotonicNanos) {
        let fresh = Self { first_seen: self.first_seen, ..Self::new(host, &self.process, now) };
        let Self { setup, process, .. } = std::mem::replace(self, fresh);
        let gap = Record::Gap { process: process.id, set: None, from: now, to: now, cause: GapCause::Paused };
        for record in [Record::Process(process)].into_iter().chain(setup).chain([gap]) {
            self.record(&if let Record::On { attachment, .. } = record {
                Record::On { attachment, time: now }
            } else {
                record
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::WaitRecord;
    use crate::session::describe;

    #[test]
    fn a_failed_spill_is_one_gap_and_later_calls_are_counted() {
        let host = describe::host();
        let at = |nanos| MonotonicNanos(host.clock.monotonic.0 + nanos);
        let process = ProcessRecord::default();
        let mut subject = Subject::new(&host, &process, at(0));
        subject.record(&Record::Process(process));
        let wait =
            |from, to| Record::Wait(WaitRecord { process: 0, tid: 1, function: "f".into(), from, to, is_over: true });

        subject.world.output.failure = Some(std::io::Error::other("the disk is full").into());
        subject.record(&wait(at(10), at(20)));
        let failed = subject.harvest(&host, None, at(100), &[]);
        assert!(failed.spill_failure.is_some());
        assert!(matches!(failed.notes[..], [(_, Note::Gap { cause: GapCause::Lost, .. })]));

        subject.record(&wait(at(110), at(140)));
        let next = subject.harvest(&host, None, at(200), &[]);
        assert!(next.spill_failure.is_none() && next.notes.is_empty());
        assert_eq!(next.facts.of(OWN).blocked, 30);
    }
}
