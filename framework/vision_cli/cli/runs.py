"""`vision-cli runs`: looking at runs."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from vision_cli.cli.output import (
    AsCsv,
    AsJson,
    client,
    one_of,
    print_csv,
    print_json,
    print_json_list,
    print_table,
    progress_line,
    say,
    tell,
)
from vision_cli.cli.submit import print_config
from vision_cli.cli.summary import describe, follow
from vision_cli.errors import VisionError, plural
from vision_cli.reports.formats import data_name, duration, percent, shown_metric

if TYPE_CHECKING:
    from vision_cli.reports.compare import Paired
    from vision_cli.store.records import Run

app = typer.Typer(help="Look at runs, compare them and manage them.", no_args_is_help=True)

RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, an alias, or 'latest' for your newest training run.")
]
RunArguments = Annotated[list[str], typer.Argument(metavar="RUN", help="Runs' ids or aliases.")]
_PAGE, _CHANGES = 50, 5


@app.command("list")
def list_runs(
    status: Annotated[list[str] | None, typer.Option(help="Only runs with this status. Repeatable.")] = None,
    plugin: Annotated[str | None, typer.Option(help="Only runs of this model plugin.")] = None,
    dataset: Annotated[str | None, typer.Option(help="Only runs on this dataset plugin or path.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Only runs with this tag. Repeatable.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's runs.")] = None,
    since: Annotated[str | None, typer.Option(metavar="AGE", help="Only runs newer than this, as 12h or 7d.")] = None,
    older_than: Annotated[str | None, typer.Option(metavar="AGE", help="Only runs older than this.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="RUN", help="List this run's folds or trials.")] = None,
    children: Annotated[bool, typer.Option("--children", help="List folds and trials among the rest.")] = False,
    sort: Annotated[str | None, typer.Option(metavar="METRIC", help="Best first by a metric, as val_accuracy.")] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Oldest or worst first.")] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help=f"At most this many; 0 for all. A table shows {_PAGE}, JSON and CSV all."
        ),
    ] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List runs, newest first."""
    one_of(json=as_json, csv=as_csv)
    paged = limit is None and not as_json and not as_csv
    found = client().each_run(
        status=status or (),
        plugin=plugin,
        dataset=dataset,
        tag=tag or (),
        user=user,
        since=since,
        older_than=older_than,
        parent=parent,
        children=children,
        sort=sort,
        reverse=reverse,
        limit=_PAGE + 1 if paged else limit or None,
    )
    if as_json:
        print_json_list(run.as_dict() for run in found)
        return
    runs = list(found)
    if as_csv:
        _csv(runs)
    elif not runs:
        filtered = any((status, plugin, dataset, tag, user, since, older_than, parent))
        tell("No run matches." if filtered else "No runs yet. Try `vision-cli submit train --plugin resnet_small`.")
    else:
        _table(runs[:_PAGE] if paged else runs, sort)
        if paged and len(runs) > _PAGE:
            tell(f"These are the first {_PAGE}. --limit 0 lists all.")


def _table(runs: list[Run], sort: str | None) -> None:
    metrics = list(dict.fromkeys(["val_accuracy", "test_accuracy", *([sort] if sort and sort != "id" else [])]))

    def row(run: Run) -> list[Any]:
        epochs = f"{run.epoch}/{run.config['epochs']}" if run.epoch and "epochs" in run.config else None
        note = [
            run.name,
            *(f"@{alias}" for alias in run.aliases),
            plural(len(run.children), "trial" if run.kind == "sweep" else "fold") if run.children else None,
            run.waiting_for and f"waiting: {run.waiting_for}",
        ]
        scores = [shown_metric(name, run.score(name)) for name in metrics]
        ago = duration((datetime.now(UTC) - run.created_at).total_seconds())
        return [
            run.id,
            run.kind,
            run.state,
            run.plugin,
            data_name(run),
            epochs,
            *scores,
            duration(run.seconds),
            ago,
            " ".join(filter(None, note)),
        ]

    titles = [name.removesuffix("_accuracy").capitalize() if i < 2 else name for i, name in enumerate(metrics)]
    print_table(["Run", "Kind", "Status", "Plugin", "Data", "Epoch", *titles, "Took", "Age", "Notes"], map(row, runs))


def _csv(runs: list[Run]) -> None:
    from vision_cli.reports.compare import settings_of

    plain = [
        "id",
        "kind",
        "status",
        "name",
        "user",
        "plugin",
        "dataset",
        "created_at",
        "seconds",
        "epoch",
        "checkpoint",
        "error",
    ]
    rows = [
        {name: values[name] for name in plain}
        | {"tags": " ".join(run.tags)}
        | run.metrics
        | {f"config.{key}": value for key, value in settings_of(run).items()}
        for run, values in ((run, run.as_dict()) for run in runs)
    ]
    header = [
        *plain,
        "tags",
        *sorted({key for row in rows for key in row} - {*plain, "tags"}, key=lambda k: ("." in k, k)),
    ]
    print_csv(header, ([row.get(name) for name in header] for row in rows))


