//! Runs the fixed rows. A row is one trial, however many reports it has, and is as good as the worst of them.

use std::time::Instant;

use anyhow::{Result, ensure};
use tracer_tests::clickhouse::ClickHouse;
use tracer_tests::command::announce;

use super::row::Row;
use super::rows;
use super::score::{Score, Totals};
use super::trial::{self, Moment, Truth};

#[derive(clap::Args)]
#[group(id = "fixed", conflicts_with = "drawn")]
pub struct Options {
    /// Run only the rows that `.ci/run` has time for
    #[arg(long)]
    quick: bool,
    /// Run only the rows whose names start with one of these, such as `hang` or `healthy`
    #[arg(value_name = "ROW")]
    names: Vec<String>,
}

pub fn run(Options { quick, names }: &Options) -> Result<()> {
    let mut rows = rows::all();
    rows.retain(|row| names.is_empty() || names.iter().any(|name| row.name.starts_with(name)));
    ensure!(!rows.is_empty(), "no row's name starts with {}", names.join(" or "));
    rows.retain(|row| !quick || row.is_quick);

    let server = ClickHouse::two_shards()?;
    let mut totals = Totals::default();
    let mut failed = Vec::new();
    for row in &rows {
        let began = Instant::now();
        match score_reports(row, &server) {
            Ok(scores) => {
                let worst = Score::worst(&scores);
                println!("{:6} {} ({} s)", worst.word(), row.name, began.elapsed().as_secs());
                for why in scores.iter().filter_map(Score::why) {
                    println!("         {why}");
                }
                totals.add(worst);
                if *worst != Score::Right {
                    failed.push(row.name.clone());
                }
            }
            Err(error) => {
                announce(format_args!("error: {}: {error:#}", row.name));
                failed.push(format!("{}, which could not be run", row.name));
            }
        }
    }
    println!("\n{totals}");
    ensure!(failed.is_empty(), "these are not right:\n  {}", failed.join("\n  "));
    Ok(())
}

/// A score for each check of each report. One that is not right says which they are.
fn score_reports(row: &Row, server: &ClickHouse) -> Result<Vec<Score>> {
    let trial = trial::play(row, server)?;
    let mut scores = Vec::new();
    for check in &row.checks {
        for verdict in trial.verdicts.iter().filter(|verdict| check.moments.contains(&verdict.moment)) {
            // A dump names no process.
            let truth = if verdict.moment == Moment::Dumps { &Truth::default() } else { &trial.truth };
            let source = if verdict.is_from_fleet { "ClickHouse" } else { "files" };
            let label = format!("{}, {}, {source}", check.name, verdict.moment.name());
            scores.push(match (check.score)(&verdict.report, truth, verdict.moment) {
                Score::Right => Score::Right,
                Score::Silent(why) => Score::Silent(format!("{label}: {why}")),
                Score::Wrong(why) => Score::Wrong(format!("{label}: {why}")),
            });
        }
    }
    ensure!(!scores.is_empty(), "no check applies to any of its reports");
    Ok(scores)
}
