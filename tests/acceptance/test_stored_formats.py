"""What earlier versions stored must open, predict and resume. Add a fixture per format; never replace one."""

import shutil

import numpy as np
import pytest
from PIL import Image
from sqlalchemy import update

from support.shell import ROOT, install, until
from vision_cli.store.tables import runs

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

    later = fresh.train("--dataset", "stripes", plugin="stored_net")
    assert (later["split_from"], later["fingerprint"]) == (2, finished["fingerprint"])
    assert fresh.json("runs", "compare", "kept", later["id"])["paired"]["images"] == 6
    assert fresh.json("submit", "eval", "kept")["metrics"]["test_accuracy"] == 1


def test_a_built_in_plugin_s_run_resumes_after_an_upgrade_but_not_after_an_edit(vision, colours):
    client, run_id = vision.client, vision.train("--data", colours, "--epochs", 9999, "--detach", plugin="mlp")["id"]
    until(lambda: client.run(run_id).checkpoints)
    began = client.cancel(run_id)

    def recorded_by(version):
        provenance = began.provenance | {"model_source": "other", "versions": {"vision-cli-framework": version}}
        with client.store.database.write() as connection:
            connection.execute(update(runs).filter_by(id=run_id).values(provenance=provenance))

    recorded_by(began.provenance["versions"]["vision-cli-framework"])
    assert "'mlp' has been edited" in vision.refuses("runs", "resume", run_id)
    recorded_by("0.0.1")
    vision("runs", "resume", run_id, "--detach")
    until(lambda: (run := client.run(run_id)).finished or run.epoch > began.epoch)
    assert client.cancel(run_id).status == "cancelled"
