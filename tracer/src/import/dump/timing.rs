//! When the dumps were taken. They do not say, and a file's own time may be that of a copy.

use std::collections::BTreeMap;

use super::Dump;
use crate::timeline::history::{CallState, History};
use crate::timeline::snapshot::Snapshot;
use crate::timeline::{CollectiveKind, Metadata, Standing, UnixNanos};

/// PyTorch's own, for NCCL.
const DEFAULT_TIMEOUT_NANOS: u64 = 600_000_000_000;

/// Each snapshot comes with the time of its file. No job waits for longer than its timeout, and one that is seen to move
/// has not waited at all.
pub fn correct(snapshots: &mut [Snapshot], dumps: &[Dump], meta: &Metadata) {
    let timeout = dumps.iter().filter_map(|dump| dump.timeout_nanos).max().unwrap_or(DEFAULT_TIMEOUT_NANOS);
    let calls = || snapshots.iter().flat_map(|it| it.look.histories()).flat_map(|history| &history.calls);
    let oldest_pending = calls().filter(|call| call.state.is_pending()).map(|call| call.created).min();
    let deadline = oldest_pending.or(calls().map(|call| call.created).max()).map(|time| time.plus(timeout));
    let is_moving = dumps.iter().any(has_just_completed) || is_one_overtaken(snapshots, meta, timeout);
    for snapshot in snapshots {
        let Some(changed) = snapshot.look.histories().filter_map(History::last_change).max() else { continue };
        let latest = if is_moving { changed } else { deadline.unwrap_or(changed) };
        snapshot.time = snapshot.time.min(latest).max(changed);
    }
}

/// The watchdog retires a call within a tenth of a second.
fn has_just_completed(dump: &Dump) -> bool {
    dump.contents.entries.iter().any(|entry| entry.completed.is_some() && !entry.is_retired)
}

/// Whether a rank has completed a collective that another's dump is too early to have.
fn is_one_overtaken(snapshots: &[Snapshot], meta: &Metadata, timeout: u64) -> bool {
    let mut lowest: BTreeMap<_, u64> = BTreeMap::new();
    for standing in snapshots.iter().flat_map(|snapshot| &snapshot.look.members) {
        for (_, next) in standing.enqueued() {
            lowest.entry((&standing.library, standing.id)).and_modify(|it| *it = next.min(*it)).or_insert(next);
        }
    }
    let has_overtaken = |written: UnixNanos, standing: &Standing| {
        let Some(&lowest) = lowest.get(&(&standing.library, standing.id)) else { return false };
        let shows_failure = standing.member.is_some_and(|member| meta[member].library.runs_on_device);
        standing.history.iter().flat_map(History::iter).any(|(call, operation)| {
            // Gloo retires a call that has timed out as it does any other.
            let has_completed =
                call.state == CallState::Completed && (shows_failure || written < call.created.plus(timeout));
            has_completed && call.seq >= Some(lowest) && operation.kind().is_some_and(CollectiveKind::synchronizes)
        })
    };
    snapshots.iter().any(|it| it.look.members.iter().any(|standing| has_overtaken(it.time, standing)))
}
