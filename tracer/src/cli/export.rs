//! `tracer export`

use std::path::PathBuf;
use std::process::ExitCode;

use super::{note, warn_all};
use crate::export::{self, Format, Moment, Ranks};
use crate::import;
use crate::replay::identity::cohort::Choice;
use crate::text::units::show_bytes;

#[derive(clap::Args)]
pub struct Args {
    /// Recordings, Kineto traces, trace_view.json files, msprof folders, Flight Recorder dumps, or folders of these
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// A .json, .json.gz or .pftrace file, a folder, or - for stdout
    #[arg(short, long)]
    output: PathBuf,
    /// The output's format [default: by its name]
    #[arg(long)]
    format: Option<Format>,
    /// Leave out what ends before this time: an offset into the trace (2.5s), an RFC 3339 time, or a Unix time
    #[arg(long, value_name = "TIME")]
    from: Option<Moment>,
    /// Leave out what starts after this time
    #[arg(long, value_name = "TIME")]
    to: Option<Moment>,
    /// Keep only these ranks, such as 0,2-5
    #[arg(long, value_name = "LIST")]
    ranks: Option<Ranks>,
    /// Keep only this job, of the several in the recordings
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Write a record of each step of the Ascend correlation to this folder
    #[arg(long, value_name = "DIR")]
    diagnostics: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { inputs, output, format, from, to, ranks, job, diagnostics } = args;
    let options = export::Options { format, from, to, ranks, inputs };
    options.check(&output)?;
    let timeline = import::load(
        &options.inputs,
        &import::Options { diagnostics, choice: job.map_or(Choice::All, Choice::Job), filter: None },
    )?;
    warn_all(&timeline.meta.warnings);
    let written = export::write(&timeline, &output, &options)?;
    warn_all(&written.warnings);
    note(format_args!("Wrote {} ({})", output.display(), show_bytes(written.bytes)));
    Ok(ExitCode::SUCCESS)
}
