//! Targets in other namespaces, and files that are not where their paths say.

use std::fs;
use std::process::Command;

use anyhow::Result;
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch, functions as program, plugged};
use tracer_tests::tracer::{Capture, backends, binary, expect_failure, json, tracer};

use crate::capture::functions;

fn assert_plug_is_seen(job: &mut Job) -> Result<()> {
    for backend in backends() {
        let mut capture = Capture::start(functions(&job.pids(), &["plugged"]).env("TRACER_ATTACH", backend))?;
        job.run("plug")?;
        let trace = capture.stop()?;
        assert_eq!((trace.named("plugged").len(), &trace.tracer.warnings[..]), (1, &[][..]));
    }
    Ok(())
}

#[test]
fn a_deleted_or_replaced_library_is_traced() -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    let path = job.dir().join("libplugged.so");
    fs::copy(plugged().build()?, &path)?;
    job.run(&format!("load path={}", path.display()))?;
    fs::remove_file(&path)?;
    assert_plug_is_seen(&mut job)?;
    fs::copy(plugged().arg("-O0").build()?, &path)?;
    assert_plug_is_seen(&mut job)
}

#[test]
fn a_library_in_an_overlay_is_traced_past_a_decoy_and_after_a_copy_up() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name| folder.path().join(name).display().to_string();
    ["lower", "scratch", "merged"].into_iter().try_for_each(|name| fs::create_dir(at(name)))?;
    fs::copy(plugged().build()?, at("lower/libplugged.so"))?;
    fs::copy(plugged().arg("-O0").build()?, at("merged/libplugged.so"))?;
    let (lower, scratch, merged) = (at("lower"), at("scratch"), at("merged"));
    let mount = format!(
        "mount -t tmpfs none {scratch} && mkdir {scratch}/u {scratch}/w && \
         mount -t overlay none -o lowerdir={lower},upperdir={scratch}/u,workdir={scratch}/w {merged} && exec $0"
    );
    let mut job = Launch::functions(1)?.under(["unshare", "--mount", "sh", "-c", &mount]).start()?;
    job.run(&format!("load path={merged}/libplugged.so"))?;
    assert_plug_is_seen(&mut job)?;
    Command::new("touch").arg(format!("/proc/{}/root{merged}/libplugged.so", job.pids()[0])).read()?;
    assert_plug_is_seen(&mut job)
}

#[test]
fn equal_inner_pids_are_kept_apart_from_outside_and_work_from_inside() -> Result<()> {
    let mut job =
        Launch::functions(2)?.under(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]).start()?;
    for backend in backends() {
        let mut outside = Capture::start(functions(&job.pids(), &["leaf_*"]).env("TRACER_ATTACH", backend))?;
        job.run_each(|rank| ["call form=sub", "call form=endbr"][rank].into())?;
        let trace = outside.stop()?;
        for (name, pid) in ["leaf_sub", "leaf_endbr"].into_iter().zip(job.pids()) {
            let spans = trace.named(name);
            assert!(spans.len() == 1 && spans[0].pid == pid && spans[0].tid == pid, "{spans:?}");
        }
    }
    job.send_all("repeat; call; sleep ms=5")?;
    let output = job.dir().join("inside.json");
    let mut inside = Command::new("nsenter");
    inside.args(["--pid", "--mount", "--target", &job.pids()[0].to_string()]).arg(binary());
    inside.args(["attach", "--pid=1", "--function=leaf_push", "--duration=300ms", "-o"]).arg(&output).read()?;
    let trace = tracer_tests::trace::Trace::read(output)?;
    assert!(
        !trace.named("leaf_push").is_empty()
            && trace.named("leaf_push").iter().all(|span| span.pid == 1 && span.tid == 1)
    );
    Ok(())
}

#[test]
fn a_tracer_in_a_namespace_of_its_own_sees_into_one_below() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let script = "(echo 'repeat times=100000; call; sleep ms=5' | unshare --pid --fork $1) & sleep 1; \
                  $0 attach --pid 1 --tree --function leaf_push --duration 300ms; pgrep -x functions";
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "sh", "-c", script]).arg(binary()).arg(program().build()?);
    let pid: u32 = command.current_dir(&folder).read()?.lines().last().unwrap().parse()?;
    let trace = tracer_tests::trace::Trace::read(folder.path().join("trace.json"))?;
    assert!(
        !trace.named("leaf_push").is_empty()
            && trace.named("leaf_push").iter().all(|span| span.pid == pid && span.tid == pid)
    );
    Ok(())
}

#[test]
fn a_stripped_program_at_a_fixed_address_is_traced_by_what_it_exports() -> Result<()> {
    let stripped = program()
        .args(["-no-pie", "-s", "-Wl,--export-dynamic-symbol=catcher,--export-dynamic-symbol=passer"])
        .build()?;
    let mut job = Launch::new(&stripped, 1).start()?;
    let mut capture = Capture::start(&mut functions(&job.pids(), &["catcher", "passer"]))?;
    job.run("throw")?;
    let trace = capture.stop()?;
    assert!(trace.named("catcher")[0].args.is_empty() && trace.named("passer")[0].arg("unwound") == true);
    let site = &json(tracer(["probes", "--function=catcher", "--file"]).arg(&stripped))?["groups"][0]["sites"][0];
    assert_eq!(site["address"].as_u64().unwrap() - site["offset"].as_u64().unwrap(), 0x40_0000);
    assert!(expect_failure(&mut functions(&job.pids(), &["thrower"]), 1)?.contains("no function matches"));
    Ok(())
}
