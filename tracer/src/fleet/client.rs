//! ClickHouse's HTTP interface. Credentials travel in headers, and in no message.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

use serde::Deserialize;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use super::rows::TABLES;
use crate::timeline::UnixNanos;

const MAX_ANSWER_BYTES: u64 = 2 << 30;
const SYSTEM_ROOTS: [&str; 2] = ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

/// What is left out comes from `TRACER_CLICKHOUSE_` and the key in capitals.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Server {
    pub url: String,
    pub database: Option<String>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

impl Server {
    pub fn at(url: &str) -> Self {
        Self { url: url.into(), ..Self::default() }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("the ClickHouse URL is not one\n  Give it as http://HOST:8123 or https://HOST:8443.")]
    Url,
    #[error(
        "the ClickHouse URL holds credentials, which would show in process lists and logs\n  Use TRACER_CLICKHOUSE_USER, and TRACER_CLICKHOUSE_PASSWORD or a password file."
    )]
    CredentialsInUrl,
    #[error("cannot read {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot reach ClickHouse at {host}: {cause}\n  Check the URL, and that it is the HTTP port.")]
    Unreachable { host: String, cause: String },
    #[error("ClickHouse answered {status}: {text}\n  {}", fix_for(text))]
    Refused { status: u16, text: String },
    #[error("ClickHouse's answer is larger than {} GiB\n  Ask for less with --last.", MAX_ANSWER_BYTES >> 30)]
    TooLarge,
    #[error("ClickHouse's answer is not in the form that was asked for\n  Check that the URL is ClickHouse's own.")]
    Garbled,
}

fn fix_for(reason: &str) -> &'static str {
    let reason = reason.to_lowercase();
    let has_any = |words: &[&str]| words.iter().any(|word| reason.contains(word));
    if has_any(&["password", "unknown user", "authentication", "privileges", "access denied", "readonly"]) {
        "Check the credentials, and what that user may do."
    } else if has_any(&["doesn't exist", "does not exist", "unknown table", "unknown database"]) {
        "Check the database, and that the tables of deploy/clickhouse are there."
    } else if has_any(&["limit", "timeout", "too many"]) {
        "Raise that limit on the server, or ask for less with --last."
    } else {
        "The server's log has more."
    }
}

/// The server's own words. They may come after rows, span lines, and quote the whole query before the cause's name.
fn reason(body: &str) -> String {
    const MAX_CHARACTERS: usize = 600;
    let text = &body[body.find("Code: ").unwrap_or(0)..];
    let text = text.split("Stack trace").next().unwrap_or_default();
    let letters: Vec<_> = text.split_whitespace().collect::<Vec<_>>().join(" ").chars().collect();
    if letters.len() <= MAX_CHARACTERS {
        return String::from_iter(letters);
    }
    let start = String::from_iter(&letters[..MAX_CHARACTERS * 2 / 3]);
    format!("{start} … {}", String::from_iter(&letters[letters.len() - MAX_CHARACTERS / 3..]))
}

pub struct Client {
    agent: ureq::Agent,
    url: Uri,
    pub database: String,
    user: Option<String>,
    password: Option<String>,
}

