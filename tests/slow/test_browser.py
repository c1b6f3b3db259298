import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.images import colour_folder
from support.shell import need, until

pytestmark = pytest.mark.slow
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=60_000)


@pytest.fixture
def page(fresh):
    """A page of a new home's dashboard. Any script error, or request to anywhere else, fails the test."""
    browser_path = need(os.environ.get("VISION_TEST_BROWSER") or shutil.which("chromium"), "Chromium")
    url, trouble = fresh.server("ui"), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=_FLAGS)
        page = browser.new_page(base_url=url)
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url.startswith((url, "data:")) or trouble.append(request.url))
        yield page
        browser.close()
    assert trouble == []


def test_a_run_is_watched_live_and_cancelled(fresh, page, colours, tmp_path):
    page.goto("/")
    expect(page.get_by_text("No runs yet")).to_be_visible()
    fresh.train("--data", colours, "--epochs", 2000, "-P", f"control={tmp_path}", "--detach")
    page.get_by_role("link", name="1 train").click()
    chart = page.get_by_alt_text("Loss and accuracy by epoch")
    expect(chart).not_to_have_attribute("src", chart.get_attribute("src"))
    expect(page.locator("#log")).to_contain_text("Epoch 9/2000")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel run").click()
    expect(page.locator("h1")).to_contain_text("cancelled")
    assert fresh.client.run(1).status == "cancelled"


def test_runs_are_sorted_filtered_paged_compared_and_tried(fresh, page, tmp_path):
    data = colour_folder(tmp_path / "photos")
    good, bad = (
        fresh.train("--data", data, "--epochs", 6, "--lr", lr, "--tag", tag)
        for lr, tag in ((0.02, "good"), (1e-6, "<b>"))
    )
    for _ in range(50):
        fresh.train("--queue", "nobody", "--detach")
    page.goto("/")
    first = page.locator("tr:has(input) b").first
    expect(first).to_have_text("52")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tr:has(input)")).to_have_count(2)
    page.get_by_role("link", name="Val loss").click()
    expect(first).to_have_text(str(good["id"]))
    page.get_by_label("Tag").fill("<b>")
    page.get_by_role("button", name="Filter").click()
    expect(first).to_have_text(str(bad["id"]))

    page.goto("/?status=succeeded")
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("row").filter(has_text="lr")).to_contain_text("0.02")
    until(lambda: page.locator("img.chart").evaluate("image => image.naturalWidth"))

    page.goto(f"/runs/{good['id']}")
    page.locator("input[type=file]").set_input_files(data / "green/1.png")
    expect(page.locator("#answer b")).to_have_text("green")
    dropped = page.evaluate_handle(
        "() => { const t = new DataTransfer(); t.items.add(new File(['x'], 'notes.txt')); return t; }"
    )
    page.locator(".drop").dispatch_event("drop", {"dataTransfer": dropped})
    expect(page.locator("#answer")).to_contain_text("notes.txt: not an image")
    page.locator(".matrix a").first.click()
    expect(page.locator("figure img")).to_have_count(3)
    until(lambda: page.locator("figure img").first.evaluate("image => image.naturalWidth"))
    page.get_by_role("link", name="Workers").click()
    expect(page.get_by_role("row").filter(has_text="nobody").first).to_contain_text("50")

    def background(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")

    assert background("light") != background("dark")
