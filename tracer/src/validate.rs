//! Proves the Ascend chain on a live job: two captures in a row, each joined to msprof's export and checked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde_json::Value;

use crate::correlate::RECORDS;
use crate::libraries::{DEFAULT_SETS, Wanted};
use crate::session::destination::Destination;
use crate::session::recorder::{self, News, Plan, Subject};
use crate::target::selection::Selector;
use crate::timeline::{Body, QueueSide, Timeline};
use crate::{export, input, output};

const POSITIVE: [&str; 10] = [
    "kineto_correlations_captured",
    "enqueue_marks",
    "dequeue_marks",
    "successful_clock_conversions",
    "converted_launches",
    "raw_host_to_device",
    "KERNEL_RESOLVE",
    "MATCH_BEGIN",
    "FOUND",
    "final_links",
];

pub struct Options {
    pub pid: u32,
    pub output: PathBuf,
    pub msprof: Option<PathBuf>,
    pub duration: Duration,
    pub operators: Vec<String>,
    /// How long an export that covers a capture may take to appear.
    pub patience: Duration,
}

pub enum Verdict {
    Pass,
    /// The first broken link.
    Fail(String),
    /// The host's half holds, and there is no device timeline for the other.
    NotRun(String),
}

/// Returns the verdict and the new folder that holds the artifacts.
pub fn run(options: &Options, mut tell: impl FnMut(News)) -> anyhow::Result<(Verdict, PathBuf)> {
    let stamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace([':', '-', '.'], "");
    let folder = options.output.join(format!("run_{stamp}_{}", std::process::id()));
    output::create_dir(&folder)?;
    let (mut verdict, mut earlier) = (Verdict::Pass, None);
    for number in 0..2 {
        let trace = folder.join(format!("trace_{number}.json"));
        let destination = Destination::new(&trace)?;
        let wanted = Wanted {
            sets: DEFAULT_SETS.into_iter().chain(["aten"]).collect(),
            operators: options.operators.clone(),
            ..Wanted::default()
        };
        // A pause would leave links broken for no fault of the chain's.
        let plan = Plan {
            wanted,
            duration: Some(options.duration),
            max_overhead: Some(1.0),
            ring_bytes: 64 << 20,
            ..Plan::default()
        };
        let mut recorded =
            recorder::record(Subject::Running(Selector::Pids(vec![options.pid])), plan, &destination, &mut tell)?;
        for warning in recorded.closing.wait() {
            tell(News::Warning(warning));
        }
        recorded.failure.map_or(Ok(()), Err)?;
        let mut inputs = vec![destination.shown().to_owned()];
        let exported = options.msprof.as_ref().map(|msprof| await_export(&inputs[0], msprof, options.patience));
        inputs.extend(options.msprof.clone().filter(|_| matches!(exported, Some(Ok(true)))));
        let diagnostics = folder.join("diagnostics");
        let timeline =
            input::load(&inputs, &input::Options { diagnostics: Some(diagnostics.clone()), ..Default::default() })?;
        export::write(&timeline, &trace, &export::Options::default())?;
        let outcome = match (check_host(&timeline), exported) {
            (Err(why), _) | (_, Some(Err(why))) => Verdict::Fail(why),
            (_, None) => Verdict::NotRun("no --msprof-dir was given".into()),
            (_, Some(Ok(false))) => Verdict::NotRun("--msprof-dir holds no msprof export".into()),
            _ => check_device(&timeline)
                .and_then(|()| check_diagnostics(&diagnostics, &trace, &mut earlier))
                .map_or_else(Verdict::Fail, |()| Verdict::Pass),
        };
        verdict = match (verdict, outcome) {
            (Verdict::Fail(why), _) => Verdict::Fail(why),
            (_, Verdict::Fail(why)) => Verdict::Fail(format!("capture {number}: {why}")),
            (Verdict::Pass, other) | (other, _) => other,
        };
    }
    Ok((verdict, folder))
}

/// Waits until the folder has an export that links a task of this recording. Says whether it has any export.
fn await_export(recording: &Path, folder: &Path, patience: Duration) -> Result<bool, String> {
    let (began, inputs) = (Instant::now(), [recording.to_owned(), folder.to_owned()]);
    loop {
        let loaded = input::load(&inputs, &input::Options::default());
        if began.elapsed() >= patience || loaded.as_ref().is_ok_and(|timeline| check_device(timeline).is_ok()) {
            return match loaded {
                Err(input::InputError::EmptyFolder(_)) => Ok(false),
                Err(_) if !folder.exists() => Ok(false),
                loaded => loaded.map(|_| true).map_err(|error| error.to_string().replace("\n  ", ". ")),
            };
        }
        std::thread::sleep(Duration::from_millis(250));
    }
}

fn need(holds: bool, why: impl Into<String>) -> Result<(), String> {
    if holds { Ok(()) } else { Err(why.into()) }
}

fn any(timeline: &Timeline, is_it: impl Fn(&Body) -> bool) -> bool {
    timeline.items().flatten().any(|item| is_it(&item.body))
}

