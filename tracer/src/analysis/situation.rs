//! Where each process stands at the end, by its looks and by its open calls.

use super::facts::Facts;
use super::facts::rank::OpenCall;
use super::stacks::{has_moved, has_thread_moved};
use crate::timeline::history::History;
use crate::timeline::snapshot::{Duty, FrameRole, Look, RunState, Snapshot, ThreadLook};
use crate::timeline::{Coverage, Interval, Metadata, ProcessId, Topic, UnixNanos};

/// Two looks closer than this say nothing of progress.
const MIN_APART_NANOS: u64 = 200_000_000;
/// What moved between two looks further apart than this may have stood still for long since.
const MAX_APART_NANOS: u64 = 3_000_000_000;
/// A rank is stalled after this long with no call, and this many times the longest pause that it has recovered from.
pub const MIN_STALL_NANOS: u64 = 800_000_000;
const TIMES_USUAL: u64 = 3;
/// Of a CPU. A loop that sleeps and polls takes less.
const MIN_WORKING_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posture {
    /// Inside a collective, or waiting for its device or its task queue.
    Waiting,
    /// Waiting for its peers to come, to make a communicator, or to connect.
    Setup,
    Teardown,
    /// In no library.
    Elsewhere,
    /// Stopped, frozen or held by the kernel. No peer can end that, whichever call it is in.
    Held,
    Gone,
    Unknown,
}

impl Posture {
    pub fn waits(self) -> bool {
        matches!(self, Self::Waiting | Self::Setup)
    }
}

pub struct Stance<'a> {
    pub last: Option<&'a Snapshot>,
    /// An earlier look since its last sign of progress.
    pub first: Option<&'a Snapshot>,
    pub moved: Option<bool>,
    /// How long it is known to have made no call.
    pub quiet: Option<u64>,
    /// That is too long for a pause.
    pub is_stalled: bool,
    /// How long its history has had an unfinished call and no change, which may be since long before the first look.
    pub stuck: Option<u64>,
    /// When all its calls were last on record without a gap until the end.
    pub whole_since: Option<UnixNanos>,
    /// It had probes, but they were off at the end, as over the budget. Only its looks say how it stands.
    pub are_probes_off: bool,
    /// The last moment that anything is known of.
    pub until: Option<UnixNanos>,
    /// A look before its first recorded call found it waiting.
    pub waited_at_first: bool,
    pub posture: Posture,
    pub coverage: Coverage,
}

impl Stance<'_> {
    /// Whether it could have hung while its probes were off, with no look to show that.
    pub fn is_end_unseen(&self) -> bool {
        let apart = self.first.zip(self.last).map(|(first, last)| last.time.since(first.time));
        let do_looks_tell = apart.is_some_and(|apart| self.moved == Some(false) || apart <= MAX_APART_NANOS);
        self.are_probes_off && self.posture != Posture::Gone && !do_looks_tell
    }
}

/// A process that a rank waits for.
pub struct Helper<'a> {
    pub process: ProcessId,
    pub thread: &'a ThreadLook,
}

pub struct Situation<'a> {
    meta: &'a Metadata,
    stances: Vec<Stance<'a>>,
}

impl<'a> Situation<'a> {
    pub fn new(meta: &'a Metadata, facts: &Facts) -> Self {
        let mut looks: Vec<Vec<&Snapshot>> = vec![Vec::new(); meta.processes.len()];
        for snapshot in &meta.snapshots {
            looks[snapshot.process.0 as usize].push(snapshot);
        }
        // Beside a whole look, one that has no stacks and no counts would pass for a change.
        for own in looks.iter_mut().filter(|own| own.iter().any(|it| !it.look.is_given_up)) {
            own.retain(|snapshot| !snapshot.look.is_given_up);
        }
        let job_ceased = facts.activities().filter_map(|activity| activity.last).max();
        let mut stances = Vec::new();
        for ((id, looks), coverage) in meta.process_ids().zip(looks).zip(Coverage::of_all(meta)) {
            stances.push(stance(meta, facts, id, looks, coverage, job_ceased));
        }
        Self { meta, stances }
    }

