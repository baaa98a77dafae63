//! ClickHouse: the rows that agents ship, and the queries that turn a job's rows into what the verdict rules need.

mod client;
mod joins;
mod roster;
mod rows;
mod shipped;
mod state;
mod version1;

use std::time::Duration;

pub use client::{Client, ClientError, Server};
use roster::Roster;
pub use rows::{Batch, CallRow, Owner, Rows, TABLES};
pub use state::{Key, MemberState, Note, State};

use crate::analysis::facts::Facts;
use crate::replay::identity::cohort::NoSuchJob;
use crate::timeline::Metadata;

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Job(#[from] NoSuchJob),
}

/// The evidence on the `last` stretch of time in which the job made calls, and on what has happened since.
pub fn fetch(client: &Client, job: &str, last: Duration) -> Result<(Metadata, Facts), FleetError> {
    let mut roster = Roster::fetch(client, job, last)?;
    let shipped = shipped::facts(client, &roster)?;
    let mut facts = Facts { ranks: shipped.ranks, ..Facts::default() };
    roster.meta.gaps.extend(shipped.restarts);
    for (member, own) in facts.members() {
        roster.meta[member].has_calls |= own.calls > 0;
    }
    joins::add(client, &mut roster, &mut facts)?;
    Ok((roster.meta, facts))
}
