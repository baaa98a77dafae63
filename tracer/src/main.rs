//! Attach to a running training job, trace it, and name the rank at fault.

mod agent;
mod analysis;
mod capture;
mod cli;
mod export;
mod fleet;
mod import;
#[cfg(feature = "lab")]
mod lab;
mod libraries;
mod os;
mod plugins;
mod probe;
mod recording;
mod remote;
mod replay;
mod report;
mod session;
mod snapshot;
mod target;
mod text;
mod timeline;
mod validate;

fn main() -> std::process::ExitCode {
    cli::main()
}

/// Settings that make a property test quick, and the same on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x7ace);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
