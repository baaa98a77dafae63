//! Holds the report of a drawn trial against its truth.

use std::ops::RangeInclusive;

use serde_json::Value;
use tracer_tests::planted;

use super::cost::{Cost, Measured};
use super::draw::{Fault, Rhythm, Start};
use crate::faults::score::{Score, TOLERANCE, list, said, text};

/// What `docs/verdicts.md` promises to report: a rank that costs this share of the time, or one pause this long.
const STRAGGLER_SHARE: f64 = 0.1;
const STALL_SECONDS: f64 = 0.8;
/// A job that surely loses less than this is as good as healthy.
const HARMLESS_SHARE: f64 = STRAGGLER_SHARE / 2.0;
/// A report gives a share in whole percent.
const ROUNDING: f64 = 0.005;

pub struct Truth {
    /// By rank.
    pub pids: Vec<u32>,
    pub fault: Option<Fault>,
    pub cost: Cost,
    /// Of a healthy step.
    pub step_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Named,
    Healthy,
    UnderThreshold,
    NotFound,
    NoLine,
    OtherLine,
    JobMisread,
    InnocentBlamed,
    FalseAlarm,
    FalseKind,
    RuledOut,
    FalseCost,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Named => "the rank and the line are named",
            Self::Healthy => "no finding on a healthy job",
            Self::UnderThreshold => "no finding on a fault under the thresholds",
            Self::NotFound => "no rank is named",
            Self::NoLine => "the rank is named, with no line",
            Self::OtherLine => "the rank is named, with another line",
            Self::JobMisread => "no finding, but the ranks were not seen as one job",
            Self::InnocentBlamed => "an innocent rank is blamed",
            Self::FalseAlarm => "a finding on a job that is healthy or loses nothing",
            Self::FalseKind => "a finding of a kind that the job does not have",
            Self::RuledOut => "a true fault is ruled out",
            Self::FalseCost => "the truth is outside the stated cost",
        }
    }

    pub fn score(self) -> Score {
        match self {
            Self::Named | Self::Healthy | Self::UnderThreshold => Score::Right,
            Self::NotFound | Self::NoLine | Self::OtherLine | Self::JobMisread => Score::Silent(self.name().into()),
            Self::InnocentBlamed | Self::FalseAlarm | Self::FalseKind | Self::RuledOut | Self::FalseCost => {
                Score::Wrong(self.name().into())
            }
        }
    }
}

pub struct Judgement {
    pub outcome: Outcome,
    /// The report's words that decided it.
    pub quote: String,
}

impl Judgement {
    fn new(outcome: Outcome, quote: impl Into<String>) -> Self {
        Self { outcome, quote: quote.into() }
    }
}

/// How a fault's true cost stands to the thresholds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    Harmless,
    Under,
    /// It is over one, but by less than the measuring error.
    ProbablyOver,
    Over,
}

impl Weight {
    pub fn of(fault: &Fault, cost: &Cost) -> Self {
        let recurs = fault.rhythm != Rhythm::Once;
        let is_over = |share: f64, pause: f64| (recurs && share >= STRAGGLER_SHARE) || pause >= STALL_SECONDS;
        if is_over(cost.share.least, cost.pause.least) {
            Self::Over
        } else if is_over(cost.share.best, cost.pause.best) {
            Self::ProbablyOver
        } else if cost.share.most < HARMLESS_SHARE {
            Self::Harmless
        } else {
            Self::Under
        }
    }
}

