//! The training frameworks, in an environment on top of PyTorch's CUDA build.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::{cached, key, pytorch};
use crate::command::{CommandExt, announce};

const REQUIREMENTS: [&str; 10] = [
    "accelerate==1.16.0",
    "deepspeed==0.20.4",
    "jax==0.10.2",
    "jaxlib==0.10.2",
    "jsonargparse[signatures]==5.0.0",
    "lightning==2.6.6",
    "megatron-core==0.16.1",
    "ray[train]==2.61.0",
    "setproctitle==1.3.8",
    "transformers==5.27.1",
];

/// Ray asks the clouds' metadata addresses where it runs, even with its usage reports off. These are the file and the
/// function that do so, and what the function returns on a machine that is in no cloud.
const CLOUD_LOOKUPS: [(&str, &str, &str); 2] = [
    ("ray/_common/usage/usage_lib.py", "get_cloud_from_metadata_requests", "'unknown'"),
    ("ray/_private/accelerators/tpu.py", "_get_tpu_metadata", "None"),
];

/// The settings, for `Launch::envs`, that keep the frameworks from reporting their use and from looking for a network.
pub const FRAMEWORKS_OFFLINE: &str = "DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 TPU_SKIP_MDS_QUERY=1 \
     RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo";

/// The prefix of an environment with DeepSpeed, Lightning, megatron-core, Trainer, Ray Train and JAX.
///
/// It imports PyTorch from [`pytorch`], so the CUDA double serves it too.
pub fn frameworks() -> Result<PathBuf> {
    let pytorch = pytorch()?;
    let name = key([&*pytorch.to_string_lossy(), &REQUIREMENTS.join(" "), &format!("{CLOUD_LOOKUPS:?}")]);
    cached(&format!("venv-{name}"), |dir| {
        announce(format_args!("Downloading {} from PyPI into {}", REQUIREMENTS.join(" "), dir.display()));
        Command::new(pytorch.join("bin/python")).args(["-m", "venv"]).arg(dir).read()?;
        let packages = site_packages(dir)?;
        fs::write(packages.join("pytorch.pth"), site_packages(&pytorch)?.as_os_str().as_encoded_bytes())?;
        let pip = ["-m", "pip", "install", "--no-cache-dir", "--no-compile"];
        Command::new(dir.join("bin/python")).args(pip).args(REQUIREMENTS).read()?;
        ensure!(!packages.join("torch").exists(), "a framework does not accept the PyTorch in {}", pytorch.display());
        disable_cloud_lookups(&packages)
    })
}

pub fn site_packages(prefix: &Path) -> Result<PathBuf> {
    let script = "import site; print(site.getsitepackages()[0])";
    Ok(Command::new(prefix.join("bin/python")).args(["-c", script]).read()?.trim().into())
}

/// Defines each function again at the end of its file, which reaches every process that Ray starts.
fn disable_cloud_lookups(packages: &Path) -> Result<()> {
    for (file, function, answer) in CLOUD_LOOKUPS {
        let path = packages.join(file);
        let source = fs::read_to_string(&path)?;
        ensure!(source.contains(&format!("\ndef {function}(")), "{file} has no {function}; find what replaced it");
        fs::write(&path, format!("{source}\n\ndef {function}(*args, **kwargs):\n    return {answer}\n"))?;
    }
    Ok(())
}
