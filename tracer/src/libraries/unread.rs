//! Completes what the libraries say that they could not read, and speaks for a process that has none of them.

use std::collections::BTreeMap;

use super::titles;
use crate::target::packages;
use crate::target::process::Process;
use crate::timeline::unread::{Unread, Yield};

/// By package, the version that is installed for one process. Its folder is listed once, since that may stall later.
#[derive(Default)]
pub struct Versions(BTreeMap<String, Option<String>>);

impl Versions {
    /// Gives the version of its package to each whose file does not state one.
    pub fn add_to(&mut self, process: &Process, unread: &mut [Unread]) {
        for one in unread.iter_mut().filter(|one| one.version.is_none()) {
            let known = self.0.entry(one.library.clone()).or_insert_with_key(|name| packages::version(process, name));
            one.version.clone_from(known);
        }
    }
}

/// It is named for the package that most likely does the process's work, or else for its program.
pub fn of_unknown_process(process: &Process) -> Unread {
    let name = packages::largest(process).or_else(|| Some(process.stat("stat")?.comm));
    Unread::new(&name.unwrap_or_default(), Yield::Calls, format!("none of {} was found in it", titles()))
}
