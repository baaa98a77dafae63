//! The task queues of a live process: how many tasks wait in each, and which is the oldest.

use super::locator::{self, Marks, Repository};
use super::task;
use crate::libraries::{Reader, unanimous};
use crate::target::binary::{Binary, Function};
use crate::target::code::{Action, Value, actions};
use crate::target::process::Process;
use crate::target::scan;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::{Look, TaskQueue};
use crate::timeline::unread::{Unread, Yield};

const CAPACITY: u32 = 4096;
/// `QueueParas`, which a slot's payload follows.
const HEADER_BYTES: u64 = 40;

/// In a queue: the pointer to its slots, and the two indices into them.
#[derive(Clone, Copy)]
struct Layout {
    slots: u32,
    read: u32,
    write: u32,
}

struct Finder {
    /// What each queue starts with, and its layout.
    known: Option<(u64, Layout)>,
    queues: Option<Vec<u64>>,
    /// The search ended before it had found any.
    is_cut_short: bool,
}

impl Layout {
    fn derive(binary: &Binary, repository: &Repository) -> Option<Self> {
        let (Marks { by_slot, reader, .. }, this) = (Marks::locate(binary, repository).ok()?, Value::argument(0));
        let field = |value: Value| value.source()?.field_of(this);
        let read = actions(binary, &reader);
        let (slots, index) = unanimous(read.iter().filter_map(|action| match *action {
            Action::Call { callee, arguments, .. } if callee.function(binary).as_ref() == Some(&by_slot) => {
                field(arguments[1]).zip(field(arguments[2]))
            }
            _ => None,
        }))?;
        // The reader first asks whether the queue is empty, which compares the two indices.
        let methods = read.iter().filter_map(|action| match *action {
            Action::Call { callee, arguments, .. } if arguments[0] == this => callee.function(binary),
            _ => None,
        });
        let all: Vec<Function> =
            methods.chain([reader.clone(), repository.enqueue.clone(), repository.dequeue.clone()]).collect();
        let others = all.iter().flat_map(|function| actions(binary, function)).filter_map(|action| {
            let Action::Compare(left, right) = action else { return None };
            let pair = [field(left)?, field(right)?];
            pair.contains(&index).then(|| pair[0] + pair[1] - index)
        });
        Some(Self { slots, read: index, write: unanimous(others)? })
    }
}

pub fn reader(module: &Module) -> Option<Box<dyn Reader>> {
    let derive = || {
        let repository = Repository::locate(&module.binary).ok()?;
        Some((module.in_process(repository.table), Layout::derive(&module.binary, &repository)?))
    };
    if locator::is_in(&module.binary) {
        Some(Box::new(Finder { known: derive(), queues: None, is_cut_short: false }))
    } else {
        None
    }
}

impl Reader for Finder {
    fn read(&mut self, process: &Process, look: &mut Look) {
        let Some((table, layout)) = self.known else {
            return look.unread.push(Unread::new(super::PACKAGE, Yield::Queues, "its layout could not be derived"));
        };
        let queues = self.queues.get_or_insert_with(|| {
            let (found, is_whole) = scan::word(process, table);
            self.is_cut_short = found.is_empty() && !is_whole;
            found
        });
        if self.is_cut_short {
            look.unread.push(Unread::new(super::PACKAGE, Yield::Queues, "not all memory was searched for it"));
        }
        look.queues.extend(queues.iter().filter_map(|&queue| read(process, queue, layout)));
    }

    fn objects_have_threads(&self) -> bool {
        true
    }
}

fn read(process: &Process, queue: u64, layout: Layout) -> Option<TaskQueue> {
    let index = |offset: u32| process.peek::<u32>(queue + u64::from(offset)).filter(|&index| index < CAPACITY);
    let slots = process.peek::<u64>(queue + u64::from(layout.slots)).filter(|&slots| slots != 0)?;
    let (read, write) = (index(layout.read)?, index(layout.write)?);
    let depth = write.wrapping_sub(read) % CAPACITY;
    let mut found = TaskQueue { depth: depth.into(), capacity: Some(CAPACITY.into()), ..TaskQueue::default() };
    // A slot that has been used points at its own payload, so the second such place gives the size of one.
    let is_slot =
        |slot: u64| process.peek(slot.wrapping_add(task::PAYLOAD.into())) == Some(slot.wrapping_add(HEADER_BYTES));
    let size = (HEADER_BYTES..4096).step_by(8).find(|size| is_slot(slots.wrapping_add(*size)));
    let oldest = size.or((read == 0).then_some(0)).map(|size| slots.wrapping_add(size * u64::from(read)));
    if let Some(oldest) = oldest.filter(|&oldest| depth > 0 && is_slot(oldest)) {
        let kind: u32 = process.peek(oldest + u64::from(task::KIND))?;
        found.oldest_number = process.peek(oldest + u64::from(task::NUMBER));
        found.oldest_task = match task::NAMED.contains(&kind) {
            true => process.peek_text(oldest + HEADER_BYTES, task::NAME_BYTES.into()),
            false => task::KINDS.get(kind.wrapping_sub(1) as usize).map(|&kind| kind.into()),
        };
        found.is_collective = found.oldest_task.as_ref().is_some_and(|name| name.starts_with("Hccl"));
    }
    Some(found)
}
