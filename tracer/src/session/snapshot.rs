//! A snapshot on its own: two looks, as a recording. Probes are placed only where those cannot decide.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use super::catalog::Catalog;
use super::destination::Destination;
use super::looks::Looks;
use super::recorder::{RecordError, TICK, settle};
use super::stops::Stops;
use super::survey::Request;
use super::{Session, Settings, describe};
use crate::capture::{self, Closing, Loaded, clock};
use crate::libraries::Wanted;
use crate::os::output::OutputError;
use crate::recording::{ProcessRecord, Record, Sink, Writer};
use crate::target::family::Family;
use crate::target::process::Process;
use crate::target::selection::Selector;
use crate::timeline::Standing;
use crate::timeline::history::History;
use crate::timeline::snapshot::Look;

/// However long the interval, the second look comes within this, and tells whether the rest needs probes.
const FIRST_INTERVAL: Duration = Duration::from_secs(1);

/// What has been seen of one process.
#[derive(Default)]
struct Sighting {
    record: ProcessRecord,
    looks: Vec<Look>,
}

pub fn take(
    selector: Selector,
    start_at: Option<SystemTime>,
    interval: Duration,
    may_probe: bool,
    destination: &Destination,
) -> Result<Closing, RecordError> {
    let family = Family::now();
    let targets: Vec<_> = selector.resolve(&family)?.iter().map(|process| process.pid).collect();
    sleep(start_at.and_then(|time| time.duration_since(SystemTime::now()).ok()).unwrap_or_default());
    let mut records = vec![Record::Host(describe::host())];
    let mut looks = Looks::default();
    let mut ids = 0;
    let mut new_id = || {
        ids += 1;
        ids
    };
    let first_interval = interval.min(FIRST_INTERVAL);
    looks.add(targets.clone(), &mut new_id);
    for pause in [first_interval, Duration::ZERO] {
        looks.add(Family::now().descendants(&targets), &mut new_id);
        looks.ask_again();
        records.extend(looks.wait());
        // A look is dated from its start, so the time that the last one took counts towards the pause.
        let began = records.iter().filter_map(Record::time).max().unwrap_or_else(clock::now);
        sleep(pause.saturating_sub(Duration::from_nanos(clock::now().0.saturating_sub(began.0))));
    }
    let mut writer = destination.open()?;
    for record in &records {
        writer.record(record);
    }

    let mut undecided = undecided(&records);
    undecided.retain(|record| may_probe && targets.contains(&record.pid));
    let options = capture::Options { ring_bytes: 8 << 20, idle_wait: TICK, empty_programs: false };
    // Where eBPF cannot be had, the report says what the looks leave open.
    let loaded = if undecided.is_empty() { None } else { Loaded::new(options).ok().filter(Loaded::can_probe) };
    let (writer, closing) = match loaded {
        Some(loaded) => {
            let processes = undecided.into_iter().filter_map(|it| Some((looks.process(it.id)?.clone(), it))).collect();
            probe(loaded, writer, processes, interval, &mut looks)?
        }
        None => {
            if interval > first_interval {
                sleep(interval - first_interval);
                looks.ask_again();
            }
            for record in looks.wait() {
                writer.record(&record);
            }
            writer.record(&Record::End { time: clock::now(), overhead: None });
            (writer, Closing::default())
        }
    };
    writer.finish().map_err(OutputError::at(destination.shown()))?;
    Ok(closing)
}

/// The processes that look the same whether or not their waits end: they spin or poll inside a library, and no count
/// shows either that they have moved or that they wait for a peer.
fn undecided(records: &[Record]) -> Vec<ProcessRecord> {
    let mut sightings: BTreeMap<u32, Sighting> = BTreeMap::new();
    for record in records {
        match record {
            Record::Process(record) => sightings.entry(record.id).or_default().record = record.clone(),
            Record::Look { process, look } => sightings.entry(*process).or_default().looks.push((**look).clone()),
            _ => {}
        }
    }
    let last_looks: Vec<_> = sightings.values().filter_map(|sighting| sighting.looks.last()).collect();
    let is_undecided = |sighting: &&Sighting| {
        let [first, last] = &sighting.looks[..] else { return false };
        let mut waiting = last.callers().filter(|thread| thread.inside.is_some());
        let may_have_moved =
            waiting.any(|it| first.threads.iter().all(|was| was.tid != it.tid || it.has_run_since(was)));
        let is_ahead = last_looks.iter().any(|peer| is_ahead_of(last, peer));
        let has_pending = last.has_work_in_flight() || last.histories().any(History::has_pending);
        let has_moved = first.counts() != last.counts() || last.has_flowed_since(first);
        last.has_library && may_have_moved && !has_moved && !has_pending && !is_ahead
    };
    sightings.values().filter(is_undecided).map(|sighting| sighting.record.clone()).collect()
}

fn is_ahead_of(own: &Look, peer: &Look) -> bool {
    for mine in &own.members {
        let is_fellow = |it: &&Standing| {
            let is_same = (&it.library, it.id, it.fingerprint) == (&mine.library, mine.id, mine.fingerprint);
            is_same && it.rank != mine.rank
        };
        for theirs in peer.members.iter().filter(is_fellow) {
            let has_fewer =
                |(series, count)| theirs.enqueued().any(|(other, enqueued)| other == series && enqueued < count);
            if mine.is_unique && mine.enqueued().any(has_fewer) {
                return true;
            }
        }
    }
    false
}

/// Records the calls of these processes for an interval, and then looks once more.
fn probe(
    loaded: Loaded,
    writer: Writer,
    processes: Vec<(Arc<Process>, ProcessRecord)>,
    interval: Duration,
    looks: &mut Looks,
) -> Result<(Writer, Closing), RecordError> {
    let stops = Stops::new()?;
    let wanted = Wanted { lean: true, ..Wanted::sets_where(|set| set.shows_progress) };
    let mut session = Session::start(loaded, writer, Catalog::new(wanted), Family::now(), Settings::default())?;
    for (process, record) in processes {
        session.admit(process.clone(), record);
        session.surveyor.ask(Request::new(process));
    }
    // What was seen so far is worth a verdict, whatever becomes of the probes.
    if settle(&mut session, &stops).is_ok() {
        session.go_live();
        let began = Instant::now();
        while began.elapsed() < interval && stops.within(TICK).is_none() {
            session.poll();
        }
    }
    drop(stops);
    session.stop();
    looks.ask_again();
    session.record_all(looks.wait());
    let (writer, _, closing) = session.finish();
    Ok((writer, closing))
}
