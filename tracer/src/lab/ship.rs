//! `tracer lab ship`

use std::path::PathBuf;

use crate::agent::Feed;
use crate::fleet::{Batch, Client, Server};
use crate::recording::{Decoder, Entry, Record, Sink};
use crate::replay::synthetic::Job;

#[derive(clap::Args)]
pub struct Args {
    url: String,
    recordings: Vec<PathBuf>,
    /// In place of the recordings' own
    #[arg(long)]
    job: Option<String>,
    #[arg(long, default_value_t = 0)]
    ranks: u32,
    #[arg(long, default_value_t = 0)]
    collectives: u64,
}

pub fn run(Args { url, recordings, job, ranks, collectives }: Args) -> anyhow::Result<()> {
    let client = Client::new(&Server::at(&url))?;
    let mut batch = Batch::default();
    for host in 0..ranks.div_ceil(8) {
        let mut feed = Feed::start()?;
        Job { ranks, collectives }.record(host, &mut feed);
        gather(feed, None, &mut batch);
        if batch.bytes() > 32 << 20 {
            send(&client, &mut batch)?;
        }
    }
    for path in recordings {
        let mut feed = Feed::start()?;
        // A file repeats its definitions, also those of processes that have gone.
        let mut gone = Vec::new();
        for (_, content) in super::frames(&path)? {
            let mut decoder = Decoder::new(&content);
            while let Some(entry) = decoder.next_entry() {
                match entry {
                    Entry::Record(Record::Process(process)) if gone.contains(&process.id) => {}
                    Entry::Record(record) => {
                        if let Record::Exit { process, .. } = record {
                            gone.push(process);
                        }
                        feed.record(&record);
                    }
                    Entry::Hit(hit) => feed.hit(&hit),
                    Entry::Garbled => anyhow::bail!("the recording is garbled"),
                }
            }
        }
        gather(feed, job.as_deref(), &mut batch);
        send(&client, &mut batch)?;
    }
    send(&client, &mut batch)
}

fn gather(mut feed: Feed, job: Option<&str>, batch: &mut Batch) {
    for mut harvest in feed.harvest(None).wait() {
        if let Some(job) = job {
            harvest.owner.job = job.into();
        }
        harvest.write(true, batch);
    }
}

fn send(client: &Client, batch: &mut Batch) -> anyhow::Result<()> {
    for rows in batch.take() {
        client.insert(rows.table.name, &rows.compressed()?)?;
    }
    Ok(())
}
