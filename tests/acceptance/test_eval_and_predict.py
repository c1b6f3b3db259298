import csv
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from sklearn import metrics as sk

from support.engine import fit
from support.images import colour_folder, put
from vision_cli import Client, Predictor, VisionError
from vision_cli.authoring.summary import example_config, example_network
from vision_cli.inference.explain import heat_map
from vision_cli.inference.filing import folder_names
from vision_cli.registry import discovery


def test_eval_on_the_run_s_own_split_gives_what_the_run_recorded(vision, trained):
    for words, split in (([], "test"), (["--on", "val"], "val")):
        scored = vision.json("submit", "eval", trained["id"], *words)
        assert scored["metrics"][f"{split}_loss"] == pytest.approx(trained["metrics"][f"{split}_loss"])
        assert scored["results"][split] == trained["results"][split]
    assert vision.json("submit", "eval", trained["id"], "--on", "train")["counts"]["train"] == 42
    assert "Precision" in vision("submit", "eval", trained["id"])


def test_eval_on_other_data_matches_classes_by_name_and_agrees_with_scikit_learn(vision, trained, tmp_path):
    data = put(tmp_path / "d", "red/a.png", "red/b.png", "green/a.png", "aardvark/a.png")
    shutil.copy(data / "red/a.png", data / "green/mislabelled.png")
    scored = vision.json("submit", "eval", trained["checkpoint"], "--data", data)
    assert scored["skipped"] == [{"path": "aardvark/a.png", "reason": "the model has no class 'aardvark'"}]
    rows = vision.json("runs", "predictions", scored["id"])
    labels, predicted = [row["label"] for row in rows], [row["predicted"] for row in rows]
    assert scored["metrics"]["test_accuracy"] == sk.accuracy_score(labels, predicted) == 0.75
    assert (
        scored["results"]["test"]["confusion"]
        == sk.confusion_matrix(labels, predicted, labels=trained["classes"]).tolist()
    )
    assert [row["sample"] for row in vision.json("runs", "predictions", scored["id"], "--wrong")] == [
        "green/mislabelled.png"
    ]
    assert "different data" in vision("runs", "compare", trained["id"], scored["id"])


def test_eval_never_tests_on_images_that_trained_or_chose_the_model(vision, trained, colours, tmp_path):
    scored = vision.json("submit", "eval", trained["id"], "--data", colours)
    assert (scored["counts"]["test"], scored["counts"]["skipped"]) == (9, 51)
    assert scored["results"]["test"] == trained["results"]["test"]
    held_out = put(tmp_path, *(row["sample"] for row in vision.client.predictions(trained["id"], "val")))
    assert (
        vision.json("submit", "eval", trained["id"], "--data", held_out)["results"]["val"] == trained["results"]["val"]
    )


def test_a_model_file_can_be_scored_on_its_training_images_when_asked(vision, trained, colours):
    run = vision.json("submit", "eval", trained["checkpoint"], "--data", colours, "--on", "train")
    assert run["counts"]["train"] == 60


def test_class_rules_follow_the_model_and_a_changed_split_is_named(vision, tmp_path):
    data = colour_folder(tmp_path / "a", 8)
    run = vision.train("--data", data, "--exclude-class", "green", "--rename-class", "red=warm")
    other = put(tmp_path / "b", "red/x.png", "green/x.png", "blue/x.png")
    assert [
        row["label"]
        for row in vision.client.predictions(vision.json("submit", "eval", run["id"], "--data", other)["id"])
    ] == ["blue", "warm"]
    assert "'red' counts as 'warm'" in vision.run("submit", "eval", run["id"], "--data", other).err
    assert "'red' is called 'warm'" in vision.refuses("submit", "eval", run["id"], "--exclude-class", "red")
    moved = data.rename(tmp_path / "moved")
    assert (
        vision.json("submit", "eval", run["id"], "--data", moved, "--on", "test")["results"]["test"]
        == run["results"]["test"]
    )
    gone = vision.client.predictions(run["id"], "test")[0]["sample"]
    (moved.rename(data) / gone).unlink()
    assert f"1 image removed, replaced or relabelled ({gone})" in vision.refuses("submit", "eval", run["id"])


def test_with_no_test_set_the_test_metrics_are_null(vision, colours):
    run = vision.train("--data", colours, "--split", "80/20")
    assert run["metrics"]["test_accuracy"] is None
    assert vision.json("submit", "eval", "latest")["counts"] == {"train": 0, "val": 12, "test": 0, "skipped": 0}


def test_predict_gives_what_the_run_recorded(vision, trained, colours):
    recorded = vision.json("runs", "predictions", trained["id"], "--on", "test")
    predicted = vision.json("predict", trained["id"], *(colours / row["sample"] for row in recorded), "-k", 2)
    assert [p["label"] for p in predicted] == [row["predicted"] for row in recorded]
    assert [p["confidence"] for p in predicted] == pytest.approx([row["confidence"] for row in recorded])
    assert all(len(p["top"]) == 2 and p["top"][0]["confidence"] >= p["top"][1]["confidence"] for p in predicted)


