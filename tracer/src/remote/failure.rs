//! Why a host gave no recording, and the fix.

use std::process::ExitStatus;
use std::time::Duration;

use super::Via;
use super::request::SERVE;
use crate::report::MissingHost;

pub enum Failure {
    OddName,
    /// It had not ended after this long.
    Slow(Duration),
    Ended {
        status: ExitStatus,
        stderr: String,
    },
    /// It ended well, and printed no recording.
    Silent,
}

impl Failure {
    /// `program` is the tracer, as the host was asked for it.
    pub fn explain(&self, host: &str, via: &Via, program: &str) -> MissingHost {
        let missing =
            |problem: &str, fix: &str| MissingHost { host: host.into(), problem: problem.into(), fix: fix.into() };
        let reach = format!("Check that the host is up, and that `{}` works with no prompt.", via.trial());
        let (status, stderr) = match self {
            Self::OddName => {
                return missing("that is not a host's name", "Use letters, digits and any of . _ - @ : / in it.");
            }
            Self::Slow(waited) => {
                let problem = format!("it had not answered after {:.0} s", waited.as_secs_f64());
                return missing(&problem, &format!("{reach} To wait for longer, raise --host-timeout."));
            }
            Self::Silent => {
                return missing("it sent no recording", "Check that --via passes on what its command prints.");
            }
            Self::Ended { status, stderr } => (status, stderr),
        };
        let lines: Vec<_> = stderr.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let line_where = |is_wanted: &dyn Fn(&str) -> bool| lines.iter().copied().rfind(|line| is_wanted(line));
        let is_not_found =
            |line: &str| line.contains(program) && (line.contains("not found") || line.contains("No such file"));

        if let Some(line) = line_where(&|line| {
            line.starts_with("sudo:") || line.contains("sudoers") || line.contains("not allowed to execute")
        }) {
            missing(
                &format!("it has no sudo for tracer ({line})"),
                "Allow `sudo tracer` there with no password, or log in as root.",
            )
        } else if status.code() == Some(127) || line_where(&is_not_found).is_some() {
            missing(&format!("it has no `{program}`"), "Install tracer there, or give its path with --remote-tracer.")
        } else if stderr.contains(&format!("unrecognized subcommand '{SERVE}'"))
            || stderr.contains("unexpected argument")
        {
            missing("its tracer is older than this one", "Install this release there.")
        } else if let Some(at) = lines.iter().rposition(|line| line.starts_with("error: ")) {
            let fix = lines[at + 1..].iter().filter(|line| !line.starts_with("srun:")).copied().collect::<Vec<_>>();
            let fix = fix.iter().flat_map(|line| line.split_whitespace()).collect::<Vec<_>>().join(" ");
            missing(&lines[at]["error: ".len()..], if fix.is_empty() { &reach } else { &fix })
        } else {
            let why = lines.last().map_or(status.to_string(), |line| (*line).into());
            missing(&format!("it cannot be reached ({why})"), &reach)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn each_failure_is_told_from_the_others_by_what_the_programs_print() {
        for (code, stderr, fix) in [
            (255, "ssh: connect to host n07 port 22: Connection refused", "`ssh HOST true`"),
            (127, "Welcome!\nbash: line 1: tracer: command not found", "--remote-tracer"),
            (
                2,
                "slurmstepd: error: execve(): tracer: No such file or directory\nsrun: error: n07: task 0",
                "--remote-tracer",
            ),
            (1, "sudo: a password is required", "with no password"),
            (2, "error: unrecognized subcommand 'remote'\n\nUsage: tracer <COMMAND>", "this release"),
            (2, "error: this host has 2 jobs\n  Choose one with --job NAME.", "--job NAME"),
        ] {
            let failure = Failure::Ended { status: ExitStatus::from_raw(code << 8), stderr: stderr.into() };
            let missing = failure.explain("n07", &Via::Ssh, "tracer");
            assert!(missing.fix.contains(fix), "{missing:?}");
        }
    }
}
