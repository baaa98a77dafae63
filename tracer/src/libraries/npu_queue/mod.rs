//! torch_npu's task queue. An operator's thread enqueues a task, and a worker dequeues it and calls the runtime.
//!
//! The order of hits is: mark 0, copy, mark 1 on the one; then mark 2, exec, mark 3, copy on the other. With the marks
//! there is no need for the copy, and without them it stands in for three of the four.

mod live;
mod locator;

use std::collections::BTreeMap;

use foldhash::HashMap;
pub use locator::is_in;
use locator::{COPY_THUNK, EXEC_THUNK, Marks, Repository};

use super::decode::{Call, Context, Decoder, Event, Output};
use super::frames::{after_prefix, by_words};
use super::owner::{self, Owner};
use super::{Groups, Library, Wanted, acl};
use crate::probe::{Field, Key, Place, Spec, arg};
use crate::target::binary::Binary;
use crate::timeline::snapshot::{Duty, FrameRole};
use crate::timeline::unread::Yield;
use crate::timeline::{
    Body, Ending, Item, ProbeSet, QueueSide, QueueTask, SetDefault, TrackId, UnixNanos, Value, counters,
};

pub const LIBRARY: Library = Library {
    name: "npu_queue",
    sets: &[ProbeSet { name: SET, default: SetDefault::Sampled, shows_progress: false, marks_steps: false }],
    find,
    shares: Some(acl::GROUP_NAME),
    takes: |description, _| description.set == SET,
    decoder: |_| Box::new(Tasks::default()),
    marks_a_job: is_in,
    reader: live::reader,
    frame_role: |function| {
        Some(by_words(after_prefix(function, "c10_npu::Repository::")?, &[(FrameRole::Wait, &["QueueEmpty"])]))
    },
    duty: |thread| (thread.name == WORKER).then_some(Duty::Deputy),
    ..Library::NONE
};

pub const SET: &str = "queue";
const PACKAGE: &str = "torch_npu";
/// The thread that empties a queue. While it waits, so does the job, in a function that has no symbol.
const WORKER: &str = "acl_thread";

const MARK: Key = Key::new("mark");
const NUMBER: Key = Key::new("number");
const KIND: Key = Key::new("kind");
const NAME: Key = Key::new("name");
const STRING: Key = Key::new("string");

/// `QueueParas`, which has been the same since 1.11.
pub mod task {
    pub const KIND: u32 = 8;
    pub const PAYLOAD: u32 = 24;
    pub const NUMBER: u32 = 32;
    /// The kinds whose payload starts with their name.
    pub const NAMED: [u32; 2] = [1, 7];
    pub const NAME_BYTES: u16 = 100;
    /// By kind, from 1.
    pub const KINDS: [&str; 10] = [
        "compile_and_execute",
        "async_memcpy",
        "record_event",
        "wait_event",
        "destroy_event",
        "reset_event",
        "execute_opapi",
        "execute_opapi",
        "write_value",
        "wait_value",
    ];
}

/// The most tasks that wait to be paired: sixteen full queues.
const MAX_WAITING: usize = 1 << 16;

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if !wanted.has(SET) || !is_in(binary) {
        return;
    }
    let group = groups.of(&LIBRARY, SET);
    let marks = Repository::locate(binary).and_then(|repository| {
        group.fact("Enqueue", repository.enqueue.address.0);
        group.fact("Dequeue", repository.dequeue.address.0);
        Marks::locate(binary, &repository)
    });
    let exec = Spec::point("exec").named("exec thunk").with(task_fields(&arg(1).at(0)));
    if !group.add_named(binary, EXEC_THUNK, exec) {
        group.miss("exec thunk", "the file does not export it, so dequeued tasks have no number", Some(Yield::Queues));
    }
    match marks {
        Ok(Marks { by_name, by_slot, .. }) => {
            group.fact("MarkStr", by_name.address.0);
            group.fact("MarkSlot", by_slot.address.0);
            let mark = |name| Spec::point("mark").named(name).with([arg(0).u32(MARK)]);
            let named = [arg(1).at(0).text(NAME, task::NAME_BYTES).when(arg(0).is_one_of(&[0])), arg(2).u64(NUMBER)];
            group.add(binary, &by_name, mark("enqueue mark").with(named));
            group.add(binary, &by_slot, mark("dequeue mark"));
        }
        Err(why) => {
            let why = format!("{why}, so an enqueue has no length and a dequeue ends a little late");
            group.miss("queue marks", &why, Some(Yield::Queues));
            let source = arg(2).at(0);
            let string = source.at(task::PAYLOAD).at(0).at(0).text(STRING, task::NAME_BYTES);
            let string = string.when(source.at(task::KIND).is_one_of(&[8]));
            group.add_named(
                binary,
                COPY_THUNK,
                Spec::point("copy").named("copy thunk").with(task_fields(&source)).with([string]),
            );
        }
    }
    for unread in &mut group.description.unread {
        unread.library = PACKAGE.into();
    }
}

