//! The moments at which a process is known to have finished a collective that all members finish together.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::timeline::sorter::{Sorted, Sorter, SpillError};
use crate::timeline::{
    Body, CallRole, Collective, CollectiveKind, Ending, Item, MemberId, PROCESS_RUN_BYTES, Store, Timeline, Timing,
    UnixNanos, items_of,
};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NumberedCall {
    pub member: MemberId,
    pub kind: CollectiveKind,
    pub seq: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Completion {
    pub call: NumberedCall,
    pub end: UnixNanos,
    /// Of the span that ended with it.
    pub duration: u64,
}

/// Each in order of start.
pub fn of_each_process(timeline: &Timeline) -> Result<Vec<Sorted<Completion>>, SpillError> {
    if !timeline.meta.has_completions {
        return Ok(Vec::new());
    }
    let store = Arc::<Store>::default();
    timeline.map_processes(|_, parts| {
        let mut completions = Sorter::new(store.clone(), PROCESS_RUN_BYTES);
        let mut last = LastEnqueued::default();
        for item in items_of(parts) {
            let item = item?;
            if let Some(call) = last.completed_by(&item).filter(|_| item.ending == Ending::Seen) {
                completions.push(item.sort_key(), &Completion { call, end: item.end(), duration: item.duration })?;
            }
        }
        completions.finish()
    })
}

/// The next wait on its stream ends when it does.
#[derive(Default)]
struct LastEnqueued {
    call: Option<NumberedCall>,
    stream: Option<u64>,
}

impl LastEnqueued {
    fn completed_by(&mut self, item: &Item) -> Option<NumberedCall> {
        match &item.body {
            Body::Collective(collective) => {
                let call = numbered(collective).filter(|_| collective.is_meeting());
                if collective.timing == Timing::HostCompletion {
                    return call;
                }
                *self = Self { call, stream: collective.stream };
                None
            }
            Body::Device(task) => numbered(task.collective.as_ref()?),
            Body::Call(wait) if wait.role == CallRole::Synchronize => {
                self.call.take().filter(|_| wait.stream.is_some() && wait.stream == self.stream)
            }
            _ => None,
        }
    }
}

fn numbered(collective: &Collective) -> Option<NumberedCall> {
    let call = NumberedCall { member: collective.member?, kind: collective.kind, seq: collective.seq? };
    call.kind.synchronizes().then_some(call)
}
