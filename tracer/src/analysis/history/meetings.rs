//! Lines up the collectives that the members of a group remember, by their numbers.

use std::collections::BTreeMap;

use super::Past;
use crate::analysis::Evidence;
use crate::analysis::facts::Signature;
use crate::analysis::facts::meetings::{Arrival, Meetings};
use crate::timeline::MemberId;

/// Lateness is taken over so many of a group's last collectives.
const LAST_COLLECTIVES: usize = 256;

/// By `Seq`, the members that remember each collective.
pub fn of<'a>(evidence: &Evidence<'a>, members: &[MemberId]) -> BTreeMap<u64, Vec<Past<'a>>> {
    let mut meetings: BTreeMap<_, Vec<Past>> = BTreeMap::new();
    for past in members.iter().flat_map(|&member| evidence.past_calls(member)) {
        let Some(seq) = past.call.seq else { continue };
        let meeting = meetings.entry(seq).or_default();
        // The calls that are launched together share a number, and the first stands for them.
        if meeting.last().is_none_or(|last| last.member != past.member) {
            meeting.push(past);
        }
    }
    meetings
}

/// When each member came to the last collectives that all of them remember.
pub fn lateness(evidence: &Evidence) -> Meetings {
    let mut meetings = Meetings::new(evidence.meta);
    let mut times = Vec::new();
    for members in evidence.job.communicators.values().filter(|members| members.len() > 1) {
        let whole = of(evidence, members).into_values().filter(|meeting| meeting.len() == members.len());
        for meeting in whole.rev().take(LAST_COLLECTIVES) {
            if let Some(arrivals) = meeting.iter().map(arrival).collect::<Option<Vec<_>>>() {
                meetings.add(evidence.meta, &arrivals, &mut times);
            }
        }
    }
    meetings
}

fn arrival(past: &Past) -> Option<Arrival> {
    let signature = Signature::of_kind(past.operation.kind()?);
    Some(Arrival { member: past.member, series: None, seq: past.call.seq?, time: past.call.created, signature })
}
