//! Where each process stands at the end, by its looks and by its open calls.

use std::collections::BTreeMap;

use super::facts::Facts;
use super::report::{ProcessRow, StackGroup, named, ranks};
use crate::timeline::snapshot::{Look, PythonFrame, RunState, Snapshot, ThreadLook};
use crate::timeline::{GapCause, Metadata, ProcessId, UnixNanos};

/// Two looks closer than this say nothing of progress.
const MIN_APART_NANOS: u64 = 200_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posture {
    /// Inside a collective, or waiting for the device.
    Waiting,
    Teardown,
    /// In no library, or gone.
    Elsewhere,
    Unknown,
}

pub struct Stance<'a> {
    pub last: Option<&'a Snapshot>,
    /// The first look since its last sign of progress, where that is a different one.
    pub first: Option<&'a Snapshot>,
    pub moved: Option<bool>,
    /// How long it is known to have made no call.
    pub stalled: Option<u64>,
    /// When all its calls were last on record without a gap until the end.
    pub whole_since: Option<UnixNanos>,
    pub posture: Posture,
}

pub struct Situation<'a> {
    meta: &'a Metadata,
    facts: &'a Facts,
    stances: Vec<Stance<'a>>,
}

impl<'a> Situation<'a> {
    pub fn new(meta: &'a Metadata, facts: &'a Facts) -> Self {
        let mut looks = vec![Vec::new(); meta.processes.len()];
        meta.snapshots.iter().for_each(|snapshot| looks[snapshot.process.0 as usize].push(snapshot));
        let mut gaps = vec![None; meta.processes.len()];
        // Before its library or it itself was there, a process made no call that matters now.
        for gap in
            meta.gaps.iter().filter(|gap| !matches!(gap.cause, GapCause::LibraryLoaded | GapCause::ProcessStarted))
        {
            if let Some(process) = gap.process.filter(|_| gap.set.as_deref().is_none_or(shows_progress)) {
                gaps[process.0 as usize] = gaps[process.0 as usize].max(Some(gap.to));
            }
        }
        let stances =
            meta.process_ids().zip(looks).zip(gaps).map(|((id, looks), gap)| stance(meta, facts, id, looks, gap));
        Self { meta, facts, stances: stances.collect() }
    }

    pub fn of(&self, process: ProcessId) -> &Stance<'a> {
        &self.stances[process.0 as usize]
    }

    pub fn look(&self, process: ProcessId) -> Option<&'a Look> {
        self.of(process).last.map(|snapshot| &snapshot.look)
    }

    /// Where a process is, or the helper that it waits for.
    pub fn place(&self, process: ProcessId) -> Option<String> {
        let open = self.facts.of(process).open.first().map(|open| format!("in {}", open.name));
        if self.meta[process].exited.is_some() {
            return Some(open.map_or("exited".into(), |open| format!("exited {open}")));
        }
        let Some(main) = self.look(process).and_then(|look| look.threads.first()) else { return open };
        let wants_data = main.python.iter().any(|frame| frame.file.ends_with("dataloader.py"));
        let mut helpers =
            self.meta.process_ids().filter(|&id| self.meta.ancestors(id).any(|above| above == process)).filter_map(
                |id| {
                    let thread = self
                        .look(id)?
                        .threads
                        .first()
                        .filter(|_| self.of(id).moved != Some(true) && self.meta[id].rank.is_none())?;
                    let fetches =
                        thread.python.iter().any(|frame| frame.function == "fetch" || frame.file.ends_with("fetch.py"));
                    let is_awaited = main.syscall.as_ref().is_some_and(|call| call.name.starts_with("wait"));
                    (fetches && wants_data || is_awaited).then(|| {
                        let title = if fetches { "DataLoader worker" } else { &self.meta[id].name };
                        format!("{title} {} {}", self.meta[id].pid, describe(thread))
                    })
                },
            );
        let look = self.look(process)?;
        let stuck = look.stuck.as_ref().map(|stuck| format!("; {stuck}")).unwrap_or_default();
        Some(helpers.next().unwrap_or_else(|| describe_process(look) + &stuck))
    }

    /// False only if two looks show that its main thread was never woken between them.
    pub fn may_have_run(&self, process: ProcessId) -> bool {
        let main = |snapshot: Option<&'a Snapshot>| snapshot?.look.threads.first();
        main(self.of(process).first)
            .zip(main(self.of(process).last))
            .is_none_or(|(first, last)| last.has_run_since(first))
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

    /// The largest group first.
    pub fn groups(&self) -> Vec<StackGroup> {
        let mut groups: BTreeMap<_, Vec<ProcessId>> = BTreeMap::new();
        for id in self.meta.process_ids() {
            if let Some(look) = self.look(id)
                && let Some(main) = look.threads.first()
            {
                let inside = &acting_thread(look).inside;
                let target =
                    main.syscall.as_ref().and_then(|call| call.target.as_ref()).filter(|it| it.starts_with('/'));
                groups.entry((self.meta[id].rank.is_none(), signature(main), inside, target)).or_default().push(id);
            }
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|(key, members)| (key.0, std::cmp::Reverse(members.len())));
        let group = |(_, members): (_, Vec<ProcessId>)| {
            let look = self.look(members[0]).expect("it has a main thread");
            let (who, pids) =
                (named(self.meta, members.iter().copied()), members.iter().map(|&id| self.meta[id].pid).collect());
            StackGroup {
                who,
                pids,
                place: describe_process(look),
                frames: frames(&look.threads[0]),
                ranks: ranks(self.meta, members),
            }
        };
        groups.into_iter().map(group).collect()
    }

    pub fn processes(&self) -> Vec<ProcessRow> {
        let rows = self.meta.process_ids().filter_map(|id| {
            let (process, look) = (&self.meta[id], self.look(id)?.clone());
            let (host, name) = (self.meta[process.host].name.clone(), process.name.clone());
            Some(ProcessRow { rank: process.rank, host, pid: process.pid, name, moved: self.of(id).moved, look })
        });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| (row.rank.is_none(), row.rank, row.pid));
        rows
    }
}

