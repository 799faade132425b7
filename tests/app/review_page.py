"""A real browser uses the review page. `test_pages.py` imports these tests, and has their server and browser."""

import re
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
import pytest
import requests
from playwright.sync_api import expect

from tests.app.clients import wait_for
from tests.support import balls
from tests.support.browser import open_page
from tests.support.helpers import read_with_itk, save_nifti

NAME = "z <img src=x onerror=throw(1)> &amp; #1 ü"
GRID = balls.centred("SLA", (3.0, 1.0, 1.5), (16, 56, 30))
TRUTH = balls.truth(*GRID)
DESKTOP = {"viewport": {"width": 1200, "height": 760}}
PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark", "has_touch": True}
# It returns the left, top, right and bottom of the pixels that are light grey, or of those that have a colour.
BOUNDS = """(canvas, isGrey) => {
  const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const box = [Infinity, Infinity, -1, -1];
  for (let n = 0; n < data.length / 4; n++) {
    const [red, green, blue] = data.subarray(4 * n), [x, y] = [n % width, Math.floor(n / width)];
    if (isGrey ? red === blue && green > 134 : red !== green) {
      box.splice(0, 4, Math.min(box[0], x), Math.min(box[1], y), Math.max(box[2], x), Math.max(box[3], y));
    }
  }
  return box[2] < 0 ? null : box;
}"""


def bounds(page, plane, is_grey):
    return page.locator(f"#{plane} canvas").evaluate(BOUNDS, is_grey)


def slice_number(page, plane):
    return int(page.locator(f"#{plane} .caption").inner_text().split()[1])


def expect_slice(page, plane, number):
    expect(page.locator(f"#{plane} .caption")).to_contain_text(re.compile(rf"\s{number} of"))


