//! Runs one plan for one hit.

use aya_ebpf::bindings::{BPF_RB_NO_WAKEUP, bpf_pidns_info};
use aya_ebpf::helpers::generated::{bpf_probe_read_user, bpf_probe_read_user_str};
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_ns_current_pid_tgid, bpf_ktime_get_ns};
use aya_ebpf::programs::ProbeContext;
use tracer_common::{Class, Cookie, Counts, Header, MAX_READS, Plan, Read, Slot, Test, word};

use crate::arguments::{self, Arguments};
use crate::maps::{COUNTS, EVENTS, PLANS, SLOTS, count};
use crate::{memo, registers};

const QUIETLY: u64 = BPF_RB_NO_WAKEUP as u64;

struct Hit<'a> {
    context: &'a ProbeContext,
    cookie: Cookie,
    plan: &'a Plan,
    counts: *mut Counts,
    root_tid: u32,
    inner_tid: u32,
    arguments: Arguments,
}

#[derive(PartialEq)]
enum Outcome {
    Delivered,
    Lost,
    NeedsWide,
}

#[inline(always)]
pub fn hit(context: &ProbeContext, cookie: Cookie) {
    let Some(slot) = SLOTS.get(cookie.slot.into()) else { return };
    let Some(counts) = COUNTS.get_ptr_mut(cookie.slot.into()) else { return };
    let root_ids = bpf_get_current_pid_tgid();
    let inner = inner_ids(slot, root_ids);
    // The return probe of a perf event ignores its pid filter, and fires in every process that is traced there.
    if inner.tgid != slot.pid {
        return;
    }
    if slot.armed == 0 {
        // SAFETY: `counts` points to a live map value.
        return unsafe { count(&raw mut (*counts).filtered) };
    }
    let Some(plan) = PLANS.get(cookie.plan.into()) else {
        aya_log_ebpf::error!(context, "a probe names a plan that does not exist");
        return;
    };
    let arguments = registers::arguments(context);
    let mut hit = Hit { context, cookie, plan, counts, root_tid: root_ids as u32, inner_tid: inner.pid, arguments };
    if !hit.admit() {
        // SAFETY: as above.
        return unsafe { count(&raw mut (*counts).filtered) };
    }
    let mut outcome = match plan.class {
        Plan::SHORT => hit.emit_short(),
        Plan::SMALL => hit.emit::<{ Class::SMALL.bytes() / 8 }>(Class::SMALL),
        _ => hit.emit::<{ Class::MEDIUM.bytes() / 8 }>(Class::MEDIUM),
    };
    if outcome == Outcome::NeedsWide {
        outcome = hit.emit::<{ Class::WIDE.bytes() / 8 }>(Class::WIDE);
    }
    if outcome == Outcome::Lost {
        // SAFETY: as above.
        unsafe { count(&raw mut (*counts).lost) };
    }
}

/// The ids of this thread and its process in the slot's namespace. They are zeros for a thread of any other.
#[inline(always)]
fn inner_ids(slot: &Slot, root_ids: u64) -> bpf_pidns_info {
    if slot.namespace_inode == 0 {
        return bpf_pidns_info { pid: root_ids as u32, tgid: (root_ids >> 32) as u32 };
    }
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    let size = size_of::<bpf_pidns_info>() as u32;
    // SAFETY: the helper writes at most `size` bytes, to `ids`.
    unsafe { bpf_get_ns_current_pid_tgid(slot.namespace_device, slot.namespace_inode, &mut ids, size) };
    ids
}

