//! `--hosts` and `--via`: through the real Slurm, the real ssh, and templates.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::cluster::{Cluster, FIRST_JOB};
use tracer_tests::command::CommandExt;
use tracer_tests::host::Host;
use tracer_tests::job::{Job, Launch};
use tracer_tests::process::{Process, wait_for};
use tracer_tests::repository;
use tracer_tests::tracer::{Capture, binary, expect_failure, json, pid_list, tracer};

use crate::verdicts::assert_only;

/// Runs the guide's line that starts so and has these words, on the login host. Returns what it prints.
fn follow_guide(job: &Job, start: &str, words: &str) -> Result<String> {
    let guide = fs::read_to_string(repository().join("docs/guides.md"))?;
    let line =
        guide.lines().find(|line| line.starts_with(start) && line.contains(words)).context("not in the guide")?;
    job.cluster().unwrap().login.command(["bash", "-c", line]).current_dir(job.dir()).read()
}

fn missing_hosts(report: &Value) -> Vec<(&str, &str)> {
    let hosts = report["missing_hosts"].as_array().unwrap().iter();
    hosts.map(|host| (host["host"].as_str().unwrap(), host["problem"].as_str().unwrap())).collect()
}

#[test]
fn the_guides_lines_name_the_rank_of_a_slow_and_of_a_hung_job_through_srun_and_through_ssh() -> Result<()> {
    let mut job = Launch::sbatch()?.start()?;
    let flag = job.dir().join("hang");
    let fifo = job.fifo()?;
    // The batch shell is on the first node, and has the variables of a rank 0.
    job.send(0, &format!("repeat(lambda: (step(), os.path.exists({flag:?}) and open({fifo:?}).close()))"))?;
    for (rank, delay) in [(1, 0.0), (2, 0.0), (3, 0.1)] {
        job.send(rank, &format!("repeat(lambda: step(delay={delay}))"))?;
    }
    for way in ["--via srun", "--hosts"] {
        let text = follow_guide(&job, "tracer attach", way)?;
        assert!(text.contains("\nSTRAGGLER: Rank 3 ") && text.contains("\n  rank 3, host n02, "), "{text}");
        assert_eq!(text.contains("\n  n03: it cannot be reached"), way == "--hosts", "{text}");
    }

    fs::write(flag, "")?;
    for way in ["--via srun", "--hosts"] {
        let text = follow_guide(&job, "tracer snapshot", way)?;
        assert!(text.starts_with("HANG: Rank 0 ") && text.contains("ranks 1-3 have waited"), "{text}");
        assert!(text.contains("\n  rank 0, host n01, ") && text.contains(&*fifo.to_string_lossy()), "{text}");
    }

    let cluster = job.cluster().unwrap();
    let listed = json(&mut cluster.login.command([
        "srun",
        "--overlap",
        "--jobid",
        FIRST_JOB,
        "-N1",
        "-wn01",
        "tracer",
        "jobs",
    ]))?;
    let ranks: Vec<_> = listed["jobs"][0]["ranks"].as_array().unwrap().iter().map(|it| it["rank"].clone()).collect();
    assert!(listed["jobs"].as_array().unwrap().len() == 1 && listed["jobs"][0]["job"] == FIRST_JOB && ranks == [0, 1]);
    let unknown = expect_failure(&mut cluster.login.tracer(&["snapshot", "--via=srun", "--job=99"]), 1)?;
    assert!(unknown.contains("Slurm does not know job 99"), "{unknown}");

    // The hung rank's host loses its sudo, and then its tracer.
    for (damage, problem) in [("rm /etc/sudoers.d/tracer", "no sudo"), ("umount -l /usr/local/bin", "no `tracer`")] {
        cluster.nodes[0].run(damage)?;
        let report = json(&mut cluster.login.tracer(&["snapshot", "--hosts=n0[1-2]"]))?;
        let [("n01", said)] = missing_hosts(&report)[..] else { panic!("{:#}", report["missing_hosts"]) };
        assert!(said.contains(problem) && report["next"].as_str().unwrap().contains("n01"), "{said}");
        assert_only(&report, "hang", &[]);
        assert_eq!(report["findings"][0]["absent_ranks"], json!([0, 1]));
    }
    Ok(())
}

