//! Who is in a job, and where each stands: the part of the evidence that is small enough to fetch whole.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::FleetError;
use super::client::{Client, ClientError, literal};
use super::state::{Note, State};
use crate::analysis::facts::{Facts, Standing};
use crate::replay::cohort::{self, Life, NoSuchJob};
use crate::replay::{World, look_at};
use crate::timeline::align::ASSUMED_NANOS;
use crate::timeline::{Gap, GapCause, MemberId, Metadata, ProcessId, UnixNanos};

/// An agent that is this far behind the newest has stopped reporting.
const SILENT_NANOS: u64 = 120_000_000_000;

pub struct Roster {
    /// As a literal.
    pub job: String,
    pub from: UnixNanos,
    pub meta: Metadata,
    pub facts: Facts,
    pub processes: HashMap<u64, ProcessId>,
    /// Each with its communicator as the rows have it.
    pub members: BTreeMap<u64, (MemberId, u64)>,
    /// Members whose `Seq` cannot be compared.
    pub adrift: HashSet<MemberId>,
}

type States = Vec<(u64, UnixNanos, State)>;

impl Roster {
    pub fn fetch(client: &Client, name: &str, last: Duration) -> Result<Self, FleetError> {
        let job = literal(name);
        let mut states = last_run(states(client, &job)?);
        let Some(newest) = states.iter().map(|it| it.1).max() else {
            let mut known = Vec::new();
            let answer = client.select("SELECT job FROM processes GROUP BY job ORDER BY max(time) DESC LIMIT 12")?;
            answer.each(|row| row.text().map(|job| known.push(job)))?;
            return Err(NoSuchJob { job: name.into(), known }.into());
        };
        let last_call = states.iter().filter_map(|it| it.2.last_call).max().unwrap_or(newest);
        let began = states.iter().filter(|it| it.2.last_call.is_some()).map(|it| it.2.first_seen).min();
        let from = UnixNanos(last_call.0.saturating_sub(last.as_nanos().try_into().unwrap_or(i64::MAX)))
            .max(began.unwrap_or_default());
        states.retain(|(_, time, state)| *time >= from || state.last_call.is_some());

        let (mut world, mut processes, mut members) = (World::default(), HashMap::default(), BTreeMap::new());
        for (key, _, state) in &states {
            processes.insert(*key, admit(&mut world, state, from, &mut members));
        }
        let notes = notes(client, &job, from, &processes)?;
        for (process, time, note) in &notes {
            match note.clone() {
                Note::Snapshot { look } => look_at(*process, *time, *look, &mut world),
                Note::Gap { set, from, cause, lost } => {
                    world.output.builder.meta.gaps.push(Gap {
                        process: Some(*process),
                        set,
                        from,
                        to: *time,
                        cause,
                        lost,
                    });
                }
                _ => {}
            }
        }
        world.conclude();
        let (mut meta, evidence) = (world.output.builder.meta, world.output.communicators.evidence);
        let drifting: HashSet<_> =
            evidence.iter().filter(|(_, it)| !it.transfers.is_empty()).map(|(&id, _)| &meta[id].communicator).collect();
        let adrift = evidence
            .keys()
            .copied()
            .filter(|&id| meta[id].communicator.is_none() || drifting.contains(&meta[id].communicator))
            .collect();
        meta.extent = Some((from, last_call));
        weigh_clocks(&mut meta, &states, &processes);
        let silent = states.iter().filter(|(_, time, state)| {
            state.last_call.is_some() && state.exited.is_none() && newest.since(*time) > SILENT_NANOS
        });
        let silent: std::collections::BTreeSet<_> = silent.map(|it| &*it.2.host.name).collect();
        if !silent.is_empty() {
            meta.warn(format!(
                "nothing has come from these hosts for minutes: {}",
                Vec::from_iter(silent.into_iter().take(32)).join(", ")
            ));
        }
        let mut roster = Self { job, from, facts: Facts::new(&meta), meta, processes, members, adrift };
        roster.stand(&states);
        notes.into_iter().for_each(|(process, _, note)| roster.count(process, note));
        Ok(roster)
    }

    fn stand(&mut self, states: &States) {
        for (key, _, state) in states {
            let activity = &mut self.facts.activity[self.processes[key].0 as usize];
            (activity.last, activity.uses_graphs, activity.has_enqueue_timing) =
                (state.last_call, state.uses_graphs, state.has_enqueue_timing);
            activity.last_transfer =
                state.last_transfer.and_then(|(member, peer)| Some((self.members.get(&member)?.0, peer)));
            for member in &state.members {
                let id = self.members[&member.key].0;
                for &(kind, seq, start) in member.standings.iter().filter(|_| !self.adrift.contains(&id)) {
                    let series = member.identity.library.counts_per_kind().then_some(kind);
                    self.facts.standings.insert((id, series), Standing { seq, kind, start });
                }
            }
        }
    }

