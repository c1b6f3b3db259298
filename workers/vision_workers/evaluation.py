"""An evaluation's attempt."""

import time

from vision_cli.data import manifest
from vision_cli.data.cache import Cache
from vision_cli.engine.evaluate import evaluate, select_images
from vision_cli.engine.events import Outcome
from vision_cli.inference.model_file import read_info
from vision_cli.inference.weights import load_network
from vision_cli.jobs.history import samples_of, seen_by
from vision_cli.jobs.references import stored_model
from vision_cli.spec import EvalSpec, data_spec_of, validate
from vision_cli.store.database import patiently
from vision_workers.attempt import Attempt


def run_evaluation(attempt: Attempt) -> None:
    outcome = score_model(attempt, validate(EvalSpec, attempt.run.request), describe=True)
    attempt.recorder.succeed(outcome, {"timings": {"scoring": time.monotonic() - attempt.started}})


def score_model(attempt: Attempt, spec: EvalSpec, *, describe: bool) -> Outcome:
    recorder = attempt.recorder
    model = patiently(lambda: stored_model(attempt.store, spec.model))
    run, store = model.run, attempt.store
    seen = patiently(lambda: seen_by(store, model))
    pinned = patiently(lambda: samples_of(store, run.id)) if run else []
    source = spec if spec.data or spec.dataset or run is None else data_spec_of(run.config)
    cache, group_by = Cache(attempt.settings), run.config.get("group_by") if run else None
    dataset, pixels = select_images(
        spec, read_info(model.path), seen, pinned, source, cache, recorder.progress, group_by
    )
    if describe:
        config = spec.given() | ({"data": source.data} if source.data else {})
        config |= {"dataset": dataset.catalog.plugin.name, "dataset_options": dataset.catalog.options}
        recorder.describe(dataset, config, manifest.dumps(dataset), provenance=attempt.provenance())
    network = load_network(model.path, attempt.device, versions=model.versions)
    return evaluate(network, dataset, pixels, recorder.progress)
