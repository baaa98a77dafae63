//! Lays items out for a trace viewer, whichever format it reads.

use std::collections::VecDeque;

use foldhash::HashSet;

use super::buffer::Size;
use super::flows::{Flow, Flows};
use super::lanes::{MainLane, SideLanes};
use super::rows::{Lane, LaneLabel, ProcessRow, Rows};
use super::selection::Selection;
use super::{ExportError, Writer};
use crate::timeline::{Body, Collective, Item, Metadata, ProcessId, Timing};

/// The most items held back while a span before them may still have to leave its track's own lane.
const LOOKAHEAD: usize = 1 << 14;

/// A viewer's file format. Each process and lane is announced before its first item.
pub trait Canvas {
    /// Whether imported events need rows and lanes like any other. If not, they bring their own names and threads.
    const DRAWS_ORIGINALS: bool;

    fn process(&mut self, process: &ProcessRow);
    fn lane(&mut self, lane: &Lane, label: &LaneLabel);
    /// Items come in order of start, and those of one lane nest.
    fn item(&mut self, item: &Item, lane: &Lane, flows: &[Flow]) -> Result<(), ExportError>;
    fn finish(self) -> Result<Size, ExportError>;
}

#[derive(Default)]
struct TrackLanes {
    main: MainLane,
    side: SideLanes,
    announced: Vec<Lane>,
}

struct Held {
    item: Item,
    aside: bool,
}

pub struct Drawing<'a, C> {
    canvas: C,
    meta: &'a Metadata,
    rows: Rows<'a>,
    announced: HashSet<ProcessId>,
    tracks: Vec<Option<Box<TrackLanes>>>,
    flows: Flows<'a>,
    item_flows: Vec<Flow<'a>>,
    held: VecDeque<Held>,
    /// How many items have gone to the canvas, so the ticket of the first that is held.
    drawn: u64,
    /// The strongest claim that an item of this timeline can have.
    top_claim: u8,
    /// A profiler calls every process `python`, so among several ranks its names and its order give way.
    renames_originals: bool,
}

/// How strong a span's claim is to its track's own lane; `None` for a point in time, which crosses nothing.
fn claim(item: &Item) -> Option<u8> {
    match &item.body {
        Body::Counter(_) | Body::Instant { .. } => None,
        Body::Collective(collective) if collective.timing == Timing::HostCompletion => Some(0),
        _ if item.origin.is_some() => Some(2),
        _ => Some(1),
    }
}

impl<'a, C: Canvas> Drawing<'a, C> {
    pub fn new(canvas: C, meta: &'a Metadata, selection: &Selection) -> Self {
        let mut drawing = Self {
            canvas,
            meta,
            rows: Rows::new(meta, selection),
            announced: HashSet::default(),
            tracks: meta.tracks.iter().map(|_| None).collect(),
            flows: Flows::new(meta, selection),
            item_flows: Vec::new(),
            held: VecDeque::new(),
            drawn: 0,
            top_claim: if meta.sources.is_empty() { 1 } else { 2 },
            renames_originals: selection.ranks().len() > 1,
        };
        // A rank that did nothing is worth a row: it may be the one that hangs.
        let mut ranks: Vec<_> = (0..meta.processes.len() as u32).map(ProcessId).collect();
        ranks.retain(|&process| selection.has(process) && meta[process].rank.is_some());
        ranks.sort_by_key(|&process| drawing.rows.process(process).order);
        for process in ranks {
            drawing.announce(process);
        }
        drawing
    }

    fn announce(&mut self, process: ProcessId) {
        if self.announced.insert(process)
            && (C::DRAWS_ORIGINALS
                || self.renames_originals
                || self.meta.sources.iter().all(|it| it.process != Some(process)))
        {
            self.canvas.process(self.rows.process(process));
        }
    }

    fn draw(&mut self, item: &Item, aside: bool) -> Result<(), ExportError> {
        self.flows.of(item, &mut self.item_flows);
        self.drawn += 1;
        if let Some(origin) = item.origin.filter(|_| !C::DRAWS_ORIGINALS) {
            let track = &self.meta[item.track];
            if self.renames_originals {
                self.announce(track.process);
                let is_label = matches!(&self.meta.texts[item.name], "process_name" | "process_sort_index");
                // A row whose pid is a word has no number, and keeps its own name.
                if origin.phase == b'M' && is_label && track.kind.thread().is_some() {
                    return Ok(());
                }
            }
            return self.canvas.item(item, &self.rows.own_lane(item.track), &self.item_flows);
        }
        if self.tracks[item.track.0 as usize].as_ref().is_none_or(|lanes| lanes.announced.is_empty()) {
            self.announce(self.meta[item.track].process);
        }
        let lanes = self.tracks[item.track.0 as usize].get_or_insert_default();
        let index = if aside { lanes.side.place(item.start, item.end()) } else { 0 };
        while lanes.announced.len() <= index {
            let (lane, label) = self.rows.new_lane(item.track, lanes.announced.len());
            self.canvas.lane(&lane, &label);
            lanes.announced.push(lane);
        }
        self.canvas.item(item, &lanes.announced[index], &self.item_flows)
    }
}

impl<C: Canvas> Writer for Drawing<'_, C> {
    fn push(&mut self, item: &Item) -> Result<(), ExportError> {
        // It was put together from a profiler's own spans, which are drawn already.
        if let Body::Collective(Collective { member: Some(member), .. }) = item.body
            && self.meta[member].is_profiled
            && item.origin.is_none()
        {
            return Ok(());
        }
        let (now, top_claim, drawn) = (item.start, self.top_claim, self.drawn);
        let aside = claim(item).is_some_and(|claim| {
            let ticket = drawn + self.held.len() as u64;
            let lane = &mut self.tracks[item.track.0 as usize].get_or_insert_default().main;
            let evict = |ticket| self.held[(ticket - drawn) as usize].aside = true;
            !lane.admit((item.start, item.end()), (ticket, claim), drawn, evict)
        });
        let is_settled =
            |item: &Item, aside| aside || item.end() <= now || claim(item).is_none_or(|claim| claim == top_claim);
        loop {
            let full = self.held.len() >= LOOKAHEAD;
            let Some(first) = self.held.pop_front_if(|first| full || is_settled(&first.item, first.aside)) else {
                break;
            };
            self.draw(&first.item, first.aside)?;
        }
        if self.held.is_empty() && is_settled(item, aside) {
            return self.draw(item, aside);
        }
        self.held.push_back(Held { item: item.clone(), aside });
        Ok(())
    }

    fn finish(mut self) -> Result<Size, ExportError> {
        while let Some(Held { item, aside }) = self.held.pop_front() {
            self.draw(&item, aside)?;
        }
        self.canvas.finish()
    }
}
