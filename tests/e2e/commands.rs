//! The command line: `run`, the outputs, and what fails before any probe is placed.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use anyhow::Result;
use tracer_tests::assets::Compile;
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Launch, plugged};
use tracer_tests::process::{Process, wait_for};
use tracer_tests::repository;
use tracer_tests::trace::Trace;
use tracer_tests::tracer::{Capture, attach, backends, binary, expect_failure, export, json, tracer};

use crate::capture::functions;

const SHORT_PROGRAM: &str = r#"
#include <stdio.h>
#include <unistd.h>
long plugged(long);
int main(void) {
    for (int i = 0; i < 50; i++) plugged(i), usleep(500);
    printf("%c %d\n", getchar(), getuid());
    return 7;
}"#;

#[test]
fn run_sees_every_call_of_a_short_program_and_leaves_it_its_own_streams_user_and_status() -> Result<()> {
    for backend in backends() {
        let folder = tempfile::tempdir()?;
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755))?;
        let library = plugged().arg("-Wl,-soname,libplugged.so").build()?;
        let program =
            Compile::new("short").text("short.c", SHORT_PROGRAM).arg(&library).arg("-Wl,-rpath,$ORIGIN").build()?;
        fs::copy(library, folder.path().join("libplugged.so"))?;
        fs::copy(program, folder.path().join("short"))?;
        let mut command = tracer(["run", "--", "./short"]);
        let mut run = Process::spawn(command.current_dir(&folder).envs([
            ("SUDO_UID", "4321"),
            ("SUDO_GID", "4321"),
            ("TRACER_ATTACH", backend),
        ]))?;
        run.say("x")?;
        assert_eq!((run.wait()?.code(), &*run.stdout()), (Some(7), "x 4321\n"), "{}", run.describe());
        let trace = Trace::read(folder.path().join("trace.json"))?;
        assert_eq!((trace.named("aclrtSetDevice").len(), trace.tracer.gaps.len()), (50, 0));
        for name in ["trace.json", "trace.trec"] {
            let file = fs::metadata(folder.path().join(name))?;
            assert_eq!((file.uid(), file.mode() & 0o777), (4321, 0o600));
        }
    }
    Ok(())
}

#[test]
fn run_probes_a_program_that_the_held_process_has_not_mapped_yet_and_follows_an_exec() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut command = tracer(["run", "--function=leaf_*", "--max-overhead=100%", "--"]);
    let mut run = Process::spawn(command.arg(tracer_tests::job::functions().build()?).current_dir(&folder))?;
    run.say("call form=sub; exec\ncall form=endbr")?;
    assert!(run.wait()?.success(), "{}", run.describe());
    let trace = Trace::read(folder.path().join("trace.json"))?;
    assert_eq!((trace.named("leaf_sub").len(), trace.named("leaf_endbr").len()), (1, 1));
    Ok(())
}

#[test]
fn what_cannot_work_fails_at_once_with_cause_and_fix() -> Result<()> {
    let (mut job, folder) = (Launch::functions(1)?.start()?, tempfile::tempdir()?);
    let pid = job.pids()[0];
    job.send(0, "fork; thread; sleep ms=100000")?;
    let tids = || {
        Ok(fs::read_dir(format!("/proc/{pid}/task"))?
            .flatten()
            .map(|entry| entry.file_name().into_string().unwrap().parse().unwrap())
            .find(|&tid: &u32| tid != pid))
    };
    let tid = wait_for("the thread", tids)?;
    let mut powerless = Command::new("setpriv");
    powerless.arg("--bounding-set=-bpf,-perfmon,-sys_admin").arg(binary()).args(["attach", "--pid", &pid.to_string()]);
    let with = |options: &[&str]| {
        let mut command = functions(&[pid], &["leaf_push"]);
        command.args(options);
        command
    };
    let cases = [
        (attach(&[4_000_000]), 1, "there is no process 4000000".to_owned()),
        (attach(&[tid]), 1, format!("Try: --pid {pid}")),
        (attach(&[pid]), 1, format!("launcher with 1 child. Try: tracer attach --pid {pid} --tree")),
        (functions(&[pid], &["no_such_*"]), 1, "no function matches --function no_such_*".into()),
        (powerless, 1, "Run with sudo, or grant CAP_BPF".into()),
        (with(&["-o", "/proc/x/trace.json"]), 1, "cannot write /proc/x/trace.json".into()),
        (with(&["-o", "trace.txt"]), 1, "End it in .json".into()),
        (with(&["--steps=2"]), 1, "--steps needs the `torch` probes".into()),
        (with(&["--probes=ncl"]), 2, "the sets are nccl".into()),
        (with(&["--duration=soon"]), 2, "such as 10s".into()),
        (tracer(["run", "--", "no-such-program"]), 1, "there is no such program".into()),
        (tracer(["attach", "--cgroup=/no/such"]), 1, "no process is in the cgroup".into()),
    ];
    for (mut command, code, expected) in cases {
        let stderr = expect_failure(command.current_dir(&folder), code)?;
        assert!(stderr.contains(&expected) && !stderr.contains("Tracing"), "{command:?} said {stderr}");
        assert_eq!(fs::read_dir(&folder)?.count(), 0, "{command:?} left a file");
    }
    Ok(())
}

