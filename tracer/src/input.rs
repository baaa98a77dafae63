//! Turns the files and folders that a user names into one timeline.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::correlate::{self, Diagnostics, Tasks};
use crate::import::ascend::{self, Profile};
use crate::import::{Dialect, Document, ImportError, kineto};
use crate::recording::MAGIC;
use crate::replay::cohort::Choice;
use crate::replay::{self, ReplayError};
use crate::target::process::path_of;
use crate::timeline::sorter::SpillError;
use crate::timeline::{Item, Timeline, align};
use crate::user;

const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The folder for a record of each step of the Ascend correlation.
    pub diagnostics: Option<PathBuf>,
    pub choice: Choice,
    /// The items that are needed, where no other tool's trace has to be linked to them.
    pub filter: Option<fn(&Item) -> bool>,
}

#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("cannot read {}: {cause}\n  Check the path, and that you may read it. A recording belongs to the user who made it.", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} holds no recording and no trace\n  For an msprof folder, run `msprof --export=on --output=FOLDER` first.", .0.display())]
    EmptyFolder(PathBuf),
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error(transparent)]
    Import(#[from] ImportError),
    #[error(transparent)]
    Spill(#[from] SpillError),
}

#[derive(Default)]
struct Found {
    recordings: Vec<PathBuf>,
    kineto: Vec<(PathBuf, PathBuf)>,
    /// By the folder that holds their clock reference, or for a file with its own marks, by its path.
    profiles: BTreeMap<PathBuf, Vec<(PathBuf, PathBuf, Dialect)>>,
    seen: BTreeSet<(u64, u64)>,
    /// What came from pipes, which cannot be read twice.
    spooled: Vec<File>,
}

/// Loads every input, known by its content, and links them to each other.
pub fn load(paths: &[PathBuf], options: &Options) -> Result<Timeline, InputError> {
    user::reading(paths, || load_as_is(paths, options))
}

fn load_as_is(paths: &[PathBuf], options: &Options) -> Result<Timeline, InputError> {
    let mut found = Found::default();
    for path in paths {
        if !found.add(path, 0)? {
            return Err(InputError::EmptyFolder(path.clone()));
        }
    }
    let filter = options.filter.filter(|_| found.kineto.is_empty() && found.profiles.is_empty());
    let (mut builder, drift) =
        replay::load(&found.recordings, &options.choice, filter, |path| !paths.iter().any(|named| named == path))?;
    let (mut diagnostics, mut tasks, mut imported) =
        (Diagnostics::new(options.diagnostics.as_deref()), Tasks::default(), kineto::Imported::default());
    for (shown, path) in &found.kineto {
        kineto::read(&open(shown, path)?, &mut builder, &mut imported)?;
    }
    found.drop_repeats();
    for (root, files) in &found.profiles {
        let (has_marks, references) = (files[0].2 == Dialect::TraceView, references(root));
        for source in references.iter().chain(files.iter().map(|file| &file.0)).filter(|_| !has_marks) {
            // With several profiles, each keeps its own folder's name.
            let base = paths
                .iter()
                .find(|named| paths.iter().filter(|it| it.is_dir()).count() == 1 && root.starts_with(named));
            let base = base.map(|base| &**base).or(root.parent().filter(|_| found.profiles.len() > 1)).unwrap_or(root);
            diagnostics
                .keep(source, source.strip_prefix(base).unwrap_or(source.file_name().unwrap_or_default().as_ref()));
        }
        let documents = files.iter().map(|(shown, path, _)| open(shown, path)).collect::<Result<_, _>>()?;
        ascend::read(
            &Profile { documents, has_marks, start_info: references.first().cloned() },
            &mut builder,
            &mut tasks,
            &mut diagnostics,
        )?;
    }
    let is_merge = !found.recordings.is_empty() && !found.kineto.is_empty();
    if !is_merge {
        imported.kernels.iter().try_for_each(|(kernel, _)| builder.push(kernel))?;
    }
    let mut timeline = builder.finish()?;
    if !drift.is_empty() {
        timeline = timeline.rewrite(|mut item, builder| {
            drift.apply(&mut item);
            builder.push(&item)
        })?;
    }
    if is_merge {
        timeline = correlate::nccl::merge(timeline, imported)?;
    }
    let timeline = correlate::ascend(timeline, tasks, &mut diagnostics)?;
    diagnostics.finish();
    Ok(align::align(timeline)?)
}

fn open(shown: &Path, path: &Path) -> Result<Document, InputError> {
    Ok(Document::open(shown, File::open(path).map_err(|cause| InputError::Read { path: shown.into(), cause })?)?)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    Ok(entries)
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The `start_info` files of an msprof folder, the host's first.
fn references(root: &Path) -> Vec<PathBuf> {
    let devices = entries(root).unwrap_or_default().into_iter().filter(|path| name(path).starts_with("device_"));
    let folders = [root.join("host"), root.into()].into_iter().chain(devices);
    let files = folders.flat_map(|folder| entries(&folder).unwrap_or_default());
    let mut files: Vec<_> = files.filter(|path| name(path).starts_with("start_info")).collect();
    files.sort_by_key(|path| name(path).ends_with(".done"));
    files
}

impl Found {
    /// Says whether it is, or holds, an input.
    fn add(&mut self, shown: &Path, depth: usize) -> Result<bool, InputError> {
        let failed = |cause| InputError::Read { path: shown.into(), cause };
        let mut path = if shown == Path::new("-") { "/dev/stdin".into() } else { shown.to_owned() };
        let found = match fs::metadata(&path) {
            // An agent may be pruning the folder.
            Err(_) if depth > 0 => return Ok(false),
            found => found.map_err(failed)?,
        };
        if !self.seen.insert((found.dev(), found.ino())) {
            return Ok(true);
        } else if found.is_dir() {
            // The copies in a diagnostics folder are not inputs again.
            let is_skipped = depth > MAX_DEPTH || depth > 0 && name(shown).starts_with("session_");
            let entries = if is_skipped { Vec::new() } else { entries(shown).map_err(failed)? };
            return entries.iter().try_fold(false, |any, entry| Ok(self.add(entry, depth + 1)? || any));
        } else if !found.is_file() && depth > 0 {
            return Ok(false);
        } else if !found.is_file() {
            let mut copy = tempfile::tempfile().map_err(failed)?;
            File::open(&path).and_then(|mut pipe| io::copy(&mut pipe, &mut copy)).map_err(failed)?;
            path = path_of(&copy);
            self.spooled.push(copy);
        }
        let mut head = Vec::new();
        File::open(&path).and_then(|file| file.take(12).read_to_end(&mut head)).map_err(failed)?;
        // A first frame after a damaged header is a recording too.
        if head.starts_with(MAGIC) || head.ends_with(b"TRFM") {
            self.recordings.push(path);
            return Ok(true);
        }
        let is_named_so = name(shown).starts_with("msprof") && name(shown).contains(".json")
            || name(shown).starts_with("trace_view.json");
        if depth > 0 && !name(shown).contains(".json") && !head.trim_ascii_start().starts_with(b"{") {
            return Ok(false);
        }
        let dialect = open(shown, &path).and_then(|document| Ok((document.dialect()?, document.is_own())));
        match dialect {
            // A folder may hold other things, and the traces that were made from its recordings.
            Err(InputError::Import(ImportError::Foreign { .. } | ImportError::Empty(_)))
                if depth > 0 && !is_named_so =>
            {
                return Ok(false);
            }
            Ok((_, true)) if depth > 0 => return Ok(false),
            Ok((Dialect::Kineto, _)) => self.kineto.push((shown.into(), path)),
            Ok((dialect, _)) => {
                let mut folders = shown
                    .ancestors()
                    .skip(1)
                    .take(3)
                    .map(|folder| if folder.as_os_str().is_empty() { Path::new(".") } else { folder });
                let root = folders
                    .clone()
                    .find(|folder| !references(folder).is_empty() && !name(folder).starts_with("device_"))
                    .or(folders.next());
                let root = root.filter(|_| dialect == Dialect::Msprof).unwrap_or(shown);
                self.profiles.entry(root.into()).or_default().push((shown.into(), path, dialect));
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// torch_npu's folder has msprof's export both alone and inside its `trace_view.json`. A recording needs the first.
    fn drop_repeats(&mut self) {
        let kinds: Vec<_> = self.profiles.iter().map(|(root, files)| (root.clone(), files[0].2)).collect();
        let has_recordings = !self.recordings.is_empty();
        for (view, _) in kinds.iter().filter(|(path, kind)| {
            *kind == Dialect::TraceView && path.parent().map(name) == Some("ASCEND_PROFILER_OUTPUT")
        }) {
            for (folder, _) in
                kinds.iter().filter(|(root, kind)| *kind == Dialect::Msprof && root.parent() == view.ancestors().nth(2))
            {
                self.profiles.remove(if has_recordings { view } else { folder });
            }
        }
    }
}
