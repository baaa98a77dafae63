//! Finds each device task's launch: by its HostToDevice flow, or failing that by its CANN `connection_id`.
//!
//! Both joins are sorts, so they hold little in memory.

use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh64::xxh64;

use super::clock::Clock;
use super::join::{Diagnostics, Task, Tasks};
use super::rows::Lane;
use crate::import::ImportError;
use crate::os::ahead;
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

#[derive(Clone, Serialize, Deserialize)]
struct Waiting {
    item: Item,
    connection: Option<i64>,
}

#[derive(Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a box would cost an allocation for each task")]
enum Side {
    Launch(Launch),
    Task(Waiting),
}

/// A flow's id is text, and as a number often beyond 64 bits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FlowId(Key);

impl FlowId {
    /// Numbers mostly rise with time, which makes them quick to sort. Any other text is hashed.
    pub fn of(text: &str) -> Self {
        match text.parse::<i128>() {
            Ok(number @ 0..=MAX_FLOW_NUMBER) => Self(((number >> 63) as i64, (number as u64) << 1)),
            _ => Self((xxh64(text.as_bytes(), 1) as i64 | i64::MIN, xxh64(text.as_bytes(), 2) << 1)),
        }
    }
}

/// The largest that leaves a key its sign, and its last bit.
const MAX_FLOW_NUMBER: i128 = i128::MAX >> 1;

/// Launches and tasks by an id that they share. The last bit of a key puts launches before the tasks that look for them.
#[derive(Default)]
struct Join(Sorter<Side>);

impl Join {
    fn add_launch(&mut self, id: Key, launch: Launch) -> Result<(), SpillError> {
        self.0.push(id, &Side::Launch(launch))
    }

    fn add_task(&mut self, id: Key, task: Waiting) -> Result<(), SpillError> {
        self.0.push((id.0, id.1 | 1), &Side::Task(task))
    }

    fn add_by_connection(&mut self, task: Waiting) -> Result<(), SpillError> {
        const OF_NO_LAUNCH: Key = (0, 2);
        self.add_task(task.connection.map_or(OF_NO_LAUNCH, |id| (id, 0)), task)
    }

    /// Hands over each task with the launch of its id, unless there are rivals for that.
    fn finish(
        self,
        mut take: impl FnMut(&Waiting, Option<Launch>) -> Result<(), SpillError>,
    ) -> Result<(), SpillError> {
        let mut current = Candidates::default();
        ahead::try_for_each(self.0.finish()?.with_keys(), |(key, side)| {
            let id = (key.0, key.1 & !1);
            if current.id != id {
                current = Candidates { id, best: None, has_rival: false };
            }
            match side {
                Side::Launch(launch) => current.add(*launch),
                Side::Task(task) => return take(task, current.best.filter(|_| !current.has_rival)),
            }
            Ok(())
        })
    }
}

/// The launches of one id.
#[derive(Default)]
struct Candidates {
    id: Key,
    best: Option<Launch>,
    has_rival: bool,
}

impl Candidates {
    fn add(&mut self, launch: Launch) {
        match self.best {
            // The API calls of one launch nest on one thread.
            Some(best) if launch.is_exact == best.is_exact => {
                self.has_rival |= launch.thread != best.thread || launch.is_exact && launch.time != best.time;
            }
            Some(best) if best.is_exact => {}
            _ => {
                self.best = Some(launch);
                self.has_rival = false;
            }
        }
    }
}

/// A span on CANN's row.
pub struct ApiCall<'a> {
    pub name: &'a str,
    pub thread: Option<i64>,
    pub time: i64,
    pub connection: Option<i64>,
}

/// It is given events in order of time.
#[derive(Default)]
pub struct Launches {
    by_flow: Join,
    by_connection: Join,
    now: i64,
    /// The tasks that start now, until a flow ends on them.
    starting: Vec<(Lane, Waiting)>,
    count: u64,
}

impl Launches {
    fn advance(&mut self, time: i64) -> Result<(), SpillError> {
        if std::mem::replace(&mut self.now, time) != time { self.give_up_on_flows() } else { Ok(()) }
    }

    fn give_up_on_flows(&mut self) -> Result<(), SpillError> {
        for (_, task) in self.starting.drain(..) {
            self.by_connection.add_by_connection(task)?;
        }
        Ok(())
    }

    fn launch(&mut self, thread: Option<i64>, time: i64, is_exact: bool) -> Option<Launch> {
        self.count += 1;
        Some(Launch { number: self.count, thread: thread?, time, is_exact })
    }

    pub fn task(&mut self, lane: Lane, time: i64, item: Item, connection: Option<i64>) -> Result<(), SpillError> {
        self.advance(time)?;
        self.starting.push((lane, Waiting { item, connection }));
        Ok(())
    }

