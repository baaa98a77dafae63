//! What a recording says of a group of probes, and of each hit. Every later release must read it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::timeline::MonotonicNanos;
use crate::timeline::unread::Unread;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    /// Names the decoder.
    pub library: String,
    pub set: String,
    /// The file, as the target knows it.
    pub path: String,
    pub build_id: Option<String>,
    /// What was derived from the file, such as offsets.
    pub facts: BTreeMap<String, u64>,
    pub sites: Vec<SiteDescription>,
    /// What these probes should yield and do not.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread: Vec<Unread>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteDescription {
    /// The function's name as a trace shows it.
    pub name: String,
    /// What the function means to its library's decoder.
    pub role: String,
    pub edge: Edge,
    /// Equal on the sites of one function, and different between the functions of a group.
    pub function: u32,
    pub fields: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edge {
    /// The start of a call whose end is probed at its exit instructions.
    Entry,
    /// The start of a call whose end has a return probe, so it stays open through a tail call.
    EntryWithReturn,
    Exit,
    /// The start of a call whose end is not probed.
    Point,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    /// Skipped, or unreadable.
    Absent,
    Int(u64),
    /// Text without its NUL, or an array as the target has it.
    Bytes(&'a [u8]),
}

/// One site firing once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hit<'a> {
    /// A group in a process.
    pub attachment: u32,
    /// An index of [`Description::sites`].
    pub site: u32,
    /// The thread's id in its own pid namespace.
    pub tid: u32,
    pub time: MonotonicNanos,
    /// The stack pointer as it was at the function's entry.
    pub frame: u64,
    /// In the order of [`SiteDescription::fields`].
    pub values: &'a [Value<'a>],
}
