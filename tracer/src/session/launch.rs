//! Starts a command, and holds it just before its program runs so that the probes can go in first.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::io::{FdFlags, fcntl_setfd};

use crate::output::sudo_user;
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
        let listing = as_user(Command::new("ldd").arg(&program)).stdin(Stdio::null()).stderr(Stdio::null()).output();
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
    released.err().unwrap_or_else(|| as_user(Command::new(&command[0]).args(&command[1..])).exec())
}

/// Makes a command run as the user who ran sudo, if one did.
pub fn as_user(command: &mut Command) -> &mut Command {
    sudo_user().into_iter().fold(command, |command, (uid, gid)| run_as(command, uid, gid))
}

pub fn run_as(command: &mut Command, uid: u32, gid: u32) -> &mut Command {
    const MAX_GROUPS: usize = 1024;
    let (mut groups, mut count) = (vec![gid; MAX_GROUPS], 1);
    // SAFETY: the entry is copied before any other call could replace it, and `groups` has the room that is claimed.
    unsafe {
        if let Some(user) = libc::getpwuid(uid).as_ref() {
            let text = |text| OsStr::from_bytes(CStr::from_ptr(text).to_bytes());
            command.envs([("USER", text(user.pw_name)), ("LOGNAME", text(user.pw_name)), ("HOME", text(user.pw_dir))]);
            count = MAX_GROUPS as i32;
            libc::getgrouplist(user.pw_name, gid, groups.as_mut_ptr(), &mut count);
        }
    }
    groups.truncate(count.max(1) as usize);
    // SAFETY: the closure makes three system calls, on data that is ready.
    unsafe {
        command.pre_exec(move || {
            let failed =
                libc::setgroups(groups.len(), groups.as_ptr()) != 0 || libc::setgid(gid) != 0 || libc::setuid(uid) != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        })
    }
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
