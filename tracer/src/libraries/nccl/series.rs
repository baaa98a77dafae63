//! Numbers the calls of one function on one communicator.
//!
//! NCCL adds to its count when it launches, not when it is called. So the calls of a group all read the value of the
//! first, and a launch from another thread may leave the count behind for a while. Some launches it does not count at
//! all. So a call is held until a later reading shows that the count has moved past it.

/// Calls wait for the count to catch up with them, until there are this many.
const MAX_HELD: usize = 256;

/// What is known of one launch.
#[derive(Clone, Copy)]
pub struct Reading {
    /// As its first call found it.
    pub count: u64,
    /// It has no calls but those that were seen.
    pub is_whole: bool,
    /// It is of a sort that some releases do not count.
    pub may_skip: bool,
}

pub struct Series<T> {
    /// What the count will be once every call so far has launched.
    next: Option<u64>,
    /// The last calls, whose numbers the count has yet to confirm.
    held: Vec<T>,
    /// Of the launch that the held calls are, if they are one.
    only_launch: Option<Reading>,
    /// The count has failed to keep up before, so a number that it has not confirmed is not given.
    is_unreliable: bool,
}

impl<T> Default for Series<T> {
    fn default() -> Self {
        Self { next: None, held: Vec::new(), only_launch: None, is_unreliable: false }
    }
}

impl<T> Series<T> {
    /// For a library with no count of its own, where every call since the start was seen.
    pub fn own_count(&self) -> u64 {
        self.next.unwrap_or(0)
    }

    /// Takes the calls of one launch.
    pub fn add(
        &mut self,
        calls: impl ExactSizeIterator<Item = T>,
        reading: Reading,
        mut emit: impl FnMut(T, Option<u64>),
    ) {
        let length = calls.len() as u64;
        let is_behind = self.next.is_some_and(|next| reading.count < next);
        if is_behind && self.only_launch.is_some_and(|last| last.may_skip) {
            self.emit_held(None, &mut emit);
        } else if is_behind {
            self.is_unreliable = true;
            self.only_launch = None;
            self.next = self.next.map(|next| next.saturating_add(length));
            self.held.extend(calls);
            if self.held.len() > MAX_HELD {
                self.release(emit);
            }
            return;
        } else if let Some(last) = self.only_launch.filter(|last| last.is_whole) {
            self.emit_held(Some(last.count), &mut emit);
        } else {
            self.emit_held(reading.count.checked_sub(self.held.len() as u64), &mut emit);
        }
        self.only_launch = Some(Reading { is_whole: reading.is_whole || self.next.is_some(), ..reading });
        self.next = Some(reading.count.saturating_add(length));
        self.held.extend(calls);
    }

    pub fn oldest(&self) -> Option<&T> {
        self.held.first()
    }

    /// For when no later reading can be waited for. An ordinary launch, in a series whose count has always kept up,
    /// gets the number that it read.
    pub fn presume(&mut self, mut emit: impl FnMut(T, Option<u64>)) {
        if let Some(last) = self.only_launch.filter(|last| last.is_whole && !last.may_skip && !self.is_unreliable) {
            self.emit_held(Some(last.count), &mut emit);
        }
    }

    /// Lets go of the held calls, and starts afresh.
    pub fn release(&mut self, mut emit: impl FnMut(T, Option<u64>)) {
        self.presume(&mut emit);
        self.emit_held(None, &mut emit);
        self.next = None;
    }

    fn emit_held(&mut self, first: Option<u64>, emit: &mut impl FnMut(T, Option<u64>)) {
        self.only_launch = None;
        for (call, index) in self.held.drain(..).zip(0..) {
            emit(call, first.and_then(|first| first.checked_add(index)));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(count: u64) -> Reading {
        Reading { count, is_whole: true, may_skip: false }
    }

    fn numbers(launches: &[(usize, Reading)]) -> Vec<Option<u64>> {
        let mut series = Series::default();
        let mut numbers = Vec::new();
        for &(calls, reading) in launches {
            series.add(0..calls, reading, |_, seq| numbers.push(seq));
        }
        series.release(|_, seq| numbers.push(seq));
        numbers
    }

    #[test]
    fn a_group_that_the_count_skips_has_no_numbers_and_later_calls_have_theirs() {
        let group = Reading { may_skip: true, ..at(8) };
        assert_eq!(numbers(&[(1, at(7)), (2, group), (1, at(8)), (1, at(9))]), [Some(7), None, None, Some(8), Some(9)]);
        assert_eq!(numbers(&[(2, group), (1, at(10))]), [Some(8), Some(9), Some(10)]);
        assert_eq!(numbers(&[(2, group)]), [None, None]);
    }

    #[test]
    fn calls_that_never_move_the_count_have_no_numbers() {
        assert_eq!(numbers(&[(1, at(7)), (1, at(7)), (1, at(7))]), [None, None, None]);
    }

    proptest! {
        #![proptest_config(crate::seeded(300))]

        /// Each call is its own true number. The count may lag after the second launch, and has caught up at the last.
        #[test]
        fn every_call_gets_its_true_number(
            before in 0..1000u64,
            unseen in 0..3u64,
            launches in proptest::collection::vec((1..4u32, 0..4u64), 3..30),
        ) {
            let (mut series, mut numbered) = (Series::default(), Vec::new());
            let (mut next, mut count) = (before + unseen, before);
            for (index, &(calls, lag)) in launches.iter().enumerate() {
                if index > 0 {
                    let lag = if index == 1 || index == launches.len() - 1 { 0 } else { lag };
                    count = count.max(next.saturating_sub(lag));
                }
                let launch = (0..calls).map(|call| next + u64::from(call));
                series.add(launch, Reading { is_whole: index > 0, ..at(count) }, |call, seq| numbered.push((call, seq)));
                next += u64::from(calls);
            }
            series.add(std::iter::empty(), at(next), |call, seq| numbered.push((call, seq)));
            prop_assert_eq!(numbered, (before + unseen..next).map(|call| (call, Some(call))).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_launch_that_was_joined_midway_gets_no_number_until_the_next() {
        let (mut series, mut numbered) = (Series::default(), Vec::new());
        series.add(["last of five"].into_iter(), Reading { is_whole: false, ..at(40) }, |call, seq| {
            numbered.push((call, seq))
        });
        series.release(|call, seq| numbered.push((call, seq)));
        assert_eq!(numbered, [("last of five", None)]);
    }
}