fn shows_progress(set: &str) -> bool {
    matches!(set, "nccl" | "ucc" | "acl" | "torch" | "sync")
}

fn stance<'a>(
    meta: &Metadata,
    facts: &Facts,
    id: ProcessId,
    mut looks: Vec<&'a Snapshot>,
    gap: Option<UnixNanos>,
) -> Stance<'a> {
    let activity = facts.of(id);
    looks.sort_by_key(|snapshot| snapshot.time);
    let watched = meta[id].observed.iter().filter(|it| shows_progress(&it.set)).max_by_key(|it| it.to);
    // A look from before its last call is of another moment, but the calls made as the probes left do not spoil one.
    let last = looks.last().copied().filter(|last| Some(last.time) >= activity.last && meta[id].exited.is_none());
    let first = looks.iter().copied().find(|look| Some(look.time) >= activity.last.max(gap) || watched.is_none());
    let first = first.filter(|first| last.is_some_and(|last| last.time.since(first.time) >= MIN_APART_NANOS));
    let pair = first.zip(last);
    let has_called = pair
        .is_some_and(|(first, last)| first.look.stuck == last.look.stuck && first.look.counts() != last.look.counts());
    let moved = pair.map(|(first, last)| has_called || has_moved(&first.look, &last.look));
    let whole_since = watched.map(|watched| watched.from.max(gap.unwrap_or_default()));
    let by_probes =
        watched.zip(whole_since).map(|(watched, since)| watched.to.since(since.max(activity.last.unwrap_or_default())));
    let by_looks = pair.map(|(first, last)| if moved == Some(true) { 0 } else { last.time.since(first.time) });
    let stalled = if has_called { Some(0) } else { by_probes.or(by_looks) };
    // No peer can end a wait for the kernel, whichever call it is made in.
    let is_held = is_held_by_kernel(first, last);
    let posture = if is_held { Posture::Elsewhere } else { posture(meta, facts, id, last.map(|last| &last.look)) };
    Stance { last, first, moved, stalled, whole_since, posture }
}

/// Whether a thread that works for the job has been in one wait for the kernel from one look to the other.
fn is_held_by_kernel(first: Option<&Snapshot>, last: Option<&Snapshot>) -> bool {
    let Some((first, last)) = first.zip(last) else { return false };
    let mut held = last.look.callers().filter(|thread| thread.is_held_by_kernel());
    held.any(|thread| first.look.threads.iter().any(|was| was.tid == thread.tid && !thread.has_run_since(was)))
}

fn has_moved(first: &Look, last: &Look) -> bool {
    let Some((before, after)) = first.threads.first().zip(last.threads.first()) else { return false };
    // A thread that wakes from a timed poll has got nowhere. One that woke from a wait with no end was given something.
    let is_untimed = |thread: &ThreadLook| thread.syscall.as_ref().is_some_and(|call| !call.timed);
    let was_woken = is_untimed(before) && is_untimed(after) && before.voluntary_switches != after.voluntary_switches;
    let is_polling = |look: &Look| look.ucc.iter().any(|team| !team.in_flight.is_empty());
    let (own, other) = (signature(before), signature(after));
    let is_same = own == other || before.python.is_empty() && (own.ends_with(&other) || other.ends_with(&own));
    was_woken || !(is_same || is_polling(first) && is_polling(last))
}

/// A thread's place, innermost first, without what changes while it waits there.
fn signature(thread: &ThreadLook) -> Vec<String> {
    if !thread.python.is_empty() {
        let own = thread.python.iter().skip_while(|frame| is_installed(frame)).map(python_frame).collect::<Vec<_>>();
        return if own.is_empty() { thread.python.iter().map(python_frame).collect() } else { own };
    }
    let is_system =
        |module: &str| ["libc.", "libc-", "libpthread", "libstdc++"].iter().any(|name| module.starts_with(name));
    let call = thread.native.iter().rposition(|frame| {
        frame.function.as_ref().zip(thread.inside.as_ref()).is_some_and(|(it, call)| it.ends_with(call))
    });
    let outer = thread.native[call.unwrap_or(0)..].iter().filter(|frame| !is_system(&frame.module));
    outer.map(|frame| frame.function.clone().unwrap_or_else(|| frame.module.clone())).collect()
}

