//! Python stacks, which py-spy reads from the interpreter's memory without taking its lock.

mod collector;
mod step;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use collector::Collector;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};

use crate::libraries::unanimous;
use crate::target::process::Process;
use crate::target::symbolize::Module;
use crate::timeline::python::PythonFrame;
use crate::timeline::snapshot::{Look, StepCounter};
use crate::timeline::unread::{Unread, Yield};

const MAX_FRAMES: usize = 256;
const MAX_TEXT_BYTES: usize = 512;

pub fn is_interpreter(module: &Module) -> bool {
    module.binary.exports("Py_Initialize")
}

/// Releases before 3.11 do not state theirs.
fn version(module: &Module) -> Option<String> {
    let bytes = module.binary.bytes(module.binary.data_symbol("Py_Version")?, 4)?;
    Some(format!("{}.{}.{}", bytes[3], bytes[2], bytes[1]))
}

#[derive(Default)]
pub struct Interpreter {
    pub is_there: bool,
    version: Option<String>,
    has_been_read: bool,
    spy: Option<PythonSpy>,
}

pub struct PythonThread {
    /// What its id may be, in its own pid namespace. The likelier comes first.
    pub ids: Vec<u32>,
    /// Innermost first.
    pub frames: Vec<PythonFrame>,
    pub holds_gil: bool,
}

impl Interpreter {
    pub fn meet(&mut self, module: &Module) {
        if is_interpreter(module) {
            self.is_there = true;
            self.version = version(module);
        }
    }

    pub fn add_stacks(&mut self, process: &Process, look: &mut Look) {
        if !self.is_there {
            return;
        }
        let threads = match self.threads(process) {
            Ok(threads) => threads,
            Err(cause) if !self.has_been_read => {
                let unread =
                    Unread::new("python", Yield::Stacks, format!("its interpreter could not be read ({cause})"));
                return look.unread.push(Unread { version: self.version.clone(), ..unread });
            }
            Err(cause) => return look.notes.push(format!("its Python stacks could not be read: {cause}")),
        };
        self.has_been_read = true;
        let inner: Vec<_> =
            look.threads.iter().map(|it| process.thread_status(it.tid as u32).and_then(|it| it.inner_id())).collect();
        for PythonThread { ids, frames, holds_gil } in threads {
            if let Some(index) = ids.into_iter().find_map(|claim| inner.iter().position(|&id| id == Some(claim))) {
                look.threads[index].python = frames;
                look.threads[index].holds_gil = holds_gil;
            }
        }
    }

    /// `process` is the one that it first read, or a fork of that, which has the interpreter at the same address.
    pub fn threads(&mut self, process: &Process) -> Result<Vec<PythonThread>, String> {
        // A running interpreter changes under the reader, so a read can fail by chance.
        let mut attempt =
            || catch_unwind(AssertUnwindSafe(|| self.traces(process))).unwrap_or_else(|_| Err("it panicked".into()));
        let traces = attempt().or_else(|_| attempt()).or_else(|_| attempt())?;
        Ok(traces.into_iter().map(|trace| python_thread(process, trace)).collect())
    }

    /// It reads every local variable of every frame, so it is for a process that stands still. Only the counter is kept.
    pub fn step(&mut self) -> Option<StepCounter> {
        let spy = self.spy.as_mut()?;
        spy.config.dump_locals = 1;
        let traces = catch_unwind(AssertUnwindSafe(|| spy.get_stack_traces()));
        spy.config.dump_locals = 0;
        unanimous(traces.ok()?.ok()?.iter().filter_map(|trace| step::counter(&trace.frames)))
    }

    /// That of its state, once a read has found it.
    pub fn address(&self) -> Option<u64> {
        Some(self.spy.as_ref()?.addresses.interpreter_address as u64)
    }

    fn traces(&mut self, process: &Process) -> Result<Vec<StackTrace>, String> {
        let spy = match &mut self.spy {
            Some(spy) => spy,
            none => {
                let config = Config {
                    blocking: LockingStrategy::NonBlocking,
                    full_filenames: true,
                    collect_thread_names: false,
                    ..Config::default()
                };
                none.insert(PythonSpy::new(process.pid as i32, &config).map_err(|error| error.to_string())?)
            }
        };
        spy.process.pid = process.pid as i32;
        spy.get_stack_traces().map_err(|error| error.to_string())
    }
}

/// The interpreter's own note of a thread's id is missing before 3.11, and stale after a fork, so the id is also taken
/// from the thread's descriptor, where glibc keeps it.
fn python_thread(process: &Process, trace: StackTrace) -> PythonThread {
    const ID_IN_DESCRIPTOR: u64 = if cfg!(target_arch = "x86_64") { 0x2d0 } else { 0xd0 };
    let claims = [process.peek(trace.thread_id.wrapping_add(ID_IN_DESCRIPTOR)), trace.os_thread_id.map(|id| id as u32)];
    let frames = trace.frames.into_iter().take(MAX_FRAMES).map(|frame| PythonFrame {
        function: shortened(frame.name),
        file: shortened(frame.filename),
        line: frame.line.max(0) as u32,
    });
    PythonThread { ids: claims.into_iter().flatten().collect(), frames: frames.collect(), holds_gil: trace.owns_gil }
}

fn shortened(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    text
}
