//! All that the rules need to know of one process's own calls. Its size does not grow with their number.
//!
//! The facts of two stretches of time merge into those of both. Agents store them as JSON, which every later release
//! must read: add fields with defaults, and never rename one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::device::DeviceFacts;
use super::network::NetworkFacts;
use super::profile::Profile;
use super::queue::Queue;
use super::recent::Recent;
use super::steps::{self, Step};
use super::wait_log::WaitLog;
use crate::timeline::{Collective, CollectiveKind, Fault, Interval, MemberId, Metadata, Timing, UnixNanos};

/// The most sends or receives that are kept of one pair of ranks.
pub const MAX_TRANSFERS: usize = 256;
/// For each step that it may keep, a process may keep so many waits, and so many samples of a thread.
pub const ENTRIES_A_STEP: usize = 2;
pub const MAX_OPEN_CALLS: usize = 64;

/// `M` names a member: an id in a timeline, and a key in ClickHouse.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, bound(deserialize = "M: Ord + Deserialize<'de>"))]
pub struct RankFacts<M = MemberId> {
    pub totals: BTreeMap<CollectiveKind, Totals>,
    pub activity: Activity,
    pub members: BTreeMap<M, MemberFacts>,
    /// Calls that never ended.
    pub open: Vec<OpenCall<M>>,
    /// Its last call, if that was a send or a receive that may not be over.
    pub last_transfer: Option<LastTransfer<M>>,
    /// An agent ships this with a process's state, and only once that has gone quiet.
    #[serde(skip)]
    pub recent: Option<Recent<M>>,
    pub failures: Vec<Failure>,
    pub steps: Vec<Step>,
    pub queue: Option<Queue>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub network: BTreeMap<M, NetworkFacts>,
    pub waits: WaitLog,
    #[serde(skip_serializing_if = "Profile::is_empty")]
    pub profile: Profile,
    /// Only a profiler's trace has this.
    #[serde(skip)]
    pub device: Option<DeviceFacts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub calls: u64,
    pub bytes: u64,
    pub host_nanos: u64,
    /// Only a profiler's trace has this.
    #[serde(skip)]
    pub device: TimedTotals,
    /// Of those that samples of the network have timed.
    #[serde(skip_serializing_if = "TimedTotals::is_empty")]
    pub network: TimedTotals,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TimedTotals {
    pub calls: u64,
    pub bytes: u64,
    pub nanos: u64,
    /// Of the calls whose bus traffic is known: their bytes as each formula counts them, and their time.
    pub algorithm_bytes: f64,
    pub bus_bytes: f64,
    pub traffic_nanos: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub collectives: u64,
    /// How many of them were seen to return a status, or had not returned at all.
    pub with_status: u64,
    /// The first and last signs of progress, and the longest time between two that no gap lies in.
    pub first: Option<UnixNanos>,
    pub last: Option<UnixNanos>,
    pub longest_pause: u64,
    /// Time inside calls that wait for other ranks or for the device.
    pub blocked: u64,
    /// The part of that in which the device only took its time over one kernel after another.
    pub blocked_briefly: u64,
    /// The calls that wait were probed. An agent leaves out gloo's.
    pub has_waits: bool,
    /// How often it has waited for its device to finish everything.
    pub drains: u64,
    /// Its collectives are known by their kernels, and not by the host's calls.
    pub is_device_timed: bool,
    pub uses_graphs: bool,
    pub has_enqueue_timing: bool,
    /// How long its main thread waited for a CPU while it was watched.
    pub run_queue: Option<u64>,
    /// How long its cgroup was held back by a CPU quota meanwhile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttled: Option<u64>,
}

/// Its part in one communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberFacts {
    pub calls: u64,
    /// The calls that all members take part in, and how many of them have a number.
    pub meetings: u64,
    pub numbered: u64,
    /// One for each series.
    pub last_calls: Vec<LastCall>,
    /// The thread that made its last call, as the tracer sees it, and how long that thread has waited.
    pub thread: Option<i64>,
    pub thread_blocked: u64,
    /// By peer.
    pub sends: BTreeMap<u32, Transfers>,
    pub receives: BTreeMap<u32, Transfers>,
}

