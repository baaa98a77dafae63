//! `cargo xtask hardware`.

use std::path::PathBuf;

use anyhow::Result;
use tracer_tests::assets::{Arch, system};
use tracer_tests::command::announce;
use tracer_tests::hardware;

#[derive(clap::Args)]
pub struct Options {
    /// Where to leave it
    #[arg(short, long, default_value = "dist")]
    output: PathBuf,
    /// For a host with Arm processors
    #[arg(long)]
    arm64: bool,
}

pub fn run(Options { output, arm64 }: Options) -> Result<()> {
    system(&["binutils"])?;
    let program = crate::dist::build(if arm64 { Arch::Aarch64 } else { Arch::HOST })?;
    let bundle = hardware::pack(&program, &output)?;
    let megabytes = bundle.metadata()?.len() as f64 / 1e6;
    announce(format_args!("Wrote {} ({megabytes:.0} MB). On a host with a GPU and PyTorch:", bundle.display()));
    announce(format_args!("  tar -xzf {0}.tar.gz && sudo \"$(which python)\" {0}/check.py", hardware::NAME));
    Ok(())
}
