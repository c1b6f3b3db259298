"""Exporting a model, and proving that the export predicts what the original does."""

import json
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from vision_cli.data import decode
from vision_cli.data.scratch import scratch_for
from vision_cli.data.seen import Seen
from vision_cli.errors import VisionError
from vision_cli.inference.model_file import ModelInfo, Versions
from vision_cli.inference.predictor import Predictor
from vision_cli.inference.weights import dumps, library_versions, read_weights
from vision_cli.paths import exists

FORMATS = ("safetensors", "onnx")
_TOLERANCE = 1e-3


class _Standalone(nn.Module):
    """uint8 RGB images in, probabilities out."""

    def __init__(self, module: nn.Module, info: ModelInfo) -> None:
        super().__init__()
        self.module, self.grey, self.temperature = module, info.preprocessing.channels == 1, info.temperature
        mean, std = (
            torch.tensor(values).view(-1, 1, 1) for values in (info.preprocessing.mean, info.preprocessing.std)
        )
        self.scale, self.offset = nn.Buffer(1 / (255 * std)), nn.Buffer(-mean / std)

    def forward(self, images: Tensor) -> Tensor:
        x = images.permute(0, 3, 1, 2).contiguous().float()
        if self.grey:  # Pillow's own integer formula, which float32 holds exactly.
            x = ((19595 * x[:, :1] + 38470 * x[:, 1:2] + 7471 * x[:, 2:] + 32768) / 65536).floor()
        logits: Tensor = self.module(x * self.scale + self.offset)
        return (logits / self.temperature).softmax(1)


def export(
    model_file: Path, output: Path, kind: str | None = None, versions: Versions | None = None, seen: Seen | None = None
) -> float:
    """Write the export only if it passes its check. Returns the largest gap between their probabilities.

    Only with `seen` does the file say which images made the model.
    """
    named = output.suffix.lower().lstrip(".")
    kind = kind or named
    if kind not in FORMATS or (named in FORMATS and named != kind):
        raise VisionError(f"Give --format {' or '.join(FORMATS)}, and an --output that ends in the same.")
    if not (exists(output.parent) and output.parent.is_dir()) or output.is_dir():
        raise VisionError(f"Cannot write {output}. Give --output a file name in a folder that exists.")
    if kind == "onnx" and seen is not None:
        raise VisionError("--keep-hashes is for safetensors. An ONNX file never holds hashes.")
    if kind == "onnx":
        _require_onnx()
    predictor = Predictor(model_file, "cpu", versions=versions)
    images = _trial_images(predictor.network.info.preprocessing.size)
    expected = predictor.probabilities(images)
    with scratch_for(output) as scratch:
        if kind == "onnx":
            run = _write_onnx(Predictor(model_file, "cpu"), scratch)
        else:
            info = predictor.network.info.model_copy(update={"versions": library_versions(predictor.network.module)})
            scratch.write_bytes(dumps(read_weights(model_file), info, seen))
            run = Predictor(scratch, "cpu").probabilities
        # In two batches of unlike length, neither the one that was traced.
        gap = float(np.abs(np.concatenate([run(images[:1]), run(images[1:])]) - expected).max())
        if not gap <= _TOLERANCE:
            raise VisionError(
                f"The export's probabilities differ from `predict` by {gap:.3g}, so nothing was written. The "
                "model may branch on its input, or use an operation that ONNX computes differently."
            )
    return gap


def _require_onnx() -> None:
    if all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        return
    cure = "In the checkout: pip install '.[onnx]'"
    if sys.version_info >= (3, 15):
        raise VisionError(
            "ONNX export needs ONNX Runtime, which has no build for Python 3.15 yet. Export from a Python 3.14 "
            f"environment, which sees the same runs. {cure}"
        )
    raise VisionError(f"ONNX export needs the onnx extra. {cure}")


def _trial_images(size: int) -> NDArray[np.uint8]:
    """Patterns from smooth to noisy."""
    random = np.random.default_rng(0)
    grids = (random.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (1, 2, 4, 8, 16, size))
    return np.array([Image.fromarray(grid).resize((size, size), Image.Resampling.BICUBIC) for grid in grids])


def _write_onnx(predictor: Predictor, path: Path) -> Callable[[NDArray[np.uint8]], Any]:
    import onnxruntime

    info = predictor.network.info
    prepare, module = info.preprocessing, predictor.network.module
    predictor.network.use_layout(torch.contiguous_format)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(StringIO()):
            program = torch.onnx.export(
                _Standalone(module, info).eval(),
                (torch.zeros(3, prepare.size, prepare.size, 3, dtype=torch.uint8),),
                input_names=["images"],
                output_names=["probabilities"],
                dynamic_shapes=[{0: torch.export.Dim("batch")}],
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise VisionError(f"torch cannot put this model into ONNX: {cause}. Use --format safetensors.") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    resize = {
        "size": prepare.size,
        "filter": "bilinear",
        "draft": decode.draft_size(prepare.size),
        "reducing_gap": decode.REDUCING_GAP,
        "background": decode.BACKGROUND,
        "value_range": prepare.value_range,
    }
    program.model.metadata_props.update(classes=json.dumps(info.classes), resize=json.dumps(resize))
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]
