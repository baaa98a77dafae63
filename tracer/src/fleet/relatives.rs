//! The parts of a job that have other labels. Each of its worlds may meet at an address of its own, and rows go by that.

use std::collections::{BTreeMap, BTreeSet};

use super::client::{Client, ClientError, literal};
use super::roster::{StateRow, last_run};
use super::stored;
use crate::replay::identity::job_name::JobName;

/// The communicators that one query asks for.
const MAX_ASKED: usize = 16;
const MAX_LABELS: usize = 256;

/// Adds the last run of each label under which some process is in a communicator that lacks members here.
pub fn add(client: &Client, states: &mut Vec<StateRow>) -> Result<(), ClientError> {
    let mut labels: BTreeSet<String> = states.iter().map(|row| row.label.clone()).collect();
    let mut asked = BTreeSet::new();
    let since = states.iter().map(|row| row.state.first_seen.0).min().unwrap_or(0);
    while labels.len() < MAX_LABELS {
        let ids: Vec<_> = incomplete(states).into_iter().filter(|&id| asked.insert(id)).take(MAX_ASKED).collect();
        if ids.is_empty() {
            break;
        }
        let has_id = |id| format!("position(state, {}) > 0", literal(&format!("\"id\":{id},")));
        let has_any = ids.into_iter().map(has_id).collect::<Vec<_>>().join(" OR ");
        let sql =
            format!("SELECT DISTINCT job FROM processes WHERE time >= {since} AND ({has_any}) LIMIT {MAX_LABELS}");
        let known = labels.len();
        for label in client.select(&sql)?.rows(|row| row.text())? {
            if labels.insert(label.clone()) {
                let rows = stored::states_of(client, JobName { label, pid: None, host: None })?.states;
                states.extend(last_run(rows).into_iter().filter(|row| row.time.0 >= since));
            }
        }
        if labels.len() == known {
            break;
        }
    }
    // A process that has set its variables late has an older row under no label.
    states.sort_by_key(|row| (row.key, std::cmp::Reverse(row.time)));
    states.dedup_by_key(|row| row.key);
    states.sort_by_cached_key(|row| (row.state.host.name.clone(), row.state.process.pid, row.time));
    Ok(())
}

/// The ids of those that could join worlds, with the ones that are made to do so first.
fn incomplete(states: &[StateRow]) -> Vec<u64> {
    let mut ranks: BTreeMap<_, BTreeSet<u32>> = BTreeMap::new();
    for member in states.iter().flat_map(|row| &row.state.members) {
        let Some(identity) = member.identity.known() else { continue };
        let is_within_world = member.evidence.process_group.as_ref().map(|group| group.is_named_by_pytorch());
        let may_join = is_within_world.map_or(identity.library.has_random_ids, |is_within| !is_within);
        if let Some(id) = identity.id.filter(|_| may_join) {
            ranks.entry((is_within_world.is_none(), id, identity.size)).or_default().insert(identity.rank);
        }
    }
    ranks.into_iter().filter(|((.., size), ranks)| ranks.len() < *size as usize).map(|((_, id, _), _)| id).collect()
}
