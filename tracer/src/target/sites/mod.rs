//! Where in a function a probe goes.
//!
//! The trap is most of a probe's cost, and it is a quarter as much on an instruction that the kernel emulates as on one
//! that it steps. So sites are moved to such instructions wherever that changes nothing that they report.

mod entry;
mod exits;

pub use entry::{EntryNeeds, entry};
pub use exits::{ExitNeeds, exits};

pub use super::binary::{Frame, FrameBase};
use super::{
    binary::{Address, Binary, FileOffset},
    code::{CodeError, Instruction, Trap},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub address: Address,
    pub offset: FileOffset,
    pub emulated: bool,
    pub frame: Frame,
}

/// Each message completes "cannot probe FUNCTION: ".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SiteError {
    #[error("{0}; probe its caller instead")]
    Code(#[from] CodeError),
    #[error("it starts with a loop at {0}, so no instruction runs once a call; probe its caller instead")]
    StartsWithLoop(Address),
    #[error("the kernel cannot probe the instruction at {0}, and no other can stand for it; probe its caller instead")]
    Refused(Address),
    #[error("it may or may not leave by the jump at {0}, which a probe cannot tell; probe its caller instead")]
    ConditionalExit(Address),
    #[error("its file was overwritten while it was being read; attach again")]
    FileChanged,
}

/// Zeros stand in for a file that was cut, and they decode as instructions.
fn if_intact<T>(binary: &Binary, found: Result<T, SiteError>) -> Result<T, SiteError> {
    if binary.was_cut() { Err(SiteError::FileChanged) } else { found }
}

impl Site {
    fn on(binary: &Binary, instruction: &Instruction, frame: Frame) -> Option<Self> {
        let emulated = match instruction.trap {
            Trap::Emulated => true,
            Trap::Stepped => false,
            Trap::Refused | Trap::Barrier => return None,
        };
        Some(Self { address: instruction.address, offset: binary.file_offset(instruction.address)?, emulated, frame })
    }
}
