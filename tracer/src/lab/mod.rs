//! `tracer lab`: what benchmarks and tests need from the inside. Not part of a release.

mod drain;
mod fuzz;
mod ship;
mod skew;
mod synthesize;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::recording::{Decoder, Entry, Frame, Frames};
use crate::timeline::Body;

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
    /// Import inputs, and print the seconds that took, the items, and the device tasks that have an operator
    Load { inputs: Vec<PathBuf> },
    /// Feed changed copies of a file to whatever reads its kind
    Fuzz(fuzz::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Dump { recording } => dump(&recording),
        Command::Skew(args) => skew::run(args),
        Command::Synthesize(args) => synthesize::run(args),
        Command::Ship(args) => ship::run(args),
        Command::Drain(args) => drain::run(args),
        Command::Load { inputs } => load(&inputs),
        Command::Fuzz(args) => fuzz::run(args),
    }
}

fn load(inputs: &[PathBuf]) -> anyhow::Result<()> {
    let began = Instant::now();
    let timeline = crate::import::load(inputs, &Default::default())?;
    let seconds = began.elapsed().as_secs_f64();
    let mut items = 0u64;
    let mut linked = 0u64;
    for item in timeline.items() {
        items += 1;
        linked += u64::from(matches!(item?.body, Body::Device(task) if task.external_id.is_some()));
    }
    Ok(writeln!(io::stdout(), "{}", serde_json::json!({"seconds": seconds, "items": items, "linked": linked}))?)
}

/// Each frame of a recording, with its content.
fn frames(path: &Path) -> anyhow::Result<Vec<(Frame, Vec<u8>)>> {
    let file = File::open(path)?;
    let mut reader = Frames::new(&file)?;
    let mut frames = Vec::new();
    while let Some(frame) = reader.next_frame()? {
        frames.extend(frame.content(&file)?.map(|content| (frame, content)));
    }
    Ok(frames)
}

fn dump(path: &Path) -> anyhow::Result<()> {
    for (_, content) in frames(path)? {
        let mut decoder = Decoder::new(&content);
        while let Some(entry) = decoder.next_entry() {
            if let Entry::Record(record) = entry {
                writeln!(io::stdout(), "{}", serde_json::to_string(&record)?)?;
            }
        }
    }
    Ok(())
}
