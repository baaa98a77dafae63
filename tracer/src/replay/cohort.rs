//! An agent's history holds one job after another, and a job may be restarted. A verdict is about one run of one job.

use std::collections::{BTreeMap, BTreeSet};

use super::ranks::claim;
use crate::recording::{Decoder, Entry, Frame, ProcessRecord, Record};
use crate::timeline::{HostClock, UnixNanos};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    All,
    /// Of an agent's history, the job that was active last. Other recordings are taken whole.
    Latest,
    /// The last run of this job.
    Job(String),
}

#[derive(Debug, thiserror::Error)]
#[error("there is no process of job `{job}`\n  {}", if known.is_empty() { "No process has a job's name.".into() } else { format!("These jobs are there: {}.", crate::units::one_line(&known.join(", "))) })]
pub struct NoSuchJob {
    pub job: String,
    pub known: Vec<String>,
}

/// When one process was there.
#[derive(Default)]
pub struct Life {
    pub record: ProcessRecord,
    pub first: Option<UnixNanos>,
    pub last_call: Option<UnixNanos>,
    pub exited: Option<UnixNanos>,
}

/// When the last run of a job began: the latest moment at which a rank came after its namesake had gone.
pub fn restart<'a>(lives: impl Iterator<Item = &'a Life>) -> Option<UnixNanos> {
    let mut ranks: BTreeMap<_, Vec<&Life>> = BTreeMap::new();
    lives
        .filter(|life| life.last_call.is_some())
        .for_each(|life| ranks.entry(claim(&life.record)).or_default().push(life));
    let restarts = ranks.into_values().filter_map(|namesakes| {
        let (gone, came) =
            (namesakes.iter().filter_map(|it| it.exited).min()?, namesakes.iter().filter_map(|it| it.first).max()?);
        (gone <= came).then_some(came)
    });
    restarts.max()
}

impl Life {
    pub fn ended_before(&self, restart: Option<UnixNanos>) -> bool {
        self.exited.is_some() && self.exited <= restart
    }

    fn job(&self) -> Option<&String> {
        self.record.labels.get("job")
    }
}

/// A capture, and a number within it.
type Key = (u64, u32);

/// A first pass over the recordings.
#[derive(Default)]
pub struct Census {
    lives: BTreeMap<Key, Life>,
    /// By attachment, its process.
    owners: foldhash::HashMap<Key, Key>,
    clocks: BTreeMap<u64, HostClock>,
}

impl Census {
    /// Says whether the rest of the file is of use.
    pub fn see(&mut self, frame: &Frame, choice: &Choice) -> bool {
        let (mut decoder, key) = (Decoder::new(&frame.content), |id| (frame.capture, id));
        let clock = self.clocks.entry(frame.capture).or_default();
        while let Some(entry) = decoder.next_entry() {
            match entry {
                Entry::Record(Record::Host(host)) if !host.rolling && *choice == Choice::Latest => return false,
                Entry::Record(Record::Host(host)) => clock.add(host.clock),
                Entry::Record(Record::Process(record)) => {
                    let life = self.lives.entry(key(record.id)).or_default();
                    life.record = record;
                }
                Entry::Record(Record::Attach { id, process, .. }) => _ = self.owners.insert(key(id), key(process)),
                Entry::Record(Record::Exit { process, time }) => {
                    self.lives.get_mut(&key(process)).into_iter().for_each(|life| life.exited = Some(clock.unix(time)));
                }
                Entry::Record(Record::On { attachment, time }) => {
                    let life = self.owners.get(&key(attachment)).and_then(|process| self.lives.get_mut(process));
                    life.into_iter().for_each(|life| _ = life.first.get_or_insert(clock.unix(time)));
                }
                Entry::Hit(hit) => {
                    let life = self.owners.get(&key(hit.attachment)).and_then(|process| self.lives.get_mut(process));
                    life.into_iter().for_each(|life| life.last_call = Some(clock.unix(hit.time)));
                }
                _ => {}
            }
        }
        true
    }

    /// The processes to pass over, and a note for the user if that leaves out other jobs.
    pub fn left_out(&self, choice: &Choice) -> Result<(BTreeSet<Key>, Option<String>), NoSuchJob> {
        const MAX_NAMED: usize = 12;
        let jobs: BTreeSet<_> = self.lives.values().filter_map(Life::job).collect();
        let others = |job: Option<&String>| {
            jobs.iter().filter(|&&it| Some(it) != job).take(MAX_NAMED).map(|&it| it.clone()).collect::<Vec<_>>()
        };
        let job = match choice {
            Choice::Job(job) if !jobs.contains(job) => return Err(NoSuchJob { job: job.clone(), known: others(None) }),
            Choice::Job(job) => Some(job),
            _ => self
                .lives
                .values()
                .max_by_key(|life| (life.exited.is_none() && life.last_call.is_some(), life.last_call, life.first))
                .and_then(Life::job),
        };
        let restart = restart(self.lives.values().filter(|life| life.job() == job));
        let left_out = self.lives.iter().filter(|(_, life)| life.job() != job || life.ended_before(restart));
        let note = (*choice == Choice::Latest && !others(job).is_empty()).then(|| {
            let name = job.map_or("the processes with no job's name".into(), |job| format!("job {job}"));
            format!("this is about {name}; --job chooses among the others: {}", others(job).join(", "))
        });
        Ok((left_out.map(|(&key, _)| key).collect(), note))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn life(rank: u32, first: i64, exited: Option<i64>) -> Life {
        let record = ProcessRecord { environment: [("RANK".into(), rank.to_string())].into(), ..Default::default() };
        Life { record, first: Some(UnixNanos(first)), last_call: Some(UnixNanos(first)), exited: exited.map(UnixNanos) }
    }

    #[test]
    fn a_restart_leaves_out_the_run_before_and_a_crash_alone_leaves_out_no_one() {
        let lives = [life(0, 0, Some(11)), life(1, 0, Some(10)), life(0, 20, None), life(1, 21, Some(30))];
        let gone = |lives: &[Life]| lives.iter().map(|it| it.ended_before(restart(lives.iter()))).collect::<Vec<_>>();
        assert_eq!(gone(&lives), [true, true, false, false]);
        assert_eq!(gone(&lives[2..]), [false, false]);
    }
}
