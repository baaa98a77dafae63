//! msprof's timeline, alone or inside torch_npu's `trace_view.json`.
//!
//! Rows are known only by metadata that may come last, and events come in any order. So a first pass sorts the events,
//! and a second reads them in order of time, which also makes the result independent of their order in the file.

mod clock;
mod device;
pub mod join;
mod launches;
pub mod owner;
mod rows;

use std::hash::BuildHasher;
use std::path::PathBuf;

use clock::Clock;
use foldhash::HashSet;
use foldhash::quality::FixedState;
use launches::Launches;
use rows::{Role, Rows};
use serde_json::json;

use super::event::Event;
use super::{Document, ImportError};
use crate::import::ascend::join::{Diagnostics, Tasks};
use crate::import::line_up::Lineup;
use crate::libraries::torch::{phase_in_profile, phase_of};
use crate::text::json::repair_event;
use crate::timeline::sorter::Sorter;
use crate::timeline::{
    Body, Builder, Call, CallRole, Excerpt, FIRST_OWN_EXTERNAL_ID, Interval, Item, QueueSide, QueueTask, Rereader,
    UnixNanos, Value,
};

/// The files of one profiled process.
pub struct Profile {
    pub documents: Vec<Document>,
    /// It has its own marks, so its times need no clock reference.
    pub has_marks: bool,
    pub start_info: Option<PathBuf>,
}

/// Above the ids that a recording's operators get.
const FIRST_IMPORTED_ID: u64 = 2 * FIRST_OWN_EXTERNAL_ID;

pub fn read(
    profile: &Profile,
    builder: &mut Builder,
    tasks: &mut Tasks,
    lineup: &mut Lineup,
    diagnostics: &mut Diagnostics,
) -> Result<(), ImportError> {
    let mut is_cut = false;
    let (mut order, mut rows) = (Sorter::<(i64, u64, u32, Excerpt, bool)>::default(), Rows::default());
    let (mut launchers, mut extent) = (HashSet::default(), (i64::MAX, i64::MIN));
    for (document, file) in profile.documents.iter().zip(0..) {
        let walked = document.walk(|event, excerpt, strict| {
            let phase = event.phase();
            event.flaw(&document.source.path).into_iter().for_each(|flaw| builder.meta.warn(flaw));
            let Some(time) = event.ts.nanos().filter(|_| phase != b'M') else {
                rows.label(event);
                return Ok(());
            };
            if phase == b's' && event.cat.text() == "HostToDevice" || phase == b'X' && event.name.text().contains('@') {
                launchers.extend(event.tid.int::<i64>());
            }
            extent = (extent.0.min(time), extent.1.max(time));
            let fields = [event.name, event.pid, event.tid, event.id].map(|field| field.text());
            // Samples of one counter at one time differ only in their values.
            let values = (phase == b'C')
                .then(|| event.args())
                .map(|args| args.0.iter().map(|(key, _)| args.scalar(key).text()).collect::<Vec<_>>());
            // A task comes just before the flow that ends on it.
            let digest = FixedState::default().hash_one((fields, values, phase, event.dur.nanos())) >> 1
                | u64::from(phase != b'X') << 63;
            Ok(order.push((time, digest), &(time, digest, file, excerpt, strict))?)
        })?;
        is_cut |= walked.is_cut;
        for warning in walked.warnings {
            builder.meta.warn(warning);
        }
    }
    let clock = Clock::new(profile, &builder.meta, &launchers, rows.host_pid(), extent);
    clock.report(profile, &mut builder.meta, diagnostics);
    let owner = rows.adopt(clock.owner, &profile.documents[0].source.path, &mut builder.meta);
    builder.meta[owner].is_cut |= is_cut;

    let (mut reader, mut launches) =
        (Rereader::new(profile.documents.iter().map(|it| &it.source)), Launches::default());
    let (order, mut last) = (order.finish()?, None);
    for entry in order.iter() {
        let (time, digest, file, excerpt, strict) = entry?;
        // An export that was run twice, or slices that overlap, repeat events in another file.
        if last.is_some_and(|(key, first)| key == (time, digest) && first != file) {
            continue;
        }
        last = Some(((time, digest), file));
        let text = reader.read(file, excerpt)?;
        let repaired = if strict { None } else { repair_event(text) };
        let Ok(event) = serde_json::from_slice::<Event>(repaired.as_deref().unwrap_or(text)) else { continue };
        let (category, id) = (event.cat.text(), event.id.text());
        if category == "HostToDevice" {
            let (phase, thread) = (event.ph.text(), event.tid.int::<i64>());
            diagnostics.count("raw_host_to_device");
            diagnostics.record(
                "HOST_TO_DEVICE",
                || json!({"stage": "raw", "phase": phase, "id": id, "thread": thread, "time_ns": time}),
            );
            launches.flow(&event, time)?;
        } else {
            let Some(item) = convert(&event, time, &clock, &mut rows, builder, tasks, lineup)? else { continue };
            let connection = || event.args().scalar("connection_id").int();
            if matches!(item.body, Body::Device(_)) {
                launches.task(&event, time, item, connection())?;
                continue;
            }
            if rows.track(&event, &mut builder.meta).1 == Role::Api {
                launches.call(&event, time, connection())?;
            }
            tasks.has_marks |= matches!(item.body, Body::Queue(_));
            builder.push(&item)?;
        }
    }
    launches.resolve(&clock, owner, builder, tasks, diagnostics)
}

