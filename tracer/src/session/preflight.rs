//! Everything that can be known to fail, checked before any probe is placed.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::catalog::Catalog;
use super::placer::{MAX_SLOW_SITES, too_many_sites};
use super::survey::Survey;
use crate::libraries::{self, Wanted, function};
use crate::os::task::Task;
use crate::target::environment::Environment;
use crate::target::family::Family;
use crate::target::labels::is_rank;
use crate::target::process::{Process, ProcessError};
use crate::text::one_line;
use crate::timeline::SetDefault;

#[derive(Debug, thiserror::Error)]
pub enum PreflightError {
    #[error(transparent)]
    Process(#[from] ProcessError),
    #[error("{}\n  {}", one_line(what), one_line(fix))]
    Nothing { what: String, fix: String },
    #[error("{}", one_line(.0))]
    TooMany(String),
    #[error(
        "{0} needs the `torch` probes, and no target has them\n  Trace a PyTorch process, or give --duration instead."
    )]
    NeedsSteps(&'static str),
}

pub fn check_access(surveys: &[Survey]) -> Result<(), PreflightError> {
    match surveys.iter().find(|survey| survey.is_denied) {
        Some(survey) => Err(ProcessError::Denied(survey.process.pid).into()),
        None => Ok(()),
    }
}

pub fn check_size(catalog: &Catalog, surveys: &[Survey]) -> Result<(), PreflightError> {
    let mut groups = surveys.iter().flat_map(Survey::groups);
    match groups.find(|group| !catalog.wanted.many_probes && group.sites.len() > MAX_SLOW_SITES) {
        Some(large) => Err(PreflightError::TooMany(too_many_sites(large))),
        None => Ok(()),
    }
}

/// `option` is the one that needs them.
pub fn check_steps(surveys: &[Survey], option: &'static str) -> Result<(), PreflightError> {
    let has_steps = libraries::sets().iter().any(|set| set.marks_steps && has_set(surveys, set.name));
    if has_steps { Ok(()) } else { Err(PreflightError::NeedsSteps(option)) }
}

fn has_set(surveys: &[Survey], set: &str) -> bool {
    surveys.iter().flat_map(Survey::groups).any(|group| group.description.set == set && !group.sites.is_empty())
}

/// Fails if no process has anything to probe, and else gives warnings on what was asked for and is not there.
pub fn check_found(catalog: &Catalog, surveys: &[Survey], family: &Family) -> Result<Vec<String>, PreflightError> {
    let wanted = &catalog.wanted;
    if surveys.iter().flat_map(Survey::groups).all(|group| group.sites.is_empty()) {
        return Err(nothing_found(wanted, surveys, family));
    }
    let mut warnings = Vec::new();
    for set in libraries::sets() {
        if set.default == SetDefault::Off && wanted.sets.contains(set.name) && !has_set(surveys, set.name) {
            warnings.push(format!("no target has anything for the probe set {}", set.name));
        }
    }
    if !wanted.functions.is_empty() && !has_set(surveys, function::SET) {
        warnings.push(no_function(wanted));
    }
    Ok(warnings)
}

fn nothing_found(wanted: &Wanted, surveys: &[Survey], family: &Family) -> PreflightError {
    let pids: Vec<_> = surveys.iter().map(|survey| survey.process.pid).collect();
    let list = pids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let subject = if let [pid] = pids[..] { format!("process {pid} maps") } else { format!("processes {list} map") };
    let mut what = if wanted.sets.is_superset(&Wanted::by_default().sets) {
        format!("{subject} none of {}", libraries::titles())
    } else {
        format!("{subject} nothing of the chosen probe sets")
    };
    if !wanted.functions.is_empty() {
        what += &format!(", and {}", no_function(wanted));
    }
    let mut missing = surveys.iter().flat_map(Survey::groups).flat_map(|group| &group.missing);
    let children = family.descendants(&pids).len();
    let fix = if let Some(why) = surveys.iter().flat_map(Survey::warnings).next() {
        why
    } else if let Some((name, why)) = missing.next() {
        format!("{name} cannot be probed: {why}")
    } else if children > 0 {
        let noun = if children == 1 { "child" } else { "children" };
        format!("It looks like a launcher with {children} {noun}. Try: tracer attach --pid {list} --tree")
    } else {
        "Name a rank's own process. To wait for it to load its libraries, add --tree.".into()
    };
    PreflightError::Nothing { what, fix }
}

/// A warning if the targets have started ranks that are not among them. torchrun maps PyTorch, so it passes for a rank.
pub fn ranks_left_out(surveys: &[Survey], family: &Family) -> Option<String> {
    let pids: Vec<_> = surveys.iter().map(|survey| survey.process.pid).collect();
    let mut own: Vec<_> = surveys.iter().filter_map(|it| Some(it.record.as_ref()?.environment.clone())).collect();
    for variables in &mut own {
        variables.retain(|variable, _| is_rank(variable));
    }
    let below = family.descendants(&pids).into_iter().filter_map(|pid| Process::open(pid).ok());
    let read = |process| Task::spawn("rank", move || Environment::read(&Arc::new(process), is_rank));
    let claims: Vec<_> = below.map(read).collect();
    let claims = claims.into_iter().filter_map(|claim| Some(claim.wait()?.ok()?.now));
    let others: BTreeSet<_> = claims.filter(|claim| !claim.is_empty() && !own.contains(claim)).collect();
    if others.is_empty() {
        return None;
    }
    let ranks = if others.len() == 1 { "rank that is" } else { "ranks that are" };
    Some(format!("the targets have started {} {ranks} not traced; for a launcher, add --tree", others.len()))
}

fn no_function(wanted: &Wanted) -> String {
    format!("no function matches --function {}", wanted.functions.join(" or "))
}
