//! The jobs of this host, found by reading its processes. No probe is placed.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::catalog::Catalog;
use super::describe;
use super::looks::Looks;
use super::survey::{Survey, Surveyor};
use crate::libraries::Wanted;
use crate::recording::Record;
use crate::replay::identity::{Merge, job_name};
use crate::target::family::Family;
use crate::target::process::{Process, ProcessError};
use crate::target::selection::{SelectionError, Selector};
use crate::timeline::snapshot::Snapshot;
use crate::timeline::{HostId, Job, Metadata, ProcessId, UnixNanos};

/// Each process that is being read takes a descriptor.
const AT_ONCE: usize = 256;

/// What `tracer jobs --json` prints of a job. Programs read these keys.
#[derive(Serialize)]
pub struct ListedJob {
    pub job: String,
    /// The nearest process above all its ranks on this host.
    pub launcher: Option<u32>,
    pub ranks: Vec<ListedRank>,
    /// How many ranks it has on all hosts.
    pub size: Option<u32>,
    pub program: String,
    pub libraries: BTreeSet<String>,
    /// These and their descendants are the job.
    #[serde(skip)]
    roots: Vec<u32>,
}

#[derive(Serialize)]
pub struct ListedRank {
    /// `None` where nothing tells its number.
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip)]
    pub world: Option<String>,
    pub pid: u32,
}

pub struct HostJobs {
    pub jobs: Vec<ListedJob>,
    /// How many processes the tracer may not read.
    pub denied: usize,
    meta: Metadata,
}

/// What is known of a process without a look at it.
struct Found {
    libraries: BTreeSet<String>,
    is_stuck: bool,
}

struct Search {
    family: Family,
    merge: Merge,
    host: HostId,
    found: BTreeMap<ProcessId, Found>,
    /// Those that have a library.
    to_look_at: Vec<(u32, Arc<Process>)>,
    denied: usize,
}

impl HostJobs {
    /// Among the processes of the selector, or else among all.
    pub fn find(selector: Option<&Selector>) -> Result<Self, SelectionError> {
        let mut merge = Merge::default();
        let mut search = Search {
            family: Family::now(),
            host: merge.host(&describe::host()),
            merge,
            found: BTreeMap::new(),
            to_look_at: Vec::new(),
            denied: 0,
        };
        let pids = match selector {
            Some(selector) => selector.resolve(&search.family)?.iter().map(|process| process.pid).collect(),
            None => search.family.pids(),
        };
        search.survey(&pids)?;
        search.look();
        search.merge.conclude();
        let meta = &search.merge.builder.meta;
        let jobs = meta.jobs.iter().map(|job| search.list(job)).filter(|job| !job.libraries.is_empty()).collect();
        Ok(Self { jobs, denied: search.denied, meta: search.merge.builder.meta })
    }

    pub fn called(&self, name: &str) -> Vec<&ListedJob> {
        let called = job_name::called(&self.meta, name);
        self.jobs.iter().filter(|listed| called.iter().any(|job| job.name == listed.job)).collect()
    }
}

pub fn selector(jobs: &[&ListedJob]) -> Selector {
    Selector::Trees(jobs.iter().flat_map(|job| job.roots.iter().copied()).collect())
}

impl Search {
    fn survey(&mut self, pids: &[u32]) -> Result<(), ProcessError> {
        let mut surveyor = Surveyor::new(Catalog::new(Wanted { lean: true, ..Wanted::by_default() }));
        for pids in pids.chunks(AT_ONCE) {
            let mut processes = Vec::new();
            for &pid in pids {
                match Process::open(pid) {
                    Ok(process) => processes.push(Arc::new(process)),
                    Err(error @ ProcessError::ForeignProc) => return Err(error),
                    Err(ProcessError::Denied(_)) => self.denied += 1,
                    Err(_) => {}
                }
            }
            let Ok(surveys) = surveyor.all(&processes, || {
                std::thread::sleep(Duration::from_micros(200));
                Ok::<_, Infallible>(())
            });
            for survey in surveys {
                self.add(survey);
            }
        }
        Ok(())
    }

