//! `slowdown`: steps have become slower and stayed so, within a recording or against a baseline.

use std::time::{Duration, UNIX_EPOCH};

use super::facts::Facts;
use super::report::{Finding, Kind};
use crate::timeline::UnixNanos;
use crate::units::show_nanos;

/// On each side of a change.
const MIN_STEPS: usize = 5;
/// The new middle step over the old one, and the least difference between them.
const MIN_RATIO: f64 = 1.3;
const MIN_RATIO_TO_BASELINE: f64 = 1.2;
const MIN_NANOS: f64 = 4e6;
/// A change that has lasted less than this may be any passing spell. A scheduler can be unkind for longer.
const MIN_LASTED_NANOS: f64 = 5e8;
const SCHEDULER_NANOS: f64 = 5e9;
/// Collectives may recur many times a step at uneven distances, so at most this many means of them stand for steps.
const MAX_MEANS: usize = 64;

/// Of the times at which each sort of collective was entered, those of the rarest that still recurs.
pub fn rarest(rhythms: impl Iterator<Item = Vec<UnixNanos>>) -> Vec<UnixNanos> {
    let recurring: Vec<_> = rhythms.filter(|beats| beats.len() > MIN_STEPS).collect();
    let span = |beats: &Vec<UnixNanos>| beats[beats.len() - 1].since(beats[0]);
    let longest = recurring.iter().map(span).max().unwrap_or(0);
    recurring
        .into_iter()
        .filter(|beats| span(beats) >= longest / 4 * 3)
        .min_by_key(|beats| (beats.len(), beats[0]))
        .unwrap_or_default()
}

/// When each step began, and how long it took.
pub fn series(facts: &Facts) -> Vec<(UnixNanos, f64)> {
    if let Some(steps) = facts.steps.values().max_by_key(|steps| steps.len()) {
        return steps.iter().map(|step| (UnixNanos(step.end.0 - step.length as i64), step.length as f64)).collect();
    }
    let stride = facts.beats.len().div_ceil(MAX_MEANS).max(1);
    let marks: Vec<_> = facts.beats.iter().step_by(stride).collect();
    marks.windows(2).map(|pair| (*pair[0], pair[1].since(*pair[0]) as f64 / stride as f64)).collect()
}

fn quantile(steps: &[(UnixNanos, f64)], share: f64) -> f64 {
    let mut lengths: Vec<_> = steps.iter().map(|step| step.1).collect();
    lengths.sort_by(f64::total_cmp);
    lengths[((lengths.len() - 1) as f64 * share).round() as usize]
}

fn is_slower(before: &[(UnixNanos, f64)], after: &[(UnixNanos, f64)], ratio: f64) -> Option<(f64, f64)> {
    let (old, new) = (quantile(before, 0.5), quantile(after, 0.5));
    (new >= ratio * old && new - old >= MIN_NANOS && quantile(after, 0.1) > quantile(before, 0.75))
        .then_some((old, new))
}

pub fn find(facts: &Facts, baseline: Option<&Facts>, caveats: &mut Vec<String>) -> Option<Finding> {
    let steps = series(facts);
    let change =
        |(old, new): (f64, f64)| format!("from {} to {} ({:.1} times)", show_nanos(old), show_nanos(new), new / old);
    if let Some(at) = turning_point(&steps) {
        let (before, after) = steps.split_at(at);
        let lasts = is_slower(before, &after[after.len() - MIN_STEPS..], MIN_RATIO).is_some();
        if let Some(lengths) = is_slower(before, after, MIN_RATIO).filter(|_| lasts) {
            let when = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(after[0].0.0.max(0) as u64));
            let (into, change) = (show_nanos(after[0].0.since(steps[0].0) as f64), change(lengths));
            let Some(doubt) = doubt(facts, after, lengths) else {
                let summary = format!("Steps slowed {change} at {when}, {into} in, and stayed so.");
                return Some(Finding::new(Kind::Slowdown, summary));
            };
            caveats.push(format!("steps slowed {change} {doubt}; a longer recording would show whether that lasts"));
        }
    }
    let usual = series(baseline?);
    if usual.len().min(steps.len()) < 2 {
        caveats.push("there are too few steps to compare with the baseline".into());
        return None;
    }
    let summary = format!(
        "Against the baseline, steps have slowed {}.",
        change(is_slower(&usual, &steps, MIN_RATIO_TO_BASELINE)?)
    );
    Some(Finding::new(Kind::Slowdown, summary))
}

