//! One capture from start to end, as `attach`, `run`, `snapshot` and `validate` make it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, Signal, kill_process};

use super::catalog::Catalog;
use super::destination::Destination;
use super::launch::{Held, LaunchError};
use super::looks::Looks;
use super::lulls::Lulls;
use super::preflight::{self, PreflightError};
use super::stops::Stops;
use super::survey::{Survey, Surveyor};
use super::{Seen, Session, Settings, Window, describe};
use crate::capture::{self, Backend, CaptureError, Closing, Loaded, Totals};
use crate::libraries::Wanted;
use crate::os::output::OutputError;
use crate::plugins::{self, PluginError, Plugins};
use crate::recording::{Record, Sink, Writer};
use crate::target::family::Family;
use crate::target::selection::{SelectionError, Selector};

/// How soon a new library, a new process, a debugger or a spent budget is noticed.
pub const TICK: Duration = Duration::from_millis(10);
/// While the user waits for the start.
const SHORT_TICK: Duration = Duration::from_millis(1);
/// In a capture that has only its two looks.
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// Probes that take longer than this to go in come on when they can.
const PLACING_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error(transparent)]
    Selection(#[from] SelectionError),
    #[error(transparent)]
    Preflight(#[from] PreflightError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Capture(#[from] CaptureError),
    #[error(transparent)]
    Output(#[from] OutputError),
    #[error(transparent)]
    Plugin(#[from] PluginError),
    #[error("the capture did not run: {0}")]
    Io(#[from] io::Error),
}

pub enum Subject {
    Running(Selector),
    Command(Vec<OsString>),
}

#[derive(Clone, Default)]
pub struct CaptureOptions {
    pub skips_network: bool,
    pub skips_stacks: bool,
    pub wanted: Wanted,
    pub max_overhead: Option<f64>,
    pub window: Window,
    pub duration: Option<Duration>,
    pub start_at: Option<SystemTime>,
    pub ring_bytes: u32,
    pub plugins: Option<plugins::Options>,
    /// Look at the processes at the start and at the end.
    pub looks: bool,
}

/// What a capture tells its user as it goes.
pub enum News<'a> {
    Warning(String),
    Waiting(Duration),
    Live {
        processes: usize,
        probes: usize,
        sets: Vec<&'a str>,
        backend: Backend,
    },
    Progress {
        elapsed: Duration,
        totals: Totals,
        bytes: u64,
    },
    /// Every window of the job's profiler so far is in the recording.
    WindowClosed,
    WindowWritten(&'a Path),
}

pub struct Recorded {
    pub seen: Vec<Seen>,
    pub totals: Totals,
    pub elapsed: Duration,
    /// The recording stops short for this reason. What it holds until then is whole.
    pub failure: Option<OutputError>,
    pub command: Option<Child>,
    /// Keep this until the outputs are written: the probes close meanwhile.
    pub closing: Closing,
}

impl Recorded {
    /// The command's status as a shell would give it, once it has ended.
    pub fn command_status(&mut self) -> io::Result<Option<u8>> {
        let code = |status: ExitStatus| status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;
        self.command.as_mut().map(|child| child.wait().map(code)).transpose()
    }
}

pub fn record(
    subject: Subject,
    options: CaptureOptions,
    destination: &Destination,
    mut tell: impl FnMut(News),
) -> Result<Recorded, RecordError> {
    let stops = Stops::new()?;
    let (mut recorder, held) = Recorder::prepare(subject, &options, destination, &stops, &mut tell)?;
    recorder.session.go_live();
    let began = Instant::now();
    tell(recorder.live_news());
    let mut command = held.map(Held::release).transpose()?;
    if options.looks {
        recorder.session.look(&mut recorder.looks);
    }
    let mut lulls = Lulls::new();
    while recorder.tick(began, &mut tell) {
        if options.looks && recorder.looks.is_idle() && lulls.is_look_due(&recorder.session.processes) {
            recorder.session.look(&mut recorder.looks);
        }
        let left = options.duration.map_or(TICK, |duration| duration.saturating_sub(began.elapsed()));
        if left.is_zero() || command.as_mut().is_some_and(|child| !matches!(child.try_wait(), Ok(None))) {
            break;
        }
        match (stops.within(left.min(TICK)), &command) {
            (None, _) => {}
            (Some(_), None) => break,
            // A terminal's Ctrl-C reaches the command by itself. It is ours to pass on only what was sent to us alone.
            (Some(signal), Some(_)) if signal == Signal::INT && is_in_foreground() => {}
            (Some(signal), Some(child)) => _ = kill_process(Pid::from_child(child), signal),
        }
    }
    drop(stops);
    let mut recorded = recorder.finish(began, &options, destination, &mut tell);
    recorded.command = command;
    Ok(recorded)
}

fn is_in_foreground() -> bool {
    let stat = std::fs::read("/proc/self/stat").ok();
    stat.and_then(|stat| <procfs::process::Stat as procfs::FromRead>::from_read(&stat[..]).ok())
        .is_some_and(|stat| stat.tpgid == stat.pgrp)
}

/// Waits until the session's probes are in place.
pub fn settle(session: &mut Session<Writer>, stops: &Stops) -> Result<(), RecordError> {
    let began = Instant::now();
    while !session.settle()? && began.elapsed() < PLACING_PATIENCE {
        stops.pause(SHORT_TICK)?;
    }
    Ok(())
}

struct Recorder {
    session: Session<Writer>,
    backend: Backend,
    looks: Looks,
    plugins: Option<Plugins>,
    windows_told: u64,
    /// All that could have probes is stuck.
    can_only_look: bool,
}

impl Recorder {
    fn prepare(
        subject: Subject,
        options: &CaptureOptions,
        destination: &Destination,
        stops: &Stops,
        tell: &mut impl FnMut(News),
    ) -> Result<(Self, Option<Held>), RecordError> {
        let (held, selector) = match subject {
            Subject::Running(selector) => (None, selector),
            Subject::Command(command) => {
                let held = Held::spawn(&command)?;
                let root = held.child.id();
                (Some(held), Selector::Trees(vec![root]))
            }
        };
        let family = Family::now();
        let processes = selector.resolve(&family)?;
        // Tests and benchmarks time the traps alone this way.
        let empty_programs = cfg!(feature = "lab") && std::env::var_os("TRACER_LAB_EMPTY").is_some();
        let loaded = Loaded::new(capture::Options { ring_bytes: options.ring_bytes, idle_wait: TICK, empty_programs })?;
        let backend = loaded.backend();
        let mut wanted = Wanted { many_probes: backend == Backend::Multi, ..options.wanted.clone() };
        if options.window != Window::Always {
            wanted.sets.extend(Wanted::sets_where(|set| set.marks_steps).sets);
        }
        let catalog = Catalog::new(wanted);
        let mut surveys = Vec::new();
        let mut warnings = Vec::new();
        if held.is_none() {
            surveys = Surveyor::new(catalog.clone()).all(&processes, || stops.pause(SHORT_TICK))?;
            warnings = check(&catalog, &surveys, &selector, &family, options)?;
        }
        let can_only_look =
            is_any_stuck(&surveys) && surveys.iter().flat_map(Survey::groups).all(|it| it.sites.is_empty());
        let mut plugins = options.plugins.as_ref().map(Plugins::load).transpose()?;
        if let Some(wait) = options.start_at.and_then(|time| time.duration_since(SystemTime::now()).ok()) {
            tell(News::Waiting(wait));
            stops.pause(wait)?;
            // The processes may have loaded other libraries meanwhile.
            let known: Vec<_> = surveys.into_iter().map(|survey| survey.process).collect();
            surveys = Surveyor::new(catalog.clone()).all(&known, || stops.pause(SHORT_TICK))?;
        }
        let follow = if selector.is_open() { vec![selector] } else { Vec::new() };
        let settings = Settings {
            max_overhead: options.max_overhead,
            window: options.window,
            follow,
            samples_waits: true,
            samples_stacks: !options.skips_stacks,
            samples_network: !options.skips_network,
            ..Settings::default()
        };
        let mut writer = destination.open()?;
        writer.record(&Record::Host(describe::host()));
        let mut session = Session::start(loaded, writer, catalog, family, settings)?;
        for warning in warnings {
            session.warn(warning);
        }
        for survey in surveys {
            session.add(survey);
        }
        if let Some(held) = &held {
            session.add_held(processes[0].clone(), &held.files());
        }
        if let Err(error) = settle(&mut session, stops) {
            session.stop();
            session.finish();
            return Err(error);
        }
        if let Some(plugins) = &mut plugins {
            plugins.start();
        }
        let looks = Looks::with(session.symbolizer.clone());
        Ok((Self { session, backend, looks, plugins, windows_told: 0, can_only_look }, held))
    }

    fn live_news(&self) -> News<'_> {
        let processes = &self.session.processes;
        let mut sets: Vec<_> = processes.iter().flat_map(|traced| &traced.sets).map(String::as_str).collect();
        sets.sort_unstable();
        sets.dedup();
        let probes = processes.iter().flat_map(|traced| &traced.attachments).map(|it| it.group.sites.len()).sum();
        News::Live { processes: processes.len(), probes, sets, backend: self.backend }
    }

    /// Says whether there is cause to go on.
    fn tick(&mut self, began: Instant, tell: &mut impl FnMut(News)) -> bool {
        self.session.poll();
        self.session.record_all(self.looks.ready());
        self.tell_warnings(tell);
        let bytes = self.session.with_gate(|gate| gate.sink.bytes());
        tell(News::Progress { elapsed: began.elapsed(), totals: self.session.totals(), bytes });
        let closed = self.session.with_gate(|gate| if gate.has_open_window() { 0 } else { gate.windows_closed });
        if closed > self.windows_told {
            self.windows_told = closed;
            let _ = self.session.with_gate(|gate| gate.sink.flush()).recv_timeout(Duration::from_secs(1));
            tell(News::WindowClosed);
        }
        let is_done = self.session.with_gate(|gate| gate.sink.has_failed() || gate.has_all_steps());
        let has_looked = self.can_only_look && self.looks.is_idle() && began.elapsed() >= BETWEEN_LOOKS;
        !is_done && !has_looked && !self.session.processes.is_empty()
    }

    fn tell_warnings(&mut self, tell: &mut impl FnMut(News)) {
        for warning in self.session.take_news() {
            tell(News::Warning(warning));
        }
    }

    fn finish(
        mut self,
        began: Instant,
        options: &CaptureOptions,
        destination: &Destination,
        tell: &mut impl FnMut(News),
    ) -> Recorded {
        self.session.stop();
        let elapsed = began.elapsed();
        let totals = self.session.totals();
        if options.looks {
            self.session.look(&mut self.looks);
        }
        let (traces, warnings) = self.plugins.take().map(Plugins::finish).unwrap_or_default();
        self.session.record_all(traces);
        self.session.record_all(self.looks.wait());
        for warning in warnings {
            self.session.warn(warning);
        }
        if self.session.seen.is_empty() && !self.can_only_look {
            self.session.warn("nothing to probe turned up while tracing".into());
        }
        self.tell_warnings(tell);
        let (writer, seen, closing) = self.session.finish();
        let failure = writer.finish().err().map(OutputError::at(destination.shown()));
        Recorded { seen, totals, elapsed, failure, command: None, closing }
    }
}

fn is_any_stuck(surveys: &[Survey]) -> bool {
    surveys.iter().any(|survey| !survey.stuck.is_empty())
}

fn check(
    catalog: &Catalog,
    surveys: &[Survey],
    selector: &Selector,
    family: &Family,
    options: &CaptureOptions,
) -> Result<Vec<String>, PreflightError> {
    preflight::check_access(surveys)?;
    preflight::check_size(catalog, surveys)?;
    let mut warnings = match preflight::check_found(catalog, surveys, family) {
        Err(_) if is_any_stuck(surveys) || matches!(selector, Selector::Trees(_)) => return Ok(Vec::new()),
        found => found?,
    };
    if !selector.is_open() {
        warnings.extend(preflight::ranks_left_out(surveys, family));
    }
    match options.window {
        Window::Always => {}
        Window::Steps(_) => preflight::check_steps(surveys, "--steps")?,
        Window::Profiler => preflight::check_steps(surveys, "--follow-profiler")?,
    }
    Ok(warnings)
}