fn posture(meta: &Metadata, facts: &Facts, id: ProcessId, look: Option<&Look>) -> Posture {
    let open = &facts.of(id).open;
    let calls: Vec<_> = look.iter().flat_map(|look| look.callers()).filter_map(|it| it.inside.as_deref()).collect();
    let is_teardown =
        |call: &&str| ["Destroy", "Abort", "Finalize", "_destroy", "shutdown"].iter().any(|word| call.contains(word));
    if meta[id].exited.is_some() || look.is_some_and(|look| matches!(look.state, RunState::Stopped | RunState::Zombie))
    {
        Posture::Elsewhere
    } else if open.iter().any(|open| open.is_teardown) || calls.iter().any(is_teardown) {
        Posture::Teardown
    } else if !open.is_empty()
        || !calls.is_empty()
        || look.is_some_and(|look| look.ucc.iter().any(|team| !team.in_flight.is_empty()))
    {
        Posture::Waiting
    } else if look.and_then(|look| look.threads.first()).is_some_and(is_placed_outside) {
        Posture::Elsewhere
    } else {
        Posture::Unknown
    }
}

/// A native stack that stops short may hide the library that the thread is in. No library opens a file or sleeps in Python.
fn is_placed_outside(thread: &ThreadLook) -> bool {
    !thread.native_partial
        || thread.syscall.as_ref().is_some_and(|call| call.name != "futex" && call.name != "sched_yield")
}

fn is_installed(frame: &PythonFrame) -> bool {
    ["/site-packages/", "/dist-packages/", "/lib/python", "<frozen"].iter().any(|part| frame.file.contains(part))
}

fn python_frame(frame: &PythonFrame) -> String {
    format!("{} ({}:{})", frame.function, frame.file, frame.line)
}

fn frames(thread: &ThreadLook) -> Vec<String> {
    let native = thread.native.iter().map(|frame| match &frame.function {
        Some(function) => format!("{function} ({})", frame.module),
        None => format!("{}+{:#x}", frame.module, frame.address),
    });
    let native = native.filter(|frame| !frame.starts_with("std::_") && !frame.starts_with("void std::_"));
    // The interpreter's own frames say less than the Python ones that they run.
    let is_interpreter =
        |frame: &String| frame.contains("(python") || frame.contains("(libpython") || frame.starts_with("python");
    let mut frames: Vec<_> = native.take_while(|frame| thread.python.is_empty() || !is_interpreter(frame)).collect();
    frames
        .extend((thread.native_partial && thread.python.is_empty()).then(|| "(the rest could not be unwound)".into()));
    frames.into_iter().chain(thread.python.iter().map(python_frame)).collect()
}

/// The thread that the process waits in: the main one, or the one that runs a backward pass for it. The look has threads.
fn acting_thread(look: &Look) -> &ThreadLook {
    let main = &look.threads[0];
    let mut autograd = look.threads.iter().filter(|thread| thread.is_autograd());
    match autograd.find(|thread| thread.inside.is_some()) {
        Some(autograd) if main.inside.is_none() => autograd,
        _ => main,
    }
}

/// As `in cublasSgemm_v2 on pt_autograd_0, train.py:91`. The look has threads.
fn describe_process(look: &Look) -> String {
    let main = &look.threads[0];
    let acting = acting_thread(look);
    match &acting.inside {
        Some(call) if acting.tid != main.tid => {
            describe(&ThreadLook { inside: Some(format!("{call} on {}", acting.name)), ..main.clone() })
        }
        _ => describe(main),
    }
}

/// As `in openat(/data/a.tar), train.py:91`.
fn describe(thread: &ThreadLook) -> String {
    let call =
        thread.syscall.as_ref().map(|call| format!("{}({})", call.name, call.target.as_deref().unwrap_or_default()));
    let doing = match (thread.state, thread.inside.clone().or(call)) {
        (RunState::Stopped, call) => format!("stopped{}", call.map(|call| format!(" in {call}")).unwrap_or_default()),
        (_, call) if thread.is_held_by_kernel() => {
            let channel = thread.wait_channel.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            format!("held by the kernel{channel} in {}", call.as_deref().unwrap_or("a page fault"))
        }
        (_, Some(call)) => format!("in {call}"),
        (_, None) => "running".into(),
    };
    let line = thread.python.iter().find(|frame| !is_installed(frame)).or(thread.python.first());
    let line = line.map(|frame| format!("{}:{}", frame.file.rsplit('/').next().unwrap_or_default(), frame.line));
    let function =
        || signature(thread).into_iter().find(|name| Some(name) != thread.inside.as_ref() && !name.contains("std::"));
    [Some(doing), line.or_else(function)].into_iter().flatten().collect::<Vec<_>>().join(", ")
}
