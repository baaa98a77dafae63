//! A host of the test's own: its processes, its name and its system folders are apart from the machine's.
//!
//! A `tracer` that runs in it sees no process but the test's, so it may be left to find jobs by itself.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::command::CommandExt;
use crate::network::Network;
use crate::process::Process;
use crate::tracer::binary;

/// Its arguments are the name, a scratch folder, the tracer, and the layers of `/usr`.
const INIT: &str = r#"set -e
echo "$1" > /proc/sys/kernel/hostname
mount -t tmpfs none "$2"
mkdir "$2/etc" "$2/work"
mount -t overlay none -o "lowerdir=/etc,upperdir=$2/etc,workdir=$2/work" /etc
[ "$4" = /usr ] || mount -t overlay none -o "lowerdir=$4" /usr
for folder in /run /dev/shm /var/log /usr/local/bin; do mount -t tmpfs -o mode=755 none $folder; done
touch /usr/local/bin/tracer
mount --bind "$3" /usr/local/bin/tracer
echo up
while :; do sleep 1000 & wait; done"#;

pub struct Host {
    pub name: String,
    pub network: Network,
    /// As the test sees it. All that runs in the host ends with it.
    pub init: u32,
    _process: Process,
    _scratch: TempDir,
}

impl Host {
    pub fn new(name: &str) -> Result<Self> {
        Self::with(name, Network::new()?, &[])
    }

    /// `packages` are unpacked Debian packages, which then seem to be installed.
    pub fn with(name: &str, network: Network, packages: &[PathBuf]) -> Result<Self> {
        let scratch = crate::scratch("host")?;
        let layers = packages.iter().map(|package| package.join("usr")).chain(["/usr".into()]);
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "sh", "-c", INIT, "sh", name]);
        command.arg(scratch.path()).arg(binary()).arg(std::env::join_paths(layers)?);
        let mut process = Process::spawn(network.enter(&mut command))?;
        process.wait_for_line("up")?;
        let init = only_child(process.pid())?;
        Ok(Self { name: name.into(), network, init, _process: process, _scratch: scratch })
    }

    /// The words that start a program in it, on whichever network they are run.
    pub fn entrance(&self) -> Vec<OsString> {
        // The working folder is found again by its path, since a handle on it would stay outside.
        let path = "PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin";
        let line = format!(r#"exec nsenter --pid --mount --uts --target {} env -C "$PWD" {path} "$@""#, self.init);
        ["sh", "-c", &line, "sh"].map(OsString::from).into()
    }

    pub fn command(&self, words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
        let entrance = self.entrance();
        let mut command = Command::new(&entrance[0]);
        command.args(&entrance[1..]).args(words);
        // Under sudo, the tracer would act for a user that this host does not have.
        command.env_remove("SUDO_UID").env_remove("SUDO_GID");
        self.network.enter(&mut command);
        command
    }

    pub fn tracer(&self, arguments: &[&str]) -> Command {
        self.command(["tracer"].iter().chain(arguments))
    }

    /// Runs a line of shell to its end.
    pub fn run(&self, line: &str) -> Result<String> {
        self.command(["sh", "-ec", line]).read()
    }

    /// Where the test finds one of its files.
    pub fn path(&self, inside: &str) -> PathBuf {
        format!("/proc/{}/root{inside}", self.init).into()
    }

    pub fn write(&self, inside: &str, text: &str) -> Result<()> {
        let path = self.path(inside);
        fs::create_dir_all(path.parent().unwrap_or(Path::new("/")))?;
        Ok(fs::write(path, text)?)
    }
}

pub fn only_child(pid: u32) -> Result<u32> {
    let child = Command::new("pgrep").args(["--parent", &pid.to_string()]).read()?;
    Ok(child.trim().parse()?)
}

/// A process's pid in its own host.
pub fn inner_pid(pid: u32) -> Result<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let pids = status.lines().find_map(|line| line.strip_prefix("NSpid:")).context("no NSpid")?;
    Ok(pids.split_whitespace().next_back().unwrap_or_default().parse()?)
}
