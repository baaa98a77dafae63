//! Follows a session's processes as they load libraries and start others.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::bystanders::Changed;
use super::survey::Request;
use super::traced::{Late, Traced};
use super::{SECOND, Session};
use crate::capture::Backend;
use crate::recording::Sink;
use crate::target::process::{Process, Status};
use crate::target::selection::Selector;
use crate::timeline::{GapCause, MonotonicNanos};

/// A library can replace another of its own size, which nothing cheap shows.
const RESCAN_NANOS: u64 = 10 * SECOND;
/// A program that starts loads one library after another.
const SETTLE_NANOS: u64 = 2 * SECOND;

impl<S: Sink + 'static> Session<S> {
    /// `before` is the time of the last poll.
    pub(super) fn follow_libraries(
        &mut self,
        statuses: &HashMap<u32, Status>,
        before: MonotonicNanos,
        now: MonotonicNanos,
    ) {
        for traced in &mut self.processes {
            let code = statuses.get(&traced.id).and_then(Status::code_kilobytes);
            let has_changed = code != traced.code;
            // A process may set its job's variables just before it joins a group, which starts threads.
            let thread_count = statuses.get(&traced.id).and_then(|status| status.number("Threads"));
            let is_nameless = !traced.libraries.is_empty() && !traced.record.labels.contains_key("job");
            let may_have_joined = is_nameless && thread_count > traced.thread_count;
            let is_due = has_changed || may_have_joined || now.0.saturating_sub(traced.surveyed.0) >= RESCAN_NANOS;
            if !is_due || self.surveyor.is_at(traced.process.pid) {
                continue;
            }
            // A change may have come while the last survey was being taken.
            let is_fresh = has_changed && now.0.saturating_sub(traced.surveyed.0) > SECOND;
            let since = if is_fresh { before } else { traced.surveyed };
            self.lateness.insert(traced.process.pid, Late { since, cause: GapCause::LibraryLoaded });
            traced.code = code;
            traced.thread_count = thread_count;
            traced.surveyed = now;
            self.surveyor.ask(traced.request());
        }
    }

    pub(super) fn follow_processes(&mut self, since: MonotonicNanos) {
        let mut parents = Vec::new();
        for pid in self.family.refresh() {
            self.bystanders.forget(pid);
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
        self.bystanders.forget_those_gone(&self.family);
        let mut found: BTreeMap<u32, Vec<Selector>> = BTreeMap::new();
        for selector in &self.placer.settings.follow {
            for pid in selector.candidates(&self.family).into_iter().filter(|&pid| !self.bystanders.has(pid)) {
                found.entry(pid).or_default().push(selector.clone());
            }
        }
        for (pid, selectors) in found {
            self.survey_if_new(pid, selectors, None);
        }
    }

    /// Sets aside the processes that have nothing to probe and have stopped loading code, and takes back those of them
    /// that load more.
    pub(super) fn follow_bystanders(&mut self, now: MonotonicNanos) {
        let is_bystander = |traced: &mut Traced| {
            let is_settled = now.0.saturating_sub(traced.surveyed.0) >= SETTLE_NANOS;
            !traced.is_announced
                && traced.libraries.is_empty()
                && is_settled
                && !self.surveyor.is_at(traced.process.pid)
        };
        for traced in self.processes.extract_if(.., is_bystander) {
            self.bystanders.add(traced.process.pid, traced.code, now);
        }
        for Changed { pid, since } in self.bystanders.take_changed(now) {
            self.follow(pid, Some(Late { since, cause: GapCause::LibraryLoaded }));
        }
    }

    /// Whether it has started a process that is on record and is not among `own`.
    pub fn has_started_others(&self, pid: u32, own: &[u32]) -> bool {
        let mut others = self.processes.iter().filter(|it| it.is_announced && !own.contains(&it.process.pid));
        others.any(|other| self.family.ancestors(other.process.pid).any(|above| above == pid))
    }

    fn follow(&mut self, pid: u32, late: Option<Late>) {
        let selectors = self.placer.settings.follow.iter().filter(|selector| selector.may_hold(pid, &self.family));
        self.survey_if_new(pid, selectors.cloned().collect(), late);
    }

    fn survey_if_new(&mut self, pid: u32, selectors: Vec<Selector>, late: Option<Late>) {
        if !selectors.is_empty()
            && !self.surveyor.is_at(pid)
            && self.processes.iter().all(|traced| traced.process.pid != pid)
            && let Ok(process) = Process::open(pid)
        {
            if let Some(late) = late {
                self.lateness.insert(pid, late);
            }
            self.surveyor.ask(Request { selectors, ..Request::new(Arc::new(process)) });
        }
    }
}
