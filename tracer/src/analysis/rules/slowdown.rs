//! `slowdown`: steps have become slower and stayed so, within a recording or against a baseline.

use crate::analysis::facts::Facts;
use crate::timeline::UnixNanos;

/// On each side of a change.
const MIN_STEPS: usize = 5;
/// The new median step over the old one, and the least difference between them.
const MIN_RATIO: f64 = 1.3;
const MIN_RATIO_TO_BASELINE: f64 = 1.2;
const MIN_NANOS: f64 = 4e6;
/// A change that has lasted less than this may be any passing spell. A scheduler can be unkind for longer.
const MIN_LASTED_NANOS: f64 = 5e8;
const SCHEDULER_NANOS: f64 = 5e9;
/// Collectives may recur many times a step at uneven distances, so at most this many means of them stand for steps.
const MAX_MEANS: usize = 64;

/// The median step before and after, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change {
    pub old: f64,
    pub new: f64,
}

#[derive(Debug, PartialEq)]
pub enum Slowdown {
    /// `into` counts from the first step.
    Since {
        change: Change,
        time: UnixNanos,
        into: u64,
    },
    AgainstBaseline(Change),
}

#[derive(Debug, PartialEq)]
pub enum Doubt {
    /// The slow steps at the end may be only a spell.
    Brief {
        change: Change,
        lasted: f64,
        is_explained_by_cpu: bool,
    },
    TooFewForBaseline,
}

#[derive(Clone, Copy)]
pub struct StepTime {
    start: UnixNanos,
    nanos: f64,
}

pub fn step_times(facts: &Facts) -> Vec<StepTime> {
    if let steps @ [_, ..] = facts.most_steps() {
        return steps.iter().map(|step| StepTime { start: step.start(), nanos: step.mean(step.length) }).collect();
    }
    let stride = facts.beats.len().div_ceil(MAX_MEANS).max(1);
    let marks: Vec<_> = facts.beats.iter().copied().step_by(stride).collect();
    marks
        .windows(2)
        .map(|pair| StepTime { start: pair[0], nanos: pair[1].since(pair[0]) as f64 / stride as f64 })
        .collect()
}

pub fn find(facts: &Facts, baseline: Option<&Facts>, doubts: &mut Vec<super::Doubt>) -> Option<Slowdown> {
    let steps = step_times(facts);
    if let Some((before, after)) = turning_point(&steps).map(|at| steps.split_at(at))
        && let Some(change) = slowed(before, after, MIN_RATIO)
        && slowed(before, &after[after.len() - MIN_STEPS..], MIN_RATIO).is_some()
    {
        let time = after[0].start;
        match doubt(facts, after, change) {
            Some(doubt) => doubts.push(super::Doubt::Slowdown(doubt)),
            None => return Some(Slowdown::Since { change, time, into: time.since(steps[0].start) }),
        }
    }
    let usual = step_times(baseline?);
    if usual.len().min(steps.len()) < 2 {
        doubts.push(super::Doubt::Slowdown(Doubt::TooFewForBaseline));
        return None;
    }
    slowed(&usual, &steps, MIN_RATIO_TO_BASELINE).map(Slowdown::AgainstBaseline)
}

fn percentile(steps: &[StepTime], percent: f64) -> f64 {
    let mut lengths: Vec<_> = steps.iter().map(|step| step.nanos).collect();
    lengths.sort_by(f64::total_cmp);
    lengths[((lengths.len() - 1) as f64 * percent / 100.0).round() as usize]
}

fn slowed(before: &[StepTime], after: &[StepTime], ratio: f64) -> Option<Change> {
    let old = percentile(before, 50.0);
    let new = percentile(after, 50.0);
    let is_clear = percentile(after, 10.0) > percentile(before, 75.0);
    (new >= ratio * old && new - old >= MIN_NANOS && is_clear).then_some(Change { old, new })
}

fn doubt(facts: &Facts, slow: &[StepTime], change: Change) -> Option<Doubt> {
    let last = slow.last()?;
    let lasted = last.start.since(slow[0].start) as f64 + last.nanos;
    if lasted < MIN_LASTED_NANOS {
        return Some(Doubt::Brief { change, lasted, is_explained_by_cpu: false });
    }
    let run_queue = facts.activities().filter_map(|activity| activity.run_queue).max().unwrap_or(0) as f64;
    let lost = lasted * (1.0 - change.old / change.new);
    let is_explained_by_cpu = lasted < SCHEDULER_NANOS && run_queue * 1.5 >= lost;
    is_explained_by_cpu.then_some(Doubt::Brief { change, lasted, is_explained_by_cpu })
}

/// The split that best parts short steps from long ones. Logarithms keep one very long step from deciding it.
fn turning_point(steps: &[StepTime]) -> Option<usize> {
    let mut total = 0.0;
    let mut sums = Vec::new();
    for step in steps {
        total += step.nanos.max(1.0).ln();
        sums.push(total);
    }
    let count = steps.len() as f64;
    let score = |&at: &usize| (at as f64 * total / count - sums[at - 1]) / (at as f64 * (count - at as f64)).sqrt();
    let least = MIN_STEPS.max(steps.len() / 10);
    (least..=steps.len().checked_sub(least)?).max_by(|a, b| score(a).total_cmp(&score(b)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::facts::RankFacts;
    use crate::analysis::rules;

    fn judge(milliseconds: &[&[i64]], run_queue_ms: u64) -> (Option<Slowdown>, Vec<rules::Doubt>) {
        let beats = milliseconds
            .concat()
            .into_iter()
            .scan(0, |time, length| Some(UnixNanos(std::mem::replace(time, *time + length * 1_000_000))));
        let mut rank = RankFacts::default();
        rank.activity.run_queue = Some(run_queue_ms * 1_000_000);
        let mut doubts = Vec::new();
        (find(&Facts { beats: beats.collect(), ranks: vec![rank], ..Facts::default() }, None, &mut doubts), doubts)
    }

    fn brief(milliseconds: &[&[i64]], run_queue_ms: u64) -> (f64, bool) {
        match judge(milliseconds, run_queue_ms) {
            (None, doubts)
                if let [rules::Doubt::Slowdown(Doubt::Brief { lasted, is_explained_by_cpu, .. })] = doubts[..] =>
            {
                (lasted, is_explained_by_cpu)
            }
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_change_that_is_brief_or_that_a_busy_host_explains_is_a_caveat_until_it_has_lasted() {
        assert_eq!(brief(&[&[5; 20], &[12; 20]], 0), (228e6, false));
        assert!(brief(&[&[32; 20], &[56; 20]], 1200).1);
        assert!(judge(&[&[32; 20], &[56; 20]], 100).0.is_some());
        assert!(judge(&[&[32; 20], &[56; 100]], 4000).0.is_some());
    }

    #[test]
    fn a_lasting_change_is_found_with_its_moment() {
        let change = Change { old: 100e6, new: 150e6 };
        let expected = Slowdown::Since { change, time: UnixNanos(2_000_000_000), into: 2_000_000_000 };
        assert_eq!(judge(&[&[100; 20], &[150; 20]], 0).0, Some(expected));
    }

    #[test]
    fn a_checkpoint_a_passing_spell_and_a_warm_up_are_not_slowdowns() {
        assert_eq!(judge(&[&[100; 20], &[9000], &[100; 6]], 0).0, None);
        assert_eq!(judge(&[&[100; 15], &[200; 20], &[100; 7]], 0).0, None);
        assert_eq!(judge(&[&[300; 10], &[100; 20]], 0).0, None);
    }
}
