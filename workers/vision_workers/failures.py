"""How a job's end is put into words."""

import errno
import math
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from vision_cli.errors import VisionError

# A job's exit code once it has checkpointed because it was asked to stop.
INTERRUPTED = 75
CUT_OFF = 76  # It could not reach its data or the artifacts.
_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc", "alloc_failed")


def memory_advice(config: Mapping[str, Any] | None) -> str:
    size = (config or {}).get("batch_size", 1)
    if config is None or size < 2:
        return "The job ran out of memory. Try a smaller --img-size or model, or a worker with more memory."
    smaller = math.ceil(size / 2)
    steps = "" if config.get("freeze") else f" --accumulate {2 * config['accumulate']}, which takes the same steps"
    return f"The job ran out of memory. Submit it again with --batch-size {smaller}{steps}, or a smaller --img-size."


class Failure(NamedTuple):
    message: str
    traceback: str
    expected: bool = True  # The message says enough, so the log needs no traceback.


def explain(error: BaseException, config: Mapping[str, Any] | None, run_id: int) -> Failure:
    said, trace = str(error).lower(), "".join(traceback.format_exception(error))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(p in said for p in _MEMORY_PHRASES)):
        return Failure(memory_advice(config), trace)
    cause = error if isinstance(error, OSError) else error.__cause__
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(f"The disk is full. {error} Free some space, then `vision-cli runs resume {run_id}`.", trace)
    if isinstance(error, VisionError):
        return Failure(str(error), trace)
    return Failure(" ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]), trace, False)
