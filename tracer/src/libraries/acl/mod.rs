//! The CANN runtime, at the ACL level and the one beneath it.

use super::cuda::{call_role, drains};
use super::decode::{Call, Context, Decoder};
use super::frames::{after_prefix, by_words};
use super::{Groups, Library, Wanted, hccl, npu_queue, owner};
use crate::probe::{Key, Spec, arg};
use crate::target::binary::Binary;
use crate::timeline::snapshot::FrameRole;
use crate::timeline::{Body, ProbeSet, SetDefault, Value};

pub const LIBRARY: Library = Library {
    name: "acl",
    title: Some("the Ascend runtime"),
    sets: &[ProbeSet { name: SET, default: SetDefault::On, shows_progress: true, marks_steps: false }],
    find,
    shares: Some(GROUP_NAME),
    takes: |description, site| description.set == SET && !hccl::takes(description, site),
    decoder: |_| Box::new(Calls),
    category: |_| CATEGORY,
    frame_role,
    file_names: &["libascendcl.so", "libacl_rt.so", "libascend_hal.so", "libruntime.so"],
    ..Library::NONE
};

/// HCCL and torch_npu's queue are recorded under this name too.
pub const GROUP_NAME: &str = "ascend";
pub const SET: &str = "acl";
pub const CATEGORY: &str = "privateuse1_runtime";

pub const STREAM: Key = Key::new("stream");
const BYTES: Key = Key::new("bytes");
const COPIES: Key = Key::new("copies");
const KIND: Key = Key::new("kind");
const BLOCKS: Key = Key::new("blocks");
const DEVICE: Key = Key::new("device");
const EVENT: Key = Key::new("event");
const OPERATOR: Key = Key::new("operator");

