//! The `.trec` file: checksummed zstd frames of [`Record`]s and hits. `docs/recording-format.md` has its bytes.

mod codec;
mod frame;
mod record;
pub mod stacks;
mod writer;

pub use codec::{Decoder, Encoder, Entry};
pub use frame::{Frame, Frames, MAGIC, ReadError};
#[cfg(feature = "lab")]
pub use frame::{file_header, seal};
pub use record::*;
pub use writer::{Store, Stream, Writer};

use crate::probe::Hit;
use crate::timeline::MonotonicNanos;

/// Where a capture's output goes. No method blocks for long, since the ring fills meanwhile.
pub trait Sink: Send {
    fn record(&mut self, record: &Record);
    fn hit(&mut self, hit: &Hit);
    /// Called between batches.
    fn tick(&mut self, now: MonotonicNanos);
    /// While this is false, hits stay in the ring, and those that do not fit are counted as lost.
    fn has_room(&self) -> bool {
        true
    }
}
