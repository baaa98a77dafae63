//! What each of PyTorch's threads is doing: its open operators and ranges in a replay, and its duty in a look.

use super::c10d::GroupCall;
use crate::libraries::decode::Context;
use crate::libraries::owner::Owner;
use crate::timeline::snapshot::{Duty, NativeFrame, ThreadLook};
use crate::timeline::{Ending, Item, RangeRef, UnixNanos};

#[derive(Default)]
pub(super) struct ThreadState {
    pub operators: Vec<OpenOperator>,
    /// The ids that a profiler in the job has pushed.
    pub profiler_ids: Vec<u64>,
    pub ranges: Vec<OpenRange>,
    /// One for each method of a backend that is open.
    pub group_calls: Vec<GroupCall>,
}

pub(super) struct OpenOperator {
    pub id: u64,
    pub has_profilers_id: bool,
}

/// A `record_function` range, or a backward pass, that has not ended.
pub(super) struct OpenRange {
    pub item: Item,
    pub id: u64,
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

/// The backward pass that a process is running. On a device it runs on autograd's threads, while its caller waits.
#[derive(Default)]
pub(super) struct Backward(pub Option<RangeRef>);

/// The operator and the range that are open around the call in hand.
pub fn owner(context: &Context) -> Owner {
    let backward = context.states.get::<Backward>().and_then(|backward| backward.0);
    let Some(thread) = context.thread.states.get::<ThreadState>() else {
        return Owner { range: backward, ..Owner::default() };
    };
    Owner {
        operator: thread.profiler_ids.last().copied().or(thread.operators.last().map(|operator| operator.id)),
        range: thread.ranges.last().map(|range| RangeRef { id: range.id, name: range.item.name }).or(backward),
        group_call: thread.group_calls.last().copied(),
    }
}

/// Draws an arrow to the item from the innermost range of its thread.
pub fn link_from_range(item: &mut Item, context: &mut Context) {
    const MAX_ARROWS: usize = 256;
    let range = context.thread.states.get_mut::<ThreadState>().and_then(|thread| thread.ranges.last_mut());
    if let Some(range) = range.filter(|range| range.item.links.len() < MAX_ARROWS) {
        context.output.link("issue", &mut range.item, item);
    }
}

const GROUP_MAKERS: [&str; 3] = ["init_process_group", "new_group", "split_group"];

pub(super) fn duty(thread: &ThreadLook) -> Option<Duty> {
    // Older releases do not name autograd's threads.
    let is_engine = |frame: &NativeFrame| frame.function.as_deref() == Some("torch::autograd::Engine::thread_init");
    if thread.name.starts_with("pt_autograd") || thread.native.iter().any(is_engine) {
        return Some(Duty::Deputy);
    }
    if thread
        .python
        .first()
        .is_some_and(|frame| frame.file.contains("/torch/autograd/") && frame.function.ends_with("backward"))
    {
        return Some(Duty::RunsBackward);
    }
    // A worker that was forked has its parent's frames below its own, so the innermost decides.
    thread.python.iter().find_map(|frame| match &frame.file {
        file if file.ends_with("/_utils/fetch.py") => Some(Duty::FetchesData),
        file if file.ends_with("/dataloader.py") => Some(Duty::WaitsForData),
        file if file.ends_with("/distributed_c10d.py") && GROUP_MAKERS.contains(&&*frame.function) => {
            Some(Duty::Rendezvous)
        }
        _ => None,
    })
}
