//! Finds the inputs among files and folders, each by its content.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::ascend::join::DIAGNOSTICS_LOG;
use super::ascend::owner::Owner;
use super::document::{self, NO_EVENTS};
use super::{Dialect, Document, ImportError, dump};
use crate::recording::MAGIC;
use crate::target::process::path_of;

const MAX_DEPTH: usize = 16;
/// Only traces that agree this far are compared to their ends.
const HEAD_BYTES: usize = 64 << 10;

pub struct Input {
    pub shown: PathBuf,
    /// Another file, for one that came through a pipe.
    path: PathBuf,
    /// The text of one that is gzipped.
    expanded: Option<Arc<File>>,
    /// The user named its folder, and not the file itself.
    pub is_in_folder: bool,
}

impl Input {
    fn file(&self) -> Result<File, ImportError> {
        File::open(&self.path).map_err(failed(&self.shown))
    }

    pub fn open(&self) -> Result<Document, ImportError> {
        let text = match &self.expanded {
            Some(expanded) => expanded.clone(),
            None => Arc::new(self.file()?),
        };
        Document::new(&self.shown, text)
    }

    /// `None` for a trace in a folder that `tracer` itself made from the recordings there.
    fn dialect(&mut self) -> Result<Option<Dialect>, ImportError> {
        self.expanded = document::expand(&self.shown, &self.file()?)?.map(Arc::new);
        let document = self.open()?;
        let dialect = document.dialect()?;
        Ok((!self.is_in_folder || !document.is_own()).then_some(dialect))
    }

    /// Whether the user should hear that it cannot be read. A folder may hold other things too.
    fn looks_like_a_trace(&self, error: &ImportError) -> bool {
        let name = name(&self.shown);
        let is_named_so = ["trace", "rank", "worker", "msprof"].iter().any(|word| name.contains(word));
        let is_json = name.contains(".json") && !name.contains(".jsonl") && !name.starts_with('.');
        match error {
            ImportError::Foreign { why: NO_EVENTS, .. } => is_json && is_named_so,
            _ => is_json,
        }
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
    /// The files in folders that look like traces, and cannot be read.
    pub unreadable: Vec<ImportError>,
    pub warnings: Vec<String>,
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
            let known = found.unreadable.len();
            if !found.add(path, 0)? {
                return Err(found.unreadable.drain(known..).next().unwrap_or(ImportError::EmptyFolder(path.clone())));
            }
        }
        found.drop_repeats();
        found.drop_copies()?;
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
        self.add_file(Input { shown: shown.into(), path, expanded: None, is_in_folder })
    }

    fn add_folder(&mut self, folder: &Path, depth: usize) -> Result<bool, ImportError> {
        // The copies in a diagnostics folder are not inputs again.
        if depth > 0 && name(folder).starts_with("session_") && folder.with_file_name(DIAGNOSTICS_LOG).exists() {
            return Ok(false);
        }
        if depth > MAX_DEPTH {
            let folder = folder.display();
            self.warnings.push(format!(
                "{folder} is left out, as it is more than {MAX_DEPTH} folders deep; name it as an input"
            ));
            return Ok(false);
        }
        let mut has_any = false;
        for entry in entries(folder).map_err(failed(folder))? {
            has_any |= self.add(&entry, depth + 1)?;
        }
        Ok(has_any)
    }

    fn add_file(&mut self, mut input: Input) -> Result<bool, ImportError> {
        let mut head = Vec::new();
        let read = File::open(&input.path).and_then(|file| file.take(12).read_to_end(&mut head));
        let name = name(&input.shown);
        if !input.is_in_folder || !name.contains(".json") {
            read.map_err(failed(&input.shown))?;
        }
        // A first frame after a damaged header is a recording too.
        if head.starts_with(MAGIC) || head.ends_with(b"TRFM") {
            self.recordings.push(input.path);
            return Ok(true);
        }
        let may_be_dump = dump::may_be_pickle(&head) || name.contains("rank");
        if input.is_in_folder && !name.contains(".json") && !head.trim_ascii_start().starts_with(b"{") && !may_be_dump {
            return Ok(false);
        }
        let dialect = match input.dialect() {
            Ok(Some(dialect)) => dialect,
            Ok(None) => return Ok(false),
            Err(error) if input.is_in_folder => {
                if input.looks_like_a_trace(&error) {
                    self.unreadable.push(error);
                }
                return Ok(false);
            }
            Err(error) => return Err(error),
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

    /// A trace beside its own archive counts once.
    fn drop_copies(&mut self) -> Result<(), ImportError> {
        let mut copies = copies_among(self.kineto.iter())?;
        let mut views: BTreeMap<Option<u32>, Vec<&Input>> = BTreeMap::new();
        for profile in self.profiles.values().filter(|profile| profile.dialect == Dialect::TraceView) {
            views.entry(Owner::of(&profile.files[0].shown).rank).or_default().extend(&profile.files);
        }
        for of_one_rank in views.into_values() {
            copies.append(&mut copies_among(of_one_rank.into_iter())?);
        }
        self.kineto.retain(|input| !copies.contains_key(&input.shown));
        self.profiles.retain(|root, _| !copies.contains_key(root));
        for (copy, kept) in copies {
            self.warnings.push(format!("{} is a copy of {}, and counts once", copy.display(), kept.display()));
        }
        Ok(())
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

/// For each input whose text another one holds too, that other one.
fn copies_among<'a>(inputs: impl Iterator<Item = &'a Input>) -> Result<BTreeMap<PathBuf, PathBuf>, ImportError> {
    let mut by_head: BTreeMap<u64, Vec<(usize, &Input)>> = BTreeMap::new();
    for input in inputs {
        let text = input.open()?.text;
        let head = foldhash::quality::FixedState::default().hash_one(&text[..text.len().min(HEAD_BYTES)]);
        by_head.entry(head).or_default().push((text.len(), input));
    }
    let mut copies = BTreeMap::new();
    for mut alike in by_head.into_values() {
        alike.sort_by_key(|(length, _)| std::cmp::Reverse(*length));
        for (index, (_, input)) in alike.iter().enumerate() {
            for (_, longer) in &alike[..index] {
                if input.open()?.is_start_of(&longer.open()?) {
                    copies.insert(input.shown.clone(), longer.shown.clone());
                    break;
                }
            }
        }
    }
    Ok(copies)
}
