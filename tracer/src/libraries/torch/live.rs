//! The process groups of a live process, found by their backends' tables of methods, with no call to observe.

use std::collections::{BTreeMap, BTreeSet};

use super::backends::{self, CLASSES};
use super::in_use::{Backend, LoadedClass};
use super::recorder::Contents;
use crate::libraries::{Reader, Wanted, has_only_inherited, nccl, unanimous};
use crate::target::process::Process;
use crate::target::scan;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::Look;
use crate::timeline::unread::{Unread, Yield};

const MAX_BACKENDS: usize = 4096;

struct Finder {
    /// libtorch_cpu, which has the base class of every backend.
    core: Module,
    classes: Vec<LoadedClass>,
    /// The places in memory that start as a backend of some class does.
    places: Vec<u64>,
    /// What there was when memory was last searched.
    searched_for: Signs,
    is_search_whole: bool,
    /// What its probes would lack.
    unread: Vec<Unread>,
}

/// What shows that a process has backends.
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

pub fn reader(core: &Module) -> Option<Box<dyn Reader>> {
    if !super::is_in(&core.binary) {
        return None;
    }
    // Working out the probes takes too long for every look. A stripped file is sure to lack some.
    let groups = if core.binary.is_stripped() {
        crate::libraries::find(&core.binary, &Wanted::by_default())
    } else {
        Vec::new()
    };
    Some(Box::new(Finder {
        core: core.clone(),
        classes: Vec::new(),
        places: Vec::new(),
        searched_for: Signs::default(),
        is_search_whole: true,
        unread: groups.into_iter().flat_map(|group| group.description.unread).collect(),
    }))
}

impl Reader for Finder {
    fn meet(&mut self, module: &Module) {
        self.classes.extend(CLASSES.into_iter().filter_map(|class| LoadedClass::find(class, module, &self.core)));
    }

    fn read(&mut self, process: &Process, look: &mut Look) {
        look.unread.extend_from_slice(&self.unread);
        look.unread.extend(unknown_backend(look));
        let is_own = |class: &&LoadedClass| !has_only_inherited(process, look, &class.module_name());
        let classes: Vec<_> = self.classes.iter().filter(is_own).collect();
        let recorders: Vec<_> = classes.iter().map(|class| class.read_recorders(process)).collect();

        let signs = signs(&classes, recorders.iter().flatten().flatten(), look);
        if signs.has_more_than(&self.searched_for) {
            let has_namesakes = recorders.iter().flatten().flatten().any(Contents::has_namesakes);
            let is_served_by_other = classes.iter().any(|it| !it.class.library.is_wrapper && it.is_served(look));
            let knows_all = !signs.communicators.is_empty() && !has_namesakes && !is_served_by_other;
            (self.places, self.is_search_whole) = search(process, &classes, &signs, knows_all);
            self.searched_for = signs;
        }

        let backends = backends_at(process, &classes, &self.places);
        let owners = owners(process, &backends, &self.searched_for.communicators);
        for (class, recorders) in classes.iter().zip(recorders) {
            let own: Vec<_> = backends.iter().filter(|backend| backend.is_of(class)).collect();
            class.add_standings(process, &own, recorders, self.is_search_whole, look);
        }
        name_communicators(&owners, look);
        if owners.is_empty() && !self.searched_for.communicators.is_empty() && has_called_nccl(look) {
            look.unread.push(Unread::new("torch", Yield::Groups, "its groups do not lead to NCCL's communicators"));
        }
    }
}

fn signs<'a>(classes: &[&LoadedClass], recorders: impl Iterator<Item = &'a Contents>, look: &Look) -> Signs {
    let mut group_names = BTreeSet::new();
    for contents in recorders {
        group_names.extend(contents.entries.iter().map(|entry| &entry.group.name));
        group_names.extend(contents.members.keys());
    }
    let may_own = classes.iter().any(|it| it.class.library.is_wrapper);
    let owned = look.members.iter().filter(|it| may_own && it.library == nccl::COMMS.name);
    Signs {
        threads: classes.iter().flat_map(|class| class.threads(look)).collect(),
        group_names: group_names.into_iter().filter(|name| !name.is_empty()).cloned().collect(),
        communicators: owned.map(|member| member.address).collect(),
    }
}

/// With `knows_all`, the signs say which backends there are to find, and it stops early. The flag says that none is left.
fn search(process: &Process, classes: &[&LoadedClass], signs: &Signs, knows_all: bool) -> (Vec<u64>, bool) {
    let has_all = |places: &[u64]| {
        let backends = backends_at(process, classes, places);
        let names: BTreeSet<_> = backends.iter().map(|backend| backend.group.name.clone()).collect();
        signs.group_names.is_subset(&names)
            && owners(process, &backends, &signs.communicators).len() == signs.communicators.len()
    };
    let tables: Vec<_> = classes.iter().map(|class| class.table).collect();
    let (mut places, is_whole) = scan::any_word_until(process, &tables, |places| knows_all && has_all(places));
    places.truncate(MAX_BACKENDS);
    let is_enough = is_whole || !places.is_empty() && has_all(&places);
    (places, is_enough)
}

fn backends_at<'a>(process: &Process, classes: &[&'a LoadedClass], places: &[u64]) -> Vec<Backend<'a>> {
    let backend = |&address: &u64| {
        let table = process.peek::<u64>(address)?;
        classes.iter().find(|class| class.table == table)?.backend(process, address)
    };
    places.iter().filter_map(backend).collect()
}

/// By communicator, the backends that hold it.
fn owners<'a>(
    process: &Process,
    backends: &'a [Backend],
    communicators: &[u64],
) -> BTreeMap<u64, Vec<&'a Backend<'a>>> {
    let mut owners: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for backend in backends.iter().filter(|it| it.class.class.library.is_wrapper && !communicators.is_empty()) {
        // Its size is unknown, and another may lie right behind it.
        let room = backends.iter().filter_map(|other| other.address.checked_sub(backend.address)).filter(|&it| it > 0);
        for communicator in backend.communicators(process, room.min(), communicators) {
            owners.entry(communicator).or_default().push(backend);
        }
    }
    owners
}

fn name_communicators(owners: &BTreeMap<u64, Vec<&Backend>>, look: &mut Look) {
    for (&address, claims) in owners {
        // A group's standing may know more of its name than its backend does.
        let group = |backend: &&Backend| {
            let standing = look.members.iter().find(|member| member.address == backend.address);
            standing.and_then(|it| it.process_group.clone()).unwrap_or_else(|| backend.group.clone())
        };
        let group = unanimous(claims.iter().map(group));
        if let Some(communicator) = look.members.iter_mut().find(|member| member.address == address) {
            communicator.process_group = group;
        }
    }
}

fn has_called_nccl(look: &Look) -> bool {
    let groups = look.members.iter().filter(|member| member.library == backends::GROUPS.name);
    groups.flat_map(|group| group.enqueued()).any(|(_, next)| next > backends::NCCL.next_seq(0))
}

/// A backend has threads of its own, whose stacks name its class.
fn unknown_backend(look: &Look) -> Option<Unread> {
    let frames = look.threads.iter().filter(|thread| thread.python.is_empty()).flat_map(|thread| &thread.native);
    let mut classes = frames.filter_map(|frame| backends::class_of(frame.function.as_deref()?));
    let class = classes.find(|name| !backends::is_known(name))?;
    Some(Unread::new("torch", Yield::Groups, format!("its backend {class} is not known to this release of tracer")))
}
