//! The engine, on plain functions. These need nothing but a compiler, so they also run under other kernels.

use std::path::Path;

use anyhow::Result;
use tracer_tests::job::{Job, Launch, plugged};
use tracer_tests::process::{Signal, wait_for};
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, attach, backends, export, json, tracer};

/// `tracer attach` on these functions alone, with no budget.
pub fn functions(pids: &[u32], globs: &[&str]) -> std::process::Command {
    let mut command = attach(pids);
    command.args(["--max-overhead=100%", "--probes=none"]).args(globs.iter().map(|glob| format!("--function={glob}")));
    command
}

pub fn is_probed(pid: u32, file: &Path, options: &[&str]) -> Result<bool> {
    tracer_tests::tracer::is_probed(pid, file, options)?()
}

pub fn wait_until_probed(pids: &[u32], file: &Path, options: &[&str]) -> Result<()> {
    for &pid in pids {
        wait_for("the probes", || Ok(is_probed(pid, file, options)?.then_some(())))?;
    }
    // They are turned on a moment after they are placed.
    std::thread::sleep(std::time::Duration::from_millis(500));
    Ok(())
}

pub fn sum(job: &mut Job) -> Result<String> {
    job.run("print")?;
    Ok(job.processes[0].stdout().lines().last().unwrap().into())
}

#[test]
fn every_thread_is_seen_also_those_started_later() -> Result<()> {
    let mut job = Launch::functions(2)?.start()?;
    for backend in backends() {
        let mut capture = Capture::start(functions(&job.pids()[..1], &["leaf_*"]).env("TRACER_ATTACH", backend))?;
        job.run("call form=endbr; call form=sub; threads n=3 times=1")?;
        let trace = capture.stop()?;
        let spans = trace.spans(|span| span.cat == "function");
        assert_eq!(
            spans.iter().map(|span| &span.name).collect::<Vec<_>>(),
            ["leaf_endbr", "leaf_sub", "leaf_push", "leaf_push", "leaf_push"]
        );
        // The other process maps the same file.
        assert!(spans.iter().all(|span| span.pid == job.pids()[0] && span.args.is_empty()), "{spans:?}");
        assert_eq!(spans.iter().map(|span| span.tid.as_u64()).collect::<std::collections::BTreeSet<_>>().len(), 4);
    }
    Ok(())
}

#[test]
fn emitted_equals_delivered_plus_lost() -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    for backend in backends() {
        let mut capture = Capture::start(
            functions(&job.pids(), &["leaf_endbr"]).arg("--buffer-size=4KiB").env("TRACER_ATTACH", backend),
        )?;
        capture.process.signal(Signal::STOP)?;
        job.run("repeat times=1000; call form=endbr")?;
        capture.process.signal(Signal::CONT)?;
        job.run("repeat times=4000; call form=endbr")?;
        let Trace { tracer: evidence, .. } = capture.stop()?;
        assert_eq!(evidence.events + evidence.lost, 2 * 5000);
        assert!(evidence.lost > 0 && evidence.warnings.iter().any(|warning| warning.contains("lost")));
        assert_eq!(evidence.gaps.iter().map(|gap| gap["lost"].as_u64().unwrap()).sum::<u64>(), evidence.lost);
    }
    Ok(())
}

#[test]
fn exceptions_and_stack_switches_pass_through_probed_frames() -> Result<()> {
    let (mut job, line) = (Launch::functions(1)?.start()?, "repeat times=5; throw; swap");
    let mut plain = Launch::functions(1)?.start()?;
    let mut capture =
        Capture::start(&mut functions(&job.pids(), &["thrower", "passer", "catcher", "switcher", "leaf_push"]))?;
    job.run(line)?;
    plain.run(line)?;
    let trace = capture.stop()?;
    assert_eq!(sum(&mut job)?, sum(&mut plain)?);
    for (name, is_unwound) in [("thrower", true), ("passer", true), ("catcher", false), ("switcher", false)] {
        let spans = trace.named(name);
        assert!(spans.len() == 5 && spans.iter().all(|span| (span.arg("unwound") == true) == is_unwound), "{spans:?}");
    }
    Ok(())
}

