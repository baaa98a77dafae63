//! `tracer snapshot`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use super::options::{Targets, Verbosity, start_time, target};
use super::{note, print, print_json, warn_all};
use crate::import;
use crate::report::{self, Invocation, Report};
use crate::session::destination::Destination;
use crate::session::snapshot;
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
    /// The time between the two looks
    #[arg(long, default_value = "1s", value_parser = units::duration)]
    interval: Duration,
    /// Wait until an RFC 3339 time, a Unix time, or for a while (+5s), so that many hosts look together
    #[arg(long, value_name = "TIME", value_parser = start_time)]
    start_at: Option<SystemTime>,
    /// Only read: place no probes, even where the looks cannot tell a wait that is stuck from many short ones
    #[arg(long)]
    no_probes: bool,
    /// Exit with 3 if there is a finding
    #[arg(long)]
    fail_on_finding: bool,
    #[command(flatten)]
    verbosity: Verbosity,
    #[command(flatten)]
    targets: Targets,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let scratch = tempfile::tempdir()?;
    let destination = Destination::new(&args.output.clone().unwrap_or_else(|| scratch.path().join("snapshot.trec")))?;
    anyhow::ensure!(
        destination.trace.is_none(),
        "a snapshot is kept as a recording\n  End its name in .trec, or pass --json."
    );
    let inputs = args.output.as_ref().and(destination.readable()).map(|path| shell_word(&path.to_string_lossy()));
    let invocation = Invocation { targets: Some(args.targets.as_typed()), inputs, is_fleet: false };
    let mut closing =
        snapshot::take(args.targets.selector(), args.start_at, args.interval, !args.no_probes, &destination)?;
    let status = show(&destination, &invocation, args.json, args.verbosity, args.fail_on_finding);
    warn_all(&closing.wait());
    status
}

fn show(
    destination: &Destination,
    invocation: &Invocation,
    json: bool,
    verbosity: Verbosity,
    fail_on_finding: bool,
) -> anyhow::Result<ExitCode> {
    let Some(path) = destination.readable() else { return Ok(ExitCode::SUCCESS) };
    let report = Report::of(&import::load(&[path.into()], &import::Options::default())?, invocation)?;
    if json {
        print_json(&report)?
    } else {
        print(report::text::snapshot(&report, verbosity.detail()))?
    };
    if invocation.inputs.is_some() {
        note(format_args!("Wrote {}", path.display()));
    }
    Ok(super::status(&report, fail_on_finding))
}