fn task_fields(task: &Place) -> [Field; 3] {
    let name = task.at(task::PAYLOAD).text(NAME, task::NAME_BYTES).when(task.at(task::KIND).is_one_of(&task::NAMED));
    [task.at(task::KIND).u32(KIND), task.at(task::NUMBER).u64(NUMBER), name]
}

/// The task that a worker is carrying out.
#[derive(Clone, Copy)]
pub struct RunningTask {
    pub number: u64,
    pub owner: Owner,
}

pub fn running_task(context: &Context) -> Option<RunningTask> {
    *context.thread.states.get::<Option<RunningTask>>()?
}

fn set_running_task(context: &mut Context, task: Option<RunningTask>) {
    *context.thread.states.get_or_default() = task;
}

/// One side of a task, as far as it is known.
struct Side {
    start: UnixNanos,
    name: Option<String>,
    kind: Option<&'static str>,
    number: Option<u64>,
    owner: Owner,
}

#[derive(Default)]
struct Lane {
    enqueue: Option<Side>,
    dequeue: Option<Side>,
    /// The last task that this thread ran.
    ran: Option<u64>,
}

#[derive(Default)]
struct Tasks {
    lanes: HashMap<TrackId, Lane>,
    /// Enqueued and not yet done, by number.
    waiting: BTreeMap<u64, (Item, Side)>,
    /// Done before the end of their enqueue was seen, by number.
    early: BTreeMap<u64, Item>,
    last_number: Option<u64>,
    depth: Depth,
}

/// The count of tasks in the queues. Those that were there before the probes show only as they leave, so the first
/// samples wait for them.
#[derive(Default)]
struct Depth {
    held: Vec<(UnixNanos, i64)>,
    /// Tasks that have left and whose enqueue was not seen.
    backlog: i64,
    now: i64,
    is_known: bool,
    changed: UnixNanos,
}

impl Depth {
    fn change(&mut self, time: UnixNanos, by: i64, output: &mut Output) {
        // Two threads' events can come in another order than their times, and the sums must stay in theirs.
        self.changed = time.max(UnixNanos(self.changed.0 + 1));
        self.now += by;
        self.held.push((self.changed, self.now));
        if self.is_known || self.held.len() > MAX_WAITING {
            self.release(output);
        }
    }

    fn release(&mut self, output: &mut Output) {
        if self.held.is_empty() && self.backlog == 0 {
            return;
        }
        let (backlog, name) = (std::mem::take(&mut self.backlog), output.text(counters::QUEUE_DEPTH));
        let track = output.named_track("counters");
        for (time, depth) in self.held.drain(..) {
            output.push(Item::new(track, time, time, name, Body::Counter((depth + backlog).max(0) as f64)));
        }
        self.now += backlog;
    }
}

impl Side {
    fn of(event: &Event, owner: Owner) -> Self {
        let kind = event.u32(KIND).and_then(|kind| task::KINDS.get(kind.checked_sub(1)? as usize)).copied();
        let name = event.text(NAME).or_else(|| event.text(STRING)).map(String::from);
        Self { start: event.time, name, kind, number: event.u64(NUMBER), owner }
    }

    fn item(&self, side: QueueSide, track: TrackId, end: UnixNanos, ending: Ending, output: &mut Output) -> Item {
        let name = output.text(&format!("{side:?}@{}", self.name.as_deref().or(self.kind).unwrap_or("task")));
        let body = Body::Queue(QueueTask { side, number: self.number, external_id: self.owner.operator });
        let mut item = Item { ending, ..Item::new(track, self.start, end, name, body) };
        output.arg(&mut item, "kind", self.kind.map(|kind| Value::Text(kind.into())));
        item
    }
}

impl Tasks {
    fn enqueued(&mut self, mut side: Side, track: TrackId, end: UnixNanos, ending: Ending, output: &mut Output) {
        let mut item = side.item(QueueSide::Enqueue, track, end, ending, output);
        let Some(number) = side.number else { return output.push(item) };
        self.last_number = Some(number);
        if let Some(dequeue) = self.early.remove(&number) {
            self.depth.backlog -= i64::from(!self.depth.is_known);
            self.depth.change(end, 1, output);
            return pair(item, dequeue, output);
        }
        self.depth.change(end, 1, output);
        if let Some((mut earlier, other)) = self.waiting.remove(&number) {
            // Two enqueues claim one number, so the task belongs to neither's operator.
            if other.owner != side.owner {
                side.owner = Owner::default();
                for item in [&mut earlier, &mut item] {
                    set_operator(item, None);
                }
            }
            output.push(earlier);
        }
        self.waiting.insert(number, (item, side));
        if let Some((_, (oldest, _))) = (self.waiting.len() > MAX_WAITING).then(|| self.waiting.pop_first()).flatten() {
            output.push(oldest);
        }
    }

