//! The second pass over a profile, which makes items of its events in order of time.

use serde_json::json;

use super::clock::Clock;
use super::device;
use super::entries::{Entry, Flow, Kind, Shown};
use super::join::{Diagnostics, Tasks};
use super::launches::{ApiCall, Launches};
use super::rows::{Lane, Role, Rows};
use crate::import::line_up::Lineup;
use crate::libraries::torch::{phase_in_profile, phase_of};
use crate::text::json::Fields;
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Builder, Call, CallRole, FIRST_OWN_EXTERNAL_ID, Interval, Item, QueueSide, QueueTask, Texts, TrackId,
    UnixNanos, Value,
};

/// Above the ids that a recording's operators get.
const FIRST_IMPORTED_ID: u64 = 2 * FIRST_OWN_EXTERNAL_ID;

pub struct Converter<'a> {
    /// Those of the entries.
    pub texts: &'a Texts,
    pub clock: &'a Clock,
    pub rows: Rows,
    pub launches: Launches,
    pub builder: &'a mut Builder,
    pub tasks: &'a mut Tasks,
    pub lineup: &'a mut Lineup,
    pub diagnostics: &'a mut Diagnostics,
}

/// A span or an instant, with its row and its time on the timeline.
struct Placed<'a> {
    name: &'a str,
    category: &'a str,
    args: Fields<'a>,
    lane: Lane,
    role: Role,
    time: Interval,
}

impl Converter<'_> {
    /// `time` is the profile's own.
    pub fn take(&mut self, time: i64, entry: &Entry) -> Result<(), SpillError> {
        match &entry.kind {
            Kind::Flow(flow) => self.flow(time, entry.lane, flow),
            Kind::Shown(shown) => self.shown(time, entry.lane, shown),
        }
    }

    fn flow(&mut self, time: i64, lane: Lane, flow: &Flow) -> Result<(), SpillError> {
        let thread = self.rows.thread(lane);
        self.diagnostics.count("raw_host_to_device");
        self.diagnostics.record("HOST_TO_DEVICE", || {
            let phase = flow.phase as char;
            json!({"stage": "raw", "phase": phase, "id": flow.id_text, "thread": thread, "time_ns": time})
        });
        if flow.phase == b's' {
            self.launches.flow_start(flow.id, thread, time)
        } else {
            self.launches.flow_end(flow.id, lane, time)
        }
    }

    fn shown(&mut self, time: i64, lane: Lane, shown: &Shown) -> Result<(), SpillError> {
        let name = &self.texts[shown.name];
        let category = &self.texts[shown.category];
        let args = Fields::parse_text(&shown.args);
        let (track, role) = self.rows.track(lane, category, &mut self.builder.meta);
        let start = self.clock.shown(time);
        if shown.phase == b'C' {
            return self.counters(track, start, name, &args);
        }

        let event = Placed { name, category, args, lane, role, time: Interval::new(start, start.plus(shown.duration)) };
        let body = if shown.phase == b'X' {
            self.span(&event)
        } else {
            Body::Instant { category: self.builder.meta.texts.intern(category) }
        };
        let texts = &mut self.builder.meta.texts;
        let mut item = Item::new(track, start, event.time.to, texts.intern(name), body);
        for (key, value) in &event.args.0 {
            if !matches!(&**key, "External id" | "correlation_id") {
                item.args.push((texts.intern(key), Value::from_json(value.get())));
            }
        }
        item.args.sort_by(|a, b| texts[a.0].cmp(&texts[b.0]));
        item.args.dedup_by_key(|(key, _)| *key);

        let connection = || event.args.scalar("connection_id").int();
        if matches!(item.body, Body::Device(_)) {
            return self.launches.task(lane, time, item, connection());
        }
        if role == Role::Api {
            let thread = self.rows.thread(lane);
            self.launches.call(ApiCall { name, thread, time, connection: connection() })?;
        }
        self.tasks.has_marks |= matches!(item.body, Body::Queue(_));
        self.builder.push(&item)
    }

    fn counters(&mut self, track: TrackId, time: UnixNanos, name: &str, args: &Fields) -> Result<(), SpillError> {
        for (key, _) in &args.0 {
            let Some(value) = args.scalar(key).int() else { continue };
            let name = if args.0.len() == 1 { name.to_string() } else { format!("{name} {key}") };
            let name = self.builder.meta.texts.intern(&name);
            self.builder.push(&Item::new(track, time, time, name, Body::Counter(value)))?;
        }
        Ok(())
    }

    fn span(&mut self, event: &Placed) -> Body {
        let &Placed { name, role, .. } = event;
        let queue = |side| {
            Body::Queue(QueueTask { side, number: event.args.scalar("correlation_id").int(), external_id: None })
        };
        let texts = &mut self.builder.meta.texts;
        match event.category {
            "cpu_op" => self.operator(event),
            "enqueue" => queue(QueueSide::Enqueue),
            "dequeue" => queue(QueueSide::Dequeue),
            _ if role == Role::Device || role == Role::Communication && device::is_collective(name) => self.task(event),
            "" if role == Role::Api && name.starts_with("AscendCL@aclrtSynchronize") => {
                let category = texts.intern("privateuse1_runtime");
                Body::Call(Call::new(texts.intern("CANN"), category, CallRole::Synchronize))
            }
            "" if role == Role::Api => Body::Span { category: texts.intern("privateuse1_runtime") },
            "" => Body::Span { category: texts.intern("ascend") },
            category => Body::Span { category: texts.intern(category) },
        }
    }

    fn operator(&mut self, event: &Placed) -> Body {
        let given_id = event.args.scalar("External id").int();
        let external_id = given_id.or_else(|| Some(FIRST_IMPORTED_ID + self.tasks.new_operator()));
        match phase_of(event.name) {
            phase @ Some(_) => Body::Range { external_id, phase },
            None => Body::Operator { external_id, phase: phase_in_profile(event.name) },
        }
    }

    fn task(&mut self, event: &Placed) -> Body {
        let mut task = device::task(event.role, event.name, &event.args, self.rows.thread(event.lane));
        if event.role == Role::Communication
            && let Some(collective) =
                device::collective(event.name, &event.args, self.rows.owner(), &mut self.builder.meta, self.lineup)
        {
            // Its number is final, so the lineup only tells whose clock differs.
            if collective.seq.is_some() {
                self.lineup.add(&collective, event.time, None);
            }
            task.collective = Some(Box::new(collective));
        }
        Body::Device(task)
    }
}
