"""Errors that a user can put right, and the phrases that their messages share."""

import difflib
import re
from collections.abc import Iterable, Sequence


class VisionError(Exception):
    """The message gives the cause and the cure, and is shown without a traceback."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with a leading space that names the closest match, or nothing."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(str(name) for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def redact(text: str) -> str:
    """Hide the passwords of any URLs in the text."""
    text = re.sub(r"(://[^\s:/@]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)([?&](?:\w*password|secret|token)=)[^\s&]+", r"\1***", text)


def storable(text: str) -> str:
    """Escape what databases and JSON reject: NUL, and the undecodable bytes of a file name."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
