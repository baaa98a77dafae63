//! A report for a terminal.

use std::collections::BTreeSet;

use super::checks;
use super::json::{Culprit, Finding, ProcessRow, Report, StackGroup, State};
use super::names::kind_name;
use crate::analysis::rules::Kind;
use crate::libraries;
use crate::text::units::show_bytes;
use crate::text::{one_line, table};
use crate::timeline::connections::{Awaits, Connections};
use crate::timeline::{Standing, Timing};

const MAX_ROWS: usize = 16;
const MAX_CULPRITS: usize = 8;
const MAX_FRAMES: usize = 14;
const MAX_FRAME_CHARACTERS: usize = 160;

pub struct Table {
    pub title: &'static str,
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn show(&self) -> String {
        format!("{}\n{}", self.title, table(self.header, &self.rows))
    }
}

/// The verdicts alone.
pub fn short(report: &Report) -> String {
    let next = one_line(&report.next);
    if report.findings.is_empty() {
        let doubts = checks::listed(&report.checks, |state| state == State::Doubt);
        let lines: String = doubts.iter().map(|doubt| format!("\nIn doubt, {}", one_line(doubt))).collect();
        return format!("No finding. Next: {next}{lines}");
    }
    let findings: Vec<_> = report.findings.iter().map(finding).collect();
    format!("{}\nNext: {next}", findings.join("\n"))
}

pub fn full(report: &Report) -> String {
    let mut sections: Vec<_> = tables(report, MAX_ROWS).iter().map(Table::show).collect();
    if report.findings.iter().any(|finding| finding.stalled_seconds.is_some())
        || report.checks[&Kind::Hang].state == State::Doubt
    {
        sections.extend(report.stacks.iter().take(MAX_ROWS).map(stack));
    }
    around(report, sections)
}

/// With where everything stands, in place of the tables.
pub fn snapshot(report: &Report) -> String {
    let mut sections = Vec::new();
    let rows: Vec<_> = report.processes.iter().flat_map(objects).collect();
    if !rows.is_empty() {
        let header = &["rank", "pid", "what", "place", "state"];
        sections.push(Table { title: "Communicators and queues", header, rows }.show());
    }
    if !report.history.is_empty() {
        sections.push(history_table(report, MAX_ROWS).show());
    }
    sections.extend(report.stacks.iter().take(MAX_ROWS).map(stack));
    around(report, sections)
}

