//! The verdict on this host's part of one job, by the same rules as on files.

use foldhash::HashMap;

use super::memory::{Memory, WINDOW};
use crate::analysis::Analysis;
use crate::analysis::facts::beats::Beats;
use crate::analysis::facts::meetings::{Arrival, Join, Lateness, Meetings};
use crate::analysis::facts::{Facts, Signature, steps};
use crate::analysis::standstill::{self, Conduct};
use crate::fleet::{self, CallRow, Key, Roster};
use crate::report::{Finding, Invocation, Report};
use crate::timeline::sorter::SpillError;
use crate::timeline::{Coverage, Metadata, UnixNanos};

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<Finding>,
    /// While the job stands still.
    pub conduct: Vec<RankConduct>,
    /// All of the job's ranks are on this host.
    pub is_whole: bool,
}

pub struct RankConduct {
    pub rank: Option<u32>,
    pub world: Option<String>,
    pub conduct: Conduct,
}

/// Also gives each process's lateness in the collectives that have not been compared before.
pub fn of(processes: &[&Memory]) -> Result<(Verdict, HashMap<Key, Lateness>), SpillError> {
    let states: Vec<_> = processes.iter().map(|process| process.row.clone()).collect();
    let whole_since = processes.iter().map(|process| process.whole_since).max().unwrap_or_default();
    let from = fleet::start_of_last(&states, WINDOW).max(whole_since);
    let mut notes: Vec<_> = processes.iter().flat_map(|process| process.notes(from)).cloned().collect();
    notes.sort_by_key(|note| note.time);

    let mut roster = Roster::new(states, notes, from);
    let max_steps = steps::max_steps(processes.len());
    let mut facts = roster.facts(processes.iter().map(|it| (it.row.key, it.facts(from, max_steps))).collect());
    let lateness = join(processes, from, &mut roster, &mut facts)?;
    add_beats(processes, from, &mut roster, &mut facts);

    let analysis = Analysis::new(&roster.meta, &facts, None);
    let conduct = standstill::conduct(&analysis.evidence).into_iter().map(|(rank, conduct)| RankConduct {
        rank: rank.number,
        world: roster.meta[rank.process].world.clone(),
        conduct,
    });
    let verdict = Verdict {
        findings: Report::new(&analysis, &Invocation::default()).findings,
        conduct: conduct.collect(),
        is_whole: analysis.evidence.job.size.is_some() && analysis.evidence.job.absent.count == 0,
    };
    Ok((verdict, lateness))
}

fn signature(call: &CallRow, meta: &mut Metadata) -> Signature {
    let dtype = call.dtype.as_ref().map(|name| meta.texts.intern(name));
    let op = call.op.as_ref().map(|name| meta.texts.intern(name));
    Signature { kind: call.kind, count: call.elements, dtype, op, root: call.root, after: call.after }
}

fn arrival(call: &CallRow, roster: &mut Roster) -> Option<Arrival> {
    let member = roster.member(call.member)?;
    let seq = call.seq.filter(|&seq| call.peer.is_none() && roster.drift.holds(member, seq))?;
    Some(Arrival { member, series: call.series, seq, time: call.time, signature: signature(call, &mut roster.meta) })
}

fn join(
    processes: &[&Memory],
    from: UnixNanos,
    roster: &mut Roster,
    facts: &mut Facts,
) -> Result<HashMap<Key, Lateness>, SpillError> {
    // The join borrows the metadata, which names are added to meanwhile.
    let members = roster.meta.clone();
    let join = Join::new(&members);
    let mut sorted = Vec::new();
    let mut compared_until = vec![UnixNanos::default(); members.processes.len()];
    for process in processes {
        let mut sorter = join.sorter();
        for arrival in process.calls(from).filter_map(|call| arrival(call, roster)) {
            join.add(&arrival, &mut sorter)?;
        }
        sorted.push(sorter.finish()?);
        compared_until[roster.processes[&process.row.key].0 as usize] = process.compared_until;
    }
    let mut fresh = Meetings::new(&members);
    let mut times = Vec::new();
    facts.meetings = join.finish(&sorted, |arrivals| {
        if arrivals.iter().any(|it| it.time > compared_until[members[it.member].process.0 as usize]) {
            fresh.add(&members, arrivals, &mut times);
        }
    })?;
    let mut lateness: HashMap<Key, Lateness> = HashMap::default();
    for process in processes {
        for member in process.row.state.members.iter().filter_map(|member| roster.member(member.key)) {
            lateness.entry(process.row.key).or_default().add(fresh.of(member));
        }
    }
    Ok(lateness)
}

fn add_beats(processes: &[&Memory], from: UnixNanos, roster: &mut Roster, facts: &mut Facts) {
    let Some(id) = facts.needs_beats_of() else { return };
    let Some(process) = processes.iter().find(|process| roster.processes[&process.row.key] == id) else { return };
    let coverage = Coverage::of_all(&roster.meta).swap_remove(id.0 as usize);
    let mut beats = Beats::new(&coverage);
    for call in process.calls(from) {
        let signature = Signature { after: None, ..signature(call, &mut roster.meta) };
        beats.see(roster.member(call.member), signature, call.time);
    }
    facts.beats = beats.rarest();
}