#[test]
fn an_arrays_task_and_a_heterogeneous_job_are_reached_by_slurms_own_ids() -> Result<()> {
    let cluster = Cluster::start()?;
    let sbatch = |options: &str| cluster.login.run(&format!("sbatch --parsable --output=/dev/null {options}"));
    let hosts_of_sleepers = |id: &str| {
        let report =
            json(&mut cluster.login.tracer(&["snapshot", "--via=srun", "--interval=200ms", "--job", id])).ok()?;
        let sleepers = report["processes"].as_array()?.iter().filter(|process| process["name"] == "sleep");
        Some(sleepers.map(|process| process["host"].as_str().unwrap().to_owned()).collect::<Vec<_>>())
    };
    let wait_for_hosts = |id: &str, count| {
        let hosts = wait_for(id, || Ok(hosts_of_sleepers(id).filter(|hosts| hosts.len() == count)));
        let line = format!("squeue --steps; tracer snapshot --via=srun --job {id} 2>&1");
        hosts.with_context(|| format!("{:?}", cluster.login.run(&line)))
    };
    let array = sbatch("--array=3-4 --wrap='exec sleep 600'")?;
    let both = wait_for_hosts(array.trim(), 2)?;
    assert_eq!(wait_for_hosts(&format!("{}_3", array.trim()), 1)?.len() * 2, both.len());
    cluster.login.run(&format!("scancel {array}"))?;

    let job = sbatch("--wrap='srun sleep 600 : sleep 600' -N1 : -N1")?;
    for id in [job.trim().to_owned(), format!("{}+1", job.trim())] {
        let mut hosts = wait_for_hosts(&id, 2)?;
        hosts.sort();
        assert_eq!(hosts, ["n01", "n02"]);
    }
    Ok(())
}

#[test]
fn no_name_becomes_shell_text_and_a_slow_host_holds_up_no_verdict() -> Result<()> {
    const NAME: &str = "x; touch pwned $(touch pwned) '\"";
    let host = Host::new("n01")?;
    let mut job = Launch::nccl(NCCL_NEWEST, 3)?.env("TRACER_JOB", NAME).on(&host).start()?;
    job.run("allreduce; sync")?;
    for rank in [0, 2] {
        job.send(rank, "allreduce; sync")?;
    }
    // Like ssh, it joins its arguments and hands them to a shell.
    let via = r#"sh -c '[ $0 = slow ] && sleep 600; exec sh -c "$*"' {host}"#;
    let options =
        ["snapshot", "--job", NAME, "--via", via, "--hosts=n01,slow,a;touch${IFS}pwned", "--host-timeout=15s"];
    let mut process = Process::spawn(host.tracer(&options).arg("--json").current_dir(job.dir()))?;
    assert!(
        process.wait()?.success() && process.stderr().contains("waiting for 1 of 3 hosts: slow"),
        "{}",
        process.describe()
    );
    let report = serde_json::from_str(&process.stdout())?;
    assert_only(&report, "hang", &[1]);
    let [(odd, _), ("slow", problem)] = missing_hosts(&report)[..] else { panic!("{:#}", report["missing_hosts"]) };
    assert!(odd.starts_with("a;") && problem.contains("had not answered") && !job.dir().join("pwned").exists());
    assert!(host.run("pgrep --full 'sleep 60[0]'").is_err());
    Ok(())
}

#[test]
fn ctrl_c_ends_a_capture_on_every_host_and_loses_nothing() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    let mut command =
        tracer(["attach", "--hosts=only", "--via=env TRACER_HOST={host}", "--pid", &pid_list(&job.pids())]);
    let mut capture = Capture::start(command.arg("--remote-tracer").arg(binary()))?;
    job.run("repeat times=25; allreduce; sync")?;
    let trace = capture.stop()?;
    assert_eq!((trace.named("ncclAllReduce").len(), &trace.tracer.warnings[..]), (50, &[][..]));

    let nothing = |via: &str| expect_failure(&mut tracer(["snapshot", "--hosts=a,b", "--via", via]), 1);
    assert!(nothing("false")?.contains("no host sent a recording\n  a, b: it cannot be reached"));
    assert!(nothing("no-such-program")?.contains("cannot run no-such-program"));
    assert!(expect_failure(&mut tracer(["snapshot", "--hosts=n[1-"]), 2)?.contains("brackets"));
    Ok(())
}
