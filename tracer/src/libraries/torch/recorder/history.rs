//! What the recorder's entries mean: which are collectives, which belong to a batch, and how far each has got.

use foldhash::HashMap;

use super::{Contents, Entry};
use crate::libraries::torch::backends::Class;
use crate::text::units::show_runs;
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::history::{CallState, History, LastNumbers, Operation, PastCall};
use crate::timeline::{Series, Standing};

/// The first of these that a name holds gives its kind, once its underscores are gone.
const KINDS: [(&str, CollectiveKind); 11] = [
    ("barrier", Barrier),
    ("allreduce", AllReduce),
    ("allgather", AllGather),
    ("reducescatter", ReduceScatter),
    ("alltoall", AllToAll),
    ("broadcast", Broadcast),
    ("reduce", Reduce),
    ("gather", Gather),
    ("scatter", Scatter),
    ("send", Send),
    ("recv", Recv),
];

/// Gives a member of a group its past calls, and the counts that follow from them.
pub fn add_history(standing: &mut Standing, class: &Class, contents: &Contents) {
    let Some(group) = &standing.process_group else { return };
    let entries = contents.entries_of(&group.name);
    let status = entries.first().and_then(|entry| contents.statuses.get(&entry.group_id));
    let members = contents.members.get(&group.name).filter(|ranks| ranks.len() == standing.size as usize);
    let mut history = History {
        members: members.map(|ranks| show_runs(ranks)),
        status: status.copied().unwrap_or_default(),
        // A reset starts the ids again, and leaves the counts.
        is_whole: contents.is_whole()
            && entries.first().is_none_or(|it| it.collective_seq.saturating_add(it.transfer_seq) <= 1),
        ..History::default()
    };
    add_calls(&mut history, class, &entries);
    if has_drifting_counts(&entries) {
        standing.series.clear();
        for call in &mut history.calls {
            call.seq = None;
        }
    } else if let Some(last) = entries.last()
        && standing.series.is_empty()
    {
        standing.series.push(Series::enqueued(None, class.next_seq(last.collective_seq)));
    } else if standing.series.is_empty() && history.is_whole && !contents.entries.is_empty() {
        standing.series.push(Series::enqueued(None, class.next_seq(0)));
    }
    for series in standing.series.iter_mut().filter(|series| history.counts_like(series.enqueued)) {
        add_progress(series, &history);
    }
    standing.history = Some(history);
}

fn operation(entry: &Entry) -> Operation {
    let (_, title) = entry.name.split_once(':').unwrap_or_default();
    let plain = title.to_lowercase().replace('_', "");
    let kind = KINDS.iter().find(|(word, _)| plain.contains(word)).map(|(_, kind)| *kind);
    let peer = title.split_once("->").or_else(|| title.split_once("<-")).and_then(|(_, peer)| peer.parse().ok());
    Operation {
        name: entry.name.clone(),
        collective: kind.map_or("", CollectiveKind::name).into(),
        peer,
        inputs: entry.inputs.clone(),
        outputs: entry.outputs.clone(),
        issuer: entry.issuer.clone(),
    }
}

/// Some releases count a batch of transfers as a collective too, on the ranks that take part in it.
fn has_drifting_counts(entries: &[&Entry]) -> bool {
    entries.windows(2).any(|pair| pair[1].is_transfer() && pair[1].collective_seq > pair[0].collective_seq)
}

fn add_calls(history: &mut History, class: &Class, entries: &[&Entry]) {
    let transfers = entries.last().map_or(0, |last| last.transfer_seq);
    let mut operations = HashMap::default();
    for (index, &entry) in entries.iter().enumerate() {
        let ends_batch = entry.name.ends_with(":coalesced")
            && entries[..index].last().is_none_or(|it| it.is_transfer() && it.operation_id == entry.operation_id);
        let is_collective = !ends_batch && !entry.is_transfer();
        let state = state(entry, class, history.status, is_collective, transfers);
        if ends_batch {
            // PyTorch follows the batch, and not its calls.
            for call in history.calls.iter_mut().rev().take_while(|it| it.transfer_seq == Some(entry.transfer_seq)) {
                *call = PastCall { is_batched: true, completed: entry.completed, state, ..*call };
            }
            continue;
        }
        let operation = *operations.entry(operation(entry)).or_insert_with_key(|operation| {
            history.operations.push(operation.clone());
            history.operations.len() - 1
        });
        let may_be_batched = |entry: &Entry| entry.is_transfer() && !entry.is_retired && !entry.is_lone_transfer;
        let may_join_batch =
            class.is_hooked() && may_be_batched(entry) && entries[..index].last().is_some_and(|it| may_be_batched(it));
        history.calls.push(PastCall {
            number: entry.id,
            operation,
            seq: if is_collective { class.next_seq(entry.collective_seq).checked_sub(1) } else { None },
            transfer_seq: if is_collective { None } else { Some(entry.transfer_seq) },
            is_batched: false,
            may_join_batch,
            created: entry.created,
            completed: entry.completed,
            state,
        });
    }
    if class.library.runs_on_device {
        mark_captured(&mut history.calls);
    }
}

/// `transfers` is how many the group has made, since a number in the status may be one of theirs.
fn state(entry: &Entry, class: &Class, status: LastNumbers, is_collective: bool, transfers: u64) -> CallState {
    let number = if is_collective { entry.collective_seq } else { entry.transfer_seq };
    // On a device, one that is retired and was not seen to end has failed or timed out.
    if entry.completed.is_some() || entry.is_retired && !class.library.runs_on_device {
        return CallState::Completed;
    }
    match status.started {
        _ if entry.has_started => CallState::Started,
        // With blocking waits there is no watchdog, and nothing is followed.
        _ if status.enqueued.is_none() => CallState::Untracked,
        Some(started) if started < number => CallState::NotStarted,
        Some(_) if is_collective && transfers < number => CallState::Started,
        _ => CallState::Enqueued,
    }
}

/// A device keeps a group's calls in order, so one that a later call of its sort has overtaken never ran.
fn mark_captured(calls: &mut [PastCall]) {
    let mut has_collective_ended = false;
    let mut ended_operations = foldhash::HashSet::default();
    for call in calls.iter_mut().rev() {
        if call.state == CallState::Completed {
            has_collective_ended |= call.seq.is_some();
            ended_operations.insert(call.operation);
        } else if call.seq.is_some() && has_collective_ended || ended_operations.contains(&call.operation) {
            call.state = CallState::Untracked;
        }
    }
}

fn add_progress(series: &mut Series, history: &History) {
    let last_with = |states: &[CallState]| {
        let mut calls = history.calls.iter().rev().filter(|call| states.contains(&call.state));
        calls.find_map(|call| call.seq?.checked_add(1))
    };
    series.completed = last_with(&[CallState::Completed]);
    if history.status.started.is_some() {
        series.started = last_with(&[CallState::Started, CallState::Completed]);
    }
}
