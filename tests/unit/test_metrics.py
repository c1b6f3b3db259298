import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, t
from sklearn import metrics as sk

from vision_cli.tasks.answers import answers_of, log_probabilities
from vision_cli.tasks.calibration import calibration_error, fit_temperature
from vision_cli.tasks.intervals import accuracy_interval, difference_interval, student_t
from vision_cli.tasks.metrics import merit, score


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.integers(2, 9), st.integers(1, 80), st.integers(0, 2**32))
def test_metrics_agree_with_scikit_learn(count, images, seed):
    random, every = np.random.default_rng(seed), list(range(count))
    targets = random.integers(count, size=images)
    logits = random.normal(size=(images, count)) + np.eye(count)[targets]
    ours, predicted = score(answers_of(logits, targets), list(map(str, every)), np.arange(images)), logits.argmax(1)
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
    lazy, keen = (score(answers_of(logits, targets), ["a", "b"], np.arange(101)).metrics for logits in (lazy, keen))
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
    answers = answers_of(logits * truth, targets, fitted)
    after, before = (calibration_error(answers[k], answers["rank"] == 0) for k in ("confidence", "raw_confidence"))
    assert after < before / 3


@pytest.mark.parametrize(("images", "mistakes"), [(5000, 0), (8, 0), (30, 1), (500, 2)])
def test_a_tiny_or_perfect_validation_set_never_sharpens(images, mistakes):
    targets = np.array([1] * mistakes + [0] * (images - mistakes))
    assert fit_temperature(np.tile([1.0, 0], (images, 1)), targets) == 1


def test_student_s_t_agrees_with_scipy():
    freedoms = [1, 2, 3, 4, 7, 30, 5000]
    assert list(map(student_t, freedoms)) == pytest.approx(t.ppf(0.975, freedoms), rel=2e-3)


@pytest.mark.parametrize(("groups", "size"), [(200, 1), (25, 8), (10, 30)])
def test_intervals_hold_the_truth_when_groups_stand_or_fall_together(groups, size):
    random, units, held = np.random.default_rng(0), np.arange(groups).repeat(size), []
    for _ in range(400):
        first, second = (random.random(len(units)) < random.beta(a, 0.3, groups)[units] for a in (0.7, 1.2))
        one, other = accuracy_interval(first, units), difference_interval(second.astype(int) - first, units)
        held.append((one[0] <= 0.7 <= one[1], other[0] <= 0.1 <= other[1]))
    assert all(0.92 < share < 0.995 for share in np.mean(held, 0))


@pytest.mark.parametrize(("fixed", "broken"), [(0, 0), (3, 0), (4, 0), (7, 0), (12, 6), (20, 5)])
def test_a_paired_difference_is_clear_when_mcnemar_s_test_says_so(fixed, broken):
    differences = np.array([1] * fixed + [-1] * broken + [0] * 200)
    low, high = difference_interval(differences, np.arange(len(differences)))
    assert low < differences.mean() < high
    assert (low > 0) == (fixed > 0 and binomtest(fixed, fixed + broken).pvalue < 0.05)
