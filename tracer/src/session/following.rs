//! Follows a session's processes as they load libraries and start others.

use std::sync::Arc;

use foldhash::HashMap;

use super::survey::Request;
use super::traced::Late;
use super::{SECOND, Session};
use crate::capture::Backend;
use crate::recording::Sink;
use crate::target::process::{Process, Status};
use crate::timeline::{GapCause, MonotonicNanos};

/// A library can replace another of its own size, which nothing cheap shows.
const RESCAN_NANOS: u64 = 10 * SECOND;

impl<S: Sink + 'static> Session<S> {
    /// `before` is the time of the last poll.
    pub(super) fn follow_libraries(
        &mut self,
        statuses: &HashMap<u32, Status>,
        before: MonotonicNanos,
        now: MonotonicNanos,
    ) {
        for traced in &mut self.processes {
            // Reading the maps takes a lock that the job needs, and this does not.
            let code = statuses.get(&traced.id).and_then(|it| Some(it.number("VmLib")? + it.number("VmExe")?));
            let has_changed = code != traced.code;
            let is_due = has_changed || now.0.saturating_sub(traced.surveyed.0) >= RESCAN_NANOS;
            if !is_due || self.surveyor.is_at(traced.process.pid) {
                continue;
            }
            // A change may have come while the last survey was being taken.
            let is_fresh = has_changed && now.0.saturating_sub(traced.surveyed.0) > SECOND;
            let since = if is_fresh { before } else { traced.surveyed };
            self.lateness.insert(traced.process.pid, Late { since, cause: GapCause::LibraryLoaded });
            traced.code = code;
            traced.surveyed = now;
            self.surveyor.ask(traced.request());
        }
    }

    pub(super) fn follow_processes(&mut self, since: MonotonicNanos) {
        let mut parents = Vec::new();
        for pid in self.family.refresh() {
            parents.extend(self.family.ancestors(pid).take_while(|&above| above != std::process::id()));
            self.follow(pid, Some(Late { since, cause: GapCause::ProcessStarted }));
        }
        // Under perf events, the kernel frees a child of a breakpoint at its first hit.
        if self.placer.capture.backend() == Backend::Multi {
            let parents = self.processes.iter_mut().filter(|traced| parents.contains(&traced.process.pid));
            for attachment in parents.flat_map(|traced| &mut traced.attachments) {
                attachment.sweep_children();
            }
        }
    }

    /// Adds the processes that belong to the followed selectors now, as after a move between cgroups.
    pub fn rediscover(&mut self) {
        for pid in self.family.pids() {
            self.follow(pid, None);
        }
    }

    fn follow(&mut self, pid: u32, late: Option<Late>) {
        if self.surveyor.is_at(pid) || self.processes.iter().any(|traced| traced.process.pid == pid) {
            return;
        }
        let selectors = self.placer.settings.follow.iter().filter(|selector| selector.may_hold(pid, &self.family));
        let selectors: Vec<_> = selectors.cloned().collect();
        if !selectors.is_empty()
            && let Ok(process) = Process::open(pid)
        {
            if let Some(late) = late {
                self.lateness.insert(pid, late);
            }
            self.surveyor.ask(Request { selectors, ..Request::new(Arc::new(process)) });
        }
    }
}
