"""The `vision-cli` command."""

import atexit
import gc
import io
import logging
import os
import sys
from typing import Annotated, Any

import typer

from vision_cli.cli import data, manage, plugins, predict, runs, ship, submit, workers
from vision_cli.cli.output import say, tell
from vision_cli.errors import VisionError, redact

_HELP = ["-h", "--help"]
app = typer.Typer(
    help="Train, compare and use image classifiers. To begin: vision-cli submit train --plugin resnet_small",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": _HELP},
)
runs.app.add_typer(manage.app)
app.add_typer(submit.app, name="submit")
app.add_typer(runs.app, name="runs")
app.add_typer(predict.app)
app.add_typer(ship.app)
app.add_typer(data.app, name="data")
app.add_typer(data.cache, name="cache")
app.add_typer(plugins.app, name="plugins")
app.add_typer(workers.top)
app.add_typer(workers.app, name="workers")
app.add_typer(workers.db, name="db")


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(version("vision-cli-framework"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    logging.getLogger("vision").addHandler(logging.StreamHandler())


def _with_plain_help(command: Any) -> Any:
    """Typer would show Python's types, such as `--tag <list[str]>`, or `--json <bool>` as if it took a value."""
    for parameter in command.get_params(typer.Context(command, help_option_names=_HELP)):
        parameter.metavar = parameter.metavar or ("" if getattr(parameter, "is_flag", False) else "NAME")
    for child in getattr(command, "commands", {}).values():
        _with_plain_help(child)
    return command


def main() -> None:
    # Imports and long listings make millions of objects and little garbage. Looking for it took a third of the time.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Class names must survive a bare locale.
    try:
        _with_plain_help(typer.main.get_command(app))()
    except VisionError as error:
        tell(f"Error: {redact(str(error))}", *map(redact, getattr(error, "__notes__", [])))
        sys.exit(1)
    except MemoryError:
        tell("Error: Out of memory. An image takes up to 4 bytes per pixel while it is decoded.")
        sys.exit(1)
    except OSError as error:  # A path of the user's that cannot be read or written.
        tell(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
        sys.exit(1)


def console() -> None:
    """The installed command: `main`, without the second that Python takes to dismantle torch as it exits."""
    codes: list[int] = []

    @atexit.register  # First, so that it runs after the exit handlers of everything that is imported later.
    def leave() -> None:
        if codes:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(codes[0])

    try:
        main()
    except SystemExit as ending:
        if isinstance(ending.code, int):
            codes.append(ending.code)
        raise
