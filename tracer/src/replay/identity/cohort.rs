//! An agent's history holds one job after another, and a job may be restarted. A verdict is about one run of one job.

use std::collections::{BTreeMap, BTreeSet};

use super::clues::claim;
use super::job_name::JobName;
use crate::os::parallel;
use crate::recording::{Decoder, Entry, ProcessRecord, Record};
use crate::replay::{Capture, ReplayError};
use crate::text::{one_line, some_of};
use crate::timeline::{HostClock, Job, Metadata, ProcessId, UnixNanos};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    All,
    /// Of an agent's history, the jobs that still run, or else the one that was active last. Other recordings are taken whole.
    Latest,
    /// The last run of this job, and what ran beside it: only a replay tells whether that is part of the job.
    Job(String),
    /// These, which an earlier load has found to be one job.
    Processes(BTreeSet<ProcessName>),
}

/// Names a process in every load of the same recordings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessName {
    host: String,
    pid: i64,
    started: u64,
}

impl Choice {
    pub fn only(meta: &Metadata, jobs: &[&Job]) -> Self {
        let name = |id: ProcessId| ProcessName {
            host: meta[meta[id].host].name.clone(),
            pid: meta[id].pid,
            started: meta[id].started,
        };
        Self::Processes(jobs.iter().flat_map(|job| meta.processes_of(job)).map(name).collect())
    }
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
    format!("These jobs are there: {}.", one_line(&some_of(known)))
}

/// When one process was there.
#[derive(Default)]
pub struct Life {
    pub host: String,
    pub record: ProcessRecord,
    pub first: Option<UnixNanos>,
    pub last_call: Option<UnixNanos>,
    pub exited: Option<UnixNanos>,
    /// Its host has a later capture.
    pub has_later_agent: bool,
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

    fn name(&self) -> ProcessName {
        ProcessName { host: self.host.clone(), pid: self.record.pid.into(), started: self.record.started }
    }

    /// A pid in the name picks a job among those that are left, which takes their replay.
    pub fn may_be_of(&self, job: &JobName) -> bool {
        job.has_label_of(&self.record.labels) && job.host.as_ref().is_none_or(|host| *host == self.host)
    }
}

/// By capture, and by its number there, each process that the choice may leave out.
pub struct Census(BTreeMap<u64, BTreeMap<u32, Life>>);

