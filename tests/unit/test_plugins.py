import gzip
import inspect
import json
import socket
import struct
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
import torch
from filelock import FileLock, Timeout
from safetensors.torch import load, save
from sklearn.linear_model import RidgeClassifier
from torchvision import datasets

import vision_cli
from support.engine import fit, plan_of
from support.images import colour_folder
from support.shell import install
from vision_cli import DataSummary, Predictor, Sample, VisionError, check_plugin, dataset_plugin, samples_from_torch
from vision_cli.authoring.summary import example_config, example_network
from vision_cli.inference.model_file import read_info
from vision_cli.registry import discovery

MODEL = """
from torch import nn
from vision_cli import model_plugin
@model_plugin(img_size=4, epochs=1)
def mine(num_classes: int):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, num_classes))
"""
ENTRY = "[vision_cli.models]\nmine = {}:mine"
QUICK = ["resnet_small", "lenet5", "cifar_cnn", "mlp", "shapes"]


def built_ins():
    return [plugin.name for plugin in discovery.installed() if plugin.kind == "model" and "framework" in plugin.package]


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in built_ins() if n not in QUICK)]
)
def test_every_built_in_passes_the_check(name):
    assert len(check_plugin(name)) >= 4


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("softmax", "returns logits: The model returns probabilities"),
        ("relu", "never negative"),
        ("sigmoid", "never negative"),
        ("ten classes", "size the last layer from num_classes"),
        ("inline", "forward makes a new Linear"),
        ("unused", "No gradient reaches spare.weight"),
        ("list", "A loaded copy gives other outputs"),
        ("dropout", "One input gives two outputs"),
        ("blind", "cannot tell 6 images apart"),
    ],
)
def test_the_check_catches_each_classic_slip(kind, message):
    with pytest.raises(VisionError, match=message):
        check_plugin("slip", kind=kind)


def test_the_check_runs_from_the_command_line_and_on_datasets(fresh):
    assert fresh.run("plugins", "check", "slip").code == 1
    assert all(check["problem"] is None for check in fresh.json("plugins", "check", "patients", "-D", "late=true"))

    @dataset_plugin()
    def restless():
        yield from samples_from_torch([(np.random.default_rng().random((4, 4)), n % 2) for n in range(8)])

    with pytest.raises(VisionError, match="8 samples differed"):
        check_plugin(restless)


def test_a_torch_dataset_becomes_samples_unless_it_is_random():
    tensors = torch.utils.data.TensorDataset(torch.rand(6, 3, 8, 8), torch.arange(6) % 2)
    samples = list(samples_from_torch(tensors, "train", ["cat", "dog"]))
    assert [(s.label, s.split) for s in samples] == [("cat", "train"), ("dog", "train")] * 3
    assert torch.equal(samples[4].image(), tensors[4][0])
    with pytest.raises(VisionError, match="random transforms"):
        next(samples_from_torch(datasets.FakeData(4, (3, 8, 8), transform=lambda _: torch.rand(3, 8, 8))))


@pytest.mark.parametrize("blocks", ["pooled", "strided"])
@pytest.mark.parametrize(("size", "channels"), [(4, 1), (7, 3), (33, 1), (224, 3)])
def test_resnet_small_takes_any_size(blocks, size, channels):
    plugin = discovery.load("model", "resnet_small")
    config = example_config(plugin, {"blocks": blocks}, img_size=size, channels=channels)
    assert example_network(plugin, config, 5).probe().shape == (2, 5)


def test_a_deprecated_timm_name_means_the_weights_that_replaced_it():
    config = example_config(discovery.load("model", "timm"), {"arch": "mobilenetv3_large_100_miil"})
    assert (config.model["arch"], config.std) == ("mobilenetv3_large_100.miil_in21k_ft_in1k", [1, 1, 1])


