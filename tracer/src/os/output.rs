//! Files that the user keeps: private, theirs even under sudo, and whole or absent.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD};

use crate::os::user::{User, as_sudo_user};

#[derive(Debug, thiserror::Error)]
pub enum OutputError {
    #[error("cannot write {}: {cause}\n  {}", path.display(), fix(cause))]
    Io { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: it is {what}\n  Name a file instead.", path.display())]
    NotAFile { path: PathBuf, what: &'static str },
    #[error("{} is a link that user {owner} placed, so it is not followed\n  Name the real folder.", path.display())]
    ForeignLink { path: PathBuf, owner: u32 },
    #[error("{} is an input, and inputs are never overwritten\n  Choose another output.", path.display())]
    IsInput { path: PathBuf },
}

impl OutputError {
    /// For `map_err`.
    pub fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}

fn fix(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::NotFound => "Create its folder, or choose another output.",
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "Make room there, or choose another output.",
        _ => "Choose an output in a folder that you can write to.",
    }
}

/// As the user who ran sudo sees it, where root may not.
pub fn metadata(path: &Path) -> Option<fs::Metadata> {
    as_sudo_user(|| fs::metadata(path)).ok()
}

/// A file being written. Dropped without [`Self::commit`], it leaves nothing. Writes are not buffered.
pub struct OutputFile {
    path: PathBuf,
    file: File,
    draft: Draft,
}

enum Draft {
    /// Has no name yet, so not even SIGKILL leaves it behind.
    Unnamed,
    /// For file systems without `O_TMPFILE`, such as NFS.
    Named(SpareName),
    /// A pipe or a device, written in place.
    None,
}

/// A hidden name beside an output, which goes when this is dropped.
struct SpareName(PathBuf);

impl SpareName {
    fn make<T>(folder: &Path, mut create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, Self)> {
        let mut names = tempfile::Builder::new();
        let (made, name) = as_sudo_user(|| names.prefix(".tracer-").make_in(folder, &mut create))?.keep()?;
        Ok((made, Self(name)))
    }
}

impl Drop for SpareName {
    fn drop(&mut self) {
        // It is gone already if it has become the output's own.
        let _ = as_sudo_user(|| fs::remove_file(&self.0));
    }
}

/// What a path stands for.
enum Place {
    Stdout,
    /// A descriptor that this process was given, by its link in `/proc`.
    Descriptor,
    Stream,
    File,
}

impl Place {
    fn of(path: &Path) -> Result<Self, OutputError> {
        if path == Path::new("-") || path == Path::new("/dev/stdout") {
            return Ok(Self::Stdout);
        }
        if path == Path::new("/dev/stderr") || ["/dev/fd", "/proc/self/fd"].map(Path::new).contains(&folder_of(path)) {
            return Ok(Self::Descriptor);
        }
        refuse_foreign_links(folder_of(path))?;
        let refuse = |what| Err(OutputError::NotAFile { path: path.to_owned(), what });
        match as_sudo_user(|| fs::symlink_metadata(path)).map(|found| found.file_type()) {
            Ok(kind) if kind.is_fifo() || kind.is_char_device() => Ok(Self::Stream),
            Ok(kind) if kind.is_dir() => refuse("a folder"),
            Ok(kind) if kind.is_block_device() || kind.is_socket() => refuse("a disk or a socket"),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(OutputError::at(path)(cause)),
            _ if path.as_os_str().as_encoded_bytes().ends_with(b"/") => refuse("a folder"),
            // A link is replaced, not followed.
            _ => Ok(Self::File),
        }
    }
}

impl OutputFile {
    /// Fails as [`Self::create`] would, but leaves nothing and does not wait for a pipe's reader.
    pub fn check(path: &Path) -> Result<(), OutputError> {
        match Place::of(path)? {
            Place::Stdout => Ok(()),
            Place::File => draft(folder_of(path)).map(drop),
            Place::Descriptor | Place::Stream => as_sudo_user(|| Ok(rustix::fs::access(path, Access::WRITE_OK)?)),
        }
        .map_err(OutputError::at(path))
    }

    /// `-` stands for stdout.
    pub fn create(path: &Path) -> Result<Self, OutputError> {
        let in_place = |file| (file, Draft::None);
        let (file, draft) = match Place::of(path)? {
            Place::Stdout => io::stdout().as_fd().try_clone_to_owned().map(File::from).map(in_place),
            Place::Descriptor => OpenOptions::new().append(true).open(path).map(in_place),
            Place::Stream => {
                as_sudo_user(|| File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path)).map(in_place)
            }
            Place::File => draft(folder_of(path)),
        }
        .map_err(OutputError::at(path))?;
        Ok(Self { path: path.to_owned(), file, draft })
    }

    /// Puts the file in its place.
    pub fn commit(self) -> Result<(), OutputError> {
        self.publish().map(drop)
    }

