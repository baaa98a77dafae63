//! Which processes a user means.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::deadline;
use super::family::Family;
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
        "no process on this host belongs to Slurm job {0}\n  Run on its nodes: srun --overlap --jobid {0} --ntasks-per-node 1 sudo tracer …"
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
            _ => {
                (&[][..], self.with_labels(family.pids().into_iter().filter(|&pid| self.may_hold(pid, family)), family))
            }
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
            Self::SlurmJob(job) => labels.get("slurm_job") == Some(job),
            Self::Pod(pod) => labels.get("pod") == Some(pod) || labels.get("pod_uid") == Some(pod),
            _ => true,
        }
    }

    fn with_labels(&self, pids: impl Iterator<Item = u32>, family: &Family) -> Vec<u32> {
        /// Processes are read side by side, so that several which are stuck cost one deadline.
        const AT_ONCE: usize = 64;
        let pids: Vec<_> = pids.collect();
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

    /// All that can be told without reading the process's variables, which it could block.
    pub fn may_hold(&self, pid: u32, family: &Family) -> bool {
        let own = std::process::id();
        let cgroups = || cgroups(pid);
        // Under `srun --overlap` the tracer and the shells above it are in the job too.
        let is_ours = || pid == own || family.ancestors(pid).any(|above| above == own);
        let is_above_us = || family.ancestors(own).any(|above| above == pid);
        match self {
            Self::Pids(pids) => pids.contains(&pid),
            Self::Trees(roots) => {
                let mut line = std::iter::once(pid).chain(family.ancestors(pid)).take_while(|&above| above != own);
                line.any(|above| roots.contains(&above))
            }
            _ if is_ours() => false,
            Self::SlurmJob(_) => !is_above_us(),
            Self::Pod(_) => true,
            Self::Cgroup(path) => is_in_cgroup(&cgroups(), path) || is_listed(path, pid),
            Self::User(uid) => {
                let status = Process::open(pid).ok().and_then(|process| process.status());
                status.and_then(|status| status.number("Uid")) == Some((*uid).into())
            }
        }
    }
}

fn cgroups(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default()
}

/// Also says whether the process is stuck, so that they are its cgroup's alone.
fn read_labels(pid: u32) -> (BTreeMap<String, String>, bool) {
    let read = |process| deadline::environment(&Arc::new(process), labels::is_consulted);
    let environment = Process::open(pid).map_or(Ok(BTreeMap::new()), read);
    let is_stuck = environment.is_err();
    (labels::labels(&environment.unwrap_or_default(), &cgroups(pid)), is_stuck)
}

/// `wanted` is a path within a hierarchy, or a folder under the usual mount.
fn is_in_cgroup(cgroups: &str, wanted: &Path) -> bool {
    let inner = wanted.strip_prefix("/sys/fs/cgroup").or(wanted.strip_prefix("/")).unwrap_or(wanted);
    cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).any(|(controllers, path)| {
        let path = Path::new(path.trim_start_matches('/'));
        let mount = if controllers.is_empty() { "unified" } else { controllers.trim_start_matches("name=") };
        path.starts_with(inner) || Path::new(mount).join(path).starts_with(inner)
    })
}

/// For a hierarchy that is mounted elsewhere, or seen from another cgroup namespace.
fn is_listed(folder: &Path, pid: u32) -> bool {
    let Ok(listed) = fs::read_to_string(folder.join("cgroup.procs")) else { return false };
    let mut below = fs::read_dir(folder).into_iter().flatten().flatten();
    listed.lines().any(|line| line.parse() == Ok(pid))
        || below.any(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()) && is_listed(&entry.path(), pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_holds_those_below_it_and_not_its_namesakes() {
        let cgroups = "4:cpu,cpuacct:/jobs/a\n0::/train.slice/job_1/step_0\n";
        for inside in
            ["/train.slice", "train.slice/job_1/", "/sys/fs/cgroup/train.slice", "/sys/fs/cgroup/cpu,cpuacct/jobs"]
        {
            assert!(is_in_cgroup(cgroups, Path::new(inside)), "{inside}");
        }
        for outside in ["/train", "/train.slice/job_12", "/job_1"] {
            assert!(!is_in_cgroup(cgroups, Path::new(outside)), "{outside}");
        }
    }
}
