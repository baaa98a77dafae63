//! Where each process stood at the end, and which of them stood alike.

use std::collections::{BTreeMap, BTreeSet};

use super::frames;
use super::json::{Finding, Part, ProcessRow, StackGroup};
use super::names::{named, numbers};
use super::places::{describe, describe_process};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::stacks::{Spot, acting_thread, spots};
use crate::analysis::waiting::threads;
use crate::libraries::version1;
use crate::timeline::ProcessId;

/// What the processes of one group have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Likeness<'a> {
    is_no_rank: bool,
    spots: Vec<Spot<'a>>,
    inside: Option<&'a str>,
    path: Option<&'a str>,
}

struct Alike {
    group: StackGroup,
    ranks: Vec<Rank>,
}

/// Tells what each process has to do with the verdict.
struct Parts<'a> {
    evidence: &'a Evidence<'a>,
    findings: &'a [Finding],
    ranks: Ranks,
    helpers: BTreeSet<ProcessId>,
    launchers: BTreeSet<ProcessId>,
}

impl<'a> Parts<'a> {
    fn new(evidence: &'a Evidence<'a>, findings: &'a [Finding]) -> Self {
        let ranks: Ranks = evidence.job.ranks().collect();
        let helpers =
            ranks.iter().filter_map(|rank| Some(evidence.situation.awaited_helper(rank.process)?.process)).collect();
        let launchers = ranks.iter().flat_map(|rank| evidence.meta.ancestors(rank.process)).collect();
        Self { evidence, findings, ranks, helpers, launchers }
    }

    fn part_of(&self, rank: Rank) -> Part {
        let meta = self.evidence.meta;
        let mut culprits = self.findings.iter().flat_map(|finding| &finding.culprits);
        if culprits.any(|it| it.is(meta, rank)) {
            Part::Culprit
        } else if self.ranks.contains(&rank) || self.ranks.is_empty() {
            Part::Rank
        } else if self.helpers.contains(&rank.process) || self.evidence.situation.is_stuck_in_kernel(rank.process) {
            Part::Helper
        } else if self.launchers.contains(&rank.process) {
            Part::Launcher
        } else {
            Part::Bystander
        }
    }
}

/// The largest group first.
pub fn groups(evidence: &Evidence, findings: &[Finding]) -> Vec<StackGroup> {
    let Evidence { meta, situation, job, .. } = evidence;
    let parts = Parts::new(evidence, findings);
    let mut all: Ranks =
        meta.process_ids().map(|id| Rank::of(meta, id)).filter(|&rank| !job.shares_process(rank)).collect();
    all.extend(job.ranks());
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|rank| rank.process);
    let mut alike: BTreeMap<Likeness, Alike> = BTreeMap::new();
    for rank in all {
        let Some(look) = situation.look(rank.process) else { continue };
        let Some(thread) = threads::of(evidence, rank) else { continue };
        let is_shared = job.shares_process(rank);
        let likeness = Likeness {
            is_no_rank: rank.number.is_none(),
            spots: spots(thread),
            inside: if is_shared { thread } else { acting_thread(look) }.inside.as_deref(),
            path: thread.syscall.as_ref().and_then(|call| call.target.as_deref()).filter(|it| it.starts_with('/')),
        };
        let new = || {
            let group = StackGroup {
                who: String::new(),
                ranks: Vec::new(),
                pids: Vec::new(),
                place: if is_shared { describe(thread) } else { describe_process(look) },
                frames: frames::all(thread),
                folded: frames::folded(thread),
                part: Part::Bystander,
                members: Vec::new(),
            };
            Alike { group, ranks: Vec::new() }
        };
        let own = alike.entry(likeness).or_insert_with(new);
        own.ranks.push(rank);
        own.group.part = own.group.part.min(parts.part_of(rank));
    }
    let complete = |Alike { group, ranks }| StackGroup {
        who: named(meta, &ranks),
        ranks: numbers(&ranks),
        pids: ranks.iter().map(|rank| meta[rank.process].pid).collect(),
        members: ranks,
        ..group
    };
    let mut groups: Vec<_> = alike.into_values().map(complete).collect();
    groups.sort_by_key(|group| (group.ranks.is_empty(), std::cmp::Reverse(group.pids.len())));
    groups
}

pub fn rows(Evidence { meta, situation, .. }: &Evidence) -> Vec<ProcessRow> {
    let mut rows = Vec::new();
    for (id, process) in meta.process_ids().zip(&meta.processes) {
        let Some(mut look) = situation.look(id).cloned() else { continue };
        version1::add_old_keys(&mut look);
        rows.push(ProcessRow {
            rank: process.rank,
            role: process.role.clone(),
            world: process.world.clone(),
            host: meta[process.host].name.clone(),
            pid: process.pid,
            name: process.name.clone(),
            moved: situation.of(id).moved,
            look,
        });
    }
    rows.sort_by_key(|row| (row.rank.is_none(), row.world.clone(), row.rank, row.pid));
    rows
}
