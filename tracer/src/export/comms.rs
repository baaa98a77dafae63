//! PyTorch's UCC comms trace for one rank, and the variant of it that PARAM replays.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::buffer::{Buffer, Size};
use super::pieces::Json;
use super::{ExportError, Writer};
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::{Collective, Ending, Item, Member, Memory, Metadata, Timing, UnixNanos};

/// By communicator: its number, and the job's rank of each member.
pub type Groups<'a> = BTreeMap<&'a str, (usize, Vec<u32>)>;

/// What the files lack: for each sort of collective, how many there were.
#[derive(Default)]
pub struct Omissions(RefCell<BTreeMap<&'static str, u64>>);

impl Omissions {
    fn add(&self, what: &'static str) {
        *self.0.borrow_mut().entry(what).or_default() += 1;
    }

    pub fn warnings(self) -> impl Iterator<Item = String> {
        self.0.into_inner().into_iter().map(|(what, count)| format!("{what} ({count})"))
    }
}

pub struct Comms<'a> {
    omissions: &'a Omissions,
    buffer: Buffer,
    meta: &'a Metadata,
    /// Only for PARAM.
    groups: Option<&'a Groups<'a>>,
    first: Option<UnixNanos>,
    records: u64,
    /// The requests that are yet to be waited for, by when they end.
    pending: BTreeSet<(UnixNanos, u64)>,
}

/// PyTorch's name, and PARAM's where it can replay the kind.
fn names(kind: CollectiveKind) -> (&'static str, Option<&'static str>) {
    match kind {
        AllReduce => ("ALLREDUCE", Some("all_reduce")),
        Broadcast => ("BROADCAST", Some("broadcast")),
        Reduce => ("REDUCE", Some("reduce")),
        AllGather => ("ALLGATHER", Some("all_gather_base")),
        AllGatherV => ("ALLGATHER", None),
        Gather => ("GATHER", Some("gather")),
        GatherV => ("GATHER", None),
        Scatter => ("SCATTER", Some("scatter")),
        ScatterV => ("SCATTER", None),
        ReduceScatter => ("REDUCE_SCATTER", Some("reduce_scatter_base")),
        ReduceScatterV => ("REDUCE_SCATTER", None),
        AllToAll | AllToAllV => ("ALLTOALL_BASE", Some("all_to_allv")),
        Send => ("SEND", Some("send")),
        Recv => ("RECV", Some("recv")),
        Barrier => ("BARRIER", Some("barrier")),
        FanIn | FanOut => ("BARRIER", None),
        BatchSendRecv => ("COALESCED", None),
    }
}

const PARAM_DTYPES: [&str; 10] =
    ["Float", "Double", "Half", "BFloat16", "Int", "Long", "Short", "Char", "Byte", "Bool"];

fn is_in_subgroup(meta: &Metadata, member: &Member) -> bool {
    member.size.is_some() && member.size < meta[member.process].world_size
}

/// The communicators that are not the whole job, of those whose members are all known.
pub fn groups(meta: &Metadata) -> Groups<'_> {
    let mut all: BTreeMap<_, BTreeMap<u32, u32>> = BTreeMap::new();
    for member in meta.members.iter().filter(|it| is_in_subgroup(meta, it) && !it.library.is_wrapper) {
        if let Some(key) = member.communicator.as_deref().zip(member.size) {
            all.entry(key).or_default().extend(member.rank.zip(meta[member.process].rank));
        }
    }
    let whole = all.into_iter().filter(|((_, size), ranks)| ranks.len() == *size as usize);
    whole.zip(1..).map(|(((name, _), ranks), id)| (name, (id, ranks.into_values().collect()))).collect()
}

impl<'a> Comms<'a> {
    pub fn new(
        mut buffer: Buffer,
        meta: &'a Metadata,
        groups: Option<&'a Groups<'a>>,
        omissions: &'a Omissions,
    ) -> Self {
        buffer.bytes.raw("[");
        let mut comms = Self { omissions, buffer, meta, groups, first: None, records: 0, pending: BTreeSet::new() };
        // PyTorch has every rank take part in making a group, member or not, and in one order.
        for (id, ranks) in groups.into_iter().flat_map(Groups::values) {
            let out = comms.record(UnixNanos::default(), "init", 0, Some(ranks.len() as u32));
            out.raw(",\"pg_id\":").value(id).raw(",\"global_ranks\":").value(ranks).raw("}");
        }
        // Time counts from the first call.
        Self { first: None, ..comms }
    }

    /// Opens a record, with the fields that all have.
    fn record(&mut self, time: UnixNanos, name: &str, request: u64, size: Option<u32>) -> &mut Vec<u8> {
        let since = time.since(*self.first.get_or_insert(time));
        let out = self.buffer.bytes.raw(if self.records == 0 { "\n" } else { ",\n" });
        out.raw("{\"markers\":[],\"startTime_ns\":")
            .int(since)
            .raw(",\"comms\":")
            .text(name)
            .raw(",\"req\":")
            .int(request);
        self.records += 1;
        out.raw(",\"seqnum\":").int(self.records - 1).raw(",\"world_size\":").int(size.map_or(-1, i64::from))
    }

    fn wait_until(&mut self, time: UnixNanos) {
        while let Some(&(end, request)) = self.pending.first().filter(|pending| pending.0 <= time) {
            self.pending.pop_first();
            self.record(end, "wait", request, None).raw("}");
        }
    }

