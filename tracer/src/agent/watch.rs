//! The probes of an agent that is on: discovery, the sampling schedule, and snapshots of jobs that have stalled.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::AgentError;
use super::config::{Config, Sampling};
use super::harvest::Harvest;
use super::history::{self, History};
use super::live::Live;
use super::metrics::Metrics;
use super::stalls::Stalls;
use crate::capture::{self, Backend, Loaded, Totals, clock, privilege};
use crate::libraries::{DEFAULT_SETS, Wanted};
use crate::probe::Hit;
use crate::recording::{HostRecord, Record, Sink};
use crate::session::catalog::Catalog;
use crate::session::looks::{self, Looks};
use crate::session::{self, Session, Settings, describe};
use crate::target::family::Family;
use crate::target::process::ProcessError;
use crate::target::selection::SelectionError;
use crate::timeline::MonotonicNanos;
use crate::units::one_line;

const TICK: Duration = Duration::from_millis(200);
/// Hot probes can spend a budget in little time.
const TICK_IN_WINDOW: Duration = Duration::from_millis(20);
/// While probes are on their way in.
const TICK_WHILE_BUSY: Duration = Duration::from_millis(10);
/// The agent waits this long at its start for the probes of the jobs that are there.
const FIRST_PROBES: Duration = Duration::from_secs(3);
/// A process can come to belong to a cgroup or a user after it has started.
const REDISCOVER: Duration = Duration::from_secs(5);
/// The history starts a new file within a second of a failure.
const HISTORY_PATIENCE: Duration = Duration::from_secs(3);
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

struct Both(History, Live);

impl Sink for Both {
    fn record(&mut self, record: &Record) {
        self.0.record(record);
        self.1.record(record);
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        self.0.hit(hit);
        self.1.hit(hit);
    }

    fn tick(&mut self, now: MonotonicNanos) {
        self.0.tick(now);
        self.1.tick(now);
    }

    fn has_room(&self) -> bool {
        self.0.has_room()
    }
}

/// Two looks at one job, which do not hold up the agent.
struct Visit {
    job: String,
    looks: Looks,
    began: Instant,
    first_done: Option<Instant>,
    has_asked_again: bool,
    /// The processes that only this visit has put on record.
    helpers: Vec<u32>,
}

