//! Simulated jobs with one known fault or none, against which the rules are scored.

mod job;
mod run;
mod view;

use job::{Fault, Job, MS, Random};
use run::History;
use view::View;

use super::json::State;
use super::{Invocation, Report};
use crate::analysis::rules::Kind;
use crate::os::parallel;
use crate::timeline::GapCause;

const JOBS: u64 = 1000;

struct Played {
    seed: u64,
    job: Job,
    histories: Vec<History>,
}

impl Played {
    fn new(seed: u64) -> Self {
        Self::of(seed, Job::new(seed))
    }

    fn of(seed: u64, job: Job) -> Self {
        Self { seed, histories: run::play(&job), job }
    }

    fn report(&self, view: &View) -> Report {
        Report::of(&view::timeline(&self.job, &self.histories, view), None, &Invocation::default()).unwrap()
    }

    /// All that there is to see. A slow device shows only in a profile.
    fn full_view(&self) -> View {
        let needs_profile = matches!(self.job.fault, Fault::SlowDevice { .. })
            || self.job.fault == Fault::None && self.seed.is_multiple_of(3);
        View { is_profile: needs_profile && self.job.has_device && self.job.ranks_in_a_process == 1, ..View::default() }
    }

    /// One to three sorts of evidence are taken away.
    fn partial_view(&self, variant: u64) -> View {
        let random = &mut Random::new(self.seed << 8 | variant);
        let end = view::end_of(&self.job, &self.histories);
        let working = self.histories.iter().map(|history| history.clock).max().unwrap();
        let is_hung = end > working + 10_000 * MS;
        let processes: Vec<_> = (0..self.job.size).step_by(self.job.ranks_in_a_process).collect();
        let culprit = self.job.culprit / self.job.ranks_in_a_process * self.job.ranks_in_a_process;
        let mut view = View::default();
        for _ in 0..=random.below(3) {
            let anyone = random.pick(&processes);
            let someone = random.pick(&[culprit, anyone]);
            let start = working * random.below(100) as u64 / 100;
            let stretch = start..start + random.pick(&[MS, 100 * MS, working / 3, end]);
            match random.below(10) {
                0 | 1 => view.missing.push(someone),
                2 => view.missing.extend(processes.iter().filter(|_| random.below(2) == 0)),
                3 | 4 => view.gaps.push((someone, stretch, GapCause::Lost)),
                5 => view.gaps.extend(processes.iter().map(|&first| (first, stretch.clone(), GapCause::Paused))),
                6 => view.has_no_counts = true,
                7 => view.is_lean = true,
                8 if is_hung => {
                    view.from = end - 2000 * MS;
                    view.has_no_probes = random.below(2) == 0;
                }
                8 => view.from = working / 8,
                _ => view.has_no_looks = true,
            }
        }
        view
    }

    /// What the report must have, and must not rule out.
    fn true_kind(&self) -> Option<Kind> {
        match self.job.fault {
            Fault::None | Fault::LateButAhead | Fault::Evaluates => None,
            Fault::SlowHost { .. } | Fault::SlowDevice { .. } => Some(Kind::Straggler),
            Fault::Slowdown => Some(Kind::Slowdown),
            Fault::Stalls => Some(Kind::Stall),
            Fault::Jitter => Some(Kind::Jitter),
            Fault::Stuck | Fault::DeadDevice => Some(Kind::Hang),
            Fault::Killed => Some(Kind::Exit),
            Fault::WrongCount | Fault::SkipsCollective | Fault::BothReceive => Some(Kind::Mismatch),
        }
    }

    fn guilty(&self) -> Vec<u32> {
        let Job { fault, culprit, ranks_in_a_process: each, .. } = self.job;
        let ranks = match fault {
            Fault::Killed => culprit / each * each..culprit / each * each + each,
            Fault::Slowdown | Fault::Jitter | Fault::BothReceive | Fault::DeadDevice => 0..0,
            _ if self.true_kind().is_none() => 0..0,
            _ => culprit..culprit + 1,
        };
        ranks.map(|rank| rank as u32).collect()
    }

    /// Whether the full view has all that tells this fault from a healthy job.
    fn is_fully_recorded(&self) -> bool {
        let job = &self.job;
        let has_phases = job.ranks_in_a_process == 1;
        match job.fault {
            Fault::SlowHost { .. } | Fault::SlowDevice { .. } | Fault::BothReceive => has_phases,
            Fault::Stalls => has_phases && job.waits_in_each_step(),
            Fault::Jitter => has_phases && job.waits_in_each_step() && job.stages == 1 && !job.has_experts,
            // Sixteen steps are too few to tell a slowdown from a queue that fills.
            Fault::Slowdown => job.waits_in_each_step(),
            _ => true,
        }
    }

