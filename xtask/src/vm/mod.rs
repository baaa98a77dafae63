//! `cargo xtask vm`: the core end-to-end tests under QEMU, with no network and no acceleration.

mod debian;
mod image;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use serde_json::Value;
use tracer_tests::assets::{self, Arch, cache_dir, system};
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::job::{Launch, functions, plugged};
use tracer_tests::repository;
use tracer_tests::tracer::cargo;

use crate::rust_src;
use image::Image;

/// Its name, its series of Linux, the release of Debian that has that, and its architecture.
const MACHINES: [(&str, &str, &str, Arch); 6] = [
    ("5.10", "5.10", "bullseye", Arch::X86_64),
    ("6.1", "6.1", "bookworm", Arch::X86_64),
    ("6.12", "6.12", "trixie", Arch::X86_64),
    ("5.10-arm64", "5.10", "bullseye", Arch::Aarch64),
    ("6.1-arm64", "6.1", "bookworm", Arch::Aarch64),
    ("6.12-arm64", "6.12", "trixie", Arch::Aarch64),
];
const ENGINE_TESTS: &str = "capture:: containers::a_deleted safety::a_stopped";
const UCC: &str = "1.5.1";
const NCCL: &str = "2.27.5";
const PASSED: &str = "every test passed in the guest";

#[derive(clap::Args)]
pub struct Options {
    /// The machines to boot [default: all]
    #[arg(value_parser = PossibleValuesParser::new(MACHINES.map(|machine| machine.0)))]
    machines: Vec<String>,
    /// The tests to run there [default: the engine's, with some of UCC's on x86-64 and of NCCL's on arm64]
    #[arg(long)]
    tests: Option<String>,
    /// Build the workloads for the guest, and print the folder of their libraries
    #[arg(long, hide = true)]
    workloads: bool,
}

pub fn run(Options { machines, tests, workloads }: Options) -> Result<()> {
    if workloads {
        functions().build()?;
        plugged().build()?;
        plugged().arg("-O0").build()?;
        plugged().args(["-O0", "-DSHIFTED"]).build()?;
        let folder = match Arch::of_workloads() {
            Arch::X86_64 => Launch::ucc(UCC, 1).and(assets::ucc(UCC))?,
            arch @ Arch::Aarch64 => {
                Launch::nccl_at(&assets::nccl(NCCL, arch)?, 1).and(assets::wheel("nvidia-nccl-cu12", NCCL, arch))?
            }
        };
        println!("{}", folder.display());
        return Ok(());
    }
    let mut failed = Vec::new();
    for (name, series, suite, arch) in
        MACHINES.into_iter().filter(|it| machines.is_empty() || machines.iter().any(|name| name == it.0))
    {
        let (kernel, initramfs) =
            (debian::kernel(series, suite, arch)?, tempfile::NamedTempFile::new_in(cache_dir()?)?);
        let own = match arch {
            Arch::X86_64 => "ucc::all_sixteen ucc::a_collective_that_times_out",
            Arch::Aarch64 => "nccl::a_late_attach nccl::communicators_made",
        };
        pack(arch, &kernel, tests.as_ref().unwrap_or(&format!("{ENGINE_TESTS} {own}")), initramfs.path())?;
        announce(format_args!("Booting Linux {name}"));
        failed.extend((!boot(arch, &kernel, initramfs.path())?).then_some(name));
    }
    ensure!(failed.is_empty(), "tests failed on {}", failed.join(", "));
    Ok(())
}

/// `tracer`, and the program of the end-to-end tests.
fn build(arch: Arch) -> Result<[PathBuf; 2]> {
    let mut command = cargo();
    command.args([
        "build",
        "--workspace",
        "--bin=tracer",
        "--test=e2e",
        "--features=tracer/lab",
        "--message-format=json-render-diagnostics",
    ]);
    if arch != Arch::HOST {
        let (triple, target) = (format!("{}-linux-gnu", arch.name()), format!("{}-unknown-linux-gnu", arch.name()));
        system(&[&format!("g++-{}", triple.replace('_', "-"))])?;
        command
            .args(["-Zbuild-std", "--target", &target, "--config"])
            .arg(format!("target.{target}.linker='{triple}-gcc'"));
        // Building the standard library would make the host's own builds stale.
        command.arg("--target-dir").arg(cache_dir()?.join("guest-target"));
        rust_src::enable(&mut command, &rust_src::library()?);
    }
    let output = command.stderr(Stdio::inherit()).output()?;
    let messages: Vec<_> =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten().collect();
    let find = |name: &str| {
        messages
            .iter()
            .filter(|it| it["target"]["name"] == name)
            .find_map(|it| it["executable"].as_str())
            .map(PathBuf::from)
    };
    find("tracer").zip(find("e2e")).map(Into::into).context("the guest's programs do not build")
}

