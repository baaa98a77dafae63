//! What a hit costs on this machine, measured with the real programs on two functions of the tracer's own.

use std::arch::naked_asm;
use std::hint::black_box;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tracer_common::{Cookie, MAX_PLANS, MAX_SLOTS, Plan, Read, Slot, word};

use super::kernel::{Maps, Plain, Programs};
use super::sys::Spot;
use crate::probe::Cost;
use crate::target::maps;
use crate::target::process::Namespace;
use crate::timeline::median;

/// As many as the entry of a collective makes.
const READS: u8 = 4;
/// After this long without a hit, other work has pushed the trap's code and data out of the core's own caches.
const COOLING: Duration = Duration::from_millis(1);
/// After this long the core has slept or run other processes, and has lost its branch predictions and translations too.
const IDLING: Duration = Duration::from_millis(20);
/// What that adds to a hit on a virtual machine. It cannot be measured as a capture starts, since the cores are busy then.
const IDLE_NANOS: u64 = 20_000;
/// The job's own code also runs slower after a trap, which cannot be timed from here. Jobs that measure the cost
/// themselves find up to a fifth more than the prices below add up to, and an estimate must not be lower than the truth.
const MARGIN_PERCENT: u64 = 25;

/// No attachment has these.
pub const OWN_SLOT: u32 = MAX_SLOTS - 1;
pub const OWN_PLAN: u32 = MAX_PLANS - 1;

/// Nanoseconds a hit.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    pub emulated: u64,
    pub stepped: u64,
    pub on_return: u64,
    /// For each read of the job's memory.
    pub read: u64,
    /// What a hit costs on top after [`COOLING`].
    pub cold: u64,
}

impl Prices {
    /// Those of a virtual machine, which are on the high side.
    pub const ASSUMED: Self = Self { emulated: 1500, stepped: 5000, on_return: 1300, read: 150, cold: 10_000 };

    /// `quiet_nanos` is the time since the thread's last hit.
    #[inline]
    pub fn of(&self, cost: Cost, reads: u8, quiet_nanos: u64) -> u64 {
        let trap = match cost {
            Cost::Emulated => self.emulated,
            Cost::Stepped => self.stepped,
            Cost::Return => self.on_return,
        };
        let part_of = |price: u64, whole: Duration| {
            let whole = whole.as_nanos() as u64;
            price * quiet_nanos.min(whole) / whole
        };
        let warm = trap + u64::from(reads) * self.read;
        let measured = warm + part_of(self.cold, COOLING) + part_of(IDLE_NANOS, IDLING);
        measured + measured * MARGIN_PERCENT / 100
    }

    /// Of a hit that yielded no record, so that nothing more is known of it.
    pub fn of_unrecorded(&self) -> u64 {
        self.of(Cost::Emulated, 0, 0)
    }
}

macro_rules! specimen {
    ($name:ident, $x86:literal, $arm:literal) => {
        // SAFETY: each body returns to its caller with the registers that the ABI preserves as they were.
        #[unsafe(naked)]
        extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!($x86);
            #[cfg(target_arch = "aarch64")]
            naked_asm!($arm);
        }
    };
}

specimen!(emulated, "push rbp; pop rbp; ret", "b 2f; 2: ret");
specimen!(stepped, "xor eax, eax; ret", "mov x0, #0; ret");

/// Says whether the kernel lets a probe be placed. Probes stay in `links` for the caller to close, since that is slow.
pub fn try_one(programs: &Programs, links: &mut Vec<OwnedFd>) -> io::Result<()> {
    probe(programs, emulated, false, links)
}

fn probe(programs: &Programs, function: extern "C" fn(), on_return: bool, links: &mut Vec<OwnedFd>) -> io::Result<()> {
    let regions = maps::parse(&std::fs::read("/proc/self/maps")?);
    let address = function as usize as u64;
    let region = regions.iter().find(|region| region.range.contains(&address)).ok_or(io::ErrorKind::NotFound)?;
    let spot = Spot { path: Path::new("/proc/self/exe"), pid: std::process::id(), on_return };
    let cookie = Cookie { site: 0, plan: OWN_PLAN as u16, slot: OWN_SLOT as u16 };
    programs.link(spot, &[(address - region.range.start + region.offset, cookie.pack())], false, links)
}

/// It empties the ring, so it comes before any attachment.
pub fn measure(programs: &Programs, maps: &mut Maps, links: &mut Vec<OwnedFd>) -> io::Result<Prices> {
    let own = super::slot_for(std::process::id(), Namespace::own().ok_or(io::ErrorKind::NotFound)?);
    maps.slots.set(OWN_SLOT, Plain(Slot { armed: 1, ..own }), 0).map_err(io::Error::other)?;
    probe(programs, emulated, false, links)?;
    probe(programs, stepped, false, links)?;

    set_reads(maps, READS)?;
    let with_reads = time_warm(emulated, maps);
    let cold = time_cold(emulated).saturating_sub(with_reads);
    set_reads(maps, 0)?;
    let entry = time_warm(emulated, maps);
    let step = time_warm(stepped, maps);
    probe(programs, emulated, true, links)?;
    let on_return = time_warm(emulated, maps).saturating_sub(entry);
    let read = with_reads.saturating_sub(entry) / u64::from(READS);
    Ok(Prices { emulated: entry, stepped: step, on_return, read, cold })
}

/// Makes the plan read so many words of the stack.
fn set_reads(maps: &mut Maps, read_count: u8) -> io::Result<()> {
    let mut plan = Plan { class: Plan::SMALL, read_count, ..Plan::default() };
    plan.reads.fill(Read { base: word::SP, place: u16::from(word::DATA) * 8, length: 8, ..Read::default() });
    maps.plans.set(OWN_PLAN, Plain(plan), 0).map_err(io::Error::other)
}

/// The median time of one call that follows a walk through more memory than a core's own caches hold.
fn time_cold(function: extern "C" fn()) -> u64 {
    const SWEPT_BYTES: usize = 8 << 20;
    const CACHE_LINE_BYTES: usize = 64;
    let mut memory = vec![0u8; SWEPT_BYTES];
    let times = (0..7).map(|_| {
        for byte in memory.iter_mut().step_by(CACHE_LINE_BYTES) {
            *byte += 1;
        }
        black_box(&mut memory);
        let start = Instant::now();
        function();
        start.elapsed().as_nanos() as u64
    });
    median(times).unwrap_or_default()
}

fn time_warm(function: extern "C" fn(), maps: &mut Maps) -> u64 {
    const CALLS: u64 = 50;
    let batches = (0..5).map(|_| {
        let start = clock_gettime(ClockId::ThreadCPUTime);
        for _ in 0..CALLS {
            function();
        }
        let taken = clock_gettime(ClockId::ThreadCPUTime) - start;
        while maps.events.next().is_some() {}
        (taken.tv_sec * 1_000_000_000 + taken.tv_nsec) as u64 / CALLS
    });
    median(batches).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hit_costs_more_after_a_quiet_time_up_to_a_limit() {
        let prices = Prices { emulated: 1000, read: 100, cold: 8000, ..Prices::ASSUMED };
        let after = |quiet_nanos| prices.of(Cost::Emulated, 2, quiet_nanos);
        let measured = [1200, 1200 + 4000 + 500, 1200 + 8000 + 10_000, 1200 + 8000 + 20_000];
        assert_eq!([0, 500_000, 10_000_000, u64::MAX].map(after), measured.map(|nanos| nanos * 5 / 4));
    }
}
