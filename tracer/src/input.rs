//! Turns the files and folders that a user names into one timeline.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::timeline::sorter::SpillError;
use crate::timeline::Timeline;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The folder for a record of each step of the Ascend correlation.
    pub diagnostics: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Spill(#[from] SpillError),
    #[error(transparent)]
    Replay(#[from] crate::replay::ReplayError),
}

/// Loads every input, known by its content, and links them to each other.
pub fn load(paths: &[PathBuf], _options: &Options) -> Result<Timeline, InputError> {
    let mut recordings = Vec::new();
    for path in paths {
        collect(path, &mut recordings).map_err(|cause| InputError::Read { path: path.clone(), cause })?;
    }
    let (builder, drift) = crate::replay::load(&recordings, |path| !paths.iter().any(|named| named == path))?;
    let timeline = builder.finish()?;
    if drift.is_empty() {
        return Ok(timeline);
    }
    Ok(timeline.rewrite(|mut item, builder| {
        drift.apply(&mut item);
        builder.push(&item)
    })?)
}

fn collect(path: &Path, recordings: &mut Vec<PathBuf>) -> io::Result<()> {
    if path.is_dir() {
        let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        return entries.iter().try_for_each(|entry| collect(entry, recordings));
    }
    let mut head = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut head)?;
    if head == b"TREC" {
        recordings.push(path.into());
    }
    Ok(())
}