fn pack(arch: Arch, kernel: &Path, tests: &str, to: &Path) -> Result<()> {
    // The guest has no compiler, so it finds its workloads ready in a cache of its own.
    let cache = cache_dir()?.join(format!("guest-{}", arch.name()));
    let mut prepare = Command::new(env::current_exe()?);
    prepare.args(["vm", "--workloads"]).env("TRACER_CACHE", &cache).env("TRACER_TEST_ARCH", arch.name());
    let (prefix, [tracer, e2e]) = (PathBuf::from(prepare.read()?.trim()), build(arch)?);

    let mut image = Image::new(arch, &prefix)?;
    let is_built = |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"build-"));
    let is_needed =
        |path: &PathBuf| ["_basic", "_cpu", "_self", "_ucp"].iter().any(|part| path.to_string_lossy().contains(part));
    let entries = |folder: &Path| {
        Ok::<_, anyhow::Error>(fs::read_dir(folder)?.flatten().map(|entry| entry.path()).collect::<Vec<_>>())
    };
    let libraries = match arch {
        Arch::X86_64 => entries(&prefix.join("lib/ucc"))?.into_iter().filter(is_needed).collect(),
        Arch::Aarch64 => vec![prefix.join("nvidia/nccl/lib"), repository().join("tests/doubles/cuda")],
    };
    (entries(&cache)?.into_iter().filter(is_built))
        .chain(libraries)
        .chain([prefix.join(".complete"), repository().join("tests/workloads")])
        .try_for_each(|path| image.add(&path))?;
    [(tracer, "/bin/tracer"), (e2e, "/bin/e2e"), (kernel.join("busybox"), "/bin/busybox")]
        .iter()
        .try_for_each(|(from, to)| image.add_as(from, to.as_ref()))?;
    let init = format!(
        "#!/bin/busybox sh\n/bin/busybox --install -s /bin\nmkdir -p /proc /sys /dev /tmp\nmount -t proc none /proc\nmount -t sysfs none /sys\n\
         mount -t devtmpfs none /dev\nmkdir /dev/shm\nip link set lo up\nexport PATH=/bin TRACER_BIN=/bin/tracer TRACER_CACHE='{}'\n\
         export TRACER_UCC_VERSIONS={UCC} TRACER_NCCL_VERSIONS={NCCL}\n\
         uname -rm\ntracer doctor\ne2e --test-threads=1 --color=never {tests} && echo {PASSED}\npoweroff -f\n",
        cache.display()
    );
    image.pack(&init, to)
}

/// Says whether the tests passed.
fn boot(arch: Arch, kernel: &Path, initramfs: &Path) -> Result<bool> {
    let (package, machine, console) = match arch {
        Arch::X86_64 => ("qemu-system-x86", "-machine q35 -cpu max", "ttyS0"),
        Arch::Aarch64 => ("qemu-system-arm", "-machine virt -cpu cortex-a72", "ttyAMA0"),
    };
    system(&[package])?;
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", "20m", &format!("qemu-system-{}", arch.name())]).args(machine.split(' '));
    qemu.args("-accel tcg -smp 2 -m 3G -nic none -nographic -no-reboot -kernel".split(' ')).arg(kernel.join("vmlinuz"));
    qemu.arg("-initrd").arg(initramfs).arg("-append").arg(format!("console={console} quiet panic=-1 mitigations=off"));
    let mut child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let lines = std::io::BufRead::split(std::io::BufReader::new(child.stdout.take().context("it has a pipe")?), b'\n');
    // The firmware's own output would clear the screen.
    let lines = lines.map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).replace(char::is_control, ""));
    let has_passed = lines.inspect(|line| println!("{line}")).filter(|line| line == PASSED).count() == 1;
    Ok(child.wait()?.success() && has_passed)
}
