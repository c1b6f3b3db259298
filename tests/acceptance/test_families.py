import shlex
import shutil
import statistics
from collections import Counter

import pytest

from support.images import colour_folder
from support.shell import until
from vision_cli import VisionError
from vision_cli.jobs.search import Tried, next_point
from vision_cli.reports.run_view import repeating_command
from vision_cli.spec import SweepOptions


def test_folds_predict_every_image_once_and_end_with_a_refit(vision, tmp_path):
    data = colour_folder(tmp_path / "d")
    pooled = {row["sample"] for row in vision.client.predictions(vision.train("--data", data)["id"], "val")}
    run = vision.train("--data", data, "--folds", 3, "--epochs", 6)
    assert run["counts"] == {"train": 51, "val": 0, "test": 9, "skipped": 0}
    folds = [vision.client.run(child) for child in run["children"]]
    assert [(fold.best_epoch, fold.metrics["test_accuracy"]) for fold in folds] == [(6, None)] * 3
    held_out = [row["sample"] for fold in folds for row in vision.client.predictions(fold.id)]
    cv, test = ([row["sample"] for row in vision.client.predictions(run["id"], on)] for on in ("cv", "test"))
    assert cv == held_out
    assert len(set(cv + test)) == len(cv + test) == 60
    assert pooled < set(cv)
    assert run["metrics"]["cv_accuracy_mean"] == statistics.fmean(fold.metrics["val_accuracy"] for fold in folds)
    assert run["metrics"]["cv_accuracy"] == run["metrics"]["test_accuracy"] == 1
    assert vision.json("submit", "eval", run["id"], "--data", data)["counts"]["skipped"] == 51
    assert not set(run["children"]) & {listed["id"] for listed in vision.json("runs", "list")}
    assert [listed["id"] for listed in vision.json("runs", "list", "--parent", run["id"], "--reverse")] == run[
        "children"
    ]


def test_folds_keep_groups_whole(vision):
    run = vision.train("--dataset", "patients", "--folds", 3, "--epochs", 1)
    patients = [{row["sample"].split("-")[0] for row in vision.client.predictions(fold)} for fold in run["children"]]
    assert set(Counter(name for names in patients for name in names).values()) == {1}


def test_frozen_features_are_computed_once_and_a_wrong_label_ranks_first(vision, tmp_path):
    data = colour_folder(tmp_path / "d/train", 60).parent
    shutil.move(data / "train/red/0.png", data / "train/blue/wrong.png")
    run = vision.train(
        "--data", data, "--folds", 4, "--freeze", "-P", f"tally={tmp_path / 'tally'}", plugin="pretrained"
    )
    assert sum(size for size in map(int, (tmp_path / "tally").read_text().split()) if size != 2) == 180
    assert run["metrics"]["cv_accuracy"] == 179 / 180
    assert b"train/blue/wrong.png" in vision.client.report(run["id"]).partition(b"Likely wrong labels")[2]


def test_a_failed_fold_fails_the_whole(vision, colours):
    assert "Its fold 1" in vision.refuses(
        "submit", "train", "--plugin", "tiny", "--data", colours, "--folds", 3, "-P", "fault=raise"
    )
    assert [run.status for run in vision.client.runs(parent=vision.client.run("latest").id)] == [
        "cancelled",
        "cancelled",
        "failed",
    ]


