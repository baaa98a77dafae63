//! `tracer lab`: what benchmarks and tests need from the inside. Not part of a release.

mod drain;
mod fuzz;
mod ship;
mod skew;
mod synthesize;

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::recording::{Decoder, Entry, Frames};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a recording's records
    Dump { recording: PathBuf },
    /// Copy a recording as if from another host, with a faulty clock
    Skew(skew::Args),
    /// Write the recording of a made-up NCCL job
    Synthesize(synthesize::Args),
    /// Ship a made-up job, or recordings, to ClickHouse as agents would
    Ship(ship::Args),
    /// Time the path from a full ring to the disk
    Drain(drain::Args),
    /// Time the import of inputs
    Load { inputs: Vec<PathBuf> },
    /// Feed changed copies of a file to whatever reads its kind
    Fuzz(fuzz::Args),
}

pub fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Dump { recording } => dump(File::open(recording)?),
        Command::Skew(args) => skew::run(args),
        Command::Synthesize(args) => synthesize::run(args),
        Command::Ship(args) => ship::run(args),
        Command::Drain(args) => drain::run(args),
        Command::Load { inputs } => crate::input::load(&inputs, &Default::default()).map(drop).map_err(Into::into),
        Command::Fuzz(args) => fuzz::run(args),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn dump(file: File) -> anyhow::Result<()> {
    let mut frames = Frames::new(file)?;
    while let Some(frame) = frames.next_frame()? {
        let mut decoder = Decoder::new(&frame.content);
        while let Some(entry) = decoder.next_entry() {
            if let Entry::Record(record) = entry {
                super::print(serde_json::to_string(&record)?)?;
            }
        }
    }
    Ok(())
}
