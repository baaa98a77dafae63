//! Batches wait on disk until ClickHouse has them. A batch that is sent twice counts once there.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::history::entries;
use super::metrics::Shipping;
use crate::fleet::{Client, ClientError, Rows, TABLES};
use crate::os::output::{self, OutputFile};

const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const MAX_FILES: usize = 1 << 14;
/// A batch that the server refuses holds up no other, and a server that refuses all is not asked for each.
const MAX_REFUSALS: usize = 8;

/// A file is named `TIME.TABLE.ROWS.gz`.
#[derive(Clone)]
struct Waiting {
    path: PathBuf,
    table: &'static str,
    rows: u64,
    bytes: u64,
}

impl Waiting {
    fn at(path: PathBuf) -> Option<Self> {
        let [_, table, rows, "gz"] = path.file_name()?.to_str()?.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let table = TABLES.iter().find(|it| it.name == table)?.name;
        let rows = rows.parse().ok()?;
        let bytes = fs::metadata(&path).ok()?.len();
        Some(Self { path, table, rows, bytes })
    }
}

/// Oldest first.
#[derive(Clone)]
struct Queue {
    waiting: Arc<Mutex<Vec<Waiting>>>,
    metrics: Shipping,
}

impl Queue {
    fn change<T>(&self, act: impl FnOnce(&mut Vec<Waiting>) -> T) -> T {
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        let result = act(&mut waiting);
        self.metrics.backlog_bytes.set(waiting.iter().map(|it| it.bytes as f64).sum());
        result
    }
}

pub struct Spool {
    folder: PathBuf,
    max_bytes: u64,
    queue: Queue,
    wake: mpsc::SyncSender<()>,
    /// What went wrong, for the log.
    pub news: mpsc::Receiver<String>,
}

impl Spool {
    /// Starts the thread that ships, which ends once this is dropped.
    pub fn open(data_dir: &Path, max_bytes: u64, client: Client, metrics: Shipping) -> io::Result<Self> {
        let folder = data_dir.join("spool");
        let queue = Queue { waiting: Arc::default(), metrics };
        output::create_dir(&folder).map_err(io::Error::other)?;
        queue.change(|waiting| waiting.extend(entries(&folder).into_iter().filter_map(Waiting::at)));
        let (wake, woken) = mpsc::sync_channel(1);
        let (tell, news) = mpsc::sync_channel(4);
        let shared = queue.clone();
        std::thread::Builder::new()
            .name("shipper".into())
            .spawn(move || keep_shipping(&shared, &client, &woken, &tell))?;
        Ok(Self { folder, max_bytes, queue, wake, news })
    }

    /// Says whether any rows had to be dropped: these, or the oldest to make room.
    pub fn add(&self, rows: &Rows) -> bool {
        let dropped_rows = &self.queue.metrics.dropped_rows;
        let written = self.write(rows);
        let mut has_dropped = written.is_none();
        if has_dropped {
            dropped_rows.with_label_values(&[rows.table.name]).inc_by(rows.count);
        }
        self.queue.change(|waiting| {
            waiting.extend(written);
            let mut bytes: u64 = waiting.iter().map(|it| it.bytes).sum();
            while bytes > self.max_bytes || waiting.len() > MAX_FILES {
                let oldest = waiting.remove(0);
                let _ = fs::remove_file(&oldest.path);
                bytes -= oldest.bytes;
                dropped_rows.with_label_values(&[oldest.table]).inc_by(oldest.rows);
                has_dropped = true;
            }
        });
        let _ = self.wake.try_send(());
        has_dropped
    }

    fn write(&self, rows: &Rows) -> Option<Waiting> {
        let now = since_epoch().as_nanos();
        let path = self.folder.join(format!("{now:020}.{}.{}.gz", rows.table.name, rows.count));
        output::create_dir(&self.folder).ok()?;
        let mut file = OutputFile::create(&path).ok()?;
        file.write_all(&rows.compressed().ok()?).ok()?;
        file.commit().ok()?;
        Waiting::at(path)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.metrics.backlog_bytes.get() == 0.0 && self.queue.metrics.in_flight.get() == 0.0
    }
}

fn since_epoch() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn keep_shipping(queue: &Queue, client: &Client, woken: &mpsc::Receiver<()>, tell: &mpsc::SyncSender<String>) {
    let mut wait = FIRST_WAIT;
    let mut told = None;
    loop {
        let Err(error) = ship(queue, client) else {
            wait = FIRST_WAIT;
            if woken.recv().is_err() {
                return;
            }
            continue;
        };
        queue.metrics.failures.inc();
        // A server that was down may come back and refuse.
        let cause = std::mem::discriminant(&error);
        if told.replace(cause) != Some(cause) || wait == FIRST_WAIT {
            let _ = tell.try_send(format!("{error}\n  Batches wait in the spool meanwhile."));
        }
        // Each agent waits between half and all of its time, so a server that comes back is not met by the whole fleet.
        let jitter = f64::from(since_epoch().subsec_micros() % 1000) / 2000.0;
        let until = Instant::now() + wait.mul_f64(0.5 + jitter);
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            if woken.recv_timeout(left) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
        wait = (wait * 2).min(LONGEST_WAIT);
    }
}

/// The newest first, so that verdicts are current as soon as a server is back. A batch in flight cannot be dropped.
fn ship(queue: &Queue, client: &Client) -> Result<(), ClientError> {
    let metrics = &queue.metrics;
    let mut outcome = Ok(());
    let mut kept = Vec::new();
    metrics.in_flight.inc();
    while let Some(batch) = queue.change(Vec::pop) {
        let Ok(bytes) = fs::read(&batch.path) else {
            metrics.dropped_rows.with_label_values(&[batch.table]).inc_by(batch.rows);
            let _ = fs::remove_file(&batch.path);
            continue;
        };
        let Err(error) = client.insert(batch.table, &bytes) else {
            metrics.shipped_rows.with_label_values(&[batch.table]).inc_by(batch.rows);
            let _ = fs::remove_file(&batch.path);
            continue;
        };
        kept.push(batch);
        let may_take_others = matches!(error, ClientError::Refused { .. }) && kept.len() < MAX_REFUSALS;
        outcome = Err(error);
        if !may_take_others {
            break;
        }
    }
    queue.change(|waiting| {
        waiting.append(&mut kept);
        waiting.sort_by(|a, b| a.path.cmp(&b.path));
    });
    metrics.in_flight.dec();
    outcome
}
