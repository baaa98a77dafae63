//! What a capture would probe, and what it would miss, with no probe placed.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::{Value, json};

use super::catalog::{self, Catalog};
use super::preflight;
use super::survey::{Survey, Surveyor};
use crate::libraries::Wanted;
use crate::probe::{Cost, Edge, Group, Site, SiteDescription};
use crate::target::binary::Binary;
use crate::target::family::Family;
use crate::target::files::open_regular;
use crate::target::selection::Selector;
use crate::text::{one_line, table};

pub struct Listing {
    groups: Vec<Listed>,
    pub warnings: Vec<String>,
}

struct Listed {
    pid: Option<u32>,
    group: Arc<Group>,
}

/// As on a kernel that has no limits.
fn unlimited(wanted: Wanted) -> Wanted {
    Wanted { return_probes: true, many_probes: true, ..wanted }
}

pub(super) fn survey(selector: &Selector, wanted: Wanted) -> anyhow::Result<(Arc<Catalog>, Vec<Survey>)> {
    let mut surveyor = Surveyor::new(Catalog::new(unlimited(wanted)));
    let surveys = surveyor.all(&selector.resolve(&Family::now())?, || {
        std::thread::sleep(Duration::from_millis(1));
        anyhow::Ok(())
    })?;
    preflight::check_access(&surveys)?;
    Ok((surveyor.catalog.clone(), surveys))
}

impl Listing {
    pub fn of_file(path: &Path, wanted: Wanted) -> anyhow::Result<Self> {
        let failed = || format!("cannot read {}", path.display());
        let file = open_regular(path).with_context(failed)?;
        let binary = Binary::open(&file).with_context(failed)?;
        let groups = catalog::analyse(&binary, path, &unlimited(wanted));
        let fix = "Name a library of NCCL, UCC, CUDA, Ascend or PyTorch, or give --function.";
        anyhow::ensure!(!groups.is_empty(), "{} has nothing to probe\n  {fix}", path.display());
        let groups = groups.into_iter().map(|group| Listed { pid: None, group: Arc::new(group) }).collect();
        Ok(Self { groups, warnings: Vec::new() })
    }

    pub fn of_processes(selector: &Selector, wanted: Wanted) -> anyhow::Result<Self> {
        let (catalog, surveys) = survey(selector, wanted)?;
        let mut warnings = preflight::check_found(&catalog, &surveys, &Family::now())?;
        let mut groups = Vec::new();
        for survey in &surveys {
            warnings.extend(survey.warnings());
            groups.extend(survey.groups().map(|group| Listed { pid: Some(survey.process.pid), group: group.clone() }));
        }
        Ok(Self { groups, warnings })
    }

    pub fn json(&self) -> Value {
        json!({"groups": self.groups.iter().map(Listed::json).collect::<Vec<_>>()})
    }

    pub fn text(&self) -> String {
        self.groups.iter().map(Listed::text).collect::<Vec<_>>().join("\n\n")
    }
}

fn place(description: &SiteDescription, site: &Site) -> &'static str {
    match (description.edge, site.cost) {
        (_, Cost::Return) => "return",
        (Edge::Exit, _) => "exit",
        _ => "entry",
    }
}

fn trap(site: &Site) -> &'static str {
    match site.cost {
        Cost::Return => "return probe",
        Cost::Emulated => "emulated",
        _ => "stepped",
    }
}

impl Listed {
    fn sites(&self) -> impl Iterator<Item = (&SiteDescription, &Site)> {
        self.group.description.sites.iter().zip(&self.group.sites)
    }

    fn warnings(&self) -> impl Iterator<Item = &str> {
        let unread = self.group.description.unread.iter().map(|unread| &unread.why);
        unread.chain(&self.group.warnings).map(String::as_str)
    }

    fn json(&self) -> Value {
        let Group { description, missing, .. } = &*self.group;
        let sites = self.sites().map(|(about, site)| {
            json!({
                "function": about.name, "place": place(about, site), "address": site.address.0,
                "offset": site.offset.0, "trap": trap(site), "fields": about.fields,
            })
        });
        let missing = missing.iter().map(|(name, why)| json!({"function": name, "why": why}));
        json!({
            "pid": self.pid, "path": description.path, "build_id": description.build_id, "library": description.library,
            "set": description.set, "derived": description.facts, "sites": sites.collect::<Vec<_>>(),
            "missing": missing.collect::<Vec<_>>(), "warnings": self.warnings().collect::<Vec<_>>(),
        })
    }

    fn text(&self) -> String {
        let Group { description, sites, missing, .. } = &*self.group;
        let owner = self.pid.map(|pid| format!(" of process {pid}")).unwrap_or_default();
        let mut lines =
            vec![format!("{}: {} probes in {}{owner}", description.set, sites.len(), one_line(&description.path))];
        if !description.facts.is_empty() {
            let facts: Vec<_> = description.facts.iter().map(|(name, value)| format!("{name}={value}")).collect();
            lines.push(format!("  derived: {}", facts.join(" ")));
        }
        if !sites.is_empty() {
            let rows = self.sites().map(|(about, site)| {
                vec![site.address.to_string(), place(about, site).into(), trap(site).into(), about.name.clone()]
            });
            lines.push(table(&["address", "place", "trap", "function"], &rows.collect::<Vec<_>>()));
        }
        lines.extend(missing.iter().map(|(name, why)| one_line(&format!("  missing: {name}: {why}"))));
        lines.extend(self.warnings().map(|warning| one_line(&format!("  warning: {warning}"))));
        lines.join("\n")
    }
}