def test_one_bad_file_gets_an_error_row_in_every_format(vision, trained, tmp_path):
    put(tmp_path, "a_red.png", "deep/z_blue.png")
    (tmp_path / "bad.jpg").write_text("no")
    words = ("predict", trained["id"], tmp_path, tmp_path / "missing.png")
    assert [row.get("label") or row["error"][:12] for row in vision.json(*words)] == [
        "red",
        "not an image",
        "blue",
        "cannot be op",
    ]
    assert [row["label"] for row in csv.DictReader(io.StringIO(vision(*words, "--csv")))] == ["red", "", "blue", ""]
    assert "error: not an image" in vision(*words)
    assert vision.run("predict", trained["id"], tmp_path / "bad.jpg").code == 1


def test_a_model_file_predicts_with_no_database(shells, trained, colours, tmp_path):
    urls = {"VISION_BROKER_URL": "redis://127.0.0.1:1", "VISION_ARTIFACTS_URL": "unused"}
    shell = shells(VISION_DATABASE_URL="postgresql://127.0.0.1:1/none", **urls)
    assert (
        shell.json("predict", shutil.copy(trained["checkpoint"], tmp_path / "m.safetensors"), colours / "red/0.png")[0][
            "label"
        ]
        == "red"
    )
    assert not shell.home.exists()


def test_users_text_stays_text_in_terminals_and_spreadsheets(fresh, tmp_path, monkeypatch):
    hostile = "=cmd|[bold]\x1b[2J"
    data = put(
        tmp_path / "d",
        *(f"{label}/{colour}{n}.png" for label, colour in ((hostile, "red"), ("-1", "blue")) for n in range(9)),
    )
    model = fit(data, epochs=6).save(tmp_path / "m.safetensors")
    monkeypatch.chdir(put(tmp_path, "@red.png", "blue.png"))
    rows = list(csv.reader(io.StringIO(fresh("predict", model, "@red.png", "blue.png", "--csv"))))
    assert [row[:2] for row in rows[1:]] == [["'@red.png", "'=cmd|[bold]\\x1b[2J"], ["blue.png", "-1"]]
    assert "=cmd|[bold]\\x1b[2J" in fresh("predict", model, "@red.png")
    assert fresh.json("predict", model, "@red.png")[0]["label"] == hostile


