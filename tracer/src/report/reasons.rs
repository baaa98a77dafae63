//! Words for why a rank is slow.

use super::json::{Thread, Why};
use crate::analysis::reason::{Explanation, Helper, Reason};
use crate::text::units::show_share;
use crate::timeline::samples::{Doing, Site};

pub fn reason_name(reason: Reason) -> &'static str {
    match reason {
        Reason::Data => "data",
        Reason::Gc => "garbage collection",
        Reason::Io => "I/O",
        Reason::Lock => "a lock",
        Reason::CpuWait => "waiting for a CPU",
        Reason::Throttled => "a CPU quota",
        Reason::Code => "code",
    }
}

pub fn why(explanation: &Explanation) -> Why {
    Why {
        function: None,
        place: Some(place(explanation)),
        reason: Some(explanation.reason),
        activity: explanation.site.as_ref().and_then(|site| site.activity),
        share: Some(explanation.share),
        peers_share: Some(explanation.usual_share),
        stack: explanation.site.iter().flat_map(frames).collect(),
        threads: explanation.helper.iter().map(thread).collect(),
    }
}

/// As `Rank 1 spends 44% of its time in log_metrics (train.py:91), against 0% on its peers.`
pub fn sentence(subject: &str, of_time: &str, explanation: &Explanation) -> String {
    let place = place(explanation);
    let doing = match explanation.reason {
        Reason::Code | Reason::Gc => format!("in {place}"),
        Reason::Data => format!("on data, in {place}"),
        Reason::Io => format!("on I/O, in {place}"),
        Reason::Lock => format!("waiting for a lock, in {place}"),
        Reason::CpuWait | Reason::Throttled => place,
    };
    let share = show_share(explanation.share);
    format!("{subject} {share} of {of_time} {doing}, against {} on the peers.", show_share(explanation.usual_share))
}

fn place(Explanation { reason, site, helper, .. }: &Explanation) -> String {
    let own = site.as_ref().map(show_site).unwrap_or_default();
    match (reason, helper) {
        (Reason::CpuWait, _) => "waiting for a CPU".into(),
        (Reason::Throttled, _) => "throttled by its cgroup's CPU quota".into(),
        (Reason::Gc, _) => format!("garbage collection, most of all at {own}"),
        (_, Some(helper)) if helper.is_worker => format!("{} of {}", show_site(&helper.site), title(helper)),
        (_, Some(helper)) => format!("{own}, while {} is in {}", title(helper), show_site(&helper.site)),
        (_, None) => own,
    }
}

/// Its innermost line, after the framework's line inside that, and with the path or the peer if there is one.
fn show_site(site: &Site) -> String {
    let lines = site.inner_lines.first().into_iter().chain(site.lines.first());
    let mut line = lines.map(ToString::to_string).collect::<Vec<_>>().join(", from ");
    if let Some(activity) = site.activity {
        line += &format!(" while {}", activity.words());
    }
    match &site.within {
        Some(call) if site.has_target && site.doing != Doing::WaitsForData => format!("{line}, in {call}"),
        _ => line,
    }
}

fn title(helper: &Helper) -> String {
    match (helper.is_worker, helper.id) {
        (true, Some(pid)) => format!("DataLoader worker {pid}"),
        (true, None) => "a DataLoader worker".into(),
        (false, Some(tid)) => format!("thread {tid}"),
        (false, None) => "another thread".into(),
    }
}

fn frames(site: &Site) -> Vec<String> {
    site.lines.iter().map(ToString::to_string).collect()
}

fn thread(helper: &Helper) -> Thread {
    let frames = frames(&helper.site);
    Thread {
        tid: helper.id.map(i64::from),
        who: title(helper),
        place: show_site(&helper.site),
        folded: frames.clone(),
        frames,
    }
}
