//! What each rank is for: its place along each axis of its job's parallelism, or else its process's title.

use std::collections::BTreeMap;

use crate::timeline::{Member, Metadata, ProcessId};

/// The word for each axis, in the order in which a role has them, and what descriptions call it.
const AXES: [(&str, &[&str]); 6] = [
    ("stage", &["pp", "pipe", "pipeline", "stage"]),
    ("tensor", &["tp", "tensor"]),
    ("context", &["cp", "context"]),
    ("sequence", &["sp", "sequence"]),
    ("expert", &["ep", "expert"]),
    ("data", &["dp", "data"]),
];
/// Words of a description that tell no group from another.
const FILLERS: [&str; 9] = ["mesh", "group", "pg", "parallel", "model", "gloo", "nccl", "default", "undefined"];
const MAX_PLACES: usize = 6;

/// What a group is for. The well-known axes come first, and then the shortest names.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Axis {
    /// An index of [`AXES`].
    Known(usize),
    Other {
        words: usize,
        name: String,
    },
}

impl Axis {
    /// `TENSOR_MODEL_PARALLEL_GROUP`, `tensor_parallel` and `mesh_tp` are one axis.
    fn of(description: &str) -> Option<Self> {
        let description = description.to_lowercase();
        let words = description.split(|letter: char| !letter.is_alphanumeric());
        let words: Vec<_> = words.filter(|word| !word.is_empty() && !FILLERS.contains(word)).collect();
        match AXES.iter().position(|(_, spellings)| matches!(words[..], [only] if spellings.contains(&only))) {
            Some(index) => Some(Self::Known(index)),
            None => (!words.is_empty()).then(|| Self::Other { words: words.len(), name: words.join("_") }),
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::Known(index) => AXES[*index].0,
            Self::Other { name, .. } => name,
        }
    }
}

/// Each process must know its rank and its world.
pub fn assign(meta: &mut Metadata) {
    let mut members: BTreeMap<ProcessId, Vec<&Member>> = BTreeMap::new();
    for member in meta.members.iter().filter(|member| !member.may_be_pair && !member.is_outside_worlds()) {
        members.entry(member.process).or_default().push(member);
    }
    let role = |id: ProcessId| {
        let process = &meta[id];
        let mut parts = places(members.get(&id).map_or(&[], Vec::as_slice), process.world_size);
        if parts.is_empty() {
            let is_said = |title: &String| process.world.as_ref().is_some_and(|world| world.starts_with(title));
            parts.extend(process.title.clone().filter(|title| !is_said(title)));
        }
        parts.splice(..0, process.world.clone());
        (!parts.is_empty()).then(|| parts.join(", "))
    };
    let roles: Vec<_> = meta.process_ids().map(role).collect();
    for (process, role) in meta.processes.iter_mut().zip(roles) {
        process.role = role;
    }
}

/// Most of a framework's groups are products or parts of a few. So one that is no well-known axis is given only while
/// those before it leave open which rank this is.
fn places(members: &[&Member], world_size: Option<u32>) -> Vec<String> {
    let mut by_axis: BTreeMap<Axis, Vec<(u32, u32)>> = BTreeMap::new();
    for member in members {
        let axis = member.process_group.as_ref().and_then(|group| Axis::of(&group.description));
        if let Some((axis, place)) = axis.zip(member.rank.zip(member.size.filter(|&size| size > 1))) {
            by_axis.entry(axis).or_default().push(place);
        }
    }
    let world_size = world_size.map_or(u64::MAX, u64::from);
    let mut told_apart = 1u64;
    let mut places = Vec::new();
    for (axis, own) in by_axis {
        let (rank, size) = own[0];
        let size = u64::from(size);
        // A process that drives several devices has several places.
        let is_one_place = own.iter().all(|place| *place == own[0]);
        let adds_to_the_others = size < world_size && told_apart.saturating_mul(size) <= world_size;
        if is_one_place && (matches!(axis, Axis::Known(_)) || adds_to_the_others) {
            told_apart = told_apart.saturating_mul(size);
            places.push(format!("{} {rank}", axis.name()));
        }
    }
    places.truncate(MAX_PLACES);
    places
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::libraries::nccl;
    use crate::timeline::{Host, Process, ProcessGroup};

    fn role(world_size: u32, groups: &[(&str, u32, u32)]) -> Option<String> {
        let mut meta = Metadata::default();
        let host = meta.add_host(Host::default());
        let title = Some("worker".into());
        let process = meta.add_process(Process { world_size: Some(world_size), title, ..Process::new(host, 1, "") });
        for &(description, rank, size) in groups {
            let process_group = ProcessGroup::new("1", description);
            meta.add_member(Member { process_group, ..Member::new(process, &nccl::COMMS, Some(rank), Some(size)) });
        }
        assign(&mut meta);
        meta[process].role.clone()
    }

    #[test]
    fn groups_that_only_combine_the_axes_are_left_out() {
        let groups = [
            ("default_pg", 3, 4),
            ("DATA_PARALLEL_GROUP", 0, 1),
            ("MODEL_PARALLEL_GROUP", 3, 4),
            ("TENSOR_MODEL_PARALLEL_GROUP", 0, 2),
            ("EMBEDDING_GROUP", 1, 2),
            ("TENSOR_AND_DATA_PARALLEL_GROUP", 0, 2),
            ("PIPELINE_MODEL_PARALLEL_GROUP", 1, 2),
        ];
        assert_eq!(role(4, &groups).unwrap(), "stage 1, tensor 0");
    }

    #[test]
    fn an_axis_of_any_name_counts_where_it_tells_ranks_apart() {
        let groups = [("mesh_tp", 1, 2), ("mesh_dp_shard", 2, 4), ("mesh_dp_shard_cp", 2, 4)];
        assert_eq!(role(8, &groups).unwrap(), "tensor 1, dp_shard 2");
    }

    #[test]
    fn the_title_serves_where_no_group_gives_one_place() {
        assert_eq!(role(4, &[("default_pg", 1, 4), ("undefined", 1, 2), ("metrics", 1, 4)]).unwrap(), "worker");
        assert_eq!(role(4, &[("mesh_tp", 0, 2), ("mesh_tp", 1, 2)]).unwrap(), "worker");
    }
}
