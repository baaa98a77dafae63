//! `cargo xtask dist`.

mod trial;
mod wheel;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tracer_tests::assets::{Arch, cache_dir, system, venv};
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::repository;
use tracer_tests::tracer::{binary, cargo};

use crate::{root, rust_src};

/// That of CentOS 7, and the oldest that Rust runs on.
const GLIBC: &str = "2.17";
const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Options {
    /// Where to leave them
    #[arg(short, long, default_value = "dist")]
    output: PathBuf,
    /// Only for this machine's architecture
    #[arg(long)]
    host_only: bool,
    /// Then install each one, and the checkout's last commit by its git URL, and trace a job with it under sudo
    #[arg(long = "try")]
    is_tried: bool,
}

/// What is made for one architecture.
struct Packages {
    tarball: PathBuf,
    debian: PathBuf,
    wheel: PathBuf,
}

impl Packages {
    fn in_folder(folder: &Path, arch: Arch) -> Self {
        Self {
            tarball: folder.join(format!("{}.tar.gz", folder_in_tarball(arch))),
            debian: folder.join(format!("tracer_{VERSION}_{}.deb", arch.debian_name())),
            wheel: folder.join(wheel::file_name(arch)),
        }
    }
}

fn folder_in_tarball(arch: Arch) -> String {
    format!("tracer-{VERSION}-{}-linux", arch.name())
}

pub fn run(Options { output, host_only, is_tried }: Options) -> Result<()> {
    if is_tried && root::is_ready() {
        return trial::run(&Packages::in_folder(&output.canonicalize()?, Arch::HOST));
    }
    system(&["dpkg", "binutils"])?;
    fs::create_dir_all(&output)?;
    for arch in [Arch::X86_64, Arch::Aarch64].into_iter().filter(|&arch| !host_only || arch == Arch::HOST) {
        let Packages { tarball, debian: package, wheel } = Packages::in_folder(&output, arch);
        let program = build(arch)?;
        let stage = tempfile::tempdir()?;
        let name = folder_in_tarball(arch);
        lay_out(&program, &stage.path().join(&name))?;
        Command::new("tar")
            .args(["--owner=0", "--group=0", "--sort=name", "-czf"])
            .arg(&tarball)
            .arg("-C")
            .arg(stage.path())
            .arg(&name)
            .read()?;
        debian(arch, &stage.path().join(name), &stage.path().join("deb"), &package)?;
        wheel::pack(&program, arch, &output)?;
        announce(format_args!("Wrote {}, {} and {}", tarball.display(), package.display(), wheel.display()));
    }
    if is_tried {
        trial::install_from_git()?;
        root::rerun_with(&["--workspace"])?;
    }
    Ok(())
}

/// Zig links against the symbols of an old glibc, for either architecture.
pub fn build(arch: Arch) -> Result<PathBuf> {
    let (tools, library) = (venv(&["cargo-zigbuild==0.20.1", "ziglang==0.13.0"])?.join("bin"), rust_src::library()?);
    let (target, folder) = (format!("{}-unknown-linux-gnu", arch.name()), cache_dir()?.join("dist-target"));
    let path = env::join_paths([tools].into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))?;
    cargo().args(["fetch", "--locked"]).run()?;
    let mut command = cargo();
    command.args([
        "zigbuild",
        "--release",
        "--locked",
        "--package=tracer",
        "--config=profile.release.strip=true",
        "-Zbuild-std",
    ]);
    command.arg(format!("--target={target}.{GLIBC}")).arg("--target-dir").arg(&folder).env("PATH", path);
    rust_src::enable(command.env("CARGO_ENCODED_RUSTFLAGS", rust_src::remapped_paths(&library).join("\x1f")), &library)
        .run()?;

    let program = folder.join(target).join("release/tracer");
    let needs = Command::new("readelf").arg("--version-info").arg(&program).read()?;
    let minor = |version: &str| version.split(['.', ' ', ')']).nth(1)?.parse::<u32>().ok();
    let newest = needs.split("GLIBC_").skip(1).filter_map(minor).max();
    ensure!(newest <= minor(GLIBC), "{} needs glibc 2.{}", program.display(), newest.unwrap_or(0));
    Ok(program)
}

/// As under `/usr` or `/usr/local`.
fn lay_out(program: &Path, prefix: &Path) -> Result<()> {
    let install = |mode: &str, from: &Path, to: &str| {
        Command::new("install").args(["-D", "-m", mode]).arg(from).arg(prefix.join(to)).read().map(drop)
    };
    install("755", program, "bin/tracer")?;
    let unit = repository().join("deploy/tracer-agent.service");
    install("644", &unit, "lib/systemd/system/tracer-agent.service")?;
    // The tarball may be unpacked under any prefix that systemd searches.
    fs::write(
        prefix.join("lib/systemd/system/tracer-agent.service"),
        fs::read_to_string(unit)?.replace("=/usr/bin/tracer", "=tracer"),
    )?;
    Command::new(binary()).arg("manual").arg(prefix.join("share")).read()?;
    Command::new("gzip").args(["-9nr"]).arg(prefix.join("share/man")).read()?;
    fs::create_dir_all(prefix.join("share/doc/tracer"))?;
    let documents =
        ["README.md", "LICENSE-APACHE", "LICENSE-MIT", "docs", "deploy"].map(|name| repository().join(name));
    Command::new("cp").arg("-r").args(documents).arg(prefix.join("share/doc/tracer")).read()?;
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(prefix).read().map(drop)
}

/// It enables no service: the agent starts when its settings have been looked at.
fn debian(arch: Arch, prefix: &Path, root: &Path, package: &Path) -> Result<()> {
    ["DEBIAN", "etc/tracer"].iter().try_for_each(|folder| fs::create_dir_all(root.join(folder)))?;
    fs::rename(prefix, root.join("usr"))?;
    fs::copy(repository().join("deploy/agent.toml"), root.join("etc/tracer/agent.toml"))?;
    let control = format!(
        "Package: tracer\nVersion: {VERSION}\nArchitecture: {}\nMaintainer: The tracer project\nSection: admin\nPriority: optional\n\
         Depends: libc6 (>= {GLIBC})\nDescription: attach to a running training job, trace it, and name the rank at fault\n",
        arch.debian_name()
    );
    fs::write(root.join("DEBIAN/control"), control)?;
    fs::write(root.join("DEBIAN/conffiles"), "/etc/tracer/agent.toml\n")?;
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(root).read()?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zxz", "--build"])
        .args([root, package])
        .read()
        .map(drop)
        .context("cannot make the package")
}