def test_a_timm_model_is_restored_with_the_layers_that_its_download_had(monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    plugin = discovery.load("model", "timm")
    downloaded, restored = (plugin.function(2, 3, 64, restoring, "fbnetc_100") for restoring in (False, True))
    assert repr(restored) == repr(downloaded)


def test_resnet_small_s_defaults_suit_the_data():
    plugin, cifar = discovery.load("model", "resnet_small"), DataSummary(10, 45_000, 32, 3)
    many, few = (
        example_config(plugin, {}, cifar),
        example_config(plugin, {}, replace(cifar, train_images=250, side=400)),
    )
    assert (many.img_size, few.img_size) == (32, 64)
    assert few.epochs > 5 * many.epochs
    assert few.batch_size < many.batch_size / 4


def test_show_counts_the_tutorial_net_s_parameters_and_flops(fresh):
    about = fresh.json("plugins", "show", "cifar_cnn")
    assert about["parameters"] == 62_006
    assert about["layers"][0] == {
        "name": "features.0",
        "type": "Conv2d",
        "output": [6, 28, 28],
        "parameters": 456,
        "flops": 2 * 450 * 784,
    }
    assert about["flops"] == sum(layer["flops"] for layer in about["layers"])
    assert "relu | gelu | tanh | sigmoid" in fresh("plugins", "show", "mlp", "-P", "widths=8,4")


def test_a_linear_model_stays_under_70_percent_on_shapes():
    plan = plan_of(dataset="shapes", img_size=32)
    (x, y), held_out = (
        (plan.pixels.take(r).reshape(len(r), -1) / 255, plan.dataset.targets[r]) for r in map(plan.dataset.rows, (0, 2))
    )
    assert RidgeClassifier(300).fit(x, y).score(*held_out) < 0.7


def test_loading_one_plugin_imports_no_other_and_a_broken_one_breaks_only_itself(extra_site, fresh, colours):
    install(extra_site, "broken", "raise RuntimeError('oops')", "[vision_cli.datasets]\nbroken = broken:x")
    errors = {plugin["name"]: plugin["error"] for plugin in fresh.json("plugins", "list") if plugin["error"]}
    assert errors == {"broken": "The dataset plugin 'broken' from broken failed to import: RuntimeError: oops"}
    assert plan_of(colours).config.dataset == "folder"
    code = "import sys; from vision_cli.registry.discovery import load; load('dataset', 'shapes'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in modules if name.startswith("vision_plugins.datasets.")] == [
        "vision_plugins.datasets.shapes"
    ]


def test_two_packages_with_one_name_are_both_named(extra_site, fresh):
    for package in ("first", "second"):
        install(extra_site, package, MODEL, ENTRY.format(package))
    assert "first and second both provide" in fresh.refuses("submit", "train", "--plugin", "mine")


@pytest.mark.parametrize(("old", "new", "how"), [("ReLU", "Tanh", "other outputs"), ("8", "9", "no longer fit")])
def test_a_plugin_edited_since_is_caught_on_load(extra_site, colours, tmp_path, old, new, how):
    install(extra_site, "edited", MODEL, ENTRY.format("edited"))
    path = fit(colours, plugin="mine").save(tmp_path / "m")
    assert Predictor(path).classes == ["blue", "green", "red"]
    (extra_site / "edited.py").write_text(
        MODEL.replace(f" {old}", f" {new}").replace(f"({old}", f"({new}").replace(f".{old}", f".{new}")
    )
    del sys.modules["edited"]
    with pytest.raises(VisionError, match=f"'mine' has changed since .*{how}"):
        Predictor(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"plugin": "os:system"}, "No model plugin is named 'os:system'"),
        ({"plugin": "timm", "options": {"arch": "hf-hub:someone/model"}}, "timm has no model"),
        ({"format": 99}, "newer vision-cli"),
        ({"classes": None}, "damaged"),
    ],
)
def test_a_model_file_can_name_only_what_is_installed(colours, tmp_path, change, message):
    record = fit(colours)
    info = record.plan.info.model_dump() | change
    (tmp_path / "m").write_bytes(save(load(record.files["best"]), {"vision_cli": json.dumps(info)}))
    with pytest.raises(VisionError, match=message):
        Predictor(tmp_path / "m")


def test_mnist_is_read_through_torchvision_and_a_failed_download_says_where_files_go(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "mirrors", [f"file://{tmp_path}/nowhere/"])
    with pytest.raises(VisionError, match=f"train-images-idx3-ubyte.gz.* put them in {tmp_path}/MNIST/raw"):
        plan_of(tmp_path, dataset="mnist")
    for name, count in (("train", 40), ("t10k", 10)):
        images = np.random.default_rng(count).bytes(count * 784)
        files = {"images-idx3": struct.pack(">4I", 0x803, count, 28, 28) + images}
        files["labels-idx1"] = struct.pack(">2I", 0x801, count) + bytes(n % 10 for n in range(count))
        for kind, data in files.items():
            (tmp_path / f"MNIST/raw/{name}-{kind}-ubyte.gz").write_bytes(gzip.compress(data))
    monkeypatch.setattr(datasets.MNIST, "resources", [(name, None) for name, _ in datasets.MNIST.resources])
    plan = plan_of(tmp_path, plugin="resnet_small")
    assert (plan.config.dataset, plan.config.img_size, plan.config.channels, plan.config.hflip) == (
        "mnist",
        28,
        1,
        False,
    )
    assert plan.dataset.classes == list("0123456789")
    assert np.bincount(plan.dataset.splits).tolist() == [30, 10, 10]


