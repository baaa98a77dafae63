//! Brings processes together that were replayed apart, and works out who is who: jobs, worlds, ranks, roles
//! and communicators.

mod clues;
pub mod cohort;
mod drift;
pub mod job_name;
mod jobs;
mod looks;
mod ranks;
pub mod roles;
mod shared;
#[cfg(test)]
mod tests;
mod twins;
mod worlds;

use std::collections::BTreeMap;

pub use drift::Drift;
use foldhash::HashMap;
pub use looks::admit_alone;
pub use ranks::rank_alone;

use super::plugin::Plugins;
use super::process::Replayed;
use crate::libraries;
use crate::libraries::communicators::{Communicators, Evidence, Identity};
use crate::libraries::decode::OWN;
use crate::recording::{HostRecord, PluginTrace, ProcessRecord};
use crate::timeline::snapshot::Snapshot;
use crate::timeline::sorter::SpillError;
use crate::timeline::{Builder, Gap, Host, HostId, IdMap, Member, MemberId, Metadata, Process, ProcessId};

/// Names a process for good.
#[derive(PartialEq, Eq, Hash)]
struct ProcessKey {
    host: HostId,
    pid: u32,
    started: u64,
}

/// A host, a process or a member that is in several captures is here once.
pub struct Merge {
    pub builder: Builder,
    communicators: Communicators,
    processes: HashMap<ProcessKey, ProcessId>,
    /// By name and boot id.
    hosts: HashMap<(String, String), HostId>,
    records: BTreeMap<ProcessId, ProcessRecord>,
    external_ids: u64,
    /// By capture.
    plugin_traces: Vec<(HostId, Vec<PluginTrace>)>,
}

impl Default for Merge {
    fn default() -> Self {
        let mut builder = Builder::default();
        builder.meta.sets = libraries::sets();
        Self {
            builder,
            communicators: Communicators::default(),
            processes: HashMap::default(),
            hosts: HashMap::default(),
            records: BTreeMap::new(),
            external_ids: 0,
            plugin_traces: Vec::new(),
        }
    }
}

impl Merge {
    pub fn host(&mut self, record: &HostRecord) -> HostId {
        *self.hosts.entry((record.name.clone(), record.boot_id.clone())).or_insert_with(|| {
            let mut host = Host { name: record.name.clone(), boot_id: Some(record.boot_id.clone()), ..Host::default() };
            host.clock.add(record.clock);
            self.builder.meta.add_host(host)
        })
    }

    pub fn process(&mut self, host: HostId, mut record: ProcessRecord) -> ProcessId {
        let meta = &mut self.builder.meta;
        let key = ProcessKey { host, pid: record.pid, started: record.started };
        let id =
            *self.processes.entry(key).or_insert_with(|| meta.add_process(Process::new(host, record.pid.into(), "")));
        if let Some(earlier) = self.records.get(&id) {
            record = record.after(earlier);
        }
        meta[id].inner_pid = record.inner_pid.into();
        meta[id].started = record.started;
        meta[id].name.clone_from(&record.name);
        meta[id].title.clone_from(&record.title);
        meta[id].labels.clone_from(&record.labels);
        self.records.insert(id, record);
        id
    }

    /// Takes the members that one capture saw of a process, in the order in which they came.
    pub fn members(&mut self, process: ProcessId, members: Vec<(Identity, Evidence)>) -> Vec<MemberId> {
        let mut addresses = foldhash::HashSet::default();
        let mut ids = Vec::new();
        for (identity, evidence) in members {
            // A second one at an address came after the first had gone.
            if !addresses.insert(identity.address) {
                self.communicators.forget(process, identity.address);
            }
            let id = self.communicators.member(&mut self.builder.meta, process, identity);
            self.communicators.of(id).merge(evidence);
            ids.push(id);
        }
        ids
    }

