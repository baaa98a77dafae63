//! The real libucc, alone and under Open MPI, checked against the workload's own log and UCC's.

use anyhow::Result;
use tracer_tests::assets::{UCC_NEWEST, ucc_versions};
use tracer_tests::job::{Launch, assert_trace_equals_log};
use tracer_tests::perfetto;
use tracer_tests::tracer::{Capture, attach, backends};

const TYPES: &str = "allgather allgatherv allreduce alltoall alltoallv barrier bcast fanin fanout gather gatherv reduce \
                     reduce_scatter reduce_scatterv scatterv";

#[test]
fn all_sixteen_types_are_traced_in_every_form() -> Result<()> {
    for (version, backend) in ucc_versions().into_iter().zip(backends().into_iter().cycle()) {
        let mut job = Launch::ucc(&version, 4)?.start()?;
        job.run("allreduce persistent req=early idle")?;
        job.take_log()?;
        let mut capture = Capture::start(attach(&job.pids()).env("TRACER_ATTACH", backend))?;
        for form in ["root=1", "root=2 wide dtype=Long op=max count=5"] {
            job.run(&TYPES.split(' ').map(|kind| format!("{kind} {form}; ")).collect::<String>())?;
        }
        job.run(
            "allreduce inplace; allgather inplace; allgatherv inplace; reduce_scatter inplace; reduce_scatterv inplace",
        )?;
        job.run("gather inplace; gatherv inplace; reduce inplace root=3; scatterv inplace")?;
        job.run("repeat times=3; post req=early; wait req=early")?;
        job.run(
            "allreduce triggered; allreduce req=a; bcast req=b; barrier req=c; wait req=c; wait req=a; wait req=b",
        )?;
        // No transport on the CPU has a scatter, but an empty one needs none.
        job.run("allreduce count=0; scatter count=0; barrier")?;
        job.run_each(|rank| format!("{} peer={} count=9; barrier", ["send", "recv"][rank % 2], rank ^ 1))?;
        assert_trace_equals_log(&capture.stop()?, &job.pids(), &job.take_log()?, &[]);
    }
    Ok(())
}

#[test]
fn a_collective_that_times_out_has_its_error() -> Result<()> {
    let mut job = Launch::ucc(ucc_versions().last().unwrap(), 2)?.start()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run_each(|rank| ["barrier timeout_ms=50 fails req=a; wait req=a; allreduce req=b", ""][rank].into())?;
    let trace = capture.stop()?;
    let (failed, open) = (trace.named("ucc_barrier")[0], trace.named("ucc_allreduce")[0]);
    assert!(failed.arg("result") == -8 && failed.dur >= 50_000.0, "{failed:?}");
    assert!(open.arg("unfinished") == true && open.arg("result").is_null(), "{open:?}");
    Ok(())
}

#[test]
fn seq_is_left_out_once_sends_have_made_the_members_disagree() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 3)?.start()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run_each(|rank| format!("allreduce; {}; barrier", ["send peer=1", "recv peer=0", ""][rank]))?;
    let trace = capture.stop()?;
    assert!(trace.named("ucc_allreduce").iter().all(|span| span.arg("Seq") == 2));
    assert!(trace.named("ucc_barrier").iter().all(|span| span.arg("Seq").is_null()));
    Ok(())
}

#[test]
fn teams_that_share_an_id_are_told_apart_by_their_members() -> Result<()> {
    let mut job = Launch::ucc(UCC_NEWEST, 4)?.start()?;
    job.run_each(|rank| format!("team name=half id=5 members={}", ["0,2", "1,3"][rank % 2]))?;
    job.take_log()?;
    let mut capture = Capture::start(&mut attach(&job.pids()))?;
    job.run("bcast team=half")?;
    assert_trace_equals_log(&capture.stop()?, &job.pids(), &job.take_log()?, &[]);
    Ok(())
}

#[test]
fn open_mpi_with_a_split_and_overlapping_collectives_is_traced_and_loads_in_perfetto() -> Result<()> {
    let mut job = Launch::mpi(4)?.env("UCC_COLL_TRACE", "info").start()?;
    job.run_each(|rank| format!("split comm=half color={}; barrier comm=half", rank % 2))?;
    job.take_log()?;
    let mut capture = Capture::start(attach(&[job.processes[0].pid()]).arg("--tree"))?;
    // By now mpirun has passed on what the ranks logged as they split.
    let logged_before = job.processes[0].stdout().len();
    job.run_each(|rank| {
        format!(
            "repeat times=20; allreduce req=a; allgather req=b; bcast req=c root=1; wait req=c; wait req=b; wait req=a; \
             sleep ms={}; allreduce comm=half count=8; alltoallv; gatherv root=2; reduce_scatter; barrier",
            rank % 2 * 5
        )
    })?;
    let trace = capture.stop()?;
    assert_trace_equals_log(&trace, &job.pids(), &job.take_log()?, &["Seq"]);

    // UCC logs each collective on its team's rank 0, in a line such as "coll_init: Allreduce …, seq_num 7".
    let output = job.processes[0].stdout();
    let lines = output[logged_before..].lines().filter_map(|line| line.split_once("coll_init: "));
    let mut logged: Vec<_> =
        lines.map(|(_, rest)| rest.split([' ', ':', ';']).next().unwrap().to_lowercase()).collect();
    let mut traced: Vec<_> =
        trace.spans(|span| span.arg("Rank") == 0).iter().map(|span| span.name[4..].to_owned()).collect();
    logged.sort();
    traced.sort();
    assert_eq!(traced, logged);

    let queries = [
        perfetto::PROBLEMS,
        "select count(*) from slice where category = 'collective_comm'",
        "select count(*) from flow",
        "select substr(name, 1, 6) from process where name like 'rank%' order by name",
    ];
    let answers = &perfetto::query(&[&capture.path("trace.json")], &queries)?[0];
    assert_eq!(answers[0], Vec::<Vec<String>>::new());
    // Seven collectives of four ranks and two of two, twenty times: an arrow joins each member to the next.
    assert_eq!((&*answers[1][0][0], &*answers[2][0][0]), ("640", "460"));
    assert_eq!(answers[3].concat(), ["rank 0", "rank 1", "rank 2", "rank 3"]);
    Ok(())
}
