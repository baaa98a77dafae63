//! Keeps the host's jobs apart, and judges each as it runs.

mod memory;
mod stalls;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use memory::{Memory, WINDOW};
use stalls::{Occasion, Progress, Stalls};
pub use verdict::{RankConduct, Verdict};

use super::harvest::Harvest;
use crate::analysis::facts::meetings::Lateness;
use crate::analysis::rules::{Cause, Kind};
use crate::analysis::standstill::Conduct;
use crate::fleet::{self, Key, Roster};
use crate::report::Finding;
use crate::report::text::{self, Detail};
use crate::text::one_line;
use crate::timeline::{self, Metadata, UnixNanos};

const JUDGE_EVERY: Duration = Duration::from_secs(10);
/// A job that has ended keeps its verdict for this long, so that a scrape gets it.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Judge {
    pub host: String,
    processes: BTreeMap<Key, Memory>,
    /// By name.
    pub jobs: BTreeMap<String, Job>,
    ranks: HashMap<Key, u32>,
    worlds: HashMap<Key, String>,
    /// The processes that have been looked at to find out who they are.
    identified: HashSet<Key>,
    /// Since each process's last harvest.
    lateness: HashMap<Key, Lateness>,
    /// Lines for the log.
    pub news: Vec<String>,
}

#[derive(Default)]
pub struct Job {
    /// Its name in the metrics, which is the same on all its hosts unless another job here has it too.
    pub label: String,
    pub verdict: Verdict,
    /// It has a label or a rank.
    pub is_evident: bool,
    keys: Vec<Key>,
    progress: Progress,
    stalls: Stalls,
    judged: UnixNanos,
    /// Its calls do not tell who is who, and none of these has been looked at to find out.
    unclear: Vec<Key>,
    is_being_looked_at: bool,
    needs_verdict: bool,
    /// The log has told of its present stall.
    is_stall_told: bool,
}

impl Job {
    /// For a job that has just been looked at, since no call had been seen for too long.
    fn has_stalled(&self) -> bool {
        let has_still_rank = self.verdict.conduct.iter().any(|rank| rank.conduct != Conduct::Working);
        if self.progress.may_have_missed_calls {
            return has_still_rank || self.verdict.findings.iter().any(|finding| is_standstill(finding.kind));
        }
        self.progress.has_called || has_still_rank || !self.verdict.findings.is_empty()
    }
}

/// A job that is to be looked at.
pub struct Due {
    pub pids: Vec<u32>,
    /// Otherwise it is looked at only to find out who is who.
    pub has_stalled: bool,
}

/// What the judge knows of a process that its own harvest cannot.
pub struct Placing {
    pub job_label: Option<String>,
    pub rank: Option<u32>,
    pub world: Option<String>,
    pub lateness: Lateness,
}

/// What makes a finding the same from one verdict to the next.
#[derive(PartialEq)]
struct Gist {
    kind: Kind,
    cause: Cause,
    pids: Vec<i64>,
}

impl Judge {
    pub fn see(&mut self, harvests: &[Harvest], now: UnixNanos) {
        let mut has_changed = false;
        for harvest in harvests {
            self.host.clone_from(&harvest.state.host.name);
            let key = harvest.owner.process;
            has_changed |= !self.processes.contains_key(&key);
            has_changed |= self.processes.entry(key).or_insert_with(|| Memory::new(harvest)).add(harvest);
        }
        if has_changed {
            self.sort_into_jobs();
        }
        for ended in
            harvests.iter().filter(|harvest| harvest.state.exited.is_some() && harvest.state.last_call.is_some())
        {
            for job in self.jobs.values_mut().filter(|job| job.keys.contains(&ended.owner.process)) {
                job.needs_verdict = true;
            }
        }
        self.forget_ended(now);
        for name in self.jobs.keys().cloned().collect::<Vec<_>>() {
            self.judge_if_due(&name, now);
        }
    }

    pub fn place(&mut self, harvest: &Harvest) -> Placing {
        let key = harvest.owner.process;
        Placing {
            job_label: self.jobs.values().find(|job| job.keys.contains(&key)).map(|job| job.label.clone()),
            rank: self.ranks.get(&key).copied().or(harvest.rank),
            world: self.worlds.get(&key).cloned(),
            lateness: self.lateness.remove(&key).unwrap_or_default(),
        }
    }

