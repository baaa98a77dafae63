//! A process's variables are read from its memory, however its program was linked.

use std::process::Command;

use anyhow::Result;
use serde_json::json;
use tracer_tests::assets::Compile;
use tracer_tests::process::Process;
use tracer_tests::tracer::{json, tracer};

/// A program that names `environ` gets a copy of that variable, and the C library's own is then out of use.
const PROGRAM: &str = r#"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
extern char **environ;
int main(void) {
    char name[32];
    for (int number = 0; number < 300; number++) {
        snprintf(name, sizeof name, "FILLER_%d", number);
        setenv(name, "1", 1);
    }
    setenv("RANK", "3", 1);
#ifdef NAMES_ENVIRON
    if (!environ[0]) return 1;
#endif
    fputs("ready\n", stderr);
    return pause();
}
"#;

#[test]
fn a_rank_that_is_set_late_is_found_however_the_program_was_linked() -> Result<()> {
    let builds = [
        ("-pie", 3),
        ("-pie -DNAMES_ENVIRON", 3),
        ("-no-pie -fno-pic -DNAMES_ENVIRON", 3),
        ("-no-pie -fno-pic -DNAMES_ENVIRON -Wl,--hash-style=sysv", 3),
        // It has no table of symbols in memory, so it keeps the rank that it started with.
        ("-static", 1),
    ];
    for (options, rank) in builds {
        let program = Compile::new("late").text("late.c", PROGRAM).args(options.split(' ')).build()?;
        let mut process = Process::spawn(Command::new(program).env("RANK", "1").env("TRACER_JOB", "early"))?;
        process.wait_for_line("ready")?;
        let report = json(&mut tracer(["snapshot", "--pid", &process.pid().to_string()]))?;
        assert_eq!((&report["processes"][0]["rank"], &report["job"]), (&json!(rank), &json!("early")), "{options}");
    }
    Ok(())
}
