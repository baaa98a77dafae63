//! What a fault truly cost, from the job's own steps with and without it. Times are Unix times, in seconds.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, ensure};
use tracer_tests::job::frameworks::STEPS_AN_EPOCH;

const EPOCH: usize = STEPS_AN_EPOCH as usize;
/// The latest epochs make the baseline, so that it follows a machine whose speed drifts.
const MOST_EPOCHS: usize = 20;
/// Fewer say too little of the noise.
pub const FEWEST_EPOCHS: usize = 5;
/// An attach begins with a look at each process, for which `tracer` takes a core. On a small machine that slows the job.
pub const LOOK_SECONDS: f64 = 2.2;
/// How far one look's toll may be from the mean, as a share of it.
const TOLL_ERROR: f64 = 0.5;
const STANDARD_ERRORS: f64 = 2.5;
/// A delay in a loader's worker, or on a host that is ahead of its device, shows up to this many steps later.
pub const STEPS_OF_LAG: usize = 3;

/// From the end of the step before to its own end.
#[derive(Clone, Debug)]
pub struct Step {
    pub number: usize,
    pub time: Range<f64>,
}

fn length(time: &Range<f64>) -> f64 {
    (time.end - time.start).max(0.0)
}

fn overlap(first: &Range<f64>, second: &Range<f64>) -> f64 {
    length(&(first.start.max(second.start)..first.end.min(second.end)))
}

fn is_within(inner: &Range<f64>, outer: &Range<f64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// The job's steps with no fault. A step is compared with those at the same place in their epochs, since some steps
/// hold a log or a checkpoint.
#[derive(Default)]
pub struct Baseline {
    epochs: Vec<[f64; EPOCH]>,
    /// The seconds that the first look cost the job, in each healthy recording.
    tolls: Vec<f64>,
}

fn look_of(recording: &Range<f64>) -> Range<f64> {
    recording.start..recording.start + LOOK_SECONDS
}

impl Baseline {
    /// Takes the steps that lie in this healthy recording.
    pub fn add(&mut self, steps: &[Step], recording: &Range<f64>) {
        let look = look_of(recording);
        let healthy: Vec<_> = steps.iter().filter(|step| is_within(&step.time, &(look.end..recording.end))).collect();
        for run in healthy.chunks_exact(EPOCH) {
            let mut epoch = [0.0; EPOCH];
            for step in run {
                epoch[step.number % EPOCH] = length(&step.time);
            }
            self.epochs.push(epoch);
        }
        self.epochs.drain(..self.epochs.len().saturating_sub(MOST_EPOCHS));
        let during_look = steps.iter().filter(|step| overlap(&step.time, &look) > 0.0);
        let toll: f64 =
            during_look.map(|step| self.excess(step) * overlap(&step.time, &look) / length(&step.time)).sum();
        self.tolls.push(toll.max(0.0));
    }

    pub fn step_seconds(&self) -> f64 {
        self.epochs.iter().flatten().sum::<f64>() / (self.epochs.len() * EPOCH) as f64
    }

    /// The standard deviation of an epoch's length, as a share of that length.
    pub fn noise(&self) -> f64 {
        let mean = self.step_seconds() * EPOCH as f64;
        let squares: f64 = self.epochs.iter().map(|epoch| (epoch.iter().sum::<f64>() - mean).powi(2)).sum();
        (squares / (self.epochs.len() - 1) as f64).sqrt() / mean
    }

    /// How much longer the step took than it does with no fault.
    fn excess(&self, step: &Step) -> f64 {
        let total: f64 = self.epochs.iter().map(|epoch| epoch[step.number % EPOCH]).sum();
        length(&step.time) - total / self.epochs.len() as f64
    }

    /// How far the excess of so many steps may be off: by their own noise, and by that of the baseline's mean.
    fn error(&self, steps: usize) -> f64 {
        let epochs = steps as f64 / EPOCH as f64;
        let deviation = self.noise() * self.step_seconds() * EPOCH as f64;
        STANDARD_ERRORS * deviation * (epochs + epochs * epochs / self.epochs.len() as f64).sqrt()
    }
}

/// The steps of one recording, held against what they would have been with no fault.
struct Comparison<'a> {
    baseline: &'a Baseline,
    look: Range<f64>,
}

impl Comparison<'_> {
    /// The step's part of what the look usually costs.
    fn toll(&self, step: &Step) -> f64 {
        let tolls = &self.baseline.tolls;
        tolls.iter().sum::<f64>() / tolls.len() as f64 * overlap(&step.time, &self.look) / LOOK_SECONDS
    }

    fn excess(&self, step: &Step) -> f64 {
        self.baseline.excess(step) - self.toll(step)
    }

    fn error(&self, steps: &[&Step]) -> f64 {
        let toll: f64 = steps.iter().map(|step| self.toll(step)).sum();
        self.baseline.error(steps.len()).hypot(TOLL_ERROR * toll)
    }
}

