//! The category and arguments of each kind of item, in Kineto's words.

use crate::timeline::network::Network;
use crate::timeline::{
    Body, Collective, CollectiveKind, DeviceTaskKind, Ending, Item, MemberId, Metadata, QueueSide, Value,
};

#[derive(Clone, Copy)]
pub enum Key<'a> {
    /// One of the format's own, which needs no escaping.
    Fixed(&'static str),
    Other(&'a str),
}

#[derive(Clone, Copy)]
pub enum Arg<'a> {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(&'a str),
    Json(&'a str),
}

impl<'a> From<&'a Value> for Arg<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::Bool(value) => Self::Bool(*value),
            Value::Int(value) => Self::Int(*value),
            Value::Uint(value) => Self::Uint(*value),
            Value::Float(value) => Self::Float(*value),
            Value::Text(value) => Self::Text(value),
            Value::Json(value) => Self::Json(value),
        }
    }
}

pub fn category<'a>(meta: &'a Metadata, item: &Item) -> &'a str {
    match &item.body {
        Body::Collective(_) => "collective_comm",
        Body::Call(call) => &meta.texts[call.category],
        Body::Queue(task) => match task.side {
            QueueSide::Enqueue => "enqueue",
            QueueSide::Dequeue => "dequeue",
        },
        Body::Operator { .. } => "cpu_op",
        Body::Range { .. } => "user_annotation",
        Body::Function => "function",
        Body::Device(task) => match task.kind {
            DeviceTaskKind::Kernel => "kernel",
            DeviceTaskKind::Memcpy => "gpu_memcpy",
            DeviceTaskKind::Memset => "gpu_memset",
            DeviceTaskKind::Communication => "collective_comm",
        },
        Body::Network(network) => match **network {
            Network::Collective(_) => "collective_network",
            Network::Leg(..) => "connection",
            Network::Watch(..) => "connection_samples",
        },
        Body::Sample(_) => "sample",
        Body::Counter(_) => "counter",
        Body::Span { category } | Body::Instant { category } => &meta.texts[*category],
    }
}

/// Hands each argument to `take`, and each key once: the item's own win over those of its body.
pub fn args(meta: &Metadata, item: &Item, take: impl FnMut(Key, Arg)) {
    let mut args = Args { meta, item, take };
    args.body();
    match item.ending {
        Ending::Seen => {}
        Ending::Unfinished => args.flag("unfinished", true),
        Ending::Unwound => args.flag("unwound", true),
        Ending::Unseen => args.flag("end unseen", true),
        Ending::NotProbed => args.flag("entry only", true),
    }
    for (key, value) in &item.args {
        (args.take)(Key::Other(&meta.texts[*key]), value.into());
    }
}

struct Args<'a, F> {
    meta: &'a Metadata,
    item: &'a Item,
    take: F,
}

