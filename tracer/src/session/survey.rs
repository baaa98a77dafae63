//! Finds out, off the main loop, who a process is and which of its files have something to probe.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;

use foldhash::HashSet;

use super::catalog::{self, Catalog, Groups};
use super::describe;
use crate::capture::ProbedFile;
use crate::os::task::Task;
use crate::probe::Group;
use crate::recording::ProcessRecord;
use crate::target::deadline::{self, Stuck};
use crate::target::files::{self, OpenFile};
use crate::target::maps::{self, Load, MappedFile};
use crate::target::process::Process;
use crate::target::rewrites::Watch;
use crate::target::selection::Selector;

/// An agent may come to a host with thousands of processes.
const AT_ONCE: usize = 16;

/// A file with something to probe.
#[derive(Clone)]
pub struct FoundFile {
    pub file: Arc<ProbedFile>,
    pub groups: Groups,
    pub writes: Option<Arc<Watch>>,
}

impl FoundFile {
    fn new(mapped: MappedFile, candidates: Vec<OpenFile>, groups: Groups) -> Self {
        let writes = candidates[0].as_reader(|| Watch::start(&candidates[0].path())).ok().flatten();
        Self { file: Arc::new(ProbedFile { candidates, mapped }), groups, writes }
    }

    /// One that the process is yet to map.
    pub fn unmapped(path: &Path, process: &Process, catalog: &Catalog) -> Option<Self> {
        let file = OpenFile::open(path, process).ok()?;
        let groups = catalog.groups(process, &file, path, catalog::allows_return_probes(process));
        let mapped = MappedFile { inode: file.version.inode, path: path.into(), regions: Vec::new() };
        (!groups.is_empty()).then(|| Self::new(mapped, vec![file], groups))
    }
}

pub struct Request {
    pub process: Arc<Process>,
    /// The files that have been looked at already.
    pub seen: HashSet<Load>,
    /// Those of them that have probes.
    pub probed: Vec<Arc<ProbedFile>>,
    /// Unless this is empty, the process is wanted only if its labels match one of these.
    pub selectors: Vec<Selector>,
}

impl Request {
    pub fn new(process: Arc<Process>) -> Self {
        Self { process, seen: HashSet::default(), probed: Vec::new(), selectors: Vec::new() }
    }
}

pub struct Survey {
    pub process: Arc<Process>,
    /// `None` if it has gone, or is not wanted.
    pub record: Option<ProcessRecord>,
    /// Empty where its maps could not be read.
    pub mapped: HashSet<Load>,
    /// The files that this survey has looked at for the first time, and that need no second look.
    pub seen: Vec<Load>,
    /// Those of them that have something to probe.
    pub libraries: Vec<FoundFile>,
    /// Probed files that have other content now.
    pub rewritten: Vec<Arc<ProbedFile>>,
    /// Mapped files that could not be opened, and why.
    pub unreadable: Vec<String>,
    pub stuck: Vec<Stuck>,
    pub is_denied: bool,
}

impl Survey {
    fn empty(process: Arc<Process>) -> Self {
        Self {
            process,
            record: None,
            mapped: HashSet::default(),
            seen: Vec::new(),
            libraries: Vec::new(),
            rewritten: Vec::new(),
            unreadable: Vec::new(),
            stuck: Vec::new(),
            is_denied: false,
        }
    }

    fn take(Request { process, seen, probed, selectors }: Request, catalog: Arc<Catalog>) -> Self {
        let mut survey = Self::empty(process.clone());
        let is_wanted = |it: &ProcessRecord| selectors.is_empty() || selectors.iter().any(|s| s.matches(&it.labels));
        survey.record = describe::process(0, &process).filter(is_wanted);
        if survey.record.is_none() {
            return survey;
        }
        match deadline::regions(&process) {
            Ok(Ok(regions)) => {
                let files = maps::files_with_code(&regions);
                survey.mapped = files.iter().map(MappedFile::load).collect();
                survey.find_rewritten(probed);
                survey.find_libraries(files, &seen, catalog);
            }
            Ok(Err(cause)) => survey.is_denied = cause.kind() == io::ErrorKind::PermissionDenied,
            Err(stuck) => survey.stuck.push(stuck),
        }
        survey
    }

    /// Another host's writes show only in this way.
    fn find_rewritten(&mut self, probed: Vec<Arc<ProbedFile>>) {
        let files = probed.iter().map(|file| file.mapped.clone()).collect();
        let if_rewritten = move |_: &Process, mapped: &MappedFile| {
            probed.iter().find(|file| file.mapped == *mapped && file.candidates[0].was_rewritten()).cloned()
        };
        let results = deadline::for_each_file(&self.process, files, if_rewritten);
        self.rewritten = results.done.into_iter().filter_map(|(_, file)| file).collect();
        self.stuck.extend(results.stuck);
    }

