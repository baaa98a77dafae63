//! A running job that serves one trial after another.

use std::ops::Range;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracer_tests::job::Job;
use tracer_tests::job::frameworks::{STEPS_AN_EPOCH, Training};
use tracer_tests::process::wait_for;
use tracer_tests::report::analyze;
use tracer_tests::tracer::{Capture, attach};

use super::cost::{Baseline, Cost, FEWEST_EPOCHS, LOOK_SECONDS, STEPS_OF_LAG, Step};
use super::draw::{Fault, Start};
use super::judge::{Truth, recorded_ranks};

/// Every part of the job has run by then, and been compiled, and DDP has stopped timing each step.
const WARM_UP_STEPS: usize = 2 * STEPS_AN_EPOCH as usize;
/// A noisier baseline would blur every trial of its job, so it is measured again. The last attempt stands as it is.
const QUIET_NOISE: f64 = 0.05;
const BASELINE_ATTEMPTS: usize = 3;

pub struct Runner {
    job: Job,
    /// How long a recording lasts, unless a delay is under way then.
    seconds: f64,
    /// Its steps under `tracer`, so that what tracing costs is not charged to a fault.
    pub baseline: Baseline,
    /// As rank 0 logged them.
    steps: Vec<Step>,
    /// The times that it has spent in a planted line, in all its trials.
    delays: Vec<Range<f64>>,
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn sleep_until(time: f64) {
    sleep(Duration::from_secs_f64((time - now()).max(0.0)));
}

impl Runner {
    /// Starts the job, and measures its healthy steps.
    pub fn start(training: Training, seconds: f64) -> Result<Self> {
        let job = training.start()?;
        let mut runner = Self { job, seconds, baseline: Baseline::default(), steps: Vec::new(), delays: Vec::new() };
        runner.wait_for_steps(WARM_UP_STEPS, 0.0)?;
        for _ in 0..BASELINE_ATTEMPTS {
            runner.baseline = runner.measure_baseline()?;
            if runner.baseline.noise() <= QUIET_NOISE {
                break;
            }
        }
        Ok(runner)
    }

    fn measure_baseline(&mut self) -> Result<Baseline> {
        let mut capture = self.attach(Path::new("baseline.trec"))?;
        let began = now();
        self.wait_for_steps(FEWEST_EPOCHS * STEPS_AN_EPOCH as usize + 1, began + LOOK_SECONDS)?;
        let mut baseline = Baseline::default();
        baseline.add(&self.steps, &(began..now()));
        capture.interrupt()?;
        Ok(baseline)
    }

    /// Records the job to `recording`, and returns the report on that with the truth. The job is left healthy.
    pub fn play(&mut self, fault: Option<Fault>, recording: &Path) -> Result<(Value, Truth)> {
        let step_seconds = self.baseline.step_seconds();
        let period = self.record(fault, recording)?;
        let report = analyze(recording)?;
        ensure!(!recorded_ranks(&report).is_empty(), "tracer recorded no collective: {}", report["caveats"]);

        self.wait_for_steps(STEPS_OF_LAG + 1, period.end)?;
        let cost = Cost::measure(&self.baseline, &self.steps, &self.delays, &period)?;
        if fault.is_none() && !cost.is_disturbed {
            self.baseline.add(&self.steps, &period);
        }
        Ok((report, Truth { pids: self.job.pids(), fault, cost, step_seconds }))
    }

    /// Returns the period that was recorded.
    fn record(&mut self, fault: Option<Fault>, recording: &Path) -> Result<Range<f64>> {
        let plant = fault.map(|fault| fault.plant(self.baseline.step_seconds()));
        let start = fault.map(|fault| fault.start);
        if start == Some(Start::BeforeAttach) {
            self.job.plant(plant.as_ref())?;
        }
        let mut capture = self.attach(recording)?;
        let began = now();
        if let Some(Start::During(share)) = start {
            sleep_until(began + share * self.seconds);
            self.job.plant(plant.as_ref())?;
        }
        sleep_until(began + self.seconds);
        // These return at once, unless the machine is very busy or a single delay is still under way.
        self.wait_for_steps(STEPS_AN_EPOCH as usize, began)?;
        if fault.is_some() {
            let first_delay = |runner: &Self| runner.delays.iter().find(|delay| delay.end > began).cloned();
            self.wait_until("the planted delay", |runner| first_delay(runner).is_some())?;
            self.wait_for_steps(STEPS_OF_LAG, first_delay(self).unwrap_or_default().end)?;
        }
        // A recording that ended deep in a delay would show a hang, for all that anyone could tell.
        self.wait_for_steps(1, now() - self.baseline.step_seconds())?;
        self.job.plant(None)?;
        let ended = now();
        capture.interrupt()?;
        Ok(began..ended)
    }

    fn attach(&self, recording: &Path) -> Result<Capture> {
        Capture::start(attach(&self.job.roots()).args(["--tree", "-o"]).arg(recording))
    }

    fn wait_for_steps(&mut self, count: usize, after: f64) -> Result<()> {
        self.wait_until("the job's steps", |runner| {
            runner.steps.iter().rev().take_while(|step| step.time.end > after).count() >= count
        })
    }

    fn wait_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let waited = wait_for(what, || {
            ensure!(self.job.processes[0].status()?.is_none(), "the job has ended");
            self.read_logs()?;
            if is_done(self) {
                return Ok(Some(()));
            }
            // Reading the logs at every turn of a short wait would take a CPU from the job.
            sleep(Duration::from_millis(20));
            Ok(None)
        });
        waited.with_context(|| self.job.output())
    }

    fn read_logs(&mut self) -> Result<()> {
        for (rank, log) in self.job.take_log()?.into_iter().enumerate() {
            for call in log {
                let end = call.end_ns as f64 / 1e9;
                if !call.is_step() {
                    self.delays.push(call.start_ns as f64 / 1e9..end);
                } else if rank == 0 {
                    let start = self.steps.last().map_or(end, |step| step.time.end);
                    self.steps.push(Step { number: self.steps.len(), time: start..end });
                }
            }
        }
        Ok(())
    }
}
