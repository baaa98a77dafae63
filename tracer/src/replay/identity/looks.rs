//! Makes members of the communicators that looks have found.
//!
//! A fork has a copy of its parent's communicators, with the counts frozen as they were. Those are no evidence of
//! anything, so they are taken out of its looks.

use foldhash::{HashMap, HashSet};

use crate::libraries;
use crate::libraries::communicators::{Communicators, Identity};
use crate::timeline::{MemberId, Metadata, ProcessId, Standing};

/// `None` for a library of a later release.
fn identity(standing: &Standing) -> Option<Identity> {
    let &Standing { address, id, rank, size, .. } = standing;
    Some(Identity { library: libraries::comm_library(&standing.library)?, address, id: Some(id), rank, size })
}

/// Each process must know its parent.
pub fn admit(meta: &mut Metadata, communicators: &mut Communicators) {
    let called = called(meta, communicators);
    let mut held: HashSet<_> = called.keys().copied().collect();
    for snapshot in &meta.snapshots {
        held.extend(snapshot.look.members.iter().filter_map(identity).map(|identity| (snapshot.process, identity)));
    }
    let mut snapshots = std::mem::take(&mut meta.snapshots);
    for snapshot in &mut snapshots {
        let process = snapshot.process;
        libraries::explain_threads(&mut snapshot.look);
        snapshot.look.members.retain_mut(|standing| {
            let Some(identity) = identity(standing) else { return false };
            let member = match called.get(&(process, identity)) {
                Some(&member) => member,
                None if meta.ancestors(process).any(|above| held.contains(&(above, identity))) => return false,
                None => communicators.member(meta, process, identity),
            };
            standing.member = Some(member);
            communicators.of(member).add_standing(standing);
            true
        });
    }
    meta.snapshots = snapshots;
}

/// For a process that is replayed by itself. One that has made calls is no fork with its parent's objects, so all that
/// its looks have found is its own.
pub fn admit_alone(meta: &mut Metadata, communicators: &mut Communicators) {
    if !meta.members.is_empty() && !meta.snapshots.is_empty() {
        let snapshots = meta.snapshots.clone();
        admit(meta, communicators);
        meta.snapshots = snapshots;
    }
}

/// The members that calls have shown. Of several alike, the last.
fn called(meta: &Metadata, communicators: &Communicators) -> HashMap<(ProcessId, Identity), MemberId> {
    meta.member_ids().filter_map(|id| Some(((meta[id].process, communicators.identity(meta, id)?), id))).collect()
}
