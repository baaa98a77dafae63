//! Simulated jobs with one known fault or none, against which the rules are scored.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::Report;
use crate::analysis::rules::Kind;
use crate::libraries::{self, comm_library};
use crate::timeline::CollectiveKind::{self, AllReduce, Recv, ReduceScatter, Send};
use crate::timeline::*;

const MS: u64 = 1_000_000;
const STEPS: usize = 8;
const RANKS_ON_A_HOST: usize = 8;
/// When the recording of a job that hangs ends.
const END_OF_A_HANG: u64 = 30_000 * MS;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// The culprit's computation takes this share of the usual time.
    Slow {
        percent: u64,
    },
    /// The culprit stops at an operation that this number chooses.
    Stuck {
        choice: usize,
    },
    /// The culprit passes another count.
    WrongCount {
        step: usize,
    },
}

/// Each rank is in one communicator along each of these.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Axis {
    Tensor,
    Pipeline,
    Data,
    World,
}

#[derive(Clone, Copy)]
enum Operation {
    Compute { nanos: u64 },
    Meet { axis: Axis, kind: CollectiveKind, elements: u64 },
    Send { to: usize },
    Recv { from: usize },
}

struct Random(TestRng);

impl Random {
    fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat()))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }
}

#[derive(Debug)]
struct Job {
    size: usize,
    /// The sizes of a tensor-parallel group and of a pipeline. Data parallelism takes the rest.
    tensor: usize,
    stages: usize,
    library: &'static CommLibrary,
    fault: Fault,
    culprit: usize,
}

impl Job {
    fn new(seed: u64, random: &mut Random) -> Self {
        let is_large = seed % 25 == 24;
        let size = if is_large { 256 << (seed / 25 % 3) } else { 8 << random.below(3) };
        let tensor = 1 << random.below(3);
        let mut stages = 1 << random.below(3);
        if tensor * stages * 2 > size {
            stages = 1;
        }
        let library = comm_library(["nccl", "ucc"][random.below(2)]).unwrap();
        let faults = [
            Fault::None,
            Fault::Slow { percent: 160 + random.below(140) as u64 },
            Fault::Stuck { choice: random.below(1 << 16) },
            Fault::WrongCount { step: random.below(STEPS) },
        ];
        Self { size, tensor, stages, library, fault: faults[seed as usize % 4], culprit: random.below(size) }
    }

    fn group(&self, rank: usize, axis: Axis) -> Vec<usize> {
        let replica = self.tensor * self.stages;
        let (stride, length) = match axis {
            Axis::Tensor => (1, self.tensor),
            Axis::Pipeline => (self.tensor, self.stages),
            Axis::Data => (replica, self.size / replica),
            Axis::World => (1, self.size),
        };
        let first = rank - rank / stride % length * stride;
        (0..length).map(|place| first + place * stride).collect()
    }

    fn stage(&self, rank: usize) -> usize {
        rank / self.tensor % self.stages
    }

    /// Each step has two microbatches.
    fn program(&self, rank: usize) -> VecDeque<Operation> {
        let before = (self.stage(rank) > 0).then(|| rank - self.tensor);
        let after = (self.stage(rank) + 1 < self.stages).then(|| rank + self.tensor);
        let forward = (before, after, 10 * MS);
        let backward = (after, before, 20 * MS);
        let loss = if after.is_none() { 2 * MS } else { 0 };
        let mut program = VecDeque::new();
        for step in 0..STEPS {
            for (from, to, nanos) in [forward, forward, backward, backward] {
                program.extend(from.map(|from| Operation::Recv { from }));
                program.push_back(Operation::Compute { nanos: nanos + loss });
                if self.tensor > 1 {
                    program.push_back(Operation::Meet { axis: Axis::Tensor, kind: AllReduce, elements: 4096 });
                }
                program.extend(to.map(|to| Operation::Send { to }));
            }
            let is_wrong = rank == self.culprit && self.fault == Fault::WrongCount { step };
            program.extend([
                Operation::Meet { axis: Axis::Data, kind: ReduceScatter, elements: 1 << 20 },
                Operation::Meet { axis: Axis::World, kind: AllReduce, elements: if is_wrong { 2 } else { 1 } },
                Operation::Compute { nanos: 3 * MS },
            ]);
        }
        if let Fault::Stuck { choice } = self.fault
            && rank == self.culprit
        {
            program.truncate(program.len() * (2 + choice % 5) / 8 + choice % 7);
        }
        program
    }
}

