//! Where a communicator and a kernel plan keep what we read, from the code that NCCL itself reads it with.

use super::ASYNC_ERROR;
use crate::libraries::unanimous;
use crate::target::binary::Binary;
use crate::target::code::{Action, Value, actions_of};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// As `NCCL_VERSION_CODE`: 22705.
    pub version: Option<u64>,
    pub identity: Option<Identity>,
    /// `seqNumber`, which has a 64-bit count for each function.
    pub counts: Option<u32>,
    /// The value that a live communicator starts with, and where it is repeated at its end.
    pub magic: Option<(u64, u32)>,
    /// In a plan, the flag that says that it is being captured into a graph.
    pub persistent: Option<u32>,
    /// `asyncResult`, and the one that the network's proxy has for itself.
    pub error: Option<u32>,
    pub proxy_error: Option<ProxyError>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProxyError {
    /// In a communicator, the pointer to its proxy.
    pub proxy: u32,
    pub error: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub hash: u32,
    pub rank: u32,
    pub size: u32,
    pub device: u32,
}

/// Before this, the counts move only while a profiler plugin is loaded.
const FIRST_WITH_COUNTS: u64 = 22600;
/// Before this, two splits of one parent with one colour have one hash.
const FIRST_WITH_UNIQUE_HASHES: u64 = 22400;
const TASK_EVENTS: &str = "_Z27ncclProfilerStartTaskEventsP14ncclKernelPlan";

impl Layout {
    pub fn derive(binary: &Binary) -> Self {
        let (version, identity) = (version(binary), identity(binary));
        let magic = magic(binary).filter(|&(_, end)| identity.is_some_and(|identity| identity.size < end));
        let counts = counts(binary).filter(|&counts| {
            let is_inside = identity.is_some_and(|it| it.size < counts) && magic.is_none_or(|(_, end)| counts < end);
            is_inside && version >= Some(FIRST_WITH_COUNTS)
        });
        let error = accessed(binary, ASYNC_ERROR);
        Self {
            version,
            identity,
            counts,
            magic,
            persistent: persistent(binary),
            error,
            proxy_error: proxy_error(binary),
        }
    }

    pub fn has_unique_hashes(&self) -> bool {
        self.version >= Some(FIRST_WITH_UNIQUE_HASHES)
    }

    pub fn should_have_counts(&self) -> bool {
        self.version >= Some(FIRST_WITH_COUNTS)
    }
}

fn version(binary: &Binary) -> Option<u64> {
    unanimous(actions_of(binary, "ncclGetVersion").into_iter().filter_map(|action| match action {
        Action::Store { at, value, width: 4 } if at == Value::argument(0) => value.as_constant(),
        _ => None,
    }))
}

/// The field of the communicator that an accessor copies to its second argument.
fn accessed(binary: &Binary, accessor: &str) -> Option<u32> {
    unanimous(actions_of(binary, accessor).into_iter().filter_map(|action| match action {
        Action::Store { at, value, width: 4 } if at == Value::argument(1) => {
            value.source()?.field_of(Value::argument(0))
        }
        _ => None,
    }))
}

/// What the accessor of errors gives where the communicator itself has none.
fn proxy_error(binary: &Binary) -> Option<ProxyError> {
    unanimous(actions_of(binary, ASYNC_ERROR).into_iter().filter_map(|action| match action {
        Action::Store { at, value, width: 4 } if at == Value::argument(1) => {
            let field = value.source()?;
            let proxy = field.base().source()?.field_of(Value::argument(0))?;
            Some(ProxyError { proxy, error: field.field_of(field.base())? })
        }
        _ => None,
    }))
}

/// Every release has had the hash, rank, size and device side by side. No accessor gives the hash, so it is taken to be
/// in its place only where the other three are in theirs.
fn identity(binary: &Binary) -> Option<Identity> {
    let rank = accessed(binary, "ncclCommUserRank")?;
    let (size, device) = (accessed(binary, "ncclCommCount")?, accessed(binary, "ncclCommCuDevice")?);
    let is_sound = rank % 8 == 0 && [size, device].map(|offset| offset.wrapping_sub(rank)) == [4, 8];
    is_sound.then_some(Identity { hash: rank.checked_sub(8)?, rank, size, device })
}

/// The array that launching a plan adds one to.
fn counts(binary: &Binary) -> Option<u32> {
    let of_plan = |pointer: Value| pointer.source().and_then(|at| at.field_of(Value::argument(0))).is_some();
    let actions = actions_of(binary, TASK_EVENTS);
    unanimous(actions.into_iter().filter_map(|action| {
        let at = match action {
            Action::Store { at, .. } => at,
            // On arm64 an atomic addition is a call to one of the compiler's helpers.
            Action::Call { arguments: [one, at, ..], .. } if one == Value::constant(1) => at,
            _ => return None,
        };
        at.array_of(at.base(), 8).filter(|_| of_plan(at.base()))
    }))
}

fn magic(binary: &Binary) -> Option<(u64, u32)> {
    let (check, first) = (actions_of(binary, "_Z9CommCheckP8ncclCommPKcS2_"), Value::argument(0).load());
    let compared_with = |wanted: Value| {
        check.iter().filter_map(move |action| match *action {
            Action::Compare(one, other) | Action::Compare(other, one) if one == wanted => Some(other),
            _ => None,
        })
    };
    let magic = unanimous(compared_with(first).filter_map(Value::as_constant))?;
    let others = compared_with(Value::constant(magic)).chain(compared_with(first));
    Some((magic, unanimous(others.filter_map(|it| it.source()?.field_of(Value::argument(0))).filter(|&at| at > 0))?))
}

/// Reclaiming a plan starts with the work that only a captured one needs, and the flag is the first of its flags.
fn persistent(binary: &Binary) -> Option<u32> {
    let flags = |symbol, argument| {
        actions_of(binary, symbol).into_iter().filter_map(move |action| match action {
            Action::Load { at, width: 1 } => at.field_of(Value::argument(argument)),
            _ => None,
        })
    };
    let reclaimed = flags("_ZL11reclaimPlanP8ncclCommP16ncclCommCallback", 1).min()?;
    // The launch path tests this flag, or the one after it.
    let tested = flags("_Z28ncclLaunchKernelAfter_NoCudaP8ncclCommP14ncclKernelPlan", 1).min()?;
    (tested.wrapping_sub(reclaimed) < 8).then_some(reclaimed)
}
