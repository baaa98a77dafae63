//! What samples of one member's connections add up to.
//!
//! Agents store these as JSON: add fields with defaults, and never rename one.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::libraries::digest::Digest;
use crate::timeline::UnixNanos;
use crate::timeline::connections::Side;
use crate::timeline::network::{Leg, Watch};

/// Of one end of a link.
const MAX_CROSSINGS: usize = 32;
/// An all-to-all has a link to every rank.
const MAX_LINK_ENDS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkFacts {
    pub watch: Watch,
    /// Inside the collectives that were timed.
    pub collective_nanos: u64,
    pub links: Vec<LinkEnd>,
}

/// One end of all the connections from one rank to another, by their ranks in the communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkEnd {
    pub from: u32,
    pub to: u32,
    pub side: Side,
    pub nic: Option<Arc<str>>,
    pub legs: u64,
    pub steps: u64,
    pub nanos: u64,
    /// By a digest of the step. Both ends keep those with the lowest digests, so they keep the same ones.
    pub crossings: BTreeMap<u64, Crossing>,
}

/// The passage of one step, as one end saw it by its own clock. See [`crate::timeline::network::Milestones`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Crossing {
    /// When the first step of the same operation was sent, or had come.
    pub began: UnixNanos,
    pub opened: UnixNanos,
    pub closed: UnixNanos,
    pub error_nanos: u64,
}

impl NetworkFacts {
    pub fn add_leg(&mut self, leg: &Leg, began: UnixNanos, nanos: u64) {
        let at = |offset| UnixNanos(began.0.saturating_add(offset));
        let crossing = Crossing {
            began,
            opened: at(leg.middle.opened),
            closed: at(leg.middle.closed),
            error_nanos: leg.error_nanos,
        };
        let step =
            Digest::new().number(leg.end.channel.into()).number(leg.end.is_for_transfers.into()).number(leg.first_step);
        self.add_link(LinkEnd {
            from: leg.end.sender(),
            to: leg.end.receiver(),
            side: leg.end.side,
            nic: leg.nic.clone(),
            legs: 1,
            steps: leg.steps,
            nanos,
            crossings: [(step.finish(), crossing)].into(),
        });
    }

    pub fn merge(&mut self, later: Self) {
        self.watch.add(&later.watch);
        self.collective_nanos = self.collective_nanos.saturating_add(later.collective_nanos);
        for link in later.links {
            self.add_link(link);
        }
    }

    fn add_link(&mut self, new: LinkEnd) {
        let is_same =
            |it: &&mut LinkEnd| it.from == new.from && it.to == new.to && it.side == new.side && it.nic == new.nic;
        let Some(known) = self.links.iter_mut().find(is_same) else {
            if self.links.len() < MAX_LINK_ENDS {
                self.links.push(new);
            }
            return;
        };
        known.legs = known.legs.saturating_add(new.legs);
        known.steps = known.steps.saturating_add(new.steps);
        known.nanos = known.nanos.saturating_add(new.nanos);
        known.crossings.extend(new.crossings);
        while known.crossings.len() > MAX_CROSSINGS {
            known.crossings.pop_last();
        }
    }
}
