//! Finds a collective that recurs once a step, for a job whose steps no optimizer marks.

use foldhash::HashMap;

use super::Signature;
use crate::timeline::{MemberId, UnixNanos};

const MAX_SORTS: usize = 256;
const MAX_BEATS: usize = 1 << 16;
/// Fewer are too few to show a change.
const MIN_BEATS: usize = 6;

/// When one rank entered each sort of collective.
#[derive(Default)]
pub struct Beats(HashMap<(Option<MemberId>, Signature), Vec<UnixNanos>>);

impl Beats {
    /// Calls come in order of time.
    pub fn see(&mut self, member: Option<MemberId>, signature: Signature, time: UnixNanos) {
        if self.0.len() >= MAX_SORTS {
            return;
        }
        let beats = self.0.entry((member, signature)).or_default();
        if beats.len() < MAX_BEATS {
            beats.push(time);
        }
    }

    /// The times of the rarest sort that recurs through most of the recording.
    pub fn rarest(self) -> Vec<UnixNanos> {
        let recurring: Vec<_> = self.0.into_values().filter(|beats| beats.len() >= MIN_BEATS).collect();
        let span = |beats: &[UnixNanos]| beats[beats.len() - 1].since(beats[0]);
        let longest = recurring.iter().map(|beats| span(beats)).max().unwrap_or(0);
        let lasting = recurring.into_iter().filter(|beats| span(beats) >= longest / 4 * 3);
        lasting.min_by_key(|beats| (beats.len(), beats[0])).unwrap_or_default()
    }
}
