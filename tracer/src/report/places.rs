//! Words for where a process stands.

use super::frames;
use super::history::show_placed_call;
use super::json::{Thread, Why};
use crate::analysis::Evidence;
use crate::analysis::job::Rank;
use crate::analysis::situation::Helper;
use crate::analysis::stacks::{Spot, acting_thread, spots};
use crate::analysis::waiting::threads;
use crate::timeline::python::{self, Layer, PythonFrame};
use crate::timeline::samples::Line;
use crate::timeline::snapshot::{Duty, Look, RunState, ThreadLook};

/// So many of the other threads that are part of a cause are named in one line.
const MAX_NAMED_THREADS: usize = 3;

/// Of a rank that holds the others up.
pub fn why_still(evidence: &Evidence, rank: Rank) -> Why {
    let threads: Vec<_> = evidence.involved_threads(rank).into_iter().map(thread).collect();
    let mut place = place(evidence, rank);
    if let Some(place) = &mut place {
        for thread in threads.iter().take(MAX_NAMED_THREADS) {
            *place += &format!("; {} {}", thread.who, thread.place);
        }
    }
    let placed = placed_thread(evidence, rank);
    Why {
        place,
        function: placed.and_then(bare_frame).map(|frame| frame.function.clone()),
        activity: placed.and_then(|thread| thread.activity),
        reason: evidence.reason_to_stand_still(rank),
        threads,
        ..Why::default()
    }
}

/// The one whose line [`place`] gives.
fn placed_thread<'a>(evidence: &Evidence<'a>, rank: Rank) -> Option<&'a ThreadLook> {
    if evidence.job.shares_process(rank) {
        return threads::of(evidence, rank);
    }
    let helper = evidence.situation.awaited_helper(rank.process).map(|helper| helper.thread);
    helper.or_else(|| evidence.situation.main_thread(rank.process))
}

fn thread(thread: &ThreadLook) -> Thread {
    Thread {
        tid: Some(thread.tid),
        who: format!("thread {}", thread.tid),
        place: describe(thread),
        frames: frames::all(thread),
        folded: frames::folded(thread),
    }
}

/// Where a rank is, or the helper that it waits for.
pub fn place(evidence: &Evidence, rank: Rank) -> Option<String> {
    let Evidence { meta, facts, situation, job, .. } = evidence;
    let process = rank.process;
    let open = facts.of(process).open.first().map(|open| format!("in {}", open.name));
    if meta[process].exited.is_some() {
        return Some(open.map_or("exited".into(), |open| format!("exited {open}")));
    }
    if situation.look(process).is_some_and(|look| look.is_dump) {
        return place_in_history(evidence, rank);
    }
    let Some(look) = situation.look(process).filter(|look| !look.threads.is_empty()) else { return open };
    if job.shares_process(rank) {
        return threads::of(evidence, rank).map(|thread| format!("thread {} {}", thread.tid, describe(thread)));
    }
    if let Some(Helper { process, thread }) = situation.awaited_helper(process) {
        let title = if thread.duty == Some(Duty::FetchesData) { "DataLoader worker" } else { &meta[process].name };
        return Some(format!("{title} {} {}", meta[process].pid, describe(thread)));
    }
    Some(match &look.stuck {
        Some(stuck) => format!("{}; {stuck}", describe_process(look)),
        None => describe_process(look),
    })
}

fn place_in_history(evidence: &Evidence, rank: Rank) -> Option<String> {
    if let Some(stuck) = evidence.stuck_call(rank) {
        return Some(format!("in {}", show_placed_call(evidence, stuck)));
    }
    let last_calls = evidence.job.members_of(rank).iter().filter_map(|&member| evidence.past_calls(member).next_back());
    let last = last_calls.max_by_key(|past| past.call.created)?;
    Some(format!("after {}", show_placed_call(evidence, last)))
}

/// As `in cublasSgemm_v2 on pt_autograd_0, train.py:91`. The look has threads.
pub fn describe_process(look: &Look) -> String {
    let main = &look.threads[0];
    let acting = acting_thread(look);
    if look.state == RunState::Stopped && main.state != RunState::Stopped {
        return format!("frozen {}", describe(&ThreadLook { state: RunState::Sleeping, ..main.clone() }));
    }
    match &acting.inside {
        Some(call) if acting.tid != main.tid => {
            describe(&ThreadLook { inside: Some(format!("{call} on {}", acting.name)), ..main.clone() })
        }
        _ => describe(main),
    }
}

/// As `in openat(/data/a.tar), train.py:91`.
pub fn describe(thread: &ThreadLook) -> String {
    let call = thread.syscall.as_ref().map(ToString::to_string);
    let doing = match (thread.state, thread.inside.clone().or(call)) {
        (RunState::Stopped, call) => format!("stopped{}", call.map(|call| format!(" in {call}")).unwrap_or_default()),
        (_, call) if thread.is_held_by_kernel() => {
            let channel = thread.wait_channel.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            format!("held by the kernel{channel} in {}", call.as_deref().unwrap_or("a page fault"))
        }
        (_, Some(call)) => format!("in {call}"),
        (_, None) => "running".into(),
    };
    let activity = thread.activity.map(|activity| format!(" while {}", activity.words())).unwrap_or_default();
    match code(thread) {
        Some(code) => format!("{doing}{activity}, {code}"),
        None => doing,
    }
}

/// The line that tells, with the user's own if that is another. With no Python, the function that made the call.
fn code(thread: &ThreadLook) -> Option<String> {
    let Some(telling) = thread.python.get(python::telling_frame(&thread.python)) else {
        return spots(thread).into_iter().find_map(|spot| match spot {
            Spot::Native(name) if Some(name) != thread.inside.as_deref() && !name.contains("std::") => {
                Some(name.into())
            }
            _ => None,
        });
    };
    Some(match (telling.layer(), bare_frame(thread)) {
        (Layer::Framework, Some(own)) => format!("{}, from {}", Line::from(telling), own.short_place()),
        (Layer::Framework, None) => Line::from(telling).to_string(),
        _ => telling.short_place(),
    })
}

/// The frame that [`code`] gives by its file and line alone.
fn bare_frame(thread: &ThreadLook) -> Option<&PythonFrame> {
    let stack = &thread.python;
    let frame = stack.get(python::own_frame(stack).unwrap_or_else(|| python::telling_frame(stack)))?;
    (frame.layer() != Layer::Framework).then_some(frame)
}
