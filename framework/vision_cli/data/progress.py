"""How long work says where it has got to."""

from collections.abc import Callable

# Reports (phase, done, total). It may raise to stop the work.
Progress = Callable[[str, int, int], None]


def silent(phase: str, done: int, total: int) -> None:
    """The Progress that reports nothing."""
