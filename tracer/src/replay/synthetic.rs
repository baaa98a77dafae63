//! The recording of a made-up NCCL job, for tests and benchmarks. Its last rank takes a quarter longer to get from one
//! allreduce to the next, and the others wait for it at the end of each round.

use std::sync::Arc;

use crate::probe::{Description, Edge, Hit, SiteDescription, Value};
use crate::recording::{HostRecord, ProcessRecord, Record, Sink};
use crate::timeline::{ClockReading, MonotonicNanos, RawNanos, UnixNanos};

const STEP_NANOS: u64 = 10_000_000;
/// Collectives from one wait for the device to the next.
const ROUND: u64 = 50;

pub struct Job {
    pub ranks: u32,
    pub collectives: u64,
}

impl Job {
    /// Eight ranks to a host, at the agent's two hits a collective.
    pub fn record(&self, host: u32, sink: &mut impl Sink) {
        let clock =
            ClockReading { monotonic: MonotonicNanos(0), raw: RawNanos(0), wall: UnixNanos(1_800_000_000_000_000_000) };
        sink.record(&Record::Host(HostRecord {
            name: format!("n{host}"),
            boot_id: format!("boot{host}"),
            kernel: String::new(),
            arch: String::new(),
            tracer: String::new(),
            clock,
            rolling: false,
        }));
        let site = |name: &str, role: &str, fields: &[&str]| {
            let fields = fields.iter().map(|&field| field.into()).collect();
            SiteDescription { name: name.into(), role: role.into(), edge: Edge::Point, function: 0, fields }
        };
        let fields = ["count", "dtype", "stream", "op", "hash", "rank", "size", "comm", "seq"];
        let sites = vec![site("ncclAllReduce", "allreduce", &fields), site("ncclLaunchKernel", "launch", &["comm"])];
        let facts = [("unique_hashes".into(), 1)].into();
        let description =
            Description { library: "nccl".into(), set: "nccl".into(), sites, facts, ..Description::default() };
        sink.record(&Record::Probes { id: 0, description: Arc::new(description) });
        let wait = |edge| SiteDescription { edge, ..site("cudaStreamSynchronize", "synchronize", &[]) };
        let sites = vec![wait(Edge::Entry), wait(Edge::Exit)];
        let description = Description { library: "cuda".into(), set: "sync".into(), sites, ..Description::default() };
        sink.record(&Record::Probes { id: 1, description: Arc::new(description) });
        let ranks = host * 8..self.ranks.min(host * 8 + 8);
        for id in ranks.clone() {
            let environment =
                [("RANK", id), ("WORLD_SIZE", self.ranks)].map(|(key, value)| (key.into(), value.to_string())).into();
            let labels = [("job".into(), format!("made-up-{}", self.ranks))].into();
            sink.record(&Record::Process(ProcessRecord {
                id,
                pid: 100 + id,
                inner_pid: 100 + id,
                environment,
                labels,
                ..ProcessRecord::default()
            }));
            for (probes, attachment) in [(0, id), (1, self.ranks + id)] {
                sink.record(&Record::Attach { id: attachment, process: id, probes });
                sink.record(&Record::On { attachment, time: MonotonicNanos(0) });
            }
        }
        for seq in 0..self.collectives {
            for rank in ranks.clone() {
                let jitter = (seq * 1024 + u64::from(rank)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
                let spacing = if rank + 1 == self.ranks { STEP_NANOS } else { STEP_NANOS * 4 / 5 };
                let time = seq / ROUND * ROUND * STEP_NANOS + (seq % ROUND + 1) * spacing + jitter - STEP_NANOS / 2;
                let values =
                    [1024 + seq % 7, 7, 0x5000, 0, 0xfeed, rank.into(), self.ranks.into(), 0x9000, seq].map(Value::Int);
                let hit = Hit {
                    attachment: rank,
                    site: 0,
                    tid: 100 + rank,
                    time: MonotonicNanos(time),
                    frame: 0x7000,
                    values: &values,
                };
                sink.hit(&hit);
                sink.hit(&Hit {
                    site: 1,
                    time: MonotonicNanos(time + 3000 + jitter % 512),
                    frame: 0x6000,
                    values: &values[7..8],
                    ..hit
                });
                if seq % ROUND == ROUND - 1 {
                    let wait =
                        Hit { attachment: self.ranks + rank, time: MonotonicNanos(time + 9000), values: &[], ..hit };
                    sink.hit(&wait);
                    sink.hit(&Hit { site: 1, time: MonotonicNanos((seq + 1) * STEP_NANOS - STEP_NANOS / 4), ..wait });
                }
            }
            sink.tick(MonotonicNanos(seq * STEP_NANOS));
        }
        sink.record(&Record::End { time: MonotonicNanos(self.collectives * STEP_NANOS), overhead: None });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;

    use super::*;
    use crate::recording::{Stream, Writer};
    use crate::timeline::Body;

    #[derive(Debug, Clone, Copy, PartialEq)]
    struct Call {
        start: UnixNanos,
        rank: Option<u32>,
        elements: Option<u64>,
        seq: Option<u64>,
    }

    struct Replayed {
        calls: Vec<Call>,
        has_warning: bool,
    }

    fn replay(bytes: &[u8]) -> Option<Replayed> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let (builder, _) = crate::replay::load(&[file.path().into()], &Default::default(), None, |_| false).ok()?;
        let timeline = builder.finish().unwrap();
        let calls = timeline.items().map(Result::unwrap).filter_map(|item| {
            let Body::Collective(call) = item.body else { return None };
            let rank = timeline.meta[call.member?].rank;
            Some(Call { start: item.start, rank, elements: call.elements_in, seq: call.seq })
        });
        Some(Replayed { calls: calls.collect(), has_warning: !timeline.meta.warnings.is_empty() })
    }

    /// A recording of six frames.
    static WHOLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::new(Stream(file.reopen().unwrap())).unwrap();
        Job { ranks: 2, collectives: 300 }.record(0, &mut writer);
        writer.finish().unwrap();
        std::fs::read(file).unwrap()
    });

    static TRUE_CALLS: LazyLock<Vec<Call>> = LazyLock::new(|| {
        let replayed = replay(&WHOLE).unwrap();
        assert_eq!(replayed.calls.len(), 600);
        assert!(!replayed.has_warning);
        assert!(replayed.calls.iter().all(|call| call.elements == Some(1024 + call.seq.unwrap() % 7)));
        replayed.calls
    });

    /// A number may go missing at the edge of a gap, and is never another.
    fn is_true(call: &Call) -> bool {
        TRUE_CALLS.iter().any(|real| call == real || *call == Call { seq: None, ..*real })
    }

    proptest! {
        #![proptest_config(crate::seeded(150))]

        #[test]
        fn a_cut_recording_gives_its_whole_frames_and_a_warning(at in any::<prop::sample::Index>()) {
            let length = at.index(WHOLE.len());
            let Some(replayed) = replay(&WHOLE[..length]) else {
                prop_assert!(length < WHOLE.len() / 3);
                return Ok(());
            };
            prop_assert!(replayed.has_warning);
            prop_assert!(replayed.calls.iter().all(is_true));
            prop_assert!(replayed.calls.len() + 220 >= 600 * length / WHOLE.len());
        }

        #[test]
        fn a_changed_byte_costs_one_frame_and_yields_no_wrong_event(at in any::<prop::sample::Index>(), change in 1..=255u8) {
            let at = at.index(WHOLE.len());
            let mut bytes = WHOLE.clone();
            bytes[at] ^= change;
            // Bytes 4 to 7 are the format's version.
            let Some(replayed) = replay(&bytes) else {
                prop_assert!((4..8).contains(&at));
                return Ok(());
            };
            prop_assert!(replayed.has_warning);
            prop_assert!(replayed.calls.iter().all(is_true));
            prop_assert!(replayed.calls.len() >= 600 - 102, "{} calls", replayed.calls.len());
        }
    }
}
