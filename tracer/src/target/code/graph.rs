//! A function's control-flow graph.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    body::{Body, CodeError},
    instruction::{Abi, Effect, Flow, Instruction, Register},
};
use crate::target::binary::{Binary, Frame, Function};

pub type BlockId = usize;

/// How a block ends, other than by its edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Edges,
    Return,
    TailCall,
    /// A tail call if the branch is taken, and an edge if it is not.
    ConditionalTailCall,
    /// A jump within the function, to targets that the graph does not know.
    Switch,
}

/// How a block is known to be code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// By direct jumps from the entry.
    Direct,
    /// Only by way of a jump table or a landing pad.
    Indirect,
    /// Padding, or data.
    Never,
}

pub struct Block {
    instructions: Range<usize>,
    pub successors: SmallVec<[BlockId; 2]>,
    /// Without those that are never reached.
    pub predecessors: SmallVec<[BlockId; 2]>,
    pub ending: Ending,
    pub reach: Reach,
}

/// Every instruction of a reached block is a proven boundary: the function decodes from its first byte to its last,
/// and each of its jumps lands on one of those instructions.
pub struct Graph<'a> {
    pub binary: &'a Binary,
    body: Body,
    /// In address order.
    pub blocks: Vec<Block>,
    pub entry: BlockId,
}

impl<'a> Graph<'a> {
    pub fn new(binary: &'a Binary, function: &Function) -> Result<Self, CodeError> {
        let body = Body::new(binary, function)?;
        let (blocks, entry) = split(&body, body.index_of(function.address)?)?;
        let mut graph = Self { binary, body, blocks, entry };
        graph.mark(entry, Reach::Direct);

        let has_landing_pads = binary.unwind_entry(function.address).is_some_and(|entry| entry.has_landing_pads());
        let is_code = |graph: &Self, id| !graph.instructions(id).iter().all(|instruction| instruction.is_nop);
        let orphans: Vec<_> =
            graph.ids().filter(|id| graph.blocks[*id].reach == Reach::Never && is_code(&graph, *id)).collect();
        for id in graph.ids() {
            if graph.last(id).flow == Flow::IndirectJump
                && graph.is_switch(id, !orphans.is_empty() && !has_landing_pads)
            {
                graph.blocks[id].ending = Ending::Switch;
            }
        }
        if has_landing_pads || graph.has_switch() {
            for id in orphans {
                graph.mark(id, Reach::Indirect);
            }
        }
        for id in graph.ids() {
            if graph.blocks[id].reach != Reach::Never {
                for successor in graph.blocks[id].successors.clone() {
                    graph.blocks[successor].predecessors.push(id);
                }
            }
        }
        Ok(graph)
    }

    pub fn ids(&self) -> Range<BlockId> {
        0..self.blocks.len()
    }

    /// Never empty.
    pub fn instructions(&self, id: BlockId) -> &[Instruction] {
        &self.body.instructions[self.blocks[id].instructions.clone()]
    }

    pub fn last(&self, id: BlockId) -> &Instruction {
        &self.body.instructions[self.blocks[id].instructions.end - 1]
    }

    /// If so, any instruction may have a predecessor that the graph does not show.
    pub fn has_switch(&self) -> bool {
        self.blocks.iter().any(|block| block.ending == Ending::Switch && block.reach != Reach::Never)
    }

    fn mark(&mut self, from: BlockId, reach: Reach) {
        let mut pending: SmallVec<[BlockId; 16]> = SmallVec::from_elem(from, 1);
        while let Some(id) = pending.pop() {
            let block = &mut self.blocks[id];
            if block.reach == Reach::Never {
                block.reach = reach;
                pending.extend_from_slice(&block.successors);
            }
        }
    }

    /// Tells the indirect jump that ends a block from a tail call through a pointer.
    fn is_switch(&self, id: BlockId, has_unexplained_code: bool) -> bool {
        const LOOK_BACK: usize = 32;
        let recent = self.instructions(id).iter().rev().take(LOOK_BACK);
        let effects: Vec<_> = recent.flat_map(|it| it.effects(self.binary).into_iter().rev()).collect();
        let mut target = Register::SCRATCH;
        for effect in &effects {
            match *effect {
                _ if effect.written() != Some(target) => {}
                // Position-independent tables hold offsets; nothing adds two registers to get a function.
                Effect::Set { value, .. } if value.index.is_some() => return true,
                Effect::Set { value, .. } if let Some(base) = value.base => target = base,
                Effect::Load { at, .. } if at.index.is_some() && has_unexplained_code => return true,
                _ => break,
            }
        }
        // A tail call comes after the epilogue. Some compilers leave that out of the unwind tables, so look for it too.
        let (address, stack) = (self.last(id).address, Abi::of(self.binary.arch()).stack);
        let frame = self.binary.unwind_entry(address).and_then(|entry| entry.frame(address));
        frame.is_some_and(|frame| frame != Frame::ENTRY) && effects.iter().all(|effect| effect.written() != Some(stack))
    }
}

/// Cuts the instructions into blocks, and finds the block of instruction `entry`.
fn split(body: &Body, entry: usize) -> Result<(Vec<Block>, BlockId), CodeError> {
    let count = body.instructions.len();
    let mut starts = vec![0, entry, count];
    let mut jumps = Vec::new();
    for (index, instruction) in body.instructions.iter().enumerate() {
        if let Flow::Jump(target) | Flow::Branch(target) = instruction.flow
            && body.contains(target)
        {
            let target = body.index_of(target)?;
            jumps.push((index, target));
            starts.push(target);
        }
        // A call ends a block too, as it may not return.
        if instruction.flow != Flow::Next || !body.continues_at(index + 1) {
            starts.push(index + 1);
        }
    }
    starts.sort_unstable();
    starts.dedup();
    let block_of = |index| starts.partition_point(|start| *start < index);
    let mut jumps = jumps.into_iter().peekable();
    let blocks = starts.windows(2).enumerate().map(|(id, bounds)| {
        let last = bounds[1] - 1;
        let flow = body.instructions[last].flow;
        let target = jumps.next_if(|(from, _)| *from == last).map(|(_, to)| block_of(to));
        let falls = matches!(flow, Flow::Next | Flow::Branch(_) | Flow::Call(_)) && body.continues_at(last + 1);
        let ending = match (flow, target) {
            (Flow::Return, _) => Ending::Return,
            (Flow::Jump(_), None) | (Flow::IndirectJump, _) => Ending::TailCall,
            (Flow::Branch(_), None) => Ending::ConditionalTailCall,
            _ => Ending::Edges,
        };
        let successors = falls.then_some(id + 1).into_iter().chain(target).collect();
        Block {
            instructions: bounds[0]..bounds[1],
            successors,
            predecessors: SmallVec::new(),
            ending,
            reach: Reach::Never,
        }
    });
    Ok((blocks.collect(), block_of(entry)))
}
