//! The first pass over a profile, which keeps of each event what the second needs.

use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use super::launches::FlowId;
use super::rows::{Lane, Rows};
use crate::import::event::Event;
use crate::import::{Document, ImportError};
use crate::timeline::sorter::{Sorted, Sorter, SpillError};
use crate::timeline::{Metadata, Text, Texts};

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// An index of the profile's documents.
    file: u32,
    pub lane: Lane,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
pub enum Kind {
    /// One end of an arrow from a launch to its task. The other flows are made again from what they join.
    Flow(Flow),
    Shown(Shown),
}

#[derive(Serialize, Deserialize)]
pub struct Flow {
    pub phase: u8,
    pub id: FlowId,
    /// Empty unless diagnostics are on.
    pub id_text: String,
}

/// A span, an instant or a sample of counters.
#[derive(Serialize, Deserialize)]
pub struct Shown {
    pub phase: u8,
    pub duration: u64,
    /// These two are of [`Entries::texts`].
    pub name: Text,
    pub category: Text,
    /// JSON.
    pub args: String,
}

pub struct Entries {
    pub by_time: Sorter<Entry>,
    pub rows: Rows,
    /// Their numbers depend on the order of the events, so they stay out of the timeline.
    pub texts: Texts,
    /// The threads that launched tasks.
    pub launchers: HashSet<i64>,
    /// The first time and the last.
    pub extent: (i64, i64),
    pub is_cut: bool,
    keeps_flow_texts: bool,
}

impl Entries {
    /// `meta` gets only warnings.
    pub fn parse(documents: &[Document], keeps_flow_texts: bool, meta: &mut Metadata) -> Result<Self, ImportError> {
        let mut entries = Self {
            by_time: Sorter::default(),
            rows: Rows::default(),
            texts: Texts::default(),
            launchers: HashSet::default(),
            extent: (i64::MAX, i64::MIN),
            is_cut: false,
            keeps_flow_texts,
        };
        for (document, file) in documents.iter().zip(0..) {
            let walked = document.walk(|event, _, _| {
                let head = Head { phase: event.phase(), time: event.ts.nanos(), duration: event.dur.nanos() };
                if head.time.and(head.duration).is_none()
                    && let Some(flaw) = event.flaw(&document.source.path)
                {
                    meta.warn(flaw);
                }
                Ok(entries.add(event, head, file)?)
            })?;
            entries.is_cut |= walked.is_cut;
            for warning in walked.warnings {
                meta.warn(warning);
            }
        }
        Ok(entries)
    }

    fn add(&mut self, event: &Event, Head { phase, time, duration }: Head, file: u32) -> Result<(), SpillError> {
        let Some(time) = time.filter(|_| phase != b'M') else {
            self.rows.label(event);
            return Ok(());
        };
        self.extent = (self.extent.0.min(time), self.extent.1.max(time));
        let name = event.name.text();
        let category = event.cat.text();
        let id = event.id.text();
        let is_flow = category == "HostToDevice";
        if !is_flow && !matches!(phase, b'X' | b'C' | b'i' | b'I') {
            return Ok(());
        }
        let lane = self.rows.lane(event);
        if is_flow && phase == b's' || phase == b'X' && name.contains('@') {
            self.launchers.extend(self.rows.thread(lane));
        }

        // Samples of one counter at one time differ only in their values.
        let values = (phase == b'C').then(|| event.args());
        let values = values.map(|args| args.0.iter().map(|(key, _)| args.scalar(key).text()).collect::<Vec<_>>());
        let digest = FixedState::default().hash_one((&name, self.rows.digest(lane), &id, values, phase, duration));
        // A task comes just before the flow that ends on it.
        let order = digest >> 1 | u64::from(phase != b'X') << 63;

        let kind = if is_flow {
            let id_text = if self.keeps_flow_texts { id.to_string() } else { String::new() };
            Kind::Flow(Flow { phase, id: FlowId::of(&id), id_text })
        } else {
            Kind::Shown(Shown {
                phase,
                duration: duration.unwrap_or(0).max(0) as u64,
                name: self.texts.intern(&name),
                category: self.texts.intern(&category),
                args: event.args_text().into(),
            })
        };
        self.by_time.push((time, order), &Entry { file, lane, kind })
    }
}

struct Head {
    phase: u8,
    time: Option<i64>,
    duration: Option<i64>,
}

/// Each entry with its time. An export that was run twice, or slices that overlap, repeat events in another file.
pub fn each_once(by_time: &Sorted<Entry>) -> impl Iterator<Item = Result<(i64, Entry), SpillError>> + Send + '_ {
    let mut last = None;
    by_time.with_keys().filter_map(move |next| {
        let (key, entry) = match next {
            Ok(row) => row,
            Err(error) => return Some(Err(error)),
        };
        if last.is_some_and(|(last_key, last_file)| last_key == key && last_file != entry.file) {
            return None;
        }
        last = Some((key, entry.file));
        Some(Ok((key.0, entry)))
    })
}