impl Client {
    pub fn new(server: &Server) -> Result<Self, ClientError> {
        let variable = |key: &str| env::var(format!("TRACER_CLICKHOUSE_{key}")).ok().filter(|value| !value.is_empty());
        let read = |path: PathBuf| fs::read_to_string(&path).map_err(|cause| ClientError::File { path, cause });
        if server.url.contains('@') || server.url.to_lowercase().contains("password=") {
            return Err(ClientError::CredentialsInUrl);
        }
        let url = server
            .url
            .parse::<Uri>()
            .ok()
            .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
            .ok_or(ClientError::Url)?;
        let stored =
            server.password_file.clone().or(variable("PASSWORD_FILE").map(PathBuf::from)).map(read).transpose()?;
        let password = stored.map(|text| text.trim_end_matches(['\r', '\n']).into()).or(variable("PASSWORD"));
        let system = || SYSTEM_ROOTS.iter().map(PathBuf::from).find(|path| path.exists());
        let roots =
            server.ca_file.clone().or(variable("CA_FILE").map(PathBuf::from)).or_else(system).map(read).transpose()?;
        let roots = roots.map_or(RootCerts::WebPki, |pem| {
            let items = parse_pem(pem.as_bytes()).flatten();
            RootCerts::from(items.filter_map(|item| if let PemItem::Certificate(it) = item { Some(it) } else { None }))
        });
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .http_status_as_error(false)
            // Either would take the credentials to a host that nobody named.
            .max_redirects(0)
            .proxy(None)
            .timeout_connect(Some(Duration::from_secs(5)));
        let database = server.database.clone().or(variable("DATABASE")).unwrap_or_else(|| "tracer".into());
        Ok(Self {
            agent: config.build().into(),
            url,
            database,
            user: server.user.clone().or(variable("USER")),
            password,
        })
    }

    /// Returns once every shard has stored its rows.
    pub fn insert(&self, table: &str, gzipped: &[u8]) -> Result<(), ClientError> {
        let columns = TABLES.iter().find(|it| it.name == table).map_or("", |it| it.columns);
        let query = format!("INSERT INTO {table} ({columns}) FORMAT RowBinary");
        let parameters = [("query", &*query), ("insert_distributed_sync", "1")];
        self.post(&parameters, Some("gzip"), gzipped, Duration::from_secs(30)).map(drop)
    }

    /// Every column must be a 64-bit number or a string.
    pub fn select(&self, sql: &str) -> Result<Answer, ClientError> {
        /// A user who may only read cannot change a setting, so this is done only where it must be.
        const USUAL_LIMIT: usize = 250_000;
        let sql = format!("{sql} FORMAT RowBinary");
        let limit = (sql.len() * 4).to_string();
        let mut parameters = vec![("wait_end_of_query", "1")];
        if sql.len() > USUAL_LIMIT {
            parameters.push(("max_query_size", &limit));
        }
        Ok(Answer { bytes: self.post(&parameters, None, sql.as_bytes(), Duration::from_secs(300))?, at: 0 })
    }

    fn post(
        &self,
        parameters: &[(&str, &str)],
        encoding: Option<&str>,
        body: &[u8],
        patience: Duration,
    ) -> Result<Vec<u8>, ClientError> {
        let mut request =
            self.agent.post(&self.url).query("database", &self.database).query_pairs(parameters.iter().copied());
        let user = self.user.as_deref().or(self.password.as_ref().map(|_| "default"));
        for (name, value) in [
            ("X-ClickHouse-User", user),
            ("X-ClickHouse-Key", self.password.as_deref()),
            ("Content-Encoding", encoding),
        ] {
            request = value.into_iter().fold(request, |request, value| request.header(name, value));
        }
        let hide = |text: String| {
            self.password.iter().filter(|it| !it.is_empty()).fold(text, |text, secret| text.replace(secret, "…"))
        };
        let unreachable = |cause: String| ClientError::Unreachable {
            host: self.url.authority().map(ToString::to_string).unwrap_or_default(),
            cause: hide(cause),
        };
        let mut response = request
            .config()
            .timeout_global(Some(patience))
            .build()
            .send(body)
            .map_err(|error| unreachable(error.to_string()))?;
        let mut bytes = Vec::new();
        response
            .body_mut()
            .as_reader()
            .take(MAX_ANSWER_BYTES)
            .read_to_end(&mut bytes)
            .map_err(|error| unreachable(error.to_string()))?;
        if response.status() == 200 {
            return if bytes.len() as u64 == MAX_ANSWER_BYTES { Err(ClientError::TooLarge) } else { Ok(bytes) };
        }
        let text = reason(&hide(String::from_utf8_lossy(&bytes).into()));
        Err(ClientError::Refused { status: response.status().as_u16(), text })
    }
}

