//! Who is in a job, and where each stands, from what its agents say: in ClickHouse, or in an agent's own memory.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::state::{Key, Note, State};
use crate::analysis::facts::rank::{LastCall, LastTransfer};
use crate::analysis::facts::{Facts, RankFacts, steps};
use crate::libraries;
use crate::replay::identity::cohort::{self, Life};
use crate::replay::identity::{Drift, Merge};
use crate::text::some_of;
use crate::timeline::align::ASSUMED_NANOS;
use crate::timeline::snapshot::Snapshot;
use crate::timeline::{Gap, GapCause, Interval, Job, MemberId, Metadata, ProcessId, UnixNanos};

/// An agent that is this far behind the newest has stopped reporting.
const SILENT_NANOS: u64 = 120_000_000_000;

pub struct Roster {
    pub meta: Metadata,
    /// A process has two if its agent was upgraded meanwhile, the older first.
    pub states: Vec<StateRow>,
    pub processes: HashMap<Key, ProcessId>,
    pub members: BTreeMap<Key, ShippedMember>,
    /// Oldest first, and without the facts.
    pub notes: Vec<NoteRow>,
    pub drift: Drift,
}

#[derive(Clone)]
pub struct StateRow {
    /// As in the `job` column.
    pub label: String,
    pub key: Key,
    pub time: UnixNanos,
    pub state: State,
}

#[derive(Clone)]
pub struct NoteRow {
    pub key: Key,
    pub time: UnixNanos,
    pub note: Note,
}

#[derive(Clone, Copy)]
pub struct ShippedMember {
    pub id: MemberId,
    /// As the rows have it.
    pub communicator: u64,
}

impl Roster {
    /// The evidence is whole from `from` on.
    pub fn new(states: Vec<StateRow>, notes: Vec<NoteRow>, from: UnixNanos) -> Self {
        let newest = states.iter().map(|row| row.time).max().unwrap_or(from);
        let last_call = last_call(&states);
        let mut roster = Self {
            notes,
            meta: Metadata::default(),
            states: Vec::new(),
            processes: HashMap::default(),
            members: BTreeMap::new(),
            drift: Drift::default(),
        };
        let mut merge = Merge::default();
        for row in &states {
            roster.admit(&mut merge, row, from);
        }
        roster.add_notes(&mut merge.builder.meta);
        roster.drift = merge.conclude();
        roster.meta = merge.builder.meta;
        roster.meta.extent = Some(Interval::new(from, last_call));
        roster.states = states;
        roster.weigh_clocks();
        roster.warn_of_silence(newest);
        roster
    }

    pub fn states_of(&self, job: &Job) -> Vec<StateRow> {
        let is_of_job = |row: &&StateRow| self.meta[self.processes[&row.key]].job.as_ref() == Some(&job.name);
        self.states.iter().filter(is_of_job).cloned().collect()
    }

    /// Takes each process's facts over the window. The joins across them are still to be added.
    pub fn facts(&mut self, mut by_key: HashMap<Key, RankFacts<Key>>) -> Facts {
        let max_steps = steps::max_steps(self.meta.processes.len());
        let mut ranks = vec![RankFacts::default(); self.meta.processes.len()];
        for StateRow { key, state, .. } in &self.states {
            let mut facts = by_key.remove(key).unwrap_or_default();
            add_state(&mut facts, state);
            ranks[self.processes[key].0 as usize].merge(facts.rename_members(|key| self.member(key)), max_steps);
        }
        for (&member, own) in ranks.iter_mut().flat_map(|rank| &mut rank.members) {
            own.last_calls.retain(|call| self.drift.holds(member, call.seq));
            self.meta[member].has_calls |= own.calls > 0;
        }
        let mut facts = Facts { ranks, ..Facts::default() };
        facts.unaligned = unaligned(self, &facts);
        facts
    }

    pub fn member(&self, key: Key) -> Option<MemberId> {
        self.members.get(&key).map(|member| member.id)
    }

    fn admit(&mut self, merge: &mut Merge, StateRow { key, time, state, .. }: &StateRow, from: UnixNanos) {
        let host = merge.host(&state.host);
        let known_processes = merge.builder.meta.processes.len();
        let process = merge.process(host, state.process.clone());
        let was_known = (process.0 as usize) < known_processes;
        self.processes.insert(*key, process);

        let meta = &mut merge.builder.meta;
        meta[process].observed.clone_from(&state.observed);
        meta[process].recorded.push(Interval::new(state.first_seen, *time));
        meta[process].exited = state.exited;
        meta[process].exit_status = state.exit_status;
        meta[process].is_sampled = state.is_sampled;
        meta[process].add_unread(&state.unread);
        for warning in &state.warnings {
            meta.warn(warning);
        }
        let mut add_gap = |set, to, cause| {
            meta.gaps.push(Gap { process: Some(process), set, from: state.first_seen, to, cause, lost: 0 });
        };
        // The window cuts into a run, so a transfer may be half done at its start.
        if state.first_seen < from {
            add_gap(Some("history".into()), from, GapCause::Unknown);
        } else if was_known {
            add_gap(None, state.first_seen, GapCause::Paused);
        }

        let known: Vec<_> =
            state.members.iter().filter_map(|member| Some((member.identity.known()?, member))).collect();
        let evidence = known.iter().map(|(identity, member)| (*identity, member.evidence.clone())).collect();
        for (id, (identity, member)) in merge.members(process, evidence).into_iter().zip(known) {
            self.members.insert(member.key, ShippedMember { id, communicator: identity.id.unwrap_or(0) });
        }
    }

