//! The smallest library that works everywhere, as an example. `tests/workloads/toy.cc` is its code.

use super::communicators::Identity;
use super::decode::{Call, Context, Decoder};
use super::frames::after_prefix;
use super::{Groups, Library, Reader, Wanted};
use crate::probe::{Key, Spec, arg};
use crate::target::binary::Binary;
use crate::target::process::Process;
use crate::target::symbolize::Module;
use crate::timeline::CollectiveKind::AllReduce;
use crate::timeline::snapshot::{FrameRole, Look};
use crate::timeline::{Body, Collective, CommLibrary, ProbeSet, Series, SetDefault, Standing, Timing};

pub const LIBRARY: Library = Library {
    name: "toy",
    sets: &[ProbeSet { name: "toy", default: SetDefault::On, shows_progress: true, marks_steps: false }],
    comms: Some(&COMMS),
    find,
    decoder: |_| Box::new(Calls),
    marks_a_job: |binary| binary.function(ALL_REDUCE).is_some(),
    reader,
    frame_role: |function| after_prefix(function, "toy").map(|_| FrameRole::Wait),
    ..Library::NONE
};

static COMMS: CommLibrary = CommLibrary {
    name: "toy",
    title: "toy",
    counts_each_kind: false,
    has_random_ids: false,
    shows_completion: false,
    runs_on_device: false,
    is_wrapper: false,
    may_count_transfers: false,
};

const ALL_REDUCE: &str = "toyAllReduce";
const COMM: Key = Key::new("comm");
const RANK: Key = Key::new("rank");
const SIZE: Key = Key::new("size");
const SEQ: Key = Key::new("seq");

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if wanted.has("toy") {
        let fields = [arg(0).u64(COMM), arg(0).at(0).u32(RANK), arg(0).at(4).u32(SIZE), arg(0).at(8).u32(SEQ)];
        groups.of(&LIBRARY, "toy").add_named(binary, ALL_REDUCE, Spec::call("allreduce").with(fields));
    }
}

struct Calls;

impl Decoder for Calls {
    fn leave(&mut self, call: Call, context: &mut Context) {
        let entry = &call.entry;
        let (Some(address), Some(rank), Some(size)) = (entry.u64(COMM), entry.u32(RANK), entry.u32(SIZE)) else {
            return;
        };
        let collective = Collective {
            member: Some(context.member(Identity { library: &COMMS, address, id: Some(0), rank, size })),
            seq: entry.u64(SEQ),
            ..call.collective(AllReduce, Timing::HostEnqueue, context.output)
        };
        context.output.push(call.item(Body::Collective(collective)));
    }
}

/// The address of its one communicator.
struct World(u64);

fn reader(module: &Module) -> Option<Box<dyn Reader>> {
    Some(Box::new(World(module.in_process(module.binary.data_symbol("toyWorld")?))))
}

impl Reader for World {
    fn read(&mut self, process: &Process, look: &mut Look) {
        if let Some([rank, size, count]) = process.peek::<[u32; 3]>(self.0) {
            let library = COMMS.name.into();
            let series = vec![Series::enqueued(None, count.into())];
            look.members.push(Standing { library, address: self.0, rank, size, series, ..Standing::default() });
        }
    }
}
