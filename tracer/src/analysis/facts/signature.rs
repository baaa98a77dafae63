//! What all members of a collective must pass alike.

use serde::{Deserialize, Serialize};

use crate::timeline::{Collective, CollectiveKind, Text};

/// What is unknown is not compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Signature {
    pub kind: CollectiveKind,
    pub count: Option<u64>,
    pub dtype: Option<Text>,
    pub op: Option<Text>,
    pub root: Option<u32>,
    /// The kind and the `Seq` of the collective before it on this communicator, where each kind is numbered apart.
    pub after: Option<(CollectiveKind, u64)>,
}

impl Signature {
    pub fn of_kind(kind: CollectiveKind) -> Self {
        Self { kind, count: None, dtype: None, op: None, root: None, after: None }
    }

    pub fn of(collective: &Collective) -> Self {
        use CollectiveKind::*;
        let Collective { kind, elements_in, elements_out, .. } = *collective;
        let count = match kind {
            _ if collective.may_be_uneven => None,
            AllGather | Gather | Send | ReduceScatterV => elements_in,
            GatherV | ScatterV | AllToAllV | BatchSendRecv => None,
            _ => elements_out,
        };
        let dtype = collective.dtype.map(|dtype| dtype.name);
        Self { kind, count, dtype, op: collective.reduce_op, root: collective.root, after: None }
    }

    /// Whether two of these know different values for one field.
    pub fn disagree(mut signatures: impl Iterator<Item = Self>) -> bool {
        fn differs<T: PartialEq + Copy>(known: &mut Option<T>, other: Option<T>) -> bool {
            other.is_some_and(|other| *known.get_or_insert(other) != other)
        }
        let Some(mut all) = signatures.next() else { return false };
        signatures.any(|it| {
            it.kind != all.kind
                || differs(&mut all.count, it.count)
                || differs(&mut all.dtype, it.dtype)
                || differs(&mut all.op, it.op)
                || differs(&mut all.root, it.root)
                || differs(&mut all.after, it.after)
        })
    }
}
