//! Real ClickHouse on loopback: two shards from Debian's package, or today's engine through chdb.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::agent::{free_port, http};
use crate::assets::{Arch, debian, venv};
use crate::process::{Process, wait_for};
use crate::repository;

/// The user `agent` has this password.
pub const PASSWORD: &str = "open sesame 4711";

pub struct ClickHouse {
    /// Of each server: its HTTP port, and the port that the other reaches it on.
    ports: Vec<(u16, u16)>,
    servers: Vec<Process>,
    dir: TempDir,
}

impl ClickHouse {
    /// With the schema of a cluster.
    pub fn two_shards() -> Result<Self> {
        let ports = (0..2).map(|_| Ok((free_port()?, free_port()?))).collect::<Result<_>>()?;
        let mut cluster = Self { ports, servers: Vec::new(), dir: crate::scratch("clickhouse")? };
        cluster.start()?;
        for shard in 0..2 {
            cluster.create(shard, "tracer_shard", &["tables.sql"])?;
            cluster.create(shard, "tracer", &["cluster.sql"])?;
        }
        Ok(cluster)
    }

    /// With the schema of one server, and its retention.
    pub fn todays_engine() -> Result<Self> {
        let (port, dir, mut python) =
            (free_port()?, crate::scratch("chdb")?, Command::new(venv(&["chdb==4.5.1"])?.join("bin/python")));
        let server = Process::spawn(
            python.arg(repository().join("tests/src/chdb_server.py")).arg(port.to_string()).arg(dir.path()),
        )?;
        let engine = Self { ports: vec![(port, 0)], servers: vec![server], dir };
        engine.wait()?;
        engine.create(0, "tracer", &["tables.sql", "retention.sql"])?;
        Ok(engine)
    }

    fn create(&self, shard: usize, database: &str, files: &[&str]) -> Result<()> {
        http(&self.url(shard), Some(&format!("CREATE DATABASE {database}")))?;
        for file in files {
            let text = fs::read_to_string(repository().join("deploy/clickhouse").join(file))?;
            let text: Vec<_> = text.lines().filter(|line| !line.starts_with("--")).collect();
            for statement in text.join("\n").split(';').filter(|it| !it.trim().is_empty()) {
                http(&format!("{}/?database={database}", self.url(shard)), Some(statement))?;
            }
        }
        Ok(())
    }

    pub fn url(&self, shard: usize) -> String {
        format!("http://127.0.0.1:{}", self.ports[shard].0)
    }

    /// The answer as text, without its last line end.
    pub fn query(&self, shard: usize, sql: &str) -> Result<String> {
        Ok(http(&format!("{}/?database=tracer", self.url(shard)), Some(sql))?.trim_end().into())
    }

    /// Sends an `INSERT` with its rows, and waits until every shard has them.
    pub fn insert(&self, request: &[u8]) -> Result<()> {
        let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
        agent.post(format!("{}/?database=tracer&insert_distributed_sync=1", self.url(0))).send(request)?;
        Ok(())
    }

    pub fn stop(&mut self) -> Result<()> {
        self.servers.drain(..).try_for_each(|mut server| {
            server.signal(crate::process::Signal::KILL).and_then(|()| server.wait().map(drop))
        })
    }

    pub fn start(&mut self) -> Result<()> {
        let root = debian("clickhouse-server")?;
        let libraries = ["lib", "usr/lib"].map(|lib| root.join(lib).join(format!("{}-linux-gnu", Arch::HOST.name())));
        let shard = |(_, port): &(u16, u16)| {
            format!("<shard><replica><host>127.0.0.1</host><port>{port}</port></replica></shard>")
        };
        let shards: String = self.ports.iter().map(shard).collect();
        let user = |name, password| {
            format!(
                "<{name}><password>{password}</password><networks><ip>127.0.0.1</ip></networks><profile>default</profile><quota>default</quota></{name}>"
            )
        };
        let users = user("default", "") + &user("agent", PASSWORD);
        for (http_port, tcp_port) in &self.ports {
            let home = self.dir.path().join(http_port.to_string());
            let config = format!(
                "<yandex><logger><level>warning</level><console>1</console></logger><listen_host>127.0.0.1</listen_host>\
                 <http_port>{http_port}</http_port><tcp_port>{tcp_port}</tcp_port><path>{}/</path><timezone>UTC</timezone>\
                 <mark_cache_size>5368709120</mark_cache_size><remote_servers><tracer>{shards}</tracer></remote_servers>\
                 <profiles><default/></profiles><quotas><default/></quotas><users>{users}</users></yandex>",
                home.display()
            );
            fs::create_dir_all(&home)?;
            fs::write(home.join("config.xml"), config)?;
            let mut server = Command::new(root.join("usr/sbin/clickhouse-server"));
            server
                .arg("--config-file=config.xml")
                .current_dir(home)
                .env("LD_LIBRARY_PATH", std::env::join_paths(&libraries)?);
            self.servers.push(Process::spawn(&mut server)?);
        }
        self.wait()
    }

    fn wait(&self) -> Result<()> {
        let answers = (0..self.ports.len()).try_for_each(|shard| {
            wait_for("ClickHouse", || Ok(http(&self.url(shard), Some("SELECT 1")).ok())).map(drop)
        });
        answers.with_context(|| self.servers.iter().map(Process::describe).collect::<String>())
    }
}
