//! The formulas of nccl-tests.

use super::{Collective, CollectiveKind, Metadata, Timing};

/// What one collective moves, in bytes. Sums of these over sums of device time give a mean bandwidth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Traffic {
    /// The size of the whole message; over time, the algorithm bandwidth.
    pub algorithm: f64,
    /// What crosses each rank's link; over time, the bus bandwidth. Unknown where it needs an unknown group size.
    pub bus: Option<f64>,
}

/// In GB/s, which is bytes a nanosecond.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth {
    pub algorithm: f64,
    pub bus: Option<f64>,
}

impl Collective {
    pub fn traffic(&self, meta: &Metadata) -> Option<Traffic> {
        self.traffic_among(self.member.and_then(|member| meta[member].size))
    }

    /// The bandwidth of a span of this length. The host's times have none.
    pub fn bandwidth(&self, nanos: u64, meta: &Metadata) -> Option<Bandwidth> {
        let traffic =
            self.traffic(meta).filter(|_| matches!(self.timing, Timing::Device | Timing::Network) && nanos > 0)?;
        let nanos = nanos as f64;
        Some(Bandwidth { algorithm: traffic.algorithm / nanos, bus: traffic.bus.map(|bytes| bytes / nanos) })
    }

    fn traffic_among(&self, ranks: Option<u32>) -> Option<Traffic> {
        use CollectiveKind::*;
        let ranks = ranks.filter(|&ranks| ranks > 0).map(f64::from);
        let others = ranks.map(|ranks| (ranks - 1.0) / ranks);
        // Only the root of a gather or scatter holds the whole message, but every rank knows its own share.
        let whole = |share: Option<u64>| Some(share? as f64 * f64::from(self.dtype?.size) * ranks?);
        let (algorithm, factor) = match self.kind {
            AllReduce => (self.bytes()? as f64, others.map(|others| 2.0 * others)),
            AllGather | AllGatherV | ReduceScatter | ReduceScatterV | AllToAll | AllToAllV => {
                (self.bytes()? as f64, others)
            }
            Gather => (whole(self.elements_in)?, others),
            Scatter => (whole(self.elements_out)?, others),
            Broadcast | Reduce | Send | Recv => (self.bytes()? as f64, Some(1.0)),
            Barrier | BatchSendRecv | FanIn | FanOut | GatherV | ScatterV => return None,
        };
        Some(Traffic { algorithm, bus: factor.map(|factor| algorithm * factor) })
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Dtype, Text};
    use super::*;

    #[test]
    fn each_kind_has_the_size_and_factor_of_nccl_tests() {
        use CollectiveKind::*;
        // A count of 100 floats among 4 ranks.
        for (kind, given, got, algorithm, bus) in [
            (AllReduce, 100, 100, 400.0, 600.0),
            (AllGather, 100, 400, 1600.0, 1200.0),
            (ReduceScatter, 400, 100, 1600.0, 1200.0),
            (AllToAll, 400, 400, 1600.0, 1200.0),
            (Gather, 100, 0, 1600.0, 1200.0),
            (Scatter, 0, 100, 1600.0, 1200.0),
            (Broadcast, 100, 100, 400.0, 400.0),
            (Send, 100, 0, 400.0, 400.0),
        ] {
            let collective = Collective {
                dtype: Some(Dtype { name: Text(0), size: 4 }),
                elements_in: Some(given),
                elements_out: Some(got),
                ..Collective::new(Text(0), kind, Timing::Device)
            };
            assert_eq!(collective.traffic_among(Some(4)), Some(Traffic { algorithm, bus: Some(bus) }), "{kind:?}");
        }
    }
}
