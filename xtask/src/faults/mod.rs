//! `cargo xtask faults`: plants faults in live jobs, and scores what `tracer` says of each trial.
//!
//! A trial is either drawn from a seed, or one of the fixed rows, which are regression tests.

mod drawn;
mod fixed;
mod row;
mod rows;
mod score;
mod trial;

use anyhow::Result;

use crate::root;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten, next_help_heading = "Fixed rows")]
    fixed: fixed::Options,
    #[command(flatten, next_help_heading = "Drawn trials")]
    drawn: drawn::Options,
}

pub fn run(Options { fixed, drawn }: Options) -> Result<()> {
    if !root::is_ready() {
        return root::rerun_leaving(&["--workspace"], drawn.keep.as_slice());
    }
    if drawn.are_asked_for() { drawn::run(&drawn) } else { fixed::run(&fixed) }
}
