//! What `/metrics` shows. Prometheus keeps the label `job` for itself, so a job's name is `training_job`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use prometheus::core::Collector;
use prometheus::{Counter, CounterVec, Gauge, GaugeVec, IntCounter, IntCounterVec, Opts, Registry, TextEncoder};

use super::harvest::Harvest;
use super::judge::{Judge, Placing};
use super::verdict_metrics::VerdictMetrics;
use crate::fleet::{Key, TABLES};
use crate::timeline::CollectiveKind;

const RANK_LABELS: [&str; 5] = ["training_job", "rank", "slurm_job", "pod", "world"];
/// Past this many, the ranks that have exited go first, and then new ranks share one set of labels.
const MAX_RANKS: usize = 128;
const MAX_LABEL_CHARACTERS: usize = 128;
/// A rank's counters outlive it by this, so that a scrape gets their last values.
const LINGER: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Shipping {
    pub shipped_rows: IntCounterVec,
    pub dropped_rows: IntCounterVec,
    pub failures: IntCounter,
    pub backlog_bytes: Gauge,
    pub in_flight: Gauge,
}

type Labels = [String; RANK_LABELS.len()];

struct Rank {
    updated: Instant,
    has_exited: bool,
    /// The last that had these labels.
    process: Key,
    kinds: BTreeSet<CollectiveKind>,
}

pub struct Metrics {
    pub registry: Registry,
    pub shipping: Shipping,
    pub verdicts: VerdictMetrics,
    pub processes: Gauge,
    pub enabled: Gauge,
    pub overhead: Gauge,
    pub events: IntCounter,
    pub lost_events: IntCounter,
    pub history_failures: IntCounter,
    pub spill_failures: IntCounter,
    pub stuck_threads: Gauge,
    pub snapshots: IntCounter,
    pub reload_failures: IntCounter,
    cpu: Counter,
    memory: Gauge,
    collectives: IntCounterVec,
    bytes: IntCounterVec,
    late: CounterVec,
    waiting: CounterVec,
    blocked: CounterVec,
    last_progress: GaugeVec,
    step: GaugeVec,
    queue_depth: GaugeVec,
    ranks: BTreeMap<Labels, Rank>,
}

pub fn shortened(label: &str) -> String {
    label.chars().take(MAX_LABEL_CHARACTERS).collect()
}

pub fn render(registry: &Registry) -> String {
    let mut families = registry.gather();
    // Few jobs have several worlds, and to Prometheus an empty label is the same as none.
    for metric in families.iter_mut().flat_map(|family| family.mut_metric()) {
        let mut labels = metric.take_label();
        labels.retain(|label| label.name() != "world" || !label.value().is_empty());
        metric.set_label(labels);
    }
    TextEncoder::new().encode_to_string(&families).unwrap_or_default()
}

impl Metrics {
    pub fn new() -> Self {
        fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> T {
            metric
                .and_then(|it| registry.register(Box::new(it.clone())).map(|()| it))
                .expect("each name is valid, and used once")
        }
        let registry = Registry::new();
        let by_kind = [&RANK_LABELS[..], &["collective"]].concat();
        let options = |name: &str, help: &str| Opts::new(format!("tracer_{name}"), help);
        let counter = |name, help| add(&registry, IntCounter::with_opts(options(name, help)));
        let counters = |name, help, labels: &[&str]| add(&registry, IntCounterVec::new(options(name, help), labels));
        let gauge = |name, help| add(&registry, Gauge::with_opts(options(name, help)));
        let by_rank = |name, help| add(&registry, GaugeVec::new(options(name, help), &RANK_LABELS));
        let seconds = |name, help| add(&registry, CounterVec::new(options(name, help), &RANK_LABELS));
        let by_table = |name, help| {
            let counters = counters(name, help, &["table"]);
            // A counter is shown from its first use, and these must be shown at zero.
            for table in &TABLES {
                counters.with_label_values(&[table.name]);
            }
            counters
        };
        Self {
            collectives: counters(
                "collectives_total",
                "Collectives, sends and receives that a rank has called.",
                &by_kind,
            ),
            bytes: counters(
                "collective_bytes_total",
                "The larger of the bytes given and got, over those calls.",
                &by_kind,
            ),
            late: seconds(
                "late_seconds_total",
                "How late a rank came to collectives, behind the median rank of this host.",
            ),
            waiting: seconds(
                "waiting_seconds_total",
                "From a rank's coming to collectives to that of this host's last rank.",
            ),
            blocked: seconds(
                "blocked_seconds_total",
                "A rank's time in calls that wait, for its device or for any peer.",
            ),
            verdicts: VerdictMetrics::new(|name, help, labels| {
                add(&registry, GaugeVec::new(options(name, help), labels))
            }),
            last_progress: by_rank(
                "last_progress_timestamp_seconds",
                "When a live rank last made a collective, a step or a wait.",
            ),
            step: by_rank("step_duration_seconds", "How long a live rank's last step took."),
            queue_depth: by_rank("queue_depth", "Tasks in a live rank's torch_npu queues, at the last sample."),
            processes: gauge("agent_processes", "Processes that have probes."),
            enabled: gauge("agent_enabled", "0 while the kill switch is there."),
            overhead: gauge(
                "agent_overhead_ratio",
                "The estimated share of the busiest thread's time that probes took, in the last second.",
            ),
            events: counter("agent_events_total", "Probe hits delivered."),
            lost_events: counter("agent_lost_events_total", "Probe hits dropped by a full buffer."),
            history_failures: counter(
                "agent_history_failures_total",
                "Frames that could not be written to the history.",
            ),
            spill_failures: counter(
                "agent_spill_failures_total",
                "Times that calls were lost for want of a temporary file.",
            ),
            stuck_threads: gauge(
                "agent_stuck_threads",
                "The agent's threads that a stuck process or file system holds.",
            ),
            snapshots: counter("agent_snapshots_total", "Stalls of jobs that the agent has taken a snapshot of."),
            reload_failures: counter("agent_reload_failures_total", "Reloads that kept the old settings."),
            cpu: add(&registry, Counter::with_opts(options("agent_cpu_seconds_total", "The agent's own CPU time."))),
            memory: gauge("agent_resident_memory_bytes", "The agent's own memory."),
            shipping: Shipping {
                shipped_rows: by_table("agent_shipped_rows_total", "Rows that ClickHouse has taken."),
                dropped_rows: by_table(
                    "agent_dropped_rows_total",
                    "Rows given up, since the spool or its disk was full.",
                ),
                failures: counter("agent_ship_failures_total", "Rounds of shipping that met an error."),
                backlog_bytes: gauge("agent_backlog_bytes", "Batches that wait in the spool."),
                in_flight: gauge("agent_shipping", "1 while batches are being sent."),
            },
            ranks: BTreeMap::new(),
            registry,
        }
    }

