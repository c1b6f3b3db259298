"""Spreading per-image work over the cores."""

import multiprocessing
import os
import signal
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from vision_cli.registry.contracts import Skipped
from vision_cli.settings import usable_cores

Result = TypeVar("Result")

# Pillow and hashlib release the GIL, but below this time per item, passing it around costs more than it saves.
_WORTH_THREADS_SECONDS = 0.0002
# Below this time, so much of an item is Python that only processes share it out well.
_WORTH_PROCESSES_SECONDS = 0.001
_WORTH_PROCESSES_FILES = 4096
_TRIAL_ITEMS = 32
_FILES = (str, os.PathLike, Skipped)


def spread(work: Callable[..., Result], *columns: Iterable[Any]) -> Iterator[Result]:
    """Like map, in order and in bounded memory. Quick items run inline until they turn out slow."""
    remaining, threads = zip(*columns, strict=True), min(usable_cores(), 32)
    while True:
        spent, count = 0.0, 0
        for item in islice(remaining, _TRIAL_ITEMS):
            started = time.perf_counter()
            result = work(*item)
            spent, count = spent + time.perf_counter() - started, count + 1
            yield result
            if spent > _WORTH_THREADS_SECONDS * _TRIAL_ITEMS:
                yield from _in_pool(ThreadPoolExecutor(threads), work, islice(remaining, 2048), 4, 4 * threads)
                break
        if not count:
            return


def spread_images(work: Callable[..., Result], images: Sequence[Any], *columns: Sequence[Any]) -> Iterator[Result]:
    """`spread`, but thousands of small files go to processes. `work` must be picklable, and safe to repeat."""
    processes = min(usable_cores(), 8)  # More would wait for this one to take their results.
    can_fork = sys.platform == "linux" and processes > 1 and not multiprocessing.current_process().daemon
    # Only paths: a plugin's own loader may hold an open file, which forks would share.
    many_files = len(images) >= _WORTH_PROCESSES_FILES and all(isinstance(image, _FILES) for image in images)
    if not (can_fork and many_files and _nearly_all_quick(work, images, *columns)):
        return spread(work, images, *columns)
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _serve_quietly)
    return _in_pool(pool, work, zip(images, *columns, strict=True), 128, processes + 2)


def _nearly_all_quick(work: Callable[..., object], *columns: Sequence[Any]) -> bool:
    seconds = []
    for item in zip(*(column[:: len(column) // _TRIAL_ITEMS] for column in columns), strict=True):
        started = time.thread_time()  # Waiting for the disk does not count.
        work(*item)
        seconds.append(time.thread_time() - started)
    return statistics.quantiles(seconds, n=10)[-1] < _WORTH_PROCESSES_SECONDS


def end_with_parent() -> None:
    """In a child of multiprocessing: exit when the parent does, however it ends."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _serve_quietly() -> None:
    """Leave Ctrl-C and the terminal to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout = sys.stderr = None  # Another thread may have held their locks at the fork.
    end_with_parent()


def _each(work: Callable[..., Result], chunk: list[tuple[Any, ...]]) -> list[Result]:
    return [work(*item) for item in chunk]


def _in_pool(
    pool: Executor, work: Callable[..., Result], items: Iterator[tuple[Any, ...]], per_chunk: int, most_chunks: int
) -> Iterator[Result]:
    pending: deque[Future[list[Result]]] = deque()
    with pool:
        while chunk := list(islice(items, per_chunk)):
            pending.append(pool.submit(_each, work, chunk))
            if len(pending) > most_chunks:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