#[test]
fn a_recording_can_go_to_a_folder_or_to_stdout_and_joined_streams_are_one_input() -> Result<()> {
    let (mut job, folder) = (Launch::functions(2)?.env("SLURM_JOB_ID", "4242424242").start()?, tempfile::tempdir()?);
    job.send_all("repeat; call; sleep ms=5")?;
    let mut joined = Vec::new();
    for pid in job.pids() {
        let mut capture = Capture::start(functions(&[pid], &["leaf_push"]).args(["--duration=200ms", "-o", "-"]))?;
        capture.wait()?;
        joined.extend(capture.process.stdout_bytes());
    }
    fs::write(folder.path().join("joined"), joined)?;
    let before = std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH)?.as_secs() + 2;
    let mut by_job = tracer(["attach", "--job=4242424242", "--function=leaf_push", "--duration=200ms", "-o", "new/"]);
    by_job.arg(format!("--start-at={before}")).current_dir(&folder).read()?;
    for (input, earliest) in [("joined", 0), ("new", before as i64 * 1_000_000_000)] {
        let trace = export(&[&folder.path().join(input)], &folder.path().join("out.json"))?;
        assert!(job.pids().iter().all(|&pid| trace.named("leaf_push").iter().any(|span| span.pid == pid)));
        assert!(trace.unix_nanos(trace.named("leaf_push")[0]).0 >= earliest && trace.tracer.warnings.is_empty());
    }
    Ok(())
}

#[test]
fn a_planted_link_is_not_followed() -> Result<()> {
    let (job, folder) = (Launch::functions(1)?.start()?, tempfile::tempdir()?);
    let victim = folder.path().join("victim");
    fs::write(&victim, "precious")?;
    for name in ["trace.json", "trace.trec"] {
        symlink(&victim, folder.path().join(name))?;
        std::os::unix::fs::lchown(folder.path().join(name), Some(4321), None)?;
    }
    functions(&job.pids(), &["leaf_push"]).arg("--duration=10ms").current_dir(&folder).output()?;
    assert_eq!(fs::read_to_string(victim)?, "precious");
    Ok(())
}

#[test]
fn doctor_says_what_is_missing() -> Result<()> {
    assert_eq!(json(&mut tracer(["doctor"]))?["can_trace"], true);
    let stderr = expect_failure(
        Command::new("setpriv").arg("--bounding-set=-perfmon,-sys_admin").arg(binary()).arg("doctor"),
        1,
    )?;
    assert!(stderr.contains("CAP_PERFMON"), "{stderr}");
    Ok(())
}

#[test]
fn a_recording_of_format_1_still_opens_whole() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trace = export(&[&repository().join("tests/recordings/v1.trec")], &folder.path().join("out.json"))?;
    // Two ranks of NCCL that each ran `allreduce count=100; allgather count=7 dtype=Half; sync` three times.
    assert_eq!((trace.tracer.warnings.len(), trace.named("cudaStreamSynchronize").len()), (0, 6));
    let gathers = trace.named("ncclAllGather");
    assert_eq!(gathers.iter().map(|span| span.arg("Seq").as_u64().unwrap()).sum::<u64>(), 2 * (1 + 2));
    assert!(gathers.iter().all(|span| span.arg("Out msg nelems") == 14 && span.arg("dtype") == "Half"));
    Ok(())
}

#[test]
fn the_largest_count_that_a_communicator_can_hold_is_analysed() -> Result<()> {
    // The recording of format 1, as the fuzzer changed it.
    let report = tracer(["analyze", "--json"]).arg(repository().join("tests/recordings/largest-count.trec")).read()?;
    assert!(report.contains("allreduce"), "{report}");
    Ok(())
}