pub fn judge(report: &Value, truth: &Truth) -> Judgement {
    let findings = list(&report["findings"]);
    let Some(fault) = &truth.fault else {
        return match findings.first() {
            Some(finding) => Judgement::new(Outcome::FalseAlarm, said(finding)),
            None => rightly_quiet(report, truth, Outcome::Healthy),
        };
    };
    let weight = Weight::of(fault, &truth.cost);
    for finding in findings {
        if let Some(outcome) = falsehood(finding, fault, truth) {
            return Judgement::new(outcome, said(finding));
        }
    }
    let culprits: Vec<_> = findings.iter().flat_map(|finding| list(&finding["culprits"])).collect();
    if !culprits.is_empty() {
        return by_line(&culprits, &fault.line());
    }
    let kind = if fault.rhythm == Rhythm::Once { "stall" } else { "straggler" };
    let check = &report["checks"][kind];
    let quote = format!("{kind} is {}: {}", text(&check["state"]), text(&check["why"]));
    match weight {
        Weight::Over if check["state"] == "clear" => Judgement::new(Outcome::RuledOut, quote),
        Weight::Under | Weight::Harmless if findings.is_empty() => {
            rightly_quiet(report, truth, Outcome::UnderThreshold)
        }
        _ => Judgement::new(Outcome::NotFound, quote),
    }
}

/// The kinds of fault that the report is in doubt of.
pub fn doubts(report: &Value) -> Vec<String> {
    let checks = report["checks"].as_object().into_iter().flatten();
    checks.filter(|(_, check)| check["state"] == "doubt").map(|(kind, _)| kind.clone()).collect()
}

/// The ranks whose calls were recorded.
pub fn recorded_ranks(report: &Value) -> Vec<&Value> {
    list(&report["ranks"]).iter().filter(|row| row["collectives"].as_u64() > Some(0)).collect()
}

/// To find nothing is right only for a report that saw the whole job.
fn rightly_quiet(report: &Value, truth: &Truth, outcome: Outcome) -> Judgement {
    let rows = recorded_ranks(report);
    let seen = (0..truth.pids.len()).filter(|&rank| rows.iter().any(|row| is_rank(row, rank, truth))).count();
    let jobs = list(&report["jobs"]).len().max(1);
    if seen == truth.pids.len() && jobs == 1 {
        Judgement::new(outcome, "")
    } else {
        Judgement::new(Outcome::JobMisread, format!("{seen} of {} ranks, in {jobs} jobs", truth.pids.len()))
    }
}

fn is_rank(process: &Value, rank: usize, truth: &Truth) -> bool {
    process["rank"] == rank && process["pid"] == truth.pids[rank]
}

/// What is false in a finding on a job that has this fault.
fn falsehood(finding: &Value, fault: &Fault, truth: &Truth) -> Option<Outcome> {
    let slows_during_recording = fault.start != Start::BeforeAttach && fault.rhythm != Rhythm::Once;
    let is_true_kind = match text(&finding["kind"]) {
        "straggler" | "stall" => true,
        "slowdown" => slows_during_recording,
        _ => false,
    };
    if !list(&finding["culprits"]).iter().all(|culprit| is_rank(culprit, fault.rank, truth)) {
        Some(Outcome::InnocentBlamed)
    } else if Weight::of(fault, &truth.cost) == Weight::Harmless {
        Some(Outcome::FalseAlarm)
    } else if !is_true_kind {
        Some(Outcome::FalseKind)
    } else if !states_true_cost(finding, truth) {
        Some(Outcome::FalseCost)
    } else {
        None
    }
}

fn states_true_cost(finding: &Value, truth: &Truth) -> bool {
    let is_share_true = stated_shares(&finding["cost"]).is_none_or(|stated| allows(&stated, truth.cost.share));
    // A peer's wait also spans work that the job does not lose, which is at most a step.
    let wait = Measured { most: truth.cost.pause.most + truth.step_seconds, ..truth.cost.pause };
    let is_wait_true = finding["stalled_seconds"].as_f64().is_none_or(|seconds| allows(&around(seconds), wait));
    is_share_true && is_wait_true
}

/// The true shares that a stated cost allows. Only an exact figure has a tolerance, since a bound is a promise.
fn stated_shares(cost: &Value) -> Option<RangeInclusive<f64>> {
    let share = cost["share"].as_f64()?;
    Some(match (cost["least"].as_f64(), cost["most"].as_f64()) {
        (Some(least), Some(most)) => least - ROUNDING..=most + ROUNDING,
        _ if cost["is_upper_bound"] == true => 0.0..=share + ROUNDING,
        _ => around(share),
    })
}

