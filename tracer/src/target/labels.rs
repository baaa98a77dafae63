//! What a process's environment and cgroup say of its rank and its job.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

pub type Variables = BTreeMap<String, String>;
pub type Labels = BTreeMap<String, String>;

/// The variable that holds a rank, with the one that holds the job's size. A later launcher's come first: torchrun
/// under srun has both, and only its own count ranks.
pub const RANKS: [(&str, &str); 7] = [
    ("RANK", "WORLD_SIZE"),
    ("RANK_ID", "RANK_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_NTASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),
];

const OTHERS: [&str; 10] = [
    "TRACER_JOB",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "POD_NAME",
    "TASK_QUEUE_ENABLE",
    "PER_STREAM_QUEUE",
];

/// The allow-list: no other variable reaches a recording.
pub fn is_recorded(variable: &str) -> bool {
    OTHERS.contains(&variable) || RANKS.iter().any(|&(rank, size)| variable == rank || variable == size)
}

pub fn is_rank(variable: &str) -> bool {
    RANKS.iter().any(|&(rank, _)| variable == rank)
}

/// Whether the variable numbers the whole job. A rank on its host does so only in a job that has no other host.
pub fn numbers_the_job(rank_variable: &str, environment: &Variables) -> bool {
    rank_variable != "LOCAL_RANK" || meets_on_loopback(environment) && environment.contains_key("WORLD_SIZE")
}

/// Slurm sets its variable in the batch shell, in srun and in every task, whatever that is.
pub fn is_set_everywhere(rank_variable: &str) -> bool {
    rank_variable == "SLURM_PROCID"
}

/// What [`labels`] also looks at.
pub fn is_consulted(variable: &str) -> bool {
    const MORE: [&str; 4] = ["HOSTNAME", "KUBERNETES_SERVICE_HOST", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"];
    is_recorded(variable) || MORE.contains(&variable)
}

/// In a pod, the kernel's name is the pod's and not the node's, so `TRACER_HOST` can give another.
pub fn host_name() -> String {
    std::env::var("TRACER_HOST").unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into())
}

/// What the node knows of its pods.
struct Node<'a> {
    name: &'a str,
    /// The kubelet keeps a folder here for each pod, named `NAMESPACE_NAME_UID`.
    pod_logs: &'a Path,
}

/// `job`, `slurm_job`, `slurm_array_task`, `slurm_component`, `pod` and `pod_uid`, where known. `cgroups` is the text of
/// `/proc/PID/cgroup`.
pub fn labels(environment: &Variables, cgroups: &str) -> Labels {
    // The first process has the node's own files, also where the tracer is in a pod.
    labels_on(&Node { name: &host_name(), pod_logs: Path::new("/proc/1/root/var/log/pods") }, environment, cgroups)
}

fn labels_on(node: &Node, environment: &Variables, cgroups: &str) -> Labels {
    let get = |key: &str| environment.get(key).filter(|value| !value.is_empty()).cloned();
    let parts = || cgroups.lines().flat_map(|line| line.split('/'));

    // The cgroup of a heterogeneous job may have its component's id, while the variable has the whole job's.
    let in_cgroup = parts().find_map(slurm_id);
    let slurm_job = get("SLURM_JOB_ID").or_else(|| in_cgroup.clone());
    let slurm_component = in_cgroup.filter(|id| Some(id) != slurm_job.as_ref());
    let array_task = get("SLURM_ARRAY_JOB_ID").zip(get("SLURM_ARRAY_TASK_ID"));
    let slurm_array_task = array_task.map(|(array, task)| format!("{array}_{task}"));

    let pod_uid = parts().find_map(pod_uid);
    let pod = match &pod_uid {
        // A pod with `hostNetwork` has its node's name in that variable.
        Some(uid) => get("POD_NAME")
            .or_else(|| node.name_of_pod(uid))
            .or_else(|| get("HOSTNAME").filter(|name| !node.is_called(name)))
            .or_else(|| pod_uid.clone()),
        None if environment.contains_key("KUBERNETES_SERVICE_HOST") => get("POD_NAME").or_else(|| get("HOSTNAME")),
        None => get("POD_NAME"),
    };

    let job = get("TRACER_JOB")
        .or_else(|| slurm_job.clone())
        .or_else(|| get("TORCHELASTIC_RUN_ID").filter(|id| id != "none"))
        .or_else(|| get("PMIX_NAMESPACE"))
        .or_else(|| master(environment));
    let all = [
        ("job", job),
        ("slurm_job", slurm_job),
        ("slurm_array_task", slurm_array_task),
        ("slurm_component", slurm_component),
        ("pod", pod),
        ("pod_uid", pod_uid),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

/// Where the ranks meet, as `n01:29500`.
pub fn master(environment: &Variables) -> Option<String> {
    let get = |key: &str| environment.get(key).filter(|value| !value.is_empty());
    Some(format!("{}:{}", get("MASTER_ADDR")?, get("MASTER_PORT")?))
}

/// Whether its ranks meet at an address that no other host can reach.
pub fn meets_on_loopback(environment: &Variables) -> bool {
    let is_loopback =
        |address: &String| address == "localhost" || address.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    environment.get("MASTER_ADDR").is_some_and(is_loopback)
}

/// Whether Slurm would take this id to include the process: `4711`, an array's task `4711_3`, or a component `4711+1`.
/// The components of a heterogeneous job work together, so any of them stands for all.
pub fn is_in_slurm_job(labels: &Labels, id: &str) -> bool {
    let id = id.split_once('+').map_or(id, |(whole, _)| whole);
    let array = labels.get("slurm_array_task").and_then(|task| Some(task.split_once('_')?.0));
    let has_id = |key| labels.get(key).is_some_and(|own| own == id);
    array == Some(id) || ["slurm_job", "slurm_array_task", "slurm_component"].into_iter().any(has_id)
}

impl Node<'_> {
    fn name_of_pod(&self, uid: &str) -> Option<String> {
        for entry in fs::read_dir(self.pod_logs).ok()?.flatten() {
            let folder = entry.file_name().to_string_lossy().into_owned();
            if let [_namespace, name, own_uid] = folder.split('_').collect::<Vec<_>>()[..]
                && own_uid == uid
            {
                return Some(name.into());
            }
        }
        None
    }

    /// With its domain or without.
    fn is_called(&self, name: &str) -> bool {
        name.split('.').next() == self.name.split('.').next()
    }
}

fn slurm_id(part: &str) -> Option<String> {
    let id = part.strip_prefix("job_")?;
    (!id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit())).then(|| id.into())
}

