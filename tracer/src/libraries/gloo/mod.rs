//! Gloo. It has no API of its own beneath PyTorch's process group, so its collectives are recorded there.

use super::communicators::Identity;
use super::decode::{Call, Context, Decoder, Event};
use super::torch::backends::{self, GLOO};
use super::torch::c10d::{self, Method, Share};
use super::torch::groups::{self, Names};
use super::torch::{self, DTYPES, after_result};
use super::{Groups, Library, Wanted, owner, unanimous};
use crate::probe::{Description, Field, Key, Place, SiteDescription, Spec};
use crate::target::binary::Binary;
use crate::target::code::{Action, Value, actions_of};
use crate::timeline::snapshot::{Duty, FrameRole, ThreadLook};
use crate::timeline::{Body, Collective, CollectiveKind, CommLibrary, MemberId, Memory, Timing};

pub const LIBRARY: Library = Library {
    name: "gloo",
    comms: Some(&COMMS),
    find,
    shares: Some("torch"),
    takes,
    decoder: |_| Box::new(Calls),
    frame_role,
    duty,
    ..Library::NONE
};

pub static COMMS: CommLibrary = CommLibrary {
    name: "gloo",
    title: "gloo",
    counts_each_kind: false,
    has_random_ids: false,
    shows_completion: false,
    runs_on_device: false,
    is_wrapper: false,
    may_count_transfers: false,
};

const GROUP: Key = Key::new("group");
const NAME: Key = Key::new("name");
const RANK: Key = Key::new("rank");
const SIZE: Key = Key::new("size");
const SEQ: Key = Key::new("seq");
const COUNT: Key = Key::new("count");
const DTYPE: Key = Key::new("dtype");
const PEER: Key = Key::new("peer");
const ROOT: Key = Key::new("root");

#[derive(Debug, Default)]
struct Layout {
    /// In a backend: its rank, which its size follows; its group's name; and gloo's count of collectives.
    rank: Option<u32>,
    name: Option<u32>,
    count: Option<u32>,
    /// In a tensor: its type, which follows its number of elements.
    dtype: Option<u32>,
}

impl Layout {
    fn derive(binary: &Binary) -> Self {
        let this = Value::argument(0);
        let rank = backends::base_rank(binary);
        let count = backends::count(binary, &GLOO);
        // An empty string points into itself.
        let built = backends::stores(binary, backends::CONSTRUCTOR).into_iter();
        let name = built.filter(|(at, value)| value.field_of(this) == Some(at + 16)).map(|(at, _)| at).min();
        let loads = |symbol, wanted| {
            actions_of(binary, symbol).into_iter().filter_map(move |action| match action {
                Action::Load { at, width } if width == wanted => at.field_of(at.base()),
                _ => None,
            })
        };
        let dtype = unanimous(loads("_ZNK3c1010TensorImpl8itemsizeEv", 2))
            .filter(|&dtype| loads("_ZN2at6native9sym_numelERKNS_6TensorE", 8).any(|numel| numel + 8 == dtype));
        Self { rank, name, count, dtype }
    }

    fn fields(&self, argument: impl Fn(u8) -> Place, method: &Method) -> Vec<Field> {
        let this = argument(0);
        let mut fields = vec![this.u64(GROUP)];
        fields.extend(self.rank.into_iter().flat_map(|rank| [this.at(rank).u32(RANK), this.at(rank + 4).u32(SIZE)]));
        fields.extend(self.name.map(|name| this.at(name).text(NAME, 48)));
        fields.extend(self.count.filter(|_| !method.kind.is_point_to_point()).map(|count| this.at(count).u32(SEQ)));
        let tensor = match method.share {
            Share::Tensor(index) => Some(argument(index).at(0)),
            Share::First(index) => Some(argument(index).at(0).at(0)),
            Share::Unknown => None,
        };
        if let Some((tensor, dtype)) = tensor.zip(self.dtype) {
            fields.extend([tensor.at(dtype - 8).u64(COUNT), tensor.at(dtype).u16(DTYPE)]);
        }
        // These options start with the root. Those of a reduction start with an operation whose size has changed.
        fields.extend(match method.name {
            "send" | "recv" => Some(argument(2).u32(PEER)),
            "broadcast" => Some(argument(2).at(0).u32(ROOT)),
            "gather" | "scatter" => Some(argument(3).at(0).u32(ROOT)),
            _ => None,
        });
        fields
    }
}

