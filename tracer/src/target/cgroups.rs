//! What a process's cgroups do to it, in either version of cgroups.

use std::fs;
use std::path::{Path, PathBuf};

use super::hierarchy::memberships;
use super::process::Process;

/// How long its cgroup has been held back by a CPU limit, if ever.
pub fn throttled_nanos(process: &Process) -> Option<u64> {
    let total = |folder: &Path| {
        let text = fs::read_to_string(folder.join("cpu.stat")).ok()?;
        let number = |key| text.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok());
        number("throttled_usec ").map(|micros| micros.saturating_mul(1000)).or_else(|| number("throttled_time "))
    };
    let is_cgroup = |folder: &&Path| folder.join("cgroup.procs").exists();
    // A limit may be set on any cgroup above.
    let own = folders(process, "cpu");
    let all = own.iter().flat_map(|folder| folder.ancestors().take_while(is_cgroup));
    all.filter_map(total).max().filter(|&total| total > 0)
}

pub fn is_frozen(process: &Process) -> bool {
    folders(process, "freezer").iter().any(|folder| {
        let has_line =
            |file, line| fs::read_to_string(folder.join(file)).is_ok_and(|text| text.lines().any(|it| it == line));
        has_line("cgroup.events", "frozen 1") || has_line("freezer.state", "FROZEN")
    })
}

/// Its cgroup of version 2, and the one of version 1 that has this controller.
fn folders(process: &Process, controller: &str) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for membership in memberships(&process.text("cgroup").unwrap_or_default()) {
        if membership.controllers.is_empty() || membership.controllers.split(',').any(|it| it == controller) {
            folders.extend(membership.folders());
        }
    }
    folders
}
