//! `mismatch`: the members of a collective, or the two ends of a transfer, pass different things.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Channel, Disagreement, Facts, Signature, Transfers};
use super::report::{Finding, Kind, culprits, named, named_communicator};
use super::stacks::{Posture, Situation};
use crate::timeline::{CollectiveKind, MemberId, Metadata, ProcessId};

/// A job that made no call for this long after the probes came had no transfer half done.
const QUIET_NANOS: u64 = 50_000_000;
/// Otherwise, the two ends of a channel may be this many messages apart.
const MAX_LEAD: usize = 32;
/// A transfer is unmatched once its peer has been silent for this long.
const UNMATCHED_NANOS: u64 = 800_000_000;

pub fn find(meta: &Metadata, facts: &Facts, situation: &Situation) -> Vec<Finding> {
    let (mut findings, mut derailed) = (Vec::<Finding>::new(), BTreeSet::new());
    let seen = in_flight(meta, situation);
    let transfers =
        facts.channels.iter().filter_map(|(key, channel)| transfer(meta, facts, situation, &key.0, channel));
    for finding in facts.disagreements.iter().chain(&seen).flat_map(|it| collective(meta, it)).chain(transfers) {
        let pids =
            |finding: &Finding| finding.culprits.iter().map(|culprit| (culprit.rank, culprit.pid)).collect::<Vec<_>>();
        let is_known = findings.iter().any(|known| known.field == finding.field && pids(known) == pids(&finding));
        // After ranks have taken different turns, all that follows differs too.
        if !derailed.contains(&finding.communicator) && !is_known {
            derailed.extend(matches!(finding.field, Some("kind" | "order")).then(|| finding.communicator.clone()));
            findings.push(finding);
        }
    }
    findings
}

/// Collectives of different kinds that members were inside under one number.
fn in_flight(meta: &Metadata, situation: &Situation) -> Vec<Disagreement> {
    let mut meetings: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let stuck = meta.process_ids().filter(|&id| situation.of(id).stalled >= Some(UNMATCHED_NANOS));
    for team in stuck.filter_map(|id| situation.look(id)).flat_map(|look| &look.ucc) {
        for (member, task) in
            team.member.into_iter().flat_map(|member| team.in_flight.iter().map(move |task| (member, task)))
        {
            if let Some((key, kind)) =
                meta[member].communicator.as_ref().zip(task.seq).zip(CollectiveKind::from_name(&task.collective))
            {
                let signature = Signature { kind, count: None, dtype: None, op: None, root: None, after: None };
                meetings.entry(key).or_default().push((member, signature));
            }
        }
    }
    meetings.into_iter().map(|((_, seq), members)| Disagreement { seq, members }).collect()
}

/// One field of a signature as text, where it is known.
type Field<'a> = &'a dyn Fn(&Signature) -> Option<String>;

fn collective(meta: &Metadata, Disagreement { seq, members }: &Disagreement) -> Vec<Finding> {
    let text = |text: Option<_>| text.map(|text| meta.texts[text].to_owned());
    let fields: [(_, Field); 6] = [
        ("kind", &|it| Some(it.kind.name().into())),
        ("order", &|it| it.after.map(|(kind, seq)| format!("after {} #{seq}", kind.name()))),
        ("count", &|it| it.count.map(|count| count.to_string())),
        ("dtype", &|it| text(it.dtype)),
        ("operation", &|it| text(it.op)),
        ("root", &|it| it.root.map(|root| root.to_string())),
    ];
    let findings = fields.into_iter().filter_map(|(field, value)| {
        let mut camps: BTreeMap<String, Vec<ProcessId>> = BTreeMap::new();
        for (member, value) in members.iter().filter_map(|(member, signature)| Some((*member, value(signature)?))) {
            camps.entry(value).or_default().push(meta[member].process);
        }
        let mut camps: Vec<_> = camps.into_iter().collect();
        camps.sort_by_key(|(_, camp)| std::cmp::Reverse(camp.len()));
        let others: Vec<_> =
            camps.get(1..).filter(|others| !others.is_empty())?.iter().flat_map(|(_, camp)| camp).copied().collect();
        let sides =
            camps.iter().take(4).map(|(value, camp)| format!("{value} on {}", named(meta, camp.iter().copied())));
        let usual = members.iter().find(|(member, _)| meta[*member].process == camps[0].1[0])?;
        let (name, communicator) = (usual.1.kind.name(), meta[usual.0].communicator.clone());
        let summary = format!(
            "The {field} of {name} #{seq} on {} differs: {}.",
            named_communicator(meta, communicator.as_deref().unwrap_or_default()),
            sides.collect::<Vec<_>>().join(", ")
        );
        // With no majority, the evidence does not say which side is wrong.
        let blamed = Some(others).filter(|others| others.len() < camps[0].1.len()).unwrap_or_default();
        let (culprits, collective) = (culprits(meta, blamed, |_| None), Some(name.into()));
        Some(Finding {
            culprits,
            communicator,
            collective,
            seq: Some(*seq),
            field: Some(field),
            ..Finding::new(Kind::Mismatch, summary)
        })
    });
    findings.collect()
}

