import math
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch

from support.engine import Record, fit, plan_of
from support.images import colour_folder, put
from vision_cli import Predictor, VisionError
from vision_cli.data.cache import Cache
from vision_cli.data.progress import silent
from vision_cli.data.split import VAL
from vision_cli.engine.events import Stopped
from vision_cli.engine.optimizers import Muon, make_optimizers
from vision_cli.engine.plan import Past, make_plan
from vision_cli.engine.schedules import rate_factor
from vision_cli.inference.devices import true_fp32
from vision_cli.inference.network import Network, build_module
from vision_cli.registry import discovery
from vision_cli.settings import load_settings
from vision_cli.spec import TrainSpec
from vision_cli.tasks.calibration import fit_temperature

SHAPES = {"dataset": "shapes", "dataset_options": {"count": 120, "size": 8}}


def accuracy(record, split="test"):
    return record.outcome.scores[split].metrics["accuracy"]


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adam", "sgd"])
def test_each_optimiser_learns_at_its_default_rate(colours, optimizer):
    record = fit(colours, optimizer=optimizer, epochs=12)
    assert accuracy(record) == 1
    assert record.epochs[12]["train_loss"] < record.epochs[1]["train_loss"]


def test_the_same_seed_gives_the_same_bytes_and_another_seed_does_not(colours):
    assert fit(colours).files["best"] == fit(colours).files["best"] != fit(colours, seed=1).files["best"]


