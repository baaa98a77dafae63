//! From msprof's wall times back to the raw clock that it measured, and from there to a recording's clock.

use std::io::Read;
use std::path::Path;

use foldhash::HashSet;
use serde_json::json;

use super::Profile;
use crate::import::ascend::join::Diagnostics;
use crate::import::walk::start;
use crate::target::files::open_regular;
use crate::text::json::Fields;
use crate::timeline::{HostClock, Metadata, ProcessId, RawNanos, TrackKind, UnixNanos};

/// How far outside a recording a profile may lie, and still be of the same boot.
const NEAR_NANOS: u64 = 600_000_000_000;

pub struct Clock {
    /// The recorded process that was profiled.
    pub owner: Option<ProcessId>,
    /// A moment in wall microseconds and in raw nanoseconds, or why there is none.
    reference: Result<(i64, u64), String>,
    host: Option<HostClock>,
    has_marks: bool,
}

fn reference(path: &Path) -> Result<(i64, u64), String> {
    let mut text = Vec::new();
    let read = open_regular(path).and_then(|file| file.take(1 << 20).read_to_end(&mut text));
    read.map_err(|cause| format!("{} cannot be read: {cause}", path.display()))?;
    let fields = Fields::parse(&text[start(&text)..]);
    let values = fields.scalar("collectionTimeBegin").int().zip(fields.scalar("clockMonotonicRaw").int());
    values
        .filter(|&(wall, raw)| wall > 0 && raw > 0)
        .ok_or_else(|| format!("{} has no collectionTimeBegin and clockMonotonicRaw", path.display()))
}

impl Clock {
    /// `launchers` are the threads that launched tasks, and `extent` is the profile's own.
    pub fn new(
        profile: &Profile,
        meta: &Metadata,
        launchers: &HashSet<i64>,
        pid: Option<i64>,
        extent: (i64, i64),
    ) -> Self {
        let reference = profile.start_info.as_deref().map_or(Err("there is no start_info".into()), reference);
        let mut clock = Self { owner: None, reference, host: None, has_marks: profile.has_marks };
        let threads =
            meta.tracks.iter().filter(|track| matches!(track.kind, TrackKind::Thread(tid) if launchers.contains(&tid)));
        let mut owners: Vec<_> = threads
            .map(|track| track.process)
            .filter(|&id| !meta[id].observed.is_empty() && !profile.has_marks)
            .collect();
        owners.sort_unstable();
        owners.dedup();
        // Containers and hosts repeat thread ids.
        let is_near = |id: &ProcessId| {
            let readings = &meta[meta[*id].host].clock.readings;
            let bounds = clock.raw(extent.0).zip(clock.raw(extent.1)).zip(readings.first().zip(readings.last()));
            bounds.is_some_and(|((from, to), (first, last))| {
                from.0 <= last.raw.0.saturating_add(NEAR_NANOS) && first.raw.0 <= to.0.saturating_add(NEAR_NANOS)
            })
        };
        for clue in [&is_near as &dyn Fn(&ProcessId) -> bool, &|id| Some(meta[*id].inner_pid) == pid] {
            if owners.iter().any(clue) {
                owners.retain(clue);
            }
        }
        if let [only] = owners[..] {
            clock.owner = Some(only);
            clock.host = Some(meta[meta[only].host].clock.clone());
        }
        clock
    }

    pub fn raw(&self, time: i64) -> Option<RawNanos> {
        let &(wall, raw) = self.reference.as_ref().ok()?;
        raw.checked_add_signed(time.checked_sub(wall.checked_mul(1000)?)?).map(RawNanos)
    }

    /// The time on the clock of the marks, where that can be had.
    pub fn convert(&self, time: i64) -> Option<UnixNanos> {
        if self.has_marks { Some(UnixNanos(time)) } else { self.host.as_ref()?.unix_of_raw(self.raw(time)?) }
    }

    pub fn shown(&self, time: i64) -> UnixNanos {
        self.convert(time).unwrap_or(UnixNanos(time))
    }

    /// Why times cannot be converted.
    pub fn failure(&self) -> Option<&str> {
        match (&self.reference, &self.host) {
            _ if self.has_marks => None,
            (Err(why), _) => Some(why),
            (_, None) => Some("no one recorded process has the threads that launched its tasks"),
            _ => None,
        }
    }

    pub fn report(&self, profile: &Profile, meta: &mut Metadata, diagnostics: &mut Diagnostics) {
        let (path, values) = (&profile.documents[0].source.path, self.reference.as_ref().ok());
        if let Some(why) = self.failure().filter(|_| meta.events > 0) {
            meta.warn(format!("the device tasks of {} are not linked: {why}", path.display()));
        }
        diagnostics.record("CLOCK_REFERENCE", || {
            json!({
                "source": if self.has_marks { path } else { profile.start_info.as_ref().unwrap_or(path) }.to_string_lossy(),
                "collectionTimeBegin": values.map(|it| it.0),
                "clockMonotonicRaw": values.map(|it| it.1),
                "offset_ns": if self.has_marks { Some(0) } else { values.map(|&(wall, raw)| (raw as i64).saturating_sub(wall.saturating_mul(1000))) },
                "valid": self.failure().is_none(),
                "reason": self.failure(),
            })
        });
    }
}
