//! Jobs whose ranks disagree on what comes next.

use tracer_tests::job::Launch;

use super::{NEVER_WAITS, nccl, on_rank_1, train};
use crate::faults::row::{ALWAYS, Check, Launcher, Line, REMEMBERED, Row};
use crate::faults::score::Fault;
use crate::faults::trial::Moment::{After, Agent, Before, Snapshot};

const RANK_1_DIFFERS: Fault = Fault { kind: "mismatch", culprits: &[1], ..Fault::NONE };
/// The metrics have 4 elements, and rank 1 is at a bucket of gradients instead.
const SKIPPED: Fault = Fault { mentions: &["4 on ranks 0,2-3"], ..RANK_1_DIFFERS };
const DEADLOCK: Fault = Fault {
    kind: "mismatch",
    cause: Some("deadlock"),
    mentions: &["rank 0 in recv from rank 1", "rank 1 in recv from rank 0"],
    ..Fault::NONE
};

/// With the Flight Recorder off, the calls must be seen as they are made.
fn seen_only_as_it_happens(fault: Fault) -> Vec<Check> {
    vec![Check::verdict(fault).at(&[Before, Agent]), Check::not_wrong(fault).at(&[After, Snapshot])]
}

fn forgetful(launch: Launch) -> Launch {
    launch.env("TORCH_FR_BUFFER_SIZE", "0")
}

pub fn all() -> Vec<Row> {
    let pipeline = || Launch::gpu("pipeline", 2);
    let skips = |rank| train(rank, NEVER_WAITS, "Faults.skips_metrics = True");
    let both_receive = |rank| format!("step(); receive({}); read_back(norm)", 1 - rank);
    let runs_out = |rank| format!("step(); {}", on_rank_1(rank, "dist.barrier()", "step()"));
    let skips_barrier = |rank| format!("step(); {}; step()", on_rank_1(rank, "pass", "dist.barrier()"));
    let remembered = |name, launch: Launcher, line: Line, fault| {
        Row::new(name, launch, line, vec![Check::verdict(fault)]).hangs().at(REMEMBERED)
    };
    let gloo = || Launch::remembering_ddp(3);
    let forgetful_gloo = || Launch::ddp(3).map(forgetful);
    vec![
        remembered("mismatch: a rank skips a collective", || Launch::gpu("ddp", 4), skips, SKIPPED),
        Row::new(
            "mismatch: a rank skips a collective, with the recorder off",
            || Launch::gpu("ddp", 4).map(forgetful),
            skips,
            seen_only_as_it_happens(RANK_1_DIFFERS),
        )
        .hangs()
        .at(ALWAYS),
        remembered("mismatch: two ranks both receive", pipeline, both_receive, DEADLOCK),
        Row::new(
            "mismatch: two ranks both receive, with the recorder off",
            || Launch::gpu("pipeline", 2).map(forgetful),
            both_receive,
            seen_only_as_it_happens(DEADLOCK),
        )
        .hangs()
        .at(ALWAYS),
        remembered(
            "mismatch: both receive, and then both send",
            pipeline,
            |rank| format!("step(); send(receive({0}), {0}); read_back(norm)", 1 - rank),
            DEADLOCK,
        )
        .quick(),
        Row::new(
            "hang: matched transfers never end",
            pipeline,
            |rank| format!("step(); double.doubleStopDevice(); exchange(norm, {}); read_back(norm)", 1 - rank),
            vec![Check::verdict(Fault { kind: "hang", ..Fault::NONE })],
        )
        .hangs()
        .at(REMEMBERED),
        remembered("mismatch: a rank runs out of data", gloo, runs_out, RANK_1_DIFFERS),
        remembered("mismatch: a rank skips a barrier", gloo, skips_barrier, RANK_1_DIFFERS),
        remembered("mismatch: out of data, with the recorder off", forgetful_gloo, runs_out, RANK_1_DIFFERS)
            .at(ALWAYS)
            .quick(),
        remembered("mismatch: no barrier, with the recorder off", forgetful_gloo, skips_barrier, RANK_1_DIFFERS)
            .at(ALWAYS),
        Row::new(
            "mismatch: after grouped broadcasts",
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