/// The kubelet names a pod's cgroup `pod<uid>`, or under systemd `kubepods-…-pod<uid with underscores>.slice`.
fn pod_uid(part: &str) -> Option<String> {
    let uid = part.strip_suffix(".slice").unwrap_or(part).rsplit_once("pod")?.1.replace('_', "-");
    (uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')).then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_n07(environment: &[(&str, &str)], cgroups: &str) -> Labels {
        let logs = tempfile::tempdir().unwrap();
        fs::create_dir(logs.path().join("research_worker-5_11111111-2222-3333-4444-555555555555")).unwrap();
        let environment = environment.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        labels_on(&Node { name: "n07.example", pod_logs: logs.path() }, &environment, cgroups)
    }

    fn of(environment: &[(&str, &str)], cgroups: &str) -> Vec<String> {
        on_n07(environment, cgroups).iter().map(|(key, value)| format!("{key}={value}")).collect()
    }

    #[test]
    fn a_pod_on_the_hosts_network_never_goes_by_its_nodes_name() {
        let pod = |uid| on_n07(&[("HOSTNAME", "n07")], &format!("4:memory:/kubepods/pod{uid}/ab12"))["pod"].clone();
        assert_eq!(pod("11111111-2222-3333-4444-555555555555"), "worker-5");
        assert_eq!(pod("0f3c9d1e-77aa-4b0c-9d55-1c2b3a4d5e6f"), "0f3c9d1e-77aa-4b0c-9d55-1c2b3a4d5e6f");
    }

    #[test]
    fn an_arrays_task_and_a_heterogeneous_jobs_component_answer_to_each_of_their_ids() {
        let answered = |labels: &Labels| {
            let ids = ["4711", "4711_3", "4711_4", "4711+1", "4712", "4715", "471"];
            ids.into_iter().filter(|id| is_in_slurm_job(labels, id)).collect::<Vec<_>>()
        };
        let task = [("SLURM_JOB_ID", "4715"), ("SLURM_ARRAY_JOB_ID", "4711"), ("SLURM_ARRAY_TASK_ID", "3")];
        let task = on_n07(&task, "3:freezer:/slurm/uid_1000/job_4715/step_0");
        assert_eq!((&*task["job"], answered(&task)), ("4715", vec!["4711", "4711_3", "4711+1", "4715"]));
        let component = on_n07(&[("SLURM_JOB_ID", "4711")], "0::/system.slice/n1_slurmstepd.scope/job_4712/step_0");
        assert_eq!((&*component["job"], answered(&component)), ("4711", vec!["4711", "4711+1", "4712"]));
    }

    #[test]
    fn a_slurm_job_is_known_from_its_cgroup_alone() {
        let cgroups = "0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_3\n";
        assert_eq!(of(&[], cgroups), ["job=4711", "slurm_job=4711"]);
    }

    #[test]
    fn a_pod_is_known_under_both_cgroup_drivers() {
        let uid = "pod_uid=0f3c9d1e-77aa-4b0c-9d55-1c2b3a4d5e6f";
        let systemd = "0::/kubepods.slice/kubepods-burstable-pod0f3c9d1e_77aa_4b0c_9d55_1c2b3a4d5e6f.slice/cri-1.scope";
        assert_eq!(of(&[("HOSTNAME", "worker-3")], systemd), ["pod=worker-3", uid]);
        let plain = "4:memory:/kubepods/pod0f3c9d1e-77aa-4b0c-9d55-1c2b3a4d5e6f/ab12";
        assert_eq!(of(&[], plain)[1], uid);
    }

    #[test]
    fn torchruns_placeholder_id_is_not_a_job() {
        let environment = [("TORCHELASTIC_RUN_ID", "none"), ("MASTER_ADDR", "n1"), ("MASTER_PORT", "29500")];
        assert_eq!(of(&[&environment[..], &[("HOSTNAME", "n1")]].concat(), "0::/"), ["job=n1:29500"]);
    }
}
