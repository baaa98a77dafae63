//! Starts a command, and holds it just before its program runs so that the probes can go in first.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::io::{FdFlags, fcntl_setfd};

use crate::os::user::command_as_sudo_user;
use crate::target::files::open_regular;

/// The hidden command that a held process runs.
pub const HOLD: &str = "hold";

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("cannot run {}: there is no such program\n  Give its path. sudo has a PATH of its own; `sudo env PATH=\"$PATH\" tracer run …` keeps yours.", .0.display())]
    NotFound(PathBuf),
    #[error("cannot start the command: {0}")]
    Io(#[from] io::Error),
}

/// Dropped before it is released, it ends without having run anything.
pub struct Held {
    pub child: Child,
    gate: PipeWriter,
    program: PathBuf,
}

impl Held {
    pub fn spawn(command: &[OsString]) -> Result<Self, LaunchError> {
        let program = find_program(&command[0]).ok_or_else(|| LaunchError::NotFound(command[0].clone().into()))?;
        let (inherited, gate) = io::pipe()?;
        fcntl_setfd(&inherited, FdFlags::empty()).map_err(io::Error::from)?;
        let child = Command::new("/proc/self/exe")
            .args([HOLD, &inherited.as_raw_fd().to_string(), "--"])
            .args(command)
            .spawn()?;
        Ok(Self { child, gate, program })
    }

    pub fn release(mut self) -> io::Result<Child> {
        self.gate.write_all(b"!")?;
        Ok(self.child)
    }

    /// The program and the libraries that it is linked to.
    pub fn files(&self) -> Vec<PathBuf> {
        let program = interpreter(&self.program).unwrap_or_else(|| self.program.clone());
        let listing =
            command_as_sudo_user(Command::new("ldd").arg(&program)).stdin(Stdio::null()).stderr(Stdio::null()).output();
        let listing = listing.map(|output| output.stdout).unwrap_or_default();
        let libraries = listing.split(|&byte| byte == b'\n').filter_map(|line| {
            let start = memchr::memmem::find(line, b" => ").map_or(0, |arrow| arrow + 4);
            let path = line.get(start..memchr::memmem::rfind(line, b" (0x")?)?.trim_ascii();
            path.contains(&b'/').then(|| PathBuf::from(OsStr::from_bytes(path)))
        });
        [program].into_iter().chain(libraries).collect()
    }
}

/// The held side. It returns only if the program did not run.
pub fn hold(gate: RawFd, command: &[OsString]) -> io::Error {
    // SAFETY: `Held::spawn` left this descriptor open for this process, and nothing else here owns it.
    let released = unsafe { File::from_raw_fd(gate) }.read_exact(&mut [0]);
    released.err().unwrap_or_else(|| command_as_sudo_user(Command::new(&command[0]).args(&command[1..])).exec())
}

fn find_program(name: &OsStr) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(is_program);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(name)).find(is_program)
}

/// What a script's first line names.
fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut line = String::new();
    BufReader::new(open_regular(script).ok()?.take(256)).read_line(&mut line).ok()?;
    let mut words = line.strip_prefix("#!")?.split_whitespace();
    find_program(words.find(|word| !word.ends_with("/env") && !word.starts_with('-'))?.as_ref())
}
