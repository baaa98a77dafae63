//! Each rank's handles on communicators, and the evidence for which of them belong together.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use crate::timeline::{
    Collective, CollectiveKind, CommLibrary, Ending, Item, Member, MemberId, Metadata, ProcessGroup, ProcessId,
    Standing, Texts, Timing, UnixNanos,
};

/// Of a member's samples, and of its shapes.
const MAX_KEPT: usize = 128;

/// What a live object says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub library: &'static CommLibrary,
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
    /// As [`Standing::is_unique`].
    pub is_unique: bool,
    /// Equal on all members where it is known, such as a digest of who they are.
    pub fingerprint: Option<u64>,
    /// Completed collectives that no member can leave before all have entered, by a digest of their `Seq`. Every member
    /// keeps those with the lowest digests, so they keep the same ones.
    pub samples: BTreeMap<u64, Sample>,
    /// A digest of the kind, size and type of each sort of call that was made.
    #[serde(rename = "habits")]
    pub shapes: BTreeSet<u64>,
    /// The library's count at each send or receive that added to it, in order.
    pub transfers: Vec<u64>,
    /// There were more of those than were kept.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_more_transfers: bool,
    /// Its calls have the framework's numbers, which are not those that the library would give.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub borrows_seq: bool,
    /// It has made a call that is neither a send nor a receive.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_collectives: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_group: Option<ProcessGroup>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<u32>,
}

impl Evidence {
    /// Adds what another capture has shown of the same member.
    pub fn merge(&mut self, other: Self) {
        self.is_unique |= other.is_unique;
        self.fingerprint = self.fingerprint.or(other.fingerprint);
        self.device = self.device.or(other.device);
        self.samples.extend(other.samples);
        self.shapes.extend(other.shapes);
        self.transfers.extend(other.transfers);
        self.borrows_seq |= other.borrows_seq;
        self.has_collectives |= other.has_collectives;
        self.has_more_transfers |= other.has_more_transfers;
        if self.process_group.is_none() {
            self.process_group = other.process_group;
        }
        self.trim();
    }

    /// Adds what a look has shown of it.
    pub fn add_standing(&mut self, standing: &Standing) {
        self.merge(Self {
            is_unique: standing.is_unique,
            fingerprint: standing.fingerprint,
            has_collectives: standing.enqueued().any(|(kind, count)| kind.is_some() && count > 0),
            process_group: standing.process_group.clone(),
            device: standing.device,
            ..Self::default()
        });
    }

    /// Leaves only what holds whichever hash its digests were made with.
    pub fn forget_digests(&mut self) {
        self.fingerprint = None;
        self.samples.clear();
        self.shapes.clear();
    }

    fn trim(&mut self) {
        while self.samples.len() > MAX_KEPT {
            self.samples.pop_last();
        }
        while self.shapes.len() > MAX_KEPT {
            self.shapes.pop_last();
        }
    }
}

#[derive(Default)]
pub struct Communicators {
    live: HashMap<(ProcessId, Identity), MemberId>,
    pub evidence: BTreeMap<MemberId, Evidence>,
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

    /// `None` for a member of which too little is known to tell it again.
    pub fn identity(&self, meta: &Metadata, id: MemberId) -> Option<Identity> {
        let evidence = self.evidence.get(&id)?;
        let member = &meta[id];
        let library = member.library;
        Some(Identity { library, address: evidence.address, id: evidence.id, rank: member.rank?, size: member.size? })
    }

    #[inline]
    pub fn observe(&mut self, item: &Item, collective: &Collective, texts: &Texts) {
        let Some(evidence) = collective.member.map(|member| self.of(member)) else { return };
        let kind = collective.kind;
        evidence.has_collectives |= !kind.is_point_to_point();
        if evidence.is_unique {
            return;
        }
        if kind.synchronizes() || kind == CollectiveKind::Broadcast {
            let dtype = collective.dtype.map_or("", |dtype| &texts[dtype.name]);
            let elements = collective.elements_in.unwrap_or(u64::MAX);
            evidence.shapes.insert(Digest::new().bytes(kind.name()).number(elements).bytes(dtype).finish());
        }
        let has_completed = collective.timing == Timing::HostCompletion
            && item.ending == Ending::Seen
            && collective.status.is_some_and(|status| status.code == 0);
        if let Some(seq) = collective.seq.filter(|_| has_completed && kind.synchronizes()) {
            let sample = Sample { kind, start: item.start, end: item.end() };
            evidence.samples.insert(Digest::new().number(seq).finish(), sample);
        }
        evidence.trim();
    }
}
