//! The part of a timeline that `--from`, `--to` and `--ranks` ask for.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use super::{ExportError, Options};
use crate::timeline::{Interval, Metadata, Process, ProcessId, UnixNanos};

#[derive(Debug, thiserror::Error)]
pub enum SyntaxError {
    #[error("`{0}` is not a time; give an offset such as 2.5s, a time such as 2026-01-31T14:00:00Z, or Unix seconds")]
    Moment(String),
    #[error("`{0}` is not a list of ranks; give one such as 0,2-5")]
    Ranks(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Since the start of the trace.
    Offset(Duration),
    At(UnixNanos),
}

impl Moment {
    pub fn resolve(self, start: UnixNanos) -> UnixNanos {
        match self {
            Self::Offset(offset) => start.plus(offset.as_nanos().try_into().unwrap_or(u64::MAX)),
            Self::At(time) => time,
        }
    }

    /// A number with no unit: seconds into the trace if small, else a Unix time in the unit that its size implies.
    fn from_number(text: &str) -> Option<Self> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        if !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let places = match whole.len() {
            ..=11 => 9,
            12..=14 => 6,
            15..=17 => 3,
            _ => 0,
        };
        let nanos: i64 = format!("{whole}{fraction:0<places$.places$}").parse().ok()?;
        match whole.len() {
            0 if fraction.is_empty() => None,
            ..=8 => Some(Self::Offset(Duration::from_nanos(nanos as u64))),
            _ => Some(Self::At(UnixNanos(nanos))),
        }
    }

    fn from_rfc3339(text: &str) -> Option<Self> {
        // humantime reads UTC alone.
        let (local, east_seconds) = match text.split_at_checked(text.len().checked_sub(6)?)? {
            (local, zone) if zone.starts_with(['+', '-']) => {
                let (hours, minutes) = zone[1..].split_once(':')?;
                let seconds = i64::from(hours.parse::<u8>().ok()?) * 3600 + i64::from(minutes.parse::<u8>().ok()?) * 60;
                (local, if zone.starts_with('-') { -seconds } else { seconds })
            }
            _ => (text, 0),
        };
        let nanos = humantime::parse_rfc3339_weak(local).ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos();
        Some(Self::At(UnixNanos(i64::try_from(nanos).ok()?.checked_sub(east_seconds * 1_000_000_000)?)))
    }
}

impl FromStr for Moment {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        (Self::from_number(text).or_else(|| Self::from_rfc3339(text)))
            .or_else(|| humantime::parse_duration(text).ok().map(Self::Offset))
            .ok_or_else(|| SyntaxError::Moment(text.into()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranks(Vec<RangeInclusive<u32>>);

impl Ranks {
    fn from_sorted(ranks: &[u32]) -> Self {
        Self(ranks.chunk_by(|rank, next| rank + 1 == *next).map(|run| run[0]..=run[run.len() - 1]).collect())
    }

    fn contains(&self, rank: u32) -> bool {
        self.0.iter().any(|run| run.contains(&rank))
    }
}

impl FromStr for Ranks {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let run = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|run| !run.is_empty())
        };
        text.split(',').map(run).collect::<Option<_>>().map(Self).ok_or_else(|| SyntaxError::Ranks(text.into()))
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let run = |run: &RangeInclusive<u32>| match (run.start(), run.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        out.write_str(&self.0.iter().map(run).collect::<Vec<_>>().join(","))
    }
}

#[derive(Clone)]
pub struct Selection {
    pub from: UnixNanos,
    pub to: UnixNanos,
    /// By process: its rank, or that of the process that it works for, as a device or a data loader does.
    ranks: Vec<Option<u32>>,
    kept: Vec<bool>,
}

impl Selection {
    pub fn new(meta: &Metadata, options: &Options, warnings: &mut Vec<String>) -> Result<Self, ExportError> {
        let Interval { from: start, to: end } = meta.extent.unwrap_or_default();
        let from = options.from.map_or(UnixNanos(i64::MIN), |from| from.resolve(start));
        let to = options.to.map_or(UnixNanos(i64::MAX), |to| to.resolve(start));
        if from.max(start) > to.min(end) {
            let length = end.since(start) as f64 / 1e9;
            let start = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_nanos(start.since(UnixNanos(0))));
            return Err(ExportError::EmptyWindow { start: start.to_string(), length });
        }
        let rank = |process| {
            let lineage = std::iter::successors(Some(process), |child: &&Process| Some(&meta[child.parent?]));
            lineage.take(meta.processes.len()).find_map(|process| process.rank)
        };
        let ranks: Vec<_> = meta.processes.iter().map(rank).collect();
        let mut selection = Self { from, to, kept: vec![true; ranks.len()], ranks };
        if let Some(wanted) = &options.ranks {
            selection.keep(wanted, warnings)?;
        }
        Ok(selection)
    }

    fn keep(&mut self, wanted: &Ranks, warnings: &mut Vec<String>) -> Result<(), ExportError> {
        let present = Ranks::from_sorted(&self.ranks());
        self.kept = self.ranks.iter().map(|rank| rank.is_some_and(|rank| wanted.contains(rank))).collect();
        if present.0.is_empty() {
            return Err(ExportError::NoRanks);
        } else if !self.kept.contains(&true) {
            return Err(ExportError::NoSuchRanks { wanted: wanted.clone(), present });
        } else if !wanted.0.iter().flat_map(Clone::clone).all(|rank| present.contains(rank)) {
            warnings.push(format!("of the ranks {wanted}, the trace has only {}", Ranks::from_sorted(&self.ranks())));
        }
        Ok(())
    }

    pub fn of_rank(&self, rank: u32) -> Self {
        Self { kept: self.ranks.iter().map(|&own| own == Some(rank)).collect(), ..self.clone() }
    }

    /// The selected ranks, in order.
    pub fn ranks(&self) -> Vec<u32> {
        let kept = self.ranks.iter().zip(&self.kept).filter_map(|(rank, &kept)| rank.filter(|_| kept));
        kept.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn rank_of(&self, process: ProcessId) -> Option<u32> {
        self.ranks[process.0 as usize]
    }

    pub fn has(&self, process: ProcessId) -> bool {
        self.kept[process.0 as usize]
    }

    pub fn touches(&self, start: UnixNanos, end: UnixNanos) -> bool {
        start <= self.to && end >= self.from
    }

    /// A span that reaches into the window is kept whole, so that its duration stays true.
    pub fn holds(&self, process: ProcessId, start: UnixNanos, end: UnixNanos) -> bool {
        self.has(process) && self.touches(start, end)
    }

    pub fn is_partial(&self) -> bool {
        self.from.0 > i64::MIN || self.to.0 < i64::MAX || self.kept.contains(&false)
    }
}
