//! `cargo xtask lint`.

use std::process::Command;

use anyhow::{Result, ensure};
use tracer_tests::assets::venv;
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::repository;
use tracer_tests::tracer::cargo;

/// The folder that each runs in, and its arguments.
const CARGO_CHECKS: [(&str, &str); 5] = [
    (".", "fmt --all --check"),
    ("tracer-ebpf", "fmt --check"),
    (".", "clippy --locked --workspace --all-targets --test=gpu_jobs --features=tracer/lab -- --deny=warnings"),
    // What users build: code that only the lab feature reaches shows as dead here.
    (".", "clippy --locked --workspace -- --deny=warnings"),
    ("tracer-ebpf", "clippy --locked -- --deny=warnings"),
];

/// `ruff.toml` and `mypy.ini` say which files each reads.
const PYTHON_CHECKS: [&str; 3] = ["ruff check --no-cache", "ruff format --no-cache --diff", "mypy"];

/// Runs every check, so that one run shows all that is wrong.
pub fn run() -> Result<()> {
    let mut failed = Vec::new();
    let mut check = |name: String, command: &mut Command| {
        announce(format_args!("Running {name}"));
        if command.run().is_err() {
            failed.push(name);
        }
    };
    for (folder, args) in CARGO_CHECKS {
        check(
            format!("cargo {args} (in {folder})"),
            cargo().current_dir(repository().join(folder)).args(args.split(' ')),
        );
    }
    let python = venv(&["ruff==0.17.8", "mypy==2.5.0"])?.join("bin/python");
    for args in PYTHON_CHECKS {
        check(args.to_owned(), Command::new(&python).current_dir(repository()).arg("-m").args(args.split(' ')));
    }
    ensure!(failed.is_empty(), "these checks failed:\n  {}", failed.join("\n  "));
    Ok(())
}
