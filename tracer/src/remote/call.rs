//! The command that runs for one host, and what it has printed.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use super::RemoteError;
use super::failure::Failure;
use super::request::STOP;
use crate::os::user::command_as_sudo_user;
use crate::recording::{Frames, MAGIC};

/// Of what a login prints before the recording, and of the end of stderr.
const MAX_TEXT_BYTES: u64 = 64 << 10;
/// How a tracer says that its probes are on.
const LIVE: &str = "Tracing ";

pub struct Call {
    pub host: String,
    pub is_live: bool,
    child: Child,
    /// `None` until it has ended by itself.
    status: Option<ExitStatus>,
    stdout: File,
    stderr: File,
}

impl Call {
    pub fn start(host: &str, words: &[String]) -> Result<Self, RemoteError> {
        let stdout = tempfile::tempfile()?;
        let stderr = tempfile::tempfile()?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        // A terminal's Ctrl-C would else end ssh, before the rest of the recording has come.
        command.process_group(0);
        let child = command_as_sudo_user(&mut command).spawn();
        let child = child.map_err(|cause| RemoteError::Start { program: words[0].clone(), cause })?;
        Ok(Self { host: host.into(), is_live: false, child, status: None, stdout, stderr })
    }

    pub fn poll(&mut self) -> io::Result<()> {
        if self.is_running() {
            self.status = self.child.try_wait()?;
            self.is_live = self.is_live || self.last_words().lines().any(|line| line.starts_with(LIVE));
        }
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        self.status.is_none()
    }

    pub fn ask_to_stop(&mut self) {
        if let Some(mut stdin) = self.child.stdin.take() {
            // One that does not listen is given up in time.
            let _ = writeln!(stdin, "{STOP}");
        }
    }

    /// What it has printed from the start of its recording on, if that has a whole frame.
    pub fn recording(&mut self) -> io::Result<Option<impl Read + use<>>> {
        let mut file = self.stdout.try_clone()?;
        let mut head = Vec::new();
        file.rewind()?;
        Read::by_ref(&mut file).take(MAX_TEXT_BYTES).read_to_end(&mut head)?;
        let Some(start) = memchr::memmem::find(&head, MAGIC) else { return Ok(None) };
        file.seek(SeekFrom::Start(start as u64))?;
        let has_frame = Frames::new(&file).is_ok_and(|mut frames| frames.next_frame().is_ok_and(|it| it.is_some()));
        file.seek(SeekFrom::Start(start as u64))?;
        Ok(has_frame.then_some(file))
    }

    pub fn failure(&self, has_recording: bool, waited: Duration) -> Option<Failure> {
        match self.status {
            None => Some(Failure::Slow(waited)),
            Some(status) if !status.success() => Some(Failure::Ended { status, stderr: self.last_words() }),
            Some(_) if has_recording => None,
            Some(_) => Some(Failure::Silent),
        }
    }

    fn last_words(&self) -> String {
        let length = self.stderr.metadata().map_or(0, |found| found.len());
        let mut bytes = vec![0; length.min(MAX_TEXT_BYTES) as usize];
        let start = length - bytes.len() as u64;
        self.stderr
            .read_exact_at(&mut bytes, start)
            .map(|()| String::from_utf8_lossy(&bytes).into())
            .unwrap_or_default()
    }

    /// Does nothing once it has been reaped, since its pid may then be another's.
    fn signal(&mut self, signal: Signal) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process_group(Pid::from_child(&self.child), signal);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

/// srun takes a moment to end its step.
pub fn end_all(calls: &mut [Call]) {
    const GRACE: Duration = Duration::from_secs(1);
    for call in &mut *calls {
        call.signal(Signal::TERM);
    }
    let asked = Instant::now();
    while asked.elapsed() < GRACE && calls.iter_mut().any(|call| matches!(call.child.try_wait(), Ok(None))) {
        std::thread::sleep(GRACE / 100);
    }
    for call in calls {
        call.signal(Signal::KILL);
    }
}
