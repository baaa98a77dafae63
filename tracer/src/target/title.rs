//! The title that a process has written over its arguments, as `ray::Trainer` or `VLLM::Worker_TP0`.

use std::sync::Arc;

use super::deadline;
use super::process::Process;

const MAX_CHARS: usize = 64;

/// It waits for the process, up to a deadline.
pub fn read(process: &Arc<Process>) -> Option<String> {
    let stat = process.stat("stat")?;
    let room = stat.arg_end?.checked_sub(stat.arg_start?)?;
    title(&deadline::under_lock(process, |process| process.read("cmdline")).ok()?.ok()?, room as usize)
}

/// Arguments fill their room exactly. A title is one text, which falls short of it or runs over.
fn title(command_line: &[u8], room: usize) -> Option<String> {
    let mut texts = command_line.split(|&byte| byte == 0);
    let text = texts.next().filter(|text| text.len() + 1 != room)?;
    if texts.any(|other| !other.is_empty()) {
        return None;
    }
    let text = String::from_utf8_lossy(text);
    // A title may go on with the arguments that it has replaced, and those may hold secrets.
    let is_argument = |word: &str| word.starts_with('-') || word.contains(['=', '/']);
    let words: Vec<_> = text.split_whitespace().take_while(|word| !is_argument(word)).collect();
    let title: String = without_method(&words.join(" ")).chars().take(MAX_CHARS).collect();
    (!title.is_empty()).then_some(title)
}

/// `ray::Trainer.step` says what the process does at this moment, and `ray::Trainer` what it is.
fn without_method(title: &str) -> &str {
    let Some(class) = title.find("::") else { return title };
    title[class..].find('.').map_or(title, |dot| &title[..class + dot])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn padded(text: &str) -> Option<String> {
        title(format!("{text}\0\0\0").as_bytes(), text.len() + 3)
    }

    #[test]
    fn arguments_are_no_title() {
        for line in ["./train\0", "python\0train.py\0", "python train.py hunter2\0"] {
            assert_eq!(title(line.as_bytes(), line.len()), None, "{line}");
        }
    }

    #[test]
    fn a_title_is_kept_without_its_method_and_its_arguments() {
        assert_eq!(title(b"VLLM::Worker_TP0\0", 7).unwrap(), "VLLM::Worker_TP0");
        assert_eq!(padded("ray::Trainer.step()").unwrap(), "ray::Trainer");
        assert_eq!(padded("train.py worker 3 --token hunter2").unwrap(), "train.py worker 3");
        assert_eq!(padded("/opt/bin/python key=hunter2"), None);
    }
}
