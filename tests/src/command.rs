//! Running a program to its end, with errors that say what ran and what it printed.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub trait CommandExt {
    /// Runs with inherited output and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;

    /// Runs quietly and returns stdout. A failure carries everything that the program printed.
    fn read(&mut self) -> Result<String>;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {:?}", self.get_program()))?;
        ensure!(status.success(), "{self:?} failed: {status}");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output =
            self.stdin(Stdio::null()).output().with_context(|| format!("cannot start {:?}", self.get_program()))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{self:?} failed: {}\n{stdout}{stderr}", output.status);
        Ok(stdout.into_owned())
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A command that runs as root, through sudo if need be. sudo resets the environment, so `env` travels as arguments.
pub fn as_root(env: &[(&str, &str)], program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        command.args(["--preserve-env", "env"]);
    }
    command.args(env.iter().map(|(key, value)| format!("{key}={value}"))).arg(program);
    command
}

/// Prints a line that the test runner does not capture, so that it shows even when the test passes.
pub fn announce(message: impl std::fmt::Display) {
    // With stderr closed there is nobody to tell.
    let _ = writeln!(std::io::stderr(), "{message}");
}
