//! Lets two stages of a stream use two cores.

use std::sync::mpsc;
use std::thread;

const BATCH: usize = 512;
const BATCHES_AHEAD: usize = 4;

/// Lends each item to `take`, until either fails. The items are made on a thread of their own, and all that were made
/// before a failure are taken.
///
/// They go back to that thread to be dropped, since two threads that free each other's memory fight over its lock.
pub fn try_for_each<T: Send, F: Send, E: From<F>>(
    mut items: impl Iterator<Item = Result<T, F>> + Send,
    mut take: impl FnMut(&mut T) -> Result<(), E>,
) -> Result<(), E> {
    thread::scope(|scope| {
        let (outbox, inbox) = mpsc::sync_channel(BATCHES_AHEAD);
        let (give_back, used) = mpsc::channel::<Vec<T>>();
        let maker = scope.spawn(move || {
            loop {
                let mut batch = used.try_recv().unwrap_or_else(|_| Vec::with_capacity(BATCH));
                let made = refill(&mut batch, &mut items);
                let is_last = batch.len() < BATCH;
                if outbox.send(batch).is_err() || is_last {
                    return made;
                }
            }
        });
        for mut batch in inbox {
            batch.iter_mut().try_for_each(&mut take)?;
            // The maker may have ended.
            let _ = give_back.send(batch);
        }
        Ok(maker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    })
}

fn refill<T, F>(batch: &mut Vec<T>, items: &mut impl Iterator<Item = Result<T, F>>) -> Result<(), F> {
    batch.clear();
    while batch.len() < BATCH {
        let Some(item) = items.next() else { break };
        batch.push(item?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_keep_their_order_and_a_failure_ends_an_endless_stream() {
        let mut seen = Vec::new();
        let outcome =
            try_for_each((0..).map(Ok::<i32, i32>), |&mut item| (item < 2000).then(|| seen.push(item)).ok_or(item));
        assert_eq!((outcome, seen), (Err(2000), (0..2000).collect()));
    }

    #[test]
    fn what_was_made_before_a_failure_is_taken() {
        let mut taken = 0;
        let items = (0..).map(|item| if item < 700 { Ok(()) } else { Err(item) });
        let outcome = try_for_each(items, |_| {
            taken += 1;
            Ok::<_, i32>(())
        });
        assert_eq!((outcome, taken), (Err(700), 700));
    }
}
