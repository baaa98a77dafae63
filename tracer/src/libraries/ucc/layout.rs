//! Where a request and a team keep what we read, from the code that UCC itself reads it with.

use crate::libraries::unanimous;
use crate::target::binary::Binary;
use crate::target::code::{Action, Value, actions_of};

/// `ucc_coll_args_t`, which is public and only ever grows.
pub mod args {
    pub const MASK: u32 = 0;
    pub const TYPE: u32 = 8;
    pub const SOURCE: u32 = 16;
    pub const DESTINATION: u32 = 56;
    pub const OP: u32 = 96;
    pub const FLAGS: u32 = 104;
    pub const ROOT: u32 = 112;
    pub const ACTIVE_SET: u32 = 160;
}

/// A request is a task, which starts with the status that its user sees and then the one that it has reached.
pub const VISIBLE_STATUS: u32 = 0;
pub const STATUS: u32 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// In a task, its copy of the arguments.
    pub args: Option<u32>,
    pub team: Option<Team>,
    /// The number of a task, and its team's count.
    pub seq: Option<(u32, u32)>,
    /// A task's own flags.
    pub flags: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Team {
    /// In a task, the pointer to its team.
    pub pointer: u32,
    pub id: u32,
    pub rank: u32,
    pub size: u32,
}

impl Layout {
    pub fn derive(binary: &Binary) -> Self {
        let post = actions_of(binary, "ucc_collective_post");
        let (init, args) = (actions_of(binary, "ucc_collective_init"), args(&post));
        let team = team(binary, &post, args.zip(team_after_args(&init)).map(|(args, distance)| args + distance));
        // A post tests them for "needs an executor".
        let flags = unanimous(tested(&post, 2).filter(|&at| args.is_some_and(|args| at > args + args::ACTIVE_SET)));
        Self { args, team, seq: team.and_then(|_| seq(&init)), flags }
    }

    /// The map from a team's ranks to its context's lies this far before the team's count. No code that can be named
    /// reads it, so each reading of it is checked against the team's size.
    pub fn members(&self) -> Option<u32> {
        self.seq?.1.checked_sub(48)
    }
}

/// The fields of the task in which a post tests this bit.
fn tested(post: &[Action], bit: u64) -> impl Iterator<Item = u32> {
    post.iter().filter_map(move |action| match *action {
        Action::Test { value, mask } if mask & bit != 0 => value.source()?.field_of(Value::argument(0)),
        _ => None,
    })
}

/// A post tests the arguments' mask for "has flags", and then the flags.
fn args(post: &[Action]) -> Option<u32> {
    let is_loaded = |offset| {
        post.iter().any(|it| matches!(it, Action::Load { at, .. } if at.field_of(Value::argument(0)) == Some(offset)))
    };
    unanimous(tested(post, 1).filter(|&mask| mask % 8 == 0 && is_loaded(mask + args::FLAGS)))
}

/// A task gets a copy of a structure that an init fills with the caller's arguments, and then the team.
fn team_after_args(init: &[Action]) -> Option<u32> {
    let places = |wanted: Value| {
        init.iter().filter_map(move |action| match *action {
            Action::Store { at, value, .. } if value == wanted => at.distance_from(Value::STACK),
            _ => None,
        })
    };
    let start = unanimous(places(Value::argument(0).load()))?;
    let distances = places(Value::argument(2)).filter_map(|team| u32::try_from(team - start).ok());
    unanimous(distances.filter(|&distance| distance > args::ACTIVE_SET))
}

fn team(binary: &Binary, post: &[Action], after_args: Option<u32>) -> Option<Team> {
    // Where `ucc_team_attr_t` has the team's endpoint and its size.
    let attribute = |place| {
        unanimous(actions_of(binary, "ucc_team_get_attr").into_iter().filter_map(|action| match action {
            Action::Store { at, value, .. } if at == Value::argument(1).plus(place) => {
                value.source()?.field_of(Value::argument(0))
            }
            _ => None,
        }))
    };
    let (rank, size) = (attribute(24)?, attribute(56)?);
    // A post logs only on the team's rank 0.
    let logged = unanimous(post.iter().filter_map(|action| match *action {
        Action::Load { at, width: 4 } if at.field_of(at.base()) == Some(rank) => {
            at.base().source()?.field_of(Value::argument(0))
        }
        _ => None,
    }));
    let pointer = logged.or(after_args)?;
    (size == rank + 4).then_some(Team { pointer, id: rank.checked_sub(4)?, rank, size })
}

/// `task->seq_num = team->seq_num++`
fn seq(init: &[Action]) -> Option<(u32, u32)> {
    let stores = || {
        init.iter().filter_map(|action| match *action {
            Action::Store { at, value, width: 4 } => Some((at, value)),
            _ => None,
        })
    };
    let team = Value::argument(2);
    let count =
        unanimous(stores().filter(|&(at, value)| value == at.load().plus(1)).filter_map(|it| it.0.field_of(team)))?;
    let copies = stores().filter(|&(at, value)| value == team.plus(count.into()).load() && at.base() != Value::STACK);
    Some((unanimous(copies.filter_map(|(at, _)| at.field_of(at.base())))?, count))
}
