//! Hosts that allow less: an old kernel, a missing capability, or a file system that refuses root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt as _;
use std::process::Command;

use anyhow::Result;
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::command::CommandExt;
use tracer_tests::fuse::{Mount, as_user};
use tracer_tests::job::{Launch, plugged};
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, binary, expect_failure, json, pid_list, tracer};

use crate::capture::functions;
use crate::verdicts::{assert_only, eventually};

const USER: u32 = 4321;

/// Makes each of these system calls end in its action of seccomp's.
fn filtered<'a>(command: &'a mut Command, calls: &[(libc::c_long, u32)]) -> &'a mut Command {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &(call, action) in calls {
        steps.extend([step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32), step(libc::BPF_RET, 0, action)]);
    }
    steps.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    // SAFETY: the closure makes one system call, on data that is ready.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
            match libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            }
        })
    }
}

fn fails_with(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

#[test]
fn a_snapshot_that_looks_can_decide_needs_no_ebpf_and_no_pidfd() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 3)?.start()?;
    let fatal =
        [(libc::SYS_bpf, libc::SECCOMP_RET_KILL_PROCESS), (libc::SYS_pidfd_open, libc::SECCOMP_RET_KILL_PROCESS)];
    let pids = pid_list(&job.pids());
    let snapshot = || json(filtered(&mut tracer(["snapshot", "--pid", &pids]), &fatal));
    job.send_all("repeat times=600; allreduce; sync; sleep ms=5")?;
    assert_eq!(snapshot()?["findings"], serde_json::json!([]));
    job.wait_all()?;
    for rank in 0..2 {
        job.send(rank, "allreduce; sync")?;
    }
    eventually(&job, &[])?;
    assert_only(&snapshot()?, "hang", &[2]);
    Ok(())
}

#[test]
fn a_snapshot_that_would_need_probes_says_what_it_lacks_without_them() -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.start()?;
    job.send_all("jam; allreduce; sync")?;
    eventually(&job, &[])?;
    let absent = [(libc::SYS_bpf, fails_with(libc::ENOSYS)), (libc::SYS_pidfd_open, fails_with(libc::ENOSYS))];
    let report = json(filtered(&mut tracer(["snapshot", "--pid", &pid_list(&job.pids())]), &absent))?;
    assert_only(&report, "hang", &[]);
    assert!(report["caveats"].to_string().contains("with no probes"), "{}", report["caveats"]);
    Ok(())
}

#[test]
fn stacks_that_may_not_be_sampled_are_said_to_be_missing() -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    job.send(0, "spin ms=100000")?;
    let refused = [(libc::SYS_perf_event_open, fails_with(libc::EACCES))];
    let report = json(filtered(&mut tracer(["snapshot", "--pid", &pid_list(&job.pids())]), &refused))?;
    assert!(report["caveats"].to_string().contains("stacks of its running threads are missing"), "{report}");
    Ok(())
}

#[test]
fn an_agent_that_could_place_no_probe_does_not_start() -> Result<()> {
    let job = Launch::functions(1)?.start()?;
    let config = job.dir().join("agent.toml");
    let data = job.dir().join("data");
    fs::write(&config, format!("listen = \"127.0.0.1:0\"\ndata_dir = {data:?}\nselect.trees = {:?}", job.pids()))?;
    let mut agent = tracer(["agent", "--config"]);
    agent.arg(&config).env("TRACER_ATTACH", "perf");
    let error = expect_failure(filtered(&mut agent, &[(libc::SYS_perf_event_open, fails_with(libc::EACCES))]), 1)?;
    assert!(error.contains("no permission to place a probe"), "{error}");
    assert!(error.contains("seccomp") || error.contains("grant CAP_"), "{error}");

    let mut blind = Command::new("setpriv");
    blind.args(as_user(USER, "+bpf,+perfmon,+sys_admin,+dac_override")).arg(binary()).args(["agent", "--config"]);
    assert!(expect_failure(blind.arg(&config), 1)?.contains("grant CAP_SYS_PTRACE"));
    Ok(())
}

#[test]
fn libraries_and_outputs_work_on_a_file_system_that_refuses_root() -> Result<()> {
    let mount = Mount::new(Some(USER))?;
    let library = mount.add(&plugged().build()?, "libplugged.so")?;
    assert!(fs::read(&library).is_err());
    let mut job = Launch::functions(1)?.under(as_user(USER, "+dac_override")).under(["setpriv"]).start()?;
    job.run(&format!("load path={}", library.display()))?;
    let sudo = [("SUDO_UID", USER.to_string()), ("SUDO_GID", USER.to_string())];

    for output in ["trace.json", "runs/today/"] {
        let mut capture =
            Capture::start(functions(&job.pids(), &["plugged"]).envs(sudo.clone()).arg("-o").arg(mount.path(output)))?;
        job.run("plug; plug")?;
        capture.interrupt()?;
        assert!(capture.process.stdout().contains("No finding"), "{}", capture.process.describe());
    }
    tracer(["export", "-o"]).arg(mount.path("again.json")).arg(mount.path("runs")).envs(sudo).read()?;
    for name in ["trace.json", "again.json"] {
        let trace = Trace::read(mount.source(name))?;
        assert_eq!((trace.named("plugged").len(), &trace.tracer.warnings[..]), (2, &[][..]));
        assert_eq!(fs::metadata(mount.source(name))?.uid(), USER);
    }
    let mut names: Vec<_> = fs::read_dir(mount.source(""))?.flatten().map(|entry| entry.file_name()).collect();
    names.sort();
    assert_eq!(names, ["again.json", "libplugged.so", "runs", "trace.json", "trace.trec"]);
    Ok(())
}
