//! The records that say where and what was traced.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use super::gate::Unnamed;
use crate::capture::clock;
use crate::recording::{HostRecord, ProcessRecord, Record};
use crate::target::environment::Environment;
use crate::target::exit::Exit;
use crate::target::labels::Variables;
use crate::target::process::{Namespace, Process};
use crate::target::symbolize::Symbolizer;
use crate::target::{cgroups, labels, title};
use crate::timeline::{ExitStatus, MonotonicNanos};

pub fn host() -> HostRecord {
    HostRecord {
        name: labels::host_name(),
        boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into(),
        kernel: rustix::system::uname().release().to_string_lossy().into(),
        arch: std::env::consts::ARCH.into(),
        tracer: env!("CARGO_PKG_VERSION").into(),
        clock: clock::reading(),
        rolling: false,
    }
}

/// `None` if it has gone. It waits for the process, up to a deadline, and one that is stuck gets no variables.
pub fn process(id: u32, process: &Arc<Process>) -> Option<ProcessRecord> {
    let stat = process.stat("stat").filter(|stat| stat.state != 'Z')?;
    let variables = Environment::read(process, labels::is_consulted).ok();
    let is_copy = is_copy(process, stat.ppid as u32, variables.as_ref());
    let mut environment = variables.unwrap_or_default().now;
    let labels = labels::labels(&environment, &process.text("cgroup").unwrap_or_default());
    environment.retain(|variable, _| labels::is_recorded(variable));
    let &Process { pid, inner_pid, started, .. } = &**process;
    Some(ProcessRecord {
        id,
        pid,
        inner_pid,
        parent_pid: stat.ppid as u32,
        started,
        name: stat.comm,
        title: title::read(process),
        environment,
        is_copy,
        labels,
    })
}

/// As [`ProcessRecord::is_copy`] has it.
fn is_copy(process: &Process, parent_pid: u32, own: Option<&Environment>) -> bool {
    // The link's text is had without asking the program's file system.
    let program = |process: &Process| fs::read_link(process.path("exe")).ok();
    let parent = Process::open(parent_pid).ok().filter(|parent| own.is_some() && program(parent) == program(process));
    let theirs = parent.and_then(|parent| Environment::read(&Arc::new(parent), labels::is_consulted).ok());
    let Some((own, theirs)) = own.zip(theirs) else { return process.is_fork() };
    let has_rank_of = |variables| agree(&own.now, variables, labels::is_rank);
    if process.is_fork() {
        return has_rank_of(&theirs.now) || has_rank_of(&theirs.started);
    }
    let is_inherited = |variables| agree(variables, &theirs.started, labels::is_recorded);
    // A title may have taken the place of those that it started with.
    has_rank_of(&theirs.started) && (is_inherited(&own.started) || is_inherited(&own.now))
}

fn agree(one: &Variables, other: &Variables, matters: fn(&str) -> bool) -> bool {
    one.keys().chain(other.keys()).all(|key| !matters(key) || one.get(key) == other.get(key))
}

/// A thread that a probe has reported by its ids in its own pid namespace and in the initial one.
pub fn thread(id: u32, process: &Process, tid: u32, root_tid: u32) -> Record {
    let outer_tid = match Namespace::own() {
        Some(own) if own == process.namespace => Some(tid),
        Some(own) if own.is_initial() => Some(root_tid),
        _ => process
            .threads()
            .into_iter()
            .find(|&outer| process.thread_status(outer).and_then(|it| it.inner_id()) == Some(tid)),
    };
    let name = outer_tid.and_then(|outer| process.text(format!("task/{outer}/comm")));
    Record::Thread { process: id, tid, outer_tid, name: name.map(|name| name.trim_end().into()) }
}

/// The names of these addresses. It waits for the processes, up to a deadline.
pub fn symbols(symbolizer: &Symbolizer, processes: &[(u32, Arc<Process>)], addresses: &[Unnamed]) -> Vec<Record> {
    let mut records = Vec::new();
    for (id, process) in processes {
        let own: Vec<_> = addresses.iter().filter(|it| it.process == *id).map(|it| it.address).collect();
        if own.is_empty() {
            continue;
        }
        let mut names = symbolizer.names(process, &own);
        for address in own {
            records.push(Record::Symbol { process: *id, address, name: names.remove(&address).unwrap_or_default() });
        }
    }
    records
}

/// How long the main thread has waited for a CPU, and its cgroup for its quota.
pub fn scheduling(id: u32, process: &Process) -> Record {
    let run_queue_nanos = process.text("schedstat").and_then(|text| text.split(' ').nth(1)?.parse().ok());
    let throttled_nanos = cgroups::throttled_nanos(process);
    Record::Scheduling { process: id, time: clock::now(), run_queue_nanos, throttled_nanos }
}

/// `watched` is missing where the kernel cannot tell the very moment.
pub fn exit(id: u32, watched: Option<Exit>) -> Record {
    let ago = watched.as_ref().map_or(0, |exit| exit.time.elapsed().as_nanos() as u64);
    let status = watched.and_then(|exit| exit.status);
    let status = status.and_then(|it| it.code().map(ExitStatus::Code).or(it.signal().map(ExitStatus::Signal)));
    Record::Exit { process: id, time: MonotonicNanos(clock::now().0.saturating_sub(ago)), status }
}
