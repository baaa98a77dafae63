//! `record_function` ranges, backward passes and the profiler's windows.

use foldhash::HashMap;

use super::threads::{Backward, OpenRange, ThreadState};
use super::{after_result, c10d};
use crate::libraries::decode::{Call, Context, Decoder, Event, Output};
use crate::libraries::{Filter, Notice, Wanted};
use crate::probe::{Edge, Group, Hit, Key, SiteDescription, Spec, Value as Raw, arg, result};
use crate::target::binary::{Arch, Binary};
use crate::timeline::unread::Yield;
use crate::timeline::{Body, Ending, Item, PROFILER_WINDOW, Phase, RangeRef, TrackId, UnixNanos};

const TEXT: Key = Key::new("text");
const HANDLE: Key = Key::new("handle");
const ID: Key = Key::new("id");

/// Far deeper than ranges nest, so only those whose end goes unseen reach it.
const MAX_DEPTH: usize = 256;

pub fn add(binary: &Binary, wanted: &Wanted, group: &mut Group) {
    let mut add =
        |prefix, name, spec: Spec| group.add_starting(binary, prefix, name, spec.yielding(Some(Yield::Steps)));
    // Both string ABIs keep the pointer to the characters first.
    let text = [after_result(binary, 0).at(0).text(TEXT, 256)];
    // Ranges need not nest, so the object that the call returns pairs them. Only x86 leaves it within reach.
    let enter = match binary.arch() {
        Arch::X86_64 if !wanted.lean => Spec::span("range").with_at_exit([result().at(0).u64(HANDLE)]),
        _ => Spec::point("range"),
    };
    add("_ZN5torch8autograd8profiler25record_function_enter_newE", "record_function", enter.with(text));
    let exit = Spec::point("range_end").with([arg(0).at(0).u64(HANDLE)]);
    add("_ZN5torch8autograd8profilerL24record_function_exit_newE", "record_function_exit", exit);
    add("_ZN5torch8autograd6Engine7executeE", "backward", Spec::span("backward"));
    if !wanted.lean {
        let mut add = |prefix, name, spec: Spec| group.add_starting(binary, prefix, name, spec.yielding(None));
        add("_ZN5torch8autograd8profiler14enableProfilerE", "enableProfiler", Spec::point("profiler_start"));
        add("_ZN5torch8autograd8profiler15disableProfilerE", "disableProfiler", Spec::point("profiler_stop"));
        let push = Spec::point("range_id").with([arg(1).u64(ID)]);
        add("_ZN9libkineto21ActivityProfilerProxy21pushUserCorrelationIdE", "pushUserCorrelationId", push);
    }
}

/// The stage of a step that PyTorch marks with a `record_function` range of this text.
pub fn phase_of(text: &str) -> Option<Phase> {
    let marks = [
        ("enumerate(DataLoader)#", Phase::DataWait),
        ("DistributedDataParallel.forward", Phase::Forward),
        ("FullyShardedDataParallel.forward", Phase::Forward),
        ("FSDP::root_pre_forward", Phase::ForwardStart),
        ("FSDP::post_forward", Phase::ForwardEnd),
        ("Optimizer.step#", Phase::Optimizer),
    ];
    marks.into_iter().find(|(prefix, _)| text.starts_with(prefix)).map(|(_, phase)| phase)
}

/// The number of the step that a profiler's schedule marks with a range of this text.
pub fn step_number(text: &str) -> Option<u64> {
    text.strip_prefix("ProfilerStep#")?.parse().ok()
}

/// As [`phase_of`], with the marks that only a profiler's trace has.
pub fn phase_in_profile(text: &str) -> Option<Phase> {
    // Before PyTorch 1.10 a node had no range around it, and went by its own name, as `AddBackward0`.
    let is_old_node =
        || text.trim_end_matches(|it: char| it.is_ascii_digit()).ends_with("Backward") && !text.contains([':', ' ']);
    if text.starts_with("aten::") {
        None
    } else if step_number(text).is_some() {
        Some(Phase::Step)
    } else if text.starts_with("autograd::engine::evaluate_function")
        || text.starts_with("torch::autograd::")
        || is_old_node()
    {
        Some(Phase::BackwardNode)
    } else {
        phase_of(text)
    }
}

#[derive(Default)]
pub struct Ranges {
    /// The id that a profiler has given the range that each thread is entering.
    profiler_ids: HashMap<TrackId, u64>,
    window: Option<Item>,
}

