//! Where a thread is. The kernel tells that of a blocked thread, and a running one is sampled.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings as perf;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::capture::clock;
use crate::capture::sys::open_event;
use crate::target::process::Process;
use crate::timeline::MonotonicNanos;

#[derive(Default)]
pub struct Position {
    pub time: MonotonicNanos,
    pub pc: u64,
    pub sp: u64,
    /// Zero where they are unknown.
    pub fp: u64,
    pub link: u64,
    /// The stack from `sp` on, as it was at that moment.
    pub stack: Vec<u8>,
    /// Its number and arguments.
    pub syscall: Option<[u64; 7]>,
    /// Of a thread that was running in the kernel: the register that has a system call's first argument.
    pub first_argument: Option<u64>,
}

const BLOCKED_STACK_BYTES: usize = 256 << 10;
/// The most that fits a sample.
const SAMPLED_STACK_BYTES: usize = 60 << 10;
/// The first argument, the frame pointer, the link register on arm64, the stack pointer and the instruction pointer.
const REGISTERS: u64 = if cfg!(target_arch = "x86_64") { 0b1111 << 5 } else { 0b1111 << 29 | 1 };
const RING_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Unsampled {
    #[error("it kept falling asleep and waking")]
    Elusive,
    #[error(
        "the native stacks of its running threads are missing, since sampling them was refused ({0}); that takes \
         CAP_PERFMON, and on some kernels CAP_SYS_ADMIN"
    )]
    Refused(io::Error),
    #[error("its native stacks are missing, since its threads' registers cannot be read; that takes CAP_SYS_PTRACE")]
    Unreadable,
}

pub fn read(process: &Process, tid: u32) -> Result<Position, Unsampled> {
    const TRIES: usize = 8;
    let mut failure = Unsampled::Elusive;
    for _ in 0..TRIES {
        let position = match Blocked::read(process, tid) {
            Some(blocked) => Ok(blocked.position(process, BLOCKED_STACK_BYTES)),
            None => sampled(tid, Duration::from_millis(15)),
        };
        match position {
            Ok(Some(position)) => return Ok(position),
            Err(cause) if cause.raw_os_error() != Some(libc::ESRCH) => failure = Unsampled::Refused(cause),
            _ => {}
        }
    }
    let is_unreadable =
        process.read(format!("task/{tid}/syscall")).is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied);
    Err(if is_unreadable { Unsampled::Unreadable } else { failure })
}

fn sampled(tid: u32, patience: Duration) -> io::Result<Option<Position>> {
    let mut samples = Samples::start(tid, Duration::from_micros(200), SAMPLED_STACK_BYTES)?;
    // An interrupted wait is only a shorter one.
    let _ = poll(&mut [PollFd::new(&samples.event, PollFlags::IN)], Timespec::try_from(patience).ok().as_ref());
    Ok(samples.take().pop())
}

/// What the kernel says of a thread that is not running.
#[derive(Clone, PartialEq)]
pub struct Blocked {
    tid: u32,
    /// The number and arguments of its system call, if it is in one, then its stack and instruction pointers.
    words: Vec<u64>,
}

impl Blocked {
    pub fn read(process: &Process, tid: u32) -> Option<Self> {
        Self::parse(tid, &process.text(format!("task/{tid}/syscall"))?)
    }

    /// `text` is that of the thread's `syscall` file.
    pub fn parse(tid: u32, text: &str) -> Option<Self> {
        let number =
            |word: &str| word.strip_prefix("0x").map_or(word.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok());
        let words: Vec<u64> = text.split_whitespace().map(|word| number(word).unwrap_or(u64::MAX)).collect();
        (words.len() >= 2).then_some(Self { tid, words })
    }

    /// Its number and arguments. There is none in a page fault.
    pub fn syscall(&self) -> Option<[u64; 7]> {
        self.words.first_chunk().copied()
    }

    /// `None` if the thread has moved on meanwhile, since its stack is then of another moment.
    pub fn position(&self, process: &Process, stack_bytes: usize) -> Option<Position> {
        let &[sp, pc] = self.words.last_chunk()?;
        let time = clock::now();
        let mut stack = vec![0; stack_bytes];
        let length = process.read_memory(sp, &mut stack);
        stack.truncate(length);
        if Self::read(process, self.tid)? != *self {
            return None;
        }
        Some(Position { time, pc, sp, stack, syscall: self.syscall(), ..Position::default() })
    }
}

