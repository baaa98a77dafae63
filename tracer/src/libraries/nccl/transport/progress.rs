//! The block in which NCCL's kernels count their collectives under `NCCL_PROGRESS_COUNTERS=1`.
//!
//! A thread copies it to the host every second. No code on the host reads a field of it, so its layout cannot be
//! derived, and all that is known is whether it has changed.

use super::code::Code;
use super::offset;
use crate::libraries::unanimous;
use crate::target::binary::Binary;
use crate::target::code::{Action, Given};
use crate::target::process::Process;

const MAX_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProgressBlock {
    /// In a communicator, the pointer to the host's copy.
    pub pointer: u32,
    bytes: u64,
}

impl ProgressBlock {
    pub fn derive(binary: &Binary) -> Option<Self> {
        let Code(actions) = Code::given(binary, "_ZL26progressCounterMonitorLoop", Given::default())?;
        unanimous(actions.into_iter().filter_map(|action| {
            let Action::Call { callee, arguments: [to, _, bytes, _], .. } = action else { return None };
            callee.name(binary).filter(|name| name == "cudaMemcpyAsync")?;
            let field = to.source()?;
            Some(Self {
                pointer: field.field_of(field.base())?,
                bytes: bytes.as_constant().filter(|&it| it <= MAX_BYTES)?,
            })
        }))
    }

    /// `None` where the job does not have it on.
    pub fn read(self, process: &Process, comm: u64) -> Option<Vec<u64>> {
        let mut words = vec![0u64; self.bytes as usize / 8];
        let read = process.read_memory(process.peek(offset(comm, self.pointer))?, bytemuck::cast_slice_mut(&mut words));
        (read == 8 * words.len()).then_some(words)
    }
}
