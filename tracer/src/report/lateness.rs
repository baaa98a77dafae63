//! Words for ranks that are late: always, once, or by turns; and for the time that this cost.

use std::collections::BTreeMap;

use super::findings::{culprit, explained_culprits, seconds, show_time, slowdown, slowdown_since};
use super::json::{self, RankLoss, ReasonLoss, Why};
use super::names::{capital, named, numbers};
use super::reasons::{self, reason_name};
use crate::analysis::Evidence;
use crate::analysis::job::Rank;
use crate::analysis::lost_time::{Loss, LostTime};
use crate::analysis::reason::Reason;
use crate::analysis::rules::Cause;
use crate::analysis::rules::jitter::Jitter;
use crate::analysis::rules::stall::Stall;
use crate::analysis::rules::straggler::{Culprit, Excess, SlowKernels, StepPart, Straggler};
use crate::text::units::{show_nanos, show_share};
use crate::timeline::Metadata;

/// With no samples, the marked parts of a step still tell a wait for data.
fn why_late(Culprit { excess, explanation, slow_kernels, .. }: &Culprit) -> Why {
    if let Some(SlowKernels { ratio, .. }) = slow_kernels {
        let place = format!("its kernels take {ratio:.2} times as long as its peers'");
        return Why { place: Some(place), ..Why::default() };
    }
    let Some(explanation) = explanation else {
        let reason = excess.and_then(|excess| matches!(excess.part, StepPart::Data).then_some(Reason::Data));
        return Why { place: excess.map(show_excess), reason, ..Why::default() };
    };
    let mut why = reasons::why(explanation);
    if let Some(place) = &mut why.place
        && let Some(excess @ Excess { part: StepPart::Data, .. }) = excess
        && explanation.reason == Reason::Data
    {
        *place += &format!("; {}", show_excess(*excess));
    }
    why
}

fn show_excess(Excess { part, nanos }: Excess) -> String {
    let part = match part {
        StepPart::Data => "waiting for data",
        StepPart::Forward => "in the forward pass",
        StepPart::Optimizer => "in the optimizer",
        StepPart::Unmarked => "outside the marked phases",
    };
    format!("{} more a step {part}", show_nanos(nanos))
}

pub fn straggler(evidence: &Evidence, straggler: &Straggler, finding: json::Finding) -> json::Finding {
    let meta = evidence.meta;
    let Straggler { late_at, cost, delay_a_step, clock_uncertainty, .. } = straggler;
    let communicator = late_at.as_ref().and_then(|(member, _)| meta[*member].communicator.clone());
    let group = communicator.as_ref().and_then(|name| meta.process_group(name));
    let mut summary = capital(named(meta, straggler.culprits.keys()));
    summary += &match late_at {
        Some((_, lateness)) => format!(" came late to {} of {} collectives", lateness.late, lateness.meetings),
        None if straggler.cause == Cause::Device => " ran its kernels more slowly than its peers".into(),
        None => " held up the ranks that it sends to and receives from".into(),
    };
    if let Some(group) = group {
        summary += &format!(" of group {}", group.title());
    }
    if let Some(nanos) = delay_a_step {
        summary += &format!(", by {} a step{}", show_nanos(*nanos), if cost.is_upper_bound { " at most" } else { "" });
    } else if let Some((_, lateness)) = late_at {
        summary += &format!(", by {} on average", show_nanos((lateness.late_nanos / lateness.late) as f64));
    }
    if let Some(nanos) = clock_uncertainty {
        summary += &format!(" (clocks agree within {})", show_nanos(*nanos as f64));
    }
    let bound = if cost.is_upper_bound { "up to " } else { "" };
    summary += &format!(", which cost the others {bound}{:.0}% of their time.", cost.share * 100.0);
    if let Some((rank, Culprit { explanation: Some(explanation), .. })) = straggler.culprits.first_key_value() {
        let subject = format!("{} spends", capital(named(meta, &[*rank])));
        summary += &format!(" {}", reasons::sentence(&subject, "its time", explanation));
    }
    if let Some(it) = &straggler.slowdown {
        summary += &format!(" {}", slowdown(it));
    }
    let began = straggler.slowdown.as_ref().and_then(slowdown_since);
    let first_call = straggler.culprits.keys().filter_map(|rank| evidence.facts.activity(rank.process).first).min();
    json::Finding {
        summary,
        may_be_older: began.is_none(),
        since: began.or(first_call.map(show_time)),
        waiting_ranks: numbers(&straggler.waiting),
        culprits: explained_culprits(meta, straggler.culprits.keys(), |rank| why_late(&straggler.culprits[&rank])),
        communicator,
        clock_uncertainty_ms: clock_uncertainty.map(|nanos| nanos as f64 / 1e6),
        cost: Some(json::Cost {
            share: cost.share,
            ms_a_step: delay_a_step.map(|nanos| nanos / 1e6),
            is_upper_bound: cost.is_upper_bound,
        }),
        ..finding
    }
}

