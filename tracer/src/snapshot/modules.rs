//! The files with code that a process maps, opened and ready for unwinding.

use std::sync::{Arc, Mutex, PoisonError};

use super::native::Unwinder;
use crate::target::maps;
use crate::target::process::Process;
use crate::target::symbolize::{Module, Symbolizer};

/// The files that have been opened, for all the processes that map them.
#[derive(Clone, Default)]
pub struct Files(Arc<Mutex<Symbolizer>>);

#[derive(Default)]
pub struct Modules {
    pub all: Vec<Module>,
    pub unwinder: Unwinder,
}

impl Modules {
    /// Catches up with the process, and returns how many of the first modules are as they were. That is none if any
    /// has been unmapped.
    pub fn refresh(&mut self, process: &Process, files: &Files) -> usize {
        let mapped = maps::files_with_code(&process.regions().unwrap_or_default());
        let is_mapped = |module: &Module| mapped.iter().any(|file| file.regions[0] == module.mapped.regions[0]);
        if !self.all.iter().all(is_mapped) {
            *self = Self::default();
        }
        let kept = self.all.len();
        for file in &mapped {
            if self.all.iter().any(|module| module.mapped.inode == file.inode) {
                continue;
            }
            let opened = files.0.lock().unwrap_or_else(PoisonError::into_inner).open(process, file);
            if let Some(module) = opened {
                self.unwinder.add(&module);
                self.all.push(module);
            }
        }
        kept
    }
}
