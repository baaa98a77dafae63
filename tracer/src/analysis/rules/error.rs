//! `error`: a library reported a failure. Where that only says that a peer or the network failed, the rank is a witness.

use std::collections::BTreeMap;

use crate::analysis::Evidence;
use crate::analysis::facts::rank::Failure;
use crate::analysis::job::{Rank, Ranks};
use crate::timeline::{AsyncError, Fault};

#[derive(Debug)]
pub struct Error {
    /// With the count of all ranks.
    pub failure: Failure,
    pub ranks: Ranks,
}

pub fn find(evidence: &Evidence) -> Vec<Error> {
    let Evidence { meta, facts, situation, job, .. } = evidence;
    let mut errors = BTreeMap::new();
    let mut add = |rank, failure: &Failure| {
        let new = || Error { failure: Failure { count: 0, ..failure.clone() }, ranks: Ranks::new() };
        let error = errors.entry((failure.function.clone(), failure.code)).or_insert_with(new);
        error.failure.count = error.failure.count.saturating_add(failure.count);
        error.ranks.insert(rank);
    };
    for process in meta.process_ids() {
        let failures = &facts.of(process).failures;
        // Which of a process's ranks made a call is not kept.
        let own = Rank::of(meta, process);
        let own = if job.shares_process(own) { Rank { number: None, process } } else { own };
        for failure in failures {
            add(own, failure);
        }
        for standing in situation.look(process).iter().flat_map(|look| &look.members) {
            let Some(AsyncError { function, code, meaning }) = standing.error.clone() else { continue };
            if failures.iter().all(|known| known.code != code) {
                let failure = Failure { function, code, fault: Fault::Peer, meaning, is_asynchronous: true, count: 1 };
                add(standing.member.map_or(own, |member| job.owner(member)), &failure);
            }
        }
    }
    errors.into_values().collect()
}
