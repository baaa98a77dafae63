//! The median of times and of counts.

/// The lower one, where there are two.
pub fn median<T: Ord + Copy>(all: impl Iterator<Item = T>) -> Option<T> {
    let mut all: Vec<_> = all.collect();
    all.sort_unstable();
    all.get(all.len().checked_sub(1)? / 2).copied()
}
