//! Work on a thread of its own, which a main loop can ask after without waiting.

use std::sync::mpsc::{self, TryRecvError};
use std::task::Poll;
use std::thread;
use std::time::Instant;

/// Dropping it leaves the work to end by itself. Its result is `None` if there was no thread to be had, or it panicked.
pub struct Task<T>(mpsc::Receiver<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (outbox, result) = mpsc::channel();
        // A failure drops the sender, which is how the receiver learns of it.
        let _ = thread::Builder::new().name(name.into()).spawn(move || drop(outbox.send(work())));
        Self(result)
    }

    pub fn poll(&self) -> Poll<Option<T>> {
        match self.0.try_recv() {
            Ok(result) => Poll::Ready(Some(result)),
            Err(TryRecvError::Disconnected) => Poll::Ready(None),
            Err(TryRecvError::Empty) => Poll::Pending,
        }
    }

    pub fn wait(self) -> Option<T> {
        self.0.recv().ok()
    }

    /// Also `None` once the deadline has passed.
    pub fn wait_until(self, deadline: Instant) -> Option<T> {
        self.0.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
    }
}
