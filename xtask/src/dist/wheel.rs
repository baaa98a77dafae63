//! A wheel that holds the program and no Python. pip puts it among the environment's scripts.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tracer_tests::assets::{Arch, venv};
use tracer_tests::command::CommandExt;
use tracer_tests::repository;

use super::{GLIBC, VERSION};

const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

/// Before 20.3, pip knows only the second name for that glibc.
fn platforms(arch: Arch) -> [String; 2] {
    [format!("manylinux2014_{}", arch.name()), format!("manylinux_{}_{}", GLIBC.replace('.', "_"), arch.name())]
}

pub fn file_name(arch: Arch) -> String {
    format!("tracer-{VERSION}-py3-none-{}.whl", platforms(arch).join("."))
}

pub fn pack(program: &Path, arch: Arch, output: &Path) -> Result<()> {
    let stage = tempfile::tempdir()?;
    let script = stage.path().join(format!("tracer-{VERSION}.data/scripts/tracer"));
    Command::new("install").args(["-D", "-m", "755"]).arg(program).arg(script).read()?;

    let info = stage.path().join(format!("tracer-{VERSION}.dist-info"));
    fs::create_dir_all(info.join("licenses"))?;
    for licence in LICENCES {
        fs::copy(repository().join(licence), info.join("licenses").join(licence))?;
    }
    let licence_files = LICENCES.map(|name| format!("License-File: {name}\n")).concat();
    let metadata = format!(
        "Metadata-Version: 2.4\nName: tracer\nVersion: {VERSION}\n\
         Summary: Attach to a running training job, trace it, and name the rank at fault\n\
         License-Expression: {}\n{licence_files}Description-Content-Type: text/markdown\n\n{}",
        env!("CARGO_PKG_LICENSE"),
        fs::read_to_string(repository().join("README.md"))?
    );
    fs::write(info.join("METADATA"), metadata)?;
    let tags = platforms(arch).map(|platform| format!("Tag: py3-none-{platform}\n")).concat();
    fs::write(info.join("WHEEL"), format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\n{tags}"))?;

    let mut wheel = Command::new(venv(&["wheel==0.45.1"])?.join("bin/wheel"));
    wheel.arg("pack").arg(stage.path()).arg("--dest-dir").arg(output).read().map(drop)
}
