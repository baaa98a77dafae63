//! `cargo xtask faults`: plants each fault in a live job, and scores what `tracer` says of it.

mod rows;
mod score;
mod trial;

use anyhow::{Result, ensure};
use tracer_tests::command::announce;

use crate::root;
use rows::Row;
use score::Score;

#[derive(clap::Args)]
pub struct Options {
    /// Skip the rows in which every line is open, as `.ci/run` does
    #[arg(long)]
    skip_open: bool,
    /// Run only the rows whose names start with one of these, such as `28` or `healthy`
    names: Vec<String>,
}

#[derive(Default)]
struct Totals {
    right: usize,
    silent: usize,
    wrong: usize,
    /// The lines that should be right and are not, and the rows that could not be run.
    broken: Vec<String>,
}

pub fn run(Options { skip_open, names }: Options) -> Result<()> {
    if !root::is_ready() {
        return root::rerun_with(&["--workspace"]);
    }
    let mut rows = rows::all();
    rows.retain(|row| names.is_empty() || names.iter().any(|name| row.name.starts_with(name)));
    ensure!(!rows.is_empty(), "no row's name starts with {}", names.join(" or "));
    rows.retain(|row| !skip_open || !row.is_wholly_open());

    let mut totals = Totals::default();
    for row in &rows {
        announce(format_args!("Planting {}", row.name));
        if let Err(error) = score_row(row, &mut totals) {
            announce(format_args!("error: {}: {error:#}", row.name));
            totals.broken.push(format!("{}, which could not be run", row.name));
        }
    }
    println!("\n{} right, {} silent, {} wrong", totals.right, totals.silent, totals.wrong);
    ensure!(
        totals.broken.is_empty(),
        "these are not listed as open, and are not right:\n  {}",
        totals.broken.join("\n  ")
    );
    Ok(())
}

fn score_row(row: &Row, totals: &mut Totals) -> Result<()> {
    let trial = trial::play(row)?;
    for check in &row.checks {
        for (moment, report) in &trial.reports {
            let score = (check.score)(report, &trial.truth, *moment);
            let is_open = check.open.contains(moment);
            let line = format!("{}: {}, {}", row.name, check.name, moment.name());
            let (word, why, total) = match &score {
                Score::Right => ("right", "", &mut totals.right),
                Score::Silent(why) => ("silent", why.as_str(), &mut totals.silent),
                Score::Wrong(why) => ("WRONG", why.as_str(), &mut totals.wrong),
            };
            *total += 1;
            println!("{}", format!("{word:6} {:4} {line:78} {why}", if is_open { "open" } else { "" }).trim_end());
            if score != Score::Right && !is_open {
                totals.broken.push(line);
            }
        }
    }
    Ok(())
}
