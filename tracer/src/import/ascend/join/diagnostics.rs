//! A record of each step of the Ascend correlation. Off, it does no work. On, it changes no result.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::os::output::{self, OutputFile};
use crate::target::files::open_regular;

pub const RECORDS: [&str; 13] = [
    "CLOCK_REFERENCE",
    "CLOCK_CONVERT",
    "KINETO_STACK",
    "TASK_QUEUE_MARK",
    "ENQUEUE",
    "DEQUEUE",
    "KERNEL_RESOLVE",
    "HOST_TO_DEVICE",
    "MATCH_BEGIN",
    "MATCH_CANDIDATE",
    "MATCH_RESULT",
    "LINK",
    "CORRELATION_SUMMARY",
];
const COUNTERS: [&str; 10] = [
    "kineto_correlations_captured",
    "enqueue_marks",
    "dequeue_marks",
    "successful_clock_conversions",
    "converted_launches",
    "raw_host_to_device",
    "FOUND",
    "NOT_FOUND",
    "AMBIGUOUS",
    "final_links",
];
pub const DIAGNOSTICS_LOG: &str = "diagnostics.jsonl";
/// torch_npu's own switches.
const DEBUG_VARIABLE: &str = "TORCH_NPU_ACLPROF_CORRELATION_DEBUG";
const FOLDER_VARIABLE: &str = "TORCH_NPU_ACLPROF_DIAGNOSTICS_DIR";

#[derive(Default)]
pub struct Diagnostics(Option<Box<Session>>);

struct Session {
    number: u128,
    log: BufWriter<Box<dyn Write>>,
    counters: BTreeMap<&'static str, u64>,
    /// Where the copies go, and the manifest's entry for each.
    folder: Option<PathBuf>,
    files: Vec<Value>,
}

fn warn(number: u128, error: impl Display) {
    let record = json!({"record": "ACLPROF_DIAGNOSTIC_WARNING", "session": number.max(1), "error": error.to_string()});
    let _ = writeln!(io::stderr(), "{record}");
}

impl Diagnostics {
    /// On if a folder is given, or if the debug variable is exactly `1`.
    pub fn new(folder: Option<&Path>) -> Self {
        if folder.is_none() && std::env::var_os(DEBUG_VARIABLE).is_none_or(|value| value != "1") {
            return Self(None);
        }
        let folder = folder
            .map(PathBuf::from)
            .or_else(|| std::env::var_os(FOLDER_VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from));
        Self(Session::open(folder.as_deref()).map(Box::new).map_err(|error| warn(0, error)).ok())
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub fn fail(&mut self, error: impl Display) {
        if let Some(session) = self.0.take() {
            warn(session.number, &error);
        }
    }

    #[inline]
    pub fn count(&mut self, counter: &'static str) {
        if let Some(session) = &mut self.0 {
            *session.counters.entry(counter).or_default() += 1;
        }
    }

    #[inline]
    pub fn record(&mut self, name: &'static str, fields: impl FnOnce() -> Value) {
        self.count(name);
        let Some(session) = &mut self.0 else { return };
        let fields = fields().to_string();
        if let Err(error) =
            writeln!(session.log, "{{\"record\":\"ACLPROF_{name}\",\"session\":{},{}", session.number, &fields[1..])
        {
            self.fail(error);
        }
    }

    /// Keeps a copy of an input, at this path within the session's folder.
    pub fn keep(&mut self, source: &Path, relative: &Path) {
        let Some((session, target)) = self
            .0
            .as_mut()
            .and_then(|it| it.folder.as_ref().map(|folder| folder.join(relative)).map(|target| (it, target)))
        else {
            return;
        };
        let error =
            open_regular(source).and_then(|mut file| write(&target, |copy| io::copy(&mut file, copy).map(drop))).err();
        if let Some(error) = &error {
            warn(session.number, format_args!("cannot copy {}: {error}", source.display()));
        }
        let (source, path) = (source.to_string_lossy(), relative.to_string_lossy());
        let message = error.as_ref().map(io::Error::to_string).unwrap_or_default();
        session.files.push(json!({"source": source, "path": path, "copied": error.is_none(), "error": message}));
    }

    pub fn finish(mut self) {
        let Some(session) = &mut self.0 else { return };
        session.counters.insert("CORRELATION_SUMMARY", 1);
        let mut counters: BTreeMap<String, u64> =
            session.counters.iter().map(|(&name, &count)| (name.into(), count)).collect();
        // torch_npu's validation looks for each record's count under the record's whole name.
        counters.extend(RECORDS.map(|name| (format!("ACLPROF_{name}"), session.counters[name])));
        self.record("CORRELATION_SUMMARY", || json!({"counters": counters}));
        let Some(session) = &mut self.0 else { return };
        let manifest = json!({"session": session.number, "files": session.files});
        let written = session
            .folder
            .iter()
            .try_for_each(|folder| write(&folder.join("manifest.json"), |file| writeln!(file, "{manifest:#}")));
        if let Err(error) = written.and_then(|()| session.log.flush()) {
            self.fail(error);
        }
    }
}

fn write(path: &Path, fill: impl FnOnce(&mut OutputFile) -> io::Result<()>) -> io::Result<()> {
    output::create_dir(path.parent().unwrap_or(path)).map_err(io::Error::other)?;
    let mut file = OutputFile::create(path).map_err(io::Error::other)?;
    fill(&mut file)?;
    file.commit().map_err(io::Error::other)
}

impl Session {
    fn open(folder: Option<&Path>) -> io::Result<Self> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let counters = RECORDS.into_iter().chain(COUNTERS).map(|name| (name, 0)).collect();
        let Some(folder) = folder else {
            // With no folder to count in, the clock keeps the numbers rising.
            return Ok(Self {
                number: now.as_micros(),
                log: BufWriter::new(Box::new(io::stderr())),
                counters,
                folder: None,
                files: Vec::new(),
            });
        };
        output::create_dir(folder).map_err(io::Error::other)?;
        let log = output::append(&folder.join(DIAGNOSTICS_LOG)).map_err(io::Error::other)?;
        // Held until the end, so that sessions neither share a number nor mix their lines.
        log.lock()?;
        let number = |name: &str| name.strip_prefix("session_")?.split('_').next()?.parse::<u64>().ok();
        let last = folder.read_dir()?.flatten().filter_map(|entry| number(entry.file_name().to_str()?)).max();
        let number = u128::from(last.unwrap_or(0).saturating_add(1));
        let own = folder.join(format!("session_{number}_{:x}", now.as_nanos()));
        output::create_dir(&own).map_err(io::Error::other)?;
        Ok(Self { number, log: BufWriter::new(Box::new(log)), counters, folder: Some(own), files: Vec::new() })
    }
}
