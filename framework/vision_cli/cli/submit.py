"""`vision-cli submit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vision_cli.cli.flags import apply_set, with_flags
from vision_cli.cli.output import AsJson, client, command, one_of, print_json, progress_line, say, tell
from vision_cli.cli.summary import follow
from vision_cli.spec import EvalSpec, Placement, SweepOptions, TrainSpec

if TYPE_CHECKING:
    from vision_cli.client import Client
    from vision_cli.store.records import Run

app = typer.Typer(help="Train a model, evaluate one, or search for the best options.", no_args_is_help=True)

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A run's id, an alias, a model file or 'latest'.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return at once, without following the run.")]
Foreground = Annotated[
    bool, typer.Option("--foreground", help="Run in this terminal: breakpoint() works and Ctrl-C cancels.")
]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of options. Flags beat it.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set any config key.")]


def queued(vision: Client, run: Run, detach: bool, as_json: bool, foreground: bool = False) -> None:
    if not detach:
        tell(f"Run {run.id} is queued.")
        follow(vision, run.id, as_json, foreground=foreground)
    elif as_json:
        print_json(run.as_dict())
    else:
        say(f"Run {run.id} is queued. To follow it: {command('runs', 'watch', run.id)}")


def print_config(config: dict[str, Any], as_json: bool) -> None:
    import tomli_w

    if as_json:
        print_json(config)
    else:
        # With --init, an empty list of exclusions overrides the model's own.
        stated = {k: v for k, v in config.items() if v not in ({}, []) or (k == "exclude_class" and "init" in config)}
        say(*tomli_w.dumps(stated).rstrip().split("\n"))


@app.command()
@with_flags(TrainSpec, Placement)
def train(
    config: Config = None,
    assignments: Set = None,
    detach: Detach = False,
    foreground: Foreground = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the resolved config, and stop.")] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Train a model. Whatever you leave out is chosen to suit the model and the data."""
    one_of(detach=detach, foreground=foreground, dry_run=dry_run)
    vision, options = client(), apply_set(options, assignments)
    if dry_run:
        with progress_line() as progress:
            resolved, about_data = vision.dry_run(config, progress=progress, **options)
        tell(*about_data)
        print_config(resolved, as_json)
    else:
        queued(vision, vision.submit_train(config, foreground=foreground, **options), detach, as_json, foreground)


@app.command()
@with_flags(SweepOptions, TrainSpec, Placement, without=["folds"])
def sweep(
    config: Config = None,
    assignments: Set = None,
    detach: Detach = False,
    foreground: Foreground = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Search for the best options. Validation picks the winner, and only the winner sees the test set."""
    one_of(detach=detach, foreground=foreground)
    vision, options = client(), apply_set(options, assignments)
    queued(vision, vision.submit_sweep(config, foreground=foreground, **options), detach, as_json, foreground)


@app.command("eval")
@with_flags(EvalSpec, Placement, without=["gpus"])
def evaluate(
    model: ModelArgument,
    detach: Detach = False,
    foreground: Foreground = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score a model on its run's own held-out images, or on other data."""
    one_of(detach=detach, foreground=foreground)
    vision = client()
    queued(vision, vision.submit_eval(model, foreground=foreground, **options), detach, as_json, foreground)
