//! A report for a terminal. Its first ten lines say what is wrong, who, where, since when, and what to do.

mod objects;
pub mod stacks;
pub mod tables;

use tables::Table;

use super::checks;
use super::json::{Culprit, Finding, Report, State};
use super::lateness::show_lost_time;
use super::names::kind_name;
use crate::analysis::rules::Kind;
use crate::text::{one_line, with_aside};

const MAX_ROWS: usize = 16;
const MAX_CULPRITS: usize = 4;
/// The others are among the caveats.
const MAX_UNREAD: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Brief,
    Verbose,
}

impl Detail {
    fn or_all(self, most: usize) -> usize {
        if self == Self::Verbose { usize::MAX } else { most }
    }
}

/// The verdicts alone. What to do goes by the first of them, and so follows that.
pub fn short(report: &Report, detail: Detail) -> String {
    let next = one_line(&report.next);
    let mut lines = Vec::new();
    match report.findings.split_first() {
        Some((first, others)) => {
            lines.push(finding(first, detail));
            lines.push(format!("Next: {next}"));
            lines.extend(unread(report, detail));
            lines.extend(others.iter().map(|other| finding(other, detail)));
        }
        None => {
            lines.push(format!("No finding. Next: {next}"));
            lines.extend(unread(report, detail));
            let doubts = checks::listed(&report.checks, |state| state == State::Doubt);
            lines.extend(doubts.iter().map(|doubt| format!("In doubt, {}", one_line(doubt))));
        }
    }
    if let Some(lost) = report.lost_time_to_show() {
        lines.push(format!("Lost time: {}", show_lost_time(lost)));
    }
    lines.join("\n")
}

pub fn unread(report: &Report, detail: Detail) -> Vec<String> {
    let rows = report.unread.iter().take(detail.or_all(MAX_UNREAD));
    rows.map(|row| format!("Not read: {}", one_line(&row.sentence))).collect()
}

pub fn full(report: &Report, detail: Detail) -> String {
    let mut sections: Vec<_> = report.findings.iter().flat_map(|finding| stacks::sampled(finding, detail)).collect();
    let stands_still = |finding: &Finding| finding.stalled_seconds.is_some() && finding.kind != Kind::Stall;
    if report.findings.iter().any(stands_still)
        || report.checks[&Kind::Hang].state == State::Doubt
        || detail == Detail::Verbose
    {
        sections.extend(stacks::at_end(report, detail));
    }
    sections.extend(tables::tables(report, detail.or_all(MAX_ROWS)).iter().map(Table::show));
    around(report, sections, detail)
}

/// With where everything stands, in place of the tables.
pub fn snapshot(report: &Report, detail: Detail) -> String {
    let mut sections = stacks::at_end(report, detail);
    let max_rows = detail.or_all(MAX_ROWS);
    for table in [objects::table(report, max_rows), tables::history_table(report, max_rows)] {
        if !table.rows.is_empty() {
            sections.push(table.show());
        }
    }
    around(report, sections, detail)
}

/// Puts the verdicts before these sections, and the caveats after them.
fn around(report: &Report, mut sections: Vec<String>, detail: Detail) -> String {
    sections.insert(0, short(report, detail));
    // The caveats start with what was not read.
    let mut caveats = report.caveats[unread(report, detail).len()..].to_vec();
    if report.findings.is_empty() {
        sections.extend(list("Ruled out", &report.ruled_out));
        sections.extend(list("Not checked", &checks::listed(&report.checks, |state| state == State::Unchecked)));
        // The doubts are at the top already.
        caveats.retain(|caveat| {
            report.checks.values().all(|check| check.state != State::Doubt || check.why.as_ref() != Some(caveat))
        });
    }
    sections.extend(list("Caveats", &caveats));
    sections.join("\n\n")
}

pub fn culprit(Culprit { rank, role, host, pid, why, .. }: &Culprit) -> String {
    let who = rank.map(|rank| with_aside(format!("rank {rank}"), role.as_deref())).or(role.clone());
    let rank = who.map(|who| format!("{who}, ")).unwrap_or_default();
    let mut place = why.place.as_ref().map(|place| format!(": {place}")).unwrap_or_default();
    if let Some(function) = &why.function {
        // What follows a semicolon is about other threads.
        place.insert_str(place.find("; ").unwrap_or(place.len()), &format!(" in {function}"));
    }
    // A dump names neither its host nor its process, and a profiler's trace may name only its process.
    let process = match (host.as_str(), pid) {
        ("", 0) => "from its dump".into(),
        ("", _) => format!("pid {pid}"),
        _ => format!("host {host}, pid {pid}"),
    };
    format!("{rank}{process}{place}")
}

/// As `2026-03-02T09:14:07.120Z, or earlier`.
pub fn since(finding: &Finding) -> Option<String> {
    let time = finding.since.as_ref()?;
    Some(if finding.may_be_older { format!("{time}, or earlier") } else { time.clone() })
}

pub fn finding(finding: &Finding, detail: Detail) -> String {
    let Finding { kind, summary, culprits, .. } = finding;
    let most = detail.or_all(MAX_CULPRITS);
    let mut text = format!("{}: {}", kind_name(*kind).to_uppercase(), one_line(summary));
    for one in culprits.iter().take(most) {
        text += &format!("\n  {}", one_line(&culprit(one)));
    }
    if culprits.len() > most {
        text += &format!("\n  and {} more", culprits.len() - most);
    }
    if let Some(since) = since(finding) {
        text += &format!("\n  since {since}");
    }
    text
}

fn list(title: &str, lines: &[String]) -> Option<String> {
    let items: String = lines.iter().map(|line| format!("\n  - {}", one_line(line))).collect();
    (!lines.is_empty()).then(|| format!("{title}{items}"))
}