/// A string as a literal. Old servers take no parameters, so all but letters and digits are escaped.
pub fn literal(text: &str) -> String {
    let escape =
        |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("\\x{byte:02x}") };
    format!("'{}'", text.bytes().map(escape).collect::<String>())
}

/// Rows in RowBinary, which reads alike from every release of ClickHouse.
pub struct Answer {
    bytes: Vec<u8>,
    at: usize,
}

impl Answer {
    /// `read` takes the cells of one row.
    pub fn each(mut self, mut read: impl FnMut(&mut Self) -> Option<()>) -> Result<(), ClientError> {
        while self.at < self.bytes.len() {
            read(&mut self).ok_or(ClientError::Garbled)?;
        }
        Ok(())
    }

    fn take(&mut self, length: usize) -> Option<&[u8]> {
        let bytes = self.bytes.get(self.at..)?.get(..length)?;
        self.at += length;
        Some(bytes)
    }

    fn length(&mut self) -> Option<usize> {
        let (length, rest) = postcard::take_from_bytes(self.bytes.get(self.at..)?).ok()?;
        self.at = self.bytes.len() - rest.len();
        Some(length)
    }

    pub fn rows<T>(self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Result<Vec<T>, ClientError> {
        let mut rows = Vec::new();
        self.each(|row| read(row).map(|value| rows.push(value)))?;
        Ok(rows)
    }

    pub fn time(&mut self) -> Option<UnixNanos> {
        self.number().map(|nanos| UnixNanos(nanos as i64))
    }

    /// The tables have -1 for a number that is not known.
    pub fn number_if_known(&mut self) -> Option<Option<u64>> {
        self.number().map(|number| Some(number).filter(|&number| number as i64 >= 0))
    }

    pub fn text_if_known(&mut self) -> Option<Option<String>> {
        self.text().map(|text| Some(text).filter(|text| !text.is_empty()))
    }

    pub fn number(&mut self) -> Option<u64> {
        self.take(8)?.try_into().ok().map(u64::from_le_bytes)
    }

    pub fn numbers<const N: usize>(&mut self) -> Option<[u64; N]> {
        self.take(8 * N).map(|bytes| std::array::from_fn(|at| bytemuck::pod_read_unaligned(&bytes[8 * at..][..8])))
    }

    pub fn text(&mut self) -> Option<String> {
        let length = self.length()?;
        self.take(length).map(|bytes| String::from_utf8_lossy(bytes).into())
    }

    pub fn array<T>(&mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.length()?).map(|_| read(self)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_literal_has_no_quote_or_backslash_of_its_own() {
        assert_eq!(literal("a'\\é"), r"'a\x27\x5c\xc3\xa9'");
    }

    #[test]
    fn a_refusal_keeps_the_servers_reason_wherever_in_its_answer_that_is() {
        let query = "SELECT a,\n".repeat(500);
        let answer = format!(
            "\x01\x02\nrows\nCode: 241. DB::Exception: While {query}. (MEMORY_LIMIT_EXCEEDED)\nStack trace:\n0. x"
        );
        let error = ClientError::Refused { status: 500, text: reason(&answer) }.to_string();
        assert!(
            error.starts_with("ClickHouse answered 500: Code: 241. DB::Exception: While SELECT a, SELECT"),
            "{error}"
        );
        assert!(
            error.ends_with("(MEMORY_LIMIT_EXCEEDED)\n  Raise that limit on the server, or ask for less with --last.")
        );
    }

    #[test]
    fn credentials_in_a_url_are_refused_and_not_repeated() {
        for url in ["http://me:hunter2@127.0.0.1:8123", "http://127.0.0.1:8123/?Password=hunter2"] {
            let error = Client::new(&Server::at(url)).err().unwrap().to_string();
            assert!(error.contains("holds credentials") && !error.contains("hunter2"));
        }
    }
}