def test_sorting_copies_never_overwrites_and_is_safe_to_repeat(vision, trained, tmp_path):
    put(tmp_path, "a/red.png", "b/red.png", "blue.png")
    Image.new("RGB", (8, 8), (120, 40, 120)).save(tmp_path / "between.png")
    (tmp_path / "bad.jpg").write_text("no")
    (tmp_path / "sorted/blue").mkdir(parents=True)
    (tmp_path / "sorted/blue/blue.png").write_text("already here")
    sure = {Path(p["path"]).name: p.get("confidence") for p in vision.json("predict", trained["id"], tmp_path)}
    least = (
        sure["between.png"]
        + min(
            p["confidence"]
            for p in vision.json("predict", trained["id"], tmp_path / "a", tmp_path / "b", tmp_path / "blue.png")
        )
    ) / 2

    def files():
        return {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    words = (
        "predict",
        trained["id"],
        tmp_path,
        "--sort-into",
        tmp_path / "sorted",
        "--min-confidence",
        least,
        "--explain",
        tmp_path / "heat",
    )
    assert [row.get("label") for row in vision.json(*words)] == [None, "unsure", "blue", "red", "red"]
    after = files()
    assert after.items() >= before.items()
    copies = {"_unreadable/bad.jpg": "bad.jpg", "_unsure/between.png": "between.png", "blue/blue (2).png": "blue.png"}
    copies |= {"red/red.png": "a/red.png", "red/red (2).png": "b/red.png"}
    assert all(after[f"sorted/{copy}"] == before[original] for copy, original in copies.items())
    assert len(after) == len(before) + 5 + 4
    vision(*words)
    assert files() == after


def test_every_class_gets_a_folder_of_its_own_inside_the_target():
    names = folder_names(["..", "a/b", "a_b", "Cat", "cat", "_unsure"])
    assert list(names.values()) == ["__", "a_b", "a_b (2)", "Cat", "cat (2)", "_unsure (2)"]


@pytest.mark.parametrize("plugin", ["resnet_small", "mlp"])
def test_the_heat_lies_on_the_evidence(tmp_path, plugin):
    import numpy as np

    def picture(seed, colour, left=None):
        random = np.random.default_rng(seed)
        pixels = random.integers(100, 140, (32, 32, 3), dtype=np.uint8)
        left = random.integers(24) if left is None else left
        pixels[2:10, left : left + 8] = colour
        return pixels

    for seed in range(80):
        (tmp_path / "d" / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(seed, [(255, 0, 0), (0, 0, 255)][seed % 2])).save(
            tmp_path / f"d/{'ab'[seed % 2]}/{seed}.png"
        )
    predictor = Predictor(fit(tmp_path / "d", plugin=plugin, epochs=10).save(tmp_path / "m"))
    heat = heat_map(predictor.network, picture(99, (255, 0, 0), 22), 0)
    assert heat[: len(heat) // 2].mean() > 1.3 * heat[len(heat) // 2 :].mean()


def test_the_python_api_does_what_the_commands_do(vision, colours):
    with vision.active():
        client = Client()
        run = client.train(plugin="tiny", data=colours, epochs=4, model={"width": 6}, tag="api")
        assert client.evaluate(run.id).metrics["test_accuracy"] == run.metrics["test_accuracy"]
        with pytest.raises(VisionError, match="failed: ValueError"):
            client.train(plugin="tiny", data=colours, model={"fault": "raise"})
    assert json.loads(json.dumps(client.runs(tag="api")[0].as_dict())) == vision.json("runs", "list", "--tag", "api")[0]
    path = colours / "red/0.png"
    inputs = [path, path.read_bytes(), Image.open(path)]
    assert len({round(p.confidence, 5) for p in client.predictor(run.id).predict(inputs)}) == 1
    with vision.active():
        assert client.train(init=run.id, data=colours, freeze=True).config["model"]["width"] == 6


def test_attention_is_not_taken_for_a_feature_map():
    options = {"arch": "swin_tiny_patch4_window7_224", "pretrained": False}
    plugin = discovery.load("model", "timm")
    network = example_network(plugin, example_config(plugin, options, img_size=224), 3)
    assert heat_map(network, network.probe_pixels()[0].numpy(), 0).shape == (8, 8)


def test_a_model_with_no_heat_map_says_so_and_still_has_a_report(vision, tmp_path):
    data = put(tmp_path / "d", *(f"{label}/{n}.png" for label in "ab" for n in range(20)))
    run = vision.train("--data", data, "-P", "kind=no gradient", plugin="slip")
    assert vision.client.predictions(run["id"], "test", wrong=True)
    assert b"data:image/jpeg" in vision.client.report(run["id"])
    assert "has no heat map" in vision.refuses("predict", run["id"], data, "--explain", tmp_path / "heat")


def test_the_installed_command_prints_all_of_its_result_and_nothing_else(fresh, tmp_path):
    data = colour_folder(tmp_path / "d", 3)
    record = fit(data, plugin="timm", model={"arch": "test_resnet", "pretrained": False}, epochs=1)
    words = ("predict", record.save(tmp_path / "m.safetensors"), data, "--json")
    process = fresh.start(*words, stdout=subprocess.PIPE, env={"PYTHONUNBUFFERED": ""})
    assert len(json.loads(process.communicate()[0])) == 9
    assert (process.returncode, process.log.read_text()) == (0, "")


def test_a_suggested_flag_is_safe_to_paste_and_a_class_forges_no_line(vision, tmp_path):
    classes = ["a$(touch X)", "A$(touch X)", "b\nRun 99 succeeded"]
    result = vision.run("submit", "train", "--plugin", "tiny", "--data", colour_folder(tmp_path / "d", 5, classes))
    [flag] = re.findall("To merge them: (.*)", result.err)
    pasted = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {flag}"], cwd=tmp_path, text=True)
    assert pasted.splitlines() == ["--rename-class", "a$(touch X)=A$(touch X)"]
    assert not (tmp_path / "X").exists()
    shown = [vision("runs", command, "latest") for command in ("show", "logs", "predictions")]
    for text in (result.err, *shown, vision("data", "check", tmp_path / "d")):
        assert "b\\nRun 99" in text
        assert "\nRun 99" not in text


def test_sorting_shortens_a_name_that_has_no_room_for_a_number(vision, trained, tmp_path):
    name = "red" + "é" * 123 + "x.png"
    rows = vision.json(
        "predict", trained["id"], put(tmp_path / "d", f"a/{name}", f"b/{name}"), "--sort-into", tmp_path / "s"
    )
    assert [Path(row["copy"]).name for row in rows] == [name, "red" + "é" * 122 + " (2).png"]


def test_the_summary_gives_the_baseline_where_one_class_is_large(vision, tmp_path):
    data = put(tmp_path, *(f"{'rare' if n < 10 else 'usual'}/{n}.png" for n in range(100)))
    said = vision("submit", "train", "--plugin", "tiny", "--data", data)
    assert "The baseline of always naming 'usual' is 87.5% on test, and the model is not clearly better." in said
