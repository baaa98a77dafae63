//! What agents store as JSON, which every later release must read: add fields with defaults, and never rename one.

use serde::{Deserialize, Serialize};

use crate::analysis::facts::queue::Queue;
use crate::analysis::facts::rank::OpenCall;
use crate::analysis::facts::recent::Recent;
use crate::libraries;
use crate::libraries::communicators::{Evidence, Identity};
use crate::recording::{HostRecord, ProcessRecord};
use crate::timeline::snapshot::Look;
use crate::timeline::unread::Unread;
use crate::timeline::{CollectiveKind, ExitStatus, GapCause, Observed, UnixNanos};

/// Names a process or a member in the tables.
pub type Key = u64;

/// Where one process stands. Each replaces the one before.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    /// With the clocks as they were when this was written.
    pub host: HostRecord,
    /// How far the kernel says that its wall clock may be off, where NTP keeps it.
    pub clock_error_nanos: Option<u64>,
    pub process: ProcessRecord,
    pub first_seen: UnixNanos,
    pub last_call: Option<UnixNanos>,
    pub exited: Option<UnixNanos>,
    #[serde(default)]
    pub exit_status: Option<ExitStatus>,
    #[serde(default)]
    pub is_sampled: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unread: Vec<Unread>,
    /// For each probe set, its last unbroken stretch.
    pub observed: Vec<Observed>,
    pub members: Vec<MemberState>,
    /// The member and the peer of a send or a receive that may not be over.
    pub last_transfer: Option<(Key, u32)>,
    /// Its last calls, and those that it is inside. They are given only once it has gone quiet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recent: Option<Recent<Key>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open: Vec<OpenCall<Key>>,
    pub uses_graphs: bool,
    pub has_enqueue_timing: bool,
    pub warnings: Vec<String>,
    /// Its agent ships its facts as notes. Those of version 1 did not, and made their digests with another hash.
    #[serde(default)]
    pub ships_facts: bool,
    /// Its agent leaves `after` empty in the first call past a gap. Earlier ones gave the last call that they had seen.
    #[serde(default)]
    pub breaks_order_at_gaps: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberState {
    /// As in the `member` column.
    pub key: Key,
    pub identity: StoredIdentity,
    pub evidence: Evidence,
    /// Its last collective in each series: the kind, the `Seq` and the time.
    pub standings: Vec<(CollectiveKind, u64, UnixNanos)>,
}

/// An [`Identity`], with its library by name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredIdentity {
    library: String,
    address: u64,
    id: Option<u64>,
    rank: u32,
    size: u32,
}

impl From<Identity> for StoredIdentity {
    fn from(Identity { library, address, id, rank, size }: Identity) -> Self {
        Self { library: library.name.into(), address, id, rank, size }
    }
}

impl StoredIdentity {
    /// `None` for a library of a later release.
    pub fn known(&self) -> Option<Identity> {
        let &Self { address, id, rank, size, .. } = self;
        Some(Identity { library: libraries::comm_library(&self.library)?, address, id, rank, size })
    }
}

/// What is too rare to need a table of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Note {
    Snapshot {
        look: Box<Look>,
    },
    /// It ends at the note's time.
    Gap {
        set: Option<String>,
        from: UnixNanos,
        cause: GapCause,
        lost: u64,
    },
    /// This and the queue are also among the facts, where those are shipped.
    Failure {
        function: String,
        result: i32,
        count: u64,
    },
    Queue(Queue),
    #[serde(other)]
    Unknown,
}

impl Note {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Snapshot { .. } => "snapshot",
            Self::Gap { .. } => "gap",
            Self::Failure { .. } => "failure",
            Self::Queue(_) => "queue",
            Self::Unknown => "",
        }
    }
}
