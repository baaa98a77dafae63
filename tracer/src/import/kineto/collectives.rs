//! Gathers the collectives of one trace from wherever it has them.

use foldhash::HashMap;
use serde_json::Value;

use super::description::Description;
use super::requests::{self, Layer, Requests};
use super::{Imported, Place, Waiting};
use crate::import::event::{Event, Scalar};
use crate::import::line_up::{Group, Lineup};
use crate::libraries::{gloo, nccl, torch};
use crate::text::json::Fields;
use crate::timeline::{
    Body, Collective, CollectiveKind, CommLibrary, Dtype, Item, Memory, Metadata, ProcessGroup, ProcessId, Timing,
    UnixNanos,
};

const MAX_WARNINGS: usize = 64;

/// A trace's `distributedInfo`.
pub struct DistributedInfo {
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    /// It lists its process groups, and each is the whole job.
    has_no_subgroup: bool,
}

impl DistributedInfo {
    pub fn new(info: &Fields) -> Self {
        let world_size = info.scalar("world_size").int();
        let groups: Vec<Value> = serde_json::from_str(&info.scalar("pg_config").text()).unwrap_or_default();
        let is_whole_job = |group: &Value| group["pg_size"].as_u64() == world_size.map(u64::from);
        let has_no_subgroup = !groups.is_empty() && groups.iter().all(is_whole_job);
        Self { rank: info.scalar("rank").int(), world_size, has_no_subgroup }
    }
}

struct Kernel {
    item: Item,
    by_arguments: Description,
    by_name: Description,
    correlation: Option<u64>,
    external_id: Option<u64>,
}

/// Events come in any order, so they are put together only at the end.
#[derive(Default)]
pub struct Collectives {
    kernels: Vec<Kernel>,
    /// By correlation id.
    launches: HashMap<u64, Place>,
    spans: Vec<requests::Span>,
    gloo_ranges: Vec<(Item, Description)>,
    /// The start and the number of each.
    steps: Vec<(UnixNanos, u64)>,
}

/// Before 2022 the key was in lower case.
fn external_id<'a>(args: &Fields<'a>) -> Scalar<'a> {
    Scalar(args.get("External id").or(args.get("external id")))
}

impl Collectives {
    /// Gives the item back, unless it has to wait for the rest of the trace.
    #[inline]
    pub fn see(&mut self, event: &Event, name: &str, item: Item) -> Option<Item> {
        match item.body {
            Body::Device(_) if let Some(name) = nccl::own_kernel(name) => self.kernel(&event.args(), name, item),
            Body::Operator { .. } | Body::Range { .. } => return self.range(event, name, item),
            Body::Call(_) if name.contains("Launch") => {
                self.launches.extend(event.args().scalar("correlation").int().map(|id: u64| (id, Place::of(&item))));
                return Some(item);
            }
            _ => return Some(item),
        }
        None
    }

    fn kernel(&mut self, args: &Fields, name: &str, item: Item) {
        let correlation = args.scalar("correlation").int();
        // Some releases repeat the correlation id there, which is no operator's.
        let external_id = external_id(args).int().filter(|&id| Some(id) != correlation);
        let by_arguments = Description::of_arguments(args);
        self.kernels.push(Kernel { item, by_arguments, by_name: Description::of_name(name), correlation, external_id });
    }

    #[inline]
    fn range(&mut self, event: &Event, name: &str, item: Item) -> Option<Item> {
        if name.starts_with("c10d::") {
            self.span(Layer::Operator, event, &item, |args| Description::of_operator(name, args));
        } else if name == "record_param_comms" {
            self.span(Layer::Record, event, &item, Description::of_arguments);
        } else if name.starts_with("nccl:") {
            self.span(Layer::Range, event, &item, |args| Description::of_range(name, args));
        } else if name.starts_with("gloo:") {
            self.gloo_ranges.push((item, Description::of_range(name, &event.args())));
            return None;
        } else if let Some(number) = torch::step_number(name) {
            self.steps.push((item.start, number));
        }
        Some(item)
    }

    fn span(&mut self, layer: Layer, event: &Event, item: &Item, describe: impl Fn(&Fields) -> Description) {
        let args = event.args();
        let external_id = external_id(&args).int();
        self.spans.push(requests::Span { layer, place: Place::of(item), external_id, description: describe(&args) });
    }

