//! Jobs with no fault.

use tracer_tests::assets::UCC_NEWEST;
use tracer_tests::job::Launch;

use super::{NEVER_WAITS, ascend, nccl, on_rank_1, train};
use crate::faults::row::{ALWAYS, ATTACHED, Check, Launcher, Line, Row};
use crate::faults::score;
use crate::faults::trial::Moment::{After, Before};

fn steps(_rank: usize) -> String {
    "repeat(step)".into()
}

fn healthy(name: &'static str, launch: Launcher, line: Line) -> Row {
    Row::new(name, launch, line, vec![Check::healthy()]).lasting(3)
}

pub fn all() -> Vec<Row> {
    let ddp = || Launch::gpu("ddp", 2);
    let mut rows = vec![
        healthy("healthy: DDP", ddp, steps).at(ALWAYS),
        healthy("healthy: FSDP2", || Launch::gpu("fsdp", 2), steps),
        healthy("healthy: pipeline", || Launch::gpu("pipeline", 4), steps),
        healthy("healthy: subgroups", || Launch::gpu("subgroups", 4), steps),
        // The device takes 56 ms over the forward pass.
        healthy("healthy: a host is late, yet ahead of its GPU", ddp, |rank| {
            train(rank, "Settings.rows = 65536", "Faults.seconds_before_backward = 0.03")
        })
        .at(ALWAYS)
        .quick(),
        healthy("healthy: a host is late, and no host waits", ddp, |rank| {
            train(rank, NEVER_WAITS, "Faults.seconds_before_backward = 0.03")
        })
        .at(ALWAYS),
        // DDP waits for the device in every hundredth step, and the next ones are short until the queue has filled again.
        healthy("healthy: the hosts never wait", ddp, |rank| train(rank, NEVER_WAITS, "pass")).at(ALWAYS).lasting(6),
        healthy("healthy: an interleaved pipeline", nccl::<4>, interleaved).at(ATTACHED),
        healthy("healthy: experts, one with twice the tokens", nccl::<4>, experts).at(ATTACHED),
        Row::new(
            "healthy: mpi4py, with UCC mapped and unused",
            || Launch::mpi4py(3),
            |_| "repeat(step, 10 ** 9)".into(),
            vec![Check::new("nothing invented", score::plain_mpi)],
        )
        .lasting(2),
    ];
    let works = |name, launch: Launcher, line: Line, place: &'static str| {
        Row::new(
            name,
            launch,
            line,
            vec![Check::new("doubt", move |report, _| score::works_while_others_wait(report, 1, place))],
        )
        .hangs()
        .at(ALWAYS)
    };
    let evaluates = |rank| format!("step(); {}", on_rank_1(rank, "evaluate()", "step(); step()"));
    rows.push(works("working: a rank evaluates on its CPU", || Launch::ddp(3), evaluates, "ddp.py:"));
    rows.push(works("working: a rank evaluates on its GPU", ddp, evaluates, "rank 1"));
    rows.extend(contended());
    rows
}

/// Three runs of each of ten workloads.
fn contended() -> Vec<Row> {
    let rows = [
        healthy("contended: DDP", || Launch::gpu("ddp", 2), steps),
        healthy("contended: FSDP2", || Launch::gpu("fsdp", 2), steps),
        healthy("contended: pipeline", || Launch::gpu("pipeline", 4), steps),
        healthy("contended: subgroups", || Launch::gpu("subgroups", 4), steps),
        healthy("contended: gloo", || Launch::ddp(3), |_| "repeat(lambda: step(delay=0.01))".into()),
        healthy("contended: NCCL", nccl::<4>, |_| "repeat; spin ms=5; allreduce; allgather; sync".into()),
        healthy("contended: experts", nccl::<4>, experts),
        healthy(
            "contended: UCC",
            || Launch::ucc(UCC_NEWEST, 4),
            |_| "repeat; sleep ms=10; allreduce; allgather".into(),
        ),
        healthy("contended: MPI", || Launch::mpi(3), |_| "repeat; sleep ms=10; allreduce".into()),
        healthy("contended: Ascend", ascend, |_| "repeat(train)".into()),
    ];
    rows.into_iter().map(|row| Row { is_contended: true, ..row.at(&[Before, After, After]) }).collect()
}

/// Four stages with two chunks each. A microbatch goes twice round the ring, and the last chunk has the loss too.
fn interleaved(rank: usize) -> String {
    let receive = format!("recv peer={}; sync", (rank + 3) % 4);
    let send = format!("send peer={}", (rank + 1) % 4);
    let first = if rank == 0 { "" } else { &receive };
    let last = if rank == 3 { "sleep ms=6" } else { &send };
    // NCCL connects in the first transfer, which a ring must make all at once.
    let connect = format!("group_start; {send}; recv peer={}; group_end; sync", (rank + 3) % 4);
    format!("{connect}; repeat; {first}; sleep ms=10; {send}; {receive}; sleep ms=10; {last}; allreduce; sync")
}

fn experts(rank: usize) -> String {
    let tokens = |expert: usize| if expert == 0 { 2000 } else { 1000 };
    let all_to_all = |count: &dyn Fn(usize, usize) -> usize| {
        let calls = (0..4).filter(|&peer| peer != rank);
        let calls: String = calls
            .map(|peer| {
                format!("send peer={peer} count={}; recv peer={peer} count={}; ", count(rank, peer), count(peer, rank))
            })
            .collect();
        format!("group_start; {calls} group_end; sync")
    };
    let dispatch = all_to_all(&|_, to| tokens(to));
    let combine = all_to_all(&|from, _| tokens(from));
    format!("repeat; sleep ms=20; {dispatch}; sleep ms={}; {combine}; allreduce; sync", tokens(rank) / 100)
}
