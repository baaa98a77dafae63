//! Version 1 of the recording and of the tables had a key for each library in a look, and stored a failure as a bare
//! code. These are upgraded as they are read. Programs read the old keys too, so they are still written beside the new.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Failure, LIBRARIES, nccl, ucc};
use crate::timeline::snapshot::Look;
use crate::timeline::{InFlight, ProcessGroup, Series, Standing};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct NcclCommunicator {
    id: u64,
    address: u64,
    rank: u32,
    size: u32,
    counts: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process_group: Option<ProcessGroup>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct UccTeam {
    id: u64,
    address: u64,
    rank: u32,
    size: u32,
    count: Option<u64>,
    in_flight: Vec<InFlight>,
}

pub fn upgrade_look(look: &mut Look) {
    let keys = std::mem::take(&mut look.other_keys);
    if !look.members.is_empty() {
        return;
    }
    let communicators = keys.get("nccl").and_then(|list| Vec::<NcclCommunicator>::deserialize(list).ok());
    for NcclCommunicator { id, address, rank, size, counts, process_group } in communicators.unwrap_or_default() {
        let series = |(name, count)| Series { collective: Some(name), enqueued: Some(count), ..Series::default() };
        look.members.push(Standing {
            library: nccl::COMMS.name.into(),
            id,
            is_unique: !counts.is_empty(),
            address,
            rank,
            size,
            series: counts.into_iter().map(series).collect(),
            process_group,
            ..Standing::default()
        });
    }
    let teams = keys.get("ucc").and_then(|list| Vec::<UccTeam>::deserialize(list).ok());
    for UccTeam { id, address, rank, size, count, in_flight } in teams.unwrap_or_default() {
        let library = ucc::COMMS.name.into();
        let series = count.map(|count| Series::enqueued(None, count)).into_iter().collect();
        look.members.push(Standing { library, id, address, rank, size, series, in_flight, ..Standing::default() });
    }
}

pub fn add_old_keys(look: &mut Look) {
    let mut communicators = Vec::new();
    let mut teams = Vec::new();
    for member in &look.members {
        let &Standing { id, address, rank, size, .. } = member;
        if member.library == nccl::COMMS.name {
            let counts = member.series.iter().filter_map(|it| it.collective.clone().zip(it.enqueued)).collect();
            let process_group = member.process_group.clone();
            communicators.push(NcclCommunicator { id, address, rank, size, counts, process_group });
        } else if member.library == ucc::COMMS.name {
            let count = member.series.first().and_then(|series| series.enqueued);
            teams.push(UccTeam { id, address, rank, size, count, in_flight: member.in_flight.clone() });
        }
    }
    look.other_keys.insert("nccl".into(), json!(communicators));
    look.other_keys.insert("ucc".into(), json!(teams));
}

/// What a code means, where only the name of the function tells the library.
pub fn failure(function: &str, code: i32) -> Option<Failure> {
    let library = LIBRARIES.iter().find(|library| (library.frame_role)(function).is_some())?;
    (library.failure)(code)
}
