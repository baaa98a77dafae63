//! Words for what can be said of each kind of fault.

use std::collections::BTreeMap;

use super::caveats;
use super::json::{self, State};
use super::names::{absent, kind_name, named};
use crate::analysis::checks::{Blindness, Check};
use crate::analysis::rules::Kind;
use crate::analysis::{Analysis, Evidence};

pub fn word(analysis: &Analysis, kind: Kind) -> json::Check {
    let evidence = &analysis.evidence;
    let (state, why) = match analysis.check(kind) {
        Check::Found => (State::Found, None),
        Check::Explained(cause) => (State::Found, Some(format!("it comes of the {}", kind_name(cause)))),
        Check::Doubt(doubt) => (State::Doubt, Some(caveats::doubt(evidence, doubt))),
        Check::Unchecked(blindness) => (State::Unchecked, Some(unchecked(evidence, blindness))),
        Check::Clear => (State::Clear, Some(clear(evidence, kind))),
    };
    json::Check { state, why }
}

/// As `a hang: no rank is stuck waiting for another`.
pub fn listed(checks: &BTreeMap<Kind, json::Check>, is_wanted: impl Fn(State) -> bool) -> Vec<String> {
    let wanted = checks.iter().filter(|(_, check)| is_wanted(check.state));
    wanted.map(|(&kind, check)| format!("{}: {}", title(kind), check.why.as_deref().unwrap_or_default())).collect()
}

fn title(kind: Kind) -> &'static str {
    match kind {
        Kind::Hang => "a hang",
        Kind::Straggler => "a straggler",
        Kind::Mismatch => "a mismatch",
        Kind::Slowdown => "a slowdown",
        Kind::HostBound => "a host-bound queue",
        Kind::QueueStall => "a stalled queue",
        Kind::Error => "errors",
        Kind::Exit => "an early exit",
        Kind::Stall => "a stall",
        Kind::Jitter => "jitter",
    }
}

fn clear(evidence: &Evidence, kind: Kind) -> String {
    match kind {
        Kind::Hang => "no rank is stuck waiting for another".into(),
        Kind::Straggler => format!("no rank keeps coming late, in {} collectives", evidence.meetings()),
        Kind::Mismatch => "the members of each collective passed the same arguments".into(),
        Kind::Slowdown => "the time of a step did not change for good".into(),
        Kind::HostBound => "it or its device was mostly busy".into(),
        Kind::QueueStall => "no task held it up".into(),
        Kind::Error => "no call reported one".into(),
        Kind::Exit => "no rank ended while another needed it".into(),
        Kind::Stall => "no rank kept the others waiting for long".into(),
        Kind::Jitter => "the ranks lost little time to whichever was last".into(),
    }
}

fn unchecked(evidence: &Evidence, blindness: Blindness) -> String {
    let meta = evidence.meta;
    match blindness {
        Blindness::PlainMpi => "plain MPI is not traced".into(),
        Blindness::Unread(it) => format!("{} could not be read", super::unread::thing(&it)),
        Blindness::NoCalls => "no rank's calls were recorded".into(),
        Blindness::OnlyHistory => {
            "the collectives that the Flight Recorder remembers agree, but it keeps no root and no operation".into()
        }
        Blindness::NotWatched(ranks) => format!("there was no probe on {}, and no look", named(meta, &ranks)),
        Blindness::AbsentRanks => format!("the evidence lacks {}", absent(&evidence.job.absent)),
        Blindness::Gaps(ranks) => format!("the recording of {} has gaps", named(meta, &ranks)),
        Blindness::Cut(ranks) => format!("the trace of {} is cut short", named(meta, &ranks)),
        Blindness::EndedEarly(ranks) => format!("the recording of {} ends before the others", named(meta, &ranks)),
        Blindness::Graphs => "the collectives inside a graph's replays are not seen".into(),
        Blindness::Unnumbered => {
            "some collectives have no Seq, or were not seen on every member, and so were not compared".into()
        }
        Blindness::UnpairedTransfers => "not every send could be paired with its receive".into(),
        Blindness::Transfers => "the time that is lost in sends and receives is not measured".into(),
        Blindness::TooFewCollectives => "too few collectives were compared".into(),
        Blindness::DeviceUnseen(share) => format!(
            "no host keeps coming late, but each waits for its device {:.0}% of the time or more, which may hide a slow device or link",
            share * 100.0
        ),
        Blindness::WaitsUnmeasured => {
            "no host keeps coming late, but too little is known of what the hosts wait for".into()
        }
        Blindness::TooFewSteps => "too few steps were recorded".into(),
        Blindness::HostRanAhead => {
            "the host was not seen to wait for its device, so its pace may not be the job's".into()
        }
        Blindness::TooFewTasks => "too few tasks of a task queue were recorded".into(),
        Blindness::NoStatus => "what the collectives returned was not recorded".into(),
        Blindness::UnknownExit => "some ranks have ended, and are not known to have ended well".into(),
        Blindness::Stopped(Kind::Hang) => "the ranks stand still, and not all that they wait for is known".into(),
        Blindness::Stopped(kind) => format!("{} was found", title(kind)),
        Blindness::Slowdown => "no rank is late over the whole recording, but one may be since the slowdown".into(),
    }
}
