//! `mismatch`: the members of a collective, or the two ends of a transfer, pass different things.

use std::collections::{BTreeMap, BTreeSet};

use super::hang::Stall;
use crate::analysis::Evidence;
use crate::analysis::channels::{self, Channel};
use crate::analysis::facts::Signature;
use crate::analysis::facts::meetings::Disagreement;
use crate::analysis::facts::rank::Message;
use crate::analysis::history::{Past, meetings};
use crate::analysis::job::{Rank, Ranks};
use crate::timeline::python::PythonFrame;
use crate::timeline::{CollectiveKind, MemberId, Metadata, Topic, UnixNanos};

/// Messages of so many sorts at most, each seen twice, are a pattern that would show wherever a recording began.
const MAX_SORTS: usize = 8;

#[derive(Debug)]
pub struct Mismatch {
    pub field: Field,
    pub communicator: String,
    pub detail: Detail,
    /// Empty where there is no majority.
    pub culprits: Ranks,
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
        sender: Rank,
        receiver: Rank,
        sent: Message,
        received: Message,
    },
    Counts {
        sender: Rank,
        receiver: Rank,
        sends: u64,
        receives: u64,
    },
}

/// The ranks that passed one value.
#[derive(Debug)]
pub struct Side {
    pub value: Value,
    pub ranks: Ranks,
    /// The line that made the first one's call, as `train.py:91`.
    pub issuer: Option<String>,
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

    fn of_past(self, Past { member, operation, .. }: &Past) -> Option<Passed> {
        let kind = operation.kind()?;
        let value = match self {
            Self::Kind => Value::Name(kind.name().into()),
            Self::Count => Value::Number(operation.common_elements()?),
            Self::Dtype => Value::Name(operation.common_dtype()?.into()),
            _ => return None,
        };
        Some(Passed { member: *member, kind, value, issuer: operation.issuer.as_ref().map(PythonFrame::short_place) })
    }
}

/// What one member passed to a collective, in one field.
struct Passed {
    member: MemberId,
    kind: CollectiveKind,
    value: Value,
    issuer: Option<String>,
}

/// The earliest comes first.
pub fn find(evidence: &Evidence) -> Vec<Mismatch> {
    let first_call = evidence.facts.activities().filter_map(|activity| activity.first).min();
    let (before_probes, under_probes): (Vec<_>, Vec<_>) =
        remembered(evidence).into_iter().partition(|it| first_call.is_none_or(|first| it.time < first));
    let mut candidates: Vec<_> = before_probes.into_iter().map(|it| it.mismatch).collect();
    for disagreement in evidence.facts.meetings.disagreements.iter().chain(&in_flight(evidence)) {
        candidates.extend(Field::OF_COLLECTIVES.into_iter().filter_map(|field| probed(evidence, disagreement, field)));
    }
    for channel in channels::all(evidence) {
        candidates.extend(differing_message(evidence, &channel).or_else(|| unmatched(evidence, &channel)));
    }
    candidates.extend(under_probes.into_iter().map(|it| it.mismatch));

    let mut found: Vec<Mismatch> = Vec::new();
    // After ranks have taken different turns, all that follows differs too.
    let mut derailed = BTreeSet::new();
    for mismatch in candidates {
        let is_known = found.iter().any(|known| known.field == mismatch.field && known.culprits == mismatch.culprits);
        let group = evidence.meta.process_group(&mismatch.communicator);
        let scope = group.map_or(&mismatch.communicator, |group| &group.name).clone();
        if is_known || derailed.contains(&scope) {
            continue;
        }
        if matches!(mismatch.field, Field::Kind | Field::Order) {
            derailed.insert(scope);
        }
        found.push(mismatch);
    }
    found
}

struct Dated {
    time: UnixNanos,
    mismatch: Mismatch,
}

/// The first collective of each group on which the members' histories disagree, the earliest first.
fn remembered(evidence: &Evidence) -> Vec<Dated> {
    let first_in = |members: &Vec<MemberId>| {
        meetings::of(evidence, members).into_iter().find_map(|(seq, meeting)| {
            if meeting.iter().all(|past| past.operation == meeting[0].operation) {
                return None;
            }
            let passed = |field: Field| meeting.iter().filter_map(move |past| field.of_past(past));
            let mismatch = Field::OF_COLLECTIVES.into_iter().find_map(|it| compare(evidence, seq, it, passed(it)))?;
            Some(Dated { time: meeting.iter().map(|past| past.call.created).max()?, mismatch })
        })
    };
    let mut all: Vec<_> = evidence.job.communicators.values().filter_map(first_in).collect();
    all.sort_by_key(|dated| dated.time);
    all
}

