//! A report for a terminal.

use super::report::{Culprit, Finding, ProcessRow, Report};
use crate::units::{one_line, show_bytes, table};

const MAX_ROWS: usize = 16;
const MAX_CULPRITS: usize = 8;
const MAX_FRAMES: usize = 14;

/// A title, a header and rows.
pub type Table = (&'static str, Vec<&'static str>, Vec<Vec<String>>);

pub fn culprit(Culprit { rank, host, pid, place }: &Culprit) -> String {
    let rank = rank.map(|rank| format!("rank {rank}, ")).unwrap_or_default();
    format!("{rank}host {host}, pid {pid}{}", place.as_ref().map(|place| format!(": {place}")).unwrap_or_default())
}

fn finding(Finding { kind, summary, culprits, .. }: &Finding) -> String {
    let more = culprits.len().checked_sub(MAX_CULPRITS + 1).map(|more| format!("and {} more", more + 1));
    let lines =
        culprits.iter().take(MAX_CULPRITS).map(culprit).chain(more).map(|line| format!("\n  {}", one_line(&line)));
    format!("{}: {}{}", kind.name().to_uppercase(), one_line(summary), lines.collect::<String>())
}

fn list(title: &str, lines: &[String]) -> Option<String> {
    (!lines.is_empty()).then(|| {
        format!(
            "{title}\n{}",
            lines.iter().map(|line| format!("  - {}", one_line(line))).collect::<Vec<_>>().join("\n")
        )
    })
}

/// The verdicts alone.
pub fn short(report: &Report) -> String {
    match &report.findings[..] {
        [] => format!("No finding. Next: {}", report.next.as_deref().unwrap_or_default()),
        findings => findings.iter().map(finding).collect::<Vec<_>>().join("\n"),
    }
}

pub fn tables(report: &Report, most: usize) -> Vec<Table> {
    let known = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));
    let collectives = report.collectives.iter().map(|it| {
        let times =
            [Some(it.host_time_us / 1e3), it.device_time_us.map(|us| us / 1e3), it.busbw_gbps, it.against_baseline];
        [it.name.into(), it.calls.to_string(), show_bytes(it.bytes)].into_iter().chain(times.map(known)).collect()
    });
    let mut ranks: Vec<_> = report.ranks.iter().collect();
    if ranks.len() > most {
        ranks.sort_by(|a, b| b.lateness_ms.total_cmp(&a.lateness_ms));
    }
    let ranks = ranks.into_iter().take(most).map(|it| {
        let counts = [it.pid.to_string(), it.collectives.to_string(), it.late.to_string()];
        let names = [it.rank.map_or("-".into(), |rank| rank.to_string()), it.host.clone()];
        names
            .into_iter()
            .chain(counts)
            .chain([it.lateness_ms, it.waiting_ms, it.blocked_ms].map(Some).map(known))
            .collect()
    });
    let steps = report.steps[report.steps.len().saturating_sub(most)..].iter().map(|it| {
        let parts =
            [it.time_ms, it.data_wait_ms, it.forward_ms, it.backward_ms, it.optimizer_ms, it.synchronization_ms];
        [it.step.to_string()]
            .into_iter()
            .chain(parts.map(Some).into_iter().chain([it.run_queue_ms, it.throttled_ms]).map(known))
            .collect()
    });
    let tables: [Table; 3] = [
        (
            "Collectives, over all ranks",
            vec!["name", "calls", "bytes", "host ms", "device ms", "bus GB/s", "× baseline"],
            collectives.collect(),
        ),
        (
            if report.ranks.len() > most { "The latest ranks" } else { "Ranks" },
            vec!["rank", "host", "pid", "collectives", "late", "lateness ms", "waiting ms", "blocked ms"],
            ranks.collect(),
        ),
        (
            "The last steps, in ms",
            vec!["step", "time", "data", "forward", "backward", "optimizer", "sync", "run queue", "throttled"],
            steps.collect(),
        ),
    ];
    tables.into_iter().filter(|(.., rows)| !rows.is_empty()).collect()
}

pub fn full(report: &Report) -> String {
    let tables =
        tables(report, MAX_ROWS).into_iter().map(|(title, header, rows)| format!("{title}\n{}", table(&header, &rows)));
    let stacks =
        report.findings.iter().any(|it| it.stalled_seconds.is_some()).then(|| stacks(report)).into_iter().flatten();
    join(report, tables.chain(stacks))
}

/// With where everything stands, in place of the tables.
pub fn snapshot(report: &Report) -> String {
    let rows: Vec<_> = report.processes.iter().flat_map(objects).collect();
    let objects = (!rows.is_empty())
        .then(|| format!("Communicators and queues\n{}", table(&["rank", "pid", "what", "place", "state"], &rows)));
    join(report, objects.into_iter().chain(stacks(report)))
}

fn join(report: &Report, middle: impl Iterator<Item = String>) -> String {
    let ruled_out = list("Ruled out", &report.ruled_out).filter(|_| report.findings.is_empty());
    [short(report)]
        .into_iter()
        .chain(middle)
        .chain(ruled_out)
        .chain(list("Caveats", &report.caveats))
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn stacks(report: &Report) -> impl Iterator<Item = String> {
    report.stacks.iter().take(MAX_ROWS).map(|group| {
        let frames = group
            .frames
            .iter()
            .take(MAX_FRAMES)
            .map(|frame| format!("\n    {}", one_line(&frame.chars().take(160).collect::<String>())));
        let more =
            if group.frames.len() > MAX_FRAMES { "\n    … --json has every frame of every thread" } else { "" };
        format!("{}: {}{}{more}", group.who, one_line(&group.place), frames.collect::<String>())
    })
}

fn objects(ProcessRow { rank, pid, look, .. }: &ProcessRow) -> Vec<Vec<String>> {
    let nccl = look.nccl.iter().map(|comm| {
        let counts: Vec<_> = comm
            .counts
            .iter()
            .filter(|(_, count)| **count > 0)
            .map(|(name, count)| format!("{count} {name}"))
            .collect();
        let group = comm.process_group.as_ref().map(|group| format!(" {}", group.title())).unwrap_or_default();
        [format!("NCCL {:016x}{group}", comm.id), format!("{} of {}", comm.rank, comm.size), counts.join(", ")]
    });
    let ucc = look.ucc.iter().map(|team| {
        let tasks = team.in_flight.iter().map(|task| {
            format!("in {}{}", task.collective, task.seq.map(|seq| format!(" #{seq}")).unwrap_or_default())
        });
        let state: Vec<_> = team.count.map(|count| format!("{count} collectives")).into_iter().chain(tasks).collect();
        [format!("UCC team {}", team.id), format!("{} of {}", team.rank, team.size), state.join(", ")]
    });
    let queues = look.queues.iter().map(|queue| {
        let oldest = queue.oldest_task.as_ref().map(|task| format!(", oldest {task}")).unwrap_or_default();
        ["task queue".into(), String::new(), format!("depth {}{oldest}", queue.depth)]
    });
    let start = [rank.map_or("-".into(), |rank| rank.to_string()), pid.to_string()];
    nccl.chain(ucc).chain(queues).map(|cells| [&start[..], &cells].concat()).collect()
}
