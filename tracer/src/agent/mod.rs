//! The daemon of one host: it finds jobs, keeps their history, serves metrics, and ships rows to ClickHouse.

mod config;
mod feed;
mod folder;
mod harvest;
mod history;
mod judge;
mod live;
mod metrics;
mod server;
mod spool;
mod verdict_metrics;
mod visit;
mod watch;

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use config::Config;
use config::ConfigError;
#[cfg(feature = "lab")]
pub use feed::Feed;
use folder::Folder;
use harvest::Harvest;
use metrics::Metrics;
use server::{Health, Server};
use spool::Spool;
use tokio::signal::unix::{SignalKind, signal};
use watch::Watch;

use crate::capture::CaptureError;
use crate::fleet::{Batch, Client, ClientError, Note};
use crate::os::heap;
use crate::os::output::OutputError;
use crate::target::process::ProcessError;

const HARVEST_EVERY: Duration = Duration::from_secs(1);
const MAX_BATCH_BYTES: usize = 8 << 20;
/// As it stops, it waits this long for the spool to empty. The rest goes after its next start.
const LAST_SHIPMENT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Capture(#[from] CaptureError),
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Output(#[from] OutputError),
    #[error("cannot use {}: {cause}\n  Set `data_dir` to a folder that the agent may write to.", path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("another agent is using {}\n  Stop it, or give this one a `data_dir` of its own.", .0.display())]
    Busy(PathBuf),
    #[error("cannot listen on {address}: {cause}\n  Set `listen` to a free address.")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("`data_dir` cannot change while the agent runs\n  Restart it.")]
    Moved,
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error("cannot wait for signals: {0}")]
    Signals(#[from] io::Error),
}

impl AgentError {
    fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Folder { path: path.into(), cause }
    }
}

struct Agent<T> {
    config: Config,
    tell: T,
    metrics: Metrics,
    folder: Folder,
    /// Why the folder cannot be had.
    problem: Option<String>,
    health: Health,
    server: Server,
    /// `None` while the kill switch is there.
    watch: Option<Watch>,
    spool: Option<Spool>,
    batch: Batch,
    harvested: Instant,
    shipped: Instant,
    is_dropping: bool,
}

/// Runs until SIGINT or SIGTERM. `tell` takes the lines of its log.
pub fn run(config: Config, path: &Path, tell: impl Fn(String)) -> Result<(), AgentError> {
    heap::keep_small();
    let folder = Folder::claim(&config.data_dir)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let mut agent = Agent::start(config, folder, tell)?;
        loop {
            let wait = agent.tick()?;
            tokio::select! {
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
                _ = hangup.recv() => if let Err(error) = agent.reload(path) {
                    agent.metrics.reload_failures.inc();
                    (agent.tell)(format!("warning: the old settings stay: {error}"));
                },
                () = tokio::time::sleep(wait) => {}
            }
        }
        agent.detach();
        let stopping = Instant::now();
        while agent.spool.as_ref().is_some_and(|spool| !spool.is_empty()) && stopping.elapsed() < LAST_SHIPMENT {
            tokio::time::sleep(LAST_SHIPMENT / 100).await;
        }
        Ok(())
    })
}

fn listen(address: SocketAddr, metrics: &Metrics, health: &Health) -> Result<Server, AgentError> {
    Server::start(address, metrics.registry.clone(), health.clone())
        .map_err(|cause| AgentError::Listen { address, cause })
}

impl<T: Fn(String)> Agent<T> {
    fn start(config: Config, folder: Folder, tell: T) -> Result<Self, AgentError> {
        let metrics = Metrics::new();
        let health = Health::new();
        let client = config.clickhouse.as_ref().map(Client::new).transpose()?;
        let mut agent = Self {
            server: listen(config.listen, &metrics, &health)?,
            config,
            tell,
            metrics,
            folder,
            problem: None,
            health,
            watch: None,
            spool: None,
            batch: Batch::default(),
            harvested: Instant::now(),
            shipped: Instant::now(),
            is_dropping: false,
        };
        agent.open_spool(client)?;
        agent.tick()?;
        (agent.tell)(format!(
            "Listening on http://{}, with the history in {}",
            agent.server.address,
            agent.config.data_dir.display()
        ));
        Ok(agent)
    }

