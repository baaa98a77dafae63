//! The bundle of `cargo xtask hardware`, unpacked and run as a user would.

use std::fs;
use std::process::{Command, Output};

use anyhow::Result;
use tempfile::TempDir;
use tracer_tests::assets::pytorch;
use tracer_tests::command::CommandExt;
use tracer_tests::hardware::{NAME, pack};
use tracer_tests::job::on_cuda_double;
use tracer_tests::network::Network;
use tracer_tests::tracer::binary;

fn run_bundle(configure: impl FnOnce(&mut Command, &TempDir) -> Result<()>) -> Result<(TempDir, Output)> {
    let folder = tracer_tests::scratch("hardware")?;
    Command::new("tar").arg("-xzf").arg(pack(binary(), folder.path())?).current_dir(&folder).read()?;
    let mut check = Command::new(pytorch()?.join("bin/python"));
    check.arg(format!("{NAME}/check.py")).current_dir(&folder);
    configure(&mut check, &folder)?;
    let output = Network::new()?.enter(&mut check).output()?;
    Ok((folder, output))
}

#[test]
fn with_no_gpu_every_line_is_not_run() -> Result<()> {
    let (_folder, output) = run_bundle(|check, _| {
        check.env("CUDA_VISIBLE_DEVICES", "");
        Ok(())
    })?;
    let printed = String::from_utf8(output.stdout)?;
    let lines: Vec<_> = printed.lines().collect();
    let (totals, checks) = lines.split_last().unwrap();
    assert!(checks.len() > 10 && checks.iter().all(|line| line.starts_with("NOT RUN ")), "{printed}");
    assert!(totals.starts_with("0 PASS, 0 FAIL"), "{printed}");
    assert_eq!(output.status.code(), Some(1));
    Ok(())
}

#[test]
fn with_two_ranks_on_one_device_of_the_double_every_line_passes() -> Result<()> {
    let (folder, output) = run_bundle(|check, folder| {
        check.envs(on_cuda_double()?).env("CUDA_DOUBLE_FABRIC", folder.path().join("fabric"));
        // The two ranks then talk over sockets, whose steps the double can finish only in this protocol.
        check.env("CUDA_VISIBLE_DEVICES", "0").env("NCCL_PROTO", "Simple").env("CUDA_DOUBLE_PUMP", "1");
        Ok(())
    })?;
    let printed = String::from_utf8(output.stdout)? + &String::from_utf8(output.stderr)?;
    println!("{printed}");
    // A line that fails for want of calls has its cause among the tracer's warnings.
    for entry in fs::read_dir(folder.path().join("tracer-results"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "txt") && !path.ends_with("results.txt") {
            println!("{}:\n{}", path.display(), fs::read_to_string(&path)?);
        }
    }
    assert!(printed.starts_with("GPUs: 1 of CUDA double"));
    // Times are for the benchmarks to judge.
    let is_timed = |line: &&str| line.contains("the default probes add");
    let marks = ["PASS", "FAIL", "NOT RUN"];
    let checks: Vec<_> = printed.lines().filter(|line| marks.iter().any(|mark| line.starts_with(mark))).collect();
    assert!(checks.len() > 10 && checks.iter().filter(|line| !is_timed(line)).all(|line| line.starts_with("PASS")));
    assert!(checks.iter().copied().find(is_timed).unwrap().contains("% of a step of"));
    assert!(folder.path().join("tracer-results/ddp-stuck-item.trec").exists());
    Ok(())
}