    fn dequeued(&mut self, side: Side, track: TrackId, end: UnixNanos, ending: Ending, output: &mut Output) {
        let item = side.item(QueueSide::Dequeue, track, end, ending, output);
        let enqueue = side.number.and_then(|number| self.waiting.remove(&number));
        if ending == Ending::Seen {
            self.depth.is_known |= enqueue.is_some();
            self.depth.backlog += i64::from(!self.depth.is_known);
            self.depth.change(end, -1, output);
        }
        let is_enqueuing = self.lanes.values().any(|lane| lane.enqueue.is_some());
        match (enqueue, side.number) {
            (Some((enqueue, _)), _) => pair(enqueue, item, output),
            (None, Some(number)) if is_enqueuing => _ = self.early.insert(number, item),
            (None, _) => output.push(item),
        }
        // One task at most is early for each thread that is enqueuing.
        while self.early.len() > self.lanes.len() {
            if let Some((_, item)) = self.early.pop_first() {
                output.push(item);
            }
        }
    }

    fn exec(&mut self, event: &Event, context: &mut Context) {
        let mut side = Side::of(event, Owner::default());
        // A worker can start on a task before its enqueue has ended.
        let mut enqueuing = self.lanes.values().filter_map(|lane| lane.enqueue.as_ref());
        let is_next = self.last_number.is_some_and(|last| side.number == last.checked_add(1));
        let in_hand = enqueuing.next().filter(|_| is_next && enqueuing.next().is_none());
        if let Some(enqueue) = side.number.and_then(|number| self.waiting.get(&number)).map(|it| &it.1).or(in_hand) {
            (side.owner, side.name) = (enqueue.owner, enqueue.name.clone().or(side.name));
        }
        let lane = self.lanes.entry(context.thread.track).or_default();
        lane.ran = side.number;
        set_running_task(context, side.number.map(|number| RunningTask { number, owner: side.owner }));
        match lane.dequeue.take() {
            Some(marked) if marked.number.is_none() => lane.dequeue = Some(Side { start: marked.start, ..side }),
            earlier => {
                lane.dequeue = Some(side);
                if let Some(earlier) = earlier {
                    self.dequeued(earlier, context.thread.track, event.time, Ending::Unseen, context.output);
                }
            }
        }
    }
}

fn set_operator(item: &mut Item, operator: Option<u64>) {
    if let Body::Queue(task) = &mut item.body {
        task.external_id = operator;
    }
}

/// Each side knows something that the other may not: the enqueue its operator, and the dequeue its kind.
fn pair(mut enqueue: Item, mut dequeue: Item, output: &mut Output) {
    if let Body::Queue(task) = &enqueue.body {
        set_operator(&mut dequeue, task.external_id);
    }
    if let Some(name) = output.builder.meta.texts[enqueue.name].strip_prefix("Enqueue@").filter(|name| *name != "task")
    {
        dequeue.name = output.text(&format!("Dequeue@{name}"));
    }
    enqueue.args.clone_from(&dequeue.args);
    output.link("async_task_queue", &mut enqueue, &mut dequeue);
    output.push(enqueue);
    output.push(dequeue);
}

impl Decoder for Tasks {
    fn leave(&mut self, Call { entry, track, .. }: Call, context: &mut Context) {
        let (lane, time, number) = (self.lanes.entry(track).or_default(), entry.time, entry.u64(NUMBER));
        match (entry.role(), entry.u32(MARK)) {
            ("exec", _) => self.exec(&entry, context),
            ("mark", Some(0)) => lane.enqueue = Some(Side { number: None, ..Side::of(&entry, owner::of(context)) }),
            ("mark", Some(1)) => {
                // Without its start, the operator that was open then is unknown.
                let side = lane.enqueue.take().unwrap_or_else(|| Side::of(&entry, Owner::default()));
                self.enqueued(Side { number, ..side }, track, time, Ending::Seen, context.output);
            }
            ("mark", Some(2)) => lane.dequeue = Some(Side::of(&entry, Owner::default())),
            ("mark", Some(3)) | ("copy", _) if lane.dequeue.is_some() => {
                set_running_task(context, None);
                let side = lane.dequeue.take().expect("the guard saw it");
                self.dequeued(side, track, time, Ending::Seen, context.output);
            }
            // A worker also copies each task that it has finished, to release it.
            ("copy", _) if lane.ran.is_none() && context.output.builder.meta[track].name.as_deref() != Some(WORKER) => {
                self.enqueued(Side::of(&entry, owner::of(context)), track, time, Ending::NotProbed, context.output);
            }
            _ => {}
        }
    }

    fn cut_thread(&mut self, _time: UnixNanos, _ending: Ending, context: &mut Context) {
        set_running_task(context, None);
    }

    fn cut(&mut self, time: UnixNanos, ending: Ending, output: &mut Output) {
        let mut lanes: Vec<_> =
            self.lanes.iter_mut().map(|(&track, it)| (track, it.enqueue.take(), it.dequeue.take())).collect();
        lanes.sort_by_key(|(track, ..)| *track);
        for (track, enqueue, dequeue) in lanes {
            if let Some(side) = enqueue {
                self.enqueued(side, track, time, ending, output);
            }
            if let Some(side) = dequeue {
                self.dequeued(side, track, time, ending, output);
            }
        }
        std::mem::take(&mut self.waiting).into_values().for_each(|(item, _)| output.push(item));
        std::mem::take(&mut self.early).into_values().for_each(|item| output.push(item));
        self.depth.release(output);
        self.depth = Depth::default();
    }
}
