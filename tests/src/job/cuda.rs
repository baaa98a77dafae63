//! Builds the CUDA double: one driver that holds it all, and generated libraries that forward to it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::launch::CPP;
use crate::assets::{self, Compile, cached};
use crate::command::CommandExt;

const CORE: [&str; 9] =
    ["device", "fabric", "memory", "network", "profile", "properties", "redirect", "ring", "streams"];

/// The fields of NCCL's structures that `pytorch/plans.cc` reads, in the releases that have them.
const NCCL_FIELDS: [(&str, &[&str]); 8] = [
    ("ncclDevChannel", &[]),
    ("ncclConnFifo", &["size"]),
    ("ncclComm", &["commHash", "rank", "nRanks", "abortFlagDev"]),
    ("ncclKernelPlan", &["comm", "kernelArgsSize", "collTaskQueue", "p2pTaskQueue", "bcastTaskQueue", "proxyOpQueue"]),
    ("ncclProxyOp", &["enqNext", "channelId", "nsteps", "sliceSteps", "chunkSteps", "pattern", "root"]),
    ("ncclTaskColl", &["next", "func", "sendbuff", "recvbuff", "count", "root", "datatype"]),
    ("ncclTaskBcast", &["next", "sendbuff", "recvbuff", "count", "root"]),
    ("ncclTaskP2p", &["next", "func", "root", "bytes"]),
];

/// The libraries that `workloads/nccl.cc` links to: the runtime, the driver and NVML.
pub fn for_nccl() -> Result<[PathBuf; 3]> {
    let driver = Driver::build(&["expectations"], 12040, |compile| compile)?;
    let runtime = driver.front("libcudart.so.12", &driver.implemented)?;
    Ok([runtime, driver.path, nvml()?])
}

/// What PyTorch must be made to load in place of NVIDIA's libraries, which are in this `site-packages`.
pub fn for_pytorch(packages: &Path) -> Result<Vec<PathBuf>> {
    let toolkit = packages.join("nvidia/cu13");
    let layout = nccl_layout(&packages.join("nvidia/nccl/lib/libnccl.so.2"))?;
    let sources = ["pytorch/blas", "pytorch/plans", "pytorch/properties"];
    let driver = Driver::build(&sources, 13000, |compile| {
        compile.arg("-I").arg(layout).arg("-isystem").arg(toolkit.join("include"))
    })?;
    let mut libraries = vec![driver.path.clone(), nvml()?];
    for name in ["libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13"] {
        libraries.push(driver.front(name, &exports(&toolkit.join("lib").join(name))?)?);
    }
    Ok(libraries)
}

fn nvml() -> Result<PathBuf> {
    let nvml = Compile::new("libnvidia-ml.so.1").source("doubles/cuda/nvml.c");
    nvml.shared().arg("-Wl,-soname,libnvidia-ml.so.1").build()
}

struct Driver {
    path: PathBuf,
    /// The functions of other libraries that it has a body for.
    implemented: BTreeSet<String>,
}

impl Driver {
    fn build(more: &[&str], cuda_version: u32, configure: impl FnOnce(Compile) -> Compile) -> Result<Self> {
        let mut compile = Compile::new("libcuda.so.1");
        for file in CORE.iter().chain(more) {
            compile = compile.source(format!("doubles/cuda/{file}.cc"));
        }
        compile = compile.shared().args(CPP).arg(format!("-DCUDA_DOUBLE_VERSION={cuda_version}"));
        let path = configure(compile).args(["-Wl,-soname,libcuda.so.1", "-ldl"]).build()?;
        let implemented =
            exports(&path)?.iter().filter_map(|name| name.strip_prefix("double_")).map(From::from).collect();
        Ok(Self { path, implemented })
    }

    /// A library with these functions. Each calls its body in the driver, or else only succeeds.
    fn front(&self, soname: &str, functions: &BTreeSet<String>) -> Result<PathBuf> {
        // Every parameter is an integer or a pointer, so one signature serves.
        let arguments: Vec<_> = (0..16).map(|index| format!("a{index}")).collect();
        let parameters = format!("long {}", arguments.join(", long "));
        let arguments = arguments.join(", ");
        let mut source = String::new();
        for name in functions {
            if self.implemented.contains(name) {
                writeln!(source, "long double_{name}({parameters});")?;
                writeln!(source, "long {name}({parameters}) {{ return double_{name}({arguments}); }}")?;
            } else {
                writeln!(source, "long {name}(void) {{ return 0; }}")?;
            }
        }
        let folder = self.path.parent().context("a built file is in a folder")?;
        let front = Compile::new(soname).text("front.c", &source).shared().arg("-O1").arg(&self.path);
        // NVIDIA's symbols have the library's name as their version.
        front.arg(format!("-Wl,-soname,{soname},--default-symver,-rpath,{}", folder.display())).build()
    }
}

/// The functions that a library exports. The list is cached, for a guest that has no binutils.
fn exports(library: &Path) -> Result<BTreeSet<String>> {
    let folder =
        cached(&format!("build-exports-{}", assets::key([library.as_os_str().as_encoded_bytes()])), |folder| {
            assets::system(&["binutils"])?;
            let listing = Command::new("readelf").args(["--dyn-syms", "--wide"]).arg(library).read()?;
            Ok(fs::write(folder.join("listing"), listing)?)
        })?;
    let mut names = BTreeSet::new();
    for line in fs::read_to_string(folder.join("listing"))?.lines() {
        if let [_, _, _, "FUNC", "GLOBAL" | "WEAK", _, section, name, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
            && section != "UND"
        {
            names.insert(name.split('@').next().unwrap_or(name).to_owned());
        }
    }
    Ok(names)
}

/// A folder with `nccl_layout.h`, which has the size and the offsets of each of [`NCCL_FIELDS`] in this library.
fn nccl_layout(library: &Path) -> Result<PathBuf> {
    let key = assets::key([library.to_string_lossy().into_owned(), format!("{NCCL_FIELDS:?}")]);
    cached(&format!("nccl-layout-{key}"), |folder| {
        assets::system(&["gdb"])?;
        let mut gdb = Command::new("gdb");
        gdb.arg("-batch");
        for (structure, fields) in NCCL_FIELDS {
            gdb.arg("-ex").arg(format!(r##"printf "#define sizeof_{structure} %d\n", sizeof({structure})"##));
            for field in fields {
                let line = format!(r##""#define {structure}_{field} %d\n""##);
                gdb.arg("-ex").arg(format!("printf {line}, &(({structure}*) 0)->{field}"));
            }
        }
        Ok(fs::write(folder.join("nccl_layout.h"), gdb.arg(library).read()?)?)
    })
}
