//! `mismatch`: the members of a collective, or the two ends of a transfer, pass different things.

use std::collections::{BTreeMap, BTreeSet};

use super::Processes;
use super::hang::Stall;
use crate::analysis::facts::channels::{Channel, channels};
use crate::analysis::facts::meetings::Disagreement;
use crate::analysis::facts::rank::Message;
use crate::analysis::facts::{Facts, Signature};
use crate::analysis::situation::{Posture, Situation};
use crate::timeline::{CollectiveKind, MemberId, Metadata, ProcessId};

/// A job that made no call for this long after the probes came had no transfer half done.
const QUIET_NANOS: u64 = 50_000_000;
/// Otherwise, the two ends of a channel may be this many messages apart.
const MAX_LEAD: usize = 32;
/// A transfer is unmatched once its peer has been silent for this long.
const UNMATCHED_NANOS: u64 = 800_000_000;

#[derive(Debug)]
pub struct Mismatch {
    pub field: Field,
    pub communicator: String,
    pub detail: Detail,
    /// Empty where there is no majority.
    pub culprits: Processes,
    /// The job has hung on it.
    pub stall: Option<Stall>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Kind,
    Order,
    Count,
    Dtype,
    Operation,
    Root,
    Unmatched,
}

#[derive(Debug)]
pub enum Detail {
    /// The largest side comes first, and `kind` is what that one called.
    Collective {
        kind: CollectiveKind,
        seq: u64,
        sides: Vec<Side>,
    },
    Message {
        sender: ProcessId,
        receiver: ProcessId,
        sent: Message,
        received: Message,
    },
    Counts {
        sender: ProcessId,
        receiver: ProcessId,
        sends: u64,
        receives: u64,
    },
}

/// The processes that passed one value.
#[derive(Debug)]
pub struct Side {
    pub value: Value,
    pub processes: Processes,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Value {
    Name(String),
    Number(u64),
    After(CollectiveKind, u64),
}

impl Field {
    const OF_COLLECTIVES: [Self; 6] = [Self::Kind, Self::Order, Self::Count, Self::Dtype, Self::Operation, Self::Root];

