//! Faults below the hosts, in a ring that the double plays on NCCL's own connections. Every host is on time.

use anyhow::Result;
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::job::Launch;

use super::{on_rank_1, train};
use crate::faults::row::{ATTACHED, Check, Row};
use crate::faults::score::{self, Fault};
use crate::faults::trial::Moment::{After, Agent, Before, Look, Snapshot};

const RANKS: usize = 4;
const EACH_RANK: [&[u64]; RANKS] = [&[0], &[1], &[2], &[3]];
const RELEASES: [&str; 3] = ["2.21.5", "2.27.5", NCCL_NEWEST];
const STEPS: &str = "log on=0; repeat; ring slice_us=2000; sync";
/// Windows that a job of a few seconds has several of.
const OFTEN: &str = "sampling.period = \"2s\"\nsampling.window = \"1500ms\"";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Planted {
    NeverStarts,
    StopsMidway,
    DeadLink,
    LateDevice,
    SlowLink,
}

#[derive(Clone, Copy)]
struct Case {
    planted: Planted,
    /// Of a link, its sender.
    rank: usize,
    per_node: usize,
    release: &'static str,
}

pub fn all() -> Vec<Row> {
    use Planted::*;
    let mut rows = Vec::new();
    let mut releases = RELEASES.into_iter().cycle();
    for planted in [NeverStarts, StopsMidway, DeadLink, LateDevice, SlowLink] {
        for per_node in [1, 2] {
            let has_link =
                |rank: &usize| (rank + 1).is_multiple_of(per_node) || !matches!(planted, DeadLink | SlowLink);
            for (rank, release) in (0..RANKS).filter(has_link).zip(&mut releases) {
                rows.push(Case { planted, rank, per_node, release }.row(""));
            }
        }
        let case = Case { planted, rank: 1, per_node: 2, release: NCCL_NEWEST };
        let two_hosts = case.row(", on two hosts").at(if case.hangs() { &[After, Look] } else { &[After] });
        rows.push(Row { has_two_hosts: true, is_quick: planted == DeadLink, ..two_hosts });
        let watched = Case { per_node: 1, ..case }.row(", under an agent").at(&[Before, Agent]).lasting(8);
        rows.push(Row { agent_settings: OFTEN, ..watched });
    }
    rows.extend(under_pytorch());
    rows.extend(in_wide_nodes());
    for per_node in [1, 2] {
        rows.extend(RELEASES.map(|release| healthy(release, per_node)));
    }
    rows
}

/// The rank in the middle of a node has no connection to the network.
fn in_wide_nodes() -> Vec<Row> {
    let launch = || Launch::ring(NCCL_NEWEST, 6, 3);
    let with = |fault| move |rank| format!("{}; {STEPS}", on_rank_1(rank, fault, ""));
    let named = |kind| vec![Check::verdict(Fault { kind, cause: Some("device"), culprits: &[1], ..Fault::NONE })];
    let paced = |_| "log on=0; repeat; ring slice_us=10000; sync".into();
    vec![
        Row::new(
            "ring hang: a device in the middle of a node stops",
            launch,
            with("device stop_after=20"),
            named("hang"),
        )
        .hangs(),
        Row::new(
            "ring speed: a device in the middle of a node is late",
            launch,
            with("device late_ms=80"),
            named("straggler"),
        )
        .at(&[After]),
        Row::new("ring speed: every device takes its time over each step", launch, paced, vec![Check::healthy()])
            .at(&[After]),
    ]
}

fn over_sockets(workload: &str, ranks: usize) -> Result<Launch> {
    let launch = Launch::gpu(workload, ranks)?;
    // The double plays a broadcast as a chain, and not as the allgather that newer releases make of it.
    let launch = launch.env("NCCL_ALLGATHERV_ENABLE", "0");
    Ok(launch.envs("WORKLOAD_OVER_NETWORK=1 NCCL_ALGO=Ring NCCL_PROTO=Simple NCCL_MAX_CTAS=2"))
}

