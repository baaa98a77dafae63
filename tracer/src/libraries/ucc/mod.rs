//! UCC: each collective from its post until the progress engine sees it complete.

mod arguments;
mod decoder;
mod layout;
mod live;

use layout::{Layout, args};

use super::frames::by_words;
use super::{Failure, Groups, Library, Wanted};
use crate::probe::{Field, Group, Key, Place, Spec, arg};
use crate::target::binary::Binary;
use crate::target::code::{Action, Value, actions_of};
use crate::timeline::snapshot::FrameRole;
use crate::timeline::unread::{Unread, Yield};
use crate::timeline::{CommLibrary, Fault, ProbeSet, SetDefault};

pub const LIBRARY: Library = Library {
    name: "ucc",
    title: Some("UCC"),
    sets: &[ProbeSet { name: "ucc", default: SetDefault::On, shows_progress: true, marks_steps: false }],
    comms: Some(&COMMS),
    find,
    decoder: |_| Box::new(decoder::Requests::default()),
    category: |_| "ucc_runtime",
    failure,
    marks_a_job: is_in,
    reader: live::reader,
    frame_role,
    ..Library::NONE
};

pub static COMMS: CommLibrary = CommLibrary {
    name: "ucc",
    title: "UCC team",
    counts_each_kind: false,
    has_random_ids: false,
    shows_completion: true,
    runs_on_device: false,
    is_wrapper: false,
    may_count_transfers: false,
};

const REQUEST: Key = Key::new("request");
const STATUS: Key = Key::new("status");
const EVENT: Key = Key::new("event");
const MASK: Key = Key::new("mask");
const TYPE: Key = Key::new("type");
const FLAGS: Key = Key::new("flags");
const OP: Key = Key::new("op");
const ROOT: Key = Key::new("root");
const SET_START: Key = Key::new("set_start");
const SET_STRIDE: Key = Key::new("set_stride");
const SET_SIZE: Key = Key::new("set_size");
const TEAM: Key = Key::new("team");
const ID: Key = Key::new("id");
const RANK: Key = Key::new("rank");
const SIZE: Key = Key::new("size");
const SEQ: Key = Key::new("seq");
const MAP_TYPE: Key = Key::new("map_type");
const MAP_SIZE: Key = Key::new("map_size");
const MAP_FIRST: Key = Key::new("map_first");
const MAP_SECOND: Key = Key::new("map_second");
const MAP_HEAD: Key = Key::new("map_head");

/// The source or the destination. Where it has counts in place of a count, its type and its kind of memory each lie
/// one word further on.
struct Side {
    offset: u32,
    count: Key,
    dtype: Key,
    dtype_v: Key,
    counts: Key,
    memory_v: Key,
    /// The types of collective that have counts on this side.
    varies_in: u32,
}

const SOURCE: Side = Side {
    offset: args::SOURCE,
    count: Key::new("source_count"),
    dtype: Key::new("source_dtype"),
    dtype_v: Key::new("source_dtype_v"),
    counts: Key::new("source_counts"),
    memory_v: Key::new("source_memory_v"),
    // ALLTOALLV, SCATTERV
    varies_in: 16 | 32768,
};

const DESTINATION: Side = Side {
    offset: args::DESTINATION,
    count: Key::new("destination_count"),
    dtype: Key::new("destination_dtype"),
    dtype_v: Key::new("destination_dtype_v"),
    counts: Key::new("destination_counts"),
    memory_v: Key::new("destination_memory_v"),
    // ALLGATHERV, ALLTOALLV, GATHERV, REDUCE_SCATTERV
    varies_in: 2 | 16 | 1024 | 8192,
};

const COUNT_64BIT: u32 = 4;
const MAP_ARRAY: u32 = 3;
const COMPLETED: u32 = 0;
const FAILED: u32 = 4;

pub fn is_in(binary: &Binary) -> bool {
    binary.function("ucc_collective_post").is_some()
}

fn failure(code: i32) -> Option<Failure> {
    const TIMED_OUT: i32 = -8;
    /// From -1 down.
    const MEANINGS: [&str; 8] = [
        "not supported",
        "not implemented",
        "invalid parameter",
        "no memory",
        "no resource",
        "no message",
        "not found",
        "timed out",
    ];
    if code >= 0 {
        return None;
    }
    let fault = if code == TIMED_OUT { Fault::Peer } else { Fault::Own };
    Some(Failure { fault, meaning: MEANINGS.get(code.unsigned_abs() as usize - 1).copied() })
}

