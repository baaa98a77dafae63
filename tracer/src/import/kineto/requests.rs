//! The host's side of each NCCL collective. One call leaves up to three spans, each inside the last: `c10d::allreduce_`,
//! `record_param_comms` and `nccl:all_reduce`. The launch of its kernel lies inside them.

use foldhash::HashMap;

use super::Place;
use super::description::Description;

/// From the outside in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layer {
    Operator,
    Record,
    Range,
}

pub struct Span {
    pub layer: Layer,
    pub place: Place,
    pub external_id: Option<u64>,
    pub description: Description,
}

pub struct Request {
    /// Of its outermost span that names the collective, or that a kernel may name.
    pub place: Place,
    pub description: Description,
    pub has_kernel: bool,
    innermost: Layer,
}

pub struct Requests {
    /// By thread, in order of start.
    pub all: Vec<Request>,
    by_external_id: HashMap<u64, usize>,
}

impl Requests {
    pub fn new(mut spans: Vec<Span>) -> Self {
        spans.sort_by_key(|span| (span.place.track, span.place.time.from, span.layer));
        let mut requests = Self { all: Vec::new(), by_external_id: HashMap::default() };
        for Span { layer, place, external_id, description } in spans {
            // An old `nccl:` range lasts until its kernel ends, and so may hold later calls.
            match requests.all.last_mut().filter(|last| last.innermost < layer && last.place.holds(place)) {
                Some(request) => {
                    request.description = std::mem::take(&mut request.description).or(description);
                    request.place.time.to = request.place.time.to.max(place.time.to);
                    request.innermost = layer;
                }
                None => requests.all.push(Request { place, description, has_kernel: false, innermost: layer }),
            }
            requests.by_external_id.extend(external_id.map(|id| (id, requests.all.len() - 1)));
        }
        requests
    }

    /// The one that a kernel was launched for.
    pub fn find(&mut self, launch: Option<Place>, external_id: Option<u64>) -> Option<&mut Request> {
        let around = launch.and_then(|launch| {
            let key = |place: Place| (place.track, place.time.from);
            let last = self.all.partition_point(|request| key(request.place) <= key(launch)).checked_sub(1)?;
            self.all[last].place.holds(launch).then_some(last)
        });
        let index = around.or_else(|| self.by_external_id.get(&external_id?).copied())?;
        Some(&mut self.all[index])
    }
}
