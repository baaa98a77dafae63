//! The calls that the ranks remember from before their probes, on a row of their own.

use std::collections::BTreeSet;

use crate::timeline::history::{Operation, PastCall, Tensor};
use crate::timeline::{Body, Item, Metadata, ProcessId, Standing, TrackKind, Value};

/// They have keys of their own, so that a reader which counts the traced collectives does not count these.
pub fn as_items(meta: &mut Metadata) -> Vec<Item> {
    let snapshots = std::mem::take(&mut meta.snapshots);
    let mut seen = BTreeSet::new();
    let mut items = Vec::new();
    for snapshot in snapshots.iter().rev() {
        let probed_since = meta[snapshot.process].observed.iter().map(|observed| observed.from).min();
        for standing in &snapshot.look.members {
            for (call, operation) in standing.history.iter().flat_map(|history| history.iter()) {
                let is_before_probes = probed_since.is_none_or(|since| call.created < since);
                if is_before_probes && seen.insert((standing.member, call.number, call.created)) {
                    items.push(item(meta, snapshot.process, standing, call, operation));
                }
            }
        }
    }
    meta.snapshots = snapshots;
    items
}

/// It has no length: the framework notices the end of a call up to a tenth of a second late.
fn item(meta: &mut Metadata, process: ProcessId, standing: &Standing, call: &PastCall, operation: &Operation) -> Item {
    let track = meta.track(process, TrackKind::Named("history".into()));
    let body = Body::Span { category: meta.texts.intern("history") };
    let name = meta.texts.intern(&format!("history: {}", operation.name));
    let mut item = Item::new(track, call.created, call.created, name, body);
    let text = |text: &str| Value::Text(text.into());
    let sizes = |tensors: &[Tensor]| {
        Value::Json(tensors.iter().map(|it| it.sizes.clone()).collect::<serde_json::Value>().to_string())
    };
    let dtypes = |tensors: &[Tensor]| {
        Value::Json(tensors.iter().map(|it| it.dtype.clone()).collect::<serde_json::Value>().to_string())
    };
    let group = standing.process_group.as_ref();
    let arguments = [
        ("history", Some(Value::Bool(true))),
        ("collective", operation.kind().map(|kind| text(kind.name()))),
        ("group", group.map(|group| text(&group.name))),
        ("group_description", group.map(|group| text(&group.description))),
        ("seq", call.seq.map(Value::Uint)),
        ("p2p_seq", call.transfer_seq.map(Value::Uint)),
        ("peer", operation.peer.map(|peer| Value::Uint(peer.into()))),
        ("input_sizes", Some(sizes(&operation.inputs))),
        ("output_sizes", Some(sizes(&operation.outputs))),
        ("input_dtypes", Some(dtypes(&operation.inputs))),
        ("output_dtypes", Some(dtypes(&operation.outputs))),
        ("state", Some(text(call.state.name()))),
        ("found_complete_after_us", call.completed.map(|time| Value::Uint(time.since(call.created) / 1000))),
        ("issued_at", operation.issuer.as_ref().map(|frame| text(&frame.short_place()))),
    ];
    for (key, value) in arguments {
        item.args.extend(value.map(|value| (meta.texts.intern(key), value)));
    }
    item
}
