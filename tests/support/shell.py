import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import psutil
import pytest

from vision_cli import Client
from vision_cli.cli.app import main

COMMAND = str(Path(sys.executable).with_name("vision-cli"))
ROOT = Path(__file__).parents[2]


def need(found, what):
    if not found:
        (pytest.fail if os.environ.get("VISION_TEST_STRICT") else pytest.skip)(f"needs {what}")
    return found


def need_onnx():
    if not find_spec("onnxruntime"):
        if sys.version_info >= (3, 15):
            pytest.skip("needs ONNX Runtime, which has no build for Python 3.15 yet")
        need(None, "the onnx extra")
    return import_module("onnxruntime")


def until(condition, seconds=90):
    """Wait for something to come true, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return result


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def install(site, name, source, entry_points):
    """Put a one-module package into a folder, as pip would."""
    info = site / f"{name}-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entry_points)
    (site / f"{name}.py").write_text(source)
    return site


@dataclass
class Result:
    code: int
    out: str
    err: str


class Shell:
    """A user with a home of their own. Commands run in this process, to save imports; workers are real."""

    def __init__(self, home, **variables):
        self.home, self.logs, self.started = home, home.parent, []
        self.variables = {"VISION_HOME": str(home), "VISION_MIN_FREE_GB": "0.01", **variables}

    @contextlib.contextmanager
    def active(self):
        with mock.patch.dict(os.environ, self.variables):
            yield

    @property
    def client(self):
        if "_client" not in vars(self):
            with self.active():
                self._client = Client()
        return self._client

    def run(self, *words, stdin=""):
        out, err = io.StringIO(), io.StringIO()
        with (
            self.active(),
            mock.patch.multiple(
                sys, argv=["vision-cli", *map(str, words)], stdin=io.StringIO(stdin), stdout=out, stderr=err
            ),
            pytest.raises(SystemExit) as ended,
        ):
            main()
        return Result(int(ended.value.code or 0), out.getvalue(), err.getvalue())

    def __call__(self, *words):
        result = self.run(*words)
        assert result.code == 0, result.err
        return result.out

    def json(self, *words):
        return json.loads(self(*words, "--json"))

    def train(self, *words, plugin="tiny"):
        return self.json("submit", "train", "--plugin", plugin, *words)

    def refuses(self, *words):
        """The one message that a mistake gets."""
        result = self.run(*words)
        assert result.code == 1, result
        assert "Traceback" not in result.err
        return result.err

    def start(self, *words, program=COMMAND, **options):
        """The installed command, as a process of its own."""
        log = self.logs / f"{self.home.name}-{len(self.started)}.log"
        environment = os.environ | self.variables | options.pop("env", {})
        with open(log, "w") as output:
            options = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL, **options}
            process = subprocess.Popen([program, *map(str, words)], env=environment, start_new_session=True, **options)
        process.log = log
        self.started.append(process)
        return process

    def worker(self, *words, **variables):
        process = self.start("worker", "--threads", "1", *words, env=variables)
        until(lambda: process.poll() is not None or process.pid in [worker.pid for worker in self.client.workers()])
        assert process.poll() is None, process.log.read_text()
        return process

    def server(self, *words, **options):
        process = self.start(*words, "--port", "0", **options)
        found = until(lambda: process.poll() is not None or re.search(r"http://[\d.:]+", process.log.read_text()))
        assert process.poll() is None, process.log.read_text()
        return found[0]

    def processes(self):
        """Every live process that was started with this home."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                # A library may start multiprocessing's tracker for the tests' own process while a home is set.
                tracker = process.ppid() == os.getpid() and "resource_tracker" in "".join(process.cmdline())
                if (
                    process.pid != os.getpid()
                    and not tracker
                    and process.environ().get("VISION_HOME") == str(self.home)
                ):
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        for process in self.started:
            process.wait()
        if "store" in vars(vars(self).get("_client", self)):
            self.client.store.database.engine.dispose()
