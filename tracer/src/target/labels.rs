//! What a process's environment and cgroup say of its rank and its job.

use std::collections::BTreeMap;

/// The variable that holds a rank, with the one that holds the job's size. A later launcher's come first: torchrun
/// under srun has both, and only its own count ranks.
pub const RANKS: [(&str, &str); 6] = [
    ("RANK", "WORLD_SIZE"),
    ("RANK_ID", "RANK_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_NTASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
];

const OTHERS: [&str; 10] = [
    "TRACER_JOB",
    "SLURM_JOB_ID",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "LOCAL_RANK",
    "POD_NAME",
    "TASK_QUEUE_ENABLE",
    "PER_STREAM_QUEUE",
];

/// The allow-list: no other variable reaches a recording.
pub fn is_recorded(variable: &str) -> bool {
    OTHERS.contains(&variable) || RANKS.iter().any(|&(rank, size)| variable == rank || variable == size)
}

/// What [`labels`] also looks at, for a pod's name.
pub fn is_consulted(variable: &str) -> bool {
    is_recorded(variable) || variable == "HOSTNAME" || variable == "KUBERNETES_SERVICE_HOST"
}

/// `job`, `slurm_job`, `pod` and `pod_uid`, where known. `cgroups` is the text of `/proc/PID/cgroup`.
pub fn labels(environment: &BTreeMap<String, String>, cgroups: &str) -> BTreeMap<String, String> {
    let get = |key: &str| environment.get(key).filter(|value| !value.is_empty()).cloned();
    let parts = || cgroups.lines().flat_map(|line| line.split('/'));
    let slurm_job = parts()
        .find_map(|part| part.strip_prefix("job_").filter(|id| id.bytes().all(|byte| byte.is_ascii_digit())))
        .map(str::to_owned)
        .or_else(|| get("SLURM_JOB_ID"));
    let pod_uid = parts().find_map(pod_uid);
    let in_pod = pod_uid.is_some() || environment.contains_key("KUBERNETES_SERVICE_HOST");
    let pod = get("POD_NAME").or_else(|| get("HOSTNAME").filter(|_| in_pod)).or_else(|| pod_uid.clone());
    let job = (get("TRACER_JOB").or_else(|| slurm_job.clone()))
        .or_else(|| get("TORCHELASTIC_RUN_ID").filter(|id| id != "none"))
        .or_else(|| get("PMIX_NAMESPACE"))
        .or_else(|| Some(format!("{}:{}", get("MASTER_ADDR")?, get("MASTER_PORT")?)));
    let all = [("job", job), ("slurm_job", slurm_job), ("pod", pod), ("pod_uid", pod_uid)];
    all.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}

/// The kubelet names a pod's cgroup `pod<uid>`, or under systemd `kubepods-…-pod<uid with underscores>.slice`.
fn pod_uid(part: &str) -> Option<String> {
    let uid = part.strip_suffix(".slice").unwrap_or(part).rsplit_once("pod")?.1.replace('_', "-");
    (uid.len() >= 32 && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')).then_some(uid)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(environment: &[(&str, &str)], cgroups: &str) -> Vec<String> {
        let environment = environment.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        labels(&environment, cgroups).iter().map(|(key, value)| format!("{key}={value}")).collect()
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
