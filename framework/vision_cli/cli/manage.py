"""`vision-cli runs`: the commands that change runs."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer

from vision_cli.cli.output import AsJson, client, command, print_json, say, size
from vision_cli.cli.runs import RunArgument, RunArguments
from vision_cli.cli.submit import Detach, queued
from vision_cli.errors import VisionError, plural, some

app = typer.Typer()


@app.command()
def cancel(run: RunArgument, as_json: AsJson = False) -> None:
    """Stop a queued or running run. Its checkpoints are kept."""
    ended = client().cancel(run)
    if as_json:
        print_json(ended.as_dict())
    elif ended.status == "cancelled" and ended.parent_id:
        say(f"Run {ended.id}, which is part of run {ended.parent_id}, is cancelled.")
    elif ended.status == "cancelled":
        say(f"Run {ended.id} is cancelled. To continue it: {command('runs', 'resume', ended.id)}")
    else:
        say(f"Run {ended.id} ended first: its status is {ended.status}.")


@app.command()
def resume(run: RunArgument, detach: Detach = False, as_json: AsJson = False) -> None:
    """Continue a cancelled or failed run from its last checkpoint."""
    vision = client()
    queued(vision, vision.resume(run), detach, as_json)


@app.command()
def alias(
    run: RunArgument,
    name: Annotated[str, typer.Argument(help="A name to use wherever a MODEL or RUN is asked for.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take the name away.")] = False,
    as_json: AsJson = False,
) -> None:
    """Name a run's model, which also protects it from delete and prune."""
    named = client().alias(run, name, remove=remove)
    print_json(named.as_dict()) if as_json else say(
        f"'{name}' {'no longer' if remove else 'now'} means run {named.id}."
    )


@app.command()
def delete(
    runs: RunArguments,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete runs for good, with their metrics and files."""
    vision = client()
    chosen = [vision.run(run).id for run in runs]  # Fixed now, so that 'latest' cannot move while we ask.
    doomed = vision.delete(*chosen, dry_run=True)
    if not yes:
        print(
            f"Delete {plural(len(doomed), 'run')} ({some(doomed, 10)}) and all files? [y/N] ",
            end="",
            file=sys.stderr,
            flush=True,
        )
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise VisionError("Nothing was deleted. To delete without being asked, add --yes.")
    deleted = vision.delete(*chosen)
    print_json(deleted) if as_json else say(f"Deleted {plural(len(deleted), 'run')}.")


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Runs that ended longer ago than this, as 30d.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old runs' checkpoints, their trained models included. Metrics, logs and aliased models stay."""
    freed = client().prune(older_than, dry_run=dry_run)
    if as_json:
        print_json([asdict(item) for item in freed])
    else:
        which = f" ({some([item.run for item in freed], 10)})" if freed else ""
        total = size(sum(item.bytes for item in freed))
        say(f"{'Would free' if dry_run else 'Freed'} {total} from {plural(len(freed), 'run')}{which}.")