pub fn takes(_description: &Description, site: &SiteDescription) -> bool {
    CollectiveKind::from_name(&site.role).is_some()
}

fn frame_role(function: &str) -> Option<FrameRole> {
    let rest = function.strip_prefix("gloo::")?;
    Some(if rest.contains("connect") { FrameRole::Setup } else { FrameRole::Collective })
}

/// A worker runs each collective as an object of a class such as `AsyncAllreduceWork`, or calls `gloo::allreduce`.
fn duty(thread: &ThreadLook) -> Option<Duty> {
    let kind = |function: &str| {
        let of_class = function.strip_prefix("c10d::").and_then(|rest| rest.split_once("Async")?.1.split_once("Work"));
        let name = of_class.map(|(name, _)| name).or_else(|| function.strip_prefix("gloo::"))?;
        CollectiveKind::from_name(&name.to_lowercase())
    };
    thread.native.iter().rev().find_map(|frame| kind(frame.function.as_deref()?)).map(Duty::Runs)
}

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if !wanted.has(torch::RANGES) || !torch::is_in(binary) && !c10d::may_be_in(binary) {
        return;
    }
    let methods = c10d::methods(binary, GLOO.prefix);
    if methods.is_empty() {
        return;
    }
    let group = groups.of(&LIBRARY, torch::RANGES);
    let layout = Layout::derive(binary);
    let group_fields = c10d::group_fields(binary, Names::derive(binary));
    for (function, method) in methods {
        let spec = Spec::span(method.kind.name()).named(format!("gloo_{}", method.kind.name()));
        let fields = layout.fields(|index| after_result(binary, index), method);
        group.add(binary, &function, spec.with(fields).with(group_fields.clone()));
    }
    group.offsets([
        ("rank_", layout.rank),
        ("pg_uid_", layout.name),
        ("counter", layout.count),
        ("dtype", layout.dtype),
    ]);
}

fn identity(call: &Event) -> Option<Identity> {
    let name = call.text(NAME).filter(|name| !name.is_empty());
    let id = name.map(|name| backends::id_of(&name));
    let identity =
        Identity { library: &COMMS, address: call.u64(GROUP)?, id, rank: call.u32(RANK)?, size: call.u32(SIZE)? };
    (identity.rank < identity.size).then_some(identity)
}

fn member(call: &Event, identity: Identity, context: &mut Context) -> MemberId {
    let member = context.member(identity);
    let evidence = context.output.communicators.of(member);
    evidence.is_unique = true;
    if evidence.process_group.is_none() {
        evidence.process_group = groups::group_of(call);
    }
    member
}

struct Calls;

impl Decoder for Calls {
    fn leave(&mut self, call: Call, context: &mut Context) {
        let entry = &call.entry;
        let Some(kind) = entry.site.kind else { return };
        // Gloo makes some collectives out of others.
        if context.thread.is_inside(|open| open.entry.site.kind.is_some()) {
            return;
        }
        let identity = identity(entry);
        let mut collective = Collective {
            member: identity.map(|identity| member(entry, identity, context)),
            seq: entry.u64(SEQ),
            dtype: context.output.dtype(&DTYPES, entry.u64(DTYPE)),
            root: entry.u32(ROOT),
            peer: entry.u32(PEER),
            memory: Memory::Host,
            ..call.collective(kind, Timing::HostEnqueue, context.output)
        };
        if let Some(count) = entry.u64(COUNT) {
            collective.count_per_rank(count, identity.map(|it| it.rank), identity.map(|it| it.size));
        }
        let mut item = call.item(Body::Collective(collective));
        owner::tie(&mut item, context);
        context.output.push(item);
    }
}
