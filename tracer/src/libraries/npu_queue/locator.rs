//! Finds the task queue's hidden functions in a stripped `libtorch_npu.so`, and checks each step.

use foldhash::HashMap;

use crate::libraries::unanimous;
use crate::target::binary::{Address, Binary, Function};
use crate::target::code::{Action, actions};

/// `std::function`'s helpers for the two function types that only the queue uses. They escape hidden visibility.
pub const EXEC_THUNK: &str = "_ZNSt17_Function_handlerIFiPvEPS1_E9_M_invokeERKSt9_Any_dataOS0_";
pub const COPY_THUNK: &str = "_ZNSt17_Function_handlerIFvPvS0_EPS1_E9_M_invokeERKSt9_Any_dataOS0_S7_";

pub fn is_in(binary: &Binary) -> bool {
    let is_torch_npu = || !binary.functions_starting("_ZN7c10_npu").is_empty();
    binary.function("_ZN6at_npu6native9OpCommand3RunEv").is_some() || binary.exports(EXEC_THUNK) && is_torch_npu()
}

/// The queue's class.
pub struct Repository {
    /// What each of its objects starts with.
    pub table: Address,
    pub enqueue: Function,
    pub dequeue: Function,
}

pub struct Marks {
    /// Called with 0 and 1 around an enqueue, with the task's name.
    pub by_name: Function,
    /// Called with 2 and 3 around a dequeue.
    pub by_slot: Function,
    /// The function that takes a task from the queue.
    pub reader: Function,
}

impl Repository {
    /// From its name to its type information, from that to its table of methods, and among those by their log texts.
    pub fn locate(binary: &Binary) -> Result<Self, &'static str> {
        const MAX_METHODS: u64 = 32;
        let names: Vec<_> = binary.search(b"N7c10_npu10RepositoryE\0").take(4).collect();
        let places_of = |targets: Vec<Address>| -> Vec<Address> {
            binary.pointers().filter(|(_, value)| targets.contains(value)).map(|(place, _)| place).take(16).collect()
        };
        let types = places_of(names).into_iter().map(|name| name.plus(8u64.wrapping_neg())).collect();
        let tables = places_of(types).into_iter().map(|place| place.plus(8));
        let found = tables.filter_map(|table| {
            let slots = table.0..table.0.saturating_add(8 * MAX_METHODS);
            let slots: HashMap<_, _> = binary.pointers().filter(|(place, _)| slots.contains(&place.0)).collect();
            let methods = (0..MAX_METHODS).map_while(|slot| binary.function_at(*slots.get(&table.plus(8 * slot))?));
            let methods: Vec<_> = methods.map(|method| (texts(binary, &method), method)).collect();
            let logging = |phrase| {
                let says_it = |(texts, _): &&(Vec<&str>, _)| texts.iter().any(|text| text.contains(phrase));
                unanimous(methods.iter().filter(says_it).map(|(_, method)| method.clone()))
            };
            Some(Self { table, enqueue: logging("call Enqueue()")?, dequeue: logging("call Dequeue()")? })
        });
        { found }.next().ok_or("the queue's class was not found")
    }
}

impl Marks {
    pub fn locate(binary: &Binary, repository: &Repository) -> Result<Self, &'static str> {
        let producers = binary.functions_starting("_ZN6at_npu6native9OpCommand");
        let producers = producers.iter().filter(|function| function.name.contains("Run"));
        let by_name = unanimous(producers.filter_map(|producer| called_with(binary, producer, [0, 1], true)));
        let mut consumers = vec![repository.dequeue.clone()];
        for (callee, _) in calls(binary, &repository.dequeue) {
            if !consumers.contains(&callee) {
                consumers.push(callee);
            }
        }
        let readers = consumers.into_iter().filter_map(|it| Some((called_with(binary, &it, [2, 3], false)?, it)));
        let by_name = by_name.ok_or("no one function marks the start and the end of an enqueue")?;
        let (by_slot, reader) = unanimous(readers).ok_or("no one function marks the start and the end of a dequeue")?;
        Ok(Self { by_name, by_slot, reader })
    }
}

fn texts<'a>(binary: &'a Binary, function: &Function) -> Vec<&'a str> {
    let constants = actions(binary, function).into_iter().filter_map(|action| match action {
        // arm64 reaches a text by way of its page, whose start may lie in another text.
        Action::Constant(address) if address % 4096 != 0 => binary.text(Address(address)),
        _ => None,
    });
    constants.collect()
}

/// The functions of this file that `caller` calls, each with its first and third arguments where those are constants.
fn calls(binary: &Binary, caller: &Function) -> Vec<(Function, [Option<u64>; 2])> {
    let calls = actions(binary, caller).into_iter().filter_map(|action| match action {
        Action::Call { callee, arguments, .. } => {
            Some((callee.function(binary)?, [arguments[0].as_constant(), arguments[2].as_constant()]))
        }
        _ => None,
    });
    calls.collect()
}

/// The one function that `caller` calls with each of two numbers, and with nothing else, as its first argument.
fn called_with(binary: &Binary, caller: &Function, numbers: [u64; 2], starts_unnumbered: bool) -> Option<Function> {
    let calls = calls(binary, caller);
    let is_mark = |function: &Function| {
        let mut own = calls.iter().filter(|(callee, _)| callee == function).map(|(_, arguments)| *arguments);
        let has = |number| own.clone().any(|[first, _]| first == Some(number));
        has(numbers[0])
            && has(numbers[1])
            && (!starts_unnumbered || own.clone().any(|arguments| arguments == [Some(0); 2]))
            && own.all(|[first, _]| first.is_some_and(|first| numbers.contains(&first)))
    };
    unanimous(calls.iter().map(|(callee, _)| callee).filter(|callee| is_mark(callee)).cloned())
}
