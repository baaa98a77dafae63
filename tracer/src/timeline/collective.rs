//! Collectives, in terms that hold for every communication library.

use serde::{Deserialize, Serialize};

use super::{MemberId, RangeRef, Status, Text};

/// One rank's part in a collective, a send or a receive. What is unknown or does not apply is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collective {
    /// The name of the library that was called.
    pub library: Text,
    pub kind: CollectiveKind,
    pub timing: Timing,
    /// The communicator, with this rank's place in it.
    pub member: Option<MemberId>,
    /// Equal on all members; see [`CommLibrary::series_of`].
    pub seq: Option<u64>,
    pub dtype: Option<Dtype>,
    /// Elements that this rank gives.
    pub elements_in: Option<u64>,
    /// Elements that this rank gets.
    pub elements_out: Option<u64>,
    pub splits_in: Option<Vec<u64>>,
    pub splits_out: Option<Vec<u64>>,
    /// Its sizes may differ from member to member by right, although its kind does not say so.
    pub may_be_uneven: bool,
    /// In lower case: `sum`, `max`.
    pub reduce_op: Option<Text>,
    pub root: Option<u32>,
    /// Where a send goes, or a receive comes from.
    pub peer: Option<u32>,
    pub stream: Option<u64>,
    pub status: Option<Status>,
    /// Called between a group's start and end, so launched only at the end.
    pub grouped: bool,
    /// It is not the first of its group, or nothing shows where groups begin.
    pub may_share_launch: bool,
    /// Recorded into a graph, so nothing ran at this time.
    pub captured: bool,
    /// Where its buffers are.
    pub memory: Memory,
    /// The range that issued it.
    pub range: Option<RangeRef>,
    /// The low bits of the number that its operations on the network have, if it has any.
    pub ticket: Option<u32>,
}

impl Collective {
    pub fn new(library: Text, kind: CollectiveKind, timing: Timing) -> Self {
        Self {
            library,
            kind,
            timing,
            member: None,
            seq: None,
            dtype: None,
            elements_in: None,
            elements_out: None,
            splits_in: None,
            splits_out: None,
            may_be_uneven: false,
            reduce_op: None,
            root: None,
            peer: None,
            stream: None,
            status: None,
            grouped: false,
            may_share_launch: false,
            captured: false,
            memory: Memory::Gpu,
            range: None,
            ticket: None,
        }
    }

    /// Sets the elements from a count of what one rank has for one other.
    pub fn count_per_rank(&mut self, count: u64, rank: Option<u32>, size: Option<u32>) {
        use CollectiveKind::*;
        let (one, all) = (Some(count), size.and_then(|size| count.checked_mul(size.into())));
        let at_root = all.filter(|_| rank.is_some() && rank == self.root);
        (self.elements_in, self.elements_out) = match self.kind {
            AllGather => (one, all),
            ReduceScatter => (all, one),
            AllToAll => (all, all),
            Gather => (one, at_root),
            Scatter => (at_root, one),
            Send => (one, None),
            Recv => (None, one),
            _ => (one, one),
        };
    }

    /// The size of the message: the larger of what this rank gives and gets.
    pub fn bytes(&self) -> Option<u64> {
        self.elements_in.max(self.elements_out)?.checked_mul(self.dtype?.size.into())
    }

    /// Whether all the members of its communicator take part, and it really ran.
    pub fn is_meeting(&self) -> bool {
        !self.kind.is_point_to_point() && !self.captured && !self.has_failed()
    }

    pub fn has_failed(&self) -> bool {
        self.status.is_some_and(|status| status.fault.is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    Host,
    Gpu,
    Npu,
}

/// How the communicators of one library behave. Each library declares its own.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommLibrary {
    /// Recordings and agents store it, so it never changes.
    pub name: &'static str,
    /// What a person calls one of its communicators.
    pub title: &'static str,
    /// `Seq` counts each kind of collective apart, rather than all of a communicator's together.
    pub counts_each_kind: bool,
    /// Its ids are random hashes, which no two jobs share. Otherwise they are small numbers that every job uses.
    pub has_random_ids: bool,
    /// The host sees each collective complete.
    pub shows_completion: bool,
    /// Its calls join a device's queue, so the host may be far ahead of them.
    pub runs_on_device: bool,
    /// Its communicators are a framework's groups around another library's, whose own are the ones to name.
    pub is_wrapper: bool,
    /// Some transfers add to the count that a look finds, so members may differ there by right.
    pub may_count_transfers: bool,
}

impl CommLibrary {
    /// The series within its communicator that the `Seq` of such a collective counts along.
    pub fn series_of(&self, kind: CollectiveKind) -> Option<CollectiveKind> {
        self.counts_each_kind.then_some(kind)
    }
}

/// What a collective's span measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Timing {
    /// The call that queues the work, and nothing of the work itself.
    HostEnqueue,
    /// From the post until the host saw it complete.
    HostCompletion,
    Device,
    /// From its first step on the network to its last, by samples.
    Network,
}

impl Timing {
    pub fn name(self) -> &'static str {
        match self {
            Self::HostEnqueue => "host enqueue",
            Self::HostCompletion => "host completion",
            Self::Device => "device",
            Self::Network => "network",
        }
    }
}

macro_rules! kinds {
    ($($variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum CollectiveKind {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl CollectiveKind {
            /// As Kineto spells it.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

kinds! {
    AllGather "allgather",
    AllGatherV "allgatherv",
    AllReduce "allreduce",
    AllToAll "alltoall",
    AllToAllV "alltoallv",
    Barrier "barrier",
    BatchSendRecv "batch_send_recv",
    Broadcast "broadcast",
    FanIn "fanin",
    FanOut "fanout",
    Gather "gather",
    GatherV "gatherv",
    Recv "recv",
    Reduce "reduce",
    ReduceScatter "reduce_scatter",
    ReduceScatterV "reduce_scatterv",
    Scatter "scatter",
    ScatterV "scatterv",
    Send "send",
}

impl CollectiveKind {
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv | Self::BatchSendRecv)
    }

    /// Whether its members may each move a different amount.
    pub fn is_uneven(self) -> bool {
        use CollectiveKind::*;
        self.is_point_to_point() || matches!(self, AllGatherV | AllToAllV | GatherV | ReduceScatterV | ScatterV)
    }

    /// Whether no member can complete it before every member has entered it.
    pub fn synchronizes(self) -> bool {
        matches!(self, Self::AllGather | Self::AllReduce | Self::AllToAll | Self::Barrier | Self::ReduceScatter)
    }
}

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dtype {
    /// As PyTorch spells it: `Float`, `BFloat16`.
    pub name: Text,
    pub size: u8,
}

impl Dtype {
    /// The type that PyTorch knows by `name`, or one named in its manner where it has none.
    pub fn named(name: &str, texts: &mut super::Texts) -> Option<Self> {
        let size = match name {
            "Bool" | "Byte" | "Char" | "HiFloat8" => 1,
            "Short" | "UInt16" | "Half" | "BFloat16" => 2,
            "Int" | "UInt32" | "Float" | "ComplexHalf" => 4,
            "Long" | "UInt64" | "Double" | "ComplexFloat" => 8,
            "Int128" | "UInt128" | "Float128" | "ComplexDouble" => 16,
            "ComplexFloat128" => 32,
            _ if name.starts_with("Float8_") => 1,
            _ => return None,
        };
        Some(Self { name: texts.intern(name), size })
    }
}
