//! Probes need root, but builds should belong to the user. So cargo runs as the user, and what it built as root.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tracer_tests::assets::cache_dir;
use tracer_tests::command::{CommandExt, announce, as_root, is_root};
use tracer_tests::tracer::build;

/// A way to run programs as root, on the given `tracer` binary and the user's own cache.
pub struct Root {
    tracer: PathBuf,
    cache: PathBuf,
}

impl Root {
    pub fn new(tracer: &Path) -> Result<Self> {
        if !is_root() {
            announce("Placing probes needs root, so this part runs under sudo");
            as_root(&[], "true").run().context("sudo is missing or refused; run this command as root")?;
        }
        Ok(Self { tracer: tracer.canonicalize().context("TRACER_BIN names no file")?, cache: cache_dir()? })
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let (tracer, cache) = (self.tracer.to_string_lossy(), self.cache.to_string_lossy());
        let path = env::var("PATH").unwrap_or_default();
        as_root(&[("TRACER_BIN", &tracer), ("TRACER_CACHE", &cache), ("PATH", &path)], program.as_ref())
    }

    /// Gives files that were made as root to the user.
    pub fn hand_back(&self, paths: &[PathBuf]) -> Result<()> {
        if is_root() {
            return Ok(());
        }
        let owner = format!("{}:{}", rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let paths = paths.iter().chain([&self.cache]).filter(|path| path.exists());
        as_root(&[], "chown").args(["--recursive", "--no-dereference", &owner]).args(paths).run()
    }

    /// Runs this same `cargo xtask` command again, as root. `outputs` are the files that it leaves.
    pub fn rerun(&self, outputs: &[PathBuf]) -> Result<()> {
        let status = self.command(env::current_exe()?).args(env::args_os().skip(1)).status()?;
        self.hand_back(outputs)?;
        ensure!(status.success(), "the part that runs as root failed");
        Ok(())
    }
}

/// Runs this same command again as root, on `$TRACER_BIN` or else on a build with these options.
pub fn rerun_with(options: &[&str]) -> Result<()> {
    rerun_leaving(options, &[])
}

/// The same, for a command that leaves these files.
pub fn rerun_leaving(options: &[&str], outputs: &[PathBuf]) -> Result<()> {
    let tracer = env::var_os("TRACER_BIN").map_or_else(|| build(options), |path| Ok(path.into()))?;
    Root::new(&tracer)?.rerun(outputs)
}

/// Whether this process is root and has been told which `tracer` to run, as after [`Root::rerun`].
pub fn is_ready() -> bool {
    is_root() && env::var_os("TRACER_BIN").is_some()
}