/// Puts the verdicts before these sections, and the caveats after them.
fn around(report: &Report, mut sections: Vec<String>) -> String {
    sections.insert(0, short(report));
    let mut caveats = report.caveats.clone();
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

pub fn culprit(Culprit { rank, host, pid, place }: &Culprit) -> String {
    let rank = rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    let place = place.as_ref().map(|place| format!(": {place}")).unwrap_or_default();
    // A dump names neither its host nor its process.
    let process = if host.is_empty() && *pid == 0 { "from its dump".into() } else { format!("host {host}, pid {pid}") };
    format!("{rank}{process}{place}")
}

fn finding(Finding { kind, summary, culprits, .. }: &Finding) -> String {
    let mut text = format!("{}: {}", kind_name(*kind).to_uppercase(), one_line(summary));
    for one in culprits.iter().take(MAX_CULPRITS) {
        text += &format!("\n  {}", one_line(&culprit(one)));
    }
    if culprits.len() > MAX_CULPRITS {
        text += &format!("\n  and {} more", culprits.len() - MAX_CULPRITS);
    }
    text
}

fn list(title: &str, lines: &[String]) -> Option<String> {
    let items: String = lines.iter().map(|line| format!("\n  - {}", one_line(line))).collect();
    (!lines.is_empty()).then(|| format!("{title}{items}"))
}

fn figure(value: impl Into<Option<f64>>) -> String {
    value.into().map_or("-".into(), |value| format!("{value:.1}"))
}

fn rank_cell(rank: Option<u32>) -> String {
    rank.map_or("-".into(), |rank| rank.to_string())
}

/// Those that have any row.
pub fn tables(report: &Report, max_rows: usize) -> Vec<Table> {
    let all = [
        collectives_table(report),
        ranks_table(report, max_rows),
        steps_table(report, max_rows),
        links_table(report, max_rows),
        history_table(report, max_rows),
    ];
    all.into_iter().filter(|table| !table.rows.is_empty()).collect()
}

fn collectives_table(report: &Report) -> Table {
    let rows = report.collectives.iter().map(|row| {
        vec![
            row.name.into(),
            row.calls.to_string(),
            show_bytes(row.bytes),
            figure(row.host_time_us / 1e3),
            figure(row.device_time_us.map(|micros| micros / 1e3)),
            figure(row.busbw_gbps),
            figure(row.against_baseline),
        ]
    });
    let header = match report.collectives.iter().any(|row| row.timing == Some(Timing::Network.name())) {
        true => &["name", "calls", "bytes", "host ms", "network ms", "bus GB/s", "× baseline"],
        false => &["name", "calls", "bytes", "host ms", "device ms", "bus GB/s", "× baseline"],
    };
    Table { title: "Collectives, over all ranks", header, rows: rows.collect() }
}

fn ranks_table(report: &Report, max_rows: usize) -> Table {
    let mut title = "Ranks";
    let mut ranks: Vec<_> = report.ranks.iter().collect();
    if ranks.len() > max_rows {
        title = "The latest ranks";
        ranks.sort_by(|a, b| b.lateness_ms.total_cmp(&a.lateness_ms));
    }
    let rows = ranks.into_iter().take(max_rows).map(|row| {
        vec![
            rank_cell(row.rank),
            row.host.clone(),
            row.pid.to_string(),
            row.collectives.to_string(),
            row.late.to_string(),
            figure(row.lateness_ms),
            figure(row.waiting_ms),
            figure(row.blocked_ms),
        ]
    });
    let header = &["rank", "host", "pid", "collectives", "late", "lateness ms", "waiting ms", "blocked ms"];
    Table { title, header, rows: rows.collect() }
}

fn steps_table(report: &Report, max_rows: usize) -> Table {
    let rows = report.steps[report.steps.len().saturating_sub(max_rows)..].iter().map(|row| {
        vec![
            row.step.to_string(),
            figure(row.time_ms),
            figure(row.data_wait_ms),
            figure(row.forward_ms),
            figure(row.backward_ms),
            figure(row.optimizer_ms),
            figure(row.synchronization_ms),
            figure(row.run_queue_ms),
            figure(row.throttled_ms),
        ]
    });
    let header = &["step", "time", "data", "forward", "backward", "optimizer", "sync", "run queue", "throttled"];
    Table { title: "The last steps, in ms", header, rows: rows.collect() }
}

fn links_table(report: &Report, max_rows: usize) -> Table {
    let mut title = "Links";
    let mut links: Vec<_> = report.links.iter().collect();
    if links.len() > max_rows {
        title = "The slowest links";
        links.sort_by(|a, b| b.transit_ms.total_cmp(&a.transit_ms));
    }
    let rows = links.into_iter().take(max_rows).map(|row| {
        vec![
            rank_cell(row.link.from),
            rank_cell(row.link.to),
            row.link.nic.clone().unwrap_or("-".into()),
            row.communicator.clone(),
            row.operations.to_string(),
            format!("{} ± {}", figure(row.transit_ms), figure(row.error_ms)),
            figure(row.steps_in_flight),
        ]
    });
    let header = &["from", "to", "nic", "communicator", "operations", "transit ms", "steps in flight"];
    Table { title, header, rows: rows.collect() }
}

fn history_table(report: &Report, max_rows: usize) -> Table {
    let mut groups: Vec<_> = report.history.iter().collect();
    if groups.len() > max_rows {
        groups.sort_by(|a, b| b.lateness_ms.total_cmp(&a.lateness_ms));
    }
    let rows = groups.into_iter().take(max_rows).map(|row| {
        vec![
            rank_cell(row.rank),
            row.process_group.clone(),
            row.calls.to_string(),
            row.oldest_unfinished.clone().unwrap_or("-".into()),
            row.last_enqueued.clone(),
            format!("{} of {}", row.late, row.compared),
            figure(row.lateness_ms),
        ]
    });
    let header = &["rank", "group", "calls", "oldest unfinished", "last enqueued", "late", "lateness ms"];
    Table { title: "What the ranks remember", header, rows: rows.collect() }
}

fn stack(group: &StackGroup) -> String {
    let mut text = format!("{}: {}", group.who, one_line(&group.place));
    for frame in group.frames.iter().take(MAX_FRAMES) {
        text += &format!("\n    {}", one_line(&frame.chars().take(MAX_FRAME_CHARACTERS).collect::<String>()));
    }
    if group.frames.len() > MAX_FRAMES {
        text += "\n    … --json has every frame of every thread";
    }
    text
}

fn objects(ProcessRow { rank, pid, look, .. }: &ProcessRow) -> Vec<Vec<String>> {
    let row = |what, place, state| vec![rank_cell(*rank), pid.to_string(), what, place, state];
    let mut rows = Vec::new();
    // Where the communicators beneath a group have counts, those say as much.
    let has_own_counts = look.members.iter().any(|member| member.series.iter().any(|it| it.collective.is_some()));
    for member in look.members.iter().filter(|member| !(has_own_counts && is_wrapper(member))) {
        rows.push(row(communicator_title(member), format!("{} of {}", member.rank, member.size), member_state(member)));
    }
    for queue in &look.queues {
        let oldest = queue.oldest_task.as_ref().map(|task| format!(", oldest {task}")).unwrap_or_default();
        rows.push(row("task queue".into(), String::new(), format!("depth {}{oldest}", queue.depth)));
    }
    rows
}

fn is_wrapper(member: &Standing) -> bool {
    libraries::comm_library(&member.library).is_some_and(|library| library.is_wrapper)
}

fn communicator_title(Standing { library, id, process_group, .. }: &Standing) -> String {
    let group = process_group.as_ref().map(|group| format!(" {}", group.title())).unwrap_or_default();
    match libraries::comm_library(library) {
        Some(library) if library.has_random_ids => format!("{} {id:016x}{group}", library.title),
        known => format!("{} {id}{group}", known.map_or(&**library, |library| library.title)),
    }
}

fn member_state(member: &Standing) -> String {
    let mut parts = Vec::new();
    for series in &member.series {
        match (series.enqueued, &series.collective) {
            (Some(count @ 1..), Some(name)) => parts.push(format!("{count} {name}")),
            (Some(next), None) if is_wrapper(member) => parts.push(format!("next is #{next}")),
            (Some(count), None) => parts.push(format!("{count} collectives")),
            _ => {}
        }
    }
    for task in &member.in_flight {
        parts.push(format!("in {}{}", task.collective, task.seq.map(|seq| format!(" #{seq}")).unwrap_or_default()));
    }
    parts.extend(member.connections.iter().flat_map(network_waits));
    parts.join(", ")
}

/// Of the operations that run on the network, each sort once.
fn network_waits(connections: &Connections) -> BTreeSet<String> {
    let mut waits = BTreeSet::new();
    for operation in connections.running() {
        let whom = match operation.waits_for {
            Some(Awaits::Device) => "its device",
            Some(Awaits::Peer) => "the peer",
            Some(Awaits::Network) => "the network",
            None => continue,
        };
        waits.insert(format!("{}→{} waits for {whom}", operation.end.sender(), operation.end.receiver()));
    }
    waits
}
