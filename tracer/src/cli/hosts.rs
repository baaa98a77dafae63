//! `--hosts` and `--via`: the same command on every host of a job, and the hidden command that each host runs.

use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use clap::Parser;

use super::console::StatusLine;
use super::options::Targets;
use super::{Cli, attach, note, note_lines, snapshot, warn};
use crate::capture::privilege;
use crate::remote::request::{self, Request};
use crate::remote::{self, Errand, Progress, Route, Via, hostlist};
use crate::report::{Invocation, MissingHost};
use crate::session::destination::Destination;
use crate::text::{shell_word, some_of, units};

#[derive(clap::Args)]
#[command(next_help_heading = "Hosts")]
pub struct Hosts {
    /// Run on all these hosts at once, such as n[01-16], and give one verdict
    #[arg(long, value_name = "LIST", value_parser = host_list)]
    hosts: Option<String>,
    /// How to reach them: ssh, srun, or a command such as 'kubectl exec -i {host} --'. With --job ID and no --hosts,
    /// Slurm is asked for them [default: ssh]
    #[arg(long, value_name = "HOW", value_parser = way)]
    via: Option<String>,
    /// Judge without a host that is this much later than it should be
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = units::duration)]
    host_timeout: Duration,
    /// The program on the hosts [default: tracer]
    #[arg(long, value_name = "PATH", value_parser = program)]
    remote_tracer: Option<String>,
}

fn host_list(text: &str) -> Result<String, hostlist::HostlistError> {
    hostlist::expand(text).map(|_| text.into())
}

fn way(text: &str) -> Result<String, String> {
    text.parse::<Via>().map(|_| text.into())
}

fn program(text: &str) -> Result<String, &'static str> {
    if !text.is_empty() && shell_word(text) == text {
        Ok(text.into())
    } else {
        Err("give a path that a shell needs no quotes for")
    }
}

/// When the hosts' work begins, and how long it takes.
pub struct Schedule {
    pub start_at: Option<SystemTime>,
    /// `None` if it goes on until it is stopped.
    pub length: Option<Duration>,
    /// It is a capture, whose hosts must all record at one time, and which can end early.
    pub is_capture: bool,
}

impl Hosts {
    pub fn are_given(&self) -> bool {
        self.hosts.is_some() || self.via.is_some()
    }

    /// Runs this very command on each, and writes their recordings as one.
    pub fn gather(
        &self,
        targets: &Targets,
        schedule: Schedule,
        destination: &Destination,
    ) -> anyhow::Result<Invocation> {
        let via = self.via.as_deref().map_or(Ok(Via::Ssh), str::parse).map_err(anyhow::Error::msg)?;
        let routes = self.routes(&via, targets.job.as_deref())?;
        let now = SystemTime::now();
        let together = (schedule.is_capture && routes.len() > 1).then(|| now + time_to_reach(routes.len()));
        let start_at = schedule.start_at.or(together);
        let wait = start_at.and_then(|time| time.duration_since(now).ok()).unwrap_or_default();
        let errand = Errand {
            program: self.remote_tracer.clone().unwrap_or_else(|| default_program(&via)),
            routes,
            via,
            request: Request::new(std::env::args_os(), start_at),
            length: schedule.length.map(|length| length.saturating_add(wait)),
            patience: self.host_timeout,
            can_stop: schedule.is_capture,
        };
        note(format_args!("Asking {}", hosts(errand.routes.len())));
        let mut watcher = Watcher { line: StatusLine::new(true), has_told_live: false, last_told: Duration::ZERO };
        let missing_hosts = remote::gather(&errand, destination, |progress| watcher.show(&progress));
        watcher.line.clear();
        let missing_hosts = missing_hosts?;
        if !missing_hosts.is_empty() {
            let names: Vec<_> = missing_hosts.iter().map(|missing| &missing.host).collect();
            warn(format_args!("no whole recording came from {}", some_of(&names)));
        }
        if destination.readable().is_none() && !missing_hosts.is_empty() {
            note_lines(&MissingHost::list(&missing_hosts));
        }
        Ok(Invocation { targets: Some(self.as_typed(targets)), missing_hosts, ..Invocation::default() })
    }

