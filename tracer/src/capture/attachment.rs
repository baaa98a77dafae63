//! One group of probes in one process, on its way in or out. Nothing here waits.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use tracer_common::Slot;

use super::links::{Lifted, Links, ProbedFile, Refusal, Sites};
use crate::os::task::Task;
use crate::probe::Group;
use crate::timeline::GapCause;

/// After probes could not be placed or lifted.
const RETRY_AFTER: Duration = Duration::from_secs(1);

enum State {
    Out,
    Placing(Task<Result<Links, Refusal>>),
    In(Links),
    /// While its old probes are still there, new ones would double each hit.
    Lifting(Task<Lifted>),
}

/// What came of an attempt to place or lift.
pub enum News {
    Refused(Refusal),
    Warning(String),
}

pub struct Attachment {
    pub id: u32,
    pub group: Arc<Group>,
    pub is_on: bool,
    /// Why the recording has it as paused, if it does.
    pub pause: Option<GapCause>,
    pub(super) slot: u16,
    pub(super) settings: Slot,
    sites: Arc<Sites>,
    state: State,
    not_before: Instant,
    sweep: Option<Task<()>>,
    is_sweep_due: bool,
}

impl Attachment {
    pub(super) fn new(id: u32, group: Arc<Group>, slot: u16, settings: Slot, sites: Sites) -> Self {
        Self {
            id,
            group,
            is_on: false,
            pause: None,
            slot,
            settings,
            sites: Arc::new(sites),
            state: State::Out,
            not_before: Instant::now(),
            sweep: None,
            is_sweep_due: false,
        }
    }

    pub fn file(&self) -> &Arc<ProbedFile> {
        &self.sites.file
    }

    pub fn is_placed(&self) -> bool {
        matches!(self.state, State::In(_))
    }

    pub fn is_placing(&self) -> bool {
        matches!(self.state, State::Placing(_))
    }

    /// Takes in what has become of the last attempt to place or lift.
    pub fn poll(&mut self) -> Option<News> {
        self.sweep_if_due();
        let (links, news) = match &self.state {
            State::Out | State::In(_) => return None,
            State::Placing(task) => match task.poll() {
                Poll::Pending => return None,
                Poll::Ready(Some(Ok(links))) => {
                    self.state = State::In(links);
                    return None;
                }
                Poll::Ready(refusal) => (Vec::new(), refusal.and_then(Result::err).map(News::Refused)),
            },
            State::Lifting(task) => {
                let Poll::Ready(lifted) = task.poll() else { return None };
                let Lifted { kept, warning } = lifted.unwrap_or_default();
                (kept, warning.map(News::Warning))
            }
        };
        if self.is_placing() || !links.is_empty() {
            self.not_before = Instant::now() + RETRY_AFTER;
        }
        self.state = if links.is_empty() { State::Out } else { State::In(links) };
        news
    }

    /// Starts to put the probes in place. They yield nothing until they are turned on.
    pub fn place(&mut self) {
        if matches!(self.state, State::Out) && Instant::now() >= self.not_before {
            let sites = self.sites.clone();
            self.state = State::Placing(Task::spawn("place", move || sites.place()));
        }
    }

    /// Starts to take the probes out. `undebugged` is when the process was last seen with no debugger.
    pub fn lift(&mut self, undebugged: Instant) {
        if let State::In(links) = &mut self.state
            && Instant::now() >= self.not_before
        {
            let links = std::mem::take(links);
            let sites = self.sites.clone();
            self.state = State::Lifting(Task::spawn("lift", move || sites.lift(links, undebugged)));
        }
    }

    /// A forked child has its parent's breakpoints, and would pay for each hit.
    pub fn sweep_children(&mut self) {
        self.is_sweep_due |= self.is_placed();
        self.sweep_if_due();
    }

    fn sweep_if_due(&mut self) {
        self.sweep.take_if(|sweep| sweep.poll().is_ready());
        if self.sweep.is_none() && std::mem::take(&mut self.is_sweep_due) {
            let sites = self.sites.clone();
            self.sweep = Some(Task::spawn("sweep", move || sites.sweep()));
        }
    }

    /// Starts to take the probes out for good. The result is what the user must be told.
    pub(super) fn release(self, undebugged: Instant) -> Task<Option<String>> {
        let Self { sites, state, sweep, .. } = self;
        Task::spawn("release", move || {
            let lift = |links| sites.lift(links, undebugged);
            let lifted = match state {
                State::Out => None,
                State::Placing(task) => task.wait().and_then(Result::ok).map(lift),
                State::In(links) => Some(lift(links)),
                State::Lifting(task) => task.wait(),
            };
            if let Some(sweep) = sweep {
                sweep.wait();
            }
            let Lifted { kept, warning } = lifted?;
            sites.hand_over(kept).or(warning)
        })
    }
}
