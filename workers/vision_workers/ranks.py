"""The extra processes of a run on several devices. The job itself is rank 0, and alone records."""

import json
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from vision_cli.data import manifest
from vision_cli.data.cache import Cache
from vision_cli.data.progress import silent
from vision_cli.data.scratch import scratch_for
from vision_cli.engine.events import Listener
from vision_cli.engine.plan import Past, Plan, make_plan
from vision_cli.engine.team import ALONE, Team
from vision_cli.engine.train import Family, train
from vision_cli.settings import load_settings
from vision_workers.failures import Failure, explain

# Long enough for rank 0 to fail by itself, with a message, where all the ranks met the same error.
_GRACE_SECONDS = 10


class Ranks:
    """Forked from the job, so they share its process group and die with it."""

    def __init__(self, run_id: int, size: int) -> None:
        self._run_id, self._size, self._pipes, self._processes = run_id, size, [], []
        self._folder = tempfile.TemporaryDirectory() if size > 1 else None
        context = multiprocessing.get_context("fork")
        for rank in range(1, size):
            theirs, ours = context.Pipe(duplex=False)
            self._processes.append(context.Process(target=self._serve, args=(rank, theirs, ours)))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def assemble(
        self,
        plan: Plan,
        family: Family,
        resume: bytes | None,
        device: torch.device,
        fail: Callable[[Failure], None],
    ) -> Team:
        """Start the other ranks, now that the cache is warm, and meet them."""
        if self._size == 1:
            return ALONE
        threading.Thread(target=self._watch, args=[fail], daemon=True).start()
        pin = manifest.Pin(self._run_id, manifest.dumps(plan.dataset), plan.dataset.skipped, [], plan.dataset.origin)
        config, past = plan.config, Past(plan.start, pin=pin, resolved=True, value_range=plan.pixels.rule.value_range)
        for pipe in self._pipes:  # Pickled plainly: `send` would put tensors into shared memory.
            pipe.send_bytes(pickle.dumps((config, past, family, resume, device.type, torch.get_num_threads())))
        return self._join(0, device.type)

    def _join(self, rank: int, kind: str) -> Team:
        if kind == "cuda":
            torch.cuda.set_device(rank)
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # One machine, so nothing listens outside it.
            os.environ.setdefault(name, "lo" if os.uname().sysname == "Linux" else "lo0")
        distributed.init_process_group(
            "nccl" if kind == "cuda" else "gloo",
            f"file://{self._file('meeting')}",
            timedelta(days=1),  # The supervisor is the one to notice a hang.
            self._size,
            rank,
        )
        return Team(rank, self._size)

    def _serve(self, rank: int, orders: Connection, other_end: Connection) -> None:
        for pipe in (*self._pipes, other_end):
            pipe.close()
        for number in (signal.SIGTERM, signal.SIGINT):  # Rank 0 checkpoints, and then ends the rest.
            signal.signal(number, signal.SIG_IGN)
        _end_with_parent()  # A foreground job has no process group of its own to be ended with.
        try:
            config, past, family, resume, kind, threads = orders.recv()
        except EOFError:
            os._exit(0)
        try:
            torch.set_num_threads(threads)
            plan = make_plan(config, past, Cache(load_settings()), silent)
            train(plan, torch.device(kind), Listener(), team=self._join(rank, kind), family=family, resume=resume)
            orders.poll(None)  # Leaving first could cut off rank 0's last exchange.
        except BaseException as error:
            with scratch_for(self._file(f"failure-{rank}")) as scratch:
                scratch.write_text(json.dumps(explain(error, config.given(), self._run_id)))
        finally:
            os._exit(1)

    def _file(self, name: str) -> Path:
        assert self._folder is not None
        return Path(self._folder.name, name)

    def failure(self) -> Failure | None:
        """The first error that another rank met. Later ones follow from it."""
        files = [path for rank in range(1, self._size) if (path := self._file(f"failure-{rank}")).exists()]
        return Failure(*json.loads(min(files, key=os.path.getmtime).read_text())) if files else None

    def _watch(self, fail: Callable[[Failure], None]) -> None:
        """NCCL would wait for a dead rank for ever."""
        wait([process.sentinel for process in self._processes])
        time.sleep(_GRACE_SECONDS)
        try:
            if not self.one_crashed() and (failure := self.failure()):
                fail(failure)
        finally:
            os._exit(1)

    def one_crashed(self) -> bool:
        """Whether a rank was killed. That is worth another attempt, as the job's own death would be."""
        for process in self._processes:
            process.join(0.5)
        return any((process.exitcode or 0) < 0 for process in self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        if self._folder:
            self._folder.cleanup()


def _end_with_parent() -> None:
    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()
