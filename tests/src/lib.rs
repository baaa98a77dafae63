//! What the tests, the benchmarks and the demo share: their dependencies, workloads and ways to drive `tracer`.

pub mod agent;
pub mod assets;
pub mod cgroup;
pub mod clickhouse;
pub mod cluster;
pub mod command;
pub mod fuse;
pub mod hardware;
pub mod host;
pub mod job;
pub mod network;
pub mod perfetto;
pub mod planted;
pub mod process;
pub mod prometheus;
pub mod recorder;
pub mod report;
pub mod trace;
pub mod tracer;

use std::path::Path;

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is inside the workspace")
}

/// A folder that goes when it is dropped, unless `$TRACER_TEST_KEEP` is set.
pub fn scratch(purpose: &str) -> std::io::Result<tempfile::TempDir> {
    let keep = std::env::var_os("TRACER_TEST_KEEP").is_some();
    tempfile::Builder::new().prefix(&format!("tracer-{purpose}-")).disable_cleanup(keep).tempdir()
}
