//! Changes to the items of a timeline, each of which is known by its place in the timeline's order.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::os::ahead;
use crate::timeline::sorter::{Sorter, SpillError};
use crate::timeline::{Body, Builder, Link, LinkEnd, Text, Timeline};

#[derive(Default, Serialize, Deserialize)]
pub struct Patch {
    /// For a mark of the queue: the operator that it gets, which may be none.
    pub operator: Option<Option<u64>>,
    pub links: SmallVec<[Link; 1]>,
}

pub struct Patches {
    by_place: Sorter<Patch>,
    last_link: u64,
}

impl Patches {
    pub fn of(timeline: &Timeline) -> Self {
        Self { by_place: Sorter::default(), last_link: timeline.meta.last_link() }
    }

    pub fn add(&mut self, place: u64, patch: &Patch) -> Result<(), SpillError> {
        self.by_place.push((0, place), patch)
    }

    /// The start of a new arrow.
    pub fn new_link(&mut self, category: Text) -> Link {
        self.last_link += 1;
        Link { id: self.last_link, category, end: LinkEnd::From }
    }

    /// Starts an arrow at an item, and returns its other end.
    pub fn link(&mut self, from: u64, category: Text) -> Result<Link, SpillError> {
        let link = self.new_link(category);
        self.add(from, &Patch { operator: None, links: [link].into() })?;
        Ok(Link { end: LinkEnd::To, ..link })
    }

    /// Gives `builder` every item of the timeline, with its changes.
    pub fn apply(self, timeline: &Timeline, builder: &mut Builder) -> Result<(), SpillError> {
        builder.meta.use_links_up_to(self.last_link);
        let sorted = self.by_place.finish()?;
        let mut patches = sorted.with_keys();
        let mut upcoming = patches.next().transpose()?;
        let mut place = 0;
        ahead::try_for_each(timeline.items(), |item| {
            while let Some((_, patch)) = upcoming.take_if(|(key, _)| key.1 == place) {
                item.links.extend_from_slice(&patch.links);
                if let (Some(operator), Body::Queue(task)) = (patch.operator, &mut item.body) {
                    task.external_id = operator;
                }
                upcoming = patches.next().transpose()?;
            }
            place += 1;
            builder.push(item)
        })
    }
}
