"""Spreading per-image work over threads. Pillow and hashlib release the GIL."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from vision_cli.settings import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# Reports (phase, done, total). It may raise to stop the work.
Progress = Callable[[str, int, int], None]

# Below this time per item, threads would spend longer passing the GIL around than they save.
_WORTH_THREADS_SECONDS = 0.0002
_TRIAL_ITEMS = 32
_CHUNK_ITEMS = 4


def silent(phase: str, done: int, total: int) -> None:
    """The Progress that reports nothing."""


def spread(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like map, in order and in bounded memory. Quick items run inline until they turn out slow."""
    remaining = iter(items)
    while True:
        spent, count = 0.0, 0
        for item in islice(remaining, _TRIAL_ITEMS):
            started = time.perf_counter()
            result = work(item)
            spent, count = spent + time.perf_counter() - started, count + 1
            yield result
            if spent > _WORTH_THREADS_SECONDS * _TRIAL_ITEMS:
                yield from _in_threads(work, islice(remaining, 2048))
                break
        if not count:
            return


def _in_threads(work: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    threads = min(usable_cores(), 32)
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while chunk := list(islice(items, _CHUNK_ITEMS)):
            pending.append(pool.submit(list, map(work, chunk)))
            if len(pending) > 4 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
