//! The CUDA runtime and driver: where the host waits or replays a graph, and if asked for, its launches and copies.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use super::decode::{Call, Context, Decoder, Output};
use super::frames::{after_prefix, by_words};
use super::{Driver, Failure, Filter, Groups, Library, Notice, Wanted, owner};
use crate::probe::{Field, Group, Hit, Key, SiteDescription, Spec, Value as Raw, arg};
use crate::target::binary::{Binary, demangle};
use crate::timeline::snapshot::FrameRole;
use crate::timeline::{Body, CallRole, Ending, Fault, Item, ProbeSet, SetDefault, UnixNanos, Value};

pub const LIBRARY: Library = Library {
    name: "cuda",
    sets: &[
        ProbeSet { name: WAITS, default: SetDefault::On, shows_progress: true, marks_steps: false },
        ProbeSet { name: WORK, default: SetDefault::Off, shows_progress: false, marks_steps: false },
    ],
    driver: Some(Driver { set: WAITS, file_name: DRIVER_FILE, is_in: is_runtime_or_driver, is_api, may_be_enqueuing }),
    find,
    filter: |description, _| if description.set == WORK { Some(Box::new(Stubs::default())) } else { None },
    decoder: |_| Box::new(Calls::default()),
    category: |function| {
        if function.trim_start_matches('_').starts_with("cuda") { "cuda_runtime" } else { "cuda_driver" }
    },
    failure,
    frame_role,
    file_names: &[DRIVER_FILE],
    ..Library::NONE
};

/// The probe set of the calls in which a host waits, and that of its launches and other copies.
const WAITS: &str = "sync";
const WORK: &str = "cuda";
const DRIVER_FILE: &str = "libcuda.so";
const MARKS: [&str; 6] = [
    "cudaStreamSynchronize",
    "cudaLaunchKernel",
    "__cudaLaunchKernel",
    "cuStreamSynchronize",
    "cuLaunchKernel",
    "cuLaunchKernelEx",
];

const STREAM: Key = Key::new("stream");
const BYTES: Key = Key::new("bytes");
const KIND: Key = Key::new("kind");
/// A kernel as the runtime knows it: the address of its stub in the host's code.
const STUB: Key = Key::new("stub");
/// A kernel as the driver knows it.
const HANDLE: Key = Key::new("handle");
const NAME: Key = Key::new("name");

/// `cudaMemcpyKind`.
const KINDS: [&str; 5] = ["HtoH", "HtoD", "DtoH", "DtoD", "default"];
const MAY_GO_TO_HOST: [u32; 2] = [2, 4];
const STAYS_OFF_HOST: [u32; 3] = [0, 1, 3];

const MAX_UNNAMED: usize = 1 << 16;

type Row = (&'static str, &'static str, Vec<Field>);

fn sync() -> Vec<Row> {
    let stream = |index| vec![arg(index).u64(STREAM)];
    vec![
        ("cudaStreamSynchronize", "synchronize", stream(0)),
        ("cudaEventSynchronize", "synchronize", vec![]),
        ("cudaDeviceSynchronize", "synchronize", vec![]),
        ("cudaStreamBeginCapture", "graph_capture", stream(0)),
        ("cudaStreamBeginCaptureToGraph", "graph_capture", stream(0)),
        ("cudaStreamEndCapture", "graph_capture", stream(0)),
        ("cudaGraphLaunch", "graph_launch", stream(1)),
        ("cuStreamSynchronize", "synchronize", stream(0)),
        ("cuEventSynchronize", "synchronize", vec![]),
        ("cuCtxSynchronize", "synchronize", vec![]),
        ("cuStreamBeginCapture", "graph_capture", stream(0)),
        ("cuStreamBeginCaptureToGraph", "graph_capture", stream(0)),
        ("cuStreamEndCapture", "graph_capture", stream(0)),
        ("cuGraphLaunch", "graph_launch", stream(1)),
    ]
}

/// A copy to pageable memory returns only when the device has got that far. The runtime's copies go in any direction.
fn copies_to_host(wanted: &Wanted) -> Vec<Row> {
    let mut rows = vec![
        ("cuMemcpyDtoH", "copy_to_host", vec![arg(2).u64(BYTES)]),
        ("cuMemcpyDtoHAsync", "copy_to_host", vec![arg(2).u64(BYTES), arg(3).u64(STREAM)]),
    ];
    // A probe in the runtime traps for every copy, and DDP makes one for each parameter.
    if !wanted.lean {
        let directed = [arg(2).u64(BYTES), arg(3).u32(KIND)];
        rows.push(("cudaMemcpy", "copy_to_host", directed.to_vec()));
        rows.push(("cudaMemcpyAsync", "copy_to_host", [&directed[..], &[arg(4).u64(STREAM)]].concat()));
    }
    rows
}

