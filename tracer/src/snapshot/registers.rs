//! Where a thread is. The kernel tells that of a blocked thread, and a running one is sampled.

use std::fs::File;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use memmap2::MmapOptions;
use perf_event_open_sys::bindings as perf;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::capture::sys::open_event;
use crate::target::process::Process;

#[derive(Default)]
pub struct Position {
    pub pc: u64,
    pub sp: u64,
    /// Zero where they are unknown.
    pub fp: u64,
    pub link: u64,
    /// The stack from `sp` on, as it was at that moment.
    pub stack: Vec<u8>,
    /// Its number and arguments.
    pub syscall: Option<[u64; 7]>,
}

const BLOCKED_STACK_BYTES: usize = 256 << 10;
/// The most that fits a sample.
const SAMPLED_STACK_BYTES: u32 = 60 << 10;
/// The frame pointer, the stack pointer and the instruction pointer, with the link register second on arm64.
const REGISTERS: u64 = if cfg!(target_arch = "x86_64") { 0b111 << 6 } else { 0b1111 << 29 };

pub fn read(process: &Process, tid: u32) -> Option<Position> {
    const TRIES: usize = 8;
    (0..TRIES).find_map(|_| blocked(process, tid).or_else(|| sampled(tid, Duration::from_millis(15))))
}

fn blocked(process: &Process, tid: u32) -> Option<Position> {
    let line = || process.text(format!("task/{tid}/syscall"));
    let text = line()?;
    let number =
        |word: &str| word.strip_prefix("0x").map_or(word.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok());
    let words: Vec<u64> = text.split_whitespace().map(|word| number(word).unwrap_or(u64::MAX)).collect();
    let &[.., sp, pc] = &words[..] else { return None };
    let mut stack = vec![0; BLOCKED_STACK_BYTES];
    let length = process.read_memory(sp, &mut stack);
    stack.truncate(length);
    // If it has moved on meanwhile, the stack is of another moment.
    (line()? == text).then(|| Position { pc, sp, stack, syscall: words.first_chunk().copied(), ..Position::default() })
}

fn sampled(tid: u32, patience: Duration) -> Option<Position> {
    let mut attributes = perf::perf_event_attr {
        type_: perf::PERF_TYPE_SOFTWARE,
        size: size_of::<perf::perf_event_attr>() as u32,
        config: perf::PERF_COUNT_SW_CPU_CLOCK.into(),
        sample_type: (perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER).into(),
        sample_regs_user: REGISTERS,
        sample_stack_user: SAMPLED_STACK_BYTES,
        ..Default::default()
    };
    (attributes.__bindgen_anon_1.sample_period, attributes.__bindgen_anon_2.wakeup_events) = (200_000, 1);
    let event = File::from(open_event(&mut attributes, tid).ok()?);
    let page = rustix::param::page_size();
    // SAFETY: the kernel writes only past the head that it has published, and no further than the tail, which stays 0.
    let ring = unsafe { MmapOptions::new().len(page + (64 << 10)).map_mut(&event) }.ok()?;
    let ready = poll(&mut [PollFd::new(&event, PollFlags::IN)], Timespec::try_from(patience).ok().as_ref()).ok()?;
    fence(Ordering::Acquire);
    let words: &[u64] = bytemuck::cast_slice(&ring[page..]);
    let (&[header, abi], rest) = words.split_first_chunk()?;
    (ready > 0 && header as u32 == perf::PERF_RECORD_SAMPLE && abi == u64::from(perf::PERF_SAMPLE_REGS_ABI_64))
        .then_some(())?;
    let (registers, rest) = rest.split_at(REGISTERS.count_ones() as usize);
    let (stack, rest) = rest[1..].split_at_checked(rest[0] as usize / 8)?;
    let stack = bytemuck::cast_slice(stack).get(..*rest.first()? as usize)?.to_vec();
    match *registers {
        [fp, sp, pc] => Some(Position { pc, sp, fp, stack, ..Position::default() }),
        [fp, link, sp, pc] => Some(Position { pc, sp, fp, link, stack, syscall: None }),
        _ => None,
    }
}
