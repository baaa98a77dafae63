//! `tracer analyze`

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use super::options::Verbosity;
use super::{note, print, print_json};
use crate::analysis::Analysis;
use crate::analysis::facts::{self, Facts};
use crate::fleet::{self, Client, Fetched, Server};
use crate::import::{self, Inputs};
use crate::os::output::{self, OutputError, OutputFile};
use crate::replay::identity::cohort::Choice;
use crate::report::{self, Invocation, Report, Verdicts};
use crate::session::destination::numbered;
use crate::session::results;
use crate::text::{shell_word, some_of, units};

#[derive(clap::Args)]
pub struct Args {
    /// Recordings, Kineto traces, trace_view.json files, msprof folders, Flight Recorder dumps, or folders of these
    #[arg(required_unless_present = "clickhouse", value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Ask the ClickHouse that the agents ship to, such as http://db:8123
    #[arg(long, value_name = "URL", requires = "job", conflicts_with = "inputs")]
    clickhouse: Option<String>,
    /// One job of several [default for an agent's folder: those that still run, or else the latest]
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// With --clickhouse: how far to look back from the job's last call
    #[arg(long, default_value = "5m", value_parser = units::duration, requires = "clickhouse")]
    last: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, or one for each job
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
        Invocation {
            inputs: Some(words.join(" ")),
            chosen_job: self.job.clone(),
            is_fleet: self.clickhouse.is_some(),
            ..Invocation::default()
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(page) = &args.html {
        output::refuse_inputs(page, &[&args.inputs[..], &args.baseline].concat())?;
        OutputFile::check(page)?;
    }
    let invocation = args.invocation();
    let baseline = if args.baseline.is_empty() { None } else { Some(facts_of_good_day(&args.baseline)?) };
    let verdicts = match (&args.clickhouse, args.job) {
        (Some(url), Some(job)) => from_fleet(url, &job, args.last, baseline.as_ref(), &invocation)?,
        (_, job) => {
            let inputs = Inputs::find(&args.inputs)?;
            let timeline = inputs.load(&options(job.map_or(Choice::Latest, Choice::Job)))?;
            results::judge(&inputs, &timeline, baseline.as_ref(), &invocation)?
        }
    };
    if args.json {
        print_json(&verdicts.json()?)?
    } else {
        print(verdicts.text(|report| report::text::full(report, args.verbosity.detail())))?
    };
    if let Some(first) = &args.html {
        for (index, report) in verdicts.reports.iter().enumerate() {
            write_page(report, &if index == 0 { first.clone() } else { numbered(first, index + 1) })?;
        }
    }
    Ok(super::status(&verdicts, args.fail_on_finding))
}

fn options(choice: Choice) -> import::Options {
    import::Options { choice, filter: Some(facts::matters), diagnostics: None }
}

fn facts_of_good_day(paths: &[PathBuf]) -> anyhow::Result<Facts> {
    let timeline = import::load(paths, &options(Choice::Latest))?;
    let jobs: Vec<_> = timeline.meta.evident_jobs().map(|job| &job.name).collect();
    anyhow::ensure!(jobs.len() <= 1, "the baseline has several jobs: {}\n  Give a recording of one.", some_of(&jobs));
    Ok(facts::fold(&timeline)?)
}

fn from_fleet(
    url: &str,
    job: &str,
    last: Duration,
    baseline: Option<&Facts>,
    invocation: &Invocation,
) -> anyhow::Result<Verdicts> {
    let mut reports = Vec::new();
    for Fetched { name, meta, facts } in fleet::fetch(&Client::new(&Server::at(url))?, job, last)? {
        reports.push(Report::new(&Analysis::new(&meta, &facts, baseline), &invocation.of_job(&name)));
    }
    Ok(Verdicts::new(reports, Vec::new()))
}

fn write_page(report: &Report, path: &Path) -> anyhow::Result<()> {
    let mut page = OutputFile::create(path)?;
    page.write_all(report::html::page(report)?.as_bytes()).map_err(OutputError::at(path))?;
    page.commit()?;
    note(format_args!("Wrote {}", path.display()));
    Ok(())
}
