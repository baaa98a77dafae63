//! The rank that kept coming late before the job stopped, by the ranks' own histories.

use super::{Doubt, MIN_TIMES, Unproven};
use crate::analysis::Evidence;
use crate::analysis::history::meetings;
use crate::timeline::MemberId;

/// A history does not show what a host waited for, or whether its device had work, so this is never a finding.
pub fn in_history(evidence: &Evidence) -> Option<Doubt> {
    if evidence.meetings() >= MIN_TIMES {
        return None;
    }
    let Evidence { meta, job, .. } = evidence;
    let meetings = meetings::lateness(evidence);
    let work = |member: MemberId| meta[meta[member].process].sort_of_work();
    let among_peers =
        job.communicators.values().filter(|members| members.iter().all(|&it| work(it) == work(members[0])));
    let member = among_peers.flatten().copied().max_by_key(|&member| meetings.of(member).late_nanos)?;
    let own = meetings.of(member);
    let nanos = own.late_nanos.checked_div(own.late)?;
    let uncertainty = meta[meta[meta[member].process].host].clock.uncertainty_nanos.unwrap_or(0);
    let is_often = own.late >= MIN_TIMES && own.late * 4 >= own.meetings;
    let why = Unproven::Remembered { late: own.late, meetings: own.meetings, nanos: nanos as f64 };
    (is_often && nanos > uncertainty).then_some(Doubt { rank: job.owner(member), why })
}
