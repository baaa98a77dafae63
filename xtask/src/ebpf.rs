//! `cargo xtask build-ebpf`: remakes the committed eBPF objects.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use tracer_tests::assets::{cache_dir, cached, system};
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::repository;
use tracer_tests::tracer::cargo;

use crate::rust_src;

const OBJECTS: &str = "tracer/src/capture/objects";
/// The major version of the LLVM inside rustc, which the linker must match.
const LLVM: &str = "22";
const LINKER: &str = "0.13.0";

pub fn run() -> Result<()> {
    let path = path_with_linker()?;
    let library = rust_src::library()?;
    let target = cache_dir()?.join("ebpf-target");
    let objects = repository().join(OBJECTS);
    fs::create_dir_all(&objects)?;
    for arch in ["x86_64", "aarch64"] {
        // Linux 5.10 has neither the atomics nor all the 32-bit jumps of later instruction sets.
        let mut flags = vec![format!("--cfg=bpf_target_arch=\"{arch}\""), "-Ctarget-cpu=v2".into()];
        flags.extend(rust_src::remapped_paths(&library));
        let mut command = cargo();
        rust_src::enable(&mut command, &library)
            .current_dir(repository().join("tracer-ebpf"))
            .env("PATH", &path)
            .env("CARGO_TARGET_DIR", target.join(arch))
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .args(["build", "--release", "--locked", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
            .run()?;
        let built = target.join(arch).join("bpfel-unknown-none/release/libtracer_ebpf.so");
        fs::write(objects.join(format!("{arch}.o")), fs::read(built)?)?;
    }
    Ok(fs::write(objects.join("sources.sha256"), source_hash()?)?)
}

fn path_with_linker() -> Result<OsString> {
    let mut folders: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    folders.insert(0, format!("/usr/lib/llvm-{LLVM}/bin").into());
    let path = env::join_paths(&folders)?;
    if Command::new("bpf-linker").env("PATH", &path).arg("--version").read().is_ok() {
        return Ok(path);
    }
    system(&[&format!("llvm-{LLVM}-dev")])?;
    let root = cached(&format!("bpf-linker-{LINKER}"), |root| {
        announce(format_args!("Building bpf-linker {LINKER} from crates.io into {}", root.display()));
        cargo()
            .env("PATH", &path)
            .args(["install", &format!("bpf-linker@{LINKER}"), "--no-default-features"])
            .args([&format!("--features=llvm-{LLVM}"), "--root"])
            .arg(root)
            .run()
    })?;
    folders.insert(0, root.join("bin"));
    Ok(env::join_paths(folders)?)
}

/// A digest of everything that the objects are made from.
fn source_hash() -> Result<String> {
    let mut files = vec![PathBuf::from("tracer-ebpf/Cargo.toml"), "tracer-ebpf/Cargo.lock".into()];
    for folder in ["tracer-common/src", "tracer-ebpf/src"] {
        for entry in fs::read_dir(repository().join(folder))? {
            files.push(Path::new(folder).join(entry?.file_name()));
        }
    }
    files.sort();
    let mut digest = Sha256::new();
    for file in files {
        digest.update(file.as_os_str().as_encoded_bytes());
        digest.update(fs::read(repository().join(&file)).with_context(|| format!("cannot read {}", file.display()))?);
    }
    Ok(format!("{:x}\n", digest.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_objects_are_made_from_these_sources() {
        let committed = fs::read_to_string(repository().join(OBJECTS).join("sources.sha256")).unwrap();
        assert_eq!(committed, source_hash().unwrap(), "the objects are stale; run `cargo xtask build-ebpf`");
    }

    #[test]
    fn the_committed_objects_name_no_folder_of_the_machine_that_built_them() {
        for arch in ["x86_64", "aarch64"] {
            let object = fs::read(repository().join(OBJECTS).join(format!("{arch}.o"))).unwrap();
            let text = String::from_utf8_lossy(&object);
            for folder in ["/home/", "/root/", "/opt/", "/tmp/", "/usr/", ".cargo", "registry"] {
                assert!(!text.contains(folder), "{arch}.o holds {folder}");
            }
        }
    }
}
