//! A made-up job: its layout, its one fault or none, and what each rank does.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::timeline::CollectiveKind::{self, AllGather, AllReduce, Recv, ReduceScatter, Send};
use crate::timeline::Phase;

pub const MS: u64 = 1_000_000;
const STEPS: usize = 16;
/// On the device, for one microbatch in one stage. The backward pass takes twice as long.
const FORWARD: u64 = 20 * MS;
/// Each pass is this many kernels.
const KERNELS: u64 = 2;

pub struct Random(TestRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed.to_le_bytes(); 4].concat()))
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Within 5%, and now and then 30% more.
    fn around(&mut self, nanos: u64) -> u64 {
        let pause = if self.below(100) == 0 { 30 } else { 0 };
        nanos * (95 + self.below(11) as u64 + pause) / 100
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// No fault: the culprit's host enqueues late, while its device still has work.
    LateButAhead,
    /// No fault: the culprit works by itself for good, and the others wait.
    Evaluates,
    /// Its loader, or in a pipeline each of its passes, takes this share of the device's time more.
    SlowHost {
        percent: u64,
    },
    /// Its loader takes 4 s, once.
    Stalls,
    /// In each step, the loader of a different rank takes twice the device's time more.
    Jitter,
    SlowDevice {
        percent: u64,
    },
    /// Every device, from a late step on.
    Slowdown,
    Stuck,
    Killed,
    DeadDevice,
    WrongCount,
    SkipsCollective,
    /// It receives from its neighbour, which receives from it.
    BothReceive,
}

/// Each rank is in one communicator along each of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Axis {
    Tensor,
    Pipeline,
    Data,
    World,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub axis: Axis,
    pub kind: CollectiveKind,
    pub elements: u64,
    /// By its rank in the job.
    pub peer: Option<usize>,
}

#[derive(Clone, Debug)]
pub enum Operation {
    Host {
        nanos: u64,
    },
    Kernel {
        nanos: u64,
    },
    /// One call, or a group.
    Launch(Vec<Call>),
    Synchronize,
    Begin(Phase),
    End,
    /// The host gets no further.
    Stop,
    /// The device gets no further.
    Jam,
}

#[derive(Debug)]
pub struct Job {
    pub size: usize,
    /// The sizes of a tensor-parallel group and of a pipeline. Data parallelism takes the rest.
    pub tensor: usize,
    pub stages: usize,
    /// With more than one, the pipeline is interleaved.
    chunks: usize,
    /// The data-parallel ranks hold experts, of which the first gets twice the tokens.
    pub has_experts: bool,
    /// Without one, the host does the work itself and waits in each call.
    pub has_device: bool,
    pub queue_depth: usize,
    /// The host waits for its device once in so many steps.
    reads_every: usize,
    pub ranks_in_a_process: usize,
    pub fault: Fault,
    pub culprit: usize,
    faulty_step: usize,
    seed: u64,
}

/// One pass of one microbatch through one chunk of the model.
#[derive(Clone, Copy, PartialEq)]
struct Pass {
    microbatch: usize,
    /// Up through the chunks, and then down again.
    position: usize,
}

impl Job {
    pub fn new(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let size = if seed % 250 == 99 { 256 } else { random.pick(&[4, 4, 8, 8, 8, 16]) };
        let tensor = random.pick(&[1, 1, 2, 4]);
        let stages = random.pick(&[1, 1, 2, 4]).min(size / tensor);
        let has_device = random.below(4) > 0;
        let faults = [
            Fault::None,
            Fault::None,
            Fault::LateButAhead,
            Fault::Evaluates,
            Fault::SlowHost { percent: 200 + random.below(300) as u64 },
            Fault::SlowHost { percent: 200 + random.below(300) as u64 },
            Fault::SlowDevice { percent: 250 + random.below(150) as u64 },
            Fault::Slowdown,
            Fault::Stuck,
            Fault::Stuck,
            Fault::Killed,
            Fault::DeadDevice,
            Fault::WrongCount,
            Fault::SkipsCollective,
            Fault::BothReceive,
        ];
        let fault = random.pick(&faults);
        let needs_device = matches!(fault, Fault::LateButAhead | Fault::DeadDevice | Fault::BothReceive);
        Self {
            size,
            tensor,
            stages,
            chunks: if stages > 1 { random.pick(&[1, 2]) } else { 1 },
            has_experts: (2..=8).contains(&(size / tensor / stages)) && random.below(4) == 0,
            has_device: has_device || needs_device,
            queue_depth: random.pick(&[24, 64, 1024]),
            reads_every: random.pick(&[1, 1, 1, 4, usize::MAX]),
            ranks_in_a_process: if has_device && random.below(8) == 0 { 4 } else { 1 },
            fault,
            culprit: random.below(size),
            faulty_step: 8 + random.below(3),
            seed,
        }
    }