    fn publish(self) -> Result<File, OutputError> {
        let Self { path, file, draft } = self;
        let named = match draft {
            Draft::None => return Ok(file),
            // A network file system reports a full quota only now.
            Draft::Named(named) => file.sync_data().map(|()| named),
            // A link cannot replace a file, so it gets a spare name first.
            Draft::Unnamed => {
                let own = format!("/proc/self/fd/{}", file.as_raw_fd());
                let link = |name: &Path| Ok(rustix::fs::linkat(CWD, &own, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
                SpareName::make(folder_of(&path), link).map(|((), name)| name)
            }
        };
        named.and_then(|named| as_sudo_user(|| fs::rename(&named.0, &path))).map_err(OutputError::at(&path))?;
        Ok(file)
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// A new file that is in its place from the start, so that it can be read while it grows.
pub fn create_growing(path: &Path) -> Result<File, OutputError> {
    OutputFile::create(path)?.publish()
}

/// A log that is added to. It is made as any other output is, and never reached through a link.
pub fn append(path: &Path) -> Result<File, OutputError> {
    if as_sudo_user(|| fs::symlink_metadata(path)).is_err() {
        OutputFile::create(path)?.commit()?;
    }
    let is_plain = matches!(Place::of(path)?, Place::File);
    let file =
        as_sudo_user(|| File::options().append(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path));
    let file = file.map_err(OutputError::at(path))?;
    match as_sudo_user(|| file.metadata()).is_ok_and(|found| is_plain && found.nlink() == 1) {
        true => Ok(file),
        false => Err(OutputError::NotAFile { path: path.to_owned(), what: "a pipe, a device or a hard link" }),
    }
}

/// Makes a folder and its missing parents. One that exists keeps its owner and mode.
pub fn create_dir(path: &Path) -> Result<(), OutputError> {
    refuse_foreign_links(path)?;
    let is_dir = |path: &Path| metadata(path).is_some_and(|found| found.is_dir());
    let missing: Vec<_> = path.ancestors().take_while(|part| !part.as_os_str().is_empty() && !is_dir(part)).collect();
    for folder in missing.into_iter().rev() {
        match as_sudo_user(|| DirBuilder::new().mode(0o700).create(folder)) {
            // Other hosts of the job may make the same folder at the same moment.
            Err(_) if is_dir(folder) => continue,
            made => made.map_err(OutputError::at(folder))?,
        }
        if let Some(user) = User::sudo() {
            // It is theirs already, unless only root could make it.
            let _ = std::os::unix::fs::lchown(folder, Some(user.uid), Some(user.gid));
        }
    }
    Ok(())
}

/// Fails if writing `path` would replace one of `inputs`, or a file in a folder among them.
pub fn refuse_inputs(path: &Path, inputs: &[PathBuf]) -> Result<(), OutputError> {
    let Ok(real) = as_sudo_user(|| path.canonicalize()) else { return Ok(()) };
    let identity = |path: &Path| metadata(path).map(|found| (found.dev(), found.ino()));
    let holders: Vec<_> = real.ancestors().filter_map(identity).collect();
    if metadata(&real).is_some_and(|found| found.is_file())
        && inputs.iter().filter_map(|input| identity(input)).any(|input| holders.contains(&input))
    {
        return Err(OutputError::IsInput { path: path.to_owned() });
    }
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn draft(folder: &Path) -> io::Result<(File, Draft)> {
    let unnamed = || File::options().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder);
    let (file, draft) = match as_sudo_user(unnamed) {
        Ok(file) if Path::new("/proc/self/fd").exists() => (file, Draft::Unnamed),
        _ => {
            let create = |name: &Path| File::options().write(true).create_new(true).mode(0o600).open(name);
            let (file, name) = SpareName::make(folder, create)?;
            (file, Draft::Named(name))
        }
    };
    if let Some(user) = User::sudo() {
        // It is theirs already, unless only root could make it.
        let _ = std::os::unix::fs::fchown(&file, Some(user.uid), Some(user.gid));
    }
    Ok((file, draft))
}

/// The kernel's `protected_symlinks` rule, which many hosts leave off: in a folder that anyone can write to, a link
/// is followed only if it is this user's, root's, or the folder owner's.
fn refuse_foreign_links(folder: &Path) -> Result<(), OutputError> {
    let own = [0, rustix::process::geteuid().as_raw(), User::sudo().map_or(0, |user| user.uid)];
    for part in folder.ancestors() {
        // A trailing slash would make the lookup follow the link.
        let part = part.components().as_path();
        if let (Ok(link), Ok(holder)) = (fs::symlink_metadata(part), fs::metadata(folder_of(part)))
            && link.is_symlink()
            && holder.mode() & libc::S_IWOTH != 0
            && link.uid() != holder.uid()
            && !own.contains(&link.uid())
        {
            return Err(OutputError::ForeignLink { path: part.to_owned(), owner: link.uid() });
        }
    }
    Ok(())
}
