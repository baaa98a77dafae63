//! The culprit's steps beside the median rank's. A mean over the ranks would show a slow loader as everyone's backward.

use super::axis::{Axis, Rectangle};
use crate::analysis::Evidence;
use crate::analysis::facts::steps::{self, Step};
use crate::analysis::job::{Rank, Ranks};
use crate::report::names::named;
use crate::text::units::show_nanos;

pub const HEIGHT: f64 = 110.0;
const MAX_BARS: usize = 400;
/// Each is also a class of the page's style.
pub const PARTS: [&str; 6] = ["data", "forward", "backward", "optimizer", "device", "other"];

#[derive(Debug)]
pub struct StepChart {
    pub who: String,
    pub role: &'static str,
    /// The time that the full height stands for, which is the same in all charts.
    pub scale: String,
    pub bars: Vec<Bar>,
}

#[derive(Debug)]
pub struct Bar {
    pub place: Rectangle,
    pub part: &'static str,
    pub title: String,
}

pub fn charts(evidence: &Evidence, culprits: &Ranks, axis: &Axis) -> Vec<StepChart> {
    let facts = evidence.facts;
    let has_steps = |rank: &Rank| !facts.of(rank.process).steps.is_empty();
    let mut shown = Vec::new();
    let lateness = |rank: &Rank| {
        let members = evidence.job.members_of(*rank).iter();
        members.fold(0u64, |sum, &member| sum.saturating_add(facts.meetings.of(member).late_nanos))
    };
    let latest = evidence.job.ranks().filter(has_steps).filter(|rank| lateness(rank) > 0).max_by_key(lateness);
    if let Some(culprit) = culprits.iter().copied().find(has_steps) {
        shown.push((culprit, "at fault"));
    } else if let Some(latest) = latest {
        shown.push((latest, "the latest"));
    }
    let is_other = |rank: &Rank| !culprits.contains(rank) && shown.iter().all(|(own, _)| own != rank);
    let mut others: Vec<_> = evidence.job.ranks().filter(has_steps).filter(is_other).collect();
    others.sort_by_key(|rank| facts.activity(rank.process).blocked);
    if let Some(&median) = others.get(others.len() / 2) {
        shown.push((median, "the median"));
    }

    let steps_of = |rank: Rank| {
        let mut own = facts.of(rank.process).steps.clone();
        steps::coalesce(&mut own, MAX_BARS);
        own
    };
    let all = shown.iter().flat_map(|&(rank, _)| steps_of(rank));
    let longest = all.map(|step| step.mean(step.length)).fold(1.0, f64::max);
    let chart = |(rank, role)| StepChart {
        who: named(evidence.meta, &[rank]),
        role,
        scale: show_nanos(longest),
        bars: steps_of(rank).iter().flat_map(|step| bars(step, longest, axis)).collect(),
    };
    shown.into_iter().map(chart).collect()
}

/// From the bottom up.
fn bars(step: &Step, longest: f64, axis: &Axis) -> Vec<Bar> {
    // Without a device, a rank waits inside its backward pass.
    let device = if step.drains > 0 { step.synchronization } else { 0 };
    let times = [step.data_wait, step.forward, step.backward, step.optimizer, device, step.length];
    let x = axis.x(step.start());
    let whole_width = axis.x(step.end) - x;
    let width = if whole_width > 4.0 { whole_width - 1.0 } else { whole_width.max(0.5) };
    let mut bars = Vec::new();
    let mut left = step.length;
    for (time, part) in times.into_iter().zip(PARTS) {
        let time = time.min(left);
        left -= time;
        let height = HEIGHT * step.mean(time) / longest;
        if height >= 0.1 {
            let y = HEIGHT * (1.0 - step.mean(step.length - left) / longest);
            let title = format!("{part}: {} of {}", show_nanos(step.mean(time)), show_nanos(step.mean(step.length)));
            bars.push(Bar { place: Rectangle { x, y, width, height }, part, title });
        }
    }
    bars
}
