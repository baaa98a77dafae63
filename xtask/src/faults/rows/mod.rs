//! The faults, each with the job that it is planted in and what `tracer` must say. A line is Python, which
//! `tests/workloads/script.py` runs among a workload's own names, or the verbs of `tests/workloads/script.h`.

mod below;
mod builds;
mod disagreements;
mod gaps;
mod hangs;
mod healthy;
mod jobs;
mod reasons;
mod slowness;

use anyhow::Result;
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::job::Launch;

use super::row::Row;

const NEVER_WAITS: &str = "Settings.read = None";
const BLOCKS_IN_BACKWARD: &str = "Settings.read = None; Faults.launches_in_backward = 1500";

pub fn all() -> Vec<Row> {
    let mut rows: Vec<_> = [
        healthy::all(),
        hangs::all(),
        slowness::all(),
        disagreements::all(),
        gaps::all(),
        builds::all(),
        below::all(),
        reasons::all(),
        jobs::all(),
    ]
    .into_iter()
    .flatten()
    .collect();
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    rows
}

/// `settings` on every rank, `fault` on rank 1 alone, and then steps without end.
fn train(rank: usize, settings: &str, fault: &str) -> String {
    format!("{settings}; {}; repeat(step)", if rank == 1 { fault } else { "pass" })
}

/// `odd` for rank 1, and `usual` for the others.
fn on_rank_1(rank: usize, odd: &str, usual: &str) -> String {
    if rank == 1 { odd } else { usual }.into()
}

fn nccl<const RANKS: usize>() -> Result<Launch> {
    Launch::nccl(NCCL_NEWEST, RANKS)
}

fn ascend() -> Result<Launch> {
    Ok(Launch::npus(3)?.first_line("prepare(0); join(); cann.doubleSlowLaunches(10000)"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_has_a_topic_and_a_name_of_its_own() {
        let names: Vec<_> = all().into_iter().map(|row| row.name).collect();
        for pair in names.windows(2) {
            assert_ne!(pair[0], pair[1], "ClickHouse tells the rows' jobs apart by name");
        }
        for name in names {
            let (topic, _) = name.split_once(": ").unwrap_or_else(|| panic!("`{name}` has no topic"));
            assert!(topic.chars().all(|letter| letter.is_ascii_lowercase() || letter == ' '), "{name}");
        }
    }
}
