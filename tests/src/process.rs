//! Child processes that cannot outlive their test.

use std::fs;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group, set_parent_process_death_signal};
use tempfile::NamedTempFile;

/// How long anything may take. It is generous, because it only matters when a test fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` gives a value.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = probe()? {
            return Ok(value);
        }
        if start.elapsed() > PATIENCE {
            bail!("gave up waiting for {what}");
        }
        std::thread::sleep((start.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// A running child with its output in files. It is killed, with its process group, when dropped.
///
/// It is also killed when the thread that started it ends, which covers a test runner that is itself killed.
pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (NamedTempFile::new()?, NamedTempFile::new()?);
        command.stdin(Stdio::piped()).stdout(stdout.reopen()?).stderr(stderr.reopen()?).process_group(0);
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self { child, stdout, stderr })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Writes a line to its stdin.
    pub fn say(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_ref().context("stdin is closed")?, "{line}")?)
    }

    pub fn stdout_bytes(&self) -> Vec<u8> {
        fs::read(&self.stdout).expect("the file lives as long as self")
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout_bytes()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).expect("the file lives as long as self")).into_owned()
    }

    /// Waits until stdout or stderr has a line that starts with `prefix`, and returns that line.
    pub fn wait_for_line(&mut self, prefix: &str) -> Result<String> {
        wait_for(&format!("a line that starts with {prefix:?}"), || {
            let status = self.status()?;
            let output = format!("{}\n{}", self.stdout(), self.stderr());
            match (output.lines().find(|line| line.starts_with(prefix)), status) {
                (None, Some(status)) => bail!("it ended ({status}) before it printed {prefix:?}"),
                (line, _) => Ok(line.map(str::to_owned)),
            }
        })
        .with_context(|| self.describe())
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.child.try_wait()
    }

    /// Closes its stdin and waits for it to end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.child.stdin = None;
        wait_for("the process to end", || Ok(self.status()?)).with_context(|| self.describe())
    }

    /// Its pid and output, for an error message.
    pub fn describe(&self) -> String {
        let stdout: String = self.stdout().chars().take(4000).collect();
        format!("process {} printed:\n{stdout}{}", self.pid(), self.stderr())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The group may be empty already.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        // A child that waits for a stalled mount dies only once that is dropped too.
        let killed = Instant::now();
        while matches!(self.status(), Ok(None)) && killed.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
