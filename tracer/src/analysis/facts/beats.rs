//! Finds a collective that recurs once a step, for a job whose steps no optimizer marks.

use foldhash::HashMap;

use super::Signature;
use super::steps::{self, Step};
use crate::timeline::{Coverage, Interval, MemberId, Topic, UnixNanos};

const MAX_SORTS: usize = 256;
/// Collectives may recur many times a step at uneven distances, so neighbours are joined until this many are left.
const MAX_BEATS: usize = 256;
/// Fewer are too few to show a change.
const MIN_BEATS: u64 = 5;

/// The times from each sort of collective that one rank enters to the next of that sort.
pub struct Beats<'a> {
    coverage: &'a Coverage,
    sorts: HashMap<(Option<MemberId>, Signature), Sort>,
}

struct Sort {
    span: Interval,
    count: u64,
    beats: Vec<Step>,
}

impl<'a> Beats<'a> {
    pub fn new(coverage: &'a Coverage) -> Self {
        Self { coverage, sorts: HashMap::default() }
    }

    /// Calls come in order of time.
    pub fn see(&mut self, member: Option<MemberId>, signature: Signature, time: UnixNanos) {
        let has_room = self.sorts.len() < MAX_SORTS;
        let Some(sort) = self.sorts.get_mut(&(member, signature)) else {
            if has_room {
                self.sorts
                    .insert((member, signature), Sort { span: Interval::new(time, time), count: 0, beats: Vec::new() });
            }
            return;
        };
        let beat = Interval::new(sort.span.to, time);
        sort.span.to = time;
        if self.coverage.is_whole(Topic::Progress, beat) {
            sort.count += 1;
            sort.beats.push(Step { count: 1, end: time, length: beat.nanos(), ..Step::default() });
            steps::coalesce(&mut sort.beats, MAX_BEATS);
        }
    }

    /// Those of the rarest sort that recurs through most of the recording.
    pub fn rarest(self) -> Vec<Step> {
        let recurring: Vec<_> = self.sorts.into_values().filter(|sort| sort.count >= MIN_BEATS).collect();
        let longest = recurring.iter().map(|sort| sort.span.nanos()).max().unwrap_or(0);
        let lasting = recurring.into_iter().filter(|sort| sort.span.nanos() >= longest / 4 * 3);
        lasting.min_by_key(|sort| (sort.count, sort.span.from)).map(|sort| sort.beats).unwrap_or_default()
    }
}