@app.command()
def show(
    run: RunArgument,
    config: Annotated[bool, typer.Option("--config", help="Print a config file that repeats the run.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Print the model plugin's source as it was.")] = False,
    skipped: Annotated[bool, typer.Option("--skipped", help="List every file that was left out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a run: its data, curves, scores and checkpoint."""
    one_of(config=config, source=source, skipped=skipped)
    vision = client()
    found = vision.run(run)
    if config and found.kind == "eval":
        raise VisionError(f"Run {found.id} is an evaluation, which takes no config file. --json has its settings.")
    if config:
        print_config(found.config, as_json)
    elif source:
        print_json(vision.source(run)) if as_json else say(*vision.source(run).removesuffix("\n").split("\n"))
    elif skipped:
        rows = vision.skipped(run)
        print_json(rows) if as_json else print_table(["Path", "Reason"], [list(row.values()) for row in rows])
    elif as_json:
        board = {"leaderboard": asdict(vision.leaderboard(found.id))} if found.children else {}
        curves = {"history": vision.history(found.id), "step_losses": vision.step_losses(found.id)}
        print_json(found.as_dict() | curves | board)
    else:
        describe(vision, found)


@app.command()
def logs(
    run: RunArgument,
    follow_log: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print a run's log, with whatever its plugins printed."""
    vision = client()
    texts = (text for _, new in vision.follow(run) for text in new) if follow_log else [vision.logs(run)]
    lines = (line for text in texts for line in text.splitlines())
    if as_json:
        print_json_list(lines)
    else:
        for line in lines:
            say(line)


@app.command()
def watch(run: RunArgument, as_json: AsJson = False) -> None:
    """Follow a run until it ends. Exits 0 only if it succeeded."""
    vision = client()
    follow(vision, vision.run(run).id, as_json)


@app.command()
def predictions(
    run: RunArgument,
    on: Annotated[
        Literal["train", "val", "cv", "test"] | None, typer.Option(help="Only this split: train, val, cv or test.")
    ] = None,
    wrong: Annotated[bool, typer.Option("--wrong", help="Only the mistakes.")] = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List what a run's best checkpoint said about each held-out image."""
    one_of(json=as_json, csv=as_csv)
    rows = client().predictions(run, on, wrong=wrong)
    names = ["split", "sample", "label", "predicted", "confidence"]
    if as_json:
        print_json_list(rows)
    elif as_csv:
        print_csv(names, ([row[name] for name in names] for row in rows))
    else:
        lines = ([*(row[name] for name in names[:-1]), percent(row["confidence"])] for row in rows)
        print_table([name.capitalize() for name in names], lines)


@app.command()
def compare(
    runs: RunArguments,
    mean_over: Annotated[
        str | None, typer.Option(metavar="KEY", help="Merge runs that differ only in this setting, such as seed.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the settings that differ between runs, beside their scores. Two runs are scored on the same images."""
    with progress_line() as progress:
        comparison = client().compare(runs, mean_over, progress=progress)
    if as_json:
        return print_json(asdict(comparison))
    groups = comparison.groups
    rows: list[list[Any]] = [[key, *(group.settings[key] for group in groups)] for key in groups[0].settings]
    for name in groups[0].metrics:
        spreads = [group.deviations.get(name) for group in groups]
        cells = [
            shown_metric(name, group.metrics[name]) + ("" if spread is None else f" ± {shown_metric(name, spread)}")
            for group, spread in zip(groups, spreads, strict=True)
        ]
        rows.append([name, *cells])
    print_table(["Run", *(",".join(map(str, group.runs)) for group in groups)], rows)
    for warning in comparison.warnings:
        say(f"Note: {warning}")
    if comparison.paired:
        _print_paired(comparison.paired)
    return None


def _print_paired(paired: Paired) -> None:
    (a, b), scores = paired.runs, list(map(percent, paired.accuracies))
    say("", f"On the images held out from both, run {a} scores {scores[0]} and run {b} {scores[1]}.", paired.verdict)
    for note in paired.notes:
        say(f"Note: {note}")
    changes = paired.changes
    if rows := [[kind, c.path, c.label, c.a, c.b] for kind, items in changes.items() for c in items[:_CHANGES]]:
        say()
        print_table([f"In run {b}", "Image", "Label", f"Run {a}", f"Run {b}"], rows)
        totals = ", ".join(f"{len(items):,} {kind}" for kind, items in changes.items() if items)
        say(f"In all: {totals}.{' --json lists them.' if len(rows) < len(paired.changed) else ''}")


@app.command()
def plot(
    runs: RunArguments,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .png or .svg file.")] = Path(
        "curves.png"
    ),
    as_json: AsJson = False,
) -> None:
    """Draw the training and validation curves of one or more runs."""
    path = client().plot(runs, output)
    print_json({"path": str(path)}) if as_json else say(path)


@app.command()
def report(
    run: RunArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, run-ID.html.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page with a run's curves, mistakes, likely wrong labels and calibration."""
    vision = client()
    run_id = vision.run(run).id
    path = output or Path(f"run-{run_id}.html")
    path.write_bytes(vision.report(run_id))
    print_json({"path": str(path)}) if as_json else say(path)
