//! Holds a report against the truth.

use std::fmt;

use serde_json::Value;
use tracer_tests::planted;

use super::trial::{Moment, Truth};

/// How far a measured time or share may be from the job's own figure.
pub const TOLERANCE: f64 = 0.25;

#[derive(Debug, PartialEq, Eq)]
pub enum Score {
    Right,
    /// It says less than it should, and nothing false.
    Silent(String),
    /// A false alarm, a victim blamed, a false figure, or a true fault ruled out.
    Wrong(String),
}

impl Score {
    /// The score of two things that must both hold.
    pub fn and(self, other: impl FnOnce() -> Self) -> Self {
        if self == Self::Right { other() } else { self }
    }

    pub fn worst(scores: &[Self]) -> &Self {
        let wrong = scores.iter().find(|score| matches!(score, Self::Wrong(_)));
        let silent = scores.iter().find(|score| matches!(score, Self::Silent(_)));
        wrong.or(silent).unwrap_or(&Self::Right)
    }

    pub fn word(&self) -> &'static str {
        match self {
            Self::Right => "right",
            Self::Silent(_) => "silent",
            Self::Wrong(_) => "WRONG",
        }
    }

    pub fn why(&self) -> Option<&str> {
        match self {
            Self::Right => None,
            Self::Silent(why) | Self::Wrong(why) => Some(why),
        }
    }
}

/// Of trials.
#[derive(Default)]
pub struct Totals {
    pub right: usize,
    pub silent: usize,
    pub wrong: usize,
}

impl Totals {
    pub fn add(&mut self, score: &Score) {
        match score {
            Score::Right => self.right += 1,
            Score::Silent(_) => self.silent += 1,
            Score::Wrong(_) => self.wrong += 1,
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { right, silent, wrong } = self;
        let count = right + silent + wrong;
        let noun = if count == 1 { "trial" } else { "trials" };
        write!(formatter, "{count} {noun}: {right} right, {silent} silent, {wrong} wrong")
    }
}

/// The one finding that a report must have.
#[derive(Clone, Copy)]
pub struct Fault {
    pub kind: &'static str,
    pub culprits: &'static [u64],
    pub cause: Option<&'static str>,
    /// Each is part of the summary, or of where the first culprit is.
    pub mentions: &'static [&'static str],
    pub absent: &'static [u64],
}

