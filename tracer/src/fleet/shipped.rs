//! Each rank's facts over a window, merged from those that its agent has shipped.

use foldhash::HashMap;

use super::client::{Client, ClientError};
use super::roster::{Roster, StateRow};
use super::rows::FACTS;
use super::state::{Key, State};
use super::version1;
use crate::analysis::facts::rank::{LastCall, LastTransfer};
use crate::analysis::facts::{RankFacts, steps};
use crate::timeline::{Gap, GapCause, UnixNanos};

/// Of one answer, so that a long window of a large job takes no more memory than a short one.
const SLICE_BYTES: u64 = 16 << 20;

pub struct Shipped {
    /// By process.
    pub ranks: Vec<RankFacts>,
    /// An agent that starts knows nothing of the one before, so it ships no gap for the time between them.
    pub restarts: Vec<Gap>,
}

pub fn facts(client: &Client, roster: &Roster) -> Result<Shipped, ClientError> {
    let max_steps = steps::max_steps(roster.meta.processes.len());
    let mut by_key = version1::facts(client, roster)?;
    let started: HashMap<Key, UnixNanos> = roster.states.iter().map(|row| (row.key, row.state.first_seen)).collect();
    let mut last_before_start = HashMap::default();
    each_note(client, &roster.window, |key, later| {
        if let Some(last) = later.activity.last.filter(|last| Some(last) < started.get(&key)) {
            last_before_start.insert(key, last);
        }
        by_key.entry(key).or_default().merge(later, max_steps);
    })?;
    let restart = |(key, from)| Gap {
        process: Some(roster.processes[&key]),
        set: None,
        from,
        to: started[&key],
        cause: GapCause::Paused,
        lost: 0,
    };
    let restarts = last_before_start.into_iter().map(restart).collect();

    let mut ranks = vec![RankFacts::default(); roster.meta.processes.len()];
    for StateRow { key, state, .. } in &roster.states {
        let mut facts = by_key.remove(key).unwrap_or_default();
        add_state(&mut facts, state);
        ranks[roster.processes[key].0 as usize].merge(facts.rename_members(|key| roster.member(key)), max_steps);
    }
    for (&member, own) in ranks.iter_mut().flat_map(|rank| &mut rank.members) {
        own.last_calls.retain(|call| roster.drift.holds(member, call.seq));
    }
    Ok(Shipped { ranks, restarts })
}

/// Those of one process come in order of time.
fn each_note(client: &Client, window: &str, mut take: impl FnMut(Key, RankFacts<Key>)) -> Result<(), ClientError> {
    let rows = format!("notes FINAL WHERE {window} AND kind = '{FACTS}'");
    let bytes: u64 =
        client.select(&format!("SELECT sum(length(note)) FROM {rows}"))?.rows(|row| row.number())?.iter().sum();
    let slices = bytes.div_ceil(SLICE_BYTES);
    for slice in 0..slices {
        let sql = format!("SELECT process, note FROM {rows} AND process % {slices} = {slice} ORDER BY time");
        client.select(&sql)?.each(|row| {
            let key = row.number()?;
            if let Ok(later) = serde_json::from_str(&row.text()?) {
                take(key, later);
            }
            Some(())
        })?;
    }
    Ok(())
}

/// A rank that has made no call in the window still stands somewhere.
fn add_state(facts: &mut RankFacts<Key>, state: &State) {
    if state.last_call >= facts.activity.last {
        facts.recent.clone_from(&state.recent);
        facts.open.extend(state.open.iter().cloned());
        facts.activity.last = state.last_call;
        facts.last_transfer = state.last_transfer.map(|(member, peer)| LastTransfer { member, peer });
    }
    facts.activity.uses_graphs |= state.uses_graphs;
    facts.activity.has_enqueue_timing |= state.has_enqueue_timing;
    for member in &state.members {
        let Some(identity) = member.identity.known() else { continue };
        for &(kind, seq, start) in &member.standings {
            let series = identity.library.series_of(kind);
            facts.members.entry(member.key).or_default().advance(LastCall {
                series,
                seq,
                kind,
                start,
                is_outdated: false,
            });
        }
    }
}
