//! Turns recordings into a timeline: splits them by process, replays each process by itself, and merges the results.

mod calls;
mod capture;
pub mod identity;
mod index;
mod network;
mod plugin;
mod process;
mod stacks;
#[cfg(any(test, feature = "lab"))]
pub mod synthetic;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use capture::CaptureNotes;
pub use capture::{CaptureReplay, Settings};
use identity::cohort::{Census, Choice, NoSuchJob};
use identity::{Drift, Merge};
pub use index::{Capture, Index};
pub use process::ProcessReplay;
use process::Replayed;

use crate::os::parallel;
use crate::recording::ReadError;
use crate::timeline::sorter::SpillError;
use crate::timeline::{Builder, HostId, Item, Store};

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: ReadError },
    #[error("{} is a recording with no whole frame, so it holds nothing\n  Record again, or copy the file again.", .0.display())]
    Empty(PathBuf),
    #[error(transparent)]
    Job(#[from] NoSuchJob),
    #[error(transparent)]
    Spill(#[from] SpillError),
}

/// One thread's work: some of the processes of one capture.
struct Share<'a> {
    capture: &'a Capture<'a>,
    host: Option<HostId>,
    settings: Settings,
}

/// The timeline so far, and what must still be done to its items.
pub fn load(
    paths: &[PathBuf],
    choice: &Choice,
    filter: Option<fn(&Item) -> bool>,
    may_be_empty: impl Fn(&Path) -> bool,
) -> Result<(Builder, Drift), ReplayError> {
    let index = Index::of(paths)?;
    let mut merge = Merge::default();
    merge.builder.filter = filter;
    for &path in &index.empty {
        if !may_be_empty(path) {
            return Err(ReplayError::Empty(path.into()));
        }
        merge.builder.meta.warn(format!("{} holds nothing", path.display()));
    }
    let cohort = Census::take(&index.captures, choice)?.cohort(choice)?;
    merge.builder.meta.other_jobs.clone_from(&cohort.other_jobs);

    let store = Arc::<Store>::default();
    let total_bytes: u64 = index.captures.iter().map(Capture::bytes).sum();
    let mut shares = Vec::new();
    for capture in index.captures.iter().filter(|capture| !cohort.foreign.contains(&capture.id)) {
        // Captures of one host go by one reading of its clocks, so that their times agree exactly.
        let host = capture.host.as_ref().map(|record| merge.host(record));
        let clock = host.map(|host| merge.builder.meta[host].clock.clone()).unwrap_or_default();
        let share_count = (parallel::threads() as u64 * capture.bytes()).div_ceil(total_bytes.max(1)).max(1) as u32;
        for share in 0..share_count {
            let left_out = cohort.left_out_of(capture.id);
            let settings =
                Settings { store: Some(store.clone()), filter, clock: clock.clone(), share, share_count, left_out };
            shares.push(Share { capture, host, settings });
        }
    }
    let mut replays = parallel::try_map(&shares, Share::replay)?.into_iter();
    for own in shares.chunk_by(|a, b| a.capture.id == b.capture.id) {
        merge_capture(&mut merge, &own[0], replays.by_ref().take(own.len()));
    }

    for warning in index.warnings {
        merge.builder.meta.warn(warning);
    }
    let drift = merge.conclude();
    let meta = &mut merge.builder.meta;
    if meta.lost > 0 {
        meta.warn(format!("{} probe hits were lost to a full buffer; a larger --buffer-size holds more", meta.lost));
    }
    merge.add_plugins()?;
    Ok((merge.builder, drift))
}

struct ReplayedShare {
    notes: CaptureNotes,
    processes: Vec<Replayed>,
}

impl Share<'_> {
    fn replay(&self) -> Result<ReplayedShare, ReplayError> {
        let mut replay = CaptureReplay::new(self.settings.clone());
        let mut processes = Vec::new();
        for frame in self.capture.contents() {
            let (number, content) = frame?;
            replay.frame(number, &content);
            for process in replay.take_ended() {
                processes.push(process.finish()?);
            }
        }
        replay.end_all();
        for process in replay.take_ended() {
            processes.push(process.finish()?);
        }
        Ok(ReplayedShare { notes: replay.notes, processes })
    }
}

fn merge_capture(merge: &mut Merge, share: &Share, replays: impl Iterator<Item = ReplayedShare>) {
    // Every share has read all that is about the capture as a whole.
    let mut notes = CaptureNotes::default();
    let mut processes = Vec::new();
    for replayed in replays {
        notes = replayed.notes;
        processes.extend(replayed.processes);
    }
    let meta = &mut merge.builder.meta;
    for warning in notes.warnings {
        meta.warn(warning);
    }
    if !notes.has_ended && !share.capture.is_rolling() {
        meta.warn(format!("{} ends early: the tracer was killed or the file was cut", share.capture.path().display()));
    }
    meta.overhead = [meta.overhead, notes.overhead].into_iter().flatten().reduce(f64::max);
    let Some(host) = share.host else { return };
    for reading in notes.readings {
        meta[host].clock.add(reading);
    }
    processes.sort_by_key(|process| process.order);
    for process in processes {
        merge.add(host, process);
    }
    merge.keep_plugin_traces(host, notes.plugin_traces);
}
