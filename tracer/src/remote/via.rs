//! How a host is reached: by the user's own ssh or srun, or by a command of theirs.

use std::io;
use std::process::{Command, Stdio};
use std::str::FromStr;

use super::hostlist::{self, HostlistError};
use crate::os::user::command_as_sudo_user;
use crate::text::{one_line, shell_word};

const PLACEHOLDERS: [&str; 2] = ["{host}", "{}"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Via {
    Ssh,
    Srun,
    /// A program and its arguments.
    Template(Vec<String>),
}

/// A host, and what it takes to get there.
#[derive(Clone, Debug)]
pub struct Route {
    pub host: String,
    pub allocation: Option<Allocation>,
}

/// What srun joins.
#[derive(Clone, Debug)]
pub struct Allocation {
    /// As Slurm numbers it inside. Of a heterogeneous job, srun accepts only the first component's.
    job: String,
    component: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum SlurmError {
    #[error("cannot run squeue: {0}\n  Run this where Slurm's commands are, or use --hosts with --via ssh.")]
    NoSqueue(io::Error),
    #[error("Slurm does not know job {job}: {why}\n  `squeue --me` lists your jobs.")]
    Unknown { job: String, why: String },
    #[error("job {0} runs on no node\n  It is still waiting, or has ended.")]
    NotRunning(String),
    #[error("squeue's list of nodes cannot be read: {0}")]
    Nodes(#[from] HostlistError),
}

impl FromStr for Via {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = shell_words::split(text).map_err(|error| error.to_string())?;
        match &words[..] {
            [] => Err("give ssh, srun, or a command such as 'kubectl exec -i {host} --'".into()),
            [only] if only == "ssh" => Ok(Self::Ssh),
            [only] if only == "srun" => Ok(Self::Srun),
            _ => Ok(Self::Template(words)),
        }
    }
}

impl Via {
    /// The program and the arguments that a command for this host goes after.
    pub fn words(&self, route: &Route) -> Vec<String> {
        let host = &route.host;
        match self {
            // Many hosts cannot ask for a password at once, and a terminal would change the recording's bytes.
            Self::Ssh => ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=10", host].map(String::from).into(),
            Self::Srun => {
                let step = ["srun", "--overlap", "--job-name=tracer", "--mpi=none", "--nodes=1", "--ntasks=1"];
                let mut words = Vec::from(step.map(String::from));
                if let Some(Allocation { job, component }) = &route.allocation {
                    words.push(format!("--jobid={job}"));
                    words.extend(component.iter().map(|component| format!("--het-group={component}")));
                }
                words.push(format!("--nodelist={host}"));
                words
            }
            Self::Template(template) => {
                let fill = |word: &String| PLACEHOLDERS.iter().fold(word.clone(), |word, it| word.replace(it, host));
                let mut words: Vec<_> = template.iter().map(fill).collect();
                if words == *template {
                    words.push(host.clone());
                }
                words
            }
        }
    }

    /// A command that shows whether a host can be reached, for the user to try.
    pub fn trial(&self) -> String {
        let words = match self {
            Self::Ssh => vec!["ssh".into(), "HOST".into()],
            _ => {
                let allocation = Allocation { job: "ID".into(), component: None };
                self.words(&Route { host: "HOST".into(), allocation: Some(allocation) })
            }
        };
        format!("{} true", words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" "))
    }
}

/// Whether a name is harmless as an argument, and also to a shell that a template may hand it to.
pub fn is_plain_name(host: &str) -> bool {
    !host.starts_with('-') && host.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-@:/".contains(letter))
}

/// The nodes of a job. An array has an allocation for each task, and a heterogeneous job for each component.
pub fn slurm_routes(job: &str) -> Result<Vec<Route>, SlurmError> {
    let whole = job.split_once('+').map_or(job, |(whole, _)| whole);
    let mut squeue = Command::new("squeue");
    squeue.args(["--noheader", "--all", "--format=%A %i %N"]).arg(format!("--jobs={whole}")).stdin(Stdio::null());
    let output = command_as_sudo_user(&mut squeue).output().map_err(SlurmError::NoSqueue)?;
    if !output.status.success() {
        let why = one_line(String::from_utf8_lossy(&output.stderr).trim());
        return Err(SlurmError::Unknown { job: one_line(job), why });
    }
    let mut routes: Vec<Route> = Vec::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let [inner_id, shown_id, nodes] = line.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        let allocation = match shown_id.split_once('+') {
            Some((first, component)) => Allocation { job: first.into(), component: Some(component.into()) },
            None => Allocation { job: inner_id.into(), component: None },
        };
        for host in hostlist::expand(nodes)? {
            if routes.iter().all(|route| route.host != host) {
                routes.push(Route { host, allocation: Some(allocation.clone()) });
            }
        }
    }
    if routes.is_empty() { Err(SlurmError::NotRunning(one_line(job))) } else { Ok(routes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_gets_the_host_in_its_placeholder_or_else_at_its_end() {
        let words =
            |template: &str| template.parse::<Via>().unwrap().words(&Route { host: "w-3".into(), allocation: None });
        assert_eq!(
            words("kubectl exec -n 'my team' pod/{host} --"),
            ["kubectl", "exec", "-n", "my team", "pod/w-3", "--"]
        );
        assert_eq!(words("ssh -p 2222"), ["ssh", "-p", "2222", "w-3"]);
    }
}
