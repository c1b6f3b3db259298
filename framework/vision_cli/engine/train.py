"""One training run from its plan: build the network, solve its head, loop, then score the best weights."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vision_cli.data.batches import Feeder
from vision_cli.data.split import TEST, TRAIN, VAL
from vision_cli.engine.checkpoints import Saver
from vision_cli.engine.events import Listener, Outcome
from vision_cli.engine.head import features_of, find_head, in_parts, solvable_head, solve_head
from vision_cli.engine.loop import Loop, seed_everything
from vision_cli.engine.plan import Plan
from vision_cli.engine.scoring import Runner, Scored, outcome_of, score_split
from vision_cli.engine.start import load_start
from vision_cli.engine.team import ALONE, Team
from vision_cli.engine.whitening import whiten_stem
from vision_cli.errors import VisionError, plural
from vision_cli.inference.devices import fast_dtype
from vision_cli.inference.network import Network, build_module
from vision_cli.tasks.answers import Outputs, answers_of, sample_step
from vision_cli.tasks.calibration import fit_temperature
from vision_cli.tasks.classification import Loss, count_correct, refuse_probabilities

_FEW_PHOTOS = 5000


@dataclass(frozen=True)
class Family:
    """What a run takes from being a fold, a refit or a trial."""

    scores_test: bool = True
    # The head's input for each sample id, computed once for all the folds of a frozen network.
    features: tuple[list[str], Tensor] | None = None
    # The ids that the folds held out, and each fold's outputs for its own.
    out_of_fold: tuple[list[str], list[Outputs]] | None = None


def _network(plan: Plan, device: torch.device, fresh: bool) -> tuple[Network, str | None, bool]:
    """The network, its head's name, and whether --init supplied that head."""
    seed_everything(plan.config.seed, device=device)
    module = build_module(plan.plugin, plan.info, restoring=not fresh or plan.start is not None)
    network = Network(module, plan.info, device)
    try:
        refuse_probabilities(network.probe())
    except (RuntimeError, AssertionError) as error:
        shape = f"{plan.config.img_size} px with {plural(plan.config.channels, 'channel')}"
        error.add_note(f"The model failed on its first images, of {shape}. It may need another --img-size.")
        raise
    if fresh and plan.config.whiten and not plan.config.finetune:
        whiten_stem(network, plan)
    head = find_head(module, plan.plugin, len(plan.dataset.classes))
    return network, head, bool(plan.start and fresh and load_start(module, plan.start, head, plan.dataset.classes))


def _frozen_head(network: Network, head: str | None) -> nn.Linear:
    if (layer := solvable_head(network, head)) is None:
        raise VisionError("--freeze needs a model that ends in one nn.Linear layer, and this one does not.")
    return layer


def frozen_features(plan: Plan, device: torch.device, listener: Listener) -> Tensor:
    """The head's input for every training image, in fp32 because scores will come from it."""
    (network, head, _), rows = _network(plan, device, fresh=True), plan.dataset.rows(TRAIN)
    runner = Runner(network, Feeder(plan.pixels, device), ALONE, listener.progress, 4 * plan.config.batch_size)
    return features_of(runner, _frozen_head(network, head), rows, torch.float32)


