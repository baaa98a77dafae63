//! All that is known of a library, in a folder each. The rest of the program asks the list below, and names none.

mod acl;
mod activity;
pub mod communicators;
mod cuda;
mod declaration;
pub mod decode;
pub mod digest;
mod frames;
pub mod function;
pub mod gloo;
pub mod hccl;
pub mod joins;
mod mpi;
pub mod nccl;
mod npu_queue;
mod owner;
pub mod torch;
mod torchrun;
#[cfg(feature = "lab")]
mod toy;
mod ucc;
pub mod unread;
pub mod version1;
mod wanted;

use std::sync::LazyLock;

pub use acl::LIBRARY as ACL;
pub use declaration::{Driver, Failure, Filter, Gauge, Library, Notice, Reader};
pub use frames::{call_among, explain_thread, explain_threads, has_only_inherited, is_deputy};
pub use wanted::{Choice, Wanted, set_named, set_names};

use crate::probe::{Description, Group, SiteDescription};
use crate::target::binary::Binary;
use crate::timeline::{CommLibrary, ProbeSet, SetDefault};

/// Their readers run in this order, so one can add to what an earlier one has found.
pub static LIBRARIES: &[Library] = &[
    nccl::LIBRARY,
    ucc::LIBRARY,
    acl::LIBRARY,
    hccl::LIBRARY,
    npu_queue::LIBRARY,
    torch::LIBRARY,
    torchrun::LIBRARY,
    gloo::LIBRARY,
    cuda::LIBRARY,
    mpi::LIBRARY,
    function::LIBRARY,
    #[cfg(feature = "lab")]
    toy::LIBRARY,
];

pub fn sets() -> &'static [ProbeSet] {
    static SETS: LazyLock<Vec<ProbeSet>> =
        LazyLock::new(|| LIBRARIES.iter().flat_map(|library| library.sets).copied().collect());
    &SETS
}

/// Whether the library of this name is one that users know a job by.
pub fn has_title(name: &str) -> bool {
    LIBRARIES.iter().any(|library| library.name == name && library.title.is_some())
}

/// As `NCCL, UCC, the Ascend runtime or PyTorch`.
pub fn titles() -> String {
    let mut titles: Vec<_> = LIBRARIES.iter().filter_map(|library| library.title).collect();
    let last = titles.pop().unwrap_or_default();
    format!("{} or {last}", titles.join(", "))
}

/// `None` for a library of a later release.
pub fn comm_library(name: &str) -> Option<&'static CommLibrary> {
    LIBRARIES.iter().filter_map(|library| library.comms).find(|comms| comms.name == name)
}

pub fn drivers() -> impl Iterator<Item = (&'static Library, &'static Driver)> {
    LIBRARIES.iter().filter_map(|library| Some((library, library.driver.as_ref()?)))
}

/// The library that decodes a site. `None` for one of a later release.
pub fn of_site(description: &Description, site: &SiteDescription) -> Option<&'static Library> {
    LIBRARIES.iter().find(|library| library.group_name() == description.library && (library.takes)(description, site))
}

/// The wanted groups that this file has.
pub fn find(binary: &Binary, wanted: &Wanted) -> Vec<Group> {
    let mut groups = Groups::default();
    for library in LIBRARIES {
        (library.find)(binary, wanted, &mut groups);
    }
    let Groups(mut groups) = groups;
    groups.retain(|group| !binary.was_cut() && (!group.sites.is_empty() || !group.missing.is_empty()));
    // No check needs the probes that a user must ask for.
    let is_usual = |group: &Group| set_named(&group.description.set).is_some_and(|set| set.default != SetDefault::Off);
    for group in groups.iter_mut().filter(|group| !is_usual(group) || group.only_beside.is_some()) {
        group.description.unread.clear();
    }
    groups
}

/// The groups of one file.
#[derive(Default)]
pub struct Groups(Vec<Group>);

impl Groups {
    /// The group for a set of this library, which it may share with another.
    fn of(&mut self, library: &Library, set: &str) -> &mut Group {
        let is_it = |group: &Group| group.description.library == library.group_name() && group.description.set == set;
        match self.0.iter().position(is_it) {
            Some(index) => &mut self.0[index],
            None => self.add(library, set),
        }
    }

    /// A group of its own, even if the set has one already.
    fn add(&mut self, library: &Library, set: &str) -> &mut Group {
        self.0.push_mut(Group::new(library.group_name(), set))
    }
}

/// The value that all of these have, if there is one.
pub fn unanimous<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = values.into_iter();
    values.next().filter(|first| values.all(|other| other == *first))
}
