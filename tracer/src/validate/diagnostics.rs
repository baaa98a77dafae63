//! Checks that the diagnostics of a join are complete, agree with each other, and leave those of an earlier one alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::import::ascend::join::{DIAGNOSTICS_LOG, RECORDS};

const POSITIVE_COUNTERS: [&str; 10] = [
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

/// What a later capture must leave as it is.
pub struct Artifacts {
    session: u64,
    digests: BTreeMap<PathBuf, u32>,
}

/// The log's records of its latest session.
#[derive(Default)]
struct Session {
    number: u64,
    kinds: BTreeSet<String>,
    summaries: Vec<Value>,
    /// By kernel and launch.
    chains: BTreeMap<(u64, u64), Chain>,
}

#[derive(Default)]
struct Chain {
    is_launched: bool,
    is_resolved: bool,
    matched: Option<u64>,
    linked: Option<u64>,
}

impl Chain {
    fn agrees(&self) -> bool {
        self.is_launched && self.is_resolved && self.matched.is_some() && self.matched == self.linked
    }
}

impl Session {
    fn latest(folder: &Path) -> Result<Self, String> {
        let log = File::open(folder.join(DIAGNOSTICS_LOG))
            .map_err(|error| format!("the diagnostics were not written: {error}"))?;
        let mut session = Self::default();
        for line in BufReader::new(log).lines().map_while(Result::ok) {
            let Ok(record) = serde_json::from_str::<Value>(&line) else { continue };
            let number = record["session"].as_u64().unwrap_or(0);
            if number != session.number {
                session = Self { number, ..Self::default() };
            }
            session.add(&record);
        }
        Ok(session)
    }

    fn add(&mut self, record: &Value) {
        let kind = record["record"].as_str().unwrap_or_default().trim_start_matches("ACLPROF_");
        self.kinds.insert(kind.to_owned());
        if kind == "CORRELATION_SUMMARY" {
            self.summaries.push(record["counters"].clone());
        }
        let Some(key) = record["kernel"].as_u64().zip(record["launch"].as_u64()) else { return };
        let chain = self.chains.entry(key).or_default();
        match kind {
            "HOST_TO_DEVICE" => chain.is_launched = true,
            "KERNEL_RESOLVE" => chain.is_resolved = true,
            "MATCH_RESULT" => chain.matched = record["kineto"].as_u64(),
            "LINK" if record["result"] == "FOUND" => chain.linked = record["linked_correlation_id"].as_u64(),
            _ => {}
        }
    }

    fn check(&self) -> Result<(), String> {
        if let Some(kind) = RECORDS.iter().find(|kind| !self.kinds.contains(**kind)) {
            return Err(format!("the diagnostics have no {kind} record"));
        }
        let [counters] = &self.summaries[..] else {
            return Err("the diagnostics do not have exactly one summary".into());
        };
        if let Some(name) = POSITIVE_COUNTERS.iter().find(|name| counters[name].as_u64().unwrap_or(0) == 0) {
            return Err(format!("the counter {name} is zero"));
        }
        if !self.chains.values().any(Chain::agrees) {
            return Err("no chain's launch, resolution, match and link agree".into());
        }
        Ok(())
    }

    /// Its manifest, and the copies of the inputs that this lists.
    fn files(&self, folder: &Path) -> Result<Vec<PathBuf>, String> {
        let prefix = format!("session_{}_", self.number);
        let mut entries = fs::read_dir(folder).map_err(|error| format!("{}: {error}", folder.display()))?.flatten();
        let own = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        let own = own.ok_or("the session has no folder")?.path();
        let path = own.join("manifest.json");
        let bytes = fs::read(&path).unwrap_or_default();
        let manifest: Value = serde_json::from_slice(&bytes).map_err(|_| "the session has no manifest")?;
        let listed =
            manifest["files"].as_array().filter(|files| !files.is_empty()).ok_or("the manifest lists no file")?;
        let mut files = vec![path];
        for file in listed {
            if file["copied"] != true {
                return Err("an input could not be copied".into());
            }
            files.push(own.join(file["path"].as_str().unwrap_or_default()));
        }
        Ok(files)
    }
}

fn digests<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<BTreeMap<PathBuf, u32>, String> {
    let mut digests = BTreeMap::new();
    for path in paths {
        let bytes = fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
        digests.insert(path.clone(), crc32fast::hash(&bytes));
    }
    Ok(digests)
}

/// `earlier` has the artifacts of the capture before, and gets those of this one.
pub fn check(folder: &Path, trace: &Path, earlier: &mut Option<Artifacts>) -> Result<(), String> {
    let session = Session::latest(folder)?;
    session.check()?;
    let mut files = session.files(folder)?;
    files.push(trace.to_owned());
    let artifacts = Artifacts { session: session.number, digests: digests(&files)? };
    let Some(first) = earlier.replace(artifacts) else { return Ok(()) };
    if session.number <= first.session {
        return Err("the session's number did not rise".into());
    }
    if digests(first.digests.keys())? != first.digests {
        return Err("the first capture's artifacts changed".into());
    }
    Ok(())
}
