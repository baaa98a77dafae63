//! One process's calls, turned into what the metrics and the tables take.

use std::collections::BTreeMap;

use crate::analysis::facts::rank::{MAX_OPEN_CALLS, OpenCall};
use crate::analysis::facts::{RankFacts, Signature, Tally, steps};
use crate::fleet::{Batch, CallRow, Key, MemberState, Note, Owner, State};
use crate::libraries::communicators::Identity;
use crate::libraries::decode::{OWN, Site};
use crate::libraries::digest::Digest;
use crate::libraries::version1;
use crate::recording::HostRecord;
use crate::replay::ProcessReplay;
use crate::replay::identity::{admit_alone, rank_alone};
use crate::timeline::snapshot::{FrameRole, Snapshot};
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Coverage, Ending, Gap, GapCause, Interval, Item, MemberId, Metadata, UnixNanos, counters, items_of,
};

/// A call waits this long for the evidence that numbers it.
const SETTLE_NANOS: i64 = 2_000_000_000;
/// After this long with no call, it matters where exactly a process stands.
const QUIET_NANOS: u64 = 500_000_000;
/// A process that keeps making names, threads or communicators starts afresh past this many.
const MAX_NAMES: usize = 1 << 15;
const MAX_MEMBERS: usize = 1024;
/// Of the samples that tell twins apart.
const MAX_SAMPLES: usize = 32;
/// Of the transfers that add to a member's count.
const MAX_TRANSFERS: usize = 256;
/// The most waits that are shipped one by one.
const SPELLS_A_SECOND: usize = 16;
/// The steps and the queue look back at the last few gaps.
const MAX_CARRIED_GAPS: usize = 16;

/// What holds for all the harvests of one round.
pub struct Moment<'a> {
    pub host: &'a HostRecord,
    pub clock_error_nanos: Option<u64>,
    pub time: UnixNanos,
    pub warnings: &'a [String],
}

pub struct Harvest {
    pub owner: Owner,
    pub rank: Option<u32>,
    pub time: UnixNanos,
    pub state: State,
    pub facts: RankFacts<Key>,
    pub queue_depth: Option<f64>,
    pub notes: Vec<(UnixNanos, Note)>,
    pub has_ended: bool,
    /// Why some of its calls are missing.
    pub spill_failure: Option<SpillError>,
    pub calls: Vec<CallRow>,
}

impl Harvest {
    /// `with_state` is for the last harvest of a batch, whose state would replace the others.
    pub fn write(&self, with_state: bool, batch: &mut Batch) {
        for call in &self.calls {
            batch.call(&self.owner, call);
        }
        batch.facts(&self.owner, self.time, &self.facts);
        for (time, note) in &self.notes {
            batch.note(&self.owner, *time, note);
        }
        if with_state || self.has_ended {
            batch.state(&self.owner, self.time, &self.state);
        }
    }
}

/// What is carried from one harvest of a process to the next.
pub struct Subject {
    /// Names the process for good.
    key: Key,
    harvested: UnixNanos,
    tally: Tally,
    /// By member.
    members: Vec<NamedMember>,
    /// How many of its gaps have been told.
    gaps_told: usize,
}

struct NamedMember {
    key: Key,
    identity: Identity,
}

/// What its items gave, beside the facts.
#[derive(Default)]
struct Gleaned {
    calls: Vec<CallRow>,
    queue_depth: Option<f64>,
}

impl Subject {
    pub fn new(host: &HostRecord, process: &ProcessReplay) -> Self {
        let record = &process.record;
        let key = Digest::new().bytes(&host.name).bytes(&host.boot_id).number(record.pid.into()).number(record.started);
        Self {
            key: key.finish(),
            harvested: process.first_seen,
            tally: Tally::new(steps::max_steps(1)),
            members: Vec::new(),
            gaps_told: 0,
        }
    }

    pub fn is_full(process: &mut ProcessReplay) -> bool {
        let meta = process.meta();
        meta.texts.count() + meta.tracks.len() + meta.sites.len() > MAX_NAMES || meta.members.len() > MAX_MEMBERS
    }