/// Why the slow steps at the end may be only a spell.
fn doubt(facts: &Facts, slow: &[(UnixNanos, f64)], (old, new): (f64, f64)) -> Option<String> {
    let (first, last) = (slow.first()?, slow.last()?);
    let lasted = last.0.since(first.0) as f64 + last.1;
    let run_queue = facts.activity.iter().filter_map(|it| it.run_queue).max().unwrap_or(0) as f64;
    let span = format!("for the last {}", show_nanos(lasted));
    if lasted < MIN_LASTED_NANOS {
        return Some(span);
    }
    (lasted < SCHEDULER_NANOS && run_queue * 1.5 >= lasted * (1.0 - old / new))
        .then(|| format!("{span}, which waits for a CPU can explain"))
}

/// The split that best parts short steps from long ones. Logarithms keep one very long step from deciding it.
fn turning_point(steps: &[(UnixNanos, f64)]) -> Option<usize> {
    let sums = steps.iter().scan(0.0, |sum, step| {
        *sum += step.1.max(1.0).ln();
        Some(*sum)
    });
    let sums: Vec<f64> = sums.collect();
    let (count, total) = (steps.len() as f64, *sums.last()?);
    let score = |&at: &usize| (at as f64 * total / count - sums[at - 1]) / (at as f64 * (count - at as f64)).sqrt();
    let least = MIN_STEPS.max(steps.len() / 10);
    (least..=steps.len().checked_sub(least)?).max_by(|a, b| score(a).total_cmp(&score(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::analysis::facts::Activity;

    fn verdict(milliseconds: &[&[i64]]) -> Option<String> {
        under_contention(milliseconds, 0).0
    }

    fn under_contention(milliseconds: &[&[i64]], run_queue_ms: u64) -> (Option<String>, Vec<String>) {
        let beats = milliseconds
            .concat()
            .into_iter()
            .scan(0, |time, length| Some(UnixNanos(std::mem::replace(time, *time + length * 1_000_000))));
        let activity = vec![Activity { run_queue: Some(run_queue_ms * 1_000_000), ..Activity::default() }];
        let (facts, mut caveats) = (Facts { beats: beats.collect(), activity, ..Facts::default() }, Vec::new());
        (find(&facts, None, &mut caveats).map(|finding| finding.summary), caveats)
    }

    #[test]
    fn a_change_that_is_brief_or_that_a_busy_host_explains_is_a_caveat_until_it_has_lasted() {
        let (finding, caveats) = under_contention(&[&[5; 20], &[12; 20]], 0);
        assert!(finding.is_none() && caveats[0].contains("for the last 228.0 ms;"), "{caveats:?}");
        let (finding, caveats) = under_contention(&[&[32; 20], &[56; 20]], 1200);
        assert!(finding.is_none() && caveats[0].contains("waits for a CPU"), "{caveats:?}");
        assert!(under_contention(&[&[32; 20], &[56; 20]], 100).0.is_some());
        assert!(under_contention(&[&[32; 20], &[56; 100]], 4000).0.is_some());
    }

    #[test]
    fn a_lasting_change_is_found_with_its_moment() {
        let summary = verdict(&[&[100; 20], &[150; 20]]).unwrap();
        assert!(summary.contains("from 100.0 ms to 150.0 ms") && summary.contains("2.0 s in"), "{summary}");
    }

    #[test]
    fn a_checkpoint_a_passing_spell_and_a_warm_up_are_not_slowdowns() {
        assert_eq!(verdict(&[&[100; 20], &[9000], &[100; 6]]), None);
        assert_eq!(verdict(&[&[100; 15], &[200; 20], &[100; 7]]), None);
        assert_eq!(verdict(&[&[300; 10], &[100; 20]]), None);
    }
}
