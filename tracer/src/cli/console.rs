//! What a capture shows while it runs.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use super::{note, warn};
use crate::capture::Backend;
use crate::session::recorder::News;
use crate::text::units::show_bytes;

/// A line on stderr that is drawn over and over.
pub struct StatusLine {
    is_shown: bool,
    drawn: Option<Duration>,
}

impl StatusLine {
    /// It is drawn on a terminal that no command of ours shares.
    pub fn new(is_wanted: bool) -> Self {
        Self { is_shown: is_wanted && std::io::stderr().is_terminal(), drawn: None }
    }

    pub fn draw(&mut self, elapsed: Duration, text: impl FnOnce() -> String) {
        /// A line that wraps cannot be drawn over.
        const MAX_COLUMNS: usize = 79;
        if self.is_shown && self.drawn.is_none_or(|drawn| elapsed - drawn >= Duration::from_millis(100)) {
            self.drawn = Some(elapsed);
            let text: String = text().chars().take(MAX_COLUMNS).collect();
            let _ = write!(std::io::stderr(), "\r{text}\x1b[K");
        }
    }

    pub fn clear(&mut self) {
        if self.drawn.take().is_some() {
            let _ = std::io::stderr().write_all(b"\r\x1b[K");
        }
    }
}

/// Progress and warnings, on stderr.
pub struct Console {
    status: StatusLine,
    warned: BTreeSet<String>,
}

impl Console {
    pub fn new(has_status: bool) -> Self {
        Self { status: StatusLine::new(has_status), warned: BTreeSet::new() }
    }

    pub fn show(&mut self, news: News) {
        match news {
            News::Warning(warning) => self.warn(&warning),
            News::Waiting(wait) => note(format_args!("Waiting {:.1} s for the start", wait.as_secs_f64())),
            News::Live { processes, probes, sets, backend } => {
                let noun = if processes == 1 { "process" } else { "processes" };
                let sets = if sets.is_empty() { "waiting for a library".into() } else { sets.join(", ") };
                let slow = if backend == Backend::Multi { "" } else { ", as perf events" };
                note(format_args!("Tracing {processes} {noun} with {probes} probes{slow} ({sets}). Ctrl-C stops."));
            }
            News::Progress { elapsed, totals, bytes } => self.status.draw(elapsed, || {
                let seconds = elapsed.as_secs_f64();
                format!("{seconds:.1} s, {} events, {} lost, {}", totals.events, totals.lost, show_bytes(bytes))
            }),
            News::WindowClosed => {}
            News::WindowWritten(path) => {
                self.clear();
                note(format_args!("Wrote {}", path.display()));
            }
        }
    }

    fn warn(&mut self, warning: &str) {
        if self.warned.insert(warning.into()) {
            self.clear();
            warn(warning);
        }
    }

    pub fn clear(&mut self) {
        self.status.clear();
    }
}
