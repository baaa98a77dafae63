//! The agent's `data_dir`, which it keeps to itself, and makes again if it is removed.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::AgentError;
use crate::os::output;

pub struct Folder {
    path: PathBuf,
    locked: File,
}

impl Folder {
    pub fn claim(path: &Path) -> Result<Self, AgentError> {
        output::create_dir(path)?;
        let locked = File::open(path).map_err(AgentError::at(path))?;
        locked.try_lock().map_err(|_| AgentError::Busy(path.into()))?;
        Ok(Self { path: path.into(), locked })
    }

    /// Says whether it had to be made again.
    pub fn restore(&mut self) -> Result<bool, AgentError> {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        if fs::metadata(&self.path).map(identity).ok() == self.locked.metadata().map(identity).ok() {
            return Ok(false);
        }
        *self = Self::claim(&self.path)?;
        Ok(true)
    }
}
