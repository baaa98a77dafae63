//! The steps of NCCL's network proxy, from the profiler hooks that it calls whether or not a plugin is loaded.

use foldhash::HashMap;

use super::PEER;
use crate::libraries::decode::{Call, Context, Decoder, Output};
use crate::libraries::unanimous;
use crate::probe::{Group, Key, Spec, arg};
use crate::target::binary::{Binary, Function};
use crate::target::code::{Action, Value as Symbolic, actions_given};
use crate::timeline::{Body, Ending, Item, UnixNanos, Value};

/// Each hook takes the index of a part of an operation, the operation, and a step.
const PART: Key = Key::new("part");
const OPERATION: Key = Key::new("operation");
const STEP: Key = Key::new("step");
const STATE: Key = Key::new("state");
const CHANNEL: Key = Key::new("channel");
const BYTES: Key = Key::new("bytes");

/// The states of the profiler plugin ABI: each one's number, whether it is a send's, and what the step waits for in it.
/// The last flag says that the step's size is known by then.
const STATES: [(u32, bool, &str, bool); 6] = [
    (8, true, "GPU wait (us)", false),
    (20, true, "peer wait (us)", false),
    (9, true, "network (us)", true),
    (10, false, "network (us)", false),
    (11, false, "flush (us)", true),
    (12, false, "GPU wait (us)", false),
];

/// Where each part of an operation keeps what we read.
#[derive(Debug, PartialEq, Eq)]
struct Part {
    stride: u16,
    channel: u32,
    peer: Option<u32>,
    bytes: Option<u32>,
}

impl Part {
    /// From the code that fills in an event for a plugin, run for part 0 and for part 1.
    fn derive(binary: &Binary, record: &Function) -> Option<Self> {
        let hooks = ["_Z29ncclProfilerStartProxyOpEventi", "_Z33ncclProfilerStartSendProxyOpEventi"];
        let start = hooks.iter().find_map(|prefix| binary.functions_starting(prefix).pop())?;
        let field = |at: Symbolic| at.field_of(Symbolic::argument(1));
        let copies = |function, part, wanted: u8| -> Vec<(i64, u32)> {
            let stores = actions_given(binary, function, part).into_iter().filter_map(|action| match action {
                Action::Store { at, value, width } if width == wanted => {
                    at.distance_from(Symbolic::STACK).zip(field(value.source()?))
                }
                _ => None,
            });
            stores.collect()
        };
        // The channel is the one field that the event narrows to a byte.
        let ((slot, channel), (_, next)) = (unanimous(copies(&start, 0, 1))?, unanimous(copies(&start, 1, 1))?);
        let stride = u16::try_from(next.checked_sub(channel)?).ok().filter(|&stride| channel < stride.into())?;
        let is_own = |offset: &u32| *offset < stride.into();
        // The event has the rank and a pid before the channel, and the peer and a count of steps after it.
        let earlier: Vec<_> =
            copies(&start, 0, 4).into_iter().filter(|copy| copy.0 < slot).map(|copy| copy.1).collect();
        let loads = actions_given(binary, &start, 0).into_iter().filter_map(|action| match action {
            Action::Load { at, width: 4 } => field(at).filter(is_own),
            _ => None,
        });
        let peer =
            unanimous(loads.filter(|offset| !earlier.contains(offset) && ![channel, channel + 4].contains(offset)));
        let bytes = unanimous(copies(record, 0, 8).into_iter().map(|copy| copy.1).filter(is_own));
        Some(Self { stride, channel, peer, bytes })
    }
}

