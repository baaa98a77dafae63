//! Pairs entries with exits on each thread, by the frame that both report.

use std::sync::Arc;

use foldhash::HashMap;

use crate::libraries::decode::{Call, Context, Decoder, Event, Open, Output, Shared, Site, Thread};
use crate::probe::{Edge, Hit};
use crate::timeline::{Ending, ProcessId, TrackKind, UnixNanos};

/// Frames further apart than this are on different stacks, as with coroutines, and say nothing of each other.
const STACK_BYTES: u64 = 8 << 20;
/// Bounds what a thread holds when the exits of its calls are never seen.
const MAX_DEPTH: usize = 4096;

pub type Sites = Arc<[Arc<Site>]>;

pub struct Attached {
    pub sites: Sites,
    pub decoder: Box<dyn Decoder>,
}

/// The calls of one process.
pub struct Calls {
    pub process: ProcessId,
    pub attachments: HashMap<u32, Attached>,
    threads: HashMap<u32, Thread>,
    shared: Shared,
}

/// One thread, with all that a decoder may need.
struct Stack<'a> {
    process: ProcessId,
    attachments: &'a mut HashMap<u32, Attached>,
    thread: &'a mut Thread,
    shared: &'a mut Shared,
    output: &'a mut Output,
}

impl Calls {
    pub fn new(process: ProcessId) -> Self {
        Self { process, attachments: HashMap::default(), threads: HashMap::default(), shared: Shared::default() }
    }

    pub fn hit(&mut self, hit: &Hit, time: UnixNanos, output: &mut Output) {
        let Self { process, attachments, threads, shared } = self;
        let site = attachments.get(&hit.attachment).and_then(|attached| attached.sites.get(hit.site as usize));
        let Some(event) = site.map(|site| Event::new(site.clone(), time, hit.values)) else { return };
        let new = || Thread::new(output.builder.meta.track(*process, TrackKind::Thread(hit.tid.into())));
        let thread = threads.entry(hit.tid).or_insert_with(new);
        Stack { process: *process, attachments, thread, shared, output }.see(event, hit.attachment, hit.frame);
    }

    /// Ends all that one attachment has open. `set` is its probe set.
    pub fn cut(&mut self, attachment: u32, set: &str, time: UnixNanos, ending: Ending, output: &mut Output) {
        let Self { process, attachments, threads, shared } = self;
        let mut threads: Vec<_> = threads.iter_mut().collect();
        threads.sort_by_key(|(tid, _)| **tid);
        for (_, thread) in threads {
            let mut stack = Stack { process: *process, attachments, thread, shared, output };
            while let Some(at) = stack.thread.open.iter().rposition(|open| open.attachment == attachment) {
                stack.close(at, None, time, ending);
            }
            match set {
                "torch" => thread.ranges.drain(..).for_each(|range| output.push(range.ended(time, ending))),
                "queue" => (thread.task, thread.profiler_ids) = Default::default(),
                _ => {}
            }
        }
        attachments.get_mut(&attachment).into_iter().for_each(|attached| attached.decoder.cut(time, ending, output));
    }

    pub fn settle(&mut self, before: UnixNanos, output: &mut Output) {
        self.attachments.values_mut().for_each(|attached| attached.decoder.settle(before, output));
    }
}

impl Stack<'_> {
    #[inline]
    fn see(&mut self, event: Event, attachment: u32, frame: u64) {
        let (edge, function, time) = (event.site.edge, event.site.function, event.time);
        let is_own = |open: &Open| open.frame == frame && open.attachment == attachment;
        // Whatever is deeper than this frame has been left, and so has a call that another replaces in it. A call with
        // a return probe lasts through its tail calls.
        let is_left = |open: &Open| {
            let is_replaced = || open.entry.site.edge == Edge::Entry || open.entry.site.function == function;
            (1..STACK_BYTES).contains(&frame.wrapping_sub(open.frame))
                || edge != Edge::Exit && is_own(open) && is_replaced()
        };
        while self.thread.open.last().is_some_and(is_left) {
            self.close(self.thread.open.len() - 1, None, time, Ending::Unwound);
        }
        match edge {
            Edge::Entry | Edge::EntryWithReturn => {
                if self.thread.open.len() == MAX_DEPTH {
                    self.close(0, None, time, Ending::Unseen);
                }
                self.decode(attachment, |decoder, context| decoder.enter(&event, context));
                self.thread.open.push(Open { entry: event, attachment, frame });
            }
            Edge::Exit => {
                let is_its_entry = |open: &Open| is_own(open) && open.entry.site.function == function;
                if let Some(at) = self.thread.open.iter().rposition(is_its_entry) {
                    self.close(at, Some(event), time, Ending::Seen);
                }
            }
            Edge::Point => {
                let call =
                    Call { entry: event, exit: None, end: time, ending: Ending::NotProbed, track: self.thread.track };
                self.decode(attachment, |decoder, context| {
                    decoder.enter(&call.entry, context);
                    decoder.leave(call, context);
                });
            }
            Edge::Unknown => {}
        }
    }

    #[inline]
    fn close(&mut self, at: usize, exit: Option<Event>, end: UnixNanos, ending: Ending) {
        let Open { entry, attachment, .. } = self.thread.open.remove(at);
        let call = Call { entry, exit, end, ending, track: self.thread.track };
        self.decode(attachment, |decoder, context| decoder.leave(call, context));
    }

    #[inline]
    fn decode(&mut self, attachment: u32, act: impl FnOnce(&mut dyn Decoder, &mut Context)) {
        let Self { process, attachments, thread, shared, output } = self;
        if let Some(attached) = attachments.get_mut(&attachment) {
            act(&mut *attached.decoder, &mut Context { output, process: *process, attachment, thread, shared });
        }
    }
}
