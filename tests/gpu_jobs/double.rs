//! The double behaves as a device does, where the other tests and the scoreboard rely on it.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use tracer_tests::job::{Job, Launch};
use tracer_tests::process::wait_for;

fn steps_logged(job: &mut Job) -> Result<Vec<usize>> {
    Ok(job.take_log()?.iter().map(|log| log.iter().filter(|call| call.is_step()).count()).collect())
}

#[test]
fn a_slow_device_holds_up_its_peer() -> Result<()> {
    // 24 products of 32,768 by 1,024 by 1,024, less the first layer's input gradient, at an A100's 19.5 TFLOPS.
    const STEP_NANOS: f64 = 23.0 * 2.0 * 32768.0 * 1024.0 * 1024.0 / 19_500.0;
    let mut job = Launch::gpu("ddp", 2)?.start()?;
    for (slowness, read) in [(1, "item"), (3, "item"), (3, "cpu")] {
        let own = |rank| if rank == 1 { slowness } else { 1 };
        let line = |rank| format!("Settings.read = '{read}'; double.doubleSlowDevice({}); repeat(step, 3)", own(rank));
        let peer = job.run_each(line)?[0];
        assert!(peer.wall_ns as f64 >= 3.0 * STEP_NANOS * slowness as f64, "{peer:?} with {read}");
    }
    Ok(())
}

#[test]
fn hosts_run_ahead_of_a_dead_device_until_their_queues_are_full() -> Result<()> {
    let mut job = Launch::gpu("ddp", 2)?.start()?;
    job.take_log()?;
    job.send(1, "double.doubleStopDevice()")?;
    job.send_all("Settings.read = None; repeat(step, 80)")?;
    let mut ahead = [0, 0];
    wait_for("the hosts to block", || {
        sleep(Duration::from_secs(1));
        let new = steps_logged(&mut job)?;
        ahead = [ahead[0] + new[0], ahead[1] + new[1]];
        Ok((new == [0, 0] && ahead[0] > 0).then_some(()))
    })?;
    // A queue holds 1,024 entries, and a step has between 50 and 200.
    assert!(ahead.iter().all(|steps| (5..=21).contains(steps)), "{ahead:?}");
    Ok(())
}

#[test]
fn an_abort_ends_a_kernel_whose_peer_never_comes() -> Result<()> {
    let mut job = Launch::gpu("ddp", 2)?.start()?;
    job.send(0, "dist.all_reduce(metrics); time.sleep(0.3); assert not torch.cuda.current_stream().query()")?;
    job.send(0, "dist.group.WORLD.abort(); torch.cuda.synchronize()")?;
    job.wait(0).map(drop)
}
