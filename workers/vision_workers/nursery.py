"""A process that imports torch once, forks a fresh job for each run, and kills that job if its worker dies.

It never computes and never loads a plugin, so forking it is safe and each job sees the plugins as they are.
"""

import faulthandler
import gc
import json
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module, invalidate_caches
from typing import Any, NoReturn

_NEEDED_BY_EVERY_JOB = ("vision_workers.job", "torch._dynamo")  # torch.optim imports the second on first use.
_NEEDED_BY_MANY = ("torchvision", "timm")


def _preload(modules: tuple[str, ...]) -> None:
    # macOS cannot use Metal in the fork of a process that has loaded it.
    for name in modules if sys.platform == "linux" else ():
        with suppress(Exception):  # The job will meet the same error, and report it on the run.
            import_module(name)
    gc.freeze()  # Collections would walk, and so copy, every imported object in every job.


def _become_job(order: dict[str, Any], output: list[int]) -> NoReturn:
    code = 1
    try:
        gc.enable()
        if not order["attached"]:
            os.setsid()
            os.dup2(output[0], 1)
            os.dup2(output[0], 2)
            os.close(output[0])
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        invalidate_caches()
        code = import_module("vision_workers.job").run_job(order)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _guard(worker: socket.socket, pid: int) -> int:
    """Wait for the job to end or the worker to go, then clear away whatever the job started."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    with suppress(OSError):
        worker.sendall(b"%d\n" % pid)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if worker in select.select([worker, woken], [], [])[0]:
            os.kill(pid, signal.SIGKILL)
            ended = os.waitpid(pid, 0)
            break
        woken.recv(64)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    woken.close()
    waker.close()
    return os.waitstatus_to_exitcode(ended[1])


def main() -> None:
    # Held back, not ignored: a job starts with none pending, and takes any sent to it once it is ready.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    gc.disable()  # Importing makes many objects and little garbage.
    worker = socket.socket(fileno=int(sys.argv[1]))
    _preload(_NEEDED_BY_EVERY_JOB)
    if not select.select([worker], [], [], 1)[0]:
        _preload(_NEEDED_BY_MANY)
    with suppress(ConnectionError):
        while (received := socket.recv_fds(worker, 2**16, 1))[0]:
            order, output = json.loads(received[0]), received[1]
            if (pid := os.fork()) == 0:
                worker.close()
                _become_job(order, output)
            for descriptor in output:
                os.close(descriptor)
            worker.sendall(b"%d\n" % _guard(worker, pid))
            _preload(_NEEDED_BY_MANY)


if __name__ == "__main__":
    main()
    os._exit(0)
