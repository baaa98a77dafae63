//! The jobs in `workloads/frameworks`: real frameworks that train without end, and in which a test plants faults.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::{env, fmt, fs};

use anyhow::{Context, Result};
use serde::Serialize;

use super::{Job, Launch, on_cuda_double};
use crate::assets::{self, FRAMEWORKS_OFFLINE};
use crate::command::CommandExt;
use crate::repository;

/// How many batches make a step.
pub const ACCUMULATION: u32 = 2;
pub const STEPS_A_LOG: u32 = 2;
/// An evaluation and a checkpoint end each epoch.
pub const STEPS_AN_EPOCH: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Framework {
    Ddp,
    Fsdp,
    Compile,
    DeepSpeed,
    Lightning,
    Trainer,
    Megatron,
    Ray,
}

impl Framework {
    fn name(self) -> &'static str {
        match self {
            Self::Ddp => "ddp",
            Self::Fsdp => "fsdp",
            Self::Compile => "compile",
            Self::DeepSpeed => "deepspeed",
            Self::Lightning => "lightning",
            Self::Trainer => "trainer",
            Self::Megatron => "megatron",
            Self::Ray => "ray",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backend {
    Gloo,
    /// On the CUDA double.
    Nccl,
}

impl Backend {
    fn name(self) -> &'static str {
        match self {
            Self::Gloo => "gloo",
            Self::Nccl => "nccl",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Training {
    pub framework: Framework,
    pub backend: Backend,
}

impl fmt::Display for Training {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{}-{}", self.framework.name(), self.backend.name()))
    }
}

/// What `plant.py` does on one rank.
#[derive(Debug, Serialize)]
pub struct Plant {
    pub rank: usize,
    pub place: &'static str,
    pub kind: &'static str,
    pub seconds: f64,
    /// It delays the visits to its place whose number, divided by `every`, leaves `offset`.
    pub every: u32,
    pub offset: u32,
    pub is_once: bool,
}

/// A pid namespace ends whatever a framework has started when the job is dropped, and a private /dev/shm its files.
const ISOLATED: [&str; 9] = [
    "unshare",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "sh",
    "-c",
    r#"mount -t tmpfs none /dev/shm && "$@"; exit"#,
    "sh",
];

impl Training {
    /// megatron-core puts its tensors on a GPU, so it has no job on gloo.
    pub fn all() -> Vec<Self> {
        use Framework::*;
        let frameworks = [Ddp, Fsdp, Compile, DeepSpeed, Lightning, Trainer, Megatron, Ray];
        let on_both = |framework| [Backend::Gloo, Backend::Nccl].map(|backend| Self { framework, backend });
        let megatron_on_gloo = Self { framework: Megatron, backend: Backend::Gloo };
        frameworks.into_iter().flat_map(on_both).filter(|&job| job != megatron_on_gloo).collect()
    }

    pub fn ranks(self) -> usize {
        match self.framework {
            Framework::Megatron => 4,
            Framework::Ddp | Framework::Lightning | Framework::DeepSpeed => 3,
            Framework::Fsdp | Framework::Compile | Framework::Trainer | Framework::Ray => 2,
        }
    }

    /// Returns once every rank has joined. The job takes no lines; see [`Job::plant`].
    pub fn start(self) -> Result<Job> {
        let mut job = self.launch()?.spawn()?;
        job.plant(None)?;
        job.connect()?;
        Ok(job)
    }

    fn launch(self) -> Result<Launch> {
        let prefix = assets::frameworks()?;
        if self.framework == Framework::Compile {
            install_compiler(&prefix)?;
        }
        let folder = repository().join("tests/workloads/frameworks");
        let script = folder.join(format!("train_{}.py", self.framework.name()));
        let mut launch = Launch::new(script, self.ranks()).under(self.launcher().split_whitespace());
        launch = launch.under([prefix.join("bin/python")]).under(ISOLATED);
        launch.has_launcher = true;
        for (key, value) in self.backend_settings()? {
            launch = launch.env(&key, value);
        }
        Ok(launch
            .envs(FRAMEWORKS_OFFLINE)
            .envs(self.framework_settings())
            .envs("OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= TORCHINDUCTOR_COMPILE_THREADS=1")
            .env("PYTHONPATH", folder)
            .env("PYTHONPYCACHEPREFIX", assets::cache_dir()?.join("pycache"))
            .env("TORCHINDUCTOR_CACHE_DIR", assets::cache_dir()?.join("inductor"))
            .env("TRITON_CACHE_DIR", assets::cache_dir()?.join("triton"))
            .env("WORKLOAD_BACKEND", self.backend.name())
            .env("WORKLOAD_RANKS", self.ranks().to_string())
            .env("WORKLOAD_ACCUMULATION", ACCUMULATION.to_string())
            .env("WORKLOAD_STEPS_A_LOG", STEPS_A_LOG.to_string())
            .env("WORKLOAD_STEPS_AN_EPOCH", STEPS_AN_EPOCH.to_string()))
    }

    /// Python's arguments before the script.
    fn launcher(self) -> String {
        let ranks = self.ranks();
        match self.framework {
            Framework::Lightning | Framework::Ray => String::new(),
            Framework::DeepSpeed => format!("-m deepspeed.launcher.runner --master_addr=127.0.0.1 --num_gpus={ranks}"),
            _ => format!("-m torch.distributed.run {} --nproc-per-node={ranks}", super::launch::MASTER),
        }
    }

    fn backend_settings(self) -> Result<Vec<(String, OsString)>> {
        match self.backend {
            // The job stays on its CPUs on a machine that has a GPU too.
            Backend::Gloo => Ok(vec![("CUDA_VISIBLE_DEVICES".into(), "".into())]),
            Backend::Nccl => {
                let mut settings = on_cuda_double()?;
                let preload = settings.iter().find(|(key, _)| key == "LD_PRELOAD").context("nothing is preloaded")?;
                let driver = env::split_paths(&preload.1).find(|path| path.ends_with("libcuda.so.1"));
                let folder = driver.as_deref().and_then(Path::parent).context("the double has no driver")?;
                settings.push(("TRITON_LIBCUDA_PATH".into(), folder.into()));
                Ok(settings)
            }
        }
    }

    fn framework_settings(self) -> &'static str {
        match (self.framework, self.backend) {
            (Framework::DeepSpeed, Backend::Gloo) => "DS_ACCELERATOR=cpu TORCHDYNAMO_DISABLE=1",
            (Framework::DeepSpeed, Backend::Nccl) => "DS_ACCELERATOR=cuda TORCHDYNAMO_DISABLE=1",
            // NCCL connects every channel of its many communicators, with four ranks that spin meanwhile.
            (Framework::Megatron, _) => "TORCHDYNAMO_DISABLE=1 NCCL_MAX_NCHANNELS=1",
            // A rank's report waits until the controller has fetched the one before, and epochs are short here.
            // Ray lowers its workers' priority, so on two cores they would stand still whenever tracer is busy.
            (Framework::Ray, _) => "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=0.3 RAY_worker_niceness=0",
            _ => "",
        }
    }
}

/// Inductor and Triton build extensions of Python as the job runs.
fn install_compiler(prefix: &Path) -> Result<()> {
    let script = "import sysconfig; print(sysconfig.get_path('include'))";
    let headers = Command::new(prefix.join("bin/python")).args(["-c", script]).read()?;
    let has_headers = Path::new(headers.trim()).join("Python.h").exists();
    assets::system(if has_headers { &["g++"] } else { &["g++", "python3-dev"] })
}

impl Job {
    /// For a [`Training`]: replaces its fault, or lifts it.
    pub fn plant(&self, plant: Option<&Plant>) -> Result<()> {
        let draft = self.dir().join("fault.draft");
        fs::write(&draft, serde_json::to_vec(&plant)?)?;
        Ok(fs::rename(draft, self.dir().join("fault.json"))?)
    }
}