@pytest.mark.parametrize(
    "stop_at", [("training", 0), ("training", 13), ("training", 22), ("validating", 0), ("testing", 0)]
)
@pytest.mark.parametrize(
    "options",
    [
        {"augment": "strong", "early_stop": 3, "progressive": 0.5, "img_size": 12},
        {
            "optimizer": "sgd",
            "schedule": "plateau",
            "patience": 0,
            "lr": 0.1,
            "accumulate": 2,
            "batch_size": 4,
            "balance": True,
        },
        {"plugin": "pretrained"},
    ],
)
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(options, stop_at):
    options = {**SHAPES, "epochs": 5, **options}
    whole, broken = fit(**options), Record(stop_at)
    with pytest.raises(Stopped):
        fit(record=broken, **options)
    broken.stop_at = None
    fit(record=broken, resume=broken.files.get("resume"), **options)
    assert (broken.files["best"], broken.files["last"]) == (whole.files["best"], whole.files["last"])
    assert (broken.epochs, broken.losses) == (whole.epochs, whole.losses)
    assert broken.outcome.predictions == whole.outcome.predictions


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
def test_a_run_resumes_on_a_device_with_another_memory_layout(optimizer, monkeypatch):
    options = {**SHAPES, "epochs": 2, "optimizer": optimizer, "precision": "fp32"}
    whole, broken = fit(**options), Record(("training", 13))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Network, "_try_channels_last", lambda _: None) or fit(record=broken, **options)
    resumed = fit(resume=broken.files["resume"], **options)
    assert torch.allclose(resumed.weights()["body.3.weight"], whole.weights()["body.3.weight"], atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_scoring_is_in_full_precision_whatever_a_plugin_has_set(device, request):
    backends = torch.backends
    kernels = {"cpu": [backends.mkldnn.matmul], "cuda": [backends.cudnn.conv, backends.cuda.matmul]}[device]
    for each in kernels:
        request.addfinalizer(partial(setattr, each, "fp32_precision", each.fp32_precision))
        each.fp32_precision = "tf32"
    with true_fp32(torch.device(device)):
        assert {each.fp32_precision for each in kernels} == {"ieee"}
        assert backends.cudnn.allow_tf32 == (device == "cpu")
    assert {each.fp32_precision for each in kernels} == {"tf32"}


def test_a_fixed_stem_outlasts_a_change_of_optimiser_and_tuning_is_at_full_size(tmp_path):
    photos = {"plugin": "resnet_small", "dataset": "shapes", "dataset_options": {"count": 24, "size": 64}}
    first = fit(**photos, optimizer="sgd", epochs=1)
    assert (first.plan.config.group_lr, first.plan.config.progressive) == ({"stem": 0}, 0.7)
    photos["dataset_options"] = {"count": 48, "size": 64}
    tuning = plan_of(**photos, init=first.save(tmp_path / "m")).config
    assert (tuning.group_lr, tuning.progressive) == ({}, 0)


@pytest.mark.parametrize("metric", ["balanced_accuracy", "loss"])
def test_the_best_epoch_is_kept_and_is_the_one_scored_on_test(tmp_path, metric):
    record = fit(**SHAPES, epochs=8, lr=0.5, schedule="constant", best_metric=metric, keep_every=1)
    merits = {e: (m["val_balanced_accuracy"] * (metric != "loss"), -m["val_loss"]) for e, m in record.epochs.items()}
    best = max(merits, key=merits.get)
    assert record.outcome.best_epoch == best != 8
    assert torch.equal(record.weights("best")["head.weight"], record.weights(f"epoch-{best}")["head.weight"])
    images = list(record.plan.dataset.catalog.images[record.plan.dataset.rows(2)])
    predicted = Predictor(record.save(tmp_path / "m")).predict(images)
    assert [p.confidence for p in predicted] == pytest.approx(
        [p.confidence for p in record.outcome.predictions["test"]]
    )


def test_early_stopping_waits_just_so_many_epochs_and_checkpoints_are_kept_on_their_beat():
    record = fit(**SHAPES, epochs=60, lr=0.5, schedule="constant", early_stop=3, keep_every=2)
    assert max(record.epochs) == record.outcome.best_epoch + 3 < 60
    assert [kind for kind in record.files if "epoch" in kind] == [
        f"epoch-{n}" for n in range(2, max(record.epochs) + 1, 2)
    ]


def test_accumulating_takes_the_same_steps_as_a_larger_batch():
    same = {**SHAPES, "plugin": "mlp", "optimizer": "sgd", "lr": 0.05, "epochs": 2, "precision": "fp32"}
    large, small = fit(batch_size=28, **same).weights(), fit(batch_size=7, accumulate=4, **same).weights()
    assert torch.allclose(large["head.weight"], small["head.weight"], atol=1e-5)


def test_a_loss_that_is_not_finite_fails_with_advice(colours):
    with pytest.raises(VisionError, match=r"no longer finite.*--lr 1e\+29"):
        fit(colours, plugin="mlp", optimizer="sgd", lr=1e30)


@pytest.mark.parametrize(
    ("kind", "message"), [("softmax", "Remove the final softmax"), ("ten classes", r"shape \(2, 10\)")]
)
def test_training_refuses_probabilities_and_a_wrong_shape(colours, kind, message):
    with pytest.raises(VisionError, match=message):
        fit(colours, plugin="slip", model={"kind": kind})


def test_a_model_that_flattens_with_view_trains(colours):
    assert accuracy(fit(colours, plugin="slip", model={"kind": "sound"}, epochs=4)) == 1


def test_a_plugin_s_own_loss_is_used_and_smoothing_then_refused(colours):
    assert fit(colours, plugin="own_loss").epochs[2]["train_loss"] > 100
    with pytest.raises(VisionError, match="brings its own loss"):
        plan_of(colours, plugin="own_loss", label_smoothing=0.2)


def test_label_smoothing_and_weight_decay_take_effect(colours):
    plain = {"plugin": "mlp", "epochs": 10, "label_smoothing": 0, "weight_decay": 0}
    base = fit(colours, **plain)
    assert (
        base.epochs[10]["train_loss"]
        < 0.1
        < 0.7
        < fit(colours, **plain | {"label_smoothing": 0.5}).epochs[10]["train_loss"]
    )
    assert (
        fit(colours, **plain | {"weight_decay": 20}).weights()["head.weight"].norm()
        < base.weights()["head.weight"].norm() / 2
    )


@pytest.mark.parametrize(("sizes", "batch_size"), [((5, 4, 1), 64), ((13, 10), 8), ((2, 1), 2)])
def test_very_little_data_trains_and_each_held_out_image_is_scored_once(tmp_path, sizes, batch_size):
    put(tmp_path, *(f"{label}/{n}.png" for label, size in enumerate(sizes) for n in range(size)))
    record = fit(tmp_path, plugin="resnet_small", img_size=4, batch_size=batch_size, epochs=2)
    scored = [row.sample for rows in record.outcome.predictions.values() for row in rows]
    assert sorted(scored) == sorted(record.plan.dataset.catalog.ids[record.plan.dataset.splits > 0])


def test_a_rare_class_is_found_at_a_hundred_to_one(tmp_path):
    colour_folder(colour_folder(tmp_path, 400, ["red"]), 4, ["blue"])
    record = fit(tmp_path, plugin="resnet_small", epochs=6)
    assert record.outcome.scores["test"].metrics["balanced_accuracy"] == 1
    assert any("uneven" in note for note in record.plan.dataset.catalog.notes)


def test_rates_go_by_parameter_group(colours):
    plan = plan_of(colours, optimizer="sgd", lr=0.1, head_lr=0.5, group_lr={"body": 0.2, "body.0": 0})
    module = build_module(plan.plugin, plan.info, restoring=False)
    [optimizer] = make_optimizers(module, plan.config, "head", torch.float32)
    rates = {id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]}
    assert [rates.get(id(module.get_parameter(f"{n}.weight"))) for n in ("body.0", "body.3", "head")] == [
        None,
        0.2,
        0.5,
    ]
    with pytest.raises(VisionError, match=r"group_lr names 'bdy'.*Did you mean 'body'"):
        fit(colours, group_lr={"bdy": 0.1})


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (40, 10), (10, 40)])
def test_muon_takes_the_same_steps_as_timm_s(shape):
    from timm.optim import Muon as Reference

    torch.manual_seed(0)
    theirs = torch.randn(shape)
    start, ours = (
        theirs.clone(),
        theirs.clone(memory_format=torch.channels_last if len(shape) == 4 else torch.preserve_format),
    )
    reference = Reference(
        [theirs],
        lr=0.1,
        weight_decay=0.1,
        momentum=0.8,
        nesterov=True,
        ns_steps=3,
        adjust_lr_fn="original",
        ns_coefficients="original",
    )
    muon = Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.1}], 0.8, torch.float32)
    for _ in range(3):
        theirs.grad = torch.randn(shape)
        ours.grad = torch.empty_like(ours).copy_(theirs.grad)
        reference.step()
        muon.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"schedule": "constant"}, lambda o: torch.optim.lr_scheduler.ConstantLR(o, 1)),
        ({"schedule": "linear"}, lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0, 200)),
        ({"schedule": "cosine"}, lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 200)),
        ({"schedule": "step", "step_every": 3, "gamma": 0.5}, lambda o: torch.optim.lr_scheduler.StepLR(o, 60, 0.5)),
        ({"schedule": "one_cycle", "warmup": 0.3}, lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 1, 200)),
    ],
)
def test_schedules_follow_torch_s(options, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1, 0.9)
    scheduler = reference(optimizer)
    for step in range(199):
        assert rate_factor(TrainSpec(epochs=10, **options), step, 20, []) == pytest.approx(
            scheduler.get_last_lr()[0], abs=0.03
        )
        optimizer.step()
        scheduler.step()


