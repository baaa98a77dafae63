//! A thread's stack as lines of text, innermost first: whole, or with all but the frames that tell folded.

use crate::timeline::python::{self, Layer, PythonFrame};
use crate::timeline::snapshot::{NativeFrame, ThreadLook};

/// Of a folded stack.
const MAX_LINES: usize = 16;
const MAX_FRAMEWORK_LINES: usize = 2;
const MAX_PACKAGES: usize = 4;

pub fn all(thread: &ThreadLook) -> Vec<String> {
    let mut lines = native(thread);
    lines.extend(thread.python.iter().map(show_python));
    lines
}

pub fn folded(thread: &ThreadLook) -> Vec<String> {
    let mut lines = Vec::new();
    if thread.python.is_empty() {
        lines = native(thread);
    }
    // Inside the user's innermost line, a framework is what there is to read.
    let own = python::own_frame(&thread.python).unwrap_or(thread.python.len());
    let inner = thread.python[..own].iter().enumerate().filter(|(_, frame)| frame.layer() == Layer::Framework);
    let telling: Vec<_> = inner.map(|(index, _)| index).take(MAX_FRAMEWORK_LINES).collect();
    let has_only_base = own == thread.python.len() && telling.is_empty();
    let is_shown =
        |&(index, frame): &(usize, &PythonFrame)| has_only_base || frame.is_own() || telling.contains(&index);
    let frames: Vec<_> = thread.python.iter().enumerate().collect();
    for run in frames.chunk_by(|inner, outer| !is_shown(inner) && !is_shown(outer)) {
        match run {
            [only] if is_shown(only) => lines.push(show_python(only.1)),
            _ => lines.push(show_run(&thread.python[run[0].0..][..run.len()])),
        }
    }
    // The outermost frame is the user's script, however deep the stack is.
    if lines.len() > MAX_LINES {
        let cut = MAX_LINES - 2..lines.len() - 1;
        let note = format!("… {} more", cut.len());
        lines.splice(cut, [note]);
    }
    lines
}

fn native(thread: &ThreadLook) -> Vec<String> {
    // The interpreter's own frames say less than the Python ones that they run.
    let is_interpreter =
        |frame: &NativeFrame| ["python", "libpython"].iter().any(|name| frame.module.starts_with(name));
    let mut lines = Vec::new();
    for frame in thread.native.iter().take_while(|frame| thread.python.is_empty() || !is_interpreter(frame)) {
        match &frame.function {
            Some(function) if function.starts_with("std::_") || function.starts_with("void std::_") => {}
            Some(function) => lines.push(format!("{function} ({})", frame.module)),
            None => lines.push(format!("{}+{:#x}", frame.module, frame.address)),
        }
    }
    if thread.native_partial && thread.python.is_empty() {
        lines.push("(the rest could not be unwound)".into());
    }
    lines
}

fn show_python(frame: &PythonFrame) -> String {
    format!("{} ({}:{})", frame.function, frame.file, frame.line)
}

/// As `… 12 frames of torch, transformers, from Trainer.train`.
fn show_run(run: &[PythonFrame]) -> String {
    let mut packages = Vec::new();
    for package in run.iter().rev().map(|frame| frame.package().unwrap_or("Python")) {
        if !packages.contains(&package) && packages.len() < MAX_PACKAGES {
            packages.push(package);
        }
    }
    let noun = if run.len() == 1 { "frame" } else { "frames" };
    format!("… {} {noun} of {}, from {}", run.len(), packages.join(", "), run[run.len() - 1].function)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deep_framework_is_one_line_between_the_users_frames() {
        let frame = |function: &str, file: &str| PythonFrame { function: function.into(), file: file.into(), line: 7 };
        let mut python = vec![frame("wait", "/usr/lib/python3.12/threading.py"), frame("on_step_end", "/job/train.py")];
        python.extend(vec![frame("call", "/venv/lib/python3.12/site-packages/torch/nn/module.py"); 40]);
        python.push(frame("train", "/venv/lib/python3.12/site-packages/transformers/trainer.py"));
        python.push(frame("<module>", "/job/train.py"));
        let expected = [
            "… 1 frame of Python, from wait",
            "on_step_end (/job/train.py:7)",
            "… 41 frames of transformers, torch, from train",
            "<module> (/job/train.py:7)",
        ];
        assert_eq!(folded(&ThreadLook { python, ..ThreadLook::default() }), expected);
    }
}
