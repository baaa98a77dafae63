//! Collects items in any order, from any number of inputs.

use std::sync::Arc;

use super::sorter::{Sorter, SpillError};
use super::{Body, CallRole, DeviceTask, Item, Metadata, Part, ProcessId, Store, Timeline, Timing};

/// For all processes together.
const MAX_HELD_BYTES: usize = 16 << 20;

pub struct Builder {
    pub meta: Metadata,
    /// Keeps only the items that this accepts.
    pub filter: Option<fn(&Item) -> bool>,
    store: Arc<Store>,
    /// By process.
    sorters: Vec<Sorter<Item>>,
    /// What they hold in memory together, and the most that they may.
    held_bytes: usize,
    max_held_bytes: usize,
    /// Made elsewhere.
    parts: Vec<Part>,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new(Metadata::default())
    }
}

impl Builder {
    pub fn new(meta: Metadata) -> Self {
        Self::sharing(meta, Arc::default(), MAX_HELD_BYTES)
    }

    /// One of many that are at work together.
    pub fn sharing(meta: Metadata, store: Arc<Store>, max_held_bytes: usize) -> Self {
        Self { meta, filter: None, store, sorters: Vec::new(), held_bytes: 0, max_held_bytes, parts: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, item: &Item) -> Result<(), SpillError> {
        self.meta.cover(item.start, item.end());
        let mut process = self.meta[item.track].process;
        match &item.body {
            Body::Collective(collective) => {
                self.meta.has_unnumbered |= collective.seq.is_none() && collective.is_meeting();
                self.meta.has_completions |= collective.timing == Timing::HostCompletion;
                if let Some(member) = collective.member {
                    self.meta[member].has_calls = true;
                }
            }
            Body::Device(DeviceTask { collective: Some(collective), .. }) => {
                self.meta.has_completions = true;
                // It is drawn on its device's row, and is evidence about its rank.
                process = collective.member.map_or(process, |member| self.meta[member].process);
            }
            Body::Call(call) => self.meta.has_completions |= call.role == CallRole::Synchronize,
            _ => {}
        }
        if self.filter.is_none_or(|accepts| accepts(item)) { self.keep(process, item) } else { Ok(()) }
    }

    #[inline]
    fn keep(&mut self, process: ProcessId, item: &Item) -> Result<(), SpillError> {
        while self.sorters.len() <= process.0 as usize {
            self.sorters.push(Sorter::new(self.store.clone(), usize::MAX));
        }
        let sorter = &mut self.sorters[process.0 as usize];
        let before = sorter.held_bytes();
        sorter.push(item.sort_key(), item)?;
        self.held_bytes += sorter.held_bytes() - before;
        if self.held_bytes >= self.max_held_bytes {
            self.held_bytes = 0;
            self.sorters.iter_mut().try_for_each(Sorter::spill)?;
        }
        Ok(())
    }

    /// The metadata must know of its items already.
    pub fn add_part(&mut self, part: Part) {
        self.parts.push(part);
    }

    /// The items since the last call. The later ones go to a store of their own.
    pub fn take_parts(&mut self) -> Result<Vec<Part>, SpillError> {
        self.store = Arc::default();
        self.held_bytes = 0;
        let mut parts = std::mem::take(&mut self.parts);
        for (sorter, process) in std::mem::take(&mut self.sorters).into_iter().zip(0..) {
            parts.push(Part { process: ProcessId(process), items: sorter.finish()?, ids: None });
        }
        parts.sort_by_key(|part| part.process);
        Ok(parts)
    }

    pub fn finish(mut self) -> Result<Timeline, SpillError> {
        Ok(Timeline { parts: self.take_parts()?, meta: self.meta })
    }
}
