//! Runs one row's job, and gathers what `tracer` says of it at each moment, from files and through ClickHouse.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tracer_tests::agent::Agent;
use tracer_tests::clickhouse::ClickHouse;
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Call, Job, Launch};
use tracer_tests::process::{Signal, wait_for};
use tracer_tests::tracer::{Capture, json, pid_list, tracer};

use super::row::{Launcher, Row};

/// When `tracer` comes to the job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    Before,
    After,
    Snapshot,
    /// A snapshot with `--no-probes`.
    Look,
    /// It is given only the dumps that PyTorch writes.
    Dumps,
    /// An agent is there all along.
    Agent,
}

impl Moment {
    pub fn name(self) -> &'static str {
        match self {
            Self::Before => "attached before",
            Self::After => "attached after",
            Self::Snapshot => "snapshot",
            Self::Look => "snapshot with no probes",
            Self::Dumps => "PyTorch's dumps",
            Self::Agent => "agent",
        }
    }
}

/// What the job itself knows.
#[derive(Default)]
pub struct Truth {
    /// By rank. A process that holds all the ranks is there once.
    pub pids: Vec<u32>,
    /// By rank, the steps that it has logged since the fault was planted.
    pub steps: Vec<Vec<Call>>,
    /// The last step of the first rank before that.
    pub healthy_step: Option<Call>,
}

pub struct Verdict {
    pub moment: Moment,
    pub is_from_fleet: bool,
    pub report: Value,
}

pub struct Trial {
    pub verdicts: Vec<Verdict>,
    pub truth: Truth,
}

pub fn play(row: &Row, server: &ClickHouse) -> Result<Trial> {
    let folder = tracer_tests::scratch("faults")?;
    let mut job = (row.launch)()?.env("TRACER_JOB", &row.name).start()?;
    job.fifo()?;
    let neighbour = row.neighbour.map(|launch| start_neighbour(launch, &row.name)).transpose()?;
    let roots: Vec<_> = neighbour.iter().chain([&job]).flat_map(Job::roots).collect();
    let healthy_step = take_steps(&mut job)?.into_iter().next().and_then(|mut steps| steps.pop());
    let hogs = row.is_contended.then(keep_cpus_busy).transpose()?;
    let agent = row
        .moments
        .contains(&Moment::Agent)
        .then(|| start_agent(&job, &roots, server, row.agent_settings))
        .transpose()?;

    let mut recordings = Vec::new();
    if let Some(recorder) = row.recorder {
        start(row, &mut job)?;
        recordings.push((Moment::Before, recorder(&mut job, folder.path())?));
    } else {
        if !row.moments.contains(&Moment::Before) {
            start(row, &mut job)?;
            sleep(Duration::from_secs(1));
        }
        for (index, &moment) in row.moments.iter().enumerate() {
            if matches!(moment, Moment::Agent | Moment::Dumps) {
                continue;
            }
            recordings.push((moment, record(row, &mut job, &roots, moment, &folder.path().join(index.to_string()))?));
        }
    }
    let mut verdicts = Vec::new();
    if let Some(mut agent) = agent {
        agent.stop()?;
        verdicts.push(Verdict { moment: Moment::Agent, is_from_fleet: false, report: analyze(&[agent.data_dir()])? });
        verdicts.push(Verdict { moment: Moment::Agent, is_from_fleet: true, report: ask(server, &row.name)? });
    }
    if row.moments.contains(&Moment::Dumps) {
        verdicts.push(Verdict { moment: Moment::Dumps, is_from_fleet: false, report: analyze(&[job.dump()?])? });
    }
    let truth = Truth { pids: job.pids(), steps: take_steps(&mut job)?, healthy_step };
    drop((job, neighbour, hogs));

    for (index, (moment, paths)) in recordings.into_iter().enumerate() {
        verdicts.push(Verdict { moment, is_from_fleet: false, report: analyze(&paths)? });
        if !row.is_for_files_only {
            let name = format!("{} #{index}", row.name);
            tracer(["lab", "ship", &server.url(0), "--job", &name]).args(&paths).read()?;
            verdicts.push(Verdict { moment, is_from_fleet: true, report: ask(server, &name)? });
        }
    }
    Ok(Trial { verdicts, truth })
}

