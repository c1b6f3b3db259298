"""The validated description of a job. Flags, config keys, the docs and stored runs all come from here."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic.fields import FieldInfo

from vision_cli.errors import VisionError, did_you_mean, quoted
from vision_cli.paths import exists

SplitName = Literal["train", "val", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "val", "test")
MAX_IMG_SIZE = 4096

MODEL, DATA, TRAINING, AUGMENTATION, SWEEP, RUN = "Model", "Data", "Training", "Augmentation", "Sweep", "Run"
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def option(default: Any, text: str, group: str | None = None, flag: str | None = None, **limits: Any) -> Any:
    """Declare an option. One with a group is also a flag; the rest are for config files and --set."""
    return Field(default, description=text, json_schema_extra={"group": group, "flag": flag}, **limits)


def flag_of(name: str, field: FieldInfo) -> tuple[str | None, str]:
    """An option's group in --help, or None if it has no flag; and its flag."""
    extra: Any = field.json_schema_extra
    return extra["group"], extra["flag"] or f"--{name.replace('_', '-')}"


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


Texts = Annotated[list[str], BeforeValidator(_listed)]
Numbers = Annotated[list[float] | None, BeforeValidator(_listed)]
Rate = Annotated[float, Field(ge=0)]


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    def given(self) -> dict[str, Any]:
        """The values that were set, as plain JSON types."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)


class Placement(Options):
    """How a run is labelled and where it goes. None of this changes what is trained."""

    name: str | None = option(None, "A name to know the run by.", RUN, max_length=200)
    tag: Texts = option([], "A tag to filter by. Repeatable.", RUN)
    queue: str = option("default", "The queue to wait in.", RUN, pattern=r"^[\w.-]{1,100}$")
    priority: int = option(0, "Higher runs first.", RUN, ge=-1000, le=1000)
    device: Literal["auto", "cpu", "cuda", "mps"] = option("auto", "The kind of device to use.", RUN)
    gpus: int = option(1, "Train on this many of one worker's GPUs.", RUN, ge=1, le=64)


class DataSpec(Options):
    data: str | None = option(None, "A folder, archive, label table or s3:// URL.", DATA, min_length=1)
    dataset: str | None = option(None, "The dataset plugin, if not the one that recognises the data.", DATA)
    dataset_options: dict[str, Any] = option({}, "An option of the dataset plugin.", DATA, "-D")
    exclude_class: Texts = option([], "Leave a class out. Repeatable.", DATA)
    rename_class: dict[str, str] = option({}, "Rename or merge a class, as OLD=NEW.", DATA)
    strict: bool = option(False, "Stop if any image is unreadable.", DATA)


class EvalSpec(DataSpec):
    model: str = option("", "A run id, an alias, a model file or 'latest'.")
    on: SplitName | None = option(None, "The split to score. By default test, else val.", DATA)


class TrainSpec(DataSpec):
    """Defaults that depend on the plugins or the data are filled in by engine/resolve.py."""

    plugin: str = option("", "The model plugin. See `plugins list`.", MODEL)
    model: dict[str, Any] = option({}, "An option of the model plugin.", MODEL, "-P")
    init: str | None = option(None, "Start from a run, a model file or a state_dict.", MODEL, min_length=1)
    freeze: bool = option(False, "Solve only the head of a pretrained model.", MODEL)
    finetune: bool = option(False, "Solve the head first, then tune gently. On for pretrained weights.")

    split: str | None = option(None, "Train/val/test shares, as 70/15/15. Replaces a given split.", DATA)
    split_from: str | None = option(
        None, "Keep this run's split, or 'none'. By default, the newest run's on this data.", DATA, min_length=1
    )
    group_by: str | None = option(
        None, "What stays on one side: auto, none, folder, a column, or a regex on file names.", DATA, min_length=1
    )
    folds: int | None = option(None, "Cross-validate, then refit on all but the test images.", DATA, ge=2, le=100)
    fold: int | None = option(None, "Train only this one of the folds, counted from 1.", ge=1)
    img_size: int = option(224, "Resize images to this square.", DATA, ge=4, le=MAX_IMG_SIZE)
    channels: Annotated[Literal[1, 3], BeforeValidator(lambda v: int(v) if v in ("1", "3") else v)] = option(
        3, "1 for grey, 3 for colour. By default, what the images are."
    )
    mean: Numbers = option(None, "Mean per channel on a 0 to 1 scale. By default, the training set's.")
    std: Numbers = option(None, "Deviation per channel on a 0 to 1 scale. Set it together with mean.")

    epochs: int = option(10, "Passes over the training set.", TRAINING, ge=1, le=1_000_000)
    batch_size: int = option(64, "Images per forward pass, over all GPUs.", TRAINING, ge=1, le=1_000_000)
    accumulate: int = option(1, "Batches per optimiser step.", TRAINING, ge=1, le=1_000_000)
    optimizer: Literal["muon", "adamw", "adam", "sgd"] = option("muon", "The optimiser.", TRAINING)
    lr: float = option(0.05, "The peak learning rate.", TRAINING, gt=0)
    head_lr: float | None = option(None, "The last layer's own learning rate.", TRAINING, gt=0)
    group_lr: dict[str, Rate] = option({}, "Learning rates by module name. 0 keeps a module's weights.")
    momentum: float = option(0.9, "Momentum. For Adam and AdamW, the first beta.", ge=0, lt=1)
    weight_decay: float = option(0.0, "Decay of weights, not of biases or norms.", TRAINING, ge=0)
    schedule: Literal["linear", "constant", "step", "cosine", "one_cycle", "plateau"] = option(
        "linear", "How the learning rate falls.", TRAINING
    )
    warmup: float = option(0.0, "The share of all steps over which the rate rises.", ge=0, lt=1)
    step_every: int = option(10, "Epochs between cuts, for the step schedule.", ge=1)
    patience: int = option(2, "Epochs without a lower validation loss that plateau waits out.", ge=0)
    gamma: float = option(0.1, "The factor of each cut, for step and plateau.", gt=0, le=1)
    label_smoothing: float = option(0.1, "Label smoothing in the default loss.", ge=0, lt=1)
    balance: bool = option(False, "Give every class the same weight in training.", TRAINING)
    best_metric: Literal["balanced_accuracy", "accuracy", "macro_f1", "loss"] = option(
        "balanced_accuracy", "The validation metric that chooses the best checkpoint."
    )
    early_stop: int | None = option(None, "Stop after this many epochs with no new best.", TRAINING, ge=1)
    keep_every: int | None = option(None, "Also keep a checkpoint every this many epochs.", ge=1)
    precision: Literal["auto", "fp32"] = option("auto", "auto trains in 16 bits where that is faster.")
    whiten: bool = option(False, "From scratch, start the first convolution as a whitening of the images.")
    fixed_norm: bool = option(False, "Keep batch norm's statistics as they are. On when fine-tuning.")
    progressive: float = option(0.0, "The share of steps trained at 1/2, then 3/4, of the size.", ge=0, lt=1)
    seed: int = option(0, "Seeds the weights, the order and the augmentation.", TRAINING, ge=0, lt=2**32)

    augment: Literal["none", "light", "photo", "strong"] = option(
        "light", "light shifts; photo also mirrors and crops; strong adds more.", AUGMENTATION
    )
    shift: float = option(0.0, "The largest shift, as a share of the side.", ge=0, le=0.5)
    hflip: bool = option(False, "Mirror left and right.", AUGMENTATION)
    vflip: bool = option(False, "Mirror top and bottom.")
    rotate: float = option(0.0, "The largest rotation, in degrees.", AUGMENTATION, ge=0, le=180)
    crop: float = option(1.0, "The smallest share of the area that a random crop keeps.", gt=0, le=1)
    jitter: float = option(0.0, "The largest change of brightness and contrast.", ge=0, le=1)
    erase: float = option(0.0, "The side of a blanked square, as a share of the side.", ge=0, lt=1)

    @field_validator("optimizer", "schedule", "augment", "best_metric", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        return value.lower().replace("-", "_") if isinstance(value, str) else value

    @field_validator("split")
    @classmethod
    def _split_adds_up(cls, split: str | None) -> str | None:
        if split is not None:
            shares_of(split)
        return split

    @field_validator("group_by")
    @classmethod
    def _group_by_compiles(cls, group_by: str | None) -> str | None:
        try:
            re.compile(group_by or "")
        except re.error as error:
            raise ValueError(f"expected auto, none, folder, a column or a regular expression ({error})") from None
        return group_by

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        given = self.given()
        for key in sorted(given.keys() & unused_keys({"schedule": self.schedule, "freeze": self.freeze})):
            if self.freeze:
                raise ValueError(f"{key} has no effect with freeze, which only solves the head. Remove one of the two")
            schedules = " or ".join(sorted(SCHEDULE_KEYS[key]))
            raise ValueError(f"{key} has no effect without its schedule. Remove it, or use --schedule {schedules}")
        steering = given.keys() & STEERED_BY_VAL | ({"plateau"} & {self.schedule})
        if self.folds and steering:
            raise ValueError(f"{min(steering)} cannot go with folds: a fold must not steer the model that it scores")
        if self.group_by == "none" and self.dataset_options.get("group"):
            raise ValueError("--group-by none undoes -D group. Remove one of the two")
        if self.fold and self.fold > (self.folds or 0):
            raise ValueError("fold needs folds, and cannot exceed it")
        if (self.mean is None) != (self.std is None) or (self.std is not None and min(self.std or [0]) <= 0):
            raise ValueError("mean and std are set together, and every std is above 0")
        return self


class SweepOptions(Options):
    search: dict[str, Any] = option({}, "A range or list, as lr=1e-4..1e-1:log or model.width=32,64.", SWEEP)
    trials: int | None = option(None, "How many to try. By default the whole grid, or 20.", SWEEP, ge=1, le=10_000)
    method: Literal["grid", "random", "tpe"] | None = option(None, "By default grid if it fits, else tpe.", SWEEP)
    parallel: int | None = option(None, "Trials at once. By default, one per worker.", SWEEP, ge=1)
    time_limit: str | None = option(None, "After this long, as 90m or 8h, finish the current epochs and pick.", SWEEP)
    prune: bool = option(True, "Stop trials that fall behind. On by default.", SWEEP)


STEERED_BY_VAL = {"early_stop", "best_metric"}
SINGLE_AUGMENTATIONS = {"shift", "hflip", "vflip", "rotate", "crop", "jitter", "erase"}
SCHEDULE_KEYS = {"step_every": {"step"}, "patience": {"plateau"}, "gamma": {"step", "plateau"}}
TUNING_KEYS = {
    *("epochs", "accumulate", "optimizer", "lr", "head_lr", "group_lr", "momentum", "weight_decay", "schedule"),
    *("warmup", "label_smoothing", "early_stop", "keep_every", "augment", "progressive", "whiten", "fixed_norm"),
    *SINGLE_AUGMENTATIONS,
    *SCHEDULE_KEYS,
}


def unused_keys(values: Mapping[str, Any]) -> set[str]:
    """The options that these choices leave without effect."""
    unused = TUNING_KEYS if values.get("freeze") else set()
    if "schedule" in values:
        unused = unused | {key for key, kinds in SCHEDULE_KEYS.items() if values["schedule"] not in kinds}
    return unused | (STEERED_BY_VAL if values.get("folds") else set())


def length_of(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(min|[smhdw])", text)
    if not match:
        raise VisionError(f"'{text}' is not a length of time with a unit. Write it as 90s, 30m, 12h, 7d or 2w.")
    return min(timedelta(seconds=float(match[1]) * _UNITS[match[2]]), timedelta(days=36_500))


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Tables as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= {f"{key}.{k}": v for k, v in flattened(value).items()} if isinstance(value, dict) else {key: value}
    return flat


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Lay one set of values over another, dropping from the lower whatever would undo the upper."""
    preset = "augment" in top or (isinstance(search := top.get("search"), dict) and "augment" in search)
    beaten = unused_keys(top) | (SINGLE_AUGMENTATIONS if preset else set())
    merged = {key: value for key, value in base.items() if key not in beaten}
    for key, value in top.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    return merged


