//! `cargo xtask image`: builds `deploy/Containerfile` with podman, and runs it as `deploy/daemonset.yaml` says, beside a
//! job in another container.
//!
//! No registry is needed: the two base images are made from Debian's packages and this machine's Rust.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tracer_tests::agent::http;
use tracer_tests::assets::{NCCL_NEWEST, cache_dir, cached, system, venv};
use tracer_tests::command::{CommandExt, announce};
use tracer_tests::host::Host;
use tracer_tests::job::Launch;
use tracer_tests::process::{Process, wait_for};
use tracer_tests::repository;
use tracer_tests::tracer::cargo;

use crate::root;

const POD_UID: &str = "0f3c9d1e-77aa-4b0c-9d55-1c2b3a4d5e6f";
const BASE: &str = "docker.io/library/debian:bookworm-slim";
const RUST: &str = "docker.io/library/rust:1-bookworm";
/// Inside the image, as the official one has it.
const CARGO_HOME: &str = "/usr/local/cargo";

pub fn run() -> Result<()> {
    if !root::is_ready() {
        cargo().args(["fetch", "--locked"]).run()?;
        return root::rerun_with(&["--workspace"]);
    }
    system(&["podman", "runc", "debootstrap", "procps"])?;
    build()?;
    run_as_daemonset()
}

/// Its images are kept in the cache, apart from the user's own. crun would refuse a host that has both versions of cgroups.
fn podman() -> Result<Vec<String>> {
    let store = format!("--root={}", cache_dir()?.join("podman").display());
    let options =
        ["--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none", "--runroot=/run/tracer-podman"];
    Ok(["podman", &store].into_iter().chain(options).map(String::from).collect())
}

fn command(words: Vec<String>, more: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(more);
    command
}

fn build() -> Result<()> {
    let bases = cached("image-bases", |folder| {
        announce("Making the base images with debootstrap");
        let tree = folder.join("tree");
        Command::new("debootstrap").args(["--variant=minbase", "bookworm"]).arg(&tree).read()?;
        pack(&tree, &folder.join("debian.tar"))?;
        let compiler = ["apt-get", "install", "--yes", "--no-install-recommends", "gcc", "libc6-dev", "make"];
        Command::new("chroot").arg(&tree).args(compiler).read()?;
        let rust = Command::new("rustc").args(["--print", "sysroot"]).read()?;
        let parts = ["bin", "lib"].map(|part| Path::new(rust.trim()).join(part));
        Command::new("cp").arg("--archive").args(parts).arg(tree.join("usr/local")).read()?;
        pack(&tree, &folder.join("rust.tar"))?;
        Ok(fs::remove_dir_all(tree)?)
    })?;
    for (name, file) in [(BASE, "debian.tar"), (RUST, "rust.tar")] {
        if command(podman()?, ["image", "exists", name]).read().is_err() {
            let path = "--change=ENV PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin";
            command(podman()?, ["import", path, "--change=ENV CARGO_NET_OFFLINE=true"])
                .arg(format!("--change=ENV CARGO_HOME={CARGO_HOME}"))
                .arg(bases.join(file))
                .arg(name)
                .read()?;
        }
    }
    let home =
        std::env::var_os("CARGO_HOME").map(PathBuf::from).or(std::env::home_dir().map(|home| home.join(".cargo")));
    let crates = format!("--volume={}/registry:{CARGO_HOME}/registry:O", home.context("no home")?.display());
    let options =
        ["build", "--network=host", "--pull=never", &crates, "--file=deploy/Containerfile", "--tag=tracer", "."];
    command(podman()?, options).current_dir(repository()).run()
}

fn pack(tree: &Path, file: &Path) -> Result<()> {
    Command::new("tar").arg("--create").arg("--file").arg(file).arg("--directory").arg(tree).arg(".").read().map(drop)
}

