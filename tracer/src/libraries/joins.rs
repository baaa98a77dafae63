//! Joins each collective that samples found on the network to the host's call for it. Either may come first.

use std::collections::{BTreeMap, VecDeque};

use super::decode::Output;
use crate::timeline::network::Network;
use crate::timeline::{Body, Collective, Item, MemberId, Timing, UnixNanos};

/// More than a host can be ahead of its device.
const MAX_WAITING: usize = 2048;

#[derive(Default)]
pub struct Joins(BTreeMap<MemberId, Waiting>);

/// Each is in the order in which it came.
#[derive(Default)]
struct Waiting {
    calls: VecDeque<HostCall>,
    spans: VecDeque<Span>,
}

struct HostCall {
    collective: Collective,
    start: UnixNanos,
    /// It is held back for the arrow that is to start at it.
    item: Option<Item>,
}

struct Span {
    collective: Collective,
    item: Item,
}

impl HostCall {
    fn is_for(&self, span: &Span) -> bool {
        let own = &self.collective;
        own.ticket == span.collective.ticket && own.kind == span.collective.kind && self.start < span.item.end()
    }
}

impl Output {
    /// `collective` is the item's own, and has a ticket.
    pub(super) fn push_ticketed(&mut self, member: MemberId, collective: Collective, item: Item) {
        let call = HostCall { collective, start: item.start, item: Some(item) };
        let waiting = self.joins.0.entry(member).or_default();
        if let Some(span) =
            waiting.spans.iter().position(|span| call.is_for(span)).and_then(|at| waiting.spans.remove(at))
        {
            return self.join(call, span);
        }
        waiting.calls.push_back(call);
        if waiting.calls.len() > MAX_WAITING
            && let Some(oldest) = waiting.calls.pop_front().and_then(|call| call.item)
        {
            self.store(&oldest);
        }
    }

    /// `collective` has what the samples tell: its kind, its member and its ticket. It becomes the item's body.
    pub fn push_network_span(&mut self, member: MemberId, collective: Collective, item: Item) {
        let span = Span { collective, item };
        let waiting = self.joins.0.entry(member).or_default();
        if let Some(call) =
            waiting.calls.iter().rposition(|call| call.is_for(&span)).and_then(|at| waiting.calls.remove(at))
        {
            return self.join(call, span);
        }
        waiting.spans.push_back(span);
        if waiting.spans.len() > MAX_WAITING
            && let Some(oldest) = waiting.spans.pop_front()
        {
            self.store_span(oldest);
        }
    }

    /// Lets go of every call's item, and of the spans that began before this time. A call can still be joined after it.
    pub fn settle_joins(&mut self, before: UnixNanos) {
        let mut joins = std::mem::take(&mut self.joins);
        for waiting in joins.0.values_mut() {
            for item in waiting.calls.iter_mut().filter_map(|call| call.item.take()) {
                self.store(&item);
            }
            while let Some(span) = waiting.spans.pop_front_if(|span| span.item.start < before) {
                self.store_span(span);
            }
        }
        self.joins = joins;
    }

    fn join(&mut self, call: HostCall, mut span: Span) {
        // Its start is known only to within a sample, and it cannot have begun before its call.
        let end = span.item.end();
        span.item.start = span.item.start.max(call.start.plus(1));
        span.item.duration = end.since(span.item.start);
        if let Some(mut item) = call.item {
            self.link("network", &mut item, &mut span.item);
            self.store(&item);
        }
        span.collective = Collective { timing: Timing::Network, status: None, ..call.collective };
        self.store_span(span);
    }

    fn store_span(&mut self, Span { collective, item }: Span) {
        self.store(&Item { body: Body::Network(Box::new(Network::Collective(collective))), ..item });
    }
}
