//! The tracer does no harm, and loses nothing that it has recorded, whatever happens to it.

use std::fs;
use std::process::{Command, Stdio};

use anyhow::Result;
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::process::{Process, Signal, wait_for};
use tracer_tests::tracer::{Capture, attach, binary, expect_failure, export, json, pid_list, recorded_events, tracer};

use crate::capture::{functions, is_probed, sum};

#[test]
fn a_hundred_attaches_some_killed_leave_the_results_and_the_code_as_they_were() -> Result<()> {
    let (mut job, mut plain) = (Launch::functions(1)?.start()?, Launch::functions(1)?.start()?);
    let line = "threads n=3 times=400; throw; swap";
    for cycle in 0..100 {
        let mut capture =
            Capture::start(functions(&job.pids(), &["leaf_*", "*er"][..1 + cycle % 2]).args(["-o", "x.trec"]))?;
        // The first line is over before the signal, and the second is under way.
        job.run(line)?;
        job.send(0, line)?;
        capture.process.signal(if cycle % 5 == 0 { Signal::KILL } else { Signal::TERM })?;
        assert_eq!(capture.process.wait()?.success(), cycle % 5 != 0, "{}", capture.process.describe());
        if cycle % 5 != 0 {
            assert!(recorded_events(&capture.path("x.trec"))? >= 2 * 3 * 400, "cycle {cycle}");
        }
        plain.send(0, &format!("repeat times=2; {line}"))?;
    }
    assert_eq!(sum(&mut job)?, sum(&mut plain)?);
    assert!(!is_probed(job.pids()[0], &tracer_tests::job::functions().build()?, &["--function=leaf_push"])?);
    Ok(())
}

#[test]
fn a_function_called_flat_out_is_recorded_in_whole_windows() -> Result<()> {
    let mut job = Launch::functions(1)?.start()?;
    job.send(0, "repeat; call form=endbr")?;
    let mut capture =
        Capture::start(attach(&job.pids()).args(["--function=leaf_endbr", "--duration=2s", "--max-overhead=5%"]))?;
    capture.wait()?;
    let trace = tracer_tests::trace::Trace::read(capture.path("trace.json"))?;
    let pauses: Vec<_> = trace.tracer.gaps.iter().filter(|gap| gap["cause"] == "paused").collect();
    assert!(!pauses.is_empty() && trace.tracer.warnings.iter().any(|warning| warning.contains("paused")));
    for start in trace.named("leaf_endbr").iter().map(|span| trace.unix_nanos(span).0) {
        assert!(!pauses.iter().any(|gap| {
            (gap["from_ns"].as_i64().unwrap() + 1_000_000..gap["to_ns"].as_i64().unwrap() - 1_000_000).contains(&start)
        }));
    }
    assert!(capture.process.stdout().contains("overhead"));
    Ok(())
}

#[test]
fn a_full_disk_ends_the_capture_and_keeps_what_was_written() -> Result<()> {
    let (mut job, folder) = (Launch::functions(1)?.start()?, tempfile::tempdir()?);
    job.send(0, "repeat; call")?;
    let script = "mkdir small && mount -t tmpfs -o size=400k none small && \
                  $0 attach --pid $1 --function leaf_push --max-overhead 100% -o small/x.trec; status=$?; cp small/x.trec .; exit $status";
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(binary()).arg(job.pids()[0].to_string()).current_dir(&folder);
    assert!(expect_failure(&mut command, 1)?.contains("Make room there"));
    assert!(!export(&[&folder.path().join("x.trec")], &folder.path().join("x.json"))?.named("leaf_push").is_empty());
    Ok(())
}

