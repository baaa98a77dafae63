//! Gives each of a process's libraries its attachments, and keeps them in the state that is wanted and safe.

use std::sync::Arc;

use foldhash::HashSet;

use super::Settings;
use super::catalog;
use super::gate::Gate;
use super::survey::FoundFile;
use super::traced::{Late, Traced};
use crate::capture::{Attachment, Backend, Capture, CaptureError, News, ProbedFile, Refusal, clock};
use crate::probe::{Description, Group};
use crate::recording::{Record, Sink};
use crate::timeline::GapCause;

/// A kernel without multi-uprobe links takes a tenth of a second to close each.
pub const MAX_SLOW_SITES: usize = 200;

pub struct Placer<S> {
    pub capture: Capture<Gate<S>>,
    pub settings: Settings,
    /// Warnings that the user has yet to be shown.
    pub news: Vec<String>,
    /// The first failure from before the probes went live.
    pub failure: Option<CaptureError>,
    warned: HashSet<String>,
    /// By number. Equal descriptions are recorded once.
    descriptions: Vec<Arc<Description>>,
}

impl<S: Sink + 'static> Placer<S> {
    pub fn new(capture: Capture<Gate<S>>, settings: Settings) -> Self {
        Self {
            capture,
            settings,
            news: Vec::new(),
            failure: None,
            warned: HashSet::default(),
            descriptions: Vec::new(),
        }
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

    fn fail(&mut self, traced: &Traced, error: CaptureError) {
        if traced.process.has_exited() {
            return;
        }
        self.warn(format!("process {}: {}", traced.process.pid, error.to_string().replace("\n  ", ". ")));
        if !self.settings.is_live {
            self.failure.get_or_insert(error);
        }
    }

    pub fn add(&mut self, traced: &mut Traced, library: FoundFile, late: Option<Late>) {
        for group in library.groups.iter() {
            self.warn_of_limits(group);
            if self.capture.backend() != Backend::Multi && group.sites.len() > MAX_SLOW_SITES {
                self.warn(too_many_sites(group));
            } else if !group.sites.is_empty() {
                traced.unattached.push((library.file.clone(), group.clone()));
            }
        }
        traced.libraries.push(library);
        // Some groups are of use only beside another library, which may have come just now.
        let is_due =
            |traced: &Traced, group: &Group| catalog::is_of_use(group, traced.attachments.iter().map(|it| &*it.group));
        while let Some(due) = traced.unattached.iter().position(|(_, group)| is_due(traced, group)) {
            let (file, group) = traced.unattached.remove(due);
            match self.capture.prepare(traced.process.clone(), file, group) {
                Ok(attachment) => self.announce(traced, attachment, late),
                Err(error) => self.fail(traced, error),
            }
        }
    }

    /// Gives up the libraries that are no longer there as they were.
    pub fn remove(&mut self, traced: &mut Traced, is_gone: impl Fn(&FoundFile) -> bool) {
        for library in traced.libraries.extract_if(.., |library| is_gone(library)).collect::<Vec<_>>() {
            let is_its = |file: &Arc<ProbedFile>| Arc::ptr_eq(file, &library.file);
            traced.seen.retain(|(inode, _)| *inode != library.file.mapped.inode);
            traced.unattached.retain(|(file, _)| !is_its(file));
            self.release(traced, |attachment| is_its(attachment.file()));
        }
    }

    pub fn release(&mut self, traced: &mut Traced, is_over: impl Fn(&Attachment) -> bool) {
        self.capture.turn_off(traced.attachments.iter_mut().filter(|it| is_over(it)), None);
        traced.count(&mut self.capture, &self.settings);
        for attachment in traced.attachments.extract_if(.., |it| is_over(it)) {
            self.capture.release(attachment, traced.undebugged);
        }
    }

    fn warn_of_limits(&mut self, group: &Group) {
        let path = &group.description.path;
        for warning in &group.warnings {
            self.warn(format!("{path}: {warning}"));
        }
        // The recording has these in the group's description.
        for unread in &group.description.unread {
            let text = format!("{path}: {}", unread.why);
            if self.warned.insert(text.clone()) {
                self.news.push(text);
            }
        }
        if let [(name, why), rest @ ..] = &group.missing[..]
            && group.warnings.is_empty()
            && group.description.unread.is_empty()
            && group.only_beside.is_none()
        {
            let more =
                if rest.is_empty() { String::new() } else { format!("; `tracer probes` lists {} more", rest.len()) };
            self.warn(format!("{path}: {name} is not fully traced ({why}){more}"));
        }
    }

    fn announce(&mut self, traced: &mut Traced, attachment: Attachment, late: Option<Late>) {
        traced.announce(&self.capture);
        let description = &attachment.group.description;
        let probes = self.descriptions.iter().position(|known| **known == *description).unwrap_or_else(|| {
            let id = self.descriptions.len();
            let description = Arc::new(description.clone());
            self.descriptions.push(description.clone());
            self.capture.record(Record::Probes { id: id as u32, description });
            id
        }) as u32;
        self.capture.record(Record::Attach { id: attachment.id, process: traced.id, probes });
        traced.sets.insert(description.set.clone());
        if let Some(late) = late.filter(|_| self.settings.is_live && traced.may_run(&attachment, &self.settings)) {
            traced.late.insert(attachment.id, late);
        }
        traced.attachments.push(attachment);
    }

    /// Moves each attachment towards the state that the budget, the schedule and the job's safety want.
    pub fn switch(&mut self, traced: &mut Traced) {
        let mut attachments = std::mem::take(&mut traced.attachments);
        let failed: Vec<_> =
            attachments.iter_mut().filter_map(|it| self.take_news(traced, it).then_some(it.id)).collect();
        let (wanted, mut unwanted): (Vec<_>, Vec<_>) = attachments
            .iter_mut()
            .filter(|it| !failed.contains(&it.id))
            .partition(|it| !traced.has_debugger && traced.may_run(it, &self.settings));
        self.pause(traced, &mut unwanted);
        for attachment in wanted.into_iter().filter(|it| !it.is_on) {
            if attachment.is_placed() {
                self.turn_on(traced, attachment);
            } else if !self.capture.has_stale_probes(attachment.file()) {
                attachment.place();
            }
        }
        traced.attachments = attachments;
        if !failed.is_empty() {
            self.release(traced, |attachment| failed.contains(&attachment.id));
        }
    }

    /// Says whether its probes can never be placed.
    fn take_news(&mut self, traced: &Traced, attachment: &mut Attachment) -> bool {
        let refusal = match attachment.poll() {
            None | Some(News::Refused(Refusal::Debugger)) => return false,
            Some(News::Warning(warning)) => {
                self.warn(warning);
                return false;
            }
            Some(News::Refused(Refusal::Kernel(cause))) => {
                self.fail(traced, CaptureError::at("place a probe", cause));
                return true;
            }
            Some(News::Refused(refusal)) => refusal,
        };
        let path = &attachment.group.description.path;
        self.warn(format!("process {} has no probes in {path}: {refusal}", traced.process.pid));
        self.capture.turn_off([attachment], Some(GapCause::Blocked));
        matches!(refusal, Refusal::NoHold)
    }

    fn pause(&mut self, traced: &Traced, attachments: &mut [&mut Attachment]) {
        if traced.has_debugger && !attachments.is_empty() {
            self.warn(format!("process {} has no probes while {}", traced.process.pid, Refusal::Debugger));
            self.capture.turn_off(attachments.iter_mut().map(|it| &mut **it), Some(GapCause::Debugger));
        } else {
            if attachments.iter().any(|it| it.is_on && traced.is_over_budget(it, &self.settings)) {
                let share = self.settings.share().unwrap_or(1.0) * 100.0;
                let option = if self.settings.sampling.is_some() { "max_overhead" } else { "--max-overhead" };
                self.warn(format!(
                    "probes were paused at times, to keep their overhead to {share}% of a thread's time, and each pause \
                     is a gap; {option} sets that budget"
                ));
            }
            let started = attachments.iter_mut().filter(|it| it.is_on || it.pause.is_some());
            self.capture.turn_off(started.map(|it| &mut **it), Some(GapCause::Paused));
        }
        for attachment in attachments {
            attachment.lift(traced.undebugged);
        }
    }

    fn turn_on(&mut self, traced: &mut Traced, attachment: &mut Attachment) {
        if !self.settings.is_live {
            return;
        }
        self.capture.turn_on(attachment);
        if let Some(Late { since: from, cause }) = traced.late.remove(&attachment.id) {
            let set = Some(attachment.group.description.set.clone());
            self.capture.record(Record::Gap { process: traced.id, set, from, to: clock::now(), cause });
        }
    }
}

pub fn too_many_sites(group: &Group) -> String {
    format!(
        "{} probes in {} are too many for a kernel without multi-uprobe links, which would take minutes to close them. \
         Narrow --function or --operators to {MAX_SLOW_SITES} probes, or use Linux 6.10 or later.",
        group.sites.len(),
        group.description.path
    )
}
