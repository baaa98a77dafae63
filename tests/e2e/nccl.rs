//! The real libnccl on the CUDA double, checked against the workload's own log.

use std::fs;

use anyhow::Result;
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, nccl_versions};
use tracer_tests::job::{Launch, assert_trace_equals_log};
use tracer_tests::process::Signal;
use tracer_tests::tracer::{Capture, attach, backends, json, tracer};

fn minor(version: &str) -> u32 {
    version.split('.').nth(1).unwrap().parse().unwrap()
}

/// What a late attach cannot know of an old release.
fn unknown(version: &str) -> &'static [&'static str] {
    if minor(version) < 26 { &["Seq"] } else { &[] }
}

fn everything(version: &str, rank: usize, size: usize) -> String {
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut line = format!(
        "allreduce count=4096 op=max; allgather dtype=BFloat16; reduce_scatter dtype=Int op=prod; broadcast root=1; \
         bcast count=3; reduce root=1 op=avg dtype=Double; allreduce count=0; allreduce comm=half count=7; \
         group_start; allreduce count=1; allgather; group_start; allreduce count=2; group_end; \
         allreduce comm=half count=8; allreduce count=3 dtype=Half; group_end; \
         group_start; send peer={next} count=10; recv peer={previous} count=10; group_end; \
         reduce root=99 fails; sync; capture_begin; allreduce count=5; capture_end; replay; sync; graph_destroy; \
         allreduce count=6; sync"
    );
    if minor(version) >= 28 {
        line += "; alltoall count=9; gather root=1; scatter; sync";
    }
    if minor(version) >= 32 {
        line += "; allreduce config; allgather config; reduce config root=1; broadcast config; reduce_scatter config";
        line += "; alltoall config; gather config; scatter config; sync";
    }
    line + "; thread; allreduce count=11; sync"
}

#[test]
fn a_late_attach_gives_every_call_and_argument() -> Result<()> {
    for version in nccl_versions() {
        for (size, backend) in [(4, backends()[0]), (2, "perf")] {
            let mut job = Launch::nccl(&version, size)?.start()?;
            job.run_each(|rank| {
                format!("split comm=half color={}; repeat times=3; allreduce; allgather; sync", rank / 2)
            })?;
            job.take_log()?;
            let mut capture =
                Capture::start(attach(&job.pids()).args(["--probes", "nccl"]).env("TRACER_ATTACH", backend))?;
            job.run_each(|rank| everything(&version, rank, size))?;
            let trace = capture.stop()?;
            assert_trace_equals_log(&trace, &job.pids(), &job.take_log()?, unknown(&version));
            // NCCL's own calls to these, in an old `ncclSend`, are not counted.
            assert_eq!(trace.named("ncclGroupEnd").len(), 3 * size, "{version}");
            assert_eq!(trace.spans(|span| span.arg("captured") == true).len(), size, "{version}");
            assert!(trace.named("ncclLaunchKernel").iter().all(|launch| launch.arg("result") == 0));
            assert_eq!(trace.spans(|span| span.arg("Seq").is_u64()).is_empty(), minor(&version) < 26);
        }
    }
    Ok(())
}

#[test]
fn communicators_made_while_tracing_are_numbered_and_twins_stay_apart() -> Result<()> {
    for version in nccl_versions() {
        let mut job = Launch::nccl(&version, 2)?.start()?;
        job.take_log()?;
        let mut capture = Capture::start(&mut attach(&job.pids()))?;
        job.run("init comm=new form=config; split comm=a color=0; split comm=b color=0")?;
        job.run("repeat times=3; allreduce comm=new; allreduce comm=a; group_start; allreduce comm=b; allreduce comm=b; group_end; sync")?;
        job.run("finalize comm=a; destroy comm=a; abort comm=b; split comm=c color=0; allreduce comm=c; sync")?;
        let shrinks = minor(&version) >= 27;
        job.run_each(|rank| if rank == 0 && shrinks { "shrink comm=less exclude=1" } else { "" }.into())?;
        let (trace, logs) = (capture.stop()?, job.take_log()?);
        assert_trace_equals_log(&trace, &job.pids(), &logs, &[]);
        for (pid, log) in job.pids().into_iter().zip(logs) {
            let spans = trace.spans(|span| span.pid == pid && span.name.starts_with("ncclComm"));
            let logged: Vec<_> =
                log.iter().map(|call| &call.name).filter(|name| name.starts_with("ncclComm")).collect();
            assert_eq!(
                spans.iter().map(|span| &span.name).collect::<Vec<_>>(),
                logged,
                "{version}: {:?}",
                trace.tracer.warnings
            );
            assert!(spans.iter().all(|span| span.arg("result") == 0 && span.arg("Group size").is_u64()), "{spans:?}");
        }
    }
    Ok(())
}

