//! Each rank's facts over a window, merged from those that its agent has shipped.

use foldhash::HashMap;

use super::client::{Client, ClientError};
use super::roster::{Roster, StateRow};
use super::rows::FACTS;
use super::state::{Key, State};
use super::version1;
use crate::analysis::facts::rank::{LastCall, LastTransfer};
use crate::analysis::facts::{RankFacts, steps};

/// Of one answer, so that a long window of a large job takes no more memory than a short one.
const SLICE_BYTES: u64 = 16 << 20;

/// By process.
pub fn facts(client: &Client, roster: &Roster) -> Result<Vec<RankFacts>, ClientError> {
    let max_steps = steps::max_steps(roster.meta.processes.len());
    let mut by_key = version1::facts(client, roster)?;
    add_notes(client, &roster.window, max_steps, &mut by_key)?;

    let mut ranks = vec![RankFacts::default(); roster.meta.processes.len()];
    for StateRow { key, state, .. } in &roster.states {
        let mut facts = by_key.remove(key).unwrap_or_default();
        add_state(&mut facts, state);
        ranks[roster.processes[key].0 as usize].merge(facts.rename_members(|key| roster.member(key)), max_steps);
    }
    for (&member, own) in ranks.iter_mut().flat_map(|rank| &mut rank.members) {
        own.last_calls.retain(|call| roster.drift.holds(member, call.seq));
    }
    Ok(ranks)
}

fn add_notes(
    client: &Client,
    window: &str,
    max_steps: usize,
    by_key: &mut HashMap<Key, RankFacts<Key>>,
) -> Result<(), ClientError> {
    let rows = format!("notes FINAL WHERE {window} AND kind = '{FACTS}'");
    let bytes: u64 =
        client.select(&format!("SELECT sum(length(note)) FROM {rows}"))?.rows(|row| row.number())?.iter().sum();
    let slices = bytes.div_ceil(SLICE_BYTES);
    for slice in 0..slices {
        let sql = format!("SELECT process, note FROM {rows} AND process % {slices} = {slice} ORDER BY time");
        client.select(&sql)?.each(|row| {
            let key = row.number()?;
            if let Ok(later) = serde_json::from_str(&row.text()?) {
                by_key.entry(key).or_default().merge(later, max_steps);
            }
            Some(())
        })?;
    }
    Ok(())
}

/// A rank that has made no call in the window still stands somewhere.
fn add_state(facts: &mut RankFacts<Key>, state: &State) {
    if state.last_call >= facts.activity.last {
        facts.activity.last = state.last_call;
        facts.last_transfer = state.last_transfer.map(|(member, peer)| LastTransfer { member, peer });
    }
    facts.activity.uses_graphs |= state.uses_graphs;
    facts.activity.has_enqueue_timing |= state.has_enqueue_timing;
    for member in &state.members {
        let Some(identity) = member.identity.known() else { continue };
        for &(kind, seq, start) in &member.standings {
            let series = identity.library.series_of(kind);
            facts.members.entry(member.key).or_default().advance(LastCall { series, seq, kind, start });
        }
    }
}
