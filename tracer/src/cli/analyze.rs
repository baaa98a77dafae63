//! `tracer analyze`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::{note, print, print_json};
use crate::fleet::{self, Client, Server};
use crate::output::{self, Output, OutputError};
use crate::replay::cohort::Choice;
use crate::{analysis, input, units};

#[derive(clap::Args)]
pub struct Args {
    /// Recordings, Kineto traces, trace_view.json files, msprof folders, or folders of these
    #[arg(required_unless_present = "clickhouse", value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Ask the ClickHouse that the agents ship to, such as http://db:8123
    #[arg(long, value_name = "URL", requires = "job", conflicts_with = "inputs")]
    clickhouse: Option<String>,
    /// The job, of the several in ClickHouse or in an agent's folder [default for a folder: the latest]
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// With --clickhouse: how far to look back from the job's last call
    #[arg(long, default_value = "5m", value_parser = units::duration, requires = "clickhouse")]
    last: Duration,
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
    let load = |paths: &[PathBuf], choice| {
        input::load(paths, &input::Options { choice, filter: Some(analysis::fold::matters), diagnostics: None })
    };
    let baseline = (!args.baseline.is_empty()).then(|| load(&args.baseline, Choice::Latest)).transpose()?;
    let report = match args.clickhouse.as_ref().zip(args.job.as_ref()) {
        Some((url, job)) => fleet::analyze(&Client::new(&Server::at(url))?, job, args.last, baseline.as_ref())?,
        None => {
            analysis::analyze(&load(&args.inputs, args.job.map_or(Choice::Latest, Choice::Job))?, baseline.as_ref())?
        }
    };
    if args.json {
        print_json(&report)?
    } else {
        print(analysis::text::full(&report))?
    };
    if let Some(path) = &args.html {
        let mut page = Output::create(path)?;
        page.write_all(analysis::html::page(&report).as_bytes()).map_err(OutputError::at(path))?;
        page.commit()?;
        note(format_args!("Wrote {}", path.display()));
    }
    Ok(super::status(&report, args.fail_on_finding))
}
