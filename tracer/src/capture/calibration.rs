//! What a trap costs on this machine, measured on two functions of the tracer's own.

use std::arch::naked_asm;
use std::hint::black_box;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Instant;

use rustix::time::{ClockId, clock_gettime};

use super::kernel::Programs;
use super::sys::Spot;
use crate::probe::Cost;
use crate::target::maps;

/// The capture plan's own time: to write a record, and for each read of the job's memory.
const RECORD_NANOS: u64 = 250;
const READ_NANOS: u64 = 100;
/// After this long without a hit, other work has pushed the trap's code and data out of the core's caches.
const COOLING_NANOS: u64 = 1_000_000;

/// Nanoseconds a hit.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    pub emulated: u64,
    pub stepped: u64,
    pub on_return: u64,
    /// What a hit costs on top when the caches are cold.
    pub cold: u64,
}

impl Prices {
    /// Those of a virtual machine, which are on the high side.
    pub const ASSUMED: Self = Self { emulated: 1500, stepped: 5000, on_return: 1300, cold: 10_000 };

    /// `quiet_nanos` is the time since the thread's last hit.
    #[inline]
    pub fn of(&self, cost: Cost, reads: u8, quiet_nanos: u64) -> u64 {
        let trap = match cost {
            Cost::Emulated => self.emulated,
            Cost::Stepped => self.stepped,
            Cost::Return => self.on_return,
        };
        let warm = trap + u64::from(reads) * READ_NANOS;
        warm + self.cold * quiet_nanos.min(COOLING_NANOS) / COOLING_NANOS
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

/// The probes stay in `links` for the caller to close, since that is slow.
pub fn measure(programs: &Programs, links: &mut Vec<OwnedFd>) -> io::Result<Prices> {
    let regions = maps::parse(&std::fs::read("/proc/self/maps")?);
    let mut probed = |function: extern "C" fn(), on_return| -> io::Result<u64> {
        let address = function as usize as u64;
        let region = regions.iter().find(|region| region.range.contains(&address)).ok_or(io::ErrorKind::NotFound)?;
        let spot = Spot { path: Path::new("/proc/self/exe"), pid: std::process::id(), on_return };
        programs.link(spot, &[(address - region.range.start + region.offset, 0)], true, links)?;
        Ok(time(function))
    };
    let entry = probed(emulated, false)?;
    let step = probed(stepped, false)?;
    let on_return = probed(emulated, true)?.saturating_sub(entry);
    let cold = time_cold(emulated).saturating_sub(entry + on_return);
    Ok(Prices {
        emulated: entry + RECORD_NANOS,
        stepped: step + RECORD_NANOS,
        on_return: on_return + RECORD_NANOS,
        cold,
    })
}

/// The median time of one call that follows a walk through more memory than a core's own caches hold.
fn time_cold(function: extern "C" fn()) -> u64 {
    const SWEPT_BYTES: usize = 8 << 20;
    const CACHE_LINE_BYTES: usize = 64;
    let mut memory = vec![0u8; SWEPT_BYTES];
    let mut times = [0; 7];
    for time in &mut times {
        for byte in memory.iter_mut().step_by(CACHE_LINE_BYTES) {
            *byte += 1;
        }
        black_box(&mut memory);
        let start = Instant::now();
        function();
        *time = start.elapsed().as_nanos() as u64;
    }
    times.sort_unstable();
    times[times.len() / 2]
}

fn time(function: extern "C" fn()) -> u64 {
    const CALLS: u64 = 50;
    let batches = (0..5).map(|_| {
        let start = clock_gettime(ClockId::ThreadCPUTime);
        (0..CALLS).for_each(|_| function());
        let taken = clock_gettime(ClockId::ThreadCPUTime) - start;
        (taken.tv_sec * 1_000_000_000 + taken.tv_nsec) as u64 / CALLS
    });
    batches.min().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hit_costs_more_after_a_quiet_time_and_no_more_than_a_cold_one() {
        let prices = Prices { emulated: 1000, stepped: 4000, on_return: 700, cold: 8000 };
        let after = |quiet_nanos| prices.of(Cost::Emulated, 0, quiet_nanos);
        assert_eq!([after(0), after(500_000), after(1_000_000), after(u64::MAX)], [1000, 5000, 9000, 9000]);
    }
}
