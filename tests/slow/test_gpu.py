import pytest
import torch

from support.engine import Record, fit
from vision_cli import Predictor
from vision_cli.data import batches
from vision_cli.engine import train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]
SHAPES = {"plugin": "resnet_small", "dataset": "shapes", "epochs": 10, "device": "cuda"}


@pytest.mark.parametrize("resident", [0.25, 0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_card_learns_and_its_scores_hold_on_a_cpu(monkeypatch, tmp_path, resident, dtype):
    monkeypatch.setattr(batches, "_RESIDENT_SHARE", resident)
    monkeypatch.setattr(train, "fast_dtype", lambda _: dtype)
    record = fit(**SHAPES)
    assert record.outcome.scores["test"].metrics["accuracy"] > 0.95
    images = list(record.plan.dataset.catalog.images[record.plan.dataset.rows(2)])
    on_cpu = [prediction.confidence for prediction in Predictor(record.save(tmp_path / "m"), "cpu").predict(images)]
    assert on_cpu == pytest.approx([row.confidence for row in record.outcome.predictions["test"]], abs=1e-3)


def test_a_step_never_waits_for_the_card(request):
    if train.fast_dtype(torch.device("cuda")) == torch.float16:
        pytest.skip("the loss scaler asks the card whether to take each of Muon's steps")
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))

    class Strict(Record):
        def progress(self, phase, done, total):
            # These steps lie between two readings of the loss.
            torch.cuda.set_sync_debug_mode("error" if phase == "training" and 12 <= done < 18 else "default")

    assert fit(**SHAPES, augment="light", hflip=True, jitter=0.1, erase=0.2, record=Strict()).outcome.best_epoch


def test_runs_go_to_the_cards(vision, colours):
    run = vision.train(
        "--data", colours, "--device", "cuda", "--gpus", min(2, torch.cuda.device_count()), "--epochs", 6
    )
    assert run["provenance"]["device"].startswith("cuda")
    assert run["metrics"]["test_accuracy"] == 1
