//! Places and lifts the probes of one group in one process, where that harms neither the job nor its host.
//!
//! All of this can wait for a target, so it runs on threads of its own.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::keeper;
use super::kernel::Programs;
use super::sys::Spot;
use crate::target::binary::FileOffset;
use crate::target::deadline::{self, Stuck};
use crate::target::files::OpenFile;
use crate::target::maps::MappedFile;
use crate::target::process::Process;
use crate::target::waiters::{self, Waiter};

/// No debugger has read its symbols and set a breakpoint this soon after it has come.
const BEFORE_ANY_BREAKPOINT: Duration = Duration::from_millis(150);

pub type Links = Vec<OwnedFd>;

/// A file that has probes in a process.
pub struct ProbedFile {
    /// Likeliest first. Only placing a probe tells which of them the process has mapped.
    pub candidates: Vec<OpenFile>,
    pub mapped: MappedFile,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it has a debugger, which could write a probe's breakpoint back and so kill it")]
    Debugger,
    #[error("{0}, and a probe that waited for it would stop every fork on this host")]
    Waiter(#[from] Waiter),
    #[error(transparent)]
    Stuck(#[from] Stuck),
    #[error(
        "they did not take hold; the file has been replaced in an overlay mount whose lower layers tracer cannot \
         reach, so run tracer on the host"
    )]
    NoHold,
    #[error(transparent)]
    Kernel(#[from] io::Error),
}

/// What became of the links that were to be lifted.
#[derive(Default)]
pub struct Lifted {
    /// Those that are still in.
    pub kept: Links,
    pub warning: Option<String>,
}

pub struct Sites {
    pub programs: Arc<Programs>,
    pub process: Arc<Process>,
    pub file: Arc<ProbedFile>,
    /// Each as its offset and its cookie.
    pub at_instructions: Vec<(u64, u64)>,
    pub at_returns: Vec<(u64, u64)>,
    pub has_empty_programs: bool,
    /// The candidate in which the probes have taken hold.
    pub proven: OnceLock<usize>,
}

impl Sites {
    pub fn place(self: &Arc<Self>) -> Result<Links, Refusal> {
        let candidates = self.proven.get().map_or(0..self.file.candidates.len(), |&proven| proven..proven + 1);
        self.read_pages(candidates.clone())?;
        self.look_for_waiters()?;
        for candidate in candidates {
            if self.process.has_debugger() {
                return Err(Refusal::Debugger);
            }
            let mut links = Vec::new();
            let linked = self.link(candidate, self.process.pid, false, &self.at_instructions, &mut links);
            let linked =
                linked.and_then(|()| self.link(candidate, self.process.pid, true, &self.at_returns, &mut links));
            if linked.is_ok() && (self.proven.get().is_some() || self.has_taken_hold()) {
                self.proven.get_or_init(|| candidate);
                return Ok(links);
            }
            close(links);
            linked?;
        }
        Err(Refusal::NoHold)
    }

    /// `undebugged` is when the process was last seen with no debugger.
    pub fn lift(self: &Arc<Self>, links: Links, undebugged: Instant) -> Lifted {
        if let Err(waiter) = self.look_for_waiters() {
            let warning = format!("the probes in {} are off and stay in place while {waiter}", self.shown());
            return Lifted { kept: links, warning: Some(warning) };
        }
        let guard = if self.process.has_debugger() {
            let Ok(guard) = self.guard() else { return Lifted { kept: links, warning: None } };
            let was_in_time = thread::scope(|scope| {
                let closing = scope.spawn(|| close(links));
                self.is_clean_before_any_breakpoint(undebugged, || closing.is_finished())
            });
            if was_in_time {
                close(guard);
                return Lifted::default();
            }
            guard
        } else {
            close(links);
            // One may have come while they closed, which takes perf events a tenth of a second each.
            if self.process.has_debugger() { self.guard().unwrap_or_default() } else { Vec::new() }
        };
        Lifted { kept: Vec::new(), warning: self.hand_over(guard) }
    }

    /// Leaves links that cannot be closed yet to a process that outlives this one. Returns what the user must be told.
    pub fn hand_over(&self, links: Links) -> Option<String> {
        if links.is_empty() {
            return None;
        }
        let pid = self.process.pid;
        let has_debugger = self.process.has_debugger();
        let risk = if has_debugger {
            format!("the debugger of process {pid} may have saved a probe's breakpoint, and could write it back")
        } else {
            "lifting the probes now could stop every fork on this host".into()
        };
        Some(match keeper::start(&self.process, self.inode_number(), &links) {
            Ok(()) if has_debugger => format!(
                "{risk}; a `tracer keep` process makes that harmless until the debugger has left, so do not kill it"
            ),
            Ok(()) => format!("{risk}; a `tracer keep` process lifts them once that is safe, so do not kill it"),
            Err(cause) => {
                // They last for as long as this process does, at least.
                std::mem::forget(links);
                format!("{risk} once tracer has ended, and no process could be started to prevent it: {cause}")
            }
        })
    }

