"""Coming back with more data: the split is kept, and the models are compared on the same images."""

import re
import shutil

import httpx2
import pytest
from PIL import ImageOps
from safetensors import safe_open

from support.images import colour_folder, photo, put
from support.shell import until


def held_out(shell, run, split="test"):
    return {row["sample"] for row in shell.client.predictions(run["id"], split)}


def test_the_split_outlasts_new_images_a_new_class_fixed_labels_and_a_move(either, tmp_path):
    either.worker()
    data = colour_folder(tmp_path / "week1", classes=["red", "green"])
    first = either.train("--data", data)
    test, val = held_out(either, first), held_out(either, first, "val")
    data = colour_folder(data.rename(tmp_path / "week2"), 26)
    fixed = min(name for name in test if name.startswith("red"))
    (data / fixed).rename(data / "green/fixed.png")
    assert either.json("data", "check", data)["split_from"] == first["id"]
    second = either.train("--data", data, "--folds", 2, "--epochs", 1)
    third = either.train("--data", data)
    assert (first["split_from"], second["split_from"], third["split_from"]) == (None, first["id"], second["id"])
    assert f"The split of run {first['id']} is kept, and only the 38 new images" in either("runs", "logs", second["id"])
    old = {f"{name}/{n}.png" for name in ("red", "green") for n in range(20)} | {"green/fixed.png"}
    assert held_out(either, second) == held_out(either, third)
    assert held_out(either, third) & old == test - {fixed} | {"green/fixed.png"}
    assert held_out(either, third, "val") & old == val
    assert third["counts"] == pytest.approx({"train": 54, "val": 12, "test": 12, "skipped": 0}, abs=1)


def test_a_changed_split_or_grouping_starts_afresh_and_split_from_overrides(vision, tmp_path):
    data = put(tmp_path, *(f"{name}/afresh{n}.png" for name in ("red", "blue") for n in range(20)))
    first = vision.train("--data", data, "--split", "60/20/20")

    def planned(*words):
        return vision.run("submit", "train", "--plugin", "tiny", "--data", data, "--dry-run", *words).err

    assert f"new split, because --split differs from that of run {first['id']}" in planned()
    assert "because the grouping differs" in planned("--split", "60/20/20", "--group-by", r"afresh(\d)")
    assert "new split, as asked" in planned("--split", "60/20/20", "--split-from", "none")
    assert "24 train, 8 val, 8 test" in planned("--split-from", first["id"])
    assert "was not split 80/20" in planned("--split-from", first["id"], "--split", "80/20")
    assert "There is no run 9999" in planned("--split-from", 9999)


def test_two_runs_are_compared_on_what_neither_has_seen_with_today_s_labels(vision, tmp_path):
    names = [f"{name}/week{n}.png" for name in ("red", "green", "blue") for n in range(50)]
    data = put(tmp_path / "d", *(name for name in names if "4" not in name))
    weak = vision.train("--data", data, "--lr", 1e-7, "--epochs", 1)
    strong = vision.train("--data", put(data, *names), "--epochs", 4)
    test = sorted(held_out(vision, strong))
    assert held_out(vision, weak) < set(test)
    (data / test[0]).rename(data / "red/relabelled.png")
    paths = [data / "red/relabelled.png", *(data / name for name in test[1:])]
    scores = [
        sum(
            row["label"] == path.parent.name
            for row, path in zip(vision.json("predict", run["id"], *paths), paths, strict=True)
        )
        / len(paths)
        for run in (weak, strong)
    ]
    paired = vision.json("runs", "compare", weak["id"], strong["id"])["paired"]
    assert (paired["images"], paired["accuracies"]) == (len(test), pytest.approx(scores))
    assert 0 < paired["low"] < paired["difference"] == pytest.approx(scores[1] - scores[0])
    assert f"Run {strong['id']} is better by" in vision("runs", "compare", strong["id"], weak["id"])
    page = httpx2.get(f"{vision.server('ui')}/compare?run={strong['id']}&run={weak['id']}", trust_env=False, timeout=60)
    assert f"Run {strong['id']} is better by" in page.text
    assert page.text.count('src="data:image/jpeg') == len(paired["changed"]) > 0

    same = vision.json("submit", "eval", strong["id"], "--data", data)
    assert "cannot tell them apart" in vision("runs", "compare", strong["id"], same["id"])
    shutil.rmtree(data)
    without_data = vision.json("runs", "compare", weak["id"], strong["id"])["paired"]
    assert without_data["images"] == weak["counts"]["test"]
    assert "cannot be read now" in without_data["notes"][0]


