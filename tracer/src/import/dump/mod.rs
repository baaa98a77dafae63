//! The dumps that PyTorch writes on a timeout. Each becomes a look at its rank, with histories and no threads.

mod file;
mod groups;
mod pickle;
mod timing;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::UNIX_EPOCH;

pub use file::{is_dump, may_be_pickle};

use super::ImportError;
use super::find::Input;
use crate::libraries::torch::backends::{self, Class};
use crate::libraries::torch::recorder::{Contents, SWITCH};
use crate::os::parallel;
use crate::timeline::align::ASSUMED_NANOS;
use crate::timeline::snapshot::{Look, Snapshot};
use crate::timeline::{Host, Metadata, Process, UnixNanos};

/// One recorder of one rank.
struct Dump {
    rank: u32,
    class: &'static Class,
    contents: Contents,
    timeout_nanos: Option<u64>,
    modified: UnixNanos,
}

pub fn read(inputs: &[Input], meta: &mut Metadata) -> Result<(), ImportError> {
    let mut dumps = Vec::new();
    let mut failures = Vec::new();
    for (input, dump) in inputs.iter().zip(parallel::try_map(inputs, |input| Ok::<_, ImportError>(open(input)))?) {
        match dump {
            Ok(dump) if meta.processes.iter().any(|process| process.rank == Some(dump.rank)) => {
                meta.warn(format!("{} is left out, since its rank is in a recording too", input.shown.display()));
            }
            Ok(dump) => dumps.push(dump),
            Err(failure) => failures.push(failure),
        }
    }
    // A rank that is killed as it writes leaves a broken dump, and the others are worth a verdict.
    if dumps.is_empty() && meta.processes.is_empty() && !failures.is_empty() {
        return Err(failures.remove(0));
    }
    for failure in failures {
        meta.warn(format!("left out: {}", failure.to_string().lines().next().unwrap_or_default()));
    }
    if !dumps.is_empty() {
        add(&latest_of_each(dumps), meta);
    }
    Ok(())
}

fn open(input: &Input) -> Result<Dump, ImportError> {
    let file::Dump { contents, timeout_nanos } = file::read(&input.open()?)?;
    let rank = rank_of(&input.shown).ok_or_else(|| ImportError::UnnumberedDump(input.shown.clone()))?;
    let class = contents.entries.iter().find_map(|entry| backends::of_entry(&entry.name));
    let modified = input.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    Ok(Dump {
        rank,
        class: class.unwrap_or(&backends::NCCL),
        contents,
        timeout_nanos,
        modified: UnixNanos(0).plus(modified.as_nanos() as u64),
    })
}

/// PyTorch ends a dump's name with the rank, and writes it nowhere else. A user may add a host's name or a date.
fn rank_of(path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    let numbers = |text: &str| -> Vec<u32> {
        text.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
    };
    match name.rsplit_once("rank") {
        Some((_, rest)) => numbers(rest).first().copied(),
        None => numbers(&name).last().copied(),
    }
}

/// A rank may have been dumped twice, or in both forms. Of two that end alike, a pickle has the stacks too.
fn latest_of_each(mut dumps: Vec<Dump>) -> Vec<Dump> {
    dumps.sort_by_key(|dump| {
        let last = dump.contents.entries.last();
        let completed = dump.contents.entries.iter().filter(|entry| entry.is_retired).count();
        (last.map(|entry| entry.created), completed, last.is_some_and(|entry| entry.issuer.is_some()))
    });
    let by_recorder: BTreeMap<_, _> = dumps.into_iter().map(|dump| ((dump.rank, dump.class.name), dump)).collect();
    by_recorder.into_values().collect()
}

fn add(dumps: &[Dump], meta: &mut Metadata) {
    if dumps.iter().all(|dump| dump.contents.entries.is_empty()) {
        meta.warn(format!("the dumps hold no call; start the job with {SWITCH}"));
    }
    let mut host = Host::default();
    host.clock.uncertainty_nanos = Some(ASSUMED_NANOS);
    host.clock.is_assumed = true;
    let host = meta.add_host(host);
    let groups = groups::Groups::of(dumps);
    let mut snapshots = Vec::new();
    for own in dumps.chunk_by(|a, b| a.rank == b.rank) {
        let process =
            Process { rank: Some(own[0].rank), world_size: groups.world_size, ..Process::new(host, 0, "dump") };
        let process = meta.add_process(process);
        let members = groups.admit(own, process, meta);
        let time = own.iter().map(|dump| dump.modified).max().unwrap_or_default();
        snapshots.push(Snapshot {
            process,
            time,
            look: Look { is_dump: true, has_library: true, members, ..Look::default() },
        });
    }
    timing::correct(&mut snapshots, dumps, meta);
    for snapshot in snapshots {
        meta.cover(snapshot.time, snapshot.time);
        meta.snapshots.push(snapshot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_is_taken_from_the_name_of_the_file() {
        let names = ["nccl_trace_rank_12", "n07/rank12.json.gz", "trace_12", "job4711_rank_12 (1).pkl", "Rank-12_n07"];
        assert_eq!(names.map(|name| rank_of(Path::new(name))), [Some(12); 5]);
        assert_eq!(rank_of(Path::new("7/dump.json")), None);
    }
}
