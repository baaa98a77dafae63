//! Words for what the job's libraries did not yield.

use super::json;
use super::names::{named, numbers};
use crate::analysis::unread::Lack;
use crate::timeline::Metadata;
use crate::timeline::unread::{Unread, Yield};

pub fn row(meta: &Metadata, Lack { unread, ranks, .. }: &Lack) -> json::UnreadRow {
    let sentence =
        format!("{}, on {}: {}. That hides {}", thing(unread), named(meta, ranks), unread.why, hidden(unread.what));
    json::UnreadRow { unread: unread.clone(), hides: hidden(unread.what), ranks: numbers(ranks), sentence }
}

impl json::UnreadRow {
    pub fn caveat(&self) -> String {
        format!("not read: {}", self.sentence)
    }
}

/// As `the history of torch 2.19.0`.
pub fn thing(Unread { library, version, what, .. }: &Unread) -> String {
    let what = match what {
        Yield::Calls => "the calls",
        Yield::Communicators => "the communicators",
        Yield::Groups => "the process groups",
        Yield::Counts => "the counts of collectives",
        Yield::Arguments => "the arguments of collectives",
        Yield::History => "the history",
        Yield::Steps => "the steps",
        Yield::Queues => "the task queue",
        Yield::Stacks => "the stacks",
        Yield::Connections => "the connections",
        Yield::Launches => "the kernel launches",
        Yield::Other => "a part",
    };
    match version {
        Some(version) => format!("{what} of {library} {version}"),
        None => format!("{what} of {library}"),
    }
}

fn hidden(what: Yield) -> &'static str {
    match what {
        Yield::Calls => "which rank waits for which, and so hangs, mismatches and slow ranks",
        Yield::Communicators => "which ranks work together, and so who waits for whom",
        Yield::Groups => "the groups' names, and calls that differed before now",
        Yield::Counts => "which rank is behind, and which calls belong together",
        Yield::Arguments => "calls that differ between ranks",
        Yield::History => "calls that differed, or were skipped, before now",
        Yield::Steps => "where a step's time goes, and a slowdown",
        Yield::Queues => "a stalled or an empty queue",
        Yield::Stacks => "the line at which a rank is",
        Yield::Connections => "which device or link is dead or slow",
        Yield::Launches => "which calls are only captured into a graph",
        Yield::Other => "what a later release of tracer can name",
    }
}
