//! Puts a file's probes into a process, and proves that they took hold.

use std::fs::File;
use std::sync::Arc;

use foldhash::HashSet;

use super::Settings;
use super::catalog::{self, Catalog, Groups};
use super::screen::Screen;
use super::traced::Traced;
use crate::capture::{Attachment, Backend, Capture, CaptureError, clock};
use crate::probe::{Description, Group};
use crate::recording::{Record, Sink};
use crate::target::files::{self, Version};
use crate::target::maps::{self, MappedFile};
use crate::timeline::{GapCause, MonotonicNanos};

/// A kernel without multi-uprobe links takes a tenth of a second to close each.
pub const MAX_SLOW_SITES: usize = 200;

pub struct Placer<S> {
    pub capture: Capture<Screen<S>>,
    pub catalog: Catalog,
    pub settings: Settings,
    /// Warnings that the user has yet to be shown.
    pub news: Vec<String>,
    warned: HashSet<String>,
    /// By number. Equal descriptions are recorded once.
    descriptions: Vec<Arc<Description>>,
}

/// Since when, and why, a process may have made calls that had no probes.
pub type Lateness = Option<(MonotonicNanos, GapCause)>;

impl<S: Sink + 'static> Placer<S> {
    pub fn new(capture: Capture<Screen<S>>, catalog: Catalog, settings: Settings) -> Self {
        Self { capture, catalog, settings, news: Vec::new(), warned: HashSet::default(), descriptions: Vec::new() }
    }

    pub fn warn(&mut self, text: String) {
        const MAX_REMEMBERED: usize = 1024;
        if self.warned.len() >= MAX_REMEMBERED {
            self.warned.clear();
        }
        if self.warned.insert(text.clone()) {
            self.capture.record(Record::Warning { text: text.clone() });
            self.news.push(text);
        }
    }

    /// Probes the files that the process has mapped since the last scan.
    pub fn scan(&mut self, traced: &mut Traced, late: Lateness) -> Result<(), CaptureError> {
        let mapped = maps::files_with_code(&traced.process.regions().unwrap_or_default());
        // An inode's number can come back as another file's.
        traced.seen.retain(|inode| mapped.iter().any(|file| file.inode == *inode));
        let (return_probes, mut failure) = (catalog::allows_return_probes(&traced.process), None);
        for mapped in mapped.iter().filter(|mapped| traced.seen.insert(mapped.inode)).collect::<Vec<_>>() {
            failure = self.probe_mapped(traced, mapped, return_probes, late).err().or(failure);
        }
        self.probe_companions(traced, late)?;
        failure.filter(|_| !traced.process.has_exited()).map_or(Ok(()), Err)
    }

    fn probe_mapped(
        &mut self,
        traced: &mut Traced,
        mapped: &MappedFile,
        return_probes: bool,
        late: Lateness,
    ) -> Result<(), CaptureError> {
        let (process, mut problem) = (traced.process.clone(), None);
        for candidate in files::candidates(&process, mapped) {
            let (file, version) = match candidate.and_then(|file| Version::of(&file).map(|version| (file, version))) {
                Ok((_, version)) if traced.probed.contains(&version) => return Ok(()),
                Ok(opened) => opened,
                Err(cause) => {
                    let is_notable = cause.kind() == std::io::ErrorKind::PermissionDenied && !process.has_exited();
                    problem = is_notable.then(|| catalog::unreadable(mapped, &cause));
                    continue;
                }
            };
            let groups = self.catalog.groups(&file, &mapped.path, return_probes);
            let file = Arc::new(file);
            let placed = self.place(traced, &file, &groups)?;
            let first = placed.first().and_then(|first| mapped.code_address(first.group.sites[0].offset));
            if first.and_then(|address| process.peek(address)).is_none_or(is_breakpoint) {
                self.adopt(traced, (version, file), &groups, placed, late);
                return Ok(());
            }
            placed.into_iter().for_each(|attachment| self.capture.release(attachment));
            problem = Some(format!(
                "the probes in {} did not take hold in process {}, so its calls are not recorded; the file has been \
                 replaced in an overlay mount whose lower layers tracer cannot reach, so run tracer on the host",
                mapped.path.display(),
                process.pid
            ));
        }
        problem.into_iter().for_each(|problem| self.warn(problem));
        Ok(())
    }

    /// Probes a file that the process is yet to map.
    pub fn probe_file(&mut self, traced: &mut Traced, file: File, groups: &Groups) -> Result<(), CaptureError> {
        if let Some(version) = Version::of(&file).ok().filter(|version| !traced.probed.contains(version)) {
            let file = Arc::new(file);
            let placed = self.place(traced, &file, groups)?;
            self.adopt(traced, (version, file), groups, placed, None);
        }
        Ok(())
    }

    /// The groups that were waiting for another library to be there.
    fn probe_companions(&mut self, traced: &mut Traced, late: Lateness) -> Result<(), CaptureError> {
        let is_due = |(_, group): &mut (_, Arc<Group>)| {
            catalog::is_of_use(group, traced.attachments.iter().map(|it| &*it.group))
        };
        for (file, group) in traced.companions.extract_if(.., is_due).collect::<Vec<_>>() {
            let attachment = self.place_one(traced, &file, &group)?;
            self.announce(traced, attachment, late);
        }
        Ok(())
    }

    fn place(&mut self, traced: &Traced, file: &Arc<File>, groups: &Groups) -> Result<Vec<Attachment>, CaptureError> {
        let mut placed = Vec::new();
        for group in groups.iter().filter(|group| group.only_beside.is_none() && !group.sites.is_empty()) {
            if self.capture.backend() != Backend::Multi && group.sites.len() > MAX_SLOW_SITES {
                self.warn(too_many_sites(group));
                continue;
            }
            match self.place_one(traced, file, group) {
                Ok(attachment) => placed.push(attachment),
                Err(error) => {
                    placed.into_iter().for_each(|attachment| self.capture.release(attachment));
                    return Err(error);
                }
            }
        }
        Ok(placed)
    }

    fn place_one(&mut self, traced: &Traced, file: &Arc<File>, group: &Arc<Group>) -> Result<Attachment, CaptureError> {
        let mut attachment = self.capture.prepare(&traced.process, file.clone(), group.clone())?;
        match self.capture.place(&mut attachment) {
            Ok(()) => Ok(attachment),
            Err(error) => {
                self.capture.release(attachment);
                Err(error)
            }
        }
    }

    fn adopt(
        &mut self,
        traced: &mut Traced,
        (version, file): (Version, Arc<File>),
        groups: &Groups,
        placed: Vec<Attachment>,
        late: Lateness,
    ) {
        traced.probed.extend((!groups.is_empty()).then_some(version));
        for group in groups.iter() {
            let path = &group.description.path;
            group.warnings.iter().for_each(|warning| self.warn(format!("{path}: {warning}")));
            if let [(name, why), rest @ ..] = &group.missing[..]
                && group.warnings.is_empty()
                && group.only_beside.is_none()
            {
                let more = if rest.is_empty() {
                    String::new()
                } else {
                    format!("; `tracer probes` lists {} more", rest.len())
                };
                self.warn(format!("{path}: {name} is not fully traced ({why}){more}"));
            }
        }
        let companions = groups.iter().filter(|group| group.only_beside.is_some() && !group.sites.is_empty());
        traced.companions.extend(companions.map(|group| (file.clone(), group.clone())));
        placed.into_iter().for_each(|attachment| self.announce(traced, attachment, late));
    }

    fn announce(&mut self, traced: &mut Traced, mut attachment: Attachment, late: Lateness) {
        traced.announce(&self.capture);
        let description = &attachment.group.description;
        let probes = self.descriptions.iter().position(|known| **known == *description).unwrap_or_else(|| {
            let (id, description) = (self.descriptions.len(), Arc::new(description.clone()));
            self.descriptions.push(description.clone());
            self.capture.record(Record::Probes { id: id as u32, description });
            id
        }) as u32;
        let (process, set) = (traced.id, Some(description.set.clone()));
        self.capture.record(Record::Attach { id: attachment.id, process, probes });
        if self.settings.is_live && traced.may_run(&attachment, &self.settings) {
            self.capture.turn_on(&mut attachment);
            if let Some((from, cause)) = late {
                self.capture.record(Record::Gap { process, set, from, to: clock::now(), cause });
            }
        }
        traced.attachments.push(attachment);
    }
}

pub fn too_many_sites(group: &Group) -> String {
    format!(
        "{} probes in {} are too many for a kernel without multi-uprobe links, which would take minutes to close them\n  \
         Narrow --function or --operators to {MAX_SLOW_SITES} probes, or use Linux 6.10 or later.",
        group.sites.len(),
        group.description.path
    )
}

/// `int3`, or `brk #5`.
fn is_breakpoint(code: [u8; 4]) -> bool {
    if cfg!(target_arch = "x86_64") { code[0] == 0xcc } else { u32::from_le_bytes(code) == 0xd420_00a0 }
}
