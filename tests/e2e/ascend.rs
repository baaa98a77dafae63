//! Real PyTorch and the real, stripped torch_npu on the CANN double.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::assets::{Arch, TORCH_NPU, torch_npu, torch_npu_version, wheel};
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::trace::{Event, Trace};
use tracer_tests::tracer::{Capture, attach, export, json, tracer};

use crate::binaries::groups;

/// The operator that makes each of the workload's tasks.
const OPERATORS: [(&str, &str); 3] = [("aclnnMm", "aten::mm"), ("aclnnAdd", "aten::add"), ("aclnnRelu", "aten::relu")];

fn take_log(job: &Job) -> Result<Vec<Value>> {
    let path = job.dir().join("cann.jsonl");
    let text = fs::read_to_string(&path)?;
    fs::write(path, "")?;
    Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

fn with_aten(job: &Job) -> Result<Capture> {
    Capture::start(attach(&job.pids()).args(["--probes=+aten", "--max-overhead=100%"]))
}

fn by_number<'a>(trace: &'a Trace, category: &str) -> BTreeMap<u64, &'a Event> {
    trace.of_category(category).into_iter().map(|span| (span.arg("correlation_id").as_u64().unwrap(), span)).collect()
}

/// Holds that every task pairs, and that every launch of the log falls under a task of its name.
fn assert_tasks_equal_log(trace: &Trace, log: &[Value]) {
    let (enqueues, dequeues) = (by_number(trace, "enqueue"), by_number(trace, "dequeue"));
    assert!(enqueues.keys().eq(dequeues.keys()), "{enqueues:?}\n{dequeues:?}");
    assert!(enqueues.values().zip(dequeues.values()).all(|(a, b)| a.name[7..] == b.name[7..] && a.ts < b.ts));
    let flows = |phase: &str| trace.events.iter().filter(|it| it.cat == "async_task_queue" && it.ph == phase).count();
    assert_eq!((flows("s"), flows("f")), (enqueues.len(), enqueues.len()));
    // The double's ACL launch calls the runtime's, and the outer one counts.
    assert!(trace.named("rtKernelLaunch").is_empty());
    let traced = trace.named("aclrtLaunchKernel").into_iter().map(|launch| {
        let task = dequeues[&launch.arg("correlation_id").as_u64().unwrap()];
        assert!(task.contains(launch), "{launch:?} in {task:?}");
        (launch.tid.as_u64(), task.name[8..].to_owned(), launch.arg("Stream handle").as_u64())
    });
    let logged = log
        .iter()
        .filter(|call| call["call"] == "launch")
        .map(|it| (it["tid"].as_u64(), it["operator"].as_str().unwrap().to_owned(), it["stream"].as_u64()));
    let (mut traced, mut logged): (Vec<_>, Vec<_>) = (traced.collect(), logged.collect());
    for launches in [&mut traced, &mut logged] {
        launches.sort_by_key(|launch| launch.0);
    }
    assert!(!logged.is_empty() && traced == logged, "{traced:?}\n{logged:?}");
}

/// Holds that this many device tasks each have the operator that their name tells.
fn assert_linked(trace: &Trace, count: usize) {
    let kernels = trace.of_category("kernel");
    assert_eq!(kernels.len(), count);
    for kernel in kernels {
        let expected = OPERATORS.iter().find(|(task, _)| kernel.name == format!("{task}_kernel")).unwrap().1;
        assert_eq!(
            trace.owner(kernel.arg("External id")).map(|operator| &*operator.name),
            Some(expected),
            "{kernel:?}"
        );
    }
}

#[test]
fn the_chain_holds_from_operator_to_device_task_on_two_devices() -> Result<()> {
    let mut job = Launch::npu()?.first_line("prepare(0, 1)").start()?;
    let profile = job.dir().join("PROF_000001");
    take_log(&job)?;
    let mut capture = with_aten(&job)?;
    job.run(&format!("export({profile:?}); repeat(paced, 100); drain(); export(); backward(); drain()"))?;
    let trace = capture.stop()?;
    assert_tasks_equal_log(&trace, &take_log(&job)?);
    assert!(trace.named("Enqueue@aclnnThresholdBackward")[0].tid != job.pids()[0]);
    let depths: Vec<_> =
        trace.events.iter().filter(|it| it.name == "Queue depth").map(|it| it.arg("value").as_f64().unwrap()).collect();
    assert!(depths.iter().any(|&depth| depth > 0.0) && depths.last() == Some(&0.0));

    let (recording, output) = (capture.path("trace.trec"), capture.path("merged.json"));
    assert_linked(&export(&[&recording, &profile], &output)?, 600);
    assert_diagnostics_change_nothing(&recording, &profile, &output)?;
    let report = json(tracer(["analyze"]).arg(&recording))?;
    assert!(
        report["findings"][0]["kind"] == "host_bound"
            && report["findings"][0]["summary"].as_str().unwrap().contains("before aten::")
    );

    fs::remove_file(profile.join("host/start_info"))?;
    let unlinked = export(&[&recording, &profile], &output)?;
    assert!(unlinked.of_category("kernel").iter().all(|kernel| kernel.arg("External id").is_null()));
    assert!(
        unlinked.of_category("kernel").len() == 600
            && unlinked.tracer.warnings.iter().any(|it| it.contains("no start_info"))
    );
    Ok(())
}

