//! Live jobs on the real libraries, which a test drives line by line.
//!
//! The verbs are listed at the top of `workloads/script.h` and of each workload.
//!
//! ```no_run
//! # use tracer_tests::job::Launch;
//! let mut job = Launch::nccl("2.27.5", 4)?.start()?;
//! job.run("repeat times=10; allreduce count=4096; sync")?;
//! // Rank 3 never arrives, so the others hang.
//! for rank in 0..3 {
//!     job.send(rank, "allreduce; sync")?;
//! }
//! # anyhow::Ok(())
//! ```

mod answer_key;
mod cann;
mod cuda;
pub mod frameworks;
mod launch;
mod own_ranks;

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::network::Network;
use crate::process::{PATIENCE, Process, wait_for};

pub use answer_key::{Call, assert_trace_equals_log};
pub use launch::{Launch, functions, on_cuda_double, plugged};

/// What the last `repeat` of a rank took.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Timing {
    pub iterations: u64,
    pub wall_ns: u64,
    pub cpu_ns: u64,
}

struct Rank {
    pid: u32,
    control: BufReader<UnixStream>,
    /// How many calls of its log have been taken.
    taken: usize,
}

pub struct Job {
    /// What was started: one process a rank, or the launcher alone.
    pub processes: Vec<Process>,
    launch: Launch,
    ranks: Vec<Rank>,
    listener: UnixListener,
    dir: TempDir,
}

impl Job {
    fn spawn(launch: &Launch) -> Result<Self> {
        let dir = crate::scratch("job")?;
        let listener = UnixListener::bind(dir.path().join("control"))?;
        listener.set_nonblocking(true)?;
        let network = launch.cluster.as_ref().map_or_else(Network::new, |cluster| Ok(cluster.login.network.clone()))?;
        let processes = (0..if launch.has_launcher { 1 } else { launch.ranks })
            .map(|rank| Process::spawn(network.enter(&mut launch.command(dir.path(), rank))))
            .collect::<Result<_>>()?;
        Ok(Self { processes, launch: launch.clone(), ranks: Vec::new(), listener, dir })
    }

    /// After [`Launch::spawn`]: waits for every rank to start, and to run the first line.
    pub fn connect(&mut self) -> Result<()> {
        let mut ranks = Vec::new();
        while ranks.len() < self.launch.ranks {
            ranks.push(self.accept().with_context(|| self.output())?);
        }
        ranks.sort_by_key(|(number, _)| *number);
        self.ranks = ranks.into_iter().map(|(_, rank)| rank).collect();
        self.run(&self.launch.first_line.clone())?;
        if !self.launch.warm_up.is_empty() {
            self.run(self.launch.warm_up)?;
        }
        Ok(())
    }

