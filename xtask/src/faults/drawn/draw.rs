//! What a trial is, and how its seed decides all of it.

use std::fmt;
use std::ops::Range;

use tracer_tests::job::frameworks::{ACCUMULATION, Plant, STEPS_A_LOG, STEPS_AN_EPOCH, Training};
use tracer_tests::planted;

use super::random::Random;

/// About as many healthy steps as a recording of the default length holds.
const RECORDED_STEPS: u32 = 40;

const HEALTHY_SHARE: f64 = 0.2;
const ALL_SIZES: Range<f64> = 0.02..3.0;
/// A straggler is reported from a size of 0.11, and one stall in a recording from 0.2.
const SIZES_NEAR_THRESHOLDS: Range<f64> = 0.06..0.35;
const NEAR_SHARE: f64 = 0.6;
/// In steps. A recording must hold a whole delay, and steps on both sides of it.
const LONGEST_DELAY: f64 = 15.0;
/// When a fault may start during a recording, as shares of its length.
const STARTS: Range<f64> = 0.1..0.45;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trial {
    pub seed: u32,
    pub job: Training,
    /// None in a healthy trial.
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub rank: usize,
    pub place: Place,
    pub kind: Kind,
    pub rhythm: Rhythm,
    /// The time that it takes in the mean step, as a share of a healthy step. A rare fault takes it all at once.
    pub size: f64,
    pub start: Start,
    /// Which of the visits to its place it delays, where it does not delay all.
    pub offset: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Loader,
    Forward,
    Backward,
    Optimizer,
    Logging,
    Evaluation,
    Checkpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Sleep,
    Compute,
    File,
    Pipe,
    Gc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rhythm {
    /// Once in so many steps.
    Every(u32),
    Once,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    BeforeAttach,
    /// After this share of the recording.
    During(f64),
}

/// The trials of a run, without end.
pub fn trials(run_seed: u64) -> impl Iterator<Item = Trial> {
    let mut random = Random::new(run_seed);
    std::iter::repeat_with(move || Trial::draw(random.bits() as u32))
}

impl Trial {
    pub fn draw(seed: u32) -> Self {
        let mut random = Random::new(seed.into());
        let job = random.pick(&Training::all());
        let is_healthy = random.chance(HEALTHY_SHARE);
        Self { seed, job, fault: (!is_healthy).then(|| Fault::draw(&mut random, job.ranks())) }
    }
}

impl Fault {
    fn draw(random: &mut Random, ranks: usize) -> Self {
        let rank = random.below(ranks);
        let place = random.pick(&Place::ALL);
        let kind = random.pick(&Kind::ALL);
        let rhythm = Rhythm::draw(random, place);
        let sizes = if random.chance(NEAR_SHARE) { SIZES_NEAR_THRESHOLDS } else { ALL_SIZES };
        let largest = sizes.end.min(LONGEST_DELAY / f64::from(rhythm.steps()));
        let size = random.log_between(sizes.start..largest);
        // A single delay before the attach would leave nothing to find.
        let starts_during = rhythm == Rhythm::Once || random.chance(0.3);
        let start = if starts_during { Start::During(random.between(STARTS)) } else { Start::BeforeAttach };
        let offset = random.among(0..=visits_a_delay(place, rhythm) - 1);
        Self { rank, place, kind, rhythm, size, start, offset }
    }

    /// For a job whose healthy step takes this long.
    pub fn plant(&self, step_seconds: f64) -> Plant {
        Plant {
            rank: self.rank,
            place: self.place.name(),
            kind: self.kind.name(),
            seconds: self.size * f64::from(self.rhythm.steps()) * step_seconds,
            every: visits_a_delay(self.place, self.rhythm),
            offset: self.offset,
            is_once: self.rhythm == Rhythm::Once,
        }
    }

    /// As `plant.py:25`.
    pub fn line(&self) -> String {
        planted::line("frameworks/plant.py", self.kind.name()).replace("frameworks/", "")
    }
}

fn visits_a_delay(place: Place, rhythm: Rhythm) -> u32 {
    match rhythm {
        Rhythm::Every(steps) => steps * place.visits_an_epoch() / STEPS_AN_EPOCH,
        Rhythm::Once => 1,
    }
}

impl Rhythm {
    fn draw(random: &mut Random, place: Place) -> Self {
        let shortest = STEPS_AN_EPOCH.div_ceil(place.visits_an_epoch());
        // A fault that is rarer than the end of an epoch would hardly recur in a recording.
        let rarer = (shortest * random.among(2..=6)).min(STEPS_AN_EPOCH);
        random.pick(&[
            Self::Every(shortest),
            Self::Every(shortest),
            Self::Every(shortest),
            Self::Every(rarer),
            Self::Once,
        ])
    }

    /// How many steps share one delay.
    fn steps(self) -> u32 {
        match self {
            Self::Every(steps) => steps,
            Self::Once => RECORDED_STEPS,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Every(1) => "every step",
            Self::Every(_) => "now and then",
            Self::Once => "once",
        }
    }
}

impl Place {
    const ALL: [Self; 7] = [
        Self::Loader,
        Self::Forward,
        Self::Backward,
        Self::Optimizer,
        Self::Logging,
        Self::Evaluation,
        Self::Checkpoint,
    ];

    fn visits_an_epoch(self) -> u32 {
        match self {
            Self::Loader | Self::Forward | Self::Backward => STEPS_AN_EPOCH * ACCUMULATION,
            Self::Optimizer => STEPS_AN_EPOCH,
            Self::Logging => STEPS_AN_EPOCH / STEPS_A_LOG,
            Self::Evaluation | Self::Checkpoint => 1,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Loader => "loader",
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
            Self::Logging => "logging",
            Self::Evaluation => "evaluation",
            Self::Checkpoint => "checkpoint",
        }
    }
}

impl Kind {
    const ALL: [Self; 5] = [Self::Sleep, Self::Compute, Self::File, Self::Pipe, Self::Gc];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sleep => "sleep",
            Self::Compute => "compute",
            Self::File => "file",
            Self::Pipe => "pipe",
            Self::Gc => "gc",
        }
    }
}

