//! ClickHouse: the rows that agents ship, and the queries that turn a job's rows into what the verdict rules need.

mod client;
mod queries;
mod roster;
mod rows;
mod state;

use std::time::Duration;

pub use client::{Client, ClientError, Server};
pub use rows::{Batch, CallRow, Rows, TABLES};
pub use state::{MemberState, Note, State};

use crate::analysis::{self, Report};
use crate::replay::cohort::NoSuchJob;
use crate::timeline::Timeline;
use crate::timeline::sorter::SpillError;

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Job(#[from] NoSuchJob),
    #[error(transparent)]
    Spill(#[from] SpillError),
}

/// The verdict on the `last` stretch of time in which the job made calls, and on what has happened since.
pub fn analyze(client: &Client, job: &str, last: Duration, baseline: Option<&Timeline>) -> Result<Report, FleetError> {
    let baseline = baseline.map(analysis::fold::facts).transpose()?;
    let (meta, facts) = queries::facts(client, roster::Roster::fetch(client, job, last)?)?;
    Ok(analysis::judge(&meta, &facts, baseline.as_ref()))
}
