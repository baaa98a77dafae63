//! Each rank's facts over a window, merged from those that its agent has shipped.

use foldhash::HashMap;

use super::client::{Client, ClientError, literal};
use super::roster::Roster;
use super::rows::FACTS;
use super::state::Key;
use super::stored::{self, Window};
use super::version1;
use crate::analysis::facts::{Facts, RankFacts, steps};
use crate::timeline::{Gap, GapCause, UnixNanos};

pub fn facts(client: &Client, window: &Window, roster: &mut Roster) -> Result<Facts, ClientError> {
    let max_steps = steps::max_steps(roster.meta.processes.len());
    let mut by_key = version1::facts(client, window, roster)?;
    let started: HashMap<Key, UnixNanos> = roster.states.iter().map(|row| (row.key, row.state.first_seen)).collect();
    let mut last_before_start = HashMap::default();
    let take = |key, _, later: RankFacts<Key>| {
        if let Some(last) = later.activity.last.filter(|last| Some(last) < started.get(&key)) {
            last_before_start.insert(key, last);
        }
        by_key.entry(key).or_default().merge(later, max_steps);
    };
    let unreadable = stored::each_note(client, window, &literal(FACTS), "ORDER BY time", take)?;
    stored::warn_of_unreadable(&mut roster.meta, unreadable, "notes");
    // An agent that starts knows nothing of the one before, so it ships no gap for the time between them.
    for (key, from) in last_before_start {
        let process = Some(roster.processes[&key]);
        roster.meta.gaps.push(Gap { process, set: None, from, to: started[&key], cause: GapCause::Paused, lost: 0 });
    }
    Ok(roster.facts(by_key))
}