/// `None` for an event that needs no more than has been done with it here.
fn convert(
    event: &Event,
    time: i64,
    clock: &Clock,
    rows: &mut Rows,
    builder: &mut Builder,
    tasks: &mut Tasks,
    lineup: &mut Lineup,
) -> Result<Option<Item>, ImportError> {
    let (phase, name, category, args) = (event.phase(), event.name.text(), event.cat.text(), event.args());
    // The other flows are made again from what they join.
    if !matches!(phase, b'X' | b'C' | b'i' | b'I') {
        return Ok(None);
    }
    let (meta, start) = (&mut builder.meta, clock.shown(time));
    let (track, role) = rows.track(event, meta);
    let end: UnixNanos = start.plus(event.dur.nanos().unwrap_or(0).max(0) as u64);
    if phase == b'C' {
        for (key, value) in args.0.iter().filter_map(|(key, _)| Some((key, args.scalar(key).int::<f64>()?))) {
            let name =
                builder.meta.texts.intern(&if args.0.len() == 1 { name.to_string() } else { format!("{name} {key}") });
            builder.push(&Item::new(track, start, start, name, Body::Counter(value)))?;
        }
        return Ok(None);
    }
    let queue = |side| Body::Queue(QueueTask { side, number: args.scalar("correlation_id").int(), external_id: None });
    let mut own_id = || args.scalar("External id").int().or_else(|| Some(FIRST_IMPORTED_ID + tasks.new_operator()));
    let body = match (phase, &*category) {
        (b'X', "cpu_op") if phase_of(&name).is_some() => Body::Range { external_id: own_id(), phase: phase_of(&name) },
        (b'X', "cpu_op") => Body::Operator { external_id: own_id(), phase: phase_in_profile(&name) },
        (b'X', "enqueue") => queue(QueueSide::Enqueue),
        (b'X', "dequeue") => queue(QueueSide::Dequeue),
        (b'X', _) if role == Role::Device || role == Role::Communication && device::is_collective(&name) => {
            let mut task = device::task(event, role, &name, &args);
            if role == Role::Communication
                && let Some(collective) = device::collective(&name, &args, rows.owner(), meta, lineup)
            {
                // Its number is final, so the lineup only tells whose clock differs.
                if collective.seq.is_some() {
                    lineup.add(&collective, Interval::new(start, end), None);
                }
                task.collective = Some(Box::new(collective));
            }
            Body::Device(task)
        }
        (b'X', "") if role == Role::Api && name.starts_with("AscendCL@aclrtSynchronize") => {
            let category = meta.texts.intern("privateuse1_runtime");
            Body::Call(Call::new(meta.texts.intern("CANN"), category, CallRole::Synchronize))
        }
        (b'X', "") => {
            Body::Span { category: meta.texts.intern(if role == Role::Api { "privateuse1_runtime" } else { "ascend" }) }
        }
        (b'X', _) => Body::Span { category: meta.texts.intern(&category) },
        _ => Body::Instant { category: meta.texts.intern(&category) },
    };
    let mut item = Item::new(track, start, end, meta.texts.intern(&name), body);
    let kept = args.0.iter().filter(|(key, _)| !matches!(&**key, "External id" | "correlation_id"));
    item.args = kept.map(|(key, value)| (meta.texts.intern(key), Value::from_json(value.get()))).collect();
    item.args.sort_by(|a, b| meta.texts[a.0].cmp(&meta.texts[b.0]));
    item.args.dedup_by_key(|(key, _)| *key);
    Ok(Some(item))
}
