//! Runs a function on symbolic arguments, along every path at once.

use std::collections::{BTreeSet, VecDeque};

use super::{
    graph::{BlockId, Ending, Graph},
    instruction::{Abi, Callee, Flow},
    state::{Action, State},
    value::Value,
};
use crate::target::binary::{Binary, Function};

/// A state is kept for each block, so their number bounds the memory.
const MAX_BLOCKS: usize = 20_000;
const MAX_STEPS: usize = 2_000_000;

/// Everything that `function` may do, in address order. Nothing if it cannot be analysed.
pub fn actions(binary: &Binary, function: &Function) -> Vec<Action> {
    actions_from(binary, function, State::at_entry(Abi::of(binary.arch())))
}

/// The [`actions`] of a call with this number as its first argument.
pub fn actions_given(binary: &Binary, function: &Function, first: u64) -> Vec<Action> {
    let abi = Abi::of(binary.arch());
    let mut state = State::at_entry(abi);
    state.set(abi.arguments[0], Value::constant(first));
    actions_from(binary, function, state)
}

/// What is taken to be known of a call's arguments, each by its index.
#[derive(Clone, Copy, Default)]
pub struct Given<'a> {
    pub numbers: &'a [(u8, u64)],
    /// It points to a structure whose fields are all 0.
    pub zeroed: Option<u8>,
}

/// What `function` does on the shortest path to each edge of its graph.
///
/// [`actions`] keeps only what holds on all paths, and so loses a loop's index. This keeps it: a loop's body is seen
/// in its first turn, and its head in the second too.
pub fn first_actions(binary: &Binary, function: &Function, given: Given) -> Vec<Action> {
    let Some(graph) = Graph::new(binary, function).ok().filter(|graph| graph.blocks.len() <= MAX_BLOCKS) else {
        return Vec::new();
    };
    let abi = Abi::of(binary.arch());
    let mut entry = State::at_entry(abi);
    entry.zeroed = given.zeroed.map_or(Value::UNKNOWN, Value::argument);
    for &(index, number) in given.numbers {
        entry.set_argument(abi, index, Value::constant(number));
    }
    let mut untaken = successors(&graph);
    let mut pending = VecDeque::from([(graph.entry, entry)]);
    let mut actions = Vec::new();
    while let Some((id, state)) = pending.pop_front() {
        let after = run(&graph, id, state, &mut |action| actions.push(action));
        pending.extend(untaken[id].drain(..).map(|next| (next, after.clone())));
        if pending.len() > MAX_BLOCKS || actions.len() > MAX_STEPS {
            return Vec::new();
        }
    }
    actions
}

fn actions_from(binary: &Binary, function: &Function, entry: State) -> Vec<Action> {
    let Some(graph) = Graph::new(binary, function).ok().filter(|graph| graph.blocks.len() <= MAX_BLOCKS) else {
        return Vec::new();
    };
    let mut actions = Vec::new();
    for (id, state) in settle(&graph, entry).into_iter().enumerate() {
        if let Some(state) = state {
            run(&graph, id, *state, &mut |action| actions.push(action));
        }
    }
    actions
}

/// The [`actions`] of the function of this name, if the file has one.
pub fn actions_of(binary: &Binary, symbol: &str) -> Vec<Action> {
    binary.function(symbol).map_or_else(Vec::new, |function| actions(binary, &function))
}

/// The state at the start of each block that normal flow reaches.
fn settle(graph: &Graph, entry: State) -> Vec<Option<Box<State>>> {
    let successors = successors(graph);
    let mut states = vec![None; graph.blocks.len()];
    states[graph.entry] = Some(Box::new(entry));
    let (mut pending, mut steps) = (BTreeSet::from([graph.entry]), 0);
    while let Some(id) = pending.pop_first() {
        steps += graph.instructions(id).len() + successors[id].len();
        if steps > MAX_STEPS {
            return Vec::new();
        }
        let Some(state) = states[id].as_deref().cloned() else { continue };
        let after = run(graph, id, state, &mut |_| {});
        for &next in &successors[id] {
            let changed = match &mut states[next] {
                // With one way in, the newest state is the whole truth.
                Some(state) if graph.blocks[next].predecessors[..] != [id] || next == graph.entry => {
                    state.merge(&after)
                }
                state => {
                    *state = Some(Box::new(after.clone()));
                    true
                }
            };
            if changed {
                pending.insert(next);
            }
        }
    }
    states
}

/// The graph's edges, without those after calls that never return, and with a guess at the cases of each `switch`.
fn successors(graph: &Graph) -> Vec<Vec<BlockId>> {
    const MAX_CASES: usize = 256;
    let is_case =
        |id: &BlockId| graph.blocks[*id].predecessors.is_empty() && *id != graph.entry && !graph.last(*id).is_nop;
    let cases: Vec<_> = graph.ids().filter(is_case).take(MAX_CASES).collect();
    let of = |id| match graph.last(id).flow {
        Flow::Call(callee) if callee.name(graph.binary).is_some_and(|name| never_returns(&name)) => Vec::new(),
        _ if graph.blocks[id].ending == Ending::Switch => cases.clone(),
        _ => graph.blocks[id].successors.to_vec(),
    };
    graph.ids().map(of).collect()
}

fn never_returns(name: &str) -> bool {
    const NAMES: [&str; 8] = [
        "abort",
        "exit",
        "__assert_fail",
        "__stack_chk_fail",
        "__cxa_throw",
        "__cxa_rethrow",
        "_Unwind_Resume",
        "_ZSt9terminatev",
    ];
    NAMES.contains(&name) || (name.starts_with("_ZSt") && name.contains("__throw_"))
}

fn run(graph: &Graph, id: BlockId, mut state: State, observe: &mut impl FnMut(Action)) -> State {
    let instructions = graph.instructions(id);
    state.name_unknowns(instructions[0].address);
    for instruction in instructions {
        state.step(graph.binary, instruction, observe);
    }
    if matches!(graph.blocks[id].ending, Ending::TailCall | Ending::ConditionalTailCall) {
        let last = graph.last(id);
        let callee = match last.flow {
            Flow::Jump(target) | Flow::Branch(target) => Callee::Direct(target),
            _ => Callee::Indirect,
        };
        observe(state.call(Abi::of(graph.binary.arch()), last.address, callee));
    }
    state
}
