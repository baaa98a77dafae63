//! Names communicators. Twins share the library's id, as the halves of a split may, and are told apart by evidence.

use std::collections::BTreeMap;

use crate::libraries::communicators::Evidence;
use crate::timeline::{MemberId, Metadata};

/// Comparing every two members takes too long past this.
const MAX_COMPARED: usize = 512;
/// How far two hosts' clocks may drift apart over a recording.
const DRIFT_NANOS: i64 = 2_000_000;

#[derive(Clone, Copy)]
struct Candidate<'a> {
    id: MemberId,
    meta: &'a Metadata,
    evidence: &'a Evidence,
}

pub fn name(meta: &mut Metadata, evidence: &BTreeMap<MemberId, Evidence>) {
    let mut namesakes: BTreeMap<_, BTreeMap<_, Vec<Candidate>>> = BTreeMap::new();
    for (&id, evidence) in evidence {
        let Some(own) = evidence.id else { continue };
        let member = &meta[id];
        let process = &meta[member.process];
        // PyTorch's names start anew in each world.
        let world = process.world.as_ref().filter(|_| member.process_group.is_some() && !member.is_outside_worlds());
        let scope = (!member.library.has_random_ids).then_some((&process.job, world));
        let candidates = namesakes.entry((member.library, own)).or_default().entry((scope, member.size)).or_default();
        candidates.push(Candidate { id, meta, evidence });
    }
    let mut names = Vec::new();
    let mut unnamed = Vec::new();
    for ((library, id), sets) in namesakes {
        let base = if library.has_random_ids { format!("{id:016x}") } else { format!("{}-{id}", library.name) };
        let members: usize = sets.values().map(Vec::len).sum();
        let found: Vec<_> = sets.values().flat_map(|candidates| tell_apart(candidates)).collect();
        let is_alone = found.len() == 1 && found[0].len() == members;
        if found.iter().map(Vec::len).sum::<usize>() < members {
            unnamed.push(base.clone());
        }
        for (communicator, number) in found.into_iter().zip(1..) {
            let name = if is_alone { base.clone() } else { format!("{base}.{number}") };
            names.extend(communicator.into_iter().map(|member| (member.id, name.clone())));
        }
    }
    for (id, name) in names {
        meta[id].communicator = Some(name);
    }
    for id in unnamed {
        meta.warn(format!(
            "several communicators may share the id {id}, and the evidence does not tell which members belong together, \
             so Communicator is left out for them"
        ));
    }
}

/// The sets that are surely one communicator each. All candidates have one id and one size.
fn tell_apart<'a>(candidates: &[Candidate<'a>]) -> Vec<Vec<Candidate<'a>>> {
    let first = candidates[0];
    let is_unique = candidates.iter().any(|it| it.evidence.is_unique) && (first.is_hashed() || !has_rivals(candidates));
    if is_unique || first.spans_its_world() && has_distinct_ranks(candidates) {
        return vec![candidates.to_vec()];
    }
    if has_distinct_ranks(candidates) && candidates[1..].iter().all(|other| first.may_join(other)) {
        // With a member missing, two that seem to belong together may be one from each twin.
        let is_whole = Some(candidates.len() as u32) == first.meta[first.id].size;
        let is_sure = is_whole || first.is_hashed() || candidates[1..].iter().all(|other| first.vouches_for(other));
        return if is_sure { vec![candidates.to_vec()] } else { Vec::new() };
    }
    let mut by_fingerprint: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &candidate in candidates {
        by_fingerprint.entry(candidate.evidence.fingerprint).or_default().push(candidate);
    }
    if by_fingerprint.len() > 1 && !by_fingerprint.contains_key(&None) {
        return by_fingerprint.values().flat_map(|alike| tell_apart(alike)).collect();
    }
    // A name is all that these have in common, and no calls of theirs are kept to compare.
    if candidates.len() > MAX_COMPARED || first.evidence.is_unique {
        return Vec::new();
    }
    let is_one = |set: &Vec<Candidate>| set.iter().all(|a| set.iter().all(|b| a.id == b.id || a.may_join(b)));
    let mut found = Vec::new();
    for set in connected(candidates, Candidate::may_join) {
        if is_one(&set) {
            found.push(set);
        } else {
            let is_alike = |a: &Candidate, b: &Candidate| a.may_join(b) && a.evidence.shapes == b.evidence.shapes;
            // One that is alike to no other may only be out of step with its own.
            found.extend(connected(&set, is_alike).into_iter().filter(|set| set.len() > 1 && is_one(set)));
        }
    }
    found
}

/// Whether two processes have had the same rank at the same time.
fn has_rivals(candidates: &[Candidate]) -> bool {
    let meta = candidates[0].meta;
    let mut holders: BTreeMap<_, Vec<_>> = BTreeMap::new();
    candidates.iter().map(|it| &meta[it.id]).any(|member| {
        let others = holders.entry(member.rank).or_default();
        others.push(member.process);
        others.iter().any(|&other| other != member.process && meta.lived_together(other, member.process))
    })
}

