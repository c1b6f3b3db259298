"""Spreading per-image work over the cores."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain, islice
from typing import Any

from vision_cli.cores import usable_cores
from vision_cli.data.readers import readers
from vision_cli.registry.contracts import Skipped

# Pillow and hashlib release the GIL, but below this time per item, passing it around costs more than it saves.
_WORTH_THREADS_SECONDS = 0.0002
# Below this time, so much of an item is Python that only processes share it out well.
_WORTH_PROCESSES_SECONDS = 0.001
_WORTH_PROCESSES_FILES = 4096
_TRIAL_ITEMS = 32
_FILES = (str, os.PathLike, Skipped)


def in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Iterator[Result]:
    """Like map, in order and in bounded memory, for work that lets go of the GIL."""
    threads = threads or min(usable_cores(), 32)
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(work, items, buffersize=4 * threads)


def spread[Result](work: Callable[..., Result], *columns: Iterable[Any]) -> Iterator[Result]:
    """Like map, in order and in bounded memory. Quick items run inline until they turn out slow."""
    remaining = zip(*columns, strict=True)
    while True:
        spent, count = 0.0, 0
        for item in islice(remaining, _TRIAL_ITEMS):
            started = time.perf_counter()
            result = work(*item)
            spent, count = spent + time.perf_counter() - started, count + 1
            yield result
            if spent > _WORTH_THREADS_SECONDS * _TRIAL_ITEMS:
                chunks = batched(islice(remaining, 2048), 4, strict=False)
                yield from chain.from_iterable(in_threads(partial(_each, work), chunks))
                break
        if not count:
            return


def spread_images[Result](
    work: Callable[..., Result], images: Sequence[Any], *columns: Sequence[Any]
) -> Iterator[Result]:
    """`spread`, but thousands of small files go to processes. `work` must be importable, and safe to repeat."""
    processes = min(usable_cores(), 8)  # More would wait for this one to take their results.
    # Only paths: a plugin's own loader may hold an open file, or be too large to send.
    many_files = len(images) >= _WORTH_PROCESSES_FILES and all(isinstance(image, _FILES) for image in images)
    if processes > 1 and many_files and _nearly_all_quick(work, images, *columns):
        with readers(processes) as call:
            chunks = batched(zip(images, *columns, strict=True), 128, strict=False)
            for results in in_threads(partial(call, _each, work), chunks, processes):
                yield from results
    else:
        yield from spread(work, images, *columns)


def _nearly_all_quick(work: Callable[..., object], *columns: Sequence[Any]) -> bool:
    seconds = []
    for item in zip(*(column[:: len(column) // _TRIAL_ITEMS] for column in columns), strict=True):
        started = time.thread_time()  # Waiting for the disk does not count.
        work(*item)
        seconds.append(time.thread_time() - started)
    return statistics.quantiles(seconds, n=10)[-1] < _WORTH_PROCESSES_SECONDS


def _each[Result](work: Callable[..., Result], chunk: Sequence[tuple[Any, ...]]) -> list[Result]:
    return [work(*item) for item in chunk]
