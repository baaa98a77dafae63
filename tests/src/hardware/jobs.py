"""Starts the workloads under torchrun, drives them line by line, and runs tracer on them."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TRACER = HERE / "tracer"
RANKS = 2
# What two ranks need to share one GPU. They then talk over sockets, and their kernels take turns.
ONE_GPU = {"NCCL_NET": "Socket", "NCCL_MAX_CTAS": "2"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Job:
    """Two ranks of `gpu_NAME.py`. Their output and the recordings go into `results`."""

    def __init__(self, name: str, gpus: int, results: Path) -> None:
        self.name = name
        self.results = results
        self.scratch = tempfile.TemporaryDirectory(prefix="tracer-job-")
        self.folder = Path(self.scratch.name)
        self.controls: dict[int, socket.socket] = {}
        self.pids: dict[int, int] = {}
        self.step_seconds = 0.0
        self.lines_taken = [0] * RANKS
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(self.folder / "control"))
        self.listener.listen()
        settings = {"NCCL_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "20000", **(ONE_GPU if gpus < RANKS else {})}
        environment = {**settings, **os.environ, "WORKLOAD_DIR": str(self.folder)}
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", str(HERE / f"gpu_{name}.py")]
        with open(results / f"{name}.log", "w") as log:
            self.launcher = subprocess.Popen(torchrun, env=environment, stdout=log, stderr=log)

    def connect(self) -> None:
        self.listener.settimeout(1)
        while len(self.controls) < RANKS:
            if self.launcher.poll() is not None:
                raise RuntimeError(f"the job ended as it started; see {self.results / self.name}.log")
            with contextlib.suppress(socket.timeout):
                control, _ = self.listener.accept()
                rank = int(control.makefile("rb", buffering=0).readline())
                self.controls[rank] = control
                self.pids[rank] = struct.unpack("3i", control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        self.run("warm_up(step)")
        last_step = [record for record in self.take_log(0) if record["name"] == "step"][-1]
        self.step_seconds = last_step["args"]["device_ns"] / 1e9

    def end(self) -> None:
        # The ranks and their workers end with their parents.
        self.launcher.kill()
        self.launcher.wait()
        self.scratch.cleanup()

    def send(self, line: str, on_rank_1: str = "pass") -> None:
        for rank, control in self.controls.items():
            control.sendall(f"{on_rank_1 if rank == 1 else 'pass'}; {line}\n".encode())

    def wait(self) -> dict[str, int]:
        """Until every rank has run its lines. Returns what the last `repeat` of rank 0 took."""
        timings = {}
        for rank, control in self.controls.items():
            control.sendall(b"ack\n")
            answer = control.makefile("rb", buffering=0).readline()
            if not answer:
                raise RuntimeError(f"rank {rank} has ended; see {self.results / self.name}.log")
            timings[rank] = json.loads(answer)
        return dict(timings[0])

    def run(self, line: str, on_rank_1: str = "pass") -> dict[str, int]:
        self.send(line, on_rank_1)
        return self.wait()

    def take_log(self, rank: int) -> list[Any]:
        """What the rank has logged since this was last called, in order of time."""
        lines = (self.folder / f"rank{rank}.jsonl").read_text().splitlines()[self.lines_taken[rank] :]
        self.lines_taken[rank] += len(lines)
        return sorted(map(json.loads, lines), key=lambda record: record["start_ns"])

    def command(self, verb: str, output: Path) -> list[str]:
        return [str(TRACER), verb, "--tree", f"--pid={self.launcher.pid}", "-o", str(output)]

    @contextlib.contextmanager
    def traced(self, name: str) -> Iterator[Path]:
        """Attaches for the length of the block. Gives the path of the trace, which has its recording beside it."""
        trace = self.results / f"{name}.json"
        tracer = subprocess.Popen(self.command("attach", trace), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert tracer.stdout
        printed = b""
        try:
            for line in tracer.stdout:
                printed += line
                if line.startswith(b"Tracing"):
                    break
            else:
                raise RuntimeError(f"tracer attach failed: {printed.decode(errors='replace')}")
            yield trace
        finally:
            tracer.send_signal(signal.SIGINT)
            trace.with_suffix(".txt").write_bytes(printed + tracer.communicate()[0])

    def snapshot(self, name: str) -> Any:
        # A step must not pass for a stall.
        interval = f"--interval={max(1, round(self.step_seconds * 4))}s"
        return report_of([*self.command("snapshot", self.results / f"{name}.trec"), interval])


def analyze(trace: Path) -> Any:
    return report_of([str(TRACER), "analyze", str(trace.with_suffix(".trec"))])


def report_of(command: list[str]) -> Any:
    done = subprocess.run([*command, "--json"], capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"tracer {command[1]} failed: {done.stderr}")
    return json.loads(done.stdout)