#[test]
fn a_target_under_a_killing_seccomp_filter_lives_and_has_its_results() -> Result<()> {
    for return_probes in ["1", "0"] {
        let mut job = Launch::functions(1)?.start()?;
        job.run(&format!("load path={}; seccomp", plugged().build()?.display()))?;
        let mut capture = Capture::start(attach(&job.pids()).env("TRACER_RETURN_PROBES", return_probes))?;
        job.run("plug; plug")?;
        let trace = capture.stop()?;
        let calls = trace.named("aclrtSetDevice");
        assert!(
            calls.len() == 2 && calls.iter().all(|call| call.arg("result") == 0 && call.arg("device") == 1),
            "{calls:?}"
        );
    }
    Ok(())
}

#[test]
fn a_library_is_followed_through_dlopen_and_dlclose_and_the_capture_ends_with_its_target() -> Result<()> {
    let (mut job, library) = (Launch::functions(1)?.start()?, plugged().build()?);
    let mut capture = Capture::start(&mut functions(&job.pids(), &["plugged", "leaf_push"]))?;
    let load = format!("load path={}", library.display());
    job.run(&load)?;
    wait_until_probed(&job.pids(), &library, &["--probes=none", "--function=plugged"])?;
    job.run(&format!("plug; unload; call; {load}"))?;
    // The probes have stayed, unless the library was seen to be gone.
    std::thread::sleep(std::time::Duration::from_millis(500));
    wait_until_probed(&job.pids(), &library, &["--probes=none", "--function=plugged"])?;
    job.run("plug")?;
    job.finish()?;
    capture.wait()?;
    let trace = Trace::read(capture.path("trace.json"))?;
    assert_eq!((trace.named("plugged").len(), trace.named("leaf_push").len()), (2, 1));
    assert_eq!(trace.tracer.gaps[0]["cause"], "library_loaded");
    Ok(())
}

#[test]
fn a_library_that_is_rewritten_in_place_and_loaded_again_is_traced() -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    let path = job.dir().join("libplugged.so");
    let releases = [plugged().build()?, plugged().args(["-O0", "-DSHIFTED"]).build()?];
    let options = ["--probes=none", "--function=plugged"];
    std::fs::copy(&releases[0], &path)?;
    job.run(&format!("load path={}", path.display()))?;
    // The sampler's perf events would pass for probes.
    let mut capture = Capture::start(functions(&job.pids(), &["plugged"]).arg("--no-stack-samples"))?;
    for round in 1..=3 {
        job.run("plug; unload")?;
        wait_for("the old probes to go", || Ok((!capture.has_probes()?).then_some(())))?;
        std::fs::copy(&releases[round % 2], &path)?;
        job.run(&format!("load path={}", path.display()))?;
        wait_until_probed(&job.pids(), &path, &options)?;
    }
    job.run("plug")?;
    let trace = capture.stop()?;
    assert_eq!(trace.named("plugged").len(), 4);
    assert_eq!(trace.tracer.gaps.iter().filter(|gap| gap["cause"] == "library_loaded").count(), 3);
    assert_eq!(sum(&mut job)?, "sum 20");
    Ok(())
}

#[test]
fn a_library_that_is_rewritten_between_two_looks_at_the_maps_is_traced() -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    let path = job.dir().join("libplugged.so");
    let load = format!("load path={}", path.display());
    std::fs::copy(plugged().build()?, &path)?;
    job.run(&load)?;
    let mut capture = Capture::start(&mut functions(&job.pids(), &["plugged"]))?;
    capture.process.signal(Signal::STOP)?;
    job.run("unload")?;
    std::fs::copy(plugged().build()?, &path)?;
    job.run(&load)?;
    capture.process.signal(Signal::CONT)?;
    let (recording, output) = (capture.path("trace.trec"), capture.path("out.json"));
    wait_for("the new probes", || Ok(export(&[&recording], &output).ok().filter(|it| !it.tracer.gaps.is_empty())))?;
    job.run("plug")?;
    assert_eq!(capture.stop()?.named("plugged").len(), 1);
    Ok(())
}

