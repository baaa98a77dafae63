//! What a call was made for. PyTorch knows that, unless a task queue's worker makes the call on its behalf.

use super::decode::Context;
use super::torch::c10d::GroupCall;
use super::{npu_queue, torch};
use crate::timeline::{Body, Item, RangeRef};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Owner {
    pub operator: Option<u64>,
    pub range: Option<RangeRef>,
    pub group_call: Option<GroupCall>,
}

pub fn of(context: &Context) -> Owner {
    npu_queue::running_task(context).map_or_else(|| torch::owner(context), |task| task.owner)
}

/// Ties a collective to the process group and the range that issued it.
pub fn tie(item: &mut Item, context: &mut Context) {
    if let Body::Collective(collective) = &mut item.body {
        collective.range = of(context).range;
        if let Some(member) = collective.member {
            torch::name_group(member, context);
        }
    }
    torch::link_from_range(item, context);
}
