"""Reader processes, for work on many small files. Each is a new interpreter that answers over a pipe.

multiprocessing does not fit: a fork can deadlock in a process with threads, and its other ways of starting run
the user's script again.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from vision_cli.errors import VisionError


class ReaderLost(VisionError):
    """A reader was killed, which says nothing about the run that used it."""


@contextmanager
def readers(count: int) -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, which runs in a free reader. `count` threads may use it at once."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    free = SimpleQueue[Any]()

    def call(*request: Any) -> Any:
        process = free.get()
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except BrokenPipeError, EOFError, pickle.UnpicklingError:
            raise ReaderLost("A process that was reading the images was killed. Try again.") from None
        finally:
            free.put(process)
        if error:
            raise error
        return result

    with ExitStack() as started:
        for _ in range(count):
            command = [sys.executable, "-P", "-m", __name__]
            # In a group of its own, so that Ctrl-C reaches only the parent.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, process_group=0
            )
            started.callback(_end, process)
            free.put(process)
        yield call


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def _serve() -> None:
    """Answer until the parent closes the pipe or dies."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent decides how to stop.
    replies = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)  # Whatever a decoder prints must not land among the replies.
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
        while True:
            function, *arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*arguments), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)


if __name__ == "__main__":
    _serve()
