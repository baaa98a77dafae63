//! Turns the files and folders that a user names into one timeline. Each dialect of trace has a folder, with its reader
//! and its join to the recordings.

pub mod ascend;
mod document;
mod dump;
mod event;
mod find;
mod kineto;
mod line_up;
mod walk;

use std::io;
use std::path::{Path, PathBuf};

use ascend::Profile;
use ascend::join::{Diagnostics, Tasks};
use document::{Dialect, Document, MAX_EXPANSION};
use find::Found;
use line_up::Lineup;

use crate::os::user;
use crate::replay::identity::cohort::{Choice, NoSuchJob};
use crate::replay::identity::{Drift, job_name, roles};
use crate::replay::{self, ReplayError};
use crate::timeline::sorter::SpillError;
use crate::timeline::{Builder, Item, Job, Metadata, RereadError, Timeline, align};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The folder for a record of each step of the Ascend correlation.
    pub diagnostics: Option<PathBuf>,
    pub choice: Choice,
    /// The items that are needed, where no other tool's trace has to be linked to them.
    pub filter: Option<fn(&Item) -> bool>,
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot read {}: {cause}\n  Check the path, and that you may read it. A recording belongs to the user who made it.", path.display())]
    Open { path: PathBuf, cause: io::Error },
    #[error("{} holds no recording and no trace\n  For an msprof folder, run `msprof --export=on --output=FOLDER` first.", .0.display())]
    EmptyFolder(PathBuf),
    #[error("{} is empty\n  Export or copy it again.", .0.display())]
    Empty(PathBuf),
    #[error("{} is not a recording or a trace: {why}\n  An input is a .trec file, a Kineto trace, a trace_view.json, an msprof folder, or a Flight Recorder dump.", path.display())]
    Foreign { path: PathBuf, why: &'static str },
    #[error("{} is cut short at byte {at}\n  Wait until its writer has finished, or copy it again.", path.display())]
    Cut { path: PathBuf, at: usize },
    #[error("{} became shorter as it was read\n  Leave an input as it is until the command ends.", .0.display())]
    Shrunk(PathBuf),
    #[error("{} is damaged near byte {at}: {why}\n  Export or copy it again.", path.display())]
    Damaged { path: PathBuf, at: usize, why: String },
    #[error("{} expands more than {MAX_EXPANSION} times, which no trace does\n  If it is one, gunzip it first.", .0.display())]
    Bomb(PathBuf),
    #[error("{} cannot be read as a Flight Recorder dump: {why}\n  Copy it again, byte for byte. Dumps of PyTorch 2.4 and later are read.", path.display())]
    BadDump { path: PathBuf, why: String },
    #[error("{} is a Flight Recorder dump, and only its name can tell its rank\n  End the name with the rank, as in nccl_trace_rank_3.", .0.display())]
    UnnumberedDump(PathBuf),
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error(transparent)]
    Reread(#[from] RereadError),
    #[error(transparent)]
    Spill(#[from] SpillError),
}

impl ImportError {
    /// Whether one file is at fault, and nothing of it has been taken in.
    fn spares_the_others(&self) -> bool {
        matches!(self, Self::Cut { .. } | Self::Damaged { .. } | Self::Foreign { .. })
    }

    fn as_warning(&self) -> String {
        format!("{}; it is left out", self.to_string().lines().next().unwrap_or_default())
    }
}

/// Loads every input, known by its content, and links them to each other.
pub fn load(paths: &[PathBuf], options: &Options) -> Result<Timeline, ImportError> {
    Inputs::find(paths)?.load(options)
}

/// They can be loaded more than once, also if one is a pipe.
pub struct Inputs<'a> {
    /// As the user gave them.
    paths: &'a [PathBuf],
    found: Found,
}

impl<'a> Inputs<'a> {
    pub fn find(paths: &'a [PathBuf]) -> Result<Self, ImportError> {
        Ok(Self { paths, found: user::reading(paths, || Found::among(paths))? })
    }

    pub fn load(&self, options: &Options) -> Result<Timeline, ImportError> {
        user::reading(self.paths, || load_found(self.paths, &self.found, options))
    }

    /// One of the jobs that a load of them all has found.
    pub fn load_job(&self, all: &Metadata, job: &Job, filter: fn(&Item) -> bool) -> Result<Timeline, ImportError> {
        let options = Options { choice: Choice::only(all, &[job]), filter: Some(filter), diagnostics: None };
        let mut recordings = Found::default();
        recordings.recordings.clone_from(&self.found.recordings);
        let mut timeline = user::reading(self.paths, || load_found(self.paths, &recordings, &options))?;
        if !self.found.has_only_recordings() {
            timeline
                .meta
                .warn("the traces and dumps are left out, since they do not say which job they are of; add --job");
        }
        timeline.meta.other_jobs.clone_from(&all.other_jobs);
        Ok(timeline)
    }
}