    pub fn count(&mut self, harvests: &[Harvest], judge: &mut Judge) {
        for harvest in harvests {
            self.count_process(harvest, judge.place(harvest));
        }
        self.verdicts.show(judge);
    }

    fn count_process(&mut self, harvest: &Harvest, placing: Placing) {
        let Some(last_call) = harvest.state.last_call else { return };
        let label = |key| harvest.state.process.labels.get(key).map(|value| shortened(value)).unwrap_or_default();
        let labels = self.admit([
            placing.job_label.map_or_else(|| label("job"), |job| shortened(&job)),
            placing.rank.map(|rank| rank.to_string()).unwrap_or_default(),
            label("slurm_job"),
            label("pod"),
            shortened(&placing.world.unwrap_or_default()),
        ]);
        // Under its old labels it would seem to have stalled.
        let is_renamed = |(old, rank): &(&Labels, &Rank)| rank.process == harvest.owner.process && **old != labels;
        if let Some(old) = self.ranks.iter().find(is_renamed).map(|(old, _)| old.clone()) {
            self.forget_gauges(&old);
        }
        let rank = self.ranks.entry(labels.clone()).or_insert(Rank {
            updated: Instant::now(),
            has_exited: false,
            process: harvest.owner.process,
            kinds: BTreeSet::new(),
        });
        rank.updated = Instant::now();
        rank.has_exited = harvest.has_ended;
        rank.process = harvest.owner.process;
        for (kind, totals) in &harvest.facts.totals {
            let labels = [&labels[..], &[kind.name().into()]].concat();
            rank.kinds.insert(*kind);
            self.collectives.with_label_values(&labels).inc_by(totals.calls);
            self.bytes.with_label_values(&labels).inc_by(totals.bytes);
        }
        for (counter, nanos) in [
            (&self.late, placing.lateness.late_nanos),
            (&self.waiting, placing.lateness.waited_nanos),
            (&self.blocked, harvest.facts.activity.blocked),
        ] {
            counter.with_label_values(&labels).inc_by(nanos as f64 / 1e9);
        }
        let step = harvest.facts.steps.last().map(|step| step.mean(step.length) / 1e9);
        for (gauge, value) in [
            (&self.last_progress, Some(last_call.0 as f64 / 1e9)),
            (&self.step, step),
            (&self.queue_depth, harvest.queue_depth),
        ] {
            if harvest.has_ended {
                // A rank that has gone is not stalled.
                let _ = gauge.remove_label_values(&labels);
            } else if let Some(value) = value {
                gauge.with_label_values(&labels).set(value);
            }
        }
    }

    fn admit(&mut self, labels: Labels) -> Labels {
        if self.ranks.len() < MAX_RANKS || self.ranks.contains_key(&labels) {
            return labels;
        }
        let oldest = self.ranks.iter().filter(|(_, rank)| rank.has_exited).min_by_key(|(_, rank)| rank.updated);
        let Some(oldest) = oldest.map(|(labels, _)| labels.clone()) else {
            return ["other", "", "", "", ""].map(String::from);
        };
        self.forget(&oldest);
        labels
    }

    fn forget(&mut self, labels: &Labels) {
        for kind in self.ranks.remove(labels).into_iter().flat_map(|rank| rank.kinds) {
            let labels = [&labels[..], &[kind.name().into()]].concat();
            let _ = self.collectives.remove_label_values(&labels);
            let _ = self.bytes.remove_label_values(&labels);
        }
        for counters in [&self.late, &self.waiting, &self.blocked] {
            let _ = counters.remove_label_values(labels);
        }
        self.forget_gauges(labels);
    }

    fn forget_gauges(&self, labels: &Labels) {
        for gauges in [&self.last_progress, &self.step, &self.queue_depth] {
            let _ = gauges.remove_label_values(labels);
        }
    }

    /// Lets go of old ranks, and reads the agent's own cost.
    pub fn refresh(&mut self) {
        let old: Vec<_> = self
            .ranks
            .iter()
            .filter(|(_, rank)| rank.updated.elapsed() > LINGER)
            .map(|(labels, _)| labels.clone())
            .collect();
        for labels in &old {
            self.forget(labels);
        }
        self.stuck_threads.set(crate::target::deadline::stuck_threads() as f64);
        let spent = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        self.cpu.inc_by((spent.tv_sec as f64 + spent.tv_nsec as f64 / 1e9 - self.cpu.get()).max(0.0));
        let pages = std::fs::read_to_string("/proc/self/statm")
            .ok()
            .and_then(|text| text.split(' ').nth(1)?.parse::<f64>().ok());
        self.memory.set(pages.unwrap_or(0.0) * rustix::param::page_size() as f64);
    }
}
