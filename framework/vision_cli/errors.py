"""Errors that a user can put right, and the phrases that their messages share."""

import difflib
import re
import shlex
from collections.abc import Iterable, Sequence

_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def quoted(*words: object) -> str:
    """Words to paste into a shell. Every suggested command or flag that holds a user's text comes from here."""
    return shlex.join(map(str, words))


def one_line(text: object) -> str:
    """Control characters could forge a line or rewrite the screen, so they are shown as escapes."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
