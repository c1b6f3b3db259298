"""Cross-validation: the parent starts a child per fold, waits, and then refits on all their images."""

import statistics

import torch
from safetensors.torch import load, save

from vision_cli.data import manifest
from vision_cli.data.split import TRAIN
from vision_cli.engine.events import Checkpoint, Outcome
from vision_cli.engine.plan import Plan
from vision_cli.engine.train import Family, frozen_features
from vision_cli.errors import VisionError
from vision_cli.jobs import families
from vision_cli.jobs.cleanup import FEATURES, LOGITS
from vision_cli.store.records import Status
from vision_workers.attempt import Attempt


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


def _same_images(attempt: Attempt, parent: int, fold: list[manifest.Pinned]) -> list[str]:
    """The ids that the parent pooled, once it is clear that a fold has those very images."""
    pooled = [
        row
        for row in manifest.loads(attempt.store.artifacts.read(attempt.row(parent).manifest))
        if row.split == "train"
    ]
    if changes := manifest.changes(pooled, [row._replace(split="train") for row in fold]):
        raise VisionError(f"The data has changed since the cross-validation began ({changes}). Submit it again.")
    return [row.id for row in pooled]


def _features(attempt: Attempt, parent: int, ids: list[str]) -> tuple[list[str], torch.Tensor] | None:
    data = attempt.artifact(parent, FEATURES)
    return None if data is None else (ids, load(data)[FEATURES])


def join(attempt: Attempt, plan: Plan) -> Family:
    parent = attempt.run.parent_id
    return Family(features=_features(attempt, parent, _same_images(attempt, parent, manifest.rows_of(plan.dataset))))


def hand_back(attempt: Attempt, outcome: Outcome) -> None:
    attempt.recorder.checkpoint(Checkpoint(0, 0, {LOGITS: save({LOGITS: torch.from_numpy(outcome.logits["val"])})}))


def gather(attempt: Attempt, plan: Plan) -> tuple[Family, dict[str, float]]:
    """Pool the folds' held-out outputs. Also returns the mean and the spread of their accuracies."""
    ids, logits, accuracies = [], [], []
    for child in attempt.children():
        if child.provenance["model_source"] != attempt.row(attempt.run.id).provenance["model_source"]:
            raise VisionError(f"Its {child.name} was trained with other code of '{child.plugin}'. Submit it again.")
        data = attempt.artifact(child.id, LOGITS)
        if data is None:
            raise VisionError(f"The files of its {child.name} (run {child.id}) were pruned. Submit it again.")
        pinned = manifest.loads(attempt.store.artifacts.read(attempt.row(child.id).manifest))
        ids += [row.id for row in pinned if row.split == "val"]
        logits.append(load(data)[LOGITS])
        accuracies.append(child.metrics["val_accuracy"] or 0.0)
    attempt.recorder.note(f"The folds' accuracies: {', '.join(f'{value:.1%}' for value in accuracies)}.")
    pooled = plan.dataset.catalog.ids[plan.dataset.rows(TRAIN)].tolist()
    spread = {"cv_accuracy_mean": statistics.fmean(accuracies), "cv_accuracy_std": statistics.stdev(accuracies)}
    return Family(features=_features(attempt, attempt.run.id, pooled), out_of_fold=(ids, torch.cat(logits))), spread
