//! What PyTorch itself keeps of its calls to NCCL.

use std::fs;

use anyhow::Result;
use tracer_tests::assets::pytorch_cuda;
use tracer_tests::job::Launch;
use tracer_tests::recorder::assert_histories_equal_dumps;
use tracer_tests::tracer::{Capture, attach, json, tracer};

#[test]
fn wrapped_rings_of_nccl_and_gloo_equal_the_jobs_own_dumps() -> Result<()> {
    let launch = Launch::gpu("pipeline", 2)?.envs("TORCH_FR_BUFFER_SIZE=61 TORCH_NCCL_ENABLE_TIMING=1");
    let mut job = launch.env("GLOO_SOCKET_IFNAME", "lo").first_line("").start()?;
    job.run("known(dist.new_group([0, 1], group_desc='pair')); repeat(step, 8)")?;
    job.run("dist.broadcast(torch.ones([2] * 9, dtype=torch.bfloat16, device=DEVICE), 1, group=Log.groups['1'])")?;
    assert_histories_equal_dumps(&mut job, "nccl")?;
    job.run(
        "cpu = dist.new_group(backend='gloo'); [dist.all_reduce(torch.ones(n + 1), group=cpu) for n in range(70)]",
    )?;
    assert_histories_equal_dumps(&mut job, "gloo")
}

#[test]
fn an_nccl_with_no_counts_is_numbered_by_pytorch() -> Result<()> {
    const WITHOUT_COUNTS: u32 = 22509;
    let lib = fs::read_dir(pytorch_cuda()?.join("lib"))?.next().unwrap()?.path();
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

    let mut job = Launch::gpu("subgroups", 2)?.preloading(&altered).first_line("step()").start()?;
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