/// The truths from which this figure is off by no more than the tolerance.
fn around(figure: f64) -> RangeInclusive<f64> {
    figure / (1.0 + TOLERANCE)..=figure / (1.0 - TOLERANCE)
}

fn allows(stated: &RangeInclusive<f64>, truth: Measured) -> bool {
    *stated.start() <= truth.most && truth.least <= *stated.end()
}

fn by_line(culprits: &[&Value], line: &str) -> Judgement {
    let places: Vec<_> = culprits.iter().map(|culprit| text(&culprit["where"])).collect();
    let quote = places.join("; ");
    if planted::is_named(&quote, line) {
        Judgement::new(Outcome::Named, quote)
    } else if quote.contains(".py:") {
        Judgement::new(Outcome::OtherLine, quote)
    } else {
        Judgement::new(Outcome::NoLine, quote)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::draw::{Kind, Place};
    use super::Outcome::*;
    use super::*;

    const FAULT: Fault = Fault {
        rank: 1,
        place: Place::Forward,
        kind: Kind::Sleep,
        rhythm: Rhythm::Every(1),
        size: 0.3,
        start: Start::BeforeAttach,
        offset: 0,
    };

    /// The fault costs this share, give or take two points.
    fn costing(best: f64) -> Truth {
        let share = Measured { least: best - 0.02, best, most: best + 0.02 };
        Truth { pids: vec![10, 11], fault: Some(FAULT), cost: Cost { share, ..Cost::default() }, step_seconds: 0.1 }
    }

    fn pausing(seconds: f64) -> Truth {
        let mut truth = costing(seconds / 4.0);
        truth.fault = Some(Fault { rhythm: Rhythm::Once, start: Start::During(0.2), ..FAULT });
        truth.cost.pause = Measured { least: seconds - 0.05, best: seconds, most: seconds };
        truth
    }

    fn healthy() -> Truth {
        Truth { fault: None, ..costing(0.0) }
    }

    fn report(findings: &[Value], state: &str) -> Value {
        json!({
            "findings": findings,
            "checks": {"straggler": {"state": state}, "stall": {"state": state}, "hang": {"state": "clear"}},
            "ranks": [{"rank": 0, "pid": 10, "collectives": 40}, {"rank": 1, "pid": 11, "collectives": 40}],
        })
    }

    fn straggler(change: Value) -> Value {
        let culprit = json!({"rank": 1, "pid": 11, "where": format!("sleep ({})", FAULT.line())});
        let mut finding = json!({"kind": "straggler", "culprits": [culprit]});
        finding.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        finding
    }

    fn found(change: Value, truth: &Truth) -> Outcome {
        judge(&report(&[straggler(change)], "found"), truth).outcome
    }

    fn unfound(state: &str, truth: &Truth) -> Outcome {
        judge(&report(&[], state), truth).outcome
    }

    #[test]
    fn right_needs_the_rank_and_the_planted_line() {
        let at = |place: String| found(json!({"culprits": [{"rank": 1, "pid": 11, "where": place}]}), &costing(0.3));
        assert_eq!(at(FAULT.line()), Named);
        assert_eq!(at(format!("{}0", FAULT.line())), OtherLine);
        assert_eq!(at("in its forward pass".into()), NoLine);
        assert_eq!([Named, OtherLine, NoLine].map(|it| it.score().word()), ["right", "silent", "silent"]);
    }

    #[test]
    fn to_blame_another_rank_or_process_is_wrong_even_beside_the_true_finding() {
        let innocent = json!({"culprits": [{"rank": 0, "pid": 10}]});
        assert_eq!(found(innocent.clone(), &costing(0.3)), InnocentBlamed);
        assert_eq!(found(json!({"culprits": [{"rank": 1, "pid": 10}]}), &costing(0.3)), InnocentBlamed);
        let both = report(&[straggler(json!({})), straggler(innocent)], "found");
        assert_eq!(judge(&both, &costing(0.3)).outcome.score().word(), "WRONG");
    }

    #[test]
    fn a_finding_is_a_false_alarm_where_nothing_is_lost() {
        assert_eq!(found(json!({}), &healthy()), FalseAlarm);
        assert_eq!(found(json!({}), &costing(0.02)), FalseAlarm);
        assert_eq!(found(json!({}), &costing(0.08)), Named);
    }

    #[test]
    fn only_a_fault_that_is_surely_over_the_threshold_can_be_wrongly_ruled_out() {
        assert_eq!(unfound("clear", &costing(0.13)), RuledOut);
        assert_eq!(unfound("unchecked", &costing(0.13)), NotFound);
        assert_eq!(unfound("doubt", &costing(0.13)), NotFound);
        assert_eq!(unfound("clear", &costing(0.11)), NotFound);
        assert_eq!(unfound("clear", &costing(0.09)), UnderThreshold);
    }

    #[test]
    fn a_single_delay_is_held_to_the_threshold_of_a_stall() {
        assert_eq!(unfound("clear", &pausing(0.6)), UnderThreshold);
        assert_eq!(unfound("clear", &pausing(1.0)), RuledOut);
        let stalled = |seconds: f64| found(json!({"kind": "stall", "stalled_seconds": seconds}), &pausing(1.0));
        assert_eq!([0.6, 1.1, 1.5].map(stalled), [FalseCost, Named, FalseCost]);
    }

    #[test]
    fn an_exact_cost_may_be_a_quarter_off_and_a_bound_must_hold() {
        let stating = |cost: Value| found(json!({"cost": cost}), &costing(0.4));
        let exactly = |share: f64| stating(json!({"share": share, "is_upper_bound": false}));
        assert_eq!([0.28, 0.29, 0.52, 0.53].map(exactly), [FalseCost, Named, Named, FalseCost]);
        let up_to = |share: f64| stating(json!({"share": share, "is_upper_bound": true}));
        assert_eq!([0.36, 0.39, 0.9].map(up_to), [FalseCost, Named, Named]);
        let between = |[least, most]: [f64; 2]| stating(json!({"share": least, "least": least, "most": most}));
        assert_eq!([[0.1, 0.36], [0.1, 0.6], [0.44, 0.6]].map(between), [FalseCost, Named, FalseCost]);
    }

    #[test]
    fn a_finding_must_be_of_a_kind_that_the_job_has() {
        let of_kind = |kind: &str, truth: &Truth| found(json!({"kind": kind, "culprits": []}), truth);
        assert_eq!(of_kind("jitter", &costing(0.3)), FalseKind);
        assert_eq!(of_kind("hang", &costing(0.3)), FalseKind);
        assert_eq!(of_kind("slowdown", &costing(0.3)), FalseKind);
        let starts_later = Truth { fault: Some(Fault { start: Start::During(0.3), ..FAULT }), ..costing(0.3) };
        assert_eq!(of_kind("slowdown", &starts_later), NotFound);
    }

    #[test]
    fn a_healthy_job_is_right_only_if_all_its_ranks_were_seen_as_one_job() {
        assert_eq!(unfound("clear", &healthy()), Healthy);
        let mut partial = report(&[], "clear");
        partial["ranks"][1]["collectives"] = 0.into();
        assert_eq!(judge(&partial, &healthy()).outcome, JobMisread);
        let mut split = report(&[], "clear");
        split["jobs"] = json!([{}, {}]);
        assert_eq!(judge(&split, &healthy()).outcome, JobMisread);
    }

    #[test]
    fn doubts_are_listed_by_kind() {
        assert_eq!(doubts(&report(&[], "doubt")).len(), 2);
        assert!(doubts(&report(&[], "unchecked")).is_empty());
    }
}