    fn add(&mut self, survey: Survey) {
        self.denied += usize::from(survey.is_denied);
        let Some(record) = survey.record.clone() else { return };
        let id = self.merge.process(self.host, record);
        let libraries: BTreeSet<_> = survey.groups().map(|group| group.description.library.clone()).collect();
        if !libraries.is_empty() {
            self.to_look_at.push((id.0, survey.process.clone()));
        }
        self.found.insert(id, Found { libraries, is_stuck: !survey.stuck.is_empty() });
    }

    /// Only a look finds the communicators, which number the ranks that have no variable.
    fn look(&mut self) {
        let mut looks = Looks::default();
        looks.ask_only(&self.to_look_at);
        for record in looks.wait() {
            if let Record::Look { process, mut look } = record {
                // One that is stuck cannot be asked.
                look.has_library |= look.stuck.is_some() || look.is_given_up;
                let snapshot = Snapshot { process: ProcessId(process), time: UnixNanos::default(), look: *look };
                self.merge.builder.meta.snapshots.push(snapshot);
            }
        }
    }

    fn list(&self, job: &Job) -> ListedJob {
        let meta = &self.merge.builder.meta;
        let look = |id: ProcessId| meta.snapshots.iter().find(|snapshot| snapshot.process == id).map(|it| &it.look);
        let has_library = |id: &ProcessId| look(*id).is_some_and(|look| look.has_library);
        let (launchers, workers): (Vec<ProcessId>, Vec<ProcessId>) =
            job.workers.iter().partition(|&&id| look(id).is_some_and(|look| look.is_launcher));
        let mut ranks: Vec<_> = meta.processes_of(job).filter(|&id| meta[id].rank.is_some()).collect();
        if ranks.is_empty() {
            ranks = workers.into_iter().filter(has_library).collect();
        }
        ranks.sort_by_key(|&id| (&meta[id].world, meta[id].rank, meta[id].pid));

        let pid = |id: ProcessId| meta[id].pid as u32;
        let known = if ranks.is_empty() { &launchers } else { &ranks };
        // A shell above the ranks may have started other things too.
        let is_own = |id: &ProcessId| ranks.contains(id) || has_library(id) || self.found[id].is_stuck;
        let own: BTreeSet<_> = meta.processes_of(job).filter(is_own).collect();
        let in_use = meta.members.iter().filter(|it| ranks.contains(&it.process) && !it.library.is_wrapper);
        let mapped = known.iter().filter(|id| has_library(id)).flat_map(|id| &self.found[id].libraries);
        let mapped = mapped.filter(|name| crate::libraries::has_title(name)).cloned();
        ListedJob {
            job: job.name.clone(),
            launcher: self.above_all(ranks.iter().map(|&id| pid(id))).or(launchers.first().map(|&id| pid(id))),
            size: meta.size_of_worlds(ranks.iter().copied()),
            program: known.first().map(|&id| meta[id].name.clone()).unwrap_or_default(),
            libraries: mapped.chain(in_use.map(|member| member.library.name.into())).collect(),
            roots: own
                .iter()
                .filter(|&&id| !meta.ancestors(id).any(|above| own.contains(&above)))
                .map(|&id| pid(id))
                .collect(),
            ranks: ranks
                .iter()
                .map(|&id| ListedRank {
                    rank: meta[id].rank,
                    role: meta[id].role.clone(),
                    world: meta[id].world.clone(),
                    pid: pid(id),
                })
                .collect(),
        }
    }

    fn above_all(&self, pids: impl Iterator<Item = u32> + Clone) -> Option<u32> {
        let is_above_all = |&above: &u32| pids.clone().all(|pid| self.family.ancestors(pid).any(|it| it == above));
        self.family.ancestors(pids.clone().next()?).find(is_above_all).filter(|&pid| pid != 0)
    }
}
