//! Where a communicator and a kernel plan keep what we read, from the code that NCCL itself reads it with.

use std::collections::BTreeSet;
use std::ops::Range;

use super::ASYNC_ERROR;
use crate::libraries::unanimous;
use crate::target::binary::{Address, Binary, Function};
use crate::target::code::{Action, Given, Value, actions, actions_of, first_actions};
use crate::timeline::unread::{Unread, Yield};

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
    /// Older releases, and RCCL builds that come of them, have none.
    pub hash: Option<u32>,
    pub rank: u32,
    pub size: u32,
    pub device: u32,
}

/// Before this, what lies before the rank is a pointer, or is not known to be a hash.
const FIRST_WITH_HASH: u64 = 21800;
/// Before this, the counts move only while a profiler plugin is loaded.
const FIRST_WITH_COUNTS: u64 = 22600;
/// Before this, two splits of one parent with one colour have one hash.
const FIRST_WITH_UNIQUE_HASHES: u64 = 22400;
/// A bound on the search through a file that has no symbols for its own functions.
const MAX_SEARCHED: usize = 2000;
const COMM_CHECK: &str = "_Z9CommCheckP8ncclCommPKcS2_";
const TASK_EVENTS: &str = "_Z27ncclProfilerStartTaskEventsP14ncclKernelPlan";

impl Layout {
    pub fn derive(binary: &Binary) -> Self {
        let version = version(binary);
        let identity = identity(binary, version >= Some(FIRST_WITH_HASH));
        let magic = magic(binary).filter(|&(_, end)| identity.is_some_and(|identity| identity.size < end));
        let room = identity.map(|identity| identity.size..magic.map_or(u32::MAX, |(_, end)| end));
        let counts = room.filter(|_| version >= Some(FIRST_WITH_COUNTS)).and_then(|room| counts(binary, room));
        let errors = error_sources(binary);
        Self {
            version,
            identity,
            counts,
            magic,
            persistent: persistent(binary),
            error: errors.first().and_then(|field| field.field_of(Value::argument(0))),
            proxy_error: errors.get(1).copied().and_then(proxy_error),
        }
    }

    /// As `2.28.9`. Before 2.9 the code had one digit fewer.
    pub fn shown_version(&self) -> Option<String> {
        let code = self.version?;
        let scale = if code < 10_000 { 1000 } else { 10_000 };
        Some(format!("{}.{}.{}", code / scale, code % scale / 100, code % 100))
    }

    pub fn unread(&self, what: Yield, why: &str) -> Unread {
        Unread { version: self.shown_version(), ..Unread::new(super::LIBRARY.name, what, why) }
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

/// Where the accessor of errors takes its answer from, in the order in which it tries them: the communicator, its proxy,
/// and in newer releases others.
fn error_sources(binary: &Binary) -> Vec<Value> {
    let Some(accessor) = binary.function(ASYNC_ERROR) else { return Vec::new() };
    let answers = first_actions(binary, &accessor, Given::default()).into_iter().filter_map(|action| match action {
        Action::Store { at, value, width: 4 } if at == Value::argument(1) => value.source(),
        _ => None,
    });
    let mut sources: Vec<_> = answers.collect();
    sources.dedup();
    sources
}

fn proxy_error(field: Value) -> Option<ProxyError> {
    let proxy = field.base().source()?.field_of(Value::argument(0))?;
    Some(ProxyError { proxy, error: field.field_of(field.base())? })
}

/// The hash, rank, size and device lie side by side. No accessor gives the hash, so it is taken to be in its place only
/// where the other three are in theirs.
fn identity(binary: &Binary, has_hash: bool) -> Option<Identity> {
    let rank = accessed(binary, "ncclCommUserRank")?;
    let (size, device) = (accessed(binary, "ncclCommCount")?, accessed(binary, "ncclCommCuDevice")?);
    let is_sound = rank % 8 == 0 && [size, device].map(|offset| offset.wrapping_sub(rank)) == [4, 8];
    is_sound.then_some(Identity { hash: rank.checked_sub(8).filter(|_| has_hash), rank, size, device })
}

/// Whether what was read as a hash can be one. A pointer is aligned, and has its highest bits clear.
pub fn may_be_hash(value: u64) -> bool {
    value >> 48 != 0 || !value.is_multiple_of(8)
}

/// The array that launching a plan adds one to. In a stripped file, any function that a launch reaches may do that.
fn counts(binary: &Binary, room: Range<u32>) -> Option<u32> {
    let actions = match binary.function(TASK_EVENTS) {
        Some(function) => actions(binary, &function),
        None => actions_reached_from(binary, binary.function("ncclGroupEnd")?),
    };
    let of_plan = |pointer: Value| pointer.source().and_then(|at| at.field_of(Value::argument(0))).is_some();
    unanimous(actions.into_iter().filter_map(|action| {
        let at = match action {
            Action::Store { at, .. } => at,
            // On arm64 an atomic addition is a call to one of the compiler's helpers.
            Action::Call { arguments: [one, at, ..], .. } if one == Value::constant(1) => at,
            _ => return None,
        };
        at.array_of(at.base(), 8).filter(|offset| of_plan(at.base()) && room.contains(offset))
    }))
}

/// Those of the functions that it calls or takes the address of, and so on. Nothing if there are too many.
fn actions_reached_from(binary: &Binary, start: Function) -> Vec<Action> {
    let mut seen = BTreeSet::from([start.address]);
    let mut pending = vec![start];
    let mut all = Vec::new();
    while let Some(function) = pending.pop() {
        let own = actions(binary, &function);
        pending.extend(own.iter().filter_map(|action| named(binary, action)).filter(|it| seen.insert(it.address)));
        all.extend(own);
        if seen.len() > MAX_SEARCHED {
            return Vec::new();
        }
    }
    all
}

/// The function that an action calls, or takes the address of.
fn named(binary: &Binary, action: &Action) -> Option<Function> {
    match *action {
        Action::Call { callee, .. } => callee.function(binary),
        Action::Constant(address) if binary.is_code(Address(address)) => {
            binary.function_at(Address(address)).filter(|function| function.address.0 == address)
        }
        _ => None,
    }
}

/// Every accessor has its communicator checked, which a stripped file has no symbol for.
fn magic(binary: &Binary) -> Option<(u64, u32)> {
    if let Some(check) = binary.function(COMM_CHECK) {
        return magic_in(&actions(binary, &check));
    }
    let accessor = actions_of(binary, "ncclCommCount");
    let checks = accessor.iter().filter_map(|action| match action {
        Action::Call { callee, arguments, .. } if arguments[0] == Value::argument(0) => callee.function(binary),
        _ => None,
    });
    unanimous(checks.filter_map(|check| magic_in(&actions(binary, &check)))).or_else(|| magic_in(&accessor))
}

fn magic_in(check: &[Action]) -> Option<(u64, u32)> {
    let first = Value::argument(0).load();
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
