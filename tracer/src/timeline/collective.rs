//! Collectives, in terms that hold for every communication library.

use serde::{Deserialize, Serialize};

use super::{MemberId, Text};

/// One rank's part in a collective, a send or a receive. What is unknown or does not apply is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collective {
    pub library: CommLibrary,
    pub kind: CollectiveKind,
    pub timing: Timing,
    /// The communicator, with this rank's place in it.
    pub member: Option<MemberId>,
    /// Equal on all members; see [`CommLibrary::counts_per_kind`].
    pub seq: Option<u64>,
    pub dtype: Option<Dtype>,
    /// Elements that this rank gives.
    pub elements_in: Option<u64>,
    /// Elements that this rank gets.
    pub elements_out: Option<u64>,
    pub splits_in: Option<Vec<u64>>,
    pub splits_out: Option<Vec<u64>>,
    /// In lower case: `sum`, `max`.
    pub reduce_op: Option<Text>,
    pub root: Option<u32>,
    /// Where a send goes, or a receive comes from.
    pub peer: Option<u32>,
    pub stream: Option<u64>,
    pub result: Option<i32>,
    /// Called between a group's start and end, so launched only at the end.
    pub grouped: bool,
    /// Recorded into a graph, so nothing ran at this time.
    pub captured: bool,
    /// Its buffers are in the host's memory.
    pub is_on_host: bool,
    /// The range that issued it: its id and its text.
    pub range: Option<(u64, Text)>,
}

impl Collective {
    pub fn new(library: CommLibrary, kind: CollectiveKind, timing: Timing) -> Self {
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
            reduce_op: None,
            root: None,
            peer: None,
            stream: None,
            result: None,
            grouped: false,
            captured: false,
            is_on_host: library == CommLibrary::Gloo,
            range: None,
        }
    }

    /// Sets the elements from a count of what one rank has for one other, as NCCL and HCCL take it.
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
        self.result.is_some_and(|result| self.library.is_error(result))
    }

    /// The series within its communicator that `seq` counts along.
    pub fn series(&self) -> Option<CollectiveKind> {
        self.library.counts_per_kind().then_some(self.kind)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommLibrary {
    Nccl,
    Ucc,
    Hccl,
    Gloo,
}

impl CommLibrary {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nccl => "nccl",
            Self::Ucc => "ucc",
            Self::Hccl => "hccl",
            Self::Gloo => "gloo",
        }
    }

    /// Whether `Seq` counts each kind of collective apart, rather than all of a communicator's together.
    pub fn counts_per_kind(self) -> bool {
        self == Self::Nccl
    }

    /// Whether a status code of this library reports a failure.
    pub fn is_error(self, result: i32) -> bool {
        const NCCL_IN_PROGRESS: i32 = 7;
        match self {
            Self::Nccl => result != 0 && result != NCCL_IN_PROGRESS,
            Self::Ucc => result < 0,
            Self::Hccl | Self::Gloo => result != 0,
        }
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
}

impl Timing {
    pub fn name(self) -> &'static str {
        match self {
            Self::HostEnqueue => "host enqueue",
            Self::HostCompletion => "host completion",
            Self::Device => "device",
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
