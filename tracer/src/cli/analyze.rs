//! `tracer analyze`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use super::{note, print, print_json};
use crate::output::{self, Output, OutputError};
use crate::{analysis, input};

#[derive(clap::Args)]
pub struct Args {
    /// Recordings, Kineto traces, trace_view.json files, msprof folders, or folders of these
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Compare with a recording from a good day
    #[arg(long, value_name = "INPUT")]
    baseline: Vec<PathBuf>,
    /// Exit with 3 if there is a finding
    #[arg(long)]
    fail_on_finding: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(page) = &args.html {
        output::refuse_inputs(page, &[&args.inputs[..], &args.baseline].concat())?;
        Output::check(page)?;
    }
    let load = |paths: &[PathBuf]| input::load(paths, &input::Options::default());
    let baseline = (!args.baseline.is_empty()).then(|| load(&args.baseline)).transpose()?;
    let report = analysis::analyze(&load(&args.inputs)?, baseline.as_ref())?;
    if args.json { print_json(&report)? } else { print(analysis::text::full(&report))? };
    if let Some(path) = &args.html {
        let mut page = Output::create(path)?;
        page.write_all(analysis::html::page(&report).as_bytes()).map_err(OutputError::at(path))?;
        page.commit()?;
        note(format_args!("Wrote {}", path.display()));
    }
    Ok(super::status(&report, args.fail_on_finding))
}
