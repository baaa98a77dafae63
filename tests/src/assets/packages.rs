//! Packages from PyPI, conda-forge and the distribution.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::{cache_dir, cached, key, lock};
use crate::command::{CommandExt, announce, as_root};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    /// What the workloads are built for: `$TRACER_TEST_ARCH`, which `cargo xtask vm` sets, or else this machine.
    pub fn of_workloads() -> Self {
        let wanted = std::env::var("TRACER_TEST_ARCH").unwrap_or_default();
        [Self::X86_64, Self::Aarch64].into_iter().find(|arch| arch.name() == wanted).unwrap_or(Self::HOST)
    }

    pub fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }
}

/// Wheels are unpacked for their native libraries, so the choice must not depend on the machine's own Python.
const WHEEL_PYTHON: &str = "3.11";

/// A PyPI wheel, without its dependencies, unpacked. Returns the folder that would be `site-packages`.
pub fn wheel(name: &str, version: &str, arch: Arch) -> Result<PathBuf> {
    let arch = arch.name();
    cached(&format!("wheel-{name}-{version}-{arch}"), |dir| {
        let python = venv(&[])?.join("bin/python");
        announce(format_args!("Downloading {name} {version} for {arch} from PyPI into {}", dir.display()));
        let download = tempfile::tempdir_in(dir)?;
        // pip does not infer the older tags from a `manylinux_2_N` one.
        let glibc_tags = (17..=39).rev().map(|minor| format!("manylinux_2_{minor}"));
        let tags = glibc_tags.chain(["manylinux2014".to_owned()]).map(|tag| format!("--platform={tag}_{arch}"));
        Command::new(&python)
            .args(["-m", "pip", "download", "--no-cache-dir", "--no-deps", "--only-binary=:all:"])
            .args(["--python-version", WHEEL_PYTHON])
            .args(tags)
            .arg("--dest")
            .arg(download.path())
            .arg(format!("{name}=={version}"))
            .read()?;
        let file = fs::read_dir(&download)?.next().context("pip downloaded nothing")??.path();
        Command::new(&python).args(["-m", "zipfile", "--extract"]).arg(file).arg(dir).read()?;
        Ok(())
    })
}

/// A Python virtual environment with these pip requirements. Returns its prefix; programs are in `bin`.
pub fn venv(requirements: &[&str]) -> Result<PathBuf> {
    cached(&format!("venv-{}", key(requirements)), |dir| {
        if Command::new("python3").args(["-c", "import ensurepip, venv"]).read().is_err() {
            system(&["python3", "python3-venv"])?;
        }
        Command::new("python3").args(["-m", "venv"]).arg(dir).read()?;
        if !requirements.is_empty() {
            announce(format_args!("Downloading {} from PyPI into {}", requirements.join(" "), dir.display()));
            let pip = ["-m", "pip", "install", "--no-cache-dir", "--no-compile"];
            Command::new(dir.join("bin/python")).args(pip).args(requirements).read()?;
        }
        Ok(())
    })
}

const RATTLER: &str = "py-rattler==0.30.0";

/// A conda-forge environment that meets these specs, such as `ucc=1.8.0`. Returns its prefix.
pub fn conda(specs: &[&str]) -> Result<PathBuf> {
    let foreign = Some(Arch::of_workloads()).filter(|&arch| arch != Arch::HOST);
    cached(&format!("conda-{}", key(specs)), |dir| {
        let python = venv(&[RATTLER])?.join("bin/python");
        announce(format_args!("Downloading {} from conda-forge into {}", specs.join(" "), dir.display()));
        let downloads = cache_dir()?.join("conda-downloads");
        let platform = foreign.map_or("", |arch| if arch == Arch::Aarch64 { "linux-aarch64" } else { "linux-64" });
        Command::new(python)
            .args(["-c", include_str!("conda.py")])
            .arg(dir)
            .arg(downloads)
            .arg(platform)
            .args(specs)
            .read()?;
        Ok(())
    })
}

/// The latest version of a package that conda-forge has for this machine.
pub fn latest_in_conda(package: &str) -> Result<String> {
    let script = "import asyncio, os, rattler, sys\n\
                  platform = rattler.Platform.current()\n\
                  query = rattler.Gateway().query(['conda-forge'], [platform], [sys.argv[1]], recursive=False)\n\
                  print(max(record.version for record in asyncio.run(query)[0]), flush=True)\n\
                  os._exit(0)";
    Ok(Command::new(venv(&[RATTLER])?.join("bin/python")).args(["-c", script, package]).read()?.trim().into())
}

/// Installs those of these Debian packages that are missing.
///
/// Other distributions name their packages differently, so there it only says what is needed and trusts the user.
pub fn system(packages: &[&str]) -> Result<()> {
    if !Path::new("/usr/bin/apt-get").exists() {
        announce(format_args!("No apt-get here: install your equivalents of Debian's {}", packages.join(", ")));
        return Ok(());
    }
    let missing = || packages.iter().copied().filter(|package| !is_installed(package)).collect::<Vec<_>>();
    if missing().is_empty() {
        return Ok(());
    }
    let _lock = lock("apt")?;
    let missing = missing();
    if missing.is_empty() {
        return Ok(());
    }
    announce(format_args!("Installing {} with apt-get", missing.join(" ")));
    let apt = |args: &[&str]| {
        let mut command = as_root(&[("DEBIAN_FRONTEND", "noninteractive")], "apt-get");
        command.args(["--yes", "-oDPkg::Lock::Timeout=300"]).args(args);
        command
    };
    let install = || apt(&["install", "--no-install-recommends"]).args(&missing).read();
    // The package lists of a new machine are empty or stale.
    if let Err(error) = install().or_else(|_| apt(&["update"]).read().and_then(|_| install())) {
        bail!("{error:#}\nInstall {} by hand and try again", missing.join(", "));
    }
    Ok(())
}

/// A Debian package and what it needs that is not installed, unpacked, since installing it would start its service.
pub fn debian(package: &str) -> Result<PathBuf> {
    cached(&format!("debian-{package}"), |dir| {
        announce(format_args!("Downloading Debian's {package} into {}", dir.display()));
        let (_lock, archives) = (lock("apt")?, tempfile::tempdir_in(dir)?);
        fs::create_dir(archives.path().join("partial"))?;
        let download = || {
            let mut apt = Command::new("apt-get");
            apt.args([
                "install",
                "--yes",
                "--download-only",
                "--reinstall",
                "--no-install-recommends",
                "-oDebug::NoLocking=1",
            ]);
            apt.arg(format!("-oDir::Cache::archives={}", archives.path().display())).arg(package).read()
        };
        download().or_else(|_| as_root(&[], "apt-get").arg("update").read().and_then(|_| download()))?;
        let files = fs::read_dir(&archives)?.flatten().map(|entry| entry.path());
        files
            .filter(|path| path.extension().is_some_and(|it| it == "deb"))
            .try_for_each(|path| Command::new("dpkg-deb").arg("--extract").arg(path).arg(dir).read().map(drop))
    })
}

fn is_installed(package: &str) -> bool {
    let status = Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}\n", package]).read();
    status.is_ok_and(|status| status.lines().any(|line| line == "installed"))
}
