//! The lines and tables that say how the drawn trials went.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use super::cost::Cost;
use super::draw::{Fault, Trial};
use super::judge::{Judgement, Outcome, Weight};
use crate::faults::score::{Score, Totals};

/// In percent, where each band of sizes or costs begins.
const BANDS: [u32; 7] = [0, 5, 10, 15, 25, 50, 100];

pub struct Played {
    pub trial: Trial,
    pub cost: Cost,
    pub judgement: Judgement,
    /// The kinds of fault that the report is in doubt of.
    pub doubts: Vec<String>,
}

impl Played {
    pub fn score(&self) -> Score {
        self.judgement.outcome.score()
    }

    fn is_named(&self) -> bool {
        self.judgement.outcome == Outcome::Named
    }

    fn is_true_fault(&self) -> bool {
        self.trial.fault.is_some_and(|fault| Weight::of(&fault, &self.cost) >= Weight::ProbablyOver)
    }
}

impl fmt::Display for Played {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        write!(formatter, "{:6} {}", self.score().word(), self.trial)?;
        if self.trial.fault.is_some() {
            write!(formatter, "; {}", self.cost)?;
        }
        if self.cost.is_disturbed {
            write!(formatter, "; disturbed")?;
        }
        write!(formatter, "\n{:18}{}", "", self.judgement.outcome.name())?;
        if !self.judgement.quote.is_empty() {
            write!(formatter, ": {}", self.judgement.quote)?;
        }
        if !self.doubts.is_empty() {
            write!(formatter, " (in doubt: {})", self.doubts.join(", "))?;
        }
        Ok(())
    }
}

pub struct Summary<'a>(pub &'a [Played]);

impl fmt::Display for Summary<'_> {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        self.misses(formatter)?;
        self.by_band(formatter, "size, of a step", |fault, _| fault.size)?;
        self.by_band(formatter, "true cost", |_, cost| cost.share.best)?;
        self.by_trait(formatter, "kind", |fault| fault.kind.name())?;
        self.by_trait(formatter, "place", |fault| fault.place.name())?;
        self.by_trait(formatter, "rhythm", |fault| fault.rhythm.name())?;
        self.by_trait(formatter, "start", |fault| fault.start.name())?;
        table(formatter, "job", self.grouped(|played| Some(played.trial.job)))?;
        self.totals(formatter)
    }
}

impl Summary<'_> {
    fn grouped<K: Ord>(&self, key: impl Fn(&Played) -> Option<K>) -> BTreeMap<K, Vec<&Played>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for played in self.0 {
            if let Some(key) = key(played) {
                groups.entry(key).or_default().push(played);
            }
        }
        groups
    }

    fn count(&self, is_counted: impl Fn(&Played) -> bool) -> usize {
        self.0.iter().filter(|played| is_counted(played)).count()
    }

    fn misses(&self, formatter: &mut Formatter) -> fmt::Result {
        let misses = self.grouped(|played| (played.score() != Score::Right).then_some(played.judgement.outcome));
        for (outcome, group) in misses {
            writeln!(formatter, "\n{}: {}. Replay one with --trial SEED", outcome.score().word(), outcome.name())?;
            for played in group {
                writeln!(formatter, "  {}", played.trial)?;
            }
        }
        Ok(())
    }

    fn by_band(&self, formatter: &mut Formatter, title: &str, share: fn(&Fault, &Cost) -> f64) -> fmt::Result {
        let band_of = |share: f64| BANDS.iter().rposition(|&start| share * 100.0 >= f64::from(start));
        let bands = self.grouped(|played| band_of(share(&played.trial.fault?, &played.cost)));
        let label = |band: usize| match BANDS.get(band + 1) {
            Some(end) => format!("{} to {end}%", BANDS[band]),
            None => format!("{}% or more", BANDS[band]),
        };
        table(formatter, title, bands.into_iter().map(|(band, group)| (label(band), group)))
    }

    fn by_trait(&self, formatter: &mut Formatter, title: &str, name: fn(&Fault) -> &'static str) -> fmt::Result {
        table(formatter, title, self.grouped(|played| played.trial.fault.as_ref().map(name)))
    }

    fn totals(&self, formatter: &mut Formatter) -> fmt::Result {
        writeln!(formatter, "\n{}", totals(self.0))?;
        for (outcome, group) in self.grouped(|played| Some(played.judgement.outcome)) {
            writeln!(formatter, "{:5} {:6} {}", group.len(), outcome.score().word(), outcome.name())?;
        }
        let true_faults = self.count(Played::is_true_fault);
        let named = self.count(|played| played.is_true_fault() && played.is_named());
        writeln!(formatter, "Named: {named} of {true_faults} faults over the thresholds")?;
        let healthy = self.count(|played| played.trial.fault.is_none());
        let doubted = self.count(|played| played.trial.fault.is_none() && !played.doubts.is_empty());
        writeln!(formatter, "With a doubt: {doubted} of {healthy} healthy trials")?;
        write!(formatter, "Disturbed by the machine: {} trials", self.count(|played| played.cost.is_disturbed))
    }
}

