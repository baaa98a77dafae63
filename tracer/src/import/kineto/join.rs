//! Merges a recording with a Kineto trace: joins each NCCL kernel to the call that launched it, and drops the
//! recording's spans that the profiler has too.

use foldhash::{HashMap, HashSet};

use super::{Imported, Place, Waiting};
use crate::libraries::nccl;
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Builder, CallRole, Collective, Interval, Item, Link, LinkEnd, MemberId, Timeline, Timing, TrackId, UnixNanos,
    Value,
};

/// A profiler's clock is a fitted line, and may be this far from the kernel's.
const MAX_SKEW_NANOS: i64 = 5_000_000;
/// Two records of one call start and end within this of each other.
const SAME_CALL_NANOS: u64 = 200_000;

struct Launch {
    start: UnixNanos,
    end: UnixNanos,
    place: u64,
    member: Option<MemberId>,
    /// The call that it serves, if that is exactly one.
    call: Option<Collective>,
}

pub fn merge(timeline: Timeline, Imported { mut kernels, covered, .. }: Imported) -> Result<Timeline, SpillError> {
    let launches = launches(&timeline, kernels.iter().filter_map(|kernel| kernel.launch))?;
    let mut builder = Builder::new(timeline.meta.clone());
    let (category, mut arrows) = (builder.meta.texts.intern("nccl_kernel"), HashMap::default());
    kernels.sort_by_key(|kernel| kernel.launch);
    let thread = |kernel: &Waiting| kernel.launch.map(|launch| launch.track);
    for own in kernels.chunk_by_mut(|a, b| thread(a) == thread(b)) {
        let candidates = thread(&own[0]).and_then(|track| launches.get(&track)).map_or(&[][..], |it| it);
        let hints: Vec<_> = own.iter().filter_map(|kernel| Some(kernel.launch?.time)).collect();
        let skew = skew(&hints, candidates);
        let found: Vec<_> = hints.iter().map(|hint| only(hint, skew?, candidates)).collect();
        for (index, Waiting { item, .. }) in own.iter_mut().enumerate() {
            // A launch makes one kernel, so two that claim it are both in doubt.
            let is_contested = |at: &usize| {
                [index.wrapping_sub(1), index + 1].iter().any(|&other| found.get(other) == Some(&Some(*at)))
            };
            if let (Some(launch), Body::Device(task)) = (
                found.get(index).copied().flatten().filter(|at| !is_contested(at)).map(|at| &candidates[at]),
                &mut item.body,
            ) {
                let id = builder.meta.new_link();
                arrows.insert(launch.place, Link { id, category, end: LinkEnd::From });
                item.links.push(Link { id, category, end: LinkEnd::To });
                task.collective = launch
                    .call
                    .clone()
                    .map(|call| Box::new(Collective { timing: Timing::Device, stream: None, status: None, ..call }));
                let name = launch
                    .member
                    .and_then(|member| builder.meta[member].communicator.clone())
                    .filter(|_| launch.call.is_none());
                item.args.extend(name.map(|name| (builder.meta.texts.intern("Communicator"), Value::Text(name))));
            }
            builder.push(item)?;
        }
    }
    let mut dropped = HashSet::default();
    for (item, place) in timeline.items().zip(0..) {
        let mut item = item?;
        let is_in = |&Interval { from, to }: &Interval| from <= item.start.plus(SAME_CALL_NANOS) && item.start <= to;
        if item.origin.is_none()
            && covered.get(&(item.track, item.name)).is_some_and(|stretches| stretches.iter().any(is_in))
        {
            dropped.extend(item.links.iter().map(|link| link.id));
            continue;
        }
        item.links.retain(|link| !dropped.remove(&link.id));
        item.links.extend(arrows.get(&place).copied());
        builder.push(&item)?;
    }
    builder.finish()
}

