//! The typed model that every input becomes and every output is made from.
//!
//! A [`Timeline`] is [`Metadata`], which is small and held in memory, plus a stream of [`Item`]s in order of start,
//! which spills to disk and can be replayed any number of times.

pub mod align;
mod bandwidth;
mod clock;
mod collective;
mod item;
mod metadata;
pub mod snapshot;
pub mod sorter;
mod source;
mod text;

pub use clock::*;
pub use collective::*;
pub use item::*;
pub use metadata::*;
use sorter::{Sorted, Sorter, SpillError};
pub use source::*;
pub use text::*;

use crate::ahead;

/// Collects items in any order, from any number of inputs.
#[derive(Default)]
pub struct Builder {
    pub meta: Metadata,
    /// Keeps only the items that this accepts.
    pub filter: Option<fn(&Item) -> bool>,
    items: Sorter<Item>,
}

impl Builder {
    pub fn new(meta: Metadata) -> Self {
        Self { meta, ..Self::default() }
    }

    pub fn push(&mut self, item: &Item) -> Result<(), SpillError> {
        self.meta.cover(item.start, item.end());
        if let Body::Collective(collective) = &item.body {
            self.meta.has_unnumbered |= collective.seq.is_none() && collective.is_meeting();
            collective.member.into_iter().for_each(|member| self.meta[member].has_calls = true);
        }
        self.meta.has_completions |= match &item.body {
            Body::Collective(collective) => collective.timing == Timing::HostCompletion,
            Body::Device(task) => task.collective.is_some(),
            Body::Call(call) => call.role == CallRole::Synchronize,
            _ => false,
        };
        if self.filter.is_some_and(|accepts| !accepts(item)) {
            return Ok(());
        }
        // Of two spans that start together, the longer is the parent and goes first.
        self.items.push((item.start.0, u64::MAX - item.duration), item)
    }

    /// The items that were pushed since the last call.
    pub fn take_items(&mut self) -> Result<Sorted<Item>, SpillError> {
        std::mem::take(&mut self.items).finish()
    }

    pub fn finish(self) -> Result<Timeline, SpillError> {
        Ok(Timeline { meta: self.meta, items: self.items.finish()? })
    }
}

pub struct Timeline {
    pub meta: Metadata,
    items: Sorted<Item>,
}

impl Timeline {
    /// Replays every item, in order of start; a parent comes before its children.
    pub fn items(&self) -> impl Iterator<Item = Result<Item, SpillError>> + Send + '_ {
        self.items.iter()
    }

    /// Makes a new timeline from this one. `pass` sees each item in order, and pushes what takes its place.
    pub fn rewrite<E: From<SpillError>>(
        self,
        mut pass: impl FnMut(Item, &mut Builder) -> Result<(), E>,
    ) -> Result<Timeline, E> {
        let mut builder = Builder::new(self.meta);
        ahead::try_for_each(self.items.iter(), |item| pass(item, &mut builder))?;
        Ok(builder.finish()?)
    }
}
