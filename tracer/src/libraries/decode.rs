//! What a decoder is given: calls, already paired, and where to put what it makes of them.

use std::any::Any;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Library;
use super::communicators::{Communicators, Identity};
use super::joins::Joins;
use crate::probe::{Edge, Key, SiteDescription, Value};
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    self, Body, Builder, CallRole, Collective, CollectiveKind, Dtype, Ending, Item, Link, LinkEnd, MemberId, ProcessId,
    Status, Text, Texts, Timing, TrackId, TrackKind, UnixNanos,
};

/// A process is replayed by itself, so it is the only one in its metadata.
pub const OWN: ProcessId = ProcessId(0);

/// Turns the calls of one group in one process into items. It holds only what is still open.
pub trait Decoder: Send {
    fn enter(&mut self, _entry: &Event, _context: &mut Context) {}
    /// Every call that entered leaves, whether or not its end was seen.
    fn leave(&mut self, call: Call, context: &mut Context);
    /// Comes for each thread before [`Self::cut`], to end what the decoder keeps with that thread.
    fn cut_thread(&mut self, _time: UnixNanos, _ending: Ending, _context: &mut Context) {}
    /// Nothing that comes next follows on from what came before, so all that is open ends this way.
    fn cut(&mut self, _time: UnixNanos, _ending: Ending, _output: &mut Output) {}
    /// Gives up waiting for more evidence on what happened before this time.
    fn settle(&mut self, _before: UnixNanos, _output: &mut Output) {}
}

pub struct Site {
    pub name: Text,
    pub role: Box<str>,
    /// The collective that its role names.
    pub kind: Option<CollectiveKind>,
    pub edge: Edge,
    pub function: u32,
    pub library: &'static Library,
    library_name: Text,
    category: Text,
    keys: Vec<u32>,
}

impl Site {
    pub fn new(description: &SiteDescription, library: &'static Library, texts: &mut Texts) -> Self {
        Self {
            name: texts.intern(&description.name),
            role: description.role.as_str().into(),
            kind: CollectiveKind::from_name(&description.role),
            edge: description.edge,
            function: description.function,
            library,
            library_name: texts.intern(library.name),
            category: texts.intern((library.category)(&description.name)),
            keys: description.fields.iter().map(|name| Key::hash_of(name)).collect(),
        }
    }

    pub fn status(&self, code: i32, output: &mut Output) -> Status {
        let failure = (self.library.failure)(code);
        let meaning = failure.and_then(|failure| failure.meaning).map(|words| output.text(words));
        Status { code, fault: failure.map(|failure| failure.fault), meaning }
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
                Value::Int(int) => {
                    event.ints[index] = int;
                    event.is_int |= 1 << index;
                }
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

    fn status(&self, output: &mut Output) -> Option<Status> {
        Some(self.entry.site.status(self.result()?, output))
    }

    /// The body of a call that is no collective, with its status.
    pub fn api(&self, role: CallRole, output: &mut Output) -> timeline::Call {
        let site = &self.entry.site;
        timeline::Call { status: self.status(output), ..timeline::Call::new(site.library_name, site.category, role) }
    }

    /// The body of a collective, with its status.
    #[inline]
    pub fn collective(&self, kind: CollectiveKind, timing: Timing, output: &mut Output) -> Collective {
        Collective { status: self.status(output), ..Collective::new(self.entry.site.library_name, kind, timing) }
    }
}

/// A call that has entered and not left.
pub struct Open {
    pub entry: Event,
    pub attachment: u32,
    pub frame: u64,
}

/// What libraries keep with a thread or a process, each as a type of its own.
#[derive(Default)]
pub struct States(Vec<Box<dyn Any + Send>>);

impl States {
    #[inline]
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0.iter().find_map(|state| state.downcast_ref())
    }

    #[inline]
    pub fn get_mut<T: Any>(&mut self) -> Option<&mut T> {
        self.0.iter_mut().find_map(|state| state.downcast_mut())
    }