impl Hit<'_> {
    #[inline(always)]
    fn key(&self, thread: u32, word: u64) -> memo::Key {
        memo::Key { slot: self.cookie.slot.into(), thread, word }
    }

    /// Selects among values, not places: Linux 5.10 refuses a variable offset into the stack.
    #[inline(always)]
    fn early_argument(&self, index: u16) -> u64 {
        let [a, b, c, d, ..] = self.arguments;
        let (even, odd) = if index & 2 == 0 { (a, b) } else { (c, d) };
        if index & 1 == 0 { even } else { odd }
    }

    /// Applies the plan's filter and its use of the shared tables. Says whether the hit is wanted.
    #[inline(always)]
    fn admit(&mut self) -> bool {
        let plan = self.plan;
        if plan.filter.mode != Test::ALWAYS && !plan.filter.passes(self.early_argument(plan.filter.word)) {
            return false;
        }
        match plan.memo {
            Plan::RECALL => return memo::recall(&self.key(0, self.early_argument(plan.memo_word.into()))),
            Plan::KEEP => memo::keep(&self.key(self.root_tid, plan.memo_key.into()), &self.arguments),
            Plan::RESTORE => memo::restore(&self.key(self.root_tid, plan.memo_key.into()), &mut self.arguments),
            _ => {}
        }
        true
    }

    #[inline(always)]
    fn header(&self) -> Header {
        Header {
            // SAFETY: the helper has no preconditions.
            time: unsafe { bpf_ktime_get_ns() },
            site: self.cookie.site,
            slot: self.cookie.slot,
            failed: 0,
            root_tid: self.root_tid,
            inner_tid: self.inner_tid,
            // SAFETY: `counts` points to a live map value.
            lost: unsafe { (&raw const (*self.counts).lost).read_volatile() },
            sp: registers::get(self.context, registers::SP),
            fp: registers::get(self.context, registers::FP),
            result: registers::get(self.context, registers::RESULT),
        }
    }

    #[inline(always)]
    fn emit_short(&self) -> Outcome {
        let Some(mut entry) = EVENTS.reserve::<Header>(0) else { return Outcome::Lost };
        entry.write(self.header());
        entry.submit(QUIETLY);
        Outcome::Delivered
    }

    #[inline(always)]
    fn emit<const WORDS: usize>(&self, class: Class) -> Outcome {
        let Some(mut entry) = EVENTS.reserve::<[u64; WORDS]>(0) else { return Outcome::Lost };
        let record = Record { start: entry.as_mut_ptr().cast(), class };
        // SAFETY: every class has room for the header and the arguments, and a reservation is 8-aligned.
        unsafe {
            record.start.cast::<Header>().write(self.header());
            let place = record.start.cast::<u64>().add(word::ARGUMENTS.into());
            arguments::store(place.cast(), |index| self.arguments[index]);
        }
        for index in 0..MAX_READS {
            if index >= self.plan.read_count.into() {
                break;
            }
            let read = &self.plan.reads[index];
            let base = record.word(read.base.into());
            let wanted = base != 0 && record.failed() & read.needs == 0 && record.passes(&read.when);
            if wanted && read.kind == Read::ARRAY && class != Class::WIDE {
                entry.discard(QUIETLY);
                return Outcome::NeedsWide;
            }
            if !(wanted && record.copy(read, base)) {
                record.fail(index);
            }
        }
        if self.plan.memo == Plan::REMEMBER {
            memo::remember(&self.key(0, record.word(self.plan.memo_word.into())));
        }
        entry.submit(QUIETLY);
        Outcome::Delivered
    }
}

/// A reservation of `class.bytes()` bytes.
///
/// Its state is read back from the ring rather than kept in registers: the verifier then sees one state for each
/// turn of the loop, not one for each set of failures.
struct Record {
    start: *mut u8,
    class: Class,
}

/// `value`, or `most` if that is less. The compiler may test one copy of a value and then use another, whose bound the
/// verifier of Linux 5.10 does not know.
#[inline(always)]
fn at_most(mut value: usize, most: usize) -> usize {
    // SAFETY: it changes only its own output, and jumps only to its own end.
    #[cfg(target_arch = "bpf")]
    unsafe {
        core::arch::asm!("if {0} <= {1} goto +1", "{0} = {1}", inout(reg) value, in(reg) most, options(nomem, nostack));
    }
    if cfg!(not(target_arch = "bpf")) {
        value = value.min(most);
    }
    value
}

impl Record {
    #[inline(always)]
    fn word(&self, index: u16) -> u64 {
        let mask = if self.class == Class::SMALL { 31 } else { 127 };
        // SAFETY: the mask keeps the word inside the smallest reservation that it is used for.
        unsafe { self.start.cast::<u64>().add(usize::from(index) & mask).read_volatile() }
    }

    #[inline(always)]
    fn passes(&self, test: &Test) -> bool {
        test.mode == Test::ALWAYS || test.passes(self.word(test.word))
    }

    #[inline(always)]
    fn failed(&self) -> u16 {
        // SAFETY: the reservation starts with a header.
        unsafe { (&raw const (*self.start.cast::<Header>()).failed).read_volatile() }
    }

    #[inline(always)]
    fn fail(&self, read: usize) {
        // SAFETY: the reservation starts with a header.
        unsafe { (&raw mut (*self.start.cast::<Header>()).failed).write_volatile(self.failed() | 1 << read) }
    }

    #[inline(always)]
    fn count(&self, read: &Read) -> u32 {
        (self.word(read.count_place / 8) >> (read.count_place % 8 * 8)) as u32
    }

    #[inline(always)]
    fn copy(&self, read: &Read, base: u64) -> bool {
        let mut length = usize::from(read.length);
        if self.class == Class::WIDE && read.kind == Read::ARRAY {
            length = length.min((self.count(read) as usize) << if self.passes(&read.wide) { 3 } else { 2 });
        }
        let length = at_most(length, self.class.longest_read) as u32;
        let element = u64::from(self.count(read)) * u64::from(read.stride);
        let from = base.wrapping_add(element).wrapping_add_signed(read.add.into()) as *const _;
        // SAFETY: a class has room for its longest read at its last place, and the helpers check `from`.
        unsafe {
            let to = self.start.add(at_most(read.place.into(), self.class.last_place)).cast();
            if read.kind == Read::STRING {
                bpf_probe_read_user_str(to, length, from) > 0
            } else {
                bpf_probe_read_user(to, length, from) == 0
            }
        }
    }
}
