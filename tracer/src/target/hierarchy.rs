//! Finds the folder of a cgroup, wherever its hierarchy is mounted and whichever cgroup namespace the tracer is in.
//!
//! The kernel gives every path from the top of the reader's own namespace. In a pod, the path of another pod's process
//! and that of the node's mount both start with `/..`, and the names in between are not told.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use procfs::process::MountInfo;

/// One line of `/proc/PID/cgroup`.
#[derive(Clone, Copy)]
pub struct Membership<'a> {
    /// Empty for version 2.
    pub controllers: &'a str,
    pub path: &'a Path,
}

pub fn memberships(cgroups: &str) -> impl Iterator<Item = Membership<'_>> {
    cgroups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        Some(Membership { controllers, path: Path::new(path) })
    })
}

/// One mount of a hierarchy.
pub struct Mount {
    /// Empty for version 2.
    controllers: String,
    pub folder: PathBuf,
    /// The cgroup that `anchor_folder` shows, by its path as the tracer reads it.
    anchor: PathBuf,
    anchor_folder: PathBuf,
}

pub static MOUNTS: LazyLock<Vec<Mount>> = LazyLock::new(|| {
    let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default();
    mounts(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"), std::process::id())
});

fn mounts(mountinfo: &str, own_cgroups: &str, own_pid: u32) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for info in mountinfo.lines().filter_map(|line| MountInfo::from_line(line).ok()) {
        let is_mounted_here = |own: &Membership| match &*info.fs_type {
            "cgroup2" => own.controllers.is_empty(),
            "cgroup" => own.controllers.split(',').all(|controller| has_option(&info, controller)),
            _ => false,
        };
        if let Some(own) = memberships(own_cgroups).find(is_mounted_here) {
            mounts.extend(Mount::new(&info, own, own_pid));
        }
    }
    mounts
}

/// A hierarchy with no controller goes by an option such as `name=systemd`.
fn has_option(info: &MountInfo, option: &str) -> bool {
    match option.split_once('=') {
        Some((key, value)) => info.super_options.get(key).is_some_and(|own| own.as_deref() == Some(value)),
        None => info.super_options.contains_key(option),
    }
}

impl Mount {
    fn new(info: &MountInfo, own: Membership, own_pid: u32) -> Option<Self> {
        let folder = info.mount_point.clone();
        let controllers = own.controllers.into();
        let root = Path::new(&info.root);
        let levels_above = root.components().filter(|part| *part == Component::ParentDir).count();
        if levels_above == 0 {
            return Some(Self { controllers, anchor: root.into(), anchor_folder: folder.clone(), folder });
        }
        // The top of the tracer's namespace is that many levels down, in the one folder that leads to the tracer.
        let mut candidates = vec![folder.clone()];
        for _ in 0..levels_above {
            candidates = candidates.iter().flat_map(|above| below(above)).collect();
        }
        let own_path = own.path.strip_prefix("/").ok()?;
        let anchor_folder = candidates.into_iter().find(|top| listed(&top.join(own_path)).contains(&own_pid))?;
        Some(Self { controllers, folder, anchor: "/".into(), anchor_folder })
    }

    /// `None` if this mount does not show that cgroup.
    fn folder_of(&self, membership: Membership) -> Option<PathBuf> {
        if membership.controllers != self.controllers {
            return None;
        }
        let mut folder = self.anchor_folder.clone();
        for part in membership.path.strip_prefix(&self.anchor).ok()?.components() {
            if part != Component::ParentDir {
                folder.push(part);
            } else if folder == self.folder || !folder.pop() {
                return None;
            }
        }
        Some(folder)
    }
}

impl Membership<'_> {
    /// One for each mount that shows it.
    pub fn folders(self) -> impl Iterator<Item = PathBuf> {
        MOUNTS.iter().filter_map(move |mount| mount.folder_of(self))
    }
}

/// The processes of a cgroup, and of those below it.
pub fn processes_in(folder: &Path) -> Vec<u32> {
    let mut pids = Vec::new();
    let mut left = vec![folder.to_owned()];
    while let Some(folder) = left.pop() {
        pids.extend(listed(&folder));
        left.extend(below(&folder));
    }
    pids
}

fn listed(folder: &Path) -> Vec<u32> {
    let text = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    // A process of another pid namespace is listed as 0.
    text.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid != 0).collect()
}

fn below(folder: &Path) -> Vec<PathBuf> {
    // Each folder below adds a link. Most cgroups have none, and dozens of files.
    if fs::metadata(folder).is_ok_and(|found| found.nlink() == 2) {
        return Vec::new();
    }
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folders(mounts: &[Mount], line: &str) -> Vec<PathBuf> {
        mounts.iter().filter_map(|mount| mount.folder_of(memberships(line).next().unwrap())).collect()
    }

    #[test]
    fn from_inside_a_pod_another_pods_cgroup_is_found_in_the_nodes_mount_and_never_in_its_own() {
        let node = tempfile::tempdir().unwrap();
        for (cgroup, pid) in [("kubepods/podA/job", "41"), ("kubepods/podB/agent", "42"), ("system/x/y", "43")] {
            fs::create_dir_all(node.path().join(cgroup)).unwrap();
            fs::write(node.path().join(cgroup).join("cgroup.procs"), pid).unwrap();
        }
        let mountinfo = format!(
            "1 0 0:1 / /sys/fs/cgroup ro - cgroup2 cgroup rw\n2 0 0:1 /../../.. {} ro - cgroup2 cgroup rw",
            node.path().display()
        );
        let mounts = mounts(&mountinfo, "0::/", 42);
        assert_eq!(folders(&mounts, "0::/../../podA/job"), [node.path().join("kubepods/podA/job")]);
        assert_eq!(folders(&mounts, "0::/../../../../beyond"), [] as [PathBuf; 0]);
    }

    #[test]
    fn a_hierarchy_of_version_1_is_known_by_its_controllers_and_may_be_mounted_in_part() {
        let mountinfo = "1 0 0:1 /docker/ab /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                         2 0 0:2 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,name=systemd";
        let mounts = mounts(mountinfo, "9:name=systemd:/\n2:cpu,cpuacct:/docker/ab\n0::/", 1);
        assert_eq!(folders(&mounts, "2:cpu,cpuacct:/docker/ab/x"), [Path::new("/sys/fs/cgroup/cpu,cpuacct/x")]);
        assert_eq!(folders(&mounts, "9:name=systemd:/a"), [Path::new("/sys/fs/cgroup/systemd/a")]);
        assert_eq!(folders(&mounts, "2:cpu,cpuacct:/docker/cd"), [] as [PathBuf; 0]);
    }
}
