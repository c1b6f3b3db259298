import json
from types import SimpleNamespace

import numpy as np
import pytest

from support.engine import fit
from support.shell import install, need_onnx
from vision_cli import Predictor
from vision_cli.inference import export

MOODY = """
import torch
from sample_plugins import Tiny
from vision_cli import model_plugin
class Moody(Tiny):
    def forward(self, x):
        return super().forward(x) * (-1 if torch.compiler.is_exporting() else 1)
@model_plugin(img_size=8, epochs=2)
def moody(num_classes: int):
    return Moody(num_classes, 3, 4, lambda step: None)
"""


@pytest.mark.parametrize("channels", [3, 1])
def test_onnx_takes_uint8_rgb_batches_of_any_length_and_gives_calibrated_probabilities(fresh, tmp_path, channels):
    onnxruntime = need_onnx()
    record = fit(
        plugin="resnet_small", dataset="shapes", dataset_options={"count": 900, "size": 16}, epochs=2, channels=channels
    )
    predictor = Predictor(model := record.save(tmp_path / "m.safetensors"))
    assert predictor.network.info.temperature != 1
    fresh("export", model, "--format", "onnx", "--output", tmp_path / "m.onnx")
    session, images = (
        onnxruntime.InferenceSession(tmp_path / "m.onnx"),
        np.stack(record.plan.dataset.catalog.images[::20]),
    )
    for batch in (images[:1], images):
        assert np.allclose(session.run(None, {"images": batch})[0], predictor.probabilities(batch), atol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert (json.loads(metadata["classes"]), json.loads(metadata["resize"])["size"]) == (predictor.classes, 16)
    assert b"resnet_small.py" not in (tmp_path / "m.onnx").read_bytes()


def test_an_export_that_differs_from_predict_is_not_written(fresh, extra_site, colours, tmp_path):
    need_onnx()
    install(extra_site, "moody", MOODY, "[vision_cli.models]\nmoody = moody:moody")
    model = fit(colours, plugin="moody").save(tmp_path / "m.safetensors")
    (output := tmp_path / "m.onnx").write_text("the last good export")
    assert "differ from `predict`" in fresh.refuses("export", model, "-o", output)
    assert output.read_text() == "the last good export"


def test_a_safetensors_export_predicts_by_itself(vision, trained, colours, tmp_path):
    vision("export", trained["id"], "--format", "safetensors", "--output", tmp_path / "m.safetensors")
    assert vision.json("predict", tmp_path / "m.safetensors", colours) == vision.json("predict", trained["id"], colours)
    assert "ends in the same" in vision.refuses(
        "export", trained["id"], "--format", "onnx", "-o", tmp_path / "m.safetensors"
    )


@pytest.mark.parametrize(("python", "cure"), [((3, 14), "pip install '.[onnx]'"), ((3, 15), "from a Python 3.14")])
def test_without_onnx_runtime_the_cure_suits_the_python(vision, trained, tmp_path, monkeypatch, python, cure):
    monkeypatch.setattr(export, "find_spec", lambda name: name != "onnxruntime")
    monkeypatch.setattr(export, "sys", SimpleNamespace(version_info=python))
    assert cure in vision.refuses("export", trained["id"], "-o", tmp_path / "m.onnx")