    fn add_notes(&self, meta: &mut Metadata) {
        for &NoteRow { key, time, ref note } in &self.notes {
            let Some(&process) = self.processes.get(&key) else { continue };
            match note.clone() {
                Note::Snapshot { mut look } => {
                    libraries::version1::upgrade_look(&mut look);
                    meta.snapshots.push(Snapshot { process, time, look: *look });
                }
                Note::Gap { set, from, cause, lost } => {
                    meta.gaps.push(Gap { process: Some(process), set, from, to: time, cause, lost });
                }
                _ => {}
            }
        }
    }

    fn weigh_clocks(&mut self) {
        if self.meta.hosts.windows(2).all(|pair| pair[0].boot_id == pair[1].boot_id) {
            return;
        }
        for StateRow { key, state, .. } in &self.states {
            let host = self.meta[self.processes[key]].host;
            let clock = &mut self.meta[host].clock;
            // Two hosts can be off in opposite ways.
            clock.uncertainty_nanos =
                Some(state.clock_error_nanos.map_or(ASSUMED_NANOS, |error| error.saturating_mul(2)));
            clock.is_assumed = true;
        }
    }

    fn warn_of_silence(&mut self, newest: UnixNanos) {
        let mut heard = HashSet::default();
        let mut silent = BTreeSet::new();
        for StateRow { key, time, state, .. } in self.states.iter().rev() {
            let is_latest = heard.insert(self.processes[key]);
            if is_latest && state.last_call.is_some() && state.exited.is_none() && newest.since(*time) > SILENT_NANOS {
                silent.insert(&*state.host.name);
            }
        }
        if !silent.is_empty() {
            let hosts = some_of(&Vec::from_iter(silent));
            self.meta.warn(format!("nothing has come from these hosts for minutes: {hosts}"));
        }
    }
}

/// Or else when the job was last heard of.
fn last_call(states: &[StateRow]) -> UnixNanos {
    let last_call = states.iter().filter_map(|row| row.state.last_call).max();
    last_call.or(states.iter().map(|row| row.time).max()).unwrap_or_default()
}

/// When the `last` stretch of the job's calls began.
pub fn start_of_last(states: &[StateRow], last: Duration) -> UnixNanos {
    let began = states.iter().filter(|row| row.state.last_call.is_some()).map(|row| row.state.first_seen).min();
    let from = UnixNanos(last_call(states).0.saturating_sub(last.as_nanos().try_into().unwrap_or(i64::MAX)));
    from.max(began.unwrap_or_default())
}

/// Leaves out what came before the job's last restart.
pub fn last_run(mut states: Vec<StateRow>) -> Vec<StateRow> {
    let life = |StateRow { state, .. }: &StateRow| Life {
        record: state.process.clone(),
        first: Some(state.first_seen),
        last_call: state.last_call,
        exited: state.exited,
        ..Life::default()
    };
    let lives: Vec<_> = states.iter().map(life).collect();
    let restart = cohort::restart(lives.iter());
    states.retain(|row| !life(row).ended_before(restart));
    states
}

/// A rank that has made no call in the window still stands somewhere.
fn add_state(facts: &mut RankFacts<Key>, state: &State) {
    if state.last_call >= facts.activity.last {
        facts.recent.clone_from(&state.recent);
        facts.open.extend(state.open.iter().cloned());
        facts.activity.last = state.last_call;
        facts.last_transfer = state.last_transfer.map(|(member, peer)| LastTransfer { member, peer });
    }
    facts.activity.uses_graphs |= state.uses_graphs;
    facts.activity.has_enqueue_timing |= state.has_enqueue_timing;
    for member in &state.members {
        let Some(identity) = member.identity.known() else { continue };
        for &(kind, seq, start) in &member.standings {
            let series = identity.library.series_of(kind);
            facts.members.entry(member.key).or_default().advance(LastCall {
                series,
                seq,
                kind,
                start,
                is_outdated: false,
            });
        }
    }
}

/// The communicators in which no member has a number that can be compared.
fn unaligned(Roster { meta, .. }: &Roster, facts: &Facts) -> BTreeSet<String> {
    let mut is_numbered = BTreeMap::new();
    for (member, own) in facts.members().filter(|(member, own)| own.meetings > 0 && meta[*member].size > Some(1)) {
        if let Some(name) = &meta[member].communicator {
            *is_numbered.entry(name).or_default() |= own.numbered > 0 && !own.last_calls.is_empty();
        }
    }
    is_numbered.into_iter().filter(|(_, is_numbered): &(_, bool)| !is_numbered).map(|(name, _)| name.clone()).collect()
}
