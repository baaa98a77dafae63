//! What the tracer would have seen of a played job, with some of the evidence taken away.

use std::collections::BTreeMap;
use std::ops::Range;

use super::job::{Axis, Call as JobCall, Fault, Job, MS};
use super::run::{CALL_NANOS, Event, History, Numbers, What};
use crate::libraries::{self, comm_library};
use crate::timeline::snapshot::{FrameRole, Look, NativeFrame, RunState, Snapshot, Syscall, ThreadLook};
use crate::timeline::*;

const AXES: [Axis; 4] = [Axis::Tensor, Axis::Pipeline, Axis::Data, Axis::World];
const RANKS_ON_A_HOST: usize = 8;
/// The probes are on this long before the job's first step.
const LEAD_NANOS: u64 = 100 * MS;
const BETWEEN_LOOKS: u64 = 1000 * MS;
/// A shorter blocked launch falls between two samples.
const SAMPLE_NANOS: u64 = 10 * MS;

#[derive(Clone, Debug, Default)]
pub struct View {
    /// The probes come only at this time, or never.
    pub from: u64,
    pub has_no_probes: bool,
    pub has_no_looks: bool,
    /// As with an agent: no samples, and no step phases.
    pub is_lean: bool,
    /// As with an old or a stripped library.
    pub has_no_counts: bool,
    /// As a profiler has it: the kernels of the collectives, and no look.
    pub is_profile: bool,
    /// By the first rank of each process.
    pub missing: Vec<usize>,
    pub gaps: Vec<(usize, Range<u64>, GapCause)>,
}

/// When the recording ends: with the job, or well into its standstill.
pub fn end_of(job: &Job, histories: &[History]) -> u64 {
    let last = histories.iter().map(|history| history.clock).max().unwrap();
    if histories.iter().all(|history| history.has_finished) {
        last + MS
    } else if job.fault == Fault::Killed {
        last + 300 * MS
    } else {
        last + 30_000 * MS
    }
}

pub fn timeline(job: &Job, histories: &[History], view: &View) -> Timeline {
    let library = comm_library(if job.has_device { "nccl" } else { "ucc" }).unwrap();
    let mut recorder =
        Recorder { job, histories, view, library, end: end_of(job, histories), builder: Builder::default() };
    recorder.builder.meta.sets = libraries::sets();
    for _ in 0..job.size.div_ceil(RANKS_ON_A_HOST) {
        recorder.builder.meta.add_host(Host::default());
    }
    for first in (0..job.size).step_by(job.ranks_in_a_process).filter(|first| !view.missing.contains(first)) {
        recorder.add_process(first..first + job.ranks_in_a_process);
    }
    recorder.builder.finish().unwrap()
}

fn at(nanos: u64) -> UnixNanos {
    UnixNanos((LEAD_NANOS + nanos) as i64)
}

struct Recorder<'a> {
    job: &'a Job,
    histories: &'a [History],
    view: &'a View,
    library: &'static CommLibrary,
    end: u64,
    builder: Builder,
}

/// One rank, as it is recorded.
struct Seat {
    rank: usize,
    track: TrackId,
    /// By axis.
    members: [MemberId; 4],
    /// When its process was last there.
    end: u64,
    gaps: Vec<Range<u64>>,
}

