//! The capabilities that tracing takes.

use rustix::thread::{CapabilitySet as Set, capabilities};

pub struct Capability {
    pub name: &'static str,
    /// Completes "needed to".
    pub purpose: &'static str,
    /// Any one of these will do.
    any_of: Set,
}

const fn capability(name: &'static str, any_of: Set, purpose: &'static str) -> Capability {
    Capability { name, purpose, any_of }
}

pub const BPF: Capability = capability("CAP_BPF", Set::BPF.union(Set::SYS_ADMIN), "load eBPF programs");
pub const PERFMON: Capability = capability("CAP_PERFMON", Set::PERFMON.union(Set::SYS_ADMIN), "place probes");
pub const SYS_PTRACE: Capability = capability("CAP_SYS_PTRACE", Set::SYS_PTRACE, "read the job's maps and memory");
pub const DAC_READ_SEARCH: Capability =
    capability("CAP_DAC_READ_SEARCH", Set::DAC_READ_SEARCH.union(Set::DAC_OVERRIDE), "read other users' libraries");
pub const CHECKPOINT_RESTORE: Capability = capability(
    "CAP_CHECKPOINT_RESTORE",
    Set::CHECKPOINT_RESTORE.union(Set::SYS_ADMIN),
    "open libraries that were deleted or replaced",
);
pub const SYS_ADMIN: Capability =
    capability("CAP_SYS_ADMIN", Set::SYS_ADMIN, "place probes on a kernel without multi-uprobe links");
pub const SYS_RESOURCE: Capability =
    capability("CAP_SYS_RESOURCE", Set::SYS_RESOURCE, "raise the memlock limit on Linux 5.10");

impl Capability {
    pub fn is_held(&self) -> bool {
        capabilities(None).is_ok_and(|sets| sets.effective.intersects(self.any_of))
    }
}

/// Why the kernel may have refused, and what to do.
pub fn advice() -> String {
    let missing = |wanted: &[Capability]| {
        let missing = wanted.iter().filter(|capability| !capability.is_held());
        let names: Vec<_> = missing.map(|it| format!("{} (to {})", it.name, it.purpose)).collect();
        (!names.is_empty()).then(|| format!("Run with sudo, or grant {}.", names.join(" and ")))
    };
    missing(&[BPF, PERFMON]).or_else(|| missing(&[SYS_ADMIN, SYS_RESOURCE])).unwrap_or_else(|| {
        "The capabilities are there, so a user namespace, a seccomp profile or kernel lockdown is in the way. \
         Run on the host, or in a privileged container; `tracer doctor` says more."
            .into()
    })
}