def test_a_download_keeps_other_runs_out_and_does_not_wait_for_ever(tmp_path, monkeypatch):
    def download(_self):
        with pytest.raises(Timeout):
            FileLock(tmp_path / ".download.lock").acquire(timeout=0)
        raise TimeoutError(f"after {socket.getdefaulttimeout()} s")

    monkeypatch.setattr(datasets.MNIST, "download", download)
    with pytest.raises(VisionError, match="Could not download MNIST") as failure:
        plan_of(tmp_path, dataset="mnist")
    assert (str(failure.value.__cause__), socket.getdefaulttimeout()) == ("after 60.0 s", None)


@pytest.mark.parametrize(
    ("name", "kind", "count"), [("cifar10", datasets.CIFAR10, 10), ("cifar100", datasets.CIFAR100, 100)]
)
def test_cifar_is_read_through_torchvision(tmp_path, monkeypatch, name, kind, count):
    import pickle

    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    (folder := tmp_path / kind.base_folder).mkdir()
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: [f"c{n}" for n in range(count)]}))
    for seed, (file, _) in enumerate(kind.train_list + kind.test_list):
        planes = np.random.default_rng(seed).integers(50, size=(2 * count, 3, 1024), dtype=np.uint8) + np.uint8(
            [[200], [0], [0]]
        )
        (folder / file).write_bytes(
            pickle.dumps({"data": planes.reshape(-1, 3072), "fine_labels": list(range(count)) * 2})
        )
    plan = plan_of(tmp_path, plugin="resnet_small")
    assert (plan.config.dataset, len(plan.dataset.classes), plan.config.hflip) == (name, count, True)
    assert plan.info.preprocessing.mean == pytest.approx([0.88, 0.1, 0.1], abs=0.01)


TYPED = """
{future}
from typing import TYPE_CHECKING
from vision_cli import model_plugin
import sample_plugins
if TYPE_CHECKING:
    from decimal import Decimal
    from torch import nn
@model_plugin(img_size=8, epochs=1)
def mine(num_classes: Decimal, width: {option} = 4) -> nn.Module:
    return sample_plugins.tiny(num_classes, 3, width)
"""


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_only_the_annotations_of_options_need_to_resolve(extra_site, colours, future):
    install(extra_site, "typed", TYPED.format(future=future, option="int"), ENTRY.format("typed"))
    assert fit(colours, plugin="mine", model={"width": "6"}).weights()["head.weight"].shape == (3, 6)
    (extra_site / "typed.py").write_text(TYPED.format(future=future, option="list[Decimal] | None"))
    del sys.modules["typed"]
    with pytest.raises(VisionError, match=r"option 'width' of the plugin 'mine' cannot be resolved.*Decimal"):
        plan_of(colours, plugin="mine")


def test_the_public_api_can_be_inspected():
    members = [getattr(vision_cli, name) for name in vision_cli.__all__ if name != "VisionError"]
    members += [method for kind in members for _, method in inspect.getmembers(kind, inspect.isfunction)]
    assert all(map(inspect.signature, members))


def test_a_model_that_its_library_has_changed_names_the_library_and_both_versions(tmp_path):
    options = {"plugin": "timm", "model": {"arch": "test_resnet", "pretrained": False}, "epochs": 1}
    record = fit(colour_folder(tmp_path / "d", 3), **options)
    info, path = read_info(record.save(tmp_path / "m")).model_dump(), tmp_path / "other"
    assert info["versions"] == {"timm": version("timm")}

    def complaint(stated, of_run=None):
        changed = info | {"versions": stated, "probe": [value + 1 for value in info["probe"]]}
        path.write_bytes(save(load(record.files["best"]), {"vision_cli": json.dumps(changed)}))
        with pytest.raises(VisionError) as error:
            Predictor(path, versions=of_run)
        return str(error.value)

    for said in (complaint({"timm": "1.0.22"}), complaint({}, {"timm": "1.0.22"})):
        assert f"written with timm 1.0.22, and with timm {version('timm')}" in said
        assert "pip install timm==1.0.22" in said
    assert "does not say which timm wrote it" in complaint({})
    assert "The plugin 'timm' has changed" in complaint(info["versions"])


def test_labels_that_are_no_classes_are_refused():
    @dataset_plugin()
    def gaps():
        yield from (Sample(np.full((4, 4), n, np.uint8), label) for n, label in enumerate([0, 1, np.float32("nan")]))

    with pytest.raises(VisionError, match="gives NaN as the label of #0000002"):
        check_plugin(gaps)
    with pytest.raises(VisionError, match=r"Item 1 of the Dataset has the label 0\.2"):
        list(samples_from_torch([(np.zeros((4, 4)), label) for label in torch.tensor([1.0, 0.2])]))