fn check_host(timeline: &Timeline) -> Result<(), String> {
    let has = |side, with_operator: bool| {
        any(
            timeline,
            |body| matches!(body, Body::Queue(task) if task.side == side && (!with_operator || task.external_id.is_some())),
        )
    };
    need(
        any(timeline, |body| matches!(body, Body::Operator { .. })),
        "no operator was recorded; is the job running steps?",
    )?;
    need(
        has(QueueSide::Enqueue, false),
        "operator → enqueue is broken: nothing was enqueued; is TASK_QUEUE_ENABLE 0?",
    )?;
    need(has(QueueSide::Enqueue, true), "operator → enqueue is broken: no enqueue lies inside an operator")?;
    need(has(QueueSide::Dequeue, true), "enqueue → dequeue is broken: no dequeue has its enqueue")
}

fn check_device(timeline: &Timeline) -> Result<(), String> {
    need(any(timeline, |body| matches!(body, Body::Device(_))), "the msprof export has no device task")?;
    let is_linked = any(timeline, |body| matches!(body, Body::Device(task) if task.external_id.is_some()));
    let why = timeline.meta.warnings.iter().find_map(|warning| warning.split_once("are not linked: "));
    let why = why.map_or(
        "no task's launch lies in exactly one dequeue; the export must cover the capture, with HostToDevice flows",
        |it| it.1,
    );
    need(is_linked, format!("dequeue → launch → device task is broken: {why}"))
}

/// What must stay as it is: a session's number, and a digest of each of its files.
type Artifacts = (u64, BTreeMap<PathBuf, u32>);

fn digests(paths: impl IntoIterator<Item = PathBuf>) -> Result<BTreeMap<PathBuf, u32>, String> {
    let digest = |path: PathBuf| {
        fs::read(&path)
            .map(|bytes| (path.clone(), crc32fast::hash(&bytes)))
            .map_err(|error| format!("{}: {error}", path.display()))
    };
    paths.into_iter().map(digest).collect()
}

fn check_diagnostics(folder: &Path, trace: &Path, earlier: &mut Option<Artifacts>) -> Result<(), String> {
    let log = File::open(folder.join("diagnostics.jsonl"))
        .map_err(|error| format!("the diagnostics were not written: {error}"))?;
    let (mut session, mut kinds, mut summaries, mut chains) =
        (0, BTreeSet::new(), Vec::new(), BTreeMap::<_, [Option<Value>; 4]>::new());
    for record in
        BufReader::new(log).lines().map_while(Result::ok).filter_map(|line| serde_json::from_str::<Value>(&line).ok())
    {
        let (number, kind) = (
            record["session"].as_u64().unwrap_or(0),
            record["record"].as_str().unwrap_or_default().trim_start_matches("ACLPROF_"),
        );
        if std::mem::replace(&mut session, number) != number {
            (kinds, summaries, chains) = Default::default();
        }
        kinds.insert(kind.to_owned());
        summaries.extend((kind == "CORRELATION_SUMMARY").then(|| record["counters"].clone()));
        let stage =
            ["HOST_TO_DEVICE", "KERNEL_RESOLVE", "MATCH_RESULT", "LINK"].iter().position(|stage| *stage == kind);
        if let Some((stage, key)) = stage.zip(record["kernel"].as_u64().zip(record["launch"].as_u64())) {
            chains.entry(key).or_default()[stage] =
                Some(record[if kind == "LINK" { "linked_correlation_id" } else { "kineto" }].clone());
        }
    }
    RECORDS
        .iter()
        .try_for_each(|kind| need(kinds.contains(*kind), format!("the diagnostics have no {kind} record")))?;
    need(summaries.len() == 1, "the diagnostics do not have exactly one summary")?;
    POSITIVE
        .iter()
        .try_for_each(|name| need(summaries[0][name].as_u64() > Some(0), format!("the counter {name} is zero")))?;
    let agrees = |chain: &[Option<Value>; 4]| matches!(chain, [Some(_), Some(_), Some(matched), Some(linked)] if matched.is_u64() && matched == linked);
    need(chains.values().any(agrees), "no chain's launch, resolution, match and link agree")?;

    let is_own = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&format!("session_{session}_")))
    };
    let own = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .find(is_own)
        .ok_or("the session has no folder")?;
    let manifest: Value = fs::read(own.join("manifest.json"))
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .ok_or("the session has no manifest")?;
    let files = manifest["files"].as_array().filter(|files| !files.is_empty()).ok_or("the manifest lists no file")?;
    need(files.iter().all(|file| file["copied"] == true), "an input could not be copied")?;
    let copies = files.iter().map(|file| own.join(file["path"].as_str().unwrap_or_default()));
    let artifacts = digests(copies.chain([own.join("manifest.json"), trace.to_owned()]))?;
    let Some((before, first)) = earlier.replace((session, artifacts)) else { return Ok(()) };
    need(before < session, "the session's number did not rise")?;
    need(digests(first.keys().cloned())? == first, "the first capture's artifacts changed")
}
