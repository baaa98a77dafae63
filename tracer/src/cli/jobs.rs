//! `tracer jobs`, and the choice of a job for the other commands.

use std::process::ExitCode;

use serde_json::json;

use super::options::{Targets, target};
use super::{print, print_json, warn};
use crate::replay::identity::cohort::NoSuchJob;
use crate::session::jobs::{self, HostJobs, ListedJob, ListedRank};
use crate::target::family::Family;
use crate::target::selection::Selector;
use crate::text::table;
use crate::text::units::show_runs;
use crate::text::with_aside;

#[derive(clap::Args)]
#[command(group = target())]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    targets: Targets,
}

/// The command does not say which job it means. This ends the tracer as other mistakes of usage do.
#[derive(Debug, thiserror::Error)]
pub enum NoOnlyJob {
    #[error("no target is given, and no job was found on this host\n  {}", if *.is_denied { "Run with sudo." } else { "Name its processes with --pid, or its hosts with --hosts." })]
    None { is_denied: bool },
    #[error("this host has {count} jobs\n  Choose one with --job NAME.\n{table}")]
    Several { count: usize, table: String },
}

pub fn run(Args { json, targets }: Args) -> anyhow::Result<ExitCode> {
    let host = HostJobs::find(targets.selector()?.as_ref())?;
    if host.denied > 0 {
        warn(format_args!("{} processes cannot be read, so jobs may be missing; run with sudo", host.denied));
    }
    if json {
        print_json(&json!({ "jobs": host.jobs }))?;
    } else if host.jobs.is_empty() {
        print("No job was found.")?;
    } else {
        print(show(&host.jobs))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The host's only job, and its name.
pub fn only() -> anyhow::Result<(Selector, String)> {
    let host = HostJobs::find(None)?;
    match &host.jobs[..] {
        [only] => Ok((jobs::selector(&[only]), only.job.clone())),
        [] => Err(NoOnlyJob::None { is_denied: host.denied > 0 }.into()),
        all => Err(NoOnlyJob::Several { count: all.len(), table: show(all) }.into()),
    }
}

/// A Slurm job, or else one that `tracer jobs` lists.
pub fn called(name: &str) -> anyhow::Result<Selector> {
    let in_slurm = Selector::SlurmJob(name.into());
    let may_be_slurms = name.chars().all(|letter| letter.is_ascii_digit() || matches!(letter, '_' | '+'));
    let not_in_slurm = match may_be_slurms.then(|| in_slurm.resolve(&Family::now())) {
        Some(Ok(_)) => return Ok(in_slurm),
        Some(Err(error)) => Some(error),
        None => None,
    };
    let host = HostJobs::find(None)?;
    let called = host.called(name);
    if !called.is_empty() {
        return Ok(jobs::selector(&called));
    }
    Err(match not_in_slurm {
        Some(error) => error.into(),
        None => NoSuchJob { job: name.into(), known: host.jobs.into_iter().map(|job| job.job).collect() }.into(),
    })
}

/// `None` if none of them has a number.
fn show_world(ranks: &[ListedRank]) -> Option<String> {
    let numbers: Vec<_> = ranks.iter().filter_map(|rank| rank.rank).collect();
    (!numbers.is_empty()).then(|| with_aside(show_runs(&numbers), ranks[0].world.as_deref()))
}

fn show(jobs: &[ListedJob]) -> String {
    let row = |job: &ListedJob| {
        let worlds: Vec<_> = job.ranks.chunk_by(|a, b| a.world == b.world).filter_map(show_world).collect();
        let ranks = match job.size {
            _ if worlds.is_empty() => "-".into(),
            Some(size) => format!("{} of {size}", worlds.join(", ")),
            None => worlds.join(", "),
        };
        let pids: Vec<_> = job.ranks.iter().map(|rank| rank.pid.to_string()).collect();
        let launcher = job.launcher.map_or("-".into(), |pid| pid.to_string());
        let libraries: Vec<_> = job.libraries.iter().map(String::as_str).collect();
        vec![job.job.clone(), ranks, job.program.clone(), libraries.join(","), launcher, pids.join(",")]
    };
    table(&["job", "ranks", "program", "libraries", "launcher", "pids"], &jobs.iter().map(row).collect::<Vec<_>>())
}
