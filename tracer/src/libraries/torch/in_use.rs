//! One class of backend that a live process has loaded, and where each backend of that class stands.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;

use super::backends::{self, Class, Recording};
use super::groups::Names;
use super::recorder::anchor::Anchor;
use super::recorder::live::Failure;
use super::recorder::{self, Contents};
use super::store;
use crate::target::process::Process;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::{Look, ThreadLook};
use crate::timeline::unread::{Unread, Yield};
use crate::timeline::{ProcessGroup, Series, Standing};

pub type Recorders = Result<Vec<Contents>, Failure>;

pub struct LoadedClass {
    pub class: &'static Class,
    /// What each of its objects starts with.
    pub table: u64,
    module: Module,
    core: Module,
    anchor: Option<Anchor>,
    /// It is derived once the class is found to be in use, since most processes that have it never use it.
    layout: OnceCell<Option<Layout>>,
    has_given_history: Cell<bool>,
}

#[derive(Clone, Copy)]
struct Layout {
    names: Names,
    /// Its size follows.
    rank: u32,
    count: Option<u32>,
    communicator: Option<u32>,
}

pub struct Backend<'a> {
    pub class: &'a LoadedClass,
    pub address: u64,
    pub group: ProcessGroup,
    layout: Layout,
}

impl LoadedClass {
    pub fn find(class: &'static Class, module: &Module, core: &Module) -> Option<Self> {
        Some(Self {
            class,
            // An object points past the two words that the table starts with.
            table: module.in_process(module.binary.data_symbol(&class.table_symbol())?.plus(16)),
            module: module.clone(),
            core: core.clone(),
            anchor: Anchor::find(class.recording, module, core),
            layout: OnceCell::new(),
            has_given_history: Cell::new(false),
        })
    }

