//! The site that stands for a function's start.

use super::{Frame, FrameBase, Site, SiteError, if_intact};
use crate::target::{
    binary::{Binary, Function},
    code::{Abi, Action, CodeError, Effect, Flow, Graph, Instruction, State, Trap, Value, sweep},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EntryNeeds {
    /// Bit `i` is set if register argument `i` must be intact.
    pub arguments: u8,
    /// The return address must still be where the caller left it.
    pub return_probe: bool,
}

/// Straight-line code of this length takes a few nanoseconds.
const MAX_SLIDE: usize = 64;

/// The first emulated instruction that runs exactly once a call and meets `needs`, or else the first that can be probed.
pub fn entry(binary: &Binary, function: &Function, needs: EntryNeeds) -> Result<Site, SiteError> {
    if_intact(binary, slide(binary, function, needs))
}

fn slide(binary: &Binary, function: &Function, needs: EntryNeeds) -> Result<Site, SiteError> {
    let graph = match Graph::new(binary, function) {
        Ok(graph) => graph,
        Err(error) => return first_instruction(binary, function, error),
    };
    if !graph.blocks[graph.entry].predecessors.is_empty() {
        return Err(SiteError::StartsWithLoop(function.address));
    }
    let mut run = graph.instructions(graph.entry);
    let abi = Abi::of(binary.arch());
    if graph.has_switch() {
        // A case may jump back to anywhere, but not into the code that builds the frame.
        let moves_stack =
            |it: &Instruction| it.effects(binary).iter().any(|effect| effect.written() == Some(abi.stack));
        run = &run[..=run.iter().take(MAX_SLIDE).position(moves_stack).unwrap_or(0)];
    }
    let (mut state, mut stepped) = (State::at_entry(abi), None);
    for instruction in run.iter().take(MAX_SLIDE) {
        let Some(add) = Value::STACK.distance_from(state.get(abi.stack)) else { break };
        match Site::on(binary, instruction, Frame { base: FrameBase::Sp, add }) {
            Some(site) if site.emulated => return Ok(site),
            site => stepped = stepped.or(site),
        }
        let mut spoils = instruction.trap == Trap::Barrier || instruction.flow != Flow::Next;
        spoils |= instruction.effects(binary).into_iter().any(|effect| needs.is_spoiled_by(abi, effect));
        state.step(binary, instruction, &mut |action| {
            // The probe also reads stack arguments and what arguments point to. Only the new frame is free to change.
            if let Action::Store { at, .. } = action {
                spoils |= needs.arguments != 0 && at.distance_from(Value::STACK).is_none_or(|offset| offset >= 0);
            }
        });
        if spoils {
            break;
        }
    }
    stepped.ok_or(SiteError::Refused(function.address))
}

impl EntryNeeds {
    fn is_spoiled_by(self, abi: &Abi, effect: Effect) -> bool {
        let written = effect.written();
        let argument = abi.arguments.iter().position(|argument| Some(*argument) == written);
        let touches_link = abi.link.is_some_and(|link| match effect {
            Effect::Set { value, .. } | Effect::Store { value, .. } if value.reads(link) => true,
            _ => written == Some(link),
        });
        argument.is_some_and(|index| self.arguments >> index & 1 != 0)
            || (self.return_probe && (written == Some(abi.stack) || touches_link))
    }
}

/// Where the rest of a function cannot be followed, its symbol still proves its first instruction.
fn first_instruction(binary: &Binary, function: &Function, error: CodeError) -> Result<Site, SiteError> {
    const LONGEST_INSTRUCTION: usize = 15;
    let bytes = binary.bytes_from(function.address).filter(|_| binary.is_code(function.address)).unwrap_or_default();
    let mut instructions = Vec::new();
    sweep(binary.arch(), &bytes[..bytes.len().min(LONGEST_INSTRUCTION)], function.address, &mut instructions);
    instructions.first().and_then(|first| Site::on(binary, first, Frame::ENTRY)).ok_or(error.into())
}
