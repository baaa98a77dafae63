//! PyTorch: ranges, steps and process groups, and if asked for, every operator. C++ names drift between releases, so
//! symbols are matched by their start.

mod aten;
mod c10d;
pub mod groups;
mod ranges;

pub use ranges::{Cue, Cues};

use super::{Library, Wanted};
use crate::probe::{Group, Place, Spec, arg};
use crate::target::binary::{Arch, Binary};

pub const LIBRARY: Library = Library {
    name: "torch",
    find,
    decoder: |description| match &*description.set {
        "torch" => Box::new(ranges::Ranges::default()),
        _ => Box::new(aten::Operators),
    },
};

/// Whether this is `libtorch_cpu`, or a program that has it linked in.
pub fn is_in(binary: &Binary) -> bool {
    binary.function("_ZN2at14RecordFunction3endEv").is_some()
}

fn find(binary: &Binary, wanted: &Wanted) -> Vec<Group> {
    let (mut groups, is_core) = (Vec::new(), is_in(binary));
    if wanted.has("torch") && (is_core || c10d::may_be_in(binary)) {
        let mut group = Group::new(LIBRARY.name, "torch");
        if is_core {
            ranges::add(binary, wanted, &mut group);
        }
        c10d::add(binary, wanted, &mut group);
        groups.push(group);
    }
    groups.extend((is_core && wanted.has("aten")).then(|| aten::find(binary, wanted)));
    let user = ["aten", "queue"].into_iter().find(|set| is_core && wanted.has(set));
    groups.extend(user.map(|set| aten::profiler_ids(binary, set)));
    groups
}

/// An argument of a function that returns an object. On x86 the place for that object comes first.
fn after_result(binary: &Binary, index: u8) -> Place {
    arg(index + u8::from(binary.arch() == Arch::X86_64))
}

/// Probes the functions whose symbols start this way, or notes that there is none.
fn add_starting(binary: &Binary, group: &mut Group, prefix: &str, name: &str, spec: Spec) {
    let mut functions = binary.functions_starting(prefix);
    // A compiler's clones and pieces take other arguments.
    functions.retain(|function| !function.name.contains('.'));
    functions.iter().for_each(|function| group.add(binary, function, spec.clone().named(name)));
    if functions.is_empty() {
        group.missing.push((name.into(), "the file has no such symbol; it may be stripped".into()));
    }
}
