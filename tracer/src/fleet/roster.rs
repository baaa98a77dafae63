//! Who is in a job, and where each stands: the part of the evidence that is small enough to fetch whole.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::client::{Client, ClientError, literal};
use super::rows::FACTS;
use super::state::{Key, Note, State};
use super::{FleetError, version1};
use crate::libraries;
use crate::replay::identity::cohort::{self, Life, NoSuchJob};
use crate::replay::identity::{Drift, Merge};
use crate::timeline::align::ASSUMED_NANOS;
use crate::timeline::snapshot::Snapshot;
use crate::timeline::{Gap, GapCause, Interval, MemberId, Metadata, ProcessId, UnixNanos};

/// An agent that is this far behind the newest has stopped reporting.
const SILENT_NANOS: u64 = 120_000_000_000;
const MAX_NAMED_HOSTS: usize = 32;

pub struct Roster {
    /// A condition that chooses the job and the window, in any table.
    pub window: String,
    pub meta: Metadata,
    /// A process has two if its agent was upgraded meanwhile, the older first.
    pub states: Vec<StateRow>,
    pub processes: HashMap<Key, ProcessId>,
    pub members: BTreeMap<Key, ShippedMember>,
    /// Oldest first, and without the facts.
    pub notes: Vec<NoteRow>,
    pub drift: Drift,
}

pub struct StateRow {
    pub key: Key,
    pub time: UnixNanos,
    pub state: State,
}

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
    pub fn fetch(client: &Client, job: &str, last: Duration) -> Result<Self, FleetError> {
        let mut states = last_run(states(client, job)?);
        let Some(newest) = states.iter().map(|row| row.time).max() else {
            return Err(NoSuchJob { job: job.into(), known: latest_jobs(client)? }.into());
        };
        let last_call = states.iter().filter_map(|row| row.state.last_call).max().unwrap_or(newest);
        let began = states.iter().filter(|row| row.state.last_call.is_some()).map(|row| row.state.first_seen).min();
        let from = UnixNanos(last_call.0.saturating_sub(last.as_nanos().try_into().unwrap_or(i64::MAX)));
        let from = from.max(began.unwrap_or_default());
        states.retain(|row| row.time >= from || row.state.last_call.is_some());
        version1::upgrade(&mut states);

        // The minute is in the key of most tables, so that a query reads its window alone.
        let minute = from.0 / 60_000_000_000 * 60;
        let window = format!("job = {} AND minute >= toDateTime({minute}) AND time >= {}", literal(job), from.0);
        let mut roster = Self {
            notes: notes(client, &window)?,
            window,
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
        Ok(roster)
    }

    pub fn member(&self, key: Key) -> Option<MemberId> {
        self.members.get(&key).map(|member| member.id)
    }

    fn admit(&mut self, merge: &mut Merge, StateRow { key, state, .. }: &StateRow, from: UnixNanos) {
        let host = merge.host(&state.host);
        let known_processes = merge.builder.meta.processes.len();
        let process = merge.process(host, state.process.clone());
        let was_known = (process.0 as usize) < known_processes;
        self.processes.insert(*key, process);

        let meta = &mut merge.builder.meta;
        meta[process].observed.clone_from(&state.observed);
        meta[process].exited = state.exited;
        meta[process].exit_status = state.exit_status;
        meta[process].is_sampled = state.is_sampled;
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
        for StateRow { key, time, state } in self.states.iter().rev() {
            let is_latest = heard.insert(self.processes[key]);
            if is_latest && state.last_call.is_some() && state.exited.is_none() && newest.since(*time) > SILENT_NANOS {
                silent.insert(&*state.host.name);
            }
        }
        if !silent.is_empty() {
            let hosts: Vec<_> = silent.into_iter().take(MAX_NAMED_HOSTS).collect();
            self.meta.warn(format!("nothing has come from these hosts for minutes: {}", hosts.join(", ")));
        }
    }
}

fn latest_jobs(client: &Client) -> Result<Vec<String>, ClientError> {
    client.select("SELECT job FROM processes GROUP BY job ORDER BY max(time) DESC LIMIT 12")?.rows(|row| row.text())
}

fn states(client: &Client, job: &str) -> Result<Vec<StateRow>, ClientError> {
    let mut states = Vec::new();
    let sql = format!("SELECT process, time, state FROM processes FINAL WHERE job = {}", literal(job));
    client.select(&sql)?.each(|row| {
        let key = row.number()?;
        let time = row.time()?;
        states.extend(serde_json::from_str(&row.text()?).ok().map(|state| StateRow { key, time, state }));
        Some(())
    })?;
    // A server may be set not to merge across days.
    states.sort_by_key(|row| (row.key, Reverse(row.time)));
    states.dedup_by_key(|row| row.key);
    states.sort_by_cached_key(|row| (row.state.host.name.clone(), row.state.process.pid, row.time));
    Ok(states)
}

fn last_run(mut states: Vec<StateRow>) -> Vec<StateRow> {
    let life = |StateRow { state, .. }: &StateRow| Life {
        record: state.process.clone(),
        first: Some(state.first_seen),
        last_call: state.last_call,
        exited: state.exited,
    };
    let lives: Vec<_> = states.iter().map(life).collect();
    let restart = cohort::restart(lives.iter());
    states.retain(|row| !life(row).ended_before(restart));
    states
}

fn notes(client: &Client, window: &str) -> Result<Vec<NoteRow>, ClientError> {
    let mut notes = Vec::new();
    for (kinds, most) in [("= 'snapshot'".into(), 2), (format!("NOT IN ('snapshot', '{FACTS}')"), 64)] {
        let sql = format!(
            "SELECT process, time, kind, note FROM notes FINAL WHERE {window} AND kind {kinds} \
             ORDER BY time DESC LIMIT {most} BY process, kind"
        );
        client.select(&sql)?.each(|row| {
            let key = row.number()?;
            let time = row.time()?;
            let _kind = row.text()?;
            notes.extend(serde_json::from_str(&row.text()?).ok().map(|note| NoteRow { key, time, note }));
            Some(())
        })?;
    }
    notes.sort_by_key(|row| row.time);
    Ok(notes)
}
