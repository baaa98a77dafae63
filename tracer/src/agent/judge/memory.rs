//! What the agent remembers of one process: as much as ClickHouse would have of its last minute.

use std::collections::VecDeque;
use std::time::Duration;

use crate::agent::harvest::Harvest;
use crate::analysis::facts::{RankFacts, steps};
use crate::fleet::{CallRow, Key, Note, NoteRow, StateRow};
use crate::timeline::UnixNanos;

/// A verdict covers this much before the job's last call.
pub const WINDOW: Duration = Duration::from_secs(60);
/// A process that makes more calls than this in the window has a shorter one.
const MAX_CALLS: usize = 4096;
const MAX_LOOKS: usize = 2;
const MAX_GAPS: usize = 256;

pub struct Memory {
    pub row: StateRow,
    pub has_ended: bool,
    /// Oldest first.
    slices: VecDeque<Slice>,
    looks: VecDeque<NoteRow>,
    gaps: VecDeque<NoteRow>,
    /// What came before this has been let go.
    pub whole_since: UnixNanos,
    /// Its last call that has been compared with its peers'.
    pub compared_until: UnixNanos,
    uncompared: usize,
}

/// One harvest.
struct Slice {
    until: UnixNanos,
    facts: RankFacts<Key>,
    calls: Vec<CallRow>,
}

impl Memory {
    pub fn new(harvest: &Harvest) -> Self {
        Self {
            row: row_of(harvest),
            has_ended: false,
            slices: VecDeque::new(),
            looks: VecDeque::new(),
            gaps: VecDeque::new(),
            whole_since: UnixNanos::default(),
            compared_until: UnixNanos::default(),
            uncompared: 0,
        }
    }

    /// Says whether that may change which job or which rank it is.
    pub fn add(&mut self, harvest: &Harvest) -> bool {
        let before = &self.row.state;
        let now = &harvest.state;
        let mut has_changed = before.process != now.process
            || before.members.len() != now.members.len()
            || before.observed.len() != now.observed.len()
            || self.has_ended != harvest.has_ended;
        self.row = row_of(harvest);
        self.has_ended = harvest.has_ended;
        for (time, note) in &harvest.notes {
            let row = NoteRow { key: self.row.key, time: *time, note: note.clone() };
            if matches!(note, Note::Snapshot { .. }) {
                self.looks.push_back(row);
                has_changed = true;
            } else {
                self.gaps.push_back(row);
            }
        }
        self.add_slice(harvest);
        self.forget_the_oldest();
        has_changed
    }

    fn add_slice(&mut self, harvest: &Harvest) {
        if harvest.facts.is_idle() && harvest.calls.is_empty() {
            return;
        }
        self.uncompared += harvest.calls.len();
        match self.slices.back_mut() {
            // The window does not move while a job is hung, and samples keep coming.
            Some(last) if harvest.facts.activity.first.is_none() && harvest.calls.is_empty() => {
                last.facts.merge(harvest.facts.clone(), steps::max_steps(1));
            }
            _ => self.slices.push_back(Slice {
                until: harvest.time,
                facts: harvest.facts.clone(),
                calls: harvest.calls.clone(),
            }),
        }
    }

    fn forget_the_oldest(&mut self) {
        let last_call = self.row.state.last_call.unwrap_or(self.row.time);
        let mut calls: usize = self.slices.iter().map(|slice| slice.calls.len()).sum();
        while self.slices.len() > 1
            && let Some(oldest) = self
                .slices
                .pop_front_if(|it| calls > MAX_CALLS || Duration::from_nanos(last_call.since(it.until)) > WINDOW)
        {
            calls -= oldest.calls.len();
            self.whole_since = self.whole_since.max(oldest.until);
        }
        while self.gaps.len() > MAX_GAPS
            && let Some(oldest) = self.gaps.pop_front()
        {
            self.whole_since = self.whole_since.max(oldest.time);
        }
        // Looks are large, and say nothing once the process has moved on.
        self.looks.retain(|look| Some(look.time) >= self.row.state.last_call);
        self.looks.drain(..self.looks.len().saturating_sub(MAX_LOOKS));
    }

    /// Whether calls would soon be let go that have not been compared.
    pub fn is_filling_up(&self) -> bool {
        self.uncompared >= MAX_CALLS / 2
    }

    pub fn note_as_compared(&mut self) {
        self.compared_until = self.calls(UnixNanos::default()).map(|call| call.time).max().unwrap_or_default();
        self.uncompared = 0;
    }

    pub fn has_looks(&self) -> bool {
        !self.looks.is_empty()
    }

    pub fn notes(&self, from: UnixNanos) -> impl Iterator<Item = &NoteRow> {
        self.looks.iter().chain(&self.gaps).filter(move |note| note.time >= from)
    }

    pub fn calls(&self, from: UnixNanos) -> impl Iterator<Item = &CallRow> {
        self.slices.iter().flat_map(|slice| &slice.calls).filter(move |call| call.time >= from)
    }

    pub fn facts(&self, from: UnixNanos, max_steps: usize) -> RankFacts<Key> {
        let mut facts = RankFacts::default();
        for slice in self.slices.iter().filter(|slice| slice.until > from) {
            facts.merge(slice.facts.clone(), max_steps);
        }
        facts
    }
}

fn row_of(harvest: &Harvest) -> StateRow {
    StateRow {
        label: harvest.owner.job.clone(),
        key: harvest.owner.process,
        time: harvest.time,
        state: harvest.state.clone(),
    }
}