    fn open_spool(&mut self, client: Option<Client>) -> Result<(), AgentError> {
        let Config { data_dir, spool_size, .. } = &self.config;
        let spool = client.map(|client| Spool::open(data_dir, *spool_size, client, self.metrics.shipping.clone()));
        self.spool = spool.transpose().map_err(AgentError::at(data_dir))?;
        Ok(())
    }

    /// The password is read again too. The probes stay unless the settings have changed.
    fn reload(&mut self, path: &Path) -> Result<(), AgentError> {
        let config = Config::read(path)?;
        if config.data_dir != self.config.data_dir {
            return Err(AgentError::Moved);
        }
        let client = config.clickhouse.as_ref().map(Client::new).transpose()?;
        if config.listen != self.config.listen {
            self.server = listen(config.listen, &self.metrics, &self.health)?;
        }
        if config != self.config {
            self.detach();
        }
        self.config = config;
        self.open_spool(client)?;
        (self.tell)(format!("Reloaded {}", path.display()));
        Ok(())
    }

    fn detach(&mut self) {
        let (harvests, mut judge) = self.watch.take().map(|watch| watch.stop(&self.tell)).unwrap_or_default();
        self.metrics.count(&harvests, &mut judge);
        self.metrics.verdicts.clear();
        self.store(&harvests, true);
        self.metrics.processes.set(0.0);
        self.metrics.overhead.set(0.0);
    }

    /// Returns how long it can be left alone.
    fn tick(&mut self) -> Result<Duration, AgentError> {
        let switch = self.config.kill_switch();
        match (switch.symlink_metadata().is_ok(), &self.watch) {
            (true, Some(_)) => {
                self.detach();
                (self.tell)(format!("Every probe is out, and stays out while {} is there", switch.display()));
            }
            (false, None) => self.watch = Some(Watch::start(&self.config)?),
            _ => {}
        }
        self.metrics.enabled.set(self.watch.is_some().into());
        let wait = self.watch.as_mut().map_or(HARVEST_EVERY / 4, |watch| watch.tick(&self.tell));
        if self.harvested.elapsed() >= HARVEST_EVERY.min(self.config.ship_every) {
            self.harvested = Instant::now();
            self.restore_folder();
            let harvests =
                self.watch.as_mut().map(|watch| watch.harvest(&self.metrics, &self.tell)).unwrap_or_default();
            if let Some(watch) = &mut self.watch {
                self.metrics.count(&harvests, &mut watch.judge);
            }
            self.store(&harvests, self.shipped.elapsed() >= self.config.ship_every);
            self.metrics.refresh();
        }
        self.health.report(self.problem.clone().or_else(|| self.watch.as_ref()?.problem.clone()));
        Ok(wait)
    }

    fn restore_folder(&mut self) {
        let restored = self.folder.restore();
        let problem = restored.as_ref().err().map(|error| error.to_string().replace("\n  ", ". "));
        if matches!(restored, Ok(true)) {
            (self.tell)(format!("warning: {} was removed, and has been made again", self.config.data_dir.display()));
        } else if let Some(problem) = problem.as_ref().filter(|_| self.problem.is_none()) {
            (self.tell)(format!("warning: nothing is stored: {problem}"));
        }
        self.problem = problem;
    }

    fn store(&mut self, harvests: &[Harvest], is_due: bool) {
        for failure in harvests.iter().filter_map(|harvest| harvest.spill_failure.as_ref()) {
            self.metrics.spill_failures.inc();
            (self.tell)(format!("warning: some calls were not counted: {failure}"));
        }
        let Some(spool) = &self.spool else { return };
        for warning in spool.news.try_iter() {
            (self.tell)(format!("warning: {warning}"));
        }
        let has_snapshot =
            harvests.iter().flat_map(|it| &it.notes).any(|(_, note)| matches!(note, Note::Snapshot { .. }));
        let is_due = is_due || has_snapshot || self.batch.bytes() > MAX_BATCH_BYTES;
        for harvest in harvests {
            harvest.write(is_due, &mut self.batch);
        }
        if is_due {
            let mut has_dropped = false;
            for rows in self.batch.take() {
                has_dropped |= spool.add(&rows);
            }
            if has_dropped && !self.is_dropping {
                (self.tell)("warning: the spool or its disk is full, so the oldest rows are dropped".into());
            }
            self.shipped = Instant::now();
            self.is_dropping = has_dropped;
        }
    }
}
