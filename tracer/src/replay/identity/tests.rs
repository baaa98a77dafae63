use proptest::prelude::*;

use super::Merge;
use crate::libraries::comm_library;
use crate::libraries::communicators::{Evidence, Identity};
use crate::libraries::torch::backends::id_of;
use crate::recording::{HostRecord, ProcessRecord};
use crate::target::labels::labels;
use crate::timeline::snapshot::{Look, Snapshot};
use crate::timeline::{Metadata, ProcessGroup, UnixNanos};

/// Each line is `HOST PID PARENT` and then any of: variables, `copy`, `lib`, `launcher`, `exited`, `@TITLE`, and
/// communicators as `LIBRARY:ID:RANK/SIZE`. A default group adds `:default`, and gloo's id is its group's name.
/// A last number is that of its store.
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
            title: words.iter().find_map(|word| Some(word.strip_prefix('@')?.into())),
            is_copy: words.contains(&"copy"),
            labels: labels(&environment, ""),
            environment,
            ..ProcessRecord::default()
        };
        let process = merge.process(host, record);
        merge.members(process, words.iter().zip(1..).filter_map(|(word, address)| member(word, address)).collect());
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

fn member(word: &str, address: u64) -> Option<(Identity, Evidence)> {
    let [library, name, rank, size, ref more @ ..] = word.split([':', '/']).collect::<Vec<_>>()[..] else {
        return None;
    };
    let id = Some(id_of(name));
    let process_group = match (library, more) {
        (_, ["default", ..]) => ProcessGroup::new("0", ProcessGroup::DEFAULT),
        ("gloo", _) => ProcessGroup::new(name, "undefined"),
        _ => None,
    };
    let fingerprint = more.last().and_then(|store| store.parse().ok());
    let is_unique = library == "gloo";
    let evidence = Evidence { id, is_unique, fingerprint, has_collectives: true, process_group, ..Evidence::default() };
    Some((
        Identity { library: comm_library(library)?, address, id, rank: rank.parse().ok()?, size: size.parse().ok()? },
        evidence,
    ))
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

#[test]
fn a_rank_0_that_has_started_its_peers_is_no_launcher_and_one_that_numbers_them_all_is() {
    let job = "MASTER_ADDR=127.0.0.1 MASTER_PORT=1 WORLD_SIZE=2 lib";
    let peers = format!("n1 10 1 {job} LOCAL_RANK=0\nn1 11 10 {job} LOCAL_RANK=1");
    assert_eq!(places(&peers), ["127.0.0.1:1#0", "127.0.0.1:1#1"]);
    let launched = format!("n1 10 1 {job} RANK=1\nn1 11 10 {job} RANK=0\nn1 12 10 {job} RANK=1");
    assert_eq!(places(&launched), ["127.0.0.1:1", "127.0.0.1:1#0", "127.0.0.1:1#1"]);
}

#[test]
fn a_rank_on_its_host_is_no_rank_in_a_job_that_may_have_other_hosts() {
    assert_eq!(places("n2 10 1 MASTER_ADDR=n1 MASTER_PORT=1 WORLD_SIZE=4 LOCAL_RANK=1 lib"), ["n1:1"]);
}

#[test]
fn a_spawned_rank_that_has_yet_to_set_its_variables_has_the_number_that_is_left() {
    let job = "n1 10 1 launcher\nn1 11 10 RANK=0 WORLD_SIZE=2 lib\nn1 12 10 copy lib";
    assert_eq!(places(job), ["pid-11", "pid-11#0", "pid-11#1"]);
}

#[test]
fn groups_that_only_their_name_ties_together_are_not_compared() {
    let meta = conclude(
        "n1 10 1 gloo:0:0/2:default
         n1 11 1 gloo:0:1/2:default
         n1 12 1 gloo:0:0/2:default
         n1 13 1 gloo:0:1/2:default",
    );
    assert!(meta.members.iter().all(|member| member.communicator.is_none()), "{:?}", meta.members);
    assert!(meta.warnings.iter().any(|it| it.contains("may share the id gloo-0")), "{:?}", meta.warnings);
}

#[test]
fn a_name_that_two_jobs_have_chosen_does_not_join_them() {
    let jobs = "a 10 1 TRACER_JOB=x RANK=0 gloo:weights:0/2:7\nb 10 1 TRACER_JOB=y RANK=0 gloo:weights:1/2:8";
    assert_eq!(places(jobs), ["x#0", "y#0"]);
    assert_eq!(places(&jobs.replace(":8", ":7")), ["x#0", "x#0"]);
}

/// What shows that a process is of one world and not of another.
#[derive(Clone, Copy, Debug)]
enum Mark {
    Variables,
    Title,
    Store,
    Hash,
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    /// The first rank of the first world sends weights to all the ranks of the others.
    #[test]
    fn worlds_that_a_group_joins_are_one_job_and_keep_their_own_ranks_and_groups(
        sizes in proptest::collection::vec(1..5u32, 2..5),
        mark in proptest::sample::select(&[Mark::Variables, Mark::Title, Mark::Store, Mark::Hash][..]),
        inherited in proptest::sample::select(&["", "SLURM_JOB_ID=7", "TRACER_JOB=x"][..]),
        hosts in proptest::collection::vec(0..2, 16),
        order in Just(Vec::from_iter(10..26)).prop_shuffle(),
    ) {
        let truth: Vec<_> = sizes.iter().enumerate().flat_map(|(world, &size)| (0..size).map(move |rank| (world, rank))).collect();
        let sharing: Vec<_> = truth.iter().filter(|&&(world, rank)| world > 0 || rank == 0).collect();
        let mut lines = String::new();
        for (index, own @ &(world, rank)) in truth.iter().enumerate() {
            let size = sizes[world];
            let default = format!("gloo:0:{rank}/{size}:default");
            let words = match mark {
                Mark::Variables => format!("{default} MASTER_ADDR=m MASTER_PORT={world} RANK={rank} WORLD_SIZE={size}"),
                Mark::Title => format!("{default} @class{world}"),
                Mark::Store => format!("{default}:{world}"),
                Mark::Hash => format!("{default} nccl:{world}:{rank}/{size}:default"),
            };
            let place = sharing.iter().position(|&other| other == own);
            let weights = place.map(|place| format!("gloo:weights:{place}/{}", sharing.len())).unwrap_or_default();
            lines += &format!("n{} {} 1 {inherited} {words} {weights}\n", hosts[index], order[index]);
        }
        let meta = conclude(&lines);
        prop_assert!(meta.jobs.len() == 1 && meta.warnings.is_empty(), "{lines}{:?}", meta.warnings);
        prop_assert_eq!(meta.size_of_worlds(meta.process_ids()), Some(truth.len() as u32), "{}", lines);
        let group = |id| {
            let own = meta.members.iter().find(|member| member.process == id && member.is_default());
            own.unwrap().communicator.clone().unwrap()
        };
        for (a, &(world, rank)) in meta.process_ids().zip(&truth) {
            prop_assert_eq!(meta[a].rank, Some(rank), "{}", lines);
            for (b, &(other, _)) in meta.process_ids().zip(&truth) {
                prop_assert_eq!(meta[a].role == meta[b].role, world == other, "{}", lines);
                prop_assert_eq!(group(a) == group(b), world == other, "{}", lines);
            }
        }
    }
}