    /// A profiler's trace has less than a recording.
    fn note_what_is_unknown(&self, call: &Collective, member: &Member) {
        if member.size.is_none() && self.groups.is_some() {
            self.omissions.add("collectives whose group the trace does not give are written as the whole job's");
        } else if member.size.is_none() {
            self.omissions.add("collectives whose group the trace does not give have a world_size of -1");
        }
        if call.bytes().is_none() && call.kind != Barrier {
            self.omissions.add("collectives whose size the trace does not give have none");
        }
        if matches!(call.kind, Broadcast | Reduce | Gather | Scatter) {
            self.omissions.add("collectives that have a root lack it, since a profiler does not record it");
        }
    }

    /// Why it cannot be written, if so.
    fn obstacle(&self, call: &Collective) -> Option<&'static str> {
        if call.captured {
            Some("collectives that were only recorded into a graph are left out")
        } else if self.groups.is_none() {
            None
        } else if call.has_failed() {
            Some("collectives that failed are left out")
        } else if names(call.kind).1.is_none() {
            Some("collectives of kinds that PARAM cannot replay are left out")
        } else if call.kind.is_point_to_point() && call.peer.is_none() {
            Some("sends and receives whose peer is not known are left out")
        } else {
            None
        }
    }

    fn collective(&mut self, item: &Item, call: &Collective, name: &str) {
        let (meta, for_param, member) = (self.meta, self.groups.is_some(), call.member.map(|it| &self.meta[it]));
        let mut size = member.and_then(|it| it.size);
        if let Some(member) = member.filter(|member| member.is_profiled) {
            self.note_what_is_unknown(call, member);
            size = size.or(meta[member.process].world_size.filter(|_| for_param));
        }
        let group = match self.groups.zip(member.filter(|it| is_in_subgroup(meta, it))) {
            Some((groups, member)) => match member.communicator.as_deref().and_then(|name| groups.get(name)) {
                None => {
                    return self.omissions.add("collectives of groups whose members are not all known are left out");
                }
                known => known,
            },
            None => None,
        };
        let global = |rank: Option<u32>| {
            rank.map(|rank| group.and_then(|(_, ranks)| ranks.get(rank as usize).copied()).unwrap_or(rank))
        };
        let request = self.records + 1;
        let out = self.record(item.start, name, request, size);
        // PARAM replays a type that it does not know as so many bytes.
        let dtype = call.dtype.map(|it| (&meta.texts[it.name], u64::from(it.size)));
        let (dtype, scale) = match dtype {
            Some((name, size)) if for_param && !PARAM_DTYPES.contains(&name) => ("Byte", size),
            known => (known.map_or("Byte", |it| it.0), 1),
        };
        // Of its two parsers, only one would do this itself.
        let dtype = if for_param { &dtype.to_lowercase() } else { dtype };
        let (given, taken) = (call.elements_in, call.elements_out);
        let (given, taken) = if for_param || call.kind.is_point_to_point() {
            (given.or(taken), taken.or(given))
        } else {
            (given, taken)
        };
        let [given, taken] = [given, taken].map(|elements| elements.unwrap_or(0).saturating_mul(scale));
        if given > 0 || taken > 0 || for_param && call.kind != Barrier {
            let device = match call.memory {
                Memory::Host => "CPU",
                Memory::Gpu => "CUDA",
                Memory::Npu => "NPU",
            };
            out.raw(",\"in_msg_size\":")
                .int(given)
                .raw(",\"out_msg_size\":")
                .int(taken)
                .raw(",\"dtype\":")
                .text(dtype)
                .raw(",\"devType\":")
                .text(device);
        }
        let mut field = |key: &str, value: Option<serde_json::Value>| {
            if let Some(value) = &value {
                out.raw(",").text(key).raw(":").value(value);
            }
        };
        field("root", global(call.root).filter(|_| for_param || call.kind == Broadcast).map(Into::into));
        let splits = |own: &Option<Vec<u64>>, total: u64| {
            let even = size
                .filter(|&size| for_param && call.kind == AllToAll && size <= 1 << 20)
                .map(|size| vec![total / u64::from(size.max(1)); size as usize]);
            own.as_ref().map(|own| own.iter().map(|it| it.saturating_mul(scale)).collect()).or(even).map(Into::into)
        };
        field("in_split", splits(&call.splits_in, given));
        field("out_split", splits(&call.splits_out, taken));
        field("pg_id", group.map(|&(id, _)| id.into()));
        if for_param && call.kind.is_point_to_point() {
            let (own, peer) = (global(member.and_then(|it| it.rank)), global(call.peer));
            let (from, to) = if call.kind == Send { (own, peer) } else { (peer, own) };
            field("src_rank", from.map(Into::into));
            field("dst_rank", to.map(Into::into));
            field("use_batch", Some(false.into()));
        }
        out.raw("}");
        // A kernel does not show when its host waited for it, but a replay has to wait.
        if item.ending != Ending::Unfinished && (for_param || call.timing != Timing::Device) {
            self.pending.insert((item.end(), request));
        }
    }
}

impl Writer for Comms<'_> {
    fn push(&mut self, item: &Item) -> Result<(), ExportError> {
        let Some(call) = item.as_call(self.meta) else { return Ok(()) };
        if let Some(obstacle) = self.obstacle(call) {
            self.omissions.add(obstacle);
            return Ok(());
        }
        let (own, param) = names(call.kind);
        self.wait_until(item.start);
        self.collective(item, call, param.filter(|_| self.groups.is_some()).unwrap_or(own));
        Ok(self.buffer.drain()?)
    }

    fn finish(mut self) -> Result<Size, ExportError> {
        self.wait_until(UnixNanos(i64::MAX));
        self.buffer.bytes.raw("\n]\n");
        Ok(self.buffer.finish()?)
    }
}