def shares_of(split: str) -> tuple[float, float, float]:
    """'80/20' as (0.8, 0.2, 0.0)."""
    if re.fullmatch(r"\d+(\.\d+)?(/\d+(\.\d+)?){1,2}", split):
        train, val, test = [*map(float, split.split("/")), 0.0][:3]
        if train and val and abs(train + val + test - 100) < 1e-6:
            return train / 100, val / 100, test / 100
    raise ValueError("expected train/val/test percentages that add up to 100, such as 70/15/15 or 80/20")


def validate[Model: BaseModel](model: type[Model], values: Mapping[str, Any], what: str = "option") -> Model:
    """Validate, and turn the first complaint into one sentence."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
    key, reason = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        raise VisionError(f"Unknown {what} '{key}'.{known_options(key, model.model_fields)}")
    if first["type"] == "missing":
        raise VisionError(f"The {what} '{key}' is required.")
    if not key:
        raise VisionError(f"{reason}.")
    raise VisionError(f"Bad {what} {key} = {first['input']!r}: {reason[0].lower()}{reason[1:]}.")


def known_options(key: str, known: Collection[str]) -> str:
    return did_you_mean(key, known) or f" The options are: {', '.join(known) or 'none'}."


def data_spec_of(config: Mapping[str, Any]) -> DataSpec:
    return validate(DataSpec, {key: value for key, value in config.items() if key in DataSpec.model_fields})


def divide_sweep(values: Mapping[str, Any]) -> tuple[SweepOptions, dict[str, Any]]:
    """A sweep's own options, and the training options that its trials share."""
    own = {key: value for key, value in values.items() if key in SweepOptions.model_fields}
    return validate(SweepOptions, own), {key: value for key, value in values.items() if key not in own}


