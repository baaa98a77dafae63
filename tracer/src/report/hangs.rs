//! Words for each shape of a hang.

use super::findings::{explained_culprits, field_name, with_stall};
use super::json::Why;
use super::names::{absent, capital, named, named_communicator, subject};
use super::places::{place, why_still};
use super::{below, history, json};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::rules::Kind;
use crate::analysis::rules::below::Place;
use crate::analysis::rules::deadlock::Deadlock;
use crate::analysis::rules::hang::{Awaited, CountsAre, Hang, Shape};
use crate::analysis::rules::mismatch::Field;
use crate::analysis::waiting::Blocked;
use crate::text::units::show_nanos;
use crate::timeline::{CollectiveKind, Metadata};

const MAX_CALLS: usize = 8;

pub fn word(evidence: &Evidence, hang: &Hang, finding: json::Finding) -> json::Finding {
    let Awaited { collective, seq, communicator } = &hang.awaited;
    let mut summary = capital(summary(evidence, hang));
    let below = if let Shape::Below(place) = &hang.shape { Some(place) } else { None };
    if let Some(&first) = hang.culprits.first().filter(|_| below.is_none())
        && let Some(place) = place(evidence, first)
    {
        summary += &format!(" {}: {place}.", capital(named(evidence.meta, &[first])));
    }
    if !matches!(hang.shape, Shape::NotEntered | Shape::NotStarted | Shape::Below(_) | Shape::Deadlock(_))
        && let Some(stuck) = history::stuck_calls(evidence, &hang.stall.waiting)
    {
        summary += &format!(" {stuck}");
    }
    let field = match &hang.shape {
        Shape::Deadlock(Deadlock::Calls(calls)) if calls.iter().all(|call| call.peer.is_some()) => {
            Some(Field::Unmatched)
        }
        Shape::Deadlock(Deadlock::Different(_)) => Some(Field::Kind),
        Shape::Deadlock(_) => Some(Field::Order),
        _ => None,
    };
    let finding = json::Finding {
        summary,
        culprits: explained_culprits(evidence.meta, &hang.culprits, |rank| match (below, &hang.shape) {
            (Some(place), _) => Why { place: Some(below::fault(place).into()), ..Why::default() },
            (_, Shape::NotStarted) => Why { place: place(evidence, rank), ..Why::default() },
            _ => why_still(evidence, rank),
        }),
        links: if let Some(Place::Links(links)) = below { links.iter().map(below::link).collect() } else { Vec::new() },
        collective: collective.clone(),
        seq: *seq,
        communicator: communicator.clone(),
        field: field.map(field_name),
        ..finding
    };
    with_stall(&hang.stall, finding)
}

