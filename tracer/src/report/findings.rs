//! Words for each kind of finding.

use std::time::{Duration, UNIX_EPOCH};

use super::json::{self, Culprit};
use super::names::{capital, named, named_communicator, ranks};
use super::places::place;
use crate::analysis::Analysis;
use crate::analysis::facts::rank::{Failure, Message};
use crate::analysis::rules::error::Error;
use crate::analysis::rules::hang::{Hang, Shape, Stall};
use crate::analysis::rules::host_bound::HostBound;
use crate::analysis::rules::mismatch::{Detail, Field, Mismatch, Value};
use crate::analysis::rules::queue_stall::{self, QueueStall};
use crate::analysis::rules::slowdown::{Change, Slowdown};
use crate::analysis::rules::straggler::{Excess, StepPart, Straggler};
use crate::analysis::rules::{Finding, Kind, Processes};
use crate::text::units::show_nanos;
use crate::timeline::{Fault, Metadata, ProcessId};

pub fn word(analysis: &Analysis, finding: &Finding) -> json::Finding {
    let meta = analysis.meta;
    let mut worded = match finding {
        Finding::Hang(it) => hang(analysis, it, finding.kind()),
        Finding::Mismatch(it) => mismatch(meta, it),
        Finding::Straggler(it) => straggler(meta, it),
        Finding::Slowdown(it) => json::Finding::new(Kind::Slowdown, slowdown(it)),
        Finding::HostBound(it) => host_bound(meta, it),
        Finding::QueueStall(it) => queue_stall(meta, it),
        Finding::Error(it) => error(meta, it),
    };
    let group = worded.communicator.as_ref().and_then(|name| meta.process_group(name));
    worded.process_group = group.map(|group| group.description.clone());
    worded
}

fn culprits<'a>(
    meta: &Metadata,
    processes: impl IntoIterator<Item = &'a ProcessId>,
    place: impl Fn(ProcessId) -> Option<String>,
) -> Vec<Culprit> {
    let culprit = |&id: &ProcessId| Culprit {
        rank: meta[id].rank,
        host: meta[meta[id].host].name.clone(),
        pid: meta[id].pid,
        place: place(id),
    };
    let mut culprits: Vec<_> = processes.into_iter().map(culprit).collect();
    culprits.sort_by_key(|culprit| (culprit.rank, culprit.pid));
    culprits
}

/// Rounded down to a tenth, since it is a lower bound.
fn seconds(nanos: u64) -> f64 {
    (nanos / 100_000_000) as f64 / 10.0
}

fn with_stall(meta: &Metadata, stall: &Stall, finding: json::Finding) -> json::Finding {
    json::Finding { waiting_ranks: ranks(meta, &stall.waiting), stalled_seconds: Some(seconds(stall.nanos)), ..finding }
}

/// As `rank 3 has` or `ranks 0-2 have`.
fn subject(meta: &Metadata, processes: &Processes, one: &str, many: &str) -> String {
    format!("{} {}", named(meta, processes), if processes.len() == 1 { one } else { many })
}

