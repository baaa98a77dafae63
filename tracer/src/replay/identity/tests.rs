use super::Merge;
use crate::libraries::communicators::{Evidence, Identity};
use crate::libraries::{comm_library, nccl};
use crate::recording::{HostRecord, ProcessRecord};
use crate::target::labels::labels;
use crate::timeline::snapshot::{Look, Snapshot};
use crate::timeline::{Metadata, UnixNanos};

/// Each line is `HOST PID PARENT` and then any of: variables, `copy`, `lib`, `launcher`, `exited`, and a communicator
/// as `nccl:ID:RANK/SIZE` or `ucc:ID:RANK/SIZE`.
fn conclude(lines: &str) -> Metadata {
    let mut merge = Merge::default();
    for (line, time) in lines.lines().filter(|line| !line.trim().is_empty()).zip(0..) {
        let words: Vec<_> = line.split_whitespace().collect();
        let host = merge.host(&HostRecord { name: words[0].into(), ..crate::session::describe::host() });
        let variables = words.iter().filter_map(|word| word.split_once('='));
        let environment = variables.map(|(key, value)| (key.into(), value.into())).collect();
        let record = ProcessRecord {
            pid: words[1].parse().unwrap(),
            parent_pid: words[2].parse().unwrap(),
            is_copy: words.contains(&"copy"),
            labels: labels(&environment, ""),
            environment,
            ..ProcessRecord::default()
        };
        let process = merge.process(host, record);
        for word in &words {
            if let [library @ ("nccl" | "ucc"), id, rank, size] = word.split([':', '/']).collect::<Vec<_>>()[..] {
                let library = if library == "nccl" { &nccl::COMMS } else { comm_library(library).unwrap() };
                let id = id.parse().ok();
                let identity =
                    Identity { library, address: 1, id, rank: rank.parse().unwrap(), size: size.parse().unwrap() };
                merge.members(process, vec![(identity, Evidence { id, ..Evidence::default() })]);
            }
        }
        let is_launcher = words.contains(&"launcher");
        let look = Look { has_library: is_launcher || words.contains(&"lib"), is_launcher, ..Look::default() };
        let meta = &mut merge.builder.meta;
        meta.snapshots.push(Snapshot { process, time: UnixNanos(time), look });
        meta[process].recorded.push(crate::timeline::Interval::new(UnixNanos(time), UnixNanos(time)));
        meta[process].exited = words.contains(&"exited").then_some(UnixNanos(time));
    }
    merge.conclude();
    merge.builder.meta
}

/// For each process its job and its rank, as `4711#2`.
fn places(lines: &str) -> Vec<String> {
    let place = |process: &crate::timeline::Process| {
        let rank = process.rank.map(|rank| format!("#{rank}")).unwrap_or_default();
        format!("{}{rank}", process.job.as_deref().unwrap_or("-"))
    };
    conclude(lines).processes.iter().map(place).collect()
}

#[test]
fn under_sbatch_only_what_torchrun_has_started_is_a_rank() {
    let job = "n1 10 1 SLURM_JOB_ID=7 SLURM_PROCID=0
               n1 11 10 SLURM_JOB_ID=7 SLURM_PROCID=0
               n1 12 10 SLURM_JOB_ID=7 SLURM_PROCID=0 lib
               n1 20 2 SLURM_JOB_ID=7 SLURM_PROCID=0 lib
               n1 21 20 SLURM_JOB_ID=7 SLURM_PROCID=0 RANK=0 lib
               n1 22 21 SLURM_JOB_ID=7 SLURM_PROCID=0 RANK=0 lib copy
               n2 20 2 SLURM_JOB_ID=7 SLURM_PROCID=1 launcher
               n2 30 3 SLURM_JOB_ID=7 SLURM_PROCID=1";
    assert_eq!(places(job), ["7", "7", "7", "7", "7#0", "7", "7", "7"]);
}

#[test]
fn a_shell_in_a_pod_is_no_rank_for_having_the_pods_variables() {
    let pod = "MASTER_ADDR=m MASTER_PORT=1";
    let job = format!(
        "n1 10 1 {pod} RANK=0 WORLD_SIZE=2 lib
         n1 11 10 {pod} RANK=0 WORLD_SIZE=4 lib
         n1 30 2 {pod} RANK=0 WORLD_SIZE=2"
    );
    assert_eq!(places(&job), ["m:1", "m:1#0", "m:1"]);
}

#[test]
fn the_tasks_of_srun_are_ranks_and_the_batch_shell_is_none() {
    let job = "n1 10 1 SLURM_JOB_ID=7 SLURM_PROCID=0
               n1 20 2 SLURM_JOB_ID=7 SLURM_PROCID=0 lib
               n1 21 2 SLURM_JOB_ID=7 SLURM_PROCID=1 nccl:5:1/2";
    assert_eq!(places(job), ["7", "7#0", "7#1"]);
}

#[test]
fn a_shell_around_a_rank_is_not_the_rank() {
    assert_eq!(places("n1 10 1 RANK=1\nn1 11 10 RANK=1 nccl:5:1/2"), ["pid-11", "pid-11#1"]);
    assert_eq!(places("n1 10 1 RANK=1\nn1 11 10 RANK=1 lib"), ["pid-11", "pid-11#1"]);
}

