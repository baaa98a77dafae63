//! The typed model that every input becomes and every output is made from.
//!
//! A [`Timeline`] is [`Metadata`], which is small and held in memory, plus each process's [`Item`]s in order of start,
//! which spill to disk and can be read any number of times.

pub mod align;
mod bandwidth;
mod builder;
mod clock;
mod collective;
pub mod connections;
mod coverage;
pub mod history;
mod id_map;
mod item;
mod median;
mod metadata;
pub mod network;
pub mod python;
mod repeats;
pub mod samples;
pub mod snapshot;
pub mod sorter;
mod source;
mod standing;
mod store;
mod text;
pub mod unread;

use std::sync::Arc;

pub use builder::Builder;
pub use clock::*;
pub use collective::*;
pub use coverage::*;
pub use id_map::IdMap;
pub use item::*;
pub use median::median;
pub use metadata::*;
use sorter::{Merge, Sorted, Sorter, SpillError};
pub use source::*;
pub use standing::*;
pub use store::Store;
pub use text::*;

use crate::os::parallel;

/// What one process's sort holds in memory while many processes are worked on at once.
pub const PROCESS_RUN_BYTES: usize = 1 << 20;

/// Some of the items of one process.
pub struct Part {
    pub process: ProcessId,
    items: Sorted<Item>,
    /// For items that were made with ids of their own.
    ids: Option<IdMap>,
}

impl Part {
    /// The same items as a part of another timeline.
    pub fn moved(self, process: ProcessId, ids: IdMap) -> Self {
        Self { process, items: self.items, ids: Some(ids) }
    }
}

/// The items of these parts, in order of start; a parent comes before its children.
pub fn items_of(parts: &[Part]) -> impl Iterator<Item = Result<Item, SpillError>> + Send + '_ {
    items_with_parts(parts.iter().collect()).map(|next| Ok(next?.1))
}

/// Each comes with the index of its part.
fn items_with_parts(parts: Vec<&Part>) -> impl Iterator<Item = Result<(usize, Item), SpillError>> + Send + '_ {
    let mut merge = Merge::new(parts.iter().map(|&part| &part.items));
    std::iter::from_fn(move || {
        Some(merge.next()?.and_then(|row| {
            let mut item = row.value()?;
            if let Some(ids) = &parts[row.input].ids {
                ids.apply(&mut item);
            }
            Ok((row.input, item))
        }))
    })
}

pub struct Timeline {
    pub meta: Metadata,
    /// In order of process.
    parts: Vec<Part>,
}

impl Timeline {
    pub fn items(&self) -> impl Iterator<Item = Result<Item, SpillError>> + Send + '_ {
        items_of(&self.parts)
    }

    pub fn parts_of(&self, process: ProcessId) -> &[Part] {
        let start = self.parts.partition_point(|part| part.process < process);
        let end = self.parts.partition_point(|part| part.process <= process);
        &self.parts[start..end]
    }

    /// The items of these processes together, in order of start.
    pub fn items_of_all(&self, processes: &[ProcessId]) -> impl Iterator<Item = Result<Item, SpillError>> + Send + '_ {
        let parts = processes.iter().flat_map(|&process| self.parts_of(process)).collect();
        items_with_parts(parts).map(|next| Ok(next?.1))
    }

    /// What `work` makes of each process, which it is given several at a time.
    pub fn map_processes<T: Send>(
        &self,
        work: impl Fn(ProcessId, &[Part]) -> Result<T, SpillError> + Sync,
    ) -> Result<Vec<T>, SpillError> {
        let processes: Vec<_> = self.meta.process_ids().collect();
        parallel::try_map(&processes, |&process| work(process, self.parts_of(process)))
    }

    /// Changes each item within its process.
    pub fn change_items(&mut self, change: impl Fn(ProcessId, &mut Item) + Sync) -> Result<(), SpillError> {
        let store = Arc::<Store>::default();
        let changed = self.map_processes(|process, parts| {
            let mut sorter = Sorter::new(store.clone(), PROCESS_RUN_BYTES);
            let mut extent = None;
            for item in items_of(parts) {
                let mut item = item?;
                change(process, &mut item);
                extent = Some(Interval::new(item.start, item.end()).widened(extent));
                sorter.push(item.sort_key(), &item)?;
            }
            Ok((Part { process, items: sorter.finish()?, ids: None }, extent))
        })?;
        self.parts.clear();
        for (part, extent) in changed {
            self.parts.push(part);
            if let Some(extent) = extent {
                self.meta.cover(extent.from, extent.to);
            }
        }
        Ok(())
    }
}
