"""One training run from its plan: build the network, solve its head, loop, then score the best weights."""

import torch

from vision_cli.data.batches import Feeder
from vision_cli.data.split import TEST, TRAIN, VAL
from vision_cli.engine.checkpoints import Saver
from vision_cli.engine.events import Listener, Outcome
from vision_cli.engine.head import features_of, find_head, solvable_head, solve_head
from vision_cli.engine.loop import Loop, seed_everything
from vision_cli.engine.plan import Plan
from vision_cli.engine.scoring import Runner, label
from vision_cli.engine.start import load_start
from vision_cli.engine.team import ALONE, Team
from vision_cli.errors import VisionError
from vision_cli.inference.devices import fast_dtype
from vision_cli.inference.network import Network, build_module
from vision_cli.spec import SPLITS
from vision_cli.tasks.classification import count_correct, refuse_probabilities
from vision_cli.tasks.metrics import score

_FEW_PHOTOS = 5000


def train(
    plan: Plan,
    device: torch.device,
    listener: Listener,
    *,
    team: Team = ALONE,
    resume: bytes | None = None,
    checkpoint_seconds: float = 60,
) -> Outcome:
    config, dataset = plan.config, plan.dataset
    if team.size > 1 and min(config.batch_size, len(dataset.rows(TRAIN))) < 2 * team.size:
        raise VisionError(f"{team.size} GPUs need batches of {2 * team.size} images or more. Use fewer GPUs.")
    listener.progress("building the model", 0, 0)
    seed_everything(config.seed, device=device)
    module = build_module(plan.plugin, plan.info, restoring=resume is not None or plan.start is not None)
    network = Network(module, plan.info, device)
    refuse_probabilities(network.probe())
    head = find_head(module, plan.plugin, len(dataset.classes))
    has_head = bool(plan.start and resume is None and load_start(module, plan.start, head, dataset.classes))

    dtype = fast_dtype(device) if config.precision == "auto" else torch.float32
    runner = Runner(network, Feeder(plan.pixels, device), team, listener.progress, 4 * config.batch_size)
    saver = Saver(plan, network, listener, checkpoint_seconds, writes=team.rank == 0)
    loop = Loop(plan, runner, head, dtype, saver, listener)
    if resume is not None:
        saver.restore(resume)
        listener.resumed(saver.state.step, saver.state.epoch)
    elif config.finetune:
        _solve_head_first(loop, head, has_head)
    loop.run()
    saver.save(final=True)

    state = saver.state
    module.load_state_dict(state.best_weights)
    logits = {VAL: state.best_logits}
    if len(dataset.rows(TEST)):
        logits[TEST] = runner.logits(dataset.rows(TEST), "testing")
    scores, predictions = {}, {}
    for split, values in logits.items():
        rows = dataset.rows(split)
        scores[SPLITS[split]] = score(values.numpy(), dataset.targets[rows], dataset.classes)
        predictions[SPLITS[split]] = label(values, dataset, rows, state.temperature)
    return Outcome(scores, predictions, state.best_epoch, _advice(plan, state.best_logits))


def _solve_head_first(loop: Loop, head: str | None, has_head: bool) -> None:
    """The result is epoch 0, which tuning must beat on validation to become the best checkpoint."""
    layer = solvable_head(loop.network, head)
    if layer is None and loop.config.freeze:
        raise VisionError("--freeze needs a model that ends in one nn.Linear layer, and this one does not.")
    reported = loop.validate(0) if has_head else None
    if layer is None:
        loop.listener.note("The model does not end in one linear layer, so its head is not solved first.")
    else:
        rows = loop.dataset.rows(TRAIN)
        features = features_of(loop.runner, layer, rows, loop.dtype)
        targets = torch.from_numpy(loop.dataset.targets[rows])
        solve_head(layer, features, targets, loop.config.balance)
        before, solved = loop.state.best_weights, loop.validate(0)
        if loop.state.best_weights is before:  # The head that came with --init is better still.
            loop.network.module.load_state_dict(before)
        else:
            with torch.no_grad():
                logits = layer(features.to(loop.network.device)).cpu()
            loss, correct = loop.loss(logits, targets).mean(), count_correct(logits, targets)
            reported = {"train_loss": float(loss), "train_accuracy": int(correct) / len(rows)} | solved
    if reported:
        loop.listener.epoch(0, reported)
    if not loop.config.freeze:
        loop.saver.save()


def _advice(plan: Plan, val_logits: torch.Tensor) -> list[str]:
    notes, data = [], plan.dataset.summary
    answers = val_logits.argmax(1).unique()
    if len(answers) == 1 and len(set(plan.dataset.targets[plan.dataset.rows(VAL)])) > 1:
        notes.append(
            f"The model names '{plan.dataset.classes[int(answers)]}' for every validation image, so it has "
            "learnt nothing. Try --balance, more --epochs or another --lr."
        )
    if not plan.config.finetune and data.train_images < _FEW_PHOTOS and data.side >= 64:
        notes.append(
            "With this few photos, a pretrained model usually does much better: try --plugin resnet18."
        )
    return notes
