//! Gathers samples into a record, with each frame and each stack once.

use std::hash::Hash;

use foldhash::HashMap;

use super::threads::Thread;
use crate::recording::stacks::{SampledThread, Stack, StackRun, StacksRecord};
use crate::timeline::MonotonicNanos;
use crate::timeline::python::PythonFrame;
use crate::timeline::snapshot::NativeFrame;

pub struct Batch {
    record: StacksRecord,
    /// Each gives the index in the record's table.
    python: HashMap<PythonFrame, u32>,
    native: HashMap<NativeFrame, u32>,
    stacks: HashMap<Stack<u32, u32>, u32>,
}

fn intern<T: Clone + Eq + Hash>(value: &T, table: &mut Vec<T>, indices: &mut HashMap<T, u32>) -> u32 {
    if let Some(&index) = indices.get(value) {
        return index;
    }
    let index = table.len() as u32;
    table.push(value.clone());
    indices.insert(value.clone(), index);
    index
}

impl Batch {
    pub fn new(process: u32, from: MonotonicNanos) -> Self {
        let record = StacksRecord { process, from, to: from, ..StacksRecord::default() };
        Self { record, python: HashMap::default(), native: HashMap::default(), stacks: HashMap::default() }
    }

    pub fn nanos(&self) -> u64 {
        self.record.to.0 - self.record.from.0
    }

    /// The sample stands for the time from the end of the batch so far until `to`.
    pub fn add(&mut self, tid: u32, thread: &Thread, stack: &Stack, to: MonotonicNanos) {
        let from_micros = self.micros(self.record.to);
        let to_micros = self.micros(to);
        let record = &mut self.record;
        let stack = Stack {
            python: stack.python.iter().map(|frame| intern(frame, &mut record.python, &mut self.python)).collect(),
            native: stack.native.iter().map(|frame| intern(frame, &mut record.native, &mut self.native)).collect(),
            status: stack.status.clone(),
        };
        let stack = intern(&stack, &mut record.stacks, &mut self.stacks);
        let own = match record.threads.iter().position(|known| known.tid == tid) {
            Some(index) => &mut record.threads[index],
            None => {
                record.threads.push_mut(SampledThread { tid, name: thread.name.clone(), ..SampledThread::default() })
            }
        };
        own.role = thread.role;
        match own.runs.last_mut() {
            Some(last) if last.stack == stack && last.to_micros == from_micros => {
                last.to_micros = to_micros;
                last.samples += 1;
            }
            _ => own.runs.push(StackRun { from_micros, to_micros, samples: 1, stack }),
        }
    }

    /// Every thread's sample for the time until then has been added.
    pub fn advance(&mut self, to: MonotonicNanos) {
        self.record.to = to;
    }

    /// `None` if it has no sample.
    pub fn finish(self) -> Option<StacksRecord> {
        Some(self.record).filter(|record| !record.threads.is_empty())
    }

    fn micros(&self, time: MonotonicNanos) -> u32 {
        ((time.0 - self.record.from.0) / 1000) as u32
    }
}
