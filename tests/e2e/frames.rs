//! Jobs whose own script only calls a framework, here Hugging Face's Trainer.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::assets::frameworks;
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::planted::{self, is_named};
use tracer_tests::report::analyze;
use tracer_tests::tracer::{Capture, attach, json, pid_list, tracer};

use crate::verdicts::eventually;

/// As `transformers/trainer.py:3021`, for the only line of an installed module's function that has this text.
fn installed_line(module: &str, function: &str, text: &str) -> Result<String> {
    let ask = format!(
        "import inspect, {module} as it; source, first = inspect.getsourcelines(it.{function}); \
         print(*[first + n for n, line in enumerate(source) if {text:?} in line])"
    );
    let number: u32 = Command::new(frameworks()?.join("bin/python")).args(["-c", &ask]).read()?.trim().parse()?;
    let (package, _) = module.split_once('.').unwrap();
    Ok(format!("{package}/{}.py:{number}", module.rsplit('.').next().unwrap()))
}

/// Rank 1 runs the line, and then both train.
fn stuck_in(line: &str) -> Result<(Job, Value)> {
    let mut job = Launch::trainer(2)?.start()?;
    job.send(1, &line.replace("FIFO", &job.fifo()?.to_string_lossy()))?;
    job.send_all("train()")?;
    let finding = eventually(&job, &[])?;
    assert_eq!(finding["culprits"][0]["rank"], 1, "{finding:#}");
    Ok((job, finding["culprits"][0].clone()))
}

#[test]
fn a_rank_that_is_stuck_saving_has_the_frameworks_line_and_a_stack_of_its_own() -> Result<()> {
    let mut job = Launch::trainer(2)?.start()?;
    // Only rank 0 writes the checkpoint, and it blocks in opening this file.
    let checkpoint = job.dir().join("checkpoint-2");
    fs::create_dir(&checkpoint)?;
    fs::hard_link(job.fifo()?, checkpoint.join("trainer_state.json"))?;
    job.send_all("train(save_strategy='steps', save_steps=2)")?;
    let culprit = &eventually(&job, &[])?["culprits"][0];
    assert_eq!([&culprit["rank"], &culprit["activity"]], [&json!(0), &json!("saving")], "{culprit:#}");
    let place = culprit["where"].as_str().unwrap();
    let line = installed_line("transformers.trainer_callback", "TrainerState.save_to_json", "open(")?;
    assert!(is_named(place, &line) && is_named(place, &planted::line("trainer.py", "trains")), "{place}");

    let report = json(&mut tracer(["snapshot", "--pid", &pid_list(&job.pids())]))?;
    let groups = report["stacks"].as_array().unwrap().iter().map(|group| &group["ranks"]);
    assert_eq!(groups.filter(|ranks| **ranks != json!([])).collect::<Vec<_>>(), [&json!([0]), &json!([1])]);
    Ok(())
}

#[test]
fn a_rank_at_a_debuggers_prompt_is_said_to_be_there() -> Result<()> {
    let (_job, culprit) = stuck_in("Plant.fault = debug")?;
    assert_eq!(culprit["activity"], "debugging", "{culprit:#}");
    assert!(culprit["where"].as_str().unwrap().contains("in a debugger, trainer.py:"), "{culprit:#}");
    Ok(())
}

#[test]
fn a_rank_that_is_stuck_in_the_compiler_is_said_to_be_compiling() -> Result<()> {
    let (_job, culprit) = stuck_in("Plant.fault = lambda: compile_with(lambda graph, inputs: open('FIFO'))")?;
    assert_eq!(culprit["activity"], "compiling", "{culprit:#}");
    Ok(())
}

#[test]
fn a_rank_that_is_stuck_in_an_evaluation_is_said_to_be_evaluating() -> Result<()> {
    let mut job = Launch::trainer(2)?.start()?;
    job.send(1, "Plant.is_evaluation_stuck = True")?;
    job.send_all("train(eval_strategy='steps', eval_steps=2)")?;
    let culprit = &eventually(&job, &[])?["culprits"][0];
    assert_eq!([&culprit["rank"], &culprit["activity"]], [&json!(1), &json!("evaluating")], "{culprit:#}");
    Ok(())
}

/// The package is a plug-in of the framework's, so no frame of the user's is near its slow line.
#[test]
fn a_slow_line_of_an_installed_package_is_named_with_the_line_that_led_there() -> Result<()> {
    let mut job = Launch::trainer(2)?.start()?;
    let package = job.dir().join("site-packages/uploads");
    fs::create_dir_all(&package)?;
    let source = "import time, transformers\n\
                  class Upload(transformers.TrainerCallback):\n  \
                      def on_step_end(self, args, state, control, **rest):\n    \
                          time.sleep(0.08 * args.process_index)\n";
    fs::write(package.join("hook.py"), source)?;
    let folder = job.dir().join("site-packages");
    job.run(&format!(
        "import sys; sys.path.append({folder:?}); import uploads.hook; callbacks.append(uploads.hook.Upload())"
    ))?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("train(50)")?;
    capture.stop()?;
    let report = analyze(&capture.path("trace.trec"))?;
    let own = planted::line("trainer.py", "trains");
    let expected = format!("Upload.on_step_end (uploads/hook.py:4), from train ({own})");
    assert_eq!(report["findings"][0]["culprits"][0]["where"], expected, "{:#}", report["findings"]);
    Ok(())
}
