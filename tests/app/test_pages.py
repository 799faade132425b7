"""A real browser uses the status page and the review page of a real server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from playwright.sync_api import expect

from benchmarks.server import copy_app, serving
from tests.app.clients import GRID, run, submit, wait_for
from tests.app.review_page import TestReviewPage  # noqa: F401
from tests.support import balls
from tests.support.browser import DEADLINE_MS, chromium, open_page
from tests.support.helpers import affine_for, blobs, make_model, save_nifti
from tests.support.loopback import answering

pytestmark = pytest.mark.slow
expect.set_options(timeout=DEADLINE_MS)

MARKUP = '<img src=x onerror=throw(1)>&amp; "O\'Brien" #1 ü'
PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for seed, name in enumerate(["one", "two", "three", MARKUP]):
        save_nifti(folder / "studies" / f"{name}.nii.gz", balls.scanned(*GRID, seed), GRID[1])
    save_nifti(folder / "studies" / "large.nii", blobs((150, 150, 150)))
    return folder


@pytest.fixture(scope="module")
def served(folder):
    """The model `m` knows the balls, and `empty` has no weights."""
    app = copy_app(folder / "app")
    balls.publish_knowing_weights(make_model(app, **balls.SETTINGS))
    conf = {"models": "m,empty", "empty.labels": json.dumps([MARKUP]), "cache_dir": folder / "cache"}
    conf |= {"m.max_epochs": 10**6, "m.steps_per_epoch": 2, "m.learning_rate": 1e-9, "m.workers": 0}
    with serving(app, folder / "studies", conf) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def status(served, browser):
    """The status page on a phone in the dark. A test must leave it without an error, and no wider than the phone."""
    with open_page(browser, **PHONE) as page:
        page.goto(served.url)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]
        assert (page.script_errors, page.outside_requests, page.locator("main img").count()) == ([], [], 0)


def scan_row(page, text):
    return page.locator("#scans article").filter(has_text=text)


def agree(page):
    page.locator("#question .primary").click()


def test_the_status_page_shows_the_models_and_the_computer(status):
    expect(status.locator("#models article").first).to_contain_text(re.compile(r"m\s+trained.*liver.*lesion", re.S))
    expect(status.locator("#models article").last).to_contain_text("untrained")
    expect(status.locator("#models article").last).to_contain_text(MARKUP)
    expect(status.locator("#computer")).to_contain_text(re.compile("Packages: monailabel.*The cache takes", re.S))
    assert status.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 20, 24)"


def test_the_routes_are_listed_offline_and_swagger_stays(status, served):
    status.get_by_role("link", name="API").click()
    expect(status.locator("table")).to_contain_text("POST /infer/{model}")
    assert "swagger-ui" in requests.get(f"{served.url}/swagger").text
    assert "redoc" in requests.get(f"{served.url}/docs").text


def test_scans_are_refused_or_skipped_with_a_reason_until_they_are_mended(status, served, folder):
    (broken := folder / "studies" / "broken.nii.gz").write_bytes(b"no scan")
    (stray := folder / "studies" / "labels" / "final" / "nobody.nii.gz").write_bytes(b"")
    assert submit(served, "three", affine=affine_for(origin=(900, 900, 900))).ok
    expect(scan_row(status, "broken")).to_contain_text(re.compile(r"refused\s+broken\.nii\.gz", re.S))
    expect(scan_row(status, "nobody")).to_contain_text("no scan of that name is served")
    expect(scan_row(status, "three")).to_contain_text(re.compile("skipped.*Train will skip this label", re.S))

    broken.unlink()
    stray.unlink()
    requests.delete(f"{served.url}/datastore/label", params={"id": "three", "tag": "final"}).raise_for_status()
    expect(status.locator("#counts")).to_contain_text("0 skipped, 0 refused")
    status.get_by_role("searchbox").fill("o'brien u\u0308")
    expect(status.locator("#scans a")).to_have_text([MARKUP])
    status.locator("#scans a").click()
    assert status.evaluate("new URLSearchParams(location.search).get('scan')") == MARKUP


def test_warnings_and_failures_of_runs_outlast_many_clean_runs(status, served):
    warning = run(served, MARKUP, declared_value=True).json()["warnings"][0]
    failure = requests.post(f"{served.url}/infer/empty?image=two").json()["detail"]
    for _ in range(11):
        assert run(served).json()["warnings"] == []
    recent = status.locator("#recent article")
    expect(recent.filter(has_text="Run m on one")).to_have_count(10)
    expect(recent.filter(has_text=MARKUP)).to_contain_text(warning)
    expect(recent.filter(has_text="failed")).to_contain_text(failure)
    expect(recent.first).to_contain_text(re.compile("RAM: .* used at most, .* planned"))


def test_a_batch_says_which_scans_it_has_skipped(status, served, folder):
    (cut := folder / "studies" / "cut.nii.gz").write_bytes((folder / "studies" / "one.nii.gz").read_bytes()[:9000])
    expect(scan_row(status, "cut")).to_be_visible()
    requests.post(f"{served.url}/batch/infer/m", json={"images": ["cut", "two"]}).raise_for_status()
    expect(status.locator("#recent article").first).to_contain_text(re.compile("Batch m.*skipped cut.*truncated", re.S))
    expect(scan_row(status, "cut")).to_contain_text("The last batch of m skipped it")
    cut.unlink()


def test_the_stats_of_the_stock_app_or_of_another_computer_are_no_running_train(served, folder):
    (stats := folder / "app" / "model" / "empty" / "train_stats.json").parent.mkdir(exist_ok=True)
    for content, is_shown in [({"epoch": 50, "total_epochs": 50}, False), ({"stage": "training", "epoch": 1}, True)]:
        stats.write_text(json.dumps(content))
        page = requests.get(f"{served.url}/status/models").text
        assert ("Still running" in page, "Interrupted" in page) == (False, is_shown)
    stats.unlink()


def test_a_run_shows_its_progress_and_is_stopped_by_keyboard(status, served):
    with ThreadPoolExecutor() as clients:
        endless = clients.submit(run, served, "large", overlap=0.95)
        job = status.locator("#jobs article").filter(has_text="large")
        expect(job).to_contain_text(re.compile(r"\d+ of \d+, [\d:]+ left.*planned", re.S))
        queued = clients.submit(run, served)
        expect(status.locator("#jobs article").last).to_contain_text(re.compile(r"Run m on one\s+waiting"))

        stop = job.get_by_role("button")
        stop.focus()
        query, before = stop.get_attribute("data-query"), job.inner_text()
        expect(job).not_to_have_text(before, use_inner_text=True)
        for key in ("Enter", "Tab", "Enter"):  # The button has kept the focus while the page has changed.
            status.keyboard.press(key)
        assert "stopped on the server's status page" in endless.result(60).json()["detail"]
        assert queued.result(60).ok
    expect(status.locator("#jobs")).to_contain_text("Nothing is running")
    assert requests.post(f"{served.url}/status/stop", params=json.loads(query)).status_code == 409


def test_train_is_started_followed_and_stopped(status, served):
    status.get_by_role("button", name="Train m").click()
    expect(status.get_by_role("alert")).to_contain_text("There is no labelled scan yet")
    assert all(submit(served, name).ok for name in ("one", "two", "three"))
    status.get_by_role("button", name="Train m").dblclick()
    expect(status.locator("#jobs article")).to_contain_text(re.compile(r"Epochs:\s+[1-9].* left.*planned", re.S))
    expect(status.get_by_role("img", name="Training loss")).to_be_visible()
    assert len(requests.get(f"{served.url}/train/?all=true").json()) == 1
    wait_for(lambda: requests.get(f"{served.url}/status/report?model=m").ok)

    status.get_by_role("button", name="Stop Train m").click()
    agree(status)
    expect(status.locator("#models")).to_contain_text("Stopped before its end")
    status.get_by_role("link", name="Report").click()
    expect(status.frame_locator("iframe").locator("#ending")).to_contain_text("Stopped before its end")
    for name in ("one", "two", "three"):
        requests.delete(f"{served.url}/datastore/label", params={"id": name, "tag": "final"}).raise_for_status()


def test_earlier_weights_are_served_again_and_none_is_lost(status, served, folder):
    weights = folder / "app" / "model" / "m.pt"
    first, other = weights.read_bytes(), make_model(folder / "other", **balls.SETTINGS | {"labels": "spleen"})
    balls.publish_knowing_weights(other)
    upload = {"file": ("m.pt", second := other.published_path.read_bytes())}
    requests.put(f"{served.url}/model/m", files=upload).raise_for_status()
    assert run(served).json()["label_names"] == {"spleen": 1}

    status.get_by_text("Earlier weights").first.click()
    status.locator(".version").filter(has_text="liver", has_not_text="not published").first.get_by_role(
        "button"
    ).click()
    agree(status)
    expect(status.locator(".version").filter(has_text="labels: spleen").get_by_role("button")).to_be_visible()
    assert weights.read_bytes() == first
    assert second in [path.read_bytes() for path in weights.parent.glob("m/earlier/*.pt")]
    by_path = requests.post(f"{served.url}/status/restore", params={"model": "m", "key": str(other.published_path)})
    assert by_path.status_code == 404


def test_another_site_can_neither_press_a_button_nor_read_or_frame_a_page(served, browser):
    fetches = """server => Promise.all([
        fetch(`${server}/status/train?model=m`, {method: "POST"}), fetch(`${server}/status/scans`),
    ]).then(replies => replies.map(reply => reply.status))"""
    framing = f'<iframe src="{served.url}/"></iframe>'.encode()
    with answering(lambda _: framing, "text/html") as site, open_page(browser) as page:
        page.goto(site)
        assert page.evaluate(fetches, served.url) == [403, 403]
        assert page.frames[1].locator("#jobs").count() == 0


def test_a_page_does_not_pass_old_news_for_current(status):
    expect(status.locator("#jobs")).to_contain_text("Nothing is running")
    status.route("**/status/jobs", lambda route: route.abort())
    expect(status.locator("#jobs")).to_have_text("The server does not answer.")
    status.unroute("**/status/jobs")
    expect(status.locator("#jobs")).to_contain_text("Nothing is running")


def test_a_request_that_is_never_answered_is_given_up(status):
    expect(status.locator("#jobs")).to_contain_text("Nothing is running")
    status.evaluate("() => { const real = AbortSignal.timeout; AbortSignal.timeout = (ms) => real(ms / 30); }")
    status.route("**/status/jobs", lambda route: None)
    expect(status.locator("#jobs")).to_have_text("The server does not answer.")
    status.unroute_all(behavior="ignoreErrors")
