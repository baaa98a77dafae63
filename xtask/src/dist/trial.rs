//! Installs each package as its user would, and has it name the rank of a hung job, under sudo.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tracer_tests::assets::{Arch, cache_dir, system, venv};
use tracer_tests::command::CommandExt;
use tracer_tests::host::Host;
use tracer_tests::job::Launch;
use tracer_tests::repository;
use tracer_tests::tracer::cargo;

use super::{Packages, folder_in_tarball};

const USER: &str = "oncall";

fn git_prefix() -> Result<PathBuf> {
    Ok(cache_dir()?.join("installed-from-git"))
}

pub fn install_from_git() -> Result<()> {
    let url = format!("file://{}", repository().display());
    cargo().args(["install", "--locked", "--force", "--git", &url, "tracer", "--root"]).arg(git_prefix()?).run()
}

/// In a host of its own, whose `/usr` and whose list of packages are copies.
pub fn run(packages: &Packages) -> Result<()> {
    system(&["sudo", "procps"])?;
    // That shows that this machine's Python can make environments.
    venv(&[])?;
    let host = Host::new("n01")?;
    let mut job = Launch::torchrun(2)?.on(&host).start()?;
    job.hang_on(1)?;
    host.run(&format!(
        "for folder in /usr /var/lib/dpkg; do mkdir -p /run$folder/upper /run$folder/work; \
         mount -t overlay none -o lowerdir=$folder,upperdir=/run$folder/upper,workdir=/run$folder/work $folder; done; \
         useradd --password '*' --create-home --home-dir /run/home {USER}; \
         echo '{USER} ALL = NOPASSWD: ALL' > /etc/sudoers.d/tracer"
    ))?;
    let as_user = |line: &str| host.command(["su", "--login", USER, "--command", &format!("set -e; {line}")]).read();
    let give = |file: &Path| {
        host.command(["install", "-o", USER]).arg(file).arg("/run/home").read()?;
        anyhow::Ok(file.file_name().unwrap_or_default().display().to_string())
    };
    let ways = [
        (
            format!("python3 -m venv env; env/bin/pip install --no-index {}", give(&packages.wheel)?),
            "env/bin/tracer".into(),
        ),
        (format!("tar -xf {}", give(&packages.tarball)?), format!("{}/bin/tracer", folder_in_tarball(Arch::HOST))),
        (format!("sudo dpkg --install {}", give(&packages.debian)?), "/usr/bin/tracer".into()),
        (format!("test -x {}", give(&git_prefix()?.join("bin/tracer"))?), "./tracer".into()),
    ];
    for (install, program) in ways {
        as_user(&install)?;
        let verdict = as_user(&format!("sudo {program} snapshot"))?;
        ensure!(verdict.starts_with("HANG: Rank 1 "), "{program}: {verdict}");
        let traced =
            as_user(&format!("sudo {program} attach --duration 2s; {program} analyze trace.trec; rm trace.json"))?;
        ensure!(traced.contains("HANG: Rank 1 "), "{program}: {traced}");
        println!("{program} has traced a job, and named the rank of its hang.");
    }
    Ok(())
}
