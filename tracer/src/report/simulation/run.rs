//! Plays a job: each host runs ahead of its device until it waits for it, or finds its queue full.

use foldhash::HashMap;

use super::job::{Axis, Call, Job, MS, Operation};
use crate::timeline::CollectiveKind::{self, Send};
use crate::timeline::Phase;

/// Of a collective, once all its members have started it.
const TRANSFER_NANOS: u64 = MS / 5;
pub const CALL_NANOS: u64 = 20_000;

/// `end` is `None` for what never ends.
#[derive(Clone, Debug)]
pub struct Event {
    pub start: u64,
    pub end: Option<u64>,
    pub what: What,
}

#[derive(Clone, Debug)]
pub enum What {
    /// Each call has its number in its communicator, and that among the calls of its kind.
    Launch {
        calls: Vec<(Call, Numbers)>,
        entry: usize,
    },
    Synchronize,
    QueueFull,
    Phase(Phase),
    Stopped,
}

#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    pub overall: u64,
    pub of_kind: u64,
}

/// What the calls that must meet have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    axis: Axis,
    /// The first member, or the sender.
    first: usize,
    receiver: Option<usize>,
    number: u64,
}

struct Meeting {
    awaited: usize,
    latest: u64,
    /// Members that differ in this wait for good.
    signature: Option<(CollectiveKind, u64)>,
}

enum Work {
    Kernel(u64),
    Meet(Vec<(Key, Call)>),
    Jam,
}

/// In a device's queue.
pub struct Entry {
    enqueued: u64,
    work: Work,
    pub start: Option<u64>,
    pub end: Option<u64>,
}

#[derive(Default)]
pub struct History {
    pub events: Vec<Event>,
    pub entries: Vec<Entry>,
    /// When its host had done all that it could.
    pub clock: u64,
    pub has_finished: bool,
}

#[derive(Default)]
struct Rank {
    history: History,
    program: Vec<Operation>,
    next: usize,
    /// How many entries its device has finished.
    done: usize,
    counts: HashMap<(Axis, Option<CollectiveKind>, Option<usize>), u64>,
    open_phase: Option<usize>,
}

pub fn play(job: &Job) -> Vec<History> {
    let mut ranks: Vec<_> = (0..job.size).map(|rank| Rank { program: job.program(rank), ..Rank::default() }).collect();
    let mut meetings = HashMap::default();
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (number, rank) in ranks.iter_mut().enumerate() {
            while rank.run_host(job, number) || rank.run_device(job, number, &mut meetings) {
                has_moved = true;
            }
        }
    }
    ranks.into_iter().map(|rank| rank.finish(job)).collect()
}

impl Rank {
    /// The entry that must be over before the host can do its next operation.
    fn awaited(&self, job: &Job) -> Option<(usize, What)> {
        let enqueued = self.history.entries.len();
        match self.program.get(self.next) {
            Some(Operation::Synchronize) => Some((enqueued.checked_sub(1)?, What::Synchronize)),
            _ if !job.has_device => Some((enqueued.checked_sub(1)?, What::Synchronize)),
            Some(Operation::Kernel { .. } | Operation::Launch(_)) => {
                Some((enqueued.checked_sub(job.queue_depth)?, What::QueueFull))
            }
            _ => None,
        }
    }

    fn note(&mut self, end: Option<u64>, what: What) {
        self.history.events.push(Event { start: self.history.clock, end, what });
    }

