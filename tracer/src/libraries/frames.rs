//! What the libraries make of a thread's stack.

use super::{LIBRARIES, activity};
use crate::target::process::Process;
use crate::timeline::snapshot::{Duty, FrameRole, Look, NativeFrame, ThreadLook};

/// A function of some library's API, by its usual name.
fn api_function(function: &str) -> Option<(&str, FrameRole)> {
    LIBRARIES.iter().find_map(|library| {
        let plain = library.alias_prefix.and_then(|prefix| function.strip_prefix(prefix));
        [Some(function), plain].into_iter().flatten().find_map(|name| Some((name, (library.frame_role)(name)?)))
    })
}

/// The outermost call into a library, among frames that come innermost first.
pub fn call_among(frames: &[NativeFrame]) -> Option<String> {
    if let Some((name, _)) = frames.iter().rev().find_map(|frame| api_function(frame.function.as_deref()?)) {
        return Some(name.into());
    }
    let file_names = || LIBRARIES.iter().flat_map(|library| library.file_names);
    frames.iter().map(|frame| &frame.module).find(|module| file_names().any(|name| module.starts_with(name))).cloned()
}

/// Gives each thread its role and its duty.
pub fn explain_threads(look: &mut Look) {
    for thread in &mut look.threads {
        explain_thread(thread);
    }
}

pub fn explain_thread(thread: &mut ThreadLook) {
    thread.role = thread.inside.as_deref().map(|call| api_function(call).map_or(FrameRole::Other, |(_, role)| role));
    thread.duty = duty(thread);
    thread.activity = activity::of(&thread.python);
}

fn duty(thread: &ThreadLook) -> Option<Duty> {
    LIBRARIES.iter().find_map(|library| (library.duty)(thread))
}

/// A fork gets a copy of its parent's objects and none of the threads that serve them, so one that is known to have no
/// thread in a library's file has made no object of its own.
pub fn has_only_inherited(process: &Process, look: &Look, file_name: &str) -> bool {
    let may_serve = |thread: &ThreadLook| {
        let is_inside = thread.native.iter().any(|frame| frame.module == file_name);
        is_inside || thread.native_partial && thread.python.is_empty()
    };
    !look.threads.iter().any(may_serve) && process.is_fork()
}

/// Whether a thread of this name calls the libraries for the main thread.
pub fn is_deputy(thread_name: String) -> bool {
    duty(&ThreadLook { name: thread_name, ..ThreadLook::default() }) == Some(Duty::Deputy)
}

/// The rest of a name such as `ncclAllReduce`, if a word starts after the prefix.
pub(super) fn after_prefix<'a>(function: &'a str, prefix: &str) -> Option<&'a str> {
    function.strip_prefix(prefix).filter(|rest| rest.starts_with(char::is_uppercase))
}

/// The role of the first row that has a word of the name.
pub(super) fn by_words(function: &str, rows: &[(FrameRole, &[&str])]) -> FrameRole {
    let row = rows.iter().find(|(_, words)| words.iter().any(|word| function.contains(word)));
    row.map_or(FrameRole::Other, |(role, _)| *role)
}