def test_a_sweep_survives_a_failed_trial_and_scores_only_its_winner(vision, colours, tmp_path):
    words = ("--plugin", "tiny", "--data", colours, "--search", "lr=0.0001,0.03", "--search", "model.fault=raise,none")
    sweep = vision.json("submit", "sweep", *words)
    trials = [vision.client.run(child) for child in sweep["children"]]
    assert [trial.status for trial in trials] == ["failed", "succeeded"] * 2
    assert all(trial.metrics["test_accuracy"] is None for trial in trials)
    assert sweep["results"]["winner"] == trials[3].id
    assert (sweep["checkpoint"], sweep["metrics"]["val_loss"]) == (trials[3].checkpoint, trials[3].metrics["val_loss"])
    assert sweep["metrics"]["test_loss"] == vision.json("submit", "eval", sweep["id"])["metrics"]["test_loss"]
    assert vision.json("predict", "latest", colours) == vision.json("predict", trials[3].id, colours)
    assert "Best by lr" in vision("runs", "show", sweep["id"])
    assert vision.client.plot([sweep["id"]], tmp_path / "winner.svg").exists()
    assert b"Score against each setting" in vision.client.report(sweep["id"])
    again = vision.json(
        *shlex.split(repeating_command(vision.client.run(sweep["id"])))[1:], "--queue", "nobody", "--detach"
    )
    assert vision.json("runs", "cancel", again["id"])["config"] == sweep["config"]
    assert vision.json("runs", "delete", sweep["id"], "--yes") == [*sweep["children"], sweep["id"]]


def test_a_sweep_ranks_by_the_metric_that_its_plugin_sets(vision, colours):
    sweep = vision.json("submit", "sweep", "--plugin", "own_loss", "--data", colours, "--search", "seed=1,2")
    vision("runs", "alias", sweep["id"], "by-loss")
    assert vision.client.leaderboard("by-loss").metric == "val_loss"
    listed = vision.json("runs", "list", "--parent", "by-loss", "--sort", "val_loss", "--since", "1d")
    assert listed[0]["id"] == sweep["results"]["winner"]


def test_a_sweep_gives_up_on_one_error_even_with_trials_under_way(vision):
    words = ("--plugin", "tiny", "--exclude-class", "typo", "--search", "seed=1..30", "--parallel", 2, "--priority", 1)
    assert "No trial succeeded" in vision.refuses("submit", "sweep", *words)
    assert len(vision.client.run("latest").children) <= 8


def test_a_searched_augmentation_beats_a_saved_config_or_is_refused(vision, trained, tmp_path):
    (config := tmp_path / "again.toml").write_text(vision("runs", "show", trained["id"], "--config"))
    sweep = vision.json("submit", "sweep", "--config", config, "--epochs", 1, "--search", "augment=none,photo")
    assert [vision.client.run(child).config["hflip"] for child in sweep["children"]] == [False, True]
    config.write_text(config.read_text() + '[search]\naugment = ["none", "photo"]\n')
    assert "augment would have no effect" in vision.refuses("submit", "sweep", "--config", config)


def test_a_cross_validated_run_is_ranked_among_the_others_and_eval_asks_for_data(vision, colours):
    words = ("--data", colours, "--tag", "ranked", "--split", "80/20")
    folded, poor = vision.train(*words, "--folds", 2, "--epochs", 8), vision.train(*words, "--lr", 1e-6)
    for order in ([], ["--reverse"]):
        listed = [run["id"] for run in vision.json("runs", "list", "--tag", "ranked", "--sort", "val_loss", *order)]
        assert listed == [folded["id"], poor["id"]][:: -1 if order else 1]
    assert "Add --data" in vision.refuses("submit", "eval", folded["id"])
    fewer = vision.train("--data", colours, "--split", "80/20", "--folds", 2, "--exclude-class", "red")
    assert "The cv scores come from different data" in vision("runs", "compare", folded["id"], fewer["id"])


def test_searched_values_are_typed_or_refused(vision, colours):
    options = {"plugin": "tiny", "data": colours, "queue": "nobody"}
    sweep = vision.client.cancel(vision.client.submit_sweep(**options, search={"channels": "1,3"}).id)
    assert sweep.config["search"] == {"channels": [1, 3]}
    with pytest.raises(VisionError, match="head_lr cannot take None"):
        vision.client.submit_sweep(**options, search={"head_lr": [None, 0.1]})
    assert "There is no model file" in vision.refuses("predict", "~nobody-here/m.safetensors", colours)


