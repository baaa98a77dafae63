//! `tracer snapshot`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use super::hosts::{Hosts, Schedule};
use super::options::{Chosen, Targets, Verbosity, start_time, target};
use super::{note, print, print_json, warn_all};
use crate::import::{self, Inputs};
use crate::report::{self, Invocation};
use crate::session::destination::Destination;
use crate::session::{results, snapshot};
use crate::text::{shell_word, units};

#[derive(clap::Args)]
#[command(group = target())]
pub struct Args {
    /// Keep it as a recording, to be analysed with other hosts': a .trec file, a folder/, or - for stdout
    #[arg(short, long)]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How long to watch the job. Make it longer than one training step
    #[arg(long, default_value = "1s", value_parser = units::duration)]
    interval: Duration,
    /// Wait until an RFC 3339 time, a Unix time, or for a while (+5s), so that many hosts start together
    #[arg(long, value_name = "TIME", value_parser = start_time)]
    start_at: Option<SystemTime>,
    /// Only read: place no probes, even where reading alone cannot tell one stuck wait from many short ones
    #[arg(long)]
    no_probes: bool,
    /// Exit with 3 if there is a finding
    #[arg(long)]
    fail_on_finding: bool,
    #[command(flatten)]
    verbosity: Verbosity,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    hosts: Hosts,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let scratch = tempfile::tempdir()?;
    let destination = Destination::new(&args.output.clone().unwrap_or_else(|| scratch.path().join("snapshot.trec")))?;
    anyhow::ensure!(
        destination.trace.is_none(),
        "a snapshot is kept as a recording\n  End its name in .trec, or pass --json."
    );
    if args.hosts.are_given() {
        let schedule = Schedule { start_at: args.start_at, length: Some(args.interval), is_capture: false };
        return show(&args, &destination, args.hosts.gather(&args.targets, schedule, &destination)?);
    }
    take(&args, &destination)
}

/// For the host that has asked this one.
pub fn serve(args: Args, start_at: Option<SystemTime>) -> anyhow::Result<ExitCode> {
    take(&Args { start_at, ..args }, &Destination::new("-".as_ref())?)
}

fn take(args: &Args, destination: &Destination) -> anyhow::Result<ExitCode> {
    let Chosen { selector, typed } = args.targets.choose()?;
    let mut closing = snapshot::take(selector, args.start_at, args.interval, !args.no_probes, destination)?;
    let status = show(args, destination, Invocation { targets: Some(typed), ..Invocation::default() });
    warn_all(&closing.wait());
    status
}

fn show(args: &Args, destination: &Destination, mut invocation: Invocation) -> anyhow::Result<ExitCode> {
    let Some(path) = destination.readable() else { return Ok(ExitCode::SUCCESS) };
    invocation.inputs = args.output.as_ref().map(|_| shell_word(&path.to_string_lossy()));
    let paths = [path.into()];
    let inputs = Inputs::find(&paths)?;
    let verdicts = results::judge(&inputs, &inputs.load(&import::Options::default())?, None, &invocation)?;
    if args.json {
        print_json(&verdicts.json()?)?
    } else {
        print(verdicts.text(|report| report::text::snapshot(report, args.verbosity.detail())))?
    };
    if args.output.is_some() {
        note(format_args!("Wrote {}", path.display()));
    }
    Ok(super::status(&verdicts, args.fail_on_finding))
}
