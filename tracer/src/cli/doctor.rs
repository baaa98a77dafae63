//! `tracer doctor`

use std::process::ExitCode;

use super::{print, print_json};
use crate::capture::health::{self, State};
use crate::text::table;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Args { json }: Args) -> anyhow::Result<ExitCode> {
    let checks = health::checks();
    let failure = checks.iter().find(|check| check.state == State::Failed);
    if json {
        print_json(&serde_json::json!({"can_trace": failure.is_none(), "checks": checks}))?;
    } else {
        let state = |state| ["ok", "limited", "FAILED"][state as usize].to_owned();
        let rows: Vec<_> = checks.iter().map(|it| vec![it.name.into(), state(it.state), it.detail.clone()]).collect();
        let verdict = if failure.is_none() { "\nThis host can trace." } else { "" };
        print(table(&["check", "state", "detail"], &rows) + verdict)?;
    }
    failure.map_or(Ok(ExitCode::SUCCESS), |check| {
        anyhow::bail!("this host cannot trace\n  {}: {}", check.name, check.detail)
    })
}
