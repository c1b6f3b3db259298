import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import httpx2
import pytest

from support.images import colour_folder, encoded, noisy
from vision_cli.web.guard import MAX_REQUEST_BYTES

RED, BLUE = encoded(noisy((200, 40, 40), 1)), encoded(noisy((40, 40, 200), 1), "JPEG")
HOSTILE = "<img src=x onerror=alert(1)>"


def connect(url):
    return httpx2.Client(base_url=url, trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def api(vision, trained):
    with connect(vision.server("serve", trained["id"])) as client:
        yield client


@pytest.fixture(scope="module")
def ui(vision):
    with connect(vision.server("ui")) as client:
        yield client


@pytest.fixture(scope="module")
def hostile(vision, tmp_path_factory):
    """A run with markup in every name, and with a mistake among its held-out images."""
    data = tmp_path_factory.mktemp("hostile")
    colour_folder(data / "train", 12, ["red", f"blue{HOSTILE}"])
    (data / "test/red").mkdir(parents=True)
    (data / f'test/red/"{HOSTILE}.jpg').write_bytes(BLUE)
    (data / "test/red/fine.png").write_bytes(RED)
    return vision.train("--data", data, "--epochs", 8, "--name", HOSTILE, "--tag", HOSTILE)


def test_the_server_answers_as_predict_does(api, vision, trained, colours):
    path = colours / "green/3.png"
    [expected] = vision.json("predict", trained["id"], path)
    for answer in (
        api.post("/predict", files={"file": path.read_bytes()}),
        api.post("/predict", content=path.read_bytes()),
    ):
        assert answer.json()["label"] == expected["label"]
        assert answer.json()["confidence"] == pytest.approx(expected["confidence"])
    several = api.post("/predict/batch?top_k=1", files=[("files", ("a.png", RED)), ("files", ("b.jpg", BLUE))]).json()
    assert [(row["path"], row["label"], len(row["top"])) for row in several] == [
        ("a.png", "red", 1),
        ("b.jpg", "blue", 1),
    ]
    assert api.post("/predict?min_confidence=1", content=RED).json()["label"] == "unsure"
    assert api.get("/health").json() == {"status": "ok"}
    assert {"/predict", "/predict/batch"} <= api.get("/openapi.json").json()["paths"].keys()


def test_requests_share_batches_and_each_gets_its_own_answer(api):
    before = api.get("/").json()
    with ThreadPoolExecutor(16) as pool:
        labels = list(pool.map(lambda n: api.post("/predict", content=(RED, BLUE)[n % 2]).json()["label"], range(200)))
    after = api.get("/").json()
    assert labels == ["red", "blue"] * 100
    assert after["batches"] - before["batches"] < after["images"] - before["images"] == 200


def test_a_bad_upload_gets_a_4xx_that_names_the_cause(api):
    cases = [
        (api.post("/predict", files={"file": ("cut.png", RED[:200])}), 422, "cut.png: damaged"),
        (api.post("/predict"), 400, "No image was sent"),
        (api.post("/predict", files=[("file", RED)] * 2), 400, "/predict/batch"),
        (api.post("/predict/batch", files=[("files", RED)] * 65), 400, "Too many files"),
        (api.post("/predict", content=b"P4 12000 12000 "), 422, "limit of 120 megapixels"),
        (api.post("/predict", content=bytes(MAX_REQUEST_BYTES + 1)), 413, "at most 64 MiB"),
        (api.post("/predict", content=(bytes(2**20) for _ in range(65))), 413, "at most 64 MiB"),
    ]
    assert [(answer.status_code, cause in answer.json()["detail"]) for answer, _, cause in cases] == [
        (code, True) for _, code, _ in cases
    ]


def test_both_servers_refuse_foreign_hosts_and_cross_site_writes(api, ui, trained):
    for client, path in ((api, "/predict"), (ui, f"/runs/{trained['id']}/predict")):
        assert client.get("/", headers={"Host": "evil.example"}).status_code == 400
        assert client.get("/", headers={"Host": "localhost:9"}).status_code == 200
        for headers in (
            {"Origin": "http://evil.example"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            assert client.post(path, content=RED, headers=headers).status_code == 403
        assert client.post(path, content=RED, headers={"Origin": str(client.base_url)}).status_code == 200


def test_listening_beyond_loopback_needs_a_token_and_a_token_is_then_required(fresh):
    for words in (["ui"], ["serve", "1"]):
        assert "Set VISION_TOKEN" in fresh.refuses(*words, "--host", "0.0.0.0")
    with connect(fresh.server("ui", env={"VISION_TOKEN": "open sesame"})) as client:
        assert [client.get(path).status_code for path in ("/", "/?token=wrong", "/static/dashboard.js", "/health")] == [
            401,
            401,
            401,
            200,
        ]
        assert "No runs yet" in client.get("/", headers={"Authorization": "Bearer open sesame"}).text
        assert client.get("/workers?token=open+sesame").headers["location"] == "/workers"
        assert "No worker is live" in client.get("/workers").text


def test_the_report_is_whole_and_its_command_repeats_the_run(vision, hostile, tmp_path):
    vision("runs", "report", hostile["id"], "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    for heading in (
        "Curves",
        "Confusion matrix",
        "Classes",
        "Most confident mistakes",
        "Likely wrong labels",
        "Calibration",
        "Data",
    ):
        assert f"<h2>{heading}" in page
    assert page.count("data:image/jpeg") == 3
    assert HOSTILE not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    command = shlex.split(unescape(re.search(r"<pre>(vision-cli submit .*)</pre>", page)[1]))
    assert vision.json(*command[1:], "--dry-run") == hostile["config"]


def test_dashboard_pages_keep_text_as_text_and_a_cell_opens_its_images(ui, hostile, trained):
    base = f"/runs/{hostile['id']}"
    cells = [unescape(link) for link in re.findall(r'href="([^"]*/images\?[^"]*)"', ui.get(base).text)]
    for path in (
        "/",
        f"/?tag={HOSTILE}",
        base,
        *cells,
        f"/compare?run={hostile['id']}&run={trained['id']}",
        "/workers",
    ):
        page = ui.get(path)
        assert page.status_code == 200
        assert HOSTILE not in page.text
        assert not re.search(r'(src|href)="(http|//)', page.text)
        for image in re.findall(r'<img[^>]* src="(/[^"]*)"', page.text):
            assert ui.get(unescape(image)).headers["content-type"].startswith("image/")
    assert [ui.get(cell).text.count("<figure>") for cell in cells] == [1, 1]
    assert ui.get("/", params={"tag": HOSTILE}).text.count('name="run"') == 1


def test_the_dashboard_serves_only_a_run_s_own_unchanged_images(ui, vision, colours, tmp_path):
    run = vision.train("--data", data := colour_folder(tmp_path / "d", 5))
    shutil.copy(colours / "red/19.png", data / "red/later.png")
    shutil.copy(colours / "red/18.png", data / "red/1.png")
    samples = ("red/0.png", "red/1.png", "red/later.png", str(colours / "red/0.png"), "../d/red/0.png")
    assert [ui.get(f"/runs/{run['id']}/image", params={"sample": sample}).status_code for sample in samples] == [
        200,
        404,
        404,
        404,
        404,
    ]
    assert [
        ui.get(path).status_code
        for path in ("/runs/99999999999", "/runs/x", "/?sort=nonsense", "/static/%2e%2e/guard.py")
    ] == [404, 400, 404, 404]
