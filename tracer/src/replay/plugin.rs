//! What plugins reported, as items.

use foldhash::HashMap;

use crate::recording::{PluginEvent, PluginTrace};
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Builder, HostId, Item, Link, LinkEnd, Metadata, Process, ProcessId, TrackId, TrackKind, UnixNanos, Value,
};

#[derive(Default)]
pub struct Plugins {
    /// By plugin and its own number for each.
    devices: HashMap<(String, i64), ProcessId>,
    flows: HashMap<(String, u32), u64>,
}

impl Plugins {
    pub fn add(&mut self, trace: &PluginTrace, host: HostId, builder: &mut Builder) -> Result<(), SpillError> {
        let meta = &mut builder.meta;
        for device in &trace.devices {
            let process = self.device(&trace.plugin, device.id, host, meta);
            if meta[process].device.is_some() {
                meta[process].name = format!("{} {}", device.name, device.label).trim().into();
            }
        }
        for resource in &trace.resources {
            let track = self.track(&trace.plugin, resource.device, resource.id, host, meta);
            meta[track].name.get_or_insert_with(|| resource.name.clone());
        }
        for event in &trace.events {
            let track = self.track(&trace.plugin, event.device, event.resource, host, &mut builder.meta);
            if event.category == "gpu_pm_counter" {
                add_counters(event, track, builder)?;
            } else {
                let item = self.span(&trace.plugin, event, track, &mut builder.meta);
                builder.push(&item)?;
            }
        }
        Ok(())
    }

    /// An event of the host's has a traced process's id in place of a device's.
    fn device(&mut self, plugin: &str, id: i64, host: HostId, meta: &mut Metadata) -> ProcessId {
        *self.devices.entry((plugin.into(), id)).or_insert_with(|| {
            let traced = meta.processes.iter().position(|it| it.host == host && it.pid == id && it.device.is_none());
            let new = || meta.add_process(Process { device: Some(id), ..Process::new(host, id, plugin) });
            traced.map(|index| ProcessId(index as u32)).unwrap_or_else(new)
        })
    }

    fn track(&mut self, plugin: &str, device: i64, id: i64, host: HostId, meta: &mut Metadata) -> TrackId {
        let process = self.device(plugin, device, host, meta);
        meta.track(process, if meta[process].device.is_some() { TrackKind::Stream(id) } else { TrackKind::Thread(id) })
    }

    fn span(&mut self, plugin: &str, event: &PluginEvent, track: TrackId, meta: &mut Metadata) -> Item {
        let category = meta.texts.intern(&event.category);
        let body =
            if event.category == "cpu_instant_event" { Body::Instant { category } } else { Body::Span { category } };
        let name = meta.texts.intern(&event.name);
        let mut item = Item::new(track, UnixNanos(event.start_unix_nanos), UnixNanos(event.end_unix_nanos), name, body);
        for (key, value) in &event.metadata {
            let value = match serde_json::from_str::<serde_json::Value>(value) {
                Ok(json) => Value::Json(json.to_string()),
                Err(_) => Value::Text(value.clone()),
            };
            let key = meta.texts.intern(key);
            item.args.retain(|(earlier, _)| *earlier != key);
            item.args.push((key, value));
        }
        if event.metadata.iter().all(|(key, _)| key != "event id") {
            item.args.push((meta.texts.intern("event id"), Value::Int(event.id)));
        }
        if let Some(flow) = &event.flow {
            let id = *self.flows.entry((plugin.into(), flow.id)).or_insert_with(|| meta.new_link());
            let end = if flow.starts { LinkEnd::From } else { LinkEnd::To };
            item.links.push(Link { id, category: meta.texts.intern(&flow.category), end });
        }
        item
    }
}

fn add_counters(event: &PluginEvent, track: TrackId, builder: &mut Builder) -> Result<(), SpillError> {
    let time = UnixNanos(event.start_unix_nanos);
    for (key, value) in &event.metadata {
        let Ok(value) = value.trim().parse() else { continue };
        let name = builder.meta.texts.intern(format!("{} {key}", event.name).trim());
        builder.push(&Item::new(track, time, time, name, Body::Counter(value)))?;
    }
    Ok(())
}
