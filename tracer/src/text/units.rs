//! Quantities as users write them, and as they are shown.

use std::time::Duration;

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let bare = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = bare.or_else(|| humantime::parse_duration(text).ok()).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| "give a time such as 10s, 500ms or 2m".into())
}

/// A percentage, as a share of 1.
pub fn share(text: &str) -> Result<f64, String> {
    let percent =
        text.trim_end_matches('%').trim().parse::<f64>().ok().filter(|percent| *percent > 0.0 && *percent <= 100.0);
    percent.map(|percent| percent / 100.0).ok_or_else(|| "give a percentage above 0 and up to 100, such as 2%".into())
}

pub fn size(text: &str) -> Result<u64, String> {
    text.parse::<bytesize::ByteSize>().map(|size| size.0).map_err(|_| "give a size such as 16MiB".into())
}

/// The kernel wants a power of two, and a page at least.
pub fn ring_size(text: &str) -> Result<u32, String> {
    let bytes = Some(size(text)?).filter(|bytes| (1..=1 << 30).contains(bytes)).ok_or("give a size up to 1GiB")?;
    Ok((bytes as u32).next_power_of_two().max(rustix::param::page_size() as u32))
}

pub fn show_bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

pub fn show_nanos(nanos: f64) -> String {
    match nanos.abs() {
        1e9.. => format!("{:.1} s", nanos / 1e9),
        1e6.. => format!("{:.1} ms", nanos / 1e6),
        _ => format!("{:.1} µs", nanos / 1e3),
    }
}

/// A share of 1, as `44%`.
pub fn show_share(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// Sorted numbers as `0-3,7`.
pub fn show_runs(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|number, next| number.checked_add(1) == Some(*next)).map(|run| match run {
        [only] => only.to_string(),
        _ => format!("{}-{}", run[0], run[run.len() - 1]),
    });
    runs.collect::<Vec<_>>().join(",")
}
