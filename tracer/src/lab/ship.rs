//! `tracer lab ship`

use std::path::PathBuf;

use crate::agent::Feed;
use crate::fleet::{Batch, Client, Server};
use crate::recording::{Decoder, Entry, Sink};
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
    let client = Client::new(&Server::at(&url))?;
    let mut batch = Batch::default();
    for host in 0..ranks.div_ceil(8) {
        let mut feed = Feed::start()?;
        Job { ranks, collectives }.record(host, &mut feed);
        gather(feed, &mut batch);
        if batch.bytes() > 32 << 20 {
            send(&client, &mut batch)?;
        }
    }
    for path in recordings {
        let mut feed = Feed::start()?;
        for (_, content) in super::frames(&path)? {
            let mut decoder = Decoder::new(&content);
            while let Some(entry) = decoder.next_entry() {
                match entry {
                    Entry::Record(record) => feed.record(&record),
                    Entry::Hit(hit) => feed.hit(&hit),
                    Entry::Garbled => anyhow::bail!("the recording is garbled"),
                }
            }
        }
        gather(feed, &mut batch);
    }
    send(&client, &mut batch)
}

fn gather(mut feed: Feed, batch: &mut Batch) {
    for harvest in feed.harvest(None).wait() {
        harvest.write(true, batch);
    }
}

fn send(client: &Client, batch: &mut Batch) -> anyhow::Result<()> {
    for rows in batch.take() {
        client.insert(rows.table.name, &rows.compressed()?)?;
    }
    Ok(())
}