/// A measurement, and the bounds of its error.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Measured {
    pub least: f64,
    pub best: f64,
    pub most: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Of the recording's time, the share that the job would have saved without the fault.
    pub share: Measured,
    /// The most seconds that one delay cost the job.
    pub pause: Measured,
    /// How many delays the recording holds, in whole or in part.
    pub delays: usize,
    /// The job lost more time than the fault took, so something else slowed the machine.
    pub is_disturbed: bool,
}

/// Some of a recording's time, and how much of that was lost.
#[derive(Clone, Copy, Default)]
struct Loss {
    seconds: f64,
    lost: f64,
}

fn share_of(parts: [Loss; 3]) -> f64 {
    parts.iter().map(|part| part.lost).sum::<f64>() / parts.iter().map(|part| part.seconds).sum::<f64>()
}

impl Cost {
    /// `delays` are the times that the job spent in the planted line.
    pub fn measure(baseline: &Baseline, steps: &[Step], delays: &[Range<f64>], recording: &Range<f64>) -> Result<Self> {
        let recorded: Vec<_> = steps.iter().filter(|step| overlap(&step.time, recording) > 0.0).collect();
        ensure!(recorded.len() > 2, "the job took no whole step while it was recorded");
        let comparison = Comparison { baseline, look: look_of(recording) };
        let lost = lost_share(&comparison, &recorded, recording);

        let lag = STEPS_OF_LAG as f64 * baseline.step_seconds();
        let felt = recording.start - lag..recording.end;
        let planted = delays.iter().map(|delay| overlap(delay, &felt)).sum::<f64>() / length(recording);
        let whole_delays = delays.iter().filter(|delay| is_within(delay, recording));
        let pauses = whole_delays.map(|delay| pause(&comparison, steps, delay));
        Ok(Self {
            share: lost.at_most(planted.max(0.0)),
            pause: pauses.max_by(|a, b| a.best.total_cmp(&b.best)).unwrap_or_default(),
            delays: delays.iter().filter(|delay| overlap(delay, recording) > 0.0).count(),
            is_disturbed: lost.least > planted + DISTURBANCE,
        })
    }
}

/// Less than this share of unexplained loss is not worth a mention.
const DISTURBANCE: f64 = 0.02;

/// The recording cuts its first and its last step, and an analysis may count either part or leave it out. The bounds
/// allow for both, and for a delay on either side of the cut.
fn lost_share(comparison: &Comparison, recorded: &[&Step], recording: &Range<f64>) -> Measured {
    let whole_steps = &recorded[1..recorded.len() - 1];
    let middle = Loss {
        seconds: whole_steps.iter().map(|step| length(&step.time)).sum(),
        lost: whole_steps.iter().map(|step| comparison.excess(step)).sum(),
    };
    let [first, last] = [recorded[0], recorded[recorded.len() - 1]].map(|step| {
        let seconds = overlap(&step.time, recording);
        let excess = comparison.excess(step).max(0.0);
        let outside = length(&step.time) - seconds;
        let spread_evenly = excess * seconds / length(&step.time);
        let cases = [spread_evenly, (excess - outside).max(0.0), excess.min(seconds)];
        let [even, least, most] = cases.map(|lost| Loss { seconds, lost });
        [even, least, most, Loss::default()]
    });
    let shares = first.iter().flat_map(|&first| last.map(|last| share_of([first, middle, last])));
    let error = comparison.error(whole_steps) / middle.seconds;
    Measured {
        least: shares.clone().fold(f64::INFINITY, f64::min) - error,
        best: share_of([first[0], middle, last[0]]),
        most: shares.fold(f64::NEG_INFINITY, f64::max) + error,
    }
}

fn pause(comparison: &Comparison, steps: &[Step], delay: &Range<f64>) -> Measured {
    let since = steps.iter().filter(|step| step.time.end > delay.start);
    let count = since.clone().filter(|step| step.time.start < delay.end).count() + STEPS_OF_LAG;
    let delayed: Vec<_> = since.take(count).collect();
    let best: f64 = delayed.iter().map(|step| comparison.excess(step)).sum();
    let error = comparison.error(&delayed);
    Measured { least: best - error, best, most: best + error }.at_most(length(delay))
}

