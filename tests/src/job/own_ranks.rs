//! Workloads that no launcher numbers: each starts its other processes, which get their ranks later.

use anyhow::Result;

use super::{Launch, on_cuda_double};
use crate::assets::{self, FRAMEWORKS_OFFLINE};
use crate::host::Host;
use crate::repository;

impl Launch {
    /// `workloads/own_ranks/NAME.py` on the frameworks, with `gloo`, or with `nccl` on the CUDA double.
    ///
    /// Some of its processes leave its process group, so it needs a host to end with.
    pub fn with_own_ranks(name: &str, backend: &str, ranks: usize, host: &Host) -> Result<Self> {
        let workloads = repository().join("tests/workloads");
        let private_shm = ["unshare", "--mount", "sh", "-c", r#"mount -t tmpfs none /dev/shm && exec "$@""#, "sh"];
        let mut launch = Self::new(workloads.join(format!("own_ranks/{name}.py")), ranks)
            .under([assets::frameworks()?.join("bin/python")])
            .under(private_shm)
            .on(host)
            .envs(FRAMEWORKS_OFFLINE)
            .envs(&format!("WORKLOAD_BACKEND={backend} WORKLOAD_RANKS={ranks}"))
            .env("PYTHONPATH", std::env::join_paths([workloads.join("own_ranks"), workloads])?);
        for (key, value) in on_cuda_double()? {
            if backend == "nccl" || key != "LD_PRELOAD" {
                launch = launch.env(&key, value);
            }
        }
        launch.has_launcher = true;
        Ok(launch)
    }
}
