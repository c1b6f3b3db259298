import csv
import io
import statistics
from pathlib import Path

import pytest
from PIL import Image

from support.shell import until
from vision_cli.jobs import lifecycle
from vision_cli.store.artifacts import Artifacts


@pytest.fixture(scope="module")
def four(vision, colours):
    words = ("--data", colours, "--tag", "four", "--name", "=$a_b$")
    return [vision.train(*words, "--lr", lr, "--seed", seed) for lr in (0.001, 0.02) for seed in (0, 1)]


def ids(runs):
    return [run["id"] for run in runs]


def test_the_list_filters_and_sorts(vision, four):
    def listed(*words):
        return ids(vision.json("runs", "list", "--tag", "four", *words))

    assert (
        listed()
        == listed("--plugin", "tiny", "--dataset", "colours", "--since", "1h", "--status", "succeeded")
        == ids(four)[::-1]
    )
    assert listed("--user", four[0]["user"], "--dataset", "folder", "--limit", 1) == ids(four)[-1:]
    for words in (
        ["--plugin", "mlp"],
        ["--status", "failed"],
        ["--user", "' OR 1=1 --"],
        ["--older-than", "1h"],
        ["--dataset", "%"],
    ):
        assert listed(*words) == []
    by_loss = ids(sorted(four, key=lambda run: run["metrics"]["val_loss"]))
    assert listed("--sort", "val_loss") == listed("--sort", "val_loss", "--reverse")[::-1] == by_loss
    accuracies = [run["metrics"]["test_accuracy"] for run in vision.json("runs", "list", "--sort", "test_accuracy")]
    assert accuracies == sorted(accuracies, key=lambda value: -1 if value is None else value, reverse=True)
    assert "Did you mean 'val_accuracy'" in vision.refuses("runs", "list", "--sort", "val_acuracy")
    [row, *_] = csv.DictReader(io.StringIO(vision("runs", "list", "--tag", "four", "--csv")))
    assert (row["name"], row["config.lr"], float(row["val_loss"])) == (
        "'=$a_b$",
        "0.02",
        four[-1]["metrics"]["val_loss"],
    )


def test_compare_shows_what_differs_and_averages_over_seeds(vision, four):
    plain = vision.json("runs", "compare", *ids(four))
    assert [group["settings"] for group in plain["groups"]] == [
        {"lr": lr, "seed": seed} for lr in (0.001, 0.02) for seed in (0, 1)
    ]
    assert plain["warnings"] == []
    slow, _ = vision.json("runs", "compare", *ids(four), "--mean-over", "seed")["groups"]
    losses = [run["metrics"]["val_loss"] for run in four[:2]]
    assert (slow["runs"], slow["settings"]) == (ids(four[:2]), {"lr": 0.001})
    assert (slow["metrics"]["val_loss"], slow["deviations"]["val_loss"]) == (
        statistics.fmean(losses),
        statistics.stdev(losses),
    )
    assert "±" in vision("runs", "compare", *ids(four), "--mean-over", "seed")


