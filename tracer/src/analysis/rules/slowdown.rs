//! `slowdown`: steps have become slower and stayed so, within a recording or against a baseline.
//!
//! A host that runs ahead takes its steps in bursts: quick ones while the device's queue fills, and a long one when it
//! waits. So steps are compared singly, and then joined in twos, fours and so on, which evens the bursts out.

use crate::analysis::Evidence;
use crate::analysis::facts::Facts;
use crate::analysis::facts::steps::Step;
use crate::analysis::job::Rank;
use crate::timeline::UnixNanos;

/// On each side of a change: steps, and the stretches that they are joined into.
pub const MIN_STEPS: u64 = 5;
const MIN_STRETCHES: usize = 3;
/// The new median step over the old one, and the least difference between them.
const MIN_RATIO: f64 = 1.3;
const MIN_RATIO_TO_BASELINE: f64 = 1.2;
const MIN_NANOS: f64 = 4e6;
/// A change that has lasted less than this may be any passing spell. A scheduler can be unkind for longer.
const MIN_LASTED_NANOS: f64 = 5e8;
const SCHEDULER_NANOS: f64 = 5e9;
/// A host can be this many launches ahead of its device.
const QUEUE_ENTRIES: f64 = 1024.0;
/// Earlier changes that are passed over in the search for the last.
const MAX_CHANGES: usize = 8;
/// Against a baseline, steps are joined until about this many stretches are left.
const BASELINE_STRETCHES: usize = 16;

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
    /// The quick steps may be those of a host that was filling its device's queue.
    RanAhead(Change),
    TooFewForBaseline,
}

/// The steps of the rank that shows them best.
pub struct Steps<'a> {
    pub rank: Rank,
    all: &'a [Step],
    /// `None` if the host's pace is the job's.
    lead: Option<Lead>,
    /// The longest that any rank has waited for a CPU.
    run_queue: f64,
}

/// What limits how far a host gets ahead.
#[derive(Clone, Copy)]
struct Lead {
    most_steps: f64,
    /// For steps that do not say for themselves.
    drains_a_nano: f64,
}

fn total(steps: &[Step]) -> Step {
    let mut total = Step::default();
    for step in steps {
        total.add(step);
    }
    total
}

fn nanos(step: &Step) -> f64 {
    step.mean(step.length)
}

impl<'a> Steps<'a> {
    pub fn of(evidence: &Evidence<'a>) -> Option<Self> {
        let Evidence { meta, facts, job, .. } = evidence;
        let process = facts.with_most_steps().or(facts.needs_beats_of())?;
        let rank = job.ranks().find(|rank| rank.process == process).unwrap_or(Rank::of(meta, process));
        let all = facts.steps_or_beats();
        let activity = facts.activity(process);
        let whole = total(all);
        let lead = Lead {
            most_steps: QUEUE_ENTRIES * (whole.count as f64 / activity.collectives.max(1) as f64).min(1.0),
            drains_a_nano: if facts.beats.is_empty() {
                0.0
            } else {
                activity.drains as f64 / whole.length.max(1) as f64
            },
        };
        // Even in a profiler's trace, the steps are the host's.
        let runs_ahead = evidence.runs_ahead(rank) || activity.is_device_timed && facts.beats.is_empty();
        let run_queue = facts.activities().filter_map(|activity| activity.run_queue).max().unwrap_or(0) as f64;
        Some(Self { rank, all, lead: runs_ahead.then_some(lead), run_queue })
    }

    pub fn count(&self) -> u64 {
        total(self.all).count
    }

    /// Whether the host is held back often enough for a change in the device's pace to show.
    pub fn show_the_pace(&self) -> bool {
        self.are_paced(&self.all[..self.all.len() / 2], MIN_STEPS as f64)
    }

    /// Whether the device must have kept up with these steps.
    fn are_paced(&self, steps: &[Step], fewest_drains: f64) -> bool {
        let Some(lead) = self.lead else { return true };
        let whole = total(steps);
        let drains = whole.drains as f64 + lead.drains_a_nano * whole.length as f64;
        // With a full queue, it waits in every step.
        let blocked = steps.iter().filter(|step| step.synchronization >= step.length / 4).count();
        drains >= fewest_drains
            || blocked * 2 > steps.len()
            || whole.count as f64 * (1.0 - 1.0 / MIN_RATIO) > lead.most_steps
    }

    /// A slowdown at any scale, or else the first doubt.
    fn judge(&self) -> Option<Result<Slowdown, Doubt>> {
        let mut doubt = None;
        let mut stretches = self.all.to_vec();
        while stretches.len() >= 2 * MIN_STRETCHES {
            match self.last_change(&stretches) {
                Some(Ok(slowdown)) => return Some(Ok(slowdown)),
                Some(Err(new)) => _ = doubt.get_or_insert(new),
                None => {}
            }
            stretches = joined(&stretches, 2);
        }
        doubt.or_else(|| self.slow_end()).map(Err)
    }

