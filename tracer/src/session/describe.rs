//! The records that say where and what was traced.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use super::gate::Unnamed;
use crate::capture::clock;
use crate::recording::{HostRecord, ProcessRecord, Record};
use crate::target::exit::Exit;
use crate::target::process::{Namespace, Process};
use crate::target::symbolize::Symbolizer;
use crate::target::{cgroups, deadline, labels};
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
    let read = deadline::environment(process, labels::is_consulted);
    let is_read = read.is_ok();
    let mut environment = read.unwrap_or_default();
    let labels = labels::labels(&environment, &process.text("cgroup").unwrap_or_default());
    environment.retain(|variable, _| labels::is_recorded(variable));
    // The link's text is had without asking the program's file system.
    let program = |process: &Process| fs::read_link(process.path("exe")).ok();
    let is_like = |parent: Process| {
        program(&parent) == program(process)
            && deadline::environment(&Arc::new(parent), labels::is_recorded).is_ok_and(|theirs| theirs == environment)
    };
    let is_copy = process.is_fork() || is_read && Process::open(stat.ppid as u32).is_ok_and(is_like);
    let &Process { pid, inner_pid, started, .. } = &**process;
    Some(ProcessRecord {
        id,
        pid,
        inner_pid,
        parent_pid: stat.ppid as u32,
        started,
        name: stat.comm,
        environment,
        is_copy,
        labels,
    })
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
