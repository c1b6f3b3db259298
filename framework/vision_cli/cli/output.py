"""Printing. Results go to stdout and progress to stderr, and users' text is never markup or a command."""

import csv
import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vision_cli.errors import VisionError, one_line, quoted

if TYPE_CHECKING:
    from vision_cli.client import Client
    from vision_cli.data.progress import Progress

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]

_NUMBER = re.compile(r"[-+]?[\d,.]+(e[-+]?\d+)?%?( ± .*)?|-")
_COLOURS = {
    "succeeded": "green",
    "failed": "red",
    "running": "cyan",
    "stalled": "yellow",
    "ok": "green",
    "problem": "red",
}
_PLAIN_PROGRESS_SECONDS = 10


def client() -> Client:
    from vision_cli.client import Client  # Here, so that --help stays quick.

    return Client()


def say(*lines: object) -> None:
    """Only a further argument starts a new line, so that no name can forge one."""
    print("\n".join(map(one_line, lines)), flush=True)


def tell(*lines: object) -> None:
    print("\n".join(map(one_line, lines)), file=sys.stderr, flush=True)


def command(*words: object) -> str:
    return quoted("vision-cli", *words)


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def one_of(**flags: bool) -> None:
    chosen = [f"--{name.replace('_', '-')}" for name, on in flags.items() if on]
    if len(chosen) > 1:
        raise VisionError(f"Choose one of {' and '.join(chosen)}.")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False, default=str).translate(_JSON_ESCAPES))


# What `json` leaves raw, but a terminal would obey or UTF-8 cannot hold.
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), *range(0xD800, 0xE000))}


def print_json_list(values: Iterable[Any]) -> None:
    """A JSON list, written as its items arrive."""
    opening = "["
    for value in values:
        print(opening, json.dumps(value, ensure_ascii=False).translate(_JSON_ESCAPES), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def print_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run these as formulas.
        formula = value.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]?\d+(\.\d+)?", value)
        return "'" * formula + "\n".join(map(one_line, value.split("\n")))

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, row) for row in rows)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Aligned columns that are never cut or wrapped, so that paths and names can be copied."""
    from rich.cells import cell_len

    cells = [["-" if v is None else one_line(v).replace("\t", " ") for v in row] for row in [header, *rows]]
    columns = list(zip(*cells, strict=True))
    widths = [max(map(cell_len, column)) for column in columns]
    numeric = [all(map(_NUMBER.fullmatch, filter(None, column[1:]))) and any(column[1:]) for column in columns]
    for number, row in enumerate(cells):
        line = []
        for text, width, right in zip(row, widths, numeric, strict=True):
            padding = " " * (width - cell_len(text))
            styled = (
                typer.style(text, fg=_COLOURS.get(text), bold=not number)
                if text in _COLOURS or (text and not number)
                else text
            )
            line.append(padding + styled if right else styled + padding)
        typer.echo("  ".join(line).rstrip())


@contextmanager
def progress_line(*, plain: bool = False) -> Iterator[Progress]:
    """A bar on a terminal, and an occasional plain line anywhere else."""
    if plain or not sys.stderr.isatty():
        last = time.monotonic()

        def line(phase: str, done: int, total: int) -> None:
            nonlocal last
            if not plain and time.monotonic() - last > _PLAIN_PROGRESS_SECONDS:
                last = time.monotonic()
                tell(f"{phase.capitalize()}{f': {done:,} of {total:,}' if total else f': {done:,}' * bool(done)}")

        yield line
        return

    from rich import progress
    from rich.console import Console

    columns = [progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    columns += [progress.TaskProgressColumn(), progress.TimeRemainingColumn()]
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task, shown = bar.add_task("", total=None), ""

        def update(phase: str, done: int, total: int) -> None:
            nonlocal task, shown
            if phase != shown:
                bar.remove_task(task)
                task, shown = bar.add_task("", total=total or None, completed=done), phase
            counted = f" {done:,}" if done and not total else ""
            bar.update(task, description=one_line(phase[:1].upper() + phase[1:] + counted), completed=done)

        yield update
