//! Words for where a process stands.

use std::collections::BTreeMap;

use super::history::show_placed_call;
use super::json::{ProcessRow, StackGroup};
use super::names::{named, numbers};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::situation::Helper;
use crate::analysis::stacks::{Spot, acting_thread, spots};
use crate::analysis::waiting::threads;
use crate::libraries::version1;
use crate::timeline::snapshot::{Duty, Look, RunState, ThreadLook};

/// Where a rank is, or the helper that it waits for.
pub fn place(evidence: &Evidence, rank: Rank) -> Option<String> {
    let Evidence { meta, facts, situation, job } = evidence;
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

/// What the processes of one group have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness<'a> {
    is_no_rank: bool,
    spots: Vec<Spot<'a>>,
    inside: Option<&'a str>,
    path: Option<&'a str>,
}

/// The largest group first.
pub fn groups(evidence: &Evidence) -> Vec<StackGroup> {
    let Evidence { meta, situation, job, .. } = evidence;
    let mut all: Ranks =
        meta.process_ids().map(|id| Rank::of(meta, id)).filter(|&rank| !job.shares_process(rank)).collect();
    all.extend(job.ranks());
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|rank| rank.process);
    let mut alike: BTreeMap<Likeness, (StackGroup, Vec<Rank>)> = BTreeMap::new();
    for rank in all {
        let Some(look) = situation.look(rank.process) else { continue };
        let Some(thread) = threads::of(evidence, rank) else { continue };
        let is_shared = job.shares_process(rank);
        let likeness = Likeness {
            is_no_rank: rank.number.is_none(),
            spots: spots(thread),
            inside: if is_shared { thread } else { acting_thread(look) }.inside.as_deref(),
            path: thread.syscall.as_ref().and_then(|call| call.target.as_deref()).filter(|it| it.starts_with('/')),
        };
        let new = || {
            let place = if is_shared { describe(thread) } else { describe_process(look) };
            (
                StackGroup { who: String::new(), ranks: Vec::new(), pids: Vec::new(), place, frames: frames(thread) },
                Vec::new(),
            )
        };
        alike.entry(likeness).or_insert_with(new).1.push(rank);
    }
    let complete = |(group, ranks): (StackGroup, Vec<Rank>)| StackGroup {
        who: named(meta, &ranks),
        ranks: numbers(&ranks),
        pids: ranks.iter().map(|rank| meta[rank.process].pid).collect(),
        ..group
    };
    let mut groups: Vec<_> = alike.into_values().map(complete).collect();
    groups.sort_by_key(|group| (group.ranks.is_empty(), std::cmp::Reverse(group.pids.len())));
    groups
}

pub fn processes(Evidence { meta, situation, .. }: &Evidence) -> Vec<ProcessRow> {
    let mut rows = Vec::new();
    for (id, process) in meta.process_ids().zip(&meta.processes) {
        let Some(mut look) = situation.look(id).cloned() else { continue };
        version1::add_old_keys(&mut look);
        rows.push(ProcessRow {
            rank: process.rank,
            host: meta[process.host].name.clone(),
            pid: process.pid,
            name: process.name.clone(),
            moved: situation.of(id).moved,
            look,
        });
    }
    rows.sort_by_key(|row| (row.rank.is_none(), row.rank, row.pid));
    rows
}

fn frames(thread: &ThreadLook) -> Vec<String> {
    let mut frames = Vec::new();
    for frame in &thread.native {
        // The interpreter's own frames say less than the Python ones that they run.
        if !thread.python.is_empty() && ["python", "libpython"].iter().any(|name| frame.module.starts_with(name)) {
            break;
        }
        match &frame.function {
            Some(function) if function.starts_with("std::_") || function.starts_with("void std::_") => {}
            Some(function) => frames.push(format!("{function} ({})", frame.module)),
            None => frames.push(format!("{}+{:#x}", frame.module, frame.address)),
        }
    }
    if thread.native_partial && thread.python.is_empty() {
        frames.push("(the rest could not be unwound)".into());
    }
    frames.extend(thread.python.iter().map(|frame| format!("{} ({}:{})", frame.function, frame.file, frame.line)));
    frames
}

/// As `in cublasSgemm_v2 on pt_autograd_0, train.py:91`. The look has threads.
fn describe_process(look: &Look) -> String {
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
fn describe(thread: &ThreadLook) -> String {
    let call =
        thread.syscall.as_ref().map(|call| format!("{}({})", call.name, call.target.as_deref().unwrap_or_default()));
    let doing = match (thread.state, thread.inside.clone().or(call)) {
        (RunState::Stopped, call) => format!("stopped{}", call.map(|call| format!(" in {call}")).unwrap_or_default()),
        (_, call) if thread.is_held_by_kernel() => {
            let channel = thread.wait_channel.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            format!("held by the kernel{channel} in {}", call.as_deref().unwrap_or("a page fault"))
        }
        (_, Some(call)) => format!("in {call}"),
        (_, None) => "running".into(),
    };
    match own_code(thread) {
        Some(code) => format!("{doing}, {code}"),
        None => doing,
    }
}

/// The line of the user's script, or else the function that made the call.
fn own_code(thread: &ThreadLook) -> Option<String> {
    if let Some(frame) = thread.python.iter().find(|frame| !frame.is_installed()).or(thread.python.first()) {
        return Some(frame.short_place());
    }
    spots(thread).into_iter().find_map(|spot| match spot {
        Spot::Native(name) if Some(name) != thread.inside.as_deref() && !name.contains("std::") => Some(name.into()),
        _ => None,
    })
}
