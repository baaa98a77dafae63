//! ATen operators, and the ids that a profiler in the job gives them.

use foldhash::HashMap;
use wildmatch::WildMatch;

use super::threads::{OpenOperator, ThreadState};
use crate::libraries::Wanted;
use crate::libraries::decode::{Call, Context, Decoder, Event};
use crate::probe::{Group, Key, Spec, arg};
use crate::target::binary::{Address, Binary, Function};
use crate::target::code::{Action, Flow, actions, sweep};
use crate::timeline::{Body, Ending, UnixNanos};

const ID: Key = Key::new("id");
const OPERATORS: &str = "_ZN2at4_ops";

/// What a kernel without multi-uprobe links gets, where each probe takes a tenth of a second to close.
const USUAL: [&str; 16] = [
    "mm",
    "addmm",
    "bmm",
    "matmul",
    "linear",
    "convolution",
    "convolution_backward",
    "embedding",
    "native_layer_norm",
    "scaled_dot_product_attention",
    "_softmax",
    "gelu",
    "relu",
    "copy_",
    "_to_copy",
    "_local_scalar_dense",
];

pub fn add(binary: &Binary, wanted: &Wanted, group: &mut Group) {
    let all = binary.functions_starting(OPERATORS);
    // `create_add_Tensor_typed_handle` looks the operator up by its name, which `add_Tensor` alone does not give away.
    let makers: HashMap<&str, &Function> = (all.iter())
        .filter_map(|function| {
            let (name, _) = identifier(function.name.strip_prefix(OPERATORS)?.strip_prefix('L')?)?;
            Some((name.strip_prefix("create_")?.strip_suffix("_typed_handle")?, function))
        })
        .collect();
    let mut globs: Vec<_> =
        wanted.operators.iter().map(|glob| WildMatch::new(glob.trim_start_matches("aten::"))).collect();
    if globs.is_empty() && !wanted.many_probes {
        globs.extend(USUAL.map(WildMatch::new));
        group.warnings.push(format!(
            "this kernel closes probes slowly, so only these operators are traced: {}; name others with --operators",
            USUAL.join(", ")
        ));
    }
    for function in &all {
        let Some((symbol, rest)) = identifier(&function.name[OPERATORS.len()..]) else { continue };
        if !rest.starts_with("4callE") || rest.contains('.') {
            continue;
        }
        let name = match makers.get(symbol) {
            Some(maker) => schema_name(binary, maker, symbol),
            None => callees(binary, function).find_map(|callee| schema_name(binary, &callee, symbol)),
        };
        let name = name.unwrap_or(symbol);
        if globs.is_empty() || globs.iter().any(|glob| glob.matches(name)) {
            group.add(binary, function, Spec::span("operator").named(format!("aten::{name}")));
        }
    }
}

/// Splits a mangled name after its first part, which its length precedes.
fn identifier(mangled: &str) -> Option<(&str, &str)> {
    let digits = mangled.bytes().take_while(u8::is_ascii_digit).count();
    mangled[digits..].split_at_checked(mangled[..digits].parse().ok()?)
}

/// The name after `aten::` that `maker` passes on, which the operator's symbol starts with.
fn schema_name<'a>(binary: &'a Binary, maker: &Function, symbol: &str) -> Option<&'a str> {
    let name = |address| binary.text(Address(address))?.strip_prefix("aten::").filter(|name| symbol.starts_with(name));
    // Before 2.6 the name was a variable of the operator's.
    let stored = || {
        let variable = binary.data_symbol(&format!("{OPERATORS}{}{symbol}4nameE", symbol.len()))?;
        name(u64::from_le_bytes(*binary.bytes(variable, 8)?.first_chunk()?))
    };
    let constants = actions(binary, maker).into_iter().filter_map(|action| match action {
        Action::Constant(address) => name(address),
        _ => None,
    });
    constants.max_by_key(|name| name.len()).or_else(stored)
}

/// In a stripped file, the small functions that an operator calls and that have no name: its maker is one.
fn callees<'a>(binary: &'a Binary, function: &Function) -> impl Iterator<Item = Function> + 'a {
    const MAX_MAKER_BYTES: u64 = 1024;
    let (bytes, mut instructions) = (binary.bytes(function.address, function.size.min(1 << 16) as usize), Vec::new());
    sweep(binary.arch(), bytes.unwrap_or_default(), function.address, &mut instructions);
    let callees = instructions.into_iter().filter_map(|instruction| match instruction.flow {
        Flow::Call(callee) => callee.function(binary),
        _ => None,
    });
    callees.filter(|callee| callee.name.is_empty() && callee.size <= MAX_MAKER_BYTES)
}

/// These fire only while a profiler runs, and matter only to the operators and the task queue.
pub fn add_profiler_ids(binary: &Binary, group: &mut Group) {
    let mut add = |prefix, name, spec| group.add_starting(binary, prefix, name, spec);
    let push = Spec::point("push").with([arg(1).u64(ID)]);
    add("_ZN9libkineto21ActivityProfilerProxy17pushCorrelationIdE", "pushCorrelationId", push);
    add("_ZN9libkineto21ActivityProfilerProxy16popCorrelationIdE", "popCorrelationId", Spec::point("pop"));
}

pub struct Operators;

impl Decoder for Operators {
    fn enter(&mut self, entry: &Event, context: &mut Context) {
        if entry.role() == "operator" {
            let operator = OpenOperator { id: context.output.new_external_id(), has_profilers_id: false };
            context.thread.states.get_or_default::<ThreadState>().operators.push(operator);
        }
    }

    fn leave(&mut self, call: Call, context: &mut Context) {
        /// A profiler that stops inside an operator never pops its id.
        const MAX_DEPTH: usize = 256;
        let thread = context.thread.states.get_or_default::<ThreadState>();
        match (call.entry.role(), call.entry.u64(ID)) {
            ("operator", _) => {
                let external_id = thread.operators.pop().map(|operator| operator.id);
                context.output.push(call.item(Body::Operator { external_id, phase: None }));
            }
            ("push", Some(id)) if thread.profiler_ids.len() < MAX_DEPTH => {
                thread.profiler_ids.push(id);
                // The dispatcher pushes just inside the operator's own function.
                if let Some(innermost) = thread.operators.last_mut().filter(|it| !it.has_profilers_id) {
                    *innermost = OpenOperator { id, has_profilers_id: true };
                }
            }
            _ => _ = thread.profiler_ids.pop(),
        }
    }

    fn cut_thread(&mut self, _time: UnixNanos, _ending: Ending, context: &mut Context) {
        context.thread.states.get_or_default::<ThreadState>().profiler_ids.clear();
    }
}
