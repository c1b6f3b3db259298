"""Putting a file system's errors into words, and telling an outage from a refusal."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from vision_cli.errors import VisionError, redact

_CODES = (errno.EIO, errno.ESTALE, errno.EBUSY, errno.EHOSTDOWN, errno.EHOSTUNREACH, getattr(errno, "EREMOTEIO", 0))
# botocore's and aiohttp's errors, by name because they are installed only with the cluster extra.
_NAMES = re.compile("Connect|Timeout|Payload|IncompleteRead|ResponseStreaming|ResponseParser")


class StorageDown(VisionError):
    """The storage cannot be reached just now, which says nothing about the run that needed it."""


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, OSError) and (error.errno in _CODES or isinstance(error, ConnectionError | TimeoutError)):
        return True  # s3fs turns a server's errors into these too.
    return any(_NAMES.search(kind.__name__) for kind in type(error).__mro__)


@contextmanager
def reaching(doing: str, location: str) -> Iterator[None]:
    try:
        yield
    except VisionError:
        raise
    except Exception as error:  # Each file system has its own errors.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        kind = StorageDown if _is_outage(error) else VisionError
        raise kind(redact(f"Cannot {doing} {location}: {cause.rstrip('.')}.")) from error
