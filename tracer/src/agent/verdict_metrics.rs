//! The series that are there, at 1, only while what they say holds.

use std::collections::BTreeSet;

use prometheus::GaugeVec;
use serde::Serialize;

use super::judge::{Judge, RankConduct};
use super::metrics::shortened;

pub struct VerdictMetrics {
    findings: Flags,
    conduct: Flags,
    jobs: Flags,
}

struct Flags {
    gauges: GaugeVec,
    raised: BTreeSet<Vec<String>>,
}

impl Flags {
    /// Those that stay are never missing from a scrape, which would start an alert's wait again.
    fn raise_only(&mut self, now: BTreeSet<Vec<String>>) {
        for labels in &now {
            self.gauges.with_label_values(labels).set(1.0);
        }
        for labels in self.raised.difference(&now) {
            let _ = self.gauges.remove_label_values(labels);
        }
        self.raised = now;
    }
}

impl VerdictMetrics {
    /// `add` registers gauges by their name, their help and their labels.
    pub fn new(add: impl Fn(&'static str, &'static str, &[&str]) -> GaugeVec) -> Self {
        let flags = |name, help, labels: &[&str]| Flags { gauges: add(name, help, labels), raised: BTreeSet::new() };
        Self {
            findings: flags(
                "finding",
                "1 while the agent's verdict on its own host holds, for each rank at fault.",
                &["kind", "cause", "training_job", "rank", "world"],
            ),
            conduct: flags(
                "rank_standstill",
                "1 while a rank's job stands still, with what the rank does: waiting, working or stuck.",
                &["training_job", "job_host", "host", "rank", "world", "state"],
            ),
            jobs: flags(
                "job_info",
                "1 for each job. One whose ranks are all here has this host as its job_host.",
                &["training_job", "job_host", "host"],
            ),
        }
    }

    pub fn show(&mut self, judge: &Judge) {
        let number = |rank: Option<u32>| rank.map(|rank| rank.to_string()).unwrap_or_default();
        let name = |world: &Option<String>| shortened(world.as_deref().unwrap_or_default());
        let host = shortened(&judge.host);
        let mut findings = BTreeSet::new();
        let mut conduct = BTreeSet::new();
        let mut jobs = BTreeSet::new();
        for job in judge.jobs.values() {
            let label = shortened(&job.label);
            let job_host = if job.verdict.is_whole { host.clone() } else { String::new() };
            let about = vec![label.clone(), job_host, host.clone()];
            for finding in &job.verdict.findings {
                let mut ranks: Vec<_> = finding.culprits.iter().map(|culprit| (culprit.rank, &culprit.world)).collect();
                if ranks.is_empty() {
                    ranks.push((None, &None));
                }
                for (rank, world) in ranks {
                    findings.insert(vec![
                        word(finding.kind),
                        word(finding.cause),
                        label.clone(),
                        number(rank),
                        name(world),
                    ]);
                }
            }
            for RankConduct { rank, world, conduct: state } in &job.verdict.conduct {
                conduct.insert([&about[..], &[number(*rank), name(world), state.name().into()]].concat());
            }
            if job.is_evident {
                jobs.insert(about);
            }
        }
        self.findings.raise_only(findings);
        self.conduct.raise_only(conduct);
        self.jobs.raise_only(jobs);
    }

    pub fn clear(&mut self) {
        self.show(&Judge::default());
    }
}

/// As the JSON of a report has it.
fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|word| Some(word.as_str()?.into())).unwrap_or_default()
}
