//! Debian's kernels and busybox, for any release and architecture, through package lists of their own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tracer_tests::assets::{Arch, cached, system};
use tracer_tests::command::{CommandExt, announce};

/// A folder with `vmlinuz` and `bin/busybox`.
pub fn kernel(series: &str, suite: &str, arch: Arch) -> Result<PathBuf> {
    let arch = arch.debian_name();
    cached(&format!("kernel-{series}-{arch}"), |dir| {
        announce(format_args!("Downloading Linux {series} for {arch} from Debian's {suite}"));
        system(&["debian-archive-keyring"])?;
        let state = tempfile::tempdir_in(dir)?;
        fs::create_dir_all(state.path().join("lists/partial"))?;
        let keys = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
        fs::write(state.path().join("sources.list"), format!("deb [arch={arch} {keys}] {} {suite} main\n", mirror()?))?;
        let apt = |program: &str| {
            let (mut command, state) = (Command::new(program), state.path());
            let places = [
                ("Etc::SourceList", "sources.list"),
                ("Etc::SourceParts", "none"),
                ("State::Lists", "lists"),
                ("Cache", ""),
            ];
            command
                .args(places.map(|(key, name)| format!("-oDir::{key}={}", state.join(name).display())))
                .current_dir(state);
            command.args([
                format!("-oAPT::Architecture={arch}"),
                format!("-oAPT::Architectures={arch}"),
                "-oDir::State::status=/dev/null".into(),
            ]);
            command
        };
        apt("apt-get").arg("update").read()?;
        let names = apt("apt-cache").args(["pkgnames", &format!("linux-image-{series}.")]).read()?;
        let newest = names
            .lines()
            .filter(|name| name.ends_with(&format!("-cloud-{arch}")))
            .max_by_key(|name| (name.len(), *name));
        apt("apt-get").args(["download", "busybox-static", newest.context("there is no such kernel")?]).read()?;
        for package in files(state.path())?.filter(|path| path.extension().is_some_and(|it| it == "deb")) {
            Command::new("dpkg-deb").arg("--extract").arg(package).arg(state.path().join("files")).read()?;
        }
        let image = files(&state.path().join("files/boot"))?.find(|path| path.to_string_lossy().contains("/vmlinuz-"));
        fs::rename(image.context("the package has no kernel")?, dir.join("vmlinuz"))?;
        let busybox = ["bin", "usr/bin"]
            .map(|folder| state.path().join("files").join(folder).join("busybox"))
            .into_iter()
            .find(|it| it.exists());
        Ok(fs::rename(busybox.context("the package has no busybox")?, dir.join("busybox"))?)
    })
}

fn files(folder: &Path) -> Result<impl Iterator<Item = PathBuf> + use<>> {
    Ok(fs::read_dir(folder)?.flatten().map(|entry| entry.path()))
}

/// The one that this machine uses, or `$TRACER_DEBIAN_MIRROR`.
fn mirror() -> Result<String> {
    let used = Command::new("apt-get").args(["indextargets", "--no-release-info", "--format", "$(REPO_URI)"]).read()?;
    let used = used.lines().find(|uri| uri.trim_end_matches('/').ends_with("/debian")).map(String::from);
    std::env::var("TRACER_DEBIAN_MIRROR")
        .ok()
        .or(used)
        .context("this is not Debian, so set TRACER_DEBIAN_MIRROR to one of its mirrors")
}
