//! MPI. Its calls are not traced unless they go through UCC, but a stack shows them.

use super::frames::{after_prefix, by_words};
use super::{Library, Reader};
use crate::target::process::Process;
use crate::timeline::snapshot::{FrameRole, Look};
use crate::timeline::unread::{Unread, Yield};

pub const LIBRARY: Library = Library {
    name: "mpi",
    reader: |module| if module.binary.exports("MPI_Allreduce") { Some(Box::new(Presence)) } else { None },
    frame_role,
    alias_prefix: Some("P"),
    ..Library::NONE
};

fn frame_role(function: &str) -> Option<FrameRole> {
    let rows: [(_, &[_]); 3] = [
        (FrameRole::Teardown, &["Abort", "Finalize"]),
        (FrameRole::Setup, &["Init", "Comm_split", "Comm_dup", "Comm_create"]),
        // Any other may block until its peers have come.
        (FrameRole::Wait, &[""]),
    ];
    Some(by_words(after_prefix(function, "MPI_")?, &rows))
}

struct Presence;

impl Reader for Presence {
    fn read(&mut self, _process: &Process, look: &mut Look) {
        look.has_mpi = true;
        if !look.has_library {
            look.unread.push(Unread::new(LIBRARY.name, Yield::Calls, "plain MPI is not traced"));
        }
    }
}