struct Rank {
    track: TrackId,
    /// By axis.
    members: [MemberId; 4],
    counts: [u64; 4],
    /// What it has still to do.
    program: VecDeque<Operation>,
    clock: u64,
}

struct Run<'a> {
    job: &'a Job,
    random: Random,
    builder: Builder,
    ranks: Vec<Rank>,
    /// When each message that is not yet received was sent, by sender and receiver.
    mail: HashMap<(usize, usize), VecDeque<u64>>,
    /// The ranks that may be able to go on.
    ready: Vec<usize>,
}

impl Run<'_> {
    fn timeline(job: &Job, random: Random) -> Timeline {
        let ready = (0..job.size).collect();
        let mut run = Run { job, random, builder: Builder::default(), ranks: Vec::new(), mail: HashMap::new(), ready };
        for rank in 0..job.size {
            run.add_rank(rank);
        }
        while let Some(rank) = run.ready.pop() {
            run.go_on(rank);
        }
        for rank in 0..job.size {
            run.record(rank, END_OF_A_HANG, Ending::Unfinished);
        }
        let meta = &mut run.builder.meta;
        meta.sets = libraries::sets();
        let to = meta.extent.unwrap().to;
        for process in &mut meta.processes {
            process.observed.push(Observed { set: job.library.name.into(), from: UnixNanos(0), to });
        }
        run.builder.finish().unwrap()
    }

    fn add_rank(&mut self, rank: usize) {
        let meta = &mut self.builder.meta;
        if rank.is_multiple_of(RANKS_ON_A_HOST) {
            meta.add_host(Host::default());
        }
        let process = meta.add_process(Process {
            rank: Some(rank as u32),
            world_size: Some(self.job.size as u32),
            ..Process::new(HostId((rank / RANKS_ON_A_HOST) as u32), rank as i64, "rank")
        });
        let members = [Axis::Tensor, Axis::Pipeline, Axis::Data, Axis::World].map(|axis| {
            let group = self.job.group(rank, axis);
            let place = group.iter().position(|&it| it == rank).map(|place| place as u32);
            let member = Member::new(process, self.job.library, place, Some(group.len() as u32));
            meta.add_member(Member { communicator: Some(format!("{axis:?}-{}", group[0])), ..member })
        });
        let track = meta.track(process, TrackKind::Thread(1));
        self.ranks.push(Rank { track, members, counts: [0; 4], program: self.job.program(rank), clock: MS });
    }

    /// Does the rank's next operation, unless it must wait for another rank.
    fn go_on(&mut self, rank: usize) {
        let Some(&operation) = self.ranks[rank].program.front() else { return };
        let now = self.ranks[rank].clock;
        match operation {
            Operation::Compute { nanos } => {
                let end = now + self.compute_time(rank, nanos);
                self.complete(rank, end);
            }
            Operation::Send { to } => {
                self.complete(rank, now + 10);
                self.mail.entry((rank, to)).or_default().push_back(self.ranks[rank].clock);
                self.ready.push(to);
            }
            Operation::Recv { from } => {
                if let Some(sent) = self.mail.entry((from, rank)).or_default().pop_front() {
                    self.complete(rank, now.max(sent) + MS / 10);
                }
            }
            Operation::Meet { axis, .. } => self.meet(rank, axis),
        }
    }

    fn compute_time(&mut self, rank: usize, usual: u64) -> u64 {
        let percent = match self.job.fault {
            Fault::Slow { percent } if rank == self.job.culprit => percent,
            _ => 100,
        };
        let own_pace = rank * 7 % 3;
        let jitter = self.random.below(10);
        let pause = if self.random.below(100) == 0 { 30 } else { 0 };
        usual * percent / 100 * (95 + own_pace + jitter + pause) as u64 / 100
    }

    fn meet(&mut self, rank: usize, axis: Axis) {
        let group = self.job.group(rank, axis);
        let mut last_arrival = 0;
        for member in group.iter().map(|&member| &self.ranks[member]) {
            if !matches!(member.program.front(), Some(Operation::Meet { axis: own, .. }) if *own == axis) {
                return;
            }
            last_arrival = last_arrival.max(member.clock);
        }
        for member in group {
            self.complete(member, last_arrival + MS / 2);
            self.ranks[member].counts[axis as usize] += 1;
        }
    }

    fn complete(&mut self, rank: usize, end: u64) {
        self.record(rank, end, Ending::Seen);
        self.ranks[rank].clock = end + 10;
        self.ranks[rank].program.pop_front();
        self.ready.push(rank);
    }

    /// Records the rank's next operation, if it is one that probes see.
    fn record(&mut self, rank: usize, end: u64, ending: Ending) {
        let Rank { track, members, counts, clock: start, .. } = self.ranks[rank];
        let (axis, kind, elements, peer) = match self.ranks[rank].program.front() {
            Some(&Operation::Meet { axis, kind, elements }) => (axis, kind, elements, None),
            Some(&Operation::Send { to }) => (Axis::Pipeline, Send, 64, Some(to)),
            Some(&Operation::Recv { from }) => (Axis::Pipeline, Recv, 64, Some(from)),
            Some(Operation::Compute { .. }) | None => return,
        };
        let timing = if self.job.library.shows_completion { Timing::HostCompletion } else { Timing::HostEnqueue };
        let call = Body::Collective(Collective {
            member: Some(members[axis as usize]),
            seq: peer.is_none().then_some(counts[axis as usize]),
            peer: peer.map(|peer| self.job.stage(peer) as u32),
            elements_in: Some(elements),
            elements_out: Some(elements),
            ..Collective::new(Text(0), kind, timing)
        });
        let name = self.builder.meta.texts.intern(kind.name());
        let mut push = |time: Range<u64>, body, ending| {
            let item = Item::new(track, UnixNanos(time.start as i64), UnixNanos(time.end as i64), name, body);
            self.builder.push(&Item { ending, ..item }).unwrap();
        };
        if timing == Timing::HostCompletion {
            push(start + 2..end, call, ending);
        } else {
            push(start..start + 1, call, Ending::Seen);
            push(start + 2..end, Body::Call(Call::new(Text(0), Text(0), CallRole::Synchronize)), ending);
        }
    }
}

#[test]
fn the_culprit_is_named_in_faulty_jobs_and_nothing_in_healthy_ones() {
    let mut faulty = 0;
    let mut misses = Vec::new();
    for seed in 0..240 {
        let mut random = Random::new(seed);
        let job = Job::new(seed, &mut random);
        let findings = Report::of(&Run::timeline(&job, random), None).unwrap().findings;
        let kind = match job.fault {
            Fault::None => {
                assert!(findings.is_empty(), "seed {seed}: {job:?}: {findings:?}");
                continue;
            }
            Fault::Slow { .. } => Kind::Straggler,
            Fault::Stuck { .. } => Kind::Hang,
            Fault::WrongCount { .. } => Kind::Mismatch,
        };
        faulty += 1;
        let found: Vec<_> =
            findings.iter().map(|it| (it.kind, it.culprits.iter().map(|it| it.rank).collect::<Vec<_>>())).collect();
        if found != [(kind, vec![Some(job.culprit as u32)])] {
            misses.push(format!("seed {seed}: {job:?}: {found:?}"));
        }
    }
    println!("{} of {faulty} faulty jobs were judged rightly", faulty - misses.len());
    assert!(misses.len() * 100 <= faulty, "{misses:#?}");
}