    /// Returns what it has to leave out of the tables, in words.
    pub fn finish(mut self, mut rank: Rank, imported: &mut Imported) -> Vec<String> {
        self.steps.sort_unstable();
        let step_at = |time| self.steps[..self.steps.partition_point(|step| step.0 <= time)].last().map(|step| step.1);
        let mut requests = Requests::new(self.spans);
        let kernels = self.kernels.len();
        let mut unknown = 0;
        for Kernel { mut item, by_arguments, by_name, correlation, external_id } in self.kernels {
            let mut launch = correlation.and_then(|id| self.launches.get(&id)).copied();
            let mut description = by_arguments;
            if let Some(request) = requests.find(launch, external_id) {
                request.has_kernel = true;
                launch = launch.or(Some(request.place));
                description = description.or(request.description.clone());
            }
            let collective =
                rank.collective(description.or(by_name), &nccl::PROFILED_COMMS, Timing::Device, &mut imported.lineup);
            let step = launch.and_then(|launch| step_at(launch.time.from));
            let ticket = collective.as_ref().and_then(|it| imported.lineup.add(it, item.time(), step));
            unknown += usize::from(collective.is_none());
            if let Body::Device(task) = &mut item.body {
                task.collective = collective.map(Box::new);
            }
            imported.kernels.push(Waiting { item, ticket, launch });
        }

        // A recording has the host's calls itself.
        let is_recorded = !rank.meta[rank.process].observed.is_empty();
        for (mut item, description) in self.gloo_ranges {
            let mut ticket = None;
            if !is_recorded
                && let Some(call) =
                    rank.collective(description, &gloo::COMMS, Timing::HostCompletion, &mut imported.lineup)
            {
                ticket = imported.lineup.add(&call, item.time(), step_at(item.start));
                item.body = Body::Collective(Collective { memory: Memory::Host, ..call });
            }
            imported.calls.push(Waiting { item, ticket, launch: None });
        }
        requests.all.retain(|request| !request.has_kernel && request.description.kind.is_some() && !is_recorded);
        if kernels == 0 {
            for request in requests.all.drain(..) {
                let Some(call) = rank.collective(
                    request.description,
                    &nccl::PROFILED_COMMS,
                    Timing::HostEnqueue,
                    &mut imported.lineup,
                ) else {
                    continue;
                };
                let Place { track, time } = request.place;
                let ticket = imported.lineup.add(&call, time, step_at(time.from));
                let name = rank.meta.texts.intern(call.kind.name());
                let item = Item::new(track, time.from, time.to, name, Body::Collective(call));
                imported.calls.push(Waiting { item, ticket, launch: None });
            }
        }

        let mut left_out = Vec::new();
        if unknown > 0 && !is_recorded {
            left_out.push(format!("{unknown} of its {kernels} NCCL kernels do not say which collective they are, and are in no table of collectives"));
        }
        if !requests.all.is_empty() {
            left_out.push(format!(
                "{} of its collectives have no kernel of their own there, and are not counted",
                requests.all.len()
            ));
        }
        left_out
    }
}

/// The rank that a trace is of.
pub struct Rank<'a> {
    pub meta: &'a mut Metadata,
    pub process: ProcessId,
    pub info: &'a DistributedInfo,
}

impl Rank<'_> {
    fn collective(
        &mut self,
        description: Description,
        library: &'static CommLibrary,
        timing: Timing,
        lineup: &mut Lineup,
    ) -> Option<Collective> {
        let kind = description.kind?;
        let group = self.group(&description, library, timing);
        let size = group.size;
        let member = lineup.member(self.meta, self.process, group);
        if let Some((name, text)) = description.group_name.as_ref().zip(description.group_description.as_ref()) {
            self.meta[member].process_group = ProcessGroup::new(name, text);
        }
        let mut collective = Collective {
            member: Some(member),
            seq: description.seq.filter(|_| !kind.is_point_to_point()),
            dtype: description.dtype.and_then(|name| self.dtype(&name)),
            splits_in: description.splits_in,
            splits_out: description.splits_out,
            may_be_uneven: description.may_be_uneven,
            peer: description.peer,
            ..Collective::new(self.meta.texts.intern(library.name), kind, timing)
        };
        match (description.elements_in, description.elements_out) {
            (Some(given), None) if !matches!(kind, CollectiveKind::ReduceScatter | CollectiveKind::AllToAll) => {
                collective.count_per_rank(given, None, size);
            }
            (given, taken) => {
                collective.elements_in = given;
                collective.elements_out = taken;
            }
        }
        if collective.bytes().is_none()
            && kind != CollectiveKind::Barrier
            && self.meta[self.process].observed.is_empty()
        {
            self.meta.warn(
                "some collectives add no bytes, since the trace lacks their sizes; profile with record_shapes=True",
            );
        }
        Some(collective)
    }

    fn group(&self, description: &Description, library: &'static CommLibrary, timing: Timing) -> Group {
        let DistributedInfo { rank, world_size, has_no_subgroup } = *self.info;
        let size = description.group_size.or(world_size.filter(|_| has_no_subgroup));
        let place = description.group_ranks.iter().flatten().position(|&member| Some(member) == rank);
        // Releases that give no name may still list the members.
        let by_members = || Some(format!("ranks-{:?}", description.group_ranks.as_ref()?));
        Group {
            library,
            name: description.group_name.as_ref().map(|name| format!("group-{name}")).or_else(by_members),
            rank: place.map(|place| place as u32).or(rank.filter(|_| size == world_size)),
            size,
            timing,
        }
    }

    fn dtype(&mut self, name: &str) -> Option<Dtype> {
        let dtype = Dtype::named(name, &mut self.meta.texts);
        if dtype.is_none() && self.meta.warnings.len() < MAX_WARNINGS {
            self.meta.warn(format!("the size of the dtype {name:?} is unknown, so its collectives add no bytes"));
        }
        dtype
    }
}
