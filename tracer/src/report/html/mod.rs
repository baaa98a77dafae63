//! A report as one page that needs nothing else, and runs no script. `templates/report.html` has its markup.

mod axis;
mod graph;
mod heat;
mod steps;

use std::fmt;

use askama::Template;
use askama::filters::{Escaper, Html};
use axis::Axis;
use graph::Graph;
use heat::HeatMap;
use steps::StepChart;

use super::findings::show_time;
use super::json::{Finding, Part, Report, StackGroup, State};
use super::lateness::show_lost_time;
use super::names::{capital, kind_name, named};
use super::reasons::reason_name;
use super::text::tables::{self, Table};
use super::{checks, text};
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::reason::Compared;
use crate::analysis::{Analysis, rules};
use crate::text::one_line;
use crate::text::units::{show_nanos, show_share};

const MAX_ROWS: usize = 16;
const MAX_HOSTS: usize = 6;
const MAX_LOSSES: usize = 8;
/// Of the job's time. A smaller loss gets no row.
const MIN_LOSS: f64 = 0.005;

/// What the page shows beyond the report's JSON.
#[derive(Debug, Default)]
pub struct Figures {
    /// The job, its hosts, its ranks, the date and the duration.
    about: Vec<Fact>,
    job: Option<String>,
    axis: Option<Axis>,
    heat: Option<HeatMap>,
    steps: Vec<StepChart>,
    graph: Option<Graph>,
    sites: Option<SiteTable>,
}

#[derive(Debug)]
struct Fact {
    name: &'static str,
    value: String,
}

#[derive(Debug)]
struct SiteTable {
    who: String,
    rows: Vec<SiteRow>,
}

#[derive(Debug)]
struct SiteRow {
    line: String,
    callers: Vec<String>,
    doing: &'static str,
    share: String,
    usual_share: String,
}

struct LossRow {
    who: String,
    reason: &'static str,
    place: String,
    time: String,
    share: String,
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    report: &'a Report,
    figures: &'a Figures,
    lost_time: Option<String>,
    losses: Vec<LossRow>,
    tables: Vec<Table>,
    stacks: Vec<&'a StackGroup>,
}

impl Figures {
    pub fn of(analysis: &Analysis, job: Option<String>, findings: &[Finding], stacks: &[StackGroup]) -> Self {
        let evidence = &analysis.evidence;
        let meta = evidence.meta;
        let is_culprit = |rank: &Rank| {
            let mut culprits = findings.iter().flat_map(|finding| &finding.culprits);
            culprits.any(|it| it.is(meta, *rank))
        };
        let culprits: Ranks = evidence.job.ranks().filter(is_culprit).collect();
        let axis =
            meta.extent.filter(|_| evidence.meetings() > 0 || !evidence.facts.most_steps().is_empty()).map(Axis::new);
        let stands_still = analysis.verdict.findings.iter().any(rules::Finding::is_standstill);
        Self {
            about: about(analysis, job.clone()),
            job,
            heat: HeatMap::of(evidence, &culprits),
            steps: axis.as_ref().map(|axis| steps::charts(evidence, &culprits, axis)).unwrap_or_default(),
            axis,
            graph: if stands_still { Graph::of(evidence, &culprits, findings, stacks) } else { None },
            sites: analysis.verdict.findings.iter().find_map(|finding| site_table(analysis, finding)),
        }
    }
}

fn about(Analysis { evidence, .. }: &Analysis, job: Option<String>) -> Vec<Fact> {
    let meta = evidence.meta;
    let mut hosts: Vec<_> = meta.hosts.iter().map(|host| &*host.name).filter(|name| !name.is_empty()).collect();
    // So n2 comes before n10.
    hosts.sort_by_key(|name| (name.len(), *name));
    hosts.dedup();
    let mut names = hosts.iter().copied().take(MAX_HOSTS).collect::<Vec<_>>().join(", ");
    if hosts.len() > MAX_HOSTS {
        names += &format!(" and {} more", hosts.len() - MAX_HOSTS);
    }
    let recorded = evidence.job.recorded();
    let ranks = match evidence.job.absent.count {
        0 => recorded.to_string(),
        absent => format!("{recorded} of {}", recorded + absent),
    };
    let facts = [
        ("Job", job),
        ("Hosts", Some(names).filter(|names| !names.is_empty())),
        ("Ranks", Some(ranks)),
        ("Date", meta.extent.map(|extent| show_time(extent.from))),
        ("Duration", meta.extent.map(|extent| show_nanos(extent.nanos() as f64))),
    ];
    facts.into_iter().filter_map(|(name, value)| Some(Fact { name, value: value? })).collect()
}