def test_a_class_that_is_added_to_train_alone_leaves_test_scores_comparable(vision, tmp_path):
    put(tmp_path, *(f"{s}/{c}/{n}.png" for s in ("train", "val", "test") for c in ("red", "green") for n in range(5)))
    old = vision.train("--data", tmp_path)
    new = vision.train("--data", put(tmp_path, *(f"train/blue/{n}.png" for n in range(5))))
    scored = vision.json("submit", "eval", old["id"], "--data", tmp_path)
    comparison = vision.json("runs", "compare", scored["id"], new["id"])
    assert (comparison["warnings"], comparison["paired"]["images"]) == ([], 10)
    assert "always wins" in vision.refuses(
        "submit", "train", "--plugin", "tiny", "--data", tmp_path, "--split-from", old["id"]
    )


def test_a_model_s_validation_images_are_no_test_even_through_an_export(vision, shells, tmp_path):
    data = put(
        tmp_path / "d", *(f"{s}/{c}/x{n}.png" for s in ("train", "test") for c in ("red", "blue") for n in range(20))
    )
    run = vision.train("--data", data, "--split", "60/20/20")
    expected = {name for name in held_out(vision, run) if name.startswith("test/")}
    plain, hashed = tmp_path / "plain.safetensors", tmp_path / "hashed.safetensors"
    vision("export", run["id"], "-o", plain)
    vision("export", run["id"], "-o", hashed, "--keep-hashes")
    with safe_open(plain, "np") as file:
        assert "vision_cli.trained_on" not in list(file.keys())
        assert not re.search(r"[^.\d]\d{15}", file.metadata()["vision_cli"])
    stranger = shells()
    for shell, model in ((vision, run["id"]), (vision, plain), (stranger, hashed)):
        scored = shell.json("submit", "eval", model, "--data", data)
        assert (held_out(shell, scored), scored["overlap_unknown"]) == (expected, False)
    assert "overlap unknown" in stranger("submit", "eval", plain, "--data", data)
    assert stranger.json("runs", "show", 2)["overlap_unknown"]


def test_copies_of_training_images_in_other_data_leave_an_evaluation_and_follow_init_into_train(vision, tmp_path):
    for seed in range(100, 160):
        for folder, image in (("old", photo(seed)), ("new", ImageOps.mirror(photo(seed)))):
            (tmp_path / folder / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / folder / "ab"[seed % 2] / f"{seed}.png")
    run = vision.train("--data", tmp_path / "old")
    scored = vision.json("submit", "eval", run["id"], "--data", tmp_path / "new")
    assert held_out(vision, scored) == held_out(vision, run)
    assert f"With {60 - run['counts']['test']} copies of images" in vision("runs", "show", scored["id"])
    assert held_out(vision, vision.train("--data", tmp_path / "new", "--init", run["id"])) <= held_out(vision, run)


def test_a_submitted_model_file_is_scored_as_it_was_and_goes_with_its_run(fresh, trained, colours, tmp_path):
    model = shutil.copy(trained["checkpoint"], tmp_path / "m.safetensors")
    run = fresh.json("submit", "eval", model, "--data", colours, "--queue", "later", "--detach")["id"]
    model.write_bytes(b"overwritten")
    fresh.worker("--queue", "later")
    assert fresh.client.wait(run).metrics["test_loss"] == pytest.approx(trained["metrics"]["test_loss"])
    until(lambda: fresh.client.workers()[0].run is None)
    fresh("runs", "delete", run, "--yes")
    assert list(fresh.home.glob("artifacts/uploads/*")) == []