def test_plateau_follows_torch_s():
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD([torch.zeros(1)], 1), factor=0.5, patience=1)
    losses = list(np.random.default_rng(0).random(15))
    for seen, loss in enumerate(losses, 1):
        scheduler.step(loss)
        assert math.isclose(
            rate_factor(TrainSpec(schedule="plateau", gamma=0.5, patience=1), 0, 1, losses[:seen]),
            scheduler.get_last_lr()[0],
        )


def test_the_temperature_is_fitted_on_validation_and_predictions_use_it(tmp_path):
    options = {"dataset": "shapes", "dataset_options": {"count": 900, "size": 16}, "label_smoothing": 0.5}
    record = fit(**options, batch_size=32)
    outcome, dataset = record.outcome, record.plan.dataset
    assert outcome.temperature == fit_temperature(outcome.validation.logits, dataset.targets[dataset.rows(VAL)])
    assert abs(outcome.temperature - 1) > 0.1
    predicted = Predictor(record.save(tmp_path / "m")).predict(list(dataset.catalog.images[dataset.rows(VAL)]))
    recorded = [row.confidence for row in outcome.predictions["val"]]
    assert [prediction.confidence for prediction in predicted] == pytest.approx(recorded, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"plugin": "pretrained", "freeze": True}])
def test_scoring_in_parts_gives_the_scores_of_scoring_at_once(monkeypatch, tmp_path, options):
    whole = fit(**SHAPES, **options).outcome
    for module in ("tasks.answers", "engine.scoring", "engine.head"):
        monkeypatch.setattr(f"vision_cli.{module}.MOST_LOGITS", 40)
    record = fit(**SHAPES, **options)
    assert record.outcome.validation.logits.size <= 40
    for split in ("val", "test"):
        assert record.outcome.scores[split].confusion == whole.scores[split].confusion
        assert record.outcome.scores[split].metrics["loss"] == pytest.approx(whole.scores[split].metrics["loss"], 1e-3)
    images = list(record.plan.dataset.catalog.images[record.plan.dataset.rows(VAL)])
    predicted = [prediction.confidence for prediction in Predictor(record.save(tmp_path / "m")).predict(images)]
    assert predicted == pytest.approx([row.confidence for row in record.outcome.predictions["val"]], abs=1e-5)


def test_nan_in_eval_mode_alone_is_not_blamed_on_the_learning_rate(colours, monkeypatch):
    Tiny = import_module("sample_plugins").Tiny
    forward = Tiny.forward
    monkeypatch.setattr(Tiny, "forward", lambda self, x: forward(self, x) / (self.training or not self.steps))
    with pytest.raises(VisionError, match="finite in training, but not in evaluation"):
        fit(colours)


def test_a_pinned_config_is_not_resolved_against_a_plugin_s_new_defaults(colours, monkeypatch):
    pinned = plan_of(colours).config
    monkeypatch.setitem(discovery.load("model", "tiny").training, "head_lr", 0.5)
    assert plan_of(colours).config.head_lr == 0.5
    again = make_plan(TrainSpec(**pinned.given()), Past(resolved=True), Cache(load_settings()), silent)
    assert again.config.given() == pinned.given()
