//! `cargo xtask bench`: one file a benchmark, and one table for all.
//!
//! A benchmark runs as root, and `tracer_tests::tracer` gives it a release build with the `lab` feature.

mod measure;
mod table;

use std::env;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use tracer_tests::command::announce;
use tracer_tests::tracer::build;

use crate::root::{self, Root};
use table::Table;

/// Its name, what it measures, and the function that adds its rows.
type Benchmark = (&'static str, &'static str, fn(&mut Table) -> Result<()>);

#[rustfmt::skip]
const BENCHMARKS: &[Benchmark] = &[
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
        let tracer = match env::var_os("TRACER_BIN") {
            Some(path) => path.into(),
            None => build(&["--release", "--package=tracer"])?,
        };
        return Root::new(&tracer)?.rerun(&[]);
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
