//! The signals that end a capture.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// sudo and `timeout` can deliver one Ctrl-C twice.
pub const SAME_SIGNAL: Duration = Duration::from_secs(1);

/// Once this is dropped, a first signal still lets the outputs be written, and a second ends the tracer at once.
pub struct Stops(mpsc::Receiver<Signal>);

impl Stops {
    pub fn new() -> io::Result<Self> {
        // Past a limit on file size, a write should fail rather than kill us.
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP, SIGXFSZ])?;
        let (outbox, inbox) = mpsc::channel();
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            let mut first = None;
            for signal in signals.forever().filter(|&raw| raw != SIGXFSZ).filter_map(Signal::from_named_raw) {
                let is_second = first.get_or_insert_with(Instant::now).elapsed() >= SAME_SIGNAL;
                if outbox.send(signal).is_err() && is_second {
                    let _ = emulate_default_handler(signal.as_raw());
                }
            }
        })?;
        Ok(Self(inbox))
    }

    pub fn within(&self, time: Duration) -> Option<Signal> {
        self.0.recv_timeout(time).ok()
    }

    /// Waits, and fails if a signal comes.
    pub fn pause(&self, time: Duration) -> io::Result<()> {
        self.within(time).map_or(Ok(()), |_| Err(io::Error::other("interrupted before the start")))
    }
}
