//! Ascend: torch_npu's task queue, the CANN runtime beneath it, and HCCL.

mod acl;
mod hccl;
pub mod live;
mod locator;
mod queue;

pub use hccl::Trimmer;
pub use locator::is_in as has_queue;

use super::{Library, Wanted};
use crate::probe::Group;
use crate::target::binary::Binary;

pub const LIBRARY: Library = Library {
    name: "ascend",
    find,
    decoder: |description| match &*description.set {
        "queue" => Box::new(queue::Tasks::default()),
        _ => Box::new(acl::Calls::default()),
    },
};

fn find(binary: &Binary, wanted: &Wanted) -> Vec<Group> {
    let has_queue = locator::is_in(binary);
    let queue = (has_queue && wanted.has("queue")).then(|| queue::find(binary));
    // torch_npu has forwarders under the runtime's own names, which would count each call twice.
    queue.into_iter().chain((!has_queue && wanted.has("acl")).then(|| acl::find(binary, wanted))).collect()
}