    fn of(self, signature: &Signature, meta: &Metadata) -> Option<Value> {
        match self {
            Self::Kind => Some(Value::Name(signature.kind.name().into())),
            Self::Order => signature.after.map(|(kind, seq)| Value::After(kind, seq)),
            Self::Count => signature.count.map(Value::Number),
            Self::Dtype => signature.dtype.map(|name| Value::Name(meta.texts[name].into())),
            Self::Operation => signature.op.map(|name| Value::Name(meta.texts[name].into())),
            Self::Root => signature.root.map(|root| Value::Number(root.into())),
            Self::Unmatched => None,
        }
    }
}

pub fn find(meta: &Metadata, facts: &Facts, situation: &Situation) -> Vec<Mismatch> {
    let mut candidates = Vec::new();
    for disagreement in facts.meetings.disagreements.iter().chain(&in_flight(meta, situation)) {
        candidates.extend(Field::OF_COLLECTIVES.into_iter().filter_map(|field| compare(meta, disagreement, field)));
    }
    candidates.extend(channels(meta, facts).iter().filter_map(|channel| transfer(meta, facts, situation, channel)));

    let mut found: Vec<Mismatch> = Vec::new();
    // After ranks have taken different turns, all that follows differs too.
    let mut derailed = BTreeSet::new();
    for mismatch in candidates {
        let is_known = found.iter().any(|known| known.field == mismatch.field && known.culprits == mismatch.culprits);
        if is_known || derailed.contains(&mismatch.communicator) {
            continue;
        }
        if matches!(mismatch.field, Field::Kind | Field::Order) {
            derailed.insert(mismatch.communicator.clone());
        }
        found.push(mismatch);
    }
    found
}

/// The collectives that stalled members were inside under each number, which may be of different kinds.
fn in_flight(meta: &Metadata, situation: &Situation) -> Vec<Disagreement> {
    let mut meetings: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let stalled = meta.process_ids().filter(|&id| situation.of(id).stalled >= Some(UNMATCHED_NANOS));
    for standing in stalled.filter_map(|id| situation.look(id)).flat_map(|look| &look.members) {
        for task in &standing.in_flight {
            if let Some(member) = standing.member
                && let Some(communicator) = &meta[member].communicator
                && let Some(seq) = task.seq
                && let Some(kind) = CollectiveKind::from_name(&task.collective)
            {
                meetings.entry((communicator, seq)).or_default().push((member, Signature::of_kind(kind)));
            }
        }
    }
    meetings.into_iter().map(|((_, seq), members)| Disagreement { seq, members }).collect()
}

fn compare(meta: &Metadata, Disagreement { seq, members }: &Disagreement, field: Field) -> Option<Mismatch> {
    let mut by_value: BTreeMap<Value, Processes> = BTreeMap::new();
    for (member, signature) in members {
        if let Some(value) = field.of(signature, meta) {
            by_value.entry(value).or_default().insert(meta[*member].process);
        }
    }
    if by_value.len() < 2 {
        return None;
    }
    let mut sides: Vec<_> = by_value.into_iter().map(|(value, processes)| Side { value, processes }).collect();
    sides.sort_by_key(|side| std::cmp::Reverse(side.processes.len()));
    let (usual, signature) = members.iter().find(|(member, _)| sides[0].processes.contains(&meta[*member].process))?;
    let mut culprits: Processes = sides[1..].iter().flat_map(|side| &side.processes).copied().collect();
    // With no majority, the evidence does not say which side is wrong.
    if culprits.len() >= sides[0].processes.len() {
        culprits.clear();
    }
    let communicator = meta[*usual].communicator.clone()?;
    let detail = Detail::Collective { kind: signature.kind, seq: *seq, sides };
    Some(Mismatch { field, communicator, detail, culprits, stall: None })
}

fn transfer(meta: &Metadata, facts: &Facts, situation: &Situation, channel: &Channel) -> Option<Mismatch> {
    let Channel { sends, receives, .. } = channel;
    let sender = meta[channel.sender].process;
    let receiver = meta[channel.receiver].process;
    let ends = [sender, receiver];
    if !ends.iter().all(|&id| situation.of(id).coverage.has_no_gap()) {
        return None;
    }
    let began_quietly = |&id: &ProcessId| {
        let probed = situation.of(id).coverage.probed;
        probed.is_some_and(|probed| facts.activity(id).first >= Some(probed.from.plus(QUIET_NANOS)))
    };
    let is_level = ends.iter().all(began_quietly);
    let communicator = meta[channel.sender].communicator.clone()?;
    let mismatch = |field, detail| Mismatch { field, communicator, detail, culprits: Processes::new(), stall: None };

    if let Some((sent, received)) = sends.first.iter().zip(&receives.first).find(|(sent, received)| sent != received)
        && (is_level || !fit_with_a_lead(&sends.first, &receives.first))
    {
        let field = if sent.elements == received.elements { Field::Dtype } else { Field::Count };
        return Some(mismatch(
            field,
            Detail::Message { sender, receiver, sent: sent.clone(), received: received.clone() },
        ));
    }
    let is_over = ends.iter().all(|&id| situation.of(id).stalled >= Some(UNMATCHED_NANOS));
    if !is_level || !is_over || sends.count == receives.count {
        return None;
    }
    // A peer that is stuck on its way to the transfer is a hang, and one that waits for something else has skipped it.
    let (short, other) = if sends.count < receives.count {
        (channel.sender, channel.receiver)
    } else {
        (channel.receiver, channel.sender)
    };
    let has_gone_on = situation.of(meta[short].process).posture == Posture::Waiting
        && facts.of(meta[short].process).last_transfer.is_none()
        && entered(meta, facts, short) >= entered(meta, facts, other).max(1);
    let detail = Detail::Counts { sender, receiver, sends: sends.count, receives: receives.count };
    has_gone_on.then(|| mismatch(Field::Unmatched, detail))
}

/// Whether the messages agree if one end was some way ahead as the recording began.
fn fit_with_a_lead(sent: &[Message], received: &[Message]) -> bool {
    let fits = |ahead: &[Message], behind: &[Message], lead: usize| {
        lead < ahead.len() && ahead[lead..].iter().zip(behind).all(|(one, other)| one == other)
    };
    (1..=MAX_LEAD).any(|lead| fits(sent, received, lead) || fits(received, sent, lead))
}

/// How many collectives a member has entered.
fn entered(meta: &Metadata, facts: &Facts, member: MemberId) -> u128 {
    facts.member(meta, member).iter().flat_map(|own| &own.last_calls).map(|last| u128::from(last.seq) + 1).sum()
}