    pub fn of(&self, process: ProcessId) -> &Stance<'a> {
        &self.stances[process.0 as usize]
    }

    pub fn look(&self, process: ProcessId) -> Option<&'a Look> {
        self.of(process).last.map(|snapshot| &snapshot.look)
    }

    pub fn main_thread(&self, process: ProcessId) -> Option<&'a ThreadLook> {
        self.look(process)?.threads.first()
    }

    /// The descendant that a process waits for, if that stands still.
    pub fn awaited_helper(&self, process: ProcessId) -> Option<Helper<'a>> {
        let main = self.main_thread(process)?;
        let waits_for_child = main.syscall.as_ref().is_some_and(|call| call.name.starts_with("wait"));
        let mut helpers = self.meta.process_ids().filter(|&id| self.meta[id].rank.is_none());
        helpers.find_map(|id| {
            let thread = self.main_thread(id).filter(|_| self.of(id).moved != Some(true))?;
            let brings_data = main.duty == Some(Duty::WaitsForData) && thread.duty == Some(Duty::FetchesData);
            let is_awaited = (brings_data || waits_for_child) && self.meta.ancestors(id).any(|above| above == process);
            is_awaited.then_some(Helper { process: id, thread })
        })
    }

    /// False only if two looks show that its main thread was never woken between them.
    pub fn may_have_run(&self, process: ProcessId) -> bool {
        let main = |snapshot: Option<&'a Snapshot>| snapshot?.look.threads.first();
        main(self.of(process).first)
            .zip(main(self.of(process).last))
            .is_none_or(|(first, last)| last.has_run_since(first))
    }

    /// Whether a thread that is in no library gets somewhere, or at least keeps a CPU busy.
    pub fn is_at_work(&self, process: ProcessId, thread: &ThreadLook) -> bool {
        let stance = self.of(process);
        let Some((first, last)) = stance.first.zip(stance.last) else { return thread.state == RunState::Running };
        let Some(earlier) = first.look.threads.iter().find(|earlier| earlier.tid == thread.tid) else { return true };
        let share = thread.cpu_nanos.saturating_sub(earlier.cpu_nanos) as f64 / last.time.since(first.time) as f64;
        share >= MIN_WORKING_SHARE || has_thread_moved(earlier, thread)
    }

    /// Whether the kernel holds it, and held the tracer too when that came near: as a dead file system does.
    pub fn is_stuck_in_kernel(&self, process: ProcessId) -> bool {
        is_held_by_kernel(self.of(process).first, self.of(process).last)
            && self.look(process).is_some_and(|look| look.stuck.is_some())
    }

    /// Whether its main thread waits for a request, as a server's does.
    pub fn is_listening(&self, process: ProcessId) -> bool {
        let call = self.look(process).and_then(|look| look.threads.first()?.syscall.as_ref());
        call.is_some_and(|call| {
            call.name.starts_with("accept")
                || call.name.starts_with("epoll_")
                || call.target.as_ref().is_some_and(|it| it.starts_with("listening"))
        })
    }
}

