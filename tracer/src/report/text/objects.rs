//! The table of communicators and queues.

use std::collections::BTreeSet;

use super::tables::{Table, rank_cell};
use crate::libraries;
use crate::report::json::{ProcessRow, Report};
use crate::timeline::Standing;
use crate::timeline::connections::{Awaits, Connections};

/// If there are too many rows, the culprits' come first.
pub fn table(report: &Report, max_rows: usize) -> Table {
    let header = &["rank", "pid", "what", "place", "state"];
    let rows: Vec<_> = report.processes.iter().flat_map(objects).collect();
    if rows.len() <= max_rows {
        return Table { title: "Communicators and queues", header, rows };
    }
    let mut processes: Vec<_> = report.processes.iter().collect();
    let culprits = || report.findings.iter().flat_map(|finding| &finding.culprits);
    processes.sort_by_key(|row| !culprits().any(|culprit| culprit.pid == row.pid && culprit.host == row.host));
    let rows = processes.into_iter().flat_map(objects).take(max_rows).collect();
    Table { title: "Some communicators and queues; --verbose has them all", header, rows }
}

fn objects(ProcessRow { rank, world, pid, look, .. }: &ProcessRow) -> Vec<Vec<String>> {
    let row = |what, place, state| vec![rank_cell(*rank, world.as_deref()), pid.to_string(), what, place, state];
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
