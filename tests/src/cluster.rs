//! A login host and two nodes on one private loopback, with the real Slurm and the real sshd.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use crate::assets::{debian, system};
use crate::command::CommandExt;
use crate::host::Host;
use crate::network::Network;
use crate::process::{Process, wait_for};

/// The id of the first job, which is the one that the guides use.
pub const FIRST_JOB: &str = "4711";
/// Has no password and no privilege, but may log in to the nodes and run `sudo tracer` there.
pub const USER: &str = "oncall";
/// `n03` has an address, and is down.
const ADDRESSES: &str = "127.0.0.1 localhost\n127.0.0.10 login\n127.0.0.11 n01\n127.0.0.12 n02\n127.0.0.13 n03\n";
const BATCH_SCRIPT: &str = r#"#!/bin/bash
srun --ntasks-per-node=1 bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' bash "$@"
"#;

pub struct Cluster {
    pub login: Host,
    pub nodes: [Host; 2],
    daemons: Vec<Process>,
    /// All three hosts have it.
    shared: TempDir,
}

impl Cluster {
    pub fn start() -> Result<Self> {
        system(&["iproute2", "openssh-client", "procps", "sudo"])?;
        let packages = [debian("slurm-wlm")?, debian("openssh-server")?];
        // Debian's installation would make these links.
        for daemon in ["slurmctld", "slurmd", "slurmstepd"] {
            let linked = symlink(format!("{daemon}-wlm"), packages[0].join("usr/sbin").join(daemon));
            linked.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })?;
        }
        let network = Network::new()?;
        let host = |name| Host::with(name, network.clone(), &packages);
        let nodes = [host("n01")?, host("n02")?];
        let mut cluster =
            Self { login: host("login")?, nodes, daemons: Vec::new(), shared: crate::scratch("cluster")? };
        fs::set_permissions(&cluster.shared, fs::Permissions::from_mode(0o755))?;
        // With 127.0.0.1 alone, Slurm's `getaddrinfo` resolves nothing.
        cluster.login.run("ip address add 127.0.0.10/8 dev lo")?;
        for host in cluster.hosts() {
            host.write("/etc/hosts", ADDRESSES)?;
        }
        cluster.start_slurm()?;
        cluster.start_sshd()?;
        Ok(cluster)
    }

    fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.nodes.iter().chain([&self.login])
    }

    /// It runs its arguments once on each node.
    pub fn batch_script(&self) -> PathBuf {
        self.shared.path().join("job.sh")
    }

    fn start_slurm(&mut self) -> Result<()> {
        let shared = self.shared.path().display().to_string();
        fs::write(self.batch_script(), BATCH_SCRIPT)?;
        let settings = format!(
            "ClusterName=test\nSlurmctldHost=login\nSlurmUser=root\nFirstJobId={FIRST_JOB}\nAuthInfo={shared}/munge\n\
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nSlurmdParameters=config_overrides\nMailProg=/bin/true\n\
             SchedulerParameters=batch_sched_delay=0,bf_interval=1\nStateSaveLocation=/run/slurmctld\nSlurmdSpoolDir=/run/slurmd\n\
             SlurmctldPidFile=/run/slurmctld.pid\nSlurmdPidFile=/run/slurmd.pid\n\
             NodeName=n01 Port=7001 CPUs=2\nNodeName=n02 Port=7002 CPUs=2\nPartitionName=all Nodes=n0[1-2] Default=YES\n"
        );
        for host in self.hosts() {
            host.write("/etc/slurm/slurm.conf", &settings)?;
        }
        self.login.run("mungekey --create --keyfile=/run/munge.key")?;
        let files = ["--key-file=/run/munge.key", "--pid-file=/run/munge.pid", "--seed-file=/run/munge.seed"];
        let socket = format!("--socket={shared}/munge");
        self.daemons
            .push(Process::spawn(self.login.command(["munged", "--foreground", "--force", &socket]).args(files))?);
        wait_for("munged", || Ok(self.shared.path().join("munge").exists().then_some(())))?;
        self.daemons.push(Process::spawn(&mut self.login.command(["slurmctld", "-D"]))?);
        for node in &self.nodes {
            // All that it starts is then below the host's first process, as on a real one.
            node.run("slurmd </dev/null >/dev/null 2>&1")?;
        }
        let is_idle = || self.login.run("sinfo --noheader --states=idle --format=%D").is_ok_and(|it| it.trim() == "2");
        wait_for("both nodes", || Ok(is_idle().then_some(()))).map_err(|error| error.context(self.output()))
    }

    fn start_sshd(&mut self) -> Result<()> {
        let key = self.shared.path().join("key");
        self.login.command(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key).read()?;
        let key = key.display();
        let client =
            format!("User {USER}\nIdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n");
        self.login.write("/etc/ssh/ssh_config", &client)?;
        for node in &self.nodes {
            node.run(&format!(
                "mkdir /run/sshd; id sshd || useradd --system sshd; useradd --password '*' --home-dir / {USER}; \
                 echo '{USER} ALL = NOPASSWD: /usr/local/bin/tracer' > /etc/sudoers.d/tracer"
            ))?;
            // Many clusters greet each login, on stdout.
            node.write("/etc/ssh/sshrc", "echo Welcome to the cluster\n")?;
            let server =
                format!("ListenAddress {}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n", node.name);
            node.write("/etc/ssh/sshd_config", &server)?;
            let mut sshd = Process::spawn(&mut node.command(["/usr/sbin/sshd", "-D", "-e"]))?;
            sshd.wait_for_line("Server listening")?;
            self.daemons.push(sshd);
        }
        Ok(())
    }

    pub fn output(&self) -> String {
        self.daemons.iter().map(Process::describe).collect()
    }
}
