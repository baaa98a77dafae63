//! `tracer doctor`

use std::process::ExitCode;

use super::options::{Targets, target};
use super::{print, print_json};
use crate::capture::health::{self, State};
use crate::report::text::{self, Detail};
use crate::session::unread;
use crate::text::table;

#[derive(clap::Args)]
#[command(group = target())]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    targets: Targets,
}

pub fn run(Args { json, targets }: Args) -> anyhow::Result<ExitCode> {
    let checks = health::checks();
    let failure = checks.iter().find(|check| check.state == State::Failed);
    let report = targets.selector()?.map(unread::report).transpose()?;
    if json {
        let mut document = serde_json::json!({"can_trace": failure.is_none(), "checks": checks});
        if let Some(report) = &report {
            document["unread"] = serde_json::to_value(&report.unread)?;
        }
        print_json(&document)?;
    } else {
        let state = |state| ["ok", "limited", "FAILED"][state as usize].to_owned();
        let rows: Vec<_> = checks.iter().map(|it| vec![it.name.into(), state(it.state), it.detail.clone()]).collect();
        let mut lines = vec![table(&["check", "state", "detail"], &rows)];
        if failure.is_none() {
            lines.push("This host can trace.".into());
        }
        match &report {
            Some(report) if report.unread.is_empty() => lines.push("Nothing in the job's libraries is unread.".into()),
            Some(report) => lines.extend(text::unread(report, Detail::Verbose)),
            None => {}
        }
        print(lines.join("\n"))?;
    }
    failure.map_or(Ok(ExitCode::SUCCESS), |check| {
        anyhow::bail!("this host cannot trace\n  {}: {}", check.name, check.detail)
    })
}
