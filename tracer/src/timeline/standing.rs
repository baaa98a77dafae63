//! Where one member of a communicator stands, in terms that hold for every library.
//!
//! Recordings and agents store these as JSON: add fields with defaults, and never rename one.

use serde::{Deserialize, Serialize};

use super::connections::Connections;
use super::history::History;
use super::{CollectiveKind, MemberId, ProcessGroup};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    /// A [`super::CommLibrary::name`].
    pub library: String,
    /// The library's id, which is equal on all members.
    pub id: u64,
    /// No other communicator has this id, or where the id comes from a group's name, no other of its world.
    pub is_unique: bool,
    /// Equal on all members where it is known: a digest of the store at which they met.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<u64>,
    /// Where it lies in the process, which tells twins apart.
    pub address: u64,
    pub rank: u32,
    /// Zero where it is not known, as of a subgroup of gloo in a dump.
    pub size: u32,
    /// Empty where the library keeps no count that members agree on.
    pub series: Vec<Series>,
    pub in_flight: Vec<InFlight>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_group: Option<ProcessGroup>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<AsyncError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connections: Option<Connections>,
    /// Filled in when the recording is loaded.
    #[serde(skip)]
    pub member: Option<MemberId>,
}

/// A failure that no call has returned: the library keeps it until the job asks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AsyncError {
    /// The function that the job asks with.
    pub function: String,
    pub code: i32,
    pub meaning: Option<String>,
}

/// How far the collectives that are numbered together have got. Each count is the `Seq` of the next to get that far,
/// and `None` where it is not known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Series {
    /// A [`CollectiveKind::name`], or `None` where all kinds are numbered together.
    pub collective: Option<String>,
    /// By the host.
    pub enqueued: Option<u64>,
    /// By the device or the network.
    pub started: Option<u64>,
    pub completed: Option<u64>,
}

/// A collective, a send or a receive that was handed to the library and has not completed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InFlight {
    /// A [`CollectiveKind::name`], or other words where the kind is not known.
    pub collective: String,
    pub seq: Option<u64>,
    /// The other end of a send or a receive, by its rank in the communicator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<u32>,
}

impl Series {
    pub fn enqueued(kind: Option<CollectiveKind>, count: u64) -> Self {
        Self { collective: kind.map(|kind| kind.name().into()), enqueued: Some(count), ..Self::default() }
    }
}

impl Standing {
    /// What the host has enqueued in each series that this release knows.
    pub fn enqueued(&self) -> impl Iterator<Item = (Option<CollectiveKind>, u64)> {
        self.series.iter().filter_map(|series| match &series.collective {
            Some(name) => Some((Some(CollectiveKind::from_name(name)?), series.enqueued?)),
            None => Some((None, series.enqueued?)),
        })
    }
}
