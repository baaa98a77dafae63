//! ClickHouse: the rows that agents ship, and the queries that turn a job's rows into what the verdict rules need.

mod client;
mod joins;
mod relatives;
mod roster;
mod rows;
mod shipped;
mod state;
mod stored;
mod version1;

use std::collections::BTreeSet;
use std::time::Duration;

pub use client::{Client, ClientError, Server};
pub use roster::{NoteRow, Roster, StateRow, last_run, start_of_last};
pub use rows::{Batch, CallRow, Owner, Rows, TABLES};
pub use state::{Key, MemberState, Note, State};
use stored::{Stored, Window};

use crate::analysis::facts::Facts;
use crate::replay::identity::cohort::NoSuchJob;
use crate::timeline::{Job, Metadata, UnixNanos};

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Job(#[from] NoSuchJob),
}

/// The evidence on one job.
pub struct Fetched {
    pub name: String,
    pub meta: Metadata,
    pub facts: Facts,
}

/// The evidence on the `last` stretch of time in which the job made calls, and on what has happened since. Where several
/// jobs have that label, each has its own.
pub fn fetch(client: &Client, job: &str, last: Duration) -> Result<Vec<Fetched>, FleetError> {
    let Stored { name, states, unreadable } = stored::states(client, job)?;
    let mut states = last_run(states);
    let named: BTreeSet<_> = states.iter().map(|row| row.key).collect();
    relatives::add(client, &mut states)?;
    let notes = notes_of_unprobed(client, &states)?;
    let all = Roster::new(states, notes, UnixNanos::default());
    let jobs: Vec<_> = all.meta.evident_jobs().collect();
    let mut fetched = Vec::new();
    if jobs.len() <= 1 {
        // A job whose worlds have several labels has one name, whichever was asked for.
        let own_name = jobs.first().filter(|own| own.label != name.label).map_or(job, |own| &own.name).into();
        fetched.push(fetch_one(client, own_name, Window::of_labels(&all.states), all.states, last)?);
    } else {
        let has_pid = |own: &Job, pid| own.workers.iter().any(|&worker| all.meta[worker].pid == pid);
        let is_named = |own: &Job| all.states_of(own).iter().any(|row| named.contains(&row.key));
        for own in jobs.iter().filter(|own| is_named(own) && name.pid.is_none_or(|pid| has_pid(own, pid))) {
            let states = all.states_of(own);
            let window = Window::of_labels(&states).of_processes(&states);
            fetched.push(fetch_one(client, own.name.clone(), window, states, last)?);
        }
        if fetched.is_empty() {
            return Err(NoSuchJob { job: job.into(), known: jobs.iter().map(|own| own.name.clone()).collect() }.into());
        }
    }
    for own in &mut fetched {
        stored::warn_of_unreadable(&mut own.meta, unreadable, "processes");
    }
    Ok(fetched)
}

/// Only its looks show that a process with no probes is a rank.
fn notes_of_unprobed(client: &Client, states: &[StateRow]) -> Result<Vec<NoteRow>, FleetError> {
    let unprobed: Vec<_> = states.iter().filter(|row| row.state.observed.is_empty()).cloned().collect();
    let Some(first_seen) = unprobed.iter().map(|row| row.state.first_seen).min() else { return Ok(Vec::new()) };
    let window = Window::of_labels(&unprobed).of_processes(&unprobed).since(first_seen);
    Ok(stored::notes(client, &window, false)?.rows)
}

fn fetch_one(
    client: &Client,
    name: String,
    window: Window,
    mut states: Vec<StateRow>,
    last: Duration,
) -> Result<Fetched, ClientError> {
    let from = start_of_last(&states, last);
    states.retain(|row| row.time >= from || row.state.last_call.is_some());
    version1::upgrade(&mut states);
    let window = window.since(from);
    let notes = stored::notes(client, &window, states.iter().any(|row| !row.state.ships_facts))?;
    let mut roster = Roster::new(states, notes.rows, from);
    stored::warn_of_unreadable(&mut roster.meta, notes.unreadable, "notes");
    let mut facts = shipped::facts(client, &window, &mut roster)?;
    joins::add(client, &window, &mut roster, &mut facts)?;
    Ok(Fetched { name, meta: roster.meta, facts })
}
