//! How each workload is built and started.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;

use super::Job;
use crate::assets::{self, Arch, Compile, UCC_NEWEST};
use crate::cluster::Cluster;
use crate::host::Host;
use crate::repository;

/// A job that is yet to start.
#[derive(Clone)]
pub struct Launch {
    pub(super) ranks: usize,
    /// One process starts all the ranks.
    pub(super) has_launcher: bool,
    pub(super) first_line: String,
    /// A line that can be read only once the first has run.
    pub(super) warm_up: &'static str,
    /// It runs there, and on its network.
    pub(super) cluster: Option<Arc<Cluster>>,
    argv: Vec<OsString>,
    env: Vec<(String, OsString)>,
}

impl Launch {
    /// `workloads/nccl.cc` on the real libnccl of this version and the CUDA double, with the communicator `world`.
    pub fn nccl(version: &str, ranks: usize) -> Result<Self> {
        Self::nccl_at(&assets::nccl(version, Arch::HOST)?, ranks)
    }

    pub fn nccl_at(library: &Path, ranks: usize) -> Result<Self> {
        let mut workload = Compile::new("nccl-rank").source("workloads/nccl.cc").args(CPP);
        for double in super::cuda::for_nccl()? {
            let folder = double.parent().expect("a built file is in a folder");
            workload = workload.arg(format!("-Wl,--no-as-needed,-rpath,{}", folder.display())).arg(&double);
        }
        let mut launch = Self::new(workload.arg("-ldl").build()?, ranks);
        launch.env.extend(nccl_settings());
        Ok(launch.first_line(&format!("load path={}; init", library.display())))
    }

