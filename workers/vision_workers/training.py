"""A training run's attempt: pin it or check it, then train."""

import time

from vision_cli.data import manifest
from vision_cli.data.cache import Cache
from vision_cli.engine.plan import Past, Plan, make_plan, read_start
from vision_cli.engine.train import Family, train
from vision_cli.errors import VisionError, plural
from vision_cli.inference.devices import describe_device
from vision_cli.inference.model_file import is_model_file, read_info
from vision_cli.jobs.history import history_for, pin_of, seen_by
from vision_cli.jobs.references import stored_model
from vision_cli.registry import discovery
from vision_cli.spec import TrainSpec, validate
from vision_cli.store.database import patiently, upsert
from vision_cli.store.queries import Filter
from vision_cli.store.tables import sources
from vision_workers import folds
from vision_workers.attempt import Attempt

_PACKAGE = "vision-cli-framework"


def run_training(attempt: Attempt) -> None:
    run, recorder = attempt.run, attempt.recorder
    request = validate(TrainSpec, run.config or run.request)
    refit = request.folds is not None and request.fold is None
    if refit and folds.still_waiting(attempt):
        return None
    cache = Cache(attempt.settings)
    plan = patiently(lambda: make_plan(request, _past(attempt, request, cache), cache, recorder.progress))
    recorder.config = plan.config.given()
    if run.config is None:
        _pin(attempt, plan)
    else:
        _refuse_an_edited_plugin(attempt, plan)

    family, extra = Family(scores_test=run.parent_id is None), dict[str, float]()
    if refit and not attempt.children():
        return folds.start(attempt, plan)
    if refit:
        family, extra = folds.gather(attempt, plan)
    elif request.fold and run.parent_id is not None:
        family = folds.join(attempt, plan)

    length = "its head alone" if plan.config.freeze else plural(plan.config.epochs, "epoch")
    where = f"{run.gpus} × " * (run.gpus > 1) + describe_device(attempt.device)
    doing = "Refitting" if refit else "Training"
    recorder.note(f"{doing} {plan.config.plugin} at {plan.config.img_size} px, {length}, on {where}.")
    resume = recorder.resume_state() if run.attempt > 1 else None
    loaded = time.monotonic()
    team = attempt.ranks.assemble(plan, family, resume, attempt.device, recorder.fail)
    every = attempt.settings.checkpoint_seconds
    outcome = train(plan, attempt.device, recorder, team=team, family=family, resume=resume, checkpoint_seconds=every)
    if request.fold:
        folds.hand_back(attempt, outcome)
    timings = {"data": loaded - attempt.started, "training": time.monotonic() - loaded}
    return recorder.succeed(outcome, {"timings": timings | {"steps_per_second": outcome.steps_per_second}}, extra)


def _past(attempt: Attempt, request: TrainSpec, cache: Cache) -> Past:
    store, run, start = attempt.store, attempt.run, None
    if request.init:
        model = stored_model(store, request.init)
        start = read_start(model.path, seen_by(store, model))
    if run.config is not None:
        last = store.checkpoint(run.id, "last")
        saved = store.artifacts.local(last.path) if last and store.artifacts.exists(last.path) else None
        value_range = read_info(saved).preprocessing.value_range if saved and is_model_file(saved) else None
        return Past(start, pin=pin_of(store, run.id), resolved=True, value_range=value_range)
    if run.parent_id is not None and request.fold:
        return Past(start, pin=pin_of(store, run.parent_id), resolved=True)
    # All the trials of a sweep take the split of the first.
    trials = store.runs(Filter(parent=run.parent_id), reverse=True) if run.parent_id is not None else []
    if first := next((trial for trial in trials if trial.data and trial.id != run.id), None):
        return Past(start, pin=pin_of(store, first.id))

    return Past(start, history_for(store, cache, request.split_from))


def _pin(attempt: Attempt, plan: Plan) -> None:
    code = {"model": discovery.source_of(plan.plugin), "dataset": discovery.source_of(plan.dataset.catalog.plugin)}
    texts = {source["sha256"]: source["source"] for source in code.values()}
    attempt.recorder.write(lambda c: upsert(c, sources, [{"sha256": k, "text": texts[k]} for k in sorted(texts)]))
    provenance = attempt.provenance() | {f"{kind}_source": source["sha256"] for kind, source in code.items()}
    attempt.recorder.describe(plan.dataset, plan.config.given(), manifest.dumps(plan.dataset), provenance=provenance)


def _refuse_an_edited_plugin(attempt: Attempt, plan: Plan) -> None:
    run, cure = attempt.run, "Put that back and resume, or submit a new run."
    # A release may rewrite a built-in plugin's file, but never what its stored models compute.
    upgraded = attempt.provenance()["versions"][_PACKAGE] != run.provenance["versions"][_PACKAGE]
    ours = plan.plugin.function.__module__.startswith("vision_plugins.")
    if discovery.source_of(plan.plugin)["sha256"] != run.provenance["model_source"] and not (ours and upgraded):
        raise VisionError(
            f"The plugin '{plan.plugin.name}' has been edited since this run began. "
            f"`vision-cli runs show {run.id} --source` prints what it was. {cure}"
        )
