//! What `-o` means for a capture.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::export::Format;
use crate::os::output::{self, OutputError, OutputFile};
use crate::recording::{Stream, Writer};
use crate::target::labels::host_name;

#[derive(Debug, thiserror::Error)]
pub enum DestinationError {
    #[error(transparent)]
    OutputFile(#[from] OutputError),
    #[error("the name {} gives no format\n  End it in .json, .json.gz, .pftrace or .trec, or in / for a folder.", .0.display())]
    UnknownFormat(PathBuf),
    #[error("a recording is binary, and stdout is a terminal\n  Redirect it to a file, or name one with -o.")]
    Terminal,
}

#[derive(Clone, Debug)]
pub struct Destination {
    /// `None` for stdout.
    pub recording: Option<PathBuf>,
    pub trace: Option<PathBuf>,
}

impl Destination {
    /// Fails unless all that it names can be written. It makes a folder that was asked for, and nothing else.
    pub fn new(path: &Path) -> Result<Self, DestinationError> {
        if path == Path::new("-") {
            return if io::stdout().is_terminal() {
                Err(DestinationError::Terminal)
            } else {
                Ok(Self { recording: None, trace: None })
            };
        }
        let kind = output::metadata(path).map(|found| found.file_type());
        let (recording, trace) = match Format::from_path(path) {
            _ if path.as_os_str().as_encoded_bytes().ends_with(b"/") || kind.is_some_and(|it| it.is_dir()) => {
                output::create_dir(path)?;
                (path.join(unique_name()), None)
            }
            Some(_) => (split(path).0.with_added_extension("trec"), Some(path.to_owned())),
            None if path.extension().is_some_and(|it| it == "trec") || kind.is_some_and(|it| !it.is_file()) => {
                (path.to_owned(), None)
            }
            None => return Err(DestinationError::UnknownFormat(path.to_owned())),
        };
        if let Some(trace) = &trace {
            OutputFile::check(trace)?;
        }
        OutputFile::check(&recording)?;
        Ok(Self { recording: Some(recording), trace })
    }

    pub fn open(&self) -> Result<Writer, OutputError> {
        Writer::new(Stream(output::create_growing(self.shown())?)).map_err(OutputError::at(self.shown()))
    }

    pub fn shown(&self) -> &Path {
        self.recording.as_deref().unwrap_or(Path::new("-"))
    }

    /// Where the recording can be read back from.
    pub fn readable(&self) -> Option<&Path> {
        self.recording.as_deref().filter(|path| output::metadata(path).is_some_and(|found| found.is_file()))
    }
}

/// `trace.json` as `trace_3.json`.
pub fn numbered(trace: &Path, number: usize) -> PathBuf {
    let (stem, ending) = split(trace);
    let mut name = stem.into_os_string();
    name.push(format!("_{number}.{ending}"));
    name.into()
}

/// A trace's path without its ending, and that ending.
fn split(trace: &Path) -> (PathBuf, String) {
    let ending = trace.extension().unwrap_or_default().to_string_lossy();
    if ending.eq_ignore_ascii_case("gz") {
        (trace.with_extension("").with_extension(""), "json.gz".into())
    } else {
        (trace.with_extension(""), ending.into())
    }
}

/// Many hosts write to one shared folder at once, and containers may share a host's name.
pub fn unique_name() -> String {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace([':', '-'], "");
    let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0) as u32;
    format!("{}-{time}-{random:08x}.trec", host_name().replace('/', "_"))
}
