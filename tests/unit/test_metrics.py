import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as sk

from vision_cli.tasks.calibration import calibration_error, fit_temperature
from vision_cli.tasks.metrics import log_probabilities, merit, score


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(2, 9), st.integers(1, 80), st.integers(0, 2**32))
def test_metrics_agree_with_scikit_learn(count, images, seed):
    random, every = np.random.default_rng(seed), list(range(count))
    targets = random.integers(count, size=images)
    logits = random.normal(size=(images, count)) + np.eye(count)[targets]
    ours, predicted = score(logits, targets, list(map(str, every))), logits.argmax(1)
    interval = binomtest(int((predicted == targets).sum()), images).proportion_ci(method="wilson")
    expected = {
        "accuracy": sk.accuracy_score(targets, predicted),
        "accuracy_low": interval.low,
        "accuracy_high": interval.high,
        "balanced_accuracy": sk.balanced_accuracy_score(targets, predicted),
        "macro_f1": sk.f1_score(targets, predicted, average="macro", zero_division=0),
        "loss": sk.log_loss(targets, np.exp(log_probabilities(logits)), labels=every),
    }
    if count > 5:
        expected["top5_accuracy"] = sk.top_k_accuracy_score(targets, logits, k=5, labels=every)
    assert ours.metrics == pytest.approx(expected)
    assert ours.confusion == sk.confusion_matrix(targets, predicted, labels=every).tolist()
    theirs = sk.precision_recall_fscore_support(targets, predicted, labels=every, average=None, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
        assert [row[name] for row in ours.per_class] == pytest.approx(values)


def test_always_naming_the_large_class_loses_to_a_model_that_finds_the_small_one():
    targets = np.array([0] * 100 + [1])
    lazy, keen = np.tile([5.0, 0], (101, 1)), np.eye(2)[[1] * 10 + [0] * 90 + [1]]
    lazy, keen = (score(logits, targets, ["a", "b"]).metrics for logits in (lazy, keen))
    assert merit(keen, "balanced_accuracy") > merit(lazy, "balanced_accuracy")
    assert merit(keen, "accuracy") < merit(lazy, "accuracy")
    assert merit(keen | {"loss": 0.1}, "accuracy") > merit(keen, "accuracy")


@pytest.mark.parametrize("truth", [0.5, 3.0])
def test_the_temperature_undoes_too_much_and_too_little_confidence(truth):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (4000, 5))
    targets = (logits + random.gumbel(size=logits.shape)).argmax(1)
    fitted = fit_temperature(logits * truth, targets)
    assert fitted == pytest.approx(truth, rel=0.06)
    assert calibration_error(logits * truth, targets, fitted) < calibration_error(logits * truth, targets, 1) / 3


@pytest.mark.parametrize(("images", "mistakes"), [(5000, 0), (8, 0), (30, 1), (500, 2)])
def test_a_tiny_or_perfect_validation_set_never_sharpens(images, mistakes):
    targets = np.array([1] * mistakes + [0] * (images - mistakes))
    assert fit_temperature(np.tile([1.0, 0], (images, 1)), targets) == 1
