//! The options that several commands share.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::jobs;
use crate::export::Moment;
use crate::libraries::{Choice, Wanted};
use crate::plugins;
use crate::report::text::Detail;
use crate::session::Window;
use crate::session::recorder::CaptureOptions;
use crate::target::selection::Selector;
use crate::text::{shell_word, units};

#[derive(clap::Args)]
#[command(next_help_heading = "Targets")]
pub struct Targets {
    /// These processes
    #[arg(short, long, group = "target", value_name = "PID", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    pid: Vec<u32>,
    /// Also their descendants, present and future
    #[arg(long, requires = "pid")]
    tree: bool,
    /// A Slurm job, or a job that `tracer jobs` lists
    #[arg(long, group = "target", value_name = "ID_OR_NAME")]
    pub job: Option<String>,
    /// The processes of a Kubernetes pod
    #[arg(long, group = "target", value_name = "NAME_OR_UID")]
    pod: Option<String>,
    /// The processes of a cgroup, and of those below it
    #[arg(long, group = "target", value_name = "PATH")]
    cgroup: Option<PathBuf>,
}

#[derive(clap::Args, Clone, Copy)]
pub struct Verbosity {
    /// Show every process, every frame and every row
    #[arg(short, long)]
    verbose: bool,
}

impl Verbosity {
    pub fn detail(self) -> Detail {
        if self.verbose { Detail::Verbose } else { Detail::Brief }
    }
}

/// Allows one of the targets at most.
pub fn target() -> clap::ArgGroup {
    clap::ArgGroup::new("target")
}

/// The processes that a command is about.
pub struct Chosen {
    pub selector: Selector,
    /// The options that would choose them again.
    pub typed: String,
}

impl Targets {
    /// Empty if none is given.
    pub fn as_typed(&self) -> String {
        let cgroup = self.cgroup.as_ref().map(|path| path.to_string_lossy().into_owned());
        let named = [("--job", &self.job), ("--pod", &self.pod), ("--cgroup", &cgroup)];
        if let Some((option, Some(value))) = named.into_iter().find(|(_, value)| value.is_some()) {
            return format!("{option} {}", shell_word(value));
        }
        if self.pid.is_empty() {
            return String::new();
        }
        let pids: Vec<_> = self.pid.iter().map(u32::to_string).collect();
        format!("--pid {}{}", pids.join(","), if self.tree { " --tree" } else { "" })
    }

    /// `None` if none is given.
    pub fn selector(&self) -> anyhow::Result<Option<Selector>> {
        Ok(if let Some(job) = &self.job {
            Some(jobs::called(job)?)
        } else if let Some(pod) = &self.pod {
            Some(Selector::Pod(pod.clone()))
        } else if let Some(cgroup) = &self.cgroup {
            Some(Selector::Cgroup(cgroup.clone()))
        } else if self.pid.is_empty() {
            None
        } else if self.tree {
            Some(Selector::Trees(self.pid.clone()))
        } else {
            Some(Selector::Pids(self.pid.clone()))
        })
    }

    /// With none given, the host's only job.
    pub fn choose(&self) -> anyhow::Result<Chosen> {
        if let Some(selector) = self.selector()? {
            return Ok(Chosen { selector, typed: self.as_typed() });
        }
        let (selector, name) = jobs::only()?;
        Ok(Chosen { selector, typed: format!("--job {}", shell_word(&name)) })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Probes")]
pub struct Probes {
    /// Probe sets in place of the default (nccl,ucc,acl,queue,torch,sync), or with + or -, beside it. The others are
    /// aten, cuda and nccl-net, which fire very often
    #[arg(long, value_name = "SET", value_delimiter = ',', allow_hyphen_values = true)]
    probes: Vec<Choice>,
    /// Time the functions whose mangled or demangled names match
    #[arg(long, value_name = "GLOB")]
    function: Vec<String>,
    /// Trace only these ATen operators, such as mm,conv*
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    operators: Vec<String>,
}

impl Probes {
    pub fn wanted(self) -> Wanted {
        Wanted::chosen(&self.probes, self.function, self.operators)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Capture")]
pub struct Capture {
    /// A .json, .json.gz or .pftrace file, beside which the recording is kept; a .trec file; a folder/; or - for stdout
    #[arg(short, long, default_value = "trace.json")]
    pub output: PathBuf,
    /// Stop after this long, such as 10s
    #[arg(short, long, value_parser = units::duration)]
    pub duration: Option<Duration>,
    /// Record this many whole training steps, and stop
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Record only while the job's own torch.profiler runs, with one output a window
    #[arg(long, conflicts_with = "steps")]
    pub follow_profiler: bool,
    /// Wait until an RFC 3339 time, a Unix time, or for a while (+5s), so that many hosts start together
    #[arg(long, value_name = "TIME", value_parser = start_time)]
    pub start_at: Option<SystemTime>,
    /// Pause the probes as needed to take at most this share of any thread's time [default: 10% for aten, cuda,
    /// nccl-net and --function, and no limit for the rest]
    #[arg(long, value_name = "P%", value_parser = units::share)]
    max_overhead: Option<f64>,
    /// Do not sample NCCL's connections, which give the times of collectives on the network
    #[arg(long)]
    no_network_samples: bool,
    /// Do not sample the ranks' stacks, which name the line that makes a rank slow
    #[arg(long)]
    no_stack_samples: bool,
    /// The ring between the probes and the recording
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = units::ring_size)]
    buffer_size: u32,
    /// Load the Kineto-ABI plugins in this folder
    #[arg(long, value_name = "DIR", env = "KINETO_PLUGIN_LIB_DIR_PATH")]
    plugin_dir: Option<std::ffi::OsString>,
    /// Let the plugins keep root
    #[arg(long)]
    plugins_as_root: bool,
    /// Write a record of each step of the Ascend correlation to this folder
    #[arg(long, value_name = "DIR")]
    pub diagnostics: Option<PathBuf>,
    #[command(flatten)]
    pub verbosity: Verbosity,
    #[command(flatten)]
    probes: Probes,
}

pub fn start_time(text: &str) -> Result<SystemTime, String> {
    match text.trim_start_matches('+').parse::<Moment>().map_err(|error| error.to_string())? {
        Moment::Offset(wait) => SystemTime::now().checked_add(wait).ok_or("that is too far off".into()),
        Moment::At(time) => Ok(UNIX_EPOCH + Duration::from_nanos(time.0.max(0) as u64)),
    }
}

impl Capture {
    pub fn options(self) -> CaptureOptions {
        let window = match self.steps {
            Some(steps) => Window::Steps(steps),
            None if self.follow_profiler => Window::Profiler,
            None => Window::Always,
        };
        let folder = self.plugin_dir.filter(|folder| !folder.is_empty());
        CaptureOptions {
            wanted: self.probes.wanted(),
            max_overhead: self.max_overhead,
            window,
            skips_network: self.no_network_samples,
            skips_stacks: self.no_stack_samples,
            duration: self.duration,
            start_at: self.start_at,
            ring_bytes: self.buffer_size,
            plugins: folder.map(|folder| plugins::Options { folder: folder.into(), as_root: self.plugins_as_root }),
            ..CaptureOptions::default()
        }
    }
}
