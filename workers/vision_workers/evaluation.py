"""An evaluation's attempt."""

import time

from vision_cli.data import manifest
from vision_cli.data.cache import Cache
from vision_cli.engine.evaluate import evaluate, select_images
from vision_cli.engine.events import Outcome
from vision_cli.inference.weights import load_network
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
    trained_by = model.run
    pinned = manifest.loads(attempt.store.artifacts.read(attempt.row(trained_by.id).manifest)) if trained_by else []
    source = spec if spec.data or spec.dataset or trained_by is None else data_spec_of(trained_by.config)
    dataset, pixels = select_images(spec, model.path, pinned, source, Cache(attempt.settings), recorder.progress)
    if describe:
        config = spec.given() | ({"data": source.data} if source.data else {})
        config |= {"dataset": dataset.catalog.plugin.name, "dataset_options": dataset.catalog.options}
        recorder.describe(dataset, config, manifest.dumps(dataset), provenance=attempt.provenance())
    network = load_network(model.path, attempt.device, versions=model.versions)
    return evaluate(network, dataset, pixels, recorder.progress)
