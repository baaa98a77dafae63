//! `cargo xtask demo`.

use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use tracer_tests::assets::UCC_NEWEST;
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::job::Launch;
use tracer_tests::tracer::{attach, binary, pid_list};

use crate::root::{self, Root};

const RANKS: usize = 4;
const LATE_RANK: usize = 2;
const DURATION: &str = "3s";

#[derive(clap::Args)]
pub struct Options {
    /// Where to leave the trace
    #[arg(short, long, default_value = "trace.json")]
    output: PathBuf,
}

pub fn run(Options { output }: Options) -> Result<()> {
    if !root::is_ready() {
        // UCC is downloaded while `tracer` builds.
        let download = thread::spawn(|| Launch::ucc(UCC_NEWEST, RANKS));
        let tracer = binary();
        download.join().expect("downloading does not panic")?;
        return Root::new(tracer)?.rerun(&[output.with_extension("trec"), output]);
    }

    announce(format_args!("Starting {RANKS} ranks on UCC {UCC_NEWEST}. Rank {LATE_RANK} is slow on purpose."));
    let mut job = Launch::ucc(UCC_NEWEST, RANKS)?.start()?;
    job.run("log on=0")?;
    for rank in 0..RANKS {
        job.send(rank, &format!("repeat; {}", training_step(if rank == LATE_RANK { 90 } else { 20 })))?;
    }
    let pids = job.pids();
    announce(format_args!("\n$ tracer attach --pid {} --duration {DURATION} -o {}", pid_list(&pids), output.display()));
    attach(&pids).args(["--duration", DURATION, "-o"]).arg(&output).run()
}

/// The collectives of a sharded data-parallel step, with sleep in place of computation.
fn training_step(backward_ms: u32) -> String {
    format!(
        "allgather count=262144; sleep ms=10; alltoallv count=65536; backward ms={backward_ms}; \
         reduce_scatter count=262144; allreduce count=1"
    )
}
