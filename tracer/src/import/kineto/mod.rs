//! Kineto's traces. Each event becomes an item that points back at its own text, so that an export can repeat it.

pub mod join;

use foldhash::HashMap;

use super::event::{Event, Scalar};
use super::{Document, ImportError};
use crate::libraries::{nccl, torch};
use crate::text::json::Fields;
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::{
    Body, Builder, Call, CallRole, Collective, DeviceTask, DeviceTaskKind, Dtype, Host, HostId, Item, Member, MemberId,
    Origin, Process, ProcessId, Source, Text, Timing, TrackId, TrackKind, UnixNanos,
};

const MAX_WARNINGS: usize = 64;

/// Where and when a profiler saw something.
pub type Interval = (TrackId, UnixNanos, UnixNanos);

/// What a merge needs of the traces that have been imported.
#[derive(Default)]
pub struct Imported {
    /// NCCL's kernels, which are yet to be pushed, each with the host's span that launched it.
    pub kernels: Vec<(Item, Option<Interval>)>,
    /// For each thread and name, the stretches in which a profiler has such spans.
    pub covered: HashMap<(TrackId, Text), Vec<(UnixNanos, UnixNanos)>>,
}

struct DistributedInfo {
    rank: Option<u32>,
    world_size: Option<u32>,
}

struct Reader<'a> {
    builder: &'a mut Builder,
    source: Source,
    info: DistributedInfo,
    host_name: Option<String>,
    host: Option<HostId>,
    processes: HashMap<i64, ProcessId>,
    tracks: HashMap<(Option<i64>, Option<i64>), TrackId>,
    members: HashMap<String, MemberId>,
    covered: HashMap<(TrackId, Text), (UnixNanos, UnixNanos)>,
    /// By correlation id, and by external id.
    launches: HashMap<u64, Interval>,
    requests: HashMap<u64, (Interval, Option<u64>)>,
    /// Each with those two ids.
    kernels: Vec<(Item, Option<u64>, Option<u64>)>,
    steps: Vec<(UnixNanos, u64)>,
    /// Events with no time, or no numeric process, which wait until the trace's start and its process are known.
    loose: Vec<(Text, Origin, Option<TrackId>)>,
    first: Option<UnixNanos>,
}

