//! One capture from start to end, as `attach`, `run`, `snapshot` and `validate` make it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::catalog::Catalog;
use super::destination::Destination;
use super::launch::{Held, LaunchError};
use super::looks::Looks;
use super::preflight::{self, PreflightError};
use super::{Seen, Session, Settings, Window, describe};
use crate::capture::{self, Backend, CaptureError, Closing, Loaded, Totals};
use crate::libraries::Wanted;
use crate::output::OutputError;
use crate::plugins::{self, PluginError, Plugins};
use crate::recording::Writer;
use crate::snapshot;
use crate::target::family::Family;
use crate::target::files::open_regular;
use crate::target::process::Process;
use crate::target::selection::{SelectionError, Selector};

/// How soon a new library, a new process or a spent budget is noticed.
const TICK: Duration = Duration::from_millis(10);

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
    #[error("cannot wait for signals or for the command: {0}")]
    Io(#[from] io::Error),
}

pub enum Subject {
    Running(Selector),
    Command(Vec<OsString>),
}

#[derive(Clone, Default)]
pub struct Plan {
    pub wanted: Wanted,
    pub max_overhead: Option<f64>,
    pub window: Window,
    pub duration: Option<Duration>,
    pub start_at: Option<SystemTime>,
    pub ring_bytes: u32,
    pub plugins: Option<plugins::Options>,
    /// Look at the processes at the start and at the end.
    pub looks: bool,
    /// It is made for its looks: the duration is the time between them, and having nothing to probe is no failure.
    pub is_still: bool,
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
    plan: Plan,
    destination: &Destination,
    tell: impl FnMut(News),
) -> Result<Recorded, RecordError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(capture(subject, plan, destination, tell))
}

async fn capture(
    subject: Subject,
    plan: Plan,
    destination: &Destination,
    mut tell: impl FnMut(News),
) -> Result<Recorded, RecordError> {
    let mut stops = Stops::new()?;
    let (mut recorder, held) = Recorder::prepare(subject, &plan, destination, &mut stops, &mut tell).await?;
    recorder.session.go_live();
    let (began, processes) = (Instant::now(), &recorder.session.processes);
    let mut sets: Vec<_> = processes.iter().flat_map(|traced| traced.sets()).collect();
    sets.sort_unstable();
    sets.dedup();
    let probes = processes.iter().flat_map(|traced| &traced.attachments).map(|it| it.group.sites.len()).sum();
    tell(News::Live { processes: processes.len(), probes, sets, backend: recorder.backend });
    let mut command = held.map(Held::release).transpose()?;
    if plan.looks {
        recorder.session.look(&mut recorder.looks, |_| true);
    }
    let mut since = began;
    while recorder.tick(began, &mut tell) {
        if plan.is_still && !recorder.looks.is_idle() && began.elapsed() < snapshot::PATIENCE {
            since = Instant::now();
        }
        let left = plan.duration.map_or(TICK, |duration| duration.saturating_sub(since.elapsed()));
        if left.is_zero() || command.as_mut().is_some_and(|child| !matches!(child.try_wait(), Ok(None))) {
            break;
        }
        match (stops.within(left.min(TICK)).await, &command) {
            (None, _) => {}
            (Some(_), None) => break,
            // A terminal's Ctrl-C reaches the command by itself. It is ours to pass on only what was sent to us alone.
            (Some(signal), Some(_)) if signal == Signal::INT && is_in_foreground() => {}
            (Some(signal), Some(child)) => _ = kill_process(Pid::from_child(child), signal),
        }
    }
    let mut recorded = recorder.finish(began, &plan, destination, &mut tell);
    recorded.command = command;
    Ok(recorded)
}

fn is_in_foreground() -> bool {
    let stat = std::fs::read("/proc/self/stat").ok();
    stat.and_then(|stat| <procfs::process::Stat as procfs::FromRead>::from_read(&stat[..]).ok())
        .is_some_and(|stat| stat.tpgid == stat.pgrp)
}

/// The signals that end a capture.
struct Stops([tokio::signal::unix::Signal; 3]);

impl Stops {
    fn new() -> io::Result<Self> {
        // Past a limit on file size, a write should fail rather than kill us.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?]))
    }

    async fn within(&mut self, time: Duration) -> Option<Signal> {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Some(Signal::INT),
            _ = terminate.recv() => Some(Signal::TERM),
            _ = hangup.recv() => Some(Signal::HUP),
            () = tokio::time::sleep(time) => None,
        }
    }
}

struct Recorder {
    session: Session<Writer>,
    backend: Backend,
    looks: Looks,
    plugins: Option<Plugins>,
    windows_told: u64,
}

