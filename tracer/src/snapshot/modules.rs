//! The files with code that a process maps, opened and ready for unwinding.

use std::sync::Arc;

use super::native::Unwinder;
use crate::target::deadline::{self, Stuck};
use crate::target::maps;
use crate::target::process::Process;
use crate::target::symbolize::{Module, Symbolizer};

#[derive(Default)]
pub struct Modules {
    pub all: Vec<Module>,
    pub unwinder: Unwinder,
}

pub struct Refreshed {
    /// How many of the first modules are as they were. That is none if any has been unmapped.
    pub kept: usize,
    /// Why some files are left out.
    pub stuck: Vec<Stuck>,
}

impl Modules {
    /// Catches up with the process, for which it waits up to a deadline.
    pub fn refresh(&mut self, process: &Arc<Process>, symbolizer: &Symbolizer) -> Refreshed {
        let mut files = match deadline::regions(process) {
            Ok(regions) => maps::files_with_code(&regions.unwrap_or_default()),
            Err(stuck) => return Refreshed { kept: self.all.len(), stuck: vec![stuck] },
        };
        let is_mapped = |module: &Module| files.iter().any(|file| file.regions[0] == module.mapped.regions[0]);
        if !self.all.iter().all(is_mapped) {
            *self = Self::default();
        }
        let kept = self.all.len();
        files.retain(|file| self.all.iter().all(|module| module.mapped.inode != file.inode));
        let opened = symbolizer.open_all(process, files);
        for module in opened.done.into_iter().filter_map(|(_, module)| module) {
            self.unwinder.add(&module);
            self.all.push(module);
        }
        Refreshed { kept, stuck: opened.stuck }
    }
}
