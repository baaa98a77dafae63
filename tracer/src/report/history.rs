//! Words and figures for what the ranks remember.

use std::collections::BTreeMap;

use super::json::HistoryRow;
use super::names::named;
use crate::analysis::Evidence;
use crate::analysis::history::{Past, meetings};
use crate::analysis::job::Ranks;

const MAX_CALLS: usize = 6;

/// As `allreduce #75` or `recv from rank 3`.
fn show_call(Evidence { meta, job, .. }: &Evidence, Past { member, call, operation }: Past) -> String {
    let name = if operation.collective.is_empty() { &operation.name } else { &operation.collective };
    let direction = if operation.collective == "send" { "to" } else { "from" };
    match (operation.peer, call.seq) {
        (Some(peer), _) => match job.peer(member, peer) {
            Some(peer) => format!("{name} {direction} {}", named(meta, &[job.owner(peer)])),
            None => format!("{name} {direction} the group's member {peer}"),
        },
        (None, Some(seq)) => format!("{name} #{seq}"),
        (None, None) => name.clone(),
    }
}

/// With its group, and the line that issued it.
pub fn show_placed_call(evidence: &Evidence, past: Past) -> String {
    let group = evidence.meta[past.member].process_group.as_ref().map(|group| format!(" of group {}", group.title()));
    let issuer = past.operation.issuer.as_ref().map(|frame| format!(", {}", frame.short_place()));
    format!("{}{}{}", show_call(evidence, past), group.unwrap_or_default(), issuer.unwrap_or_default())
}

/// A sentence on the calls that these ranks are stuck in, if they remember any.
pub fn stuck_calls(evidence: &Evidence, ranks: &Ranks) -> Option<String> {
    let mut alike: BTreeMap<String, Ranks> = BTreeMap::new();
    let mut most_behind_it = 0;
    for &rank in ranks {
        if let [stuck, later @ ..] = &evidence.pending_calls(rank)[..] {
            alike.entry(show_placed_call(evidence, *stuck)).or_default().insert(rank);
            most_behind_it = most_behind_it.max(later.len());
        }
    }
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|(_, ranks)| ranks.first().copied());
    let shown = alike.iter().take(MAX_CALLS).map(|(call, ranks)| format!("{} in {call}", named(evidence.meta, ranks)));
    let mut text = format!("Stuck: {}", shown.reduce(|text, next| format!("{text}; {next}"))?);
    if alike.len() > MAX_CALLS {
        text += &format!("; and {} other calls", alike.len() - MAX_CALLS);
    }
    if most_behind_it > 0 {
        text += &format!(" (with up to {most_behind_it} more enqueued behind)");
    }
    Some(text + ".")
}

pub fn rows(evidence: &Evidence) -> Vec<HistoryRow> {
    let Evidence { meta, job, .. } = evidence;
    let meetings = meetings::lateness(evidence);
    let mut rows = Vec::new();
    for rank in job.ranks() {
        for &member in job.members_of(rank) {
            let Some(last) = evidence.past_calls(member).next_back() else { continue };
            let unfinished = evidence.past_calls(member).find(|past| past.call.state.is_pending());
            let lateness = meetings.of(member);
            rows.push(HistoryRow {
                rank: rank.number,
                world: meta[rank.process].world.clone(),
                process_group: meta[member].process_group.as_ref().map_or("", |group| group.title()).into(),
                communicator: meta[member].communicator.clone(),
                calls: evidence.past_calls(member).count(),
                last_enqueued: show_call(evidence, last),
                oldest_unfinished: unfinished.map(|past| show_call(evidence, past)),
                compared: lateness.meetings,
                late: lateness.late,
                lateness_ms: lateness.late_nanos as f64 / 1e6,
            });
        }
    }
    rows
}
