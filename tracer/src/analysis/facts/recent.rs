//! A rank's last calls, in order. A device that is stuck is on one of those that its host has not seen it finish.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::timeline::{CollectiveKind, Interval, MemberId, UnixNanos};

const MAX_CALLS: usize = 128;

/// Agents store this as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recent<M = MemberId> {
    pub calls: VecDeque<RecentCall<M>>,
    /// Its last wait for the device to finish everything.
    pub drain: Option<Interval>,
    /// The start of the latest call that there was no room for.
    pub dropped: Option<UnixNanos>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RecentCall<M = MemberId> {
    pub start: UnixNanos,
    pub member: M,
    pub kind: CollectiveKind,
    pub seq: Option<u64>,
    pub peer: Option<u32>,
    pub stream: Option<u64>,
    pub may_share_launch: bool,
}

impl<M> Default for Recent<M> {
    fn default() -> Self {
        Self { calls: VecDeque::new(), drain: None, dropped: None }
    }
}

impl<M: Copy> Recent<M> {
    #[inline]
    pub fn add(&mut self, call: RecentCall<M>) {
        if self.calls.len() == MAX_CALLS {
            self.dropped = self.calls.pop_front().map(|oldest| oldest.start);
        }
        self.calls.push_back(call);
    }

    pub fn add_drain(&mut self, drain: Interval) {
        self.drain = Some(drain);
        // Calls that are over serve only to pair sends with receives.
        if self.calls.iter().all(|call| call.peer.is_none()) {
            self.calls.retain(|call| call.start > drain.from);
        }
    }

    pub fn is_pending(&self, call: &RecentCall<M>) -> bool {
        self.drain.is_none_or(|drain| call.start > drain.from)
    }

    /// The calls since the drain, if there was one and all of them are kept.
    pub fn pending(&self) -> Option<impl Iterator<Item = &RecentCall<M>>> {
        let is_whole = self.dropped <= Some(self.drain?.from);
        is_whole.then(|| self.calls.iter().filter(|call| self.is_pending(call)))
    }

    /// `None` if one of the members has no other name.
    pub fn rename_members<N>(self, rename: impl Fn(M) -> Option<N>) -> Option<Recent<N>> {
        let renamed = |RecentCall { start, member, kind, seq, peer, stream, may_share_launch }| {
            Some(RecentCall { start, member: rename(member)?, kind, seq, peer, stream, may_share_launch })
        };
        let calls = self.calls.into_iter().map(renamed).collect::<Option<_>>()?;
        Some(Recent { calls, drain: self.drain, dropped: self.dropped })
    }
}
