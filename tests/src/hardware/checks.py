"""What a double cannot show. Each check returns what it saw if that is right, and else raises."""

from __future__ import annotations

import ctypes
import json
import os
import statistics
import time
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, Callable, NamedTuple

from jobs import RANKS, Job, analyze

STEPS = 6
MAX_ADDED_PERCENT = 0.5
AS_USUAL = "Settings.read = 'item'"


class Failed(Exception):
    pass


class Undecided(Exception):
    pass


def expect(holds: object, seen: str) -> str:
    if not holds:
        raise Failed(seen)
    return seen


class Recorded(NamedTuple):
    spans: list[Any]
    report: Any
    logs: list[list[Any]]


@cache
def healthy(job: Job) -> Recorded:
    for rank in range(RANKS):
        job.take_log(rank)
    with job.traced(f"{job.name}-healthy") as trace:
        job.run(f"repeat(step, {STEPS})")
    events = json.loads(trace.read_text())["traceEvents"]
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"])
    return Recorded(spans, analyze(trace), [job.take_log(rank) for rank in range(RANKS)])


def collectives_equal_the_log(job: Job) -> str:
    recorded = healthy(job)
    total = 0
    for rank, log in enumerate(recorded.logs):
        logged = [call for call in log if call["name"] != "step"]
        traced = [it for it in recorded.spans if it.get("cat") == "collective_comm" and it["pid"] == job.pids[rank]]
        expect(logged and len(logged) == len(traced), f"rank {rank} logged {len(logged)}, and {len(traced)} are traced")
        for call, span in zip(logged, traced):
            is_equal = call["name"] == span["name"] and call["args"].items() <= span["args"].items()
            expect(is_equal, f"rank {rank} logged {call}, and the trace has {span}")
        total += len(logged)
    return f"{total} collectives, with their groups and numbers"


def raises_nothing(job: Job) -> str:
    report = healthy(job).report
    expect(len(report["steps"]) == STEPS - 1, f"{len(report['steps'])} whole steps of {STEPS - 1}")
    return expect(not report["findings"], f"findings: {report['findings']}")


def probes_fire(category: str, job: Job) -> str:
    names = [span["name"] for span in healthy(job).spans if span.get("cat") == category]
    waits = [name for name in names if name.endswith("StreamSynchronize")]
    return expect(len(waits) >= STEPS * RANKS, f"{len(waits)} stream waits in {STEPS * RANKS} steps")


def pinned_memory_is_readable(job: Job) -> str:
    """By process_vm_readv, which is the only way in which tracer reads a job."""
    address_file = job.folder / "pinned"
    make = "Log.pinned = torch.full([4096], 7, dtype=torch.uint8).pin_memory()"
    job.run("pass", f"{make}; print(Log.pinned.data_ptr(), file=open('{address_file}', 'w'), flush=True)")
    copy = ctypes.create_string_buffer(4096)
    local = (ctypes.c_size_t * 2)(ctypes.addressof(copy), len(copy))
    remote = (ctypes.c_size_t * 2)(int(address_file.read_text()), len(copy))
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    count = ctypes.CDLL(None, use_errno=True).process_vm_readv(job.pids[1], local, one, remote, one, no_flags)
    expect(count >= 0, os.strerror(ctypes.get_errno()))
    return expect(copy.raw == bytes([7]) * len(copy), f"{count} bytes were read")


def added_time(job: Job) -> str:
    def seconds() -> float:
        return job.run(f"repeat(step, {max(2, round(1 / job.step_seconds))})")["wall_ns"] / 1e9

    rounds = []
    for _ in range(7):
        plain = seconds()
        with job.traced("ddp-timed"):
            # The first look at the job is over by then.
            seconds()
            rounds.append((seconds() / plain - 1) * 100)
    low, median, high = statistics.quantiles(rounds)
    seen = f"{median:+.2f}% of a step of {job.step_seconds * 1e3:.0f} ms; quartiles {low:+.2f}% and {high:+.2f}%"
    if low <= MAX_ADDED_PERCENT < median:
        raise Undecided(f"the steps vary too much to tell: {seen}")
    return expect(median <= MAX_ADDED_PERCENT, seen)