    fn count(&mut self, process: ProcessId, note: Note) {
        match note {
            Note::Failure { function, result, count } => {
                let failure = self.facts.failures.entry((function, result)).or_default();
                failure.count = failure.count.saturating_add(count);
                failure.processes.insert(process);
            }
            Note::Queue(queue) => self.facts.queues.entry(process).or_default().add(queue),
            _ => {}
        }
    }
}

fn states(client: &Client, job: &str) -> Result<States, ClientError> {
    let mut states = Vec::new();
    client.select(&format!("SELECT process, time, state FROM processes FINAL WHERE job = {job}"))?.each(|row| {
        let ([process, time], state) = (row.numbers()?, row.text()?);
        states.extend(serde_json::from_str(&state).ok().map(|state| (process, UnixNanos(time as i64), state)));
        Some(())
    })?;
    // A server may be set not to merge across days.
    states.sort_by_key(|&(process, time, _): &(u64, UnixNanos, State)| (process, std::cmp::Reverse(time)));
    states.dedup_by_key(|it| it.0);
    states.sort_by(|(.., a), (.., b)| (&a.host.name, a.process.pid).cmp(&(&b.host.name, b.process.pid)));
    Ok(states)
}

fn last_run(mut states: States) -> States {
    let life = |it: &State| Life {
        record: it.process.clone(),
        first: Some(it.first_seen),
        last_call: it.last_call,
        exited: it.exited,
    };
    let lives: Vec<_> = states.iter().map(|it| life(&it.2)).collect();
    let (restart, mut lives) = (cohort::restart(lives.iter()), lives.iter());
    states.retain(|_| lives.next().is_some_and(|life| !life.ended_before(restart)));
    states
}

fn admit(world: &mut World, state: &State, from: UnixNanos, members: &mut BTreeMap<u64, (MemberId, u64)>) -> ProcessId {
    let host = world.host(&state.host);
    let process = world.process(host, &state.process);
    let (meta, communicators) = (&mut world.output.builder.meta, &mut world.output.communicators);
    (meta[process].observed, meta[process].exited) = (state.observed.clone(), state.exited);
    state.warnings.iter().for_each(|warning| meta.warn(warning));
    // The window cuts into a run, so a transfer may be half done at its start.
    if state.first_seen < from {
        let first = state.first_seen;
        meta.gaps.push(Gap {
            process: Some(process),
            set: Some("history".into()),
            from: first,
            to: from,
            cause: GapCause::Unknown,
            lost: 0,
        });
    }
    for member in &state.members {
        // Another at the same address came after it had gone.
        if state
            .members
            .iter()
            .any(|other| other.key != member.key && other.identity.address == member.identity.address)
        {
            communicators.forget(process, member.identity.address);
        }
        let id = communicators.member(meta, process, member.identity);
        *communicators.of(id) = member.evidence.clone();
        members.insert(member.key, (id, member.identity.id.unwrap_or(0)));
    }
    process
}

fn notes(
    client: &Client,
    job: &str,
    from: UnixNanos,
    processes: &HashMap<u64, ProcessId>,
) -> Result<Vec<(ProcessId, UnixNanos, Note)>, ClientError> {
    let mut notes = Vec::new();
    for (kinds, most) in [("= 'snapshot'", 2), ("!= 'snapshot'", 64)] {
        let sql = format!(
            "SELECT process, time, note, kind FROM notes FINAL WHERE job = {job} AND time >= {} AND kind {kinds} \
             ORDER BY time DESC LIMIT {most} BY process, kind",
            from.0
        );
        client.select(&sql)?.each(|row| {
            let ([process, time], note, _) = (row.numbers()?, row.text()?, row.text()?);
            let known = processes.get(&process).zip(serde_json::from_str(&note).ok());
            notes.extend(known.map(|(&process, note)| (process, UnixNanos(time as i64), note)));
            Some(())
        })?;
    }
    notes.sort_by_key(|&(process, time, _)| (process, time));
    Ok(notes)
}

fn weigh_clocks(meta: &mut Metadata, states: &States, processes: &HashMap<u64, ProcessId>) {
    if meta.hosts.windows(2).any(|pair| pair[0].boot_id != pair[1].boot_id) {
        for (key, _, state) in states {
            let host = meta[processes[key]].host;
            // Two hosts can be off in opposite ways.
            meta[host].clock.uncertainty_nanos =
                Some(state.clock_error_nanos.map_or(ASSUMED_NANOS, |error| error.saturating_mul(2)));
            meta[host].clock.is_assumed = true;
        }
    }
}
