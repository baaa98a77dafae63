//! What a library that a process has loaded did not yield.
//!
//! Recordings and agents store these as JSON: add fields with defaults, and never rename one.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Unread {
    /// As its package is called.
    pub library: String,
    pub version: Option<String>,
    pub what: Yield,
    pub why: String,
}

/// What a library can give. The one that matters most comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Yield {
    Calls,
    /// Who is in each, and at which rank.
    Communicators,
    /// A framework's process groups, above the communicators.
    Groups,
    Counts,
    Arguments,
    History,
    Steps,
    Queues,
    Stacks,
    Connections,
    Launches,
    /// Something that a later release names.
    #[default]
    #[serde(other)]
    Other,
}

impl Unread {
    pub fn new(library: &str, what: Yield, why: impl Into<String>) -> Self {
        Self { library: library.into(), version: None, what, why: why.into() }
    }
}