    fn routes(&self, via: &Via, job: Option<&str>) -> anyhow::Result<Vec<Route>> {
        let listed = self.hosts.as_deref().map(hostlist::expand).transpose()?;
        let of_slurm = match job {
            Some(job) if listed.is_none() || *via == Via::Srun => remote::slurm_routes(job)?,
            None if listed.is_none() => {
                bail!("--via needs hosts\n  Add --hosts LIST, or --job ID for the nodes of a Slurm job.")
            }
            _ => Vec::new(),
        };
        let Some(listed) = listed else { return Ok(of_slurm) };
        // Without an allocation to join, srun would ask for a new one.
        if *via == Via::Srun && job.is_none() && std::env::var_os("SLURM_JOB_ID").is_none() {
            bail!("--via srun needs the job whose nodes it is to run on\n  Add --job ID.");
        }
        let route = |host: String| {
            let own = of_slurm.iter().find(|route| route.host == host).or(of_slurm.first());
            Route { allocation: own.and_then(|route| route.allocation.clone()), host }
        };
        Ok(listed.into_iter().map(route).collect())
    }

    fn as_typed(&self, targets: &Targets) -> String {
        let mut words = vec![targets.as_typed()];
        for (option, value) in
            [("--hosts", &self.hosts), ("--via", &self.via), ("--remote-tracer", &self.remote_tracer)]
        {
            words.extend(value.as_ref().map(|value| format!("{option} {}", shell_word(value))));
        }
        words.join(" ").trim_start().into()
    }
}

fn time_to_reach(hosts: usize) -> Duration {
    Duration::from_secs(2) + Duration::from_millis(10) * hosts as u32
}

/// srun looks for a program on this host's `PATH`, so where that has no tracer, only this one's own path can work.
fn default_program(via: &Via) -> String {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_on_path = std::env::split_paths(&path).any(|folder| folder.join("tracer").is_file());
    match std::env::current_exe() {
        Ok(own) if *via == Via::Srun && !is_on_path => own.to_string_lossy().into(),
        _ => "tracer".into(),
    }
}

fn hosts(count: usize) -> String {
    if count == 1 { "1 host".into() } else { format!("{count} hosts") }
}

/// Shows progress: in one line on a terminal, and now and then in a log.
struct Watcher {
    line: StatusLine,
    has_told_live: bool,
    last_told: Duration,
}

impl Watcher {
    fn show(&mut self, progress: &Progress) {
        const LOG_EVERY: Duration = Duration::from_secs(5);
        let &Progress { elapsed, live, ref awaited, .. } = progress;
        if live > 0 && (live == awaited.len() || elapsed >= LOG_EVERY) && !self.has_told_live {
            self.has_told_live = true;
            self.line.clear();
            note(format_args!("Tracing on {}. Ctrl-C stops.", hosts(live)));
        }
        let is_recording = live > 0 && !progress.is_overdue;
        let seconds = elapsed.as_secs();
        let state = if is_recording {
            format!("{seconds} s: recording on {live} of {}", hosts(progress.hosts))
        } else {
            format!("{seconds} s: waiting for {} of {}: {}", awaited.len(), hosts(progress.hosts), some_of(awaited))
        };
        if std::io::stderr().is_terminal() {
            self.line.draw(elapsed, || state);
        } else if !is_recording && elapsed - self.last_told >= LOG_EVERY {
            self.last_told = elapsed;
            note(state);
        }
    }
}

#[derive(clap::Args)]
pub struct Serve {
    request: Request,
}

/// Does on this host what another has asked for, and prints the recording.
pub fn serve(Serve { request }: Serve) -> anyhow::Result<ExitCode> {
    if !rustix::process::geteuid().is_root() && !privilege::SYS_PTRACE.is_held() {
        let own = std::env::current_exe().context("cannot find tracer's own file")?;
        let cause = Command::new("sudo").arg("-n").arg(own).arg(request::SERVE).arg(request.word()).exec();
        note(format_args!("sudo: {cause}"));
        return Ok(ExitCode::FAILURE);
    }
    match Cli::try_parse_from(&request.arguments)?.command {
        super::Command::Snapshot(args) => snapshot::serve(args, request.start_at),
        super::Command::Attach(args) => {
            std::thread::Builder::new().name("stdin".into()).spawn(stop_when_told)?;
            attach::serve(args, request.start_at)
        }
        _ => bail!("only `snapshot` and `attach` run for another host"),
    }
}

/// The end of stdin means nothing, since not every way to a host passes it on.
fn stop_when_told() {
    if std::io::stdin().lines().map_while(Result::ok).any(|line| line == request::STOP) {
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TERM);
    }
}
