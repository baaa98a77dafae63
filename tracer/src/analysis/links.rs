//! The links between ranks that samples saw at work, with what both their ends say of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Evidence;
use super::facts::network::{Crossing, LinkEnd};
use super::job::Rank;
use crate::timeline::align::ASSUMED_NANOS;
use crate::timeline::connections::Side;
use crate::timeline::{HostId, MemberId, median};

/// The network from one rank to another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub from: Rank,
    pub to: Rank,
    /// The sender's, and the receiver's.
    pub nic: Option<Arc<str>>,
    pub peer_nic: Option<Arc<str>>,
}

pub struct MeasuredLink {
    pub link: Link,
    pub sender: MemberId,
    /// The operations that were timed at its receiver, each channel's apart.
    pub legs: u64,
    /// How many steps were seen at both ends.
    pub crossings: usize,
    /// The median time that a step was on its way, less what the clocks may be off by. And the sampling's error of that.
    pub transit_nanos: u64,
    pub error_nanos: u64,
    /// On each of its connections, while an operation ran.
    pub steps_in_flight: f64,
}

/// The one NIC that several bad links have in common, by the ranks that use it.
pub fn common_end(evidence: &Evidence, links: &[Link]) -> Vec<(Rank, Arc<str>)> {
    let ends = |link: &Link| [(link.from, link.nic.clone()), (link.to, link.peer_nic.clone())];
    let mut by_nic: BTreeMap<_, Vec<Rank>> = BTreeMap::new();
    for (rank, nic) in links.iter().flat_map(ends) {
        by_nic.entry((evidence.meta[rank.process].host, nic)).or_default().push(rank);
    }
    let is_in_each = |ranks: &[Rank]| links.iter().all(|link| ranks.contains(&link.from) != ranks.contains(&link.to));
    by_nic.retain(|_, ranks| ranks.len() == links.len() && is_in_each(ranks));
    match by_nic.pop_first() {
        Some(((_, Some(nic)), ranks)) if by_nic.is_empty() => {
            ranks.into_iter().map(|rank| (rank, nic.clone())).collect()
        }
        _ => Vec::new(),
    }
}

impl Evidence<'_> {
    /// Of one communicator's members.
    pub fn measured_links(&self, members: &[MemberId]) -> Vec<MeasuredLink> {
        let ends =
            || members.iter().filter_map(|&member| self.facts.network(self.meta, member)).flat_map(|it| &it.links);
        let mut receivers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for end in ends().filter(|end| end.side == Side::Receive) {
            receivers.entry((end.from, end.to)).or_default().push(end);
        }
        let mut both_ends = Vec::new();
        for sent in ends().filter(|end| end.side == Side::Send) {
            both_ends
                .extend(receivers.get(&(sent.from, sent.to)).into_iter().flatten().map(|&received| (sent, received)));
        }
        // Around a ring the clocks' errors cancel, so one link gains no more from them than the others lose.
        let too_early = |&(sent, received): &(&LinkEnd, &LinkEnd)| {
            median(crossings(sent, received).map(|(sent, received)| sent.opened.since(received.closed)))
        };
        let proven_skew = both_ends.iter().filter_map(too_early).fold(0, u64::saturating_add);
        let measure = |(sent, received)| self.measure(members[0], sent, received, proven_skew);
        let mut links: Vec<_> = both_ends.into_iter().filter_map(measure).collect();
        links.sort_by(|a, b| a.link.cmp(&b.link));
        links
    }

    /// How far a host's own clock may be from another's. Aligning them takes the ranks to end a collective together,
    /// which behind a slow link they do not.
    fn wall_clock_error(&self, host: HostId) -> u64 {
        let clock = &self.meta[host].clock;
        clock.uncertainty_nanos.map_or(0, |nanos| if clock.is_assumed { nanos } else { ASSUMED_NANOS })
    }

    fn measure(
        &self,
        any_member: MemberId,
        sent: &LinkEnd,
        received: &LinkEnd,
        proven_skew: u64,
    ) -> Option<MeasuredLink> {
        let sender = self.job.peer(any_member, sent.from)?;
        let from = self.job.owner(sender);
        let to = self.job.owner(self.job.peer(any_member, sent.to)?);
        let [one, other] = [from, to].map(|rank| self.meta[rank.process].host);
        let skew = if one == other {
            0
        } else {
            self.wall_clock_error(one).max(self.wall_clock_error(other)).max(proven_skew)
        };

        let pairs = || crossings(sent, received);
        let transit_nanos = median(pairs().map(|(sent, received)| transit(sent, received, skew)))?;
        let steps_a_nano = received.steps as f64 / received.nanos.max(1) as f64;
        Some(MeasuredLink {
            link: Link { from, to, nic: sent.nic.clone(), peer_nic: received.nic.clone() },
            sender,
            legs: received.legs,
            crossings: pairs().count(),
            transit_nanos,
            error_nanos: median(pairs().map(|(sent, received)| sent.error_nanos.saturating_add(received.error_nanos)))?,
            steps_in_flight: transit_nanos as f64 * steps_a_nano,
        })
    }
}

/// Each step that both ends have seen.
fn crossings<'a>(sent: &'a LinkEnd, received: &'a LinkEnd) -> impl Iterator<Item = (&'a Crossing, &'a Crossing)> {
    sent.crossings.iter().filter_map(|(step, own)| Some((own, received.crossings.get(step)?)))
}

/// The least time for which a step was sent, had room to go to, and had not come.
fn transit(sent: &Crossing, received: &Crossing, skew: u64) -> u64 {
    let with_room = received.closed.since(received.opened);
    let by_both_clocks = received.closed.since(sent.opened).saturating_sub(skew);
    // The other two need no common clock. A socket's send is over long before the data has come, so this suits RDMA.
    let by_sender = sent.closed.since(sent.opened);
    // It took at least as long as it fell further behind than the operation's first step did.
    let by_backlog = received.closed.since(received.began).saturating_sub(sent.opened.since(sent.began));
    with_room.min(by_both_clocks.max(by_sender).max(by_backlog))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::UnixNanos;

    fn crossing([began, opened, closed]: [i64; 3], clock_ahead: i64) -> Crossing {
        let at = |time| UnixNanos(time + clock_ahead);
        Crossing { began: at(began), opened: at(opened), closed: at(closed), error_nanos: 0 }
    }

    #[test]
    fn a_backlog_shows_whatever_the_clocks_say_and_a_late_receiver_is_no_slow_link() {
        let sent = crossing([0, 100, 101], 0);
        for clock_ahead in [-500, 0, 500] {
            let transit = |received| transit(&sent, &crossing(received, clock_ahead), 1000);
            // The first step took 10, and this one 80.
            assert_eq!(transit([10, 90, 180]), 70);
            assert_eq!(transit([1, 90, 101]), 1);
            // It had no room for the step until 179.
            assert_eq!(transit([1, 179, 180]), 1);
        }
    }
}