pub struct Watch {
    session: Session<Both>,
    config: Config,
    stalls: Stalls,
    visit: Option<Visit>,
    discovered: Instant,
    /// Since when the history has lost frames between each two harvests.
    failing_since: Option<Instant>,
    /// What makes the agent unhealthy.
    pub problem: Option<String>,
    /// As the metrics last had them: the hits, the history's failures, and by process the probes' cost.
    counted: (Totals, u64, BTreeMap<u32, u64>, Instant),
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
        let sets = DEFAULT_SETS.into_iter().filter(|&set| set != "queue").chain(probes.clone()).collect();
        let catalog = Catalog::new(Wanted {
            sets,
            lean: true,
            many_probes: loaded.backend() == Backend::Multi,
            ..Wanted::default()
        });
        let (max_overhead, sampling) =
            (Some(config.max_overhead), Some(session::Sampling { sets: probes, period, is_resting: true }));
        let settings =
            Settings { max_overhead, sampling, follow: config.selectors(), is_picky: true, ..Settings::default() };
        let host = HostRecord {
            name: config.host.clone().unwrap_or_else(describe::host_name),
            rolling: true,
            ..describe::host()
        };
        let history = History::new(&config.data_dir, config.history_size).map_err(AgentError::at(&config.data_dir))?;
        let mut sink = Both(history, Live::default());
        sink.record(&Record::Host(host));
        let mut session = Session::start(loaded, sink, catalog, Family::now(), settings)?;
        session.rediscover();
        // A failure concerns one process, and has its warning.
        let began = Instant::now();
        while !session.settle().unwrap_or(false) && began.elapsed() < FIRST_PROBES {
            std::thread::sleep(TICK_WHILE_BUSY);
        }
        session.go_live();
        let (now, stalls) = (Instant::now(), Stalls::default());
        Ok(Self {
            session,
            config: config.clone(),
            stalls,
            visit: None,
            discovered: now,
            failing_since: None,
            problem: None,
            counted: (Totals::default(), 0, BTreeMap::new(), now),
        })
    }

    /// Returns how long it can be left alone.
    pub fn tick(&mut self, tell: &impl Fn(String)) -> Duration {
        let (is_hot, left) =
            schedule(&self.config.sampling, SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default());
        self.session.rest(!is_hot);
        self.session.poll();
        self.session.seen.clear();
        if self.discovered.elapsed() >= REDISCOVER {
            self.session.rediscover();
            self.discovered = Instant::now();
        }
        self.session.take_news().into_iter().for_each(|warning| tell(format!("warning: {}", one_line(&warning))));
        if self.look() {
            let Visit { job, helpers, .. } = self.visit.take().expect("it has just ended");
            let job = one_line(&job);
            helpers.into_iter().for_each(|process| self.session.record(Record::Forget { process }));
            // The folder that the log names must hold the looks by then, unless the disk is slow.
            let _ = self.session.with_screen(|screen| screen.sink.0.writer.flush()).recv_timeout(TICK);
            tell(match history::keep_around_stall(&self.config.data_dir) {
                Ok(folder) => {
                    format!("Job `{job}` makes no progress. For the verdict: tracer analyze {}", folder.display())
                }
                Err(error) => format!(
                    "warning: job `{job}` makes no progress, and the history around that cannot be kept: {error}"
                ),
            });
        }
        if self.session.is_busy() {
            return TICK_WHILE_BUSY;
        }
        left.min(if is_hot { TICK_IN_WINDOW } else { TICK })
    }

    /// Says whether a visit has ended.
    fn look(&mut self) -> bool {
        let Some(visit) = &mut self.visit else { return false };
        visit.looks.ready().into_iter().for_each(|record| self.session.record(record));
        let is_late = visit.began.elapsed() > looks::PATIENCE;
        if !visit.looks.is_idle() && !is_late {
            return false;
        } else if visit.has_asked_again || is_late {
            visit.looks.give_up().into_iter().for_each(|record| self.session.record(record));
            return true;
        }
        if visit.first_done.get_or_insert_with(Instant::now).elapsed() >= BETWEEN_LOOKS {
            visit.has_asked_again = true;
            visit.ask(&mut self.session);
        }
        false
    }

    pub fn harvest(&mut self, metrics: &Metrics) -> Vec<Harvest> {
        let (harvests, failures) =
            self.session.with_screen(|screen| (screen.sink.1.harvest(clock::wall_error()), screen.sink.0.failures()));
        let probed = self.session.processes.iter().filter(|traced| !traced.attachments.is_empty());
        metrics.processes.set(probed.clone().filter(|traced| traced.is_probed()).count() as f64);
        let now = (
            self.session.totals(),
            failures,
            probed.map(|traced| (traced.id, traced.cost_nanos)).collect(),
            Instant::now(),
        );
        let (before, now) = (std::mem::replace(&mut self.counted, now), &self.counted);
        metrics.events.inc_by(now.0.events - before.0.events);
        metrics.lost_events.inc_by(now.0.lost - before.0.lost);
        metrics.history_failures.inc_by(now.1 - before.1);
        if now.1 > before.1 {
            self.failing_since.get_or_insert_with(Instant::now);
        } else {
            self.failing_since = None;
        }
        let is_failing = self.failing_since.is_some_and(|since| since.elapsed() >= HISTORY_PATIENCE);
        self.problem =
            is_failing.then(|| format!("the history cannot be written in {}", self.config.data_dir.display()));
        let most = now.2.iter().map(|(id, cost)| cost - before.2.get(id).unwrap_or(&0)).max().unwrap_or(0);
        metrics.overhead.set(most as f64 / (now.3 - before.3).as_nanos().max(1) as f64);
        if let Some(job) = self.visit.is_none().then(|| self.stalls.next(&harvests, self.config.stall_after)).flatten()
        {
            metrics.snapshots.inc();
            let visit = Visit {
                job,
                looks: Looks::default(),
                began: Instant::now(),
                first_done: None,
                has_asked_again: false,
                helpers: Vec::new(),
            };
            self.visit.insert(visit).ask(&mut self.session);
        }
        harvests
    }

    /// Takes out every probe, and returns the last harvest.
    pub fn stop(mut self, tell: &impl Fn(String)) -> Vec<Harvest> {
        self.session.stop();
        let (Both(history, mut live), _, mut closing) = self.session.finish();
        for warning in closing.wait() {
            tell(format!("warning: {}", one_line(&warning)));
        }
        // The segments report no failure; they count it.
        let _ = history.writer.finish();
        live.harvest(clock::wall_error())
    }
}

impl Visit {
    fn ask(&mut self, session: &mut Session<Both>) {
        let new =
            session.look(&mut self.looks, |traced| traced.record.labels.get("job").map_or("", |job| job) == self.job);
        self.helpers.extend(new);
    }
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
