//! Keeps apart the spans of one track that overlap without nesting, since Perfetto would drop one of the two.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::timeline::UnixNanos;

/// Perfetto refuses slices nested much deeper than this.
const MAX_DEPTH: usize = 200;
/// Side lanes past this many hold one span at a time, so that thousands of open requests cost no long search.
const NESTING_LANES: usize = 4;

struct Open {
    end: UnixNanos,
    ticket: u64,
    claim: u8,
}

/// The track's own lane.
#[derive(Default)]
pub struct MainLane {
    /// Outermost first.
    open: Vec<Open>,
}

impl MainLane {
    /// Whether the span gets a place here. Spans come in order of start, with rising tickets.
    ///
    /// The open spans that it crosses make way, and go to `evict`, if their claims are weaker and their tickets are
    /// `undecided` or later. So a thread's calls stay together, and the requests in flight around them move aside.
    pub fn admit(
        &mut self,
        (start, end): (UnixNanos, UnixNanos),
        (ticket, claim): (u64, u8),
        undecided: u64,
        evict: impl FnMut(u64),
    ) -> bool {
        while self.open.pop_if(|open| open.end <= start).is_some() {}
        let depth = self.open.iter().rposition(|open| open.end >= end).map_or(0, |parent| parent + 1);
        if depth >= MAX_DEPTH || self.open[depth..].iter().any(|open| open.claim >= claim || open.ticket < undecided) {
            return false;
        }
        self.open.drain(depth..).map(|open| open.ticket).for_each(evict);
        self.open.push(Open { end, ticket, claim });
        true
    }
}

#[derive(Default)]
pub struct SideLanes {
    /// The ends of each lane's open spans, outermost first.
    nesting: [Vec<UnixNanos>; NESTING_LANES],
    /// The further lanes, by when they are free.
    flat: BinaryHeap<Reverse<(UnixNanos, usize)>>,
}

impl SideLanes {
    /// The lane for a span, from 1. Spans come in order of start.
    pub fn place(&mut self, start: UnixNanos, end: UnixNanos) -> usize {
        for (index, open) in self.nesting.iter_mut().enumerate() {
            while open.pop_if(|open| *open <= start).is_some() {}
            if open.len() < MAX_DEPTH && open.last().is_none_or(|&parent| parent >= end) {
                open.push(end);
                return 1 + index;
            }
        }
        if let Some(mut first) = self.flat.peek_mut().filter(|first| first.0.0 <= start) {
            first.0.0 = end;
            return first.0.1;
        }
        let lane = 1 + NESTING_LANES + self.flat.len();
        self.flat.push(Reverse((end, lane)));
        lane
    }
}
