//! Lets two stages of a stream use two cores.

use std::sync::mpsc;
use std::thread;

const BATCH: usize = 512;
const BATCHES_AHEAD: usize = 4;

/// Hands each item to `take`, until either fails. The items are made on a thread of their own.
pub fn try_for_each<T: Send, F: Send, E: From<F>>(
    mut items: impl Iterator<Item = Result<T, F>> + Send,
    mut take: impl FnMut(T) -> Result<(), E>,
) -> Result<(), E> {
    thread::scope(|scope| {
        let (outbox, inbox) = mpsc::sync_channel(BATCHES_AHEAD);
        let maker = scope.spawn(move || {
            loop {
                let mut batch = Vec::with_capacity(BATCH);
                for item in items.by_ref().take(BATCH) {
                    batch.push(item?);
                }
                let is_last = batch.len() < BATCH;
                if outbox.send(batch).is_err() || is_last {
                    return Ok::<_, F>(());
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
        assert_eq!(try_for_each((0..).map(|item| if item < 700 { Ok(()) } else { Err(item) }), Ok::<_, i32>), Err(700));
    }
}
