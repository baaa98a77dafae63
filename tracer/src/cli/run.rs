//! `tracer run`, and the hidden commands that the tracer's own children run.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use super::options::Capture;
use super::{attach, note, note_lines, warn_all};
use crate::capture::keeper;
use crate::plugins;
use crate::session::launch;
use crate::session::recorder::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    capture: Capture,
}

pub fn run(Args { command, capture }: Args) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(capture.output.as_os_str() != "-", "stdout is the command's own\n  Name a file with -o.");
    let attach::Outcome { summary, mut recorded } = attach::trace(Subject::Command(command), None, capture)?;
    match &summary {
        Ok(summary) => note_lines(summary),
        Err(error) => note(format_args!("error: {error:#}")),
    }
    warn_all(&recorded.closing.wait());
    let status = recorded.command_status()?.unwrap_or(0);
    Ok(if status == 0 && summary.is_err() { ExitCode::FAILURE } else { status.into() })
}

#[derive(clap::Args)]
pub struct Hold {
    gate: i32,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

pub fn hold(Hold { gate, command }: Hold) -> ExitCode {
    let error = launch::hold(gate, &command);
    // The tracer gave up before the start, and has said why.
    if error.kind() != ErrorKind::UnexpectedEof {
        note(format_args!("error: cannot run {}: {error}", command[0].display()));
    }
    ExitCode::from(126)
}

#[derive(clap::Args)]
pub struct Keep {
    pid: u32,
    started: u64,
    inode_number: u64,
}

pub fn keep(Keep { pid, started, inode_number }: Keep) -> ExitCode {
    keeper::keep(pid, started, inode_number);
    ExitCode::SUCCESS
}

#[derive(clap::Args)]
pub struct ServePlugin {
    library: PathBuf,
    #[arg(long, value_delimiter = ':')]
    user: Vec<u32>,
}

pub fn serve_plugin(ServePlugin { library, user }: ServePlugin) -> anyhow::Result<ExitCode> {
    plugins::serve(&plugins::become_user(&library, user.first().copied().zip(user.last().copied()))?)?;
    Ok(ExitCode::SUCCESS)
}