impl Recorder<'_> {
    fn add_process(&mut self, ranks: Range<usize>) {
        let Self { job, view, .. } = *self;
        let is_killed = job.fault == Fault::Killed && ranks.contains(&job.culprit);
        let end = if is_killed { self.histories[job.culprit].clock + MS } else { self.end };
        let mut process = Process::new(HostId((ranks.start / RANKS_ON_A_HOST) as u32), ranks.start as i64, "rank");
        process.rank = Some(ranks.start as u32);
        process.world_size = Some(job.size as u32);
        process.is_sampled = job.has_device && !view.is_lean && !view.has_no_probes;
        if !view.has_no_probes && !view.is_profile {
            let from = if view.from == 0 { UnixNanos(0) } else { at(view.from.min(end)) };
            process.observed.push(Observed { set: self.library.name.into(), from, to: at(end) });
        }
        if job.fault == Fault::Killed {
            process.exited = Some(at(end));
            process.exit_status = Some(ExitStatus::Signal(if is_killed { libc::SIGKILL } else { libc::SIGTERM }));
        }
        let meta = &mut self.builder.meta;
        let process = meta.add_process(process);
        meta.cover(at(view.from), at(end));
        let mut gaps = Vec::new();
        for (_, time, cause) in view.gaps.iter().filter(|(first, time, _)| *first == ranks.start && time.start < end) {
            meta.gaps.push(Gap {
                process: Some(process),
                set: None,
                from: at(time.start),
                to: at(time.end.min(end)),
                cause: *cause,
                lost: 0,
            });
            gaps.push(time.clone());
        }
        let seats: Vec<_> = ranks.map(|rank| self.add_seat(process, rank, end, gaps.clone())).collect();
        for seat in seats.iter().filter(|_| !view.has_no_probes) {
            for event in &self.histories[seat.rank].events {
                self.record(seat, event);
            }
        }
        if !view.has_no_looks && !view.is_profile && job.fault != Fault::Killed {
            let first = (!view.has_no_probes && view.from > 0).then_some(view.from);
            for time in first.into_iter().chain([end.saturating_sub(BETWEEN_LOOKS), end]) {
                let look = self.look(&seats, time);
                self.builder.meta.snapshots.push(Snapshot { process, time: at(time), look });
            }
        }
    }

    fn add_seat(&mut self, process: ProcessId, rank: usize, end: u64, gaps: Vec<Range<u64>>) -> Seat {
        let meta = &mut self.builder.meta;
        let members = AXES.map(|axis| {
            let group = self.job.group(rank, axis);
            let place = group.iter().position(|&it| it == rank).map(|place| place as u32);
            let member = Member::new(process, self.library, place, Some(group.len() as u32));
            meta.add_member(Member {
                communicator: Some(format!("{axis:?}-{}", group[0])),
                device: Some(rank as u32),
                ..member
            })
        });
        Seat { rank, track: meta.track(process, TrackKind::Thread(rank as i64)), members, end, gaps }
    }

    /// When the host was inside it, or in a profile, the device.
    fn time_of(&self, seat: &Seat, event: &Event) -> Option<(u64, Option<u64>)> {
        let What::Launch { entry, .. } = event.what else { return Some((event.start, event.end)) };
        let entry = &self.histories[seat.rank].entries[entry];
        if self.view.is_profile {
            Some((entry.start?, Some(entry.end?)))
        } else {
            Some((event.start, if self.job.has_device { event.end } else { entry.end }))
        }
    }

    fn record(&mut self, seat: &Seat, event: &Event) {
        let Some((start, end)) = self.time_of(seat, event) else { return };
        let call = |role| Call::new(Text(0), Text(0), role);
        match &event.what {
            What::Launch { calls, .. } => {
                for (index, (own, numbers)) in calls.iter().enumerate() {
                    let collective = self.collective(seat, own, *numbers, calls.len() > 1);
                    self.push(
                        seat,
                        start + index as u64,
                        end,
                        Body::Collective(Collective { may_share_launch: index > 0, ..collective }),
                    );
                }
            }
            _ if self.view.is_profile && !matches!(event.what, What::Phase(Phase::Optimizer)) => {}
            What::Synchronize => {
                self.push(seat, start, end, Body::Call(Call { drains: true, ..call(CallRole::Synchronize) }))
            }
            What::QueueFull if !self.view.is_lean && end.is_none_or(|end| end - start >= SAMPLE_NANOS) => {
                // A sample sees a wait that began before the probes came.
                self.push(seat, start.max(self.view.from), end, Body::Call(call(CallRole::BlockedEnqueue)));
            }
            What::Phase(phase) if !self.view.is_lean && self.job.ranks_in_a_process == 1 => {
                self.push(seat, start, end, Body::Range { external_id: None, phase: Some(*phase) });
            }
            _ => {}
        }
    }

    fn seq(&self, numbers: Numbers) -> u64 {
        if self.library.counts_each_kind { numbers.of_kind } else { numbers.overall }
    }

    fn collective(&mut self, seat: &Seat, call: &JobCall, numbers: Numbers, grouped: bool) -> Collective {
        let timing = match (self.view.is_profile, self.job.has_device) {
            (true, _) => Timing::Device,
            (_, true) => Timing::HostEnqueue,
            (_, false) => Timing::HostCompletion,
        };
        let place = |peer| self.job.group(seat.rank, call.axis).iter().position(|&it| it == peer).unwrap() as u32;
        Collective {
            member: Some(seat.members[call.axis as usize]),
            seq: (call.peer.is_none() && !self.view.has_no_counts).then(|| self.seq(numbers)),
            peer: call.peer.map(place),
            dtype: Dtype::named("Float", &mut self.builder.meta.texts),
            elements_in: Some(call.elements),
            elements_out: Some(call.elements),
            stream: Some(0),
            grouped,
            ..Collective::new(Text(0), call.kind, timing)
        }
    }

    /// A call whose entry was not seen is lost, and one that a gap cuts into ends there.
    fn push(&mut self, seat: &Seat, start: u64, end: Option<u64>, body: Body) {
        if start < self.view.from
            || start >= seat.end
            || end.is_some_and(|end| end < start)
            || seat.gaps.iter().any(|gap| gap.contains(&start))
        {
            return;
        }
        let end = end.filter(|&end| end <= seat.end);
        let mut until = end.unwrap_or(seat.end);
        let mut ending = if end.is_some() { Ending::Seen } else { Ending::Unfinished };
        if let Some(cut) = seat.gaps.iter().map(|gap| gap.start).filter(|cut| (start..until).contains(cut)).min() {
            until = cut;
            ending = Ending::Unseen;
        }
        let name = self.builder.meta.texts.intern("call");
        self.builder.meta.events += 1;
        self.builder.push(&Item { ending, ..Item::new(seat.track, at(start), at(until), name, body) }).unwrap();
    }

    fn look(&self, seats: &[Seat], time: u64) -> Look {
        let mut look = Look { state: RunState::Sleeping, has_library: true, ..Look::default() };
        if seats.len() > 1 {
            look.threads.push(thread(-1, &["join", "main"]));
        }
        for seat in seats {
            look.threads.push(self.thread(seat, time));
            look.members.extend(AXES.map(|axis| self.standing(seat, axis, time)));
        }
        look
    }

    /// The event that it is in, other than a phase.
    fn current(&self, seat: &Seat, time: u64) -> Option<&Event> {
        let is_now = |event: &&Event| {
            self.time_of(seat, event).is_some_and(|(start, end)| start <= time && end.is_none_or(|end| time < end))
        };
        self.histories[seat.rank].events.iter().filter(|event| !matches!(event.what, What::Phase(_))).find(is_now)
    }

    fn thread(&self, seat: &Seat, time: u64) -> ThreadLook {
        let tid = seat.rank as i64;
        let inside = |name: &str, role| ThreadLook {
            inside: Some(name.into()),
            role: Some(role),
            ..thread(tid, &[name, "train"])
        };
        match self.current(seat, time).map(|event| &event.what) {
            Some(What::Synchronize) => inside("synchronize", FrameRole::Wait),
            Some(What::QueueFull) => inside("launch", FrameRole::Other),
            Some(What::Launch { .. }) => inside("collective", FrameRole::Collective),
            Some(What::Stopped) if self.job.fault != Fault::Evaluates => thread(tid, &["open", "train"]),
            None if self.histories[seat.rank].has_finished && time > self.histories[seat.rank].clock => {
                thread(tid, &["idle", "train"])
            }
            _ => ThreadLook {
                state: RunState::Running,
                cpu_nanos: time,
                syscall: None,
                ..thread(tid, &["work", "train"])
            },
        }
    }

    fn standing(&self, seat: &Seat, axis: Axis, time: u64) -> Standing {
        let mut counts = BTreeMap::new();
        for kind in [CollectiveKind::AllReduce, CollectiveKind::AllGather, CollectiveKind::ReduceScatter] {
            counts.insert(self.library.series_of(kind), 0);
        }
        let own = |event: &Event| match &event.what {
            What::Launch { calls, .. } => calls.iter().copied().find(|(call, _)| call.axis == axis),
            _ => None,
        };
        let made = self.histories[seat.rank].events.iter().filter(|event| event.start + CALL_NANOS <= time);
        for (call, numbers) in made.filter_map(own).filter(|(call, _)| call.peer.is_none()) {
            counts.insert(self.library.series_of(call.kind), self.seq(numbers) + 1);
        }
        let in_flight =
            self.current(seat, time).and_then(own).filter(|_| !self.job.has_device).map(|(call, numbers)| InFlight {
                collective: call.kind.name().into(),
                seq: (call.peer.is_none() && !self.view.has_no_counts).then_some(numbers.overall),
                peer: None,
            });
        Standing {
            member: Some(seat.members[axis as usize]),
            series: counts
                .into_iter()
                .map(|(kind, count)| Series::enqueued(kind, count))
                .filter(|_| !self.view.has_no_counts)
                .collect(),
            in_flight: in_flight.into_iter().collect(),
            ..Standing::default()
        }
    }
}

/// Asleep in these functions, innermost first.
fn thread(tid: i64, functions: &[&str]) -> ThreadLook {
    let frame = |function: &&str| NativeFrame { function: Some((*function).into()), module: "job".into(), address: 0 };
    let syscall = Some(Syscall { name: "futex".into(), ..Syscall::default() });
    ThreadLook {
        tid,
        state: RunState::Sleeping,
        native: functions.iter().map(frame).collect(),
        syscall,
        ..ThreadLook::default()
    }
}
