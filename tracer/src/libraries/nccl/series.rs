//! Numbers the calls of one function on one communicator.
//!
//! NCCL adds to its count when it launches, not when it is called. So the calls of a group all read the value of the
//! first, and a launch from another thread may leave the count behind for a while.

/// Calls wait for the count to catch up with them, until there are this many.
const MAX_HELD: usize = 256;

pub struct Series<T> {
    /// What the count will be once every call so far has launched.
    next: Option<u64>,
    /// The last calls, whose numbers the count has yet to confirm.
    held: Vec<T>,
}

impl<T> Default for Series<T> {
    fn default() -> Self {
        Self { next: None, held: Vec::new() }
    }
}

impl<T> Series<T> {
    /// For a library with no count of its own, where every call since the start was seen.
    pub fn own_count(&self) -> u64 {
        self.next.unwrap_or(0)
    }

    /// Takes the calls of one launch, which read `count`. `is_whole` says that the launch has no others.
    pub fn add(
        &mut self,
        calls: impl ExactSizeIterator<Item = T>,
        count: u64,
        is_whole: bool,
        mut emit: impl FnMut(T, Option<u64>),
    ) {
        let length = calls.len() as u64;
        if let Some(next) = self.next.filter(|&next| count < next) {
            self.next = Some(next.saturating_add(length));
            self.held.extend(calls);
            if self.held.len() > MAX_HELD {
                self.release(emit);
            }
            return;
        }
        let first = count.checked_sub(self.held.len() as u64);
        self.held.drain(..).zip(0..).for_each(|(call, index)| emit(call, first.map(|first| first + index)));
        if is_whole || self.next.is_some() {
            calls.zip(0..).for_each(|(call, index)| emit(call, count.checked_add(index)));
        } else {
            self.held.extend(calls);
        }
        self.next = Some(count.saturating_add(length));
    }

    pub fn oldest(&self) -> Option<&T> {
        self.held.first()
    }

    /// Lets go of the held calls, without numbers, and starts afresh.
    pub fn release(&mut self, mut emit: impl FnMut(T, Option<u64>)) {
        self.held.drain(..).for_each(|call| emit(call, None));
        self.next = None;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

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
                series.add(launch, count, index > 0, |call, seq| numbered.push((call, seq)));
                next += u64::from(calls);
            }
            prop_assert_eq!(numbered, (before + unseen..next).map(|call| (call, Some(call))).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_launch_that_was_joined_midway_gets_no_number_until_the_next() {
        let (mut series, mut numbered) = (Series::default(), Vec::new());
        series.add(["last of five"].into_iter(), 40, false, |call, seq| numbered.push((call, seq)));
        series.release(|call, seq| numbered.push((call, seq)));
        assert_eq!(numbered, [("last of five", None)]);
    }
}
