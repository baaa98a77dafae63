//! What a decoder is given: calls, already paired, and the state that the libraries of one process share.

use std::sync::Arc;

use smallvec::SmallVec;

use super::communicators::{Communicators, Identity};
use crate::probe::{Edge, Key, SiteDescription, Value};
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    self, Api, Body, Builder, CallRole, Dtype, Ending, Item, Link, LinkEnd, MemberId, ProcessGroup, ProcessId, Text,
    Texts, TrackId, UnixNanos,
};

/// Turns the calls of one group in one process into items. It holds only what is still open.
pub trait Decoder: Send {
    fn enter(&mut self, _entry: &Event, _context: &mut Context) {}
    /// Every call that entered leaves, whether or not its end was seen.
    fn leave(&mut self, call: Call, context: &mut Context);
    /// Nothing that comes next follows on from what came before, so all that is open ends this way.
    fn cut(&mut self, _time: UnixNanos, _ending: Ending, _output: &mut Output) {}
    /// Gives up waiting for more evidence on what happened before this time.
    fn settle(&mut self, _before: UnixNanos, _output: &mut Output) {}
}

pub struct Site {
    pub name: Text,
    pub role: Box<str>,
    pub edge: Edge,
    pub function: u32,
    keys: Vec<u32>,
}

impl Site {
    pub fn new(description: &SiteDescription, texts: &mut Texts) -> Self {
        let SiteDescription { name, role, edge, function, fields } = description;
        let keys = fields.iter().map(|name| Key::hash_of(name)).collect();
        Self { name: texts.intern(name), role: role.as_str().into(), edge: *edge, function: *function, keys }
    }
}

/// A hit that can be kept.
pub struct Event {
    pub site: Arc<Site>,
    pub time: UnixNanos,
    /// Bit `i` is set if field `i` is an integer.
    is_int: u64,
    ints: SmallVec<[u64; 12]>,
    bytes: Vec<(usize, Box<[u8]>)>,
}

impl Event {
    #[inline]
    pub fn new(site: Arc<Site>, time: UnixNanos, values: &[Value]) -> Self {
        let mut event = Self { site, time, is_int: 0, ints: SmallVec::from_elem(0, values.len()), bytes: Vec::new() };
        for (index, value) in values.iter().enumerate() {
            match *value {
                Value::Absent => {}
                Value::Int(int) => (event.ints[index], event.is_int) = (int, event.is_int | 1 << index),
                Value::Bytes(bytes) => event.bytes.push((index, bytes.into())),
            }
        }
        event
    }

    #[inline]
    fn index(&self, key: Key) -> Option<usize> {
        self.site.keys.iter().take(self.ints.len()).position(|&hash| hash == key.hash)
    }

    #[inline]
    pub fn u64(&self, key: Key) -> Option<u64> {
        self.index(key).filter(|index| self.is_int >> index & 1 != 0).map(|index| self.ints[index])
    }

    #[inline]
    pub fn u32(&self, key: Key) -> Option<u32> {
        self.u64(key).map(|int| int as u32)
    }

    pub fn bytes(&self, key: Key) -> Option<&[u8]> {
        let index = self.index(key)?;
        self.bytes.iter().find(|(at, _)| *at == index).map(|(_, bytes)| &**bytes)
    }

    pub fn text(&self, key: Key) -> Option<std::borrow::Cow<'_, str>> {
        self.bytes(key).map(String::from_utf8_lossy)
    }

    pub fn array(&self, key: Key, is_wide: bool) -> Option<Vec<u64>> {
        let bytes = self.bytes(key)?;
        Some(match is_wide {
            true => bytes.as_chunks().0.iter().map(|&chunk| u64::from_le_bytes(chunk)).collect(),
            false => bytes.as_chunks().0.iter().map(|&chunk| u32::from_le_bytes(chunk).into()).collect(),
        })
    }

    /// The process group that the call was made for, where its site reads that.
    pub fn process_group(&self) -> Option<ProcessGroup> {
        ProcessGroup::new(&self.text(Key::GROUP_NAME)?, &self.text(Key::GROUP_DESCRIPTION)?)
    }

    pub fn role(&self) -> &str {
        &self.site.role
    }
}

pub struct Call {
    pub entry: Event,
    pub exit: Option<Event>,
    pub end: UnixNanos,
    pub ending: Ending,
    pub track: TrackId,
}

impl Call {
    pub fn result(&self) -> Option<i32> {
        self.exit.as_ref()?.u32(Key::RESULT).map(|result| result as i32)
    }

    pub fn item(&self, body: Body) -> Item {
        Item { ending: self.ending, ..Item::new(self.track, self.entry.time, self.end, self.entry.site.name, body) }
    }

    /// The body of an API call, with its result.
    pub fn api(&self, api: Api, role: CallRole) -> timeline::Call {
        timeline::Call { result: self.result(), ..timeline::Call::new(api, role) }
    }
}

/// A call that has entered and not left.
pub struct Open {
    pub entry: Event,
    pub attachment: u32,
    pub frame: u64,
}

/// A `record_function` range, or a backward pass, that has not ended.
#[derive(Clone)]
pub struct OpenRange {
    pub item: Item,
    pub external_id: u64,
    /// The object that ends it, where that is known.
    pub handle: Option<u64>,
    /// It ends when a call leaves.
    pub is_call: bool,
}

