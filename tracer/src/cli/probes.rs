//! `tracer probes`

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};

use super::options::{Probes, Targets, target};
use super::{print, print_json, warn};
use crate::libraries::Wanted;
use crate::probe::{Cost, Edge, Group, Site, SiteDescription};
use crate::session::catalog::{self, Catalog};
use crate::session::preflight;
use crate::session::survey::{Survey, Surveyor};
use crate::target::binary::Binary;
use crate::target::family::Family;
use crate::target::files::open_regular;
use crate::units::{one_line, table};

#[derive(clap::Args)]
#[command(group = target())]
pub struct Args {
    /// A library or a program, in place of a process
    #[arg(long, group = "target", value_name = "LIBRARY")]
    file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    probes: Probes,
}

pub fn run(Args { file, json, targets, probes }: Args) -> anyhow::Result<ExitCode> {
    let wanted = Wanted { return_probes: true, many_probes: true, ..probes.wanted() };
    let found: Vec<(Option<u32>, Arc<Group>)> = if let Some(path) = file {
        let groups = open_regular(&path)
            .map_err(anyhow::Error::new)
            .and_then(|file| Ok(catalog::analyse(&Binary::open(&file)?, &path, &wanted)));
        let groups = groups.with_context(|| format!("cannot read {}", path.display()))?;
        let fix = "Name a library of NCCL, UCC, CUDA, Ascend or PyTorch, or give --function.";
        anyhow::ensure!(!groups.is_empty(), "{} has nothing to probe\n  {fix}", path.display());
        groups.into_iter().map(|group| (None, Arc::new(group))).collect()
    } else {
        let family = Family::now();
        let mut surveyor = Surveyor::new(Catalog::new(wanted));
        let processes = targets.selector().resolve(&family)?;
        let surveys = surveyor.all(&processes, || {
            std::thread::sleep(Duration::from_millis(1));
            anyhow::Ok(())
        })?;
        preflight::check_access(&surveys)?;
        let warnings = preflight::check_found(&surveyor.catalog, &surveys, &family)?;
        warnings.into_iter().chain(surveys.iter().flat_map(Survey::warnings)).for_each(warn);
        surveys.iter().flat_map(|it| it.groups().map(|group| (Some(it.process.pid), group.clone()))).collect()
    };
    if json {
        print_json(&json!({"groups": found.iter().map(|(pid, group)| as_json(*pid, group)).collect::<Vec<_>>()}))?;
    } else {
        print(found.iter().map(|(pid, group)| as_text(*pid, group)).collect::<Vec<_>>().join("\n\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn sites(group: &Group) -> impl Iterator<Item = (&SiteDescription, &Site, &'static str, &'static str)> {
    group.description.sites.iter().zip(&group.sites).map(|(description, site)| {
        let (place, trap) = match (description.edge, site.cost) {
            (_, Cost::Return) => ("return", "return probe"),
            (Edge::Exit, cost) => ("exit", if cost == Cost::Emulated { "emulated" } else { "stepped" }),
            (_, cost) => ("entry", if cost == Cost::Emulated { "emulated" } else { "stepped" }),
        };
        (description, site, place, trap)
    })
}

fn as_json(pid: Option<u32>, group: &Group) -> Value {
    let sites = sites(group).map(|(SiteDescription { name, fields, .. }, site, place, trap)| {
        json!({"function": name, "place": place, "address": site.address.0, "offset": site.offset.0, "trap": trap, "fields": fields})
    });
    let missing = group.missing.iter().map(|(name, why)| json!({"function": name, "why": why}));
    let description = &group.description;
    json!({
        "pid": pid, "path": description.path, "build_id": description.build_id, "library": description.library,
        "set": description.set, "derived": description.facts, "sites": sites.collect::<Vec<_>>(),
        "missing": missing.collect::<Vec<_>>(), "warnings": group.warnings,
    })
}

fn as_text(pid: Option<u32>, group: &Group) -> String {
    let (description, owner) = (&group.description, pid.map(|pid| format!(" of process {pid}")).unwrap_or_default());
    let mut lines =
        vec![format!("{}: {} probes in {}{owner}", description.set, group.sites.len(), one_line(&description.path))];
    let facts: Vec<_> = description.facts.iter().map(|(name, value)| format!("{name}={value}")).collect();
    lines.extend((!facts.is_empty()).then(|| format!("  derived: {}", facts.join(" "))));
    let rows = sites(group).map(|(description, site, place, trap)| {
        vec![site.address.to_string(), place.into(), trap.into(), description.name.clone()]
    });
    lines.extend(
        (!group.sites.is_empty()).then(|| table(&["address", "place", "trap", "function"], &rows.collect::<Vec<_>>())),
    );
    lines.extend(group.missing.iter().map(|(name, why)| one_line(&format!("  missing: {name}: {why}"))));
    lines.extend(group.warnings.iter().map(|warning| one_line(&format!("  warning: {warning}"))));
    lines.join("\n")
}
