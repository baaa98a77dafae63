//! A running `tracer agent`, on loopback and with a folder of its own.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::process::{Process, Signal, wait_for};
use crate::tracer::tracer;

/// A port that was free a moment ago.
pub fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// The body of the answer to a GET, or to a POST if there is something to send.
pub fn http(url: &str, body: Option<&str>) -> Result<String> {
    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build());
    let mut response = body.map_or_else(|| agent.get(url).call(), |body| agent.post(url).send(body))?;
    let text = response.body_mut().read_to_string()?;
    ensure!(response.status() == 200, "{url} answered {}: {text}", response.status());
    Ok(text)
}

pub struct Agent {
    pub process: Process,
    pub address: String,
    dir: TempDir,
}

impl Agent {
    /// Watches these processes and their descendants. `more` is TOML.
    pub fn start(trees: &[u32], more: &str) -> Result<Self> {
        let dir = crate::scratch("agent")?;
        write_config(&dir, trees, more)?;
        let (process, address) = spawn(&dir)?;
        Ok(Self { process, address, dir })
    }

    pub fn configure(&self, trees: &[u32], more: &str) -> Result<()> {
        write_config(&self.dir, trees, more)
    }

    /// Kills it, and starts another on the same folder.
    pub fn crash_and_restart(&mut self) -> Result<()> {
        self.process.signal(Signal::KILL)?;
        self.process.wait()?;
        (self.process, self.address) = spawn(&self.dir)?;
        Ok(())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.process.signal(Signal::TERM)?;
        ensure!(self.process.wait()?.success(), "{}", self.process.describe());
        Ok(())
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn get(&self, path: &str) -> Result<String> {
        http(&format!("http://{}{path}", self.address), None)
    }

    /// The sum of the series that start this way.
    pub fn metric(&self, prefix: &str) -> Result<f64> {
        let text = self.get("/metrics")?;
        text.lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?))
            .sum()
    }

    pub fn wait_for_metric(&self, prefix: &str, is_reached: impl Fn(f64) -> bool) -> Result<f64> {
        let reached = wait_for(prefix, || Ok(Some(self.metric(prefix)?).filter(|&value| is_reached(value))));
        reached.with_context(|| format!("{}\n{}", self.get("/metrics").unwrap_or_default(), self.process.describe()))
    }

    /// Waits until this many processes have their probes.
    pub fn wait_for_processes(&self, count: usize) -> Result<()> {
        self.wait_for_metric("tracer_agent_processes", |now| now == count as f64).map(drop)
    }
}

fn write_config(dir: &TempDir, trees: &[u32], more: &str) -> Result<()> {
    let data = dir.path().join("data");
    let text = format!("listen = \"127.0.0.1:0\"\ndata_dir = {data:?}\nselect.trees = {trees:?}\n{more}\n");
    Ok(fs::write(dir.path().join("agent.toml"), text)?)
}

fn spawn(dir: &TempDir) -> Result<(Process, String)> {
    let mut process = Process::spawn(tracer(["agent", "--config"]).arg(dir.path().join("agent.toml")))?;
    let line = process.wait_for_line("Listening on http://")?;
    Ok((process, line.split(['/', ',']).nth(2).unwrap_or_default().into()))
}
