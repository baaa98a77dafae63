//! Turns the ring's records into hits, and puts each loss in its place among them.

use std::sync::Arc;

use smallvec::SmallVec;
use tracer_common::{Counts, Header};

use super::calibration::Prices;
use super::kernel::Maps;
use crate::probe::{Group, Hit, Values};
use crate::recording::{Record, Sink};
use crate::target::sites::FrameBase;
use crate::timeline::MonotonicNanos;

/// What one attachment has seen since this was last taken.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub events: u64,
    pub threads: SmallVec<[ThreadUsage; 4]>,
    /// The cost of the hits that yielded no record, whose thread is unknown.
    pub other_nanos: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct ThreadUsage {
    /// In its own pid namespace, and in the initial one.
    pub tid: u32,
    pub root_tid: u32,
    pub nanos: u64,
    last_hit: MonotonicNanos,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub events: u64,
    pub lost: u64,
}

/// The user-space side of a slot.
pub struct Tap {
    attachment: u32,
    group: Arc<Group>,
    /// The kernel's counts, as far as they have been accounted for.
    counts: Counts,
    /// No hit before this is missing without a record of the loss.
    complete_until: MonotonicNanos,
    usage: Usage,
}

pub struct Drain<S> {
    pub maps: Maps,
    pub sink: S,
    pub totals: Totals,
    pub prices: Prices,
    /// By slot.
    pub taps: Vec<Option<Tap>>,
}

impl<S: Sink> Drain<S> {
    pub fn open_tap(&mut self, slot: u16, attachment: u32, group: Arc<Group>, now: MonotonicNanos) {
        let (counts, usage) = (self.counts(slot), Usage::default());
        self.taps.resize_with(self.taps.len().max(usize::from(slot) + 1), || None);
        self.taps[usize::from(slot)] = Some(Tap { attachment, group, counts, complete_until: now, usage });
    }

    pub fn restart_tap(&mut self, slot: u16, now: MonotonicNanos) {
        if let Some(tap) = &mut self.taps[usize::from(slot)] {
            tap.complete_until = now;
        }
    }

    fn counts(&self, slot: u16) -> Counts {
        self.maps.counts.get(&slot.into(), 0).map(|counts| counts.0).unwrap_or_default()
    }

    /// Takes up to `most` bytes from the ring, and returns how many that was.
    pub fn drain(&mut self, most: usize) -> usize {
        let mut taken = 0;
        while taken < most {
            let Some(record) = self.maps.events.next() else { break };
            taken += record.len();
            let header: Header = bytemuck::pod_read_unaligned(&record[..size_of::<Header>()]);
            let Some(Some(tap)) = self.taps.get_mut(usize::from(header.slot)) else { continue };
            let time = MonotonicNanos(header.time);
            self.totals.lost += tap.account_for_losses(header.lost, time, &self.prices, &mut self.sink);
            tap.complete_until = tap.complete_until.max(time);
            let Some(site) = tap.group.sites.get(header.site as usize) else { continue };
            let base = if site.frame.base == FrameBase::Sp { header.sp } else { header.fp };
            let mut values = Values::new();
            site.layout.read_values(&record, header.failed, &mut values);
            self.sink.hit(&Hit {
                attachment: tap.attachment,
                site: header.site,
                tid: header.inner_tid,
                time,
                frame: base.wrapping_add_signed(site.frame.add),
                values: &values,
            });
            self.totals.events += 1;
            tap.usage.events += 1;
            let thread = tap.usage.thread(&header);
            thread.nanos +=
                self.prices.of(site.cost, site.layout.plan.read_count, time.0.saturating_sub(thread.last_hit.0));
            thread.last_hit = time;
        }
        taken
    }

    /// Records the losses that no later hit has shown. Everything that was in the ring before them goes first.
    pub fn settle(&mut self, slot: u16, now: MonotonicNanos, ring_bytes: usize) {
        let counts = self.counts(slot);
        self.drain(ring_bytes);
        if let Some(tap) = &mut self.taps[usize::from(slot)] {
            self.totals.lost += tap.account_for_losses(counts.lost, now, &self.prices, &mut self.sink);
        }
    }

    /// Also says whether losses are waiting for [`Self::settle`].
    pub fn take_usage(&mut self, slot: u16) -> (Usage, bool) {
        let counts = self.counts(slot);
        let Some(tap) = &mut self.taps[usize::from(slot)] else { return Default::default() };
        let filtered = counts.filtered.saturating_sub(std::mem::replace(&mut tap.counts.filtered, counts.filtered));
        tap.usage.other_nanos += filtered * self.prices.of_unrecorded();
        (std::mem::take(&mut tap.usage), counts.lost > tap.counts.lost)
    }
}

impl Usage {
    #[inline]
    fn thread(&mut self, header: &Header) -> &mut ThreadUsage {
        let known = self.threads.iter().position(|thread| thread.tid == header.inner_tid);
        let index = known.unwrap_or_else(|| {
            let last_hit = MonotonicNanos(0);
            self.threads.push(ThreadUsage { tid: header.inner_tid, root_tid: header.root_tid, nanos: 0, last_hit });
            self.threads.len() - 1
        });
        &mut self.threads[index]
    }
}

impl Tap {
    #[inline]
    fn account_for_losses(&mut self, lost: u64, to: MonotonicNanos, prices: &Prices, sink: &mut impl Sink) -> u64 {
        let count = lost.saturating_sub(self.counts.lost);
        if count > 0 {
            self.counts.lost = lost;
            self.usage.other_nanos += count * prices.of_unrecorded();
            sink.record(&Record::Loss { attachment: self.attachment, from: self.complete_until.min(to), to, count });
        }
        count
    }
}
