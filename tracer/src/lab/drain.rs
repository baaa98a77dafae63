//! `tracer lab drain`: a ring is filled by a real target while nothing reads it, and then emptied against the clock.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::capture::{self, Loaded};
use crate::libraries::Wanted;
use crate::probe::Hit;
use crate::recording::{Record, Sink, Stream, Writer};
use crate::session::catalog::Catalog;
use crate::session::{Session, Settings, describe};
use crate::target::family::Family;
use crate::target::selection::Selector;
use crate::timeline::MonotonicNanos;

#[derive(clap::Args)]
pub struct Args {
    /// A process that calls NCCL flat out
    pid: u32,
    output: PathBuf,
}

struct Valve {
    writer: Writer,
    is_open: Arc<AtomicBool>,
}

impl Sink for Valve {
    fn record(&mut self, record: &Record) {
        self.writer.record(record);
    }

    fn hit(&mut self, hit: &Hit) {
        self.writer.hit(hit);
    }

    fn tick(&mut self, now: MonotonicNanos) {
        self.writer.tick(now);
    }

    fn has_room(&self) -> bool {
        self.is_open.load(SeqCst)
    }
}

/// Prints the events, and the seconds of CPU time that all threads together took for them.
pub fn run(Args { pid, output }: Args) -> anyhow::Result<()> {
    let loaded = Loaded::new(capture::Options {
        ring_bytes: 256 << 20,
        idle_wait: Duration::from_millis(10),
        empty_programs: false,
    })?;
    let is_open = Arc::new(AtomicBool::new(false));
    let catalog = Catalog::new(Wanted::by_default());
    let mut valve = Valve { writer: Writer::new(Stream(File::create(output)?))?, is_open: is_open.clone() };
    valve.record(&Record::Host(describe::host()));
    let settings = Settings { follow: vec![Selector::Pids(vec![pid])], ..Settings::default() };
    let mut session = Session::start(loaded, valve, catalog, Family::now(), settings)?;
    session.rediscover();
    while !session.settle()? {
        std::thread::sleep(Duration::from_millis(1));
    }
    session.go_live();
    std::thread::sleep(Duration::from_secs(4));
    let start = clock_gettime(ClockId::ProcessCPUTime);
    is_open.store(true, SeqCst);
    session.stop();
    session.with_gate(|gate| gate.sink.writer.flush()).recv()?;
    let taken = clock_gettime(ClockId::ProcessCPUTime) - start;
    println!("{} {}", session.totals().events, taken.tv_sec as f64 + taken.tv_nsec as f64 / 1e9);
    Ok(())
}
