//! Plugins, good and bad.

use std::fs;

use anyhow::Result;
use tracer_tests::assets::Compile;
use tracer_tests::job::Launch;
use tracer_tests::tracer::Capture;

use crate::capture::functions;

#[test]
fn a_good_plugin_adds_its_events_and_a_bad_one_costs_a_warning() -> Result<()> {
    let (mut job, folder) = (Launch::functions(1)?.start()?, tempfile::tempdir()?);
    let faults = [
        ("OLD", "older plugin ABI"),
        ("NO_ENTRY", "no KinetoPlugin_register"),
        ("CRASH", "crashed"),
        ("HANG", "hung"),
        ("REFUSE", "returned 13"),
    ];
    for name in faults.iter().map(|(name, _)| *name).chain(["GOOD"]) {
        fs::copy(
            Compile::new("plugin.so").source("workloads/plugin.c").shared().arg(format!("-D{name}")).build()?,
            folder.path().join(format!("{name}.so")),
        )?;
    }
    let example = Compile::new("ports.so")
        .source("../examples/plugin/ports.c")
        .shared()
        .args(["-pthread", "-Wextra", "-Werror"])
        .build()?;
    fs::copy(example, folder.path().join("ports.so"))?;
    let mut capture = Capture::start(
        functions(&job.pids(), &["leaf_push"]).env("KINETO_PLUGIN_LIB_DIR_PATH", folder.path()).env_remove("SUDO_UID"),
    )?;
    job.run("call; sleep ms=400")?;
    let trace = capture.stop()?;
    assert_eq!((trace.named("leaf_push").len(), trace.tracer.warnings.len()), (1, faults.len()));
    for (name, cause) in faults {
        assert!(
            trace.tracer.warnings.iter().any(|it| it.contains(&format!("{name}.so")) && it.contains(cause)),
            "{name}: {:?}",
            trace.tracer.warnings
        );
    }
    let work = trace.of_category("kernel");
    assert!(
        work.len() == 2
            && work.iter().all(|it| it.name == "work \"\x01\u{fffd}"
                && it.dur == 2.0
                && it.arg("uid") == 65534
                && it.arg("broken") == "{not json")
    );
    let has = |phase: &str, name: &str| {
        trace.events.iter().any(|it| {
            it.ph == phase && (it.name == name || it.arg("name").as_str().is_some_and(|it| it.starts_with(name)))
        })
    };
    assert!(
        has("s", "ac2g")
            && has("f", "ac2g")
            && has("M", "Widget 0")
            && has("M", "pipe 3")
            && has("C", "heat celsius")
            && has("C", "lo receive MB/s")
    );
    Ok(())
}