fn work() -> Vec<Row> {
    // A `dim3` takes two registers, and a launch configuration has its stream at 32.
    let launch = |kernel, stream| vec![arg(0).u64(kernel), arg(stream).u64(STREAM)];
    let configured = |kernel| vec![arg(1).u64(kernel), arg(0).at(32).u64(STREAM)];
    let sized = |bytes| vec![arg(bytes).u64(BYTES)];
    let queued = |bytes, stream| vec![arg(bytes).u64(BYTES), arg(stream).u64(STREAM)];
    let directed = |fields: Vec<Field>| [fields, vec![arg(3).u32(KIND)]].concat();
    vec![
        ("cudaLaunchKernel", "launch", launch(STUB, 7)),
        ("cudaLaunchCooperativeKernel", "launch", launch(STUB, 7)),
        ("__cudaLaunchKernel", "launch", launch(HANDLE, 7)),
        ("cudaLaunchKernelExC", "launch", configured(STUB)),
        ("cudaMemcpy", "copy", directed(sized(2))),
        ("cudaMemcpyAsync", "copy", directed(queued(2, 4))),
        ("cudaMemcpyPeerAsync", "copy", queued(4, 5)),
        ("cudaMemset", "fill", sized(2)),
        ("cudaMemsetAsync", "fill", queued(2, 3)),
        ("cuLaunchKernel", "launch", launch(HANDLE, 8)),
        ("cuLaunchCooperativeKernel", "launch", launch(HANDLE, 8)),
        ("cuLaunchKernelEx", "launch", configured(HANDLE)),
        ("cuMemcpy", "copy", sized(2)),
        ("cuMemcpyAsync", "copy", queued(2, 3)),
        ("cuMemcpyHtoD", "copy", sized(2)),
        ("cuMemcpyDtoH", "copy", sized(2)),
        ("cuMemcpyHtoDAsync", "copy", queued(2, 3)),
        ("cuMemcpyDtoHAsync", "copy", queued(2, 3)),
        ("cuMemcpyDtoDAsync", "copy", queued(2, 3)),
    ]
}

fn failure(code: i32) -> Option<Failure> {
    /// A wait with a time limit says this when the work is not done yet.
    const NOT_READY: i32 = 600;
    (code != 0 && code != NOT_READY).then_some(Failure { fault: Fault::Own, meaning: None })
}

fn frame_role(function: &str) -> Option<FrameRole> {
    let is_own = is_api(function) || ["cublas", "cudnn"].iter().any(|prefix| after_prefix(function, prefix).is_some());
    is_own.then(|| by_words(function, &[(FrameRole::Teardown, &["Destroy"]), (FrameRole::Wait, &["Synchronize"])]))
}

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    // NCCL's own copy of the runtime serves only NCCL, whose calls are recorded as such.
    let is_private =
        || super::nccl::is_in(binary) && !binary.exports("cudaStreamSynchronize") && !super::torch::is_in(binary);
    if MARKS.iter().all(|symbol| binary.function(symbol).is_none()) || is_private() {
        return;
    }
    let copies_to_host = if wanted.has(WAITS) { copies_to_host(wanted) } else { Vec::new() };
    if wanted.has(WAITS) {
        let group = groups.of(&LIBRARY, WAITS);
        for (name, role, fields) in sync().into_iter().chain(copies_to_host.clone()) {
            let mut spec = Spec::call(role).with(fields);
            if name.starts_with("cudaMemcpy") {
                spec = spec.only_if(arg(3).is_one_of(&MAY_GO_TO_HOST));
            }
            add_every_form(binary, group, name, &spec);
        }
    }
    if wanted.has(WORK) {
        let group = groups.of(&LIBRARY, WORK);
        for (name, role, fields) in work() {
            let spec = Spec::call(role).with(fields);
            // What the other set records is not recorded twice.
            if copies_to_host.iter().all(|(other, ..)| *other != name) {
                add_every_form(binary, group, name, &spec);
            } else if name.starts_with("cudaMemcpy") {
                add_every_form(binary, group, name, &spec.only_if(arg(3).is_one_of(&STAYS_OFF_HOST)));
            }
        }
        for symbol in ["cuModuleGetFunction", "cuLibraryGetKernel"] {
            let spec = Spec::span("name").with([arg(2).text(NAME, 256)]).with_at_exit([arg(0).at(0).u64(HANDLE)]);
            group.add_named(binary, symbol, spec);
        }
    }
}

/// Later versions of a call, and those for per-thread default streams, take the same first arguments.
fn add_every_form(binary: &Binary, group: &mut Group, name: &str, spec: &Spec) {
    let mut seen = Vec::new();
    for suffix in ["", "_v2", "_ptsz", "_v2_ptsz", "_ptds", "_v2_ptds"] {
        if let Some(function) = binary.function(&format!("{name}{suffix}"))
            && !seen.contains(&function.address)
        {
            seen.push(function.address);
            group.add(binary, &function, spec.clone().named(name));
        }
    }
}

