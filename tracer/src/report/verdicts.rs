//! The reports on all the jobs in some evidence, of which there is mostly one.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::json::{Check, State};
use super::names::kind_name;
use super::{Report, checks};
use crate::analysis::rules::Kind;
use crate::text::one_line;

pub struct Verdicts {
    /// Those with a finding come first. There is always one.
    pub reports: Vec<Report>,
    pub missing_hosts: Vec<MissingHost>,
}

/// A host that was asked, and gave no whole recording.
#[derive(Clone, Debug, Serialize)]
pub struct MissingHost {
    pub host: String,
    pub problem: String,
    pub fix: String,
}

impl Verdicts {
    pub fn new(mut reports: Vec<Report>, missing_hosts: Vec<MissingHost>) -> Self {
        reports.sort_by_key(|report| report.findings.is_empty());
        Self { reports, missing_hosts }
    }

    pub fn has_finding(&self) -> bool {
        self.reports.iter().any(|report| !report.findings.is_empty())
    }

    /// `show` gives the text of one report.
    pub fn text(&self, show: impl Fn(&Report) -> String) -> String {
        let mut sections = Vec::new();
        if let [only] = &self.reports[..] {
            sections.push(show(only));
        } else {
            let outcomes: Vec<_> =
                self.reports.iter().map(|report| format!("{}: {}", name(report), outcome(report))).collect();
            sections.push(format!("{} jobs. {}", self.reports.len(), outcomes.join("; ")));
            sections.extend(self.reports.iter().map(|report| format!("Job {}\n{}", name(report), show(report))));
        }
        if !self.missing_hosts.is_empty() {
            sections.push(format!("Hosts that are missing\n{}", MissingHost::list(&self.missing_hosts)));
        }
        sections.join("\n\n")
    }

    /// With several jobs, each one's report is in `jobs`, and the keys of a report cover them all.
    pub fn json(&self) -> Result<impl Serialize, serde_json::Error> {
        #[derive(Serialize)]
        struct Document<'a> {
            #[serde(flatten)]
            only: Option<&'a Report>,
            #[serde(flatten)]
            all: Map<String, Value>,
            #[serde(skip_serializing_if = "<[_]>::is_empty")]
            missing_hosts: &'a [MissingHost],
        }
        let missing_hosts = &self.missing_hosts;
        Ok(match &self.reports[..] {
            [only] => Document { only: Some(only), all: Map::new(), missing_hosts },
            _ => Document { only: None, all: self.merged()?, missing_hosts },
        })
    }

    fn merged(&self) -> Result<Map<String, Value>, serde_json::Error> {
        let jobs = self.reports.iter().map(serde_json::to_value).collect::<Result<Vec<_>, _>>()?;
        let mut lists: BTreeMap<&String, Vec<Value>> = BTreeMap::new();
        for (job, report) in jobs.iter().zip(&self.reports) {
            for (key, value) in job.as_object().into_iter().flatten() {
                if let Value::Array(rows) = value {
                    lists.entry(key).or_default().extend(rows.iter().map(|row| marked(row, report)));
                }
            }
        }
        let mut all: Map<_, _> = lists.into_iter().map(|(key, rows)| (key.clone(), Value::Array(rows))).collect();
        let checks = self.worst_checks();
        all.insert("ruled_out".into(), json!(checks::listed(&checks, |state| state == State::Clear)));
        all.insert("checks".into(), serde_json::to_value(checks)?);
        all.insert("next".into(), json!(self.reports[0].next));
        all.insert("lost_time".into(), Value::Null);
        all.insert("jobs".into(), Value::Array(jobs));
        Ok(all)
    }

    /// A fault is ruled out only if it is in every job.
    fn worst_checks(&self) -> BTreeMap<Kind, Check> {
        let worst = |kind| self.reports.iter().map(|report| &report.checks[&kind]).min_by_key(|check| check.state);
        Kind::ALL.into_iter().filter_map(|kind| Some((kind, worst(kind)?.clone()))).collect()
    }
}

fn name(report: &Report) -> String {
    one_line(report.job.as_deref().unwrap_or_default())
}

fn outcome(report: &Report) -> String {
    report.findings.first().map_or("no finding".into(), |finding| kind_name(finding.kind).to_uppercase())
}

/// A row or a sentence that says which job it is about.
fn marked(row: &Value, report: &Report) -> Value {
    let mut row = row.clone();
    match &mut row {
        Value::Object(cells) => _ = cells.insert("job".into(), json!(report.job)),
        Value::String(sentence) => *sentence = format!("job {}: {sentence}", name(report)),
        _ => {}
    }
    row
}

impl MissingHost {
    /// Those with the same problem share their lines.
    pub fn list(hosts: &[Self]) -> String {
        let mut alike: BTreeMap<(&str, &str), Vec<&str>> = BTreeMap::new();
        for Self { host, problem, fix } in hosts {
            alike.entry((problem, fix)).or_default().push(host);
        }
        let lines = alike.into_iter().map(|((problem, fix), hosts)| {
            format!("  {}: {}\n    {}", one_line(&hosts.join(", ")), one_line(problem), one_line(fix))
        });
        lines.collect::<Vec<_>>().join("\n")
    }
}
