//! The host for Kineto-ABI plugins. Each runs in a child process, so one that fails costs a warning and nothing more.

mod abi;
mod child;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

pub use child::serve;
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

use crate::os::user::User;
use crate::recording::{PluginTrace, Record};

/// The hidden command that a plugin's process runs.
pub const SERVE: &str = "serve-plugin";
/// How long a plugin may take to get ready, to start, and to hand over its events.
const PATIENCE: Duration = Duration::from_secs(5);
/// Of what one plugin reports, in all and in one message.
const MAX_BYTES: u64 = 256 << 20;
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const NOBODY: u32 = 65534;

#[derive(Clone, Debug)]
pub struct Options {
    pub folder: PathBuf,
    pub as_root: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the plugin folder {}: {cause}\n  Name a folder of .so files.", folder.display())]
pub struct PluginError {
    folder: PathBuf,
    cause: io::Error,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Ready,
    Trace(PluginTrace),
    Failed(String),
    Done,
}

struct Plugin {
    path: PathBuf,
    child: Child,
    messages: mpsc::Receiver<Message>,
}

#[derive(Default)]
pub struct Plugins {
    running: Vec<Plugin>,
    records: Vec<Record>,
    warnings: Vec<String>,
}

impl Plugins {
    pub fn load(Options { folder, as_root }: &Options) -> Result<Self, PluginError> {
        let entries = fs::read_dir(folder).map_err(|cause| PluginError { folder: folder.clone(), cause })?;
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|ending| ending == "so") && path.is_file());
        paths.sort();
        let mut plugins = Self::default();
        plugins.warnings.extend(paths.is_empty().then(|| format!("{} holds no plugin", folder.display())));
        for path in paths {
            match Plugin::spawn(&path, *as_root) {
                Ok(plugin) => plugins.running.push(plugin),
                Err(error) => plugins.warnings.push(format!("plugin {} is left out: {error}", path.display())),
            }
        }
        plugins.hear();
        Ok(plugins)
    }

    pub fn start(&mut self) {
        self.running
            .iter()
            .filter_map(|plugin| plugin.child.stdin.as_ref())
            .for_each(|mut stdin| _ = stdin.write_all(b"!"));
        self.hear();
    }

    /// Their events as records, and a warning for each that failed.
    pub fn finish(mut self) -> (Vec<Record>, Vec<String>) {
        for plugin in &mut self.running {
            plugin.child.stdin = None;
        }
        self.hear();
        (self.records, self.warnings)
    }

    /// Waits for each to finish the step that it is in, and drops those that do not.
    fn hear(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        self.running.retain_mut(|plugin| {
            let failure = loop {
                match plugin.messages.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                    Ok(Message::Ready | Message::Done) => return true,
                    Ok(Message::Trace(trace)) => self.records.push(Record::Plugin(Box::new(trace))),
                    Ok(Message::Failed(why)) => break why,
                    Err(mpsc::RecvTimeoutError::Timeout) => break format!("it hung for {} s", PATIENCE.as_secs()),
                    Err(mpsc::RecvTimeoutError::Disconnected) => break format!("it crashed ({})", plugin.end()),
                }
            };
            self.warnings.push(format!("plugin {} failed: {failure}", plugin.path.display()));
            false
        });
    }
}

impl Plugin {
    fn spawn(path: &Path, as_root: bool) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg(SERVE).arg(std::path::absolute(path)?);
        if !as_root && rustix::process::geteuid().is_root() {
            let (uid, gid) =
                User::sudo().filter(|user| user.uid != 0).map_or((NOBODY, NOBODY), |user| (user.uid, user.gid));
            command.arg(format!("--user={uid}:{gid}"));
        }
        // In a group of its own, Ctrl-C does not end it before it has handed over its events.
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let (outbox, messages) = mpsc::channel();
        let lines =
            BufReader::new(child.stdout.take().expect("it is piped").take(MAX_BYTES)).lines().map_while(Result::ok);
        let mut parsed =
            lines.filter(|line| line.len() <= MAX_MESSAGE_BYTES).filter_map(|line| serde_json::from_str(&line).ok());
        let plugin = Self { path: path.to_owned(), child, messages };
        std::thread::Builder::new().spawn(move || parsed.try_for_each(|message| outbox.send(message).ok()))?;
        Ok(plugin)
    }

    fn end(&mut self) -> String {
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            self.end();
        }
    }
}

/// Gives up root in a plugin's process, and returns a path by which the library can still be loaded.
pub fn become_user(library: &Path, user: Option<(u32, u32)>) -> io::Result<PathBuf> {
    let mut path = library.to_owned();
    if let Some((uid, gid)) = user {
        // The user may have no way into the library's folder. Its own path is better, for what lies beside it.
        let copy = File::from(rustix::fs::memfd_create("plugin", rustix::fs::MemfdFlags::CLOEXEC)?);
        io::copy(&mut File::open(library)?, &mut &copy)?;
        // SAFETY: these take plain numbers, and an empty list.
        if unsafe { libc::setgroups(0, std::ptr::null()) != 0 || libc::setgid(gid) != 0 || libc::setuid(uid) != 0 } {
            return Err(io::Error::last_os_error());
        }
        if File::open(library).is_err() {
            path = format!("/proc/self/fd/{}", copy.as_raw_fd()).into();
            std::mem::forget(copy);
        }
    }
    // Capabilities that came with the tracer's own start are not the plugin's.
    if !rustix::process::geteuid().is_root() {
        let none = rustix::thread::CapabilitySet::empty();
        rustix::thread::set_capabilities(
            None,
            rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none },
        )?;
        rustix::thread::set_no_new_privs(true)?;
    }
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(path)
}
