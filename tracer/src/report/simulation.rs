//! Simulated jobs with one known fault or none, against which the rules are scored.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::analysis::rules::Kind;
use crate::libraries::{self, comm_library};
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::*;

const MS: u64 = 1_000_000;
const STEPS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// Its computation takes this many percent.
    Slow(u64),
    /// It stops before this operation.
    Stuck(usize),
    /// It passes another count in this step.
    Wrong(usize),
}

#[derive(Clone, Copy)]
enum Operation {
    Compute(u64),
    /// On this axis's communicator.
    Meet(usize, CollectiveKind, u64),
    Send(usize),
    Recv(usize),
}

/// The axes are tensor, pipeline and data parallel, and then the whole job.
struct Job {
    shape: [usize; 3],
    library: &'static CommLibrary,
    culprit: usize,
    fault: Fault,
    random: TestRng,
    builder: Builder,
    tracks: Vec<TrackId>,
    members: Vec<[MemberId; 4]>,
}

impl Job {
    fn new(seed: u64) -> Self {
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat());
        let mut pick = |below: usize| random.next_u32() as usize % below;
        let size = if seed % 25 == 24 { 256 << (seed / 25 % 3) } else { 8 << pick(3) };
        let (tensor, stages) = (1 << pick(3), 1 << pick(3));
        let stages = if tensor * stages * 2 > size { 1 } else { stages };
        let shape = [tensor, stages, size / tensor / stages];
        let library = comm_library(["nccl", "ucc"][pick(2)]).unwrap();
        let fault =
            [Fault::None, Fault::Slow(160 + pick(140) as u64), Fault::Stuck(pick(1 << 16)), Fault::Wrong(pick(STEPS))]
                [seed as usize % 4];
        let (culprit, (builder, tracks, members)) = (pick(size), Default::default());
        let mut job = Self { shape, library, culprit, fault, random, builder, tracks, members };
        (0..size).for_each(|rank| job.add_rank(rank));
        job
    }

    fn group(&self, rank: usize, axis: usize) -> Vec<usize> {
        let (stride, length) = if axis == 3 {
            (1, self.shape.iter().product())
        } else {
            (self.shape[..axis].iter().product(), self.shape[axis])
        };
        let first = rank - rank / stride % length * stride;
        (0..length).map(|place| first + place * stride).collect()
    }

    fn add_rank(&mut self, rank: usize) {
        let groups = [0, 1, 2, 3].map(|axis| (axis, self.group(rank, axis)));
        let meta = &mut self.builder.meta;
        let host = if rank.is_multiple_of(8) { meta.add_host(Host::default()) } else { HostId(rank as u32 / 8) };
        let process = Process {
            rank: Some(rank as u32),
            world_size: Some(groups[3].1.len() as u32),
            ..Process::new(host, rank as i64, "rank")
        };
        let process = meta.add_process(process);
        self.tracks.push(meta.track(process, TrackKind::Thread(1)));
        self.members.push(groups.map(|(axis, group)| {
            let place = group.iter().position(|&it| it == rank).map(|place| place as u32);
            let member = Member::new(process, self.library, place, Some(group.len() as u32));
            meta.add_member(Member { communicator: Some(format!("{axis}-{}", group[0])), ..member })
        }));
    }

    fn program(&self, rank: usize) -> Vec<Operation> {
        let stages = self.group(rank, 1);
        let stage = stages.iter().position(|&it| it == rank).unwrap();
        let (before, after) = (stage.checked_sub(1).map(|it| stages[it]), stages.get(stage + 1).copied());
        let mut program = Vec::new();
        for step in 0..STEPS {
            for (from, to, time) in [(before, after, 10), (before, after, 10), (after, before, 20), (after, before, 20)]
            {
                program.extend(from.map(Operation::Recv));
                // The last stage also computes the loss.
                program.push(Operation::Compute((time + 2 * u64::from(after.is_none())) * MS));
                program.extend((self.shape[0] > 1).then_some(Operation::Meet(0, AllReduce, 4096)));
                program.extend(to.map(Operation::Send));
            }
            let is_wrong = rank == self.culprit && self.fault == Fault::Wrong(step);
            program.extend([
                Operation::Meet(2, ReduceScatter, 1 << 20),
                Operation::Meet(3, AllReduce, 1 + u64::from(is_wrong)),
                Operation::Compute(3 * MS),
            ]);
        }
        program
    }

    /// `end` is `None` for a wait that never ends.
    fn emit(
        &mut self,
        rank: usize,
        (axis, kind, count): (usize, CollectiveKind, u64),
        seq: Option<u64>,
        peer: Option<usize>,
        start: u64,
        end: Option<u64>,
    ) {
        let timing = if self.library.shows_completion { Timing::HostCompletion } else { Timing::HostEnqueue };
        let peer = peer.map(|peer| (peer / self.shape[0] % self.shape[1]) as u32);
        let (member, elements_in, elements_out) = (Some(self.members[rank][axis]), Some(count), Some(count));
        let collective =
            Collective { member, seq, peer, elements_in, elements_out, ..Collective::new(Text(0), kind, timing) };
        let (track, name) = (self.tracks[rank], self.builder.meta.texts.intern(kind.name()));
        let ending = if end.is_some() { Ending::Seen } else { Ending::Unfinished };
        let span =
            |start: u64, end: u64, body| Item::new(track, UnixNanos(start as i64), UnixNanos(end as i64), name, body);
        let mut wait = Body::Collective(collective);
        if timing == Timing::HostEnqueue {
            self.builder.push(&span(start, start + 1, wait)).unwrap();
            wait = Body::Call(Call::new(Text(0), Text(0), CallRole::Synchronize));
        }
        self.builder.push(&Item { ending, ..span(start + 2, end.unwrap_or(30_000 * MS), wait) }).unwrap();
    }

    fn run(mut self) -> Timeline {
        let size = self.tracks.len();
        let programs: Vec<_> = (0..size).map(|rank| self.program(rank)).collect();
        let (mut next, mut clock, mut counts) = (vec![0; size], vec![MS; size], vec![[0; 4]; size]);
        let mut mail = foldhash::HashMap::<_, std::collections::VecDeque<u64>>::default();
        let stop = if let Fault::Stuck(at) = self.fault {
            programs[self.culprit].len() * (2 + at % 5) / 8 + at % 7
        } else {
            usize::MAX
        };
        let culprit = self.culprit;
        let upcoming = |rank: usize, next: &[usize]| {
            programs[rank].get(next[rank]).copied().filter(|_| rank != culprit || next[rank] < stop)
        };
        let mut ready: Vec<_> = (0..size).collect();
        while let Some(rank) = ready.pop() {
            match upcoming(rank, &next) {
                None => continue,
                Some(Operation::Compute(time)) => {
                    let percent =
                        if let (Fault::Slow(percent), true) = (self.fault, rank == culprit) { percent } else { 100 };
                    // Each rank has a pace of its own, jitter, and now and then a pause.
                    let noise = 95
                        + rank as u64 * 7 % 3
                        + u64::from(self.random.next_u32() % 10)
                        + 30 * u64::from(self.random.next_u32().is_multiple_of(100));
                    clock[rank] += time * percent / 100 * noise / 100;
                }
                Some(Operation::Send(to)) => {
                    self.emit(rank, (1, Send, 64), None, Some(to), clock[rank], Some(clock[rank] + 10));
                    clock[rank] += 20;
                    mail.entry((rank, to)).or_default().push_back(clock[rank]);
                    ready.push(to);
                }
                Some(Operation::Recv(from)) => {
                    let Some(sent) = mail.entry((from, rank)).or_default().pop_front() else { continue };
                    let end = clock[rank].max(sent) + MS / 10;
                    self.emit(rank, (1, Recv, 64), None, Some(from), clock[rank], Some(end));
                    clock[rank] = end + 10;
                }
                Some(Operation::Meet(axis, ..)) => {
                    let group = self.group(rank, axis);
                    if !group
                        .iter()
                        .all(|&it| matches!(upcoming(it, &next), Some(Operation::Meet(own, ..)) if own == axis))
                    {
                        continue;
                    }
                    let end = group.iter().map(|&it| clock[it]).max().unwrap() + MS / 2;
                    for member in group {
                        let Some(Operation::Meet(_, kind, count)) = upcoming(member, &next) else { unreachable!() };
                        self.emit(
                            member,
                            (axis, kind, count),
                            Some(counts[member][axis]),
                            None,
                            clock[member],
                            Some(end),
                        );
                        (clock[member], next[member], counts[member][axis]) =
                            (end + 10, next[member] + 1, counts[member][axis] + 1);
                        ready.push(member);
                    }
                    continue;
                }
            }
            next[rank] += 1;
            ready.push(rank);
        }
        for rank in 0..size {
            match upcoming(rank, &next) {
                Some(Operation::Meet(axis, kind, count)) => {
                    self.emit(rank, (axis, kind, count), Some(counts[rank][axis]), None, clock[rank], None)
                }
                Some(Operation::Recv(from)) => self.emit(rank, (1, Recv, 64), None, Some(from), clock[rank], None),
                _ => {}
            }
        }
        let to = self.builder.meta.extent.unwrap().to;
        self.builder.meta.sets = libraries::sets();
        let observed = Observed { set: self.library.name.into(), from: UnixNanos(0), to };
        self.builder.meta.processes.iter_mut().for_each(|process| process.observed.push(observed.clone()));
        self.builder.finish().unwrap()
    }
}

