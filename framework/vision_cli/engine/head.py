"""Solving a pretrained network's last layer on features that are computed once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vision_cli.data.batches import epoch_order
from vision_cli.data.pixels import Indices
from vision_cli.engine.scoring import Runner
from vision_cli.errors import VisionError, did_you_mean
from vision_cli.inference.network import Network, Pile
from vision_cli.registry.contracts import Plugin
from vision_cli.tasks.answers import MOST_LOGITS
from vision_cli.tasks.classification import Loss

# The penalty on squared weights, for features scaled to a mean square of 1. A weaker one fits the training
# images perfectly, which scores no better and leaves tuning no gradient to follow.
_PENALTY = 100.0


def find_head(module: nn.Module, plugin: Plugin, num_classes: int) -> str | None:
    """The name that the plugin gives, else that of the last layer with an output per class."""
    layers = dict(module.named_modules())
    if plugin.head is not None and plugin.head not in layers:
        hint = did_you_mean(plugin.head, layers) or " Correct head= in its @model_plugin."
        raise VisionError(f"The plugin '{plugin.name}' names its head '{plugin.head}', but has no such layer.{hint}")
    fitting = [n for n, m in layers.items() if isinstance(m, nn.Linear | nn.Conv2d) and len(m.weight) == num_classes]
    return plugin.head or (fitting[-1] if fitting else None)


def solvable_head(network: Network, head: str | None) -> nn.Linear | None:
    """The head, if the network's output is simply that one linear layer's."""
    layer = network.module.get_submodule(head) if head else None
    if not isinstance(layer, nn.Linear):
        return None
    seen: list[Tensor] = []
    with layer.register_forward_hook(lambda _layer, _inputs, output: seen.append(output.cpu())):
        logits = network.probe()
    return layer if len(seen) == 1 and torch.equal(seen[0], logits) else None


def features_of(runner: Runner, head: nn.Linear, rows: Indices, dtype: torch.dtype) -> Tensor:
    if runner.frozen is not None:
        return runner.frozen[1][rows]

    def compute(mine: Indices) -> Tensor:
        seen = Pile(head.in_features, torch.device("cpu"))
        with head.register_forward_pre_hook(lambda _layer, inputs: seen.add(inputs[0])):
            runner.network.logits(runner.batches(mine, "features"), dtype)
        return seen.whole()

    return runner.team.each_once(compute, rows)


def in_parts(features: Tensor, targets: Tensor, classes: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Few enough rows at a time that their logits fit in bounded memory."""
    length = max(1, MOST_LOGITS // classes)
    return zip(features.split(length), targets.split(length), strict=True)


def solve_head(head: nn.Linear, features: Tensor, targets: Tensor, balance: bool, own_loss: Loss | None) -> None:
    """Regularised logistic regression by L-BFGS, or the same under a plugin's own loss, written into the layer."""
    if own_loss and balance:  # Its loss takes no weights, so the classes are drawn evenly.
        even = epoch_order(np.arange(len(targets)), targets.numpy(), balance, np.random.default_rng(0))
        features, targets = features[even], targets[even]
    features, targets = features.to(head.weight.device), targets.to(head.weight.device)
    centre = features.mean(0) if head.bias is not None else torch.zeros_like(features[0])
    features = features - centre
    scale = features.square().mean().sqrt().clamp(min=1e-6)
    features /= scale
    weight = torch.zeros_like(head.weight, requires_grad=True)
    bias = weight.new_zeros(len(weight), requires_grad=head.bias is not None)
    emphasis = 1 / torch.bincount(targets, minlength=len(weight)).clamp(min=1) if balance else None
    total = len(targets) if emphasis is None else emphasis[targets].sum()
    solver = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        loss = _PENALTY / (2 * len(features)) * weight.square().sum()
        loss.backward()
        for some_features, some_targets in in_parts(features, targets, len(weight)):
            logits = functional.linear(some_features, weight, bias)
            if own_loss:
                part = own_loss(logits, some_targets).mean() * len(logits) / len(targets)
            else:
                part = functional.cross_entropy(logits, some_targets, emphasis, reduction="sum") / total
            part.backward()
            loss = loss.detach() + part.detach()
        return loss

    solver.step(objective)
    with torch.no_grad():
        head.weight.copy_(weight / scale)
        if head.bias is not None:
            head.bias.copy_(bias - head.weight @ centre)
