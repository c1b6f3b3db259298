import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, models

from support.engine import dataset_of, fit
from support.images import colour_folder, put
from support.shell import ROOT
from vision_cli import Predictor, find_images
from vision_cli.data import decode

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def test_on_real_photos_predict_gives_the_recorded_labels(vision, real_data):
    run = vision.train("--data", real_data / "trashnet", "--epochs", 1, "--img-size", 24, plugin="resnet_small")
    recorded = vision.client.predictions(run["id"], "test")
    predicted = vision.json("predict", run["id"], *(real_data / "trashnet" / row["sample"] for row in recorded))
    assert len({row["predicted"] for row in recorded}) > 1
    assert [row["label"] for row in predicted] == [row["predicted"] for row in recorded]


def test_the_gpu_recipe_runs_on_a_cpu_too(vision, colours):
    words = ("--config", EXAMPLES / "cifar10_94.toml", "--data", colours, "--dataset", "folder", "--epochs", 1)
    assert vision.json("submit", "train", *words)["config"]["model"]["width"] == 128


def test_the_dogs_and_cats_recipe_runs_on_any_folder_named_that_way(vision, tmp_path):
    put(tmp_path, *(f"{label}.{number}.jpg" for label in ("red", "blue") for number in range(10)))
    run = vision.json("submit", "train", "--config", EXAMPLES / "dogs_cats.toml", "--data", tmp_path, "--img-size", 64)
    assert (run["classes"], run["metrics"]["test_accuracy"]) == (["blue", "red"], 1)


def test_the_audit_finds_trashnet_s_conflicts_and_recompressed_copies(fresh, real_data, tmp_path):
    report = fresh.json("data", "check", real_data / "trashnet")
    assert len([group for group in report["conflicting_labels"] if group in report["exact_duplicates"]]) == 3
    originals = sorted(shutil.copytree(real_data / "trashnet", tmp_path / "d").glob("*/*"))[::5]
    for path in originals:
        Image.open(path).reduce(2).save(f"{path}.copy.jpg", quality=50)
    groups = fresh.json("data", "check", tmp_path / "d")["duplicates"]
    assert sum(f"{path}.copy.jpg" in group for group in groups for path in group) >= 0.95 * len(originals)


def test_digits_and_video_frames_lose_nothing_and_clean_sets_get_no_groups(real_data, tmp_path):
    for split in ("train", "test"):
        digits = datasets.MNIST(real_data / "torchvision", split == "train")
        for number in range(3000):
            (folder := tmp_path / "digits" / split / str(digits[number][1])).mkdir(parents=True, exist_ok=True)
            digits[number][0].save(folder / f"{number}.png")
    for split in ("train", "val", "test"):
        for number, path in enumerate(sorted((real_data / "camvid" / split).iterdir())):
            (folder := tmp_path / "road" / split / str(number // 10 % 2)).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder)
    assert dataset_of(tmp_path / "road").skipped == []
    for data in (tmp_path / "digits", real_data / "hymenoptera", real_data / "trashnet"):
        dataset = dataset_of(data)
        assert (dataset.skipped, dataset.origin.grouped_by) == ([], None)


def test_every_real_format_decodes_and_twins_agree(real_data):
    tree = find_images(real_data / "formats")
    pictures = {
        name: decode.decode(decode.read(path), decode.DecodeRule(32, 3)).astype(int)
        for parts in tree.folders
        for path, name in tree.files(parts)
    }
    assert (len(pictures), tree.skipped) == (220, [])
    twins = [(f"exif-orientation/Landscape_{n}.jpg", "exif-orientation/Landscape_1.jpg") for n in range(9)]
    twins += [(f"pillow/hopper.{kind}", "pillow/hopper.bmp") for kind in ("jpg", "gif", "webp", "avif", "Lab.tif")]
    twins += [
        ("pillow/16bit.MM.cropped.tif", "pillow/16bit.deflate.tif"),
        ("pngsuite/basi6a16.png", "pngsuite/basn6a16.png"),
    ]
    twins += [("pillow/tiff_16bit_RGB.tiff", "pillow/tiff_16bit_RGB_target.png")]
    assert [pair for pair in twins if np.abs(pictures[pair[0]] - pictures[pair[1]]).mean() > 5] == []
    assert np.ptp(pictures["pillow/16bit.cropped.tif"]) > 150


@pytest.mark.parametrize("arch", ["alexnet", "googlenet", "densenet121", "squeezenet1_1"])
def test_torchvision_s_classics_train_from_scratch_and_load_again(tmp_path, arch):
    record = fit(
        colour_folder(tmp_path / "d", 4), plugin="torchvision", model={"arch": arch, "pretrained": False}, epochs=1
    )
    assert Predictor(record.save(tmp_path / "m")).classes == ["blue", "green", "red"]


def test_torchvision_s_weights_are_loaded_with_their_own_preprocessing(tmp_path, monkeypatch):
    """Random weights stand in for the download, in the place where torchvision keeps it."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)
    weights = models.googlenet(init_weights=False).state_dict()
    torch.save(weights, folder / models.GoogLeNet_Weights.DEFAULT.url.rpartition("/")[2])
    record = fit(colour_folder(tmp_path / "d", 3), plugin="torchvision", model={"arch": "googlenet"}, freeze=True)
    shutil.rmtree(folder)
    network = Predictor(record.save(tmp_path / "m")).network
    assert torch.equal(network.module.conv1.conv.weight, weights["conv1.conv.weight"])
    assert network.module.transform_input
    assert (network.info.preprocessing.size, network.info.preprocessing.mean) == (224, [0.485, 0.456, 0.406])
