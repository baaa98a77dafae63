//! msprof's timeline, alone or inside torch_npu's `trace_view.json`.
//!
//! Rows are known only by metadata that may come last, and events come in any order. So a first pass parses the events
//! and sorts them, and a second takes them in order of time, which makes the result independent of their order in the file.

mod clock;
mod convert;
mod device;
mod entries;
pub mod join;
mod launches;
pub mod owner;
mod rows;

use std::path::PathBuf;

use clock::Clock;
use convert::Converter;
use entries::Entries;
use join::{Diagnostics, Tasks};
use launches::Launches;

use super::line_up::Lineup;
use super::{Document, ImportError};
use crate::os::ahead;
use crate::timeline::Builder;

/// The files of one profiled process.
pub struct Profile {
    pub documents: Vec<Document>,
    /// It has its own marks, so its times need no clock reference.
    pub has_marks: bool,
    pub start_info: Option<PathBuf>,
}

pub fn read(
    profile: &Profile,
    builder: &mut Builder,
    tasks: &mut Tasks,
    lineup: &mut Lineup,
    diagnostics: &mut Diagnostics,
) -> Result<(), ImportError> {
    let entries = Entries::parse(&profile.documents, diagnostics.is_on(), &mut builder.meta)?;
    let Entries { by_time, mut rows, texts, launchers, extent, is_cut, .. } = entries;

    let clock = Clock::new(profile, &builder.meta, &launchers, rows.host_pid(), extent);
    clock.report(profile, &mut builder.meta, diagnostics);
    let owner = rows.adopt(clock.owner, &profile.documents[0].source.path, &mut builder.meta);
    builder.meta[owner].is_cut |= is_cut;

    let launches = Launches::default();
    let mut converter = Converter { texts: &texts, clock: &clock, rows, launches, builder, tasks, lineup, diagnostics };
    ahead::try_for_each(entries::each_once(&by_time.finish()?), |(time, entry)| converter.take(*time, entry))?;
    converter.launches.resolve(&clock, owner, builder, tasks, diagnostics)
}