/// A member's last numbered collective in a series.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastCall {
    pub series: Option<CollectiveKind>,
    pub seq: u64,
    pub kind: CollectiveKind,
    pub start: UnixNanos,
    /// A call of the series that has no number came after it.
    #[serde(default)]
    pub is_outdated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Transfers {
    pub count: u64,
    pub first: Vec<Message>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub elements: Option<u64>,
    pub dtype: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OpenCall<M = MemberId> {
    pub name: String,
    pub is_teardown: bool,
    #[serde(default)]
    pub is_setup: bool,
    /// When it was last known to be open.
    #[serde(default)]
    pub until: Option<UnixNanos>,
    pub member: Option<M>,
    pub kind: Option<CollectiveKind>,
    pub seq: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastTransfer<M = MemberId> {
    pub member: M,
    pub peer: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub function: String,
    pub code: i32,
    pub fault: Fault,
    pub meaning: Option<String>,
    /// The function was not seen to return it: the library was found to be keeping it.
    #[serde(default)]
    pub is_asynchronous: bool,
    pub count: u64,
}

impl<M> Default for RankFacts<M> {
    fn default() -> Self {
        Self {
            totals: BTreeMap::new(),
            activity: Activity::default(),
            members: BTreeMap::new(),
            open: Vec::new(),
            last_transfer: None,
            recent: None,
            failures: Vec::new(),
            steps: Vec::new(),
            queue: None,
            network: BTreeMap::new(),
            waits: WaitLog::default(),
            profile: Profile::default(),
            device: None,
        }
    }
}

impl<M: Ord + Copy> RankFacts<M> {
    /// Adds the facts of a later stretch of time.
    pub fn merge(&mut self, later: Self, max_steps: usize) {
        for (kind, totals) in later.totals {
            self.totals.entry(kind).or_default().add(&totals);
        }
        // It has moved on from wherever it stood.
        if later.activity.last > self.activity.last {
            self.open.clear();
            self.last_transfer = later.last_transfer;
        }
        if later.activity.last >= self.activity.last {
            self.recent = later.recent;
        }
        self.open.extend(later.open);
        self.open.truncate(MAX_OPEN_CALLS);
        self.activity.merge(&later.activity);
        for (member, facts) in later.members {
            self.members.entry(member).or_default().merge(facts);
        }
        for failure in later.failures {
            self.add_failure(failure);
        }
        self.steps.extend(later.steps);
        steps::coalesce(&mut self.steps, max_steps);
        if let Some(queue) = later.queue {
            self.queue.get_or_insert_default().merge(queue);
        }
        for (member, facts) in later.network {
            self.network.entry(member).or_default().merge(facts);
        }
        self.waits.merge(later.waits, max_steps * ENTRIES_A_STEP);
        self.profile.merge(later.profile, max_steps * ENTRIES_A_STEP);
    }

    pub fn add_failure(&mut self, failure: Failure) {
        match self.failures.iter_mut().find(|known| known.function == failure.function && known.code == failure.code) {
            Some(known) => known.count = known.count.saturating_add(failure.count),
            None => self.failures.push(failure),
        }
    }

    /// The same facts under other names for the members. Those that have none are left out.
    pub fn rename_members<N: Ord>(self, rename: impl Fn(M) -> Option<N>) -> RankFacts<N> {
        let open = |OpenCall { name, is_teardown, is_setup, until, member, kind, seq }| OpenCall {
            name,
            is_teardown,
            is_setup,
            until,
            member: Option::and_then(member, &rename),
            kind,
            seq,
        };
        RankFacts {
            totals: self.totals,
            activity: self.activity,
            members: self.members.into_iter().filter_map(|(member, facts)| Some((rename(member)?, facts))).collect(),
            open: self.open.into_iter().map(open).collect(),
            last_transfer: self
                .last_transfer
                .and_then(|it| Some(LastTransfer { member: rename(it.member)?, peer: it.peer })),
            recent: self.recent.and_then(|recent| recent.rename_members(&rename)),
            failures: self.failures,
            steps: self.steps,
            queue: self.queue,
            waits: self.waits,
            profile: self.profile,
            device: self.device,
            network: self.network.into_iter().filter_map(|(member, facts)| Some((rename(member)?, facts))).collect(),
        }
    }

    pub fn step_count(&self) -> u64 {
        self.steps.iter().fold(0, |total, step| total.saturating_add(step.count))
    }

    /// Whether nothing happened in its stretch of time.
    pub fn is_idle(&self) -> bool {
        self.activity.first.is_none()
            && self.activity.blocked == 0
            && self.open.is_empty()
            && self.failures.is_empty()
            && self.network.is_empty()
            && self.profile.is_empty()
            && self.queue.as_ref().is_none_or(|queue| queue.tasks == 0)
    }
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.host_nanos = self.host_nanos.saturating_add(other.host_nanos);
        self.device.add(&other.device);
        self.network.add(&other.network);
    }

    /// The best times that there are of the work itself.
    pub fn timed(&self) -> Option<(Timing, &TimedTotals)> {
        [(Timing::Device, &self.device), (Timing::Network, &self.network)].into_iter().find(|(_, it)| !it.is_empty())
    }
}

impl TimedTotals {
    pub fn is_empty(&self) -> bool {
        self.calls == 0
    }

    pub fn count(&mut self, meta: &Metadata, collective: &Collective, nanos: u64) {
        let mut one = Self { calls: 1, bytes: collective.bytes().unwrap_or(0), nanos, ..Self::default() };
        if let Some(traffic) = collective.traffic(meta)
            && let Some(bus_bytes) = traffic.bus
        {
            one = Self { algorithm_bytes: traffic.algorithm, bus_bytes, traffic_nanos: nanos, ..one };
        }
        self.add(&one);
    }

    fn add(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.nanos = self.nanos.saturating_add(other.nanos);
        self.algorithm_bytes += other.algorithm_bytes;
        self.bus_bytes += other.bus_bytes;
        self.traffic_nanos = self.traffic_nanos.saturating_add(other.traffic_nanos);
    }
}

impl Activity {
    /// From the first sign of progress to the last.
    pub fn span(&self) -> Option<Interval> {
        Some(Interval::new(self.first?, self.last?))
    }

    fn merge(&mut self, later: &Self) {
        self.collectives = self.collectives.saturating_add(later.collectives);
        self.first = self.first.or(later.first);
        self.last = self.last.max(later.last);
        self.longest_pause = self.longest_pause.max(later.longest_pause);
        self.blocked = self.blocked.saturating_add(later.blocked);
        self.blocked_briefly = self.blocked_briefly.saturating_add(later.blocked_briefly);
        self.with_status = self.with_status.saturating_add(later.with_status);
        self.drains = self.drains.saturating_add(later.drains);
        self.is_device_timed |= later.is_device_timed;
        self.uses_graphs |= later.uses_graphs;
        self.has_waits |= later.has_waits;
        self.has_enqueue_timing |= later.has_enqueue_timing;
        self.run_queue = [self.run_queue, later.run_queue].into_iter().flatten().reduce(u64::saturating_add);
        self.throttled = [self.throttled, later.throttled].into_iter().flatten().reduce(u64::saturating_add);
    }
}

impl MemberFacts {
    fn merge(&mut self, later: Self) {
        self.calls = self.calls.saturating_add(later.calls);
        self.meetings = self.meetings.saturating_add(later.meetings);
        self.numbered = self.numbered.saturating_add(later.numbered);
        self.thread = later.thread.or(self.thread);
        self.thread_blocked = self.thread_blocked.saturating_add(later.thread_blocked);
        for call in later.last_calls {
            self.advance(call);
        }
        for (own, later) in [(&mut self.sends, later.sends), (&mut self.receives, later.receives)] {
            for (peer, transfers) in later {
                let own = own.entry(peer).or_default();
                own.count = own.count.saturating_add(transfers.count);
                own.first.extend(transfers.first);
                own.first.truncate(MAX_TRANSFERS);
            }
        }
    }

    /// Keeps the call if it is the furthest in its series.
    #[inline]
    pub fn advance(&mut self, call: LastCall) {
        match self.last_calls.iter_mut().find(|known| known.series == call.series) {
            Some(known) if known.seq < call.seq => *known = call,
            Some(known) => known.is_outdated |= call.is_outdated && known.seq == call.seq,
            None => self.last_calls.push(call),
        }
    }
}
