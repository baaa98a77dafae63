//! The stacks of a report for a terminal: those that are part of the cause first.

use super::Detail;
use crate::report::json::{Finding, Part, Report, StackGroup, Thread, Why};
use crate::text::one_line;

const MAX_GROUPS: usize = 8;
const MAX_FRAME_CHARACTERS: usize = 160;

/// Where the culprits of a finding on speed lose their time.
pub fn sampled(finding: &Finding, detail: Detail) -> Vec<String> {
    let most = if detail == Detail::Verbose { usize::MAX } else { 1 };
    let mut sections = explained("A rank that is late", &finding.common);
    for culprit in finding.culprits.iter().take(most) {
        sections.extend(explained(&culprit.name(), &culprit.why));
    }
    sections
}

fn explained(who: &str, why: &Why) -> Vec<String> {
    if why.stack.is_empty() {
        return Vec::new();
    }
    let mut sections = vec![section(&format!("{who} loses its time in"), &why.stack)];
    sections
        .extend(why.threads.iter().map(|thread| section(&format!("meanwhile {} is in", thread.who), &thread.frames)));
    sections
}

/// Where the processes stood at the end.
pub fn at_end(report: &Report, detail: Detail) -> Vec<String> {
    let mut groups: Vec<_> = report.stacks.iter().collect();
    groups.sort_by_key(|group| group.part);
    let mut shown = groups.len();
    if detail == Detail::Brief {
        shown = groups.partition_point(|group| group.part <= Part::Rank).min(MAX_GROUPS);
    }
    let mut sections = Vec::new();
    for group in &groups[..shown] {
        let frames = if detail == Detail::Verbose { &group.frames } else { &group.folded };
        sections.push(section(&format!("{}: {}", group.who, group.place), frames));
        for (culprit, thread) in involved_threads(report, group) {
            let frames = if detail == Detail::Verbose { &thread.frames } else { &thread.folded };
            sections.push(section(&format!("{culprit}, {}: {}", thread.who, thread.place), frames));
        }
    }
    sections.extend(left_out(&groups[shown..]));
    sections
}

/// Those of the group's first culprit, each with that culprit's name.
pub fn involved_threads<'a>(report: &'a Report, group: &StackGroup) -> Vec<(String, &'a Thread)> {
    let mut culprits = report.findings.iter().flat_map(|finding| &finding.culprits);
    let own =
        culprits.find(|it| group.part == Part::Culprit && group.pids.contains(&it.pid) && it.why.stack.is_empty());
    own.iter().flat_map(|culprit| culprit.why.threads.iter().map(|thread| (culprit.name(), thread))).collect()
}

fn section(title: &str, frames: &[String]) -> String {
    let mut text = one_line(title).to_string();
    for frame in frames {
        text += &format!("\n    {}", one_line(&shortened(frame)));
    }
    text
}

/// The end has the file and the line.
fn shortened(frame: &str) -> String {
    let characters: Vec<_> = frame.chars().collect();
    if characters.len() <= MAX_FRAME_CHARACTERS {
        return frame.into();
    }
    let start = String::from_iter(&characters[..MAX_FRAME_CHARACTERS / 2]);
    format!("{start}…{}", String::from_iter(&characters[characters.len() - MAX_FRAME_CHARACTERS / 2..]))
}

fn left_out(groups: &[&StackGroup]) -> Option<String> {
    let mut counts = Vec::new();
    for (one, many, parts) in [
        ("more rank or helper", "more ranks and helpers", Part::Culprit..=Part::Rank),
        ("launcher", "launchers", Part::Launcher..=Part::Launcher),
        (
            "worker or other process that no rank waits for",
            "workers and other processes that no rank waits for",
            Part::Bystander..=Part::Bystander,
        ),
    ] {
        match groups.iter().filter(|group| parts.contains(&group.part)).map(|group| group.pids.len()).sum() {
            0 => {}
            1 => counts.push(format!("1 {one}")),
            count => counts.push(format!("{count} {many}")),
        }
    }
    (!counts.is_empty()).then(|| format!("Left out: {}. --verbose shows them, and every frame.", counts.join("; ")))
}