impl OpenRange {
    pub fn ended(self, time: UnixNanos, ending: Ending) -> Item {
        Item { duration: time.since(self.item.start), ending, ..self.item }
    }
}

/// What a piece of work was done for.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Owner {
    pub operator: Option<u64>,
    pub range: Option<(u64, Text)>,
}

pub struct Thread {
    pub track: TrackId,
    /// Outermost first. While a decoder runs, these are the calls around the one in hand.
    pub open: Vec<Open>,
    /// The id of each open ATen operator, and whether it is the profiler's.
    pub operators: Vec<(u64, bool)>,
    /// The ids that a profiler in the job has pushed.
    pub profiler_ids: Vec<u64>,
    pub ranges: Vec<OpenRange>,
    /// The queue task that this thread is carrying out.
    pub task: Option<(u64, Owner)>,
}

impl Thread {
    pub fn new(track: TrackId) -> Self {
        let (open, operators, profiler_ids, ranges, task) = Default::default();
        Self { track, open, operators, profiler_ids, ranges, task }
    }

    pub fn is_inside(&self, is_wanted: impl Fn(&Open) -> bool) -> bool {
        self.open.iter().any(is_wanted)
    }
}

/// Where decoders put things. The first failure to store an item is kept for the caller.
#[derive(Default)]
pub struct Output {
    pub builder: Builder,
    pub communicators: Communicators,
    /// The names of addresses. One that could not be named has an empty name.
    pub symbols: foldhash::HashMap<(ProcessId, u64), String>,
    pub failure: Option<SpillError>,
    external_ids: u64,
}

impl Output {
    pub fn push(&mut self, item: Item) {
        if let Body::Collective(collective) = &item.body {
            self.communicators.observe(&item, collective);
        }
        if self.failure.is_none() {
            self.failure = self.builder.push(&item).err();
        }
    }

    pub fn text(&mut self, text: &str) -> Text {
        self.builder.meta.texts.intern(text)
    }

    pub fn arg(&mut self, item: &mut Item, key: &str, value: Option<timeline::Value>) {
        item.args.extend(value.map(|value| (self.text(key), value)));
    }

    /// The type that a library's table names at this index.
    pub fn dtype(&mut self, names: &[&str], index: Option<u64>) -> Option<Dtype> {
        Dtype::named(names.get(usize::try_from(index?).ok()?)?, &mut self.builder.meta.texts)
    }

    pub fn named(&mut self, names: &[&str], index: Option<u64>) -> Option<Text> {
        Some(self.text(names.get(usize::try_from(index?).ok()?)?))
    }

    pub fn link(&mut self, category: &str, from: &mut Item, to: &mut Item) {
        let (id, category) = (self.builder.meta.new_link(), self.text(category));
        from.links.push(Link { id, category, end: LinkEnd::From });
        to.links.push(Link { id, category, end: LinkEnd::To });
    }

    /// Far above any that a profiler gives out, so that a merged trace has no two alike.
    pub fn new_external_id(&mut self) -> u64 {
        self.external_ids += 1;
        timeline::FIRST_OWN_EXTERNAL_ID + self.external_ids
    }
}

/// What all the threads of a process have in common.
#[derive(Default)]
pub struct Shared {
    /// The backward pass that is running. On a device it runs on autograd's threads, while its caller waits.
    pub backward: Option<(u64, Text)>,
}

pub struct Context<'a> {
    pub output: &'a mut Output,
    pub process: ProcessId,
    pub attachment: u32,
    pub thread: &'a mut Thread,
    pub shared: &'a mut Shared,
}

impl Context<'_> {
    pub fn member(&mut self, identity: Identity) -> MemberId {
        self.output.communicators.member(&mut self.output.builder.meta, self.process, identity)
    }

    /// Whether the call in hand was made by another of its own group.
    pub fn is_nested(&self) -> bool {
        self.thread.is_inside(|open| open.attachment == self.attachment)
    }

    pub fn owner(&self) -> Owner {
        let Thread { operators, profiler_ids, ranges, task, .. } = &*self.thread;
        task.map(|(_, owner)| owner).unwrap_or_else(|| Owner {
            operator: profiler_ids.last().or(operators.last().map(|(id, _)| id)).copied(),
            range: ranges.last().map(|range| (range.external_id, range.item.name)).or(self.shared.backward),
        })
    }

    /// Ties a collective to the process group and the range that issued it, with an arrow from a range on this thread.
    pub fn issue(&mut self, item: &mut Item) {
        const MAX_ARROWS: usize = 256;
        if let Body::Collective(collective) = &mut item.body {
            collective.range = self.owner().range;
            if let Some(member) = collective.member.filter(|_| !self.thread.open.is_empty()) {
                let known = &mut self.output.communicators.of(member).process_group;
                if known.is_none() {
                    *known = self.thread.open.iter().rev().find_map(|open| open.entry.process_group());
                }
            }
        }
        if let Some(range) = self.thread.ranges.last_mut().filter(|range| range.item.links.len() < MAX_ARROWS) {
            self.output.link("issue", &mut range.item, item);
        }
    }
}