    pub fn call(&mut self, call: ApiCall) -> Result<(), SpillError> {
        let launch = self.launch(call.thread, call.time, call.name == "Node@launch");
        match (call.connection, launch) {
            (Some(id @ 0..), Some(launch)) => self.by_connection.add_launch((id, 0), launch),
            _ => Ok(()),
        }
    }

    pub fn flow_start(&mut self, id: FlowId, thread: Option<i64>, time: i64) -> Result<(), SpillError> {
        self.advance(time)?;
        let Some(launch) = self.launch(thread, time, true) else { return Ok(()) };
        self.by_flow.add_launch(id.0, launch)
    }

    pub fn flow_end(&mut self, id: FlowId, lane: Lane, time: i64) -> Result<(), SpillError> {
        self.advance(time)?;
        let mut here = (0..self.starting.len()).filter(|&index| self.starting[index].0 == lane);
        // Of two tasks in one place, a flow could mean either.
        let (Some(only), None) = (here.next(), here.next()) else { return Ok(()) };
        let (_, task) = self.starting.remove(only);
        self.by_flow.add_task(id.0, task)
    }

    pub fn resolve(
        mut self,
        clock: &Clock,
        owner: ProcessId,
        builder: &mut Builder,
        tasks: &mut Tasks,
        diagnostics: &mut Diagnostics,
    ) -> Result<(), ImportError> {
        self.give_up_on_flows()?;
        let first_launch = tasks.reserve_launches(self.count);
        let mut outlet = Outlet { clock, owner, first_launch, builder, tasks, diagnostics };
        self.by_flow.finish(|task, launch| match launch {
            Some(_) => outlet.take(task, launch, "HostToDevice"),
            None => self.by_connection.add_by_connection(task.clone()),
        })?;
        Ok(self.by_connection.finish(|task, launch| outlet.take(task, launch, "CANN"))?)
    }
}

/// Passes on a task whose launch has a time on the clock of the marks. Any other goes straight to the timeline.
struct Outlet<'a> {
    clock: &'a Clock,
    owner: ProcessId,
    first_launch: u64,
    builder: &'a mut Builder,
    tasks: &'a mut Tasks,
    diagnostics: &'a mut Diagnostics,
}

impl Outlet<'_> {
    fn take(&mut self, task: &Waiting, launch: Option<Launch>, method: &str) -> Result<(), SpillError> {
        let Waiting { item, connection } = task;
        let launch = launch.map(|launch| Launch { number: self.first_launch + launch.number, ..launch });
        let meta = &self.builder.meta;
        let kernel = self.tasks.new_kernel();
        self.diagnostics.record("KERNEL_RESOLVE", || {
            let stream = if let Body::Device(task) = &item.body { task.stream } else { None };
            json!({
                "kernel": kernel, "name": &meta.texts[item.name], "device": meta[meta[item.track].process].device,
                "stream": stream, "connection_id": connection, "launch": launch.map(|launch| launch.number),
                "method": launch.map(|_| method), "result": if launch.is_some() { "FOUND" } else { "NOT_FOUND" },
            })
        });
        let Some(launch) = launch else { return self.builder.push(item) };

        let time = self.clock.convert(launch.time);
        self.diagnostics.record("CLOCK_CONVERT", || {
            json!({
                "launch": launch.number, "source_ns": launch.time, "raw_ns": self.clock.raw(launch.time).map(|raw| raw.0),
                "converted_ns": time.map(|time| time.0), "reason": self.clock.failure(),
            })
        });
        let Some(time) = time else { return self.builder.push(item) };

        self.diagnostics.count("successful_clock_conversions");
        self.diagnostics.count("converted_launches");
        self.diagnostics.record("HOST_TO_DEVICE", || {
            json!({
                "stage": "converted_launch", "kernel": kernel, "launch": launch.number, "thread": launch.thread,
                "time_ns": time.0,
            })
        });
        let track = self.builder.meta.track(self.owner, TrackKind::Thread(launch.thread));
        self.tasks.push(Task { kernel, launch: launch.number, track, time }, item)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn different_flows_have_different_keys_whose_last_bit_is_free() {
        let powers = [0, 1, 62, 63, 64, 80, 125, 126, 127].map(|power| (1u128 << power).to_string());
        let texts = powers.iter().map(String::as_str).chain(["0", "-1", "", "a-1", "a-2"]);
        let keys: BTreeSet<Key> = texts.map(|text| FlowId::of(text).0).collect();
        assert_eq!(keys.len(), 14);
        assert!(keys.iter().all(|key| key.1 % 2 == 0));
    }
}
