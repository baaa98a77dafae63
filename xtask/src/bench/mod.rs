//! `cargo xtask bench`: one file a benchmark, and one table for all.
//!
//! A benchmark runs as root, and `tracer_tests::tracer` gives it a release build with the `lab` feature.

mod agent;
mod calls;
mod capture;
mod files;
mod gpu;
mod hosts;
pub mod measure;
mod network;
mod pytorch;
mod samples;
mod table;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use tracer_tests::command::announce;

use crate::root;
use table::Table;

/// Its name, what it measures, and the function that adds its rows.
type Benchmark = (&'static str, &'static str, fn(&mut Table) -> Result<()>);

#[rustfmt::skip]
const BENCHMARKS: &[Benchmark] = &[
    ("nccl", "the time added to an allreduce that launches, beside empty programs and bpftrace", calls::nccl),
    ("ucc", "the same for UCC's allreduce", calls::ucc),
    ("function", "the same for `--function`", calls::function),
    ("queue", "the same for an operator in torch_npu's queue", calls::queue),
    ("pytorch", "a DDP step with the default probes, and `aten` beside torch.profiler", pytorch::run),
    ("samples", "the tracer's CPU beside 8 ranks whose stacks it samples", samples::run),
    ("gpu", "a DDP step of PyTorch's CUDA build with NCCL, on the double", gpu::run),
    ("capture", "starting, stopping, losses, the budget and the path to disk", capture::run),
    ("export", "writing traces of 2 and 20 million spans", files::export),
    ("analyze", "a verdict on a hung job, and on 1,024 ranks", files::analyze),
    ("history", "a verdict on a hung PyTorch job with full Flight Recorders", gpu::history),
    ("network", "sampling NCCL's connections: its cost, and its error", network::run),
    ("import", "reading and merging Kineto traces", files::kineto),
    ("correlate", "linking 1 and 10 million Ascend device tasks", files::correlate),
    ("agent", "the agent on 8 ranks", agent::host),
    ("overhead", "what the agent costs a rank, against its estimate and its budget", agent::overhead),
    ("selection", "the agent among 2,500 processes", hosts::selection),
    ("alert", "from a hang to Prometheus's alert, with two agents", hosts::alert),
    ("hosts", "one verdict from 256 hosts", hosts::many),
    ("fleet", "verdicts from two ClickHouse shards", agent::fleet),
];

#[derive(clap::Args)]
pub struct Options {
    /// The benchmarks to run [default: all]
    #[arg(value_parser = names())]
    names: Vec<String>,
}

fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(BENCHMARKS.iter().map(|(name, about, _)| PossibleValue::new(name).help(about)))
}

/// A missed target is a result and not a failure. A benchmark that cannot run is one, but does not stop the others.
pub fn run(Options { names }: Options) -> Result<()> {
    if !root::is_ready() {
        return root::rerun_with(&["--release", "--package=tracer"]);
    }

    let mut table = Table::default();
    let mut failed = Vec::new();
    for &(name, about, run) in BENCHMARKS {
        if !names.is_empty() && !names.iter().any(|chosen| chosen == name) {
            continue;
        }
        announce(format_args!("Measuring {name}: {about}"));
        table.begin(name);
        if let Err(error) = run(&mut table) {
            announce(format_args!("error: {name}: {error:#}"));
            failed.push(name);
        }
    }
    println!("\n{}\n\n{table}", measure::machine()?);
    ensure!(failed.is_empty(), "these benchmarks did not finish: {}", failed.join(", "));
    Ok(())
}