pub fn read(document: &Document, builder: &mut Builder, imported: &mut Imported) -> Result<(), ImportError> {
    let base = document.value("baseTimeNanoseconds").and_then(Scalar::int).unwrap_or(0);
    let (number, info) =
        (builder.meta.sources.len() as u32, document.value::<Fields>("distributedInfo").unwrap_or_default());
    let source = Source { file: document.source.clone(), process: None, base, keys: Vec::new(), flow_ids: 0 };
    let info = DistributedInfo { rank: info.scalar("rank").int(), world_size: info.scalar("world_size").int() };
    let host_name = document.value("host_name");
    let (host, processes, tracks, members, covered, launches, requests, kernels, steps, loose, first) =
        Default::default();
    let mut reader = Reader {
        builder,
        source,
        info,
        host_name,
        host,
        processes,
        tracks,
        members,
        covered,
        launches,
        requests,
        kernels,
        steps,
        loose,
        first,
    };
    reader.source.keys = document.walk(|event, excerpt, strict| {
        let origin =
            Origin { source: number, excerpt, phase: event.phase(), ts: event.ts.nanos().unwrap_or(0), strict };
        reader.event(event, origin)
    })?;
    reader.finish(imported)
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
            self.loose.push((text, origin, track));
            return Ok(());
        };
        self.first = Some(self.first.map_or(start, |first| first.min(start)));
        if matches!(origin.phase, b's' | b't' | b'f') {
            self.source.flow_ids = self.source.flow_ids.max(event.id.int::<u64>().unwrap_or(0).saturating_add(1));
        }
        let body = match origin.phase {
            b'X' => self.span(event, &name, &category, (track, start, end)),
            _ => Body::Instant { category: self.builder.meta.texts.intern(&category) },
        };
        if matches!(body, Body::Operator { .. } | Body::Range { .. } | Body::Call(_)) {
            self.source.process.get_or_insert(self.builder.meta[track].process);
            let covered = self.covered.entry((track, text)).or_insert((start, end));
            *covered = (covered.0.min(start), covered.1.max(end));
        }
        let item = Item { origin: Some(origin), ..Item::new(track, start, end, text, body) };
        if matches!(item.body, Body::Device(_)) && name.starts_with("nccl") {
            self.kernel(item, &event.args());
            return Ok(());
        }
        Ok(self.builder.push(&item)?)
    }

    fn label(&mut self, what: &str, args: &Fields, track: Option<TrackId>) {
        let (meta, Some(track)) = (&mut self.builder.meta, track) else { return };
        let process = meta[track].process;
        match what {
            "thread_name" => _ = meta[track].name.get_or_insert_with(|| args.scalar("name").text().into()),
            "process_name" if meta[process].name.is_empty() => meta[process].name = args.scalar("name").text().into(),
            "process_labels" if meta[process].observed.is_empty() => {
                meta[process].device =
                    args.scalar("labels").text().strip_prefix("GPU ").and_then(|number| number.parse().ok());
            }
            _ => {}
        }
    }

    fn span(&mut self, event: &Event, name: &str, category: &str, interval: Interval) -> Body {
        let device =
            |kind| Body::Device(DeviceTask { kind, stream: event.tid.int(), external_id: None, collective: None });
        if name == "record_param_comms" || name.starts_with("nccl:") && category == "user_annotation" {
            let args = event.args();
            self.requests
                .extend(args.scalar("External id").int().map(|id: u64| (id, (interval, args.scalar("Seq").int()))));
        }
        match category {
            "cpu_op" | "Operator" => Body::Operator { external_id: None },
            "user_annotation" => {
                self.steps
                    .extend(name.strip_prefix("ProfilerStep#").and_then(|step| Some((interval.1, step.parse().ok()?))));
                Body::Range { external_id: None, phase: torch::phase_of(name) }
            }
            "kernel" | "Kernel" => device(DeviceTaskKind::Kernel),
            "gpu_memcpy" | "Memcpy" => device(DeviceTaskKind::Memcpy),
            "gpu_memset" | "Memset" => device(DeviceTaskKind::Memset),
            "cuda_runtime" | "cuda_driver" | "Runtime" => {
                if name.contains("LaunchKernel") {
                    self.launches.extend(event.args().scalar("correlation").int().map(|id: u64| (id, interval)));
                }
                let role = if name.ends_with("Synchronize") { CallRole::Synchronize } else { CallRole::Other };
                let texts = &mut self.builder.meta.texts;
                let category = if category == "cuda_driver" { category } else { "cuda_runtime" };
                let drains = role == CallRole::Synchronize && !name.contains("Event");
                Body::Call(Call { drains, ..Call::new(texts.intern("cuda"), texts.intern(category), role) })
            }
            _ => Body::Span { category: self.builder.meta.texts.intern(category) },
        }
    }

    fn kernel(&mut self, mut item: Item, args: &Fields) {
        if let (Body::Device(task), Some(kind)) = (&mut item.body, kind_of(&args.scalar("Collective name").text())) {
            let (meta, size) = (&mut self.builder.meta, args.scalar("Group size").int());
            let (group, ranks) = (args.scalar("Process Group Name").text(), args.scalar("Process Group Ranks").text());
            let member = *self.members.entry(format!("{group} {size:?}")).or_insert_with(|| {
                let ranks: Vec<u32> = serde_json::from_str(&ranks).unwrap_or_default();
                let place = ranks.iter().position(|&rank| Some(rank) == self.info.rank).map(|place| place as u32);
                let rank = place.or(self.info.rank.filter(|_| size == self.info.world_size));
                let communicator = (!group.is_empty()).then(|| format!("group-{group}"));
                meta.add_member(Member {
                    communicator,
                    ..Member::new(meta[item.track].process, &nccl::COMMS, rank, size)
                })
            });
            let name = args.scalar("dtype").text();
            let dtype = Dtype::named(&name, &mut meta.texts);
            if dtype.is_none() && !name.is_empty() && meta.warnings.len() < MAX_WARNINGS {
                meta.warn(format!("the size of the dtype {name:?} is unknown, so its collectives add no bytes"));
            }
            task.collective = Some(Box::new(Collective {
                member: Some(member),
                dtype,
                elements_in: args.scalar("In msg nelems").int(),
                elements_out: args.scalar("Out msg nelems").int(),
                peer: match kind {
                    Send => args.scalar("Dst Rank").int(),
                    Recv => args.scalar("Src Rank").int(),
                    _ => None,
                },
                ..Collective::new(meta.texts.intern(nccl::LIBRARY.name), kind, Timing::Device)
            }));
        }
        self.kernels.push((item, args.scalar("correlation").int(), args.scalar("External id").int()));
    }

    fn finish(mut self, imported: &mut Imported) -> Result<(), ImportError> {
        let first = self.first.unwrap_or(UnixNanos(self.source.base));
        let main =
            self.source.process.or(self.processes.values().copied().max()).unwrap_or_else(|| self.process(0, first));
        let meta = &mut self.builder.meta;
        for &row in
            self.processes.values().filter(|&&row| row != main && meta[row].observed.is_empty()).collect::<Vec<_>>()
        {
            (meta[row].parent, meta[row].host) = (Some(main), meta[main].host);
        }
        (meta[main].rank, meta[main].world_size) =
            (meta[main].rank.or(self.info.rank), meta[main].world_size.or(self.info.world_size));
        self.members.values().for_each(|&member| meta[member].process = main);
        let (other, category) = (meta.track(main, TrackKind::Named("other".into())), meta.texts.intern(""));
        self.source.process = Some(main);
        meta.sources.push(self.source);
        for (name, origin, track) in self.loose {
            let item = Item::new(track.unwrap_or(other), first, first, name, Body::Instant { category });
            self.builder.push(&Item { origin: Some(origin), ..item })?;
        }
        self.steps.sort_unstable();
        self.kernels.sort_by_key(|(item, ..)| item.start);
        let mut counts = HashMap::default();
        for (mut item, correlation, external) in self.kernels {
            let request = external.and_then(|id| self.requests.get(&id));
            let launch = correlation.and_then(|id| self.launches.get(&id)).or(request.map(|it| &it.0)).copied();
            if let Body::Device(DeviceTask { collective: Some(collective), .. }) = &mut item.body {
                // Ranks agree on PyTorch's count, and on a collective's place within a numbered step.
                let step = launch
                    .and_then(|(_, time, _)| self.steps[..self.steps.partition_point(|step| step.0 <= time)].last());
                let place = step.map(|&(_, step)| {
                    let count: &mut u64 = counts.entry((step, collective.member, collective.kind)).or_default();
                    (step << 24).saturating_add(std::mem::replace(count, *count + 1))
                });
                collective.seq = request.and_then(|it| it.1).or(place).filter(|_| collective.is_meeting());
            }
            imported.kernels.push((item, launch));
        }
        self.covered.into_iter().for_each(|(key, stretch)| imported.covered.entry(key).or_default().push(stretch));
        Ok(())
    }
}

/// PyTorch has many spellings of each: `_allgather_base`, `all_gather`, `allgather_into_tensor_coalesced`.
fn kind_of(name: &str) -> Option<CollectiveKind> {
    let kinds = [
        ("allreduce", AllReduce),
        ("allgather", AllGather),
        ("reducescatter", ReduceScatter),
        ("alltoallv", AllToAllV),
        ("alltoall", AllToAll),
        ("broadcast", Broadcast),
        ("reduce", Reduce),
        ("gather", Gather),
        ("scatter", Scatter),
        ("barrier", Barrier),
        ("send", Send),
        ("recv", Recv),
    ];
    let name = name.replace('_', "").to_lowercase();
    kinds.into_iter().find(|(word, _)| name.contains(word)).map(|(_, kind)| kind)
}
