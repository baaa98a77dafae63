//! What a late rank costs. A host's lateness holds up the step only from when its device has run out of work.

use super::pace::Pace;
use super::{MIN_DOMINANCE, MIN_SHARE};

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// Of the job's time.
    pub share: f64,
    /// For some of that, the device may still have had work.
    pub is_upper_bound: bool,
}

impl Cost {
    pub fn exactly(share: f64) -> Self {
        Self { share, is_upper_bound: false }
    }

    pub fn up_to(share: f64) -> Self {
        Self { share, is_upper_bound: true }
    }
}

/// A rank against one that does like work at the usual pace.
pub struct Comparison {
    pub own: Pace,
    pub usual: Pace,
    /// The share of its time by which it is busier than it should be.
    pub excess: f64,
    /// In nanoseconds, of the collectives that it came late to.
    pub mean_lateness: f64,
    pub is_stage: bool,
}

impl Comparison {
    /// For a host that runs ahead. `None` if its device may have had work all along.
    pub fn cost_behind_device(&self) -> Option<Cost> {
        let Self { own, usual, excess, .. } = *self;
        let by_waits = self.by_waits();
        // A stage has slack at the start of a step, while the work comes down the pipeline.
        if self.is_stage {
            return by_waits;
        }
        let idle = own.before_forward - usual.before_forward;
        let before_backward = own.before_backward - usual.before_backward;
        // A forward pass keeps the device no longer than the rest of the step does.
        let beyond_forward = before_backward - (1.0 - own.before_backward);
        if idle >= MIN_SHARE && idle + MIN_SHARE >= excess {
            Some(Cost::exactly(idle))
        } else if by_waits.is_some() {
            by_waits
        } else if beyond_forward >= MIN_SHARE || idle >= MIN_SHARE {
            Some(Cost::up_to(before_backward.max(idle)))
        } else {
            let data_wait = own.data_wait - usual.data_wait;
            (self.is_steps_behind() && data_wait >= 0.5).then_some(Cost::up_to(data_wait))
        }
    }

    /// A host that hardly waits for its device, while its peers do, has no lead left.
    fn by_waits(&self) -> Option<Cost> {
        let Self { own, usual, excess, .. } = *self;
        if excess < MIN_SHARE {
            return None;
        }
        let held_up = (usual.held_up - own.held_up - own.unseen).min(excess);
        if held_up >= MIN_SHARE && held_up >= MIN_DOMINANCE * own.held_up {
            // A blocked launch lasts as long as the device stands still. A wait for the device also takes in its work.
            return Some(Cost { share: held_up, is_upper_bound: usual.is_drained_often || self.is_stage });
        }
        let has_no_lead = usual.is_drained_often || self.is_steps_behind();
        (has_no_lead && excess >= MIN_DOMINANCE * own.waiting).then_some(Cost::up_to(excess))
    }

    /// Hosts whose queues are all full stay within a step of each other.
    fn is_steps_behind(&self) -> bool {
        self.own.step_nanos.is_some_and(|step| self.mean_lateness >= step)
    }
}
