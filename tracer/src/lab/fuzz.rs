//! `tracer lab fuzz`: a seeded mutation fuzzer. A panic ends it, and leaves the input that caused it.

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::export;
use crate::import;
use crate::libraries::Wanted;
use crate::recording::{MAGIC, file_header, seal};
use crate::report::{self, Report};
use crate::session::catalog;
use crate::text::units;

#[derive(clap::Args)]
pub struct Args {
    /// A recording, a JSON trace, a dump or an ELF file
    sample: PathBuf,
    /// Holds the input in hand
    scratch: PathBuf,
    #[arg(long, value_parser = units::duration)]
    duration: Duration,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The files of the job's other ranks, which are read with it as they are
    #[arg(long)]
    beside: Vec<PathBuf>,
}

const NUMBERS: [&str; 8] =
    ["0", "-1", "4294967295", "9223372036854775807", "18446744073709551615", "-9223372036854775808", "1e308", "null"];

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 += 1;
        foldhash::quality::FixedState::default().hash_one(self.0) as usize % bound.max(1)
    }

    /// Changes a few bytes, or puts an extreme in place of a number in text where `may_resize`.
    fn spoil(&mut self, bytes: &mut Vec<u8>, may_resize: bool) {
        for _ in 0..=self.below(6) {
            let at = self.below(bytes.len());
            let number = bytes[at..]
                .windows(2)
                .position(|pair| pair[0] == b':' && pair[1].is_ascii_digit())
                .map(|into| at + into + 1);
            match (self.below(4), number) {
                (0, _) => bytes[at] ^= 1 << self.below(8),
                (1, _) if !may_resize => bytes[at] = [0, 0x7f, 0x80, 0xff][self.below(4)],
                (_, Some(start)) => {
                    let (end, new) = (
                        start + bytes[start..].iter().take_while(|it| it.is_ascii_digit()).count(),
                        NUMBERS[self.below(NUMBERS.len())],
                    );
                    let new = if may_resize { new.into() } else { ["9", "1"][self.below(2)].repeat(end - start) };
                    bytes.splice(start..end, new.into_bytes());
                }
                _ => {}
            }
        }
    }
}

pub fn run(Args { sample, scratch, duration, seed, beside }: Args) -> anyhow::Result<()> {
    let original = fs::read(&sample)?;
    let frames = if original.starts_with(MAGIC) { super::frames(&sample)? } else { Vec::new() };
    // Only its name tells a dump's rank.
    let path = scratch.join(sample.file_name().unwrap_or_default());
    let inputs = [vec![path.clone()], beside].concat();
    let mut random = Random(seed << 40);
    let mut zstd = zstd::bulk::Compressor::new(1)?;
    let mut runs = 0;
    let began = Instant::now();
    fs::write(&path, &original)?;
    while began.elapsed() < duration {
        runs += 1;
        if original.starts_with(b"\x7fELF") {
            binary(&original, &path, &mut random)?;
            continue;
        }
        let mut bytes = original.clone();
        if original.starts_with(MAGIC) {
            // Behind the checksums, which would stop nearly every change.
            bytes = file_header();
            for (frame, mut content) in frames.clone() {
                random.spoil(&mut content, false);
                bytes.extend(seal(frame.capture, frame.number, &content, &mut zstd)?);
            }
        } else {
            random.spoil(&mut bytes, original.is_ascii());
            if runs % 4 == 0 {
                bytes.truncate(random.below(bytes.len()));
            }
        }
        fs::write(&path, bytes)?;
        if let Ok(timeline) = import::load(&inputs, &import::Options::default()) {
            report::html::page(&Report::of(&timeline, None, &report::Invocation::default())?)?;
            let format = [export::Format::Json, export::Format::Pftrace, export::Format::Param][runs % 3];
            let _ = export::write(
                &timeline,
                &scratch.join(format!("{format:?}")),
                &export::Options { format: Some(format), ..Default::default() },
            );
        }
    }
    println!("{}: {runs} runs", sample.display());
    Ok(())
}

/// Changes the headers, the tables at either end and the code in place, and then puts them back.
fn binary(original: &[u8], path: &Path, random: &mut Random) -> anyhow::Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let place = |random: &mut Random| match random.below(4) {
        0 => random.below(1024),
        1 => original.len() - 1 - random.below(4096),
        _ => random.below(original.len().min(400_000)),
    };
    let places: Vec<_> = (0..1 << random.below(10)).map(|_| place(random)).collect();
    places.iter().try_for_each(|&at| {
        file.write_all_at(&[[0, 0xff, 0x80, random.below(256) as u8][random.below(4)]], at as u64)
    })?;
    let wanted = Wanted { functions: vec!["*c*_c*".into()], return_probes: true, ..Wanted::sets_where(|_| true) };
    if let Ok(binary) = crate::target::binary::Binary::open(&file) {
        catalog::analyse(&binary, path, &wanted);
    }
    Ok(places.iter().try_for_each(|&at| file.write_all_at(&original[at..=at], at as u64))?)
}
