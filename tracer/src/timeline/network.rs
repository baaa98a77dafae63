//! What samples of a member's connections have shown. Recordings store these as JSON: add fields with defaults.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::connections::End;
use super::{Collective, MemberId, UnixNanos};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Network {
    /// From the device's first step of it to the last that crossed the network here.
    Collective(Collective),
    /// With its start by its own host's clock, which no alignment moves.
    Leg(MemberId, Leg, UnixNanos),
    Watch(MemberId, Watch),
}

/// One operation on one connection, from its first step to its last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Leg {
    pub end: End,
    pub nic: Option<Arc<str>>,
    /// The same at both ends.
    pub first_step: u64,
    pub steps: u64,
    /// The step in the middle stands for all.
    pub middle: Milestones,
    /// Half of the longest time between two samples of it.
    pub error_nanos: u64,
}

/// When one step got to each point at one end, in nanoseconds from the start of its leg.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Milestones {
    /// A sender handed it to the network, or a receiver made room for it.
    pub opened: i64,
    /// The network was done with it, or it had come.
    pub closed: i64,
}

/// How a member's rings spent a stretch of time. Time counts only from one sample to a next that shows no change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    pub sampled_nanos: u64,
    /// Its device had not started a collective whose data had come, as far as that can be seen.
    pub held_nanos: u64,
    pub holds: u64,
    pub longest_hold_nanos: u64,
    /// Its device had started to send over the network, and waited for others.
    pub waited_nanos: u64,
    /// What its device had written was not taken.
    pub blocked_nanos: u64,
    pub sends_to_network: bool,
    /// The ranks of its rings between which and itself nothing can be seen.
    pub hidden_peers: BTreeSet<u32>,
}

impl Watch {
    pub fn add(&mut self, later: &Self) {
        self.sampled_nanos = self.sampled_nanos.saturating_add(later.sampled_nanos);
        self.held_nanos = self.held_nanos.saturating_add(later.held_nanos);
        self.holds = self.holds.saturating_add(later.holds);
        self.longest_hold_nanos = self.longest_hold_nanos.max(later.longest_hold_nanos);
        self.waited_nanos = self.waited_nanos.saturating_add(later.waited_nanos);
        self.blocked_nanos = self.blocked_nanos.saturating_add(later.blocked_nanos);
        self.sends_to_network |= later.sends_to_network;
        self.hidden_peers.extend(&later.hidden_peers);
    }

    /// Of the time that was sampled.
    pub fn share(&self, nanos: u64) -> f64 {
        (nanos as f64 / self.sampled_nanos.max(1) as f64).min(1.0)
    }
}
