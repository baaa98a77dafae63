//! The standard library's source, for targets that have no ready-made one here.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tracer_tests::assets::conda;
use tracer_tests::command::CommandExt;
use tracer_tests::repository;

const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// From the toolchain if rustup can add it there, and else from conda-forge.
pub fn library() -> Result<PathBuf> {
    let own = Path::new(Command::new("rustc").args(["--print", "sysroot"]).read()?.trim()).join(LIBRARY);
    if own.exists() || Command::new("rustup").args(["component", "add", "rust-src"]).read().is_ok() {
        return Ok(own);
    }
    let version = Command::new("rustc").arg("--version").read()?;
    let version = version.split(' ').nth(1).context("rustc gave no version")?;
    Ok(conda(&[&format!("rust-src={version}")])?.join(LIBRARY))
}

/// Lets a stable cargo take `-Zbuild-std`.
pub fn enable<'a>(cargo: &'a mut Command, library: &Path) -> &'a mut Command {
    cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
}

/// Flags that keep this machine's folders out of what is built.
pub fn remapped_paths(library: &Path) -> Vec<String> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")));
    let registries = home.and_then(|home| fs::read_dir(home.join("registry/src")).ok()).into_iter().flatten().flatten();
    let folders = registries.map(|registry| (registry.path(), "crates"));
    (folders.chain([(library.into(), "library"), (repository().into(), ".")]))
        .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()))
        .collect()
}