def test_weak_trials_are_stopped_early_unless_that_is_turned_off(vision, colours):
    words = ("submit", "sweep", "--plugin", "tiny", "--data", colours, "--epochs", 4, "--set", "best_metric=loss")
    words += ("--search", "lr=0.05,0.04,0.03,0.00001")
    weak = vision.client.run(vision.json(*words)["children"][-1])
    assert (weak.status, weak.epoch) == ("pruned", 1)
    assert weak.metrics["val_loss"] == vision.client.history(weak.id)[0]["val_loss"]
    assert vision.client.run(vision.json(*words, "--no-prune")["children"][-1]).status == "succeeded"


def test_the_plugin_itself_can_be_searched_within_a_time_limit(vision, colours):
    words = (
        "submit",
        "sweep",
        "--data",
        colours,
        "--epochs",
        1,
        "--search",
        "plugin=tiny,mlp",
        "--search",
        "model.width=4,6",
    )
    trials = vision.client.runs(parent=vision.json(*words)["id"], reverse=True)
    assert [(trial.plugin, trial.config["model"].get("width")) for trial in trials] == [
        ("tiny", 4),
        ("tiny", 6),
        ("mlp", None),
    ]
    assert len(vision.json(*words, "--time-limit", "0.01s")["children"]) == 1


def test_cancelling_a_parent_cancels_its_children_and_resume_brings_them_back(vision, colours, tmp_path):
    words = (
        "--plugin",
        "tiny",
        "--data",
        colours,
        "--epochs",
        12,
        "-P",
        f"control={tmp_path}",
        "--search",
        "seed=1..3",
    )
    sweep = vision.json("submit", "sweep", *words, "--parallel", 2, "--detach")["id"]
    until((tmp_path / "slow").exists)
    parent = vision.client.run(sweep)
    assert (parent.status, parent.worker, len(parent.children)) == ("waiting", None, 2)
    vision("runs", "cancel", sweep)
    assert [run.status for run in vision.client.runs(parent=sweep)] == ["cancelled"] * 2
    (tmp_path / "slow").unlink()
    vision("runs", "resume", sweep)
    assert [run.status for run in vision.client.runs(parent=sweep)] == ["succeeded"] * 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Say what to search"),
        (["--search", "rl=1..2"], "Unknown option 'rl'"),
        (["--search", "model.widht=1,2"], "Did you mean 'width'"),
        (["--search", "lr=0.1..0.01"], "is empty"),
        (["--search", "weight_decay=0..1:log"], "is empty"),
        (["--search", "lr="], "is empty"),
        (["--search", "epochs=0..4"], "greater than or equal to 1"),
        (["--search", "optimizer=adam..sgd"], "not a number"),
        (["--search", "split=80/20,70/30"], "cannot be searched"),
        (["--search", "gamma=0.1,0.5"], "no effect in any trial"),
        (["--search", "lr=0.1..1", "--method", "grid"], "A grid needs lists"),
        (["--set", 'search=["lr=0.1..1"]'], "valid dictionary"),
        (["--search", "lr=0.1,1", "--time-limit", 8], "with a unit"),
        (["--search", "lr=0.1,1", "--lr", 0.5], "both given and searched"),
    ],
)
def test_a_bad_search_space_is_refused_at_submit(fresh, words, message):
    assert message in fresh.refuses("submit", "sweep", "--plugin", "tiny", *words)
    assert fresh.json("runs", "list") == []


def test_tpe_closes_in_on_the_best_where_random_search_does_not():
    def search(method):
        options, tried = (
            SweepOptions(search={"lr": "0.0001..1.0:log", "batch_size": "8..64"}, method=method, trials=30),
            [],
        )
        for _ in range(30):
            point = next_point(options, {"plugin": "tiny"}, tried)
            assert 0.0001 <= point["lr"] <= 1
            assert point["batch_size"] in range(8, 65)
            tried.append(Tried(point, -max(point["lr"] / 0.01, 0.01 / point["lr"])))
        return statistics.median(-trial.value for trial in tried[15:])

    assert search("tpe") < 3 < search("random")
