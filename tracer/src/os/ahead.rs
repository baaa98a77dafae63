//! Lets two stages of a stream use two cores.

use std::sync::mpsc;
use std::thread;

const BATCH: usize = 512;
const BATCHES_AHEAD: usize = 4;

/// Hands each item to `take`, until either fails. The items are made on a thread of their own, and all that were made
/// before a failure are taken.
pub fn try_for_each<T: Send, F: Send, E: From<F>>(
    mut items: impl Iterator<Item = Result<T, F>> + Send,
    mut take: impl FnMut(T) -> Result<(), E>,
) -> Result<(), E> {
    thread::scope(|scope| {
        let (outbox, inbox) = mpsc::sync_channel(BATCHES_AHEAD);
        let maker = scope.spawn(move || {
            loop {
                let mut batch = Vec::with_capacity(BATCH);
                let made = items.by_ref().take(BATCH).try_for_each(|item| item.map(|item| batch.push(item)));
                let is_last = batch.len() < BATCH;
                if outbox.send(batch).is_err() || is_last {
                    return made;
                }
            }
        });
        inbox.into_iter().flatten().try_for_each(&mut take)?;
        Ok(maker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_keep_their_order_and_a_failure_ends_an_endless_stream() {
        let mut seen = Vec::new();
        let outcome =
            try_for_each((0..).map(Ok::<i32, i32>), |item| (item < 2000).then(|| seen.push(item)).ok_or(item));
        assert_eq!((outcome, seen), (Err(2000), (0..2000).collect()));
    }

    #[test]
    fn what_was_made_before_a_failure_is_taken() {
        let mut taken = 0;
        let items = (0..).map(|item| if item < 700 { Ok(()) } else { Err(item) });
        let outcome = try_for_each(items, |()| {
            taken += 1;
            Ok::<_, i32>(())
        });
        assert_eq!((outcome, taken), (Err(700), 700));
    }
}