impl Start {
    pub fn name(self) -> &'static str {
        match self {
            Self::BeforeAttach => "before the attach",
            Self::During(_) => "during the attach",
        }
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:>10} {:14} ", self.seed, self.job)?;
        let Some(fault) = self.fault else { return write!(formatter, "healthy") };
        write!(formatter, "rank {}, {} in {}, ", fault.rank, fault.kind.name(), fault.place.name())?;
        match fault.rhythm {
            Rhythm::Every(steps @ 2..) => write!(formatter, "every {steps} steps")?,
            rhythm => write!(formatter, "{}", rhythm.name())?,
        }
        write!(formatter, ", size {:.0}%, {}", fault.size * 100.0, fault.start.name())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn faults() -> Vec<Fault> {
        trials(1).take(5000).filter_map(|trial| trial.fault).collect()
    }

    fn share(faults: &[Fault], is_counted: impl Fn(&Fault) -> bool) -> f64 {
        faults.iter().filter(|fault| is_counted(fault)).count() as f64 / faults.len() as f64
    }

    #[test]
    fn a_trial_is_drawn_again_from_its_own_seed_alone() {
        let run: Vec<_> = trials(7).take(300).collect();
        assert!(run.iter().all(|trial| Trial::draw(trial.seed) == *trial));
        let other_seeds: BTreeSet<_> = trials(8).take(300).map(|trial| trial.seed).collect();
        assert_eq!(other_seeds.len(), 300);
        assert!(run.iter().all(|trial| !other_seeds.contains(&trial.seed)));
    }

    #[test]
    fn every_rank_of_every_job_gets_every_kind_in_every_place() {
        let cell = |trial: Trial| trial.fault.map(|it| (trial.job, it.rank, it.place.name(), it.kind.name()));
        let cells: BTreeSet<_> = trials(1).take(50_000).filter_map(cell).collect();
        let ranks: usize = Training::all().into_iter().map(Training::ranks).sum();
        assert_eq!(cells.len(), ranks * 7 * 5);
    }

    #[test]
    fn a_fifth_of_the_trials_are_healthy() {
        assert!((3900..4100).contains(&faults().len()), "{}", faults().len());
    }

    #[test]
    fn sizes_span_their_range_and_most_are_near_the_thresholds() {
        let faults = faults();
        assert_eq!(share(&faults, |fault| (0.02..=3.0).contains(&fault.size)), 1.0);
        assert!(share(&faults, |fault| fault.size < 0.03) > 0.01);
        assert!(share(&faults, |fault| fault.size > 2.0) > 0.005);
        assert!(share(&faults, |fault| (0.05..0.3).contains(&fault.size)) > 0.6);
    }

    #[test]
    fn every_rhythm_comes_with_every_start_that_can_be_seen() {
        let pairs: BTreeSet<_> = faults().iter().map(|fault| (fault.rhythm.name(), fault.start.name())).collect();
        assert_eq!(pairs.len(), 5);
        assert!(!pairs.contains(&("once", "before the attach")));
    }

    #[test]
    fn a_lasting_fault_takes_its_size_in_the_mean_step_wherever_it_is() {
        for fault in faults().iter().filter(|fault| fault.rhythm != Rhythm::Once) {
            let visits_a_step = match fault.place.name() {
                "loader" | "forward" | "backward" => 2.0,
                "optimizer" => 1.0,
                "logging" => 0.5,
                _ => 0.125,
            };
            let plant = fault.plant(0.1);
            let seconds_a_step = plant.seconds * visits_a_step / f64::from(plant.every);
            assert!((seconds_a_step - 0.1 * fault.size).abs() < 1e-9, "{fault:?}");
            assert!(plant.offset < plant.every && plant.seconds <= 1.5, "{plant:?}");
        }
    }

    #[test]
    fn each_kind_has_a_line_of_its_own() {
        let lines: BTreeSet<_> = faults().iter().take(100).map(Fault::line).collect();
        assert_eq!(lines.len(), 5);
        assert!(lines.iter().all(|line| line.starts_with("plant.py:")));
    }
}
