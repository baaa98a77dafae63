//! Whether this host can trace, found by trying.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::privilege::{self, Capability};
use super::seccomp::FILTERS_SEE_RETURN_PROBES;
use super::{Backend, Loaded, Options};
use crate::target::process::Namespace;
use crate::text::units::show_bytes;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ok,
    /// Tracing works, with a limit.
    Limited,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub state: State,
    /// What was found, and what to do about it.
    pub detail: String,
}

fn check(name: &'static str, state: State, detail: impl Into<String>) -> Check {
    Check { name, state, detail: detail.into() }
}

fn either(name: &'static str, is_good: bool, good: &str, limit: &str) -> Check {
    if is_good { check(name, State::Ok, good) } else { check(name, State::Limited, limit) }
}

pub fn checks() -> Vec<Check> {
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut checks = vec![check("kernel", State::Ok, format!("Linux {kernel} on {}", std::env::consts::ARCH))];
    let mut loaded = Loaded::new(Options { ring_bytes: 16 << 20, idle_wait: Duration::ZERO, empty_programs: false });
    let held = |capability: &Capability, otherwise| match capability.is_held() {
        true => check(capability.name, State::Ok, "held"),
        false => {
            check(capability.name, otherwise, format!("needed to {}; run with sudo, or grant it", capability.purpose))
        }
    };
    checks.extend([privilege::BPF, privilege::PERFMON].iter().map(|it| held(it, State::Failed)));
    let others = [privilege::SYS_PTRACE, privilege::DAC_READ_SEARCH, privilege::CHECKPOINT_RESTORE];
    checks.extend(others.iter().map(|it| held(it, State::Limited)));
    match &mut loaded {
        Err(error) => checks.push(check("eBPF", State::Failed, error.to_string().replace("\n  ", ". "))),
        Ok(loaded) => {
            checks.push(check("eBPF", State::Ok, "the programs and a 16 MiB ring load"));
            checks.push(match loaded.try_probes() {
                Ok(it) => check(
                    "uprobes",
                    State::Ok,
                    format!("a hit costs {} ns, or {} ns where it is stepped", it.emulated, it.stepped),
                ),
                Err(_) => check("uprobes", State::Failed, format!("the kernel refused one. {}", privilege::advice())),
            });
            let slow = "missing, so each probe takes 0.1 s to close and `aten` is a subset; Linux 6.10 has them";
            checks.push(either("multi-uprobe links", loaded.backend() == Backend::Multi, "present", slow));
            let stubs = "missing, so each probe gets a small program of its own; Linux 5.15 has them";
            checks.push(either("attach cookies", loaded.backend() != Backend::Stubs, "present", stubs));
        }
    }
    let exits = "seccomp filters see them here, so a filtered process is timed at exit instructions, which costs more";
    checks.push(either("return probes", !*FILTERS_SEE_RETURN_PROBES, "safe under seccomp filters", exits));
    let inner = "not the host's, so only processes inside it can be traced; share the host's to see all";
    checks.push(either("pid namespace", Namespace::own().is_some_and(Namespace::is_initial), "the host's", inner));
    let locked = getrlimit(Resource::Memlock).current.map_or("unlimited".into(), show_bytes);
    checks.push(check("locked memory", State::Ok, format!("{locked}; only Linux 5.10 counts the ring against it")));
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let few = format!("{files}, and a perf-event probe takes one; raise the hard limit with `ulimit -n`");
    checks.push(either("open files", files >= 4096, &files.to_string(), &few));
    checks
}
