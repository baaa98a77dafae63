//! `tracer validate`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use super::console::Console;
use super::print;
use crate::text::units;
use crate::validate::{self, Options, Verdict};

#[derive(clap::Args)]
pub struct Args {
    /// A running torch_npu process
    #[arg(short, long)]
    pid: u32,
    /// Each run gets a new folder in this one, with its traces and diagnostics
    #[arg(long, value_name = "DIR")]
    output_dir: PathBuf,
    /// Where msprof exports the device's timeline for this process
    #[arg(long, value_name = "DIR")]
    msprof_dir: Option<PathBuf>,
    /// The length of each of the two captures
    #[arg(short, long, default_value = "2s", value_parser = units::duration)]
    duration: Duration,
    /// How long to wait, after each, for an export that covers it
    #[arg(long, default_value = "5s", value_parser = units::duration)]
    wait: Duration,
    /// Trace only these ATen operators, such as mm,conv*
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    operators: Vec<String>,
}

pub fn run(Args { pid, output_dir, msprof_dir, duration, wait, operators }: Args) -> anyhow::Result<ExitCode> {
    let options = Options { pid, output: output_dir, msprof: msprof_dir, duration, operators, patience: wait };
    let mut console = Console::new(false);
    let (verdict, folder) = validate::run(&options, |news| console.show(news))?;
    let line = match &verdict {
        Verdict::Pass => "PASS: both captures link operators to device tasks".into(),
        Verdict::Fail(why) => format!("FAIL: {why}"),
        Verdict::NotRun(why) => {
            format!("The host's half holds: operator → enqueue → dequeue.\nNOT RUN: launch → device task, since {why}")
        }
    };
    print(format_args!("{line}\nThe artifacts are in {}", folder.display()))?;
    Ok(if matches!(verdict, Verdict::Pass) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