    fn accept(&mut self) -> Result<(usize, Rank)> {
        let stream = wait_for("a rank to start", || {
            for process in &mut self.processes {
                ensure!(process.status()?.is_none(), "a process of the job ended as it started");
            }
            match self.listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
                accepted => Ok(Some(accepted?.0)),
            }
        })?;
        stream.set_read_timeout(Some(PATIENCE))?;
        // The kernel gives the pid as we see it, which differs from the rank's own in a pid namespace.
        let pid = rustix::net::sockopt::socket_peercred(&stream)?.pid.as_raw_pid().try_into()?;
        let mut control = BufReader::new(stream);
        Ok((read_line(&mut control)?.trim().parse()?, Rank { pid, control, taken: 0 }))
    }

    pub fn size(&self) -> usize {
        self.launch.ranks
    }

    /// By rank.
    pub fn pids(&self) -> Vec<u32> {
        self.ranks.iter().map(|rank| rank.pid).collect()
    }

    /// The process that started the ranks, or the first rank if there is none.
    pub fn launcher(&self) -> u32 {
        self.processes[0].pid()
    }

    /// With their descendants, these are all that it runs.
    pub fn roots(&self) -> Vec<u32> {
        match self.cluster() {
            Some(cluster) => cluster.nodes.iter().map(|node| node.init).collect(),
            None => self.processes.iter().map(Process::pid).collect(),
        }
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.launch.cluster.as_deref()
    }

    /// A path that blocks whoever opens it.
    pub fn fifo(&self) -> Result<PathBuf> {
        let path = self.dir().join("fifo");
        if !path.exists() {
            rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU)?;
        }
        Ok(path)
    }

    /// For `ddp.py`: one rank blocks in opening [`Self::fifo`], and the others wait for it. Then all take steps for good.
    pub fn hang_on(&mut self, culprit: usize) -> Result<()> {
        let fifo = self.fifo()?;
        self.send(culprit, &format!("open({fifo:?}).close()"))?;
        self.send_all("repeat(lambda: step(delay=0.02), 1 << 30)")
    }

    /// A folder that goes when the job does.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Gives one rank a line, and does not wait.
    pub fn send(&mut self, rank: usize, line: &str) -> Result<()> {
        self.ranks[rank].control.get_mut().write_all(format!("{line}\n").as_bytes()).with_context(|| self.output())
    }

    pub fn send_all(&mut self, line: &str) -> Result<()> {
        (0..self.size()).try_for_each(|rank| self.send(rank, line))
    }

    /// Waits until a rank has run all its lines. This also ends an endless `repeat`.
    pub fn wait(&mut self, rank: usize) -> Result<Timing> {
        self.send(rank, "ack")?;
        let answer = read_line(&mut self.ranks[rank].control);
        Ok(serde_json::from_str(&answer.with_context(|| format!("rank {rank} did not answer; {}", self.output()))?)?)
    }

    pub fn wait_all(&mut self) -> Result<Vec<Timing>> {
        (0..self.size()).map(|rank| self.wait(rank)).collect()
    }

    /// Runs a line on every rank, to its end.
    pub fn run(&mut self, line: &str) -> Result<Vec<Timing>> {
        self.run_each(|_| line.to_owned())
    }

    /// Runs on each rank a line of its own, to its end.
    pub fn run_each(&mut self, line: impl Fn(usize) -> String) -> Result<Vec<Timing>> {
        (0..self.size()).try_for_each(|rank| self.send(rank, &line(rank)))?;
        self.wait_all()
    }

    /// By rank, the calls logged since this was last called.
    pub fn take_log(&mut self) -> Result<Vec<Vec<Call>>> {
        let logs = self.ranks.iter_mut().enumerate().map(|(number, rank)| {
            let text = fs::read_to_string(self.dir.path().join(format!("rank{number}.jsonl")))?;
            let lines = text.split_inclusive('\n').skip(rank.taken).filter(|line| line.ends_with('\n'));
            let calls: Vec<Call> = lines.map(serde_json::from_str).collect::<Result<_, _>>()?;
            rank.taken += calls.len();
            Ok(calls)
        });
        logs.collect()
    }

    /// Has PyTorch dump its Flight Recorder on every rank, hung or not. Returns the folder of the dumps.
    pub fn dump(&self) -> Result<PathBuf> {
        const PICKLE_END: &[u8] = b".";
        let folder = self.dir().join("dumps");
        for rank in 0..self.size() {
            fs::write(self.dir().join(format!("dump-now{rank}.pipe")), "1")?;
        }
        for rank in 0..self.size() {
            let path = folder.join(format!("trace_rank_{rank}"));
            wait_for("a dump", || Ok(fs::read(&path).is_ok_and(|bytes| bytes.ends_with(PICKLE_END)).then_some(())))?;
        }
        Ok(folder)
    }

    /// Lets every rank reach the end of its lines and exit, and fails unless all succeed.
    pub fn finish(&mut self) -> Result<()> {
        for rank in &self.ranks {
            rank.control.get_ref().shutdown(std::net::Shutdown::Write)?;
        }
        for process in &mut self.processes {
            let status = process.wait()?;
            ensure!(status.success(), "{status}; {}", process.describe());
        }
        Ok(())
    }

    /// Everything that the job has printed.
    pub fn output(&self) -> String {
        self.processes.iter().map(Process::describe).collect()
    }
}

fn read_line(control: &mut BufReader<UnixStream>) -> Result<String> {
    let mut line = String::new();
    ensure!(control.read_line(&mut line)? > 0, "it has ended");
    Ok(line)
}
