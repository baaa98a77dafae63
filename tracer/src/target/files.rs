//! Opens the very file that a process has mapped, whatever its path leads to now and wherever the process lives.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::maps::MappedFile;
use super::process::{Process, path_of};

/// Equal for as long as it is the same file with the same content, as far as `stat` can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    device: u64,
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Version {
    pub fn of(file: &File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self {
            device: found.dev(),
            inode: found.ino(),
            size: found.len(),
            changed: (found.ctime(), found.ctime_nsec()),
        })
    }
}

/// Opening a device or a FIFO can block or have effects, so the kind is checked first.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path_of(&handle))
}

/// The files that may be the mapped one, likeliest first. An overlay mount can have the same content under several
/// inodes, and only placing a probe tells which one is mapped.
pub fn candidates<'a>(process: &'a Process, mapped: &'a MappedFile) -> impl Iterator<Item = io::Result<File>> + 'a {
    let inside_root = || process.path("root").join(mapped.path.strip_prefix("/").unwrap_or(&mapped.path));
    let direct = mapped.regions.first().map(|region| {
        let link = process.path(format!("map_files/{:x}-{:x}", region.range.start, region.range.end));
        // `map_files` takes a capability of its own.
        open_regular(&link).or_else(|error| open_regular(&inside_root()).map_err(|_| error))
    });
    let lower = std::iter::once_with(|| lower_layers(&process.text("mountinfo").unwrap_or_default(), &mapped.path));
    let lower = lower.flatten().filter_map(|path| open_regular(&path).or_else(|_| open_in_root_of_init(&path)).ok());
    (direct.into_iter().chain(lower.map(Ok)))
        .filter(|file| file.as_ref().map_or(true, |file| starts_alike(process, mapped, file)))
}

/// A tracer in a container of its own sees the host's folders through the host's first process.
fn open_in_root_of_init(path: &Path) -> io::Result<File> {
    open_regular(&Path::new("/proc/1/root").join(path.strip_prefix("/").unwrap_or(path)))
}

/// Compares the ELF headers, which hold the sizes of all segments and which no loader or probe changes.
fn starts_alike(process: &Process, mapped: &MappedFile, file: &File) -> bool {
    let start = mapped.regions.iter().find(|region| region.offset == 0).map(|region| region.range.start);
    let Some(in_memory) = start.and_then(|start| process.peek::<[u8; 256]>(start)) else { return true };
    let mut on_disk = [0; 256];
    file.read_exact_at(&mut on_disk, 0).is_ok() && on_disk == in_memory
}

/// Where `path` is in each lower layer of the overlay mount that holds it.
fn lower_layers(mountinfo: &str, path: &Path) -> Vec<PathBuf> {
    let unescape = |text: &str| PathBuf::from(text.replace("\\040", " ").replace("\\134", "\\"));
    let overlays = mountinfo.lines().filter_map(|line| {
        let (mount, source) = line.split_once(" - overlay ")?;
        let mut columns = mount.split(' ').skip(3);
        let (root, point) = (unescape(columns.next()?), unescape(columns.next()?));
        let inner = root.strip_prefix("/").ok()?.join(path.strip_prefix(&point).ok()?);
        Some((point.components().count(), inner, source.split(' ').nth(1)?))
    });
    let Some((_, inner, options)) = overlays.max_by_key(|overlay| overlay.0) else { return Vec::new() };
    let layers =
        options.split(',').filter_map(|option| option.strip_prefix("lowerdir=").or(option.strip_prefix("lowerdir+=")));
    layers.flat_map(|layers| layers.split(':')).map(|layer| unescape(layer).join(&inner)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_overlay_gives_the_layers() {
        let mountinfo = "\
612 520 0:52 / / rw,relatime master:1 - overlay overlay rw,lowerdir=/l/A:/l/B,upperdir=/u,workdir=/w
613 612 0:55 / /proc rw - proc proc rw
640 612 0:60 /env /opt/my\\040env rw - overlay none rw,lowerdir+=/l/C,upperdir=/u2,workdir=/w2
";
        let layers = |path| lower_layers(mountinfo, Path::new(path));
        assert_eq!(layers("/lib/x.so"), [Path::new("/l/A/lib/x.so"), Path::new("/l/B/lib/x.so")]);
        assert_eq!(layers("/opt/my env/x.so"), [Path::new("/l/C/env/x.so")]);
    }
}
