//! `tracer lab skew`

use std::fs::File;
use std::path::PathBuf;

use serde_json::Value;

use crate::probe::Hit;
use crate::recording::{Decoder, Entry, Record, Sink, Stream, Writer};
use crate::timeline::MonotonicNanos;

#[derive(clap::Args)]
pub struct Args {
    input: PathBuf,
    output: PathBuf,
    #[arg(long)]
    host: String,
    #[arg(long, default_value_t = 0, allow_hyphen_values = true)]
    offset_ms: i64,
    #[arg(long, default_value_t = 0)]
    drift_ppm: u64,
    /// A jump forwards, one second after the first hit
    #[arg(long, default_value_t = 0)]
    step_ms: u64,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut writer = Writer::new(Stream(File::create(&args.output)?))?;
    let mut first = None;
    let skew = |time: u64, first: Option<u64>| {
        let into = first.map_or(0, |first| time.saturating_sub(first));
        time + into * args.drift_ppm / 1_000_000 + if into > 1_000_000_000 { args.step_ms * 1_000_000 } else { 0 }
    };
    for (_, content) in super::frames(&args.input)? {
        let mut decoder = Decoder::new(&content);
        while let Some(entry) = decoder.next_entry() {
            match entry {
                Entry::Hit(hit) => writer.hit(&Hit {
                    time: MonotonicNanos(skew(hit.time.0, Some(*first.get_or_insert(hit.time.0)))),
                    ..hit
                }),
                Entry::Record(Record::Host(mut host)) => {
                    host.name = args.host.clone();
                    host.boot_id = args.host.clone();
                    host.clock.wall.0 += args.offset_ms * 1_000_000;
                    writer.record(&Record::Host(host));
                }
                Entry::Record(record) => {
                    let mut json = serde_json::to_value(record)?;
                    for pointer in ["/time", "/from", "/to", "/monotonic", "/look/at"] {
                        if let Some(time) = json.pointer_mut(pointer) {
                            *time = Value::from(skew(time.as_u64().unwrap_or(0), first));
                        }
                    }
                    writer.record(&serde_json::from_value(json)?);
                }
                Entry::Garbled => anyhow::bail!("the recording is garbled"),
            }
        }
    }
    Ok(writer.finish()?)
}