#[test]
fn spawned_ranks_go_by_their_communicator_and_one_that_never_got_there_by_the_number_that_is_left() {
    for inherited in ["", "SLURM_PROCID=0 SLURM_NTASKS=1", "RANK=0"] {
        let job = format!(
            "n1 10 1 {inherited} lib
             n1 11 10 {inherited} copy
             n1 12 10 {inherited} copy nccl:5:2/3
             n1 13 10 {inherited} copy lib
             n1 14 10 {inherited} copy nccl:5:0/3"
        );
        assert_eq!(places(&job), ["pid-12", "pid-12", "pid-12#2", "pid-12#1", "pid-12#0"], "{inherited}");
    }
}

#[test]
fn spawned_processes_are_one_job_before_any_has_a_communicator() {
    let meta = conclude("n1 10 1 launcher\nn1 11 10 copy\nn1 12 10 copy lib\nn1 13 10 copy lib");
    let [job] = &meta.jobs[..] else { panic!("{:?}", meta.jobs) };
    assert!(job.is_evident && job.workers.iter().map(|&id| meta[id].pid).eq([12, 13]), "{job:?}");
}

#[test]
fn the_halves_of_a_split_are_one_job_and_give_no_rank_in_it() {
    let job = "n1 10 1 lib\nn1 11 10 copy nccl:5:0/2\nn1 12 10 copy nccl:6:0/2";
    assert_eq!(places(job), ["pid-11"; 3]);
}

#[test]
fn two_launchers_under_one_shell_are_two_jobs_and_the_shell_is_in_neither() {
    let jobs = |second_port| {
        places(&format!(
            "n1 5 1
             n1 10 5 launcher
             n1 11 10 MASTER_ADDR=n1 MASTER_PORT=1 RANK=0 lib
             n1 20 5 launcher
             n1 21 20 MASTER_ADDR=n1 MASTER_PORT={second_port} RANK=0 lib"
        ))
    };
    assert_eq!(jobs(2), ["-", "n1:1", "n1:1#0", "n1:2", "n1:2#0"]);
    assert_eq!(jobs(1), ["-", "n1:1/pid-11", "n1:1/pid-11#0", "n1:1/pid-21", "n1:1/pid-21#0"]);
}

#[test]
fn jobs_that_meet_on_each_hosts_loopback_are_one_for_each_host() {
    let rank = |host, rank| format!("{host} 1{rank} 1 MASTER_ADDR=localhost MASTER_PORT=1 RANK={rank} lib\n");
    let jobs = [rank("a", 0), rank("a", 1), rank("b", 0), rank("b", 1)].concat();
    assert_eq!(places(&jobs), ["localhost:1@a#0", "localhost:1@a#1", "localhost:1@b#0", "localhost:1@b#1"]);
}

#[test]
fn the_first_host_may_know_the_master_by_another_address() {
    let job = "a 10 1 MASTER_ADDR=localhost MASTER_PORT=1 RANK=0 lib\nb 10 1 MASTER_ADDR=a MASTER_PORT=1 RANK=1 lib";
    assert_eq!(places(job), ["a:1#0", "a:1#1"]);
    let shares = "a 10 1 MASTER_ADDR=x MASTER_PORT=1 RANK=0 lib\na 11 1 MASTER_ADDR=y MASTER_PORT=1 RANK=1 lib";
    assert_eq!(places(shares), ["x:1#0", "y:1#1"]);
}

#[test]
fn siblings_with_no_names_are_told_apart_by_their_communicators() {
    let jobs = "n1 10 1 nccl:5:0/2\nn1 11 1 nccl:6:0/2\nn1 12 1 nccl:6:1/2\nn1 13 1 nccl:5:1/2";
    assert_eq!(places(jobs), ["pid-10#0", "pid-11#0", "pid-11#1", "pid-10#1"]);
}

#[test]
fn ranks_that_share_a_communicator_are_one_job_whatever_their_variables_say() {
    let job = "a 10 1 SLURM_JOB_ID=7 RANK=0 nccl:5:0/2\nb 10 1 SLURM_JOB_ID=8 RANK=1 nccl:5:1/2";
    assert_eq!(places(job), ["7#0", "7#1"]);
}

#[test]
fn a_restart_is_no_second_job() {
    let job = "n1 10 1 TRACER_JOB=x RANK=0 nccl:5:0/1 exited\nn1 20 2 TRACER_JOB=x RANK=0 nccl:6:0/1";
    assert_eq!(places(job), ["x#0", "x#0"]);
}

#[test]
fn jobs_that_nothing_tells_apart_get_a_warning() {
    let meta = conclude("n1 10 1 RANK=0 ucc:1:0/2\nn1 11 1 RANK=0 ucc:1:0/2");
    assert!(meta.jobs.len() == 1 && meta.warnings.iter().any(|it| it.contains("may be several jobs")));
}

#[test]
fn a_process_by_itself_is_listed_and_gets_no_verdict_of_its_own() {
    let meta = conclude("n1 10 1 RANK=0 lib\nn1 20 1 lib\nn1 21 20 lib copy");
    let jobs: Vec<_> = meta.jobs.iter().map(|job| (&*job.name, job.is_evident)).collect();
    assert_eq!(jobs, [("pid-10", true), ("pid-20", false)]);
}
