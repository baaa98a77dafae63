//! Faults on libraries that show little of themselves: NCCL with no counts or no symbols, and HCCL.

use anyhow::Result;
use tracer_tests::assets;
use tracer_tests::job::Launch;

use super::on_rank_1;
use crate::faults::row::{Check, Launcher, Line, Row};
use crate::faults::score::Fault;
use crate::faults::trial::Moment::{After, Before, Look, Snapshot};

const HANGS: Fault = Fault { kind: "hang", culprits: &[1], ..Fault::NONE };
const IS_LATE: Fault = Fault { kind: "straggler", ..HANGS };
const DIFFERS: Fault = Fault { kind: "mismatch", ..HANGS };

fn old() -> Result<Launch> {
    Launch::nccl("2.18.3", 4)
}

fn stripped() -> Result<Launch> {
    Launch::nccl_at(&assets::stripped_nccl("2.27.5")?, 4)
}

fn ascend() -> Result<Launch> {
    Ok(Launch::npus(4)?.first_line("prepare(0); cann.doubleAsynchronous(); join(); split()"))
}

pub fn all() -> Vec<Row> {
    let hung = |name, launch: Launcher, line: Line| {
        Row::new(name, launch, line, vec![Check::verdict(HANGS)]).hangs().at(&[Before, After, Snapshot, Look])
    };
    let late =
        |name, launch: Launcher, line: Line| Row::new(name, launch, line, vec![Check::verdict(IS_LATE)]).at(&[After]);
    let behind = |rank| format!("allreduce; sync; {}; allreduce; sync", on_rank_1(rank, "open path=FIFO", ""));
    let sleeps = |rank| format!("repeat; sleep ms={}; allreduce; sync", on_rank_1(rank, "60", "10"));
    vec![
        hung("build: NCCL 2.18: a rank is one call behind", old, behind),
        hung("build: stripped NCCL: a rank is one call behind", stripped, behind),
        // ClickHouse does not line up calls that have no numbers.
        Row { is_for_files_only: true, ..late("build: NCCL 2.18: a rank is late", old, sleeps).quick() },
        late("build: stripped NCCL: a rank is late", stripped, sleeps),
        hung("build: HCCL: a rank hangs", ascend, |rank| {
            format!("pipeline(); {}", on_rank_1(rank, "stay_away()", "pipeline()"))
        }),
        late("build: HCCL: a rank is late", ascend, |rank| {
            format!("repeat(lambda: train({}))", on_rank_1(rank, "0.08", "0.01"))
        }),
        Row::new(
            "build: HCCL: a rank calls another collective",
            ascend,
            |rank| format!("train(); {}", on_rank_1(rank, "dist.broadcast(tensors[0], 0); drain()", "train()")),
            vec![Check::verdict(DIFFERS).at(&[Before]), Check::not_wrong(DIFFERS).at(&[After, Snapshot])],
        )
        .hangs(),
    ]
}
