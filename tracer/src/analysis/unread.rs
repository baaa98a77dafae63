//! What the job's libraries did not yield, and which checks needed it.

use std::collections::{BTreeMap, BTreeSet};

use super::Evidence;
use super::job::{Job, Rank, Ranks};
use super::rules::Kind;
use super::situation::Situation;
use crate::timeline::unread::{Unread, Yield};
use crate::timeline::{Metadata, ProcessId};

/// One thing that could not be read, and where.
pub struct Lack {
    pub unread: Unread,
    pub ranks: Ranks,
    /// The probes lack it, and not only the looks.
    is_of_probes: bool,
}

/// Each thing once for each release of a library. What matters most comes first.
pub fn lacks(meta: &Metadata, situation: &Situation, job: &Job) -> Vec<Lack> {
    let mut lacks: BTreeMap<_, Lack> = BTreeMap::new();
    for process in working_processes(meta, situation, job) {
        let of_look = situation.look(process).into_iter().flat_map(|look| &look.unread);
        for unread in of_look.chain(&meta[process].unread) {
            let key = (unread.what, &unread.library, &unread.version);
            let lack = lacks.entry(key).or_insert_with(|| Lack {
                unread: unread.clone(),
                ranks: Ranks::new(),
                is_of_probes: false,
            });
            lack.is_of_probes |= meta[process].unread.iter().any(|it| (it.what, &it.library) == (key.0, key.1));
            lack.ranks.insert(Rank::of(meta, process));
        }
    }
    lacks.into_values().collect()
}

/// Nothing needs to be read of a shell or a launcher. Where no process has a known library, the innermost do the work.
fn working_processes(meta: &Metadata, situation: &Situation, job: &Job) -> BTreeSet<ProcessId> {
    let has_library =
        |&id: &ProcessId| !meta[id].observed.is_empty() || situation.look(id).is_some_and(|look| look.has_library);
    let ranks: BTreeSet<_> = job.ranks().map(|rank| rank.process).collect();
    let with_library: BTreeSet<_> = meta.process_ids().filter(has_library).collect();
    let parents: BTreeSet<_> = meta.processes.iter().filter_map(|process| process.parent).collect();
    let innermost = meta.process_ids().filter(|id| !parents.contains(id)).collect();
    [&ranks & &with_library, with_library, ranks, innermost].into_iter().find(|it| !it.is_empty()).unwrap_or_default()
}

impl Evidence<'_> {
    /// The first thing that could not be read, and that a fault of this kind is ruled out by.
    pub fn lack_for(&self, kind: Kind) -> Option<&Lack> {
        let has_calls = self.facts.activities().any(|activity| activity.collectives > 0);
        self.lacks.iter().find(|lack| is_needed(lack, kind, has_calls))
    }
}

fn is_needed(lack: &Lack, kind: Kind, has_calls: bool) -> bool {
    let compares_ranks = matches!(kind, Kind::Hang | Kind::Mismatch | Kind::Straggler | Kind::Stall | Kind::Jitter);
    match lack.unread.what {
        Yield::Calls | Yield::Other => kind != Kind::Exit,
        // A call shows its communicator, but a rank that was hung all along has made none.
        Yield::Communicators if has_calls && !lack.is_of_probes => kind == Kind::Hang,
        Yield::Communicators => compares_ranks || kind == Kind::Error,
        Yield::Counts => compares_ranks,
        Yield::Arguments => kind == Kind::Mismatch,
        // Recorded calls tell all that these would.
        Yield::Groups | Yield::History => kind == Kind::Mismatch && !has_calls,
        Yield::Steps => kind == Kind::Slowdown,
        Yield::Queues => matches!(kind, Kind::QueueStall | Kind::HostBound),
        // These say where a fault lies, and not whether there is one.
        Yield::Stacks | Yield::Connections | Yield::Launches => false,
    }
}