    /// The last steps are slow, and too few to judge.
    fn slow_end(&self) -> Option<Doubt> {
        let (before, last) = self.all.split_last_chunk::<2>().filter(|(before, _)| total(before).count >= MIN_STEPS)?;
        let change = slowed(before, last, MIN_RATIO)
            .filter(|change| last.iter().all(|it| nanos(it) >= MIN_RATIO * change.old))?;
        Some(Doubt::Brief { change, lasted: total(last).length as f64, is_explained_by_cpu: false })
    }

    fn last_change(&self, stretches: &[Step]) -> Option<Result<Slowdown, Doubt>> {
        let mut doubt = None;
        // The usual pace is taken from `from` on, and a change is looked for from `searched` on.
        let mut from = 0;
        let mut searched = 0;
        for _ in 0..MAX_CHANGES {
            let Some(at) = turning_point(&stretches[searched..]).map(|at| searched + at) else { break };
            let (before, after) = stretches[from..].split_at(at - from);
            searched = at;
            let Some(change) =
                slowed(before, after, MIN_RATIO).filter(|_| slowed(before, last_steps(after), MIN_RATIO).is_some())
            else {
                continue;
            };
            if !self.are_paced(before, 2.0) {
                doubt = Some(Doubt::RanAhead(change));
                from = at;
                continue;
            }
            let time = after[0].start();
            let slowdown = Slowdown::Since { change, time, into: time.since(self.all[0].start()) };
            return Some(self.brevity(before, after, change).map_or(Ok(slowdown), Err));
        }
        doubt.map(Err)
    }

    fn brevity(&self, before: &[Step], after: &[Step], change: Change) -> Option<Doubt> {
        let lasted = total(after).length as f64;
        let is_slow = |step: &Step| nanos(step) >= change.old.midpoint(change.new);
        let spells = before.chunk_by(|a, b| is_slow(a) == is_slow(b)).filter(|spell| is_slow(&spell[0]));
        let longest_spell = spells.map(|spell| total(spell).count).max().unwrap_or(0);
        let lost = lasted * (1.0 - change.old / change.new);
        let is_explained_by_cpu = (MIN_LASTED_NANOS..SCHEDULER_NANOS).contains(&lasted) && self.run_queue * 1.5 >= lost;
        let has_passed_before = total(after).count <= longest_spell;
        (lasted < MIN_LASTED_NANOS || is_explained_by_cpu || has_passed_before).then_some(Doubt::Brief {
            change,
            lasted,
            is_explained_by_cpu,
        })
    }
}

pub fn find(evidence: &Evidence, baseline: Option<&Facts>, doubts: &mut Vec<super::Doubt>) -> Option<Slowdown> {
    match Steps::of(evidence).and_then(|steps| steps.judge()) {
        Some(Ok(slowdown)) => return Some(slowdown),
        Some(Err(doubt)) => doubts.push(super::Doubt::Slowdown(doubt)),
        None => {}
    }
    let evened =
        |facts: &Facts| joined(facts.steps_or_beats(), (facts.steps_or_beats().len() / BASELINE_STRETCHES).max(1));
    let usual = evened(baseline?);
    let today = evened(evidence.facts);
    if usual.len().min(today.len()) < 2 {
        doubts.push(super::Doubt::Slowdown(Doubt::TooFewForBaseline));
        return None;
    }
    slowed(&usual, &today, MIN_RATIO_TO_BASELINE).map(Slowdown::AgainstBaseline)
}

/// From the end, since that is where a slowdown must show.
fn joined(steps: &[Step], each: usize) -> Vec<Step> {
    steps.rchunks_exact(each).rev().map(total).collect()
}

/// The fewest at the end that may stand on one side of a change.
fn last_steps(steps: &[Step]) -> &[Step] {
    &steps[steps.len() - fewest(steps.iter().rev()).unwrap_or(steps.len())..]
}

fn fewest<'a>(mut steps: impl Iterator<Item = &'a Step>) -> Option<usize> {
    let mut count = 0u64;
    let last = steps.by_ref().enumerate().position(|(index, step)| {
        count = count.saturating_add(step.count);
        count >= MIN_STEPS && index + 1 >= MIN_STRETCHES
    });
    Some(last? + 1)
}

fn percentile(steps: &[Step], percent: f64) -> f64 {
    let mut lengths: Vec<_> = steps.iter().map(nanos).collect();
    lengths.sort_by(f64::total_cmp);
    lengths[((lengths.len() - 1) as f64 * percent / 100.0).round() as usize]
}

