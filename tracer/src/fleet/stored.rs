//! Reads the states and the notes of a job's processes, all of them, in answers of a bounded size.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;

use serde::de::DeserializeOwned;

use super::FleetError;
use super::client::{Client, ClientError, literal};
use super::roster::{NoteRow, StateRow};
use super::state::{Key, State};
use crate::replay::identity::cohort::NoSuchJob;
use crate::replay::identity::job_name::JobName;
use crate::timeline::{Metadata, UnixNanos};

/// Of one answer, so that a long window of a large job takes no more memory than a short one.
const SLICE_BYTES: u64 = 16 << 20;
/// A verdict rests on a process's last looks, and the earlier ones are of stalls that it has got over.
const LAST_LOOKS: usize = 4;

/// A condition that chooses one job and a stretch of time, in any table.
pub struct Window(String);

impl Window {
    /// The rows under the labels of these processes.
    pub fn of_labels(states: &[StateRow]) -> Self {
        let labels: BTreeSet<_> = states.iter().map(|row| literal(&row.label)).collect();
        Self(format!("job IN ({})", Vec::from_iter(labels).join(",")))
    }

    pub fn of_processes(self, states: &[StateRow]) -> Self {
        let keys: Vec<_> = states.iter().map(|row| row.key.to_string()).collect();
        Self(format!("{self} AND process IN ({})", keys.join(",")))
    }

    pub fn since(self, from: UnixNanos) -> Self {
        // The minute is in the key of most tables, so that a query reads its window alone.
        let minute = from.0 / 60_000_000_000 * 60;
        Self(format!("{self} AND minute >= toDateTime({minute}) AND time >= {}", from.0))
    }
}

impl fmt::Display for Window {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&self.0)
    }
}

pub struct Stored {
    /// Its label is the one that the rows have.
    pub name: JobName,
    pub states: Vec<StateRow>,
    pub unreadable: usize,
}

pub fn states(client: &Client, job: &str) -> Result<Stored, FleetError> {
    for name in JobName::readings(job) {
        let stored = states_of(client, name)?;
        if !stored.states.is_empty() {
            return Ok(stored);
        }
    }
    // The rows of an array's task have the id that Slurm gave that task alone.
    let task = literal(&format!("\"slurm_array_task\":\"{job}\""));
    let sql = format!("SELECT job FROM processes WHERE position(state, {task}) > 0 ORDER BY time DESC LIMIT 1");
    if job.contains('_')
        && let Some(label) = client.select(&sql)?.rows(|row| row.text())?.pop()
    {
        return Ok(states_of(client, JobName { label, pid: None, host: None })?);
    }
    let known =
        client.select("SELECT job FROM processes GROUP BY job ORDER BY max(time) DESC")?.rows(|row| row.text())?;
    Err(NoSuchJob { job: job.into(), known }.into())
}

pub fn states_of(client: &Client, name: JobName) -> Result<Stored, ClientError> {
    let mut sql = format!("SELECT process, time, state FROM processes FINAL WHERE job = {}", literal(&name.label));
    if let Some(host) = &name.host {
        sql += &format!(" AND host = {}", literal(host));
    }
    let mut states = Vec::new();
    let add = |key, time, state: State| states.push(StateRow { label: name.label.clone(), key, time, state });
    let unreadable = each_value(client, &sql, add)?;
    // A server may be set not to merge across days.
    states.sort_by_key(|row| (row.key, Reverse(row.time)));
    states.dedup_by_key(|row| row.key);
    states.sort_by_cached_key(|row| (row.state.host.name.clone(), row.state.process.pid, row.time));
    Ok(Stored { name, states, unreadable })
}

pub struct Notes {
    /// Oldest first.
    pub rows: Vec<NoteRow>,
    pub unreadable: usize,
}

/// Failures and queues are among the facts too, so their notes are of use only from agents that ship no facts.
pub fn notes(client: &Client, window: &Window, has_old_agents: bool) -> Result<Notes, ClientError> {
    let mut rows = Vec::new();
    let mut take = |key, time, note| rows.push(NoteRow { key, time, note });
    let kinds = if has_old_agents { "'gap', 'failure', 'queue'" } else { "'gap'" };
    let mut unreadable = each_note(client, window, kinds, "ORDER BY time", &mut take)?;
    unreadable +=
        each_note(client, window, "'snapshot'", &format!("ORDER BY time DESC LIMIT {LAST_LOOKS} BY process"), take)?;
    rows.sort_by_key(|row| row.time);
    Ok(Notes { rows, unreadable })
}

/// All the notes of one process are in one answer, which `order` sorts. Returns how many could not be read.
pub fn each_note<T: DeserializeOwned>(
    client: &Client,
    window: &Window,
    kinds: &str,
    order: &str,
    mut take: impl FnMut(Key, UnixNanos, T),
) -> Result<usize, ClientError> {
    let rows = format!("notes FINAL WHERE {window} AND kind IN ({kinds})");
    let sizes = client.select(&format!("SELECT sum(length(note)) FROM {rows}"))?.rows(|row| row.number())?;
    let slices = sizes.iter().sum::<u64>().div_ceil(SLICE_BYTES);
    let mut unreadable = 0;
    for slice in 0..slices {
        let sql = format!("SELECT process, time, note FROM {rows} AND process % {slices} = {slice} {order}");
        unreadable += each_value(client, &sql, &mut take)?;
    }
    Ok(unreadable)
}

/// The columns are a process, a time and JSON. Returns how many rows could not be read.
fn each_value<T: DeserializeOwned>(
    client: &Client,
    sql: &str,
    mut take: impl FnMut(Key, UnixNanos, T),
) -> Result<usize, ClientError> {
    let mut unreadable = 0;
    client.select(sql)?.each(|row| {
        let key = row.number()?;
        let time = row.time()?;
        match serde_json::from_str(&row.text()?) {
            Ok(value) => take(key, time, value),
            Err(_) => unreadable += 1,
        }
        Some(())
    })?;
    Ok(unreadable)
}

pub fn warn_of_unreadable(meta: &mut Metadata, count: usize, table: &str) {
    if count > 0 {
        meta.warn(format!("{count} rows of `{table}` cannot be read, and are left out; a newer tracer may read them"));
    }
}