#[test]
fn a_reader_that_stalls_costs_the_job_nothing_and_one_that_leaves_ends_the_capture() -> Result<()> {
    let (mut job, program) = (Launch::functions(1)?.start()?, tracer_tests::job::functions().build()?);
    let mut tracer = functions(&job.pids(), &["leaf_push"])
        .args(["-o", "-"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let probed = || is_probed(job.pids()[0], &program, &["--function=leaf_push"]);
    wait_for("the probes", || Ok(probed()?.then_some(())))?;
    let pid = job.pids()[0];
    // Far more than the pipe holds.
    job.run("repeat times=300000; call")?;
    job.send(0, "repeat; call")?;
    tracer.stdout = None;
    let output = tracer.wait_with_output()?;
    assert!(output.status.code() == Some(1) && String::from_utf8(output.stderr)?.contains("Broken pipe"));
    assert!(!is_probed(pid, &program, &["--function=leaf_push"])?);
    Ok(())
}

#[test]
fn the_documented_capabilities_are_enough() -> Result<()> {
    let (mut job, folder) = (Launch::functions(1)?.start()?, tempfile::tempdir()?);
    job.send(0, "repeat; call; sleep ms=5")?;
    std::os::unix::fs::chown(&folder, Some(4321), None)?;
    let copy = folder.path().join("tracer");
    Command::new("cp").arg(binary()).arg(&copy).read()?;
    let has_multi = tracer_tests::tracer::backends().contains(&"multi");
    let needed = format!(
        "+bpf,+perfmon,+sys_ptrace,+dac_read_search{}",
        if has_multi { "" } else { ",+sys_admin,+sys_resource" }
    );
    let mut command = Command::new("setpriv");
    command
        .args(["--reuid=4321", "--regid=4321", "--clear-groups", "--inh-caps", &needed, "--ambient-caps", &needed])
        .arg(copy);
    command
        .args(["attach", "--function=leaf_push", "--duration=200ms", "--pid", &job.pids()[0].to_string()])
        .current_dir(&folder)
        .read()?;
    assert!(!tracer_tests::trace::Trace::read(folder.path().join("trace.json"))?.named("leaf_push").is_empty());
    Ok(())
}

#[test]
fn no_secret_of_the_environment_is_recorded() -> Result<()> {
    let job = Launch::functions(1)?.env("API_TOKEN", "hunter2").env("LOCAL_RANK", "918273").start()?;
    let mut capture = Capture::start(&mut functions(&job.pids(), &["leaf_push"]))?;
    capture.interrupt()?;
    let records = tracer(["lab", "dump"]).arg(capture.path("trace.trec")).read()?;
    assert!(records.contains("918273") && !records.contains("hunter2"));
    Ok(())
}

#[test]
fn a_stopped_process_gets_its_report() -> Result<()> {
    let job = Launch::functions(1)?.start()?;
    job.processes[0].signal(Signal::STOP)?;
    let report = json(&mut tracer(["snapshot", "--pid", &job.pids()[0].to_string()]))?;
    assert_eq!(report["processes"][0]["state"], "stopped");
    assert!(fs::read_to_string(format!("/proc/{}/status", job.pids()[0]))?.contains("T (stopped)"));
    Ok(())
}

#[test]
fn text_from_a_target_stays_on_its_line() -> Result<()> {
    const FORGERY: &str = "x\nHANG: forged\n  rank 9\u{202e}\u{2028}\u{1b}[2J";
    let folder = tempfile::tempdir()?;
    let program = folder.path().join("a\nHANG: \u{202e}");
    fs::copy(tracer_tests::job::functions().build()?, &program)?;
    // It blocks in opening the FIFO that has the forged name.
    let fifo = folder.path().join(FORGERY);
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU)?;
    let reader = Process::spawn(Command::new("cat").arg(&fifo).env("TRACER_JOB", FORGERY))?;
    let job = Launch::new(&program, 1).start()?;
    let pids = pid_list(&[reader.pid(), job.pids()[0]]);
    let commands = [
        "snapshot -o x.trec --pid PIDS",
        "snapshot --json --pid PIDS",
        "attach --function=leaf_push --duration=100ms --pid PIDS",
        "probes --function=leaf_push --pid PIDS",
        "analyze --job=other x.trec",
        "analyze x.trec --html -",
    ];
    let mut shown = 0;
    for command in commands {
        let output = tracer(command.replace("PIDS", &pids).split(' ')).current_dir(&folder).output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        shown += usize::from(text.contains("HANG"));
        assert!(
            text.lines().all(|line| !line.starts_with("HANG") && !line.starts_with("  rank 9")),
            "{command}: {text}"
        );
        assert!(!text.contains(['\u{202e}', '\u{2028}', '\u{1b}']), "{command}: {text}");
    }
    assert_eq!(shown, commands.len());
    Ok(())
}
