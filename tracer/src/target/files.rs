//! Opens the very file that a process has mapped, whatever its path leads to now and wherever the process lives.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::maps::{Inode, MappedFile};
use super::process::{Process, path_of};
use crate::os::mapping::Mapping;
use crate::os::user::User;

/// The ELF headers, which hold the sizes of all segments and which no loader or probe changes.
type Headers = [u8; 256];

/// Equal for as long as it is the same file with the same content, as far as `stat` can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    pub inode: Inode,
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Version {
    fn of(file: &File) -> io::Result<Self> {
        let found = file.metadata()?;
        Ok(Self {
            inode: Inode { device: found.dev(), number: found.ino() },
            size: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
        })
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.inode == other.inode
    }

    /// A new link or mode is no rewrite.
    pub fn is_rewrite_of(&self, other: &Self) -> bool {
        self.is_same_file(other) && (self.size != other.size || self.modified != other.modified)
    }
}

/// A target's file. It keeps no descriptor that is open for reading, since closing one waits for the file system.
pub struct OpenFile {
    handle: File,
    pub version: Version,
    pub contents: Arc<Mapping>,
    headers: Option<Headers>,
    /// Whom it was opened as, if root was refused.
    user: Option<User>,
}

impl OpenFile {
    pub fn open(path: &Path, process: &Process) -> io::Result<Self> {
        let by_root = handle(path).and_then(|handle| Self::of(handle, None));
        let Some(user) = process.user().filter(|_| is_refused(&by_root)) else { return by_root };
        // Only root may follow a link in `map_files`, and only the user may enter some folders.
        let handle = handle(path).or_else(|_| user.run(|| handle(path))?)?;
        user.run(|| Self::of(handle, Some(user.clone())))?
    }

    fn of(handle: File, user: Option<User>) -> io::Result<Self> {
        let file = open_if_regular(&handle)?;
        let mut headers = [0; _];
        let headers = file.read_exact_at(&mut headers, 0).is_ok().then_some(headers);
        Ok(Self { handle, version: Version::of(&file)?, contents: Arc::new(Mapping::new(&file)?), headers, user })
    }

    /// A path that leads to it.
    pub fn path(&self) -> PathBuf {
        path_of(&self.handle)
    }

    /// Does `work` as the one who may read it.
    pub fn as_reader<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        match &self.user {
            Some(user) => user.run(work),
            None => Ok(work()),
        }
    }

    pub fn was_rewritten(&self) -> bool {
        matches!(self.as_reader(|| Version::of(&self.handle)), Ok(Ok(now)) if now.is_rewrite_of(&self.version))
    }
}

fn is_refused<T>(result: &io::Result<T>) -> bool {
    result.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
}

fn handle(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)
}

pub fn open_regular(path: &Path) -> io::Result<File> {
    open_if_regular(&handle(path)?)
}

/// Opening a device or a FIFO can block or have effects, so the kind is checked first.
fn open_if_regular(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path_of(handle))
}

/// The files that may be the mapped one, likeliest first. An overlay mount can have the same content under several
/// inodes, and only placing a probe tells which one is mapped.
pub fn candidates<'a>(process: &'a Process, mapped: &'a MappedFile) -> impl Iterator<Item = io::Result<OpenFile>> + 'a {
    let open = |path: &Path| OpenFile::open(path, process);
    let direct = mapped.regions.first().map(|region| {
        let link = process.path(format!("map_files/{:x}-{:x}", region.range.start, region.range.end));
        // `map_files` takes a capability of its own.
        open(&link).or_else(|error| open(&under(&process.path("root"), &mapped.path)).map_err(|_| error))
    });
    let lower = std::iter::once_with(|| lower_layers(&process.text("mountinfo").unwrap_or_default(), &mapped.path));
    // A tracer in a container of its own sees the host's folders through the host's first process.
    let lower = lower
        .flatten()
        .filter_map(move |path| open(&path).or_else(|_| open(&under("/proc/1/root".as_ref(), &path))).ok());
    (direct.into_iter().chain(lower.map(Ok)))
        .filter(|file| file.as_ref().map_or(true, |file| starts_alike(process, mapped, file)))
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn starts_alike(process: &Process, mapped: &MappedFile, file: &OpenFile) -> bool {
    let start = mapped.regions.iter().find(|region| region.offset == 0).map(|region| region.range.start);
    let in_memory: Option<Headers> = start.and_then(|start| process.peek(start));
    in_memory.is_none() || in_memory == file.headers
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
