"""A sweep's step: from its trials' rows, start more of them, wait, or crown the winner."""

import time
from typing import Any

from sqlalchemy import Connection, insert, literal, select, true

from vision_cli.errors import VisionError, plural
from vision_cli.jobs import families, leases
from vision_cli.jobs.search import Tried, next_point, request_for
from vision_cli.jobs.workers import live_workers
from vision_cli.reports.formats import shown_metric
from vision_cli.reports.leaderboard import Leaderboard, leaderboard
from vision_cli.spec import EvalSpec, divide_sweep
from vision_cli.store import tables
from vision_cli.store.database import patiently
from vision_cli.store.records import Run, Status
from vision_workers.attempt import Attempt
from vision_workers.evaluation import score_model

_HOPELESS_FAILURES = 5


def run_sweep_step(attempt: Attempt) -> None:
    run, trials = attempt.run, attempt.children()
    options, base = divide_sweep(run.request)
    board = leaderboard(patiently(lambda: attempt.store.run(run.id)), trials)
    state: dict[str, Any] = {"points": [], "reported": []} | (run.results or {})
    unreported = {trial.id for trial in trials if trial.finished} - set(state["reported"])
    news = [entry for entry in board.entries if entry.run in unreported]
    sign = -1 if board.metric.endswith("loss") else 1
    scores = {entry.run: entry.score and sign * entry.score for entry in board.entries}
    tried = [Tried(point, scores[trial.id]) for point, trial in zip(state["points"], trials, strict=True)]

    active = sum(not trial.finished for trial in trials)
    live = patiently(lambda: live_workers(attempt.store.database, attempt.settings))
    at_once = options.parallel or max(1, sum(run.queue in worker.slot.queues for worker in live))
    # One error in every trial, such as unreadable data, is not worth repeating to the end.
    errors = [trial.error for trial in trials if trial.finished]
    hopeless = len(errors) >= _HOPELESS_FAILURES and len(set(errors)) == 1 and errors[0]
    wanted = 0 if hopeless or (trials and families.out_of_time(run, options)) else options.trials or 0
    new: list[families.Child] = []
    while active + len(new) < at_once and len(tried) < wanted and (point := next_point(options, base, tried)):
        tried.append(Tried(point, None))
        new.append(families.Child(f"trial {len(tried)}", request_for(base, point)))

    def step(connection: Connection) -> None:
        if not trials:
            leases.log(connection, run.id, f"Searching {plural(wanted, 'trial')} by {options.method}.")
        for entry in sorted(news, key=lambda entry: entry.run):
            settings = " ".join(f"{key}={value}" for key, value in entry.settings.items() if value is not None)
            result = entry.error or f"{board.metric} {shown_metric(board.metric, entry.score)}"
            leases.log(
                connection,
                run.id,
                f"{str(entry.name).capitalize()} (run {entry.run}) {entry.status}, {settings}: {result}",
            )
        if active or new:
            kept = {"points": [trial.point for trial in tried], "reported": state["reported"] + [e.run for e in news]}
            families.wait(connection, run, new, len(trials) - active, options.trials or 0, kept)

    attempt.recorder.write(step)
    if active or new:
        attempt.wake(len(new) - 1)
    else:
        _crown(attempt, board, trials)


def _crown(attempt: Attempt, board: Leaderboard, trials: list[Run]) -> None:
    """The winner's model and validation results become the sweep's, and it alone is scored on test."""
    finished = [trial for trial in trials if trial.status == Status.SUCCEEDED]
    if not finished:
        cause = next((f" Run {trial.id} said: {trial.error}" for trial in trials if trial.error), "")
        raise VisionError(f"No trial succeeded.{cause}")
    if len({trial.data["fingerprint"] for trial in finished}) > 1:
        raise VisionError("The data changed during the sweep, so its trials do not compare. Submit it again.")
    winner, row = patiently(lambda: attempt.store.run(board.entries[0].run)), attempt.row(board.entries[0].run)
    started, outcome = time.monotonic(), None
    if winner.counts and winner.counts["test"]:
        outcome = score_model(attempt, EvalSpec(model=str(winner.id), on="test"), describe=False)

    def adopt(connection: Connection) -> None:
        for table, condition in (
            (tables.checkpoints, tables.checkpoints.c.kind == "best"),
            (tables.predictions, true()),
            (tables.skipped, true()),
        ):
            columns: list[Any] = [literal(attempt.run.id) if column.name == "run_id" else column for column in table.c]
            connection.execute(
                insert(table).from_select(
                    table.c.keys(), select(*columns).where(table.c.run_id == winner.id, condition)
                )
            )

    metrics = {name: value for name, value in winner.metrics.items() if value is not None}
    results = winner.results | {"winner": winner.id, "timings": {"scoring": time.monotonic() - started}}
    values = {"data": row.data, "provenance": row.provenance, "dataset": row.dataset, "best_epoch": row.best_epoch}
    attempt.recorder.succeed(outcome, results, metrics, adopt, **values)
