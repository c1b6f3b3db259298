import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from support.engine import Record, fit, plan_of
from support.images import colour_folder, put
from vision_cli import VisionError
from vision_cli.engine.train import train
from vision_cli.inference.model_file import read_info


def test_freeze_solves_the_head_and_leaves_the_body_alone(colours):
    frozen, other = (
        fit(colours, plugin="pretrained", freeze=True),
        fit(colours, plugin="pretrained", freeze=True, split="50/50"),
    )
    assert list(frozen.epochs) == [0]
    assert frozen.outcome.scores["test"].metrics["accuracy"] == 1
    changed = [name for name, value in frozen.weights().items() if not torch.equal(value, other.weights()[name])]
    assert sorted(changed) == ["head.bias", "head.weight", "vision_cli.trained_on"]
    with pytest.raises(VisionError, match="--freeze needs pretrained weights"):
        plan_of(colours, freeze=True)


def test_tuning_never_ends_worse_than_the_solved_head(colours):
    record = fit(plugin="pretrained", dataset_options={"count": 120, "size": 8}, lr=5.0, epochs=1, best_metric="loss")
    assert record.epochs[1]["val_loss"] > record.epochs[0]["val_loss"]
    assert record.outcome.best_epoch == 0
    assert record.outcome.scores["val"].metrics["loss"] == record.epochs[0]["val_loss"]


def test_init_keeps_the_body_and_makes_a_new_head_for_other_classes(colours, tmp_path):
    first = fit(colours, model={"width": 6}, img_size=10)
    data = put(
        tmp_path / "new",
        *(f"{label}/{colour}{n}.png" for label, colour in (("x", "red"), ("y", "blue")) for n in range(9)),
    )
    second = fit(data, init=first.save(tmp_path / "m"), freeze=True)
    assert torch.equal(second.weights()["body.0.weight"], first.weights("best")["body.0.weight"])
    assert second.weights()["head.weight"].shape == (2, 6)
    assert second.plan.info.preprocessing == read_info(tmp_path / "m").preprocessing
    assert second.outcome.scores["test"].metrics["accuracy"] == 1


def test_images_that_init_trained_on_are_never_held_out_even_two_runs_later(tmp_path):
    first = fit(colour_folder(tmp_path / "a"))
    seen = set(first.plan.seen.trained)
    second = fit(
        put(tmp_path / "b", *(f"{c}/new{n}.png" for c in ("red", "blue") for n in range(5))),
        init=first.save(tmp_path / "1"),
    )
    shutil.copytree(tmp_path / "a", tmp_path / "given/val")
    shutil.copytree(tmp_path / "b", tmp_path / "given/train")
    for data, options in (("a", {"split": "20/40/40"}), ("given", {}), ("a", {"folds": 2, "fold": 1})):
        dataset = plan_of(tmp_path / data, init=second.save(tmp_path / "2"), **options).dataset
        held_out = set(dataset.catalog.digests[[*dataset.rows(1), *dataset.rows(2)]])
        assert held_out
        assert not held_out & seen


@pytest.mark.parametrize("wrap", [dict, lambda w: {"state_dict": {f"module.{k}": v for k, v in w.items()}, "epoch": 3}])
def test_init_takes_a_plain_state_dict(colours, tmp_path, wrap):
    weights = {name: value for name, value in fit(colours).weights().items() if "vision_cli" not in name}
    torch.save(wrap(weights), tmp_path / "w.pt")
    assert torch.equal(
        fit(colours, init=tmp_path / "w.pt", freeze=True).weights()["body.3.weight"], weights["body.3.weight"]
    )
    with pytest.raises(VisionError, match=r"nothing that fits body\.0\.weight"):
        fit(colours, init=tmp_path / "w.pt", model={"width": 5})


def test_init_never_unpickles_code(colours, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "w.pt").write_bytes(pickle.dumps(Trap(), 2))
    with pytest.raises(VisionError, match="not a plain state_dict"):
        fit(colours, init=tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_a_small_set_of_photos_points_to_a_pretrained_plugin(tmp_path, colours):
    assert "--plugin resnet18" in fit(dataset="shapes", dataset_options={"count": 12, "size": 64}).outcome.notes[-1]
    assert not any("pretrained" in note for note in fit(colours).outcome.notes)


def test_tuning_leaves_batch_norm_s_statistics_alone_unless_told_otherwise(colours):
    def moved(**options):
        return fit(colours, plugin="pretrained", epochs=1, **options).weights()["body.1.running_mean"].any()

    assert not moved()
    assert moved(fixed_norm=False)


def test_init_carries_its_class_rules_over_unless_they_are_overridden(colours, tmp_path):
    init = fit(colours, exclude_class="green", rename_class={"red": "warm"}).save(tmp_path / "m")
    plan = plan_of(colours, init=init)
    assert (plan.dataset.classes, plan.info.exclude_class) == (["blue", "warm"], ["green"])
    assert plan_of(colours, init=init, exclude_class=[], rename_class={"red": "red"}).dataset.classes == [
        "blue",
        "green",
        "red",
    ]
    assert plan_of(colour_folder(tmp_path / "d", 24, ["red", "blue"]), init=init).dataset.classes == ["blue", "warm"]


def test_freeze_obeys_a_plugin_s_own_loss(colours):
    def contrary(logits, targets):
        return torch.nn.functional.cross_entropy(logits, (targets + 1) % 3)

    plan = plan_of(colours, plugin="pretrained", freeze=True)
    outcome = train(replace(plan, plugin=replace(plan.plugin, loss=contrary)), torch.device("cpu"), Record())
    assert outcome.scores["test"].confusion == [[0, 3, 0], [0, 0, 3], [3, 0, 0]]