def train(
    plan: Plan,
    device: torch.device,
    listener: Listener,
    *,
    team: Team = ALONE,
    family: Family = Family(),
    resume: bytes | None = None,
    checkpoint_seconds: float = 60,
) -> Outcome:
    config, dataset = plan.config, plan.dataset
    if team.size > 1 and min(config.batch_size, len(dataset.rows(TRAIN))) < 2 * team.size:
        raise VisionError(f"{team.size} GPUs need batches of {2 * team.size} images or more. Use fewer GPUs.")
    listener.progress("building the model", 0, 0)
    network, head, has_head = _network(plan, device, fresh=resume is None)
    dtype = fast_dtype(device) if config.precision == "auto" else torch.float32
    runner = whole = Runner(network, Feeder(plan.pixels, device), team, listener.progress, 4 * config.batch_size)
    if config.freeze:
        layer = _frozen_head(network, head)
        if family.features:
            ids, features = family.features
            by_row = features.new_zeros(len(dataset.targets), features.shape[1])
            runner = replace(
                whole, frozen=(layer, by_row.index_copy_(0, torch.from_numpy(dataset.catalog.rows_of(ids)), features))
            )

    saver = Saver(plan, network, listener, checkpoint_seconds, writes=team.rank == 0)
    loop = Loop(plan, runner, head, dtype, saver, listener)
    if resume is not None:
        saver.restore(resume)
        listener.resumed(saver.state.step, saver.state.epoch)
    elif config.finetune:
        _solve_head_first(loop, head, has_head, plan.plugin.loss)
    loop.run()

    state = saver.state
    rows, targets = dataset.rows(VAL), dataset.targets
    if family.out_of_fold:
        ids, folds = family.out_of_fold
        logits, known = np.concatenate([f.logits for f in folds]), np.concatenate([f.sampled_targets for f in folds])
    else:
        logits = state.best_logits.numpy()
        known = targets[rows][:: 1 if len(logits) == len(rows) else sample_step(len(rows), len(dataset.classes))]
    temperature = state.temperature = fit_temperature(logits, known)
    saver.save(final=True)
    network.module.load_state_dict(state.best_weights)
    if family.out_of_fold:
        answers = np.concatenate([fold.at(temperature) for fold in folds])
        scored = {"cv": Scored(dataset.catalog.rows_of(ids), answers, answers[:0])}
    else:
        whole_set = answers_of(logits, known, temperature) if len(logits) == len(rows) else None
        scored = {"val": score_split(runner, dataset, VAL, "validating", temperature, whole_set)}
    [(_, answers, _)] = scored.values()
    if family.scores_test:
        scored["test"] = score_split(whole, dataset, TEST, "testing", temperature)
    outcome = outcome_of(dataset, scored, temperature)
    return replace(
        outcome,
        best_epoch=state.best_epoch,
        steps_per_second=loop.steps_taken / loop.seconds if loop.steps_taken else None,
        notes=outcome.notes + _advice(plan, answers),
        validation=Outputs(answers, logits),
    )


def _solve_head_first(loop: Loop, head: str | None, has_head: bool, own_loss: Loss | None) -> None:
    """The result is epoch 0, which tuning must beat on validation to become the best checkpoint."""
    layer = solvable_head(loop.network, head)
    reported = loop.validate(0) if has_head and not loop.config.folds else None
    if layer is None:
        loop.listener.note("The model does not end in one linear layer, so its head is not solved first.")
    else:
        rows = loop.dataset.rows(TRAIN)
        features = features_of(loop.runner, layer, rows, loop.dtype)
        targets = torch.from_numpy(loop.dataset.targets[rows])
        solve_head(layer, features, targets, loop.config.balance, own_loss)
        before, solved = loop.state.best_weights, loop.validate(0)
        if loop.state.best_weights is before:  # The head that came with --init is better still.
            loop.network.module.load_state_dict(before)
        else:
            loss, correct = 0.0, 0
            with torch.no_grad():
                for some_features, some_targets in in_parts(features, targets, layer.out_features):
                    logits = layer(some_features.to(loop.network.device)).cpu()
                    loss += float(loop.loss(logits, some_targets).mean()) * len(logits)
                    correct += int(count_correct(logits, some_targets))
            reported = {"train_loss": loss / len(rows), "train_accuracy": correct / len(rows)} | solved
    if reported:
        loop.listener.epoch(0, reported)
    if not loop.config.freeze:
        loop.saver.save()


def _advice(plan: Plan, answers: NDArray[Any]) -> list[str]:
    notes, data = [], plan.dataset.summary
    named = np.unique(answers["predicted"])
    if len(named) == 1 and len(np.unique(answers["target"])) > 1:
        notes.append(
            f"The model names '{plan.dataset.classes[named[0]]}' for every validation image, so it has "
            "learnt nothing. Try --balance, more --epochs or another --lr."
        )
    if not plan.config.finetune and data.train_images < _FEW_PHOTOS and data.side >= 64:
        notes.append("With this few photos, a pretrained model often does better: try --plugin resnet18.")
    return notes
