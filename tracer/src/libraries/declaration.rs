//! What a library declares of itself.

use super::communicators::Identity;
use super::decode::{Call, Context, Decoder};
use super::{Groups, Wanted};
use crate::probe::{Description, Hit, SiteDescription, Value};
use crate::target::binary::Binary;
use crate::target::memory::Memory;
use crate::target::process::Process;
use crate::target::symbolize::Module;
use crate::timeline::connections::Connections;
use crate::timeline::snapshot::{Duty, FrameRole, Look, ThreadLook};
use crate::timeline::{CommLibrary, Fault, ProbeSet};

/// A library fills in what it has, and takes the rest from [`Library::NONE`].
pub struct Library {
    /// Recordings keep it, so it never changes.
    pub name: &'static str,
    /// For the list of what can be traced, where it deserves a place there.
    pub title: Option<&'static str>,
    /// The probe sets that it brings. It may also add probes to another library's.
    pub sets: &'static [ProbeSet],
    pub comms: Option<&'static CommLibrary>,
    pub driver: Option<Driver>,

    /// Adds the wanted probes that this file has. It is asked of every file that a process maps.
    pub find: fn(&Binary, &Wanted, &mut Groups),
    /// The name that its groups are recorded under, where it shares them with another library.
    pub shares: Option<&'static str>,
    /// Whether a site of such a group is its own.
    pub takes: fn(&Description, &SiteDescription) -> bool,
    /// What must see a group's hits before they are recorded. The flag says that steps and profilers are of interest.
    pub filter: fn(&Description, bool) -> Option<Box<dyn Filter>>,

    pub decoder: fn(&Description) -> Box<dyn Decoder>,
    /// What a trace shows a call of this function under, unless it is a collective.
    pub category: fn(&str) -> &'static str,
    /// What a status code means, if it reports a failure.
    pub failure: fn(i32) -> Option<Failure>,

    /// Whether a process that maps this file may be a rank.
    pub marks_a_job: fn(&Binary) -> bool,
    pub reader: fn(&Module) -> Option<Box<dyn Reader>>,
    /// Its reader has [`Reader::gauges`].
    pub has_gauges: bool,
    /// What a thread does inside a function of this name, if that is one of its API.
    pub frame_role: fn(&str) -> Option<FrameRole>,
    /// How the names of its files start. A stack that cannot be unwound far may show no more of it than that.
    pub file_names: &'static [&'static str],
    /// Each function of its API has a second name with this before it.
    pub alias_prefix: Option<&'static str>,
    pub duty: fn(&ThreadLook) -> Option<Duty>,
}

impl Library {
    pub const NONE: Self = Self {
        name: "",
        title: None,
        sets: &[],
        comms: None,
        driver: None,
        find: |_, _, _| {},
        shares: None,
        takes: |_, _| true,
        filter: |_, _| None,
        decoder: |_| Box::new(Nothing),
        category: |_| "function",
        failure: |code| (code != 0).then_some(Failure { fault: Fault::Own, meaning: None }),
        marks_a_job: |_| false,
        reader: |_| None,
        has_gauges: false,
        frame_role: |_| None,
        file_names: &[],
        alias_prefix: None,
        duty: |_| None,
    };

    pub fn group_name(&self) -> &'static str {
        self.shares.unwrap_or(self.name)
    }
}

struct Nothing;

impl Decoder for Nothing {
    fn leave(&mut self, _call: Call, _context: &mut Context) {}
}

#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub fault: Fault,
    pub meaning: Option<&'static str>,
}

/// A library that hands a device work, and that can hold a thread up as it does.
pub struct Driver {
    /// The probe set under which such waits are sampled.
    pub set: &'static str,
    /// How its file's name starts.
    pub file_name: &'static str,
    pub is_in: fn(&Binary) -> bool,
    /// Whether a function of this name belongs to its API.
    pub is_api: fn(&str) -> bool,
    /// Whether a thread that is inside these functions of it may be handing the device work.
    pub may_be_enqueuing: fn(&[String]) -> bool,
}

/// Finds a library's objects in a live process. It lasts from one look to the next.
pub trait Reader: Send {
    /// It is shown each file that the process maps, its own too, and those that come later.
    fn meet(&mut self, _module: &Module) {}

    /// The look has its threads already. What the library is using and does not yield goes into its `unread`.
    fn read(&mut self, process: &Process, look: &mut Look);

    /// One for each communicator that there is now, with the connections that it has now.
    fn gauges(&mut self, _process: &Process) -> Vec<Box<dyn Gauge>> {
        Vec::new()
    }

    /// Whether each object has a thread that runs in the library's file. A fork gets the objects and not the threads.
    fn objects_have_threads(&self) -> bool {
        false
    }
}

/// Reads the connections of one communicator, quickly and over and over.
pub trait Gauge: Send {
    fn identity(&self) -> Identity;
    /// Replaces the hops and the operations. `None` if they could not be read this time.
    fn read(&mut self, memory: &mut Memory, into: &mut Connections) -> Option<()>;
}

/// Sees one group's hits in one process as they are captured, for the little that cannot wait for the replay.
pub trait Filter: Send {
    /// `values` are what will be recorded.
    fn see(&mut self, site: &SiteDescription, hit: &Hit, values: &mut [Value]) -> Option<Notice>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    StepEnd,
    ProfilerStart,
    ProfilerStop,
    /// The replay will want the name of this address.
    NeedsName(u64),
}
