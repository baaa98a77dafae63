//! How a rank spends its time. Ranks that work together all take as long over a step, so the one that holds the others up
//! is the one that waits least. That needs no clock but its own.

use crate::analysis::Evidence;
use crate::analysis::facts::steps::Step;
use crate::analysis::job::Rank;
use crate::timeline::Topic;

/// Each figure is a share of the rank's time, unless it says otherwise.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The time that it was active.
    pub nanos: f64,
    /// The mean step, if steps are marked.
    pub step_nanos: Option<f64>,
    pub waiting: f64,
    /// The part of that in which its device was most likely not just at work.
    pub held_up: f64,
    /// The most that gaps may hide of its waits.
    pub unseen: f64,
    /// From the moments at which its device had finished everything.
    pub before_forward: f64,
    pub before_backward: f64,
    pub data_wait: f64,
    /// Whether its host keeps waiting for the device to finish.
    pub is_drained_often: bool,
    /// In bytes, the mean of the messages whose size may differ from rank to rank.
    pub message: Option<f64>,
}

impl Pace {
    pub fn of(evidence: &Evidence, rank: Rank) -> Option<Self> {
        let Evidence { meta, facts, job, .. } = evidence;
        let own = facts.of(rank.process);
        let activity = &own.activity;
        let span = activity.span().filter(|span| span.nanos() > 0)?;
        let share = |nanos: u64| (nanos as f64 / span.nanos() as f64).min(1.0);
        let of_threads =
            job.members_of(rank).iter().filter_map(|&member| Some(facts.member(meta, member)?.thread_blocked));
        let blocked = if job.shares_process(rank) { of_threads.max()? } else { activity.blocked };
        // A wait that a gap cuts into is lost as a whole.
        let gaps = evidence.coverage(rank).gaps(Topic::Progress).filter(|gap| gap.touches(span));
        let unseen = gaps.fold(0u64, |sum, gap| {
            sum.saturating_add(gap.nanos()).saturating_add(activity.longest_pause.saturating_mul(2))
        });

        let mut steps = Step::default();
        for step in &own.steps {
            steps.add(step);
        }
        let of_steps = |nanos: u64| nanos as f64 / steps.length.max(1) as f64;
        let uneven = || own.totals.iter().filter(|(kind, _)| kind.is_uneven()).map(|(_, totals)| totals);
        let messages: f64 = uneven().map(|totals| totals.calls as f64).sum();
        Some(Self {
            nanos: span.nanos() as f64,
            step_nanos: (steps.count > 0).then(|| steps.mean(steps.length)),
            waiting: share(blocked),
            held_up: share(blocked.saturating_sub(activity.blocked_briefly)),
            unseen: share(unseen),
            before_forward: of_steps(steps.before_forward),
            before_backward: of_steps(steps.before_backward),
            data_wait: of_steps(steps.data_wait),
            is_drained_often: activity.drains > steps.count / 2,
            message: (messages > 0.0).then(|| uneven().map(|totals| totals.bytes as f64).sum::<f64>() / messages),
        })
    }

    /// The most that it can have spent on its own work.
    pub fn busy(&self) -> f64 {
        1.0 - self.waiting
    }

    /// The least that it has, over the time in which either was active.
    pub fn surely_busy(&self, other: &Self) -> f64 {
        (self.busy() - self.unseen) * (self.nanos / other.nanos).min(1.0)
    }

    /// How much more work it has than the other, as an expert has that gets more tokens.
    pub fn workload_over(&self, other: &Self) -> f64 {
        self.message
            .zip(other.message)
            .filter(|(_, theirs)| *theirs > 0.0)
            .map_or(1.0, |(own, theirs)| (own / theirs).max(1.0))
    }
}
