//! `tracer lab ship`

use std::fs::File;
use std::path::PathBuf;

use crate::agent::Live;
use crate::fleet::{Batch, Client, Server};
use crate::recording::{Decoder, Entry, Frames, Sink};
use crate::replay::synthetic::Job;

#[derive(clap::Args)]
pub struct Args {
    url: String,
    recordings: Vec<PathBuf>,
    #[arg(long, default_value_t = 0)]
    ranks: u32,
    #[arg(long, default_value_t = 0)]
    collectives: u64,
}

pub fn run(Args { url, recordings, ranks, collectives }: Args) -> anyhow::Result<()> {
    let (client, mut batch) = (Client::new(&Server::at(&url))?, Batch::default());
    let send = |batch: &mut Batch| {
        batch
            .take()
            .try_for_each(|rows| client.insert(rows.table.name, &rows.compressed()?).map_err(anyhow::Error::from))
    };
    let gather = |mut live: Live, batch: &mut Batch| live.harvest(None).iter().for_each(|it| it.write(true, batch));
    for host in 0..ranks.div_ceil(8) {
        let mut live = Live::default();
        Job { ranks, collectives }.record(host, &mut live);
        gather(live, &mut batch);
        if batch.bytes() > 32 << 20 {
            send(&mut batch)?;
        }
    }
    for path in recordings {
        let (mut frames, mut live) = (Frames::new(File::open(path)?)?, Live::default());
        while let Some(frame) = frames.next_frame()? {
            let mut decoder = Decoder::new(&frame.content);
            while let Some(entry) = decoder.next_entry() {
                match entry {
                    Entry::Record(record) => live.record(&record),
                    Entry::Hit(hit) => live.hit(&hit),
                    Entry::Garbled => anyhow::bail!("the recording is garbled"),
                }
            }
        }
        gather(live, &mut batch);
    }
    send(&mut batch)
}