    /// `is_launcher` tells by its pids a job that is only what has started another.
    pub fn next_stalled(&mut self, after: Duration, is_launcher: impl Fn(&[u32]) -> bool) -> Option<Due> {
        for job in self.jobs.values_mut() {
            let Some(occasion) = job.stalls.occasion(job.progress, after) else { continue };
            let pids: Vec<_> = job.keys.iter().map(|key| self.processes[key].row.state.process.pid).collect();
            if occasion == Occasion::SameStall && !job.is_evident || !job.progress.has_called && is_launcher(&pids) {
                continue;
            }
            job.stalls.note_look(job.progress, occasion, after);
            job.is_being_looked_at = true;
            job.is_stall_told &= occasion == Occasion::SameStall;
            return Some(Due { pids, has_stalled: true });
        }
        None
    }

    /// The agent's probes do not read the names of NCCL's groups, nor any group's store. Each process is looked at for
    /// those only once.
    pub fn next_unclear(&mut self) -> Option<Due> {
        let job = self.jobs.values_mut().find(|job| !job.unclear.is_empty())?;
        self.identified.extend(std::mem::take(&mut job.unclear));
        job.is_being_looked_at = true;
        let pids = job.keys.iter().map(|key| self.processes[key].row.state.process.pid).collect();
        Some(Due { pids, has_stalled: false })
    }

    /// The looks come with the next harvest.
    pub fn note_looks_done(&mut self) {
        for job in self.jobs.values_mut().filter(|job| job.is_being_looked_at) {
            job.is_being_looked_at = false;
            job.needs_verdict = true;
        }
    }

    /// The job of one of these processes, the first time that it is known to have stalled. A mere process that has loaded
    /// a library has not.
    pub fn take_stalled_job(&mut self, pids: &[u32]) -> Option<String> {
        let has_pid = |key: &Key| pids.contains(&self.processes[key].row.state.process.pid);
        let (name, job) = self.jobs.iter_mut().find(|(_, job)| job.keys.iter().any(has_pid) && job.has_stalled())?;
        let was_told = std::mem::replace(&mut job.is_stall_told, true);
        (!was_told).then(|| name.clone())
    }

    /// One that has ended may be why its job is hung, so it stays until the job has moved on or ended too.
    fn forget_ended(&mut self, now: UnixNanos) {
        let mut needed = Vec::new();
        for job in self.jobs.values() {
            let processes: Vec<_> = job.keys.iter().map(|key| &self.processes[key]).collect();
            let Progress { now: heard, moved, .. } = Progress::of(&processes);
            let is_over = moved.is_none() && Duration::from_nanos(now.since(heard)) > LINGER;
            let matters = |process: &&&Memory| {
                let is_recent = Duration::from_nanos(moved.unwrap_or(heard).since(process.row.time)) <= WINDOW;
                is_recent
                    && (process.row.state.last_call.is_some()
                        || !process.row.state.process.is_copy
                        || process.has_looks())
            };
            needed.extend(processes.iter().filter(matters).filter(|_| !is_over).map(|process| process.row.key));
        }
        let count = self.processes.len();
        self.processes.retain(|key, process| !process.has_ended || needed.contains(key));
        if self.processes.len() < count {
            self.sort_into_jobs();
        }
    }

    fn sort_into_jobs(&mut self) {
        let states = self.processes.values().map(|process| process.row.clone()).collect();
        let notes = self.processes.values().flat_map(|process| process.notes(UnixNanos::default())).cloned().collect();
        let roster = Roster::new(states, notes, UnixNanos::default());
        let meta = &roster.meta;
        self.ranks = roster.processes.iter().filter_map(|(&key, &id)| Some((key, meta[id].rank?))).collect();
        self.worlds = roster.processes.iter().filter_map(|(&key, &id)| Some((key, meta[id].world.clone()?))).collect();
        self.identified.retain(|key| self.processes.contains_key(key));
        self.lateness.retain(|key, _| self.processes.contains_key(key));

        let mut before = std::mem::take(&mut self.jobs);
        for found in &meta.jobs {
            let keys: Vec<_> = fleet::last_run(roster.states_of(found)).iter().map(|row| row.key).collect();
            // A job's name changes when another comes that has its label.
            let old_name = before
                .iter()
                .find(|(_, job)| job.keys.iter().any(|key| keys.contains(key)))
                .map(|(name, _)| name.clone());
            let mut job = old_name.and_then(|name| before.remove(&name)).unwrap_or_default();
            let has_namesake = meta.evident_jobs().any(|other| other.label == found.label && other.name != found.name);
            job.label = if has_namesake { found.name.clone() } else { found.label.clone() };
            job.is_evident = found.is_evident;
            let is_new =
                |key: &Key| !self.identified.contains(key) && !self.processes[key].row.state.members.is_empty();
            job.unclear =
                if is_unclear(meta, found) { keys.iter().copied().filter(is_new).collect() } else { Vec::new() };
            job.keys = keys;
            self.jobs.insert(found.name.clone(), job);
        }
    }

