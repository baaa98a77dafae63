//! The last calls that a member made, as its framework remembers them. They need no probe, and reach back before any.
//!
//! Recordings and agents store these as JSON: add fields with defaults, and never rename one.

use serde::{Deserialize, Serialize};

use super::python::PythonFrame;
use super::{CollectiveKind, UnixNanos};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// The members by their ranks in the job, as `0-3`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub members: Option<String>,
    pub status: LastNumbers,
    /// It begins with the member's first call.
    pub is_whole: bool,
    /// Each sort of call once.
    pub operations: Vec<Operation>,
    /// Oldest first.
    pub calls: Vec<PastCall>,
}

/// The framework's own number of the last call to get that far. Transfers and collectives are numbered apart, and
/// either may be meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastNumbers {
    pub enqueued: Option<u64>,
    pub started: Option<u64>,
    pub completed: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Operation {
    /// As the framework spells it: `nccl:all_reduce`.
    pub name: String,
    /// A [`CollectiveKind::name`], or empty where the kind is not known.
    pub collective: String,
    /// The other end of a send or a receive, by its rank in the communicator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<u32>,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// The line that issued it, in the user's code or a framework's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer: Option<PythonFrame>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Tensor {
    pub sizes: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dtype: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PastCall {
    /// It rises over all the calls that one process makes through one library.
    pub number: u64,
    /// An index of the operations.
    pub operation: usize,
    /// Of a collective, where all members give it the same.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    /// The framework's number of a send or a receive. Those of one batch share it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transfer_seq: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_batched: bool,
    /// It is not over, and may be in one batch with the call before it. Some recorders do not mark batches.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_join_batch: bool,
    pub created: UnixNanos,
    /// When the framework noticed that it was over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completed: Option<UnixNanos>,
    pub state: CallState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallState {
    /// It has not completed, and nothing shows whether it has started.
    Enqueued,
    NotStarted,
    Started,
    Completed,
    /// The framework did not follow it, as it does not a call that is captured into a graph.
    #[default]
    #[serde(other)]
    Untracked,
}

impl CallState {
    pub fn is_pending(self) -> bool {
        matches!(self, Self::Enqueued | Self::NotStarted | Self::Started)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Enqueued => "enqueued",
            Self::NotStarted => "not started",
            Self::Started => "started",
            Self::Completed => "completed",
            Self::Untracked => "untracked",
        }
    }
}

impl Operation {
    pub fn kind(&self) -> Option<CollectiveKind> {
        CollectiveKind::from_name(&self.collective)
    }

    /// The tensors that must be alike on all members. Those of the other kinds differ by rank, or may.
    fn common_tensors(&self) -> &[Tensor] {
        use CollectiveKind::*;
        // The forms that take a list may have another size for each rank, and every rank has that list.
        let is_uneven = |own: &[Tensor], list: &[Tensor]| own.len() == 1 && list.iter().any(|it| *it != list[0]);
        match self.kind() {
            Some(AllGather) if is_uneven(&self.inputs, &self.outputs) => &self.outputs,
            Some(ReduceScatter) if is_uneven(&self.outputs, &self.inputs) => &self.inputs,
            Some(AllReduce | AllGather | Broadcast | Reduce) => &self.inputs,
            Some(ReduceScatter) => &self.outputs,
            _ => &[],
        }
    }

    pub fn common_elements(&self) -> Option<u64> {
        let elements = |tensor: &Tensor| tensor.sizes.iter().copied().fold(1, u64::saturating_mul);
        self.common_tensors().iter().map(elements).reduce(u64::saturating_add)
    }

    pub fn common_dtype(&self) -> Option<&str> {
        self.common_tensors().first()?.dtype.as_deref()
    }
}

impl History {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&PastCall, &Operation)> {
        self.calls.iter().filter_map(|call| Some((call, self.operations.get(call.operation)?)))
    }

    /// Whether its numbers are those of the member, whose next `Seq` this is. A library may count calls that its
    /// framework does not.
    pub fn counts_like(&self, next: Option<u64>) -> bool {
        self.calls.iter().rev().find_map(|call| call.seq?.checked_add(1)) == next
    }

    pub fn has_pending(&self) -> bool {
        self.calls.iter().any(|call| call.state.is_pending())
    }

    /// When a call was last made, or last found to be over.
    pub fn last_change(&self) -> Option<UnixNanos> {
        self.calls.iter().map(|call| call.completed.unwrap_or(call.created)).max()
    }

    /// Lets go of the calls that a later reading has too.
    pub fn keep_only_before(&mut self, later: &Self) {
        if let Some(oldest) = later.calls.first() {
            self.calls.retain(|call| call.created < oldest.created);
            self.calls.shrink_to_fit();
        }
    }

    pub fn shift(&mut self, shift: impl Fn(UnixNanos) -> UnixNanos) {
        for call in &mut self.calls {
            call.created = shift(call.created);
            call.completed = call.completed.map(&shift);
        }
    }
}
