//! Finds the inputs among files and folders, each by its content.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::{Dialect, Document, ImportError, dump};
use crate::recording::MAGIC;
use crate::target::process::path_of;

const MAX_DEPTH: usize = 16;

pub struct Input {
    pub shown: PathBuf,
    /// Another file, for one that came through a pipe.
    path: PathBuf,
}

impl Input {
    pub fn open(&self) -> Result<Document, ImportError> {
        Document::open(&self.shown, File::open(&self.path).map_err(failed(&self.shown))?)
    }

    pub fn modified(&self) -> Result<SystemTime, ImportError> {
        fs::metadata(&self.path).and_then(|found| found.modified()).map_err(failed(&self.shown))
    }
}

pub struct ProfileFiles {
    pub dialect: Dialect,
    pub files: Vec<Input>,
}

#[derive(Default)]
pub struct Found {
    pub recordings: Vec<PathBuf>,
    pub kineto: Vec<Input>,
    pub dumps: Vec<Input>,
    /// By the folder that holds their clock reference, or for a file with its own marks, by its path.
    pub profiles: BTreeMap<PathBuf, ProfileFiles>,
    /// By device and inode.
    seen: BTreeSet<(u64, u64)>,
    /// What came from pipes, which cannot be read twice.
    copies: Vec<File>,
}

fn failed(path: &Path) -> impl Fn(io::Error) -> ImportError {
    move |cause| ImportError::Open { path: path.into(), cause }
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
pub fn references(root: &Path) -> Vec<PathBuf> {
    let devices = entries(root).unwrap_or_default().into_iter().filter(|path| name(path).starts_with("device_"));
    let folders = [root.join("host"), root.into()].into_iter().chain(devices);
    let files = folders.flat_map(|folder| entries(&folder).unwrap_or_default());
    let mut files: Vec<_> = files.filter(|path| name(path).starts_with("start_info")).collect();
    files.sort_by_key(|path| name(path).ends_with(".done"));
    files
}

/// The folder of the profile that an msprof export belongs to.
fn profile_root(export: &Path) -> &Path {
    let above = export.ancestors().skip(1).take(3);
    let folders: Vec<_> =
        above.map(|folder| if folder.as_os_str().is_empty() { Path::new(".") } else { folder }).collect();
    let has_reference = |folder: &&&Path| !references(folder).is_empty() && !name(folder).starts_with("device_");
    folders.iter().find(has_reference).or(folders.first()).copied().unwrap_or(export)
}

impl Found {
    pub fn among(paths: &[PathBuf]) -> Result<Self, ImportError> {
        let mut found = Self::default();
        for path in paths {
            if !found.add(path, 0)? {
                return Err(ImportError::EmptyFolder(path.clone()));
            }
        }
        found.drop_repeats();
        Ok(found)
    }

    pub fn has_only_recordings(&self) -> bool {
        self.kineto.is_empty() && self.dumps.is_empty() && self.profiles.is_empty()
    }

    /// Says whether it is, or holds, an input.
    fn add(&mut self, shown: &Path, depth: usize) -> Result<bool, ImportError> {
        let is_in_folder = depth > 0;
        let mut path = if shown == Path::new("-") { "/dev/stdin".into() } else { shown.to_owned() };
        let found = match fs::metadata(&path) {
            // An agent may be pruning the folder.
            Err(_) if is_in_folder => return Ok(false),
            found => found.map_err(failed(shown))?,
        };
        if !self.seen.insert((found.dev(), found.ino())) {
            return Ok(true);
        }
        if found.is_dir() {
            return self.add_folder(shown, depth);
        }
        if !found.is_file() {
            if is_in_folder {
                return Ok(false);
            }
            let mut copy = tempfile::tempfile().map_err(failed(shown))?;
            File::open(&path).and_then(|mut pipe| io::copy(&mut pipe, &mut copy)).map_err(failed(shown))?;
            path = path_of(&copy);
            self.copies.push(copy);
        }
        self.add_file(Input { shown: shown.into(), path }, is_in_folder)
    }

    fn add_folder(&mut self, folder: &Path, depth: usize) -> Result<bool, ImportError> {
        // The copies in a diagnostics folder are not inputs again.
        if depth > MAX_DEPTH || depth > 0 && name(folder).starts_with("session_") {
            return Ok(false);
        }
        let mut has_any = false;
        for entry in entries(folder).map_err(failed(folder))? {
            has_any |= self.add(&entry, depth + 1)?;
        }
        Ok(has_any)
    }

    fn add_file(&mut self, input: Input, is_in_folder: bool) -> Result<bool, ImportError> {
        let mut head = Vec::new();
        File::open(&input.path).and_then(|file| file.take(12).read_to_end(&mut head)).map_err(failed(&input.shown))?;
        // A first frame after a damaged header is a recording too.
        if head.starts_with(MAGIC) || head.ends_with(b"TRFM") {
            self.recordings.push(input.path);
            return Ok(true);
        }
        let name = name(&input.shown);
        let may_be_dump = dump::may_be_pickle(&head) || name.contains("rank");
        if is_in_folder && !name.contains(".json") && !head.trim_ascii_start().starts_with(b"{") && !may_be_dump {
            return Ok(false);
        }
        let is_named_so = name.starts_with("msprof") && name.contains(".json") || name.starts_with("trace_view.json");
        let dialect = match input.open().and_then(|document| Ok((document.dialect()?, document.is_own()))) {
            // A folder may hold other things, and the traces that were made from its recordings.
            Err(ImportError::Foreign { .. } | ImportError::Empty(_)) if is_in_folder && !is_named_so => {
                return Ok(false);
            }
            Ok((_, true)) if is_in_folder => return Ok(false),
            opened => opened?.0,
        };
        let root = match dialect {
            Dialect::Kineto => {
                self.kineto.push(input);
                return Ok(true);
            }
            Dialect::Dump => {
                self.dumps.push(input);
                return Ok(true);
            }
            Dialect::Msprof => profile_root(&input.shown),
            Dialect::TraceView => &input.shown,
        };
        self.profiles.entry(root.into()).or_insert(ProfileFiles { dialect, files: Vec::new() }).files.push(input);
        Ok(true)
    }

    /// torch_npu's folder has msprof's export both alone and inside its `trace_view.json`. A recording needs the first.
    fn drop_repeats(&mut self) {
        let roots = |dialect| -> Vec<_> {
            self.profiles
                .iter()
                .filter(|(_, profile)| profile.dialect == dialect)
                .map(|(root, _)| root.clone())
                .collect()
        };
        let views = roots(Dialect::TraceView);
        let folders = roots(Dialect::Msprof);
        for view in views.iter().filter(|view| view.parent().map(name) == Some("ASCEND_PROFILER_OUTPUT")) {
            for folder in folders.iter().filter(|folder| folder.parent() == view.ancestors().nth(2)) {
                self.profiles.remove(if self.recordings.is_empty() { folder } else { view });
            }
        }
    }
}
