//! Kineto's traces. Each event becomes an item that points back at its own text, so that an export can repeat it.

mod collectives;
mod description;
pub mod join;
mod requests;

use std::hash::BuildHasher;

use collectives::{Collectives, DistributedInfo, Rank};
use foldhash::HashMap;

use super::event::{Event, Scalar};
use super::find::Input;
use super::line_up::Lineup;
use super::{Document, ImportError};
use crate::libraries::{nccl, torch};
use crate::text::json::Fields;
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Builder, Call, CallRole, DeviceTask, DeviceTaskKind, Host, HostId, Interval, Item, Origin, Process,
    ProcessId, Source, Text, TrackId, TrackKind, UnixNanos, Work,
};

/// Kineto moves its base time on every quarter of a year. A `ts` that is far beyond that counts from 1970.
const MAX_RELATIVE_NANOS: i64 = 100_000_000_000_000_000;

/// Where and when a profiler saw something.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub track: TrackId,
    pub time: Interval,
}

impl Place {
    fn of(item: &Item) -> Self {
        Self { track: item.track, time: item.time() }
    }

    /// Whether the other begins inside it.
    fn holds(self, other: Self) -> bool {
        self.track == other.track && self.time.from <= other.time.from && other.time.from <= self.time.to
    }
}

/// An item that is pushed only once all traces have been read.
pub struct Waiting {
    pub item: Item,
    /// Of its collective in the lineup.
    ticket: Option<usize>,
    /// The host's span that launched it.
    launch: Option<Place>,
}

#[derive(Default)]
pub struct Imported {
    /// NCCL's.
    pub kernels: Vec<Waiting>,
    /// The collectives that only the host shows.
    calls: Vec<Waiting>,
    pub lineup: Lineup,
    /// For each thread and name, the stretches in which a profiler has such spans.
    covered: HashMap<(TrackId, Text), Vec<Interval>>,
}

impl Imported {
    /// `numbers` are those of the lineup.
    pub fn number(&mut self, numbers: &[Option<u64>]) {
        for Waiting { item, ticket, .. } in self.kernels.iter_mut().chain(&mut self.calls) {
            let collective = match &mut item.body {
                Body::Collective(collective) => collective,
                Body::Device(DeviceTask { collective: Some(collective), .. }) => collective,
                _ => continue,
            };
            collective.seq = ticket.and_then(|ticket| numbers[ticket]);
        }
    }

    pub fn push_calls(&mut self, builder: &mut Builder) -> Result<(), SpillError> {
        self.calls.drain(..).try_for_each(|call| builder.push(&call.item))
    }
}

/// An event with no time, or no numeric process, which waits until the trace's start and its process are known.
struct Loose {
    name: Text,
    origin: Origin,
    track: Option<TrackId>,
}

struct Reader<'a> {
    builder: &'a mut Builder,
    source: Source,
    info: DistributedInfo,
    host_name: Option<String>,
    host: Option<HostId>,
    processes: HashMap<i64, ProcessId>,
    tracks: HashMap<(Option<i64>, Option<i64>), TrackId>,
    covered: HashMap<(TrackId, Text), Interval>,
    collectives: Collectives,
    loose: Vec<Loose>,
    first: Option<UnixNanos>,
}

/// A trace in a folder that yields nothing goes to `unreadable`.
pub fn read_all(
    inputs: &[Input],
    builder: &mut Builder,
    unreadable: &mut Vec<ImportError>,
) -> Result<Imported, ImportError> {
    let base_of = |input: &Input| Ok(input.open()?.value("baseTimeNanoseconds").and_then(Scalar::int::<i64>));
    let bases = inputs.iter().map(base_of).collect::<Result<Vec<_>, ImportError>>()?;
    let mut imported = Imported::default();
    for (input, &base) in inputs.iter().zip(&bases) {
        let document = input.open()?;
        // The base may come last, and so be cut off. All ranks have the same.
        let is_relative = || document.value("ts").and_then(Scalar::nanos).is_some_and(|ts| ts < MAX_RELATIVE_NANOS);
        let base = base.or_else(|| bases.iter().flatten().next().copied().filter(|_| is_relative()));
        match read(&document, base.unwrap_or(0), builder, &mut imported) {
            Err(error) if input.is_in_folder && error.spares_the_others() => unreadable.push(error),
            read => read?,
        }
    }
    Ok(imported)
}

