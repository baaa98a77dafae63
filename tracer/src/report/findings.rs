//! Words for each kind of finding.

use std::time::{Duration, UNIX_EPOCH};

use super::json::{self, Culprit, Why};
use super::names::{capital, named, named_communicator, numbers, subject};
use super::{below, hangs, lateness, places};
use crate::analysis::Evidence;
use crate::analysis::facts::rank::{Failure, Message};
use crate::analysis::job::Rank;
use crate::analysis::rules::Finding;
use crate::analysis::rules::error::Error;
use crate::analysis::rules::exit::Exit;
use crate::analysis::rules::hang::Stall;
use crate::analysis::rules::host_bound::HostBound;
use crate::analysis::rules::mismatch::{Detail, Field, Mismatch, Side, Value};
use crate::analysis::rules::queue_stall::{self, QueueStall};
use crate::analysis::rules::slowdown::{Change, Slowdown};
use crate::text::units::show_nanos;
use crate::timeline::snapshot::StepCounter;
use crate::timeline::{ExitStatus, Fault, Metadata, UnixNanos};

pub fn word(evidence: &Evidence, finding: &Finding) -> json::Finding {
    let meta = evidence.meta;
    let plain = json::Finding::new(finding.kind(), finding.cause(evidence));
    let mut worded = match finding {
        Finding::Hang(it) => hangs::word(evidence, it, plain),
        Finding::Mismatch(it) => mismatch(evidence, it, plain),
        Finding::Straggler(it) => lateness::straggler(evidence, it, plain),
        Finding::Stall(it) => lateness::stall(meta, it, plain),
        Finding::Jitter(it) => lateness::jitter(meta, it, plain),
        Finding::Drag(it) => below::drag(evidence, it, plain),
        Finding::Slowdown(it) => json::Finding { summary: slowdown(it), since: slowdown_since(it), ..plain },
        Finding::HostBound(it) => host_bound(meta, it, plain),
        Finding::QueueStall(it) => queue_stall(meta, it, plain),
        Finding::Error(it) => error(meta, it, plain),
        Finding::Exit(it) => exit(meta, it, plain),
    };
    let group = worded.communicator.as_ref().and_then(|name| meta.process_group(name));
    worded.process_group = group.map(|group| group.description.clone());
    if let Some(stalled) = worded.stalled_seconds.filter(|_| worded.since.is_none()) {
        let end = evidence.job.ranks().filter_map(|rank| evidence.stance(rank).until).max();
        worded.since = end.map(|end| show_time(end.minus((stalled * 1e9) as u64)));
        worded.may_be_older = true;
    }
    if let Some(StepCounter { value, variable, function }) = evidence.step_of(finding) {
        worded.summary += &format!(" This is step {value}, by the variable `{variable}` in {function}.");
        worded.step = Some(*value);
        worded.step_variable = Some(format!("{variable} in {function}"));
    }
    worded.absent_ranks.clone_from(&evidence.job.absent.numbers);
    worded
}

pub fn culprits<'a>(
    meta: &Metadata,
    ranks: impl IntoIterator<Item = &'a Rank>,
    place: impl Fn(Rank) -> Option<String>,
) -> Vec<Culprit> {
    explained_culprits(meta, ranks, |rank| Why { place: place(rank), ..Why::default() })
}

pub fn culprit(meta: &Metadata, rank: Rank, why: Why) -> Culprit {
    let process = &meta[rank.process];
    Culprit {
        rank: rank.number,
        role: process.role.clone(),
        world: process.world.clone(),
        host: meta[process.host].name.clone(),
        pid: process.pid,
        why,
    }
}

pub fn explained_culprits<'a>(
    meta: &Metadata,
    ranks: impl IntoIterator<Item = &'a Rank>,
    why: impl Fn(Rank) -> Why,
) -> Vec<Culprit> {
    let mut culprits: Vec<_> = ranks.into_iter().map(|&rank| culprit(meta, rank, why(rank))).collect();
    culprits.sort_by_key(|culprit| (culprit.rank, culprit.pid));
    culprits
}

/// Rounded down to a tenth, since it is a lower bound.
pub fn seconds(nanos: u64) -> f64 {
    (nanos / 100_000_000) as f64 / 10.0
}

