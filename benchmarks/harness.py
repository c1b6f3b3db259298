"""Timing whole processes, ours and the peers', and printing what was measured."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from vision_cli import Client

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("vision-cli"))
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Timing:
    seconds: float
    output: str

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def timed(command: Sequence[object], variables: dict[str, str] | None = None, folder: Path | None = None) -> Timing:
    started = time.perf_counter()
    words = [str(word) for word in command]
    result = subprocess.run(
        words, env=os.environ | QUIET | (variables or {}), cwd=folder, capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{result.stderr[-3000:]}")
    return Timing(time.perf_counter() - started, result.stdout)


@dataclass(frozen=True)
class Home:
    """One installation of ours."""

    path: Path
    extra: dict[str, str] = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, str]:
        return {"VISION_HOME": str(self.path), **self.extra}

    def __call__(self, *words: object) -> Timing:
        return timed([COMMAND, *words], self.variables)

    def client(self) -> Client:
        with mock.patch.dict(os.environ, self.variables):
            return Client()

    def start(self, *words: object) -> subprocess.Popen[str]:
        environment = os.environ | self.variables
        return subprocess.Popen([COMMAND, *map(str, words)], env=environment, stderr=subprocess.PIPE, text=True)

    def train(self, *words: object) -> Timing:
        """From `submit` to the result, with no worker up at the start."""
        timing = self("submit", "train", *words, "--json")
        self("workers", "stop")
        return timing


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    seeds: range

    @contextmanager
    def home(self, **variables: str) -> Iterator[Home]:
        home = Home(self.work / "home", variables)
        shutil.rmtree(home.path, ignore_errors=True)
        try:
            yield home
        finally:
            home("workers", "stop")

    def peer(self, name: str, *words: object) -> Timing:
        """A script in peers/, whose last line of output is its result."""
        timing = timed([sys.executable, ROOT / "benchmarks/peers" / f"{name}.py", *words], folder=self.work)
        return Timing(timing.seconds, timing.output.strip().splitlines()[-1])

    def report(
        self, job: str, side: str, seconds: Sequence[float], scores: Sequence[float] = (), **more: object
    ) -> float:
        """Print one side's medians, keep them for the plot, and return the time."""
        time_taken = statistics.median(seconds)
        line = f"{job:<22} {side:<34} {time_taken:8.3f} s  ({min(seconds):.3f} to {max(seconds):.3f})"
        if scores:
            line += f"  accuracy {statistics.median(scores):.2%} ({min(scores):.2%} to {max(scores):.2%})"
        print(line, *(f" {name} {value}" for name, value in more.items()), flush=True)
        with open(self.work / "results.jsonl", "a") as file:
            print(json.dumps({"job": job, "side": side, "seconds": list(seconds), "scores": list(scores)}), file=file)
        return time_taken


def ratio(job: str, what: str, value: float, target: float) -> None:
    print(
        f"{job:<22} {what:<34} {value:8.2f} ×  target {target:g}: {'met' if value >= target else 'MISSED'}", flush=True
    )


def peak_memory(command: Sequence[object], variables: dict[str, str]) -> tuple[float, float]:
    """Seconds, and the most megabytes that the process held apart from mapped files."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([str(word) for word in command], env=os.environ | variables, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - started, peak / 1e6