    pub fn waits_in_each_step(&self) -> bool {
        !self.has_device || self.reads_every == 1
    }

    pub fn group(&self, rank: usize, axis: Axis) -> Vec<usize> {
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

    fn stage_of(&self, pass: Pass) -> usize {
        let depth = self.stages * self.chunks;
        pass.position.min(2 * depth - 1 - pass.position) % self.stages
    }

    /// By tick, the pass that each stage makes. Backward passes go first, as on the 1F1B schedule.
    fn schedule(&self) -> Vec<Vec<Option<Pass>>> {
        let end = 2 * self.stages * self.chunks;
        let microbatches = if self.stages == 1 { 1 } else { 2 * self.stages };
        let mut next: Vec<_> = (0..microbatches).map(|microbatch| Pass { microbatch, position: 0 }).collect();
        let mut ticks = Vec::new();
        while next.iter().any(|pass| pass.position < end) {
            let ready =
                |stage| next.iter().rev().filter(move |pass| pass.position < end && self.stage_of(**pass) == stage);
            let tick: Vec<_> =
                (0..self.stages).map(|stage| ready(stage).max_by_key(|pass| pass.position).copied()).collect();
            for pass in tick.iter().flatten() {
                next[pass.microbatch].position += 1;
            }
            ticks.push(tick);
        }
        ticks
    }

    pub fn program(&self, rank: usize) -> Vec<Operation> {
        let random = Random::new(self.seed << 20 | rank as u64);
        let fault = if rank == self.culprit || matches!(self.fault, Fault::Slowdown | Fault::Jitter) {
            self.fault
        } else {
            Fault::None
        };
        let mut writer = Writer { job: self, rank, fault, step: 0, random, program: Vec::new() };
        let schedule = self.schedule();
        for step in 0..STEPS {
            writer.step = step;
            writer.write_step(&schedule);
        }
        writer.program.push(Operation::Synchronize);
        writer.program
    }
}

struct Writer<'a> {
    job: &'a Job,
    rank: usize,
    /// Its own.
    fault: Fault,
    step: usize,
    random: Random,
    program: Vec<Operation>,
}

