//! `tracer agent`

use std::path::PathBuf;
use std::process::ExitCode;

use crate::agent::{self, Config};

#[derive(clap::Args)]
pub struct Args {
    /// Its settings, which SIGHUP reads again
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Only check the settings
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = Config::read(&args.config)?;
    if !args.check {
        agent::run(config, &args.config, super::note)?;
    }
    Ok(ExitCode::SUCCESS)
}