    /// Takes the breakpoints out of the children that the process has forked: a link that closes sweeps its sites.
    pub fn sweep(&self) {
        if self.look_for_waiters().is_ok() {
            close(self.guard().unwrap_or_default());
        }
    }

    /// Probes that put no breakpoint into the target. While they exist, the kernel takes a breakpoint at one of these
    /// sites for its own and steps over it, and as they close it writes the true instructions back.
    fn guard(&self) -> io::Result<Links> {
        let mut sites: Vec<_> = self.offsets().map(|offset| (offset.0, 0)).collect();
        sites.sort_unstable();
        sites.dedup();
        let path = self.file.candidates[self.proven.get().copied().unwrap_or(0)].path();
        let mut links = Vec::new();
        self.programs.link(
            Spot { path: &path, pid: std::process::id(), on_return: false },
            &sites,
            true,
            &mut links,
        )?;
        Ok(links)
    }

    /// Whether the sites had their own code back while the debugger was still in its first stop. gdb writes its
    /// breakpoints, and saves what is under them, only as it lets the process run.
    fn is_clean_before_any_breakpoint(self: &Arc<Self>, undebugged: Instant, is_closed: impl Fn() -> bool) -> bool {
        const FROM_WRITING_TO_RUNNING: Duration = Duration::from_millis(10);
        loop {
            let was_closed = is_closed();
            let own = self.clone();
            let is_clean = deadline::read(&self.process, move |_| own.offsets().all(|at| own.is_as_on_disk(at)));
            if undebugged.elapsed() > BEFORE_ANY_BREAKPOINT {
                return false;
            } else if is_clean == Ok(true) {
                break;
            } else if was_closed {
                return false;
            }
            thread::sleep(FROM_WRITING_TO_RUNNING / 5);
        }
        let stop = || self.process.status().filter(|status| status.state() == 't').and_then(|it| it.switches());
        let before = stop();
        thread::sleep(FROM_WRITING_TO_RUNNING);
        before.is_some() && before == stop()
    }

    fn link(
        &self,
        candidate: usize,
        pid: u32,
        on_return: bool,
        sites: &[(u64, u64)],
        links: &mut Links,
    ) -> io::Result<()> {
        let path = self.file.candidates[candidate].path();
        self.programs.link(Spot { path: &path, pid, on_return }, sites, self.has_empty_programs, links)
    }

    fn offsets(&self) -> impl Iterator<Item = FileOffset> {
        self.at_instructions.iter().chain(&self.at_returns).map(|&(offset, _)| FileOffset(offset))
    }

    fn inode_number(&self) -> u64 {
        self.file.mapped.inode.number
    }

    fn shown(&self) -> std::path::Display<'_> {
        self.file.mapped.path.display()
    }

    fn look_for_waiters(&self) -> Result<(), Waiter> {
        waiters::mapping(self.inode_number()).map_or(Ok(()), Err)
    }

    /// The kernel reads each site's page while it holds the job's memory lock, so the pages must be at hand by then.
    fn read_pages(self: &Arc<Self>, candidates: Range<usize>) -> Result<(), Stuck> {
        let own = self.clone();
        let read = move |_: &Process, _: &MappedFile| {
            for file in &own.file.candidates[candidates.clone()] {
                for offset in own.offsets() {
                    std::hint::black_box(file.contents.get(offset.0 as usize).copied());
                }
                file.contents.release(0..file.contents.len());
            }
        };
        deadline::for_each_file(&self.process, vec![self.file.mapped.clone()], read).stuck.pop().map_or(Ok(()), Err)
    }

    fn code_at(&self, offset: FileOffset) -> Option<[u8; 4]> {
        self.process.peek(self.file.mapped.code_address(offset)?)
    }

    fn is_as_on_disk(&self, offset: FileOffset) -> bool {
        let on_disk = self.file.candidates[0].contents.get(offset.0 as usize..).and_then(|code| code.first_chunk());
        on_disk.is_some() && self.code_at(offset).as_ref() == on_disk
    }

    /// True also where that cannot be seen, as in a file that the process is yet to map.
    fn has_taken_hold(self: &Arc<Self>) -> bool {
        let own = self.clone();
        let code = deadline::read(&self.process, move |_| own.code_at(own.offsets().next()?));
        code.ok().flatten().is_none_or(is_breakpoint)
    }
}

/// `int3`, or `brk #5`.
fn is_breakpoint(code: [u8; 4]) -> bool {
    if cfg!(target_arch = "x86_64") { code[0] == 0xcc } else { u32::from_le_bytes(code) == 0xd420_00a0 }
}

/// Closes links side by side, so that they share the kernel's grace periods.
pub fn close(links: Links) {
    thread::scope(|scope| {
        for link in links {
            // A link whose thread cannot start is closed here, as the closure drops.
            let _ = thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, || drop(link));
        }
    });
}
