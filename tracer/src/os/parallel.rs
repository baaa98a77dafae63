//! Spreads pieces of work over the cores.
//!
//! The threads are made for each call, since a pool's would keep the user ids of whoever made them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Each holds buffers of some megabytes, and the tracer may share its host with a job.
const MAX_THREADS: usize = 8;

pub fn threads() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

/// What `work` makes of each piece, in their order. After a failure no more pieces are begun.
pub fn try_map<P: Sync, T: Send, E: Send>(pieces: &[P], work: impl Fn(&P) -> Result<T, E> + Sync) -> Result<Vec<T>, E> {
    let next = AtomicUsize::new(0);
    let take_pieces = || {
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Relaxed);
            let Some(piece) = pieces.get(index) else { return done };
            let result = work(piece);
            if result.is_err() {
                next.store(pieces.len(), Relaxed);
            }
            done.push((index, result));
        }
    };
    let mut done = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, take_pieces).ok();
        let helpers: Vec<_> = (1..threads().min(pieces.len())).filter_map(spawn).collect();
        let mut done = take_pieces();
        for helper in helpers {
            done.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}
