import re
import subprocess
import sys

import pytest

from support.engine import plan_of
from support.shell import ROOT
from vision_cli.settings import Settings
from vision_cli.spec import read_config


def test_the_reference_is_up_to_date():
    fresh = subprocess.check_output([sys.executable, ROOT / "docs/reference.py"], text=True)
    assert (ROOT / "docs/reference.md").read_text() == fresh, "run `make docs`"


def test_every_setting_is_documented_and_every_link_leads_somewhere():
    documented = set(re.findall(r"VISION_\w+", (ROOT / "docs/cluster.md").read_text()))
    assert {f"VISION_{name.upper()}" for name in Settings.model_fields} <= documented
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_every_example_resolves_to_what_it_says(path, colours):
    values = read_config(path) | {"dataset": "folder"}
    config = plan_of(colours, **values).config.given()
    assert all(config[key] in (value, [value]) for key, value in values.items() if key != "model")