fn hang(analysis: &Analysis, hang: &Hang, kind: Kind) -> json::Finding {
    let meta = analysis.meta;
    let Hang { shape, culprits: roots, stall, collective, seq, communicator } = hang;
    let time = show_nanos(stall.nanos as f64);
    let waited = format!("{} waited for at least {time}", subject(meta, &stall.waiting, "has", "have"));
    let waits_in = stall.waiting.first().and_then(|&id| place(analysis, id)).unwrap_or_default();
    let roots_have = subject(meta, roots, "has", "have");
    let on = communicator.as_ref().map(|name| format!("on {}", named_communicator(meta, name)));
    let what: Vec<_> = [collective.clone(), seq.map(|seq| format!("#{seq}")), on].into_iter().flatten().collect();
    let what = what.join(" ");
    let mut summary = match shape {
        Shape::Crossed => format!(
            "{waited}, each for a collective that another has not entered, such as {what}: they call different \
             collectives, or in different orders."
        ),
        Shape::UnmatchedTransfers => format!("{waited}, each in a send or receive that its peer has not matched."),
        Shape::AmongUnrecorded(missing) => format!(
            "{waited} ({waits_in}). No recorded rank is behind; the cause may be among the {missing} that were not recorded."
        ),
        Shape::NoneBehind => {
            format!("{waited} ({waits_in}), and no rank is behind. Look at the devices and the network.")
        }
        Shape::NotEntered => format!("{roots_have} not entered {what}; {waited}."),
        Shape::InKernel => format!("{roots_have} been stuck in the kernel for at least {time}."),
        Shape::InTeardown => format!("{roots_have} been in teardown for at least {time}."),
        Shape::Elsewhere => format!("{waited} ({waits_in}), while {} elsewhere.", subject(meta, roots, "is", "are")),
    };
    if let Some(&first) = roots.first().filter(|_| *shape != Shape::Crossed)
        && let Some(place) = place(analysis, first)
    {
        summary += &format!(" {}: {place}.", capital(named(meta, &[first])));
    }
    let field = match shape {
        Shape::Crossed => Some(Field::Order),
        Shape::UnmatchedTransfers => Some(Field::Unmatched),
        _ => None,
    };
    let finding = json::Finding {
        culprits: culprits(meta, roots, |id| place(analysis, id)),
        collective: collective.clone(),
        seq: *seq,
        communicator: communicator.clone(),
        field: field.map(field_name),
        ..json::Finding::new(kind, capital(summary))
    };
    with_stall(meta, stall, finding)
}

fn field_name(field: Field) -> &'static str {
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

fn show_message(message: &Message) -> String {
    format!("{} {}", message.elements.unwrap_or(0), message.dtype.as_deref().unwrap_or("elements"))
}

fn mismatch(meta: &Metadata, mismatch: &Mismatch) -> json::Finding {
    const MAX_SIDES: usize = 4;
    let field = field_name(mismatch.field);
    let on = named_communicator(meta, &mismatch.communicator);
    let name = |process: &ProcessId| named(meta, &[*process]);
    let summary = match &mismatch.detail {
        Detail::Collective { kind, seq, sides } => {
            let sides = sides.iter().take(MAX_SIDES);
            let sides: Vec<_> =
                sides.map(|it| format!("{} on {}", show_value(&it.value), named(meta, &it.processes))).collect();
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
        culprits: culprits(meta, &mismatch.culprits, |_| None),
        communicator: Some(mismatch.communicator.clone()),
        collective: Some(collective.into()),
        seq,
        field: Some(field),
        ..json::Finding::new(Kind::Mismatch, summary)
    };
    match &mismatch.stall {
        Some(stall) => with_stall(meta, stall, finding),
        None => finding,
    }
}

fn show_excess(Excess { part, nanos }: Excess) -> String {
    let part = match part {
        StepPart::Data => "waiting for data",
        StepPart::Forward => "in the forward pass",
        StepPart::Optimizer => "in the optimizer",
        StepPart::Unmarked => "outside the marked phases",
    };
    format!("{} more a step {part}", show_nanos(nanos))
}

fn straggler(meta: &Metadata, straggler: &Straggler) -> json::Finding {
    let Straggler { lateness, clock_uncertainty, .. } = straggler;
    let communicator = meta[straggler.member].communicator.clone();
    let group = communicator.as_ref().and_then(|name| meta.process_group(name));
    let mut summary = format!(
        "{} came late to {} of {} collectives{}, by {} on average{}, which cost the others {:.0}% of their time.",
        capital(named(meta, straggler.culprits.keys())),
        lateness.late,
        lateness.meetings,
        group.map(|group| format!(" of group {}", group.title())).unwrap_or_default(),
        show_nanos((lateness.late_nanos / lateness.late) as f64),
        clock_uncertainty.map(|it| format!(" (clocks agree within {})", show_nanos(it as f64))).unwrap_or_default(),
        straggler.share * 100.0,
    );
    if let Some(it) = &straggler.slowdown {
        summary += &format!(" {}", slowdown(it));
    }
    json::Finding {
        waiting_ranks: ranks(meta, &straggler.waiting),
        culprits: culprits(meta, straggler.culprits.keys(), |id| straggler.culprits[&id].map(show_excess)),
        communicator,
        clock_uncertainty_ms: clock_uncertainty.map(|nanos| nanos as f64 / 1e6),
        ..json::Finding::new(Kind::Straggler, summary)
    }
}

pub fn show_change(Change { old, new }: Change) -> String {
    format!("from {} to {} ({:.1} times)", show_nanos(old), show_nanos(new), new / old)
}

fn slowdown(slowdown: &Slowdown) -> String {
    match *slowdown {
        Slowdown::Since { change, time, into } => {
            let when = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(time.0.max(0) as u64));
            format!("Steps slowed {} at {when}, {} in, and stayed so.", show_change(change), show_nanos(into as f64))
        }
        Slowdown::AgainstBaseline(change) => {
            format!("Against the baseline, steps have slowed {}.", show_change(change))
        }
    }
}