    pub fn get_or_default<T: Any + Send + Default>(&mut self) -> &mut T {
        if self.get::<T>().is_none() {
            self.0.push(Box::new(T::default()));
        }
        self.get_mut().expect("it was there, or has just been added")
    }
}

pub struct Thread {
    pub track: TrackId,
    /// Outermost first. While a decoder runs, these are the calls around the one in hand.
    pub open: Vec<Open>,
    pub states: States,
}

impl Thread {
    pub fn new(track: TrackId) -> Self {
        Self { track, open: Vec::new(), states: States::default() }
    }

    pub fn is_inside(&self, is_wanted: impl Fn(&Open) -> bool) -> bool {
        self.open.iter().any(is_wanted)
    }
}

/// Where the decoders of one process put things. The first failure to store an item is kept for the caller.
#[derive(Default)]
pub struct Output {
    pub builder: Builder,
    pub communicators: Communicators,
    /// The names of addresses. One that could not be named has an empty name.
    pub symbols: foldhash::HashMap<u64, String>,
    pub failure: Option<SpillError>,
    /// How many have been given out.
    pub external_ids: u64,
    pub joins: Joins,
}

impl Output {
    #[inline]
    pub fn push(&mut self, item: Item) {
        if let Body::Collective(collective) = &item.body {
            self.communicators.observe(&item, collective, &self.builder.meta.texts);
            if let Some(member) = collective.member.filter(|_| collective.ticket.is_some()) {
                return self.push_ticketed(member, collective.clone(), item);
            }
        }
        self.store(&item);
    }

    #[inline]
    pub(super) fn store(&mut self, item: &Item) {
        if self.failure.is_none() {
            self.failure = self.builder.push(item).err();
        }
    }

    pub fn text(&mut self, text: &str) -> Text {
        self.builder.meta.texts.intern(text)
    }

    /// A row of the process that is no thread's.
    pub fn named_track(&mut self, name: impl Into<String>) -> TrackId {
        self.builder.meta.track(OWN, TrackKind::Named(name.into()))
    }

    pub fn arg(&mut self, item: &mut Item, key: &str, value: Option<timeline::Value>) {
        if let Some(value) = value {
            item.args.push((self.text(key), value));
        }
    }

    /// The type that a library's table names at this index.
    pub fn dtype(&mut self, names: &[&str], index: Option<u64>) -> Option<Dtype> {
        Dtype::named(names.get(usize::try_from(index?).ok()?)?, &mut self.builder.meta.texts)
    }

    pub fn named(&mut self, names: &[&str], index: Option<u64>) -> Option<Text> {
        Some(self.text(names.get(usize::try_from(index?).ok()?)?))
    }

    pub fn link(&mut self, category: &str, from: &mut Item, to: &mut Item) {
        let id = self.builder.meta.new_link();
        let category = self.text(category);
        from.links.push(Link { id, category, end: LinkEnd::From });
        to.links.push(Link { id, category, end: LinkEnd::To });
    }

    /// Far above any that a profiler gives out, so that a merged trace has no two alike.
    pub fn new_external_id(&mut self) -> u64 {
        self.external_ids += 1;
        timeline::FIRST_OWN_EXTERNAL_ID + self.external_ids
    }
}

pub struct Context<'a> {
    pub output: &'a mut Output,
    pub attachment: u32,
    pub thread: &'a mut Thread,
    /// What all the threads of the process have in common.
    pub states: &'a mut States,
}

impl Context<'_> {
    pub fn member(&mut self, identity: Identity) -> MemberId {
        self.output.communicators.member(&mut self.output.builder.meta, OWN, identity)
    }

    /// Whether the call in hand was made by another of its own group.
    pub fn is_nested(&self) -> bool {
        self.thread.is_inside(|open| open.attachment == self.attachment)
    }
}
