//! Keeps text from a job or an input on its line, and away from the terminal's controls.

/// Whether it could drive a terminal, break a line, or change the order in which text is shown.
pub fn is_unsafe_to_show(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// For any text that may hold a name from the job or from an input.
pub fn one_line(text: &str) -> String {
    let shown =
        |letter: char| if is_unsafe_to_show(letter) { letter.escape_default().to_string() } else { letter.into() };
    text.chars().map(shown).collect()
}

/// For text whose line breaks are its own.
pub fn printable(text: &str) -> String {
    text.split('\n').map(one_line).collect::<Vec<_>>().join("\n")
}

/// For an error or a note, whose own further lines are all indented.
pub fn message(text: &str) -> String {
    text.split("\n  ").map(one_line).collect::<Vec<_>>().join("\n  ")
}

/// Quoted where a shell needs that.
pub fn shell_word(text: &str) -> String {
    shell_words::quote(text).into_owned()
}
