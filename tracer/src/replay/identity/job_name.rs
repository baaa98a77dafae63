//! What a job is called. Its label serves, unless it has none or shares it: then a host or a pid is added, as in
//! `127.0.0.1:29500@n07`, `4711/pid-4242` and `pid-4242`.

use std::fmt;

use foldhash::{HashMap, HashSet};

use crate::target::labels::{self, Labels};
use crate::timeline::{Job, Metadata, ProcessId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JobName {
    /// Empty for a job whose variables give it no name.
    pub label: String,
    /// Of any of its workers.
    pub pid: Option<i64>,
    pub host: Option<String>,
}

impl fmt::Display for JobName {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}", self.label)?;
        if let Some(pid) = self.pid {
            write!(output, "{}pid-{pid}", if self.label.is_empty() { "" } else { "/" })?;
        }
        if let Some(host) = &self.host {
            write!(output, "@{host}")?;
        }
        Ok(())
    }
}

impl JobName {
    /// The ways to read a name, the plainest first, since a label may hold any text.
    pub fn readings(text: &str) -> Vec<Self> {
        let mut readings = vec![Self { label: text.into(), pid: None, host: None }];
        if let Some((label, host)) = text.rsplit_once('@') {
            readings.push(Self { label: label.into(), pid: None, host: Some(host.into()) });
        }
        for Self { label, host, .. } in readings.clone() {
            if let Some((before, pid)) = label.rsplit_once("pid-")
                && let Some(label) = before.strip_suffix('/').or(before.is_empty().then_some(""))
                && let Ok(pid) = pid.parse()
            {
                readings.push(Self { label: label.into(), pid: Some(pid), host });
            }
        }
        readings
    }

    /// The names that a job has by this worker, the shortest first.
    fn all_for(meta: &Metadata, label: &str, worker: ProcessId) -> Vec<Self> {
        let mut names = Vec::new();
        for pid in [None, Some(meta[worker].pid)] {
            for host in [None, Some(meta[meta[worker].host].name.clone())] {
                names.push(Self { label: label.into(), pid, host });
            }
        }
        names.retain(|name| !name.label.is_empty() || name.pid.is_some());
        names
    }

    /// Whether a process with these labels has this one's. Slurm has several ids for one job.
    pub fn has_label_of(&self, labels: &Labels) -> bool {
        labels.get("job").map_or("", String::as_str) == self.label || labels::is_in_slurm_job(labels, &self.label)
    }

    fn fits(&self, meta: &Metadata, worker: ProcessId) -> bool {
        let process = &meta[worker];
        self.has_label_of(&process.labels)
            && self.pid.is_none_or(|pid| pid == process.pid)
            && self.host.as_ref().is_none_or(|host| *host == meta[process.host].name)
    }
}

/// The jobs that a user means. A label that several share means them all.
pub fn called<'a>(meta: &'a Metadata, text: &str) -> Vec<&'a Job> {
    if let Some(job) = meta.jobs.iter().find(|job| job.name == text) {
        return vec![job];
    }
    for name in JobName::readings(text) {
        let jobs: Vec<_> = meta.jobs.iter().filter(|job| job.workers.iter().any(|&id| name.fits(meta, id))).collect();
        if !jobs.is_empty() {
            return jobs;
        }
    }
    Vec::new()
}

/// Gives each job the shortest name that no other has.
pub fn give(meta: &Metadata, jobs: &mut [Job]) {
    let mut answering: HashMap<JobName, HashSet<usize>> = HashMap::default();
    for (index, job) in jobs.iter().enumerate() {
        for name in job.workers.iter().flat_map(|&id| JobName::all_for(meta, &job.label, id)) {
            answering.entry(name).or_default().insert(index);
        }
    }
    for (index, job) in jobs.iter_mut().enumerate() {
        let has_other_label = |id: ProcessId| meta[id].labels.get("job").is_some_and(|own| *own != job.label);
        let first =
            job.workers.iter().min_by_key(|&&id| (has_other_label(id), &meta[meta[id].host].name, meta[id].pid));
        let names = JobName::all_for(meta, &job.label, *first.expect("a job has a worker"));
        let unique = names.iter().find(|name| answering[name].len() == 1);
        // Two boots of one host can have one pid.
        job.name = unique.map_or_else(|| format!("{}#{index}", names[names.len() - 1]), JobName::to_string);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn a_name_is_among_the_readings_of_its_text(
            label in "([a-z@/:0-9]|pid-){0,8}",
            pid in proptest::option::of(1..5_000_000i64),
            host in proptest::option::of("[a-z0-9.-]{1,8}"),
        ) {
            let name = JobName { label, pid, host };
            prop_assert!(JobName::readings(&name.to_string()).contains(&name), "{name}");
        }
    }
}