fn read(document: &Document, base: i64, builder: &mut Builder, imported: &mut Imported) -> Result<(), ImportError> {
    let number = builder.meta.sources.len() as u32;
    let mut reader = Reader {
        builder,
        source: Source { file: document.source.clone(), process: None, base, keys: Vec::new(), flow_ids: 0 },
        info: DistributedInfo::new(&document.value("distributedInfo").unwrap_or_default()),
        host_name: document.value("host_name"),
        host: None,
        processes: HashMap::default(),
        tracks: HashMap::default(),
        covered: HashMap::default(),
        collectives: Collectives::default(),
        loose: Vec::new(),
        first: None,
    };
    let walked = document.walk(|event, excerpt, strict| {
        let origin =
            Origin { source: number, excerpt, phase: event.phase(), ts: event.ts.nanos().unwrap_or(0), strict };
        reader.event(event, origin)
    })?;
    reader.source.keys = walked.keys;
    for warning in walked.warnings {
        reader.builder.meta.warn(warning);
    }
    reader.finish(walked.is_cut, imported)
}

impl Reader<'_> {
    fn process(&mut self, pid: i64, time: UnixNanos) -> ProcessId {
        let meta = &mut self.builder.meta;
        *self.processes.entry(pid).or_insert_with(|| {
            // Containers repeat pids, so the rank, the host and the time each narrow the choice where they can.
            let mut recorded: Vec<_> = meta
                .process_ids()
                .filter(|&id| meta[id].inner_pid == pid && meta[id].device.is_none() && pid > 0)
                .collect();
            recorded.retain(|&id| meta[id].rank.zip(self.info.rank).is_none_or(|(own, theirs)| own == theirs));
            recorded.retain(|&id| {
                meta[id].rank == self.info.rank && meta[id].rank.is_some() || !meta[id].observed.is_empty()
            });
            let clues: [&dyn Fn(&ProcessId) -> bool; 2] =
                [&|&id| Some(&meta[meta[id].host].name) == self.host_name.as_ref(), &|&id| {
                    meta[id].observed.iter().any(|it| it.from <= time && time <= it.to)
                }];
            for clue in clues {
                if recorded.iter().any(clue) {
                    recorded.retain(clue);
                }
            }
            if let [only] = recorded[..] {
                return only;
            }
            let host = *self.host.get_or_insert_with(|| {
                let name = self.host_name.clone().unwrap_or_default();
                let known = meta.hosts.iter().position(|host| host.name == name).map(|index| HostId(index as u32));
                known.unwrap_or_else(|| meta.add_host(Host { name, ..Host::default() }))
            });
            meta.add_process(Process::new(host, pid, ""))
        })
    }

    fn track(&mut self, event: &Event, time: UnixNanos) -> Option<TrackId> {
        let (pid, tid) = (event.pid.int(), event.tid.int());
        if let Some(&known) = self.tracks.get(&(pid, tid)) {
            return Some(known);
        }
        let process = self.process(pid?, time);
        let track = self.builder.meta.track(process, tid.map_or(TrackKind::Named("other".into()), TrackKind::Thread));
        self.tracks.insert((pid, tid), track);
        Some(track)
    }

    fn event(&mut self, event: &Event, origin: Origin) -> Result<(), ImportError> {
        let start = UnixNanos(self.source.base.saturating_add(origin.ts));
        let (track, name, category) = (self.track(event, start), event.name.text(), event.cat.text());
        let text = self.builder.meta.texts.intern(&name);
        if origin.phase == b'M' {
            self.label(&name, &event.args(), track);
        }
        let end = start.plus(event.dur.nanos().unwrap_or(0).max(0) as u64);
        if let Some(flaw) = (origin.ts == 0 || end == start).then(|| event.flaw(&self.source.file.path)).flatten() {
            self.builder.meta.warn(flaw);
        }
        let is_timed = origin.phase != b'M' && (origin.ts != 0 || event.ts.nanos().is_some());
        let Some(track) = track.filter(|_| is_timed) else {
            self.loose.push(Loose { name: text, origin, track });
            return Ok(());
        };
        self.first = Some(self.first.map_or(start, |first| first.min(start)));
        if matches!(origin.phase, b's' | b't' | b'f') {
            self.source.flow_ids = self.source.flow_ids.max(event.id.int::<u64>().unwrap_or(0).saturating_add(1));
        }
        let body = match origin.phase {
            b'X' => self.span(event, &name, &category, track),
            _ => Body::Instant { category: self.builder.meta.texts.intern(&category) },
        };
        if matches!(body, Body::Operator { .. } | Body::Range { .. } | Body::Call(_)) {
            self.source.process.get_or_insert(self.builder.meta[track].process);
            let time = Interval::new(start, end);
            let covered = self.covered.entry((track, text)).or_insert(time);
            *covered = time.widened(Some(*covered));
        }
        let item = Item { origin: Some(origin), ..Item::new(track, start, end, text, body) };
        if let Some(item) = self.collectives.see(event, &name, item) {
            self.builder.push(&item)?;
        }
        Ok(())
    }

    fn label(&mut self, what: &str, args: &Fields, track: Option<TrackId>) {
        let (meta, Some(track)) = (&mut self.builder.meta, track) else { return };
        let process = meta[track].process;
        match what {
            "thread_name" => _ = meta[track].name.get_or_insert_with(|| args.scalar("name").text().into()),
            "process_name" if meta[process].name.is_empty() => meta[process].name = args.scalar("name").text().into(),
            "process_labels" if meta[process].observed.is_empty() => {
                let number = args.scalar("labels").text().strip_prefix("GPU ").and_then(|number| number.parse().ok());
                meta[process].device = number.or(meta[process].device);
            }
            _ => {}
        }
    }

    fn span(&mut self, event: &Event, name: &str, category: &str, track: TrackId) -> Body {
        match category {
            "cpu_op" | "Operator" => Body::Operator { external_id: None, phase: torch::phase_in_profile(name) },
            "user_annotation" => Body::Range { external_id: None, phase: torch::phase_in_profile(name) },
            "kernel" | "Kernel" => self.device_task(event, track, DeviceTaskKind::Kernel, work_of(event, name)),
            "gpu_memcpy" | "Memcpy" => self.device_task(event, track, DeviceTaskKind::Memcpy, Work::Other),
            "gpu_memset" | "Memset" => self.device_task(event, track, DeviceTaskKind::Memset, Work::Other),
            "cuda_runtime" | "cuda_driver" | "Runtime" => {
                let role = if name.ends_with("Synchronize") { CallRole::Synchronize } else { CallRole::Other };
                let texts = &mut self.builder.meta.texts;
                let category = if category == "cuda_driver" { category } else { "cuda_runtime" };
                let drains = role == CallRole::Synchronize && !name.contains("Event");
                Body::Call(Call { drains, ..Call::new(texts.intern("cuda"), texts.intern(category), role) })
            }
            _ => Body::Span { category: self.builder.meta.texts.intern(category) },
        }
    }

    fn device_task(&mut self, event: &Event, track: TrackId, kind: DeviceTaskKind, work: Work) -> Body {
        let meta = &mut self.builder.meta;
        let row = meta[track].process;
        // The labels come last, and a trace may lack them.
        if meta[row].device.is_none() && meta[row].observed.is_empty() {
            meta[row].device = Some(meta[row].pid);
        }
        Body::Device(DeviceTask { kind, work, stream: event.tid.int(), external_id: None, collective: None })
    }

    fn finish(mut self, is_cut: bool, imported: &mut Imported) -> Result<(), ImportError> {
        let first = self.first.unwrap_or(UnixNanos(self.source.base));
        let main =
            self.source.process.or(self.processes.values().copied().max()).unwrap_or_else(|| self.process(0, first));
        let meta = &mut self.builder.meta;
        for &row in self.processes.values() {
            if row != main && meta[row].observed.is_empty() {
                meta[row].parent = Some(main);
                meta[row].host = meta[main].host;
            }
        }
        meta[main].device = None;
        meta[main].rank = meta[main].rank.or(self.info.rank);
        meta[main].world_size = meta[main].world_size.or(self.info.world_size);
        meta[main].is_cut |= is_cut;

        let path = self.source.file.path.display();
        for left_out in self.collectives.finish(Rank { meta, process: main, info: &self.info }, imported) {
            meta.warn(format!("{path}: {left_out}"));
        }
        let mut repeats_another = false;
        for (key, stretch) in self.covered {
            let known = imported.covered.entry(key).or_default();
            repeats_another |= known.contains(&stretch);
            known.push(stretch);
        }
        if repeats_another {
            meta.warn(format!(
                "{path} has spans that another trace has too, and they count twice; leave one of the two out"
            ));
        }

        let other = meta.track(main, TrackKind::Named("other".into()));
        let category = meta.texts.intern("");
        self.source.process = Some(main);
        meta.sources.push(self.source);
        for Loose { name, origin, track } in self.loose {
            let item = Item::new(track.unwrap_or(other), first, first, name, Body::Instant { category });
            self.builder.push(&Item { origin: Some(origin), ..item })?;
        }
        Ok(())
    }
}

fn work_of(kernel: &Event, name: &str) -> Work {
    if nccl::own_kernel(name).is_some() {
        return Work::Communication;
    }
    Work::Compute { shape: foldhash::fast::FixedState::default().hash_one(kernel.grid()) as u32 }
}