/// The collectives that stalled members were inside under each number, which may be of different kinds.
fn in_flight(Evidence { meta, situation, .. }: &Evidence) -> Vec<Disagreement> {
    let mut meetings: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let stalled = meta.process_ids().filter(|&id| situation.of(id).is_stalled);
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

fn probed(evidence: &Evidence, Disagreement { seq, members }: &Disagreement, field: Field) -> Option<Mismatch> {
    let passed = members.iter().filter_map(|&(member, signature)| {
        Some(Passed { member, kind: signature.kind, value: field.of(&signature, evidence.meta)?, issuer: None })
    });
    compare(evidence, *seq, field, passed)
}

fn compare(evidence: &Evidence, seq: u64, field: Field, passed: impl Iterator<Item = Passed>) -> Option<Mismatch> {
    let Evidence { meta, job, .. } = evidence;
    let mut by_value: BTreeMap<Value, Vec<Passed>> = BTreeMap::new();
    for one in passed {
        by_value.entry(one.value.clone()).or_default().push(one);
    }
    let mut alike: Vec<_> = by_value.into_values().collect();
    alike.sort_by_key(|alike| std::cmp::Reverse(alike.len()));
    let [usual, _, ..] = &alike[..] else { return None };
    let communicator = meta[usual[0].member].communicator.clone()?;
    let side = |alike: &Vec<Passed>| Side {
        value: alike[0].value.clone(),
        ranks: alike.iter().map(|one| job.owner(one.member)).collect(),
        issuer: alike[0].issuer.clone(),
    };
    let sides: Vec<_> = alike.iter().map(side).collect();
    // With no majority, the evidence does not say which side is wrong.
    let has_majority = job.is_majority(&communicator, sides[0].ranks.len());
    let culprits = sides[1..].iter().flat_map(|side| &side.ranks).copied().filter(|_| has_majority).collect();
    let detail = Detail::Collective { kind: usual[0].kind, seq, sides };
    Some(Mismatch { field, communicator, detail, culprits, stall: None })
}

fn of_channel(evidence: &Evidence, channel: &Channel, field: Field, detail: Detail) -> Option<Mismatch> {
    let communicator = evidence.meta[channel.sender].communicator.clone()?;
    Some(Mismatch { field, communicator, detail, culprits: Ranks::new(), stall: None })
}

fn differing_message(evidence: &Evidence, channel: &Channel) -> Option<Mismatch> {
    let sends = &channel.sends.first;
    let receives = &channel.receives.first;
    let sender = evidence.job.owner(channel.sender);
    let receiver = evidence.job.owner(channel.receiver);
    let (sent, received) = sends.iter().zip(receives).find(|(sent, received)| sent != received)?;
    let is_whole = [sender, receiver].iter().all(|&end| evidence.coverage(end).last_gap(Topic::Progress).is_none());
    let fits_no_way = is_whole && is_pattern(sends) && is_pattern(receives) && !fit_with_a_lead(sends, receives);
    if !channel.began_level() && !fits_no_way {
        return None;
    }
    let field = if sent.elements == received.elements { Field::Dtype } else { Field::Count };
    of_channel(
        evidence,
        channel,
        field,
        Detail::Message { sender, receiver, sent: sent.clone(), received: received.clone() },
    )
}

fn is_pattern(messages: &[Message]) -> bool {
    let sorts: BTreeSet<_> = messages.iter().map(|message| (message.elements, &message.dtype)).collect();
    sorts.len() <= MAX_SORTS && messages.len() >= 2 * sorts.len()
}

/// Whether the messages agree if one end was some way ahead as the recording began.
fn fit_with_a_lead(sent: &[Message], received: &[Message]) -> bool {
    let fits = |ahead: &[Message], behind: &[Message]| {
        (1..ahead.len()).any(|lead| ahead[lead..].iter().zip(behind).all(|(one, other)| one == other))
    };
    fits(sent, received) || fits(received, sent)
}

/// A peer that is stuck on its way to a transfer is a hang. One that has gone on to the next collective has skipped it.
fn unmatched(evidence: &Evidence, channel: &Channel) -> Option<Mismatch> {
    let sender = evidence.job.owner(channel.sender);
    let receiver = evidence.job.owner(channel.receiver);
    let is_over = evidence.stance(sender).is_stalled && evidence.stance(receiver).is_stalled;
    let sends = channel.sends.count;
    let receives = channel.receives.count;
    if !is_over || sends == receives || !channel.began_level() || channel.since_last_meeting() != Some((0, 0)) {
        return None;
    }
    of_channel(evidence, channel, Field::Unmatched, Detail::Counts { sender, receiver, sends, receives })
}
