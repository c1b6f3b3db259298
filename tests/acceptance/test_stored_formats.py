"""What earlier versions stored must open, predict and resume. Add a fixture per format; never replace one."""

import shutil

import numpy as np
import pytest
from PIL import Image

from support.shell import ROOT, install

FIXTURES = ROOT / "tests/fixtures"
ENTRY_POINTS = """
[vision_cli.models]
stored_net = stored_plugins:stored_net
[vision_cli.datasets]
stripes = stored_plugins:stripes
"""


@pytest.mark.parametrize("home", sorted(FIXTURES.glob("home-*")), ids=lambda path: path.name)
def test_a_stored_home_opens_predicts_and_resumes(fresh, extra_site, tmp_path, home):
    install(extra_site, "stored_plugins", (FIXTURES / "stored_plugins.py").read_text(), ENTRY_POINTS)
    shutil.copytree(home, fresh.home)
    stopped, finished = fresh.json("runs", "list")
    assert (finished["status"], finished["aliases"], finished["metrics"]["test_accuracy"]) == ("succeeded", ["kept"], 1)
    assert len(fresh.client.history(1)) == 6
    assert len(fresh.client.predictions(1)) == 12

    Image.fromarray(np.tile(np.uint8([10, 130] * 4), (8, 1))).save(tmp_path / "down.png")
    assert fresh.json("predict", "kept", tmp_path / "down.png")[0]["label"] == "down"

    assert (stopped["status"], stopped["epoch"]) == ("cancelled", 2)
    resumed = fresh.json("runs", "resume", 2)
    assert "Resuming at step 10, after 2 epochs" in fresh("runs", "logs", 2)
    assert (resumed["epoch"], resumed["metrics"]["test_accuracy"]) == (6, 1)
    assert resumed["metrics"]["val_loss"] == pytest.approx(finished["metrics"]["val_loss"], abs=0.02)
