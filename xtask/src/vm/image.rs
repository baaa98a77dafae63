//! The guest's whole file system, as an initramfs. Each file has the path that it has here.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tracer_tests::assets::{Arch, system};
use tracer_tests::command::CommandExt;

pub struct Image {
    root: tempfile::TempDir,
    /// Where the libraries that programs need are looked for: first those that keep their paths, and then the system's.
    prefix: PathBuf,
    system: PathBuf,
    seen: BTreeSet<PathBuf>,
}

impl Image {
    pub fn new(arch: Arch, prefix: &Path) -> Result<Self> {
        let triple = format!("{}-linux-gnu", arch.name());
        let system = if arch == Arch::HOST { format!("/lib/{triple}") } else { format!("/usr/{triple}/lib") };
        Ok(Self {
            root: tempfile::tempdir()?,
            prefix: prefix.join("lib"),
            system: system.into(),
            seen: BTreeSet::new(),
        })
    }

    fn place(&self, path: &Path) -> Result<PathBuf> {
        let place = self.root.path().join(path.strip_prefix("/")?);
        fs::create_dir_all(place.parent().context("it has no folder")?)?;
        Ok(place)
    }

    /// A file with the libraries that it needs, or a folder of such.
    pub fn add(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() {
            return fs::read_dir(path)?.try_for_each(|entry| self.add(&entry?.path()));
        }
        self.add_as(path, path)
    }

    pub fn add_as(&mut self, path: &Path, to: &Path) -> Result<()> {
        if !self.seen.insert(to.into()) {
            return Ok(());
        }
        // One library under two names must stay one file.
        if let Some(target) = fs::read_link(path).ok().filter(|target| path == to && target.components().count() == 1) {
            std::os::unix::fs::symlink(&target, self.place(to)?)?;
            return self.add(&path.with_file_name(target));
        }
        fs::copy(path, self.place(to)?).with_context(|| format!("cannot copy {}", path.display()))?;
        let headers =
            Command::new("readelf").args(["--dynamic", "--program-headers"]).arg(path).read().unwrap_or_default();
        let bracketed = |line: &str, mark: &str| Some(PathBuf::from(line.split_once(mark)?.1.split(']').next()?));
        for needed in
            headers.lines().filter_map(|line| bracketed(line, "Shared library: [").or(bracketed(line, "interpreter: ")))
        {
            let name = needed.file_name().unwrap_or_default();
            let (own, system) = (self.prefix.join(name), self.system.join(name));
            if own.exists() && path.starts_with(self.prefix.ancestors().nth(2).unwrap_or(path)) {
                self.add(&own)?;
            }
            if system.exists() {
                self.add_as(
                    &system,
                    &Path::new("/lib").join(if needed.is_absolute() { needed.as_os_str() } else { name }),
                )?;
            }
        }
        Ok(())
    }

    pub fn pack(self, init: &str, to: &Path) -> Result<()> {
        system(&["cpio"])?;
        fs::write(self.root.path().join("init"), init)?;
        let script = "chmod 755 . init && find . | cpio --quiet --create --format=newc --owner=0:0 > \"$0\"";
        Command::new("sh").args(["-c", script]).arg(to).current_dir(&self.root).read().map(drop)
    }
}
