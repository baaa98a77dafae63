//! Whose profile it is. The timeline does not say, but the files around it do.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::import::walk::start;
use crate::target::files::open_regular;

#[derive(Debug, Default)]
pub struct Owner {
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    pub host: Option<String>,
}

impl Owner {
    /// `timeline` is `ASCEND_PROFILER_OUTPUT/trace_view.json` or `PROF_*/mindstudio_profiler_output/msprof_*.json`, in
    /// torch_npu's folder or alone.
    pub fn of(timeline: &Path) -> Self {
        let timeline = std::path::absolute(timeline).unwrap_or_default();
        let is_export = timeline.parent().is_some_and(|folder| name(folder) == "mindstudio_profiler_output");
        let mut owner = Self::default();
        for folder in timeline.ancestors().skip(1).take(if is_export { 3 } else { 2 }) {
            let metadata = read(&folder.join("profiler_metadata.json"));
            let msprof = read(&only(folder, "PROF_").unwrap_or(folder.into()).join("host/info.json"));
            owner.rank = owner.rank.or_else(|| rank_in(folder));
            owner.rank = owner.rank.or(number(&metadata["distributed_args"]["rank"])).or(number(&msprof["rank_id"]));
            owner.world_size = owner.world_size.or(number(&metadata["distributed_args"]["world_size"]));
            owner.host = owner.host.or(msprof["hostname"].as_str().map(Into::into));
        }
        owner
    }
}

/// By torch_npu's `profiler_info_3.json`.
fn rank_in(folder: &Path) -> Option<u32> {
    let info = only(folder, "profiler_info")?;
    let by_name = name(&info).strip_prefix("profiler_info_").and_then(|rest| rest.strip_suffix(".json")?.parse().ok());
    by_name.or_else(|| number(&read(&info)["rank_id"]))
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The entry whose name starts so, unless there are several.
fn only(folder: &Path, start: &str) -> Option<PathBuf> {
    let mut found =
        folder.read_dir().ok()?.flatten().map(|entry| entry.path()).filter(|path| name(path).starts_with(start));
    found.next().filter(|_| found.next().is_none())
}

/// Null if it cannot be read.
fn read(path: &Path) -> Value {
    let mut text = Vec::new();
    let _ = open_regular(path).and_then(|file| file.take(16 << 20).read_to_end(&mut text));
    serde_json::from_slice(&text[start(&text)..]).unwrap_or_default()
}

/// msprof writes -1 where it has none.
fn number(value: &Value) -> Option<u32> {
    value.as_str().map_or_else(|| value.as_u64()?.try_into().ok(), |text| text.parse().ok())
}