fn host_bound(meta: &Metadata, HostBound { processes, queue, share }: &HostBound) -> json::Finding {
    let mut causes: Vec<_> = queue.causes.iter().collect();
    causes.sort_by_key(|(_, nanos)| std::cmp::Reverse(**nanos));
    let causes = causes.iter().take(3).map(|(name, nanos)| format!("{name} ({})", show_nanos(**nanos as f64)));
    let summary = format!(
        "{}: the task queue was empty {:.0}% of the time, so the host sets the pace. Most of that came before {}; the \
         longest gap was {}, before {}.",
        capital(named(meta, processes)),
        share * 100.0,
        causes.collect::<Vec<_>>().join(", "),
        show_nanos(queue.longest_gap.nanos as f64),
        queue.longest_gap.ended_by,
    );
    json::Finding { culprits: culprits(meta, processes, |_| None), ..json::Finding::new(Kind::HostBound, summary) }
}

fn show_queue(stall: &queue_stall::Stall) -> String {
    let Some(queue) = &stall.queue else { return "and an enqueue is blocked".into() };
    let full = if queue.capacity == queue.depth.checked_add(1) { " (full, so enqueues block)" } else { "" };
    let oldest = queue.oldest_task.as_deref().unwrap_or("unnamed");
    let number = queue.oldest_number.map(|number| format!(" #{number}")).unwrap_or_default();
    format!("with a depth of {}{full}, behind the oldest task, {oldest}{number}", queue.depth)
}

fn queue_stall(meta: &Metadata, QueueStall(stalls): &QueueStall) -> json::Finding {
    let longest = stalls.values().max_by_key(|stall| stall.nanos).expect("there is at least one");
    let summary = format!(
        "{}: the task queue stood still for at least {}, {}.",
        capital(named(meta, stalls.keys())),
        show_nanos(longest.nanos as f64),
        show_queue(longest)
    );
    json::Finding {
        culprits: culprits(meta, stalls.keys(), |id| Some(show_queue(&stalls[&id]))),
        stalled_seconds: Some(seconds(longest.nanos)),
        ..json::Finding::new(Kind::QueueStall, summary)
    }
}

fn error(meta: &Metadata, Error { failure, processes }: &Error) -> json::Finding {
    let Failure { function, code, fault, meaning, count } = failure;
    let meaning = meaning.as_ref().map(|meaning| format!(" ({meaning})")).unwrap_or_default();
    let times = if *count == 1 { String::new() } else { format!(", {count} times") };
    let summary = format!("{function} returned {code}{meaning} on {}{times}.", named(meta, processes));
    let blamed = processes.iter().filter(|_| *fault == Fault::Own);
    json::Finding {
        culprits: culprits(meta, blamed, |_| Some(format!("in {function}"))),
        ..json::Finding::new(Kind::Error, summary)
    }
}
