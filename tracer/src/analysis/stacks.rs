//! Compares stacks: of one thread at two moments, and of several processes at one.

use crate::timeline::python;
use crate::timeline::snapshot::{Duty, Look, ThreadLook};

/// A frame, without what changes while a thread waits there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spot<'a> {
    /// A function, or a file where that has no name.
    Native(&'a str),
    Python {
        function: &'a str,
        file: &'a str,
        line: u32,
    },
}

impl<'a> Spot<'a> {
    pub fn function(&self) -> &'a str {
        match *self {
            Self::Native(function) | Self::Python { function, .. } => function,
        }
    }
}

/// A thread's place, from the frame that tells outwards.
pub fn spots(thread: &ThreadLook) -> Vec<Spot<'_>> {
    spots_from(thread, python::telling_frame(&thread.python))
}

/// The same from the user's own line, since a framework that polls is somewhere else at each look.
fn own_spots(thread: &ThreadLook) -> Vec<Spot<'_>> {
    python::own_frame(&thread.python).map_or_else(|| spots(thread), |own| spots_from(thread, own))
}

fn spots_from(thread: &ThreadLook, innermost: usize) -> Vec<Spot<'_>> {
    if !thread.python.is_empty() {
        let frames = thread.python[innermost..].iter();
        return frames
            .map(|frame| Spot::Python { function: &frame.function, file: &frame.file, line: frame.line })
            .collect();
    }
    thread.outer_native().map(|frame| Spot::Native(frame.function.as_ref().unwrap_or(&frame.module))).collect()
}

pub fn has_moved(first: &Look, last: &Look) -> bool {
    let Some((before, after)) = first.threads.first().zip(last.threads.first()) else { return false };
    // A thread that polls for its requests, or for its peers, is somewhere else at each look.
    if before.duty == Some(Duty::Rendezvous) && after.duty == before.duty {
        return false;
    } else if first.has_work_in_flight() && last.has_work_in_flight() {
        return was_woken(before, after);
    }
    has_thread_moved(before, after)
}

/// A thread that wakes from a timed poll has got nowhere. One that woke from a wait with no end was given something.
fn was_woken(before: &ThreadLook, after: &ThreadLook) -> bool {
    let is_untimed = |thread: &ThreadLook| thread.syscall.as_ref().is_some_and(|call| !call.timed);
    is_untimed(before) && is_untimed(after) && before.voluntary_switches != after.voluntary_switches
}

pub fn has_thread_moved(before: &ThreadLook, after: &ThreadLook) -> bool {
    if was_woken(before, after) {
        return true;
    }
    let was = own_spots(before);
    let is = own_spots(after);
    if before.python.is_empty() { !was.ends_with(&is) && !is.ends_with(&was) } else { was != is }
}

/// The thread that a process waits in: the main one, or one that calls the libraries for it. The look has threads.
pub fn acting_thread(look: &Look) -> &ThreadLook {
    let main = &look.threads[0];
    let deputy = look.threads.iter().find(|thread| thread.duty == Some(Duty::Deputy) && thread.inside.is_some());
    deputy.filter(|_| main.inside.is_none()).unwrap_or(main)
}