    pub fn harvest(&mut self, process: &mut ProcessReplay, moment: &Moment) -> Harvest {
        let time = moment.time;
        process.settle(UnixNanos(time.0.saturating_sub(SETTLE_NANOS)));
        // Who a process is must outlast the look that has shown it.
        admit_alone(&mut process.output.builder.meta, &mut process.output.communicators);
        self.name_members(process);
        keep_last_stretches(process, time);

        let mut gleaned = Gleaned::default();
        let spill_failure = self.glean(process, &mut gleaned).err().or(process.output.failure.take());
        let since = std::mem::replace(&mut self.harvested, time);
        if spill_failure.is_some() {
            process.add_gap(None, Interval::new(since, time), GapCause::Lost);
        }
        // A look is judged by whether the probes were on as it was taken.
        if !process.meta().snapshots.is_empty() {
            process.note_open_pauses(time);
        }
        let mut facts =
            self.tally.take(process.meta()).rename_members(|member| Some(self.members[member.0 as usize].key));
        let seconds = facts.activity.span().map_or(0, |span| span.nanos() / 1_000_000_000);
        facts.waits.coarsen(SPELLS_A_SECOND * (1 + seconds as usize));
        let record = process.record.clone();
        Harvest {
            owner: Owner { job: record.labels.get("job").cloned().unwrap_or_default(), process: self.key },
            notes: self.notes(process),
            rank: rank_alone(process.meta(), &record),
            time,
            state: self.state(process, moment, &facts),
            facts,
            queue_depth: gleaned.queue_depth,
            has_ended: false,
            spill_failure,
            calls: gleaned.calls,
        }
    }

    /// A key is the same after the agent restarts, unless the process has had two communicators that are alike.
    fn name_members(&mut self, process: &ProcessReplay) {
        let meta = &process.output.builder.meta;
        for id in meta.member_ids().skip(self.members.len()) {
            let evidence = process.output.communicators.evidence.get(&id);
            let identity = Identity {
                library: meta[id].library,
                address: evidence.map_or(0, |evidence| evidence.address),
                id: evidence.and_then(|evidence| evidence.id),
                rank: meta[id].rank.unwrap_or(0),
                size: meta[id].size.unwrap_or(0),
            };
            let namesakes = self.members.iter().filter(|known| known.identity == identity).count();
            let key = Digest::new().number(self.key).bytes(identity.library.name).number(identity.address);
            let key = key.number(identity.id.unwrap_or(0)).number(identity.rank.into()).number(identity.size.into());
            self.members.push(NamedMember { key: key.number(namesakes as u64).finish(), identity });
        }
    }

    fn glean(&mut self, process: &mut ProcessReplay, gleaned: &mut Gleaned) -> Result<(), SpillError> {
        let parts = process.output.builder.take_parts()?;
        let meta = &*process.meta();
        self.tally.coverage = Coverage::of_all(meta).swap_remove(OWN.0 as usize);
        for item in items_of(&parts) {
            let item = item?;
            let arrival = self.tally.see(meta, &item);
            gleaned.calls.extend(self.row(meta, &item, arrival.map(|arrival| arrival.signature)));
            if let Body::Counter(depth) = item.body
                && &meta.texts[item.name] == counters::QUEUE_DEPTH
            {
                gleaned.queue_depth = Some(depth);
            }
        }
        Ok(())
    }

    fn row(&self, meta: &Metadata, item: &Item, numbered: Option<Signature>) -> Option<CallRow> {
        let Body::Collective(call) = &item.body else { return None };
        let member = call.member.map(|member| &self.members[member.0 as usize]);
        let Signature { kind, count, dtype, op, root, after } = numbered.unwrap_or_else(|| Signature::of(call));
        (!call.captured).then(|| CallRow {
            time: item.start,
            member: member.map_or(self.key, |member| member.key),
            communicator: member.and_then(|member| member.identity.id).unwrap_or(0),
            series: member.and_then(|member| member.identity.library.series_of(kind)),
            seq: call.seq.filter(|_| numbered.is_some()),
            kind,
            elements: count,
            dtype: dtype.map(|name| meta.texts.shared(name)),
            op: op.map(|name| meta.texts.shared(name)),
            root,
            peer: call.peer,
            after,
            bytes: call.bytes().unwrap_or(0),
            duration: if item.ending == Ending::Seen { item.duration } else { 0 },
        })
    }