def test_curves_are_plotted_and_shown_as_sparklines(vision, four, tmp_path):
    vision("runs", "plot", four[0]["id"], "-o", tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").width > 1000
    vision("runs", "plot", *ids(four), "-o", tmp_path / "a.svg")
    assert f"{four[3]['id']} =$a_b$, val" in (tmp_path / "a.svg").read_text()
    assert "█" in vision("runs", "show", four[0]["id"])


def test_delete_asks_spares_an_aliased_run_removes_files_and_never_frees_an_id(vision, colours):
    run = vision.train("--data", colours)
    vision("runs", "alias", run["id"], "prod")
    assert vision.json("runs", "show", "prod")["id"] == run["id"]
    assert "cannot be an alias" in vision.refuses("runs", "alias", run["id"], "12")
    assert f"runs alias {run['id']} prod --remove" in vision.refuses("runs", "delete", run["id"], "--yes")
    vision("runs", "alias", run["id"], "prod", "--remove")
    assert "Nothing was deleted" in vision.refuses("runs", "delete", run["id"])
    assert Path(run["checkpoint"]).exists()
    assert vision.run("runs", "delete", run["id"], stdin="y\n").code == 0
    assert not Path(run["checkpoint"]).parents[1].exists()
    assert vision.client.store.predictions(run["id"]) == []
    assert vision.train("--data", colours)["id"] == run["id"] + 1


def test_prune_frees_files_and_keeps_metrics_and_aliased_models(fresh, colours):
    old, kept = fresh.train("--data", colours), fresh.train("--data", colours)
    fresh("runs", "alias", kept["id"], "keep")
    fresh("workers", "stop", "--drain")
    assert fresh.json("runs", "prune", "--older-than", "1d") == []
    assert "minutes or months" in fresh.refuses("runs", "prune", "--older-than", "0m")
    assert "with a unit" in fresh.refuses("runs", "prune", "--older-than", "0")
    would = fresh.json("runs", "prune", "--older-than", "0s", "--dry-run")
    assert Path(old["checkpoint"]).exists()
    assert fresh.json("runs", "prune", "--older-than", "0s") == would
    assert [path.name for path in sorted(fresh.home.rglob("*.safetensors"))] == ["best.safetensors"]
    assert fresh.json("runs", "show", old["id"])["metrics"] == old["metrics"]
    assert "pruned" in fresh.refuses("predict", old["id"], colours)
    assert len(fresh.json("predict", "keep", colours)) == 60


def test_what_an_unfinished_run_needs_is_spared(fresh, colours, tmp_path):
    base = fresh.train("--data", colours)["id"]
    words = (
        "--init",
        base,
        "--dataset",
        "patients",
        "--epochs",
        20,
        "-P",
        f"control={tmp_path}",
        "--folds",
        2,
        "--detach",
    )
    (tmp_path / "reached").touch()
    parent = fresh.train(*words)["id"]
    until(lambda: fresh.client.runs(parent=parent, status="succeeded") and not (tmp_path / "slow").touch())
    assert [item["run"] for item in fresh.json("runs", "prune", "--older-than", "0s")] == [base]
    until(lambda: fresh.client.runs(parent=parent)[0].checkpoint)
    fresh("runs", "cancel", parent)
    assert "could be resumed" in fresh.refuses("runs", "delete", base, "--yes")
    (tmp_path / "slow").unlink()
    assert fresh.json("runs", "resume", parent)["status"] == "succeeded"


def test_a_pruned_run_is_not_resumed_into_a_lost_winner_or_over_a_named_model(fresh, colours):
    fresh.variables["VISION_CHECKPOINT_SECONDS"] = "0"
    words = ("--plugin", "tiny", "--data", colours, "--detach")
    sweep = fresh.json("submit", "sweep", *words, "--search", "epochs=1,9999", "--no-prune")["id"]
    until(lambda: fresh.client.runs(parent=sweep, status="succeeded"))
    fresh("runs", "cancel", sweep)
    named = fresh.json("submit", "train", *words, "--epochs", 9999)["id"]
    until(lambda: (fresh.client.run(named).epoch or 0) > 1)
    fresh("runs", "cancel", named)
    fresh("runs", "alias", named, "keep")
    fresh.client.prune("0s")
    assert "were pruned" in fresh.refuses("runs", "resume", sweep)
    assert "replace the model named 'keep'" in fresh.refuses("runs", "resume", named)


def test_of_an_alias_and_a_prune_at_once_one_gives_way(either, colours, monkeypatch):
    either.worker()
    early, late = (either.train("--data", colours, "--epochs", 1)["id"] for _ in range(2))
    either("workers", "stop", "--drain")
    client, sizes, model_of = either.client, Artifacts.sizes, lifecycle.model_of
    with monkeypatch.context() as patch:  # The alias comes after the prune has chosen its runs.
        patch.setattr(Artifacts, "sizes", lambda *arguments: client.alias(early, "kept") and sizes(*arguments))
        found = model_of(client.store, late)
        client.prune("0s")
    assert Path(client.run("kept").checkpoint).exists()
    monkeypatch.setattr(lifecycle, "model_of", lambda *_: found)  # The prune comes after the alias has found its model.
    assert "pruned" in either.refuses("runs", "alias", late, "lost")
