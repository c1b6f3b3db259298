"""Lock files in the home folder. The system drops a lock when its holder dies, however it dies."""

import hashlib
import os
import sys
from pathlib import Path

from vision_cli.errors import VisionError
from vision_cli.paths import exists
from vision_cli.settings import Settings


def require_posix() -> None:
    if sys.platform == "win32":
        raise VisionError("Workers need Linux or macOS. On Windows, install vision-cli inside WSL2.")


def lock_path(settings: Settings, name: str) -> Path:
    return settings.folder("locks") / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.lock"


def try_lock(settings: Settings, name: str, *, shared: bool = False) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if someone else has it."""
    require_posix()
    import fcntl

    descriptor = os.open(lock_path(settings, name), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_held(settings: Settings, name: str) -> bool:
    if not exists(lock_path(settings, name)):
        return False
    descriptor = try_lock(settings, name, shared=True)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None