fn summary(evidence: &Evidence, Hang { shape, culprits, stall, awaited }: &Hang) -> String {
    let Evidence { meta, job, .. } = evidence;
    let time = show_nanos(stall.nanos as f64);
    let waited = |ranks: &Ranks| format!("{} waited for at least {time}", subject(meta, ranks, "has", "have"));
    // The place of a rank in a dump is its stuck call, which the summary ends with.
    let has_threads = |rank: &&Rank| !evidence.situation.look(rank.process).is_some_and(|look| look.is_dump);
    let waited_in = |ranks: &Ranks| match ranks.first().filter(has_threads).and_then(|&rank| place(evidence, rank)) {
        Some(place) => format!("{} ({place})", waited(ranks)),
        None => waited(ranks),
    };
    let culprits_have = subject(meta, culprits, "has", "have");
    let what = show_awaited(meta, awaited);
    match shape {
        Shape::NotEntered => format!("{culprits_have} not entered {what}; {}.", waited(&stall.waiting)),
        Shape::NotStarted => format!(
            "{culprits_have} enqueued {what}, and {} not started it; {}.",
            if culprits.len() == 1 { "its device has" } else { "their devices have" },
            waited(&stall.waiting)
        ),
        Shape::Below(place) => {
            let what = if awaited.collective.is_some() { what } else { format!("a collective {what}") };
            let waiting = if stall.waiting.is_empty() { culprits } else { &stall.waiting };
            format!("{}; {}.", below::blockage(evidence, place, culprits, &what), waited(waiting))
        }
        Shape::Elsewhere => {
            format!("{}, while {} elsewhere.", waited_in(&stall.waiting), subject(meta, culprits, "is", "are"))
        }
        Shape::InSetup(ranks) => {
            let missing = if !culprits.is_empty() {
                format!("{culprits_have} not come")
            } else if job.absent.count > 0 {
                format!("the evidence lacks {}, which may never have come", absent(&job.absent))
            } else if *ranks == stall.waiting {
                "nothing shows whom for".into()
            } else {
                format!("{} for something else", subject(meta, &(&stall.waiting - ranks), "waits", "wait"))
            };
            format!("{} in setup, and {missing}.", waited_in(ranks))
        }
        Shape::InKernel => format!("{culprits_have} been stuck in the kernel for at least {time}."),
        Shape::InTeardown => format!("{culprits_have} been in teardown for at least {time}."),
        Shape::Stopped => format!(
            "{} been stopped or frozen for at least {time}.",
            subject(meta, &(culprits | &stall.waiting), "has", "have")
        ),
        Shape::Deadlock(deadlock) => format!("{}, {}.", waited(&stall.waiting), show_deadlock(meta, deadlock, &what)),
        Shape::Unclear(ranks) => format!(
            "{}. {} behind, but may be waiting too.",
            waited_in(&stall.waiting),
            capital(subject(meta, ranks, "seems", "seem"))
        ),
        Shape::AmongAbsent => format!(
            "{}. No recorded rank holds the others up; the cause may be in {}, which the evidence lacks.",
            waited_in(&stall.waiting),
            absent(&job.absent)
        ),
        Shape::AllWait { counts, were_calls_seen, uncovered } => {
            let counts = match counts {
                CountsAre::Level => "and no rank is behind",
                CountsAre::Uneven => "and those that have enqueued less wait too",
                CountsAre::Unknown => "and their counts are not known",
            };
            let advice = match were_calls_seen {
                _ if evidence.lack_for(Kind::Mismatch).is_some() => {
                    "Their calls could not be read, so nothing tells calls that differ from a dead device or link."
                }
                true => "Look at the devices and the network.",
                false => {
                    "The cause is in the devices and the network, or in calls that differ and could not be compared."
                }
            };
            let uncovered = uncovered.map(|it| format!(" {}", below::uncovered(it))).unwrap_or_default();
            format!("{}, {counts}. {advice}{uncovered}", waited_in(&stall.waiting))
        }
    }
}

fn show_awaited(meta: &Metadata, Awaited { collective, seq, communicator }: &Awaited) -> String {
    let on = communicator.as_ref().map(|name| format!("on {}", named_communicator(meta, name)));
    let name = collective.clone().or(seq.map(|_| "collective".into()));
    let parts: Vec<_> = [name, seq.map(|seq| format!("#{seq}")), on].into_iter().flatten().collect();
    parts.join(" ")
}

fn show_deadlock(meta: &Metadata, deadlock: &Deadlock, what: &str) -> String {
    match deadlock {
        Deadlock::Crossed => format!(
            "each for a collective that another has not entered, such as {what}: they call different collectives, or in \
             different orders"
        ),
        Deadlock::Calls(calls) => {
            let calls: Vec<_> = calls.iter().take(MAX_CALLS).map(|call| show_call(meta, call)).collect();
            format!("for each other: {}", calls.join(", "))
        }
        Deadlock::Different(sides) => {
            let sides: Vec<_> =
                sides.iter().map(|(kind, ranks)| format!("{} in {}", named(meta, ranks), kind.name())).collect();
            format!("in different collectives: {}", sides.join(", "))
        }
    }
}

fn show_call(meta: &Metadata, Blocked { rank, kind, peer, communicator }: &Blocked) -> String {
    let direction = if *kind == CollectiveKind::Send { "to" } else { "from" };
    let whom = match (peer, communicator) {
        (Some(peer), _) => format!(" {direction} {}", named(meta, &[*peer])),
        (None, Some(name)) => format!(" on {}", named_communicator(meta, name)),
        (None, None) => String::new(),
    };
    format!("{} in {}{whom}", named(meta, &[*rank]), kind.name())
}
