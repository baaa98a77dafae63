//! An agent's history holds one job after another, and a job may be restarted. A verdict is about one run of one job.

use std::collections::{BTreeMap, BTreeSet};

use super::ranks::claim;
use crate::os::parallel;
use crate::recording::{Decoder, Entry, ProcessRecord, Record};
use crate::replay::{Capture, ReplayError};
use crate::text::one_line;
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
#[error("there is no process of job `{job}`\n  {}", list_jobs(known))]
pub struct NoSuchJob {
    pub job: String,
    pub known: Vec<String>,
}

fn list_jobs(known: &[String]) -> String {
    if known.is_empty() {
        return "No process has a job's name.".into();
    }
    format!("These jobs are there: {}.", one_line(&known.join(", ")))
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
    for life in lives.filter(|life| life.last_call.is_some()) {
        ranks.entry(claim(&life.record)).or_default().push(life);
    }
    let restarts = ranks.into_values().filter_map(|namesakes| {
        let gone = namesakes.iter().filter_map(|life| life.exited).min()?;
        let came = namesakes.iter().filter_map(|life| life.first).max()?;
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

/// By capture, and by its number there, each process that the choice may leave out.
pub struct Census(BTreeMap<u64, BTreeMap<u32, Life>>);

/// The processes that a verdict is not about.
pub struct Cohort {
    left_out: BTreeMap<u64, Vec<u32>>,
    /// For the user, if that leaves out other jobs.
    pub note: Option<String>,
}

impl Cohort {
    pub fn left_out_of(&self, capture: u64) -> Vec<u32> {
        self.left_out.get(&capture).cloned().unwrap_or_default()
    }
}

impl Census {
    /// A first pass over the recordings.
    pub fn take(captures: &[Capture], choice: &Choice) -> Result<Self, ReplayError> {
        let is_counted = |capture: &&Capture| match choice {
            Choice::All => false,
            Choice::Latest => capture.is_rolling(),
            Choice::Job(_) => true,
        };
        let counted: Vec<_> = captures.iter().filter(is_counted).collect();
        let lives = parallel::try_map(&counted, |capture| lives_in(capture))?;
        Ok(Self(counted.iter().map(|capture| capture.id).zip(lives).collect()))
    }

    fn lives(&self) -> impl Iterator<Item = &Life> {
        self.0.values().flat_map(BTreeMap::values)
    }

    pub fn cohort(&self, choice: &Choice) -> Result<Cohort, NoSuchJob> {
        const MAX_NAMED: usize = 12;
        let jobs: BTreeSet<_> = self.lives().filter_map(Life::job).collect();
        let others = |job: Option<&String>| -> Vec<String> {
            jobs.iter().filter(|&&other| Some(other) != job).take(MAX_NAMED).map(|&other| other.clone()).collect()
        };
        let activity = |life: &&Life| (life.exited.is_none() && life.last_call.is_some(), life.last_call, life.first);
        let job = match choice {
            Choice::Job(job) if !jobs.contains(job) => return Err(NoSuchJob { job: job.clone(), known: others(None) }),
            Choice::Job(job) => Some(job),
            _ => self.lives().max_by_key(activity).and_then(Life::job),
        };
        let restart = restart(self.lives().filter(|life| life.job() == job));
        let mut cohort = Cohort { left_out: BTreeMap::new(), note: None };
        for (&capture, lives) in &self.0 {
            let left_out = lives.iter().filter(|(_, life)| life.job() != job || life.ended_before(restart));
            cohort.left_out.insert(capture, left_out.map(|(&process, _)| process).collect());
        }
        if *choice == Choice::Latest && !others(job).is_empty() {
            let name = job.map_or("the processes with no job's name".into(), |job| format!("job {job}"));
            cohort.note =
                Some(format!("this is about {name}; --job chooses among the others: {}", others(job).join(", ")));
        }
        Ok(cohort)
    }
}

fn lives_in(capture: &Capture) -> Result<BTreeMap<u32, Life>, ReplayError> {
    let mut lives: BTreeMap<u32, Life> = BTreeMap::new();
    // By attachment, its process.
    let mut owners = foldhash::HashMap::default();
    let mut clock = HostClock::default();
    for frame in capture.contents() {
        let (_, content) = frame?;
        let mut decoder = Decoder::new(&content);
        while let Some(entry) = decoder.next_entry() {
            match entry {
                Entry::Record(Record::Host(host)) => clock.add(host.clock),
                Entry::Record(Record::Process(record)) => {
                    let life = lives.entry(record.id).or_default();
                    life.record = record;
                }
                Entry::Record(Record::Attach { id, process, .. }) => _ = owners.insert(id, process),
                Entry::Record(Record::Exit { process, time, .. }) => {
                    if let Some(life) = lives.get_mut(&process) {
                        life.exited = Some(clock.unix(time));
                    }
                }
                Entry::Record(Record::On { attachment, time }) => {
                    if let Some(life) = owners.get(&attachment).and_then(|process| lives.get_mut(process)) {
                        life.first.get_or_insert(clock.unix(time));
                    }
                }
                Entry::Hit(hit) => {
                    if let Some(life) = owners.get(&hit.attachment).and_then(|process| lives.get_mut(process)) {
                        life.last_call = Some(clock.unix(hit.time));
                    }
                }
                _ => {}
            }
        }
    }
    Ok(lives)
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
