//! The real Prometheus, with the alert rules of `deploy/`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::agent::{Agent, free_port, http};
use crate::assets::debian;
use crate::process::{Process, wait_for};
use crate::repository;

pub fn program(name: &str) -> Result<PathBuf> {
    Ok(debian("prometheus")?.join("usr/bin").join(name))
}

pub struct Prometheus {
    port: u16,
    _process: Process,
    _folder: TempDir,
}

impl Prometheus {
    /// Returns once it has scraped them all.
    pub fn start(agents: &[&Agent], scrape_interval: &str) -> Result<Self> {
        let folder = crate::scratch("prometheus")?;
        let port = free_port()?;
        let targets: Vec<_> = agents.iter().map(|agent| &agent.address).collect();
        let config = json!({
            "scrape_configs": [{"job_name": "tracer", "scrape_interval": scrape_interval, "static_configs": [{"targets": targets}]}],
            "rule_files": [repository().join("deploy/prometheus/alerts.yml")],
        });
        fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
        let mut command = Command::new(program("prometheus")?);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}")).current_dir(&folder);
        let prometheus = Self {
            port,
            _process: Process::spawn(command.arg("--config.file=prometheus.yml").arg("--storage.tsdb.path=data"))?,
            _folder: folder,
        };
        wait_for("the first scrapes", || Ok(prometheus.query("up==1").ok().filter(|up| up.len() == agents.len())))?;
        Ok(prometheus)
    }

    /// The series of a query that needs no escapes in a URL.
    pub fn query(&self, query: &str) -> Result<Vec<Value>> {
        let answer = http(&format!("http://127.0.0.1:{}/api/v1/query?query={query}", self.port), None);
        let answer: Value = serde_json::from_str(&answer?)?;
        Ok(answer["data"]["result"].as_array().cloned().unwrap_or_default())
    }

    /// Each has its `state`, `labels` and `annotations`.
    pub fn alerts(&self) -> Result<Vec<Value>> {
        let answer: Value =
            serde_json::from_str(&http(&format!("http://127.0.0.1:{}/api/v1/alerts", self.port), None)?)?;
        Ok(answer["data"]["alerts"].as_array().cloned().unwrap_or_default())
    }

    pub fn wait_for_firing(&self) -> Result<Vec<Value>> {
        wait_for("an alert", || {
            let firing: Vec<_> = self.alerts()?.into_iter().filter(|alert| alert["state"] == "firing").collect();
            Ok((!firing.is_empty()).then_some(firing))
        })
    }
}