    pub fn module_name(&self) -> Cow<'_, str> {
        self.module.name()
    }

    fn layout(&self) -> Option<Layout> {
        let own = &self.module.binary;
        let core = &self.core.binary;
        *self.layout.get_or_init(|| {
            Some(Layout {
                names: Names::derive(own).or_else(|| Names::derive(core))?,
                rank: backends::base_rank(core)?,
                count: backends::count(own, self.class),
                communicator: backends::communicator(own, self.class),
            })
        })
    }

    /// Those of its own. The job's threads come and go in its methods.
    pub fn threads<'a>(&'a self, look: &'a Look) -> impl Iterator<Item = i64> {
        let serves = |thread: &&ThreadLook| {
            let mut functions = thread.native.iter().filter_map(|frame| frame.function.as_deref());
            thread.python.is_empty() && functions.any(|function| function.contains(self.class.name))
        };
        look.threads.iter().filter(serves).map(|thread| thread.tid)
    }

    pub fn is_served(&self, look: &Look) -> bool {
        self.threads(look).next().is_some()
    }

    pub fn read_recorders(&self, process: &Process) -> Recorders {
        let addresses = self.anchor.ok_or(Failure::Absent)?.recorders(process)?;
        addresses.into_iter().map(|address| recorder::live::read(process, address, self.class)).collect()
    }

    /// `None` for one that has no name yet.
    pub fn backend(&self, process: &Process, address: u64) -> Option<Backend<'_>> {
        let layout = self.layout()?;
        Some(Backend { class: self, address, group: layout.names.read(process, address)?, layout })
    }

    /// `backends` are of this class.
    pub fn add_standings(
        &self,
        process: &Process,
        backends: &[&Backend],
        recorders: Recorders,
        is_search_whole: bool,
        look: &mut Look,
    ) {
        let mut by_name: BTreeMap<&str, Vec<Standing>> = BTreeMap::new();
        for backend in backends {
            by_name.entry(&backend.group.name).or_default().extend(backend.standing(process));
        }
        if self.is_served(look) {
            look.unread.extend(self.lack_of_groups(by_name.values().all(Vec::is_empty), is_search_whole));
        }
        // A job that has formed anew may still hold an old group of the same name, and nothing tells which is which.
        let mut standings: Vec<_> = by_name.into_values().filter(|namesakes| namesakes.len() == 1).flatten().collect();
        if !standings.is_empty() && self.class.recording != Recording::None {
            match self.add_histories(&mut standings, recorders) {
                Ok(()) => self.has_given_history.set(true),
                Err(Failure::Unsound) if self.has_given_history.get() => {
                    look.notes.push("its Flight Recorder changed each time that it was read".into());
                }
                Err(why) => look.unread.push(Unread::new(self.class.package, Yield::History, why.to_string())),
            }
        }
        look.members.extend(standings);
    }

    fn lack_of_groups(&self, has_none: bool, is_search_whole: bool) -> Option<Unread> {
        let name = self.class.name;
        let why = if self.layout().is_none() {
            format!("the layout of {name} could not be derived")
        } else if !is_search_whole {
            format!("not all memory was searched for the objects of {name}")
        } else if has_none {
            format!("{name} is at work, and none of its objects passed the checks")
        } else {
            return None;
        };
        let what = if self.class.library.is_wrapper { Yield::Groups } else { Yield::Communicators };
        Some(Unread::new(self.class.package, what, why))
    }

    fn add_histories(&self, standings: &mut [Standing], recorders: Recorders) -> Result<(), Failure> {
        let first_seq = self.class.next_seq(0);
        let has_called = standings.iter().flat_map(Standing::enqueued).any(|(_, next)| next > first_seq);
        let has_none = recorders.as_ref().is_ok_and(Vec::is_empty);
        if has_none && has_called {
            return Err(Failure::Absent);
        }
        // A hook counts for itself, and passes over what is captured into a graph. So its peers' counts would differ.
        if self.class.is_hooked() && matches!(recorders, Ok(_) | Err(Failure::Unsound)) {
            standings.iter_mut().for_each(|standing| standing.series.clear());
        }
        let recorders = recorders?;
        let empty = Contents::default();
        for standing in standings {
            let Some(group) = &mut standing.process_group else { continue };
            let contents = recorders.iter().find(|it| it.knows(&group.name)).or(recorders.first()).unwrap_or(&empty);
            // A backend that another wraps is told its group's name alone.
            if let Some(entry) = contents.entries_of(&group.name).first().filter(|_| group.description.is_empty()) {
                group.description.clone_from(&entry.group.description);
            }
            recorder::add_history(standing, self.class, contents);
        }
        Ok(())
    }
}

impl Backend<'_> {
    pub fn is_of(&self, class: &LoadedClass) -> bool {
        self.class.table == class.table
    }

    fn field(&self, offset: u32) -> u64 {
        self.address + u64::from(offset)
    }

    fn standing(&self, process: &Process) -> Option<Standing> {
        let class = self.class.class;
        let [rank, size]: [u32; 2] = process.peek(self.field(self.layout.rank))?;
        let count = self.layout.count.and_then(|count| process.peek::<u32>(self.field(count)));
        let series = count.map(|count| Series::enqueued(None, class.next_seq(count.into())));
        (rank < size && i32::try_from(size).is_ok()).then(|| Standing {
            library: class.library.name.into(),
            id: backends::id_of(&self.group.name),
            is_unique: true,
            fingerprint: store::fingerprint(process, self.address),
            address: self.address,
            rank,
            size,
            series: series.into_iter().collect(),
            process_group: Some(self.group.clone()),
            ..Standing::default()
        })
    }

    /// Those of `all` that it holds. No more than `room` bytes are its own.
    pub fn communicators(&self, process: &Process, room: Option<u64>, all: &[u64]) -> Vec<u64> {
        match self.layout.communicator {
            Some(field) => process.peek(self.field(field)).into_iter().filter(|only| all.contains(only)).collect(),
            None => self.layout.names.communicators_of(process, self.address, room, all),
        }
    }
}
