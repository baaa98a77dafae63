//! Writes a timeline in the formats that viewers and other tools read.
//!
//! The two viewer formats share one [`drawing`]: the same rows, lanes, arguments and flows go to either writer.

mod buffer;
mod chrome;
mod comms;
mod describe;
mod drawing;
mod evidence;
mod flows;
mod gaps;
mod history;
mod lanes;
mod original;
mod pftrace;
mod pieces;
mod rows;
mod selection;

use std::path::{Path, PathBuf};

use buffer::Buffer;
use chrome::Chrome;
use comms::{Comms, Groups, Omissions};
use drawing::Drawing;
use pftrace::Pftrace;
use selection::Selection;
pub use selection::{Moment, Ranks};

use crate::os::ahead;
use crate::os::output::{self, OutputError, OutputFile};
use crate::timeline::sorter::SpillError;
use crate::timeline::{Item, Metadata, RereadError, Timeline};

/// Past this much JSON, viewers that run in a browser become slow or fail.
const LARGE_BYTES: u64 = 256_000_000;
/// How many ranks' files are open at once; well under the usual limit of 1,024 descriptors.
const OPEN_FILES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Chrome trace
    Json,
    /// Chrome trace, gzipped
    #[value(name = "json.gz")]
    JsonGz,
    /// Perfetto's own format, which is far smaller
    Pftrace,
    /// A folder with one Chrome trace a rank, for Holistic Trace Analysis
    PerRank,
    /// A folder with PyTorch's comms trace for each rank
    Comms,
    /// The same, as PARAM replays it
    Param,
}

impl Format {
    /// The format that a file's name asks for.
    pub fn from_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.as_encoded_bytes().to_ascii_lowercase();
        let endings = [(".json", Self::Json), (".json.gz", Self::JsonGz), (".pftrace", Self::Pftrace)];
        endings.into_iter().find(|(ending, _)| name.ends_with(ending.as_bytes())).map(|(_, format)| format)
    }

    fn is_folder(self) -> bool {
        matches!(self, Self::PerRank | Self::Comms | Self::Param)
    }
}

/// By default: all of the timeline, in the format that the output's name asks for.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub format: Option<Format>,
    pub from: Option<Moment>,
    pub to: Option<Moment>,
    pub ranks: Option<Ranks>,
    /// Files and folders that must not be overwritten.
    pub inputs: Vec<PathBuf>,
}

impl Options {
    /// Fails if nothing could be written to `path`, so that the user does not wait for the inputs to load first.
    pub fn check(&self, path: &Path) -> Result<Format, ExportError> {
        let is_stream = path == Path::new("-") || path.starts_with("/dev") || path.exists() && !path.is_file();
        let format = (self.format.or_else(|| Format::from_path(path)))
            .or((is_stream && !path.is_dir()).then_some(Format::Json))
            .ok_or_else(|| ExportError::UnknownFormat { path: path.to_owned() })?;
        output::refuse_inputs(path, &self.inputs)?;
        if !format.is_folder() {
            OutputFile::check(path)?;
        }
        Ok(format)
    }
}

