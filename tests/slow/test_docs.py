"""The docs' `sh` and `python` blocks run as they are written, against a wheel installed outside the checkout."""

import csv
import io
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx2
import pytest
from PIL import Image, ImageCms

from support.images import colour_folder, photo, put
from support.shell import ROOT, Shell, need_onnx, until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("docs")]  # They share one user, whose runs add up.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def environment_with(folder, wanted):
    """A new virtual environment, with links to some of this one's packages in place of downloads."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if wanted(path.name.lower()):
            (packages / path.name).symlink_to(path)
    return folder / "bin"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """Runs shell text as someone with the wheel installed, a folder of photos and one trained run."""
    top = tmp_path_factory.mktemp("user")
    bin_folder = environment_with(top / "env", lambda name: "vision_cli" not in name and not name.startswith("vision_"))
    shell, work = Shell(top / "home"), colour_folder(top / "work/photos").parent
    put(work / "more-photos", *(f"{colour}/new{n}.png" for colour in ("red", "green", "blue") for n in range(8)))
    variables = os.environ | shell.variables | {"PATH": f"{bin_folder}:{os.environ['PATH']}", "PYTHONPATH": ""}

    def run(script, program=("bash", "-euc")):
        result = subprocess.run([*program, script], cwd=work, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"
        return result.stdout

    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", top], cwd=ROOT, check=True)
    run(f"python -m pip install --no-deps --no-index {next(top.glob('*.whl'))}")
    assert str(top) in run("python -c 'import vision_cli; print(vision_cli.__file__)'")
    run("vision-cli submit train --plugin resnet_small --data photos --epochs 6")
    run.work, run.shell, run.bin = work, shell, bin_folder
    yield run
    shell.close()


@pytest.mark.parametrize("page", ["training", "data", "plugins", "deployment", "python"])
def test_a_page_s_commands_and_snippets_run(user, page):
    scripts = [(text, ("bash", "-euc")) for text in blocks(f"docs/{page}.md", "sh")]
    scripts += [(text, ("python", "-c")) for text in blocks(f"docs/{page}.md", "python")]
    assert scripts
    if page == "deployment":
        need_onnx()
    for text, program in scripts:
        # The default for so few photos is 80 epochs, and two show as well that a command works.
        text = re.sub(r"(submit \w+ --plugin \w+ --data ./photos)", r"\1 --epochs 2", text)
        user(text, program)


def test_the_manual_s_config_file_sweeps(user):
    (user.work / "sweep.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert "Winner" in user("vision-cli submit sweep --config sweep.toml --trials 2")


def console_lines(page):
    """The commands of a page's `console` blocks, which hold placeholders or never end."""
    return [line.removeprefix("$ ") for text in blocks(page, "console") for line in text.splitlines()]


def test_the_manual_s_requests_are_answered(user):
    serve, *requests = console_lines("docs/deployment.md")
    url = user.shell.server(*serve.split()[1:], program=user.bin / "vision-cli", env={"PYTHONPATH": ""})
    for name in ("photo", "a", "b"):
        Image.open(user.work / "photos/red/1.png").save(user.work / f"{name}.jpg")
    answers = [user(line.replace("http://127.0.0.1:8000", url) + " --noproxy '*'") for line in requests]
    assert [answer.count('"path"') + answer.count('"file"') for answer in answers] == [1, 2]
    assert all("red" in answer for answer in answers)


def test_the_manual_s_cluster_commands_run(user, shells, cluster_urls):
    lines = [line for line in console_lines("docs/cluster.md") if not line.startswith("docker")]
    cancel, resume, prune, doctor, *exports, upgrade, worker, submit = lines
    assert [line.split()[1].partition("=")[0] for line in exports] == list(cluster_urls)
    lab = shells(**cluster_urls)
    setting = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in lab.variables.items())
    user(setting + upgrade)
    lab.start(*shlex.split(worker, comments=True)[1:], "--devices", "cpu,cpu", program=user.bin / "vision-cli")
    until(lambda: len(lab.client.workers()) == 2)
    assert "Run 1 succeeded" in user(setting + submit.replace("resnet18", "resnet18 -P pretrained=false --epochs 1"))
    lab.train("--data", user.work / "photos", "--epochs", 200, "--detach")
    said = user(setting + "\n".join([cancel, resume, prune, doctor]).replace(" 7 ", " 2 "))
    assert all(part in said for part in ("Run 2 is cancelled", "Run 2 succeeded", "from 0 runs", "2 live"))


@pytest.mark.parametrize("recipe", sorted(path.name for path in (ROOT / "examples").glob("*_tutorial.toml")))
def test_each_tutorial_s_settings_train(user, recipe):
    [line] = console_lines("docs/training.md")
    line = line.replace("examples/ants_bees.toml", str(ROOT / "examples" / recipe)).replace("PATH", "photos")
    assert "Test accuracy" in user(f"{line} --dataset folder --epochs 1")


def test_the_readme_s_tour_runs(user):
    [tour] = [text for text in blocks("README.md", "sh") if text.startswith("vision-cli")]
    assert "Test accuracy" in user(tour)


def test_a_new_dataset_plugin_installs_passes_its_test_and_trains(user):
    user("vision-cli plugins new site-photos --kind dataset; python -m pip install -e ./site-photos")
    user("python -m pytest site-photos")
    assert "succeeded" in user("vision-cli submit train --plugin mlp --dataset site-photos --data photos --epochs 1")


def test_the_wheel_holds_the_dashboard(user):
    url = user.shell.server("ui", program=user.bin / "vision-cli", env={"PYTHONPATH": ""})
    assert [
        httpx2.get(url + path, trust_env=False).status_code for path in ("/", "/runs/1", "/static/dashboard.js")
    ] == [200] * 3


def test_the_onnx_snippet_gives_predict_s_answers_without_torch(user, tmp_path):
    need_onnx()
    folder = tmp_path / "more-photos/any"
    folder.mkdir(parents=True)
    exif, srgb = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[274] = 6
    photo(1, (801, 603)).save(folder / "turned.jpg", exif=exif)
    photo(2).convert("L").save(folder / "grey.png")
    photo(3).save(
        folder / "profile.webp",
        icc_profile=srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ"),
    )
    Image.merge("RGBA", [*photo(4).split(), photo(5).convert("L")]).save(folder / "alpha.png")
    photo(6).save(folder / "turned.tif", exif=exif)
    user(f"vision-cli export 1 -o {tmp_path}/model.onnx")
    expected = list(csv.DictReader(io.StringIO(user(f"vision-cli predict 1 {folder} --csv"))))

    bare = environment_with(tmp_path / "bare", lambda name: re.match(r"(onnxruntime|numpy|pil|pillow)\b", name))
    script = (
        "import importlib.util\nassert not importlib.util.find_spec('torch')\n"
        + blocks("docs/deployment.md", "python")[0]
    )
    lines = subprocess.check_output([bare / "python", "-I", "-c", script], cwd=tmp_path, text=True).splitlines()
    assert [line.split()[1] for line in lines] == [row["label"] for row in expected]
    assert [float(line.split()[2]) for line in lines] == pytest.approx(
        [float(row["confidence"]) for row in expected], abs=1e-4
    )
