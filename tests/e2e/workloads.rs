//! The CUDA double behaves like a device where other tests rely on it.

use anyhow::Result;
use tracer_tests::assets::nccl_versions;
use tracer_tests::job::Launch;

#[test]
fn a_stream_synchronise_waits_for_the_last_rank() -> Result<()> {
    for version in nccl_versions() {
        let mut job = Launch::nccl(&version, 2)?.start()?;
        job.run("allreduce; sync; capture_begin; allreduce; capture_end")?;
        for launch in ["allreduce", "replay"] {
            // The group calls only put times in the log.
            let late = |rank| format!("sleep ms={}; group_start; group_end", rank * 100);
            job.take_log()?;
            job.run_each(|rank| format!("{}; {launch}; sync; group_start; group_end", late(rank)))?;
            let log = job.take_log()?;
            assert!(log[0].last().unwrap().start_ns > log[1][1].end_ns, "{launch} on {version}");
        }
        job.run("graph_destroy; destroy")?;
        job.finish()?;
    }
    Ok(())
}