class TestReviewPage:
    @pytest.fixture
    def reviewing(self, served, folder, browser):
        """Open a scan of its own. A test must leave the page without an error, and no wider than the screen."""
        save_nifti(folder / "studies" / f"{NAME}.nii.gz", balls.scanned(*GRID), GRID[1])

        @contextmanager
        def opened(screen):
            with open_page(browser, **screen) as page:
                page.goto(f"{served.url}/review/?{urlencode({'scan': NAME, 'model': 'm'})}")
                expect(page.locator("h1")).to_have_text(NAME)
                expect_slice(page, "axial", 9)
                yield page
                assert page.evaluate("document.documentElement.scrollWidth") <= screen["viewport"]["width"]
                assert (page.script_errors, page.outside_requests, page.locator("img").count()) == ([], [], 0)

        yield opened
        requests.delete(f"{served.url}/datastore/image", params={"id": NAME}).raise_for_status()

    def test_a_mask_is_run_checked_and_accepted(self, reviewing, served, folder):
        with reviewing(DESKTOP) as page:
            page.get_by_role("button", name="Run").press("Enter")
            found = page.locator("#legend .number")
            expect(found).to_have_count(3)
            page.get_by_role("button", name="lesion").press("Enter")
            expect(page.locator("#readout")).to_contain_text(re.compile(r"(19|20)\d.* · lesion"))
            shown = found.all_inner_texts()

            page.keyboard.press("m")
            for plane in ("axial", "coronal", "sagittal"):
                wait_for(lambda plane=plane: not bounds(page, plane, is_grey=False))
                # The liver is a ball at the patient's right, and towards the front and the head.
                left, top, right, bottom = bounds(page, plane, is_grey=True)
                size = page.locator(f"#{plane} canvas").bounding_box()
                assert (right - left) / (bottom - top) == pytest.approx(1, abs=0.15)
                assert left + right < size["width"] and top + bottom < size["height"]
            expect(page.locator("#axial .side")).to_have_text(["A", "P", "R", "L"])
            bright = bounds(page, "axial", is_grey=True)
            page.keyboard.press("m")
            outlined = wait_for(lambda: bounds(page, "axial", is_grey=False))
            assert outlined == pytest.approx(bright, abs=20)  # A voxel is about 10 by 14 pixels.

            page.get_by_role("button", name="Accept as the label").click()
            expect(page.locator("#question")).to_contain_text("does not cover these labels of empty")
            page.keyboard.press("Escape")
            expect(page.locator("#state")).to_have_text("unlabelled")
            page.get_by_role("button", name="Accept as the label").click()
            page.get_by_role("button", name="Accept the mask").click()
            expect(page.locator("#mask option:checked")).to_have_text("Label, accepted from m")
            stored = read_with_itk(folder / "studies" / "labels" / "final" / f"{NAME}.nrrd")[0]
            assert shown == [f"{(stored == value).sum() * 4.5 / 1000:.3g} mL" for value in (1, 2, 3)]
            assert np.mean(stored == TRUTH) > 0.98

            page.get_by_role("button", name="Next unlabelled").press("Enter")
            page.wait_for_url(lambda url: "scan=z" not in url and url.endswith("model=m"))

    def test_slices_come_while_a_run_waits_and_stale_ones_are_not_asked_for(self, reviewing, served):
        with reviewing(DESKTOP) as page:
            page.evaluate("""() => void fetch("infer/m?image=large", {
                method: "POST", body: new URLSearchParams({ params: '{"overlap": 0.951}' })}).catch(() => {})""")
            wait_for(lambda: page.title() and "'overlap': 0.951" in served.log.read_text(errors="replace"))
            page.get_by_role("button", name="Run").click()
            expect(page.locator("#job")).to_contain_text("Waiting for its turn")

            page.locator("#axial canvas").hover()
            page.mouse.wheel(0, 100)
            expect_slice(page, "axial", 8)
            page.locator("#axial input").press("ArrowUp")
            expect_slice(page, "axial", 9)
            size, before = page.locator("#axial canvas").bounding_box(), slice_number(page, "sagittal")
            page.mouse.click(size["x"] + 0.75 * size["width"], size["y"] + size["height"] / 2)
            wait_for(lambda: slice_number(page, "sagittal") > before + 10)  # The file's slices go to the left.

            asked = []
            page.on("request", lambda request: asked.append(request.url))
            page.locator("#coronal input").evaluate("""(slider) => {
                for (let n = 1; n <= 12; n++) { slider.value = n; slider.dispatchEvent(new Event("input")); } }""")
            expect_slice(page, "coronal", 12)
            assert sum("plane=coronal" in url for url in asked) <= 3  # the first, the last, and the one after it

            page.get_by_role("button", name="Cancel").click()
            expect(page.locator("#job")).to_be_hidden()
            expect(page.locator("#legend li")).to_have_count(0)

    def test_a_finger_scrolls_on_a_phone_and_warnings_and_errors_come_first(self, reviewing, folder):
        tilted = GRID[1].copy()
        tilted[:3, :3] = [[0.96, -0.28, 0], [0.28, 0.96, 0], [0, 0, 1]] @ tilted[:3, :3]
        save_nifti(folder / "studies" / f"{NAME}.nii.gz", balls.scanned(*GRID) + 5000, tilted)
        with reviewing(PHONE) as page:
            expect(page.locator("#warnings")).to_contain_text("oblique, by up to 16°")
            expect(page.locator("#coronal")).to_be_hidden()
            page.locator("#axial canvas").scroll_into_view_if_needed()
            size, screen = page.locator("#axial canvas").bounding_box(), page.context.new_cdp_session(page)
            for kind, up in (("touchStart", 0), ("touchMove", 20), ("touchMove", 36), ("touchEnd", None)):
                points = [] if up is None else [{"x": 180, "y": size["y"] + 150 - up}]
                screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            expect_slice(page, "axial", 12)
            page.get_by_role("radio", name="Coronal").tap()
            expect_slice(page, "coronal", 16)

            page.get_by_role("button", name="Run").tap()
            expect(page.locator("#warnings p").first).to_contain_text(f"The intensities of {NAME}.nii.gz")
            save_nifti(folder / "studies" / f"{NAME}.nii.gz", balls.scanned(*GRID, 1), GRID[1])
            page.get_by_role("button", name="Accept as the label").tap()
            expect(page.locator("#warnings .fault")).to_contain_text(f"{NAME} has changed since this page opened it")
            expect(page.locator("#warnings .fault")).to_be_in_viewport()
