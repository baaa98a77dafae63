//! How far a trace can be trusted: what a Chrome trace holds under its `tracer` key.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::selection::Selection;
use crate::timeline::{GapCause, Metadata};

#[derive(Serialize)]
pub struct Evidence<'a> {
    version: &'static str,
    events: u64,
    lost: u64,
    /// The estimated share of the busiest thread's time that the probes took.
    #[serde(skip_serializing_if = "Option::is_none")]
    overhead: Option<f64>,
    gaps: Vec<Gap<'a>>,
    warnings: Vec<&'a str>,
    /// By host, where hosts have been aligned.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    clock_uncertainty_ns: BTreeMap<&'a str, u64>,
}

#[derive(Serialize)]
struct Gap<'a> {
    cause: GapCause,
    from_ns: i64,
    to_ns: i64,
    lost: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    set: Option<&'a str>,
}

impl<'a> Evidence<'a> {
    pub fn new(meta: &'a Metadata, selection: &Selection) -> Self {
        let gaps = (meta.gaps.iter())
            .filter(|gap| selection.touches(gap.from, gap.to) && gap.process.is_none_or(|own| selection.has(own)))
            .map(|gap| Gap {
                cause: gap.cause,
                from_ns: gap.from.0,
                to_ns: gap.to.0,
                lost: gap.lost,
                host: gap.process.map(|process| &*meta[meta[process].host].name),
                pid: gap.process.map(|process| meta[process].pid),
                set: gap.set.as_deref(),
            });
        let uncertainties = meta.hosts.iter().filter_map(|host| Some((&*host.name, host.clock.uncertainty_nanos?)));
        let unread: BTreeSet<_> =
            meta.processes.iter().flat_map(|process| &process.unread).map(|it| &*it.why).collect();
        Self {
            version: env!("CARGO_PKG_VERSION"),
            events: meta.events,
            lost: meta.lost,
            overhead: meta.overhead,
            gaps: gaps.collect(),
            warnings: meta.warnings.iter().map(String::as_str).chain(unread).collect(),
            clock_uncertainty_ns: uncertainties.collect(),
        }
    }
}