impl Measured {
    /// A fault costs no less than nothing, and no more than the time that it took. What the job lost beyond that is
    /// noise, which may be as large within that time.
    fn at_most(self, limit: f64) -> Self {
        let beyond = (self.best - limit).max(0.0);
        let [least, best, most] = [self.least.min(limit - beyond), self.best, self.most].map(|it| it.clamp(0.0, limit));
        Self { least, best, most }
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [least, best, most] = [self.share.least, self.share.best, self.share.most].map(|share| share * 100.0);
        write!(formatter, "cost {best:.0}% ({least:.0} to {most:.0})")?;
        match self.delays {
            1 => write!(formatter, ", or {:.2} s in one delay", self.pause.best),
            count => write!(formatter, ", or up to {:.2} s in each of {count} delays", self.pause.best),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps from time 0 on, of 0.1 s and this much more. The last of each epoch has a checkpoint of 0.2 s.
    fn steps(count: usize, extra: impl Fn(usize) -> f64) -> Vec<Step> {
        let mut end = 0.0;
        let step = |number| {
            let start = end;
            end += if number % 8 == 7 { 0.3 } else { 0.1 } + extra(number);
            Step { number, time: start..end }
        };
        (0..count).map(step).collect()
    }

    fn baseline(extra: impl Fn(usize) -> f64) -> Baseline {
        let mut baseline = Baseline::default();
        baseline.add(&steps(48, extra), &(-LOOK_SECONDS..100.0));
        baseline
    }

    fn delays_in_each(steps: &[Step], seconds: f64) -> Vec<Range<f64>> {
        steps.iter().map(|step| step.time.start..step.time.start + seconds).collect()
    }

    #[track_caller]
    fn assert_near(value: f64, expected: f64) {
        assert!((value - expected).abs() < 0.005, "{value} is not {expected}");
    }

    #[test]
    fn a_fault_that_doubles_an_epoch_costs_half_of_the_time() {
        let slow = steps(48, |_| 0.125);
        let cost = Cost::measure(&baseline(|_| 0.0), &slow, &delays_in_each(&slow, 0.125), &(0.1..8.1)).unwrap();
        assert_near(cost.share.best, 0.5);
        assert!(cost.share.least > 0.48 && cost.share.most < 0.52, "{cost:?}");
        assert_near(cost.pause.best, 0.125);
        assert!(!cost.is_disturbed);
    }

    #[test]
    fn a_delay_that_the_steps_do_not_show_costs_nothing_even_beside_a_checkpoint() {
        let same = steps(48, |_| 0.0);
        let cost = Cost::measure(&baseline(|_| 0.0), &same, &delays_in_each(&same, 0.05), &(0.55..1.15)).unwrap();
        assert_near(cost.share.most, 0.0);
        assert_eq!(cost.delays, 4);
    }

    #[test]
    fn a_pause_is_what_the_job_lost_and_not_how_long_the_worker_took() {
        let paused = steps(48, |number| if number == 10 { 0.8 } else { 0.0 });
        let cost = Cost::measure(&baseline(|_| 0.0), &paused, &[1.0..2.0, 9.0..9.1], &(0.05..4.05)).unwrap();
        assert_near(cost.pause.best, 0.8);
        assert_near(cost.share.best, 0.2);
    }

    #[test]
    fn a_noisy_baseline_widens_the_bounds() {
        // Epochs take 0.92 and 1.08 s by turns, so four of them are 0.16 s off in one standard deviation.
        let noisy = baseline(|number| if number / 8 % 2 == 0 { -0.01 } else { 0.01 });
        let slow = steps(48, |_| 0.125);
        let share = Cost::measure(&noisy, &slow, &delays_in_each(&slow, 0.2), &(0.1..8.1)).unwrap().share;
        assert_near(share.best, 0.5);
        assert!((0.04..0.1).contains(&(0.5 - share.least)), "{share:?}");
        assert!((0.04..0.1).contains(&(share.most - 0.5)), "{share:?}");
    }

    #[test]
    fn time_lost_to_a_busy_machine_is_not_charged_to_the_fault() {
        let slow = steps(48, |_| 0.125);
        let cost = Cost::measure(&baseline(|_| 0.0), &slow, &delays_in_each(&slow, 0.01), &(0.1..8.1)).unwrap();
        assert!(cost.is_disturbed);
        assert_eq!(cost.share.least, 0.0);
        assert_near(cost.share.most, 0.04);
    }

    #[test]
    fn what_the_first_look_costs_a_healthy_job_is_not_charged_to_a_fault() {
        let looked_at = steps(80, |number| if (1..16).contains(&number) { 0.01 } else { 0.0 });
        let mut baseline = Baseline::default();
        baseline.add(&looked_at, &(0.05..9.0));
        let cost = Cost::measure(&baseline, &looked_at, &delays_in_each(&looked_at, 0.05), &(0.05..4.05)).unwrap();
        assert_near(cost.share.best, 0.0);
        assert!(cost.share.most > 0.01, "{cost:?}");
    }

    #[test]
    fn a_job_that_stood_still_has_no_cost_to_give() {
        assert!(Cost::measure(&baseline(|_| 0.0), &steps(3, |_| 0.0), &[], &(1.0..5.0)).is_err());
    }
}
