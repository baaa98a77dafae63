//! PyTorch: ranges, steps and process groups, and if asked for, every operator. C++ names drift between releases, so
//! symbols are matched by their start.

mod aten;
pub mod backends;
pub mod c10d;
pub mod groups;
mod in_use;
mod live;
mod ranges;
pub mod recorder;
pub mod spellings;
mod store;
mod threads;

pub use groups::name_group;
pub use ranges::{phase_in_profile, phase_of, step_number};
pub use threads::{link_from_range, owner};

use super::frames::by_words;
use super::{Groups, Library, Wanted, acl, gloo, npu_queue};
use crate::probe::{Place, arg};
use crate::target::binary::{Arch, Binary};
use crate::timeline::snapshot::FrameRole;
use crate::timeline::{ProbeSet, SetDefault};

pub const LIBRARY: Library = Library {
    name: "torch",
    title: Some("PyTorch"),
    sets: &[
        ProbeSet { name: RANGES, default: SetDefault::On, shows_progress: true, marks_steps: true },
        ProbeSet { name: OPERATORS, default: SetDefault::Off, shows_progress: false, marks_steps: false },
    ],
    comms: Some(&backends::GROUPS),
    find,
    takes: |description, site| !gloo::takes(description, site),
    filter: |description, wants_steps| {
        if wants_steps && description.set == RANGES { Some(Box::new(ranges::Steps::default())) } else { None }
    },
    decoder: |description| match &*description.set {
        RANGES => Box::new(ranges::Ranges::default()),
        _ => Box::new(aten::Operators),
    },
    category: |_| "c10d",
    marks_a_job: is_in,
    reader: live::reader,
    frame_role,
    duty: threads::duty,
    ..Library::NONE
};

pub const RANGES: &str = "torch";
pub const OPERATORS: &str = "aten";

/// `c10::ScalarType`, as far as it has been the same in every release.
pub const DTYPES: [&str; 16] = [
    "Byte",
    "Char",
    "Short",
    "Int",
    "Long",
    "Half",
    "Float",
    "Double",
    "ComplexHalf",
    "ComplexFloat",
    "ComplexDouble",
    "Bool",
    "",
    "",
    "",
    "BFloat16",
];

/// Whether this is `libtorch_cpu`, or a program that has it linked in.
pub fn is_in(binary: &Binary) -> bool {
    binary.function("_ZN2at14RecordFunction3endEv").is_some()
}

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    let is_core = is_in(binary);
    if wanted.has(RANGES) && is_core {
        ranges::add(binary, wanted, groups.of(&LIBRARY, RANGES));
    }
    if wanted.has(RANGES) && (is_core || c10d::may_be_in(binary)) {
        c10d::add(binary, wanted, groups.of(&LIBRARY, RANGES));
    }
    if is_core && wanted.has(OPERATORS) {
        aten::add(binary, wanted, groups.of(&LIBRARY, OPERATORS));
        aten::add_profiler_ids(binary, groups.add(&LIBRARY, OPERATORS));
    } else if is_core && wanted.has(npu_queue::SET) {
        let group = groups.add(&LIBRARY, npu_queue::SET);
        group.only_beside = Some(acl::GROUP_NAME);
        aten::add_profiler_ids(binary, group);
    }
}

fn frame_role(function: &str) -> Option<FrameRole> {
    let rest = function.strip_prefix("c10d::")?;
    let method = rest.rsplit("::").next().unwrap_or_default();
    if c10d::METHODS.iter().any(|row| row.name == method) {
        return Some(FrameRole::Collective);
    }
    let rows: [(_, &[_]); 3] = [
        (FrameRole::Teardown, &["Destroy", "Abort", "Finalize", "shutdown"]),
        (FrameRole::Setup, &["Store::"]),
        (FrameRole::Wait, &["Work::wait", "WorkNCCL::wait"]),
    ];
    Some(by_words(rest, &rows))
}

/// An argument of a function that returns an object.
pub fn after_result(binary: &Binary, index: u8) -> Place {
    arg(index + result_arguments(binary))
}

/// On x86 the place for the object that a function returns is its first argument.
fn result_arguments(binary: &Binary) -> u8 {
    u8::from(binary.arch() == Arch::X86_64)
}