    pub(super) fn add(&mut self, host: HostId, replayed: Replayed) {
        let Replayed { record, meta: own, communicators, external_ids, items, .. } = replayed;
        let process = self.process(host, record);
        let members = self.add_members(process, &own, &communicators);
        let meta = &mut self.builder.meta;
        let mut ids = IdMap {
            texts: own.texts.iter().map(|text| meta.texts.intern(text)).collect(),
            tracks: Vec::new(),
            members,
            earlier_links: meta.last_link(),
            earlier_sites: meta.sites.len() as u32,
            earlier_external_ids: self.external_ids,
        };
        for track in &own.tracks {
            let id = meta.track(process, track.kind.clone());
            meta[id].name = track.name.clone().or(meta[id].name.take());
            meta[id].outer_tid = track.outer_tid.or(meta[id].outer_tid);
            ids.tracks.push(id);
        }
        meta.sites.extend_from_slice(&own.sites);
        meta.use_links_up_to(ids.earlier_links + own.last_link());
        self.external_ids += external_ids;
        add_evidence(meta, process, own);
        if let Some(items) = items {
            self.builder.add_part(items.moved(process, ids));
        }
    }

    /// Returns the id of each member, by its id in the process's own replay.
    fn add_members(&mut self, process: ProcessId, own: &Metadata, communicators: &Communicators) -> Vec<MemberId> {
        let known = |id| Some((communicators.identity(own, id)?, communicators.evidence.get(&id)?.clone()));
        let mut merged = self.members(process, own.member_ids().filter_map(known).collect()).into_iter();
        let meta = &mut self.builder.meta;
        let mut ids = Vec::new();
        for id in own.member_ids() {
            let merged = communicators.identity(own, id).and_then(|_| merged.next());
            let merged = merged.unwrap_or_else(|| meta.add_member(Member { process, ..own[id].clone() }));
            meta[merged].has_calls |= own[id].has_calls;
            ids.push(merged);
        }
        ids
    }

    pub(super) fn keep_plugin_traces(&mut self, host: HostId, traces: Vec<PluginTrace>) {
        self.plugin_traces.push((host, traces));
    }

    /// A plugin may tell of any process, so this comes after them all.
    pub(super) fn add_plugins(&mut self) -> Result<(), SpillError> {
        for (host, traces) in std::mem::take(&mut self.plugin_traces) {
            let mut plugins = Plugins::default();
            for trace in &traces {
                plugins.add(trace, host, &mut self.builder)?;
            }
        }
        Ok(())
    }

    /// Works out ranks and communicators from all the evidence.
    pub fn conclude(&mut self) -> Drift {
        let meta = &mut self.builder.meta;
        ranks::find_parents(meta, &self.records);
        looks::admit(meta, &mut self.communicators);
        for (&id, evidence) in &self.communicators.evidence {
            let member = &mut meta[id];
            member.process_group.clone_from(&evidence.process_group);
            member.device = evidence.device;
            member.may_be_pair = member.library.has_random_ids && member.size == Some(2) && !evidence.has_collectives;
        }
        let joining = jobs::assign(meta, &self.records, &self.communicators.evidence);
        ranks::assign(meta, &self.records, &joining);
        roles::assign(meta);
        twins::name(meta, &self.communicators.evidence);
        meta.gaps.sort_by_key(|gap| gap.to);
        Drift::new(meta, &self.communicators.evidence)
    }
}

/// Adds what a process's own metadata says of how far it was seen.
fn add_evidence(meta: &mut Metadata, process: ProcessId, own: Metadata) {
    meta[process].observed.extend_from_slice(&own[OWN].observed);
    meta[process].exited = own[OWN].exited.or(meta[process].exited);
    meta[process].exit_status = own[OWN].exit_status.or(meta[process].exit_status);
    meta[process].recorded.extend(own.extent);
    meta[process].is_sampled |= own[OWN].is_sampled;
    meta[process].add_unread(&own[OWN].unread);
    meta.events += own.events;
    meta.lost = meta.lost.saturating_add(own.lost);
    meta.has_unnumbered |= own.has_unnumbered;
    meta.has_completions |= own.has_completions;
    meta.gaps.extend(own.gaps.into_iter().map(|gap| Gap { process: Some(process), ..gap }));
    meta.snapshots.extend(own.snapshots.into_iter().map(|snapshot| Snapshot { process, ..snapshot }));
    for warning in own.warnings {
        meta.warn(warning);
    }
    if let Some(extent) = own.extent {
        meta.cover(extent.from, extent.to);
    }
}
