//! Looks at live processes without stopping them: no ptrace, no signal, and no lock that the job could hold.

mod modules;
mod native;
mod network;
mod python;
mod registers;
mod sampler;
mod syscall;

use std::sync::Arc;

use modules::Modules;
pub use network::NetworkSampler;
use registers::{Blocked, Unsampled};
pub use sampler::{Order, STACK_SAMPLING_SHARE, ThreadSampler};

use crate::capture::clock;
use crate::libraries::{self, LIBRARIES, Reader};
use crate::target::process::Process;
use crate::target::symbolize::Symbolizer;
use crate::target::{cgroups, deadline};
use crate::timeline::snapshot::{Look, RunState, ThreadLook};

const MAX_THREADS: usize = 2048;

/// Keeps what it has learnt of one process from one look to the next.
pub struct Observer {
    process: Arc<Process>,
    symbolizer: Symbolizer,
    subject: Subject,
}

impl Observer {
    pub fn new(process: Arc<Process>, symbolizer: Symbolizer) -> Self {
        Self { process, symbolizer, subject: Subject::default() }
    }

    /// It waits for the process, up to a deadline. Past that, the look has what the kernel tells at once.
    pub fn look(&mut self) -> Look {
        let mut subject = std::mem::take(&mut self.subject);
        let mut stuck = subject.learn(&self.process, &self.symbolizer);
        let looked = deadline::read(&self.process, move |process| (subject.look(process), subject));
        let mut look = match looked {
            Ok((look, subject)) => {
                self.subject = subject;
                look
            }
            Err(why) => {
                stuck.push(why);
                glance(&self.process)
            }
        };
        stuck.dedup();
        look.notes.extend(stuck.iter().map(ToString::to_string));
        look.stuck = stuck.first().map(ToString::to_string);
        look
    }
}

/// All that can be had without the process's memory or files, which is nothing that it could block.
pub fn glance(process: &Process) -> Look {
    let thread = |tid| {
        let call = Blocked::read(process, tid).and_then(|blocked| blocked.syscall());
        let syscall = call.map(|call| syscall::describe_without_memory(process, call));
        Some(ThreadLook { syscall, native_partial: true, ..thread_state(process, tid)? })
    };
    let threads = process.threads().into_iter().take(MAX_THREADS).filter_map(thread).collect();
    Look { at: clock::now(), state: state(process), threads, ..Look::default() }
}

#[derive(Default)]
struct Subject {
    modules: Modules,
    /// How many of the modules have been searched for libraries.
    learnt: usize,
    python: python::Interpreter,
    /// In the order of the libraries.
    readers: Vec<ModuleReader>,
    has_library: bool,
    /// No file that it maps is on a stalled file system.
    has_every_file: bool,
    versions: libraries::unread::Versions,
    /// Those of the last look.
    counts: Vec<Option<u64>>,
}

struct ModuleReader {
    /// An index of the libraries.
    library: usize,
    module_name: String,
    reader: Box<dyn Reader>,
    /// How many of the modules it has been shown.
    met: usize,
}

impl Subject {
    /// Returns why some files are left out.
    fn learn(&mut self, process: &Arc<Process>, symbolizer: &Symbolizer) -> Vec<deadline::Stuck> {
        let refreshed = self.modules.refresh(process, symbolizer);
        if refreshed.kept == 0 {
            *self = Self { modules: std::mem::take(&mut self.modules), ..Self::default() };
        }
        self.has_every_file = refreshed.stuck.is_empty();
        refreshed.stuck
    }

    fn find_libraries(&mut self) {
        for module in &self.modules.all[self.learnt..] {
            self.python.meet(module);
            for (index, library) in LIBRARIES.iter().enumerate() {
                self.has_library |= (library.marks_a_job)(&module.binary);
                if let Some(reader) = (library.reader)(module) {
                    self.readers.push(ModuleReader {
                        library: index,
                        module_name: module.name().into(),
                        reader,
                        met: 0,
                    });
                }
            }
        }
        self.readers.sort_by_key(|reader| reader.library);
        self.learnt = self.modules.all.len();
        for own in &mut self.readers {
            for module in &self.modules.all[own.met..] {
                own.reader.meet(module);
            }
            own.met = self.learnt;
        }
    }

    fn look(&mut self, process: &Process) -> Look {
        self.find_libraries();
        let mut look =
            Look { at: clock::now(), state: state(process), has_library: self.has_library, ..Look::default() };
        let tids: Vec<_> = process.threads().into_iter().take(MAX_THREADS).collect();
        look.threads = tids.iter().filter_map(|&tid| self.thread(process, tid, &mut look.notes)).collect();
        look.notes.dedup();
        self.python.add_stacks(process, &mut look);
        libraries::explain_threads(&mut look);
        for ModuleReader { module_name, reader, .. } in &mut self.readers {
            if !reader.objects_have_threads() || !libraries::has_only_inherited(process, &look, module_name) {
                reader.read(process, &mut look);
            }
        }
        // Otherwise a library may be among those left out, and its folder would block the whole look.
        if self.has_every_file {
            if !look.has_library && !look.has_mpi {
                look.unread.push(libraries::unread::of_unknown_process(process));
            }
            self.versions.add_to(process, &mut look.unread);
        }
        let counts = look.counts();
        if !counts.is_empty() && counts == self.counts {
            look.step = self.python.step();
        }
        self.counts = counts;
        look
    }

    fn thread(&mut self, process: &Process, tid: u32, notes: &mut Vec<String>) -> Option<ThreadLook> {
        let mut thread = ThreadLook { native_partial: true, ..thread_state(process, tid)? };
        let position = match registers::read(process, tid) {
            Ok(position) => position,
            Err(Unsampled::Elusive) => return Some(thread),
            Err(why) => {
                notes.push(why.to_string());
                return Some(thread);
            }
        };
        let Modules { all, unwinder } = &mut self.modules;
        let (native, is_whole) = unwinder.unwind(process, &position, all);
        thread.syscall = position.syscall.map(|call| syscall::describe(process, call, &mut syscall::Peers::default()));
        thread.inside = libraries::call_among(&native);
        thread.native = native;
        thread.native_partial = !is_whole;
        Some(thread)
    }
}

fn thread_state(process: &Process, tid: u32) -> Option<ThreadLook> {
    let stat = process.stat(format!("task/{tid}/stat"))?;
    let status = process.thread_status(tid)?;
    Some(ThreadLook {
        tid: tid.into(),
        state: run_state(stat.state),
        cpu_nanos: (stat.utime + stat.stime) * (1_000_000_000 / rustix::param::clock_ticks_per_second()),
        name: stat.comm,
        voluntary_switches: status.number("voluntary_ctxt_switches").unwrap_or(0),
        involuntary_switches: status.number("nonvoluntary_ctxt_switches").unwrap_or(0),
        wait_channel: process.text(format!("task/{tid}/wchan")).filter(|name| !matches!(&**name, "" | "0")),
        ..ThreadLook::default()
    })
}

fn state(process: &Process) -> RunState {
    // Its threads then seem to sleep, wherever they were.
    if cgroups::is_frozen(process) {
        return RunState::Stopped;
    }
    process.status().map_or(RunState::Zombie, |status| run_state(status.state()))
}

fn run_state(letter: char) -> RunState {
    match letter {
        'R' => RunState::Running,
        'S' | 'I' => RunState::Sleeping,
        'D' => RunState::Uninterruptible,
        'T' | 't' => RunState::Stopped,
        'Z' | 'X' => RunState::Zombie,
        _ => RunState::Unknown,
    }
}