    fn falsehood(&self, view: &View, report: &Report) -> Option<String> {
        let is_standstill =
            self.histories.iter().any(|history| !history.has_finished) && self.job.fault != Fault::Killed;
        let is_clear = |kind| report.checks[&kind].state == State::Clear;
        // Every rank is late in its turn, so with part of the evidence, one may stand out. It is no victim.
        let is_partial = !view.missing.is_empty() || !view.gaps.is_empty() || view.is_lean || !self.is_fully_recorded();
        let is_guilty = |&rank: &u32| {
            self.job.fault == Fault::Jitter && is_partial
                || self.guilty().contains(&rank)
                || self.may_seem_hung(view) && rank as usize == self.job.culprit
        };
        let wrong = if !blamed(report).iter().all(is_guilty) {
            "a victim is blamed"
        } else if self.true_kind().is_none() && !report.findings.is_empty() && !self.may_seem_hung(view) {
            "a healthy job has a finding"
        } else if self.true_kind().is_some_and(is_clear) || is_standstill && is_clear(Kind::Hang) {
            "the fault is ruled out"
        } else {
            return None;
        };
        Some(format!("{wrong}: {}", self.describe(view, report)))
    }

    /// The others do wait for a rank that evaluates, and only a look at it shows that it works.
    fn may_seem_hung(&self, view: &View) -> bool {
        let culprit = self.job.culprit / self.job.ranks_in_a_process * self.job.ranks_in_a_process;
        self.job.fault == Fault::Evaluates && (view.has_no_looks || view.missing.contains(&culprit))
    }

    fn describe(&self, view: &View, report: &Report) -> String {
        let findings: Vec<_> = report.findings.iter().map(|it| (it.kind, &it.summary)).collect();
        let check = self.true_kind().map(|kind| &report.checks[&kind]);
        let gaps = &view.gaps[..view.gaps.len().min(3)];
        format!("{:?}, {:?}: {findings:?}, {check:?}", self.job, View { gaps: gaps.to_vec(), ..view.clone() })
    }
}

fn blamed(report: &Report) -> Vec<u32> {
    report.findings.iter().flat_map(|finding| &finding.culprits).map(|culprit| culprit.rank.unwrap()).collect()
}

fn each_job<T: Send>(seeds: &[u64], play: fn(u64) -> Played, work: impl Fn(Played) -> T + Sync) -> Vec<T> {
    parallel::try_map(seeds, |&seed| Ok::<_, ()>(work(play(seed)))).unwrap()
}

#[track_caller]
fn assert_at_most(failures: Vec<String>, most: usize) {
    assert!(failures.len() <= most, "{} failures:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn fully_recorded_faults_are_named_and_nothing_false_is_said_of_any_job() {
    assert_named(Vec::from_iter(0..JOBS), Played::new);
}

#[test]
fn a_stall_and_jitter_are_told_from_a_straggler_and_no_victim_is_blamed() {
    assert_named(Vec::from_iter(2 * JOBS..2 * JOBS + 240), |seed| {
        let mut job = Job::new(seed);
        job.fault = if seed % 2 == 0 { Fault::Stalls } else { Fault::Jitter };
        Played::of(seed, job)
    });
}

#[track_caller]
fn assert_named(seeds: Vec<u64>, play: fn(u64) -> Played) {
    let outcomes = each_job(&seeds, play, |played| {
        let full = played.full_view();
        let partial = played.partial_view(0);
        let report = played.report(&full);
        let falsehoods = [played.falsehood(&full, &report), played.falsehood(&partial, &played.report(&partial))];
        let kind = played.true_kind().filter(|_| played.is_fully_recorded());
        let kinds: Vec<_> = report.findings.iter().map(|finding| finding.kind).collect();
        let miss = kind.map(|kind| {
            (kinds != [kind] || blamed(&report) != played.guilty()).then(|| played.describe(&full, &report))
        });
        (falsehoods, miss)
    });
    let (falsehoods, faults): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
    let faults: Vec<_> = faults.into_iter().flatten().collect();
    let misses: Vec<_> = faults.iter().flatten().cloned().collect();
    println!("{} of {} fully recorded faults were named", faults.len() - misses.len(), faults.len());
    println!("{}", misses.join("\n"));
    assert_at_most(falsehoods.into_iter().flatten().flatten().collect(), 0);
    assert!(faults.len() > seeds.len() / 3 && misses.len() * 100 <= faults.len());
}

#[test]
fn less_evidence_never_gives_another_culprit_or_rules_a_finding_out() {
    let failures = each_job(&Vec::from_iter(JOBS..JOBS + 200), Played::new, |played| {
        let full = played.report(&played.full_view());
        let mut failures = Vec::new();
        for view in (1..=4).map(|variant| played.partial_view(variant)).filter(|view| !played.may_seem_hung(view)) {
            let partial = played.report(&view);
            let has_other_culprit = !blamed(&partial).iter().all(|rank| blamed(&full).contains(rank));
            let is_cleared = full.findings.iter().any(|finding| partial.checks[&finding.kind].state == State::Clear);
            failures.extend((has_other_culprit || is_cleared).then(|| played.describe(&view, &partial)));
        }
        failures
    });
    assert_at_most(failures.concat(), 0);
}
