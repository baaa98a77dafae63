//! Completes what the libraries say that they could not read, and speaks for a process that has none of them.

use super::titles;
use crate::target::packages;
use crate::target::process::Process;
use crate::timeline::unread::{Unread, Yield};

/// Gives the version of its installed package to each whose file does not state one.
pub fn add_versions(process: &Process, unread: &mut [Unread]) {
    for one in unread.iter_mut().filter(|one| one.version.is_none()) {
        one.version = packages::version(process, &one.library);
    }
}

/// It is named for the package that most likely does the process's work, or else for its program.
pub fn of_unknown_process(process: &Process) -> Unread {
    let name = packages::largest(process).or_else(|| Some(process.stat("stat")?.comm));
    Unread::new(&name.unwrap_or_default(), Yield::Calls, format!("the job has loaded none of {}", titles()))
}
