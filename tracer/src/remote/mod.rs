//! Runs a command on many hosts at once, and takes their recordings back over stdout.

mod call;
mod failure;
pub mod hostlist;
pub mod request;
mod via;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use call::Call;
use failure::Failure;
use request::Request;
pub use via::{Route, Via, slurm_routes};

use crate::os::output::{self, OutputError};
use crate::report::MissingHost;
use crate::session::destination::Destination;
use crate::session::stops::{SAME_SIGNAL, Stops};

const TICK: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("cannot run {program}: {cause}\n  Install it, or reach the hosts in another way with --via.")]
    Start { program: String, cause: io::Error },
    #[error("no host sent a recording\n{}", MissingHost::list(.0))]
    Nothing(Vec<MissingHost>),
    #[error(transparent)]
    Output(#[from] OutputError),
    #[error("cannot keep what the hosts send: {0}\n  Set TMPDIR to a folder with room.")]
    Io(#[from] io::Error),
}

pub struct Errand {
    pub routes: Vec<Route>,
    pub via: Via,
    /// The tracer on the hosts.
    pub program: String,
    pub request: Request,
    /// How long the hosts' work should take. `None` if it goes on until it is stopped.
    pub length: Option<Duration>,
    /// How much longer a host may take.
    pub patience: Duration,
    /// A signal ends the hosts' work early, and so is no reason to stop waiting for them.
    pub can_stop: bool,
}

pub struct Progress<'a> {
    pub elapsed: Duration,
    pub hosts: usize,
    /// Those that have yet to end.
    pub awaited: Vec<&'a str>,
    /// How many of those have their probes on.
    pub live: usize,
    pub is_overdue: bool,
}

/// Writes the recordings one after another, which makes one recording. Returns the hosts that gave none, or part of one.
pub fn gather(
    errand: &Errand,
    destination: &Destination,
    tell: impl FnMut(Progress),
) -> Result<Vec<MissingHost>, RemoteError> {
    crate::capture::raise_limits();
    let stops = Stops::new()?;
    let explain = |host: &str, failure: Failure| failure.explain(host, &errand.via, &errand.program);
    let mut missing = Vec::new();
    let mut calls = Vec::new();
    let command = [errand.program.clone(), request::SERVE.into(), errand.request.word()];
    for route in &errand.routes {
        if via::is_plain_name(&route.host) {
            calls.push(Call::start(&route.host, &[&errand.via.words(route)[..], &command].concat())?);
        } else {
            missing.push(explain(&route.host, Failure::OddName));
        }
    }
    let waited = wait(errand, &mut calls, &stops, tell)?;
    drop(stops);
    call::end_all(&mut calls);

    let mut output = None;
    for call in &mut calls {
        let recording = call.recording()?;
        missing.extend(call.failure(recording.is_some(), waited).map(|failure| explain(&call.host, failure)));
        if let Some(mut recording) = recording {
            let output = match &mut output {
                Some(output) => output,
                None => output.insert(output::create_growing(destination.shown())?),
            };
            io::copy(&mut recording, output)
                .and_then(|_| output.flush())
                .map_err(OutputError::at(destination.shown()))?;
        }
    }
    if output.is_some() { Ok(missing) } else { Err(RemoteError::Nothing(missing)) }
}

/// Returns how long it has waited.
fn wait(errand: &Errand, calls: &mut [Call], stops: &Stops, mut tell: impl FnMut(Progress)) -> io::Result<Duration> {
    let began = Instant::now();
    let mut length = errand.length;
    let mut stopped: Option<Instant> = None;
    loop {
        for call in &mut *calls {
            call.poll()?;
        }
        let running = || calls.iter().filter(|call| call.is_running());
        let elapsed = began.elapsed();
        if running().next().is_none() || length.is_some_and(|length| elapsed >= length.saturating_add(errand.patience))
        {
            return Ok(elapsed);
        }
        tell(Progress {
            elapsed,
            hosts: errand.routes.len(),
            awaited: running().map(|call| &*call.host).collect(),
            live: running().filter(|call| call.is_live).count(),
            is_overdue: length.is_some_and(|length| elapsed > length),
        });
        if stops.within(TICK).is_none() {
            continue;
        }
        match stopped {
            None if errand.can_stop && length.is_none_or(|length| elapsed < length) => {
                stopped = Some(Instant::now());
                length = Some(elapsed);
                for call in &mut *calls {
                    call.ask_to_stop();
                }
            }
            Some(stopped) if stopped.elapsed() < SAME_SIGNAL => {}
            _ => return Ok(elapsed),
        }
    }
}
