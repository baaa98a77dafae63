//! HCCL's calls as items.

use foldhash::HashMap;

use super::{
    COMM, COMMS, COUNT, DTYPE, DTYPES, FIRST_RANKS, ID, ITEMS, LIBRARY, OP, OPS, PEER, RANK, RECV_COUNTS, ROOT,
    ROOT_INFO, SEND_COUNTS, SIZE,
};
use crate::libraries::acl::STREAM;
use crate::libraries::communicators::Identity;
use crate::libraries::decode::{Call, Context, Decoder, Event, OWN, Output};
use crate::libraries::digest::Digest;
use crate::libraries::{npu_queue, owner};
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::{Body, CallRole, Collective, Ending, Member, MemberId, Memory, Timing, UnixNanos, Value};

#[derive(Clone, Copy, Default)]
struct Comm {
    member: Option<MemberId>,
    /// It may serve two ranks of a group alone, and number them otherwise than its member does.
    is_of_group: bool,
    /// Its collectives so far, where it is no group's and all of them have been seen.
    count: Option<u64>,
    /// The last number that its group gave. A method may make several calls, and only the first gets it.
    last_seq: Option<u64>,
}

#[derive(Default)]
pub struct Comms(HashMap<u64, Comm>);

impl Decoder for Comms {
    fn leave(&mut self, call: Call, context: &mut Context) {
        if context.thread.is_inside(|open| open.entry.site.library.name == LIBRARY.name) {
            return;
        }
        match call.entry.site.kind {
            Some(kind) => self.collective(kind, &call, context),
            None => self.other(&call, context),
        }
    }

    fn cut(&mut self, _time: UnixNanos, _ending: Ending, output: &mut Output) {
        for comm in self.0.values_mut() {
            comm.count = None;
        }
        // Calls that were in the task queue as tracing began have no group, so this waits for later ones.
        if self.0.values().any(|comm| comm.member.is_none()) {
            output.builder.meta.warn(
                "an HCCL communicator was made before tracing began, so its collectives have no Rank, Group size, \
                 Communicator or Seq; `tracer run` sees it made",
            );
        }
    }
}

impl Comms {
    fn other(&mut self, call: &Call, context: &mut Context) {
        let entry = &call.entry;
        let role = match entry.role() {
            "create" => CallRole::Create,
            "group_start" => CallRole::GroupStart,
            "group_end" => CallRole::GroupEnd,
            _ => CallRole::Teardown,
        };
        let mut body = call.api(role, context.output);
        if let Some(address) = call.exit.as_ref().and_then(|exit| exit.u64(COMM))
            && call.result() == Some(0)
        {
            context.output.communicators.forget(OWN, address);
            let comm = match owner::of(context).group_call.and_then(|call| call.member) {
                Some(member) => Comm { member: Some(member), is_of_group: true, ..Comm::default() },
                None => Comm { member: Some(new_member(entry, address, context)), count: Some(0), ..Comm::default() },
            };
            body.member = comm.member;
            self.0.insert(address, comm);
        } else if let Some(comm) = entry.u64(COMM).and_then(|address| self.0.remove(&address)) {
            body.member = comm.member;
        }
        context.output.push(call.item(Body::Call(body)));
    }

    fn collective(&mut self, kind: CollectiveKind, call: &Call, context: &mut Context) {
        let entry = &call.entry;
        let comm = self.0.entry(entry.u64(COMM).unwrap_or(0)).or_default();
        let group_call = owner::of(context).group_call.filter(|call| call.member.is_some());
        if let Some(group_call) = group_call {
            *comm = Comm { member: group_call.member, is_of_group: true, count: None, ..*comm };
        }
        let peer = match group_call {
            Some(group_call) => group_call.peer.or(entry.u32(PEER)),
            None if comm.is_of_group => None,
            None => entry.u32(PEER),
        };
        let counts = |key| entry.array(key, true);
        let mut collective = Collective {
            member: comm.member,
            dtype: context.output.dtype(&DTYPES, entry.u64(DTYPE)),
            reduce_op: context.output.named(&OPS, entry.u64(OP)),
            root: entry.u32(ROOT),
            peer,
            stream: entry.u64(STREAM),
            splits_in: counts(SEND_COUNTS),
            splits_out: counts(RECV_COUNTS),
            memory: Memory::Npu,
            may_share_launch: true,
            ..call.collective(kind, Timing::HostEnqueue, context.output)
        };
        if let Some(count) = entry.u64(COUNT) {
            let member = comm.member.map(|member| &context.output.builder.meta[member]);
            collective.count_per_rank(count, member.and_then(|it| it.rank), member.and_then(|it| it.size));
        }
        let total = |counts: &Option<Vec<u64>>| counts.as_ref()?.iter().try_fold(0u64, |sum, &it| sum.checked_add(it));
        if matches!(kind, AllToAllV | ReduceScatterV) {
            collective.elements_in = total(&collective.splits_in);
        }
        if matches!(kind, AllToAllV | AllGatherV) {
            collective.elements_out = total(&collective.splits_out);
        }
        if collective.is_meeting() {
            collective.seq = comm.next_seq(group_call.and_then(|call| call.seq));
        }
        if kind == BatchSendRecv && comm.is_of_group {
            comm.note_batch(context.output);
        }
        let is_unsized = collective.elements_in.is_none();
        let mut item = call.item(Body::Collective(collective));
        let task = npu_queue::running_task(context);
        let output = &mut *context.output;
        if is_unsized {
            output.arg(&mut item, "count", entry.u64(COUNT).map(Value::Uint));
        }
        output.arg(&mut item, "items", entry.u64(ITEMS).map(Value::Uint));
        output.arg(&mut item, "correlation_id", task.map(|task| Value::Uint(task.number)));
        owner::tie(&mut item, context);
        context.output.push(item);
    }
}

impl Comm {
    fn next_seq(&mut self, of_group: Option<u64>) -> Option<u64> {
        if let Some(seq) = of_group {
            return (self.last_seq.replace(seq) != Some(seq)).then_some(seq);
        }
        let seq = self.count?;
        self.count = Some(seq + 1);
        Some(seq)
    }

    /// torch_npu counts a batch as a collective, on the ranks that take part in it, so no later number holds.
    fn note_batch(&self, output: &mut Output) {
        let Some(evidence) = self.member.map(|member| output.communicators.of(member)) else { return };
        if evidence.transfers.is_empty() {
            evidence.transfers.push(self.last_seq.map_or(0, |seq| seq.saturating_add(1)));
            evidence.has_more_transfers = true;
        }
    }
}

fn new_member(creation: &Event, address: u64, context: &mut Context) -> MemberId {
    let rank = creation.u32(RANK);
    let size = creation.u32(SIZE);
    // A rank table gives the rank alone.
    let Some((rank, size)) = rank.zip(size) else {
        return context.output.builder.meta.add_member(Member::new(OWN, &COMMS, rank, size));
    };
    // The pairs of every pipeline have the same ids, and differ in their ranks.
    let id = match (creation.u64(ID), creation.u64(FIRST_RANKS)) {
        (Some(id), Some(ranks)) if size > 1 => Some(Digest::new().number(id).number(ranks).finish()),
        (id, _) => id.or_else(|| creation.u64(ROOT_INFO)),
    };
    context.member(Identity { library: &COMMS, address, id, rank, size })
}
