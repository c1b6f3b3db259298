"""The processes that train one run together. Alone, every method is a pass-through."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from vision_cli.data.pixels import Indices


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def wrap(self, module: nn.Module) -> nn.Module:
        return module if self.size == 1 else nn.parallel.DistributedDataParallel(module)

    def no_sync(self, wrapped: Any) -> AbstractContextManager[None]:
        """Within this, gradients add up locally."""
        return nullcontext() if self.size == 1 else wrapped.no_sync()

    def total(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def agree(self, module: nn.Module) -> None:
        """Give every rank the first one's state, so that all of them evaluate the model that is saved."""
        if self.size > 1:
            for tensor in module.state_dict().values():
                distributed.broadcast(tensor, 0)

    def each_once(self, compute: Callable[[Indices], Tensor], rows: Indices) -> Tensor:
        """Divide the rows among the ranks with no padding, and give all of them the whole result."""
        if self.size == 1:
            return compute(rows)
        parts: list[Any] = [None] * self.size
        distributed.all_gather_object(parts, compute(np.array_split(rows, self.size)[self.rank]))
        return torch.cat(parts)


ALONE = Team()
