//! The probes of an agent that is on: discovery, the sampling schedule, and snapshots of jobs that have stalled.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::AgentError;
use super::config::{Config, Sampling};
use super::feed::Feed;
use super::harvest::Harvest;
use super::history::{self, History};
use super::judge::{Due, Judge};
use super::metrics::Metrics;
use super::visit::Visit;
use crate::capture::{self, Backend, Loaded, Totals, clock, privilege};
use crate::libraries::Wanted;
use crate::probe::Hit;
use crate::recording::{HostRecord, Record, Sink};
use crate::session::catalog::Catalog;
use crate::session::{self, Session, Settings, describe};
use crate::target::family::Family;
use crate::target::labels;
use crate::target::process::ProcessError;
use crate::target::selection::SelectionError;
use crate::text::{one_line, shell_word};
use crate::timeline::{MonotonicNanos, SetDefault};

const TICK: Duration = Duration::from_millis(200);
/// Hot probes can spend a budget in little time.
const TICK_IN_WINDOW: Duration = Duration::from_millis(20);
/// While probes are on their way in.
const TICK_WHILE_BUSY: Duration = Duration::from_millis(10);
/// The agent waits this long at its start for the probes of the jobs that are there.
const FIRST_PROBES: Duration = Duration::from_secs(3);
/// A process can come to belong to a cgroup or a user after it has started.
const REDISCOVER: Duration = Duration::from_secs(5);
/// Of a core. On a host with very many cgroups, that is looked for less often.
const MAX_DISCOVERY_SHARE: f64 = 0.001;
/// The history starts a new file within a second of a failure.
const HISTORY_PATIENCE: Duration = Duration::from_secs(3);

/// Where each record and hit goes.
struct Sinks {
    history: History,
    feed: Feed,
}

impl Sink for Sinks {
    fn record(&mut self, record: &Record) {
        self.history.record(record);
        self.feed.record(record);
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        self.history.hit(hit);
        self.feed.hit(hit);
    }

    fn tick(&mut self, now: MonotonicNanos) {
        self.history.tick(now);
        self.feed.tick(now);
    }

    fn has_room(&self) -> bool {
        self.history.has_room() && self.feed.has_room()
    }
}

pub struct Watch {
    session: Session<Sinks>,
    config: Config,
    pub judge: Judge,
    visit: Option<Visit>,
    /// A job whose looks are done, and have yet to be judged.
    visited: Option<Due>,
    next_discovery: Instant,
    /// Since when the history has lost frames between each two harvests.
    failing_since: Option<Instant>,
    /// What makes the agent unhealthy.
    pub problem: Option<String>,
    /// As the metrics last had them.
    counted: Counts,
}

struct Counts {
    time: Instant,
    totals: Totals,
    history_failures: u64,
    /// By process, what the probes have cost it.
    cost_nanos: BTreeMap<u32, u64>,
}

/// Whether the hot probes are on at this moment of the wall clock, and how long that lasts.
fn schedule(sampling: &Sampling, since_epoch: Duration) -> (bool, Duration) {
    let into = Duration::from_nanos((since_epoch.as_nanos() % sampling.period.as_nanos()) as u64);
    if into < sampling.window { (true, sampling.window - into) } else { (false, sampling.period - into) }
}

impl Watch {
    pub fn start(config: &Config) -> Result<Self, AgentError> {
        let loaded = Loaded::new(capture::Options {
            ring_bytes: config.buffer_size,
            idle_wait: TICK / 2,
            empty_programs: false,
        })?;
        // Without this capability it may still trace its own user's processes.
        if !privilege::SYS_PTRACE.is_held() {
            for selector in config.selectors() {
                if let Err(SelectionError::Process(denied @ ProcessError::Denied(_))) = selector.resolve(&Family::now())
                {
                    return Err(denied.into());
                }
            }
        }
        let Sampling { probes, period, .. } = config.sampling.clone();
        let wanted = Wanted::sets_where(|set| set.default == SetDefault::On || probes.contains(&set.name));
        let catalog = Catalog::new(Wanted { lean: true, many_probes: loaded.backend() == Backend::Multi, ..wanted });
        let settings = Settings {
            max_overhead: Some(config.max_overhead),
            sampling: Some(session::Sampling { sets: probes, period, is_resting: true }),
            follow: config.selectors(),
            records_only_probed: true,
            samples_stacks: config.sampling.stacks,
            samples_network: true,
            ..Settings::default()
        };
        let host = HostRecord {
            name: config.host.clone().unwrap_or_else(labels::host_name),
            rolling: true,
            ..describe::host()
        };
        let history = History::new(&config.data_dir, config.history_size).map_err(AgentError::at(&config.data_dir))?;
        let mut sink = Sinks { history, feed: Feed::start().map_err(AgentError::Thread)? };
        sink.record(&Record::Host(host));
        let mut session = Session::start(loaded, sink, catalog, Family::now(), settings)?;
        session.rediscover();
        // A failure concerns one process, and has its warning.
        let began = Instant::now();
        while !session.settle().unwrap_or(false) && began.elapsed() < FIRST_PROBES {
            std::thread::sleep(TICK_WHILE_BUSY);
        }
        session.go_live();
        let now = Instant::now();
        Ok(Self {
            session,
            config: config.clone(),
            judge: Judge::default(),
            visit: None,
            visited: None,
            next_discovery: now + REDISCOVER,
            failing_since: None,
            problem: None,
            counted: Counts { time: now, totals: Totals::default(), history_failures: 0, cost_nanos: BTreeMap::new() },
        })
    }

