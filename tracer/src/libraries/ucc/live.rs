//! The teams of a live process and their collectives in flight, found by their shape in its memory.

use super::arguments::kind_of;
use super::layout::{Layout, Team, VISIBLE_STATUS, args};
use crate::libraries::Reader;
use crate::target::process::Process;
use crate::target::scan;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::Look;
use crate::timeline::unread::{Unread, Yield};
use crate::timeline::{InFlight, Series, Standing};

const IN_PROGRESS: u32 = 1;
/// The flag of a task that a user asked for, as against its parts.
const TOP_LEVEL: u32 = 4;

struct Finder {
    layout: Layout,
    version: Option<String>,
    lacks: Vec<Unread>,
    /// It has loaded a collective layer, as it does when it starts. PyTorch may link to it and never call it.
    is_in_use: bool,
}

pub fn reader(module: &Module) -> Option<Box<dyn Reader>> {
    let binary = &module.binary;
    if !super::is_in(binary) {
        return None;
    }
    let layout = Layout::derive(binary);
    Some(Box::new(Finder {
        version: super::version(binary),
        lacks: super::lacks(binary, &layout),
        layout,
        is_in_use: false,
    }))
}

impl Reader for Finder {
    fn meet(&mut self, module: &Module) {
        self.is_in_use |= module.name().starts_with("libucc_cl_");
    }

    fn read(&mut self, process: &Process, look: &mut Look) {
        look.unread.extend_from_slice(&self.lacks);
        let Some(at) = self.layout.team else { return };
        // A team keeps the parameters that it was made with, and among them a pointer to itself.
        let points_back =
            |place: u64, word: u64| (at.rank / 2..at.rank).contains(&(place.wrapping_sub(word).min(1 << 20) as u32));
        let (places, is_whole) = scan::words(process, points_back);
        if !is_whole && self.is_in_use {
            let why = "not all memory was searched for its teams";
            look.unread.push(super::unread(self.version.clone(), Yield::Communicators, why));
        }
        let mut teams: Vec<_> = places.into_iter().filter_map(|place| self.team(process, at, place)).collect();
        teams.sort_by_key(|team| team.address);
        teams.dedup_by_key(|team| team.address);
        let addresses: Vec<_> = teams.iter().map(|team| team.address).collect();
        let Some((first, last)) = addresses.first().zip(addresses.last()) else { return };
        for place in scan::words(process, |_, word| (*first..=*last).contains(&word) && addresses.contains(&word)).0 {
            let team = teams.iter_mut().find(|team| process.peek(place) == Some(team.address));
            if let Some((team, task)) = team.zip(self.in_flight(process, place.wrapping_sub(at.pointer.into()))) {
                team.in_flight.push(task);
            }
        }
        for team in &mut teams {
            team.in_flight.sort_by_key(|task| task.seq);
        }
        look.members.extend(teams);
    }
}

impl Finder {
    /// `pointer` is the place of what may be a team's pointer to itself.
    fn team(&self, process: &Process, at: Team, pointer: u64) -> Option<Standing> {
        let address: u64 = process.peek(pointer)?;
        let field = |offset: u32| process.peek::<u32>(address.wrapping_add(offset.into()));
        let (rank, size) = field(at.rank).zip(field(at.size)).filter(|(rank, size)| rank < size)?;
        let id = field(at.id)? as u16;
        // The parameters repeat both, and a team that has not been freed has one context.
        let repeated: [u32; 8] = process.peek(pointer.wrapping_sub(32))?;
        let has_context = field(16)? == 1 && process.peek::<u64>(process.peek(process.peek(address + 8)?)?).is_some();
        let is_sound = size <= i32::MAX as u32 && has_context && repeated.windows(2).any(|pair| pair == [rank, size]);
        if !is_sound || !has_layers(process, at, address, pointer) {
            return None;
        }
        let count = self.layout.seq.and_then(|(_, count)| field(count)).map(u64::from);
        let library = super::COMMS.name.into();
        // The count includes requests that were made and not yet posted.
        let series = count.map(|count| Series::enqueued(None, count)).into_iter().collect();
        Some(Standing { library, id: id.into(), address, rank, size, series, ..Standing::default() })
    }

    fn in_flight(&self, process: &Process, task: u64) -> Option<InFlight> {
        let field = |offset: u32| process.peek::<u32>(task.wrapping_add(offset.into()));
        (field(VISIBLE_STATUS)? == IN_PROGRESS && field(self.layout.flags?)? & TOP_LEVEL != 0).then_some(())?;
        let (kind, _) = kind_of(field(self.layout.args? + args::TYPE)?)?;
        let is_transfer = field(self.layout.args? + args::MASK)? & super::arguments::HAS_ACTIVE_SET != 0;
        let seq = self.layout.seq.and_then(|(seq, _)| field(seq)).filter(|_| !is_transfer).map(u64::from);
        Some(InFlight { collective: if is_transfer { "send or recv" } else { kind.name() }.into(), seq, peer: None })
    }
}

/// Python's objects are full of pointers to their neighbours and of small numbers, and so can pass for a team. But only
/// a team lists the teams of its collective layers, each of which has a copy of its parameters that points back to it.
fn has_layers(process: &Process, at: Team, team: u64, pointer: u64) -> bool {
    const MAX_LAYERS: u32 = 16;
    let first_layer = || {
        // The list, its length and one more number lie just before the id.
        let list = team + u64::from(at.id.checked_sub(16)?);
        process.peek::<u32>(list + 8).filter(|layers| (1..=MAX_LAYERS).contains(layers))?;
        process.peek::<u64>(process.peek(list)?).filter(|&layer| layer != team)
    };
    // A layer's copy follows its context, where the team's own follows three words.
    let copy = |layer: u64| layer.wrapping_add(pointer - team).wrapping_sub(16);
    first_layer().is_some_and(|layer| process.peek(copy(layer)) == Some(team))
}
