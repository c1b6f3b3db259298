import pytest

from support.engine import plan_of
from vision_cli import VisionError
from vision_cli.errors import redact
from vision_cli.settings import load_settings
from vision_cli.spec import TrainSpec, overlay, read_config, validate


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epochs": -1}, "epochs = -1"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"lr": float("nan")}, "finite"),
        ({"split": "70/20/20"}, "add up to 100"),
        ({"split": "100/0/0"}, "add up to 100"),
        ({"optimizer": "adamm"}, "'muon', 'adamw', 'adam' or 'sgd'"),
        ({"freeze": True, "epochs": 3}, "epochs has no effect with freeze"),
        ({"schedule": "cosine", "gamma": 0.5}, "gamma has no effect without its schedule"),
        ({"mean": [0.5]}, "set together"),
        ({"folds": 3, "early_stop": 2}, "early_stop cannot go with folds"),
        ({"folds": 3, "schedule": "plateau"}, "plateau cannot go with folds"),
    ],
)
def test_a_bad_option_is_refused_by_name(values, message):
    with pytest.raises(VisionError, match=message):
        validate(TrainSpec, values)


def test_a_flag_beats_whatever_in_the_file_would_undo_it():
    file = {"rotate": 15, "epochs": 9, "schedule": "step", "gamma": 0.5, "model": {"a": 1, "b": 2}}
    flags = {"augment": "none", "schedule": "cosine", "model": {"b": 3}}
    assert overlay(file, flags) == {"epochs": 9, "augment": "none", "schedule": "cosine", "model": {"a": 1, "b": 3}}
    assert overlay({"epochs": 9, "seed": 1}, {"freeze": True}) == {"seed": 1, "freeze": True}


def test_a_config_saved_by_notepad_reads_the_same_and_its_paths_start_beside_it(tmp_path):
    (tmp_path / "c.toml").write_bytes(b'\xef\xbb\xbfdata = "photos"\r\nepochs = 2\r\n')
    assert read_config(tmp_path / "c.toml") == {"data": str(tmp_path / "photos"), "epochs": 2}


def test_a_resolved_config_resolves_to_itself(colours):
    for options in ({}, {"schedule": "step", "augment": "strong"}, {"plugin": "pretrained", "freeze": True}):
        config = plan_of(colours, **options).config.given()
        assert plan_of(**config).config.given() == config


def test_each_optimiser_has_its_own_rate_and_pretrained_weights_a_gentle_one(colours):
    rates = {name: plan_of(colours, optimizer=name).config.lr for name in ("muon", "adamw", "adam")}
    assert rates["muon"] > rates["adamw"] > rates["adam"]
    assert plan_of(colours, plugin="pretrained", optimizer="adamw").config.lr < rates["adamw"] / 2


def test_nothing_is_mirrored_or_cropped_unless_asked(colours):
    config = plan_of(colours, plugin="resnet_small").config
    assert (config.hflip, config.vflip, config.crop, config.rotate) == (False, False, 1, 0)
    assert plan_of(colours, augment="photo").config.hflip


def test_half_a_cluster_is_refused(monkeypatch):
    monkeypatch.setenv("VISION_BROKER_URL", "redis://127.0.0.1:1/0")
    with pytest.raises(VisionError, match="VISION_DATABASE_URL and VISION_ARTIFACTS_URL"):
        load_settings()


def test_the_home_is_private(tmp_path):
    assert load_settings(tmp_path / "new").folder().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "url", ["redis://:sec/r@t@h/0", "postgresql://me:secret@h/d", "postgresql://h/d?password=secret"]
)
def test_passwords_are_hidden(url):
    assert "sec" not in redact(f"Cannot reach {url} today")


@pytest.mark.parametrize("url", ["amqp://host", "redis://:sec/ret@host:6379/0", "redis://:sec#ret@host"])
def test_a_broker_url_that_cannot_work_is_refused_without_its_password(monkeypatch, url):
    for name in ("DATABASE", "BROKER", "ARTIFACTS"):
        monkeypatch.setenv(f"VISION_{name}_URL", url)
    with pytest.raises(VisionError, match="percent-encoded") as raised:
        load_settings()
    assert "sec" not in str(raised.value)


def test_a_choice_may_be_spelt_as_papers_spell_it():
    assert validate(TrainSpec, {"optimizer": "AdamW", "schedule": "one-cycle"}).given() == {
        "optimizer": "adamw",
        "schedule": "one_cycle",
    }
