//! Who a call reaches, seen through the procedure linkage table.

use super::{
    instruction::{Callee, Flow, Register, sweep},
    state::State,
};
use crate::target::binary::{Address, Binary, Function};

/// The longest stub: arm64's, with a landing mark and pointer authentication.
const STUB_BYTES: usize = 24;

impl Callee {
    /// The slot that the call goes through, by itself or by way of a stub that only jumps on.
    pub(super) fn slot(self, binary: &Binary) -> Option<Address> {
        let stub = match self {
            Self::Direct(address) => address,
            Self::Slot(slot) => return Some(slot),
            Self::Indirect => return None,
        };
        let (bytes, mut instructions) = (binary.bytes_from(stub)?, Vec::new());
        sweep(binary.arch(), &bytes[..bytes.len().min(STUB_BYTES)], stub, &mut instructions);
        let last = instructions.iter().position(|instruction| instruction.flow != Flow::Next)?;
        if instructions[last].flow != Flow::IndirectJump {
            return None;
        }
        let mut state = State::unknown();
        for instruction in &instructions[..=last] {
            state.step(binary, instruction, &mut |_| {});
        }
        state.get(Register::SCRATCH).source()?.as_constant().map(Address)
    }

    /// The callee, if this file defines it.
    pub fn function(self, binary: &Binary) -> Option<Function> {
        let address = match (self.slot(binary).and_then(|slot| binary.import(slot)), self) {
            (Some((_, definition)), _) => definition?,
            (None, Self::Direct(address)) => address,
            (None, _) => return None,
        };
        binary.function_at(address).filter(|function| function.address == address)
    }

    pub fn name(self, binary: &Binary) -> Option<String> {
        match (self.slot(binary).and_then(|slot| binary.import(slot)), self) {
            (Some((name, _)), _) => Some(name.to_owned()),
            (None, Self::Direct(address)) => binary.symbol_at(address).map(|function| function.name),
            (None, _) => None,
        }
    }
}
