//! Trials that are drawn from seeds, on the real frameworks. `docs/verdicts.md` has the method.
//!
//! A score is a measurement, so no verdict fails the command. A trial that could not be run or recorded does.

mod cost;
mod draw;
mod judge;
mod play;
mod random;
mod summary;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_tests::command::announce;
use tracer_tests::job::frameworks::Training;

use super::score::Score;
use draw::Trial;
use play::Runner;
use summary::{Played, Summary};

/// A job is started again after a trial that could not be run, and given up after so many.
const MOST_FAILURES: usize = 2;

#[derive(clap::Args)]
#[group(id = "drawn", requires = "which")]
#[command(group = clap::ArgGroup::new("which").args(["trials", "trial"]))]
pub struct Options {
    /// Draw this many trials, and run them in place of the fixed rows
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    trials: Option<u32>,
    /// What the trials' own seeds are drawn from [default: 1]
    #[arg(long, conflicts_with = "trial")]
    seed: Option<u64>,
    /// Draw only trials on the jobs whose names contain one of these, such as `lightning` or `nccl`
    #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "trial")]
    jobs: Vec<String>,
    /// Replay the trials that have these seeds
    #[arg(long, value_name = "SEED", value_delimiter = ',')]
    trial: Vec<u32>,
    /// Record each trial for this long
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(4..=600))]
    seconds: u32,
    /// Keep the recording and the report of each miss in this folder, under the trial's seed
    #[arg(long, value_name = "FOLDER")]
    pub keep: Option<PathBuf>,
}

impl Options {
    pub fn are_asked_for(&self) -> bool {
        self.trials.is_some() || !self.trial.is_empty()
    }

    /// Those of one job are together.
    fn draw(&self) -> Result<Vec<Trial>> {
        let names: Vec<_> = Training::all().iter().map(Training::to_string).collect();
        for part in &self.jobs {
            ensure!(names.iter().any(|name| name.contains(part)), "no job is named `{part}`: {}", names.join(", "));
        }
        let is_wanted =
            |trial: &Trial| self.jobs.is_empty() || self.jobs.iter().any(|part| trial.job.to_string().contains(part));
        let mut trials: Vec<_> = match self.trials {
            Some(count) => draw::trials(self.seed.unwrap_or(1)).filter(is_wanted).take(count as usize).collect(),
            None => self.trial.iter().copied().map(Trial::draw).collect(),
        };
        trials.sort_by_key(|trial| trial.job);
        Ok(trials)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let trials = options.draw()?;
    if let Some(folder) = &options.keep {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let began = Instant::now();
    let mut played = Vec::new();
    let mut not_run = Vec::new();
    for of_one_job in trials.chunk_by(|a, b| a.job == b.job) {
        let mut runner = None;
        let mut failures = 0;
        for &trial in of_one_job {
            if failures == MOST_FAILURES {
                not_run.push(trial.to_string());
                continue;
            }
            match play(trial, &mut runner, options) {
                Ok(result) => {
                    println!("{result}");
                    played.push(result);
                }
                Err(error) => {
                    announce(format_args!("error: {trial}: {error:#}"));
                    not_run.push(trial.to_string());
                    failures += 1;
                }
            }
        }
    }
    println!("{}", Summary(&played));
    println!("It took {} s", began.elapsed().as_secs());
    ensure!(not_run.is_empty(), "these trials could not be run:\n  {}", not_run.join("\n  "));
    Ok(())
}

/// Takes the running job, or starts it. It is put back only if the trial has left it fit for another.
fn play(trial: Trial, running: &mut Option<Runner>, options: &Options) -> Result<Played> {
    let mut runner = running.take().map_or_else(|| start(trial.job, options.seconds), Ok)?;
    let folder = tracer_tests::scratch("faults")?;
    let recording = folder.path().join("job.trec");
    let (report, truth) = runner.play(trial.fault, &recording)?;
    *running = Some(runner);

    let judgement = judge::judge(&report, &truth);
    let played = Played { trial, cost: truth.cost, judgement, doubts: judge::doubts(&report) };
    if let Some(folder) = &options.keep
        && played.score() != Score::Right
    {
        keep_miss(&played, &recording, &report, folder)?;
    }
    Ok(played)
}

fn start(job: Training, seconds: u32) -> Result<Runner> {
    let began = Instant::now();
    let runner = Runner::start(job, seconds.into())?;
    announce(format_args!(
        "Started {job} in {} s. A step takes {:.0} ms, and an epoch's length varies by {:.1}%",
        began.elapsed().as_secs(),
        runner.baseline.step_seconds() * 1e3,
        runner.baseline.noise() * 100.0
    ));
    Ok(runner)
}

fn keep_miss(played: &Played, recording: &Path, report: &Value, folder: &Path) -> Result<()> {
    let stem = folder.join(played.trial.seed.to_string());
    fs::copy(recording, stem.with_extension("trec"))?;
    fs::write(stem.with_extension("json"), format!("{report:#}\n"))?;
    Ok(fs::write(stem.with_extension("txt"), format!("{played}\n"))?)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: crate::faults::Options,
    }

    fn draw(line: &str) -> Result<Vec<Trial>> {
        Command::try_parse_from(["faults"].into_iter().chain(line.split(' ')))?.options.drawn.draw()
    }

    #[test]
    fn a_run_starts_each_job_once() {
        let trials = draw("--seed 3 --trials 300").unwrap();
        assert_eq!(trials.len(), 300);
        assert_eq!(trials.chunk_by(|a, b| a.job == b.job).count(), 15);
    }

    #[test]
    fn a_trial_of_some_jobs_is_replayed_by_its_seed_alone() {
        let trials = draw("--trials 5 --jobs ray").unwrap();
        assert_eq!(trials.iter().filter(|trial| trial.job.to_string().starts_with("ray-")).count(), 5);
        assert_eq!(draw(&format!("--trial {}", trials[3].seed)).unwrap(), [trials[3]]);
    }

    #[test]
    fn options_that_would_be_ignored_are_refused() {
        for line in ["--seed 3", "--trials 0", "--trials 2 --quick", "--trials 2 --trial 5", "--trials 2 --jobs caffe"]
        {
            assert!(draw(line).is_err(), "{line}");
        }
    }
}
