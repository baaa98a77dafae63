//! The agents of version 1 shipped no facts, so those of their processes are worked out from their rows.

use foldhash::{HashMap, HashSet};

use super::client::{Answer, Client, ClientError};
use super::roster::{NoteRow, Roster, StateRow};
use super::state::{Key, Note};
use super::stored::Window;
use crate::analysis::facts::RankFacts;
use crate::analysis::facts::rank::{Failure, MAX_TRANSFERS, Message, Totals};
use crate::analysis::facts::steps::{self, Step};
use crate::libraries;
use crate::timeline::{CollectiveKind, Fault};

/// Makes their evidence on communicators fit to be compared with that of later agents.
pub fn upgrade(states: &mut [StateRow]) {
    let mut holders = HashMap::default();
    let mut twins = HashSet::default();
    for StateRow { state, .. } in &*states {
        let process = (state.host.name.clone(), state.process.pid);
        for identity in state.members.iter().filter_map(|member| member.identity.known()) {
            let communicator = (identity.library, identity.id, identity.size);
            if *holders.entry((communicator, identity.rank)).or_insert(process.clone()) != process {
                twins.insert(communicator);
            }
        }
    }
    let is_mixed = states.iter().any(|row| row.state.ships_facts);
    for member in states.iter_mut().filter(|row| !row.state.ships_facts).flat_map(|row| &mut row.state.members) {
        // They kept the first transfer alone.
        member.evidence.has_more_transfers = !member.evidence.transfers.is_empty();
        // Digests of another hash would split a communicator by release. That is the lesser harm only among twins.
        let is_twin = member.identity.known().is_some_and(|it| twins.contains(&(it.library, it.id, it.size)));
        if is_mixed && !is_twin {
            member.evidence.forget_digests();
        }
    }
}

pub fn facts(client: &Client, window: &Window, roster: &Roster) -> Result<HashMap<Key, RankFacts<Key>>, ClientError> {
    let old = roster.states.iter().filter(|row| !row.state.ships_facts);
    let mut rows = OldRows { client, window, facts: old.map(|row| (row.key, RankFacts::default())).collect() };
    if !rows.facts.is_empty() {
        rows.intervals()?;
        rows.totals()?;
        rows.transfers()?;
        rows.steps(roster.meta.processes.len())?;
        rows.notes(&roster.notes);
    }
    Ok(rows.facts)
}

struct OldRows<'a> {
    client: &'a Client,
    window: &'a Window,
    facts: HashMap<Key, RankFacts<Key>>,
}

impl OldRows<'_> {
    /// Runs a query whose first column is the process, and hands each row's rest to that one's facts.
    fn each(
        &mut self,
        sql: &str,
        read: impl Fn(&mut Answer, &mut RankFacts<Key>) -> Option<()>,
    ) -> Result<(), ClientError> {
        self.client.select(sql)?.each(|row| match self.facts.get_mut(&row.number()?) {
            Some(facts) => read(row, facts),
            None => read(row, &mut RankFacts::default()),
        })
    }

    fn intervals(&mut self) -> Result<(), ClientError> {
        let sql = format!(
            "SELECT process, min(first), max(longest_pause), sum(blocked), \
                    if(max(run_queue) < 0, toInt64(-1), sumIf(run_queue, run_queue >= 0)) \
             FROM intervals FINAL WHERE {} GROUP BY process",
            self.window
        );
        self.each(&sql, |row, RankFacts { activity, .. }| {
            activity.first = Some(row.time()?);
            activity.longest_pause = row.number()?;
            activity.blocked = row.number()?;
            activity.run_queue = row.number_if_known()?;
            Some(())
        })
    }

    fn totals(&mut self) -> Result<(), ClientError> {
        let sql = format!(
            "SELECT process, kind, member, count(), sum(bytes), sum(duration), countIf(seq >= 0), countIf(peer < 0) \
             FROM calls FINAL WHERE {} GROUP BY process, kind, member",
            self.window
        );
        self.each(&sql, |row, facts| {
            let kind = CollectiveKind::from_name(&row.text()?);
            let [member, calls, bytes, host_nanos, numbered, meetings] = row.numbers()?;
            if let Some(kind) = kind {
                facts.totals.entry(kind).or_default().add(&Totals { calls, bytes, host_nanos, ..Totals::default() });
                facts.activity.collectives += calls;
            }
            let own = facts.members.entry(member).or_default();
            own.calls += calls;
            own.numbered += numbered;
            own.meetings += meetings;
            Some(())
        })
    }

    fn transfers(&mut self) -> Result<(), ClientError> {
        let sql = format!(
            "SELECT process, member, peer, count(), kind, \
                    arraySlice(arraySort(groupArray((time, elements, dtype))), 1, {MAX_TRANSFERS}) \
             FROM calls FINAL WHERE {} AND series = 'transfer' GROUP BY process, member, peer, kind",
            self.window
        );
        self.each(&sql, |row, facts| {
            let [member, peer, count] = row.numbers()?;
            let own = facts.members.entry(member).or_default();
            let side = if row.text()? == CollectiveKind::Send.name() { &mut own.sends } else { &mut own.receives };
            let transfers = side.entry(peer as u32).or_default();
            transfers.count = count;
            transfers.first = row.array(|row| {
                row.time()?;
                Some(Message { elements: row.number_if_known()?, dtype: row.text_if_known()? })
            })?;
            Some(())
        })
    }

    fn steps(&mut self, processes: usize) -> Result<(), ClientError> {
        let sql = format!(
            "SELECT process, time, duration, data_wait, forward, backward, optimizer, synchronization, run_queue, throttled \
             FROM steps FINAL WHERE {} ORDER BY time",
            self.window
        );
        self.each(&sql, |row, facts| {
            facts.steps.push(Step {
                count: 1,
                end: row.time()?,
                length: row.number()?,
                data_wait: row.number()?,
                forward: row.number()?,
                backward: row.number()?,
                optimizer: row.number()?,
                synchronization: row.number()?,
                run_queue: row.number_if_known()?,
                throttled: row.number_if_known()?,
                ..Step::default()
            });
            steps::coalesce(&mut facts.steps, steps::max_steps(processes));
            Some(())
        })
    }

    fn notes(&mut self, notes: &[NoteRow]) {
        for NoteRow { key, note, .. } in notes {
            let Some(facts) = self.facts.get_mut(key) else { continue };
            match note.clone() {
                Note::Failure { function, result: code, count } => {
                    let known = libraries::version1::failure(&function, code);
                    let fault = known.map_or(Fault::Own, |known| known.fault);
                    let meaning = known.and_then(|known| known.meaning).map(String::from);
                    facts.add_failure(Failure { function, code, fault, meaning, is_asynchronous: false, count });
                }
                Note::Queue(queue) => facts.queue.get_or_insert_default().merge(queue),
                _ => {}
            }
        }
    }
}
