//! Snapshots of a session's processes and of their descendants, since the cause of a hang is often a helper.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::describe;
use crate::recording::Record;
use crate::snapshot::{self, Observer};
use crate::target::family::Family;
use crate::target::process::Process;
use crate::target::symbolize::Symbolizer;

/// A rank has a few dozen helpers at most.
const MAX_PROCESSES: usize = 1024;
/// A process that is stuck is given up long before this. It is for a host that is too busy.
pub const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Looks {
    symbolizer: Symbolizer,
    lookers: Vec<Looker>,
}

/// Looks at one process, on a thread of its own.
struct Looker {
    /// The process's number in the recording.
    id: u32,
    process: Arc<Process>,
    requests: mpsc::Sender<()>,
    records: mpsc::Receiver<Record>,
    /// Looks that have been asked for and not taken.
    owed: usize,
}

impl Looks {
    pub fn with(symbolizer: Symbolizer) -> Self {
        Self { symbolizer, lookers: Vec::new() }
    }

    /// Starts a look at each of these, which are on record, and at their descendants. Those that are new get their
    /// numbers from `new_id`, and their records come before their looks.
    pub fn ask(&mut self, known: &[(u32, Arc<Process>)], new_id: impl FnMut() -> u32) {
        self.add_known(known);
        let roots: Vec<_> = known.iter().map(|(_, process)| process.pid).collect();
        self.add(Family::now().descendants(&roots), new_id);
        self.ask_again();
    }

    /// The same, without their descendants.
    pub fn ask_only(&mut self, known: &[(u32, Arc<Process>)]) {
        self.add_known(known);
        self.ask_again();
    }

    fn add_known(&mut self, known: &[(u32, Arc<Process>)]) {
        for (id, process) in known {
            if self.is_new(process.pid) {
                self.lookers.push(Looker::start(*id, process.clone(), true, &self.symbolizer));
            }
        }
    }

    /// Takes in processes that are not on record yet.
    pub fn add(&mut self, pids: Vec<u32>, mut new_id: impl FnMut() -> u32) {
        for pid in pids.into_iter().take(MAX_PROCESSES) {
            if self.is_new(pid)
                && let Ok(process) = Process::open(pid)
            {
                self.lookers.push(Looker::start(new_id(), Arc::new(process), false, &self.symbolizer));
            }
        }
    }

    /// Starts a look at each process that it has.
    pub fn ask_again(&mut self) {
        for looker in self.lookers.iter_mut().filter(|it| !it.process.has_exited()) {
            looker.owed += 1;
            let _ = looker.requests.send(());
        }
    }

    pub fn process(&self, id: u32) -> Option<&Arc<Process>> {
        self.lookers.iter().find(|looker| looker.id == id).map(|looker| &looker.process)
    }

    fn is_new(&self, pid: u32) -> bool {
        self.lookers.iter().all(|looker| looker.process.pid != pid || looker.process.has_exited())
    }

    /// The records that are done, without waiting.
    pub fn ready(&mut self) -> Vec<Record> {
        let now = Instant::now();
        self.lookers.iter_mut().flat_map(|looker| looker.take(now)).collect()
    }

    pub fn wait(&mut self) -> Vec<Record> {
        let deadline = Instant::now() + PATIENCE;
        let mut records: Vec<_> = self.lookers.iter_mut().flat_map(|looker| looker.take(deadline)).collect();
        records.extend(self.give_up());
        records
    }

    pub fn is_idle(&self) -> bool {
        self.lookers.iter().all(|looker| looker.owed == 0)
    }

    /// In place of each look that is still owed, what the kernel tells at once.
    pub fn give_up(&mut self) -> Vec<Record> {
        let mut records = Vec::new();
        for looker in self.lookers.iter_mut().filter(|looker| looker.owed > 0) {
            looker.owed = 0;
            let mut look = snapshot::glance(&looker.process);
            look.is_given_up = true;
            look.notes.push("its stacks could not be read in time".into());
            records.push(Record::Look { process: looker.id, look: Box::new(look) });
        }
        records
    }
}

impl Looker {
    fn start(id: u32, process: Arc<Process>, is_on_record: bool, symbolizer: &Symbolizer) -> Self {
        let (requests, inbox) = mpsc::channel();
        let (outbox, records) = mpsc::channel();
        let mut observer = Observer::new(process.clone(), symbolizer.clone());
        let own = process.clone();
        // Without the thread there is no look, which is reported like a host that is too busy.
        let _ = std::thread::Builder::new().name("look".into()).spawn(move || {
            // Nobody listens once the looks have been given up, and then no more are asked for.
            if !is_on_record && let Some(record) = describe::process(id, &own) {
                let _ = outbox.send(Record::Process(record));
            }
            for () in inbox {
                let _ = outbox.send(Record::Look { process: id, look: Box::new(observer.look()) });
            }
        });
        Self { id, process, requests, records, owed: 0 }
    }

    fn take(&mut self, deadline: Instant) -> Vec<Record> {
        let mut records = Vec::new();
        while self.owed > 0
            && let Ok(record) = self.records.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            self.owed -= usize::from(matches!(record, Record::Look { .. }));
            records.push(record);
        }
        records
    }
}
