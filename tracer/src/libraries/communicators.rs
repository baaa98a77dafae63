//! Each rank's handles on communicators, and the evidence for which of them belong together.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use crate::timeline::{
    Collective, CollectiveKind, CommLibrary, Ending, Item, Member, MemberId, Metadata, ProcessGroup, ProcessId, Timing,
    UnixNanos,
};

/// What a live object says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub library: CommLibrary,
    pub address: u64,
    /// The library's id, which is equal on all members.
    pub id: Option<u64>,
    pub rank: u32,
    pub size: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub kind: CollectiveKind,
    pub start: UnixNanos,
    pub end: UnixNanos,
}

/// Agents store this as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    pub id: Option<u64>,
    pub address: u64,
    /// No other communicator has this id.
    pub is_unique: bool,
    /// Equal on all members where it is known, such as a digest of who they are.
    pub fingerprint: Option<u64>,
    /// Completed collectives that no member can leave before all have entered, by a digest of their `Seq`. Every member
    /// keeps those with the lowest digests, so they keep the same ones.
    pub samples: BTreeMap<u64, Sample>,
    /// Digests of the kinds of call that were made.
    pub habits: BTreeSet<u64>,
    /// The library's count at each send or receive that added to it, in order.
    pub transfers: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_group: Option<ProcessGroup>,
}

#[derive(Default)]
pub struct Communicators {
    live: HashMap<(ProcessId, Identity), MemberId>,
    pub evidence: BTreeMap<MemberId, Evidence>,
}

pub fn digest(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

impl Communicators {
    pub fn member(&mut self, meta: &mut Metadata, process: ProcessId, identity: Identity) -> MemberId {
        *self.live.entry((process, identity)).or_insert_with(|| {
            let Identity { library, id, rank, size, address } = identity;
            let member = meta.add_member(Member::new(process, library, Some(rank), Some(size)));
            self.evidence.insert(member, Evidence { id, address, ..Evidence::default() });
            member
        })
    }

    /// The object is gone, so the next one at its address is another.
    pub fn forget(&mut self, process: ProcessId, address: u64) {
        self.live.retain(|(owner, identity), _| (*owner, identity.address) != (process, address));
    }

    pub fn of(&mut self, member: MemberId) -> &mut Evidence {
        self.evidence.entry(member).or_default()
    }

    pub fn observe(&mut self, item: &Item, collective: &Collective) {
        const MAX_KEPT: usize = 128;
        let Some(evidence) = collective.member.map(|member| self.of(member)).filter(|it| !it.is_unique) else { return };
        let kind = collective.kind;
        if kind.synchronizes() || kind == CollectiveKind::Broadcast {
            let is_new = evidence.habits.insert(digest((kind, collective.elements_in, collective.dtype)));
            if is_new && evidence.habits.len() > MAX_KEPT {
                evidence.habits.pop_last();
            }
        }
        let has_met = collective.timing == Timing::HostCompletion && item.ending == Ending::Seen;
        if let Some(seq) = collective.seq.filter(|_| has_met && kind.synchronizes() && collective.result == Some(0)) {
            evidence.samples.insert(digest(seq), Sample { kind, start: item.start, end: item.end() });
            if evidence.samples.len() > MAX_KEPT {
                evidence.samples.pop_last();
            }
        }
    }
}
