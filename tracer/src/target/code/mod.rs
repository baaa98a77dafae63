//! Machine code of x86-64 and arm64, whatever the host: instructions, control flow and data flow.

mod aarch64;
mod body;
mod callee;
mod evaluate;
mod graph;
mod instruction;
mod state;
mod value;
mod x86_64;

pub use body::CodeError;
pub use evaluate::{Given, actions, actions_given, actions_of, first_actions};
pub use graph::{BlockId, Ending, Graph, Reach};
pub use instruction::{Abi, Callee, Effect, Flow, Instruction, Trap, sweep};
pub use state::{Action, State};
pub use value::Value;