class Wait(NamedTuple):
    """A way in which a host comes to wait for its device."""

    name: str
    settings: str
    # Enough to get there, after the batches that are already loaded.
    steps: int
    # The call that it waits in has one of these in its description.
    calls: tuple[str, ...]


ENQUEUES = ("Launch", "cublas", "cudaMem", "cudaEventRecord", "cudaStreamWait", "c10d::", "libcuda")
IN_ITEM = Wait("item", AS_USUAL, 8, ("StreamSynchronize",))
IN_CPU = Wait("cpu", "Settings.read = 'cpu'", 8, ("Memcpy",))
IN_LAUNCH = Wait("launch", "Settings.read = None", 36, ENQUEUES)
IN_BACKWARD = Wait("backward", "Settings.read = None; Faults.launches_in_backward = 3000", 10, ("on pt_autograd",))
RESTORE = f"{AS_USUAL}; Faults.launches_in_backward = 0; Faults.seconds_a_batch.value = 0; torch.cuda.synchronize()"


@cache
def hung(wait: Wait, job: Job) -> Any:
    """The report of a snapshot, taken while a worker of rank 1 is stuck."""
    job.send(f"{wait.settings}; repeat(step, {wait.steps})", "Faults.is_shard_stuck.value = True")
    time.sleep(2 + 8 * job.step_seconds)
    try:
        return job.snapshot(f"ddp-stuck-{wait.name}")
    finally:
        os.close(os.open(job.folder / "shard-1", os.O_WRONLY))
        job.run(RESTORE)


def host_blocks_where_expected(wait: Wait, job: Job) -> str:
    place = next(group["where"] for group in hung(wait, job)["stacks"] if 0 in group["ranks"])
    return expect(any(call in place for call in wait.calls), f"rank 0 is {place}")


def stuck_worker_is_named(wait: Wait, job: Job) -> str:
    findings = hung(wait, job)["findings"]
    expect(len(findings) == 1, f"findings: {findings}")
    culprits = [(culprit["pid"], "shard-1), gpu_ddp.py:" in culprit["where"]) for culprit in findings[0]["culprits"]]
    is_right = culprits == [(job.pids[1], True)] and findings[0].get("process_group") == "default_pg"
    return expect(is_right, findings[0]["summary"])


def stacks_unwind_through_the_driver(job: Job) -> str:
    rank = next(process for process in hung(IN_ITEM, job)["processes"] if process["rank"] == 0)
    modules = list(dict.fromkeys(frame["module"] for frame in rank["threads"][0]["native"]))
    has_both = all(any(module.startswith(name) for module in modules) for name in ["libcuda.so", "libtorch"])
    return expect(has_both, " < ".join(modules[:6]))


@cache
def late(wait: Wait, job: Job) -> Any:
    """The report of an attach, while the loader of rank 1 takes three times as long as the device."""
    job.run("repeat(step, 5)", f"Faults.seconds_a_batch.value = {3 * job.step_seconds}")
    with job.traced(f"ddp-late-{wait.name}") as trace:
        job.run(f"{wait.settings}; repeat(step, {wait.steps + 8})")
    job.run(RESTORE)
    return analyze(trace)


def waits_are_measured(wait: Wait, job: Job) -> str:
    prompt, tardy = (rank["blocked_ms"] / 1e3 for rank in late(wait, job)["ranks"])
    # The prompt rank waits two device steps in each, except while it fills its queue.
    is_right = prompt - tardy > 8 * job.step_seconds
    return expect(is_right, f"rank 0 waited {prompt:.1f} s, and the late rank {tardy:.1f} s")


def late_rank_is_named(job: Job) -> str:
    findings = late(IN_CPU, job)["findings"]
    named = [(finding["kind"], [culprit["rank"] for culprit in finding["culprits"]]) for finding in findings]
    return expect(named == [("straggler", [1])], " ".join(finding["summary"] for finding in findings) or "no finding")


