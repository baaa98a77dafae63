//! Jobs that go on, too slowly.

use tracer_tests::job::Launch;

use super::{BLOCKS_IN_BACKWARD, NEVER_WAITS, nccl, train};
use crate::faults::row::{ATTACHED, Check, Launcher, Line, Row};
use crate::faults::score::{self, Fault};
use crate::faults::trial::Moment::{After, Agent, Before};

const LATE_LOADER: &str = "Faults.seconds_a_batch.value = 0.2";
const RANK_1_IS_LATE: Fault = Fault { kind: "straggler", culprits: &[1], cause: Some("host"), ..Fault::NONE };

fn late_loader(name: &'static str, launch: Launcher, line: Line) -> Row {
    let checks = vec![
        Check::verdict(RANK_1_IS_LATE),
        Check::new("delay and cost", score::delay_and_cost).at(ATTACHED),
        Check::new("waits measured", |report, truth| score::waits_are_measured(report, truth, 1)).at(ATTACHED),
    ];
    Row::new(name, launch, line, checks).at(&[Before, After, Agent]).lasting(7)
}

pub fn all() -> Vec<Row> {
    let ddp = || Launch::gpu("ddp", 2);
    let slowdown = || vec![Check::verdict(Fault { kind: "slowdown", ..Fault::NONE })];
    vec![
        late_loader("straggler: a loader is late; peers in cpu()", || Launch::gpu("ddp", 4), |rank| train(rank, "Settings.read = 'cpu'", LATE_LOADER)),
        late_loader("straggler: a loader is late; peers never wait", ddp, |rank| train(rank, NEVER_WAITS, LATE_LOADER)),
        late_loader("straggler: a loader is late; peers spin in backward", ddp, |rank| train(rank, &format!("{BLOCKS_IN_BACKWARD}; double.doubleSpin(1)"), LATE_LOADER))
            .at(ATTACHED),
        Row::new("straggler: one stage of a pipeline is slow", || Launch::gpu("pipeline", 4), |rank| train(rank, "pass", "Faults.seconds_a_pass = 0.08"), vec![Check::verdict(RANK_1_IS_LATE)])
            .at(&[Before, After, Agent])
            .lasting(6),
        Row::new(
            "slowdown: after step 16,384",
            || Launch::ddp(1),
            |_| "optimizer.zero_grad(); repeat(optimizer.step, 17000); repeat(lambda: (time.sleep(0.03), optimizer.step()), 200)".into(),
            slowdown(),
        )
        .until_done(),
        Row::new("slowdown: in the last twentieth", nccl::<2>, |_| ["sleep ms=10; allreduce; sync; ".repeat(190), "sleep ms=100; allreduce; sync; ".repeat(10)].concat(), slowdown())
            .until_done()
            .quick(),
    ]
}
