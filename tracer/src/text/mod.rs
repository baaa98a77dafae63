//! Text that any part of the program reads or writes: quantities, tables, escapes and lenient JSON.

mod escape;
pub mod json;
mod table;
pub mod units;

pub use escape::{is_unsafe_to_show, message, one_line, printable, shell_word};
pub use table::table;