def forward_time_is_the_jobs_own(job: Job) -> str:
    recorded = healthy(job)
    told = statistics.mean(step["forward_ms"] for step in recorded.report["steps"])
    steps = [[call for call in log if call["name"] == "step"][1:] for log in recorded.logs]
    own = statistics.mean(step["args"]["forward_ns"] / 1e6 for rank in steps for step in rank)
    return expect(0.8 * own <= told <= own, f"{told:.1f} ms, where the job timed {own:.1f} ms")


def network_times_are_the_devices_own(job: Job) -> str:
    job.take_log(0)
    with job.traced("ring-healthy") as trace:
        job.run(f"repeat(step, {2 * STEPS})")
    spans = [it for it in json.loads(trace.read_text())["traceEvents"] if it.get("cat") == "collective_network"]
    timed = [it["dur"] / 1e3 for it in spans if it["pid"] == job.pids[0] and "busbw_gbps" in it["args"]]
    expect(len(timed) >= STEPS, f"{len(timed)} of {2 * STEPS} allreduces have a time and a bandwidth")
    told = statistics.median(timed)
    own = statistics.median(call["args"]["allreduce_ns"] / 1e6 for call in job.take_log(0) if call["name"] == "step")
    return expect(abs(told / own - 1) <= 0.1, f"{told:.1f} ms, where the device's events give {own:.1f} ms")


def device_of_rank_1_is_named(kind: str, report: Any) -> str:
    findings = report["findings"]
    named = [(it["kind"], it["cause"], [culprit["rank"] for culprit in it["culprits"]]) for it in findings]
    return expect(named == [(kind, "device", [1])], " ".join(it["summary"] for it in findings) or "no finding")


def late_device_is_named(job: Job) -> str:
    job.run("pass", f"be_late({job.step_seconds})")
    with job.traced("ring-late") as trace:
        job.run(f"repeat(step, {2 * STEPS})")
    return device_of_rank_1_is_named("straggler", analyze(trace))


def stuck_device_is_named(job: Job) -> str:
    job.send("step()", "stop_device()")
    time.sleep(2)
    return device_of_rank_1_is_named("hang", job.snapshot("ring-stuck"))


class Check(NamedTuple):
    workload: str
    title: str
    run: Callable[[Job], str]


def all_checks() -> Iterator[Check]:
    yield Check("ddp", "collectives equal the job's own log", collectives_equal_the_log)
    yield Check("ddp", "a healthy job raises nothing", raises_nothing)
    yield Check("ddp", "probes on the CUDA runtime fire", partial(probes_fire, "cuda_runtime"))
    yield Check("ddp", "probes on the CUDA driver fire", partial(probes_fire, "cuda_driver"))
    yield Check("ddp", "pinned memory can be read", pinned_memory_is_readable)
    yield Check("ddp", "stacks unwind through the driver", stacks_unwind_through_the_driver)
    for wait in [IN_ITEM, IN_CPU, IN_LAUNCH, IN_BACKWARD]:
        yield Check("ddp", f"a host blocks in {wait.name}", partial(host_blocks_where_expected, wait))
        yield Check("ddp", f"a stuck worker is named, with peers in {wait.name}", partial(stuck_worker_is_named, wait))
    for wait in [IN_CPU, IN_LAUNCH]:
        yield Check("ddp", f"waits in {wait.name} are measured", partial(waits_are_measured, wait))
    yield Check("ddp", "a late loader's rank is named", late_rank_is_named)
    yield Check("ddp", f"the default probes add under {MAX_ADDED_PERCENT}% to a step", added_time)
    yield Check("fsdp", "collectives equal the job's own log", collectives_equal_the_log)
    yield Check("fsdp", "steps have their forward time", forward_time_is_the_jobs_own)
    yield Check("pipeline", "collectives equal the job's own log", collectives_equal_the_log)
    yield Check("ring", "times on the network are the device's own", network_times_are_the_devices_own)
    yield Check("ring", "a late device is named", late_device_is_named)
    yield Check("ring", "a device that does not start is named", stuck_device_is_named)
