//! Gathers the members of each collective, and compares when they came and what they passed.

use foldhash::HashMap;

use super::facts::{Disagreement, Facts, HEAT_COLUMNS, LATE_NANOS, Signature};
use crate::timeline::{CollectiveKind, MemberId, Metadata, UnixNanos};

/// Past this many arrivals that wait for the rest of their collective, the older half is given up.
const MAX_WAITING: usize = 1 << 20;
pub const MAX_DISAGREEMENTS: usize = 8;

type Arrival = (UnixNanos, MemberId, Signature);

struct Communicator {
    /// The members that made any call, so that one which was only looked at holds up nothing.
    expected: usize,
    disagreements: usize,
}

pub struct Meetings<'a> {
    meta: &'a Metadata,
    /// By member, an index of `communicators`.
    index: Vec<Option<usize>>,
    communicators: Vec<Communicator>,
    open: HashMap<(usize, Option<CollectiveKind>, u64), Vec<Arrival>>,
    waiting: usize,
}

impl<'a> Meetings<'a> {
    pub fn new(meta: &'a Metadata) -> Self {
        let (mut numbers, mut communicators) = (HashMap::default(), Vec::<Communicator>::new());
        let index = meta.members.iter().map(|member| {
            let number = *numbers.entry(member.communicator.as_deref()?).or_insert_with(|| {
                communicators.push(Communicator { expected: 0, disagreements: 0 });
                communicators.len() - 1
            });
            communicators[number].expected += usize::from(
                member.has_calls || meta.sources.iter().any(|source| source.process == Some(member.process)),
            );
            Some(number)
        });
        Self { meta, index: index.collect(), communicators, open: HashMap::default(), waiting: 0 }
    }

    #[inline]
    pub fn arrive(
        &mut self,
        member: MemberId,
        (series, seq): (Option<CollectiveKind>, u64),
        time: UnixNanos,
        signature: Signature,
        facts: &mut Facts,
    ) {
        let Some(number) = self.index[member.0 as usize].filter(|&number| self.communicators[number].expected > 1)
        else {
            return;
        };
        let (key, communicator) = ((number, series, seq), &mut self.communicators[number]);
        let arrivals = self.open.entry(key).or_default();
        arrivals.push((time, member, signature));
        self.waiting += 1;
        if arrivals.len() == communicator.expected {
            let arrivals = self.open.remove(&key).unwrap_or_default();
            self.waiting -= arrivals.len();
            if communicator.disagreements < MAX_DISAGREEMENTS
                && disagree(arrivals.iter().map(|(.., signature)| signature))
            {
                communicator.disagreements += 1;
                let members = arrivals.iter().map(|(_, member, signature)| (*member, signature.clone())).collect();
                facts.disagreements.push(Disagreement { seq, members });
            }
            self.time(&arrivals, facts);
        } else if self.waiting > MAX_WAITING {
            let mut starts: Vec<_> = self.open.values().map(|arrivals| arrivals[0].0).collect();
            let middle = starts.len() / 2;
            let cut = *starts.select_nth_unstable(middle).1;
            self.open.retain(|_, arrivals| arrivals[0].0 > cut);
            self.waiting = self.open.values().map(Vec::len).sum();
        }
    }

    /// The arrivals are in order of time.
    fn time(&self, arrivals: &[Arrival], facts: &mut Facts) {
        let (middle, last) = (arrivals[(arrivals.len() - 1) / 2].0, arrivals[arrivals.len() - 1].0);
        for &(time, member, _) in arrivals {
            let (lateness, late) = (&mut facts.lateness[member.0 as usize], time.since(middle));
            lateness.ends = (if lateness.meetings == 0 { late } else { lateness.ends.0 }, late);
            lateness.meetings += 1;
            lateness.waited_nanos += last.since(time);
            if late >= LATE_NANOS {
                lateness.late += 1;
                lateness.late_nanos += late;
                let (from, to) = self.meta.extent.unwrap_or_default();
                let column = (time.since(from) as f64 / (to.since(from) + 1) as f64 * HEAT_COLUMNS as f64) as usize;
                let row = facts.heat.entry(self.meta[member].process).or_insert_with(|| vec![0; HEAT_COLUMNS]);
                row[column.min(HEAT_COLUMNS - 1)] += late;
            }
        }
    }
}

/// Whether two of these know different values for one field.
pub fn disagree<'a>(mut signatures: impl Iterator<Item = &'a Signature>) -> bool {
    fn differs<T: PartialEq + Copy>(known: &mut Option<T>, other: Option<T>) -> bool {
        other.is_some_and(|other| *known.get_or_insert(other) != other)
    }
    let Some(mut all) = signatures.next().cloned() else { return false };
    signatures.any(|it| {
        it.kind != all.kind
            || differs(&mut all.count, it.count)
            || differs(&mut all.dtype, it.dtype)
            || differs(&mut all.op, it.op)
            || differs(&mut all.root, it.root)
            || differs(&mut all.after, it.after)
    })
}
