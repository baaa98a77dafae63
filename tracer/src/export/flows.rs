//! Arrows: the timeline's own links, and a chain through the members of each collective.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::{HashMap, HashSet};

use super::selection::Selection;
use crate::timeline::{Body, Collective, CollectiveKind, Item, LinkEnd, Metadata};

/// Half of the most arrows that wait for their next end at one time.
const WAITING: usize = 1 << 17;

#[derive(Clone, Copy)]
pub struct Flow<'a> {
    pub id: u64,
    pub category: &'a str,
    pub step: Step,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    First,
    Middle,
    Last,
}

/// A map that forgets its older half when full, since some arrows never get their other end.
struct Waiting<K, V> {
    newer: HashMap<K, V>,
    older: HashMap<K, V>,
}

impl<K: Hash + Eq, V> Waiting<K, V> {
    fn new() -> Self {
        Self { newer: HashMap::default(), older: HashMap::default() }
    }

    fn insert(&mut self, key: K, value: V) {
        if self.newer.len() >= WAITING {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
        }
        self.newer.insert(key, value);
    }

    fn remove(&mut self, key: &K) -> Option<V> {
        self.newer.remove(key).or_else(|| self.older.remove(key))
    }
}

/// The same on every member of one collective.
#[derive(PartialEq, Eq, Hash)]
struct Operation {
    communicator: usize,
    series: Option<CollectiveKind>,
    seq: u64,
    on_device: bool,
}

pub struct Flows<'a> {
    meta: &'a Metadata,
    /// By member: its communicator, as an index of `sizes`.
    communicators: Vec<Option<usize>>,
    /// How many members of each communicator are selected.
    sizes: Vec<usize>,
    /// The arrow's id, and how many members it has reached.
    operations: Waiting<Operation, (u64, usize)>,
    /// The links that have started, where the selection may have cut the start off others.
    started: Option<Waiting<u64, ()>>,
    last_id: u64,
}

impl<'a> Flows<'a> {
    pub fn new(meta: &'a Metadata, selection: &Selection) -> Self {
        let (mut numbers, mut seen, mut sizes) = (HashMap::default(), HashSet::default(), Vec::new());
        let communicators = meta.members.iter().map(|member| {
            let name = member.communicator.as_deref().filter(|_| selection.has(member.process))?;
            let number = match numbers.entry((member.library, name)) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    sizes.push(0);
                    *new.insert(sizes.len() - 1)
                }
            };
            // A rank may have two handles: one from a recording, one from an imported trace.
            sizes[number] += usize::from(seen.insert((number, member.rank.ok_or(member.process))));
            Some(number)
        });
        let (communicators, started) = (communicators.collect(), selection.is_partial().then(Waiting::new));
        Self { meta, communicators, sizes, operations: Waiting::new(), started, last_id: meta.last_link() }
    }

    /// Replaces `flows` with the arrows that touch this item. Items come in order of start.
    pub fn of(&mut self, item: &Item, flows: &mut Vec<Flow<'a>>) {
        flows.clear();
        for link in &item.links {
            let step = if link.end == LinkEnd::From { Step::First } else { Step::Last };
            if let Some(started) = &mut self.started {
                if step == Step::First {
                    started.insert(link.id, ());
                } else if started.remove(&link.id).is_none() {
                    continue;
                }
            }
            flows.push(Flow { id: link.id, category: &self.meta.texts[link.category], step });
        }
        flows.extend(match &item.body {
            Body::Collective(collective) => self.across_ranks(collective, false),
            Body::Device(task) => task
                .collective
                .as_ref()
                .filter(|it| it.member.is_some_and(|member| self.meta[member].has_calls))
                .and_then(|collective| self.across_ranks(collective, true)),
            _ => None,
        });
    }

    fn across_ranks(&mut self, collective: &Collective, on_device: bool) -> Option<Flow<'a>> {
        let member = collective.member?;
        let communicator = self.communicators[member.0 as usize].filter(|&found| self.sizes[found] > 1)?;
        let series = self.meta[member].library.series_of(collective.kind);
        let operation = Operation { communicator, series, seq: collective.seq?, on_device };
        let (id, reached) = self.operations.remove(&operation).unwrap_or_else(|| {
            self.last_id += 1;
            (self.last_id, 0)
        });
        let step = match reached {
            0 => Step::First,
            _ if reached + 1 < self.sizes[communicator] => Step::Middle,
            _ => Step::Last,
        };
        if step != Step::Last {
            self.operations.insert(operation, (id, reached + 1));
        }
        Some(Flow { id, category: "collective", step })
    }
}
