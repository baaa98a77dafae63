//! The shape of the program's source, as `docs/architecture.md` describes it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::Result;
use tracer_tests::repository;

/// The modules that the code in this folder names by a path from `crate`. Its tests do not count.
fn imports(folder: &Path) -> Result<BTreeSet<String>> {
    let mut modules = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            modules.extend(imports(&path)?);
            continue;
        }
        if path.extension().is_none_or(|extension| extension != "rs") || path.ends_with("tests.rs") {
            continue;
        }
        let text = fs::read_to_string(&path)?;
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
        for rest in code.split("crate::").skip(1) {
            let is_name = |letter: &char| letter.is_alphanumeric() || *letter == '_';
            match rest.strip_prefix('{') {
                Some(list) => modules.extend(list.split('}').next().unwrap().split(',').map(|it| it.trim().to_owned())),
                None => modules.extend([rest.chars().take_while(is_name).collect()]),
            }
        }
    }
    Ok(modules)
}

#[test]
fn no_module_imports_one_that_depends_on_it() -> Result<()> {
    let mut left = BTreeMap::new();
    for entry in fs::read_dir(repository().join("tracer/src"))? {
        let entry = entry?;
        if entry.path().is_dir() {
            left.insert(entry.file_name().to_string_lossy().into_owned(), imports(&entry.path())?);
        }
    }
    assert!(left["report"].contains("analysis"));
    // Modules are taken away from the bottom up. Those of a cycle can never go.
    while !left.is_empty() {
        let is_at_the_bottom = |name: &&String| left[*name].iter().all(|it| it == *name || !left.contains_key(it));
        let Some(bottom) = left.keys().find(is_at_the_bottom).cloned() else {
            panic!("there is a cycle among {left:#?}");
        };
        left.remove(&bottom);
    }
    Ok(())
}