pub fn stall(meta: &Metadata, stall: &Stall, finding: json::Finding) -> json::Finding {
    let longest = stall.times[0];
    let mut summary = format!(
        "{} kept {} waiting for {}, from {}, and then the job went on.",
        capital(named(meta, stall.culprits.keys())),
        named(meta, &stall.waiting),
        show_nanos(longest.nanos() as f64),
        show_time(longest.from)
    );
    if stall.times.len() > 1 {
        summary += &format!(
            " That was the longest of {} times, of {} in all.",
            stall.times.len(),
            show_nanos(stall.total_nanos())
        );
    }
    if let Some((rank, Some(explanation))) = stall.culprits.first_key_value() {
        let subject = format!("{} spent", capital(named(meta, &[*rank])));
        summary += &format!(" {}", reasons::sentence(&subject, "that time", explanation));
    }
    let why = |rank| stall.culprits[&rank].as_ref().map(reasons::why).unwrap_or_default();
    json::Finding {
        summary,
        culprits: explained_culprits(meta, stall.culprits.keys(), why),
        waiting_ranks: numbers(&stall.waiting),
        stalled_seconds: Some(seconds(longest.nanos())),
        since: Some(show_time(longest.from)),
        ..finding
    }
}

pub fn jitter(meta: &Metadata, jitter: &Jitter, finding: json::Finding) -> json::Finding {
    let Jitter { late, times, mean_nanos, cost, explanation, .. } = jitter;
    let mut summary = format!(
        "The job lost {}{} of its time to whichever rank was late, and no one rank is behind that: {} were late {times} \
         times in all, by {} on average.",
        if cost.is_upper_bound { "up to " } else { "" },
        show_share(cost.share),
        named(meta, late),
        show_nanos(*mean_nanos)
    );
    if let Some(explanation) = explanation {
        summary += &format!(" {}", reasons::sentence("A rank that is late spends", "that step", explanation));
    }
    if let Some(it) = &jitter.slowdown {
        summary += &format!(" {}", slowdown(it));
    }
    json::Finding {
        summary,
        cost: Some(json::Cost { share: cost.share, ms_a_step: None, is_upper_bound: cost.is_upper_bound }),
        since: Some(show_time(jitter.since)),
        may_be_older: jitter.slowdown.is_none(),
        common: explanation.as_ref().map(reasons::why).unwrap_or_default(),
        ..finding
    }
}

pub fn lost_time(meta: &Metadata, lost: &LostTime) -> json::LostTime {
    let mut by_rank: BTreeMap<Rank, RankLoss> = BTreeMap::new();
    let mut by_reason: BTreeMap<Option<Reason>, f64> = BTreeMap::new();
    // A rank's largest loss comes first, and gives its reason.
    for Loss { rank, nanos, explanation } in &lost.losses {
        *by_reason.entry(explanation.as_ref().map(|it| it.reason)).or_default() += nanos / 1e9;
        let Some(rank) = *rank else { continue };
        let new = || {
            let Why { place, reason, .. } = explanation.as_ref().map(reasons::why).unwrap_or_default();
            RankLoss { culprit: culprit(meta, rank, Why { place, reason, ..Why::default() }), seconds: 0.0 }
        };
        by_rank.entry(rank).or_insert_with(new).seconds += nanos / 1e9;
    }
    let mut by_rank: Vec<_> = by_rank.into_values().collect();
    by_rank.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let mut by_reason: Vec<_> = by_reason.into_iter().map(|(reason, seconds)| ReasonLoss { reason, seconds }).collect();
    by_reason.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    json::LostTime {
        share: lost.share(),
        seconds: lost.share() * lost.job_nanos / 1e9,
        job_seconds: lost.job_nanos / 1e9,
        is_upper_bound: lost.is_upper_bound,
        unproven_share: lost.unproven_share(),
        by_rank,
        by_reason,
    }
}

/// As `48% of 6.0 s was spent waiting for late ranks, of which 2.8 s for rank 3 (code)`.
pub fn show_lost_time(lost: &json::LostTime) -> String {
    const MAX_RANKS: usize = 3;
    /// Less than this is shown as 0%.
    const MIN_SHARE: f64 = 0.005;
    let show_seconds = |seconds: f64| show_nanos(seconds * 1e9);
    let mut text = format!(
        "{}{} of {} was spent waiting for late ranks",
        if lost.is_upper_bound && lost.share >= MIN_SHARE { "up to " } else { "" },
        show_share(lost.share),
        show_seconds(lost.job_seconds)
    );
    let mut largest = Vec::new();
    for loss in lost.by_rank.iter().take(MAX_RANKS).filter(|loss| loss.seconds >= MIN_SHARE * lost.job_seconds) {
        let reason = loss.culprit.why.reason.map(|reason| format!(" ({})", reason_name(reason))).unwrap_or_default();
        largest.push(format!("{} for {}{reason}", show_seconds(loss.seconds), loss.culprit.name()));
    }
    if !largest.is_empty() {
        text += &format!(", of which {}", largest.join(", "));
    }
    if lost.unproven_share >= MIN_SHARE {
        text += &format!("; up to {} more, if their devices had run out of work", show_share(lost.unproven_share));
    }
    text
}