/// The processes that a verdict is not about.
pub struct Cohort {
    left_out: BTreeMap<u64, Vec<u32>>,
    /// The captures that have only such processes.
    pub foreign: BTreeSet<u64>,
    /// Their jobs' labels, where the user has not chosen a job.
    pub other_jobs: Vec<String>,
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
            Choice::Job(_) | Choice::Processes(_) => true,
        };
        let counted: Vec<_> = captures.iter().filter(is_counted).collect();
        let mut lives = parallel::try_map(&counted, |capture| lives_in(capture))?;
        for (capture, lives) in counted.iter().zip(&mut lives) {
            let has_later_agent = counted.iter().any(|other| other.follows(capture));
            for life in lives.values_mut() {
                life.has_later_agent = has_later_agent;
            }
        }
        Ok(Self(counted.iter().map(|capture| capture.id).zip(lives).collect()))
    }

    fn lives(&self) -> impl Iterator<Item = &Life> {
        self.0.values().flat_map(BTreeMap::values)
    }

    pub fn cohort(&self, choice: &Choice) -> Result<Cohort, NoSuchJob> {
        let jobs = match choice {
            Choice::Processes(names) => return Ok(self.keeping(|life| names.contains(&life.name()))),
            Choice::Job(text) => {
                let is_there = |name: &JobName| self.lives().any(|life| life.may_be_of(name));
                let name = JobName::readings(text).into_iter().find(is_there);
                vec![name.ok_or_else(|| NoSuchJob { job: text.clone(), known: self.labels_beside(&[]) })?]
            }
            Choice::All | Choice::Latest => self.latest_jobs(),
        };
        let restarts: Vec<_> =
            jobs.iter().map(|job| restart(self.lives().filter(|life| life.may_be_of(job)))).collect();
        let is_chosen = |life: &Life| {
            jobs.iter().zip(&restarts).any(|(job, &restart)| life.may_be_of(job) && !life.ended_before(restart))
        };
        let beside = if let Choice::Job(_) = choice { self.beside(&jobs[0], is_chosen) } else { BTreeSet::new() };
        let mut cohort = self.keeping(|life| is_chosen(life) || beside.contains(&life.name()));
        if *choice == Choice::Latest {
            cohort.other_jobs = self.labels_beside(&jobs);
        }
        Ok(cohort)
    }

    /// The last run of each other label, if it was there while the chosen ones were.
    fn beside(&self, job: &JobName, is_chosen: impl Fn(&Life) -> bool) -> BTreeSet<ProcessName> {
        let chosen = || self.lives().filter(|life| is_chosen(life));
        let from = chosen().filter_map(|life| life.first).min();
        let until = chosen().map(|life| life.exited.unwrap_or(UnixNanos(i64::MAX))).max();
        let mut by_label: BTreeMap<_, Vec<&Life>> = BTreeMap::new();
        for life in self.lives().filter(|life| life.first <= until && !job.has_label_of(&life.record.labels)) {
            by_label.entry(life.job()).or_default().push(life);
        }
        let mut names = BTreeSet::new();
        for lives in by_label.into_values() {
            let began = restart(lives.iter().copied()).max(from);
            names.extend(lives.into_iter().filter(|life| !life.ended_before(began)).map(Life::name));
        }
        names
    }

    fn latest_jobs(&self) -> Vec<JobName> {
        // Nothing says how a process ended while no agent was there.
        let is_running = |life: &&Life| life.exited.is_none() && !life.has_later_agent;
        let is_rank = |life: &&Life| life.last_call.is_some() || life.first.is_some() && claim(&life.record).is_some();
        let mut labels: BTreeSet<_> = self.lives().filter(is_running).filter(is_rank).map(Life::job).collect();
        if labels.is_empty() {
            labels.extend(self.lives().max_by_key(|life| (life.last_call, life.first)).map(Life::job));
        }
        let name =
            |label: Option<&String>| JobName { label: label.cloned().unwrap_or_default(), pid: None, host: None };
        labels.into_iter().map(name).collect()
    }

    fn labels_beside(&self, jobs: &[JobName]) -> Vec<String> {
        let labels: BTreeSet<_> = self.lives().filter_map(Life::job).collect();
        labels.into_iter().filter(|label| jobs.iter().all(|job| job.label != **label)).cloned().collect()
    }

    fn keeping(&self, is_kept: impl Fn(&Life) -> bool) -> Cohort {
        let mut cohort = Cohort { left_out: BTreeMap::new(), foreign: BTreeSet::new(), other_jobs: Vec::new() };
        for (&capture, lives) in &self.0 {
            if !lives.is_empty() && !lives.values().any(&is_kept) {
                cohort.foreign.insert(capture);
            }
            let left_out = lives.iter().filter(|(_, life)| !is_kept(life));
            cohort.left_out.insert(capture, left_out.map(|(&process, _)| process).collect());
        }
        cohort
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
                    life.host = capture.host.as_ref().map(|host| host.name.clone()).unwrap_or_default();
                    life.record = record.after(&life.record);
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
        let first = Some(UnixNanos(first));
        Life { record, first, last_call: first, exited: exited.map(UnixNanos), ..Life::default() }
    }

    #[test]
    fn a_restart_leaves_out_the_run_before_and_a_crash_alone_leaves_out_no_one() {
        let lives = [life(0, 0, Some(11)), life(1, 0, Some(10)), life(0, 20, None), life(1, 21, Some(30))];
        let gone = |lives: &[Life]| lives.iter().map(|it| it.ended_before(restart(lives.iter()))).collect::<Vec<_>>();
        assert_eq!(gone(&lives), [true, true, false, false]);
        assert_eq!(gone(&lives[2..]), [false, false]);
    }
}
