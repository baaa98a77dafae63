//! What to probe in each library, how to find its layouts, and what its hits mean.

pub mod ascend;
pub mod communicators;
pub mod cuda;
pub mod decode;
pub mod function;
pub mod nccl;
pub mod torch;
pub mod ucc;

use std::collections::BTreeSet;

use decode::Decoder;

use crate::probe::{Description, Group};
use crate::target::binary::Binary;

pub struct Library {
    /// Recordings keep it, so it never changes.
    pub name: &'static str,
    /// The wanted groups that this file has. It is asked of every file that a process maps.
    find: fn(&Binary, &Wanted) -> Vec<Group>,
    decoder: fn(&Description) -> Box<dyn Decoder>,
}

const LIBRARIES: [Library; 6] =
    [nccl::LIBRARY, ucc::LIBRARY, ascend::LIBRARY, torch::LIBRARY, cuda::LIBRARY, function::LIBRARY];

/// On wherever they are found.
pub const DEFAULT_SETS: [&str; 6] = ["nccl", "ucc", "acl", "queue", "torch", "sync"];
/// They fire often, so they are asked for.
pub const HOT_SETS: [&str; 3] = ["aten", "cuda", "nccl-net"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Wanted {
    pub sets: BTreeSet<&'static str>,
    /// Globs for `--function`.
    pub functions: Vec<String>,
    /// Globs that narrow `aten`.
    pub operators: Vec<String>,
    pub return_probes: bool,
    /// The kernel closes thousands of probes as fast as one.
    pub many_probes: bool,
    /// Spend at most two hits on a collective.
    pub lean: bool,
}

impl Wanted {
    fn has(&self, set: &str) -> bool {
        self.sets.contains(set)
    }
}

pub fn find(binary: &Binary, wanted: &Wanted) -> Vec<Group> {
    let mut groups: Vec<_> = LIBRARIES.iter().flat_map(|library| (library.find)(binary, wanted)).collect();
    groups.retain(|group| !binary.was_cut() && (!group.sites.is_empty() || !group.missing.is_empty()));
    groups
}

/// `None` for a library of a later release.
pub fn decoder(description: &Description) -> Option<Box<dyn Decoder>> {
    LIBRARIES.iter().find(|library| library.name == description.library).map(|library| (library.decoder)(description))
}

/// The value that all of these have, if there is one.
fn unanimous<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = values.into_iter();
    values.next().filter(|first| values.all(|other| other == *first))
}
