//! What the tasks on a device's rows are.

use super::rows::Role;
use crate::import::line_up::{Group, Lineup};
use crate::libraries::hccl;
use crate::libraries::torch::spellings;
use crate::text::json::Fields;
use crate::timeline::{
    Collective, CollectiveKind, DeviceTask, DeviceTaskKind, Dtype, Memory, Metadata, ProcessId, Timing, Work,
};

/// A collective's own task, beside those of its parts.
pub fn is_collective(name: &str) -> bool {
    name.starts_with("hcom_") || name.starts_with("Hccl")
}

pub fn task(role: Role, name: &str, args: &Fields, tid: Option<i64>) -> DeviceTask {
    let task_type = args.scalar("Task Type").text();
    let stream = ["Physic Stream Id", "Stream Id"].iter().find_map(|key| args.scalar(key).int()).or(tid);
    let kind = kind_of(role, name, &task_type);
    DeviceTask { kind, work: work_of(kind, name, &task_type), stream, external_id: None, collective: None }
}

fn kind_of(role: Role, name: &str, task_type: &str) -> DeviceTaskKind {
    let says = |word| [name, task_type].iter().any(|text| text.to_ascii_uppercase().contains(word));
    match role {
        Role::Communication => DeviceTaskKind::Communication,
        _ if task_type.contains("AI") => DeviceTaskKind::Kernel,
        _ if says("MEMSET") => DeviceTaskKind::Memset,
        _ if says("MEMCPY") || task_type.contains("DMA") => DeviceTaskKind::Memcpy,
        _ => DeviceTaskKind::Kernel,
    }
}

fn work_of(kind: DeviceTaskKind, name: &str, task_type: &str) -> Work {
    // The cores are AI_CORE, AI_CPU, MIX_AIV and the like, and DSA. A wait has those letters too.
    let is_on_a_core = task_type.split('_').any(|word| word.starts_with("AI") || word == "DSA");
    let is_part_of_collective = is_collective(name) || name.starts_with("aiv_") || name.ends_with("AicpuKernel");
    match kind {
        DeviceTaskKind::Communication => Work::Communication,
        DeviceTaskKind::Kernel if is_on_a_core && !is_part_of_collective => Work::Compute { shape: 0 },
        _ => Work::Other,
    }
}

/// msprof names one `hcom_allReduce__586_2_1`: the last digits of its group's hash, its number in that group, and the
/// iteration. The vendor's own tools match ranks by that name.
pub fn collective(
    name: &str,
    args: &Fields,
    owner: ProcessId,
    meta: &mut Metadata,
    lineup: &mut Lineup,
) -> Option<Collective> {
    let kind = spellings::kind_of(name)?;
    let size = args.scalar("rank_size").int();
    let mut collective = Collective {
        dtype: Dtype::named(hccl::dtype_in_profile(&args.scalar("data_type").text()), &mut meta.texts),
        may_be_uneven: kind == CollectiveKind::AllToAll,
        memory: Memory::Npu,
        ..Collective::new(meta.texts.intern(hccl::LIBRARY.name), kind, Timing::Device)
    };
    if let Some(count) = args.scalar("count").int() {
        collective.count_per_rank(count, None, size);
        if kind == CollectiveKind::AllToAll && size.is_none() {
            collective.elements_in = Some(count);
        }
    }
    // A recording has the calls itself.
    if !meta[owner].observed.is_empty() {
        return Some(collective);
    }
    let mut group = Group { library: &hccl::COMMS, name: None, rank: None, size, timing: Timing::Device };
    if let [_, number, hash, _] = name.rsplitn(4, '_').collect::<Vec<_>>()[..]
        && let Ok(number) = number.parse()
    {
        group.name = Some(format!("hccl-{hash}"));
        collective.seq = Some(number).filter(|_| !kind.is_point_to_point());
    }
    group.rank = meta[owner].rank.filter(|_| size.is_some() && size == meta[owner].world_size);
    collective.member = Some(lineup.member(meta, owner, group));
    Some(collective)
}
