//! Running the `tracer` binary.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::command::{CommandExt, announce};
use crate::process::{Process, Signal};
use crate::repository;
use crate::trace::Trace;

/// The values of `TRACER_ATTACH` that this kernel allows: multi-uprobe links, and perf-event uprobes.
pub fn backends() -> Vec<&'static str> {
    static HAS_MULTI: OnceLock<bool> = OnceLock::new();
    let has_multi = HAS_MULTI.get_or_init(|| {
        let has_multi = tracer(["doctor"]).env("TRACER_ATTACH", "multi").read().is_ok();
        if !has_multi {
            announce("NOT TESTED: multi-uprobe links, which this kernel lacks");
        }
        has_multi
    });
    ["multi", "perf"][usize::from(!has_multi)..].to_vec()
}

/// `$TRACER_BIN`, or else a debug build with the `lab` feature, made on first use.
pub fn binary() -> &'static Path {
    static BINARY: OnceLock<PathBuf> = OnceLock::new();
    BINARY.get_or_init(|| match env::var_os("TRACER_BIN") {
        Some(path) => path.into(),
        // The same choice of packages as `cargo xtask test` makes, so that no dependency is built twice.
        None => build(&["--workspace"]).expect("tracer should build"),
    })
}

pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Cargo sets these for the running program. Build scripts that watch them would rerun in every nested build.
    let inherited = |key: &str| ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| key.starts_with(prefix));
    for (key, _) in env::vars_os().filter(|(key, _)| inherited(&key.to_string_lossy())) {
        command.env_remove(key);
    }
    command.current_dir(repository());
    command
}

/// Builds `tracer` with the `lab` feature and these options for cargo, and returns its path.
pub fn build(options: &[&str]) -> Result<PathBuf> {
    let mut command = cargo();
    command.args(["build", "--bin=tracer", "--features=tracer/lab", "--message-format=json-render-diagnostics"]);
    let output = command.args(options).stderr(Stdio::inherit()).output().context("cannot start cargo")?;
    ensure!(output.status.success(), "tracer does not build");
    let mut messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    messages.find_map(|message| Some(message["executable"].as_str()?.into())).context("cargo named no program")
}

/// `tracer` with these arguments. `.read()` of [`crate::command::CommandExt`] runs it and expects success.
pub fn tracer(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let mut command = Command::new(binary());
    command.args(args);
    command
}

/// `tracer attach --pid …`, to be given more options and then to [`Capture::start`].
pub fn attach(pids: &[u32]) -> Command {
    tracer(["attach", "--pid", &pid_list(pids)])
}

pub fn pid_list(pids: &[u32]) -> String {
    pids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// Runs a command that should fail with this exit code, and returns its stderr.
#[track_caller]
pub fn expect_failure(command: &mut Command, code: i32) -> Result<String> {
    let mut process = Process::spawn(command)?;
    assert_eq!(process.wait()?.code(), Some(code), "{}", process.describe());
    Ok(process.stderr())
}

/// Runs a command that prints JSON.
pub fn json(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&command.arg("--json").read()?)?)
}

/// Exports these inputs to a file of this name, and reads it.
pub fn export(inputs: &[&Path], output: &Path) -> Result<Trace> {
    tracer(["export", "-o"]).arg(output).args(inputs).read()?;
    Trace::read(output)
}

/// A check of whether the process has other code than its file at the first site that these options choose.
pub fn is_probed(pid: u32, file: &Path, options: &[&str]) -> Result<impl Fn() -> Result<bool> + use<>> {
    let listing = json(tracer(["probes", "--file"]).arg(file).args(options))?;
    let (offset, file) = (listing["groups"][0]["sites"][0]["offset"].as_u64().context("no site")?, file.to_owned());
    Ok(move || {
        let (maps, name) =
            (fs::read_to_string(format!("/proc/{pid}/maps"))?, file.file_name().unwrap_or_default().to_string_lossy());
        let Some(line) = maps.lines().find(|line| line.contains(" r-xp ") && line.contains(&*name)) else {
            return Ok(false);
        };
        let number = |index| {
            u64::from_str_radix(line.split([' ', '-']).filter(|word| word.len() > 4).nth(index).unwrap_or_default(), 16)
        };
        let (mut in_memory, mut on_disk) = ([0; 4], [0; 4]);
        File::open(format!("/proc/{pid}/mem"))?.read_exact_at(&mut in_memory, number(0)? - number(2)? + offset)?;
        File::open(&file)?.read_exact_at(&mut on_disk, offset)?;
        Ok(in_memory != on_disk)
    })
}

/// How many `tracer keep` processes hold probes for this process.
pub fn keepers(pid: u32) -> Result<usize> {
    let start = format!("tracer\0keep\0{pid}\0");
    let is_keeper = |entry: &fs::DirEntry| {
        // Reading another process's arguments would wait for its memory lock.
        fs::read_link(entry.path().join("exe")).is_ok_and(|program| program == binary())
            && fs::read(entry.path().join("cmdline")).is_ok_and(|line| line.starts_with(start.as_bytes()))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter(is_keeper).count())
}

/// How many probe hits a recording holds.
pub fn recorded_events(recording: &Path) -> Result<u64> {
    Ok(export(&[recording], &recording.with_extension("json"))?.tracer.events)
}

/// A running `tracer attach`, in a folder of its own.
pub struct Capture {
    pub process: Process,
    dir: TempDir,
}

impl Capture {
    /// Starts the command and waits until its probes are live. Without `-o` it writes `trace.json` and `trace.trec`.
    pub fn start(command: &mut Command) -> Result<Self> {
        let dir = crate::scratch("capture")?;
        let mut process = Process::spawn(command.current_dir(&dir))?;
        process.wait_for_line("Tracing")?;
        Ok(Self { process, dir })
    }

    /// A path in its working folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Whether it has any probe open, or still closing.
    pub fn has_probes(&self) -> Result<bool> {
        let folder = PathBuf::from(format!("/proc/{}", self.process.pid()));
        let is_probe = |entry: fs::DirEntry| {
            fs::read_link(entry.path())
                .is_ok_and(|it| ["bpf_link", "perf_event"].iter().any(|kind| it.to_string_lossy().contains(kind)))
        };
        let is_closing =
            |entry: fs::DirEntry| fs::read_to_string(entry.path().join("comm")).is_ok_and(|it| it == "release\n");
        Ok(fs::read_dir(folder.join("fd"))?.flatten().any(is_probe)
            || fs::read_dir(folder.join("task"))?.flatten().any(is_closing))
    }

    /// Waits for it to end by itself, and fails unless it succeeds.
    pub fn wait(&mut self) -> Result<()> {
        let status = self.process.wait()?;
        ensure!(status.success(), "tracer failed ({status}); {}", self.process.describe());
        Ok(())
    }

    /// Ends it as Ctrl-C does.
    pub fn interrupt(&mut self) -> Result<()> {
        if self.process.status()?.is_none() {
            self.process.signal(Signal::INT)?;
        }
        self.wait()
    }

    /// Ends it and reads `trace.json`.
    pub fn stop(&mut self) -> Result<Trace> {
        self.interrupt()?;
        // The test harness shows this only if the test fails, and a warning may then be the reason.
        eprintln!("{}", self.process.describe());
        Trace::read(self.path("trace.json")).with_context(|| self.process.describe())
    }
}
