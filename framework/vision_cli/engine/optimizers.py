"""Optimisers, and which parameters each one takes at which rate."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from vision_cli.errors import VisionError, did_you_mean
from vision_cli.spec import TrainSpec

# Beside Muon, AdamW takes the first and last layers, the biases and the norms, at this share of the rate.
_ADAMW_SHARE = 0.2
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3


class Muon(Optimizer):
    """Nesterov momentum whose update is made nearly orthogonal (Keller Jordan and others, 2024).

    torch's takes no convolutions and always computes in bf16, and timm's costs over a second to import.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"momentum": momentum})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                update = _in_memory_order(weight.grad.lerp(velocity, group["momentum"]), weight)
                matrix = self._orthogonal(update.reshape(len(weight), -1))
                rate = group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                _in_memory_order(weight, weight).sub_(matrix.reshape(update.shape), alpha=rate)

    def _orthogonal(self, matrix: Tensor) -> Tensor:
        a, b, c = _NEWTON_SCHULZ
        tall = matrix.shape[0] > matrix.shape[1]
        x: Tensor = (matrix / (matrix.norm() + 1e-12)).to(self._dtype)
        x = x.T if tall else x
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.T if tall else x


def _in_memory_order(tensor: Tensor, weight: Tensor) -> Tensor:
    """The order of a matrix's columns makes no difference to Muon, so take the one that needs no copy."""
    return tensor.permute(0, 2, 3, 1) if weight.ndim == 4 and not weight.is_contiguous() else tensor


def _within(parameter: str, module: str) -> bool:
    return parameter == module or parameter.startswith(module + ".")


def make_optimizers(module: nn.Module, config: TrainSpec, head: str | None, dtype: torch.dtype) -> list[Optimizer]:
    """Each group's `peak_lr` is what the schedule scales."""
    rates = _own_rates(module, config, head)
    layers = [(n, m) for n, m in module.named_modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Conv1d)]
    hidden = {id(m.weight) for n, m in layers[1:] if m.weight.shape[1] > 1 and not _within(n, head or "\0")}
    groups: dict[tuple[bool, float, float], list[Tensor]] = {}
    for name, parameter in module.named_parameters():
        by_muon = config.optimizer == "muon" and id(parameter) in hidden
        rate = config.lr * (_ADAMW_SHARE if config.optimizer == "muon" and not by_muon else 1)
        if owners := [owner for owner in rates if _within(name, owner)]:
            rate = rates[max(owners, key=len)]
        if rate == 0:
            parameter.requires_grad_(False)
        if parameter.requires_grad:
            decay = config.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((by_muon, rate, decay), []).append(parameter)
    if not groups:
        raise VisionError("The model has no parameter left to train. Check requires_grad and group_lr.")

    def taken_by(muon: bool) -> list[dict[str, Any]]:
        return [
            {"params": parameters, "lr": rate, "peak_lr": rate, "weight_decay": decay}
            for (by_muon, rate, decay), parameters in groups.items()
            if by_muon == muon
        ]

    optimizers: list[Optimizer] = []
    if taken_by(True):
        # fp16 would overflow in the iteration.
        optimizers.append(Muon(taken_by(True), config.momentum, dtype if dtype == torch.bfloat16 else torch.float32))
    if rest := taken_by(False):
        if config.optimizer == "sgd":
            # Fused, it would keep uninitialised momentum when the loss scaler skips the first step.
            optimizers.append(SGD(rest, momentum=config.momentum, fused=dtype != torch.float16))
        else:
            betas = (0.9, 0.95) if config.optimizer == "muon" else (config.momentum, 0.999)
            optimizers.append((Adam if config.optimizer == "adam" else AdamW)(rest, betas=betas, fused=True))
    return optimizers


def _own_rates(module: nn.Module, config: TrainSpec, head: str | None) -> dict[str, float]:
    names = [name for name, _ in module.named_parameters()]
    for owner in config.group_lr:
        if not any(_within(name, owner) for name in names):
            hint = did_you_mean(owner, (name for name, _ in module.named_modules()))
            raise VisionError(
                f"group_lr names '{owner}', which has no parameters in this model.{hint} "
                f"`vision-cli plugins show {config.plugin}` lists its layers."
            )
    if config.head_lr is None:
        return dict(config.group_lr)
    if head is None:
        raise VisionError("head_lr needs a head. Name one in the plugin with @model_plugin(head=...).")
    return {**config.group_lr, head: config.head_lr}
