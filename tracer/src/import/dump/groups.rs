//! Who belongs to each group, by all the dumps together.

use std::collections::BTreeMap;

use super::Dump;
use crate::libraries::torch::backends::{self, Class};
use crate::libraries::torch::recorder;
use crate::timeline::{Member, Metadata, ProcessGroup, ProcessId, Standing};

struct Group {
    class: &'static Class,
    process_group: ProcessGroup,
    /// The ranks in the job, in their order in the group.
    ranks: Vec<u32>,
    /// Otherwise `ranks` are only those that remember a call in it, or for the default group, that have a dump.
    is_listed: bool,
}

pub struct Groups {
    groups: Vec<Group>,
    pub world_size: Option<u32>,
}

impl Groups {
    /// The dumps are in order of rank.
    pub fn of(dumps: &[Dump]) -> Self {
        let mut groups = BTreeMap::new();
        for dump in dumps {
            for entry in &dump.contents.entries {
                let group = groups.entry((dump.class.name, &entry.group.name)).or_insert_with(|| Group {
                    class: dump.class,
                    process_group: entry.group.clone(),
                    ranks: Vec::new(),
                    is_listed: false,
                });
                if !group.is_listed && group.ranks.last() != Some(&dump.rank) {
                    group.add(dump);
                }
            }
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        let highest = groups.iter().flat_map(|group| &group.ranks).chain(dumps.iter().map(|dump| &dump.rank)).max();
        let world_size = highest.and_then(|rank| rank.checked_add(1));
        for group in
            groups.iter_mut().filter(|it| !it.is_listed && it.process_group.description == ProcessGroup::DEFAULT)
        {
            group.ranks = dumps.iter().map(|dump| dump.rank).collect();
            group.ranks.dedup();
        }
        Self { groups, world_size }
    }

    /// Makes a rank a member of its groups, and says where it stands in each. `own` are its dumps.
    pub fn admit(&self, own: &[Dump], process: ProcessId, meta: &mut Metadata) -> Vec<Standing> {
        let mut standings = Vec::new();
        for group in &self.groups {
            let Some(index) = group.ranks.iter().position(|&rank| rank == own[0].rank) else { continue };
            // An empty dump does not say which backend it is of.
            let is_its = |dump: &&Dump| dump.class.name == group.class.name || dump.contents.entries.is_empty();
            let Some(dump) = own.iter().filter(is_its).max_by_key(|dump| dump.contents.entries.len()) else { continue };
            let is_default = group.process_group.description == ProcessGroup::DEFAULT;
            let rank = if is_default { dump.rank } else { index as u32 };
            let size =
                if group.is_listed { Some(group.ranks.len() as u32) } else { self.world_size.filter(|_| is_default) };
            let id = backends::id_of(&group.process_group.name);
            let member = meta.add_member(Member {
                communicator: Some(format!("{}-{id}", group.class.library.name)),
                process_group: Some(group.process_group.clone()),
                ..Member::new(process, group.class.library, Some(rank), size)
            });
            let mut standing = Standing {
                library: group.class.library.name.into(),
                id,
                is_unique: true,
                rank,
                size: size.unwrap_or(0),
                process_group: Some(group.process_group.clone()),
                member: Some(member),
                ..Standing::default()
            };
            recorder::add_history(&mut standing, group.class, &dump.contents);
            standings.push(standing);
        }
        standings
    }
}

impl Group {
    fn add(&mut self, dump: &Dump) {
        match dump.contents.members.get(&self.process_group.name).filter(|ranks| ranks.contains(&dump.rank)) {
            Some(ranks) => {
                self.ranks.clone_from(ranks);
                self.is_listed = true;
            }
            None => self.ranks.push(dump.rank),
        }
    }
}