fn slowed(before: &[Step], after: &[Step], ratio: f64) -> Option<Change> {
    let old = percentile(before, 50.0);
    let new = percentile(after, 50.0);
    let is_clear = percentile(after, 10.0) > percentile(before, 75.0);
    (new >= ratio * old && new - old >= MIN_NANOS && is_clear).then_some(Change { old, new })
}

/// The split that best parts short steps from long ones. Logarithms keep one very long step from deciding it.
fn turning_point(steps: &[Step]) -> Option<usize> {
    let mut total = 0.0;
    let mut sums = Vec::new();
    for step in steps {
        total += nanos(step).max(1.0).ln();
        sums.push(total);
    }
    let count = steps.len() as f64;
    let score = |&at: &usize| (at as f64 * total / count - sums[at - 1]) / (at as f64 * (count - at as f64)).sqrt();
    let places = fewest(steps.iter())?..=steps.len() - fewest(steps.iter().rev())?;
    places.max_by(|a, b| score(a).total_cmp(&score(b)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::facts::steps::coalesce;
    use crate::timeline::ProcessId;

    const RUNS_AHEAD: Option<Lead> = Some(Lead { most_steps: 200.0, drains_a_nano: 0.0 });

    /// A negative time is a step in which the host waited for its device to finish.
    fn judge_with(milliseconds: &[&[i64]], run_queue_ms: u64, lead: Option<Lead>) -> Option<Result<Slowdown, Doubt>> {
        let mut all = Vec::new();
        let mut end = UnixNanos(0);
        for time in milliseconds.concat() {
            let length = time.unsigned_abs() * 1_000_000;
            end = end.plus(length);
            all.push(Step { count: 1, end, length, drains: (time < 0).into(), ..Step::default() });
            coalesce(&mut all, 512);
        }
        let rank = Rank { number: None, process: ProcessId(0) };
        Steps { rank, all: &all, lead, run_queue: run_queue_ms as f64 * 1e6 }.judge()
    }

    fn is_found(milliseconds: &[&[i64]], run_queue_ms: u64) -> bool {
        matches!(judge_with(milliseconds, run_queue_ms, None), Some(Ok(_)))
    }

    fn brief(milliseconds: &[&[i64]], run_queue_ms: u64) -> (f64, bool) {
        match judge_with(milliseconds, run_queue_ms, None) {
            Some(Err(Doubt::Brief { lasted, is_explained_by_cpu, .. })) => (lasted, is_explained_by_cpu),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_change_that_is_brief_or_that_a_busy_host_explains_is_a_doubt_until_it_has_lasted() {
        assert_eq!(brief(&[&[5; 20], &[12; 20]], 0), (240e6, false));
        assert!(brief(&[&[32; 20], &[56; 20]], 1200).1);
        assert!(is_found(&[&[32; 20], &[56; 20]], 100));
        assert!(is_found(&[&[32; 20], &[56; 100]], 4000));
    }

    #[test]
    fn a_lasting_change_is_found_with_its_moment() {
        let change = Change { old: 100e6, new: 150e6 };
        let expected = Slowdown::Since { change, time: UnixNanos(2_000_000_000), into: 2_000_000_000 };
        assert_eq!(judge_with(&[&[100; 20], &[150; 20]], 0, None), Some(Ok(expected)));
    }

    #[test]
    fn a_change_is_found_in_the_last_few_steps_of_a_long_run_and_after_a_spell_that_passed() {
        assert!(is_found(&[&[100; 95], &[150; 5]], 0));
        assert!(is_found(&[&[100; 40_000], &[150; 10]], 0));
        assert!(is_found(&[&[100; 50], &[300; 12], &[100; 50], &[150; 15]], 0));
    }

    #[test]
    fn a_checkpoint_a_passing_spell_and_a_warm_up_are_not_slowdowns() {
        assert!(!is_found(&[&[100; 20], &[9000], &[100; 6]], 0));
        assert!(!is_found(&[&[100; 15], &[200; 20], &[100; 7]], 0));
        assert!(!is_found(&[&[300; 10], &[100; 20]], 0));
        assert!(!is_found(&[&[100; 50], &[300; 10], &[100; 50], &[300; 10]], 0));
    }

    #[test]
    fn a_queue_that_fills_is_no_slowdown() {
        let judged = judge_with(&[&[-1000], &[9; 12], &[85; 40]], 0, RUNS_AHEAD);
        assert!(matches!(judged, Some(Err(Doubt::RanAhead(_)))), "{judged:?}");
    }

    #[test]
    fn a_slow_device_is_found_behind_a_host_that_waits_only_every_tenth_step() {
        let ten = |wait: i64| [&[9; 9][..], &[-wait]].concat().repeat(12);
        assert!(matches!(judge_with(&[&ten(770), &ten(1600)], 0, RUNS_AHEAD), Some(Ok(_))));
        assert!(!matches!(judge_with(&[&ten(770), &ten(770)], 0, RUNS_AHEAD), Some(Ok(_))));
    }
}
