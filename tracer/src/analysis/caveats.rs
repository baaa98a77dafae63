//! What the evidence cannot show, what it rules out, and what to try next.

use super::facts::Facts;
use super::report::{Kind, named, ranks};
use super::stacks::Situation;
use crate::timeline::{GapCause, Metadata};
use crate::units::show_nanos;

pub fn job_size(meta: &Metadata) -> Option<u32> {
    let sizes = meta.processes.iter().filter_map(|process| process.world_size);
    sizes.chain(meta.members.iter().filter_map(|member| member.size)).max()
}

/// Whether the job uses MPI, and nothing that can be traced was found in use.
pub fn is_plain_mpi(meta: &Metadata) -> bool {
    meta.events == 0 && meta.members.is_empty() && meta.snapshots.iter().any(|snapshot| snapshot.look.has_mpi)
}

pub fn of(meta: &Metadata, facts: &Facts) -> Vec<String> {
    let mut caveats = Vec::new();
    let recorded = ranks(meta, meta.process_ids()).len();
    let size = job_size(meta).filter(|&size| recorded > 0 && recorded < size as usize);
    caveats.extend(size.map(|size| format!("{recorded} of {size} ranks were recorded")));
    if is_plain_mpi(meta) {
        caveats
            .push("no call was recorded: plain MPI is not traced, only collectives that go through UCC or NCCL".into());
    }
    let causes = [
        (GapCause::Lost, "events were lost"),
        (GapCause::Paused, "the probes were paused"),
        (GapCause::Debugger, "a debugger kept the probes out"),
        (GapCause::Blocked, "a stuck process or file system kept the probes out"),
        (GapCause::Damaged, "the recording is damaged"),
    ];
    for (cause, what) in causes {
        let gaps = meta.gaps.iter().filter(|gap| gap.cause == cause);
        let who = named(meta, gaps.clone().filter_map(|gap| gap.process));
        caveats.extend(
            (!who.is_empty()).then(|| format!("{what} on {who} (gaps: {}); no verdict rests on a gap", gaps.count())),
        );
    }
    let any = |test: fn(&super::facts::Activity) -> bool| facts.activity.iter().any(test);
    if any(|it| it.has_enqueue_timing) && facts.totals.values().all(|totals| totals.device_calls == 0) {
        caveats.push(
            "arrival on the host shows host-side causes only: a slow device or link needs a merged profiler trace"
                .into(),
        );
    }
    if any(|it| it.uses_graphs) {
        caveats.push("the job uses graphs, and the collectives inside a graph's replays are not seen".into());
    }
    caveats.extend(facts.unaligned.iter().take(8).map(|name| {
        format!(
            "communicator {name} has no Seq and its calls line up in more than one way, so its ranks were not compared"
        )
    }));
    if let Some(most) = meta.hosts.iter().filter_map(|host| host.clock.uncertainty_nanos).max().filter(|&most| most > 0)
    {
        let how = if meta.hosts.iter().any(|host| host.clock.is_assumed) {
            "are aligned by wall clock alone, and assumed"
        } else {
            "were aligned on collectives, and known"
        };
        caveats.push(format!("the hosts' clocks {how} to agree within an uncertainty of {}", show_nanos(most as f64)));
    }
    let mut notes: Vec<_> =
        meta.snapshots.iter().flat_map(|it| it.look.notes.iter().map(move |note| (note, it.process))).collect();
    notes.sort();
    for alike in notes.chunk_by(|a, b| a.0 == b.0).take(8) {
        caveats.push(format!("{}: {}", named(meta, alike.iter().map(|note| note.1)), alike[0].0));
    }
    caveats
}

/// `open` are the kinds that were found, or that a caveat leaves in doubt.
pub fn ruled_out(meta: &Metadata, facts: &Facts, situation: &Situation, open: &[Kind]) -> Vec<String> {
    let meetings = facts.lateness.iter().map(|it| it.meetings).max().unwrap_or(0);
    let (steps, tasks) = (super::slowdown::series(facts).len(), facts.queues.values().map(|it| it.tasks).sum::<u64>());
    let is_active = facts.activity.iter().any(|it| it.last.is_some());
    let checks = [
        (
            Kind::Hang,
            (is_active || !situation.groups().is_empty()) && !is_plain_mpi(meta),
            "a hang: no rank is stuck waiting for another".into(),
        ),
        (Kind::Straggler, meetings >= 4, format!("a straggler: no rank keeps coming late, in {meetings} collectives")),
        (Kind::Mismatch, meetings > 0, "a mismatch: the members of each collective passed the same arguments".into()),
        (Kind::Slowdown, steps >= 10, "a slowdown: the time of a step did not change for good".into()),
        (Kind::HostBound, tasks >= 50, "a host-bound queue: it was mostly busy".into()),
        (Kind::Error, is_active, "errors: no call reported one".into()),
    ];
    let clear = checks.into_iter().filter(|(kind, is_known, _)| *is_known && !open.contains(kind));
    clear.map(|(.., text)| text).collect()
}

pub fn next(meta: &Metadata, facts: &Facts) -> String {
    if is_plain_mpi(meta) {
        "plain MPI is not traced, so start the job with its collectives in UCC (`OMPI_MCA_coll_ucc_enable=1`), or time \
         its calls with `--function 'MPI_*'`"
    } else if job_size(meta) > Some(ranks(meta, meta.process_ids()).len() as u32) {
        "record every rank (`tracer attach --job ID -d 30s -o DIR/` on each host), then `tracer analyze DIR`"
    } else if facts.activity.iter().all(|it| it.collectives < 20) {
        "record for longer: `tracer attach --pid PID --tree -d 60s`"
    } else if facts.activity.iter().any(|it| it.has_enqueue_timing) {
        "add device times (`tracer analyze trace.trec profile.json`), or compare with a good day (`--baseline good.trec`)"
    } else {
        "compare with a good day: `tracer analyze trace.trec --baseline good.trec`"
    }
    .into()
}
