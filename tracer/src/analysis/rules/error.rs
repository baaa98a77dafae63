//! `error`: a library call reported a failure.

use std::collections::BTreeMap;

use super::Processes;
use crate::analysis::facts::Facts;
use crate::analysis::facts::rank::Failure;
use crate::timeline::Metadata;

#[derive(Debug)]
pub struct Error {
    /// With the count of all processes.
    pub failure: Failure,
    pub processes: Processes,
}

pub fn find(meta: &Metadata, facts: &Facts) -> Vec<Error> {
    let mut errors = BTreeMap::new();
    for process in meta.process_ids() {
        for failure in &facts.of(process).failures {
            let new = || Error { failure: Failure { count: 0, ..failure.clone() }, processes: Processes::new() };
            let error = errors.entry((&failure.function, failure.code)).or_insert_with(new);
            error.failure.count = error.failure.count.saturating_add(failure.count);
            error.processes.insert(process);
        }
    }
    errors.into_values().collect()
}
