//! The process groups of a live process, found by their backends' tables of methods, with no call to observe.

use std::collections::{BTreeMap, BTreeSet};

use super::backends::{self, Class, Layout};
use super::groups::Names;
use super::recorder::live::Unread;
use super::recorder::{self, Contents};
use crate::libraries::{Reader, nccl, unanimous};
use crate::target::process::Process;
use crate::target::scan;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::{Look, ThreadLook};
use crate::timeline::{ProcessGroup, Series, Standing};

const MAX_BACKENDS: usize = 4096;

struct Finder {
    class: &'static Class,
    module: Module,
    /// It is derived once the class is found to be in use, since most processes that have it never use it.
    layout: Option<Layout>,
    names: Names,
    table: u64,
    recorder: Option<u64>,
    backends: Vec<u64>,
    /// What there was when memory was last searched.
    searched_for: Signs,
}

/// What shows that a process has backends of a class.
#[derive(Default)]
struct Signs {
    threads: BTreeSet<i64>,
    group_names: BTreeSet<String>,
    /// NCCL's, by address.
    communicators: Vec<u64>,
}

impl Signs {
    fn has_more_than(&self, known: &Self) -> bool {
        !self.threads.is_subset(&known.threads)
            || !self.group_names.is_subset(&known.group_names)
            || self.communicators.iter().any(|address| !known.communicators.contains(address))
    }
}

pub fn reader(module: &Module, class: &'static Class) -> Option<Box<dyn Reader>> {
    let binary = &module.binary;
    // An object points past the two words that the table starts with.
    let table = module.in_process(binary.data_symbol(&class.table_symbol())?.plus(16));
    let recorder = class.recorders.iter().find_map(|symbol| binary.data_symbol(symbol));
    Some(Box::new(Finder {
        class,
        module: module.clone(),
        layout: None,
        names: Names::derive(binary)?,
        table,
        recorder: recorder.map(|address| module.in_process(address)),
        backends: Vec::new(),
        searched_for: Signs::default(),
    }))
}

impl Reader for Finder {
    fn read(&mut self, process: &Process, look: &mut Look) {
        let contents = self.recorder.ok_or(Unread::Absent).and_then(|anchor| recorder::live::read(process, anchor));
        let signs = self.signs(look, contents.as_ref().ok());
        if signs.has_more_than(&self.searched_for) {
            self.search(process, signs, contents.as_ref().ok(), look);
        }
        if self.backends.is_empty() {
            return;
        }
        let mut owners = self.owners(process, &self.backends, &self.searched_for.communicators);
        for communicator in look.members.iter_mut().filter(|member| member.library == nccl::COMMS.name) {
            if let Some(claims) = owners.remove(&communicator.address) {
                communicator.process_group = unanimous(claims);
            }
        }
        let mut standings = self.standings(process);
        match contents {
            Ok(contents) => {
                for standing in &mut standings {
                    recorder::add_history(standing, self.class, &contents);
                }
            }
            Err(why) if !self.class.recorders.is_empty() => look.notes.push(why.to_string()),
            Err(_) => {}
        }
        look.members.extend(standings);
    }

    fn objects_have_threads(&self) -> bool {
        true
    }
}

impl Finder {
    fn signs(&self, look: &Look, contents: Option<&Contents>) -> Signs {
        let serves = |thread: &&ThreadLook| {
            // The job's own threads come and go in the class's methods.
            let mut functions = thread.native.iter().filter_map(|frame| frame.function.as_deref());
            thread.python.is_empty() && functions.any(|function| function.contains(self.class.name))
        };
        let entries = contents.iter().flat_map(|contents| &contents.entries);
        let mut group_names: BTreeSet<_> = entries.map(|entry| &entry.group.name).collect();
        group_names.extend(contents.iter().flat_map(|contents| contents.members.keys()));
        let owned = look.members.iter().filter(|it| self.class.library.is_wrapper && it.library == nccl::COMMS.name);
        Signs {
            threads: look.threads.iter().filter(serves).map(|thread| thread.tid).collect(),
            group_names: group_names.into_iter().filter(|name| !name.is_empty()).cloned().collect(),
            communicators: owned.map(|member| member.address).collect(),
        }
    }

    /// It stops early where the signs say which backends there are to find.
    fn search(&mut self, process: &Process, signs: Signs, contents: Option<&Contents>, look: &mut Look) {
        let knows_all = !signs.communicators.is_empty() && !contents.is_some_and(Contents::has_namesakes);
        let has_all = |backends: &[u64]| {
            let groups = backends.iter().filter_map(|&backend| self.group(process, backend));
            let names: BTreeSet<_> = groups.map(|group| group.name).collect();
            signs.group_names.is_subset(&names)
                && self.owners(process, backends, &signs.communicators).len() == signs.communicators.len()
        };
        let (mut found, is_whole) = scan::word_until(process, self.table, |found| knows_all && has_all(found));
        found.truncate(MAX_BACKENDS);
        if !is_whole && (found.is_empty() || !has_all(&found)) {
            look.notes.push("not all memory was searched for PyTorch's process groups".into());
        }
        self.backends = found;
        self.searched_for = signs;
    }

    fn group(&self, process: &Process, backend: u64) -> Option<ProcessGroup> {
        self.names.read(process, backend).filter(|_| process.peek(backend) == Some(self.table))
    }

    fn standings(&mut self, process: &Process) -> Vec<Standing> {
        let layout = *self.layout.get_or_insert_with(|| Layout::derive(&self.module.binary, self.class));
        let mut by_id: BTreeMap<u64, Vec<Standing>> = BTreeMap::new();
        for standing in self.backends.iter().filter_map(|&backend| self.standing(process, layout, backend)) {
            by_id.entry(standing.id).or_default().push(standing);
        }
        // A job that has formed anew may still hold an old group of the same name, and nothing tells which is which.
        by_id.into_values().filter(|namesakes| namesakes.len() == 1).flatten().collect()
    }

    fn standing(&self, process: &Process, layout: Layout, backend: u64) -> Option<Standing> {
        let group = self.group(process, backend)?;
        let [rank, size]: [u32; 2] = process.peek(backend + u64::from(layout.rank?))?;
        let count = layout.count.and_then(|count| process.peek::<u32>(backend + u64::from(count)));
        let series = count.map(|count| Series::enqueued(None, self.class.next_seq(count.into())));
        (rank < size && i32::try_from(size).is_ok()).then(|| Standing {
            library: self.class.library.name.into(),
            id: backends::id_of(&group.name),
            is_unique: true,
            address: backend,
            rank,
            size,
            series: series.into_iter().collect(),
            process_group: Some(group),
            ..Standing::default()
        })
    }

    /// By communicator, the groups that hold it.
    fn owners(&self, process: &Process, backends: &[u64], communicators: &[u64]) -> BTreeMap<u64, Vec<ProcessGroup>> {
        let mut owners: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &backend in backends.iter().filter(|_| !communicators.is_empty()) {
            let Some(group) = self.group(process, backend) else { continue };
            // Its size is unknown, and another may lie right behind it.
            let room = backends.iter().filter(|&&other| other > backend).map(|other| other - backend).min();
            for communicator in self.names.communicators_of(process, backend, room, communicators) {
                owners.entry(communicator).or_default().push(group.clone());
            }
        }
        owners
    }
}