#[test]
fn the_culprit_is_named_in_faulty_jobs_and_nothing_in_healthy_ones() {
    let (mut faulty, mut misses) = (0, Vec::new());
    for seed in 0..240 {
        let job = Job::new(seed);
        let (story, culprit) = (
            format!("seed {seed}: {:?} {:?} {:?} on {}", job.shape, job.library, job.fault, job.culprit),
            job.culprit as u32,
        );
        let expected = match job.fault {
            Fault::None => None,
            Fault::Slow(_) => Some(Kind::Straggler),
            Fault::Stuck(_) => Some(Kind::Hang),
            Fault::Wrong(_) => Some(Kind::Mismatch),
        };
        let findings = crate::report::Report::of(&job.run(), None).unwrap().findings;
        let found: Vec<_> =
            findings.iter().map(|it| (it.kind, it.culprits.iter().map(|it| it.rank).collect::<Vec<_>>())).collect();
        assert!(expected.is_some() || found.is_empty(), "{story}: {findings:?}");
        faulty += usize::from(expected.is_some());
        if found != Vec::from_iter(expected.map(|kind| (kind, vec![Some(culprit)]))) {
            misses.push(format!("{story}: {found:?}"));
        }
    }
    println!("{} of {faulty} faulty jobs were judged rightly", faulty - misses.len());
    assert!(misses.len() * 100 <= faulty, "{misses:#?}");
}
