//! What a trap costs on this machine, measured on two functions of the tracer's own.

use std::arch::naked_asm;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::time::{ClockId, clock_gettime};

use super::kernel::Programs;
use super::sys::Spot;
use crate::probe::Cost;
use crate::target::maps;

/// Nanoseconds a hit, with the capture plan's own time.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    pub emulated: u64,
    pub stepped: u64,
    pub on_return: u64,
}

impl Prices {
    /// Those of a virtual machine, which are on the high side.
    pub const ASSUMED: Self = Self { emulated: 1500, stepped: 5000, on_return: 1300 };

    pub fn of(&self, cost: Cost) -> u64 {
        match cost {
            Cost::Emulated => self.emulated,
            Cost::Stepped => self.stepped,
            Cost::Return => self.on_return,
        }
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
    const PLAN_NANOS: u64 = 250;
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
    Ok(Prices { emulated: entry + PLAN_NANOS, stepped: step + PLAN_NANOS, on_return: on_return + PLAN_NANOS })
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
