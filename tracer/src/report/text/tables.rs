//! The tables of a report, as cells of text.

use crate::report::json::Report;
use crate::text::table;
use crate::text::units::show_bytes;
use crate::text::with_aside;
use crate::timeline::Timing;

pub struct Table {
    pub title: &'static str,
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn show(&self) -> String {
        format!("{}\n{}", self.title, table(self.header, &self.rows))
    }
}

fn figure(value: impl Into<Option<f64>>) -> String {
    value.into().map_or("-".into(), |value| format!("{value:.1}"))
}

pub fn rank_cell(rank: Option<u32>, aside: Option<&str>) -> String {
    with_aside(rank.map_or("-".into(), |rank| rank.to_string()), aside)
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
            rank_cell(row.rank, row.role.as_deref()),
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
    let has_device = report.steps.iter().any(|row| row.compute_ms.is_some());
    let rows = report.steps[report.steps.len().saturating_sub(max_rows)..].iter().map(|row| {
        let phases =
            [row.time_ms, row.data_wait_ms, row.forward_ms, row.backward_ms, row.optimizer_ms, row.synchronization_ms];
        let mut cells = vec![row.step.to_string()];
        cells.extend(phases.map(figure));
        if has_device {
            cells.extend([row.compute_ms, row.exposed_communication_ms, row.idle_ms].map(figure));
        } else {
            cells.extend([row.run_queue_ms, row.throttled_ms].map(figure));
        }
        cells
    });
    let header: &[&str] = if has_device {
        &["step", "time", "data", "forward", "backward", "optimizer", "sync", "compute", "exposed comm", "idle"]
    } else {
        &["step", "time", "data", "forward", "backward", "optimizer", "sync", "run queue", "throttled"]
    };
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
            rank_cell(row.link.from, None),
            rank_cell(row.link.to, None),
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

pub fn history_table(report: &Report, max_rows: usize) -> Table {
    let mut groups: Vec<_> = report.history.iter().collect();
    if groups.len() > max_rows {
        groups.sort_by(|a, b| b.lateness_ms.total_cmp(&a.lateness_ms));
    }
    let rows = groups.into_iter().take(max_rows).map(|row| {
        vec![
            rank_cell(row.rank, row.world.as_deref()),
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