    /// Says whether it got any further.
    fn run_host(&mut self, job: &Job, own: usize) -> bool {
        if let Some((entry, what)) = self.awaited(job) {
            let Some(end) = self.history.entries[entry].end else { return false };
            let until = end.max(self.history.clock);
            if job.has_device && (until > self.history.clock || matches!(what, What::Synchronize)) {
                self.note(Some(until + 1000), what);
                self.history.clock = until + 2000;
            }
            self.history.clock = self.history.clock.max(until);
        }
        match self.program.get(self.next).cloned() {
            None | Some(Operation::Stop) => return false,
            Some(Operation::Synchronize) => {}
            Some(Operation::Host { nanos }) => self.history.clock += nanos,
            Some(Operation::Kernel { nanos }) => self.enqueue(Work::Kernel(nanos)),
            Some(Operation::Jam) => self.enqueue(Work::Jam),
            Some(Operation::Launch(calls)) => self.launch(job, own, calls),
            Some(Operation::Begin(phase)) => {
                self.open_phase = Some(self.history.events.len());
                self.note(None, What::Phase(phase));
            }
            Some(Operation::End) => self.history.events[self.open_phase.unwrap()].end = Some(self.history.clock),
        }
        self.history.clock += 1000;
        self.next += 1;
        true
    }

    fn enqueue(&mut self, work: Work) {
        self.history.entries.push(Entry { enqueued: self.history.clock, work, start: None, end: None });
    }

    fn launch(&mut self, job: &Job, own: usize, calls: Vec<Call>) {
        let mut keys = Vec::new();
        let mut numbered = Vec::new();
        for call in calls {
            let mut count = |kind| {
                let count = self.counts.entry((call.axis, kind, call.peer)).or_default();
                std::mem::replace(count, *count + 1)
            };
            let numbers = Numbers { overall: count(None), of_kind: count(Some(call.kind)) };
            let key = match call.peer {
                Some(peer) if call.kind == Send => {
                    Key { axis: call.axis, first: own, receiver: Some(peer), number: numbers.of_kind }
                }
                Some(peer) => Key { axis: call.axis, first: peer, receiver: Some(own), number: numbers.of_kind },
                None => Key {
                    axis: call.axis,
                    first: job.group(own, call.axis)[0],
                    receiver: None,
                    number: numbers.overall,
                },
            };
            keys.push((key, call));
            numbered.push((call, numbers));
        }
        let end = self.history.clock + CALL_NANOS;
        self.note(Some(end), What::Launch { calls: numbered, entry: self.history.entries.len() });
        self.history.clock = end;
        self.enqueue(Work::Meet(keys));
    }

    /// Says whether it got any further.
    fn run_device(&mut self, job: &Job, own: usize, meetings: &mut HashMap<Key, Meeting>) -> bool {
        let free = self.done.checked_sub(1).map_or(0, |last| self.history.entries[last].end.unwrap());
        let Some(entry) = self.history.entries.get_mut(self.done) else { return false };
        let Some(start) = entry.start else {
            let start = *entry.start.insert(free.max(entry.enqueued));
            let Work::Meet(calls) = &entry.work else { return true };
            for &(key, call) in calls {
                let signature = call.peer.is_none().then_some((call.kind, call.elements));
                let awaited = if call.peer.is_some() { 2 } else { job.group(own, call.axis).len() };
                let meeting = meetings.entry(key).or_insert(Meeting { awaited, latest: 0, signature });
                meeting.awaited -= usize::from(meeting.signature == signature);
                meeting.latest = meeting.latest.max(start);
            }
            return true;
        };
        entry.end = match &entry.work {
            Work::Kernel(nanos) => Some(start + nanos),
            Work::Jam => None,
            Work::Meet(calls) => calls.iter().map(|(key, _)| &meetings[key]).try_fold(start, |end, meeting| {
                (meeting.awaited == 0).then_some(end.max(meeting.latest + TRANSFER_NANOS))
            }),
        };
        self.done += usize::from(entry.end.is_some());
        entry.end.is_some()
    }

    fn finish(mut self, job: &Job) -> History {
        match self.awaited(job).filter(|(entry, _)| self.history.entries[*entry].end.is_none()) {
            Some((_, what)) if job.has_device => self.note(None, what),
            Some(_) => {}
            None if self.next < self.program.len() => self.note(None, What::Stopped),
            None => self.history.has_finished = true,
        }
        self.history
    }
}
