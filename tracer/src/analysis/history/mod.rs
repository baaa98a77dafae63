//! What the ranks remember of their own calls, from before any probe.

pub mod meetings;
pub mod transfers;

use super::Evidence;
use super::job::Rank;
use crate::timeline::history::{History, Operation, PastCall};
use crate::timeline::{MemberId, Standing};

/// One call of a member's history.
#[derive(Clone, Copy, Debug)]
pub struct Past<'a> {
    pub member: MemberId,
    pub call: &'a PastCall,
    pub operation: &'a Operation,
}

impl<'a> Evidence<'a> {
    /// As the last look at its process found it.
    pub fn standing(&self, member: MemberId) -> Option<&'a Standing> {
        self.situation.look(self.meta[member].process)?.members.iter().find(|it| it.member == Some(member))
    }

    pub fn history(&self, member: MemberId) -> Option<&'a History> {
        self.standing(member)?.history.as_ref()
    }

    pub fn has_history(&self) -> bool {
        self.meta.member_ids().any(|member| self.history(member).is_some_and(|it| !it.calls.is_empty()))
    }

    /// Oldest first.
    pub fn past_calls(&self, member: MemberId) -> impl DoubleEndedIterator<Item = Past<'a>> + use<'a> {
        let calls = self.history(member).into_iter().flat_map(History::iter);
        calls.map(move |(call, operation)| Past { member, call, operation })
    }

    /// Over all its groups, oldest first.
    pub fn pending_calls(&self, rank: Rank) -> Vec<Past<'a>> {
        let all = self.job.members_of(rank).iter().flat_map(|&member| self.past_calls(member));
        let mut pending: Vec<_> = all.filter(|past| past.call.state.is_pending()).collect();
        pending.sort_by_key(|past| past.call.created);
        pending
    }

    /// The call that holds up all its later ones. The host may have enqueued hundreds more.
    pub fn stuck_call(&self, rank: Rank) -> Option<Past<'a>> {
        self.pending_calls(rank).first().copied()
    }

    /// The same collective on each recorded member that has entered it.
    pub fn counterparts(&self, past: Past) -> Vec<Past<'a>> {
        let members = self.meta[past.member].communicator.as_deref().map(|name| &self.job.communicators[name]);
        let find = |&member: &MemberId| self.past_calls(member).rfind(|it| it.call.seq == past.call.seq);
        members.filter(|_| past.call.seq.is_some()).into_iter().flatten().filter_map(find).collect()
    }
}
