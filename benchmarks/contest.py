"""Giving legere and its peers their turns, and timing them."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Turn = Callable[[], tuple[float, Any]]  # Gives its seconds and its outputs.


def timed(work: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> tuple[float, Any]:
    start = clock()
    result = work()
    return clock() - start, result


def by_turns(runners: dict[str, Turn], turns: int) -> dict[str, tuple[float, Any]]:
    """Each runner's median time, and its last outputs."""
    results: dict[str, list[tuple[float, Any]]] = {name: [] for name in runners}
    for _ in range(turns):
        for name, turn in runners.items():
            time.sleep(0.25)  # Lets the idle threads of the runner before stop spinning.
            results[name].append(turn())
    return {name: (statistics.median(one[0] for one in own), own[-1][1]) for name, own in results.items()}


@contextmanager
def serving(command: list[Any]) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Starts throughput.cpp, and gives its kernels' name and a function that has it do its job once."""
    with subprocess.Popen(
        [str(part) for part in command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as process:

        def reply(request: str) -> Any:
            assert process.stdin and process.stdout
            process.stdin.write(request)
            return json.loads(process.stdout.readline() or sys.exit(f"{command[0]} stopped"))

        yield reply("")["products"], lambda: reply("\n")


@dataclass
class Process:
    seconds: float
    megabytes: float
    score: float


def run_process(command: list[Any], cpu_clock: bool, answers: Path | None = None) -> Process:
    """Under GNU time, because a direct child would count this process's memory as its own."""
    with tempfile.NamedTemporaryFile("r") as usage:
        measured = ["/usr/bin/time", "-o", usage.name, "-f", "%U %S %M", *map(str, command)]
        seconds, done = timed(lambda: subprocess.run(measured, capture_output=True, text=True))
        if done.returncode != 0:
            sys.exit(done.stderr)
        user, system, kibibytes = map(float, usage.read().split())
    score = json.loads(answers.read_text(encoding="utf-8") if answers else done.stdout)["score"]
    return Process(user + system if cpu_clock else seconds, kibibytes * 1024 / 1e6, score)
