//! What a report on some processes would list as unread, with no probe placed.

use std::time::Duration;

use super::destination::Destination;
use super::{listing, snapshot};
use crate::import::{self, Inputs};
use crate::libraries::Wanted;
use crate::report::{Invocation, Report};
use crate::target::selection::Selector;

/// It joins what the looks lack to what the default probes would.
pub fn report(selector: Selector) -> anyhow::Result<Report> {
    let (_, surveys) = listing::survey(&selector, Wanted::by_default())?;
    let scratch = tempfile::tempdir()?;
    let path = scratch.path().join("looks.trec");
    snapshot::take(selector, None, Duration::ZERO, false, &Destination::new(&path)?)?;
    let mut timeline = Inputs::find(&[path])?.load(&import::Options::default())?;
    for survey in &surveys {
        let pid = i64::from(survey.process.pid);
        let Some(process) = timeline.meta.processes.iter_mut().find(|process| process.pid == pid) else { continue };
        for group in survey.groups() {
            process.add_unread(&group.description.unread);
        }
    }
    Ok(Report::of(&timeline, None, &Invocation::default())?)
}
