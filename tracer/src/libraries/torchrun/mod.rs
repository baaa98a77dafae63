//! torchrun. It starts no rank until every host's launcher has come, so until then only it can tell who is missing.

use super::{Library, Reader, torch};
use crate::target::process::Process;
use crate::timeline::snapshot::{Duty, Look, PlannedRanks, ThreadLook};

pub const LIBRARY: Library = Library {
    name: "torchrun",
    reader: |module| if torch::is_in(&module.binary) { Some(Box::new(Arguments)) } else { None },
    duty: |thread| is_in_rendezvous(thread).then_some(Duty::Rendezvous),
    ..Library::NONE
};

fn is_in_rendezvous(thread: &ThreadLook) -> bool {
    thread.python.iter().any(|frame| frame.function.ends_with("_rendezvous") && frame.file.contains("/elastic/agent/"))
}

/// It or `torch.multiprocessing.spawn`. A rank that either has forked has those frames too, further out than its own.
fn is_in_launcher(thread: &ThreadLook) -> bool {
    let mut frames = thread.python.iter().take_while(|frame| !frame.is_own());
    frames.any(|frame| {
        frame.file.contains("/elastic/agent/")
            || frame.file.ends_with("/torch/multiprocessing/spawn.py") && frame.function.ends_with("join")
    })
}

struct Arguments;

impl Reader for Arguments {
    fn read(&mut self, process: &Process, look: &mut Look) {
        look.is_launcher = look.threads.first().is_some_and(is_in_launcher);
        let Some(main) = look.threads.first().filter(|main| is_in_rendezvous(main)) else { return };
        // Any other kind of rendezvous numbers the hosts only once all have come.
        if main.python.iter().any(|frame| frame.file.ends_with("/static_tcp_rendezvous.py")) {
            look.will_start = process.text("cmdline").and_then(|command| planned_ranks(&command));
        }
    }
}

/// `command` has a NUL after each argument.
fn planned_ranks(command: &str) -> Option<PlannedRanks> {
    let command = command.replace('_', "-");
    let words: Vec<_> = command.split(['\0', '=']).collect();
    let option = |name, default| {
        words.windows(2).find(|pair| pair[0] == name).map_or(default, |pair| pair[1]).parse::<u32>().ok()
    };
    let count = option("--nproc-per-node", "1")?;
    let first = option("--node-rank", "0")?.checked_mul(count)?;
    Some(PlannedRanks { first, count, world_size: option("--nnodes", "")?.checked_mul(count)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_of_the_options_are_read_and_a_word_for_a_number_gives_nothing() {
        let planned = |command: &str| planned_ranks(&command.replace(' ', "\0"));
        let third_host = Some(PlannedRanks { first: 16, count: 8, world_size: 32 });
        assert_eq!(planned("torchrun --nnodes=4 --nproc-per-node=8 --node-rank=2 train.py"), third_host);
        assert_eq!(planned("torchrun --nnodes 4 --nproc_per_node 8 --node_rank 2 train.py"), third_host);
        assert_eq!(planned("torchrun --nnodes=4 --nproc-per-node=gpu train.py"), None);
    }
}
