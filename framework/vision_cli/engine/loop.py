"""The training loop."""

import math
import random
import time
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from vision_cli.data.augment import augment, epoch_draws, shrink
from vision_cli.data.batches import batch_edges, epoch_order
from vision_cli.data.split import TRAIN, VAL
from vision_cli.engine.checkpoints import Saver, State
from vision_cli.engine.events import Listener, Stopped
from vision_cli.engine.optimizers import make_optimizers
from vision_cli.engine.plan import Plan
from vision_cli.engine.schedules import rate_factor, size_at
from vision_cli.engine.scoring import NotFinite, Runner
from vision_cli.errors import VisionError
from vision_cli.inference.devices import autocast
from vision_cli.inference.weights import snapshot
from vision_cli.tasks.classification import check_shape, count_correct, default_loss
from vision_cli.tasks.metrics import merit, score

_EPOCH, _WINDOW = 0, 1
_STEP_LOSSES = 300
_PER_EPOCH = ("loss", "accuracy", "balanced_accuracy", "macro_f1")


def seed_everything(*keys: int, device: torch.device) -> None:
    """Called at every step, so that dropout and the like repeat after a resume with nothing saved."""
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(seed)


class Loop:
    def __init__(
        self, plan: Plan, runner: Runner, head: str | None, dtype: torch.dtype, saver: Saver, listener: Listener
    ) -> None:
        self.config, self.dataset, self.runner, self.dtype = plan.config, plan.dataset, runner, dtype
        self.network, self.team, self.saver, self.listener = runner.network, runner.team, saver, listener
        self.loss = plan.plugin.loss or default_loss(self.config.label_smoothing)
        frozen = self.config.freeze
        self.optimizers = [] if frozen else make_optimizers(self.network.module, self.config, head, dtype)
        self.module = self.network.module if frozen else self.team.wrap(self.network.module)
        self.scaler = torch.GradScaler(self.network.device.type, enabled=dtype == torch.float16)
        saver.parts = [*self.optimizers, self.scaler]

        self.steps_taken, self.seconds = 0, 0.0
        self.edges = batch_edges(len(self.dataset.rows(TRAIN)), self.config.batch_size, self.team.size)
        self.steps_per_epoch = math.ceil((len(self.edges) - 1) / self.config.accumulate)
        self.total_steps = 0 if frozen else self.steps_per_epoch * self.config.epochs
        # Reading the loss makes the host wait for the GPU, so it is read once per window of steps.
        self.window = max(1, self.total_steps // _STEP_LOSSES, min(10, self.total_steps // 20))

    @property
    def state(self) -> State:
        return self.saver.state

    def run(self) -> None:
        config, state = self.config, self.state
        state.sums = state.sums.to(self.network.device)
        if self.total_steps and config.progressive:
            try:
                self.network.logits([shrink(self.network.probe_pixels(), size_at(config, 0, self.total_steps))])
            except (RuntimeError, AssertionError) as error:
                raise VisionError("This model takes images of one size only. Use --set progressive=0.") from error
        try:
            while self.total_steps and state.epoch < config.epochs and not self._stalled():
                started, first_step = time.perf_counter(), state.step
                rate = self._train_epoch()
                loss, correct, images = self._sums(_EPOCH)
                self.steps_taken += state.step - first_step
                self.seconds += time.perf_counter() - started
                metrics = self.validate(state.epoch + 1)
                state.epoch += 1
                state.sums[_EPOCH] = 0
                state.val_losses += [metrics["val_loss"]] if metrics else []
                trained = {"train_loss": loss / images, "train_accuracy": correct / images, "lr": rate}
                self.listener.epoch(state.epoch, trained | metrics)
                keep = bool(config.keep_every and state.epoch % config.keep_every == 0)
                if keep or (state.epoch < config.epochs and self.saver.due(epoch_ended=True)):
                    self.saver.save(keep=keep)
        except Stopped:
            self.saver.save()
            raise
        if self.total_steps and state.epoch < config.epochs:
            self.listener.note(f"Stopped early: no better epoch in the last {config.early_stop}.")

    def _stalled(self) -> bool:
        patience = self.config.early_stop
        return patience is not None and self.state.epoch - (self.state.best_epoch or 0) >= patience

    def _train_epoch(self) -> float:
        config, state, device = self.config, self.state, self.network.device
        chance = np.random.default_rng([config.seed, state.epoch])
        order = epoch_order(self.dataset.rows(TRAIN), self.dataset.targets, config.balance, chance)
        draws = epoch_draws(config.seed, state.epoch, order, len(self.dataset.targets)).to(device)
        targets = torch.from_numpy(self.dataset.targets[order]).to(device)
        spans = [slice(a + self.team.rank, b, self.team.size) for a, b in pairwise(self.edges.tolist())]
        # A resumed run may have done part of this epoch.
        first = (state.step - state.epoch * self.steps_per_epoch) * config.accumulate
        batches = self.runner.feeder([order[span] for span in spans[first:]])

        self._training_mode()
        for start in range(first, len(spans), config.accumulate):
            self.listener.progress("training", state.step, self.total_steps)
            seed_everything(config.seed, state.step, self.team.rank, device=device)
            end = min(start + config.accumulate, len(spans))
            images = int(self.edges[end] - self.edges[start])
            sums = torch.zeros(3, device=device)
            for index in range(start, end):
                pixels = augment(next(batches), draws[spans[index]], config)
                pixels = shrink(pixels, size_at(config, state.step, self.total_steps))
                with nullcontext() if index == end - 1 else self.team.no_sync(self.module):
                    sums += self._backward(pixels, targets[spans[index]], images)
            self._update()
            state.sums += self.team.total(sums)
            state.step += 1
            if state.step % self.window == 0:
                loss, _, seen = self._sums(_WINDOW)
                state.sums[_WINDOW] = 0
                self.listener.step_loss(state.step, loss / seen)
            if self.saver.due(epoch_ended=False):
                self._sums(_EPOCH)
                self.saver.save()
                self._training_mode()
        return config.lr * self._rate_factor(state.step - 1)

    def _training_mode(self) -> None:
        self.module.train()
        # The head was solved for these statistics. With a batch's own, tuning would begin from a worse model.
        for layer in self.module.modules() if self.config.fixed_norm else ():
            if isinstance(layer, _BatchNorm):
                layer.eval()

    def _backward(self, pixels: Tensor, targets: Tensor, images_in_step: int) -> Tensor:
        inputs, count = self.network.inputs(pixels), len(targets)
        with autocast(self.network.device, self.dtype):
            logits = check_shape(self.module(inputs), count, len(self.dataset.classes))
        loss = self.loss(logits.float(), targets).mean()
        # Weighted so that the gradient is the mean over the step's images, on however many devices.
        self.scaler.scale(loss * (count * self.team.size / images_in_step)).backward()
        loss = loss.detach()
        return torch.stack([loss * count, count_correct(logits, targets), torch.full_like(loss, count)])

    def _rate_factor(self, step: int) -> float:
        return rate_factor(self.config, step, self.steps_per_epoch, self.state.val_losses)

    def _update(self) -> None:
        factor = self._rate_factor(self.state.step)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()

    def _sums(self, which: int) -> list[float]:
        sums: list[float] = self.state.sums[which].tolist()
        if not math.isfinite(sums[0]):
            raise self._diverged()
        return sums

    def _diverged(self) -> VisionError:
        return VisionError(
            f"The loss is no longer finite, by step {self.state.step}. Lower the learning rate, such as with "
            f"--lr {self.config.lr / 10:.2g}. If that does not help, try --set precision=fp32, and look for a "
            "division, a root or a logarithm in the model that can meet zero."
        )

    def _not_finite_in_evaluation(self) -> VisionError:
        """The last step may have ruined the weights, or the model may fail in eval mode alone."""
        self.network.module.train()
        with torch.no_grad():
            in_training = self.network.module(self.network.inputs(self.network.probe_pixels()))
        if not in_training.isfinite().all():
            return self._diverged()
        return VisionError(
            "The model's output is finite in training, but not in evaluation. Look at what it does when "
            "`self.training` is false, such as dividing by a running statistic that can be zero."
        )

    def validate(self, epoch: int) -> dict[str, float]:
        """Score the weights as they are, in fp32, and keep them if they are the best so far.

        With folds the newest are always kept, because a fold must not choose the model that it scores.
        """
        state, rows = self.state, self.dataset.rows(VAL)
        try:
            outputs = self.runner.outputs(rows, self.dataset.targets, "validating")
        except NotFinite:
            raise self._not_finite_in_evaluation() from None
        if not (probe := self.network.probe()).isfinite().all():
            raise self._not_finite_in_evaluation()
        metrics = score(outputs.answers, self.dataset.classes, self.dataset.units[rows]).metrics if len(rows) else {}
        worth = (0.0, 0.0) if self.config.folds else merit(metrics, self.config.best_metric)
        if self.config.folds or state.best_epoch is None or worth > state.best_merit:
            state.best_epoch, state.best_merit, state.best_logits = epoch, worth, torch.from_numpy(outputs.logits)
            state.best_weights, state.best_probe = snapshot(self.network), probe.flatten().tolist()
        return {f"val_{name}": value for name, value in metrics.items() if name in _PER_EPOCH}