    /// The same, on nodes of this many ranks that reach each other over sockets, after one `ring`.
    pub fn ring(version: &str, ranks: usize, per_node: usize) -> Result<Self> {
        let launch = Self::nccl(version, ranks)?;
        // NCCL takes ranks that differ in this for ranks of different hosts.
        let on_node = format!(r#"NCCL_HOSTID=node$((RANK / {per_node})) exec "$@""#);
        let settings = "NCCL_ALGO=Ring NCCL_PROTO=Simple NCCL_MIN_NCHANNELS=2 NCCL_MAX_NCHANNELS=2";
        Ok(Self { warm_up: "ring; sync", ..launch.under(["sh", "-c", &on_node, "sh"]).envs(settings) })
    }

    /// `workloads/gpu_NAME.py` under torchrun, on PyTorch's CUDA build, the real libnccl and the CUDA double.
    pub fn gpu(name: &str, ranks: usize) -> Result<Self> {
        Self::gpu_with(&assets::torch_version(), name, ranks)
    }

    /// The same, on this release of PyTorch.
    pub fn gpu_with(version: &str, name: &str, ranks: usize) -> Result<Self> {
        let prefix = assets::pytorch_of(version)?;
        let python = prefix.join("bin/python");
        let script = repository().join(format!("tests/workloads/gpu_{name}.py"));
        let torchrun = format!("-m torch.distributed.run {MASTER} --nproc-per-node={ranks}");
        // A private /dev/shm leaves nothing behind after a kill.
        let isolated = ["unshare", "--mount", "sh", "-c", r#"mount -t tmpfs none /dev/shm && exec "$@""#, "sh"];
        let mut launch = Self::new(script, ranks).under(torchrun.split(' ')).under([python]).under(isolated);
        launch.has_launcher = true;
        launch.env.extend(on_cuda_double_in(&prefix)?);
        Ok(launch.first_line("warm_up(step)"))
    }

    /// `workloads/ucc.cc` on the real libucc of this version, with the team `world`.
    pub fn ucc(version: &str, ranks: usize) -> Result<Self> {
        let workload = Compile::new("ucc-rank").source("workloads/ucc.cc").args(CPP);
        let program = workload.prefix(&assets::ucc(version)?).arg("-lucc").build()?;
        // A rank that waits for its next line makes no progress, so all of them connect to each other first.
        Ok(Self::new(program, ranks).first_line("init; alltoall count=1; barrier").envs(UCC_ENV))
    }

    /// `workloads/mpi.cc` under Open MPI's `mpirun`, with its collectives going through the newest UCC.
    pub fn mpi(ranks: usize) -> Result<Self> {
        let prefix = assets::ucc(UCC_NEWEST)?;
        let program = Compile::new("mpi-rank").source("workloads/mpi.cc").args(CPP).prefix(&prefix).arg("-lmpi");
        let launch = Self::new(program.build()?, ranks).under_mpirun(&prefix).first_line("alltoall count=1; barrier");
        Ok(launch.envs("OMPI_MCA_coll_ucc_enable=1 OMPI_MCA_coll_ucc_priority=100"))
    }

    /// `workloads/plain_mpi.py` under the same `mpirun`, which leaves UCC unused.
    pub fn mpi4py(ranks: usize) -> Result<Self> {
        let prefix = assets::conda(&[&format!("ucc={UCC_NEWEST}"), "openmpi=5", "python=3.11", "mpi4py", "numpy"])?;
        let launch = Self::new(repository().join("tests/workloads/plain_mpi.py"), ranks);
        Ok(launch.under([prefix.join("bin/python"), "-B".into()]).under_mpirun(&prefix).first_line("step()"))
    }

    fn under_mpirun(self, prefix: &Path) -> Self {
        let options = format!("--allow-run-as-root --oversubscribe --bind-to none -np {}", self.ranks);
        Self { has_launcher: true, ..self }
            .under(options.split(' '))
            .under([prefix.join("bin/mpirun")])
            .envs(UCC_ENV)
            .envs("OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_osc=^ucx")
    }

    /// `workloads/ddp.py` on real PyTorch.
    pub fn ddp(ranks: usize) -> Result<Self> {
        Self::ddp_with(&assets::torch_version(), ranks)
    }

    pub fn ddp_with(version: &str, ranks: usize) -> Result<Self> {
        let launch = Self::python_in(&assets::pytorch_of(version)?, "ddp.py", ranks)?;
        Ok(launch.first_line("repeat(step, 3)").envs("GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1"))
    }

    /// `workloads/trainer.py` on real PyTorch and Hugging Face's Trainer.
    pub fn trainer(ranks: usize) -> Result<Self> {
        let launch = Self::python_in(&assets::frameworks()?, "trainer.py", ranks)?.first_line("train(3)");
        Ok(launch.envs(assets::FRAMEWORKS_OFFLINE).envs("OMP_NUM_THREADS=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"))
    }

    /// `workloads/bare.py` on this Python, the newest libnccl and the CUDA double.
    pub fn bare(python: &Path, ranks: usize) -> Result<Self> {
        let mut launch = Self::new(repository().join("tests/workloads/bare.py"), ranks).under([python, "-B".as_ref()]);
        launch.env.extend(nccl_settings());
        let launch = launch.env("LD_PRELOAD", std::env::join_paths(super::cuda::for_nccl()?)?);
        Ok(launch.env("WORKLOAD_NCCL", assets::nccl(assets::NCCL_NEWEST, Arch::HOST)?).first_line("step()"))
    }

    /// [`Self::ddp`], which dumps its Flight Recorder when it is asked to.
    pub fn remembering_ddp(ranks: usize) -> Result<Self> {
        Ok(Self::ddp(ranks)?.first_line("import dumps; dumps.serve('gloo'); repeat(step, 3)"))
    }

    /// The first of two hosts' torchrun, each for two ranks. The second never comes, so no rank starts.
    pub fn lone_torchrun() -> Result<Self> {
        Ok(Self::ddp(0)?.under_torchrun("--master-addr=127.0.0.1 --nnodes=2 --node-rank=0 --nproc-per-node=2"))
    }

    /// [`Self::ddp`] under torchrun, with its master at `127.0.0.1:29500`.
    pub fn torchrun(ranks: usize) -> Result<Self> {
        Ok(Self::ddp(ranks)?.under_torchrun(&format!("{MASTER} --nproc-per-node={ranks}")))
    }

    /// [`Self::ddp`] under `sbatch`, srun and torchrun, with two ranks on each node of a new [`Cluster`].
    pub fn sbatch() -> Result<Self> {
        let cluster = Cluster::start()?;
        let launch = Self::ddp(4)?.under_torchrun("--master-addr=n01 --nnodes=2 --nproc-per-node=2");
        let launch =
            launch.under([cluster.batch_script()]).under(["sbatch", "--wait", "--nodes=2", "--output=/dev/null"]);
        let launch = launch.on(&cluster.login);
        Ok(Self { cluster: Some(Arc::new(cluster)), ..launch })
    }

    /// [`Self::ddp`] under `torch.multiprocessing.spawn`, so that no process has a rank in its variables.
    pub fn spawned(ranks: usize) -> Result<Self> {
        let mut launch = Self::ddp(ranks)?.env("WORKLOAD_RANKS", ranks.to_string());
        launch.argv[1] = repository().join("tests/workloads/spawned.py").into();
        Ok(Self { has_launcher: true, ..launch })
    }

    fn under_torchrun(mut self, options: &str) -> Self {
        self.argv
            .splice(1..1, ["-m", "torch.distributed.run"].into_iter().chain(options.split(' ')).map(OsString::from));
        Self { has_launcher: true, ..self }
    }

    /// One shell starts all the ranks, as in a container.
    pub fn started_by_a_shell(self) -> Self {
        let line = format!(
            r#"for rank in $(seq 0 {}); do RANK=$rank WORLD_SIZE={} "$@" & done; wait"#,
            self.ranks - 1,
            self.ranks
        );
        Self { has_launcher: true, ..self.under(["sh", "-c", &line, "sh"]) }
    }

    /// Starts it among that host's processes, on a network of its own.
    pub fn on(self, host: &Host) -> Self {
        self.under(host.entrance())
    }

    /// `workloads/npu.py` on real PyTorch, the real torch_npu and the CANN double.
    pub fn npu() -> Result<Self> {
        Self::npus(1)
    }

    pub fn npus(ranks: usize) -> Result<Self> {
        Self::npus_with(&assets::torch_npu_version(), ranks)
    }

    pub fn npus_with(version: &str, ranks: usize) -> Result<Self> {
        let assets::TorchNpu { pytorch, wheel } = assets::torch_npu(version)?;
        let home = super::cann::home(&wheel.join("torch_npu/lib/libtorch_npu.so"))?;
        let launch = Self::python_in(&pytorch, "npu.py", ranks)?
            .first_line("prepare(0)")
            .env("PYTHONPATH", wheel)
            .env("LD_LIBRARY_PATH", home.join("lib64"));
        Ok(launch.env("ASCEND_OPP_PATH", home.join("opp")).env("ASCEND_HOME_PATH", home))
    }

    /// A script of `workloads/`, in the environment with this prefix.
    pub fn python_in(prefix: &Path, script: &str, ranks: usize) -> Result<Self> {
        let launch = Self::new(repository().join("tests/workloads").join(script), ranks);
        Ok(launch
            .under([prefix.join("bin/python")])
            .env("PYTHONDONTWRITEBYTECODE", "")
            .env("PYTHONPYCACHEPREFIX", assets::cache_dir()?.join("pycache")))
    }

    /// `workloads/functions.cc`, which needs no library.
    pub fn functions(ranks: usize) -> Result<Self> {
        Ok(Self::new(functions().build()?, ranks))
    }

    /// `workloads/toy.cc`, which is its own library.
    pub fn toy(ranks: usize) -> Result<Self> {
        Ok(Self::new(Compile::new("toy").source("workloads/toy.cc").args(CPP).build()?, ranks))
    }

    /// Any program that obeys `workloads/script.h`.
    pub fn new(program: impl AsRef<OsStr>, ranks: usize) -> Self {
        let argv = vec![program.as_ref().to_owned()];
        Self {
            ranks,
            has_launcher: false,
            first_line: String::new(),
            warm_up: "",
            cluster: None,
            argv,
            env: Vec::new(),
        }
    }

    pub fn env(mut self, key: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((key.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Sets each `KEY=value` of a list with spaces between.
    pub fn envs(self, settings: &str) -> Self {
        settings
            .split(' ')
            .filter_map(|word| word.split_once('='))
            .fold(self, |launch, (key, value)| launch.env(key, value))
    }

    /// Loads a library after those that are preloaded already, in place of the one that has its name.
    pub fn preloading(self, library: &Path) -> Self {
        let preloaded = self.env.iter().rfind(|(key, _)| key == "LD_PRELOAD");
        let mut list = preloaded.map(|(_, list)| list.clone()).unwrap_or_default();
        list.push(":");
        list.push(library);
        self.env("LD_PRELOAD", list)
    }

    /// Replaces the line that `start` runs on every rank, which loads the library and makes `world`.
    pub fn first_line(self, line: &str) -> Self {
        Self { first_line: line.to_owned(), ..self }
    }

    /// Starts each process through another program, such as a shell, `unshare` or `tracer run`.
    pub fn under(mut self, wrapper: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.argv.splice(..0, wrapper.into_iter().map(|word| word.as_ref().to_owned()));
        self
    }

    /// Starts the processes, and returns once every rank has run the first line.
    pub fn start(&self) -> Result<Job> {
        let mut job = self.spawn()?;
        job.connect()?;
        Ok(job)
    }

    /// Starts the processes and does not wait for them; see [`Job::connect`].
    pub fn spawn(&self) -> Result<Job> {
        Job::spawn(self)
    }

    pub(super) fn command(&self, dir: &Path, rank: usize) -> Command {
        let mut command = Command::new(&self.argv[0]);
        command.args(&self.argv[1..]).env("CUDA_DOUBLE_FABRIC", dir.join("fabric"));
        // A killed job then leaves nothing outside its own folder.
        for key in ["WORKLOAD_DIR", "TMPDIR", "OMPI_MCA_btl_sm_backing_directory"] {
            command.env(key, dir);
        }
        if !self.has_launcher {
            command.envs(
                [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", self.ranks)].map(|(key, n)| (key, n.to_string())),
            );
        }
        command.envs(self.env.iter().map(|(key, value)| (key, value)));
        command
    }
}

/// With no port, torchrun meets at the host's name, which need not resolve, and gives the job a random name.
pub(super) const MASTER: &str = "--master-addr=127.0.0.1 --master-port=29500";
pub(super) const CPP: [&str; 3] = ["-std=c++17", "-O1", "-pthread"];
const UCC_ENV: &str = "UCX_TLS=self,sm UCC_TLS=ucp,self UCC_CLS=basic UCX_WARN_UNUSED_ENV_VARS=n";

pub fn functions() -> Compile {
    Compile::new("functions").source("workloads/functions.cc").args(CPP).arg("-ldl")
}

/// A small library with the function `plugged`.
pub fn plugged() -> Compile {
    Compile::new("libplugged.so").source("workloads/plugged.c").shared()
}

/// The variables under which PyTorch's CUDA build runs on the double. It also needs `$CUDA_DOUBLE_FABRIC`.
pub fn on_cuda_double() -> Result<Vec<(String, OsString)>> {
    on_cuda_double_in(&assets::pytorch()?)
}

fn on_cuda_double_in(prefix: &Path) -> Result<Vec<(String, OsString)>> {
    let packages = assets::site_packages(prefix)?;
    // PyTorch finds NVIDIA's libraries by a path of its own, which only preloading overrides.
    let preload = std::env::join_paths(super::cuda::for_pytorch(&packages)?)?;
    let mut variables = nccl_settings();
    variables.extend([
        ("LD_PRELOAD".into(), preload),
        ("OMP_NUM_THREADS".into(), "1".into()),
        ("PYTHONDONTWRITEBYTECODE".into(), "".into()),
        ("PYTHONPYCACHEPREFIX".into(), assets::cache_dir()?.join("pycache").into()),
    ]);
    Ok(variables)
}

/// What keeps NCCL to the hardware that the double has.
fn nccl_settings() -> Vec<(String, OsString)> {
    let settings = [
        ("NCCL_DEBUG", "WARN"),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
        ("NCCL_P2P_DISABLE", "1"),
        ("NCCL_NVLS_ENABLE", "0"),
        ("NCCL_CUMEM_ENABLE", "0"),
        ("NCCL_CUMEM_HOST_ENABLE", "0"),
        ("NCCL_BUFFSIZE", "1048576"),
    ];
    let mut variables: Vec<_> = settings.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    variables.push(("NCCL_TOPO_FILE".into(), repository().join("tests/doubles/cuda/topology.xml").into()));
    variables
}