fn transfer(
    meta: &Metadata,
    facts: &Facts,
    situation: &Situation,
    communicator: &str,
    channel: &Channel,
) -> Option<Finding> {
    let Channel { sends, receives } = channel;
    let (sender, receiver) = (meta[sends.member?].process, meta[receives.member?].process);
    let is_whole = |id: ProcessId| {
        meta[id].observed.iter().map(|it| it.from).min().is_some_and(|from| {
            meta.gaps.iter().all(|gap| gap.process != Some(id)) && facts.of(id).first >= Some(from.plus(QUIET_NANOS))
        })
    };
    let is_level = is_whole(sender) && is_whole(receiver);
    let differing = |skip_sends: usize, skip_receives: usize| {
        let pairs = sends.first.iter().skip(skip_sends).zip(receives.first.iter().skip(skip_receives));
        pairs.clone().next().map(|_| pairs.clone().find(|(sent, taken)| sent.0 != taken.0 || sent.1 != taken.1))
    };
    let (from, to) = (named(meta, [sender]), named(meta, [receiver]));
    let on = named_communicator(meta, communicator);
    let finding = |field, summary| Finding {
        communicator: Some(communicator.into()),
        collective: Some("send".into()),
        field: Some(field),
        ..Finding::new(Kind::Mismatch, summary)
    };
    let leads = (1..=if is_level { 0 } else { MAX_LEAD }).flat_map(|lead| [(lead, 0), (0, lead)]);
    let has_gaps = meta.gaps.iter().any(|gap| [Some(sender), Some(receiver)].contains(&gap.process));
    if let Some(Some((sent, taken))) =
        differing(0, 0).filter(|_| !has_gaps && !leads.into_iter().any(|(a, b)| differing(a, b) == Some(None)))
    {
        let show = |(count, dtype): &(Option<u64>, _)| {
            format!("{} {}", count.unwrap_or(0), Option::map_or(*dtype, "elements", |it| &meta.texts[it]))
        };
        let summary = format!("On {on}, {from} sends {} where {to} receives {}.", show(sent), show(taken));
        return Some(finding(if sent.0 == taken.0 { "dtype" } else { "count" }, summary));
    }
    // A peer that is stuck on its way to the transfer is a hang, and one that waits for something else has skipped it.
    let short = if sends.count < receives.count { sender } else { receiver };
    let is_over = [sender, receiver].iter().all(|&id| situation.of(id).stalled >= Some(UNMATCHED_NANOS));
    let has_gone_on = situation.of(short).posture == Posture::Waiting
        && facts.of(short).last_transfer.is_none()
        && is_past(facts, short, [sends, receives], meta);
    (is_level && is_over && has_gone_on && sends.count != receives.count).then(|| {
        finding(
            "unmatched",
            format!("On {on}, {from} made {} sends to {to}, which made {} receives.", sends.count, receives.count),
        )
    })
}

/// Whether it has entered a collective of the transfer's own communicator that the peer has not.
fn is_past(facts: &Facts, short: ProcessId, sides: [&Transfers; 2], meta: &Metadata) -> bool {
    let total = |member: Option<MemberId>| {
        facts
            .standings
            .iter()
            .filter(|(key, _)| Some(key.0) == member)
            .map(|(_, it)| u128::from(it.seq) + 1)
            .sum::<u128>()
    };
    let [own, other] =
        if sides[0].member.map(|member| meta[member].process) == Some(short) { sides } else { [sides[1], sides[0]] };
    total(own.member) >= total(other.member) && total(own.member) > 0
}
