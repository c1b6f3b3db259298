import os

# Tests run side by side, so each takes one thread. torch and NumPy read this as they load.
os.environ["OMP_NUM_THREADS"] = "1"

import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support import sample_plugins, services
from support.images import colour_folder
from support.shell import Shell, install, need

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def site(tmp_path_factory):
    """Hide the developer's own settings, and install the sample plugins for this process and its children."""
    source = Path(sample_plugins.__file__).read_text()
    folder = install(tmp_path_factory.mktemp("site"), "sample_plugins", source, sample_plugins.ENTRY_POINTS)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("VISION_") and "_TEST_" not in name]:
            patch.delenv(name)
        patch.setenv("PYTHONPATH", str(folder))
        patch.setenv("VISION_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("NO_COLOR", "1")
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VISION_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def extra_site(tmp_path, monkeypatch):
    """A folder on the path, for a test to install its own packages into."""
    folder, before = tmp_path / "site", set(sys.modules)
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{folder}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield folder
    for name in set(sys.modules) - before:
        if str(folder) in str(getattr(sys.modules[name], "__dict__", {}).get("__file__")):
            del sys.modules[name]


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes of 20 images. Shared, so tests that change data make their own."""
    return colour_folder(tmp_path_factory.mktemp("data") / "colours")


@pytest.fixture
def shells(tmp_path):
    """Makes users, each with a home of their own, and ends whatever they leave running."""
    made = []

    def make(**variables):
        made.append(Shell(tmp_path / f"home{len(made)}", **variables))
        return made[-1]

    yield make
    for shell in made:
        shell.close()


@pytest.fixture
def fresh(shells):
    return shells()


@pytest.fixture(scope="session")
def vision(tmp_path_factory, site):
    """One home for the tests that can share it, so that they share its warm worker too."""
    shell = Shell(tmp_path_factory.mktemp("shared") / "a home #1?", VISION_IDLE_SECONDS="3600")
    yield shell
    shell.close()


@pytest.fixture(scope="session")
def trained(vision, colours):
    return vision.train("--data", colours, "--epochs", 6)


def _service(kind):
    @pytest.fixture(scope="session")
    def fixture():
        server = kind().start()
        yield server
        server.close()

    return fixture


postgres, redis, s3 = map(_service, (services.Postgres, services.Redis, services.S3))


@pytest.fixture
def cluster_urls(postgres, redis, tmp_path):
    redis.flush()
    return {
        "VISION_DATABASE_URL": postgres.new_database(),
        "VISION_BROKER_URL": redis.url,
        "VISION_ARTIFACTS_URL": str(tmp_path / "artifacts"),
    }


@pytest.fixture
def cluster(shells, cluster_urls):
    shell = shells(**cluster_urls)
    shell("db", "upgrade")
    return shell


@pytest.fixture(params=["fresh", "cluster"], ids=["sqlite", "postgres"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def real_data():
    return Path(need(os.environ.get("VISION_TEST_DATA"), "real datasets in VISION_TEST_DATA"))
