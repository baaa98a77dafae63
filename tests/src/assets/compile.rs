//! C and C++ workloads, compiled once for each content.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{Arch, cached, key, system};
use crate::command::CommandExt;

/// One compiler run. The result is reused until a flag, a source or a header that it includes with quotes changes.
///
/// ```no_run
/// # use tracer_tests::assets::Compile;
/// let library = Compile::new("libleaf.so").source("workloads/leaf.c").shared().arg("-lm").build()?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Compile {
    output: String,
    compiler: Option<String>,
    sources: Vec<PathBuf>,
    texts: Vec<(String, String)>,
    args: Vec<OsString>,
}

impl Compile {
    /// `output` is the name of the file to make.
    pub fn new(output: &str) -> Self {
        Self { output: output.to_owned(), compiler: None, sources: Vec::new(), texts: Vec::new(), args: Vec::new() }
    }

    /// Adds a source file, given relative to the `tests` folder or absolute.
    pub fn source(mut self, path: impl AsRef<Path>) -> Self {
        self.sources.push(Path::new(env!("CARGO_MANIFEST_DIR")).join(path));
        self
    }

    /// Adds a source given as text. The extension of `name` tells its language.
    pub fn text(mut self, name: &str, text: &str) -> Self {
        self.texts.push((name.to_owned(), text.to_owned()));
        self
    }

    /// Replaces the default, which is `g++` if any source is C++ and `gcc` otherwise.
    pub fn compiler(mut self, compiler: &str) -> Self {
        self.compiler = Some(compiler.to_owned());
        self
    }

    /// Adds a flag or a library. These follow the sources, and override the default `-O2 -Wall`.
    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.args.push(arg.as_ref().to_owned());
        self
    }

    pub fn args(self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    pub fn shared(self) -> Self {
        self.args(["-shared", "-fPIC"])
    }

    /// Uses the headers and libraries of a conda environment, at run time too.
    pub fn prefix(self, prefix: &Path) -> Self {
        let prefix = prefix.display();
        self.args([format!("-isystem{prefix}/include"), format!("-L{prefix}/lib"), format!("-Wl,-rpath,{prefix}/lib")])
            // The environment's libraries want a newer libstdc++ than the system's linker finds.
            .arg("-Wl,--allow-shlib-undefined")
    }

    /// Returns the path of the output, alone in its folder.
    pub fn build(&self) -> Result<PathBuf> {
        let names = self.sources.iter().map(PathBuf::as_path).chain(self.texts.iter().map(|(name, _)| name.as_ref()));
        let is_cpp = names.filter_map(Path::extension).any(|extension| extension == "cc" || extension == "cpp");
        let compiler = self.compiler.as_deref().unwrap_or(if is_cpp { "g++" } else { "gcc" });

        let mut inputs = vec![compiler.as_bytes().to_vec()];
        inputs.extend(self.args.iter().map(|arg| arg.as_bytes().to_vec()));
        inputs.extend(self.texts.iter().map(|(name, text)| format!("{name}\n{text}").into_bytes()));
        for source in &self.sources {
            read_with_includes(source, &mut inputs)?;
        }

        let dir = cached(&format!("build-{}-{}", self.output, key(inputs)), |dir| {
            let foreign = Some(Arch::of_workloads())
                .filter(|&arch| arch != Arch::HOST)
                .map(|arch| format!("{}-linux-gnu", arch.name()));
            let compiler = &foreign.as_ref().map_or(compiler.into(), |triple| format!("{triple}-{compiler}"));
            if Command::new(compiler).arg("--version").read().is_err() {
                system(&["gcc", &foreign.map_or("g++".into(), |triple| format!("g++-{}", triple.replace('_', "-")))])?;
            }
            let scratch = tempfile::tempdir()?;
            for (name, text) in &self.texts {
                fs::write(scratch.path().join(name), text)?;
            }
            Command::new(compiler)
                .current_dir(&scratch)
                .args(["-O2", "-Wall", "-o"])
                .arg(dir.join(&self.output))
                .args(&self.sources)
                .args(self.texts.iter().map(|(name, _)| name))
                .args(&self.args)
                .read()?;
            Ok(())
        })?;
        Ok(dir.join(&self.output))
    }
}

fn read_with_includes(path: &Path, contents: &mut Vec<Vec<u8>>) -> Result<()> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    if contents.iter().any(|seen| seen == text.as_bytes()) {
        return Ok(());
    }
    contents.push(text.clone().into_bytes());
    let headers = text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
    for header in headers.map(|header| path.with_file_name(header)).filter(|header| header.exists()) {
        read_with_includes(&header, contents)?;
    }
    Ok(())
}
