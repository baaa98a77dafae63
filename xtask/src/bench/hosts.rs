//! Many hosts, and a host with many processes.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracer_tests::agent::Agent;
use tracer_tests::assets::UCC_NEWEST;
use tracer_tests::cgroup::Cgroup;
use tracer_tests::command::CommandExt;
use tracer_tests::job::Launch;
use tracer_tests::process::Process;
use tracer_tests::prometheus::Prometheus;
use tracer_tests::tracer::tracer;

use super::measure::usage;
use super::table::Table;

pub fn many(table: &mut Table) -> Result<()> {
    let folder = tracer_tests::scratch("hosts")?;
    tracer(["lab", "synthesize", "--ranks=2048", "--collectives=500"]).arg(folder.path()).read()?;
    // Each host takes as long as a snapshot does, and then prints its recording.
    let via = format!("sh -c 'sleep 1.2; cat {}/$0.trec' {{host}}", folder.path().display());
    let used = usage(&mut tracer(["snapshot", "--hosts=[0-255]", "--via", &via]))?;
    ensure!(used.stdout.contains("Rank 2047 came late"), "{}", used.stdout.lines().take(5).collect::<String>());
    table
        .row("a verdict from 256 simulated hosts", used.seconds, "s")
        .at_most(10.0)
        .note("2,048 ranks, of 500 collectives each");
    Ok(())
}

pub fn selection(table: &mut Table) -> Result<()> {
    const CGROUPS: usize = 250;
    const IN_EACH: usize = 10;
    let sleepers = (0..CGROUPS * IN_EACH).map(|_| Sleeper::start()).collect::<Result<Vec<_>>>()?;
    let pids: Vec<_> = sleepers.iter().map(|sleeper| sleeper.0.id()).collect();
    let all = Cgroup::at("", &pids)?;
    let place = |(index, own): (usize, &[u32])| all.child(&format!("pods/{index}/app"), own);
    let _cgroups = pids.chunks(IN_EACH).enumerate().map(place).collect::<Result<Vec<_>>>()?;
    let job = Launch::functions(1)?.start()?;
    let _own = all.child("job", &job.pids())?;
    // A real host is never without new processes.
    let _forks = Process::spawn(Command::new("sh").args(["-c", "while :; do sleep 0.2; done"]))?;

    for (selected, title) in [("job", "of which one is selected"), ("pods", "all selected, in 500 cgroups")] {
        let agent = Agent::start(&[], &format!("select.cgroups = [\"{}/{selected}\"]", all.top()))?;
        sleep(Duration::from_secs(20));
        let began = Instant::now();
        let spent = agent.metric("tracer_agent_cpu_seconds_total")?;
        sleep(Duration::from_secs(30));
        let share = (agent.metric("tracer_agent_cpu_seconds_total")? - spent) / began.elapsed().as_secs_f64();
        table.row(format!("an idle agent among 2,500 processes, {title}"), share * 100.0, "% of a core").at_most(0.5);

        // That shows that it was watching.
        let newcomer = Launch::ucc(UCC_NEWEST, 1)?.start()?;
        let _place = all.child(&format!("{selected}/newcomer"), &newcomer.pids())?;
        agent.wait_for_processes(1)?;
    }
    Ok(())
}

/// A [`Process`] would take two files for each.
struct Sleeper(std::process::Child);

impl Sleeper {
    fn start() -> Result<Self> {
        Ok(Self(Command::new("sleep").arg("600").spawn()?))
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        // It may have ended by itself.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn alert(table: &mut Table) -> Result<()> {
    let mut job = Launch::ddp(4)?.env("TRACER_JOB", "big").start()?;
    let first = Agent::start(&job.pids()[..2], "host = \"n01\"")?;
    let second = Agent::start(&job.pids()[2..], "host = \"n02\"")?;
    let prometheus = Prometheus::start(&[&first, &second], "5s")?;
    job.run("repeat(lambda: step(delay=0.05), 1200)")?;
    let false_alarms = prometheus.query("count_over_time(ALERTS%5B1h%5D)")?.len();
    table.row("alerts, pending or firing, in a healthy minute", false_alarms as f64, "").at_most(0.0);
    job.hang_on(3)?;
    let began = Instant::now();
    let firing = prometheus.wait_for_firing()?;
    ensure!(firing.iter().all(|alert| alert["labels"]["host"] == "n02"), "{firing:#?}");
    table
        .row("from a hang to the alert that names its host", began.elapsed().as_secs_f64(), "s")
        .at_most(30.0)
        .note("scrapes every 5 s");
    Ok(())
}