fn totals<'a>(trials: impl IntoIterator<Item = &'a Played>) -> Totals {
    let mut totals = Totals::default();
    for played in trials {
        totals.add(&played.score());
    }
    totals
}

fn table<'a>(
    formatter: &mut Formatter,
    title: &str,
    rows: impl IntoIterator<Item = (impl fmt::Display, Vec<&'a Played>)>,
) -> fmt::Result {
    writeln!(formatter, "\n{title:18} trials  right silent  wrong  faults named")?;
    for (label, group) in rows {
        let faults = group.iter().filter(|played| played.trial.fault.is_some()).count();
        let named = group.iter().filter(|played| played.is_named()).count();
        let Totals { right, silent, wrong } = totals(group.iter().copied());
        write!(formatter, "{label:18} {:6} {right:6} {silent:6} {wrong:6}  {named} of {faults}", group.len())?;
        if faults > 0 {
            write!(formatter, " ({:.0}%)", 100.0 * named as f64 / faults as f64)?;
        }
        writeln!(formatter)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::cost::Measured;
    use super::super::draw::{Rhythm, trials};
    use super::*;

    /// A trial whose fault has this size, and costs as much.
    fn played(seed: u32, size: Option<f64>, outcome: Outcome, doubts: &[&str]) -> Played {
        let drawn = trials(1).find(|trial| trial.fault.is_some()).unwrap();
        let fault = size.map(|size| Fault { size, rhythm: Rhythm::Every(1), ..drawn.fault.unwrap() });
        let best = size.unwrap_or(0.0);
        Played {
            trial: Trial { seed, fault, ..drawn },
            cost: Cost { share: Measured { least: best, best, most: best }, ..Cost::default() },
            judgement: Judgement { outcome, quote: String::new() },
            doubts: doubts.iter().map(|&kind| kind.into()).collect(),
        }
    }

    #[test]
    fn it_counts_each_trial_once_and_gives_the_seed_of_each_miss() {
        let trials = [
            played(7001, Some(0.3), Outcome::Named, &[]),
            played(7002, Some(0.4), Outcome::RuledOut, &[]),
            played(7003, Some(0.12), Outcome::NotFound, &["straggler"]),
            played(7004, Some(0.03), Outcome::UnderThreshold, &[]),
            played(7005, None, Outcome::Healthy, &["stall", "jitter"]),
            played(7006, None, Outcome::Healthy, &[]),
        ];
        let summary = Summary(&trials).to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        for words in [
            "6 trials: 4 right, 1 silent, 1 wrong",
            "25 to 50% 2 1 0 1 1 of 2 (50%)",
            "0 to 5% 1 1 0 0 0 of 1 (0%)",
            "Named: 1 of 3 faults",
            "With a doubt: 1 of 2 healthy",
        ] {
            assert!(summary.contains(words), "`{words}` is not in {summary}");
        }
        let seeds: Vec<_> = (7001..=7006).filter(|seed| summary.contains(&seed.to_string())).collect();
        assert_eq!(seeds, [7002, 7003]);
    }
}