impl Recorder {
    async fn prepare(
        subject: Subject,
        plan: &Plan,
        destination: &Destination,
        stops: &mut Stops,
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
        let loaded = Loaded::new(capture::Options { ring_bytes: plan.ring_bytes, idle_wait: TICK, empty_programs })?;
        let backend = loaded.backend();
        let mut catalog = Catalog::new(Wanted { many_probes: backend == Backend::Multi, ..plan.wanted.clone() });
        let warnings =
            if held.is_none() { check(&mut catalog, &processes, &selector, &family, plan)? } else { Vec::new() };
        let mut plugins = plan.plugins.as_ref().map(Plugins::load).transpose()?;
        if let Some(wait) = plan.start_at.and_then(|time| time.duration_since(SystemTime::now()).ok()) {
            tell(News::Waiting(wait));
            stops.within(wait).await.map_or(Ok(()), |_| Err(io::Error::other("interrupted before the start")))?;
        }
        let follow = selector.is_open().then_some(selector).into_iter().collect();
        let settings = Settings {
            max_overhead: plan.max_overhead,
            window: plan.window,
            follow,
            samples_waits: !plan.is_still,
            ..Settings::default()
        };
        let mut session = Session::start(loaded, destination.open()?, describe::host(), catalog, family, settings)?;
        warnings.into_iter().for_each(|warning| session.warn(warning));
        let paths = held.as_ref().map(Held::files);
        for process in processes {
            match &paths {
                Some(paths) => session
                    .add_held(process, paths.iter().filter_map(|it| Some((open_regular(it).ok()?, &**it))).collect()),
                None => session.add(process),
            }?;
        }
        plugins.iter_mut().for_each(Plugins::start);
        let looks = Looks::with_files(session.files.clone());
        Ok((Self { session, backend, looks, plugins, windows_told: 0 }, held))
    }

    /// Says whether there is cause to go on.
    fn tick(&mut self, began: Instant, tell: &mut impl FnMut(News)) -> bool {
        self.session.poll();
        self.looks.ready().into_iter().for_each(|record| self.session.record(record));
        self.session.take_news().into_iter().for_each(|warning| tell(News::Warning(warning)));
        let (bytes, is_done, windows) = self.session.with_screen(|screen| {
            let windows = Some(screen.windows_closed).filter(|_| !screen.has_open_window());
            (screen.sink.bytes(), screen.sink.has_failed() || screen.has_all_steps(), windows)
        });
        tell(News::Progress { elapsed: began.elapsed(), totals: self.session.totals(), bytes });
        if let Some(windows) = windows.filter(|&windows| windows > self.windows_told) {
            self.windows_told = windows;
            let _ = self.session.with_screen(|screen| screen.sink.flush()).recv_timeout(Duration::from_secs(1));
            tell(News::WindowClosed);
        }
        !is_done && !self.session.processes.is_empty()
    }

    fn finish(
        mut self,
        began: Instant,
        plan: &Plan,
        destination: &Destination,
        tell: &mut impl FnMut(News),
    ) -> Recorded {
        self.session.stop();
        let (elapsed, totals) = (began.elapsed(), self.session.totals());
        if plan.looks {
            self.session.look(&mut self.looks, |_| true);
        }
        let (traces, warnings) = self.plugins.map(Plugins::finish).unwrap_or_default();
        traces.into_iter().chain(self.looks.wait()).for_each(|record| self.session.record(record));
        warnings.into_iter().for_each(|warning| self.session.warn(warning));
        if self.session.seen.is_empty() && !plan.is_still {
            self.session.warn("nothing to probe turned up while tracing".into());
        }
        self.session.take_news().into_iter().for_each(|warning| tell(News::Warning(warning)));
        let (writer, seen, closing) = self.session.finish();
        let failure = writer.finish().err().map(OutputError::at(destination.shown()));
        Recorded { seen, totals, elapsed, failure, command: None, closing }
    }
}

fn check(
    catalog: &mut Catalog,
    processes: &[Process],
    selector: &Selector,
    family: &Family,
    plan: &Plan,
) -> Result<Vec<String>, PreflightError> {
    let surveys = preflight::survey(catalog, processes)?;
    preflight::check_size(catalog, &surveys)?;
    let mut warnings = match preflight::check_found(catalog, processes, &surveys, family) {
        Err(_) if plan.is_still || matches!(selector, Selector::Trees(_)) => return Ok(Vec::new()),
        found => found?,
    };
    warnings.extend(preflight::ranks_left_out(processes, family).filter(|_| !plan.is_still));
    match plan.window {
        Window::Steps(_) if !preflight::has_set(&surveys, "torch") => Err(PreflightError::NeedsTorch("--steps")),
        Window::Profiler if !preflight::has_set(&surveys, "torch") => {
            Err(PreflightError::NeedsTorch("--follow-profiler"))
        }
        _ => Ok(warnings),
    }
}
