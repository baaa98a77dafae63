//! Batches wait on disk until ClickHouse has them. A batch that is sent twice counts once there.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::history::entries;
use super::metrics::Shipping;
use crate::fleet::{Client, ClientError, Rows, TABLES};
use crate::output::{self, Output};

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
        let (table, rows) = (TABLES.iter().find(|it| it.name == table)?.name, rows.parse().ok()?);
        Some(Self { table, rows, bytes: fs::metadata(&path).ok()?.len(), path })
    }
}

/// Oldest first.
#[derive(Clone)]
struct Queue(Arc<Mutex<Vec<Waiting>>>, Shipping);

impl Queue {
    fn change<T>(&self, act: impl FnOnce(&mut Vec<Waiting>) -> T) -> T {
        let mut waiting = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = act(&mut waiting);
        self.1.backlog_bytes.set(waiting.iter().map(|it| it.bytes as f64).sum());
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
        let (folder, queue) = (data_dir.join("spool"), Queue(Arc::default(), metrics));
        output::create_dir(&folder).map_err(io::Error::other)?;
        queue.change(|waiting| waiting.extend(entries(&folder).into_iter().filter_map(Waiting::at)));
        let ((wake, woken), (tell, news), shared) = (mpsc::sync_channel(1), mpsc::sync_channel(4), queue.clone());
        std::thread::Builder::new()
            .name("shipper".into())
            .spawn(move || keep_shipping(&shared, &client, &woken, &tell))?;
        Ok(Self { folder, max_bytes, queue, wake, news })
    }

    /// Says whether any rows had to be dropped: these, or the oldest to make room.
    pub fn add(&self, rows: &Rows) -> bool {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let path = self.folder.join(format!("{now:020}.{}.{}.gz", rows.table.name, rows.count));
        let write = || {
            output::create_dir(&self.folder).ok()?;
            let mut file = Output::create(&path).ok()?;
            file.write_all(&rows.compressed().ok()?).ok()?;
            file.commit().ok().and(Waiting::at(path.clone()))
        };
        let (written, metrics) = (write(), &self.queue.1);
        let mut dropped: Vec<_> = written.is_none().then_some((rows.table.name, rows.count)).into_iter().collect();
        self.queue.change(|waiting| {
            waiting.extend(written);
            let mut bytes: u64 = waiting.iter().map(|it| it.bytes).sum();
            while bytes > self.max_bytes || waiting.len() > MAX_FILES {
                let oldest = waiting.remove(0);
                let _ = fs::remove_file(&oldest.path);
                bytes -= oldest.bytes;
                dropped.push((oldest.table, oldest.rows));
            }
        });
        dropped.iter().for_each(|&(table, rows)| metrics.dropped_rows.with_label_values(&[table]).inc_by(rows));
        let _ = self.wake.try_send(());
        !dropped.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.queue.1.backlog_bytes.get() == 0.0 && self.queue.1.in_flight.get() == 0.0
    }
}

fn keep_shipping(queue: &Queue, client: &Client, woken: &mpsc::Receiver<()>, tell: &mpsc::SyncSender<String>) {
    let mut wait = None;
    loop {
        let Err(error) = ship(queue, client) else {
            wait = None;
            if woken.recv().is_err() {
                return;
            }
            continue;
        };
        queue.1.failures.inc();
        if wait.is_none() {
            let _ = tell.try_send(format!("{error}\n  Batches wait in the spool meanwhile."));
        }
        let longest = *wait.insert(wait.map_or(FIRST_WAIT, |wait: Duration| (wait * 2).min(LONGEST_WAIT)));
        // A server that comes back is not met by the whole fleet at once.
        let jitter =
            f64::from(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_micros() % 1000) / 2000.0;
        let until = std::time::Instant::now() + longest.mul_f64(0.5 + jitter);
        while let Some(left) = until.checked_duration_since(std::time::Instant::now()) {
            if woken.recv_timeout(left) == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
    }
}

/// The newest first, so that verdicts are current as soon as a server is back. A batch in flight cannot be dropped.
fn ship(queue: &Queue, client: &Client) -> Result<(), ClientError> {
    let (metrics, mut failure, mut kept) = (&queue.1, None, Vec::new());
    metrics.in_flight.inc();
    while let Some(batch) = queue.change(Vec::pop) {
        match fs::read(&batch.path).map(|bytes| client.insert(batch.table, &bytes)) {
            Ok(Err(error)) => {
                kept.push(batch);
                if !matches!(failure.insert(error), ClientError::Refused { .. }) || kept.len() == MAX_REFUSALS {
                    break;
                }
            }
            outcome => {
                let counter = if outcome.is_ok() { &metrics.shipped_rows } else { &metrics.dropped_rows };
                counter.with_label_values(&[batch.table]).inc_by(batch.rows);
                let _ = fs::remove_file(&batch.path);
            }
        }
    }
    queue.change(|waiting| {
        waiting.append(&mut kept);
        waiting.sort_by(|a, b| a.path.cmp(&b.path));
    });
    metrics.in_flight.dec();
    failure.map_or(Ok(()), Err)
}
