//! The Python packages whose files a process maps, with the versions that their installer has noted beside them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::process::Process;

/// Of one folder of packages.
const MAX_ENTRIES: usize = 1 << 14;

/// `name` is that of the package's folder.
pub fn version(process: &Process, name: &str) -> Option<String> {
    let regions = process.regions().ok()?;
    let mut folders: Vec<_> = regions.iter().filter_map(|region| folder_above(&region.path, name)).collect();
    folders.dedup();
    folders.into_iter().find_map(|folder| {
        let entries = fs::read_dir(process.path("root").join(folder.strip_prefix("/").ok()?)).ok()?;
        entries.take(MAX_ENTRIES).flatten().find_map(|entry| noted_version(entry.file_name().to_str()?, name))
    })
}

/// The installed package that has the most code in the process.
pub fn largest(process: &Process) -> Option<String> {
    let mut bytes: BTreeMap<String, u64> = BTreeMap::new();
    for region in process.regions().ok()?.iter().filter(|region| region.executable) {
        if let Some(name) = name_of(&region.path.to_string_lossy()) {
            *bytes.entry(name.into()).or_default() += region.range.end - region.range.start;
        }
    }
    bytes.into_iter().max_by_key(|(_, bytes)| *bytes).map(|(name, _)| name)
}

/// A wheel keeps the libraries that it brings in `NAME.libs`.
fn name_of(path: &str) -> Option<&str> {
    path.rsplit_once("-packages/")?.1.split(['/', '.']).next()
}

fn folder_above(path: &Path, name: &str) -> Option<PathBuf> {
    let is_package = |folder: &&Path| folder.file_stem().is_some_and(|stem| stem == name);
    Some(path.ancestors().find(is_package)?.parent()?.into())
}

/// From `torch-2.16.0.dist-info` or `torch-2.10.0-py3.11.egg-info`.
fn noted_version(entry: &str, name: &str) -> Option<String> {
    let stem = entry.strip_suffix(".dist-info").or(entry.strip_suffix(".egg-info"))?;
    let mut parts = stem.split('-');
    if !parts.next()?.eq_ignore_ascii_case(name) {
        return None;
    }
    parts.next().map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_taken_only_from_the_note_of_that_very_package() {
        let of_torch = |entry| noted_version(entry, "torch");
        assert_eq!(of_torch("torch-2.16.0+cu132.dist-info").as_deref(), Some("2.16.0+cu132"));
        assert_eq!(of_torch("torch-2.10.0-py3.11.egg-info").as_deref(), Some("2.10.0"));
        assert_eq!(["torch_npu-2.15.0.dist-info", "torch", "torch-old"].map(of_torch), [None, None, None]);
    }
}