pub fn show_time(time: UnixNanos) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(time.0.max(0) as u64)).to_string()
}

pub fn with_stall(stall: &Stall, finding: json::Finding) -> json::Finding {
    json::Finding { waiting_ranks: numbers(&stall.waiting), stalled_seconds: Some(seconds(stall.nanos)), ..finding }
}

pub fn field_name(field: Field) -> &'static str {
    match field {
        Field::Kind => "kind",
        Field::Order => "order",
        Field::Count => "count",
        Field::Dtype => "dtype",
        Field::Operation => "operation",
        Field::Root => "root",
        Field::Unmatched => "unmatched",
    }
}

fn show_value(value: &Value) -> String {
    match value {
        Value::Name(name) => name.clone(),
        Value::Number(number) => number.to_string(),
        Value::After(kind, seq) => format!("after {} #{seq}", kind.name()),
    }
}

fn show_side(meta: &Metadata, Side { value, ranks, issuer }: &Side) -> String {
    let issuer = issuer.as_ref().map(|line| format!(" ({line})")).unwrap_or_default();
    format!("{} on {}{issuer}", show_value(value), named(meta, ranks))
}

fn show_message(message: &Message) -> String {
    format!("{} {}", message.elements.unwrap_or(0), message.dtype.as_deref().unwrap_or("elements"))
}

fn mismatch(evidence: &Evidence, mismatch: &Mismatch, finding: json::Finding) -> json::Finding {
    const MAX_SIDES: usize = 4;
    let meta = evidence.meta;
    let field = field_name(mismatch.field);
    let on = named_communicator(meta, &mismatch.communicator);
    let name = |rank: &Rank| named(meta, &[*rank]);
    let summary = match &mismatch.detail {
        Detail::Collective { kind, seq, sides } => {
            let sides: Vec<_> = sides.iter().take(MAX_SIDES).map(|side| show_side(meta, side)).collect();
            format!("The {field} of {} #{seq} on {on} differs: {}.", kind.name(), sides.join(", "))
        }
        Detail::Message { sender, receiver, sent, received } => format!(
            "On {on}, {} sends {} where {} receives {}.",
            name(sender),
            show_message(sent),
            name(receiver),
            show_message(received)
        ),
        Detail::Counts { sender, receiver, sends, receives } => {
            format!(
                "On {on}, {} made {sends} sends to {}, which made {receives} receives.",
                name(sender),
                name(receiver)
            )
        }
    };
    let (collective, seq) = match mismatch.detail {
        Detail::Collective { kind, seq, .. } => (kind.name(), Some(seq)),
        _ => ("send", None),
    };
    let finding = json::Finding {
        summary,
        // Where it is now says something only if the job has stopped on the difference.
        culprits: culprits(meta, &mismatch.culprits, |rank| {
            mismatch.stall.as_ref().and_then(|_| places::place(evidence, rank))
        }),
        communicator: Some(mismatch.communicator.clone()),
        collective: Some(collective.into()),
        seq,
        field: Some(field),
        ..finding
    };
    match &mismatch.stall {
        Some(stall) => with_stall(stall, finding),
        None => finding,
    }
}

pub fn show_change(Change { old, new }: Change) -> String {
    format!("from {} to {} ({:.1} times)", show_nanos(old), show_nanos(new), new / old)
}

pub fn slowdown_since(slowdown: &Slowdown) -> Option<String> {
    match *slowdown {
        Slowdown::Since { time, .. } => Some(show_time(time)),
        Slowdown::AgainstBaseline(_) => None,
    }
}

pub fn slowdown(slowdown: &Slowdown) -> String {
    match *slowdown {
        Slowdown::Since { change, time, into } => {
            format!(
                "Steps slowed {} at {}, {} in, and stayed so.",
                show_change(change),
                show_time(time),
                show_nanos(into as f64)
            )
        }
        Slowdown::AgainstBaseline(change) => {
            format!("Against the baseline, steps have slowed {}.", show_change(change))
        }
    }
}

