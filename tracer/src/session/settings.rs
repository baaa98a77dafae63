//! What a session probes, and how much that may cost.

use std::time::Duration;

use super::Window;
use crate::capture::Attachment;
use crate::libraries::set_named;
use crate::target::selection::Selector;
use crate::timeline::SetDefault;

/// The share of a thread's time that the hot sets get when no budget is given.
const HOT_SHARE: f64 = 0.1;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The share of a thread's time that all probes together may take.
    pub max_overhead: Option<f64>,
    pub window: Window,
    /// Processes that appear and belong to one of these are added.
    pub follow: Vec<Selector>,
    pub records_only_probed: bool,
    pub sampling: Option<Sampling>,
    /// Sample the threads that use a device, for the waits that are too many to probe.
    pub samples_waits: bool,
    pub samples_stacks: bool,
    /// Sample the connections of the communicators that cross a network.
    pub samples_network: bool,
    /// The probes have been turned on.
    pub is_live: bool,
}

/// Sets that run only now and then, on what the others leave of the budget.
#[derive(Clone, Debug)]
pub struct Sampling {
    pub sets: Vec<&'static str>,
    pub period: Duration,
    pub is_resting: bool,
}

impl Settings {
    pub(super) fn share(&self) -> Option<f64> {
        Some(self.max_overhead.unwrap_or(HOT_SHARE)).filter(|&share| share < 1.0)
    }

    /// Whether it is among the first to give way.
    pub(super) fn budgets(&self, attachment: &Attachment) -> bool {
        match &self.sampling {
            Some(sampling) => sampling.sets.contains(&&*attachment.group.description.set),
            None => self.max_overhead.is_some() || is_hot(attachment),
        }
    }
}

/// The probes of `--function` belong to no set that a library declares, and count as hot.
fn is_hot(attachment: &Attachment) -> bool {
    set_named(&attachment.group.description.set).is_none_or(|set| set.default == SetDefault::Off)
}