    fn find_libraries(&mut self, files: Vec<MappedFile>, seen: &HashSet<Load>, catalog: Arc<Catalog>) {
        let is_rewritten = |file: &MappedFile| self.rewritten.iter().any(|it| it.mapped.inode == file.inode);
        let new = files.into_iter().filter(|it| !seen.contains(&it.load()) || is_rewritten(it)).collect();
        let return_probes = catalog::allows_return_probes(&self.process);
        let open = move |process: &Process, mapped: &MappedFile| library(process, mapped, &catalog, return_probes);
        let results = deadline::for_each_file(&self.process, new, open);
        self.stuck.extend(results.stuck);
        for (mapped, library) in results.done {
            self.seen.push(mapped.load());
            match library {
                Ok(library) => self.libraries.extend(library),
                Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => self.unreadable.push(format!(
                    "{} cannot be opened, so it is not probed: {cause}; run with sudo, or grant CAP_CHECKPOINT_RESTORE",
                    mapped.path.display()
                )),
                Err(_) => {}
            }
        }
        self.libraries.sort_by_key(|library| library.file.mapped.load().1.start);
    }

    /// The groups of its new libraries that are of use in this process.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<Group>> {
        let all = || self.libraries.iter().flat_map(|library| library.groups.iter());
        all().filter(move |group| catalog::is_of_use(group, all().map(|other| &**other)))
    }

    pub fn warnings(&self) -> Vec<String> {
        let stuck = self.stuck.iter().map(|stuck| format!("process {}: {stuck}", self.process.pid));
        stuck.chain(self.unreadable.iter().cloned()).collect()
    }
}

fn library(
    process: &Process,
    mapped: &MappedFile,
    catalog: &Catalog,
    return_probes: bool,
) -> io::Result<Option<FoundFile>> {
    let mut candidates = files::candidates(process, mapped);
    let file = match candidates.next() {
        None => return Ok(None),
        Some(Ok(file)) => file,
        Some(Err(cause)) => candidates.find_map(Result::ok).ok_or(cause)?,
    };
    let groups = catalog.groups(process, &file, &mapped.path, return_probes);
    if groups.is_empty() {
        return Ok(None);
    }
    Ok(Some(FoundFile::new(mapped.clone(), [file].into_iter().chain(candidates.flatten()).collect(), groups)))
}

/// Takes surveys side by side. Each ends within its deadlines, whatever its process does.
pub struct Surveyor {
    pub catalog: Arc<Catalog>,
    waiting: VecDeque<Request>,
    running: Vec<(Arc<Process>, Task<Survey>)>,
}

impl Surveyor {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, waiting: VecDeque::new(), running: Vec::new() }
    }

    pub fn ask(&mut self, request: Request) {
        self.waiting.push_back(request);
        self.start_more();
    }

    pub fn is_at(&self, pid: u32) -> bool {
        self.waiting.iter().any(|it| it.process.pid == pid) || self.running.iter().any(|(it, _)| it.pid == pid)
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// The surveys that are done, without waiting.
    pub fn ready(&mut self) -> Vec<Survey> {
        let mut done = Vec::new();
        self.running.retain(|(process, task)| {
            let Poll::Ready(survey) = task.poll() else { return true };
            done.push(
                survey.unwrap_or_else(|| Survey { stuck: vec![Stuck::NoThread], ..Survey::empty(process.clone()) }),
            );
            false
        });
        self.start_more();
        done
    }

    /// Surveys them all, in their order. `pause` is called while that goes on, and may end it with an error.
    pub fn all<E>(
        &mut self,
        processes: &[Arc<Process>],
        mut pause: impl FnMut() -> Result<(), E>,
    ) -> Result<Vec<Survey>, E> {
        for process in processes {
            self.ask(Request::new(process.clone()));
        }
        let mut surveys = Vec::new();
        while !self.is_idle() {
            pause()?;
            surveys.extend(self.ready());
        }
        surveys.sort_by_cached_key(|survey| processes.iter().position(|it| it.pid == survey.process.pid));
        Ok(surveys)
    }

    fn start_more(&mut self) {
        while self.running.len() < AT_ONCE
            && let Some(request) = self.waiting.pop_front()
        {
            let catalog = self.catalog.clone();
            self.running.push((request.process.clone(), Task::spawn("survey", || Survey::take(request, catalog))));
        }
    }
}