fn site_table(analysis: &Analysis, finding: &rules::Finding) -> Option<SiteTable> {
    let name = |rank: &Rank| named(analysis.evidence.meta, &[*rank]);
    let (who, sites) = match finding {
        rules::Finding::Straggler(it) => it.culprits.first_key_value().map(|(rank, own)| (name(rank), &own.sites))?,
        rules::Finding::Stall(stall) => (name(stall.culprits.keys().next()?), &stall.sites),
        rules::Finding::Jitter(jitter) => ("the late rank".into(), &jitter.sites),
        _ => return None,
    };
    let row = |Compared { site, share, usual_share }: &Compared| {
        let mut lines = site.lines.iter().map(ToString::to_string);
        SiteRow {
            line: lines.next().unwrap_or_default(),
            callers: lines.collect(),
            doing: site.doing.name(),
            share: show_share(*share),
            usual_share: show_share(*usual_share),
        }
    };
    (!sites.is_empty()).then(|| SiteTable { who, rows: sites.iter().map(row).collect() })
}

fn losses(report: &Report) -> Vec<LossRow> {
    let Some(lost) = report.lost_time_to_show() else { return Vec::new() };
    let row = |who, reason: Option<_>, place, seconds: f64| LossRow {
        who,
        reason: reason.map_or("not known", reason_name),
        place,
        time: show_nanos(seconds * 1e9),
        share: format!("{:.1}%", (seconds / lost.job_seconds).min(1.0) * 100.0),
    };
    let mut rows = Vec::new();
    let mut rest = lost.seconds;
    let least = MIN_LOSS * lost.job_seconds;
    for loss in lost.by_rank.iter().take(MAX_LOSSES).filter(|loss| loss.seconds >= least) {
        let why = &loss.culprit.why;
        rows.push(row(loss.culprit.name(), why.reason, why.place.clone().unwrap_or_default(), loss.seconds));
        rest -= loss.seconds;
    }
    if rest >= least && !rows.is_empty() {
        rows.push(LossRow { reason: "", ..row("the rest".into(), None, String::new(), rest) });
    }
    rows
}

impl Page<'_> {
    fn checks(&self, state: State) -> Vec<String> {
        checks::listed(&self.report.checks, |own| own == state)
    }

    fn title(&self) -> String {
        let verdict = self.report.findings.first().map_or("no finding", |finding| kind_name(finding.kind));
        match &self.figures.job {
            Some(job) => format!("{job}: {verdict}"),
            None => format!("tracer: {verdict}"),
        }
    }
}

pub fn page(report: &Report) -> Result<String, askama::Error> {
    let mut stacks: Vec<_> = report.stacks.iter().collect();
    stacks.sort_by_key(|group| group.part);
    stacks.truncate(MAX_ROWS);
    let page = Page {
        report,
        figures: &report.figures,
        lost_time: report.lost_time_to_show().map(|lost| capital(show_lost_time(lost))),
        losses: losses(report),
        tables: tables::tables(report, MAX_ROWS),
        stacks,
    };
    page.render()
}

/// The template passes every value through this. A job's names may hold markup, line breaks, and characters that reorder
/// the text around them.
#[derive(Clone, Copy)]
pub struct Escape;

impl Escaper for Escape {
    fn write_escaped_str<W: fmt::Write>(&self, output: W, text: &str) -> fmt::Result {
        Html.write_escaped_str(output, &one_line(text))
    }
}
