//! Targets by their cgroups and their pods, also as a tracer in a pod of its own sees them.

use std::fs;
use std::process::Command;

use anyhow::Result;
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::cgroup::Cgroup;
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::host::{Host, inner_pid};
use tracer_tests::job::{Job, Launch};
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{binary, expect_failure, json, pid_list, tracer};

const UIDS: [&str; 2] = ["0f3c9d1e-77aa-4b0c-9d55-1c2b3a4d5e6f", "11111111-2222-3333-4444-555555555555"];

fn busy(launch: Launch) -> Result<Job> {
    let mut job = launch.start()?;
    job.send_all("log on=0; repeat; allreduce; sync; sleep ms=10")?;
    Ok(job)
}

/// The processes whose collectives an attach with these targets records.
fn traced(mut attach: Command, targets: &[&str]) -> Result<Vec<u32>> {
    let folder = tempfile::tempdir()?;
    attach.args(["attach", "--duration=500ms"]).args(targets).current_dir(&folder).read()?;
    let trace = Trace::read(folder.path().join("trace.json"))?;
    let mut pids: Vec<_> = trace.named("ncclAllReduce").iter().map(|call| call.pid.as_u64().unwrap() as u32).collect();
    pids.sort_unstable();
    pids.dedup();
    Ok(pids)
}

#[test]
fn a_cgroup_is_attached_to_by_its_path_and_by_its_folder_in_both_versions() -> Result<()> {
    let job = busy(Launch::nccl(NCCL_NEWEST, 3)?)?;
    let inside = &job.pids()[..2];
    let of_version_1 = Cgroup::of_version_1_at("kubepods/burstable/a", &job.pids()[1..])?;
    if of_version_1.is_none() {
        announce("NOT TESTED: cgroups of version 1, which are not mounted");
    }
    let cgroups = [
        Some((Cgroup::at("kubepods.slice/b/c", inside)?, inside.to_vec())),
        of_version_1.zip(Some(job.pids()[1..].to_vec())),
    ];
    for (cgroup, pids) in cgroups.iter().flatten() {
        for name in [cgroup.top(), cgroup.folder.parent().unwrap().display().to_string()] {
            assert_eq!(traced(Command::new(binary()), &["--cgroup", &name])?, *pids, "{name}");
        }
        let namesake = format!("{}0", cgroup.top());
        assert!(
            expect_failure(&mut tracer(["attach", "--cgroup", &namesake]), 1)?.contains("no process is in the cgroup")
        );
    }
    Ok(())
}

#[test]
fn a_pod_is_attached_to_by_its_name_and_by_its_uid_also_on_the_hosts_network() -> Result<()> {
    let node = Host::new("n07")?;
    let start = |hostname| busy(Launch::nccl(NCCL_NEWEST, 2)?.env("HOSTNAME", hostname).on(&node));
    let plain = start("worker-0")?;
    let on_hosts_network = start("n07")?;
    let _cgroups = [
        Cgroup::at(&format!("kubepods/pod{}/app", UIDS[0]), &plain.pids())?,
        Cgroup::at(
            &format!("kubepods.slice/kubepods-pod{}.slice/cri-1.scope", UIDS[1].replace('-', "_")),
            &on_hosts_network.pids(),
        )?,
    ];
    fs::create_dir_all(node.path(&format!("/var/log/pods/research_worker-1_{}", UIDS[1])))?;

    for (job, names) in [(&plain, ["worker-0", UIDS[0]]), (&on_hosts_network, ["worker-1", UIDS[1]])] {
        let mut pids = job.pids().into_iter().map(inner_pid).collect::<Result<Vec<_>>>()?;
        pids.sort_unstable();
        for name in names {
            assert_eq!(traced(node.tracer(&[]), &["--pod", name])?, pids, "{name}");
        }
    }
    assert!(expect_failure(&mut node.tracer(&["attach", "--pod=n07"]), 1)?.contains("belongs to pod n07"));
    Ok(())
}

#[test]
fn from_a_cgroup_namespace_a_rank_has_its_own_throttling_and_not_the_tracers() -> Result<()> {
    let mut job = Launch::ddp(2)?.start()?;
    let limited = Cgroup::limited(&job.pids()[1..], 10)?;
    job.send_all("repeat(lambda: (step(), sum(range(300000))))")?;
    // As in the DaemonSet: the tracer is deep in a cgroup that is the top of its namespace, and the node's are mounted.
    let own = limited.folder.with_file_name(format!("tracer-test-{}", job.pids()[0])).join("agent");
    fs::create_dir_all(&own)?;
    let line = format!("echo $$ > {}/cgroup.procs; exec unshare --cgroup \"$@\"", own.display());
    let mut attach = Command::new("sh");
    attach.args(["-c", &line, "sh"]).arg(binary()).args([
        "attach",
        "--duration=4s",
        "-o",
        "x.trec",
        "--pid",
        &pid_list(&job.pids()),
    ]);
    let attached = attach.current_dir(job.dir()).read();
    for folder in own.ancestors().take(2) {
        fs::remove_dir(folder)?;
    }
    attached?;
    let report = json(tracer(["analyze"]).arg(job.dir().join("x.trec")))?;
    let culprit = &report["findings"][0]["culprits"][0];
    assert!(culprit["rank"] == 1 && culprit["reason"] == "throttled", "{:#}", report["findings"]);
    Ok(())
}
