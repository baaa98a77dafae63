//! Runs one row's job, and gathers what `tracer` says of it at each moment.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::job::{Call, Job};
use tracer_tests::tracer::{Capture, json, tracer};

use super::rows::{Course, Row};

/// When `tracer` comes to the job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Before,
    After,
    Snapshot,
}

impl Moment {
    pub fn name(self) -> &'static str {
        match self {
            Self::Before => "attached before",
            Self::After => "attached after",
            Self::Snapshot => "snapshot",
        }
    }
}

/// What the job itself knows.
pub struct Truth {
    /// By rank.
    pub pids: Vec<u32>,
    /// By rank, the steps that it has logged since the fault was planted.
    pub steps: Vec<Vec<Call>>,
    /// The last step of the first rank before that.
    pub healthy_step: Option<Call>,
}

pub struct Trial {
    pub reports: Vec<(Moment, Value)>,
    pub truth: Truth,
}

pub fn play(row: &Row) -> Result<Trial> {
    let mut job = (row.launch)()?.start()?;
    let healthy_step = take_steps(&mut job)?.swap_remove(0).pop();
    let launcher = job.launcher().to_string();
    let command = |name| tracer([name, "--tree", "--pid", &launcher]);
    let watch = Duration::from_secs(row.seconds);

    let mut reports = Vec::new();
    for &moment in row.course.moments() {
        if moment == Moment::Snapshot {
            reports.push((moment, json(&mut command("snapshot"))?));
            continue;
        }
        let mut capture = Capture::start(command("attach").args(["-o", "job.trec"]))?;
        if moment == Moment::Before {
            for rank in 0..job.size() {
                job.send(rank, &(row.line)(rank))?;
            }
        }
        sleep(if moment == Moment::After && row.course == Course::Hangs { watch / 2 } else { watch });
        capture.interrupt()?;
        reports.push((moment, json(tracer(["analyze"]).arg(capture.path("job.trec")))?));
    }
    Ok(Trial { reports, truth: Truth { pids: job.pids(), steps: take_steps(&mut job)?, healthy_step } })
}

fn take_steps(job: &mut Job) -> Result<Vec<Vec<Call>>> {
    let mut logs = job.take_log()?;
    for log in &mut logs {
        log.retain(Call::is_step);
    }
    Ok(logs)
}
