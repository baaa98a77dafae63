"""Proves tracer on this host's GPU. Run it as root, with the Python that has PyTorch. It needs no network.

It starts small jobs of two ranks, on two GPUs or both on one, and traces only those. It exits with 0 if all lines pass.
"""

from __future__ import annotations

import argparse
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

from checks import Check, Failed, Undecided, all_checks
from jobs import TRACER, Job

# For each workload. Together they stay under 10 minutes.
SECONDS = {"ddp": 300, "fsdp": 70, "pipeline": 70, "ring": 120}
DESCRIBE = """import torch
print(torch.cuda.device_count())
print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, NCCL", *torch.cuda.nccl.version())"""


class Board:
    def __init__(self, results: Path) -> None:
        self.path = results / "results.txt"
        self.path.write_text("")
        self.words: list[str] = []

    def say(self, line: str) -> None:
        print(line, flush=True)
        with open(self.path, "a") as file:
            print(line, file=file)

    def mark(self, word: str, check: Check, seen: object) -> None:
        self.words.append(word)
        self.say(f"{word:8}{check.workload}: {check.title}: {' '.join(str(seen).split())}")


def count_gpus(board: Board) -> int:
    """Raises if the checks cannot run here."""
    found = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True)
    if found.returncode != 0:
        print(*found.stderr.splitlines()[-1:], file=sys.stderr)
        raise Undecided("this Python has no PyTorch that finds a GPU")
    count, description = found.stdout.splitlines()[-2:]
    board.say(f"GPUs: {count} of {description}; Linux {os.uname().release}")
    doctor = subprocess.run([TRACER, "doctor"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if doctor.returncode != 0:
        print(doctor.stdout, file=sys.stderr)
        raise Undecided("`tracer doctor` finds that no probe can be placed")
    return int(count)


def out_of_time(_signal: int, _frame: object) -> None:
    raise TimeoutError("the job's time ran out")


def run_on_one_job(checks: list[Check], gpus: int, results: Path, board: Board) -> None:
    job = Job(checks[0].workload, gpus, results)
    signal.alarm(SECONDS[job.name])
    try:
        job.connect()
        while checks:
            try:
                board.mark("PASS", checks[0], checks[0].run(job))
            except Failed as failure:
                board.mark("FAIL", checks[0], failure)
            except Undecided as doubt:
                board.mark("NOT RUN", checks[0], doubt)
            checks.pop(0)
    # After anything else the job's state is unknown, so no later check could be trusted.
    except Exception as error:
        board.mark("FAIL", checks[0], repr(error))
        for check in checks[1:]:
            board.mark("NOT RUN", check, "the job was lost")
    finally:
        signal.alarm(0)
        job.end()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default="tracer-results", help="the folder for the recordings")
    results = parser.parse_args().output.resolve()
    results.mkdir(parents=True, exist_ok=True)
    board = Board(results)
    signal.signal(signal.SIGALRM, out_of_time)
    try:
        gpus = count_gpus(board)
        for _, checks in itertools.groupby(all_checks(), lambda check: check.workload):
            run_on_one_job(list(checks), gpus, results, board)
    except Undecided as obstacle:
        for check in all_checks():
            board.mark("NOT RUN", check, obstacle)
    totals = ", ".join(f"{board.words.count(word)} {word}" for word in ["PASS", "FAIL", "NOT RUN"])
    board.say(f"{totals}. The recordings are in {results}")
    return 0 if set(board.words) == {"PASS"} else 1


if __name__ == "__main__":
    sys.exit(main())
