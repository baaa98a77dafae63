//! A function's instructions: those under its symbol, and those of the parts that the compiler moved away.

use super::instruction::{Callee, Flow, Instruction, sweep};
use crate::target::binary::{Address, Binary, Frame, Function};

/// Many times the largest function of PyTorch.
const MAX_BYTES: u64 = 4 << 20;
const MAX_PARTS: usize = 8;
/// Each jump out of a function is looked into, so their number is bounded too.
const MAX_TAIL_CALLS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodeError {
    #[error("neither its symbol nor the unwind tables give its size")]
    NoSize,
    #[error("its {0} bytes are too many, or too scattered, to analyse")]
    TooLarge(u64),
    #[error("the bytes at {0} are not an instruction")]
    Undecodable(Address),
    #[error("it jumps to {0}, which is not the start of an instruction")]
    Overlapping(Address),
}

pub struct Body {
    /// The function itself first.
    parts: Vec<Function>,
    /// In address order.
    pub instructions: Vec<Instruction>,
}

impl Body {
    pub fn new(binary: &Binary, function: &Function) -> Result<Self, CodeError> {
        let mut body = Self { parts: Vec::new(), instructions: Vec::new() };
        body.add(binary, function.clone())?;
        // A jump table may be the only way into the twin.
        if body.instructions.iter().any(|instruction| instruction.flow == Flow::IndirectJump)
            && let Some(twin) = binary.cold_twin(function)
        {
            body.add(binary, twin)?;
        }
        let (mut next, mut tail_calls) = (0, Vec::new());
        while let Some(&instruction) = body.instructions.get(next) {
            next += 1;
            let (Flow::Jump(target) | Flow::Branch(target)) = instruction.flow else { continue };
            if body.contains(target) || tail_calls.contains(&target) {
                continue;
            }
            match part_at(binary, function, target) {
                Some(part) => body.add(binary, part)?,
                None if tail_calls.len() < MAX_TAIL_CALLS => tail_calls.push(target),
                None => return Err(CodeError::TooLarge(function.size)),
            }
        }
        body.instructions.sort_by_key(|instruction| instruction.address);
        match body.instructions.windows(2).find(|pair| pair[0].end() > pair[1].address) {
            Some(pair) => Err(CodeError::Overlapping(pair[1].address)),
            None => Ok(body),
        }
    }

    pub fn contains(&self, address: Address) -> bool {
        self.parts.iter().any(|part| part.contains(address))
    }

    pub fn index_of(&self, address: Address) -> Result<usize, CodeError> {
        self.instructions.binary_search_by_key(&address, |it| it.address).map_err(|_| CodeError::Overlapping(address))
    }

    /// Whether control can run on from the instruction before `index`. After a part's end comes another function.
    pub fn continues_at(&self, index: usize) -> bool {
        let (Some(before), Some(instruction)) =
            (self.instructions.get(index.wrapping_sub(1)), self.instructions.get(index))
        else {
            return false;
        };
        before.end() == instruction.address && self.parts.iter().all(|part| part.address != instruction.address)
    }

    fn add(&mut self, binary: &Binary, part: Function) -> Result<(), CodeError> {
        let total = self.parts.iter().fold(part.size, |total, part| total.saturating_add(part.size));
        if part.size == 0 {
            return Err(CodeError::NoSize);
        } else if total > MAX_BYTES || self.parts.len() == MAX_PARTS {
            return Err(CodeError::TooLarge(total));
        }
        let end = decode(binary, &part, &mut self.instructions);
        if end.0.checked_sub(part.address.0) != Some(part.size) {
            return Err(CodeError::Undecodable(end));
        }
        self.parts.push(part);
        Ok(())
    }
}

fn decode(binary: &Binary, part: &Function, into: &mut Vec<Instruction>) -> Address {
    let bytes = binary.bytes(part.address, part.size as usize).filter(|_| binary.is_code(part.address));
    sweep(binary.arch(), bytes.unwrap_or_default(), part.address, into)
}

/// The part of `function` that holds `target`, or none if a jump there is a tail call.
fn part_at(binary: &Binary, function: &Function, target: Address) -> Option<Function> {
    /// A part that has no frame has no calls to make, so it is short.
    const MAX_FRAMELESS_BYTES: u64 = 1024;

    if let Some(symbol) = binary.symbol_at(target) {
        return (symbol.is_cold_twin() || symbol.address != target).then_some(symbol);
    }
    // Stripped. One unwind entry covers all the import stubs, so those must be ruled out first.
    let entry = binary.unwind_entry(target).filter(|_| Callee::Direct(target).slot(binary).is_none())?;
    let part = entry.function();
    let jumps_back = || {
        let mut instructions = Vec::new();
        decode(binary, &part, &mut instructions);
        instructions.iter().any(|instruction| {
            matches!(instruction.flow, Flow::Jump(to) | Flow::Branch(to) if to != function.address && function.contains(to))
        })
    };
    let is_part = part.address != target
        || entry.frame(target) != Some(Frame::ENTRY)
        || (part.size <= MAX_FRAMELESS_BYTES && jumps_back());
    is_part.then_some(part)
}
