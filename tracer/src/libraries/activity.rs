//! What a Python stack is busy with. Frameworks agree on the verbs in their functions' names far more than on anything else.

use crate::timeline::python::{Activity, Layer, PythonFrame};

type Sign = fn(&PythonFrame) -> bool;

/// The first that any frame shows holds: a compiler saves to its cache, and an evaluation may end by saving.
const SIGNS: [(Activity, Sign); 5] = [
    (Activity::Debugging, debugs),
    (Activity::Compiling, compiles),
    (Activity::Saving, saves),
    (Activity::Loading, loads),
    (Activity::Evaluating, evaluates),
];

/// The parts of compilers that are on a stack only while they compile, and not while their output runs.
const COMPILERS: [&str; 7] = [
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/async_compile.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/",
    "triton/runtime/build.py",
    "jax/_src/compiler.py",
];

/// What is saved or loaded, as a word of a function's name.
const STATES: [&str; 7] = ["checkpoint", "ckpt", "pretrained", "model", "weights", "state", "snapshot"];

pub fn of(stack: &[PythonFrame]) -> Option<Activity> {
    SIGNS.into_iter().find(|(_, shows)| stack.iter().any(shows)).map(|(activity, _)| activity)
}

/// A debugger that runs the whole program is on its stack all along. This is where one holds it.
fn debugs(frame: &PythonFrame) -> bool {
    let is_prompt = frame.is_pythons() && frame.file.ends_with("/pdb.py") && frame.bare_function() == "interaction";
    is_prompt || frame.file.ends_with("/pydevd.py") && frame.bare_function().ends_with("wait_suspend")
}

fn compiles(frame: &PythonFrame) -> bool {
    frame.installed_path().is_some_and(|path| COMPILERS.iter().any(|start| path.starts_with(start)))
}

fn saves(frame: &PythonFrame) -> bool {
    moves_state(frame, "save")
}

fn loads(frame: &PythonFrame) -> bool {
    moves_state(frame, "load") || frame.layer() == Layer::Framework && frame.bare_function() == "from_pretrained"
}

/// As `_save_checkpoint`, or PyTorch's plain `save`.
fn moves_state(frame: &PythonFrame, verb: &str) -> bool {
    let words = words(frame);
    let is_pytorchs = frame.installed_path().is_some_and(|path| {
        path == "torch/serialization.py" || path.starts_with("torch/distributed/checkpoint/state_dict_")
    });
    match &words[..] {
        // A data loader may load each sample so.
        [only] => *only == verb && is_pytorchs && (verb == "save" || !frame.file.ends_with("/serialization.py")),
        [first, rest @ ..] => *first == verb && !frame.is_pythons() && rest.iter().any(|word| STATES.contains(word)),
        [] => false,
    }
}

/// Arguments are validated and expressions evaluated too, so the verb must stand alone or beside a part of a loop.
fn evaluates(frame: &PythonFrame) -> bool {
    let is_named = matches!(
        words(frame)[..],
        ["evaluate"]
            | ["run", "evaluate" | "evaluation" | "validation" | "eval"]
            | ["evaluation" | "validation" | "eval", "step" | "loop" | "batch" | "epoch"]
    );
    frame.layer() != Layer::Base && (is_named || frame.file.ends_with("/evaluation_loop.py"))
}

fn words(frame: &PythonFrame) -> Vec<&str> {
    frame.bare_function().split('_').filter(|word| !word.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_frames(frames: &[(&str, &str)]) -> Option<Activity> {
        let frame = |&(function, path): &(&str, &str)| PythonFrame {
            function: function.into(),
            file: format!("/venv/lib/python3.12/site-packages/{path}"),
            line: 1,
        };
        of(&frames.iter().map(frame).collect::<Vec<_>>())
    }

    #[test]
    fn names_that_only_look_like_an_activity_are_none() {
        let usual = [
            ("Trainer._maybe_log_save_evaluate", "transformers/trainer.py"),
            ("FunctionCtx.save_for_backward", "torch/autograd/function.py"),
            ("_TorchDynamoContext.__call__.<locals>.compile_wrapper", "torch/_dynamo/eval_frame.py"),
            ("ShapeEnv.evaluate_expr", "torch/fx/experimental/symbolic_shapes.py"),
            ("BaseModel.model_validate", "pydantic/main.py"),
            ("load", "torch/serialization.py"),
            ("Pickler.save", "dill/_dill.py"),
        ];
        assert_eq!(of_frames(&usual), None);
    }

    #[test]
    fn what_is_done_within_another_activity_does_not_hide_the_one_that_matters() {
        let evaluation = ("Trainer.evaluation_loop", "transformers/trainer.py");
        let saving = ("save_model", "some/cache.py");
        assert_eq!(of_frames(&[evaluation]), Some(Activity::Evaluating));
        assert_eq!(of_frames(&[saving, evaluation]), Some(Activity::Saving));
        assert_eq!(of_frames(&[saving, ("_compile", "torch/_dynamo/convert_frame.py")]), Some(Activity::Compiling));
    }
}