fn stance<'a>(
    meta: &Metadata,
    facts: &Facts,
    id: ProcessId,
    mut looks: Vec<&'a Snapshot>,
    coverage: Coverage,
    job_ceased: Option<UnixNanos>,
) -> Stance<'a> {
    let last_call = facts.activity(id).last;
    looks.sort_by_key(|snapshot| snapshot.time);
    let last_watched = coverage.watched_at_end();
    let has_long_gap_after =
        |watched: Interval| coverage.last_gap(Topic::Progress) >= Some(watched.to.plus(MIN_STALL_NANOS));
    let are_probes_off = meta[id].exited.is_none() && last_watched.is_some_and(has_long_gap_after);
    let watched = last_watched.filter(|_| !are_probes_off);
    // A look from before its last call is of another moment, but the calls made as the probes left do not spoil one.
    let last = looks.last().copied().filter(|last| Some(last.time) >= last_call && meta[id].exited.is_none());
    let quiet_since = last_call.max(coverage.last_gap(Topic::Progress));
    let first = match watched {
        Some(_) => earlier_look(&looks, quiet_since.max(job_ceased)).or_else(|| earlier_look(&looks, quiet_since)),
        None if are_probes_off => earlier_look(&looks, last_call),
        None => looks
            .first()
            .copied()
            .filter(|first| last.is_some_and(|last| last.time.since(first.time) >= MIN_APART_NANOS)),
    };
    let first = first.filter(|_| last.is_some());

    let mut moved = None;
    let mut quiet = watched.map(|watched| watched.to.since(watched.from.max(last_call.unwrap_or_default())));
    if let Some((first, last)) = first.zip(last) {
        let has_called = first.look.stuck == last.look.stuck && first.look.counts() != last.look.counts();
        moved = Some(has_called || has_moved(&first.look, &last.look));
        if has_called {
            quiet = Some(0);
        } else if quiet.is_none() {
            quiet = Some(if moved == Some(true) { 0 } else { last.time.since(first.time) });
        }
        // It may have stopped at any time after the first look, so only a short and recent interval shows that it gets on.
        if last.look.has_flowed_since(&first.look) {
            let since_look = watched.map_or(0, |watched| watched.to.since(last.time));
            quiet = quiet.min(Some(since_look));
            if since_look == 0 && last.time.since(first.time) <= MAX_APART_NANOS {
                moved = Some(true);
            }
        }
    }
    let unchanged = last.and_then(history_unchanged_for);
    if last.is_some_and(|last| last.look.is_dump) {
        quiet = unchanged.or(Some(MIN_STALL_NANOS));
    } else if unchanged.is_some() {
        quiet = quiet.min(unchanged);
    }
    let is_stalled = quiet >= Some(MIN_STALL_NANOS.max(facts.activity(id).longest_pause.saturating_mul(TIMES_USUAL)));
    let whole_since = watched.map(|watched| watched.from);
    let is_open_at_end = |open: &&OpenCall| open.until.is_none() || !are_probes_off && open.until >= whole_since;
    let open: Vec<_> = facts.of(id).open.iter().filter(is_open_at_end).collect();
    let look = last.map(|last| &last.look);
    let posture = if meta[id].exited.is_some() || look.is_some_and(|look| look.state == RunState::Zombie) {
        // One that a timeout has ended was waiting until then.
        Some(posture(&open, None)).filter(|posture| posture.waits() && is_stalled).unwrap_or(Posture::Gone)
    } else if is_held_by_kernel(first, last) || look.is_some_and(|look| look.state == RunState::Stopped) {
        Posture::Held
    } else {
        posture(&open, look)
    };
    let is_before_calls = |look: &&&Snapshot| facts.activity(id).first.is_some_and(|call| look.time < call);
    Stance {
        last,
        first,
        moved,
        quiet,
        stuck: unchanged.filter(|_| last.is_some_and(|last| last.look.histories().any(is_waited_for))),
        is_stalled,
        whole_since,
        are_probes_off,
        until: last_watched.map(|watched| watched.to).max(last.map(|last| last.time)),
        waited_at_first: looks
            .first()
            .filter(is_before_calls)
            .is_some_and(|first| self::posture(&[], Some(&first.look)).waits()),
        posture,
        coverage,
    }
}

/// A device may still work through its queue after its host has made its last call.
fn history_unchanged_for(snapshot: &Snapshot) -> Option<u64> {
    /// A change later than this after the look shows that the wall clock was set back.
    const LOOK_NANOS: u64 = 20_000_000_000;
    let changed = snapshot.look.histories().filter_map(History::last_change).max()?;
    (changed.since(snapshot.time) < LOOK_NANOS).then(|| snapshot.time.since(changed))
}

/// The last calls of a history also look unfinished if they were only captured into a graph.
fn is_waited_for(history: &History) -> bool {
    history.has_pending() && history.status.enqueued != history.status.completed
}

/// The look to compare the last with. A late one is best, since the process may have taken a while to get stuck.
fn earlier_look<'a>(looks: &[&'a Snapshot], since: Option<UnixNanos>) -> Option<&'a Snapshot> {
    let last = looks.last()?;
    let apart_by = |nanos| {
        looks.iter().copied().filter(move |look| Some(look.time) >= since && last.time.since(look.time) >= nanos)
    };
    apart_by(MIN_STALL_NANOS).next_back().or_else(|| apart_by(MIN_APART_NANOS).next())
}

