//! Text that any part of the program reads or writes: quantities, tables, escapes and lenient JSON.

mod escape;
pub mod json;
mod table;
pub mod units;

pub use escape::{is_unsafe_to_show, message, one_line, printable, shell_word};
pub use table::table;

/// The first few, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const MAX_NAMED: usize = 12;
    let named: Vec<_> = names.iter().take(MAX_NAMED).map(AsRef::as_ref).collect();
    match names.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// As `rank 3 (stage 1)`.
pub fn with_aside(text: String, aside: Option<&str>) -> String {
    match aside {
        Some(aside) => format!("{text} ({aside})"),
        None => text,
    }
}
