//! Builds the CANN double.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::assets::{Compile, cached};

const LIBRARIES: [&str; 8] =
    ["hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "opapi", "nnopbase", "ascendcl"];
const PREFIXES: [&str; 13] = [
    "aclrt",
    "aclmdl",
    "aclop",
    "aclGet",
    "aclSet",
    "aclDestroy",
    "aclInit",
    "aclFinalize",
    "aclAppLog",
    "acltdt",
    "Hccl",
    "Msprof",
    "rt",
];

/// A folder that stands for CANN's home, with the libraries in `lib64`.
pub fn home(libtorch_npu: &Path) -> Result<PathBuf> {
    // torch_npu looks many functions up by name, so its strings say which there must be.
    let bytes = fs::read(libtorch_npu)?;
    let words =
        bytes.split(|&byte| byte == 0).filter(|word| word.len() < 64).filter_map(|word| str::from_utf8(word).ok());
    let is_function = |word: &&str| {
        let is_prefixed = PREFIXES
            .iter()
            .filter_map(|prefix| word.strip_prefix(prefix))
            .any(|rest| rest.chars().next().is_none_or(char::is_uppercase));
        is_prefixed && word.chars().all(|letter| letter.is_ascii_alphanumeric()) && word.len() > 6
    };
    let names: BTreeSet<_> = words.filter(is_function).collect();
    let stubs: String = names
        .iter()
        .map(|name| format!("extern \"C\" __attribute__((weak, noipa)) int {name}() {{ return 0; }}\n"))
        .collect();
    let double = Compile::new("libascendcl.so")
        .source("doubles/cann/runtime.cc")
        .source("doubles/cann/hccl.cc")
        .source("doubles/cann/msprof.cc")
        .text("stubs.cc", &stubs);
    let double = double
        .shared()
        .args(["-std=c++17", "-pthread", "-fno-omit-frame-pointer", "-Wl,-soname,libascendcl.so"])
        .build()?;
    let name = double.parent().and_then(Path::file_name).expect("a built file is in a folder").to_string_lossy();
    cached(&format!("home-{name}"), |home| {
        ["lib64", "opp", "runtime", "compiler"].iter().try_for_each(|folder| fs::create_dir(home.join(folder)))?;
        Ok(LIBRARIES.iter().try_for_each(|library| symlink(&double, home.join(format!("lib64/lib{library}.so"))))?)
    })
}
