//! Which processes a user means.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::environment::Environment;
use super::family::Family;
use super::hierarchy::{self, MOUNTS, memberships};
use super::labels;
use super::process::{Process, ProcessError};
use crate::os::task::Task;

#[derive(Clone, Debug)]
pub enum Selector {
    Pids(Vec<u32>),
    /// These processes and their descendants.
    Trees(Vec<u32>),
    SlurmJob(String),
    /// By name or uid.
    Pod(String),
    Cgroup(PathBuf),
    User(u32),
}

#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error(
        "no process on this host belongs to Slurm job {0}\n  `tracer jobs` lists this host's jobs. To reach a Slurm job's nodes from here, add: --via srun"
    )]
    SlurmJob(String),
    #[error(
        "no process that tracer can see belongs to pod {0}\n  Run as root on the pod's node, in the host's pid namespace, or give the pod's uid."
    )]
    Pod(String),
    #[error("no process is in the cgroup {}\n  Give its path as /proc/PID/cgroup shows it, or its folder under /sys/fs/cgroup.", .0.display())]
    Cgroup(PathBuf),
}

impl Selector {
    /// Whether processes that start later can belong to it.
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Pids(_))
    }

    /// The processes that belong to it now. Naming none, or one that cannot be had, is an error.
    pub fn resolve(&self, family: &Family) -> Result<Vec<Arc<Process>>, SelectionError> {
        let (named, found) = match self {
            Self::Pids(pids) => (&pids[..], Vec::new()),
            Self::Trees(roots) => (&roots[..], family.descendants(roots)),
            _ => (&[][..], self.with_labels(self.candidates(family), family)),
        };
        let mut processes: Vec<Arc<Process>> = Vec::new();
        for &pid in named {
            if processes.iter().all(|known| known.pid != pid) {
                processes.push(Arc::new(Process::open(pid)?));
            }
        }
        for pid in found {
            match Process::open(pid) {
                Ok(process) => processes.push(Arc::new(process)),
                Err(error @ (ProcessError::Denied(_) | ProcessError::ForeignProc)) => return Err(error.into()),
                Err(_) => {}
            }
        }
        match self {
            Self::SlurmJob(job) if processes.is_empty() => Err(SelectionError::SlurmJob(job.clone())),
            Self::Pod(pod) if processes.is_empty() => Err(SelectionError::Pod(pod.clone())),
            Self::Cgroup(path) if processes.is_empty() => Err(SelectionError::Cgroup(path.clone())),
            _ => Ok(processes),
        }
    }

    /// Whether it holds a process with these labels, of those that it [may hold](Self::may_hold).
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        match self {
            Self::SlurmJob(job) => labels::is_in_slurm_job(labels, job),
            Self::Pod(pod) => labels.get("pod") == Some(pod) || labels.get("pod_uid") == Some(pod),
            _ => true,
        }
    }

    fn with_labels(&self, pids: Vec<u32>, family: &Family) -> Vec<u32> {
        /// Processes are read side by side, so that several which are stuck cost one deadline.
        const AT_ONCE: usize = 64;
        if self.matches(&BTreeMap::new()) {
            return pids;
        }
        let mut found = Vec::new();
        let mut stuck = Vec::new();
        for pids in pids.chunks(AT_ONCE) {
            let tasks: Vec<_> =
                pids.iter().map(|&pid| (pid, Task::spawn("labels", move || read_labels(pid)))).collect();
            for (pid, task) in tasks {
                let Some((labels, is_stuck)) = task.wait() else { continue };
                if self.matches(&labels) {
                    found.push(pid);
                } else if is_stuck {
                    stuck.push(pid);
                }
            }
        }
        // One whose variables cannot be read has most likely inherited its parent's.
        stuck.retain(|&pid| family.ancestors(pid).next().is_some_and(|parent| found.contains(&parent)));
        [found, stuck].concat()
    }

    /// All the processes that it [may hold](Self::may_hold), in one pass.
    pub fn candidates(&self, family: &Family) -> Vec<u32> {
        if let Self::Cgroup(path) = self
            && let Some(pids) = processes_in_cgroup(path)
        {
            return pids.into_iter().filter(|&pid| !is_ours(pid, family)).collect();
        }
        family.pids().into_iter().filter(|&pid| self.may_hold(pid, family)).collect()
    }

    /// All that can be told without reading the process's variables, which it could block.
    pub fn may_hold(&self, pid: u32, family: &Family) -> bool {
        let own = std::process::id();
        match self {
            Self::Pids(pids) => pids.contains(&pid),
            Self::Trees(roots) => {
                let mut line = std::iter::once(pid).chain(family.ancestors(pid)).take_while(|&above| above != own);
                line.any(|above| roots.contains(&above))
            }
            _ if is_ours(pid, family) => false,
            // Under `srun --overlap`, the tracer and the shells above it are in the job too.
            Self::SlurmJob(_) => !family.ancestors(own).any(|above| above == pid),
            Self::Pod(_) => true,
            Self::Cgroup(path) => is_in_cgroup(&cgroups(pid), path),
            Self::User(uid) => fs::metadata(format!("/proc/{pid}")).is_ok_and(|folder| folder.uid() == *uid),
        }
    }
}

