//! Which probes a capture is to have.

use std::collections::BTreeSet;
use std::str::FromStr;

use super::{sets, torch};
use crate::timeline::{ProbeSet, SetDefault};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Wanted {
    pub sets: BTreeSet<&'static str>,
    /// Globs for `--function`.
    pub functions: Vec<String>,
    /// Globs for `--operators`.
    pub operators: Vec<String>,
    pub return_probes: bool,
    /// The kernel closes thousands of probes as fast as one.
    pub many_probes: bool,
    /// Spend at most two hits on a collective.
    pub lean: bool,
}

/// One word of `--probes`.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    Only(&'static str),
    Also(&'static str),
    Not(&'static str),
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = [set_names(), vec!["none"]].concat();
        let name = text.trim_start_matches(['+', '-']).trim();
        let Some(&set) = known.iter().find(|&&set| set == name) else {
            return Err(format!("the sets are {}", known.join(", ")));
        };
        Ok(match text.chars().next() {
            Some('+') => Self::Also(set),
            Some('-') => Self::Not(set),
            _ => Self::Only(set),
        })
    }
}

impl Wanted {
    pub fn sets_where(is_wanted: impl Fn(&ProbeSet) -> bool) -> Self {
        Self { sets: sets().iter().filter(|set| is_wanted(set)).map(|set| set.name).collect(), ..Self::default() }
    }

    pub fn by_default() -> Self {
        Self::sets_where(|set| set.default != SetDefault::Off)
    }

    /// The first word says whether the default stays, so `+aten,cuda` adds both.
    pub fn chosen(choices: &[Choice], functions: Vec<String>, operators: Vec<String>) -> Self {
        let mut wanted = if let [Choice::Only(_), ..] = choices { Self::default() } else { Self::by_default() };
        if !operators.is_empty() {
            wanted = wanted.with_operators(operators);
        }
        for &choice in choices {
            match choice {
                Choice::Only(set) | Choice::Also(set) => wanted.sets.insert(set),
                Choice::Not(set) => wanted.sets.remove(set),
            };
        }
        Self { functions, ..wanted }
    }

    /// With no globs, that is all operators.
    pub fn with_operators(mut self, operators: Vec<String>) -> Self {
        self.sets.insert(torch::OPERATORS);
        Self { operators, ..self }
    }

    pub(super) fn has(&self, set: &str) -> bool {
        self.sets.contains(set)
    }
}

pub fn set_named(name: &str) -> Option<&'static ProbeSet> {
    sets().iter().find(|set| set.name == name)
}

/// Those that are on by default come first.
pub fn set_names() -> Vec<&'static str> {
    let mut all = sets().to_vec();
    all.sort_by_key(|set| (set.default == SetDefault::Off).then_some(set.name));
    all.iter().map(|set| set.name).collect()
}