/// The positions of one thread, which the kernel notes each time that the thread has run for a period.
pub struct Samples {
    event: File,
    /// A page of control fields, and then the ring.
    mapping: MmapRaw,
}

impl Samples {
    pub fn start(tid: u32, period: Duration, stack_bytes: usize) -> io::Result<Self> {
        let mut attributes = perf::perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            size: size_of::<perf::perf_event_attr>() as u32,
            config: perf::PERF_COUNT_SW_CPU_CLOCK.into(),
            sample_type: (perf::PERF_SAMPLE_TIME | perf::PERF_SAMPLE_REGS_USER | perf::PERF_SAMPLE_STACK_USER).into(),
            sample_regs_user: REGISTERS,
            sample_stack_user: stack_bytes as u32,
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        attributes.set_use_clockid(1);
        attributes.__bindgen_anon_1.sample_period = period.as_nanos() as u64;
        // A wake-up costs the thread a second interrupt, so one comes only when the ring is nearly full.
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = RING_BYTES as u32 / 4 * 3;
        let event = File::from(open_event(&mut attributes, tid)?);
        let mapping = MmapOptions::new().len(rustix::param::page_size() + RING_BYTES).map_raw(&event)?;
        Ok(Self { event, mapping })
    }

    /// Those since the last call, oldest first. The kernel drops what the ring has no room for.
    pub fn take(&mut self) -> Vec<Position> {
        let words = self.take_words();
        let mut positions = Vec::new();
        let mut rest = &words[..];
        while let Some(&header) = rest.first() {
            let length = (header >> 48) as usize / 8;
            let Some((record, later)) = rest.split_at_checked(length.max(1)) else { break };
            if header as u32 == perf::PERF_RECORD_SAMPLE {
                let mode = (header >> 32) as u32 & perf::PERF_RECORD_MISC_CPUMODE_MASK;
                positions.extend(parse_sample(&record[1..], mode == perf::PERF_RECORD_MISC_KERNEL));
            }
            rest = later;
        }
        positions
    }

    /// A number that changes each time that the thread gets a CPU. It takes no system call.
    pub fn turn(&self) -> u32 {
        let control = self.mapping.as_mut_ptr().cast::<perf::perf_event_mmap_page>();
        // SAFETY: the mapping starts with the control page, whose sequence number is aligned and only read here.
        unsafe { AtomicU32::from_ptr(&raw mut (*control).lock) }.load(Ordering::Acquire)
    }

    fn take_words(&mut self) -> Vec<u64> {
        let control = self.mapping.as_mut_ptr().cast::<perf::perf_event_mmap_page>();
        // SAFETY: the mapping starts with the control page, whose head and tail are aligned and accessed atomically.
        let head = unsafe { AtomicU64::from_ptr(&raw mut (*control).data_head) };
        // SAFETY: as above.
        let tail = unsafe { AtomicU64::from_ptr(&raw mut (*control).data_tail) };
        let ring = self.mapping.as_ptr().wrapping_add(rustix::param::page_size()).cast::<u64>();
        let written = tail.load(Ordering::Relaxed)..head.load(Ordering::Acquire);
        // SAFETY: each index is within the ring, and the kernel leaves what lies between the tail and the head alone.
        let word = |at: u64| unsafe { ring.add(at as usize % RING_BYTES / 8).read() };
        let words = written.clone().step_by(8).map(word).collect();
        tail.store(written.end, Ordering::Release);
        words
    }
}

fn parse_sample(words: &[u64], is_in_kernel: bool) -> Option<Position> {
    let (&[time, abi], rest) = words.split_first_chunk()?;
    if abi != u64::from(perf::PERF_SAMPLE_REGS_ABI_64) {
        return None;
    }
    let (registers, rest) = rest.split_at_checked(REGISTERS.count_ones() as usize)?;
    let (&room, rest) = rest.split_first()?;
    let (stack, rest) = rest.split_at_checked(room as usize / 8)?;
    let stack = bytemuck::cast_slice(stack).get(..*rest.first()? as usize)?.to_vec();
    let time = MonotonicNanos(time);
    let first_argument = is_in_kernel.then_some(registers[0]);
    match registers[1..] {
        [fp, sp, pc] => Some(Position { time, pc, sp, fp, stack, first_argument, ..Position::default() }),
        [fp, link, sp, pc] => Some(Position { time, pc, sp, fp, link, stack, first_argument, syscall: None }),
        _ => None,
    }
}