fn assert_diagnostics_change_nothing(recording: &Path, profile: &Path, output: &Path) -> Result<()> {
    let (plain, folder) = (fs::read(output)?, output.with_file_name("diagnostics"));
    let run = |configure: &dyn Fn(&mut Command) -> &mut Command| -> Result<String> {
        let done = configure(tracer(["export", "-o"]).args([output, recording, profile])).output()?;
        assert!(done.status.success() && fs::read(output)? == plain);
        Ok(String::from_utf8(done.stderr)?)
    };
    const DEBUG: &str = "TORCH_NPU_ACLPROF_CORRELATION_DEBUG";
    assert!(
        !run(&|it| it.env(DEBUG, "true").env("TORCH_NPU_ACLPROF_DIAGNOSTICS_DIR", &folder))?.contains("ACLPROF")
            && !folder.exists()
    );
    assert!(run(&|it| it.env(DEBUG, "1"))?.contains("ACLPROF_CORRELATION_SUMMARY"));
    assert!(run(&|it| it.arg("--diagnostics=/proc/nowhere"))?.contains("ACLPROF_DIAGNOSTIC_WARNING"));
    run(&|it| it.arg("--diagnostics").arg(&folder))?;
    run(&|it| it.env(DEBUG, "1").env("TORCH_NPU_ACLPROF_DIAGNOSTICS_DIR", &folder))?;

    let records: Vec<Value> = fs::read_to_string(folder.join("diagnostics.jsonl"))?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    let summaries: Vec<_> = records.iter().filter(|it| it["record"] == "ACLPROF_CORRELATION_SUMMARY").collect();
    assert_eq!(summaries.iter().map(|it| it["session"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 2]);
    let counters = summaries[0]["counters"].as_object().unwrap();
    let whole_names: Vec<_> = counters.keys().filter(|name| name.starts_with("ACLPROF_")).collect();
    assert_eq!(whole_names.len(), 13);
    for name in whole_names {
        let written = records.iter().filter(|it| it["session"] == 1 && it["record"] == **name).count();
        assert!(written > 0 && counters[name] == written && counters[&name["ACLPROF_".len()..]] == written, "{name}");
    }
    let is_link = |it: &&Value| it["session"] == 1 && it["record"] == "ACLPROF_LINK" && it["result"] == "FOUND";
    assert_eq!(records.iter().filter(is_link).count(), 600);
    assert_eq!(
        (&summaries[0]["counters"]["final_links"], records.iter().filter(|it| it["method"] == "CANN").count()),
        (&600.into(), 400)
    );
    let session = fs::read_dir(&folder)?
        .flatten()
        .find(|it| it.file_name().to_string_lossy().starts_with("session_1_"))
        .unwrap()
        .path();
    let manifest: Value = serde_json::from_slice(&fs::read(session.join("manifest.json"))?)?;
    for path in manifest["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| file["path"].as_str().unwrap())
        .chain(["host/start_info"])
    {
        assert_eq!(fs::read(session.join(path))?, fs::read(profile.join(path))?);
    }
    Ok(())
}

#[test]
fn a_profiler_in_the_job_gives_its_own_ids_and_hccl_has_its_arguments() -> Result<()> {
    let mut job = Launch::npu()?.envs("TASK_QUEUE_ENABLE=2 PER_STREAM_QUEUE=1").start()?;
    take_log(&job)?;
    let (mut capture, profile) = (Capture::start(&mut attach(&job.pids()))?, job.dir().join("profile.json"));
    job.run(&format!("profiled({profile:?}); communicate(); exchange()"))?;
    let (trace, profile, log) = (capture.stop()?, Trace::read(profile)?, take_log(&job)?);
    assert_tasks_equal_log(&trace, &log);
    for (task, operator) in OPERATORS {
        // torch_npu opens a range of the task's name inside the operator.
        let owner = profile.owner(trace.named(&format!("Dequeue@{task}"))[0].arg("External id")).unwrap();
        assert!(owner.name == task && profile.named(operator)[0].contains(owner), "{owner:?}");
    }
    let (calls, logged): (_, Vec<_>) =
        (trace.of_category("collective_comm"), log.iter().filter(|it| it["call"] != "launch").collect());
    assert_eq!(
        calls.iter().map(|it| (&*it.name, it.arg("Stream handle"))).collect::<Vec<_>>(),
        logged.iter().map(|it| (it["call"].as_str().unwrap(), &it["stream"])).collect::<Vec<_>>()
    );
    let has = |index: usize, expected: Value| {
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(calls[index].arg(key), value, "{key}");
        }
    };
    has(
        0,
        serde_json::json!({"In msg nelems": 16, "dtype": "Float", "Reduce op": "max", "Rank": 0, "Seq": 0, "Range": "reduce it"}),
    );
    has(1, serde_json::json!({"Root": 0, "Seq": 1, "Group size": 1}));
    has(2, serde_json::json!({"In split size": "[3, 4]", "Out msg nelems": 11, "dtype": "BFloat16", "Rank": 1}));

    let mut late = Capture::start(&mut attach(&job.pids()))?;
    job.run("dist.all_reduce(tensors[0]); drain(); exchange_again()")?;
    let trace = late.stop()?;
    assert_eq!(trace.named("HcclAllReduce")[0].arg("Seq"), 2);
    // Nothing shows what a communicator is that the job made itself, before the attach.
    assert!(trace.named("HcclAlltoAllV")[0].arg("Rank").is_null());
    assert!(trace.tracer.warnings.iter().any(|it| it.contains("HCCL communicator")));
    Ok(())
}

#[test]
fn with_the_queue_off_an_operator_launches_by_itself() -> Result<()> {
    let mut job = Launch::npu()?.env("TASK_QUEUE_ENABLE", "0").start()?;
    let (mut capture, profile) = (with_aten(&job)?, job.dir().join("PROF"));
    job.run(&format!("export({profile:?}); repeat(step, 5); export()"))?;
    assert!(capture.stop()?.of_category("enqueue").is_empty());
    assert_linked(&export(&[&capture.path("trace.trec"), &profile], &capture.path("merged.json"))?, 15);
    Ok(())
}

#[test]
fn a_full_queue_shows_its_depth_and_oldest_task_and_pairs_after_it_wraps() -> Result<()> {
    let mut job = Launch::npu()?.start()?;
    job.send(0, "cann.doubleStall(1); __import__('threading').Thread(target=lambda: (repeat(step, 2000), drain(), open(script.DIR + '/done', 'w'))).start()")?;
    let snapshot = || json(&mut tracer(["snapshot", "--pid", &job.pids()[0].to_string()]));
    tracer_tests::process::wait_for("a full queue", || {
        Ok((snapshot()?["processes"][0]["queues"][0]["depth"] == 4095).then_some(()))
    })?;
    let report = snapshot()?;
    let summary = report["findings"][0]["summary"].as_str().unwrap_or_else(|| panic!("{report}"));
    assert!(
        report["findings"][0]["kind"] == "queue_stall" && summary.contains("4095") && summary.contains("aclnnMm"),
        "{summary}"
    );
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("cann.doubleStall(0)")?;
    tracer_tests::process::wait_for("the queue to drain", || Ok(job.dir().join("done").exists().then_some(())))?;
    let trace = capture.stop()?;
    let (enqueues, dequeues) = (by_number(&trace, "enqueue"), by_number(&trace, "dequeue"));
    // One task was running, and the queue held 4,094 more.
    assert_eq!((dequeues.len(), enqueues.len()), (6000 - 1, 6000 - 4095));
    assert!(enqueues.iter().skip(1).all(|(number, enqueue)| dequeues[number].name[7..] == enqueue.name[7..]));
    let most = trace
        .events
        .iter()
        .filter(|it| it.name == "Queue depth")
        .map(|it| it.arg("value").as_f64().unwrap())
        .fold(0.0, f64::max);
    assert!((4090.0..=4096.0).contains(&most), "{most}");
    Ok(())
}

#[test]
fn without_the_marks_the_two_helpers_serve() -> Result<()> {
    let folder = tempfile::tempdir_in(tracer_tests::assets::cache_dir()?)?;
    Command::new("cp")
        .arg("-al")
        .arg(torch_npu(&torch_npu_version())?.wheel.join("torch_npu"))
        .arg(folder.path())
        .read()?;
    let library = folder.path().join("torch_npu/lib/libtorch_npu.so");
    let mut bytes = fs::read(&library)?;
    let at = bytes.windows(14).position(|text| text == b"call Dequeue()").unwrap();
    bytes[at] = b'C';
    fs::remove_file(&library)?;
    fs::write(&library, bytes)?;
    let mut job = Launch::npu()?.env("PYTHONPATH", folder.path()).start()?;
    take_log(&job)?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("repeat(paced, 50); drain(); time.sleep(0.1)")?;
    let trace = capture.stop()?;
    assert!(trace.tracer.warnings.iter().any(|it| it.contains("an enqueue has no length")));
    assert_tasks_equal_log(&trace, &take_log(&job)?);
    Ok(())
}

#[test]
fn validate_passes_and_names_each_broken_link() -> Result<()> {
    let mut job = Launch::npu()?.start()?;
    let cases = [
        ("", "PASS"),
        ("clock", "FAIL: capture 0: dequeue → launch → device task is broken: there is no start_info"),
        ("flows", "FAIL: capture 0: dequeue → launch"),
        ("skew", "no task's launch lies in exactly one dequeue"),
        ("thread", "no one recorded process has the threads"),
        ("tasks", "the msprof export has no device task"),
        ("cut", "is cut short"),
        ("absent", "NOT RUN"),
        ("idle", "no operator was recorded"),
    ];
    for (fault, expected) in cases {
        let (profile, output) = (job.dir().join(format!("PROF_{fault}")), job.dir().join(format!("out_{fault}")));
        job.send(
            0,
            &if fault == "idle" {
                "pass".into()
            } else {
                format!("export({profile:?} * {}, {fault:?}); repeat(paced)", u8::from(fault != "absent"))
            },
        )?;
        let mut validate =
            tracer(["validate", "--duration=200ms", if fault.is_empty() { "--wait=20s" } else { "--wait=200ms" }]);
        // Every operator would take the unoptimised tracer seconds to find, eighteen times over.
        let done = validate
            .args(["--operators=mm,add,relu", "--pid", &job.pids()[0].to_string(), "--msprof-dir"])
            .arg(profile)
            .arg("--output-dir")
            .arg(&output)
            .output()?;
        let stdout = String::from_utf8(done.stdout)?;
        assert!(stdout.contains(expected) && done.status.success() == fault.is_empty(), "{fault}: {stdout}");
        let run = fs::read_dir(output)?.next().unwrap()?.path();
        assert!(
            ["trace_0.json", "trace_1.json", "diagnostics/diagnostics.jsonl"]
                .iter()
                .all(|name| run.join(name).exists())
        );
    }
    Ok(())
}

#[test]
fn the_locator_finds_what_the_symbol_table_says() -> Result<()> {
    const NAMES: [&str; 4] = ["Enqueue", "Dequeue", "MarkStr", "MarkSlot"];
    let more = std::env::var("TRACER_NPU_VERSIONS").unwrap_or_default();
    let builds = more.split_terminator(',').flat_map(|version| [(version, Arch::X86_64), (version, Arch::Aarch64)]);
    for (version, arch) in [("2.9.1", Arch::Aarch64), (TORCH_NPU, Arch::X86_64)].into_iter().chain(builds) {
        let file = wheel("torch-npu", version, arch)?.join("torch_npu/lib/libtorch_npu.so");
        let group = &groups(&file, &[])?[0];
        assert!(NAMES.iter().all(|name| group["derived"][name].is_u64()), "{version} {arch:?}: {}", group["missing"]);
        assert!(
            group["sites"]
                .as_array()
                .unwrap()
                .iter()
                .all(|site| site["trap"] == "emulated" && site["place"] == "entry")
        );
        if version == "2.9.1" {
            let symbols = Command::new("readelf").args(["--syms", "--wide"]).arg(&file).read()?;
            for (name, symbol) in NAMES.into_iter().zip([
                "Repository7EnqueueE",
                "Repository7DequeueE",
                "ToNpuProfilerEjRK",
                "ToNpuProfilerEjPv",
            ]) {
                let address = format!("{:016x}", group["derived"][name].as_u64().unwrap());
                assert!(symbols.lines().any(|line| line.contains(&address) && line.contains(symbol)), "{name}");
            }
        }
    }
    Ok(())
}
