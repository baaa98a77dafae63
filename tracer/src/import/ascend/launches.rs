//! Finds each device task's launch: by its HostToDevice flow, or failing that by its CANN `connection_id`.
//!
//! Both joins are sorts, so they hold little in memory.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::clock::Clock;
use crate::import::ImportError;
use crate::import::ascend::join::{Diagnostics, Task, Tasks};
use crate::import::event::Event;
use crate::timeline::sorter::{Key, Sorter, SpillError};
use crate::timeline::{Body, Builder, Item, ProcessId, TrackKind};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Launch {
    number: u64,
    thread: i64,
    time: i64,
    /// It is msprof's own mark of a launch, and not one of the API calls around that.
    is_exact: bool,
}

#[derive(Serialize, Deserialize)]
struct Waiting {
    item: Item,
    connection: Option<i64>,
}

/// Launches sort before the tasks that look for them.
#[derive(Serialize, Deserialize)]
enum Side {
    Launch(Launch),
    Task(Box<Waiting>),
}

#[derive(Default)]
pub struct Launches {
    by_flow: Sorter<(Key, Side)>,
    by_connection: Sorter<(Key, Side)>,
    /// The tasks that start at this moment, by their row, until a flow ends on them.
    current: (i64, Vec<(u64, Waiting)>),
    count: u64,
}

fn put(sorter: &mut Sorter<(Key, Side)>, id: Key, side: Side) -> Result<(), SpillError> {
    let id = (id.0, id.1 & !1);
    sorter.push((id.0, id.1 | u64::from(matches!(side, Side::Task(_)))), &(id, side))
}

/// A flow's id is text, often beyond 64 bits.
fn flow_key(event: &Event) -> Key {
    let half = |seed| FixedState::with_seed(seed).hash_one(event.id.text());
    (half(1) as i64, half(2))
}

fn row_of(event: &Event) -> u64 {
    FixedState::default().hash_one((event.pid.label(), event.tid.label()))
}

impl Launches {
    fn advance(&mut self, time: i64) -> Result<(), SpillError> {
        if std::mem::replace(&mut self.current.0, time) != time {
            self.current
                .1
                .drain(..)
                .try_for_each(|(_, task)| Self::by_connection(&mut self.by_connection, Box::new(task)))?;
        }
        Ok(())
    }

    fn by_connection(sorter: &mut Sorter<(Key, Side)>, task: Box<Waiting>) -> Result<(), SpillError> {
        put(sorter, task.connection.map_or((0, 2), |id| (id, 0)), Side::Task(task))
    }

    fn launch(&mut self, event: &Event, time: i64, is_exact: bool) -> Option<Side> {
        self.count += 1;
        Some(Side::Launch(Launch { number: self.count, thread: event.tid.int()?, time, is_exact }))
    }

    pub fn task(&mut self, event: &Event, time: i64, item: Item, connection: Option<i64>) -> Result<(), ImportError> {
        self.advance(time)?;
        self.current.1.push((row_of(event), Waiting { item, connection }));
        Ok(())
    }

    pub fn call(&mut self, event: &Event, time: i64, connection: Option<i64>) -> Result<(), SpillError> {
        let launch = connection.filter(|&id| id >= 0).zip(self.launch(event, time, event.name.text() == "Node@launch"));
        launch.map_or(Ok(()), |(id, launch)| put(&mut self.by_connection, (id, 0), launch))
    }

    pub fn flow(&mut self, event: &Event, time: i64) -> Result<(), SpillError> {
        self.advance(time)?;
        let side = if event.phase() == b's' {
            self.launch(event, time, true)
        } else {
            // Of two tasks in one place, a flow could mean either.
            let row = row_of(event);
            let mut here = self.current.1.iter().enumerate().filter(|(_, task)| task.0 == row).map(|(index, _)| index);
            let only = here.next().filter(|_| here.next().is_none());
            only.map(|index| Side::Task(Box::new(self.current.1.remove(index).1)))
        };
        side.map_or(Ok(()), |side| put(&mut self.by_flow, flow_key(event), side))
    }

    pub fn resolve(
        mut self,
        clock: &Clock,
        owner: ProcessId,
        builder: &mut Builder,
        tasks: &mut Tasks,
        diagnostics: &mut Diagnostics,
    ) -> Result<(), ImportError> {
        self.advance(i64::MIN)?;
        let first_launch = tasks.reserve_launches(self.count);
        let mut emit = |Waiting { item, connection }: Waiting, launch: Option<Launch>, method: &str| {
            let (meta, kernel, number) =
                (&mut builder.meta, tasks.new_kernel(), launch.map(|it| first_launch + it.number));
            diagnostics.record("KERNEL_RESOLVE", || {
                let stream = if let Body::Device(task) = &item.body { task.stream } else { None };
                json!({
                    "kernel": kernel, "name": &meta.texts[item.name], "device": meta[meta[item.track].process].device, "stream": stream,
                    "connection_id": connection, "launch": number, "method": launch.map(|_| method),
                    "result": if launch.is_some() { "FOUND" } else { "NOT_FOUND" },
                })
            });
            let Some((launch, number)) = launch.zip(number) else { return builder.push(&item) };
            let time = clock.convert(launch.time);
            diagnostics.record("CLOCK_CONVERT", || {
                let (raw, converted) = (clock.raw(launch.time).map(|it| it.0), time.map(|it| it.0));
                json!({"launch": number, "source_ns": launch.time, "raw_ns": raw, "converted_ns": converted, "reason": clock.failure()})
            });
            let Some(time) = time else { return builder.push(&item) };
            ["successful_clock_conversions", "converted_launches"]
                .into_iter()
                .for_each(|counter| diagnostics.count(counter));
            diagnostics.record("HOST_TO_DEVICE", || {
                json!({"stage": "converted_launch", "kernel": kernel, "launch": number, "thread": launch.thread, "time_ns": time.0})
            });
            tasks.push(&Task {
                item,
                kernel,
                launch: number,
                track: meta.track(owner, TrackKind::Thread(launch.thread)),
                time,
            })
        };
        join(self.by_flow, |task, launch| match launch {
            Some(_) => emit(*task, launch, "HostToDevice"),
            None => Self::by_connection(&mut self.by_connection, task),
        })?;
        Ok(join(self.by_connection, |task, launch| emit(*task, launch, "CANN"))?)
    }
}

/// Hands over each task with the launch of its id, unless there are rivals for that.
fn join(
    sorter: Sorter<(Key, Side)>,
    mut take: impl FnMut(Box<Waiting>, Option<Launch>) -> Result<(), SpillError>,
) -> Result<(), SpillError> {
    let (sorted, mut current, mut best, mut has_rival) = (sorter.finish()?, None, None::<Launch>, false);
    for entry in sorted.iter() {
        let (id, side) = entry?;
        if current.replace(id) != Some(id) {
            (best, has_rival) = (None, false);
        }
        match (side, best) {
            (Side::Task(task), _) => take(task, best.filter(|_| !has_rival))?,
            (Side::Launch(launch), Some(known)) if launch.is_exact == known.is_exact => {
                // The API calls of one launch nest on one thread.
                has_rival |= launch.thread != known.thread || launch.is_exact && launch.time != known.time;
            }
            (Side::Launch(_), Some(known)) if known.is_exact => {}
            (Side::Launch(launch), _) => (best, has_rival) = (Some(launch), false),
        }
    }
    Ok(())
}