fn has_distinct_ranks(candidates: &[Candidate]) -> bool {
    let mut ranks: Vec<_> = candidates.iter().map(|it| it.meta[it.id].rank).collect();
    ranks.sort_unstable();
    ranks.windows(2).all(|pair| pair[0] != pair[1])
}

fn connected<'a>(
    all: &[Candidate<'a>],
    joins: impl Fn(&Candidate<'a>, &Candidate<'a>) -> bool,
) -> Vec<Vec<Candidate<'a>>> {
    let mut left = all.to_vec();
    let mut sets = Vec::new();
    while !left.is_empty() {
        let mut set = vec![left.remove(0)];
        let mut next = 0;
        while let Some(&member) = set.get(next) {
            set.extend(left.extract_if(.., |other| joins(&member, other)));
            next += 1;
        }
        sets.push(set);
    }
    sets
}

impl Candidate<'_> {
    fn spans_its_world(&self) -> bool {
        let member = &self.meta[self.id];
        member.size.is_some() && member.size == self.meta[member.process].world_size
    }

    /// Twins with a random id have the same members, so a member of both shows as two.
    fn is_hashed(&self) -> bool {
        self.meta[self.id].library.has_random_ids
    }

    fn may_join(&self, other: &Self) -> bool {
        let fingerprints = self.evidence.fingerprint.zip(other.evidence.fingerprint);
        self.meta[self.id].rank != other.meta[other.id].rank
            && fingerprints.is_none_or(|(own, theirs)| own == theirs)
            && self.meetings(other).is_some()
    }

    fn vouches_for(&self, other: &Self) -> bool {
        const ENOUGH: usize = 8;
        self.evidence.fingerprint.is_some() && self.evidence.fingerprint == other.evidence.fingerprint
            || self.meetings(other) >= Some(ENOUGH)
    }

    /// How many collectives the two could have been in together, or `None` if one left before the other had come.
    fn meetings(&self, other: &Self) -> Option<usize> {
        // The offsets between their clocks that would let every pair of spans overlap.
        let mut least = i64::MIN;
        let mut most = i64::MAX;
        let mut count = 0;
        for (key, own) in &self.evidence.samples {
            if let Some(theirs) = other.evidence.samples.get(key).filter(|theirs| theirs.kind == own.kind) {
                least = least.max(theirs.start.0.saturating_sub(own.end.0));
                most = most.min(theirs.end.0.saturating_sub(own.start.0));
                count += 1;
            }
        }
        let host = |it: &Self| it.meta[it.meta[it.id].process].host;
        let could_meet =
            if host(self) == host(other) { least <= 0 && 0 <= most } else { least <= most.saturating_add(DRIFT_NANOS) };
        could_meet.then_some(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::libraries::communicators::Sample;
    use crate::timeline::{CollectiveKind, Host, Member, Process, UnixNanos};

    /// Each member of a team of 2 has its rank, and when it was in the one collective.
    fn names(members: &[(u32, i64, i64)]) -> Vec<Option<String>> {
        let (mut meta, mut evidence) = (Metadata::default(), BTreeMap::new());
        let host = meta.add_host(Host::default());
        for &(rank, start, end) in members {
            let process = meta.add_process(Process::new(host, 1, "rank"));
            let member = Member::new(process, crate::libraries::comm_library("ucc").unwrap(), Some(rank), Some(2));
            let sample = Sample { kind: CollectiveKind::Barrier, start: UnixNanos(start), end: UnixNanos(end) };
            evidence.insert(
                meta.add_member(member),
                Evidence { id: Some(7), samples: [(0, sample)].into(), ..Default::default() },
            );
        }
        name(&mut meta, &evidence);
        assert_eq!(meta.warnings.is_empty(), meta.members.iter().all(|member| member.communicator.is_some()));
        meta.members.into_iter().map(|member| member.communicator).collect()
    }

    #[test]
    fn halves_that_met_at_different_times_are_told_apart() {
        let [a, b] = ["ucc-7.1", "ucc-7.2"].map(|name| Some(name.to_owned()));
        assert_eq!(names(&[(0, 0, 10), (0, 20, 30), (1, 5, 11), (1, 25, 31)]), [a.clone(), b.clone(), a, b]);
    }

    #[test]
    fn halves_that_could_be_paired_either_way_get_no_name() {
        assert_eq!(names(&[(0, 0, 10), (0, 0, 10), (1, 5, 11), (1, 5, 11)]), [None, None, None, None]);
    }

    #[test]
    fn one_member_of_each_half_are_not_one_communicator() {
        let names = names(&[(0, 0, 10), (1, 25, 31)]);
        assert_ne!(names[0], names[1]);
    }
}