impl Fault {
    pub const NONE: Self = Self { kind: "", culprits: &[], cause: None, mentions: &[], absent: &[] };
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn said(finding: &Value) -> String {
    format!("{}: {}", text(&finding["kind"]), text(&finding["summary"]))
}

pub fn no_finding(report: &Value) -> Score {
    list(&report["findings"]).first().map_or(Score::Right, |finding| Score::Wrong(said(finding)))
}

/// No finding, and not for want of a recording.
pub fn healthy(report: &Value, truth: &Truth, moment: Moment) -> Score {
    // A snapshot that sees every rank move places no probes, so it records no calls.
    let has_moved = |process: &&Value| process["moved"] == true && !list(&process["nccl"]).is_empty();
    let seen = match moment {
        Moment::Snapshot => list(&report["processes"]).iter().filter(has_moved).count(),
        _ => list(&report["ranks"]).len(),
    };
    if seen != truth.pids.len() {
        return Score::Wrong(format!("{seen} ranks were seen at work, of {}", truth.pids.len()));
    }
    no_finding(report).and(|| only_true_ranks(report, truth))
}

pub fn only_true_ranks(report: &Value, truth: &Truth) -> Score {
    for process in list(&report["processes"]).iter().filter(|process| process["is_dump"] != true) {
        let true_rank = truth.pids.iter().position(|&pid| process["pid"] == pid).map(|rank| rank as u64);
        let has_objects = !list(&process["nccl"]).is_empty() || !list(&process["ucc"]).is_empty();
        if process["rank"].as_u64() != true_rank || true_rank.is_none() && has_objects {
            return Score::Wrong(format!("process {} is shown as rank {}", process["pid"], process["rank"]));
        }
    }
    Score::Right
}

pub fn names(report: &Value, truth: &Truth, fault: Fault) -> Score {
    let findings = list(&report["findings"]);
    let Some(finding) = findings.first() else {
        let check = &report["checks"][fault.kind];
        if check["state"] == "clear" {
            return Score::Wrong(format!("it rules out a {}", fault.kind));
        }
        return Score::Silent(format!("no finding: {}", check["why"]));
    };
    if let [_, second, ..] = findings {
        return Score::Wrong(format!("a second finding, {}", said(second)));
    }
    let is_guilty = |culprit: &Value| {
        let pid = |rank: u64| truth.pids.get(rank as usize).or(truth.pids.first()).copied().unwrap_or(0);
        fault.culprits.iter().any(|&rank| culprit["rank"] == rank && culprit["pid"] == pid(rank))
    };
    let culprits = list(&finding["culprits"]);
    let has_other_cause = fault.cause.is_some_and(|cause| !["", "unknown", cause].contains(&text(&finding["cause"])));
    if finding["kind"] != fault.kind || !culprits.iter().all(is_guilty) || has_other_cause {
        return Score::Wrong(said(finding));
    }
    if culprits.len() < fault.culprits.len() {
        return Score::Silent(format!("no culprit in {}", said(finding)));
    }
    if let Some(cause) = fault.cause.filter(|&cause| finding["cause"] != cause) {
        return Score::Silent(format!("the cause `{cause}` is not given"));
    }
    if finding["absent_ranks"] != Value::from(fault.absent) {
        return Score::Wrong(format!("the absent ranks are given as {}", finding["absent_ranks"]));
    }
    let words = format!("{} {}", said(finding), text(&finding["culprits"][0]["where"]));
    match fault.mentions.iter().find(|&mention| !words.contains(mention)) {
        Some(mention) => Score::Silent(format!("`{mention}` is not in {words}")),
        None => Score::Right,
    }
}

/// The second of two jobs has its own report, in which a hang is ruled out.
pub fn has_healthy_neighbour(report: &Value) -> Score {
    let [_, neighbour] = list(&report["jobs"]) else {
        return Score::Wrong(format!("{} jobs are judged, of 2", list(&report["jobs"]).len().max(1)));
    };
    let hang = &neighbour["checks"]["hang"];
    no_finding(neighbour)
        .and(|| if hang["state"] == "clear" { Score::Right } else { Score::Silent(hang["why"].to_string()) })
}

fn blamed(report: &Value) -> Vec<&Value> {
    list(&report["findings"])
        .iter()
        .flat_map(|finding| list(&finding["culprits"]))
        .map(|culprit| &culprit["rank"])
        .collect()
}

/// No victim is blamed, the fault is not ruled out, and the hang is found or in doubt.
pub fn is_not_wrong(report: &Value, fault: Fault) -> Score {
    let checks = &report["checks"];
    if !blamed(report).iter().all(|&rank| fault.culprits.iter().any(|&guilty| *rank == guilty)) {
        Score::Wrong(said(&report["findings"][0]))
    } else if checks[fault.kind]["state"] == "clear" {
        Score::Wrong(format!("it rules out a {}", fault.kind))
    } else if !["found", "doubt"].contains(&text(&checks["hang"]["state"])) {
        Score::Silent(format!("of a hang it says {}", checks["hang"]))
    } else {
        Score::Right
    }
}

pub fn works_while_others_wait(report: &Value, rank: u64, place: &str) -> Score {
    let hang = &report["checks"]["hang"];
    let why = text(&hang["why"]);
    no_finding(report).and(|| {
        let is_said = hang["state"] == "doubt" && why.contains(&format!("while rank {rank} ")) && why.contains(place);
        if is_said { Score::Right } else { Score::Silent(format!("of a hang it says {hang}")) }
    })
}

pub fn has_only_witnesses(report: &Value) -> Score {
    let is_witnessed = |finding: &Value| finding["kind"] == "error" && !list(&finding["witnesses"]).is_empty();
    if !blamed(report).is_empty() || report["checks"]["error"]["state"] == "clear" {
        Score::Wrong(format!("{} {}", report["findings"], report["checks"]["error"]))
    } else if list(&report["findings"]).iter().any(is_witnessed) {
        Score::Right
    } else {
        Score::Silent(format!("the findings are {}", report["findings"]))
    }
}

pub fn has_no_absent_ranks(report: &Value) -> Score {
    let caveats = report["caveats"].to_string();
    if caveats.contains("ranks were recorded") { Score::Wrong(caveats) } else { Score::Right }
}

pub fn is_unchecked_for_gaps(report: &Value) -> Score {
    let mismatch = &report["checks"]["mismatch"];
    let is_right = mismatch["state"] == "unchecked" && text(&mismatch["why"]).contains("rank 3 has gaps");
    if is_right { Score::Right } else { Score::Wrong(format!("of a mismatch it says {mismatch}")) }
}

pub fn has_calls(report: &Value, each: u64) -> Score {
    let is_right = list(&report["ranks"]).iter().all(|rank| rank["collectives"] == each);
    if is_right { Score::Right } else { Score::Wrong(format!("each made {each} calls: {}", report["ranks"])) }
}

/// The ranks that are not at fault are listed as waiting, and each is shown inside a call whose name has one of `calls`.
pub fn peers_wait_in(report: &Value, truth: &Truth, culprit: u64, calls: &[&str]) -> Score {
    let peers: Vec<_> = (0..truth.pids.len() as u64).filter(|&rank| rank != culprit).collect();
    if report["findings"][0]["waiting_ranks"] != Value::from(peers.clone()) {
        return Score::Silent(format!("the waiting ranks are {}", report["findings"][0]["waiting_ranks"]));
    }
    for peer in peers {
        let group = list(&report["stacks"]).iter().find(|group| list(&group["ranks"]).contains(&peer.into()));
        let place = group.map_or("", |group| text(&group["where"]));
        if !calls.iter().any(|call| place.contains(call)) {
            return Score::Wrong(format!("rank {peer} is shown {place}"));
        }
    }
    Score::Right
}

fn near(what: &str, told: f64, truth: f64) -> Score {
    if (told / truth - 1.0).abs() <= TOLERANCE {
        Score::Right
    } else {
        Score::Wrong(format!("{what} is given as {told:.1}, and is {truth:.1}"))
    }
}

/// Each peer's waits come to what the double says that it waited, and the late rank waits less than they do.
pub fn waits_are_measured(report: &Value, truth: &Truth, late_rank: usize) -> Score {
    let [first, .., last] = list(&report["steps"]) else { return Score::Silent("no steps".into()) };
    let end = |step: &Value| step["end_ns"].as_i64().unwrap_or(0);
    let blocked_ms = |rank: usize| report["ranks"][rank]["blocked_ms"].as_f64().unwrap_or(0.0);
    let mut score = Score::Right;
    for peer in (0..truth.pids.len()).filter(|&rank| rank != late_rank) {
        if blocked_ms(peer) <= blocked_ms(late_rank) {
            return Score::Wrong(format!("the late rank does not wait the least: {}", report["ranks"]));
        }
        let waited_ms = |time: i64| {
            let step = truth.steps[peer].iter().find(|step| step.end_ns >= time).or(truth.steps[peer].last());
            step.and_then(|step| step.args["waited_ns"].as_f64()).unwrap_or(f64::NAN) / 1e6
        };
        // A wait counts once it has returned, so that of the peer's step under way at the end may or may not be in.
        let finished = truth.steps[peer].iter().rfind(|step| step.end_ns <= end(last)).map_or(0, |step| step.end_ns);
        let [least, most] = [finished, end(last)].map(|time| waited_ms(time) - waited_ms(end(first)));
        if least.is_nan() || most.is_nan() {
            return Score::Silent("the job logged no waits".into());
        }
        score = score.and(|| near("a peer's wait, in ms,", blocked_ms(peer), blocked_ms(peer).max(least).min(most)));
    }
    score
}

/// A straggler's delay in a step, and its cost, are what the job's own steps show.
pub fn delay_and_cost(report: &Value, truth: &Truth) -> Score {
    let Some(healthy) = &truth.healthy_step else { return Score::Silent("the job logged no healthy step".into()) };
    let healthy_ms = healthy.args["device_ns"].as_f64().unwrap_or(f64::NAN) / 1e6;
    // The first third takes in the time that the queues need to fill.
    let steps = &truth.steps[0][truth.steps[0].len() / 3..];
    let [first, .., last] = steps else { return Score::Silent("the job logged no slow steps".into()) };
    let slow_ms = (last.end_ns - first.end_ns) as f64 / (steps.len() - 1) as f64 / 1e6;
    let told = &report["findings"][0]["cost"];
    let delay_ms = told["ms_a_step"].as_f64();
    let cost = told["share"].as_f64().map(|share| share * 100.0);
    let (Some(delay_ms), Some(cost)) = (delay_ms, cost) else { return Score::Silent("no delay or cost".into()) };
    near("the delay, in ms,", delay_ms, slow_ms - healthy_ms)
        .and(|| near("the cost, in percent,", cost, (1.0 - healthy_ms / slow_ms) * 100.0))
}

/// The first culprit, or a finding that has none, gives this reason and a place with all of `mentions`.
pub fn explains(report: &Value, reason: &str, mentions: &[String]) -> Score {
    let finding = &report["findings"][0];
    let subject = list(&finding["culprits"]).first().unwrap_or(finding);
    let place = text(&subject["where"]);
    if subject["reason"].is_null() {
        Score::Silent(format!("no reason in {}", said(finding)))
    } else if subject["reason"] != reason || !mentions.iter().all(|mention| planted::is_named(place, mention)) {
        Score::Wrong(format!("it says {} in `{place}`, and not {reason} with {mentions:?}", subject["reason"]))
    } else {
        Score::Right
    }
}

/// The time that is lost comes to what was planted in each step.
pub fn loses_in_each_step(report: &Value, seconds: f64) -> Score {
    let lost = &report["lost_time"];
    let by_rank: f64 = list(&lost["by_rank"]).iter().filter_map(|loss| loss["seconds"].as_f64()).sum();
    let planted = seconds * list(&report["steps"]).len() as f64;
    let share = lost["share"].as_f64().unwrap_or(0.0);
    near("the lost time, in seconds,", by_rank, planted).and(|| {
        near("its share, in percent,", share * 100.0, planted / lost["job_seconds"].as_f64().unwrap_or(0.0) * 100.0)
    })
}

pub fn stalls_for(report: &Value, seconds: f64) -> Score {
    let Some(told) = report["findings"][0]["stalled_seconds"].as_f64() else {
        return Score::Silent("no length".into());
    };
    let lost = report["lost_time"]["by_rank"][0]["seconds"].as_f64().unwrap_or(0.0);
    near("the stall, in seconds,", told, seconds).and(|| near("the lost time, in seconds,", lost, seconds))
}

/// It invents no communicator and no rank, and says why it has no events.
pub fn plain_mpi(report: &Value, truth: &Truth) -> Score {
    let caveats = report["caveats"].to_string();
    let teams: usize = list(&report["processes"]).iter().map(|process| list(&process["ucc"]).len()).sum();
    if teams > 0 || caveats.contains("ranks were recorded") {
        return Score::Wrong(format!("{teams} teams are shown, with the caveats {caveats}"));
    }
    if !caveats.contains("plain MPI is not traced") {
        return Score::Silent(format!("the caveats are {caveats}"));
    }
    no_finding(report).and(|| only_true_ranks(report, truth))
}

/// The finding has this link over loopback, and no other.
pub fn names_link(report: &Value, from: usize, to: usize) -> Score {
    let links = &report["findings"][0]["links"];
    match list(links) {
        [only] if only["from"] == from && only["to"] == to && only["nic"] == "lo" => Score::Right,
        [] => Score::Silent("no link is named".into()),
        _ => Score::Wrong(format!("the links are given as {links}")),
    }
}

/// Collectives were timed on the network, and each of a ring's links was measured.
pub fn has_links(report: &Value, count: usize) -> Score {
    let measured = list(&report["links"]).len();
    let timing = &report["collectives"][0]["timing"];
    if measured == count && timing == "network" {
        Score::Right
    } else {
        Score::Silent(format!("{measured} links, timing {timing}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn score(report: Value) -> &'static str {
        let truth = Truth { pids: vec![10, 11], steps: Vec::new(), healthy_step: None };
        match names(&report, &truth, Fault { kind: "hang", culprits: &[1], ..Fault::NONE }) {
            Score::Right => "right",
            Score::Silent(_) => "silent",
            Score::Wrong(_) => "wrong",
        }
    }

    fn hang(culprits: Value) -> Value {
        json!({"kind": "hang", "culprits": culprits, "absent_ranks": []})
    }

    #[test]
    fn a_trial_is_as_good_as_its_worst_report() {
        let silent = || Score::Silent(String::new());
        let wrong = || Score::Wrong(String::new());
        assert_eq!(Score::worst(&[Score::Right, Score::Right]), &Score::Right);
        assert_eq!(Score::worst(&[Score::Right, silent()]), &silent());
        assert_eq!(Score::worst(&[silent(), wrong(), Score::Right]), &wrong());
    }

    #[test]
    fn saying_too_little_is_silent_and_saying_what_is_false_is_wrong() {
        let true_hang = hang(json!([{"rank": 1, "pid": 11}]));
        assert_eq!(score(json!({"findings": [true_hang]})), "right");
        assert_eq!(score(json!({"findings": []})), "silent");
        assert_eq!(score(json!({"findings": [hang(json!([]))]})), "silent");
        assert_eq!(score(json!({"findings": [], "checks": {"hang": {"state": "clear"}}})), "wrong");
        assert_eq!(score(json!({"findings": [hang(json!([{"rank": 0, "pid": 10}]))]})), "wrong");
        assert_eq!(score(json!({"findings": [hang(json!([{"rank": 1, "pid": 99}]))]})), "wrong");
        assert_eq!(score(json!({"findings": [true_hang, {"kind": "slowdown"}]})), "wrong");
    }
}
