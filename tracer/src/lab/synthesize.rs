//! `tracer lab synthesize`

use std::fs::{self, File};
use std::path::PathBuf;

use crate::recording::{Stream, Writer};
use crate::replay::synthetic::Job;

#[derive(clap::Args)]
pub struct Args {
    /// Gets one recording for each host of eight ranks
    folder: PathBuf,
    #[arg(long)]
    ranks: u32,
    #[arg(long)]
    collectives: u64,
}

pub fn run(Args { folder, ranks, collectives }: Args) -> anyhow::Result<()> {
    fs::create_dir_all(&folder)?;
    for host in 0..ranks.div_ceil(8) {
        let mut writer = Writer::new(Stream(File::create(folder.join(format!("{host}.trec")))?))?;
        Job { ranks, collectives }.record(host, &mut writer);
        writer.finish()?;
    }
    Ok(())
}
