//! `tracer analyze`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::options::Verbosity;
use super::{note, print, print_json};
use crate::analysis::Analysis;
use crate::analysis::facts::{self, Facts};
use crate::fleet::{self, Client, Server};
use crate::import;
use crate::os::output::{self, OutputError, OutputFile};
use crate::replay::identity::cohort::Choice;
use crate::report::{self, Invocation, Report};
use crate::text::{shell_word, units};
use crate::timeline::Metadata;

#[derive(clap::Args)]
pub struct Args {
    /// Recordings, Kineto traces, trace_view.json files, msprof folders, Flight Recorder dumps, or folders of these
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
    #[command(flatten)]
    verbosity: Verbosity,
}

impl Args {
    fn invocation(&self) -> Invocation {
        const MAX_REPEATED: usize = 4;
        let mut words: Vec<_> = self.inputs.iter().map(|path| shell_word(&path.to_string_lossy())).collect();
        if words.len() > MAX_REPEATED {
            words = vec!["INPUT…".into()];
        }
        // The address may have a password in it.
        words.extend(self.clickhouse.as_ref().map(|_| "--clickhouse URL".into()));
        words.extend(self.job.as_ref().map(|job| format!("--job {}", shell_word(job))));
        Invocation { targets: None, inputs: Some(words.join(" ")), is_fleet: self.clickhouse.is_some() }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(page) = &args.html {
        output::refuse_inputs(page, &[&args.inputs[..], &args.baseline].concat())?;
        OutputFile::check(page)?;
    }
    let invocation = args.invocation();
    let baseline = if args.baseline.is_empty() { None } else { Some(from_files(&args.baseline, Choice::Latest)?.1) };
    let (meta, facts) = match (&args.clickhouse, args.job) {
        (Some(url), Some(job)) => fleet::fetch(&Client::new(&Server::at(url))?, &job, args.last)?,
        (_, job) => from_files(&args.inputs, job.map_or(Choice::Latest, Choice::Job))?,
    };
    let report = Report::new(&Analysis::new(&meta, &facts, baseline.as_ref()), &invocation);
    if args.json {
        print_json(&report)?
    } else {
        print(report::text::full(&report, args.verbosity.detail()))?
    };
    if let Some(path) = &args.html {
        let mut page = OutputFile::create(path)?;
        page.write_all(report::html::page(&report)?.as_bytes()).map_err(OutputError::at(path))?;
        page.commit()?;
        note(format_args!("Wrote {}", path.display()));
    }
    Ok(super::status(&report, args.fail_on_finding))
}

fn from_files(paths: &[PathBuf], choice: Choice) -> anyhow::Result<(Metadata, Facts)> {
    let timeline = import::load(paths, &import::Options { choice, filter: Some(facts::matters), diagnostics: None })?;
    let facts = facts::fold(&timeline)?;
    Ok((timeline.meta, facts))
}
