//! Words for what could not be seen, what is in doubt, what was ruled out, and what to try next.

use super::findings::{self, show_change};
use super::names::named;
use crate::analysis::Analysis;
use crate::analysis::limits::{Limit, NextStep};
use crate::analysis::rules::{Doubt, Kind, hang, slowdown, straggler};
use crate::text::units::show_nanos;
use crate::timeline::{GapCause, Metadata};

pub fn limit(meta: &Metadata, limit: &Limit) -> String {
    match limit {
        Limit::RanksMissing { recorded, size } => format!("{recorded} of {size} ranks were recorded"),
        Limit::PlainMpi => {
            "no call was recorded: plain MPI is not traced, only collectives that go through UCC or NCCL".into()
        }
        Limit::Gaps { cause, processes, count } => {
            let what = match cause {
                GapCause::Lost => "events were lost",
                GapCause::Paused => "the probes were paused",
                GapCause::Debugger => "a debugger kept the probes out",
                GapCause::Blocked => "a stuck process or file system kept the probes out",
                _ => "the recording is damaged",
            };
            format!("{what} on {} (gaps: {count}); no verdict rests on a gap", named(meta, processes))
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
        Limit::Note { text, processes } => format!("{}: {text}", named(meta, processes)),
    }
}

pub fn doubt(analysis: &Analysis, doubt: &Doubt) -> String {
    let meta = analysis.meta;
    match doubt {
        Doubt::Hang(hang::Doubt::StillMoving { stall, busy }) => format!(
            "{} waited for {} while {} still moved: slow, and not known to be stuck",
            named(meta, &stall.waiting),
            show_nanos(stall.nanos as f64),
            named(meta, busy)
        ),
        Doubt::Hang(hang::Doubt::IdleServer { waiting, servers }) => {
            format!("{} wait for {}, which waits for a request, as in an idle server", named(meta, waiting), named(meta, servers))
        }
        &Doubt::Hang(hang::Doubt::BrieflyWatched(nanos)) => {
            format!("the stall was watched for {}; a step that takes longer than that looks the same", show_nanos(nanos as f64))
        }
        Doubt::Hang(hang::Doubt::NoProbes) => {
            "with no probes, graph replays, sends and receives are not seen, and a job that makes only those looks stalled".into()
        }
        &Doubt::Straggler(straggler::Doubt::WithinClocks(process, nanos)) => {
            format!("{} seems late by {}, which is within what its clock may be off by", named(meta, &[process]), show_nanos(nanos as f64))
        }
        &Doubt::Straggler(straggler::Doubt::ExplainedByCpu(process, nanos)) => {
            format!("{} is often late by {}, which its waits for a CPU can explain", named(meta, &[process]), show_nanos(nanos as f64))
        }
        &Doubt::Slowdown(slowdown::Doubt::Brief { change, lasted, is_explained_by_cpu }) => format!(
            "steps slowed {} for the last {}{}; a longer recording would show whether that lasts",
            show_change(change),
            show_nanos(lasted),
            if is_explained_by_cpu { ", which waits for a CPU can explain" } else { "" }
        ),
        Doubt::Slowdown(slowdown::Doubt::TooFewForBaseline) => "there are too few steps to compare with the baseline".into(),
        Doubt::BeforeHang(finding) => format!("before the hang: {}", findings::word(analysis, finding).summary),
    }
}

pub fn ruled_out(analysis: &Analysis, kind: Kind) -> String {
    match kind {
        Kind::Hang => "a hang: no rank is stuck waiting for another".into(),
        Kind::Straggler => format!("a straggler: no rank keeps coming late, in {} collectives", analysis.meetings()),
        Kind::Mismatch => "a mismatch: the members of each collective passed the same arguments".into(),
        Kind::Slowdown => "a slowdown: the time of a step did not change for good".into(),
        Kind::HostBound => "a host-bound queue: it was mostly busy".into(),
        Kind::QueueStall => "a stalled queue: no task held it up".into(),
        Kind::Error => "errors: no call reported one".into(),
    }
}

pub fn next_step(step: NextStep) -> &'static str {
    match step {
        NextStep::TraceMpiOtherwise => {
            "plain MPI is not traced, so start the job with its collectives in UCC (`OMPI_MCA_coll_ucc_enable=1`), or time \
             its calls with `--function 'MPI_*'`"
        }
        NextStep::RecordEveryRank => {
            "record every rank (`tracer attach --job ID -d 30s -o DIR/` on each host), then `tracer analyze DIR`"
        }
        NextStep::RecordLonger => "record for longer: `tracer attach --pid PID --tree -d 60s`",
        NextStep::AddDeviceTimes => {
            "add device times (`tracer analyze trace.trec profile.json`), or compare with a good day (`--baseline good.trec`)"
        }
        NextStep::CompareWithBaseline => "compare with a good day: `tracer analyze trace.trec --baseline good.trec`",
    }
}
