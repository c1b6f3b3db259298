import os
import resource
import subprocess
import sys

import pytest
from PIL import Image

from support.images import colour_folder
from support.shell import ROOT

pytestmark = pytest.mark.slow


def capped(megabytes, code, *words):
    """Run under a limit on the memory that a process may allocate. Mapped cache files do not count."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 2**20,) * 2)

    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "tests")}
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, words)], preexec_fn=cap, env=variables, capture_output=True, text=True
    )


CLI = "from vision_cli.cli.app import main; main()"


def test_200_megapixels_are_read_and_400_refused_under_a_memory_cap(tmp_path):
    colour_folder(tmp_path, 10)
    huge = Image.linear_gradient("L").resize((16_000, 12_500), Image.NEAREST)
    huge.convert("RGB").save(tmp_path / "red/huge.jpg")
    huge.convert("RGB").save(tmp_path / "red/huge.png", compress_level=1)
    Image.new("1", (20_000, 20_000)).save(tmp_path / "red/past.png")
    result = capped(1400, CLI, "data", "check", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "32 images" in result.stdout
    assert "red/past.png: larger than the limit of 300 megapixels" in result.stdout


@pytest.mark.parametrize("cache_gb", ["50", "0"])
def test_a_dataset_larger_than_memory_trains(tmp_path, monkeypatch, cache_gb):
    monkeypatch.setenv("VISION_CACHE_GB", cache_gb)
    colour_folder(tmp_path, 900)
    code = """
import sys, torch
from support import engine
from vision_cli import model_plugin
from vision_cli.registry import discovery
@model_plugin()
def pooled(num_classes: int):
    return torch.nn.Sequential(torch.nn.AvgPool2d(512), torch.nn.Flatten(), torch.nn.Linear(3, num_classes))
real = discovery.load
discovery.load = lambda kind, name: pooled._vision_plugin if kind == "model" else real(kind, name)
record = engine.fit(sys.argv[1], img_size=512, epochs=1, batch_size=8, augment="none")
print(len(record.plan.dataset.targets) * 512**2 * 3 // 2**20, record.outcome.scores["test"].metrics["accuracy"])
"""
    result = capped(1500, code, tmp_path)
    assert result.stdout.split() == ["2025", "1.0"], result.stderr