/// Whether it is the tracer, or was started by it.
fn is_ours(pid: u32, family: &Family) -> bool {
    let own = std::process::id();
    pid == own || family.ancestors(pid).any(|above| above == own)
}

fn cgroups(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default()
}

/// Also says whether the process is stuck, so that they are its cgroup's alone.
fn read_labels(pid: u32) -> (BTreeMap<String, String>, bool) {
    let read = |process| Environment::read(&Arc::new(process), labels::is_consulted).map(|it| it.now);
    let environment = Process::open(pid).map_or(Ok(BTreeMap::new()), read);
    let is_stuck = environment.is_err();
    (labels::labels(&environment.unwrap_or_default(), &cgroups(pid)), is_stuck)
}

/// A cgroup is named by its folder, or by its path within the hierarchies.
fn folders_of_cgroup(wanted: &Path) -> Vec<PathBuf> {
    if wanted.join("cgroup.procs").exists() {
        return wanted.canonicalize().into_iter().collect();
    }
    MOUNTS.iter().map(|mount| mount.folder.join(within_hierarchy(wanted))).collect()
}

fn within_hierarchy(wanted: &Path) -> &Path {
    wanted.strip_prefix("/sys/fs/cgroup").or(wanted.strip_prefix("/")).unwrap_or(wanted)
}

/// `None` if no mount shows it, so that each process has to be asked.
fn processes_in_cgroup(wanted: &Path) -> Option<Vec<u32>> {
    let folders = folders_of_cgroup(wanted);
    if folders.is_empty() || wanted.components().any(|part| part == Component::ParentDir) && !wanted.exists() {
        return None;
    }
    let mut pids: Vec<_> = folders.iter().flat_map(|folder| hierarchy::processes_in(folder)).collect();
    pids.sort_unstable();
    pids.dedup();
    Some(pids)
}

fn is_in_cgroup(cgroups: &str, wanted: &Path) -> bool {
    let folders = folders_of_cgroup(wanted);
    memberships(cgroups).any(|own| {
        let has_path = own.path.strip_prefix("/").is_ok_and(|path| path.starts_with(within_hierarchy(wanted)));
        has_path || own.folders().any(|own| folders.iter().any(|folder| own.starts_with(folder)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_holds_those_below_it_and_not_its_namesakes() {
        let cgroups = "4:cpu,cpuacct:/jobs/a\n0::/train.slice/job_1/step_0\n";
        for inside in ["/train.slice", "train.slice/job_1/", "/sys/fs/cgroup/train.slice", "/jobs"] {
            assert!(is_in_cgroup(cgroups, Path::new(inside)), "{inside}");
        }
        for outside in ["/train", "/train.slice/job_12", "/job_1"] {
            assert!(!is_in_cgroup(cgroups, Path::new(outside)), "{outside}");
        }
    }
}