/// A thread that drives UCC's progress may be found in UCX, with UCC's own frames out of reach.
fn frame_role(function: &str) -> Option<FrameRole> {
    let rows: [(_, &[_]); 3] = [
        (FrameRole::Teardown, &["_destroy"]),
        (FrameRole::Setup, &["_create"]),
        (FrameRole::Collective, &["collective", "progress"]),
    ];
    (function.starts_with("ucc_") || function.starts_with("ucp_worker_")).then(|| by_words(function, &rows))
}

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if !wanted.has("ucc") || !is_in(binary) {
        return;
    }
    let layout = Layout::derive(binary);
    let group = groups.of(&LIBRARY, "ucc");
    describe(group, &layout);
    group.description.unread.extend(lacks(binary, &layout));
    // A request can complete inside its own post call, so it is remembered on entry.
    let post = |task| Spec::point("post").with(request(&layout, &task)).remembering(REQUEST);
    group.add_named(binary, "ucc_collective_post", post(arg(0)));
    group.add_named(binary, "ucc_collective_triggered_post", post(arg(1).at(24)));
    let ending =
        |role, status| Spec::point(role).with([arg(0).u64(REQUEST), arg(0).at(status).u32(STATUS)]).recalling(0);
    let notify = ending("complete", layout::STATUS).with([arg(1).u32(EVENT)]);
    let sees_completion =
        group.add_named(binary, "ucc_event_manager_notify", notify.only_if(arg(1).is_one_of(&[COMPLETED, FAILED])));
    if !sees_completion {
        group.miss(
            "ucc_event_manager_notify",
            "the file lacks it, so a collective ends only when it is finalized",
            None,
        );
    }
    // A post that is refused, or a failure that comes up from a sub-task, ends a request with no notice.
    if !wanted.lean || !sees_completion {
        group.add_named(binary, "ucc_collective_finalize", ending("finalize", layout::VISIBLE_STATUS));
    }
    let call = |role| Spec::call(role).may_probe_return(wanted.return_probes);
    group.add_named(binary, "ucc_team_create_post", call("create"));
    group.add_named(binary, "ucc_team_destroy", call("destroy").with(identity(&layout, &arg(0))));
}

fn identity(layout: &Layout, team: &Place) -> Vec<Field> {
    let fields = layout.team.map(|at| [team.at(at.id).u16(ID), team.at(at.rank).u32(RANK), team.at(at.size).u32(SIZE)]);
    fields.into_iter().flatten().chain([team.u64(TEAM)]).collect()
}

fn request(layout: &Layout, task: &Place) -> Vec<Field> {
    let mut fields = vec![task.u64(REQUEST), task.at(layout::VISIBLE_STATUS).u32(STATUS)];
    let team = layout.team.map(|at| (task.at(at.pointer), at));
    if let Some((team, _)) = &team {
        fields.extend(identity(layout, team));
        fields.extend(layout.seq.map(|(seq, _)| task.at(seq).u32(SEQ)));
        if let Some(map) = layout.members() {
            fields.extend([
                team.at(map).u32(MAP_TYPE),
                team.at(map + 8).u64(MAP_SIZE),
                team.at(map + 16).u64(MAP_FIRST),
                team.at(map + 24).u64(MAP_SECOND),
                team.at(map + 16).bytes(MAP_HEAD, 16).when(team.at(map).is_one_of(&[MAP_ARRAY])),
            ]);
        }
    }
    let Some(start) = layout.args else { return fields };
    let at = |offset| task.at(start + offset);
    fields.extend([at(args::MASK).u32(MASK), at(args::TYPE).u32(TYPE), at(args::FLAGS).u32(FLAGS)]);
    fields.extend([at(args::OP).u32(OP), at(args::ROOT).u64(ROOT), at(args::ACTIVE_SET).u64(SET_START)]);
    fields.extend([at(args::ACTIVE_SET + 8).u64(SET_STRIDE), at(args::ACTIVE_SET + 16).u64(SET_SIZE)]);
    for Side { offset, count, dtype, dtype_v, counts, memory_v, varies_in } in [SOURCE, DESTINATION] {
        fields.extend([at(offset + 8).u64(count), at(offset + 16).u64(dtype), at(offset + 24).u64(dtype_v)]);
        fields.push(at(offset + 32).u32(memory_v));
        if let Some((team, own)) = &team {
            let wide = at(args::FLAGS).has_any_bit(COUNT_64BIT);
            let array = at(offset + 8).array(counts, team.at(own.size), Some(wide));
            fields.push(array.when(at(args::TYPE).has_any_bit(varies_in)));
        }
    }
    fields
}

fn describe(group: &mut Group, layout: &Layout) {
    group.offsets([
        ("task.args", layout.args),
        ("task.team", layout.team.map(|team| team.pointer)),
        ("task.seq_num", layout.seq.map(|(task, _)| task)),
        ("team.id", layout.team.map(|team| team.id)),
        ("team.rank", layout.team.map(|team| team.rank)),
        ("team.size", layout.team.map(|team| team.size)),
        ("team.seq_num", layout.seq.map(|(_, team)| team)),
        ("team.ctx_map", layout.members()),
    ]);
}

/// What this file can yield neither to probes nor to looks.
fn lacks(binary: &Binary, layout: &Layout) -> Vec<Unread> {
    let parts = [
        (layout.team.is_some(), Yield::Communicators),
        (layout.seq.is_some(), Yield::Counts),
        (layout.args.is_some(), Yield::Arguments),
    ];
    let lacking = parts.into_iter().filter(|(is_known, _)| !is_known);
    lacking
        .map(|(_, what)| unread(version(binary), what, "the layout of its teams and tasks failed the checks"))
        .collect()
}

fn unread(version: Option<String>, what: Yield, why: &str) -> Unread {
    Unread { version, ..Unread::new(LIBRARY.name, what, why) }
}

/// The function stores each of its three numbers through an argument.
fn version(binary: &Binary) -> Option<String> {
    let actions = actions_of(binary, "ucc_get_version");
    let number = |index| {
        actions.iter().find_map(|action| match *action {
            Action::Store { at, value, .. } if at == Value::argument(index) => value.as_constant(),
            _ => None,
        })
    };
    Some(format!("{}.{}.{}", number(0)?, number(1)?, number(2)?))
}