pub fn add(binary: &Binary, group: &mut Group) {
    let hook = |prefix| binary.functions_starting(prefix).pop();
    let hooks = hook("_Z37ncclProfilerRecordProxyStepEventStatei").zip(hook("_Z30ncclProfilerStopProxyStepEventi"));
    let Some((record, stop)) = hooks else {
        let why = "it needs NCCL 2.26 or later, with its local symbols";
        group.missing.push(("ncclProfilerRecordProxyStepEventState".into(), why.into()));
        group.warnings.push(format!("proxy steps cannot be traced: {why}"));
        return;
    };
    let step = |role| Spec::point(role).with([arg(0).u32(PART), arg(1).u64(OPERATION), arg(2).u32(STEP)]);
    let mut state = step("state").named("ncclProfilerRecordProxyStepEventState").with([arg(3).u32(STATE)]);
    match Part::derive(binary, &record) {
        Some(Part { stride, channel, peer, bytes }) => {
            let part = arg(1).element(0, stride);
            group.offsets([("sub.channelId", Some(channel)), ("sub.peer", peer), ("sub.transSize", bytes)]);
            state = (state.with([part.at(channel).u32(CHANNEL)]).with(peer.map(|peer| part.at(peer).u32(PEER))))
                .with(bytes.map(|bytes| part.at(bytes).u64(BYTES)));
        }
        None => {
            group.warnings.push("its proxy's layout failed the checks, so steps have no channel, peer or size".into())
        }
    }
    group.add(binary, &record, state);
    group.add(binary, &stop, step("stop").named("ncclProfilerStopProxyStepEvent"));
}

struct Step {
    /// Each state that it has entered, as an index of [`STATES`], and when.
    states: Vec<(usize, UnixNanos)>,
    number: u64,
    channel: Option<u32>,
    peer: Option<u32>,
    bytes: Option<u64>,
}

#[derive(Default)]
pub struct Steps {
    open: HashMap<[Option<u64>; 3], Step>,
}

impl Step {
    fn end(self, end: UnixNanos, ending: Ending, output: &mut Output) {
        let (first, start) = self.states[0];
        let side = if STATES[first].1 { "Send" } else { "Recv" };
        let lane = self.channel.map_or(format!("network {side}"), |channel| format!("channel {channel:02} {side}"));
        let track = output.named_track(lane);
        let body = Body::Span { category: output.text("nccl_net") };
        let mut item = Item { ending, ..Item::new(track, start, end, output.text(side), body) };
        output.arg(&mut item, "channel", self.channel.map(|channel| Value::Uint(channel.into())));
        output.arg(&mut item, "peer", self.peer.map(|peer| Value::Uint(peer.into())));
        output.arg(&mut item, "step", Some(Value::Uint(self.number)));
        output.arg(&mut item, "bytes", self.bytes.map(Value::Uint));
        let ends = self.states[1..].iter().map(|&(_, time)| time).chain([end]);
        for (&(state, from), to) in self.states.iter().zip(ends) {
            output.arg(&mut item, STATES[state].2, Some(Value::Float(to.since(from) as f64 / 1e3)));
        }
        output.push(item);
    }
}

impl Decoder for Steps {
    fn leave(&mut self, Call { entry, .. }: Call, context: &mut Context) {
        let key = [OPERATION, PART, STEP].map(|key| entry.u64(key));
        let Some(state) = STATES.iter().position(|state| Some(state.0) == entry.u32(STATE)) else {
            if let Some(step) = self.open.remove(&key).filter(|_| entry.role() == "stop") {
                step.end(entry.time, Ending::Seen, context.output);
            }
            return;
        };
        // A step that began before the probes would show with part of its time.
        if state == 0 || STATES[state - 1].1 != STATES[state].1 {
            let (channel, peer) = (entry.u32(CHANNEL), entry.u32(PEER).filter(|&peer| peer as i32 >= 0));
            let number = key[2].unwrap_or(0);
            self.open.insert(key, Step { states: Vec::new(), number, channel, peer, bytes: None });
        }
        // A state is reported again for as long as the step is refused.
        if let Some(step) = self.open.get_mut(&key).filter(|step| step.states.iter().all(|seen| seen.0 != state)) {
            step.states.push((state, entry.time));
            step.bytes = step.bytes.or(entry.u64(BYTES).filter(|_| STATES[state].3));
        }
    }

    fn cut(&mut self, time: UnixNanos, ending: Ending, output: &mut Output) {
        let mut open: Vec<_> = self.open.drain().map(|(_, step)| step).collect();
        open.sort_by_key(|step| step.states[0].1);
        for step in open {
            step.end(time, ending, output);
        }
    }
}