impl Writer<'_> {
    fn is_due(&self, fault: Fault) -> bool {
        self.fault == fault && self.step == self.job.faulty_step
    }

    fn host(&mut self, nanos: u64) {
        self.program.push(Operation::Host { nanos: self.random.around(nanos) });
    }

    fn meet(&mut self, axis: Axis, kind: CollectiveKind, elements: u64) {
        if self.job.group(self.rank, axis).len() > 1 {
            self.program.push(Operation::Launch(vec![Call { axis, kind, elements, peer: None }]));
        }
    }

    fn write_step(&mut self, schedule: &[Vec<Option<Pass>>]) {
        let job = self.job;
        let start = self.program.len();
        self.program.push(Operation::Begin(Phase::DataWait));
        match self.fault {
            Fault::SlowHost { percent } if job.stages == 1 => self.host(self.step_work() * percent / 100),
            Fault::Stalls if self.step == job.faulty_step => self.host(4000 * MS),
            Fault::Jitter if Random::new(job.seed << 8 | self.step as u64).below(job.size) == self.rank => {
                self.host(2 * self.step_work())
            }
            _ => self.host(MS),
        }
        self.program.push(Operation::End);
        let stage = self.rank / job.tensor % job.stages;
        for tick in schedule {
            if let Some(pass) = tick[stage] {
                self.write_pass(pass);
            }
            self.write_exchange(tick, stage);
        }
        self.meet(Axis::Data, ReduceScatter, 1 << 20);
        self.meet(Axis::Data, AllGather, 1 << 20);
        if !self.is_due(Fault::SkipsCollective) {
            self.meet(Axis::World, AllReduce, if self.is_due(Fault::WrongCount) { 2 } else { 1 });
        }
        self.meet(Axis::World, AllReduce, 4);
        self.program.push(Operation::Begin(Phase::Optimizer));
        self.kernels(MS);
        self.program.push(Operation::End);
        if (self.step + 1).is_multiple_of(job.reads_every) {
            self.program.push(Operation::Synchronize);
        }
        if job.fault == Fault::BothReceive && self.step == job.faulty_step && self.rank | 1 == job.culprit | 1 {
            for kind in [Recv, Send] {
                self.program.push(Operation::Launch(vec![Call {
                    axis: Axis::World,
                    kind,
                    elements: 8,
                    peer: Some(self.rank ^ 1),
                }]));
            }
            self.program.push(Operation::Synchronize);
        }
        let anywhere = start + self.random.below(self.program.len() - start);
        if [Fault::Stuck, Fault::Killed, Fault::Evaluates].into_iter().any(|fault| self.is_due(fault)) {
            self.program.insert(anywhere, Operation::Stop);
        } else if self.is_due(Fault::DeadDevice) {
            self.program.insert(anywhere, Operation::Jam);
        }
    }

    /// On the busiest device, where there is one stage.
    fn step_work(&self) -> u64 {
        FORWARD * if self.job.has_experts { 6 } else { 3 }
    }

    fn kernels(&mut self, nanos: u64) {
        let percent = match self.fault {
            Fault::SlowDevice { percent } => percent,
            Fault::Slowdown if self.step >= self.job.faulty_step => 300,
            _ => 100 + self.rank as u64 * 7 % 3,
        };
        for _ in 0..KERNELS {
            self.host(MS / 10);
            self.program.push(Operation::Kernel { nanos: self.random.around(nanos * percent / 100 / KERNELS) });
        }
    }

    fn write_pass(&mut self, pass: Pass) {
        let job = self.job;
        let depth = job.stages * job.chunks;
        let is_backward = pass.position >= depth;
        let loss = if pass.position == depth - 1 && job.stages > 1 { FORWARD / 2 } else { 0 };
        let work = (FORWARD << u8::from(is_backward)) / job.chunks as u64 + loss;
        match self.fault {
            Fault::SlowHost { percent } if job.stages > 1 => {
                self.host(work * percent / 100 * if job.has_experts { 3 } else { 1 } + work)
            }
            Fault::LateButAhead if is_backward => self.host(FORWARD / job.chunks as u64 * 3 / 4),
            _ => {}
        }
        // Only DDP marks its forward pass.
        let phase = if is_backward { Some(Phase::Backward) } else { (job.stages == 1).then_some(Phase::Forward) };
        self.program.extend(phase.map(Operation::Begin));
        self.kernels(work);
        if job.has_experts {
            self.write_experts(pass, work);
        }
        self.meet(Axis::Tensor, AllReduce, 4096);
        self.program.extend(phase.map(|_| Operation::End));
    }

    /// An all-to-all as PyTorch makes it, the experts' work, and the all-to-all back.
    fn write_experts(&mut self, pass: Pass, work: u64) {
        let group = self.job.group(self.rank, Axis::Data);
        let turn = self.step * 131 + pass.microbatch * 31 + pass.position * 7;
        let tokens = |from: usize, to: usize| {
            (90 + (turn + from * 17 + to * 29) as u64 % 21) * if to == group[0] { 2 } else { 1 }
        };
        let own = self.rank;
        let exchange = |sent: &dyn Fn(usize) -> u64, received: &dyn Fn(usize) -> u64| {
            let call = |kind, peer, elements| Call { axis: Axis::Data, kind, elements, peer: Some(peer) };
            Operation::Launch(
                group
                    .iter()
                    .flat_map(|&peer| [call(Send, peer, sent(peer)), call(Recv, peer, received(peer))])
                    .collect(),
            )
        };
        self.program.push(exchange(&|peer| tokens(own, peer), &|peer| tokens(peer, own)));
        self.kernels(work / 2 * group.iter().map(|&peer| tokens(peer, own)).sum::<u64>() / (100 * group.len() as u64));
        self.program.push(exchange(&|peer| tokens(peer, own), &|peer| tokens(own, peer)));
    }

    /// All that goes to or from this stage after a tick, as one group.
    fn write_exchange(&mut self, tick: &[Option<Pass>], stage: usize) {
        let job = self.job;
        let pipeline = job.group(self.rank, Axis::Pipeline);
        let mut calls = Vec::new();
        for &pass in tick.iter().flatten().filter(|pass| pass.position + 1 < 2 * job.stages * job.chunks) {
            let from = job.stage_of(pass);
            let to = job.stage_of(Pass { position: pass.position + 1, ..pass });
            let call =
                |kind, peer: usize| Call { axis: Axis::Pipeline, kind, elements: 64, peer: Some(pipeline[peer]) };
            calls.extend((from == stage && to != stage).then(|| call(Send, to)));
            calls.extend((to == stage && from != stage).then(|| call(Recv, from)));
        }
        if !calls.is_empty() {
            self.program.push(Operation::Launch(calls));
        }
    }
}
