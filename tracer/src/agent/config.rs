//! The agent's settings. `docs/fleet.md` describes each key.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::fleet::Server;
use crate::libraries::{self, Wanted};
use crate::target::selection::Selector;
use crate::text::units;
use crate::timeline::SetDefault;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {}: {cause}\n  deploy/agent.toml is an example.", path.display())]
    Read { path: PathBuf, cause: io::Error },
    /// The line itself is not shown, since it may hold a secret.
    #[error("{}, line {line}: {key}{message}", path.display())]
    Key { path: PathBuf, line: usize, key: String, message: String },
    #[error("{} selects no process\n  Add a [select] table with `cgroups`, `users` or `trees`.", .0.display())]
    NoSelection(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    pub host: Option<String>,
    kill_switch: Option<PathBuf>,
    #[serde(deserialize_with = "share")]
    pub max_overhead: f64,
    #[serde(deserialize_with = "ring_size")]
    pub buffer_size: u32,
    #[serde(deserialize_with = "size")]
    pub history_size: u64,
    #[serde(deserialize_with = "size")]
    pub spool_size: u64,
    #[serde(deserialize_with = "duration")]
    pub ship_every: Duration,
    #[serde(deserialize_with = "duration")]
    pub stall_after: Duration,
    select: Select,
    pub sampling: Sampling,
    pub clickhouse: Option<Server>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Select {
    trees: Vec<u32>,
    cgroups: Vec<PathBuf>,
    users: Vec<User>,
}

/// By name or by number.
#[derive(Clone, Copy, Debug, PartialEq)]
struct User(u32);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    #[serde(deserialize_with = "sets")]
    pub probes: Vec<&'static str>,
    #[serde(deserialize_with = "duration")]
    pub period: Duration,
    #[serde(deserialize_with = "duration")]
    pub window: Duration,
    pub stacks: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 9464).into(),
            data_dir: "/var/lib/tracer".into(),
            host: None,
            kill_switch: None,
            max_overhead: 0.0025,
            buffer_size: 4 << 20,
            history_size: 256 << 20,
            spool_size: 256 << 20,
            ship_every: Duration::from_secs(5),
            stall_after: Duration::from_secs(5),
            select: Select::default(),
            sampling: Sampling::default(),
            clickhouse: None,
        }
    }
}

impl Default for Sampling {
    fn default() -> Self {
        let probes = Wanted::sets_where(|set| set.default == SetDefault::Sampled).sets.into_iter().collect();
        Self { probes, period: Duration::from_secs(60), window: Duration::from_millis(500), stacks: true }
    }
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        Self::parse(&fs::read_to_string(path).map_err(|cause| ConfigError::Read { path: path.into(), cause })?, path)
    }

    fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let failed = |error: &toml::de::Error, key: String| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            // Where the text is not TOML, the key is what its line starts with.
            let written =
                text.lines().nth(line - 1).and_then(|line| line.split_once('=')).map(|(key, _)| key.trim().into());
            let key =
                Some(key).filter(|key| key.len() > 1).or(written).map(|key| format!("`{key}`: ")).unwrap_or_default();
            ConfigError::Key { path: path.into(), line, key, message: error.message().into() }
        };
        let document = toml::Deserializer::parse(text.trim_start_matches('\u{feff}'))
            .map_err(|error| failed(&error, String::new()))?;
        let config: Self = serde_path_to_error::deserialize(document)
            .map_err(|error| failed(error.inner(), error.path().to_string()))?;
        if config.selectors().is_empty() { Err(ConfigError::NoSelection(path.into())) } else { Ok(config) }
    }

    pub fn kill_switch(&self) -> PathBuf {
        self.kill_switch.clone().unwrap_or_else(|| self.data_dir.join("disable"))
    }

    pub fn selectors(&self) -> Vec<Selector> {
        let Select { trees, cgroups, users } = self.select.clone();
        let trees = (!trees.is_empty()).then_some(Selector::Trees(trees));
        trees
            .into_iter()
            .chain(cgroups.into_iter().map(Selector::Cgroup))
            .chain(users.iter().map(|user| Selector::User(user.0)))
            .collect()
    }
}

/// A quantity may be written as text or as a bare number.
#[derive(Deserialize)]
#[serde(untagged, expecting = "text or a number")]
enum Word {
    Text(String),
    Number(f64),
}

fn word<'de, D: Deserializer<'de>, T>(input: D, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, D::Error> {
    let text = match Word::deserialize(input)? {
        Word::Text(text) => text,
        Word::Number(number) => number.to_string(),
    };
    parse(&text).map_err(D::Error::custom)
}

macro_rules! quantities {
    ($($name:ident: $type:ty),*) => {$(
        fn $name<'de, D: Deserializer<'de>>(input: D) -> Result<$type, D::Error> {
            word(input, units::$name)
        }
    )*};
}

quantities!(share: f64, ring_size: u32, size: u64, duration: Duration);

fn sets<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<&'static str>, D::Error> {
    let unknown = || D::Error::custom(format!("the probe sets are {}", libraries::set_names().join(", ")));
    let find = |name: String| libraries::set_named(&name).map(|set| set.name).ok_or_else(unknown);
    Vec::<String>::deserialize(input)?.into_iter().map(find).collect()
}

impl<'de> Deserialize<'de> for User {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        word(input, |name| {
            // `id` also knows the users of a directory service.
            let found = || {
                String::from_utf8(std::process::Command::new("id").args(["-u", "--", name]).output().ok()?.stdout)
                    .ok()?
                    .trim()
                    .parse()
                    .ok()
            };
            name.parse()
                .ok()
                .or_else(found)
                .map(Self)
                .ok_or_else(|| format!("there is no user {name}; give a name or a uid"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_names_the_key_and_the_line_and_repeats_no_value() {
        let cases = [
            ("listen = \"nowhere\"", "line 1: `listen`"),
            ("\n\n[select]\ntreees = [1]", "line 4: `select.treees`: unknown field"),
            ("[select]\ntrees = [1, -2]", "line 2: `select.trees[1]`"),
            ("[sampling]\n\nperiod = \"soon\"", "line 3: `sampling.period`: give a time"),
            ("[clickhouse]\npassword = \"hunter2\"", "line 2: `clickhouse.password`"),
            ("\nhost = hunter2", "line 2: `host`"),
            ("", "selects no process"),
        ];
        for (text, expected) in cases {
            let error = Config::parse(text, Path::new("a.toml")).unwrap_err().to_string();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn users_go_by_name_or_number_and_quantities_by_their_units() {
        let text = "\u{feff}max_overhead = \"0.5%\"\r\nstall_after = 2\r\nspool_size = \"1MiB\"\r\nselect.users = [\"root\", 1000]";
        let config = Config::parse(text, Path::new("")).unwrap();
        assert_eq!((config.max_overhead, config.stall_after.as_secs(), config.spool_size), (0.005, 2, 1 << 20));
        assert_eq!(config.select.users, [User(0), User(1000)]);
    }
}