/// Whether this file is the runtime or the driver itself, and not one that has a copy linked in.
fn is_runtime_or_driver(binary: &Binary) -> bool {
    MARKS.iter().any(|symbol| binary.exports(symbol)) && !super::torch::is_in(binary)
}

/// Whether a function of this name belongs to the API of the runtime or the driver.
fn is_api(function: &str) -> bool {
    let name = function.trim_start_matches('_');
    let rest = name.strip_prefix("cuda").or_else(|| name.strip_prefix("cu"));
    rest.is_some_and(|rest| rest.starts_with(char::is_uppercase))
}

/// Whether a thread that is inside these functions of the runtime and the driver may be handing a stream work. cuBLAS
/// and its like enter the driver by ways that have no name, so only a name can rule that out.
fn may_be_enqueuing(functions: &[String]) -> bool {
    const VERBS: [&str; 5] = ["Launch", "Memcpy", "Memset", "EventRecord", "StreamWait"];
    let outermost = functions.iter().rfind(|function| is_api(function));
    outermost.is_none_or(|call| VERBS.iter().any(|verb| call.contains(verb)))
}

/// The role of a call that a device runtime's table gives.
pub fn call_role(role: &str) -> CallRole {
    match role {
        "launch" => CallRole::Launch,
        "copy" => CallRole::Copy,
        "copy_to_host" => CallRole::CopyToHost,
        "fill" => CallRole::Fill,
        // An update waits for the replay that is under way.
        "synchronize" | "graph_update" => CallRole::Synchronize,
        "graph_capture" => CallRole::GraphCapture,
        "graph_launch" => CallRole::GraphLaunch,
        _ => CallRole::Other,
    }
}

/// Whether a call of a device runtime waits for a whole stream or device.
pub fn drains(call: &Call, output: &Output) -> bool {
    call.entry.role() == "synchronize" && !output.builder.meta.texts[call.entry.site.name].contains("Event")
}

/// The stubs whose names have been asked for.
#[derive(Default)]
struct Stubs(HashSet<u64>);

impl Filter for Stubs {
    fn see(&mut self, site: &SiteDescription, hit: &Hit, _values: &mut [Raw]) -> Option<Notice> {
        let [Raw::Int(stub), ..] = *hit.values else { return None };
        (*site.fields.first()? == STUB.name && self.0.insert(stub)).then_some(Notice::NeedsName(stub))
    }
}

#[derive(Default)]
struct Calls {
    /// The kernels that were looked up while tracing.
    names: HashMap<u64, String>,
    /// Launches with their stubs. A stub's name is recorded a moment after its first launch.
    unnamed: VecDeque<(u64, Item)>,
}

impl Calls {
    fn release(&mut self, keep: usize, output: &mut Output) {
        while let Some((stub, _)) = self.unnamed.front() {
            let name = output.symbols.get(stub).cloned();
            let is_due = name.is_some() || self.unnamed.len() > keep;
            let Some((_, mut item)) = self.unnamed.pop_front_if(|_| is_due) else { break };
            output.arg(&mut item, "kernel", name.filter(|name| !name.is_empty()).map(Value::Text));
            output.push(item);
        }
    }
}

impl Decoder for Calls {
    fn leave(&mut self, call: Call, context: &mut Context) {
        let entry = &call.entry;
        if entry.role() == "name" {
            let named = call.exit.as_ref().and_then(|exit| exit.u64(HANDLE)).zip(entry.text(NAME));
            return self.names.extend(named.map(|(handle, name)| (handle, demangle(&name))));
        }
        let mut body = call.api(call_role(entry.role()), context.output);
        body.drains = drains(&call, context.output);
        body.stream = entry.u64(STREAM);
        body.external_id = owner::of(context).operator;
        let kernel = entry.u64(HANDLE).and_then(|handle| self.names.get(&handle)).cloned().map(Value::Text);
        let mut item = call.item(Body::Call(body));
        let kind = entry.u32(KIND).and_then(|kind| KINDS.get(kind as usize));
        context.output.arg(&mut item, "kernel", kernel);
        context.output.arg(&mut item, "bytes", entry.u64(BYTES).map(Value::Uint));
        context.output.arg(&mut item, "kind", kind.map(|&kind| Value::Text(kind.into())));
        match entry.u64(STUB) {
            Some(stub) => self.unnamed.push_back((stub, item)),
            None => context.output.push(item),
        }
        self.release(MAX_UNNAMED, context.output);
    }

    fn cut(&mut self, _time: UnixNanos, _ending: Ending, output: &mut Output) {
        self.release(0, output);
    }
}