fn keep_cpus_busy() -> Result<Job> {
    let mut hogs = Launch::functions(std::thread::available_parallelism()?.get() + 1)?.start()?;
    hogs.send_all("repeat; call")?;
    Ok(hogs)
}

fn start_neighbour(launch: Launcher, name: &str) -> Result<Job> {
    let mut job = launch()?.env("TRACER_JOB", name).start()?;
    job.send_all("repeat(lambda: step(delay=0.05))")?;
    Ok(job)
}

fn start_agent(job: &Job, roots: &[u32], server: &ClickHouse, more: &str) -> Result<Agent> {
    let settings = format!("stall_after = 2\nclickhouse.url = \"{}\"\n{more}", server.url(0));
    let agent = Agent::start(roots, &settings)?;
    wait_for(
        "the agent's probes",
        || Ok((agent.metric("tracer_agent_processes")? >= job.size() as f64).then_some(())),
    )?;
    Ok(agent)
}

fn start(row: &Row, job: &mut Job) -> Result<()> {
    if let Some(start) = row.start {
        return start(job);
    }
    let fifo = job.fifo()?;
    (0..job.size()).try_for_each(|rank| job.send(rank, &(row.line)(rank).replace("FIFO", &fifo.to_string_lossy())))
}

/// The processes that each tracer is given.
fn targets(row: &Row, job: &Job, roots: &[u32]) -> Vec<Vec<u32>> {
    let pids = row.targets.map_or_else(|| roots.to_vec(), |ranks| ranks.iter().map(|&rank| job.pids()[rank]).collect());
    pids.chunks(if row.has_two_hosts { pids.len() / 2 } else { pids.len() }).map(Vec::from).collect()
}

/// Returns the recordings, whose names start with `stem`.
fn record(row: &Row, job: &mut Job, roots: &[u32], moment: Moment, stem: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    let mut commands = Vec::new();
    for (host, pids) in targets(row, job, roots).iter().enumerate() {
        let mut command = match moment {
            Moment::Snapshot => tracer(["snapshot"]),
            Moment::Look => tracer(["snapshot", "--no-probes"]),
            _ => tracer(["attach"]),
        };
        let path = stem.with_extension(format!("{host}.trec"));
        command.args(["--tree", "--pid", &pid_list(pids), "-o"]).arg(&path);
        commands.push(command);
        paths.push(path);
    }
    if matches!(moment, Moment::Snapshot | Moment::Look) {
        commands.iter_mut().try_for_each(|command| command.read().map(drop))?;
    } else {
        let mut captures = commands.iter_mut().map(Capture::start).collect::<Result<Vec<_>>>()?;
        if moment == Moment::Before {
            start(row, job)?;
        }
        match row.seconds.map(Duration::from_secs) {
            Some(time) if moment == Moment::After && row.hangs => sleep(time.min(Duration::from_secs(2))),
            Some(time) => sleep(time),
            None => _ = job.wait_all()?,
        }
        for capture in &captures {
            // One that has ended already says why when it is waited for.
            let _ = capture.process.signal(Signal::INT);
        }
        captures.iter_mut().try_for_each(Capture::wait)?;
    }
    for path in &mut paths[1..] {
        let moved = path.with_extension("moved.trec");
        tracer(["lab", "skew", "--host=second", "--offset-ms=7"]).arg(&*path).arg(&moved).read()?;
        *path = moved;
    }
    Ok(paths)
}

fn analyze(paths: &[PathBuf]) -> Result<Value> {
    json(tracer(["analyze"]).args(paths))
}

fn ask(server: &ClickHouse, job: &str) -> Result<Value> {
    json(&mut tracer(["analyze", "--clickhouse", &server.url(0), "--job", job]))
}

fn take_steps(job: &mut Job) -> Result<Vec<Vec<Call>>> {
    let mut logs = job.take_log()?;
    for log in &mut logs {
        log.retain(Call::is_step);
    }
    Ok(logs)
}