    fn judge_if_due(&mut self, name: &str, now: UnixNanos) {
        let Some(job) = self.jobs.get_mut(name) else { return };
        let processes: Vec<_> = job.keys.iter().map(|key| &self.processes[key]).collect();
        job.progress = Progress::of(&processes);
        let stands_still = job.stalls.stands_still(job.progress);
        let has_moved_on = !stands_still && job.verdict.is_of_standstill();
        let is_at_work = job.progress.has_called || job.is_evident && stands_still;
        let is_due = is_at_work && Duration::from_nanos(now.since(job.judged)) >= JUDGE_EVERY
            || processes.iter().any(|process| process.is_filling_up());
        if job.is_being_looked_at || !(is_due || has_moved_on || job.needs_verdict) {
            return;
        }
        job.judged = now;
        job.needs_verdict = false;
        let (mut verdict, lateness) = match verdict::of(&processes) {
            Ok(judged) => judged,
            Err(error) => {
                return self.news.push(format!("warning: job `{}` cannot be judged: {error}", one_line(name)));
            }
        };
        // A pause shorter than `stall_after` is no hang, and neither is a job that has been ended.
        if !stands_still {
            verdict.findings.retain(|finding| !is_standstill(finding.kind));
            verdict.conduct.clear();
        }
        self.news.extend(changes(name, &job.verdict, &verdict));
        job.verdict = verdict;
        for (key, own) in lateness {
            self.lateness.entry(key).or_default().add(&own);
        }
        for key in &job.keys {
            self.processes.get_mut(key).expect("a job has only processes that are remembered").note_as_compared();
        }
    }
}

/// Whether its calls leave the rank or the world of a process in doubt.
fn is_unclear(meta: &Metadata, job: &timeline::Job) -> bool {
    let active: BTreeSet<_> = meta.members.iter().map(|member| member.process).collect();
    let workers = job.workers.iter().filter(|id| active.contains(id)).map(|&id| &meta[id]);
    let workers: Vec<_> = workers.filter(|process| process.exited.is_none()).collect();
    let places: BTreeSet<_> = workers.iter().filter_map(|it| Some((&it.world, it.rank?))).collect();
    let worlds: BTreeSet<_> = workers.iter().map(|it| &it.world).collect();
    let sorts_of_work: BTreeSet<_> = workers.iter().map(|it| it.sort_of_work()).collect();
    let has_each_own_rank = !job.has_rivals && places.len() == workers.len();
    let has_world_of_unknown_size = workers.iter().any(|it| it.world.is_some() && it.world_size.is_none());
    !has_each_own_rank || has_world_of_unknown_size || sorts_of_work.len() > worlds.len()
}

fn is_standstill(kind: Kind) -> bool {
    matches!(kind, Kind::Hang | Kind::QueueStall)
}

impl Verdict {
    fn is_of_standstill(&self) -> bool {
        !self.conduct.is_empty() || self.findings.iter().any(|finding| is_standstill(finding.kind))
    }
}

/// For the log.
fn changes(job: &str, before: &Verdict, now: &Verdict) -> Vec<String> {
    let job = one_line(job);
    let gist = |finding: &Finding| Gist {
        kind: finding.kind,
        cause: finding.cause,
        pids: finding.culprits.iter().map(|culprit| culprit.pid).collect(),
    };
    if now.findings.is_empty() && !before.findings.is_empty() {
        return vec![format!("Verdict on job `{job}`: no finding any more")];
    }
    let new = now.findings.iter().filter(|finding| before.findings.iter().all(|known| gist(known) != gist(finding)));
    new.map(|finding| format!("Verdict on job `{job}`: {}", text::finding(finding, Detail::Brief))).collect()
}
