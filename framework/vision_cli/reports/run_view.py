"""What a run's page shows, worked out once for both the report and the dashboard."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vision_cli.errors import quoted
from vision_cli.reports.formats import caveats
from vision_cli.reports.leaderboard import Leaderboard, leaderboard
from vision_cli.spec import EvalSpec, SweepOptions, TrainSpec, flag_of, flattened
from vision_cli.store.queries import Filter, Store
from vision_cli.store.records import Run

_SHOWN = 12
_THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class RunView:
    store: Store
    run: Run

    @property
    def split(self) -> str | None:
        """The split that the tables are about."""
        return next(reversed(self.run.scored_splits), None)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        return self.store.history(self.run.trained_by)

    @cached_property
    def board(self) -> Leaderboard | None:
        return leaderboard(self.run, self.store.runs(Filter(parent=self.run.id))) if self.run.children else None

    @cached_property
    def mistakes(self) -> list[dict[str, Any]]:
        """The wrong answers that the model was surest of."""
        return self.store.predictions(self.run.id, self.split, wrong=True, order="-confidence", limit=_SHOWN)

    @cached_property
    def suspects(self) -> list[dict[str, Any]]:
        """The images whose own label the model finds least likely. After folds, that covers every image."""
        return self.store.predictions(self.run.id, wrong=True, order="label_confidence", limit=2 * _SHOWN)

    @property
    def confusions(self) -> Sequence[Any]:
        return self.store.confusions(self.run.id, str(self.split), 30)

    @property
    def tuning_split(self) -> str | None:
        """A threshold is chosen on validation, so that test stays untouched."""
        return next(iter(self.run.scored_splits), None)

    @cached_property
    def thresholds(self) -> list[tuple[float, float, float | None]]:
        """For some values of --min-confidence, the share answered and the accuracy of those answers."""
        return [(least, *self.store.coverage(self.run.id, str(self.tuning_split), least)) for least in _THRESHOLDS]

    @property
    def caveats(self) -> list[str]:
        return [text for split in self.run.scored_splits[::-1] for text in caveats(self.run, split)]

    @property
    def command(self) -> str:
        return repeating_command(self.run)

    def chart(self, name: str) -> bytes | None:
        from vision_cli.reports import plots  # Matplotlib is slow to import.

        if name == "curves" and self.history:
            return plots.render(lambda: plots.curves([(self.run, self.history)]))
        if name == "confidence" and self.split:
            return plots.render(lambda: plots.confidence(self.store.predictions(self.run.id, self.tuning_split)))
        if name == "settings" and (board := self.board) and board.settings:
            return plots.render(lambda: plots.settings(board))
        return None


def repeating_command(run: Run) -> str:
    """The command that submits the same run again, with every resolved option spelt out."""
    config = dict(run.config)
    words = ["vision-cli", "submit", run.kind, *([config.pop("model")] if run.kind == "eval" else [])]
    fields = (EvalSpec if run.kind == "eval" else TrainSpec).model_fields | SweepOptions.model_fields
    inherited_data = run.kind == "eval" and not run.request.keys() & {"data", "dataset"}

    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    for key, value in config.items():
        group, flag = flag_of(key, fields[key])
        if inherited_data and key in ("data", "dataset", "dataset_options"):
            continue
        if group is None or key == "search":
            words += [
                w
                for k, v in flattened({key: value}).items()
                for w in ("--set", f"{k}={json.dumps(v) if key == 'search' else text(v)}")
            ]
        elif isinstance(value, dict):
            words += [word for name, item in value.items() for word in (flag, f"{name}={text(item)}")]
        elif isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        else:
            words += [word for item in (value if isinstance(value, list) else [value]) for word in (flag, text(item))]
    return quoted(*words, *(["--gpus", run.gpus, "--device", run.device] if run.gpus > 1 else []))