def choices_of(value: Any) -> list[Any]:
    """A list as it is, or text split at the commas that are outside brackets."""
    if isinstance(value, str):
        return [part.strip() for part in re.split(r",(?![^\[]*\])", value)]
    return list(value) if isinstance(value, list | tuple) else [value]


def absolute_data(data: str, elsewhere: bool = False) -> str:
    """A URL as it is, and a path made absolute once it is known to exist."""
    if "://" in data:
        if not data.startswith(("s3://", "file://")):
            raise VisionError("--data takes a path or an s3:// URL. Download the data first, and give its path.")
        if "@" in data.split("/")[2]:
            raise VisionError("--data would be stored with its password. Use the AWS_* variables instead.")
        return data
    path = os.path.abspath(os.path.expanduser(data))
    if not exists(path):
        hint = f" If only the workers have it, use {quoted('--data', f'file://{path}')}" if elsewhere else ""
        raise VisionError(f"{data} does not exist. Expected a folder of images, an archive or a label table.{hint}")
    return path


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML config. Its relative paths start from the file's own folder."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise VisionError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise VisionError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise VisionError(f"{path} is not valid TOML: {error}.") from None
    for key in ("data", "init"):
        value = values.get(key)
        if isinstance(value, str) and value and "://" not in value:
            beside = path.parent / os.path.expanduser(value)
            if key == "data" or (exists(beside) and beside.is_file()):
                values[key] = str(beside)
    return values