/// The ConfigMap, and the DaemonSet's pod.
fn manifest() -> Result<(Value, Value)> {
    const AS_JSON: &str = "import json, sys, yaml; print(json.dumps(list(yaml.safe_load_all(open(sys.argv[1])))))";
    let mut python = Command::new(venv(&["pyyaml"])?.join("bin/python"));
    let documents = python.args(["-c", AS_JSON]).arg(repository().join("deploy/daemonset.yaml")).read()?;
    let documents: Value = serde_json::from_str(&documents)?;
    Ok((documents[0]["data"].clone(), documents[1]["spec"]["template"]["spec"].clone()))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// podman's options for what the manifest asks of the kubelet. What that would keep on the node goes into `scratch`.
fn options_of_agent(node: &Host, scratch: &Path) -> Result<Vec<String>> {
    let (config, pod) = manifest()?;
    let container = &pod["containers"][0];
    let security = &container["securityContext"];
    ensure!(security["privileged"] == false, "the agent is meant to need no privileged container");
    let mut options = vec!["--cgroupns=private".into(), format!("--env=TRACER_HOST={}", node.name)];
    let mut add_if = |is_asked, option: &str| {
        if is_asked {
            options.push(option.into());
        }
    };
    add_if(pod["hostPID"] == true, "--pid=host");
    add_if(security["readOnlyRootFilesystem"] == true, "--read-only");
    add_if(security["readOnlyRootFilesystem"] == true, "--read-only-tmpfs=false");
    add_if(security["seccompProfile"]["type"] == "Unconfined", "--security-opt=seccomp=unconfined");
    add_if(security["appArmorProfile"]["type"] == "Unconfined", "--security-opt=apparmor=unconfined");
    for change in ["drop", "add"] {
        options.extend(
            list(&security["capabilities"][change]).iter().map(|name| format!("--cap-{change}={}", text(name))),
        );
    }
    for mount in list(&container["volumeMounts"]) {
        let volume = list(&pod["volumes"]).iter().find(|it| it["name"] == mount["name"]).context("no such volume")?;
        let mut source = PathBuf::from(text(&volume["hostPath"]["path"]));
        if !source.starts_with("/sys") {
            source = scratch.join(text(&mount["name"]));
            fs::create_dir(&source)?;
        }
        if volume["configMap"].is_object() {
            fs::write(source.join("agent.toml"), text(&config["agent.toml"]))?;
        }
        let mode = if mount["readOnly"] == true { "ro" } else { "rw" };
        options.push(format!("--volume={}:{}:{mode}", source.display(), text(&mount["mountPath"])));
    }
    Ok(options)
}

/// The node is a host of the test's own, so the agent's `hostPID` shows it no other process.
fn run_as_daemonset() -> Result<()> {
    let _cgroups = NewCgroups::note()?;
    let scratch = tracer_tests::scratch("image")?;
    let node = Host::new("n07")?;
    let run = |pod: &str| {
        let parent = format!("--cgroup-parent=/kubepods/burstable/pod{pod}");
        anyhow::Ok([podman()?, ["run", "--rm", "--network=host", &parent].map(String::from).into()].concat())
    };

    // The job has pids, mounts and a name of its own. Its programs are this machine's.
    let mut in_container = run(POD_UID)?;
    in_container.extend(["--env-host", "--env=HOSTNAME=worker-0", "--env=TRACER_JOB=train"].map(String::from));
    // NCCL needs more than a container's default.
    in_container.push("--shm-size=1g".into());
    for folder in [cache_dir()?, repository().into(), std::env::temp_dir(), "/usr/lib".into()] {
        in_container.push(format!("--volume={0}:{0}", folder.display()));
    }
    in_container.push(BASE.into());
    let mut job = Launch::nccl(NCCL_NEWEST, 2)?.started_by_a_shell().under(in_container).on(&node).start()?;

    let agent = [
        run(&POD_UID.replace('0', "1"))?,
        vec!["--name=agent".into(), "--replace".into()],
        options_of_agent(&node, scratch.path())?,
    ];
    let mut agent = Process::spawn(node.command(agent.concat()).arg("tracer"))?;
    agent.wait_for_line("Listening on")?;
    let has_metric = |name: &str| {
        let metrics = node.network.inside(|| http("http://127.0.0.1:9464/metrics", None))?;
        Ok(metrics.lines().any(|line| line == name).then_some(()))
    };
    wait_for("the probes", || has_metric("tracer_agent_processes 2")).with_context(|| agent.describe())?;
    job.run("repeat times=30; allreduce; sync")?;
    job.send(0, "allreduce; sync")?;
    for metric in [
        r#"tracer_collectives_total{collective="allreduce",pod="worker-0",rank="0",slurm_job="",training_job="train"} 31"#,
        r#"tracer_finding{cause="host",kind="hang",rank="1",training_job="train"} 1"#,
    ] {
        wait_for(metric, || has_metric(metric)).with_context(|| agent.describe())?;
    }
    announce(agent.stderr());

    // As `kubectl exec` does.
    let via = format!("{} exec --interactive {{host}}", podman()?.join(" "));
    let verdict = node.tracer(&["snapshot", "--hosts=agent", "--via", &via, "--pod=worker-0"]).read()?;
    ensure!(verdict.starts_with("HANG: Rank 1 ") && verdict.contains("host n07"), "{verdict}");
    node.command(podman()?).args(["rm", "--all", "--force", "--time=0"]).read()?;
    println!("The image has counted a job's calls in another container, and named the rank of its hang.");
    Ok(())
}

/// Removes the `kubepods` cgroups that podman makes for the test.
struct NewCgroups(Vec<PathBuf>);

impl NewCgroups {
    fn note() -> Result<Self> {
        let root = Path::new("/sys/fs/cgroup");
        let hierarchies = fs::read_dir(root)?.flatten().map(|entry| entry.path()).chain([root.into()]);
        let tops: Vec<_> = hierarchies.map(|hierarchy| hierarchy.join("kubepods")).collect();
        if tops.iter().any(|top| top.exists()) {
            bail!("this machine has `kubepods` cgroups of its own, so run this on one that is no Kubernetes node");
        }
        Ok(Self(tops))
    }
}

impl Drop for NewCgroups {
    fn drop(&mut self) {
        for top in self.0.iter().filter(|top| top.exists()) {
            let remove = || Command::new("find").arg(top).args(["-depth", "-type", "d", "-delete"]).read();
            // One that keeps a process stays, and the next run says so.
            let _ = wait_for("the containers to end", || Ok(remove().ok()));
        }
    }
}
