"""Where training stands, and turning that into files at a pace that does not slow it down."""

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vision_cli.engine.events import Checkpoint, Listener
from vision_cli.engine.plan import Plan
from vision_cli.errors import VisionError
from vision_cli.inference import weights
from vision_cli.inference.network import Network

FORMAT = 1
# Saving takes at most about one part in this many of a run's time.
_WORK_PER_SAVE = 25


@dataclass
class State:
    """Everything that a resumed run needs, beside the weights and the optimisers.

    There is no random state: each epoch and step derives its own from the seed.
    """

    step: int = 0
    epoch: int = 0
    val_losses: list[float] = field(default_factory=list)
    # Sums of loss, correct answers and images: for this epoch, and since the last step loss.
    sums: Tensor = field(default_factory=lambda: torch.zeros(2, 3))
    best_epoch: int | None = None
    best_merit: tuple[float, float] = (0.0, 0.0)
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_logits: Tensor = field(default_factory=lambda: torch.zeros(0))  # Of val, or a sample of it.
    best_probe: list[float] = field(default_factory=list)
    temperature: float = 1.0


class Saver:
    def __init__(self, plan: Plan, network: Network, listener: Listener, every_seconds: float, *, writes: bool) -> None:
        self._writes = writes
        self.state = State()
        self.parts: Sequence[Any] = []  # Whatever else has a state_dict: optimisers and the loss scaler.
        self._network, self._listener = network, listener
        self._seen = plan.seen
        self._info = plan.info.model_copy(update={"versions": weights.library_versions(network.module)})
        self._every, self._saved_at, self._took = every_seconds, time.monotonic(), 0.0
        self._saved_best: int | None = None

    def due(self, *, epoch_ended: bool) -> bool:
        waited = time.monotonic() - self._saved_at
        if self._every == 0 or not self._writes:
            return self._writes
        return waited >= max(_WORK_PER_SAVE * self._took, 0 if epoch_ended else self._every)

    def save(self, *, keep: bool = False, final: bool = False) -> None:
        if not self._writes:
            return
        started, state = time.monotonic(), self.state
        current = weights.snapshot(self._network)
        files = {"last": self._model_file(current, self._network.probe().flatten().tolist(), 1.0)}
        if keep:
            files[f"epoch-{state.epoch}"] = files["last"]
        if final or state.best_epoch != self._saved_best:
            files["best"] = self._model_file(state.best_weights, state.best_probe, state.temperature)
        if not final:
            buffer, parts = io.BytesIO(), [part.state_dict() for part in self.parts]
            torch.save({"format": FORMAT, "state": vars(state), "weights": current, "parts": parts}, buffer)
            files["resume"] = buffer.getvalue()
        self._listener.checkpoint(Checkpoint(state.step, state.epoch, files))
        self._saved_best, self._saved_at = state.best_epoch, time.monotonic()
        self._took = self._saved_at - started

    def restore(self, data: bytes) -> None:
        saved = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        if saved["format"] > FORMAT:
            raise VisionError("This run's checkpoint was written by a newer vision-cli. Upgrade this worker.")
        self.state = State(**saved["state"])
        self._network.module.load_state_dict(saved["weights"])
        for part, values in zip(self.parts, saved["parts"], strict=True):
            if values:  # A loss scaler that was off has no state.
                part.load_state_dict(values)
            # Another device may have saved another memory layout, and fused optimisers ignore strides.
            for weight, kept in getattr(part, "state", {}).items():
                kept |= {k: torch.empty_like(weight).copy_(v) for k, v in kept.items() if getattr(v, "ndim", 0) > 1}

    def _model_file(self, tensors: dict[str, Tensor], probe: list[float], temperature: float) -> bytes:
        info = self._info.model_copy(update={"probe": probe, "temperature": temperature})
        return weights.dumps(tensors, info, self._seen)