/// Whether a thread that works for the job has been in one wait for the kernel from one look to the other.
fn is_held_by_kernel(first: Option<&Snapshot>, last: Option<&Snapshot>) -> bool {
    let Some((first, last)) = first.zip(last) else { return false };
    let mut held = last.look.callers().filter(|thread| thread.is_held_by_kernel());
    held.any(|thread| first.look.threads.iter().any(|was| was.tid == thread.tid && !thread.has_run_since(was)))
}

fn posture(open: &[&OpenCall], look: Option<&Look>) -> Posture {
    let threads = look.map_or(&[][..], |look| &look.threads);
    let main = threads.first();
    let roles: Vec<_> = look.iter().flat_map(|look| look.callers()).filter_map(|thread| thread.role).collect();
    let is_connecting = !roles.is_empty() && threads.iter().any(|thread| thread.duty == Some(Duty::Connects));
    let is_meeting = main.is_some_and(|main| main.duty == Some(Duty::Rendezvous));
    if open.iter().any(|open| open.is_teardown) || roles.contains(&FrameRole::Teardown) {
        Posture::Teardown
    } else if open.iter().any(|open| open.is_setup) || roles.contains(&FrameRole::Setup) || is_connecting || is_meeting
    {
        Posture::Setup
    } else if !open.is_empty() || !roles.is_empty() || look.is_some_and(is_in_collective) {
        Posture::Waiting
    } else if let Some(dump) = look.filter(|look| look.is_dump) {
        if dump.histories().any(History::has_pending) { Posture::Waiting } else { Posture::Elsewhere }
    } else if main.is_some_and(is_placed_outside) {
        Posture::Elsewhere
    } else {
        Posture::Unknown
    }
}

fn is_in_collective(look: &Look) -> bool {
    look.has_work_in_flight() || look.queues.iter().any(|queue| queue.is_collective)
}

/// A native stack that stops short may hide the library that the thread is in. No library opens a file or sleeps in Python.
pub fn is_placed_outside(thread: &ThreadLook) -> bool {
    !thread.native_partial
        || thread.syscall.as_ref().is_some_and(|call| call.name != "futex" && call.name != "sched_yield")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::connections::{Connections, Hop};
    use crate::timeline::{Host, Process, Series, Standing};

    fn with_tail(tail: u64) -> Look {
        let connections = Connections { hops: vec![Hop { tail, ..Hop::default() }], ..Connections::default() };
        let series = vec![Series::enqueued(None, 7)];
        Look {
            members: vec![Standing { series, connections: Some(connections), ..Standing::default() }],
            ..Look::default()
        }
    }

    /// Whether the process has moved, and whether it is stalled, after these looks at these seconds.
    fn judged(looks: Vec<(i64, Look)>) -> (Option<bool>, bool) {
        let mut meta = Metadata::default();
        let host = meta.add_host(Host::default());
        let process = meta.add_process(Process::new(host, 1, ""));
        for (second, look) in looks {
            meta.snapshots.push(Snapshot { process, time: UnixNanos(second * 1_000_000_000), look });
        }
        let facts = Facts { ranks: vec![Default::default()], ..Facts::default() };
        let situation = Situation::new(&meta, &facts);
        (situation.of(process).moved, situation.of(process).is_stalled)
    }

    #[test]
    fn a_look_that_was_given_up_is_no_sign_of_progress() {
        let given_up = Look { is_given_up: true, ..Look::default() };
        assert_eq!(judged(vec![(1, with_tail(4)), (2, with_tail(4)), (30, given_up)]), (Some(false), true));
    }

    #[test]
    fn data_that_flows_is_no_stall_and_is_progress_only_between_close_looks() {
        assert_eq!(judged(vec![(1, with_tail(4)), (2, with_tail(8))]), (Some(true), false));
        assert_eq!(judged(vec![(1, with_tail(4)), (30, with_tail(8))]), (Some(false), false));
    }
}
