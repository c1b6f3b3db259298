"""Telling a path that is not there from one that cannot be read."""

import os

from vision_cli.errors import VisionError


def exists(path: str | os.PathLike[str]) -> bool:
    """Like `Path.exists`, which also answers no when permission is denied or the disk fails."""
    try:
        os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise VisionError(f"Cannot read {path}: {error.strerror}.") from error
    return True