/// The recorded launches on the hints' threads and around their times, in order.
fn launches(
    timeline: &Timeline,
    hints: impl Iterator<Item = Place>,
) -> Result<HashMap<TrackId, Vec<Launch>>, SpillError> {
    let mut wanted: HashMap<TrackId, (i64, i64)> = HashMap::default();
    for Place { track, time: Interval { from: start, to: end } } in hints {
        let stretch = wanted.entry(track).or_insert((start.0, end.0));
        *stretch = (stretch.0.min(start.0), stretch.1.max(end.0));
    }
    let is_nccl = |library| &timeline.meta.texts[library] == nccl::LIBRARY.name;
    let mut launches: HashMap<_, Vec<Launch>> = HashMap::default();
    let (mut around, mut grouped) = (HashMap::<TrackId, (UnixNanos, Collective)>::default(), HashMap::default());
    for (item, place) in (!wanted.is_empty()).then(|| timeline.items()).into_iter().flatten().zip(0..) {
        let item: Item = item?;
        let (start, end) = (item.start, item.end());
        match item.body {
            Body::Collective(call) if is_nccl(call.library) => {
                grouped.extend(
                    item.links.iter().filter(|link| link.end == LinkEnd::From).map(|link| (link.id, call.clone())),
                );
                around.insert(item.track, (end, call));
            }
            Body::Call(call) if is_nccl(call.library) && call.role == CallRole::Launch => {
                let mut served: Vec<_> = item.links.iter().filter_map(|link| grouped.remove(&link.id)).collect();
                served.extend(around.remove(&item.track).filter(|(until, _)| end <= *until).map(|(_, call)| call));
                let is_near = |&(from, to): &(i64, i64)| {
                    (from.saturating_sub(MAX_SKEW_NANOS)..=to.saturating_add(MAX_SKEW_NANOS)).contains(&start.0)
                };
                if wanted.get(&item.track).is_some_and(is_near) {
                    let only = served.pop().filter(|_| served.is_empty());
                    launches.entry(item.track).or_default().push(Launch {
                        start,
                        end,
                        place,
                        member: call.member,
                        call: only,
                    });
                }
            }
            _ => {}
        }
    }
    Ok(launches)
}

/// The one launch that a hint overlaps, once it is moved by `skew`.
fn only(&Interval { from: start, to: end }: &Interval, skew: i64, launches: &[Launch]) -> Option<usize> {
    let (start, end) = (start.0.saturating_add(skew), end.0.saturating_add(skew));
    let first = launches.partition_point(|launch| launch.end.0 < start);
    let overlaps = |at: usize| launches.get(at).is_some_and(|launch| launch.start.0 <= end);
    (overlaps(first) && !overlaps(first + 1)).then_some(first)
}

/// What to add to the profiler's times. It is zero if nine in ten hints meet a launch as they are, and else the
/// one shift that fits, if there is exactly one.
fn skew(hints: &[Interval], launches: &[Launch]) -> Option<i64> {
    const MAX_TRIED: usize = 256;
    let (Some(first), Some(last)) = (launches.first(), launches.last()) else { return None };
    let inside: Vec<_> = hints.iter().filter(|hint| first.start <= hint.to && hint.from <= last.end).collect();
    let sample: Vec<_> = inside.iter().step_by(inside.len() / MAX_TRIED + 1).collect();
    let fits = |skew: &i64| {
        sample.iter().filter(|hint| only(hint, *skew, launches).is_some()).count() * 10 >= sample.len() * 9
    };
    if fits(&0) {
        return Some(0);
    }
    let Interval { from: start, to: end } = inside[inside.len() / 2];
    let shifts =
        launches.iter().map(|launch| launch.start.0.midpoint(launch.end.0).saturating_sub(start.0.midpoint(end.0)));
    let mut fitting = shifts.filter(|shift| shift.abs() <= MAX_SKEW_NANOS).filter(fits);
    fitting.next().filter(|_| fitting.next().is_none() && sample.len() >= 4)
}
