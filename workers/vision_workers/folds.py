"""Cross-validation: the parent starts a child per fold, waits, and then refits on all their images."""

import statistics
from functools import partial

import numpy as np
import torch
from safetensors.torch import load, save

from vision_cli.data.split import TRAIN
from vision_cli.engine.events import Checkpoint, Outcome
from vision_cli.engine.plan import Plan
from vision_cli.engine.train import Family, frozen_features
from vision_cli.errors import VisionError
from vision_cli.jobs import families
from vision_cli.jobs.cleanup import FEATURES, LOGITS
from vision_cli.jobs.history import samples_of
from vision_cli.store.database import patiently
from vision_cli.store.records import Status
from vision_cli.tasks.answers import ANSWER, Outputs, answers_of
from vision_workers.attempt import Attempt

_ANSWERS = "answers"


def start(attempt: Attempt, plan: Plan) -> None:
    request, count = plan.config.given(), plan.config.folds or 0
    if plan.config.freeze:
        features = frozen_features(plan, attempt.device, attempt.recorder)
        attempt.recorder.checkpoint(Checkpoint(0, 0, {FEATURES: save({FEATURES: features})}))
        request |= plan.info.preprocessing.model_dump(include={"mean", "std"})  # Which the features assume.
    new = [families.Child(f"fold {fold}", request | {"fold": fold}) for fold in range(1, count + 1)]
    attempt.recorder.write(lambda connection: families.wait(connection, attempt.run, new, 0, count))
    attempt.wake(count - 1)


def still_waiting(attempt: Attempt) -> bool:
    """Go back to waiting if folds are still under way. A fold with no result fails the whole."""
    children = attempt.children()
    for child in children:
        if child.finished and child.status != Status.SUCCEEDED:
            raise VisionError(f"Its {child.name} (run {child.id}) {child.ending}")
    ended = sum(child.finished for child in children)
    if ended < len(children):
        attempt.recorder.write(lambda connection: families.wait(connection, attempt.run, [], ended, len(children)))
    return ended < len(children)


def _features(attempt: Attempt, parent: int, ids: list[str]) -> tuple[list[str], torch.Tensor] | None:
    data = attempt.artifact(parent, FEATURES)
    return None if data is None else (ids, load(data)[FEATURES])


def join(attempt: Attempt, plan: Plan) -> Family:
    return Family(features=_features(attempt, attempt.run.parent_id, plan.dataset.catalog.ids.tolist()))


def hand_back(attempt: Attempt, outcome: Outcome) -> None:
    assert outcome.validation is not None
    answers, logits = outcome.validation.answers, outcome.validation.logits
    tensors = {LOGITS: torch.from_numpy(logits), _ANSWERS: torch.from_numpy(answers.view(np.uint8))}
    attempt.recorder.checkpoint(Checkpoint(0, 0, {LOGITS: save(tensors)}))


def gather(attempt: Attempt, plan: Plan) -> tuple[Family, dict[str, float]]:
    """Pool the folds' held-out outputs. Also returns the mean and the spread of their accuracies."""
    ids, outputs, accuracies = [], [], []
    for child in attempt.children():
        if child.provenance["model_source"] != attempt.row(attempt.run.id).provenance["model_source"]:
            raise VisionError(f"Its {child.name} was trained with other code of '{child.plugin}'. Submit it again.")
        data = attempt.artifact(child.id, LOGITS)
        if data is None:
            raise VisionError(f"The files of its {child.name} (run {child.id}) were pruned. Submit it again.")
        held_out = [row.id for row in patiently(partial(samples_of, attempt.store, child.id)) if row.split == "val"]
        saved = {name: tensor.numpy() for name, tensor in load(data).items()}
        if _ANSWERS in saved:
            answers = saved[_ANSWERS].view(ANSWER)
        else:  # Early folds handed back all their logits, and nothing else.
            answers = answers_of(saved[LOGITS], plan.dataset.targets[plan.dataset.catalog.rows_of(held_out)])
        ids += held_out
        outputs.append(Outputs(answers, saved[LOGITS]))
        accuracies.append(child.metrics["val_accuracy"] or 0.0)
    attempt.recorder.note(f"The folds' accuracies: {', '.join(f'{value:.1%}' for value in accuracies)}.")
    pooled = plan.dataset.catalog.ids[plan.dataset.rows(TRAIN)].tolist()
    spread = {"cv_accuracy_mean": statistics.fmean(accuracies), "cv_accuracy_std": statistics.stdev(accuracies)}
    return Family(features=_features(attempt, attempt.run.id, pooled), out_of_fold=(ids, outputs)), spread
