//! Words for what to do next, with the user's own targets and files in them.

use super::MissingHost;
use super::names::named;
use crate::analysis::job::Rank;
use crate::analysis::next_step::NextStep;
use crate::analysis::reason::Reason;
use crate::text::{shell_word, some_of};
use crate::timeline::Metadata;

/// The parts of the command that was typed, as they would be typed again.
#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// As `--pid 4242 --tree`, where a live job was named.
    pub targets: Option<String>,
    /// What `analyze` takes to give this report again, where there is such a thing.
    pub inputs: Option<String>,
    /// What `analyze` was given as `--job`.
    pub chosen_job: Option<String>,
    /// The evidence is the agents', so it cannot be merged with a file.
    pub is_fleet: bool,
    /// The one of several jobs that the report is about.
    pub job: Option<String>,
    pub missing_hosts: Vec<MissingHost>,
}

impl Invocation {
    /// For the report on one of several jobs.
    pub fn of_job(&self, job: &str) -> Self {
        Self { job: Some(job.into()), ..self.clone() }
    }

    fn inputs(&self) -> String {
        let inputs = self.inputs.as_deref().unwrap_or("trace.trec");
        match self.job.as_ref().or(self.chosen_job.as_ref()) {
            Some(job) => format!("{inputs} --job {}", shell_word(job)),
            None => inputs.into(),
        }
    }
}

pub fn word(meta: &Metadata, step: NextStep, invocation: &Invocation) -> String {
    let targets = invocation.targets.as_deref().unwrap_or("--pid PID --tree");
    let inputs = invocation.inputs();
    let on_its_host = |rank: Rank| match &*meta[meta[rank.process].host].name {
        "" => named(meta, &[rank]),
        host => format!("{} on {host}", named(meta, &[rank])),
    };
    match step {
        NextStep::TraceMpiOtherwise => {
            "plain MPI is not traced, so start the job with its collectives in UCC (`OMPI_MCA_coll_ucc_enable=1`), or time \
             its calls with `--function 'MPI_*'`".into()
        }
        NextStep::ReadStacks => {
            "compare the ranks' stacks (`--verbose` has every thread), since their calls could not be compared".into()
        }
        NextStep::RecordEveryRank if invocation.is_fleet => "see that the hosts of the absent ranks are up, and run an agent".into(),
        NextStep::RecordEveryRank if !invocation.missing_hosts.is_empty() => {
            let hosts: Vec<_> = invocation.missing_hosts.iter().map(|missing| &missing.host).collect();
            format!("look at {}, from which no recording came", some_of(&hosts))
        }
        NextStep::RecordEveryRank => {
            "record every rank: give `snapshot` or `attach` the job's hosts, as `--hosts LIST` or `--via srun --job ID`".into()
        }
        NextStep::TakeSnapshot => format!("see where the ranks stand: `tracer snapshot {targets}` on their hosts"),
        NextStep::WatchLonger => format!("watch for longer: `tracer snapshot {targets} --interval 30s`"),
        NextStep::RecordCalls => format!("record its calls, to see who is slow: `tracer attach {targets} -d 30s`"),
        NextStep::RecordLonger if invocation.is_fleet => format!("look further back: `tracer analyze {inputs} --last 30m`"),
        NextStep::RecordLonger => format!("record for longer: `tracer attach {targets} -d 60s`"),
        NextStep::EnlargeBuffer if invocation.is_fleet => "raise `buffer_size` in the agents' settings, since events were lost".into(),
        NextStep::EnlargeBuffer => format!("events were lost, so record again: `tracer attach {targets} --buffer-size 256MiB`"),
        NextStep::AddDeviceTimes => {
            format!("profile a few steps for the devices' times, then `tracer analyze PROFILES/`; or compare with a good day: `tracer analyze {inputs} --baseline good.trec`")
        }
        NextStep::CompareWithBaseline => format!("compare with a good day: `tracer analyze {inputs} --baseline good.trec`"),
        NextStep::LookAtRank(rank) => format!("start with {}; the ranks that wait for it are not at fault", on_its_host(rank)),
        NextStep::Mend(reason, rank) => {
            let whose = rank.map_or("the ranks".into(), on_its_host);
            match reason {
                Reason::Data => format!("speed up the data loader of {whose}, or give it more workers"),
                Reason::Gc => format!("make {whose} collect garbage less often: `gc.freeze()` after the setup, or `gc.disable()` and `gc.collect()` in the same step on every rank"),
                Reason::Io => format!("check that file system or peer from {whose}, or move that I/O out of the step"),
                Reason::Lock => format!("find the thread of {whose} that holds that lock, or the interpreter's, and hold it for less time"),
                Reason::CpuWait => format!("find what else runs on the CPUs of {whose} (`top`, `taskset -p PID`)"),
                Reason::Throttled => format!("raise the CPU limit of {whose} (`cpu.max`, or the pod's `limits.cpu`)"),
                Reason::Code => format!("see what keeps {whose} at that line; the ranks that wait are not at fault"),
            }
        }
        NextStep::SampleStacks => format!("record for longer, with samples of the stacks, to see what the late ranks do: `tracer attach {targets} -d 60s`"),
        NextStep::ReadLogOf(rank) => format!("read the log of {}, and that host's `dmesg`", on_its_host(rank)),
        NextStep::CompareCode => "find the branch or the data that makes these ranks' calls differ".into(),
        NextStep::LookAtDevices => "check each host's devices and links, and its `dmesg`".into(),
        NextStep::LookAtDeviceOf(rank) => format!("check the device of {}, the last kernels that it was given, and that host's `dmesg`", on_its_host(rank)),
        NextStep::LookAtNodeOf(rank) => format!(
            "check the devices of the node of {} (`nvidia-smi`, `dmesg`); before PyTorch 2.15, a job that starts with \
             `TORCH_NCCL_ENABLE_TIMING=1` shows which device has not started",
            on_its_host(rank)
        ),
        NextStep::LookAtLink(link) => {
            format!("check the NICs, cables and switch ports from {} to {}", on_its_host(link.from), on_its_host(link.to))
        }
        NextStep::RecordFromStart => {
            format!("check each host's `dmesg`; next time, attach before the hang (`tracer attach {targets}`) to compare the calls")
        }
        NextStep::LookAtSetup => "check that every rank makes the same groups in one order, and that the hosts reach each other".into(),
        NextStep::Resume => "find what stopped the job: a signal, a debugger, or a scheduler that suspended it".into(),
    }
}
