//! Makes members of the communicators that looks have found.
//!
//! A fork has a copy of its parent's communicators, with the counts frozen as they were. Those are no evidence of
//! anything, so they are taken out of its looks.

use foldhash::{HashMap, HashSet};

use crate::libraries::communicators::{Communicators, Identity};
use crate::timeline::snapshot::{Look, NcclCommunicator, UccTeam};
use crate::timeline::{CommLibrary, MemberId, Metadata, ProcessId};

fn of_nccl(&NcclCommunicator { address, id, rank, size, .. }: &NcclCommunicator) -> Identity {
    Identity { library: CommLibrary::Nccl, address, id: Some(id), rank, size }
}

fn of_ucc(&UccTeam { address, id, rank, size, .. }: &UccTeam) -> Identity {
    Identity { library: CommLibrary::Ucc, address, id: Some(id), rank, size }
}

fn identities(look: &Look) -> impl Iterator<Item = Identity> {
    look.nccl.iter().map(of_nccl).chain(look.ucc.iter().map(of_ucc))
}

/// Each process must know its parent.
pub fn admit(meta: &mut Metadata, communicators: &mut Communicators) {
    let called = called(meta, communicators);
    let mut held: HashSet<_> = called.keys().copied().collect();
    for snapshot in &meta.snapshots {
        held.extend(identities(&snapshot.look).map(|identity| (snapshot.process, identity)));
    }
    let mut snapshots = std::mem::take(&mut meta.snapshots);
    for snapshot in &mut snapshots {
        let process = snapshot.process;
        let look = &mut snapshot.look;
        let is_own = |identity: Identity| {
            called.contains_key(&(process, identity))
                || meta.ancestors(process).all(|it| !held.contains(&(it, identity)))
        };
        look.nccl.retain(|comm| is_own(of_nccl(comm)));
        look.ucc.retain(|team| is_own(of_ucc(team)));

        let mut member_of = |communicators: &mut Communicators, identity| match called.get(&(process, identity)) {
            Some(&member) => member,
            None => communicators.member(meta, process, identity),
        };
        for comm in &mut look.nccl {
            let member = member_of(communicators, of_nccl(comm));
            comm.member = Some(member);
            let evidence = communicators.of(member);
            evidence.is_unique |= !comm.counts.is_empty();
            if evidence.process_group.is_none() {
                evidence.process_group.clone_from(&comm.process_group);
            }
        }
        for team in &mut look.ucc {
            team.member = Some(member_of(communicators, of_ucc(team)));
        }
    }
    meta.snapshots = snapshots;
}

/// The members that calls have shown. Of several alike, the last.
fn called(meta: &Metadata, communicators: &Communicators) -> HashMap<(ProcessId, Identity), MemberId> {
    let mut called = HashMap::default();
    for (&id, evidence) in &communicators.evidence {
        let member = &meta[id];
        if let (Some(rank), Some(size)) = (member.rank, member.size) {
            let identity = Identity { library: member.library, address: evidence.address, id: evidence.id, rank, size };
            called.insert((member.process, identity), id);
        }
    }
    called
}
