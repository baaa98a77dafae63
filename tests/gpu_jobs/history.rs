//! What PyTorch itself keeps of its calls to NCCL.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use tracer_tests::assets::{TORCH_OLDEST, pytorch_of, torch_versions};
use tracer_tests::command::announce;
use tracer_tests::job::{Job, Launch};
use tracer_tests::process::wait_for;
use tracer_tests::recorder::assert_histories_equal_dumps;
use tracer_tests::report::analyze;
use tracer_tests::tracer::{Capture, attach, json, tracer};

/// Each release that this run covers, with each of its NCCL backends that has a Flight Recorder.
fn on_every_backend(workload: &str, ranks: usize, test: impl Fn(Launch) -> Result<()>) -> Result<()> {
    for version in torch_versions() {
        let backends: &[_] = match version.split('.').nth(1).unwrap().parse().unwrap() {
            ..15 => &["nccl"],
            15 => &["nccl", "nccl-legacy"],
            _ => &["nccl", "nccl-lazy"],
        };
        for backend in backends {
            announce(format_args!("PyTorch {version}, with {backend}"));
            test(Launch::gpu_with(&version, workload, ranks)?.env("WORKLOAD_BACKEND", backend))?;
        }
    }
    Ok(())
}

#[test]
fn wrapped_rings_of_nccl_and_gloo_equal_the_jobs_own_dumps() -> Result<()> {
    on_every_backend("pipeline", 2, |launch| {
        let launch = launch.envs("TORCH_FR_BUFFER_SIZE=61 TORCH_NCCL_ENABLE_TIMING=1 GLOO_SOCKET_IFNAME=lo");
        let mut job = launch.first_line("").start()?;
        job.run("known(dist.new_group([0, 1], group_desc='pair')); repeat(step, 8)")?;
        job.run("dist.broadcast(torch.ones([2] * 9, dtype=torch.bfloat16, device=DEVICE), 1, group=Log.groups['1'])")?;
        assert_histories_equal_dumps(&mut job, "nccl")?;
        job.run(
            "cpu = dist.new_group(backend='gloo'); [dist.all_reduce(torch.ones(n + 1), group=cpu) for n in range(70)]",
        )?;
        assert_histories_equal_dumps(&mut job, "gloo")
    })
}

/// What a snapshot says of a job that has just hung, and what PyTorch's dumps alone do.
fn reports_on_hung(job: &Job) -> Result<[Value; 2]> {
    let live = wait_for("the job to stand still", || {
        let report = json(&mut tracer(["snapshot", "--tree", "--pid", &job.launcher().to_string()]))?;
        Ok(Some(report).filter(|report| report["findings"] != json!([])))
    })?;
    assert_eq!(live["unread"], json!([]));
    Ok([live, analyze(&job.dump()?)?])
}

#[test]
fn a_skipped_allreduce_is_a_mismatch_in_a_named_group() -> Result<()> {
    on_every_backend("ddp", 3, |launch| {
        let mut job = launch.start()?;
        job.send(1, "Faults.skips_metrics = True")?;
        job.send_all("repeat(step)")?;
        for report in reports_on_hung(&job)? {
            let finding = &report["findings"][0];
            let told = [&finding["kind"], &finding["culprits"][0]["rank"], &finding["process_group"]];
            assert_eq!(json!(told), json!(["mismatch", 1, "default_pg"]), "{finding:#}");
            assert!(finding["summary"].as_str().unwrap().contains("4 on ranks 0,2"), "{finding:#}");
        }
        Ok(())
    })
}

/// Both ends of a batch may send first. Read as lone calls, they would wait for each other.
#[test]
fn batched_transfers_behind_a_dead_device_are_no_deadlock() -> Result<()> {
    on_every_backend("pipeline", 2, |launch| {
        let mut job = launch.start()?;
        job.send(1, "double.doubleStopDevice()")?;
        job.send_all("exchange(norm, 1 - RANK); read_back(norm)")?;
        for report in reports_on_hung(&job)? {
            assert_eq!(report["findings"][0]["kind"], "hang", "{:#}", report["findings"]);
        }
        Ok(())
    })
}

#[test]
fn an_nccl_with_no_counts_is_numbered_by_pytorch() -> Result<()> {
    const WITHOUT_COUNTS: u32 = 22509;
    let lib = fs::read_dir(pytorch_of(TORCH_OLDEST)?.join("lib"))?.next().unwrap()?.path();
    let original = lib.join("site-packages/nvidia/nccl/lib/libnccl.so.2");
    // PyTorch cannot load an older release, so its own is made to say that it is one.
    let listing = json(tracer(["probes", "--function=ncclGetVersion", "--file"]).arg(&original))?;
    let groups = listing["groups"].as_array().unwrap();
    let version = groups.iter().find_map(|group| group["derived"]["version"].as_u64()).unwrap() as u32;
    let mut sites = groups.iter().flat_map(|group| group["sites"].as_array().unwrap());
    let start = sites.find(|site| site["function"] == "ncclGetVersion").unwrap()["offset"].as_u64().unwrap() as usize;
    let mut bytes = fs::read(&original)?;
    let at = start + bytes[start..].windows(4).position(|word| word == version.to_le_bytes()).unwrap();
    bytes[at..at + 4].copy_from_slice(&WITHOUT_COUNTS.to_le_bytes());
    let folder = tracer_tests::scratch("nccl")?;
    let altered = folder.path().join("libnccl.so.2");
    fs::write(&altered, bytes)?;

    let mut job = Launch::gpu_with(TORCH_OLDEST, "subgroups", 2)?.preloading(&altered).first_line("step()").start()?;
    let mut capture = Capture::start(attach(&[job.launcher()]).arg("--tree"))?;
    job.run("dist.broadcast(token, 0); step()")?;
    let trace = capture.stop()?;
    for pid in job.pids() {
        let of_world = trace.collectives(pid).into_iter().filter(|span| span.arg("Process Group Name") == "0");
        // PyTorch counts from one and all kinds together, where NCCL would give 0 and 1.
        assert_eq!(of_world.map(|span| span.arg("Seq")).collect::<Vec<_>>(), [2, 3]);
    }
    Ok(())
}
