"""One run in the terminal: following it, and describing it."""

import os
import signal
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer

from vision_cli.cli.output import command, print_json, print_table, progress_line, say, tell
from vision_cli.errors import plural, some
from vision_cli.reports.formats import caveats, duration, percent, shown_metric

if TYPE_CHECKING:
    from vision_cli.client import Client
    from vision_cli.store.records import Run

_MOST_CLASS_ROWS, _MOST_MATRIX_COLUMNS = 30, 15
_BRIEF_WAIT_SECONDS = 3  # A worker needs a moment to start or to claim, which is not worth a message.
_SPARKS = "▁▂▃▄▅▆▇█"


def follow(client: Client, run_id: int, as_json: bool, *, foreground: bool = False) -> None:
    """Show the log and the progress until the run ends, then its result. Exits 0 only on success."""
    usual = signal.getsignal(signal.SIGINT)
    if foreground:  # The terminal sends Ctrl-C to the job too, which checkpoints and ends as cancelled.
        signal.signal(signal.SIGINT, lambda *_: None)
    told, reason, since = None, None, 0.0
    try:
        with progress_line(plain=foreground) as progress:
            for run, texts in client.follow(run_id):
                for text in texts:
                    tell(*text.split("\n"))
                if run.waiting_for != reason:
                    reason, since = run.waiting_for, time.monotonic()
                if reason not in (None, told) and time.monotonic() - since > _BRIEF_WAIT_SECONDS:
                    told, cure = reason, f" To start one: {command('worker', '--queue', run.queue)}"
                    tell(f"Waiting: {reason}.{cure if run.unmet == 'queue' else ''}")
                step = run.progress or {"phase": run.state, "done": 0, "total": 0}
                progress("stalled" if run.stalled else step["phase"], step["done"], step["total"])
    except KeyboardInterrupt:
        tell(
            "",
            f"Stopped following. Run {run_id} goes on: `{command('runs', 'watch', run_id)}` follows it again, "
            f"and `{command('runs', 'cancel', run_id)}` stops it.",
        )
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGINT, usual)
    if as_json:
        print_json(run.as_dict())
    if run.status != "succeeded":
        tell(f"Run {run.id} {run.ending}")
        raise typer.Exit(1)
    if not as_json:
        say("", f"Run {run.id} succeeded in {duration(run.seconds)}.")
        _children(client, run)
        _scores(run)
        _classes(run, always=run.kind == "eval")
        _ending(run)


def describe(client: Client, run: Run) -> None:
    where = run.provenance and f"{run.provenance['device']} on {run.provenance['host']}"
    counts = run.counts and ", ".join(f"{count:,} {name}" for name, count in run.counts.items() if count)
    facts = {
        "Status": run.state + (f" ({run.waiting_for})" if run.waiting_for else ""),
        "Name": run.name,
        "Tags": ", ".join(run.tags),
        "Aliases": ", ".join(run.aliases),
        "Plugin": run.plugin,
        "Dataset": " ".join(filter(None, (run.dataset, run.config.get("data")))),
        "Classes": some(run.classes or [], 12),
        "Images": counts,
        "Split": run.data.get("split_from") and f"kept from run {run.data['split_from']}",
        "Grouped by": run.data.get("grouped_by"),
        "Submitted": f"{run.created_at.astimezone():%Y-%m-%d %H:%M} by {run.user}",
        "Ran": where and f"{duration(run.seconds)}, {where}, attempt {run.attempt}",
        "Epoch": run.epoch and f"{run.epoch} of {run.config.get('epochs')}",
    }
    say(f"Run {run.id} ({run.kind})")
    _fields(facts)
    if run.skipped:
        named = some([f"{item['path']} ({item['reason']})" for item in run.skipped], 3)
        _fields({"Left out": f"{named}. All: {command('runs', 'show', run.id, '--skipped')}"})
    _curves(client.history(run.trained_by))
    _children(client, run)
    _scores(run)
    _classes(run, always=True)
    if run.error:
        say("", f"Error: {run.error}")
    _ending(run)


