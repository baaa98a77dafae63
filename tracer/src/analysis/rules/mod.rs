//! A rule for each kind of finding, and how their results make one verdict.

pub mod error;
pub mod hang;
pub mod host_bound;
pub mod mismatch;
pub mod queue_stall;
pub mod slowdown;
pub mod straggler;

use std::collections::BTreeSet;

use serde::Serialize;

use super::facts::Facts;
use super::situation::Situation;
use crate::timeline::{Metadata, ProcessId};

pub type Processes = BTreeSet<ProcessId>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Hang,
    Straggler,
    Mismatch,
    Slowdown,
    HostBound,
    QueueStall,
    Error,
}

#[derive(Debug)]
pub enum Finding {
    Hang(hang::Hang),
    Mismatch(mismatch::Mismatch),
    Straggler(straggler::Straggler),
    Slowdown(slowdown::Slowdown),
    HostBound(host_bound::HostBound),
    QueueStall(queue_stall::QueueStall),
    Error(error::Error),
}

/// What a rule saw, and could not be sure of.
#[derive(Debug)]
pub enum Doubt {
    Hang(hang::Doubt),
    Straggler(straggler::Doubt),
    Slowdown(slowdown::Doubt),
    /// As ranks run into a hang they fall behind one another, which is that one fault.
    BeforeHang(Finding),
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub findings: Vec<Finding>,
    pub doubts: Vec<Doubt>,
}

impl Finding {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Hang(hang) if hang.shape.is_disagreement() => Kind::Mismatch,
            Self::Hang(_) => Kind::Hang,
            Self::Mismatch(_) => Kind::Mismatch,
            Self::Straggler(_) => Kind::Straggler,
            Self::Slowdown(_) => Kind::Slowdown,
            Self::HostBound(_) => Kind::HostBound,
            Self::QueueStall(_) => Kind::QueueStall,
            Self::Error(_) => Kind::Error,
        }
    }
}

impl Verdict {
    /// Whether this kind was found, or is left in doubt.
    pub fn is_open(&self, kind: Kind) -> bool {
        let is_doubted = |doubt: &Doubt| match doubt {
            Doubt::Hang(_) => false,
            Doubt::Straggler(_) => kind == Kind::Straggler,
            Doubt::Slowdown(_) => kind == Kind::Slowdown,
            Doubt::BeforeHang(finding) => kind == finding.kind(),
        };
        self.findings.iter().any(|finding| finding.kind() == kind) || self.doubts.iter().any(is_doubted)
    }
}

pub fn judge(meta: &Metadata, facts: &Facts, situation: &Situation, baseline: Option<&Facts>) -> Verdict {
    let mut findings = Vec::new();
    let mut doubts = Vec::new();
    let mut mismatches = mismatch::find(meta, facts, situation);
    let hang = hang::find(meta, facts, situation, &mut doubts);
    let is_hung = hang.is_some();
    match (hang, mismatches.first_mut()) {
        // Ranks that wait for each other after they have disagreed are that one fault.
        (Some(hang), Some(cause)) if hang.shape.is_disagreement() || hang.culprits.is_empty() => {
            cause.stall = Some(hang.stall);
        }
        (hang, _) => findings.extend(hang.map(Finding::Hang)),
    }
    findings.extend(mismatches.into_iter().map(Finding::Mismatch));
    findings.extend(queue_stall::find(meta, facts, situation).map(Finding::QueueStall));
    findings.extend(error::find(meta, facts).into_iter().map(Finding::Error));

    let mut stragglers = straggler::find(meta, facts, &mut doubts);
    let mut slowdown = slowdown::find(facts, baseline, &mut doubts);
    if let Some(straggler) = stragglers.first_mut().filter(|_| baseline.is_none()) {
        straggler.slowdown = slowdown.take();
    }
    let slowness = stragglers.into_iter().map(Finding::Straggler).chain(slowdown.map(Finding::Slowdown));
    if is_hung {
        doubts.extend(slowness.map(Doubt::BeforeHang));
    } else {
        findings.extend(slowness);
    }
    findings.extend(host_bound::find(meta, facts).map(Finding::HostBound));
    Verdict { findings, doubts }
}
