//! Python's frames: whose code each one is, and which of a stack's tell where a thread is.
//!
//! Recordings and agents store these as JSON: add fields with defaults, and never rename one.

use serde::{Deserialize, Serialize};

/// The packages that frameworks are built on. Their callers' lines say more than their own.
const BASE_PACKAGES: [&str; 3] = ["torch", "torch_npu", "functorch"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PythonFrame {
    pub function: String,
    /// The whole path, as the interpreter has it.
    pub file: String,
    pub line: u32,
}

/// Whose code a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Own,
    /// Any installed package but those below.
    Framework,
    /// Python's own library, PyTorch, and the code that PyTorch generates.
    Base,
}

/// What a thread's code is busy with, where that is no ordinary part of a training step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Debugging,
    Compiling,
    Saving,
    Loading,
    Evaluating,
    /// One that a later release names.
    #[serde(other)]
    Other,
}

impl PythonFrame {
    pub fn layer(&self) -> Layer {
        match self.package() {
            Some(package) if BASE_PACKAGES.contains(&package) => Layer::Base,
            Some(_) => Layer::Framework,
            None if self.is_pythons() || self.is_compiled() => Layer::Base,
            None if self.is_command() => Layer::Framework,
            None => Layer::Own,
        }
    }

    pub fn is_own(&self) -> bool {
        self.layer() == Layer::Own
    }

    /// Its path below the folder of installed packages.
    pub fn installed_path(&self) -> Option<&str> {
        ["/site-packages/", "/dist-packages/"].iter().find_map(|folder| Some(self.file.rsplit_once(folder)?.1))
    }

    pub fn package(&self) -> Option<&str> {
        self.installed_path()?.split(['/', '.']).next()
    }

    /// Whether it is in Python's own library.
    pub fn is_pythons(&self) -> bool {
        let is_in_library = ["/lib/python", "/lib64/python", "<frozen"].iter().any(|part| self.file.contains(part));
        is_in_library && self.installed_path().is_none()
    }

    /// Whether `torch.compile` wrote it.
    fn is_compiled(&self) -> bool {
        self.file.starts_with("<eval_with_key>") || self.file.contains("/torchinductor_")
    }

    /// A command that an installer has made, such as `bin/vllm`, only calls its package.
    fn is_command(&self) -> bool {
        let (folder, name) = self.file.rsplit_once('/').unwrap_or_default();
        folder.ends_with("/bin") && !name.contains('.') && self.function == "<module>"
    }

    /// The name of its function, without its class.
    pub fn bare_function(&self) -> &str {
        self.function.rsplit('.').next().unwrap_or_default()
    }

    /// As `train.py`, or for a package's, `vllm/core.py`.
    pub fn short_file(&self) -> String {
        let name = self.file.rsplit('/').next().unwrap_or_default();
        match self.package() {
            Some(package) if self.layer() == Layer::Framework && self.installed_path() != Some(name) => {
                format!("{package}/{name}")
            }
            _ => name.into(),
        }
    }

    /// As `train.py:91`.
    pub fn short_place(&self) -> String {
        format!("{}:{}", self.short_file(), self.line)
    }
}

/// The index of the innermost frame that is the user's own. A stack has its innermost frame first.
pub fn own_frame(stack: &[PythonFrame]) -> Option<usize> {
    stack.iter().position(PythonFrame::is_own)
}

/// The index of the frame that tells where a thread is: the innermost above the base, or else the innermost of all.
pub fn telling_frame(stack: &[PythonFrame]) -> usize {
    stack.iter().position(|frame| frame.layer() != Layer::Base).unwrap_or(0)
}

impl Activity {
    /// As in `saving`. It follows the word `while`.
    pub fn words(self) -> &'static str {
        match self {
            Self::Debugging => "in a debugger",
            Self::Compiling => "compiling",
            Self::Saving => "saving",
            Self::Loading => "loading",
            Self::Evaluating => "evaluating",
            Self::Other => "outside its usual work",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(frames: &[(&str, &str)]) -> Vec<PythonFrame> {
        let frame =
            |&(function, file): &(&str, &str)| PythonFrame { function: function.into(), file: file.into(), line: 7 };
        frames.iter().map(frame).collect()
    }

    fn telling(frames: &[(&str, &str)]) -> String {
        let stack = stack(frames);
        stack[telling_frame(&stack)].short_place()
    }

    #[test]
    fn the_frame_that_tells_is_the_innermost_above_python_and_pytorch() {
        let wait = ("wait", "/usr/lib/python3.12/threading.py");
        let reduce = ("all_reduce", "/venv/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py");
        let compiled = ("call", "/tmp/torchinductor_me/ab/cabc.py");
        let engine = ("step", "/usr/local/lib/python3.12/dist-packages/vllm/v1/engine/core.py");
        let command = ("<module>", "/venv/bin/vllm");
        let own = ("<module>", "/job/train.py");
        assert_eq!(telling(&[wait, reduce, compiled, own]), "train.py:7");
        assert_eq!(telling(&[wait, reduce, engine, own]), "vllm/core.py:7");
        assert_eq!(telling(&[wait, reduce]), "threading.py:7");
        assert_eq!(own_frame(&stack(&[wait, engine, command])), None);
        assert_eq!(own_frame(&stack(&[wait, engine, own])), Some(2));
    }
}
