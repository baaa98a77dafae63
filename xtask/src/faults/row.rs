//! What a row of the scoreboard is made of.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use tracer_tests::job::{Job, Launch};

use super::score::{self, Fault, Score};
use super::trial::Moment::{self, After, Agent, Before, Dumps, Look, Snapshot};
use super::trial::Truth;

pub const ALWAYS: &[Moment] = &[Before, After, Snapshot, Agent];
/// For a job whose Flight Recorder is on.
pub const REMEMBERED: &[Moment] = &[Before, After, Snapshot, Look, Dumps, Agent];
/// For a job that hangs, or goes on.
pub const LASTING: &[Moment] = &[Before, After, Snapshot];
/// A snapshot says nothing of speed.
pub const ATTACHED: &[Moment] = &[Before, After];

pub type Launcher = fn() -> Result<Launch>;
/// By rank.
pub type Line = fn(usize) -> String;
/// Records a job in a way of its own, into this folder.
pub type Recorder = fn(&mut Job, &Path) -> Result<Vec<PathBuf>>;

pub struct Row {
    pub name: String,
    pub launch: Box<dyn Fn() -> Result<Launch>>,
    /// What a rank runs from the first attach on. `FIFO` stands for a path that blocks whoever opens it.
    pub line: Box<dyn Fn(usize) -> String>,
    /// In place of the lines.
    pub start: Option<fn(&mut Job) -> Result<()>>,
    pub moments: &'static [Moment],
    /// How long the first attach lasts, and a later one to a job that goes on. With none, it lasts until the lines are done.
    pub seconds: Option<u64>,
    pub hangs: bool,
    /// The ranks that `tracer` is given, if not the whole job.
    pub targets: Option<&'static [usize]>,
    /// In place of the moments.
    pub recorder: Option<Recorder>,
    /// Each half of its ranks is recorded by itself, as on a host of its own.
    pub has_two_hosts: bool,
    /// A healthy job that has the same name, and is among the targets.
    pub neighbour: Option<Launcher>,
    /// More of its agent's settings, as TOML.
    pub agent_settings: &'static str,
    /// Other processes keep every CPU busy meanwhile.
    pub is_contended: bool,
    /// Its recordings are not judged through ClickHouse.
    pub is_for_files_only: bool,
    pub is_quick: bool,
    pub checks: Vec<Check>,
}

impl Row {
    pub fn new(
        name: &str,
        launch: impl Fn() -> Result<Launch> + 'static,
        line: impl Fn(usize) -> String + 'static,
        checks: Vec<Check>,
    ) -> Self {
        Self {
            name: name.into(),
            launch: Box::new(launch),
            line: Box::new(line),
            start: None,
            moments: LASTING,
            seconds: Some(4),
            hangs: false,
            targets: None,
            recorder: None,
            has_two_hosts: false,
            neighbour: None,
            agent_settings: "",
            is_contended: false,
            is_for_files_only: false,
            is_quick: false,
            checks,
        }
    }

    pub fn hangs(self) -> Self {
        Self { hangs: true, ..self }
    }

    pub fn at(self, moments: &'static [Moment]) -> Self {
        Self { moments, ..self }
    }

    pub fn lasting(self, seconds: u64) -> Self {
        Self { seconds: Some(seconds), ..self }
    }

    pub fn until_done(self) -> Self {
        Self { seconds: None, moments: &[Before], ..self }
    }

    pub fn starting_with(self, start: fn(&mut Job) -> Result<()>) -> Self {
        Self { start: Some(start), ..self }
    }

    pub fn of_ranks(self, ranks: &'static [usize]) -> Self {
        Self { targets: Some(ranks), ..self }
    }

    pub fn recorded_by(self, recorder: Recorder) -> Self {
        Self { recorder: Some(recorder), ..self }
    }

    pub fn quick(self) -> Self {
        Self { is_quick: true, ..self }
    }
}

type Scorer = dyn Fn(&Value, &Truth, Moment) -> Score;

pub struct Check {
    pub name: &'static str,
    pub score: Box<Scorer>,
    pub moments: &'static [Moment],
}

impl Check {
    pub fn new(name: &'static str, score: impl Fn(&Value, &Truth) -> Score + 'static) -> Self {
        Self { name, score: Box::new(move |report, truth, _| score(report, truth)), moments: REMEMBERED }
    }

    pub fn at(self, moments: &'static [Moment]) -> Self {
        Self { moments, ..self }
    }

    pub fn healthy() -> Self {
        Self { name: "no finding", score: Box::new(score::healthy), moments: REMEMBERED }
    }

    pub fn verdict(fault: Fault) -> Self {
        Self::new("verdict", move |report, truth| {
            score::names(report, truth, fault).and(|| score::only_true_ranks(report, truth))
        })
    }

    /// Where the evidence may fall short of the verdict.
    pub fn not_wrong(fault: Fault) -> Self {
        Self::new("not wrong", move |report, _| score::is_not_wrong(report, fault))
    }

    /// The culprit is rank 1.
    pub fn peers_wait_in(calls: &'static [&'static str]) -> Self {
        Self::new("peers wait", move |report, truth| score::peers_wait_in(report, truth, 1, calls))
    }
}
