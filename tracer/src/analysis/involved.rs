//! Why a rank that holds the others up stands still, and which of its other threads are part of that.

use super::Evidence;
use super::job::Rank;
use super::reason::Reason;
use super::stacks::has_thread_moved;
use super::waiting::threads;
use crate::timeline::python::PythonFrame;
use crate::timeline::samples::Doing;
use crate::timeline::snapshot::{Duty, RunState, ThreadLook};

const MAX_THREADS: usize = 8;

impl<'a> Evidence<'a> {
    /// `None` where no look shows it, and for a rank that waits itself.
    pub fn reason_to_stand_still(&self, rank: Rank) -> Option<Reason> {
        let thread = threads::of(self, rank)?;
        let is_stopped = self.situation.look(rank.process)?.state == RunState::Stopped;
        if is_stopped || thread.role.is_some() {
            return None;
        }
        Reason::of(Doing::of(thread))
    }

    /// The threads that may have what the rank's own thread waits for. No lock says who holds it, so these are the ones
    /// that hold the interpreter's lock, or stand still in the user's code or at a mutex.
    pub fn involved_threads(&self, rank: Rank) -> Vec<&'a ThreadLook> {
        let Some((own, look)) = threads::of(self, rank).zip(self.situation.look(rank.process)) else {
            return Vec::new();
        };
        if own.duty == Some(Duty::RunsBackward) {
            let runs_hook = |thread: &&ThreadLook| thread.duty == Some(Duty::Deputy) && !thread.python.is_empty();
            return look.threads.iter().filter(runs_hook).take(MAX_THREADS).collect();
        } else if Doing::of(own) != Doing::WaitsForLock {
            return Vec::new();
        }
        let earlier = self.stance(rank).first.map_or(&[][..], |first| &first.look.threads);
        let has_moved =
            |thread: &ThreadLook| earlier.iter().any(|was| was.tid == thread.tid && has_thread_moved(was, thread));
        let has_own_code = |thread: &ThreadLook| thread.python.iter().any(PythonFrame::is_own);
        let is_involved = |thread: &&ThreadLook| {
            thread.holds_gil || !has_moved(thread) && (has_own_code(thread) || is_at_mutex(thread))
        };
        let mut involved: Vec<_> =
            look.threads.iter().filter(|thread| thread.tid != own.tid).filter(is_involved).collect();
        involved.sort_by_key(|thread| !is_at_lock(thread));
        involved.truncate(MAX_THREADS);
        involved
    }
}

fn is_at_mutex(thread: &ThreadLook) -> bool {
    let mut functions =
        thread.native.iter().take_while(|frame| frame.is_system()).filter_map(|it| it.function.as_deref());
    functions.any(|function| {
        function.contains("mutex_lock") || function.contains("rwlock") || function.contains("lock_wait")
    })
}

/// A thread that waits for work is at a condition variable instead, which in Python is the library's code.
fn is_at_lock(thread: &ThreadLook) -> bool {
    let is_in_own_code = thread.python.first().is_some_and(PythonFrame::is_own);
    is_at_mutex(thread) || is_in_own_code && Doing::of(thread) == Doing::WaitsForLock
}