    fn notes(&mut self, process: &mut ProcessReplay) -> Vec<(UnixNanos, Note)> {
        process.close_gaps();
        let meta = process.meta();
        let mut notes = Vec::new();
        for Gap { set, from, to, cause, lost, .. } in meta.gaps[self.gaps_told..].iter().cloned() {
            notes.push((to, Note::Gap { set, from, cause, lost }));
        }
        meta.gaps.drain(..meta.gaps.len().saturating_sub(MAX_CARRIED_GAPS));
        self.gaps_told = meta.gaps.len();
        for Snapshot { time, mut look, .. } in meta.snapshots.drain(..) {
            version1::add_old_keys(&mut look);
            notes.push((time, Note::Snapshot { look: Box::new(look) }));
        }
        notes
    }

    fn state(&self, process: &mut ProcessReplay, moment: &Moment, facts: &RankFacts<Key>) -> State {
        let mut members = Vec::new();
        for (id, &NamedMember { key, identity }) in (0..).map(MemberId).zip(&self.members) {
            let Some(own) = process.output.communicators.evidence.get_mut(&id) else { continue };
            own.has_more_transfers |= own.transfers.len() > MAX_TRANSFERS;
            own.transfers.truncate(MAX_TRANSFERS);
            let mut evidence = own.clone();
            evidence.samples = evidence.samples.into_iter().take(MAX_SAMPLES).collect();
            let last_calls = facts.members.get(&key).into_iter().flat_map(|own| &own.last_calls);
            let standings = last_calls.map(|call| (call.kind, call.seq, call.start)).collect();
            members.push(MemberState { key, identity: identity.into(), evidence, standings });
        }
        let meta = &process.output.builder.meta;
        let is_quiet = facts.activity.last.is_none_or(|last| moment.time.since(last) >= QUIET_NANOS);
        State {
            host: moment.host.clone(),
            clock_error_nanos: moment.clock_error_nanos,
            process: process.record.clone(),
            first_seen: process.first_seen,
            last_call: facts.activity.last,
            exited: meta[OWN].exited,
            exit_status: meta[OWN].exit_status,
            is_sampled: meta[OWN].is_sampled,
            unread: meta[OWN].unread.clone(),
            observed: meta[OWN].observed.clone(),
            members,
            last_transfer: facts.last_transfer.map(|transfer| (transfer.member, transfer.peer)),
            recent: facts.recent.clone().filter(|_| is_quiet),
            open: if is_quiet { open_calls(process, moment.time) } else { Vec::new() },
            uses_graphs: facts.activity.uses_graphs,
            has_enqueue_timing: facts.activity.has_enqueue_timing,
            warnings: moment.warnings.iter().chain(&meta.warnings).cloned().collect(),
            ships_facts: true,
            breaks_order_at_gaps: true,
        }
    }
}

/// A call becomes an item only as it ends, so the facts know nothing of these yet.
fn open_calls(process: &ProcessReplay, now: UnixNanos) -> Vec<OpenCall<Key>> {
    let open = |site: &Site| {
        let name = &process.output.builder.meta.texts[site.name];
        let role = (site.library.frame_role)(name).filter(|&role| role != FrameRole::Other)?;
        Some(OpenCall {
            name: name.into(),
            is_teardown: role == FrameRole::Teardown,
            is_setup: role == FrameRole::Setup,
            until: Some(now),
            member: None,
            kind: site.kind,
            seq: None,
        })
    };
    process.open_sites().filter_map(open).take(MAX_OPEN_CALLS).collect()
}

/// Leaves, for each probe set, the last unbroken stretch in which it was on.
fn keep_last_stretches(process: &mut ProcessReplay, now: UnixNanos) {
    let live = process.live_sets(now);
    let observed = &mut process.meta()[OWN].observed;
    let by_set: BTreeMap<_, _> = observed.drain(..).chain(live).map(|stretch| (stretch.set.clone(), stretch)).collect();
    *observed = by_set.into_values().collect();
}