impl<F: FnMut(Key, Arg)> Args<'_, F> {
    #[inline]
    fn put(&mut self, key: &'static str, value: Option<Arg>) {
        if let Some(value) = value
            && !self.item.args.iter().any(|(own, _)| &self.meta.texts[*own] == key)
        {
            (self.take)(Key::Fixed(key), value);
        }
    }

    fn flag(&mut self, key: &'static str, set: bool) {
        self.put(key, set.then_some(Arg::Bool(true)));
    }

    fn uint(&mut self, key: &'static str, value: Option<impl Into<u64>>) {
        self.put(key, value.map(|value| Arg::Uint(value.into())));
    }

    fn int(&mut self, key: &'static str, value: Option<impl Into<i64>>) {
        self.put(key, value.map(|value| Arg::Int(value.into())));
    }

    fn text(&mut self, key: &'static str, value: Option<&str>) {
        self.put(key, value.map(Arg::Text));
    }

    fn body(&mut self) {
        match &self.item.body {
            Body::Collective(collective) => self.collective(collective),
            Body::Call(call) => {
                self.member(call.member);
                self.uint("Stream handle", call.stream);
                self.uint("correlation_id", call.queue_task);
                self.uint("External id", call.external_id);
                self.int("result", call.status.map(|status| status.code));
            }
            Body::Queue(task) => {
                self.uint("correlation_id", task.number);
                self.uint("External id", task.external_id);
            }
            Body::Operator { external_id, .. } | Body::Range { external_id, .. } => {
                self.uint("External id", *external_id)
            }
            Body::Device(task) => {
                self.int("stream", task.stream);
                self.uint("External id", task.external_id);
                if let Some(collective) = &task.collective {
                    self.collective(collective);
                }
            }
            Body::Network(network) => self.network(network),
            Body::Sample(sample) => {
                self.text("doing", Some(self.meta.sites[sample.site as usize].doing.name()));
                self.uint("samples", Some(sample.count));
            }
            Body::Function | Body::Counter(_) | Body::Span { .. } | Body::Instant { .. } => {}
        }
    }

    fn micros(&mut self, key: &'static str, nanos: u64) {
        self.put(key, Some(Arg::Float(nanos as f64 / 1e3)));
    }

    fn network(&mut self, network: &Network) {
        match network {
            Network::Collective(collective) => self.collective(collective),
            Network::Leg(member, leg, _) => {
                self.member(Some(*member));
                self.uint("channel", Some(leg.end.channel));
                self.uint("peer", Some(leg.end.peer));
                self.text("nic", leg.nic.as_deref());
                self.uint("steps", Some(leg.steps));
                self.micros("sampling error (us)", leg.error_nanos.saturating_mul(2));
            }
            Network::Watch(member, watch) => {
                self.member(Some(*member));
                self.micros("held by its device (us)", watch.held_nanos);
                self.micros("waited for peers (us)", watch.waited_nanos);
            }
        }
    }

    fn member(&mut self, member: Option<MemberId>) {
        if let Some(member) = member.map(|member| &self.meta[member]) {
            self.text("Communicator", member.communicator.as_deref());
            self.uint("Rank", member.rank);
            self.uint("Group size", member.size);
            if let Some(group) = &member.process_group {
                self.text("Process Group Name", Some(&group.name));
                self.text("Process Group Description", Some(&group.description));
            }
        }
    }

    fn collective(&mut self, call: &Collective) {
        let texts = &self.meta.texts;
        let list = |splits: &Option<Vec<u64>>| splits.as_ref().map(|splits| format!("{splits:?}"));
        self.text("Collective name", Some(call.kind.name()));
        self.text("dtype", call.dtype.map(|dtype| &texts[dtype.name]));
        self.uint("In msg nelems", call.elements_in);
        self.uint("Out msg nelems", call.elements_out);
        self.text("In split size", list(&call.splits_in).as_deref());
        self.text("Out split size", list(&call.splits_out).as_deref());
        self.text("Reduce op", call.reduce_op.map(|op| &texts[op]));
        self.uint("Root", call.root);
        self.uint(if call.kind == CollectiveKind::Recv { "Src Rank" } else { "Dst Rank" }, call.peer);
        // A profiler's trace alone has numbers that serve analysis, and are not the library's.
        if self.item.origin.is_none() || call.member.is_some_and(|member| self.meta[member].has_calls) {
            self.member(call.member);
            self.uint("Seq", call.seq);
        }
        self.uint("Stream handle", call.stream);
        self.int("result", call.status.map(|status| status.code));
        self.text("Timing", Some(call.timing.name()));
        if let Some(bandwidth) = call.bandwidth(self.item.duration, self.meta) {
            self.put("algbw_gbps", Some(Arg::Float(bandwidth.algorithm)));
            self.put("busbw_gbps", bandwidth.bus.map(Arg::Float));
        }
        if let Some(range) = call.range {
            self.uint("External id", Some(range.id).filter(|_| matches!(self.item.body, Body::Collective(_))));
            self.text("Range", Some(&texts[range.name]));
        }
        self.flag("grouped", call.grouped);
        self.flag("captured", call.captured);
    }
}