/// DDP, whose hosts run far ahead and have many collectives enqueued.
fn under_pytorch() -> Vec<Row> {
    let ddp = || over_sockets("ddp", 3);
    let named = |kind| vec![Check::verdict(Fault { kind, cause: Some("device"), culprits: &[1], ..Fault::NONE })];
    let with = |fault| move |rank| train(rank, "step()", fault);
    vec![
        Row::new("ring hang: DDP: a device never starts", ddp, with("double.doubleStopDevice()"), named("hang"))
            .hangs(),
        Row::new("ring hang: DDP: a device stops midway", ddp, with("double.doubleStopInRing(30)"), named("hang"))
            .hangs(),
        Row::new("ring speed: DDP: a device is slow", ddp, with("double.doubleSlowDevice(3)"), named("straggler"))
            .at(ATTACHED)
            .lasting(6),
        Row::new(
            "ring hang: subgroups: a device never starts",
            || over_sockets("subgroups", 4),
            with("double.doubleStopDevice()"),
            named("hang"),
        )
        .hangs(),
        Row::new("ring speed: DDP: healthy", ddp, with("pass"), vec![Check::healthy()]).at(ATTACHED),
        Row::new(
            "ring speed: DDP: a late loader is no late device",
            ddp,
            with("Faults.seconds_a_batch.value = 0.5"),
            vec![Check::verdict(Fault { kind: "straggler", cause: Some("host"), culprits: &[1], ..Fault::NONE })],
        )
        .at(&[After])
        .lasting(8),
    ]
}

fn healthy(release: &'static str, per_node: usize) -> Row {
    let name = format!("ring speed: a healthy ring under CPU contention, {per_node} a node, NCCL {release}");
    let sampled = Check::new("sampled", move |report, _| score::has_links(report, RANKS / per_node));
    let line = |_| format!("{STEPS}; ring loops=4; sync");
    let row = Row::new(&name, move || Launch::ring(release, RANKS, per_node), line, vec![Check::healthy(), sampled]);
    Row { is_contended: true, ..row.at(&[After]).lasting(8) }
}

impl Case {
    fn hangs(self) -> bool {
        !matches!(self.planted, Planted::LateDevice | Planted::SlowLink)
    }

    fn row(self, more: &str) -> Row {
        let Self { planted, rank, per_node, release } = self;
        let next = (rank + 1) % RANKS;
        let (title, planted_on, fault) = match planted {
            Planted::NeverStarts => (format!("ring hang: device {rank} never starts"), rank, "device stop"),
            Planted::StopsMidway => (format!("ring hang: device {rank} stops midway"), rank, "device stop_after=20"),
            Planted::DeadLink => (format!("ring hang: link {rank}>{next} drops all"), next, "link drop"),
            Planted::LateDevice => (format!("ring speed: device {rank} is late"), rank, "device late_ms=60"),
            Planted::SlowLink => {
                (format!("ring speed: link {rank}>{next} is slow"), rank, "link bytes_a_second=1000000")
            }
        };
        let kind = if self.hangs() { "hang" } else { "straggler" };
        let checks = match planted {
            Planted::DeadLink | Planted::SlowLink => vec![
                Check::verdict(Fault { kind, cause: Some("link"), ..Fault::NONE }),
                Check::new("link", move |report, _| score::names_link(report, rank, next)),
            ],
            _ => vec![Check::verdict(Fault { kind, cause: Some("device"), culprits: EACH_RANK[rank], ..Fault::NONE })],
        };
        let name = format!("{title}, {per_node} a node, NCCL {release}{more}");
        let line = move |own| format!("{}; {STEPS}", if own == planted_on { fault } else { "" });
        let row = Row::new(&name, move || Launch::ring(release, RANKS, per_node), line, checks);
        if self.hangs() { row.hangs().at(&[Before, Snapshot]).lasting(3) } else { row.at(&[After]) }
    }
}