#[derive(Debug, Default)]
pub struct Written {
    /// About the output alone; those of the timeline are in its metadata.
    pub warnings: Vec<String>,
    pub bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(
        "the name {} gives no format\n  End it in .json, .json.gz or .pftrace, or pass --format.",
        path.display()
    )]
    UnknownFormat { path: PathBuf },
    #[error("--from and --to select no time: the trace is {length:.3} s long, from {start}\n  Choose a window in it.")]
    EmptyWindow { start: String, length: f64 },
    #[error("none of the ranks {wanted} is in the trace\n  Choose among those that are: {present}.")]
    NoSuchRanks { wanted: Ranks, present: Ranks },
    #[error("no process in the trace has a known rank\n  Export it whole, to a .json or .pftrace file.")]
    NoRanks,
    #[error(transparent)]
    OutputFile(#[from] OutputError),
    #[error(transparent)]
    Spill(#[from] SpillError),
    #[error(transparent)]
    Reread(#[from] RereadError),
}

/// The writer of one file.
trait Writer {
    /// Takes the selected items in order of start.
    fn push(&mut self, item: &Item) -> Result<(), ExportError>;
    fn finish(self) -> Result<buffer::Size, ExportError>;
}

pub fn write(timeline: &Timeline, path: &Path, options: &Options) -> Result<Written, ExportError> {
    let format = options.check(path)?;
    let mut meta = timeline.meta.clone();
    let mut extras = gaps::as_items(&mut meta);
    let mut written = Written::default();
    let selection = Selection::new(&meta, options, &mut written.warnings)?;
    // It comes after the selection, so that offsets count from the start of the recording.
    for item in history::as_items(&mut meta) {
        meta.cover(item.start, item.end());
        extras.push(item);
    }
    extras.sort_by_key(|item| (item.start, std::cmp::Reverse(item.duration)));
    let mut export = Export { timeline, meta: &meta, extras: &extras, selection: &selection, options, written };
    let chrome = |buffer, part: &Selection| Ok(Drawing::new(Chrome::new(buffer, &meta, part)?, &meta, part));
    match format {
        Format::Json => export.file(chrome(Buffer::plain(path)?, &selection)?)?,
        Format::JsonGz => export.file(chrome(Buffer::gzipped(path)?, &selection)?)?,
        Format::PerRank => export.folder(path, |rank| format!("rank{rank}.json"), chrome)?,
        Format::Pftrace => export.file(Drawing::new(Pftrace::new(Buffer::plain(path)?, &meta), &meta, &selection))?,
        Format::Comms => export.comms(path, |rank| format!("rank{rank}.json"), None)?,
        Format::Param => export.comms(path, |rank| format!("{rank}.json"), Some(&comms::groups(&meta)))?,
    }
    Ok(export.written)
}

struct Export<'a> {
    timeline: &'a Timeline,
    meta: &'a Metadata,
    /// The gaps and the history, in order of start.
    extras: &'a [Item],
    selection: &'a Selection,
    options: &'a Options,
    written: Written,
}

impl Export<'_> {
    fn file(&mut self, mut writer: impl Writer) -> Result<(), ExportError> {
        if self.replay(|item| writer.push(item))? == 0 && self.selection.is_partial() {
            self.written.warnings.push("nothing happens in the selected window and ranks".into());
        }
        self.finish(writer)
    }

    fn comms(&mut self, folder: &Path, name: fn(u32) -> String, groups: Option<&Groups>) -> Result<(), ExportError> {
        let meta = self.meta;
        let omissions = Omissions::default();
        self.folder(folder, name, |buffer, _| Ok(Comms::new(buffer, meta, groups, &omissions)))?;
        self.written.warnings.extend(omissions.warnings());
        if meta.members.is_empty() {
            self.written.warnings.push("the inputs hold no collective".into());
        }
        Ok(())
    }

    /// Writes one file a rank.
    fn folder<W: Writer>(
        &mut self,
        folder: &Path,
        name: fn(u32) -> String,
        open: impl Fn(Buffer, &Selection) -> Result<W, ExportError>,
    ) -> Result<(), ExportError> {
        let (meta, selection) = (self.meta, self.selection);
        let ranks = selection.ranks();
        if ranks.is_empty() {
            return Err(ExportError::NoRanks);
        }
        ranks.iter().try_for_each(|&rank| output::refuse_inputs(&folder.join(name(rank)), &self.options.inputs))?;
        output::create_dir(folder)?;
        let mut rankless = false;
        for ranks in ranks.chunks(OPEN_FILES) {
            let open = |&rank| open(Buffer::plain(&folder.join(name(rank)))?, &selection.of_rank(rank));
            let mut writers = ranks.iter().map(open).collect::<Result<Vec<_>, _>>()?;
            self.replay(|item| {
                let rank = selection.rank_of(meta[item.track].process);
                rankless |= rank.is_none();
                rank.and_then(|rank| ranks.binary_search(&rank).ok()).map_or(Ok(()), |at| writers[at].push(item))
            })?;
            writers.into_iter().try_for_each(|writer| self.finish(writer))?;
        }
        if rankless {
            self.written.warnings.push("what belongs to no rank is left out; a .json or .pftrace file holds it".into());
        }
        Ok(())
    }

    /// Hands over the selected items and extras in order of start, and counts them.
    fn replay(&self, mut take: impl FnMut(&Item) -> Result<(), ExportError>) -> Result<u64, ExportError> {
        let mut count = 0;
        let mut offer = |item: &Item| {
            // An imported trace's names for its rows belong to every window.
            let is_label = item.origin.is_some_and(|origin| origin.phase == b'M');
            let process = self.meta[item.track].process;
            if !(self.selection.holds(process, item.start, item.end()) || is_label && self.selection.has(process)) {
                return Ok(());
            }
            count += 1;
            take(item)
        };
        let mut extras = self.extras.iter().peekable();
        let to = self.selection.to;
        let items = self.timeline.items().take_while(|item| !item.as_ref().is_ok_and(|item| item.start > to));
        ahead::try_for_each(items, |item| {
            while let Some(extra) = extras.next_if(|extra| extra.start < item.start) {
                offer(extra)?;
            }
            offer(item)
        })?;
        extras.try_for_each(offer)?;
        Ok(count)
    }

    fn finish(&mut self, writer: impl Writer) -> Result<(), ExportError> {
        let size = writer.finish()?;
        self.written.bytes += size.stored;
        self.written.warnings.extend(
            (size.expanded > LARGE_BYTES && size.path.extension().is_none_or(|it| it != "pftrace")).then(|| {
                format!(
                    "{} holds {} MB, and viewers may fail to open more than 256 MB\n  \
                 Export a window (--from 2s --to 3s), fewer ranks (--ranks 0-3), or the far smaller .pftrace format.",
                    size.path.display(),
                    size.expanded / 1_000_000
                )
            }),
        );
        Ok(())
    }
}
