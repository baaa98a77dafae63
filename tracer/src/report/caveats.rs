//! Words for what could not be seen, and what is in doubt.

use super::findings::{self, show_change, show_status, show_time};
use super::names::{kind_name, named};
use super::places::place;
use crate::analysis::Evidence;
use crate::analysis::job::Ranks;
use crate::analysis::limits::Limit;
use crate::analysis::rules::straggler::Unproven;
use crate::analysis::rules::{Doubt, hang, slowdown, straggler};
use crate::text::units::{show_nanos, show_share};
use crate::timeline::{GapCause, Metadata};

pub fn limit(meta: &Metadata, limit: &Limit) -> String {
    match limit {
        Limit::RanksMissing { recorded, size } => format!("{recorded} of {size} ranks were recorded"),
        Limit::PlainMpi => {
            "no call was recorded: plain MPI is not traced, only collectives that go through UCC or NCCL".into()
        }
        Limit::Gaps { cause, ranks, count } => {
            let what = match cause {
                GapCause::Lost => "events were lost",
                GapCause::Paused => "the probes were paused",
                GapCause::Debugger => "a debugger kept the probes out",
                GapCause::Blocked => "a stuck process or file system kept the probes out",
                _ => "the recording is damaged",
            };
            format!("{what} on {} (gaps: {count}); no verdict rests on a gap", named(meta, ranks))
        }
        Limit::HostTimesOnly => {
            "arrival on the host shows host-side causes only: a slow device or link needs a merged profiler trace"
                .into()
        }
        Limit::Graphs => "the job uses graphs, and the collectives inside a graph's replays are not seen".into(),
        Limit::Unaligned(name) => format!(
            "communicator {name} has no Seq and its calls line up in more than one way, so its ranks were not compared"
        ),
        &Limit::Clocks { uncertainty_nanos, is_assumed } => {
            let how = if is_assumed {
                "are aligned by wall clock alone, and assumed"
            } else {
                "were aligned on collectives, and known"
            };
            format!(
                "the hosts' clocks {how} to agree within an uncertainty of {}",
                show_nanos(uncertainty_nanos as f64)
            )
        }
        Limit::Dumps => {
            "a dump has no stacks, and no time of its own: how long its rank waited is taken from the file's \
                         modification time, up to the job's timeout"
                .into()
        }
        Limit::Note { text, ranks } => format!("{}: {text}", named(meta, ranks)),
    }
}

pub fn doubt(evidence: &Evidence, doubt: &Doubt) -> String {
    match doubt {
        Doubt::Hang(doubt) => of_hang(evidence, doubt),
        Doubt::Straggler(doubt) => of_straggler(evidence.meta, doubt),
        Doubt::Slowdown(doubt) => of_slowdown(doubt),
        Doubt::Exit(doubt) => format!(
            "{} {}, and nothing shows that it began there",
            named(evidence.meta, &doubt.ranks),
            show_status(doubt.status)
        ),
        Doubt::Stall(doubt) => format!(
            "{} once waited for {}, from {}, and nothing shows that another rank was the cause",
            named(evidence.meta, &[doubt.rank]),
            show_nanos(doubt.time.nanos() as f64),
            show_time(doubt.time.from)
        ),
        Doubt::Jitter(doubt) => format!(
            "the ranks waited for one another for {} of the time, in delays that are brief, that waits for a CPU can \
             explain, or that are mostly one rank's",
            show_share(doubt.share)
        ),
        Doubt::Beside(kind, finding) => {
            format!("beside the {}: {}", kind_name(*kind), findings::word(evidence, finding).summary)
        }
    }
}

fn of_hang(evidence: &Evidence, doubt: &hang::Doubt) -> String {
    let meta = evidence.meta;
    let placed = |ranks: &Ranks| match ranks.first().and_then(|&rank| place(evidence, rank)) {
        Some(place) => format!("{} ({place})", named(meta, ranks)),
        None => named(meta, ranks),
    };
    match doubt {
        hang::Doubt::AtWork { stall, working } => format!(
            "{} waited for {} while {} still worked: slow, and not known to be stuck",
            named(meta, &stall.waiting),
            show_nanos(stall.nanos as f64),
            placed(working)
        ),
        hang::Doubt::IdleServer { waiting, servers } => {
            format!("{} wait for {}, which waits for a request, as in an idle server", named(meta, waiting), named(meta, servers))
        }
        hang::Doubt::Waiting(stall) => format!(
            "{} still waited at the end, for {} or more, which may be a hang or one long wait",
            placed(&stall.waiting),
            show_nanos(stall.nanos as f64)
        ),
        hang::Doubt::Still { ranks, nanos } => {
            format!("{} made no call in the last {} or more, and no rank was seen to wait", placed(ranks), show_nanos(*nanos as f64))
        }
        &hang::Doubt::BrieflyWatched(nanos) => {
            format!("the stall was watched for {}; a step that takes longer than that looks the same", show_nanos(nanos as f64))
        }
        hang::Doubt::NoProbes => {
            "with no probes, graph replays, sends and receives are not seen, and a job that makes only those looks stalled".into()
        }
    }
}

fn of_straggler(meta: &Metadata, doubt: &straggler::Doubt) -> String {
    let rank = named(meta, &[doubt.rank]);
    match doubt.why {
        Unproven::WithinClocks(nanos) => {
            format!("{rank} seems late by {}, which is within what its clock may be off by", show_nanos(nanos))
        }
        Unproven::ExplainedByCpu(nanos) => {
            format!("{rank} is often late by {}, which its waits for a CPU can explain", show_nanos(nanos))
        }
        Unproven::AheadOfDevice(nanos) => format!(
            "the host of {rank} enqueues {} later than its peers, which costs nothing if its device still has work then",
            show_nanos(nanos)
        ),
        Unproven::MayHaveWaited(nanos) => {
            format!(
                "{rank} is often late by {}, but may have been held up itself in waits that were not measured",
                show_nanos(nanos)
            )
        }
        Unproven::Remembered { late, meetings, nanos } => format!(
            "before the job stopped, {rank} came late to {late} of its last {meetings} collectives, by {} on average, as \
             its Flight Recorder has them",
            show_nanos(nanos)
        ),
        Unproven::BusierStage(share) => format!(
            "{rank} seems busier than it should be by up to {:.0}% of its time, which is not shown to hold the others up",
            share.min(1.0) * 100.0
        ),
    }
}

fn of_slowdown(doubt: &slowdown::Doubt) -> String {
    match *doubt {
        slowdown::Doubt::Brief { change, lasted, is_explained_by_cpu } => format!(
            "steps slowed {} for the last {}{}; a longer recording would show whether that lasts",
            show_change(change),
            show_nanos(lasted),
            if is_explained_by_cpu { ", which waits for a CPU can explain" } else { "" }
        ),
        slowdown::Doubt::RanAhead(change) => {
            format!("the host's steps went {}, as they do once it has filled its device's queue", show_change(change))
        }
        slowdown::Doubt::TooFewForBaseline => "there are too few steps to compare with the baseline".into(),
    }
}
