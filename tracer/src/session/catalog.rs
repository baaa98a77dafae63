//! What each file has to probe. A file is analysed once, however many processes map it.

use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use foldhash::HashMap;

use crate::capture::seccomp;
use crate::libraries::unread::Versions;
use crate::libraries::{self, Wanted};
use crate::probe::Group;
use crate::target::binary::Binary;
use crate::target::files::{OpenFile, Version};
use crate::target::process::Process;

pub type Groups = Arc<[Arc<Group>]>;

/// Bounds what an agent holds after months of jobs.
const MAX_FILES: usize = 1 << 13;

pub struct Catalog {
    pub wanted: Wanted,
    known: Mutex<HashMap<Key, Arc<OnceLock<Groups>>>>,
}

/// A file, and whether return probes are allowed.
type Key = (Version, bool);

pub fn allows_return_probes(process: &Process) -> bool {
    seccomp::allows_return_probes(process.status().is_none_or(|status| status.number("Seccomp").unwrap_or(0) != 0))
}

pub fn analyse(binary: &Binary, shown: &Path, wanted: &Wanted) -> Vec<Group> {
    let mut groups = libraries::find(binary, wanted);
    for group in &mut groups {
        group.description.path = shown.to_string_lossy().into();
        group.description.build_id = binary.build_id();
    }
    groups
}

impl Catalog {
    pub fn new(wanted: Wanted) -> Arc<Self> {
        Arc::new(Self { wanted, known: Mutex::default() })
    }

    /// Code that is not ELF, as a JIT's, has nothing to probe.
    pub fn groups(&self, process: &Process, file: &OpenFile, shown: &Path, return_probes: bool) -> Groups {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= MAX_FILES {
            known.clear();
        }
        let groups = known.entry((file.version, return_probes)).or_default().clone();
        // Reading the file may take for good, and must hold up no other.
        drop(known);
        let analysed = || {
            let Ok(binary) = Binary::new(file.contents.clone()) else { return Groups::default() };
            let mut groups = analyse(&binary, shown, &Wanted { return_probes, ..self.wanted.clone() });
            for group in &mut groups {
                Versions::default().add_to(process, &mut group.description.unread);
            }
            file.contents.release(0..file.contents.len());
            groups.into_iter().map(Arc::new).collect()
        };
        groups.get_or_init(analysed).clone()
    }
}

pub fn is_of_use<'a>(group: &Group, mut others: impl Iterator<Item = &'a Group>) -> bool {
    group.only_beside.is_none_or(|library| others.any(|other| other.description.library == library))
}