/// Perf events close one after another, and each thread that closes one waits uninterruptibly for its turn.
#[test]
fn another_tracer_that_is_lifting_its_probes_holds_up_no_attach() -> Result<()> {
    let other_job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    job.take_log()?;
    let other = Capture::start(attach(&other_job.pids()).env("TRACER_ATTACH", "perf"))?;
    other.process.signal(Signal::INT)?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("allreduce; sync")?;
    let trace = capture.stop()?;
    assert_eq!(trace.tracer.warnings, [""; 0]);
    assert_trace_equals_log(&trace, &job.pids(), &job.take_log()?, &[]);
    Ok(())
}

#[test]
fn an_attach_in_the_middle_of_a_group_numbers_its_calls_rightly() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    job.run("allreduce; group_start; allreduce; allreduce")?;
    job.take_log()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("allreduce; allreduce; group_end; allreduce; sync")?;
    assert_trace_equals_log(&capture.stop()?, &job.pids(), &job.take_log()?, &[]);
    Ok(())
}

#[test]
fn two_thousand_collectives_back_to_back_are_all_counted() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 4)?.start()?;
    for backend in backends() {
        job.take_log()?;
        let mut capture =
            Capture::start(attach(&job.pids()[..2]).args(["--probes", "nccl"]).env("TRACER_ATTACH", backend))?;
        job.run("repeat times=2000; allreduce count=16")?;
        let trace = capture.stop()?;
        assert_eq!((trace.named("ncclAllReduce").len(), trace.tracer.lost), (4000, 0));
        assert_trace_equals_log(&trace, &job.pids()[..2], &job.take_log()?, &[]);
    }
    Ok(())
}

#[test]
fn every_copy_of_nccl_is_found_whatever_its_name() -> Result<()> {
    let versions = nccl_versions();
    let folder = tempfile::tempdir_in(assets::cache_dir()?)?;
    let disguised = folder.path().join("libother.so");
    fs::hard_link(assets::nccl(&versions[0], Arch::HOST)?, &disguised)?;
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    job.run(&format!("load path={}; init comm=other", disguised.display()))?;
    job.take_log()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("allreduce; allgather comm=other; sync")?;
    assert_trace_equals_log(&capture.stop()?, &job.pids(), &job.take_log()?, &["Seq"]);
    Ok(())
}

#[test]
fn a_library_whose_layout_fails_its_checks_is_traced_without_those_keys() -> Result<()> {
    let (version, folder) = (&nccl_versions()[0], tempfile::tempdir()?);
    let (original, altered) = (assets::nccl(version, Arch::HOST)?, folder.path().join("libnccl.so.2"));
    // The one accessor that the workload does not call now reads a field far from the rank.
    let listing = |function| json(tracer(["probes", "--probes=none", "--function", function, "--file"]).arg(&original));
    let start = listing("ncclCommCuDevice")?["groups"][0]["sites"][0]["offset"].as_u64().unwrap() as usize;
    let rank =
        json(tracer(["probes", "--file"]).arg(&original))?["groups"][0]["derived"]["rank"].as_u64().unwrap() as u32;
    let mut bytes = fs::read(&original)?;
    let at = start + bytes[start..].windows(4).position(|word| word == (rank + 8).to_le_bytes()).unwrap();
    bytes[at] += 16;
    fs::write(&altered, bytes)?;

    let mut job = Launch::nccl_at(&altered, 2)?.start()?;
    job.take_log()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("allreduce count=33; sync")?;
    let (trace, absent) = (capture.stop()?, ["Rank", "Group size", "Communicator", "Seq"]);
    assert_trace_equals_log(&trace, &job.pids(), &job.take_log()?, &absent);
    assert!(trace.named("ncclAllReduce").iter().all(|span| absent.iter().all(|key| span.arg(key).is_null())));
    assert!(trace.tracer.warnings.iter().any(|warning| warning.contains("failed the checks")));
    Ok(())
}

#[test]
fn a_library_loaded_after_the_attach_is_picked_up_behind_a_gap() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.first_line("").start()?;
    let mut capture = Capture::start(attach(&job.pids()).arg("--tree"))?;
    job.run(&format!("load path={}; init", assets::nccl(NCCL_NEWEST, Arch::HOST)?.display()))?;
    crate::capture::wait_until_probed(&job.pids(), &assets::nccl(NCCL_NEWEST, Arch::HOST)?, &[])?;
    job.take_log()?;
    job.run("allreduce; sync")?;
    let trace = capture.stop()?;
    assert_trace_equals_log(&trace, &job.pids(), &job.take_log()?, &[]);
    assert_eq!(
        trace.tracer.gaps.iter().filter(|gap| gap["cause"] == "library_loaded" && gap["set"] == "nccl").count(),
        2
    );
    Ok(())
}
