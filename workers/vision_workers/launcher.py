"""The worker's side of the nursery: starting it with the right environment, and asking it for jobs."""

import json
import os
import select
import signal
import site
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Row

from vision_cli.jobs.local import FORWARDED
from vision_cli.jobs.slots import Slot

_DEFAULTS = {
    "PYTORCH_ENABLE_MPS_FALLBACK": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
}
_MOST_PER_WAIT = 2**20


class Job:
    """One attempt's process, as reported by the nursery: first its pid, then its exit code."""

    def __init__(self, nursery: socket.socket, output: int | None) -> None:
        self._nursery, self._output = nursery, output
        self._heard, self._printed = b"", b""
        self._pid: int | None = None
        self._code: int | None = None
        self._signal: int | None = None

    def wait(self, seconds: float) -> int | None:
        """The exit code, negative for a signal, or None if the job is still running."""
        deadline = time.monotonic() + seconds
        while self._code is None and (left := deadline - time.monotonic()) > 0:
            # A job that prints without end is held up, so that it cannot fill our memory.
            watched: list[Any] = [self._nursery]
            if self._output is not None and len(self._printed) < _MOST_PER_WAIT:
                watched.append(self._output)
            ready = select.select(watched, [], [], left)[0]
            if self._output in ready:
                self._read_output()
            if self._nursery in ready:
                self._read_news()
        return self._code

    def _read_output(self) -> bool:
        assert self._output is not None
        chunk = os.read(self._output, 2**16)
        self._printed += chunk
        if not chunk:
            os.close(self._output)
            self._output = None
        return bool(chunk)

    def _read_news(self) -> None:
        try:
            chunk = self._nursery.recv(256)
        except ConnectionError:
            chunk = b""
        self._heard += chunk
        numbers = [int(line) for line in self._heard.split(b"\n")[:-1]]
        if numbers and self._pid is None:
            self._pid = numbers[0]
            if self._signal:
                self.send(self._signal)
        if len(numbers) > 1:
            self._code = numbers[1]
        elif not chunk:  # The nursery died, and no one else would end the job.
            self._kill()
            self._code = -signal.SIGKILL if self._pid else 1

    def send(self, number: int) -> None:
        self._signal = number
        if self._pid is None and number == signal.SIGKILL:  # Still importing, or stuck in it.
            self._nursery.shutdown(socket.SHUT_RDWR)
        elif self._pid is not None and self._code is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _kill(self) -> None:
        for kill in (os.killpg, os.kill) if self._pid and self._code is None else ():
            with suppress(ProcessLookupError, PermissionError):
                kill(self._pid or 0, signal.SIGKILL)

    def take_output(self) -> str:
        """The whole lines printed since the last call. Of a progress bar, only its last state."""
        end = self._printed.rfind(b"\n") + 1 or len(self._printed) * (len(self._printed) >= _MOST_PER_WAIT)
        text, self._printed = self._printed[:end].decode(errors="replace"), self._printed[end:]
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))

    def finish(self) -> str:
        """Make sure that the job is over, and return the rest of its output."""
        if self._code is None:
            self._kill()
            self._nursery.shutdown(socket.SHUT_RDWR)
        for _ in range(64):
            if self._output is None or not select.select([self._output], [], [], 0)[0] or not self._read_output():
                break
        if self._output is not None:
            os.close(self._output)
        self._printed += b"\n"
        return self.take_output()


class Launcher:
    _socket: socket.socket

    def __init__(self, slot: Slot, attached: bool) -> None:
        self._slot, self.attached = slot, attached
        self._process: subprocess.Popen[bytes] | None = None
        self._key: object = None
        self._local: dict[str, Any] | None = None

    def warm_up(self) -> None:
        """Have a nursery importing torch before the next run needs it."""
        with suppress(OSError):
            self._ensure(self._local)

    def start(self, run: Row[Any]) -> Job:
        self._ensure(run.local)
        order = {"run": run.id, "attempt": run.attempt, "slot": self._slot.kind, "threads": self._slot.threads}
        order |= {"folder": run.local and run.local["folder"], "attached": self.attached}
        output, into = (None, None) if self.attached else os.pipe()
        try:
            socket.send_fds(self._socket, [json.dumps(order).encode()], [] if into is None else [into])
        finally:
            if into is not None:
                os.close(into)
        return Job(self._socket, output)

    def _ensure(self, local: dict[str, Any] | None) -> None:
        python = local["python"] if local else sys.executable
        variables = _DEFAULTS | dict(os.environ)
        if local:
            variables = {k: v for k, v in variables.items() if k not in FORWARDED} | local["variables"]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(self._slot.gpus)
        key = (python, variables, _installed(python))
        if self._process and self._key == key and not select.select([self._socket], [], [], 0)[0]:
            return
        self.close()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", "-u", "-m", "vision_workers.nursery", str(theirs.fileno())],
                env=variables,
                stdin=None if self.attached else subprocess.DEVNULL,
                stdout=2,  # A foreground run's stdout is for its result alone.
                pass_fds=[theirs.fileno()],
                start_new_session=not self.attached,
            )
        self._key, self._local = key, local

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._socket.close()
            self._process = None


def _installed(python: str) -> list[int]:
    """Changes whenever a package is installed or removed, which makes a nursery's imports stale."""
    prefix = Path(python).parent.parent
    folders = [*prefix.glob("lib*/python*/*-packages"), Path(site.getusersitepackages())]
    folders += map(Path, site.getsitepackages()) if python == sys.executable else []
    return [folder.stat().st_mtime_ns for folder in folders if folder.is_dir()]
