//! The agent on one host, and verdicts over a fleet.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tracer_tests::agent::Agent;
use tracer_tests::assets::NCCL_NEWEST;
use tracer_tests::clickhouse::ClickHouse;
use tracer_tests::command::CommandExt;
use tracer_tests::job::{Job, Launch};
use tracer_tests::process::wait_for;
use tracer_tests::tracer::{json, tracer};

use super::measure::{Spread, memory_mb, usage};
use super::table::Table;

const RANKS: usize = 8;

pub fn host(table: &mut Table) -> Result<()> {
    let (cluster, mut job) =
        (ClickHouse::two_shards()?, Launch::nccl(NCCL_NEWEST, RANKS)?.env("TRACER_JOB", "bench").start()?);
    let mut agent = Agent::start(&job.pids(), &format!("clickhouse.url = \"{}\"", cluster.url(0)))?;
    agent.wait_for_processes(RANKS)?;
    job.send_all(&format!("log on=0; repeat; {}", burst()))?;
    std::thread::sleep(Duration::from_secs(5));
    let read = || {
        Ok::<_, anyhow::Error>([
            agent.metric("tracer_agent_cpu_seconds_total")?,
            agent.metric("tracer_collectives_total")?,
        ])
    };
    let before = read()?;
    let began = Instant::now();
    std::thread::sleep(Duration::from_secs(30));
    let after = read()?;
    let seconds = began.elapsed().as_secs_f64();
    let rate = format!(
        "{:.0} collectives a second on each of {RANKS} ranks, and shipping",
        (after[1] - before[1]) / seconds / RANKS as f64
    );
    table.row("CPU", (after[0] - before[0]) / seconds * 100.0, "% of a core").at_most(2.0).note(rate);
    table.row("memory, with the ring", memory_mb(agent.process.pid(), "VmRSS")?, "MB").at_most(64.0);

    let calls = agent.metric("tracer_collectives_total")?;
    let history: u64 =
        fs::read_dir(agent.data_dir().join("history"))?.flatten().flat_map(|it| it.metadata()).map(|it| it.len()).sum();
    table.row("a collective in the history", history as f64 / calls, "bytes");
    let mut stored = [0.0; 2];
    for shard in 0..2 {
        cluster.query(shard, "OPTIMIZE TABLE tracer_shard.calls FINAL")?;
        let sums = cluster.query(shard, "SELECT sum(bytes_on_disk), sumIf(rows, table = 'calls') FROM system.parts WHERE active AND database = 'tracer_shard'")?;
        sums.split('\t').zip(&mut stored).try_for_each(|(text, sum)| text.parse().map(|value: f64| *sum += value))?;
    }
    table.row("a collective in ClickHouse", stored[0] / stored[1], "bytes").note("all tables together");

    agent.stop()
}

/// What the ranks measure themselves, against the agent's estimate and against its budget.
pub fn overhead(table: &mut Table) -> Result<()> {
    let mut job = Launch::nccl(NCCL_NEWEST, RANKS)?.start()?;
    job.run("log on=0")?;

    let costs = costs_under(&mut job, "max_overhead = 100", 60, 15)?;
    let measured = Spread::of(costs.iter().map(|cost| cost.measured));
    let estimated = Spread::of(costs.iter().map(|cost| cost.estimated));
    table
        .row("with no budget: a rank's time in probes, as the job measures it", measured.median, "%")
        .note(measured.note());
    table
        .row("with no budget: the same, as the agent estimates it", estimated.median, "%")
        .at_least((measured.median * 1e3).ceil() / 1e3);

    // The budget is an average over a period, so the period is made short beside a stretch.
    let costs = costs_under(&mut job, "sampling = { period = \"1s\", window = \"1ms\" }", 400, 5)?;
    let measured = Spread::of(costs.iter().map(|cost| cost.measured));
    table
        .row("with the default budget, as the job measures it", measured.median, "%")
        .at_most(0.25)
        .note(measured.note());
    Ok(())
}

/// Each is a percentage of a rank's time.
struct Cost {
    measured: f64,
    estimated: f64,
}

/// From pairs of stretches of so many bursts, one without the agent and one with it.
fn costs_under(job: &mut Job, settings: &str, bursts: usize, pairs: usize) -> Result<Vec<Cost>> {
    let pids = job.pids();
    let mut busy_share = || -> Result<f64> {
        // The agent's first look at the job is over after this.
        job.run(&format!("repeat times=40; {}", burst()))?;
        let timings = job.run(&format!("repeat times={bursts}; {}", burst()))?;
        Ok(timings.iter().map(|it| it.cpu_ns as f64 / it.wall_ns as f64).sum::<f64>() / RANKS as f64 * 100.0)
    };
    let mut costs = Vec::new();
    for _ in 0..pairs {
        let alone = busy_share()?;
        let mut agent = Agent::start(&pids, settings)?;
        agent.wait_for_processes(RANKS)?;
        let measured = busy_share()? - alone;
        costs.push(Cost { measured, estimated: agent.metric("tracer_agent_overhead_ratio")? * 100.0 });
        ensure!(agent.metric("tracer_collectives_total")? > 0.0, "the agent has recorded nothing");
        agent.stop()?;
    }
    Ok(costs)
}

/// Ten in a row and then a pause come to a little over 500 a second.
fn burst() -> String {
    format!("{}sleep ms=19", "allreduce; ".repeat(10))
}

pub fn fleet(table: &mut Table) -> Result<()> {
    let cluster = ClickHouse::two_shards()?;
    let mut job = Launch::nccl(NCCL_NEWEST, 4)?.env("TRACER_JOB", "hung").start()?;
    let agents = [0, 1].map(|half| {
        Agent::start(
            &job.pids()[2 * half..][..2],
            &format!("host = \"n{half}\"\nclickhouse.url = \"{}\"", cluster.url(half)),
        )
    });
    let agents = agents.into_iter().collect::<Result<Vec<_>>>()?;
    agents.iter().try_for_each(|agent| agent.wait_for_processes(2))?;
    job.run("repeat times=50; allreduce; sync; sleep ms=20")?;
    (0..3).try_for_each(|rank| job.send(rank, "allreduce; sync"))?;
    let (began, ask) = (Instant::now(), |job| tracer(["analyze", "--clickhouse", &cluster.url(0), "--job", job]));
    wait_for("the hang", || {
        Ok(json(&mut ask("hung")).ok().filter(|it| it["findings"][0]["culprits"][0]["where"].is_string()))
    })?;
    table
        .row("from the start of a hang to its culprit and where that is", began.elapsed().as_secs_f64(), "s")
        .at_most(15.0);
    drop((agents, job));

    tracer(["lab", "ship", &cluster.url(0), "--ranks=10000", "--collectives=300"]).read()?;
    let used = usage(&mut ask("made-up-10000"))?;
    ensure!(used.stdout.contains("Rank 9999 came late"), "{}", used.stdout.lines().take(5).collect::<String>());
    table.row("a verdict over 10,000 simulated ranks", used.seconds, "s").at_most(10.0).note("3 million rows");
    Ok(())
}
