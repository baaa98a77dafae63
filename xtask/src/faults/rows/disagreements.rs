//! Jobs whose ranks disagree on what comes next.

use tracer_tests::job::Launch;

use super::{NEVER_WAITS, nccl, on_rank_1, train};
use crate::faults::row::{ALWAYS, Check, Line, Row};
use crate::faults::score::Fault;
use crate::faults::trial::Moment::{After, Agent, Before, Snapshot};

const RANK_1_DIFFERS: Fault = Fault { kind: "mismatch", culprits: &[1], ..Fault::NONE };
const DEADLOCK: Fault = Fault {
    kind: "mismatch",
    cause: Some("deadlock"),
    mentions: &["rank 0 in recv from rank 1", "rank 1 in recv from rank 0"],
    ..Fault::NONE
};

/// NCCL keeps no history of its calls, so they must be seen as they are made.
fn seen_only_as_it_happens(fault: Fault) -> Vec<Check> {
    vec![Check::verdict(fault).at(&[Before, Agent]), Check::not_wrong(fault).at(&[After, Snapshot])]
}

pub fn all() -> Vec<Row> {
    let pipeline = || Launch::gpu("pipeline", 2);
    let gloo = |name, line: Line| {
        Row::new(name, || Launch::ddp(3), line, vec![Check::verdict(RANK_1_DIFFERS)]).hangs().at(ALWAYS)
    };
    vec![
        Row::new(
            "34 a rank skips a collective",
            || Launch::gpu("ddp", 4),
            |rank| train(rank, NEVER_WAITS, "Faults.skips_metrics = True"),
            seen_only_as_it_happens(RANK_1_DIFFERS),
        )
        .hangs()
        .at(ALWAYS),
        Row::new(
            "35 two ranks both receive",
            pipeline,
            |rank| format!("step(); receive({}); read_back(norm)", 1 - rank),
            seen_only_as_it_happens(DEADLOCK),
        )
        .hangs()
        .at(ALWAYS),
        Row::new(
            "35 both receive, and then both send",
            pipeline,
            |rank| format!("step(); send(receive({0}), {0}); read_back(norm)", 1 - rank),
            seen_only_as_it_happens(DEADLOCK),
        )
        .hangs()
        .at(ALWAYS)
        .quick(),
        Row::new(
            "35 matched transfers never end",
            pipeline,
            |rank| format!("step(); double.doubleStopDevice(); exchange(norm, {}); read_back(norm)", 1 - rank),
            vec![Check::verdict(Fault { kind: "hang", ..Fault::NONE })],
        )
        .hangs()
        .at(ALWAYS),
        gloo("37 a rank runs out of data", |rank| format!("step(); {}", on_rank_1(rank, "dist.barrier()", "step()")))
            .quick(),
        gloo("37 a rank skips a barrier", |rank| {
            format!("step(); {}; step()", on_rank_1(rank, "pass", "dist.barrier()"))
        }),
        Row::new(
            "44 a mismatch after grouped broadcasts",
            nccl::<3>,
            after_grouped_broadcasts,
            vec![Check::verdict(RANK_1_DIFFERS)],
        )
        .until_done()
        .quick(),
    ]
}

fn after_grouped_broadcasts(rank: usize) -> String {
    let grouped = "group_start; broadcast root=0; broadcast root=1; broadcast root=2; group_end; sync";
    format!(
        "broadcast; {grouped}; broadcast; {grouped}; broadcast count={}; broadcast; sync",
        if rank == 1 { 999 } else { 1000 }
    )
}
