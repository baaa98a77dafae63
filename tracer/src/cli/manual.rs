//! `tracer manual`, which packaging runs.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// Stands for /usr/share
    folder: PathBuf,
}

pub fn run(Args { folder }: Args) -> anyhow::Result<ExitCode> {
    let shells = [
        (Shell::Bash, "bash-completion/completions", "tracer"),
        (Shell::Zsh, "zsh/vendor-completions", "_tracer"),
        (Shell::Fish, "fish/vendor_completions.d", "tracer.fish"),
    ];
    for (shell, place, name) in shells {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut super::Cli::command(), "tracer", &mut script);
        fs::create_dir_all(folder.join(place))?;
        fs::write(folder.join(place).join(name), script)?;
    }
    fs::create_dir_all(folder.join("man/man1"))?;
    clap_mangen::generate_to(super::Cli::command(), folder.join("man/man1"))?;
    Ok(ExitCode::SUCCESS)
}
