//! Pairs entries with exits on each thread, by the frame that both report.

use std::sync::Arc;

use foldhash::HashMap;

use crate::libraries::decode::{Call, Context, Decoder, Event, OWN, Open, Output, Site, States, Thread};
use crate::libraries::{self, Library};
use crate::probe::{Description, Edge, Hit};
use crate::timeline::{Ending, TrackKind, UnixNanos};

/// Frames further apart than this are on different stacks, as with coroutines, and say nothing of each other.
const STACK_BYTES: u64 = 8 << 20;
/// Bounds what a thread holds when the exits of its calls are never seen.
const MAX_DEPTH: usize = 4096;

/// One group of probes.
struct Attached {
    /// `None` for the site of a library that this release does not know.
    sites: Vec<Option<Arc<Site>>>,
    /// One for each library that has sites in the group, with its name.
    decoders: Vec<(&'static str, Box<dyn Decoder>)>,
}

/// The calls of one process.
#[derive(Default)]
pub struct Calls {
    attachments: HashMap<u32, Attached>,
    threads: HashMap<u32, Thread>,
    states: States,
}

/// One thread, with all that a decoder may need.
struct Stack<'a> {
    attachments: &'a mut HashMap<u32, Attached>,
    thread: &'a mut Thread,
    states: &'a mut States,
    output: &'a mut Output,
}

impl Calls {
    pub fn attach(&mut self, id: u32, description: &Description, output: &mut Output) {
        let meta = &mut output.builder.meta;
        let mut attached = Attached { sites: Vec::new(), decoders: Vec::new() };
        for site in &description.sites {
            let Some(library) = libraries::of_site(description, site) else {
                let name = &description.library;
                meta.warn(format!("this release does not know the library {name}, so its calls are left out"));
                attached.sites.push(None);
                continue;
            };
            attached.sites.push(Some(Arc::new(Site::new(site, library, &mut meta.texts))));
            if attached.decoders.iter().all(|(name, _)| *name != library.name) {
                attached.decoders.push((library.name, (library.decoder)(description)));
            }
        }
        self.attachments.insert(id, attached);
    }

    #[inline]
    pub fn hit(&mut self, hit: &Hit, time: UnixNanos, output: &mut Output) {
        let Self { attachments, threads, states } = self;
        let site = attachments.get(&hit.attachment).and_then(|attached| attached.sites.get(hit.site as usize));
        let Some(Some(site)) = site else { return };
        let event = Event::new(site.clone(), time, hit.values);
        let new = || Thread::new(output.builder.meta.track(OWN, TrackKind::Thread(hit.tid.into())));
        let thread = threads.entry(hit.tid).or_insert_with(new);
        Stack { attachments, thread, states, output }.see(event, hit.attachment, hit.frame);
    }

    /// Ends all that one attachment has open.
    pub fn cut(&mut self, attachment: u32, time: UnixNanos, ending: Ending, output: &mut Output) {
        let Self { attachments, threads, states } = self;
        let mut threads: Vec<_> = threads.iter_mut().collect();
        threads.sort_by_key(|(tid, _)| **tid);
        for (_, thread) in threads {
            let mut stack = Stack { attachments, thread, states, output };
            while let Some(at) = stack.thread.open.iter().rposition(|open| open.attachment == attachment) {
                stack.close(at, None, time, ending);
            }
            for decoder in decoders(attachments, attachment) {
                decoder.cut_thread(time, ending, &mut Context { output, attachment, thread, states });
            }
        }
        for decoder in decoders(attachments, attachment) {
            decoder.cut(time, ending, output);
        }
    }

    pub fn open_sites(&self) -> impl Iterator<Item = &Site> {
        self.threads.values().flat_map(|thread| &thread.open).map(|open| &*open.entry.site)
    }

    pub fn settle(&mut self, before: UnixNanos, output: &mut Output) {
        for (_, decoder) in self.attachments.values_mut().flat_map(|attached| &mut attached.decoders) {
            decoder.settle(before, output);
        }
    }
}

fn decoders(attachments: &mut HashMap<u32, Attached>, id: u32) -> impl Iterator<Item = &mut Box<dyn Decoder>> {
    attachments.get_mut(&id).into_iter().flat_map(|attached| &mut attached.decoders).map(|(_, decoder)| decoder)
}

impl Stack<'_> {
    #[inline]
    fn see(&mut self, event: Event, attachment: u32, frame: u64) {
        let Site { edge, function, library, .. } = *event.site;
        let time = event.time;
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
                self.decode(attachment, library, |decoder, context| decoder.enter(&event, context));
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
                self.decode(attachment, library, |decoder, context| {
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
        self.decode(attachment, call.entry.site.library, |decoder, context| decoder.leave(call, context));
    }

    #[inline]
    fn decode(&mut self, attachment: u32, library: &Library, act: impl FnOnce(&mut dyn Decoder, &mut Context)) {
        let Self { attachments, thread, states, output } = self;
        let decoder = match attachments.get_mut(&attachment).map(|attached| &mut attached.decoders[..]) {
            Some([(_, only)]) => Some(only),
            Some(several) => several.iter_mut().find(|(name, _)| *name == library.name).map(|(_, decoder)| decoder),
            None => None,
        };
        if let Some(decoder) = decoder {
            act(&mut **decoder, &mut Context { output, attachment, thread, states });
        }
    }
}
