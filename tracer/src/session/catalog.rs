//! What each file has to probe. A file is analysed once, however many processes map it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use crate::capture::seccomp;
use crate::libraries::{self, Wanted};
use crate::probe::Group;
use crate::target::binary::{Binary, BinaryError};
use crate::target::files::{self, Version};
use crate::target::maps::{self, MappedFile};
use crate::target::process::Process;

pub type Groups = Arc<[Arc<Group>]>;

/// Bounds what an agent holds after months of jobs.
const MAX_FILES: usize = 1 << 13;

pub struct Catalog {
    pub wanted: Wanted,
    known: HashMap<(Version, bool), Groups>,
}

/// What one process has to probe.
#[derive(Default)]
pub struct Survey {
    pub groups: Vec<Arc<Group>>,
    /// Mapped files that could not be opened, and why.
    pub unreadable: Vec<String>,
}

pub fn allows_return_probes(process: &Process) -> bool {
    seccomp::allows_return_probes(process.status().is_none_or(|status| status.number("Seccomp").unwrap_or(0) != 0))
}

pub fn analyse(file: &File, shown: &Path, wanted: &Wanted) -> Result<Vec<Group>, BinaryError> {
    let binary = Binary::open(file)?;
    let mut groups = libraries::find(&binary, wanted);
    for group in &mut groups {
        (group.description.path, group.description.build_id) = (shown.to_string_lossy().into(), binary.build_id());
    }
    Ok(groups)
}

pub fn unreadable(mapped: &MappedFile, cause: &io::Error) -> String {
    let fix = if cause.kind() == io::ErrorKind::PermissionDenied {
        "; run with sudo, or grant CAP_CHECKPOINT_RESTORE"
    } else {
        ""
    };
    format!("{} cannot be opened, so it is not probed: {cause}{fix}", mapped.path.display())
}

impl Catalog {
    pub fn new(wanted: Wanted) -> Self {
        Self { wanted, known: HashMap::default() }
    }

    /// Code that is not ELF, as a JIT's, has nothing to probe.
    pub fn groups(&mut self, file: &File, shown: &Path, return_probes: bool) -> Groups {
        let Ok(version) = Version::of(file) else { return Groups::default() };
        if self.known.len() >= MAX_FILES {
            self.known.clear();
        }
        let groups = self.known.entry((version, return_probes)).or_insert_with(|| {
            let groups = analyse(file, shown, &Wanted { return_probes, ..self.wanted.clone() });
            groups.unwrap_or_default().into_iter().map(Arc::new).collect()
        });
        groups.clone()
    }

    pub fn survey(&mut self, process: &Process) -> io::Result<Survey> {
        let (mut survey, return_probes) = (Survey::default(), allows_return_probes(process));
        for mapped in maps::files_with_code(&process.regions()?) {
            match files::candidates(process, &mapped).next() {
                Some(Ok(file)) => survey.groups.extend(self.groups(&file, &mapped.path, return_probes).iter().cloned()),
                Some(Err(cause)) if cause.kind() != io::ErrorKind::Other => {
                    survey.unreadable.push(unreadable(&mapped, &cause))
                }
                _ => {}
            }
        }
        let all = survey.groups.clone();
        survey.groups.retain(|group| is_of_use(group, all.iter().map(|other| &**other)));
        Ok(survey)
    }
}

pub fn is_of_use<'a>(group: &Group, mut others: impl Iterator<Item = &'a Group>) -> bool {
    group.only_beside.is_none_or(|library| others.any(|other| other.description.library == library))
}
