"""The model file: one safetensors file whose metadata says how to rebuild and feed the network.

Reading the metadata needs no torch.
"""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open

from vision_cli.data.decode import RULE_VERSION, DecodeRule
from vision_cli.errors import VisionError
from vision_cli.spec import MAX_IMG_SIZE

FORMAT = 1
METADATA_KEY = "vision_cli"
# Digests of the training images, so that no later run counts them as held out.
TRAINED_ON_KEY = "vision_cli.trained_on"
Versions = dict[str, str]  # By the library's name.


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True)

    size: int = Field(ge=1, le=MAX_IMG_SIZE)
    channels: Literal[1, 3]
    mean: list[float]
    std: list[float]
    value_range: tuple[float, float] | None = None
    decode_rule: int = RULE_VERSION

    @property
    def rule(self) -> DecodeRule:
        return DecodeRule(self.size, self.channels, self.value_range)


class ModelInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    task: Literal["classification"] = "classification"
    plugin: str
    options: dict[str, Any]
    classes: list[str]
    exclude_class: list[str] = []
    rename_class: dict[str, str] = {}
    preprocessing: Preprocessing
    temperature: float = Field(1.0, gt=0)
    probe: list[float] = []
    chosen_on: list[int] | None = None  # Digests of the validation images.
    overlap_unknown: bool = False  # It began from weights that came with no such record.
    versions: Versions = {}  # Of the model libraries that its layers come from.


def _metadata(path: Path) -> dict[str, str]:
    path.open("rb").close()  # safetensors reports every failure to open as a missing file.
    with safe_open(path, "np") as file:
        return file.metadata() or {}


def is_model_file(path: Path) -> bool:
    try:
        return METADATA_KEY in _metadata(path)
    except SafetensorError:
        return False
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> VisionError:
    return VisionError(f"Cannot read the model file {path}: {error.strerror or error}.")


def read_info(path: Path) -> ModelInfo:
    if path.suffix.lower() == ".onnx":
        raise VisionError(f"{path} is for ONNX runtimes. Here, give the run's id or its safetensors export.")
    try:
        values = json.loads(_metadata(path)[METADATA_KEY])
        if values["format"] > FORMAT or values["preprocessing"]["decode_rule"] > RULE_VERSION:
            raise VisionError(f"{path} was written by a newer vision-cli. Upgrade to use it.")
        return ModelInfo.model_validate(values)
    except OSError as error:
        raise _unreadable(path, error) from None
    except SafetensorError, KeyError, TypeError, ValueError:
        raise VisionError(
            f"{path} is damaged, or is not a vision-cli model file. To start training from other "
            "weights, give them to `submit train --init`."
        ) from None


def read_trained_on(path: Path) -> NDArray[np.uint64] | None:
    """None for an export that leaves the digests out."""
    with safe_open(path, "np") as file:
        names = file.keys()
        return np.asarray(file.get_tensor(TRAINED_ON_KEY)).view(np.uint64) if TRAINED_ON_KEY in names else None
