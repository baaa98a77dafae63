//! The training step, where the loop counts it in a local variable.

use py_spy::Frame;

use crate::timeline::python::PythonFrame;
use crate::timeline::snapshot::StepCounter;

/// The surest come first.
const NAMES: [&str; 5] = ["global_step", "train_step", "iteration", "iter_num", "step"];
/// Packages use this name for anything, and their training loops for the place in an epoch.
const ONLY_IN_OWN_CODE: &str = "step";

/// `frames` have the innermost first. Of several with one name the outermost counts, since a step has loops of its own.
pub fn counter(frames: &[Frame]) -> Option<StepCounter> {
    NAMES.into_iter().find_map(|name| frames.iter().rev().find_map(|frame| in_frame(frame, name)))
}

fn in_frame(frame: &Frame, name: &str) -> Option<StepCounter> {
    let place = PythonFrame { file: frame.filename.clone(), ..PythonFrame::default() };
    if name == ONLY_IN_OWN_CODE && !place.is_own() {
        return None;
    }
    let local = frame.locals.as_ref()?.iter().find(|local| local.name == name && !local.arg)?;
    let value = local.repr.as_ref()?.parse().ok()?;
    Some(StepCounter { value, variable: name.into(), function: super::shortened(frame.name.clone()) })
}