impl Ranges {
    fn open(&mut self, call: &Call, context: &mut Context) {
        let text = call.entry.text(TEXT).unwrap_or("record_function".into());
        let external_id = self.profiler_ids.remove(&call.track).unwrap_or_else(|| context.output.new_external_id());
        let ranges = &mut context.thread.states.get_or_default::<ThreadState>().ranges;
        let phase = phase_of(&text).filter(|phase| {
            let is_same =
                |open: &OpenRange| matches!(open.item.body, Body::Range { phase: Some(own), .. } if own == *phase);
            // One optimizer may wrap another.
            !ranges.iter().any(is_same)
        });
        let body = Body::Range { external_id: Some(external_id), phase };
        let item = Item::new(call.track, call.end, call.end, context.output.text(&text), body);
        if ranges.len() == MAX_DEPTH {
            context.output.push(ranges.remove(0).ended(call.end, Ending::Unseen));
        }
        let handle = call.exit.as_ref().and_then(|exit| exit.u64(HANDLE));
        ranges.push(OpenRange { item, id: external_id, handle, is_call: false });
    }
}

impl Decoder for Ranges {
    fn enter(&mut self, entry: &Event, context: &mut Context) {
        if entry.role() == "c10d" {
            c10d::enter(entry, context);
        } else if entry.role() == "backward" {
            let range = RangeRef { id: context.output.new_external_id(), name: entry.site.name };
            let Backward(running) = context.states.get_or_default();
            // Checkpointing runs one backward pass inside another.
            let phase = running.is_none().then_some(Phase::Backward);
            running.get_or_insert(range);
            let body = Body::Range { external_id: Some(range.id), phase };
            let item = Item::new(context.thread.track, entry.time, entry.time, range.name, body);
            let open = OpenRange { item, id: range.id, handle: None, is_call: true };
            context.thread.states.get_or_default::<ThreadState>().ranges.push(open);
        }
    }

    fn leave(&mut self, call: Call, context: &mut Context) {
        let entry = &call.entry;
        let ranges = &mut context.thread.states.get_or_default::<ThreadState>().ranges;
        match entry.role() {
            "range" if matches!(call.ending, Ending::Seen | Ending::NotProbed) => self.open(&call, context),
            "range" => {}
            "range_id" => self.profiler_ids.extend(entry.u64(ID).map(|id| (call.track, id))),
            "range_end" => {
                let is_it =
                    |open: &OpenRange| !open.is_call && (open.handle.is_none() || open.handle == entry.u64(HANDLE));
                if let Some(at) = ranges.iter().rposition(is_it) {
                    context.output.push(ranges.remove(at).ended(entry.time, Ending::Seen));
                }
            }
            "backward" => {
                if let Some(open) = ranges.iter().rposition(|open| open.is_call).map(|at| ranges.remove(at)) {
                    context.states.get_or_default::<Backward>().0.take_if(|running| running.id == open.id);
                    context.output.push(open.ended(call.end, call.ending));
                }
            }
            "profiler_start" => {
                let track = context.output.named_track("profiler");
                let (name, category) = (context.output.text("torch.profiler"), context.output.text(PROFILER_WINDOW));
                self.window = Some(Item::new(track, entry.time, entry.time, name, Body::Span { category }));
            }
            "profiler_stop" => self.cut(entry.time, Ending::Seen, context.output),
            _ => c10d::leave(call, context),
        }
    }

    fn cut_thread(&mut self, time: UnixNanos, ending: Ending, context: &mut Context) {
        for range in context.thread.states.get_or_default::<ThreadState>().ranges.drain(..) {
            context.output.push(range.ended(time, ending));
        }
    }

    fn cut(&mut self, time: UnixNanos, ending: Ending, output: &mut Output) {
        if let Some(window) = self.window.take() {
            output.push(Item { duration: time.since(window.start), ending, ..window });
        }
    }
}

/// Spots the moments that a capture can start or stop at, among the hits of one process.
#[derive(Default)]
pub struct Steps {
    /// By thread, the optimizer's range and how many ranges are open from there inwards.
    depths: HashMap<u32, u32>,
    /// Whether a backward pass has run since the last step, if one ever has.
    has_run_backward: Option<bool>,
}

impl Filter for Steps {
    fn see(&mut self, site: &SiteDescription, hit: &Hit, _values: &mut [Raw]) -> Option<Notice> {
        match (&*site.role, hit.values) {
            ("range", [Raw::Bytes(text)]) if site.edge != Edge::Exit => {
                if let Some(depth) = self.depths.get_mut(&hit.tid) {
                    *depth += 1;
                } else if phase_of(&String::from_utf8_lossy(text)) == Some(Phase::Optimizer) {
                    self.depths.insert(hit.tid, 1);
                }
            }
            ("range_end", _) => {
                let depth = self.depths.get_mut(&hit.tid)?;
                *depth -= 1;
                if *depth == 0 {
                    self.depths.remove(&hit.tid);
                    // A second optimizer on the same gradients is part of the same step.
                    let is_new = self.has_run_backward.as_mut().is_none_or(std::mem::take);
                    return is_new.then_some(Notice::StepEnd);
                }
            }
            ("backward", _) => self.has_run_backward = Some(true),
            ("profiler_start", _) => return Some(Notice::ProfilerStart),
            ("profiler_stop", _) => return Some(Notice::ProfilerStop),
            _ => {}
        }
        None
    }
}
