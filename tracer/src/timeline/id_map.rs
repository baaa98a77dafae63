//! A process is replayed with ids of its own. This turns them into those of the timeline that it joins.

use super::network::Network;
use super::{Body, Collective, FIRST_OWN_EXTERNAL_ID, Item, MemberId, Status, Text, TrackId};

#[derive(Clone, Default)]
pub struct IdMap {
    /// Each by the process's own id.
    pub texts: Vec<Text>,
    pub tracks: Vec<TrackId>,
    pub members: Vec<MemberId>,
    /// How many of these the timeline had given out before.
    pub earlier_links: u64,
    pub earlier_sites: u32,
    pub earlier_external_ids: u64,
}

impl IdMap {
    #[inline]
    pub fn apply(&self, item: &mut Item) {
        item.track = self.tracks[item.track.0 as usize];
        self.text(&mut item.name);
        for link in &mut item.links {
            link.id += self.earlier_links;
            self.text(&mut link.category);
        }
        for (key, _) in &mut item.args {
            self.text(key);
        }
        match &mut item.body {
            Body::Collective(collective) => self.collective(collective),
            Body::Call(call) => {
                self.text(&mut call.library);
                self.text(&mut call.category);
                self.status(&mut call.status);
                self.member(&mut call.member);
                self.external_id(call.external_id.as_mut());
            }
            Body::Queue(task) => self.external_id(task.external_id.as_mut()),
            Body::Operator { external_id, .. } | Body::Range { external_id, .. } => {
                self.external_id(external_id.as_mut())
            }
            Body::Device(task) => {
                self.external_id(task.external_id.as_mut());
                if let Some(collective) = &mut task.collective {
                    self.collective(collective);
                }
            }
            Body::Network(network) => match &mut **network {
                Network::Collective(collective) => self.collective(collective),
                Network::Leg(member, ..) | Network::Watch(member, _) => *member = self.members[member.0 as usize],
            },
            Body::Sample(sample) => sample.site += self.earlier_sites,
            Body::Span { category } | Body::Instant { category } => self.text(category),
            Body::Function | Body::Counter(_) => {}
        }
    }

    #[inline]
    fn collective(&self, collective: &mut Collective) {
        self.text(&mut collective.library);
        self.member(&mut collective.member);
        self.status(&mut collective.status);
        if let Some(dtype) = &mut collective.dtype {
            self.text(&mut dtype.name);
        }
        if let Some(op) = &mut collective.reduce_op {
            self.text(op);
        }
        if let Some(range) = &mut collective.range {
            self.external_id(Some(&mut range.id));
            self.text(&mut range.name);
        }
    }

    #[inline]
    fn text(&self, text: &mut Text) {
        *text = self.texts[text.0 as usize];
    }

    #[inline]
    fn member(&self, member: &mut Option<MemberId>) {
        *member = member.map(|member| self.members[member.0 as usize]);
    }

    #[inline]
    fn status(&self, status: &mut Option<Status>) {
        if let Some(Status { meaning: Some(meaning), .. }) = status {
            self.text(meaning);
        }
    }

    /// A profiler's ids stay as they are.
    #[inline]
    fn external_id(&self, id: Option<&mut u64>) {
        if let Some(id) = id.filter(|id| **id > FIRST_OWN_EXTERNAL_ID) {
            *id = id.wrapping_add(self.earlier_external_ids);
        }
    }
}
