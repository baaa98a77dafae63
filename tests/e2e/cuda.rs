//! The real CUDA runtime, NCCL's proxy steps, and kernels joined to their calls.

use anyhow::Result;
use tracer_tests::assets::{Arch, Compile, NCCL_NEWEST, wheel};
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, attach, export, json, tracer};

/// With no driver each call fails, and prints its name and result.
const PROGRAM: &str = r#"
#include <cstdio>
#include <unistd.h>
struct Dim { unsigned x, y, z; };
extern "C" int cudaLaunchKernel(void (*)(float*), Dim, Dim, void**, size_t, long), cudaStreamSynchronize(long),
    cudaMemcpyAsync(void*, void*, size_t, int, long), cudaDeviceSynchronize(), cudaGraphLaunch(void*, long),
    cudaStreamBeginCapture(long, int), cudaEventSynchronize(void*);
void scale(float*) {}
#define CALL(name, ...) printf(#name " %d\n", name(__VA_ARGS__))
int main() {
    CALL(cudaLaunchKernel, scale, {1, 1, 1}, {1, 1, 1}, nullptr, 0, 2);
    CALL(cudaMemcpyAsync, nullptr, nullptr, 4096, 1, 2);
    CALL(cudaStreamSynchronize, 2);
    CALL(cudaStreamBeginCapture, 2, 0);
    CALL(cudaGraphLaunch, nullptr, 2);
    CALL(cudaEventSynchronize, nullptr);
    CALL(cudaDeviceSynchronize);
    sleep(1);
}"#;

#[test]
fn calls_into_the_real_runtime_are_recorded() -> Result<()> {
    let (folder, runtime) = (
        tempfile::tempdir()?,
        wheel("nvidia-cuda-runtime-cu12", "12.4.127", Arch::HOST)?.join("nvidia/cuda_runtime/lib"),
    );
    let program = Compile::new("caller")
        .text("caller.cc", PROGRAM)
        .arg(runtime.join("libcudart.so.12"))
        .arg(format!("-Wl,-rpath,{}", runtime.display()));
    let printed = tracer(["run", "--probes=+cuda", "--"]).arg(program.build()?).current_dir(&folder).read()?;
    let trace = Trace::read(folder.path().join("trace.json"))?;
    let calls = trace.of_category("cuda_runtime");
    assert_eq!(calls.iter().map(|it| format!("{} {}\n", it.name, it.arg("result"))).collect::<String>(), printed);
    assert!(calls[..5].iter().all(|call| call.arg("Stream handle") == 2), "{calls:?}");
    assert!(
        calls[0].arg("kernel") == "scale(float*)" && calls[1].arg("bytes") == 4096 && calls[1].arg("kind") == "HtoD",
        "{calls:?}"
    );
    Ok(())
}

#[test]
fn proxy_steps_have_a_lane_for_each_channel_and_direction() -> Result<()> {
    let mut job = Launch::nccl("2.27.5", 2)?
        .envs("NCCL_SHM_DISABLE=1 NCCL_PROTO=Simple NCCL_ALGO=Ring NCCL_MAX_NCHANNELS=2")
        .start()?;
    job.run("allreduce count=1048576; pump bytes=3000; sleep ms=300")?;
    let mut capture = Capture::start(attach(&job.pids()).args(["--probes=+nccl-net", "--max-overhead=100%"]))?;
    job.run("allreduce count=1048576; sleep ms=1000")?;
    let trace = capture.stop()?;
    let count = |pid: u32, name, channel| {
        trace.named(name).iter().filter(|it| it.pid == pid && it.arg("channel") == channel).count()
    };
    for (rank, pid) in job.pids().into_iter().enumerate() {
        let lanes = [0, 1].map(|channel| (count(pid, "Send", channel), count(job.pids()[1 - rank], "Recv", channel)));
        assert!(
            lanes.iter().all(|&(sent, received)| sent > 0 && sent == received),
            "{lanes:?} of {:?}",
            trace.of_category("nccl_net")
        );
        for step in trace.spans(|span| span.cat == "nccl_net" && span.pid == pid) {
            let phases =
                ["GPU wait (us)", "network (us)", if step.name == "Send" { "peer wait (us)" } else { "flush (us)" }];
            let total: f64 = phases.iter().map(|phase| step.arg(phase).as_f64().unwrap()).sum();
            assert!(
                step.arg("bytes") == 3000 && step.arg("peer") == 1 - rank && (total - step.dur).abs() < 0.01,
                "{step:?}"
            );
        }
    }
    assert!(trace.events.iter().any(|it| it.name == "thread_name" && it.arg("name") == "channel 01 Recv"));
    Ok(())
}

#[test]
fn each_kernel_is_joined_to_the_call_that_launched_it() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 4)?.start()?;
    job.run("allreduce; allgather; broadcast; sync")?;
    let (mut capture, profile) = (Capture::start(&mut attach(&job.pids()))?, job.dir().join("profile.json"));
    let calls = "allreduce count=1000; allgather count=500; allreduce count=3000; group_start; broadcast count=70; group_end; \
                 group_start; allreduce; allreduce; group_end; sync; profile";
    job.run_each(|rank| {
        format!(
            "allreduce; profile path={}; {calls}; allreduce; sync",
            if rank == 1 { profile.to_str().unwrap() } else { "" }
        )
    })?;
    capture.interrupt()?;
    let merged = export(&[&capture.path("trace.trec"), &profile], &capture.path("merged.json"))?;
    let kernels = merged.of_category("kernel");
    // nccl-tests' formulas, with four ranks and four bytes an element.
    let expected = [
        ("allreduce", 2, 4000.0, 1.5),
        ("allgather", 1, 8000.0, 0.75),
        ("allreduce", 3, 12000.0, 1.5),
        ("broadcast", 1, 280.0, 1.0),
    ];
    for (kernel, (name, seq, bytes, factor)) in kernels.iter().zip(expected) {
        assert!(
            kernel.arg("Collective name") == name && kernel.arg("Seq") == seq && kernel.arg("Rank") == 1,
            "{kernel:?}"
        );
        assert!(
            (kernel.arg("busbw_gbps").as_f64().unwrap() / (bytes * factor / (kernel.dur * 1e3)) - 1.0).abs() < 1e-9
        );
    }
    assert!(
        kernels.len() == 5
            && kernels[4].arg("busbw_gbps").is_null()
            && kernels[4].arg("Communicator") == kernels[0].arg("Communicator")
    );
    assert!(merged.of_category("collective_comm").iter().all(|call| call.arg("busbw_gbps").is_null()));
    let report = json(tracer(["analyze"]).arg(capture.path("trace.trec")).arg(profile))?;
    assert_eq!(
        report["collectives"].as_array().unwrap().iter().find(|it| it["name"] == "allgather").unwrap()["device_time_us"],
        101.0
    );
    Ok(())
}
