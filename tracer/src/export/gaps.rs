//! Gaps in the evidence, made visible: an empty stretch of a trace must not pass for an idle one.

use crate::timeline::{Body, GapCause, Host, Item, Metadata, Process, TrackKind, Value};

/// A span for each gap, on a row of the process concerned.
pub fn as_items(meta: &mut Metadata) -> Vec<Item> {
    let mut everyone = None;
    let mut items = Vec::new();
    for gap in meta.gaps.clone() {
        let process = gap.process.unwrap_or_else(|| {
            *everyone.get_or_insert_with(|| {
                let host = meta.add_host(Host::default());
                meta.add_process(Process::new(host, -1, "all processes"))
            })
        });
        let track = meta.track(process, TrackKind::Named("gaps".into()));
        let name = meta.texts.intern(match gap.cause {
            GapCause::Lost => "gap: events lost",
            GapCause::LibraryLoaded => "gap: library not yet probed",
            GapCause::ProcessStarted => "gap: process not yet probed",
            GapCause::Paused => "gap: probes paused",
            GapCause::Debugger => "gap: debugger attached",
            GapCause::Blocked => "gap: probes could not be placed",
            GapCause::Damaged => "gap: recording damaged",
            GapCause::Unknown => "gap",
        });
        let mut item = Item::new(track, gap.from, gap.to, name, Body::Span { category: meta.texts.intern("gap") });
        item.args.extend(gap.set.map(|set| (meta.texts.intern("probe set"), Value::Text(set))));
        item.args.extend((gap.lost > 0).then(|| (meta.texts.intern("lost"), Value::Uint(gap.lost))));
        items.push(item);
    }
    items
}