    /// Returns how long it can be left alone.
    pub fn tick(&mut self, tell: &impl Fn(String)) -> Duration {
        let (is_hot, left) =
            schedule(&self.config.sampling, SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default());
        self.session.rest(!is_hot);
        self.session.poll();
        self.session.seen.clear();
        let began = Instant::now();
        if began >= self.next_discovery {
            let spent = thread_time();
            self.session.rediscover();
            self.next_discovery = began + REDISCOVER.max((thread_time() - spent).div_f64(MAX_DISCOVERY_SHARE));
        }
        for warning in self.session.take_news() {
            tell(format!("warning: {}", one_line(&warning)));
        }
        if let Some(visit) = self.visit.take_if(|visit| visit.is_done(&mut self.session)) {
            self.visited = Some(visit.finish(&self.session));
            self.judge.note_looks_done();
        }
        if self.session.is_busy() {
            return TICK_WHILE_BUSY;
        }
        left.min(if is_hot { TICK_IN_WINDOW } else { TICK })
    }

    fn count(&mut self, metrics: &Metrics) {
        let probed = self.session.processes.iter().filter(|traced| !traced.attachments.is_empty());
        metrics.processes.set(probed.clone().filter(|traced| traced.is_probed()).count() as f64);
        let now = Counts {
            time: Instant::now(),
            totals: self.session.totals(),
            history_failures: self.session.with_gate(|gate| gate.sink.history.failures()),
            cost_nanos: probed.map(|traced| (traced.id, traced.cost_nanos)).collect(),
        };
        let before = &self.counted;
        metrics.events.inc_by(now.totals.events - before.totals.events);
        metrics.lost_events.inc_by(now.totals.lost - before.totals.lost);
        metrics.history_failures.inc_by(now.history_failures - before.history_failures);
        let most = now.cost_nanos.iter().map(|(id, cost)| cost - before.cost_nanos.get(id).unwrap_or(&0)).max();
        metrics.overhead.set(most.unwrap_or(0) as f64 / (now.time - before.time).as_nanos().max(1) as f64);

        if now.history_failures > before.history_failures {
            self.failing_since.get_or_insert_with(Instant::now);
        } else {
            self.failing_since = None;
        }
        let is_failing = self.failing_since.is_some_and(|since| since.elapsed() >= HISTORY_PATIENCE);
        self.problem =
            is_failing.then(|| format!("the history cannot be written in {}", self.config.data_dir.display()));
        self.counted = now;
    }

    pub fn harvest(&mut self, metrics: &Metrics, tell: &impl Fn(String)) -> Vec<Harvest> {
        let harvests = self.session.with_gate(|gate| gate.sink.feed.harvest(clock::wall_error())).wait();
        self.count(metrics);
        self.judge.see(&harvests, clock::reading().wall);
        if let Some(Due { pids, has_stalled: true }) = self.visited.take()
            && let Some(job) = self.judge.take_stalled_job(&pids)
        {
            metrics.snapshots.inc();
            tell(self.keep_history_of(&job));
        }
        for line in self.judge.news.drain(..) {
            tell(line);
        }
        let is_launcher = |pids: &[u32]| pids.iter().any(|&pid| self.session.has_started_others(pid, pids));
        if self.visit.is_none()
            && let Some(due) =
                self.judge.next_stalled(self.config.stall_after, is_launcher).or_else(|| self.judge.next_unclear())
        {
            self.visit = Some(Visit::start(due, &mut self.session));
        }
        harvests
    }

    /// Returns the line for the log.
    fn keep_history_of(&self, job: &str) -> String {
        // The folder that the log names must hold the looks by then, unless the disk is slow.
        let _ = self.session.with_gate(|gate| gate.sink.history.writer.flush()).recv_timeout(TICK);
        let shown = one_line(job);
        match history::keep_around_stall(&self.config.data_dir) {
            Ok(folder) => {
                let folder = shell_word(&folder.to_string_lossy());
                let command = one_line(&format!("tracer analyze --job {} {folder}", shell_word(job)));
                format!("Job `{shown}` makes no progress. For the verdict: {command}")
            }
            Err(error) => {
                format!("warning: job `{shown}` makes no progress, and the history around that cannot be kept: {error}")
            }
        }
    }

    /// Takes out every probe, and returns the last harvest, with the judge that knows whose that is.
    pub fn stop(mut self, tell: &impl Fn(String)) -> (Vec<Harvest>, Judge) {
        self.session.stop();
        let (Sinks { history, mut feed }, _, mut closing) = self.session.finish();
        for warning in closing.wait() {
            tell(format!("warning: {}", one_line(&warning)));
        }
        // The segments report no failure; they count it.
        let _ = history.writer.finish();
        (feed.harvest(clock::wall_error()).wait(), self.judge)
    }
}

fn thread_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_opens_at_each_multiple_of_the_period() {
        let at = |millis| schedule(&Sampling::default(), Duration::from_millis(millis));
        let expected = [(false, 1), (true, 500), (true, 1), (false, 59_500)]
            .map(|(is_on, left)| (is_on, Duration::from_millis(left)));
        assert_eq!([at(119_999), at(120_000), at(120_499), at(120_500)], expected);
    }
}
