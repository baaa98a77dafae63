//! The lines of the workloads that a verdict must name, which are marked by a comment.

use std::fs;

use crate::repository;

/// As `planted.py:21`.
pub fn line(file: &str, comment: &str) -> String {
    let source =
        fs::read_to_string(repository().join("tests/workloads").join(file)).expect("the workload should be there");
    let index = source.lines().position(|line| line.ends_with(&format!("# {comment}")));
    format!("{file}:{}", index.expect("the workload should have the comment") + 1)
}

/// Whether the text has these words, and not only as the start of a longer number.
pub fn is_named(text: &str, words: &str) -> bool {
    text.split(words).skip(1).any(|after| !after.starts_with(|letter: char| letter.is_ascii_digit()))
}
