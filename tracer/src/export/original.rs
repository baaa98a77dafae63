//! Repeats an imported event. It stays word for word unless something has to be added to it, or moved.

use std::borrow::Cow;

use super::describe::{self, Key};
use super::pieces::Json;
use crate::text::json::{Fields, repair_event};
use crate::timeline::{Body, Excerpt, Item, Metadata, Origin, RereadError, Rereader, UnixNanos};

pub struct Originals<'a> {
    meta: &'a Metadata,
    reader: Option<Rereader<'a>>,
    /// By source, what is added to its flows' ids. The last is for the timeline's own.
    flow_offsets: Vec<u64>,
}

impl<'a> Originals<'a> {
    /// `sources` are those that go to this file.
    pub fn new(meta: &'a Metadata, sources: &[u32]) -> Self {
        let mut flow_offsets = vec![0u64];
        for (source, number) in meta.sources.iter().zip(0..) {
            let own = if sources.contains(&number) { source.flow_ids } else { 0 };
            flow_offsets.push(flow_offsets[number as usize].wrapping_add(own));
        }
        Self { meta, reader: None, flow_offsets }
    }

    pub fn flow_offset(&self, source: Option<u32>) -> u64 {
        self.flow_offsets[source.map_or(self.meta.sources.len(), |source| source as usize)]
    }

    pub fn text(&mut self, source: u32, excerpt: Excerpt, strict: bool) -> Result<Cow<'_, [u8]>, RereadError> {
        let reader =
            self.reader.get_or_insert_with(|| Rereader::new(self.meta.sources.iter().map(|source| &source.file)));
        let text = reader.read(source, excerpt)?;
        Ok(if strict { text.into() } else { repair_event(text).unwrap_or_else(|| b"null".into()).into() })
    }

    /// `pid` is the number of its row in this file, and `base` the file's base time.
    pub fn write(
        &mut self,
        out: &mut Vec<u8>,
        item: &Item,
        origin: Origin,
        pid: i64,
        base: UnixNanos,
    ) -> Result<(), RereadError> {
        let (meta, offset) = (self.meta, self.flow_offset(Some(origin.source)));
        let own_pid = meta[meta[item.track].process].inner_pid;
        // What had no place of its own in time keeps its distance from its base.
        let is_loose = matches!(item.body, Body::Instant { category } if meta.texts[category].is_empty());
        let time =
            if is_loose { meta.sources[origin.source as usize].base.saturating_add(origin.ts) } else { item.start.0 };
        let ts = time.saturating_sub(base.0);
        let has_news = matches!(&item.body, Body::Device(task) if task.collective.is_some()) || !item.args.is_empty();
        let moves_flow = offset > 0 && matches!(origin.phase, b's' | b't' | b'f');
        let text = self.text(origin.source, origin.excerpt, origin.strict)?;
        if ts == origin.ts && pid == own_pid && !has_news && !moves_flow {
            out.extend_from_slice(&text);
            return Ok(());
        }
        out.raw("{");
        for (key, value) in Fields::parse(&text).0 {
            out.text(&key).raw(":");
            match (&*key, value.get()) {
                ("ts", _) => out.signed_micros(ts),
                ("pid", number) if number.parse() == Ok(own_pid) => out.int(pid),
                ("id", number) if moves_flow && let Ok(id) = number.parse::<u64>() => out.int(id.wrapping_add(offset)),
                ("args", args) if has_news && args.starts_with('{') => add_args(out, meta, item, args),
                (_, value) => out.raw(value),
            }
            .raw(",");
        }
        out.close("}");
        Ok(())
    }
}

fn add_args<'a>(out: &'a mut Vec<u8>, meta: &Metadata, item: &Item, args: &str) -> &'a mut Vec<u8> {
    let own = Fields::parse(args.as_bytes());
    out.raw("{");
    for (key, value) in &own.0 {
        out.text(key).raw(":").raw(value.get()).raw(",");
    }
    describe::args(meta, item, |key, value| {
        let (Key::Fixed(key) | Key::Other(key)) = key;
        if own.get(key).is_none() {
            out.text(key).raw(":").arg(value).raw(",");
        }
    });
    out.close("}")
}
