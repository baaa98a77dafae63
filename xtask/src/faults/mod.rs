//! `cargo xtask faults`: plants each fault in a live job, and scores what `tracer` says of it.

mod row;
mod rows;
mod score;
mod trial;

use std::time::Instant;

use anyhow::{Result, ensure};
use tracer_tests::clickhouse::ClickHouse;
use tracer_tests::command::announce;

use crate::root;
use row::Row;
use score::Score;
use trial::{Moment, Truth};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the rows that `.ci/run` has time for
    #[arg(long)]
    quick: bool,
    /// Run only the rows whose names start with one of these, such as `28` or `healthy`
    names: Vec<String>,
}

#[derive(Default)]
struct Totals {
    right: usize,
    silent: usize,
    wrong: usize,
    /// The lines that are not right, and the rows that could not be run.
    broken: Vec<String>,
}

pub fn run(Options { quick, names }: Options) -> Result<()> {
    if !root::is_ready() {
        return root::rerun_with(&["--workspace"]);
    }
    let mut rows = rows::all();
    rows.retain(|row| names.is_empty() || names.iter().any(|name| row.name.starts_with(name)));
    ensure!(!rows.is_empty(), "no row's name starts with {}", names.join(" or "));
    rows.retain(|row| !quick || row.is_quick);

    let server = ClickHouse::two_shards()?;
    let mut totals = Totals::default();
    for row in &rows {
        announce(format_args!("Planting {}", row.name));
        let began = Instant::now();
        if let Err(error) = score_row(row, &server, &mut totals) {
            announce(format_args!("error: {}: {error:#}", row.name));
            totals.broken.push(format!("{}, which could not be run", row.name));
        }
        announce(format_args!("It took {} s", began.elapsed().as_secs()));
    }
    println!("\n{} right, {} silent, {} wrong", totals.right, totals.silent, totals.wrong);
    ensure!(totals.broken.is_empty(), "these are not right:\n  {}", totals.broken.join("\n  "));
    Ok(())
}

fn score_row(row: &Row, server: &ClickHouse, totals: &mut Totals) -> Result<()> {
    let trial = trial::play(row, server)?;
    for check in &row.checks {
        for verdict in trial.verdicts.iter().filter(|verdict| check.moments.contains(&verdict.moment)) {
            // A dump names no process.
            let truth = if verdict.moment == Moment::Dumps { &Truth::default() } else { &trial.truth };
            let score = (check.score)(&verdict.report, truth, verdict.moment);
            let source = if verdict.is_from_fleet { "ClickHouse" } else { "files" };
            let line = format!("{}: {}, {}, {source}", row.name, check.name, verdict.moment.name());
            let (word, why, total) = match &score {
                Score::Right => ("right", "", &mut totals.right),
                Score::Silent(why) => ("silent", why.as_str(), &mut totals.silent),
                Score::Wrong(why) => ("WRONG", why.as_str(), &mut totals.wrong),
            };
            *total += 1;
            println!("{}", format!("{word:6} {line:90} {why}").trim_end());
            if score != Score::Right {
                totals.broken.push(line);
            }
        }
    }
    Ok(())
}
