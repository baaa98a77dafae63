//! A UCC send or receive adds to the count of its two ranks alone. After one, `Seq` holds only while every member of
//! the team is known to have made equally many.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::libraries::communicators::Evidence;
use crate::timeline::{Body, Item, MemberId, Metadata};

/// By member: its own transfers, and the index of its team.
#[derive(Default)]
pub struct Drift {
    members: HashMap<MemberId, (Vec<u64>, usize)>,
    teams: Vec<Team>,
}

struct Team {
    is_whole: bool,
    /// For each member and each of its transfers, how many collectives came before that.
    transfers: Vec<Vec<u64>>,
}

impl Drift {
    pub fn new(meta: &Metadata, evidence: &BTreeMap<MemberId, Evidence>) -> Self {
        let mut teams: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (&id, evidence) in evidence {
            let mut transfers = evidence.transfers.clone();
            transfers.sort_unstable();
            teams.entry(meta[id].communicator.as_deref().ok_or(id)).or_default().push((id, transfers));
        }
        let mut drift = Self::default();
        for members in teams.into_values().filter(|members| members.iter().any(|(_, own)| !own.is_empty())) {
            let before =
                |own: &Vec<u64>| own.iter().zip(0..).map(|(seq, earlier)| seq.saturating_sub(earlier)).collect();
            let is_whole = meta[members[0].0].size == Some(members.len() as u32);
            drift.teams.push(Team { is_whole, transfers: members.iter().map(|(_, own)| before(own)).collect() });
            drift.members.extend(members.into_iter().map(|(id, own)| (id, (own, drift.teams.len() - 1))));
        }
        drift
    }

    pub fn is_empty(&self) -> bool {
        self.teams.is_empty()
    }

    pub fn apply(&self, item: &mut Item) {
        let Body::Collective(collective) = &mut item.body else { return };
        let Some((own, team)) = collective.member.and_then(|member| self.members.get(&member)) else { return };
        collective.seq = collective.seq.filter(|&seq| {
            let (team, made) = (&self.teams[*team], own.partition_point(|&transfer| transfer < seq));
            let made_by = |transfers: &Vec<u64>| transfers.partition_point(|&before| before + made as u64 <= seq);
            (team.is_whole || made == 0) && team.transfers.iter().all(|transfers| made_by(transfers) == made)
        });
    }
}
