//! Makes jobs of worlds. Those that share a communicator are one job, as are the trainers and the rollout workers that
//! they send weights to.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::clues::Records;
use super::job_name;
use super::worlds::{Kin, Workers, World, connected, only};
use crate::libraries::communicators::Evidence;
use crate::target::labels;
use crate::timeline::{Job, MemberId, Metadata, ProcessId};

/// Names the jobs, and gives each process its job and its world. Each process must know its parent.
///
/// Returns the members of the communicators that join worlds.
pub fn assign(meta: &mut Metadata, records: &Records, evidence: &BTreeMap<MemberId, Evidence>) -> BTreeSet<MemberId> {
    let workers = Workers::new(meta, records, evidence);
    let joined = join(&workers, &workers.worlds());
    let mut jobs: Vec<_> = joined.iter().map(|worlds| job(&workers, worlds)).collect();
    job_name::give(meta, &mut jobs);
    let belonging = belonging(&workers, &jobs);
    let world_names: HashMap<_, _> = joined.iter().flat_map(|worlds| name_worlds(meta, worlds)).collect();
    let world_of = |member: MemberId| world_names.get(&meta[member].process);
    let joins_worlds = |members: &&Vec<MemberId>| members.iter().any(|&it| world_of(it) != world_of(members[0]));
    let joining = workers.shared.iter().filter(joins_worlds).flatten().copied().collect();

    for &id in records.keys() {
        meta[id].job = belonging.get(&id).map(|&index| jobs[index].name.clone());
        meta[id].world = world_names.get(&id).cloned();
    }
    for Job { name, .. } in jobs.iter().filter(|job| job.has_rivals) {
        meta.warn(format!(
            "processes of job {name} have the same rank, so they may be several jobs; choose one by its pids, or set TRACER_JOB"
        ));
    }
    jobs.sort_by(|a, b| a.name.cmp(&b.name));
    meta.jobs = jobs;
    joining
}

/// The worlds of each job.
fn join(workers: &Workers, worlds: &[World]) -> Vec<Vec<World>> {
    let mut communicators: HashMap<ProcessId, Vec<usize>> = HashMap::default();
    for (index, members) in workers.shared.iter().enumerate() {
        for &member in members {
            communicators.entry(workers.meta[member].process).or_default().push(index);
        }
    }
    let ties = |world: &World| world.iter().filter_map(|id| communicators.get(id)).flatten().collect();
    let joined = connected(&worlds.iter().collect::<Vec<_>>(), ties);
    joined.into_iter().map(|worlds| worlds.into_iter().cloned().collect()).collect()
}

fn job(workers: &Workers, worlds: &[World]) -> Job {
    let Workers { meta, clues, .. } = workers;
    let all = worlds.concat();
    // Of several addresses of its master, the one that holds on every host.
    let is_local = |id: ProcessId| labels::meets_on_loopback(&clues.records[&id].environment);
    let label = all.iter().filter_map(|&id| Some((is_local(id), workers.label(id)?))).min().map(|(_, label)| label);
    let is_launched = |id: ProcessId| meta[id].parent.is_some_and(|parent| clues.is_known_launcher(parent));
    let is_rank =
        |&id: &ProcessId| workers.is_seated(id) || clues.has_library(id) && (label.is_some() || is_launched(id));
    Job {
        name: String::new(),
        label: label.unwrap_or_default().into(),
        is_evident: all.iter().any(is_rank),
        has_rivals: worlds.iter().any(|world| workers.has_rivals(world)),
        workers: all,
    }
}

/// By worker, what tells its world from the job's others: the title that its workers share, or else its first process.
fn name_worlds(meta: &Metadata, worlds: &[World]) -> Vec<(ProcessId, String)> {
    let names_of = |world: &World| {
        let title =
            meta[world[0]].title.as_ref().filter(|&it| world.iter().all(|&id| meta[id].title.as_ref() == Some(it)));
        let first = world.iter().map(|&id| (&meta[meta[id].host].name, meta[id].pid)).min();
        let (host, pid) = first.expect("a world has a worker");
        let by_pid = format!("{}world of pid {pid}", title.map(|title| format!("{title}, ")).unwrap_or_default());
        title.cloned().into_iter().chain([by_pid.clone(), format!("{by_pid} on {host}")]).collect::<Vec<_>>()
    };
    let names: Vec<_> = worlds.iter().filter(|_| worlds.len() > 1).map(names_of).collect();
    let mut bearers: HashMap<&String, usize> = HashMap::default();
    for name in names.iter().flatten() {
        *bearers.entry(name).or_default() += 1;
    }
    let mut named = Vec::new();
    for (world, own) in worlds.iter().zip(&names) {
        let name = own.iter().find(|name| bearers[name] == 1).unwrap_or(&own[0]);
        named.extend(world.iter().map(|&id| (id, name.clone())));
    }
    named
}

/// By process, the index of its job.
fn belonging(workers: &Workers, jobs: &[Job]) -> HashMap<ProcessId, usize> {
    let meta = workers.meta;
    let mut of_workers = HashMap::default();
    let mut below: HashMap<ProcessId, BTreeSet<usize>> = HashMap::default();
    for (index, job) in jobs.iter().enumerate() {
        for &worker in &job.workers {
            of_workers.insert(worker, index);
            for above in meta.ancestors(worker) {
                below.entry(above).or_default().insert(index);
            }
        }
    }
    let groups: Vec<_> = jobs.iter().map(|job| job.workers.clone()).collect();
    let kin = Kin::new(workers, &groups);
    let mut belonging = HashMap::default();
    for &id in workers.clues.records.keys() {
        let mut line = std::iter::once(id).chain(meta.ancestors(id));
        let by_descent = line.find_map(|above| match of_workers.get(&above) {
            Some(&index) => Some(Some(index)),
            None => below.get(&above).map(only),
        });
        // What has started several jobs is in none, whatever its variables say.
        let by_kin = if below.contains_key(&id) { None } else { kin.group_of(workers, id) };
        belonging.extend(by_descent.flatten().or(by_kin).map(|index| (id, index)));
    }
    belonging
}
