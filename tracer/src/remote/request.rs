//! What one host is asked to do: the user's own command line, as one word that means nothing to any shell.
//!
//! ssh hands its arguments to a shell, srun does not, and a template may do either.

use std::ffi::OsString;
use std::str::FromStr;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// The hidden command that takes a request.
pub const SERVE: &str = "remote";
/// On its stdin, this ends a capture as Ctrl-C does.
pub const STOP: &str = "stop";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// With the program's name first.
    pub arguments: Vec<String>,
    /// The moment at which all hosts begin, in place of any in the arguments.
    pub start_at: Option<SystemTime>,
}

impl Request {
    /// Only paths on this host can be other than text, and no other host uses those.
    pub fn new(arguments: impl Iterator<Item = OsString>, start_at: Option<SystemTime>) -> Self {
        Self { arguments: arguments.map(|word| word.to_string_lossy().into()).collect(), start_at }
    }

    pub fn word(&self) -> String {
        hex::encode(serde_json::to_vec(self).expect("the start is after 1970"))
    }
}

impl FromStr for Request {
    type Err = anyhow::Error;

    fn from_str(word: &str) -> anyhow::Result<Self> {
        Ok(serde_json::from_slice(&hex::decode(word)?)?)
    }
}
