//! Which thread acts for a rank. In a process that drives several devices, each rank has its own.

use super::counts::Counts;
use crate::analysis::Evidence;
use crate::analysis::job::Rank;
use crate::analysis::situation::{Posture, is_placed_outside};
use crate::analysis::stacks::spots;
use crate::timeline::snapshot::{FrameRole, Look, ThreadLook};

fn waits(thread: &ThreadLook) -> bool {
    matches!(thread.role, Some(FrameRole::Wait | FrameRole::Collective))
}

/// The thread that made its last call.
fn caller<'a>(evidence: &Evidence<'a>, rank: Rank) -> Option<&'a ThreadLook> {
    let mut members = evidence.job.members_of(rank).iter();
    let tid = members.find_map(|&member| evidence.facts.member(evidence.meta, member)?.thread)?;
    evidence.situation.look(rank.process)?.threads.iter().find(|thread| thread.tid == tid)
}

/// The one thread that started in the same function as those that wait, and does not wait.
fn odd_one_out(look: &Look) -> Option<&ThreadLook> {
    let start = |thread| spots(thread).last().map(|spot| spot.function());
    let starts: Vec<_> = look.threads.iter().filter(|thread| waits(thread)).filter_map(start).collect();
    let mut others =
        look.threads.iter().filter(|it| it.role.is_none() && start(it).is_some_and(|own| starts.contains(&own)));
    others.next().filter(|_| others.next().is_none())
}

/// For a rank that does not wait.
pub fn of<'a>(evidence: &Evidence<'a>, rank: Rank) -> Option<&'a ThreadLook> {
    if !evidence.job.shares_process(rank) {
        return evidence.situation.main_thread(rank.process);
    }
    caller(evidence, rank).or_else(|| odd_one_out(evidence.situation.look(rank.process)?))
}

pub(super) fn posture(evidence: &Evidence, counts: &Counts, rank: Rank) -> Posture {
    let of_process = evidence.stance(rank).posture;
    if !evidence.job.shares_process(rank) || of_process != Posture::Waiting {
        return of_process;
    }
    if let Some(thread) = caller(evidence, rank) {
        return match thread.role {
            Some(_) => Posture::Waiting,
            None if is_placed_outside(thread) => Posture::Elsewhere,
            None => Posture::Unknown,
        };
    }
    let Some(look) = evidence.situation.look(rank.process) else { return of_process };
    // If the ranks that are ahead account for all the threads that wait, the rest do not.
    let is_ahead = |rank: Rank| {
        counts.values().any(|all| {
            let own = all.iter().find(|count| count.rank == rank);
            own.is_some_and(|own| all.iter().any(|other| other.next < own.next))
        })
    };
    let ahead = evidence.job.ranks().filter(|other| other.process == rank.process && is_ahead(*other)).count();
    let waiting = look.threads.iter().filter(|thread| waits(thread)).count();
    if !is_ahead(rank) && waiting <= ahead && odd_one_out(look).is_some() { Posture::Elsewhere } else { of_process }
}
