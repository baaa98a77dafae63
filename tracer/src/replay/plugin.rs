//! What plugins reported, as items.

use foldhash::HashMap;

use crate::libraries::decode::Output;
use crate::recording::{PluginEvent, PluginTrace};
use crate::timeline::{
    Body, HostId, Item, Link, LinkEnd, Metadata, Process, ProcessId, TrackId, TrackKind, UnixNanos, Value,
};

#[derive(Default)]
pub struct Plugins {
    /// By plugin and its own number for each.
    devices: HashMap<(String, i64), ProcessId>,
    flows: HashMap<(String, u32), u64>,
}

impl Plugins {
    pub fn add(&mut self, trace: &PluginTrace, host: HostId, output: &mut Output) {
        let meta = &mut output.builder.meta;
        for device in &trace.devices {
            let process = self.device(&trace.plugin, device.id, host, meta);
            if meta[process].device.is_some() {
                meta[process].name = format!("{} {}", device.name, device.label).trim().into();
            }
        }
        for resource in &trace.resources {
            let track = self.track(&trace.plugin, (resource.device, resource.id), host, meta);
            meta[track].name.get_or_insert_with(|| resource.name.clone());
        }
        trace.events.iter().for_each(|event| self.event(&trace.plugin, event, host, output));
    }

    /// An event of the host's has a traced process's id in place of a device's.
    fn device(&mut self, plugin: &str, id: i64, host: HostId, meta: &mut Metadata) -> ProcessId {
        *self.devices.entry((plugin.into(), id)).or_insert_with(|| {
            let traced = meta.processes.iter().position(|it| it.host == host && it.pid == id && it.device.is_none());
            let new = || meta.add_process(Process { device: Some(id), ..Process::new(host, id, plugin) });
            traced.map(|index| ProcessId(index as u32)).unwrap_or_else(new)
        })
    }

    fn track(&mut self, plugin: &str, (device, id): (i64, i64), host: HostId, meta: &mut Metadata) -> TrackId {
        let process = self.device(plugin, device, host, meta);
        meta.track(process, if meta[process].device.is_some() { TrackKind::Stream(id) } else { TrackKind::Thread(id) })
    }

    fn event(&mut self, plugin: &str, event: &PluginEvent, host: HostId, output: &mut Output) {
        let track = self.track(plugin, (event.device, event.resource), host, &mut output.builder.meta);
        let (start, end) = (UnixNanos(event.start_unix_nanos), UnixNanos(event.end_unix_nanos));
        if event.category == "gpu_pm_counter" {
            for (key, value) in &event.metadata {
                let Ok(value) = value.trim().parse() else { continue };
                let name = output.text(format!("{} {key}", event.name).trim());
                output.push(Item::new(track, start, start, name, Body::Counter(value)));
            }
            return;
        }
        let category = output.text(&event.category);
        let body =
            if event.category == "cpu_instant_event" { Body::Instant { category } } else { Body::Span { category } };
        let mut item = Item::new(track, start, end, output.text(&event.name), body);
        for (key, value) in &event.metadata {
            let json = serde_json::from_str::<serde_json::Value>(value).map(|json| Value::Json(json.to_string()));
            let key = output.text(key);
            item.args.retain(|(earlier, _)| *earlier != key);
            item.args.push((key, json.unwrap_or_else(|_| Value::Text(value.clone()))));
        }
        if event.metadata.iter().all(|(key, _)| key != "event id") {
            output.arg(&mut item, "event id", Some(Value::Int(event.id)));
        }
        if let Some(flow) = &event.flow {
            let id = *self.flows.entry((plugin.into(), flow.id)).or_insert_with(|| output.builder.meta.new_link());
            let end = if flow.starts { LinkEnd::From } else { LinkEnd::To };
            item.links.push(Link { id, category: output.text(&flow.category), end });
        }
        output.push(item);
    }
}
