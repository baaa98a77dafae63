//! `tracer probes`

use std::path::PathBuf;
use std::process::ExitCode;

use super::options::{Probes, Targets, target};
use super::{print, print_json, warn_all};
use crate::session::listing::Listing;

#[derive(clap::Args)]
#[command(group = target().required(true))]
pub struct Args {
    /// A library or a program, in place of a process
    #[arg(long, group = "target", value_name = "LIBRARY")]
    file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    probes: Probes,
}

pub fn run(Args { file, json, targets, probes }: Args) -> anyhow::Result<ExitCode> {
    let listing = match file {
        Some(path) => Listing::of_file(&path, probes.wanted())?,
        None => Listing::of_processes(&targets.choose()?.selector, probes.wanted())?,
    };
    warn_all(&listing.warnings);
    if json {
        print_json(&listing.json())?;
    } else {
        print(listing.text())?;
    }
    Ok(ExitCode::SUCCESS)
}