fn host_bound(meta: &Metadata, HostBound { ranks, queue, share }: &HostBound, finding: json::Finding) -> json::Finding {
    let mut causes: Vec<_> = queue.causes.iter().collect();
    causes.sort_by_key(|(_, nanos)| std::cmp::Reverse(**nanos));
    let causes = causes.iter().take(3).map(|(name, nanos)| format!("{name} ({})", show_nanos(**nanos as f64)));
    let summary = format!(
        "{}: the task queue was empty {:.0}% of the time, so the host sets the pace. Most of that came before {}; the \
         longest gap was {}, before {}.",
        capital(named(meta, ranks)),
        share * 100.0,
        causes.collect::<Vec<_>>().join(", "),
        show_nanos(queue.longest_gap.nanos as f64),
        queue.longest_gap.ended_by,
    );
    json::Finding { summary, culprits: culprits(meta, ranks, |_| None), ..finding }
}

fn show_queue(stall: &queue_stall::Stall) -> String {
    let Some(queue) = &stall.queue else { return "and an enqueue is blocked".into() };
    let full = if queue.capacity == queue.depth.checked_add(1) { " (full, so enqueues block)" } else { "" };
    let oldest = queue.oldest_task.as_deref().unwrap_or("unnamed");
    let number = queue.oldest_number.map(|number| format!(" #{number}")).unwrap_or_default();
    format!("with a depth of {}{full}, behind the oldest task, {oldest}{number}", queue.depth)
}

fn queue_stall(meta: &Metadata, QueueStall(stalls): &QueueStall, finding: json::Finding) -> json::Finding {
    let longest = stalls.values().max_by_key(|stall| stall.nanos).expect("there is at least one");
    let summary = format!(
        "{}: the task queue stood still for at least {}, {}.",
        capital(named(meta, stalls.keys())),
        show_nanos(longest.nanos as f64),
        show_queue(longest)
    );
    let culprits = culprits(meta, stalls.keys(), |rank| Some(show_queue(&stalls[&rank])));
    json::Finding { summary, culprits, stalled_seconds: Some(seconds(longest.nanos)), ..finding }
}

fn error(meta: &Metadata, Error { failure, ranks }: &Error, finding: json::Finding) -> json::Finding {
    let Failure { function, code, fault, meaning, is_asynchronous, count } = failure;
    let verb = if *is_asynchronous { "has" } else { "returned" };
    let meaning = meaning.as_ref().map(|meaning| format!(" ({meaning})")).unwrap_or_default();
    let times = if *count == 1 || *is_asynchronous { String::new() } else { format!(", {count} times") };
    let error = if *is_asynchronous { "the error " } else { "" };
    let summary = format!("{function} {verb} {error}{code}{meaning} on {}{times}.", named(meta, ranks));
    let reporters = culprits(meta, ranks, |_| Some(format!("in {function}")));
    match fault {
        Fault::Own => json::Finding { summary, culprits: reporters, ..finding },
        Fault::Peer => {
            let role = subject(meta, ranks, "is a witness", "are witnesses");
            let summary = format!("{summary} {}: the fault may lie in a peer or the network.", capital(role));
            json::Finding { summary, witnesses: reporters, ..finding }
        }
    }
}

pub fn show_status(status: Option<ExitStatus>) -> String {
    match status {
        Some(ExitStatus::Code(code)) => format!("exited with status {code}"),
        Some(ExitStatus::Signal(signal)) => match signal_hook::low_level::signal_name(signal) {
            Some(name) => format!("died of {name} (signal {signal})"),
            None => format!("died of signal {signal}"),
        },
        None => "ended".into(),
    }
}

fn exit(meta: &Metadata, Exit { first, status, time, followed, left }: &Exit, finding: json::Finding) -> json::Finding {
    let mut summary =
        format!("{} went first, and {} at {}.", capital(named(meta, first)), show_status(*status), show_time(*time));
    if !followed.is_empty() {
        summary += &format!(" {} ended after that.", capital(named(meta, followed)));
    }
    if !left.is_empty() {
        summary += &format!(" {} still there.", capital(subject(meta, left, "is", "are")));
    }
    let culprits = culprits(meta, first, |_| Some(show_status(*status)));
    json::Finding {
        summary,
        culprits,
        waiting_ranks: numbers(followed.iter().chain(left)),
        since: Some(show_time(*time)),
        ..finding
    }
}