fn replay_recordings(paths: &[PathBuf], found: &Found, options: &Options) -> Result<(Builder, Drift), ReplayError> {
    let filter = options.filter.filter(|_| found.kineto.is_empty() && found.profiles.is_empty());
    let is_in_folder = |path: &Path| !paths.iter().any(|named| named == path);
    let (builder, drift) = replay::load(&found.recordings, &options.choice, filter, is_in_folder)?;
    let Choice::Job(name) = &options.choice else { return Ok((builder, drift)) };

    // Only a replay tells apart jobs that have one label, and finds the parts of a job that have another.
    let meta = &builder.meta;
    let called = job_name::called(meta, name);
    let is_called = |job: &Job| called.iter().any(|own| own.name == job.name);
    let has_no_verdict = called.is_empty() && meta.evident_jobs().next().is_none();
    if has_no_verdict || meta.jobs.iter().all(is_called) {
        return Ok((builder, drift));
    }
    if called.is_empty() {
        let known = meta.evident_jobs().map(|job| job.name.clone()).collect();
        return Err(NoSuchJob { job: name.clone(), known }.into());
    }
    replay::load(&found.recordings, &Choice::only(meta, &called), filter, is_in_folder)
}

fn load_found(paths: &[PathBuf], found: &Found, options: &Options) -> Result<Timeline, ImportError> {
    let (mut builder, drift) = replay_recordings(paths, found, options)?;
    dump::read(&found.dumps, &mut builder.meta)?;
    let mut unreadable = Vec::new();
    let mut imported = kineto::read_all(&found.kineto, &mut builder, &mut unreadable)?;
    let mut diagnostics = Diagnostics::new(options.diagnostics.as_deref());
    let mut lineup = std::mem::take(&mut imported.lineup);
    let tasks = read_profiles(found, paths, &mut builder, &mut lineup, &mut diagnostics, &mut unreadable)?;
    if builder.meta.processes.is_empty() && !unreadable.is_empty() {
        return Err(unreadable.swap_remove(0));
    }
    let left_out = found.unreadable.iter().chain(&unreadable).map(ImportError::as_warning);
    for warning in left_out.chain(found.warnings.iter().cloned()) {
        builder.meta.warn(warning);
    }
    imported.number(&lineup.finish(&mut builder.meta));
    let is_merge = !found.recordings.is_empty() && !found.kineto.is_empty();
    imported.push_calls(&mut builder)?;
    if !is_merge {
        for kernel in &imported.kernels {
            builder.push(&kernel.item)?;
        }
    }

    roles::assign(&mut builder.meta);
    let mut timeline = builder.finish()?;
    timeline.drop_repeats()?;
    if !drift.is_empty() {
        timeline.change_items(|_, item| drift.apply(item))?;
    }
    if is_merge {
        timeline = kineto::join::merge(timeline, imported)?;
    }
    let timeline = ascend::join::link(timeline, tasks, &mut diagnostics)?;
    diagnostics.finish();
    Ok(align::align(timeline)?)
}

/// `named` are the inputs as the user gave them.
fn read_profiles(
    found: &Found,
    named: &[PathBuf],
    builder: &mut Builder,
    lineup: &mut Lineup,
    diagnostics: &mut Diagnostics,
    unreadable: &mut Vec<ImportError>,
) -> Result<Tasks, ImportError> {
    let mut tasks = Tasks::default();
    let folders: Vec<_> = named.iter().filter(|path| path.is_dir()).collect();
    for (root, profile) in &found.profiles {
        let has_marks = profile.dialect == Dialect::TraceView;
        let references = find::references(root);
        // With several profiles, each keeps its own folder's name among the copies.
        let base = match folders[..] {
            [only] if root.starts_with(only) => only,
            _ => root.parent().filter(|_| found.profiles.len() > 1).unwrap_or(root),
        };
        if !has_marks {
            for source in references.iter().chain(profile.files.iter().map(|file| &file.shown)) {
                let name = source.file_name().unwrap_or_default().as_ref();
                diagnostics.keep(source, source.strip_prefix(base).unwrap_or(name));
            }
        }
        let is_in_folder = profile.files.iter().all(|file| file.is_in_folder);
        let documents = profile.files.iter().map(find::Input::open).collect::<Result<_, _>>()?;
        let profile = Profile { documents, has_marks, start_info: references.first().cloned() };
        match ascend::read(&profile, builder, &mut tasks, lineup, diagnostics) {
            Err(error) if is_in_folder && error.spares_the_others() => unreadable.push(error),
            read => read?,
        }
    }
    Ok(tasks)
}
