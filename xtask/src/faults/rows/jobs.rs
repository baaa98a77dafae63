//! Hangs among processes that are no ranks of the job.

use tracer_tests::job::Launch;

use super::on_rank_1;
use crate::faults::row::{ALWAYS, Check, Row};
use crate::faults::score::{self, Fault};

const RANK_1_HANGS: Fault =
    Fault { kind: "hang", culprits: &[1], cause: Some("host"), mentions: &["fifo"], absent: &[] };

pub fn all() -> Vec<Row> {
    let line = |rank| on_rank_1(rank, "repeat(step, 5); open('FIFO')", "repeat(step)");
    let apart = Check::new("each by itself", |report, truth| {
        score::names(report, truth, RANK_1_HANGS).and(|| score::has_healthy_neighbour(report))
    });
    vec![
        Row::new("jobs: sbatch with torchrun", Launch::sbatch, line, vec![Check::verdict(RANK_1_HANGS)])
            .hangs()
            .at(ALWAYS),
        Row {
            neighbour: Some(|| Launch::torchrun(2)),
            ..Row::new("jobs: two jobs of one name, one hung", || Launch::torchrun(2), line, vec![apart])
                .hangs()
                .at(ALWAYS)
        },
    ]
}
