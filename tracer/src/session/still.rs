//! A snapshot on its own: two looks, as a recording.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::describe;
use super::destination::Destination;
use super::looks::Looks;
use super::recorder::{self, Plan, RecordError, Subject};
use crate::capture::{self, Closing, Loaded, clock};
use crate::libraries::Wanted;
use crate::output::OutputError;
use crate::recording::{Record, Sink};
use crate::target::family::Family;
use crate::target::selection::Selector;

/// A rank that spins in a wait looks the same whether or not the waits end. So where probes can be placed, the
/// calls between the looks are recorded too.
pub fn take(
    selector: Selector,
    start_at: Option<SystemTime>,
    interval: Duration,
    may_probe: bool,
    destination: &Destination,
) -> Result<Option<Closing>, RecordError> {
    const RING_BYTES: u32 = 8 << 20;
    let trial = capture::Options { ring_bytes: 1 << 16, idle_wait: interval, empty_programs: false };
    if may_probe && Loaded::new(trial).is_ok() {
        let wanted = Wanted { sets: ["nccl", "ucc", "acl", "torch", "sync"].into(), lean: true, ..Wanted::default() };
        let (duration, ring_bytes) = (Some(interval), RING_BYTES);
        let plan = Plan { wanted, duration, start_at, ring_bytes, looks: true, is_still: true, ..Plan::default() };
        let recorded = recorder::record(Subject::Running(selector), plan, destination, |_| {})?;
        return recorded.failure.map_or(Ok(Some(recorded.closing)), |failure| Err(failure.into()));
    }
    let processes: Vec<_> = (1..).zip(selector.resolve(&Family::now())?.into_iter().map(Arc::new)).collect();
    std::thread::sleep(start_at.and_then(|time| time.duration_since(SystemTime::now()).ok()).unwrap_or_default());
    let (mut looks, mut ids, mut records) =
        (Looks::default(), processes.len() as u32 + 1.., vec![Record::Host(describe::host())]);
    records.extend(processes.iter().filter_map(|(id, process)| describe::process(*id, process)).map(Record::Process));
    for pause in [interval, Duration::ZERO] {
        records.extend(looks.ask(&processes, || ids.next().unwrap_or(0)));
        records.extend(looks.wait());
        std::thread::sleep(pause);
    }
    let mut writer = destination.open()?;
    records
        .iter()
        .chain([&Record::End { time: clock::now(), overhead: None }])
        .for_each(|record| writer.record(record));
    writer.finish().map_err(OutputError::at(destination.shown()))?;
    Ok(None)
}
