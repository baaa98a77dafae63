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
            let into = show_nanos(after[0].0.since(steps[0].0) as f64);
            return Some(Finding::new(
                Kind::Slowdown,
                format!("Steps slowed {} at {when}, {into} in, and stayed so.", change(lengths)),
            ));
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

    fn verdict(milliseconds: &[&[i64]]) -> Option<String> {
        let beats = milliseconds
            .concat()
            .into_iter()
            .scan(0, |time, length| Some(UnixNanos(std::mem::replace(time, *time + length * 1_000_000))));
        find(&Facts { beats: beats.collect(), ..Facts::default() }, None, &mut Vec::new())
            .map(|finding| finding.summary)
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