#[test]
fn four_ranks_that_share_a_library_give_exactly_their_own_events() -> Result<()> {
    let mut job = Launch::functions(4)?.start()?;
    job.run(&format!("load path={}", plugged().build()?.display()))?;
    for backend in backends() {
        let mut capture = Capture::start(attach(&job.pids()).env("TRACER_ATTACH", backend))?;
        job.run_each(|rank| format!("repeat times={}; plug", rank + 1))?;
        let trace = capture.stop()?;
        let calls = |pid: u32| trace.spans(|span| span.name == "aclrtSetDevice" && span.pid == pid).len();
        assert_eq!(job.pids().into_iter().map(calls).collect::<Vec<_>>(), [1, 2, 3, 4]);
        // An entry and a return for each.
        assert_eq!(trace.tracer.events, 2 * 10);
    }
    Ok(())
}

#[test]
fn a_forked_child_is_traced_with_tree_and_is_freed_of_the_probes_without() -> Result<()> {
    let program = tracer_tests::job::functions().build()?;
    let options = ["--probes=none", "--function=leaf_push"];
    for (backend, tree) in backends().into_iter().flat_map(|backend| [(backend, false), (backend, true)]) {
        let mut job = Launch::functions(1)?.start()?;
        let mut capture = Capture::start(
            functions(&job.pids(), &["leaf_push"]).args(tree.then_some("--tree")).env("TRACER_ATTACH", backend),
        )?;
        job.run("fork")?;
        let child: u32 = job.processes[0].wait_for_line("child ")?[6..].parse()?;
        match tree {
            true => wait_until_probed(&[child], &program, &options)?,
            false => wait_for("the child to be clean", || Ok((!is_probed(child, &program, &options)?).then_some(())))?,
        }
        job.run("sleep ms=300; call")?;
        let trace = capture.stop()?;
        assert_eq!(trace.spans(|span| span.name == "leaf_push" && span.pid == job.pids()[0]).len(), 1);
        assert_eq!(trace.named("leaf_push").iter().any(|span| span.pid == child), tree);
        assert_eq!(trace.tracer.gaps.iter().any(|gap| gap["cause"] == "process_started"), tree);
        let names = trace.events.iter().filter(|event| event.name == "process_name" && event.pid == child);
        assert!(names.into_iter().all(|event| !event.arg("name").as_str().unwrap().starts_with("rank 0 (")));
    }
    Ok(())
}

#[test]
fn a_killed_tracer_leaves_a_clean_target_and_a_recording_that_exports() -> Result<()> {
    let (mut job, program) = (Launch::functions(1)?.start()?, tracer_tests::job::functions().build()?);
    let mut capture = Capture::start(&mut functions(&job.pids(), &["leaf_push"]))?;
    job.run("repeat times=100; call")?;
    let (recording, output) = (capture.path("trace.trec"), capture.path("out.json"));
    wait_for("the calls to be stored", || {
        Ok(export(&[&recording], &output).ok().filter(|it| it.named("leaf_push").len() == 100))
    })?;
    let options = ["--probes=none", "--function=leaf_push"];
    assert!(is_probed(job.pids()[0], &program, &options)?);
    capture.process.signal(Signal::KILL)?;
    capture.process.wait()?;
    assert!(!is_probed(job.pids()[0], &program, &options)?);
    assert!(export(&[&recording], &output)?.tracer.warnings.iter().any(|warning| warning.contains("ends early")));
    Ok(())
}

#[test]
fn a_snapshot_has_the_system_call_and_the_native_stack() -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    let fifo = job.dir().join("fifo");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU)?;
    job.send(0, &format!("open path={}", fifo.display()))?;
    let report = json(&mut tracer(["snapshot", "--pid", &job.pids()[0].to_string()]))?;
    let thread = &report["processes"][0]["threads"][0];
    assert_eq!((&thread["syscall"]["name"], &thread["syscall"]["target"]), (&"openat".into(), &fifo.to_str().into()));
    assert!(thread["native"].as_array().unwrap().iter().any(|frame| frame["function"] == "main"), "{thread}");
    Ok(())
}