/// A function, its role, and the place of each argument that is recorded.
type Row = (&'static str, &'static str, &'static [(Key, u8)]);

const ROWS: [Row; 47] = [
    ("aclrtSetDevice", "other", &[(DEVICE, 0)]),
    ("aclrtResetDevice", "other", &[(DEVICE, 0)]),
    ("aclrtSynchronizeDevice", "synchronize", &[]),
    ("aclrtSynchronizeDeviceWithTimeout", "synchronize", &[]),
    ("aclrtSynchronizeStream", "synchronize", &[(STREAM, 0)]),
    ("aclrtSynchronizeStreamWithTimeout", "synchronize", &[(STREAM, 0)]),
    ("aclrtSynchronizeEvent", "synchronize", &[(EVENT, 0)]),
    ("aclrtSynchronizeEventWithTimeout", "synchronize", &[(EVENT, 0)]),
    ("aclrtRecordEvent", "other", &[(EVENT, 0), (STREAM, 1)]),
    ("aclrtResetEvent", "other", &[(EVENT, 0), (STREAM, 1)]),
    ("aclrtStreamWaitEvent", "other", &[(STREAM, 0), (EVENT, 1)]),
    ("aclrtMemcpy", "copy", &[(BYTES, 3), (KIND, 4)]),
    ("aclrtMemcpyAsync", "copy", &[(BYTES, 3), (KIND, 4), (STREAM, 5)]),
    ("aclrtMemcpyAsyncWithCondition", "copy", &[(BYTES, 3), (KIND, 4), (STREAM, 5)]),
    ("aclrtMemcpyBatch", "copy", &[(COPIES, 4)]),
    ("aclrtMemcpyBatchAsync", "copy", &[(COPIES, 4), (STREAM, 9)]),
    ("aclrtValueWait", "other", &[(STREAM, 3)]),
    ("aclrtMemset", "fill", &[(BYTES, 3)]),
    ("aclrtMemsetAsync", "fill", &[(BYTES, 3), (STREAM, 4)]),
    ("aclmdlRIExecuteAsync", "graph_launch", &[(STREAM, 1)]),
    ("aclmdlRICaptureTaskUpdateBegin", "graph_update", &[(STREAM, 0)]),
    ("aclmdlRICaptureTaskUpdateEnd", "graph_update", &[(STREAM, 0)]),
    ("aclopCompileAndExecute", "execute", &[(OPERATOR, 0), (STREAM, 11)]),
    ("aclopCompileAndExecuteV2", "execute", &[(OPERATOR, 0), (STREAM, 11)]),
    ("aclrtLaunchKernel", "launch", &[(BLOCKS, 1), (STREAM, 4)]),
    ("aclrtLaunchKernelV2", "launch", &[(BLOCKS, 1), (STREAM, 5)]),
    ("aclrtLaunchKernelWithConfig", "launch", &[(BLOCKS, 1), (STREAM, 2)]),
    ("aclrtLaunchKernelWithHostArgs", "launch", &[(BLOCKS, 1), (STREAM, 2)]),
    ("aclrtLaunchKernelWithArgsArray", "launch", &[(BLOCKS, 1), (STREAM, 2)]),
    ("rtAicpuKernelLaunchExWithArgs", "launch", &[(OPERATOR, 1), (BLOCKS, 2), (STREAM, 5)]),
    ("rtFftsPlusTaskLaunch", "launch", &[(STREAM, 1)]),
    ("rtFftsPlusTaskLaunchWithFlag", "launch", &[(STREAM, 1)]),
    ("rtKernelLaunch", "launch", &[(BLOCKS, 1), (STREAM, 5)]),
    ("rtKernelLaunchWithHandle", "launch", &[(BLOCKS, 2), (STREAM, 5)]),
    ("rtKernelLaunchWithHandleV2", "launch", &[(BLOCKS, 2), (STREAM, 5)]),
    ("rtKernelLaunchWithFlag", "launch", &[(BLOCKS, 1), (STREAM, 4)]),
    ("rtKernelLaunchWithFlagV2", "launch", &[(BLOCKS, 1), (STREAM, 4)]),
    ("rtKernelLaunchEx", "launch", &[(STREAM, 3)]),
    ("rtKernelLaunchFwk", "launch", &[(OPERATOR, 0), (STREAM, 4)]),
    ("rtLaunchKernelByFuncHandle", "launch", &[(BLOCKS, 1), (STREAM, 3)]),
    ("rtLaunchKernelByFuncHandleV2", "launch", &[(BLOCKS, 1), (STREAM, 3)]),
    ("rtLaunchKernelByFuncHandleV3", "launch", &[(BLOCKS, 1), (STREAM, 3)]),
    ("rtStarsTaskLaunch", "launch", &[(STREAM, 2)]),
    ("rtsLaunchCpuKernel", "launch", &[(BLOCKS, 1), (STREAM, 2)]),
    ("rtsLaunchKernelWithHostArgs", "launch", &[(BLOCKS, 1), (STREAM, 2)]),
    ("rtsLaunchKernelWithConfig", "launch", &[(BLOCKS, 1), (STREAM, 2)]),
    ("rtsLaunchKernelWithDevArgs", "launch", &[(BLOCKS, 1), (STREAM, 2)]),
];

/// The calls that wait or that replay a graph. The others come with every operator.
const LEAN_ROLES: [&str; 3] = ["synchronize", "graph_update", "graph_launch"];

fn frame_role(function: &str) -> Option<FrameRole> {
    let rest = ["aclrt", "aclmdl", "rt"].iter().find_map(|prefix| after_prefix(function, prefix))?;
    Some(by_words(
        rest,
        &[(FrameRole::Teardown, &["Destroy", "Abort"]), (FrameRole::Wait, &["Synchronize", "TaskUpdate"])],
    ))
}

/// torch_npu has forwarders under the runtime's own names, which would count each call twice.
pub fn is_wanted_in(binary: &Binary, wanted: &Wanted) -> bool {
    wanted.has(SET) && !npu_queue::is_in(binary)
}

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if !is_wanted_in(binary, wanted) {
        return;
    }
    let group = groups.of(&LIBRARY, SET);
    for (symbol, role, arguments) in ROWS {
        if wanted.lean && !LEAN_ROLES.contains(&role) {
            continue;
        }
        let fields = arguments.iter().map(|&(key, index)| match key {
            OPERATOR => arg(index).text(key, 64),
            KIND | BLOCKS | DEVICE => arg(index).u32(key),
            _ => arg(index).u64(key),
        });
        group.add_named(binary, symbol, Spec::call(role).may_probe_return(wanted.return_probes).with(fields));
    }
}

struct Calls;

impl Decoder for Calls {
    fn leave(&mut self, call: Call, context: &mut Context) {
        const KINDS: [&str; 5] = ["HtoH", "HtoD", "DtoH", "DtoD", "default"];
        let entry = &call.entry;
        // The levels wrap one another, within a file and across files.
        if context.thread.is_inside(|open| open.entry.role() == entry.role() && entry.role() != "other") {
            return;
        }
        let mut body = call.api(call_role(entry.role()), context.output);
        body.drains = drains(&call, context.output);
        body.stream = entry.u64(STREAM);
        body.external_id = owner::of(context).operator;
        body.queue_task = npu_queue::running_task(context).map(|task| task.number);
        let mut item = call.item(Body::Call(body));
        let output = &mut *context.output;
        for key in [BYTES, COPIES, BLOCKS, DEVICE, EVENT] {
            output.arg(&mut item, key.name, entry.u64(key).map(Value::Uint));
        }
        let kind = entry.u32(KIND).and_then(|kind| KINDS.get(kind as usize));
        output.arg(&mut item, KIND.name, kind.map(|&kind| Value::Text(kind.into())));
        output.arg(&mut item, OPERATOR.name, entry.text(OPERATOR).map(|name| Value::Text(name.into())));
        output.push(item);
    }
}
