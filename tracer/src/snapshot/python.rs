//! Python stacks, which py-spy reads from the interpreter's memory without taking its lock.

use std::panic::{AssertUnwindSafe, catch_unwind};

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};

use crate::target::process::Process;
use crate::timeline::snapshot::{Look, PythonFrame};

const MAX_FRAMES: usize = 256;
const MAX_TEXT_CHARS: usize = 512;

#[derive(Default)]
pub struct Interpreter {
    pub is_there: bool,
    spy: Option<PythonSpy>,
}

impl Interpreter {
    pub fn add_stacks(&mut self, process: &Process, look: &mut Look) {
        if !self.is_there {
            return;
        }
        // A running interpreter changes under the reader, so a read can fail by chance.
        let mut attempt =
            || catch_unwind(AssertUnwindSafe(|| self.traces(process))).unwrap_or_else(|_| Err("it panicked".into()));
        let traces = match attempt().or_else(|_| attempt()).or_else(|_| attempt()) {
            Ok(traces) => traces,
            Err(cause) => return look.notes.push(format!("its Python stacks could not be read: {cause}")),
        };
        let inner: Vec<_> =
            look.threads.iter().map(|it| process.thread_status(it.tid as u32).and_then(|it| it.inner_id())).collect();
        let text = |text: &str| text.chars().take(MAX_TEXT_CHARS).collect();
        for trace in traces {
            let Some(thread) = thread_of(process, &trace, &inner).map(|index| &mut look.threads[index]) else {
                continue;
            };
            let frames = trace.frames.iter().take(MAX_FRAMES).map(|frame| PythonFrame {
                function: text(&frame.name),
                file: text(&frame.filename),
                line: frame.line.max(0) as u32,
            });
            (thread.python, thread.holds_gil) = (frames.collect(), trace.owns_gil);
        }
    }

    fn traces(&mut self, process: &Process) -> Result<Vec<StackTrace>, String> {
        let config = Config { blocking: LockingStrategy::NonBlocking, full_filenames: true, ..Config::default() };
        let spy = match &mut self.spy {
            Some(spy) => spy,
            none => none.insert(PythonSpy::new(process.pid as i32, &config).map_err(|error| error.to_string())?),
        };
        spy.get_stack_traces().map_err(|error| error.to_string())
    }
}

/// The index of a trace's thread among these ids. The interpreter's own note of it is missing before 3.11, and stale
/// after a fork, so the id is taken from the thread's descriptor, where glibc keeps it.
fn thread_of(process: &Process, trace: &StackTrace, ids: &[Option<u32>]) -> Option<usize> {
    const ID_IN_DESCRIPTOR: u64 = if cfg!(target_arch = "x86_64") { 0x2d0 } else { 0xd0 };
    let claims = [process.peek(trace.thread_id.wrapping_add(ID_IN_DESCRIPTOR)), trace.os_thread_id.map(|id| id as u32)];
    claims.into_iter().flatten().find_map(|claim| ids.iter().position(|&id| id == Some(claim)))
}