def _children(client: Client, run: Run) -> None:
    if not run.children:
        return
    board = client.leaderboard(run.id)
    rows = [
        [
            e.run,
            e.name,
            e.status,
            e.epochs,
            shown_metric(board.metric, e.score),
            *e.settings.values(),
            (e.error or "")[:80],
        ]
        for e in board.entries
    ]
    say()
    print_table(["Run", "Name", "Status", "Epochs", board.metric, *board.settings, ""], rows[:_MOST_CLASS_ROWS])
    if len(rows) > _MOST_CLASS_ROWS:
        say(f"and {len(rows) - _MOST_CLASS_ROWS:,} more: {command('runs', 'list', '--parent', run.id)}")
    say()
    for setting in board.settings:
        best = ", ".join(f"{value}: {shown_metric(board.metric, score)}" for value, score in board.best_by(setting))
        _fields({f"Best by {setting}": best})
    if "winner" in run.results:
        _fields({"Winner": f"run {run.results['winner']}"})


def _fields(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        if value:
            say(f"  {name:<15} {value}")


def _curves(history: list[dict[str, float]]) -> None:
    if len(history) < 2:
        return
    say("", "By epoch")
    for name in ("train_loss", "val_loss", "train_accuracy", "val_accuracy"):
        if values := [epoch[name] for epoch in history if name in epoch]:
            first, last = shown_metric(name, values[0]), shown_metric(name, values[-1])
            _fields({name.replace("_", " ").capitalize(): f"{_sparkline(values)}  {first} to {last}"})
    say()


def _sparkline(values: Sequence[float], width: int = 40) -> str:
    count = min(len(values), width)
    shown = [values[i * (len(values) - 1) // max(count - 1, 1)] for i in range(count)]
    low, span = min(shown), max(shown) - min(shown) or 1
    return "".join(_SPARKS[round((value - low) / span * (len(_SPARKS) - 1))] for value in shown)


def _scores(run: Run) -> None:
    for split in run.scored_splits:
        accuracy, low, high, balanced, top5 = (
            run.metrics.get(f"{split}_{name}")
            for name in ("accuracy", "accuracy_low", "accuracy_high", "balanced_accuracy", "top5_accuracy")
        )
        images = sum(row["support"] for row in run.results[split]["per_class"])
        text = f"{percent(accuracy)} (95% interval {percent(low)} to {percent(high)}, {plural(images, 'image')})"
        text += f", balanced {percent(balanced)}" + (f", top-5 {percent(top5)}" if top5 is not None else "")
        if split == "cv":
            text += f"; folds {percent(run.metrics['cv_accuracy_mean'])} ± {percent(run.metrics['cv_accuracy_std'])}"
        if run.data.get("overlap_unknown"):
            text += "; overlap unknown"
        _fields({f"{'CV' if split == 'cv' else split.capitalize()} accuracy": text})
        for caveat in caveats(run, split):
            say(f"  {'':<15} {caveat}")
    if run.scored_splits == ["val"] and run.kind != "eval" and run.parent_id is None and not run.config.get("freeze"):
        say("  There is no test set. Validation chose the checkpoint, so its score runs a little high.")


def _classes(run: Run, *, always: bool) -> None:
    """Accuracy hides a neglected class, so after training the table also appears when one is."""
    for split in run.scored_splits[-1:]:
        rows, matrix = run.results[split]["per_class"], run.results[split]["confusion"]
        sizes = [row["support"] for row in rows if row["support"]]
        if not always and max(sizes) < 10 * min(sizes):
            return
        if len(rows) > _MOST_CLASS_ROWS:
            say("", f"The {_MOST_CLASS_ROWS} classes with the lowest recall. --json has all {len(rows):,}.")
            rows = sorted(rows, key=lambda row: (not row["support"], row["recall"]))[:_MOST_CLASS_ROWS]
        say()
        print_table(
            [f"Class ({split})", "Images", "Precision", "Recall", "F1"],
            [
                [
                    r["class"],
                    r["support"],
                    *(percent(r[k] if r["support"] else None) for k in ("precision", "recall", "f1")),
                ]
                for r in rows
            ],
        )
        if always and len(rows) <= _MOST_MATRIX_COLUMNS:
            names = [row["class"] for row in rows]
            say()
            print_table(
                ["True \\ predicted", *names], [[name, *line] for name, line in zip(names, matrix, strict=True)]
            )
        say()


def _ending(run: Run) -> None:
    if run.checkpoint:
        epoch = "" if run.best_epoch is None else f" (epoch {run.best_epoch})" if run.best_epoch else " (solved head)"
        _fields({"Checkpoint": run.checkpoint + epoch})
    for advice in run.results.get("advice", []):
        say(f"  {advice}")
    if run.status != "succeeded":
        return
    data = run.config.get("data")
    if run.kind != "eval" and data and run.dataset in ("folder", "filenames") and os.path.isdir(data):
        following = command("predict", run.id, data)
    else:
        following = command("runs", "report", run.id)
    _fields({"Next": following})
