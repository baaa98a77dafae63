//! The sites that stand for a function's end.

use super::{Frame, Site, SiteError, if_intact};
use crate::target::{
    binary::{Binary, Function},
    code::{Abi, BlockId, Ending, Flow, Graph, Instruction, Reach, Trap},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExitNeeds {
    pub result: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub site: Site,
    /// The result is in its register here. Never so at a tail call.
    pub result: bool,
}

/// The most that may still run after an exit site: some tens of nanoseconds, against microseconds for a step.
const MAX_TAIL_INSTRUCTIONS: usize = 128;
const MAX_TAIL_BLOCKS: usize = 24;

/// Sites of which exactly one fires on each normal return, in address order. A function that never returns has none.
pub fn exits(binary: &Binary, function: &Function, needs: ExitNeeds) -> Result<Vec<Exit>, SiteError> {
    if_intact(binary, choose(binary, function, needs))
}

fn choose(binary: &Binary, function: &Function, needs: ExitNeeds) -> Result<Vec<Exit>, SiteError> {
    let graph = Graph::new(binary, function)?;
    let has_switch = graph.has_switch();
    let mut chosen: Vec<(BlockId, Result<Exit, SiteError>)> = Vec::new();
    let mut covered = vec![false; graph.blocks.len()];
    for id in graph.ids().filter(|id| leaves(&graph, *id) && graph.blocks[*id].reach != Reach::Never) {
        if covered[id] {
            continue;
        }
        let own = in_place(&graph, id, needs, has_switch);
        let is_cheap = own.as_ref().is_ok_and(|exit| exit.site.emulated);
        match (!is_cheap && !has_switch).then(|| moved_back(&graph, id, needs)).flatten() {
            Some((jump, exit, tail)) => {
                for id in tail {
                    covered[id] = true;
                }
                chosen.push((jump, Ok(exit)));
            }
            None => chosen.push((id, own)),
        }
    }
    // A jump that stands for one exit stands for all that follow it.
    let kept = chosen.into_iter().filter(|(id, _)| !covered[*id]).map(|(_, exit)| exit);
    let mut exits = kept.collect::<Result<Vec<_>, _>>()?;
    exits.sort_by_key(|exit| exit.site.address);
    exits.dedup_by_key(|exit| exit.site.address);
    Ok(exits)
}

fn leaves(graph: &Graph, id: BlockId) -> bool {
    matches!(graph.blocks[id].ending, Ending::Return | Ending::TailCall | Ending::ConditionalTailCall)
}

fn frame_at(graph: &Graph, instruction: &Instruction) -> Option<Frame> {
    graph.binary.unwind_entry(instruction.address)?.frame(instruction.address)
}

fn writes_result(graph: &Graph, instruction: &Instruction) -> bool {
    let result = Abi::of(graph.binary.arch()).result;
    instruction.effects(graph.binary).iter().any(|effect| effect.written() == Some(result))
}

/// The site on the instruction that leaves or, if the kernel refuses that (`notrack jmp`, `retaa`), on the one before.
fn in_place(graph: &Graph, id: BlockId, needs: ExitNeeds, has_switch: bool) -> Result<Exit, SiteError> {
    let (last, ending) = (graph.last(id), graph.blocks[id].ending);
    if ending == Ending::ConditionalTailCall {
        return Err(SiteError::ConditionalExit(last.address));
    }
    let result = ending == Ending::Return;
    let before = || {
        let instruction = graph.instructions(id).iter().nth_back(1).filter(|_| !has_switch)?;
        let site = Site::on(graph.binary, instruction, frame_at(graph, instruction)?)?;
        Some(Exit { site, result: result && needs.result && !writes_result(graph, instruction) })
    };
    let site = Site::on(graph.binary, last, Frame::ENTRY);
    site.map(|site| Exit { site, result }).or_else(before).ok_or(SiteError::Refused(last.address))
}

/// The nearest emulated jump that can stand for the exit in block `exit`, and the blocks that run after it.
fn moved_back(graph: &Graph, exit: BlockId, needs: ExitNeeds) -> Option<(BlockId, Exit, Vec<BlockId>)> {
    // A jump that dominates the exit is on every path to it, so one path back is enough.
    let path = std::iter::successors(Some(exit), |id| graph.blocks[*id].predecessors.first().copied());
    path.take(MAX_TAIL_BLOCKS).find_map(|id| {
        let jump = graph.last(id);
        if !matches!(jump.flow, Flow::Jump(_) | Flow::Branch(_)) || jump.trap != Trap::Emulated {
            return None;
        }
        let tail = tail(graph, id).filter(|tail| id == exit || tail.contains(&exit))?;
        // The entry probe may be on this jump, and a span should end after it starts.
        let is_first =
            id == graph.entry && graph.instructions(id).iter().filter(|it| it.trap == Trap::Emulated).count() == 1;
        if is_first && !leaves(graph, id) {
            return None;
        }
        let returns = |id: &BlockId| graph.blocks[*id].ending == Ending::Return;
        let result = needs.result && tail.iter().any(returns);
        let is_final = |id: &BlockId| {
            (returns(id) || !leaves(graph, *id)) && !graph.instructions(*id).iter().any(|it| writes_result(graph, it))
        };
        if result && (leaves(graph, id) || !tail.iter().all(is_final)) {
            return None;
        }
        Some((id, Exit { site: Site::on(graph.binary, jump, frame_at(graph, jump)?)?, result }, tail))
    })
}

/// The blocks that can run after block `from`, if they do no real work, always leave, and have no other way in.
fn tail(graph: &Graph, from: BlockId) -> Option<Vec<BlockId>> {
    let mut tail = Vec::new();
    // A block is taken once all its predecessors are. One on a loop, or with another way in, is left waiting.
    let mut waiting: Vec<BlockId> = Vec::new();
    let (mut newest, mut length) = (from, 0);
    loop {
        for &next in &graph.blocks[newest].successors {
            if !waiting.contains(&next) && !is_stack_check_failure(graph, next) {
                waiting.push(next);
            }
        }
        let is_ready = |id: &BlockId| graph.blocks[*id].predecessors.iter().all(|it| *it == from || tail.contains(it));
        let Some(ready) = waiting.iter().position(is_ready) else { return waiting.is_empty().then_some(tail) };
        newest = waiting.swap_remove(ready);
        length += graph.instructions(newest).len();
        let fits = length <= MAX_TAIL_INSTRUCTIONS && tail.len() < MAX_TAIL_BLOCKS;
        if !fits || newest == from || newest == graph.entry || !is_light(graph, newest) {
            return None;
        }
        tail.push(newest);
    }
}

fn is_light(graph: &Graph, id: BlockId) -> bool {
    let goes_on = leaves(graph, id) || !graph.blocks[id].successors.is_empty();
    goes_on
        && !matches!(graph.last(id).flow, Flow::Call(_))
        && graph.instructions(id).iter().all(|instruction| instruction.trap != Trap::Barrier)
}

/// The one way not to return that an exit site may ignore, since it ends the process.
fn is_stack_check_failure(graph: &Graph, id: BlockId) -> bool {
    matches!(graph.last(id).flow, Flow::Call(callee) if callee.name(graph.binary).is_some_and(|name| name == "__stack_chk_fail"))
}
