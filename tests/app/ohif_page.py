"""The OHIF that comes with MONAI Label, in a real browser. `test_ohif.py` runs these tests on its archive."""

import json
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.support import balls
from tests.support.browser import chromium, open_page
from tests.support.contours import read_masks
from tests.support.helpers import dice

IS_LOADED = "() => window.cornerstone?.cache.getVolumes()[0]?.loadStatus.loaded"
# OHIF drops the reply to a Run that comes before it has made its empty mask.
HAS_MASK = "() => (s => s.getSegmentations().length && !!s.getLabelmapVolume('1'))(services.segmentationService)"
SERIES = "() => services.displaySetService.getActiveDisplaySets().map(each => each.SeriesInstanceUID)"
SEGMENTS = "() => Object.values(services.segmentationService.getSegmentation('1').segments)"
# Each slice of the mask, after the height of the scan's slice on which OHIF has laid it.
SLICES = """() => services.segmentationService.getLabelmapVolume("1").imageIds.map(id => {
    const slice = cornerstone.cache.getImage(id), scan = cornerstone.metaData.get("instance", slice.referencedImageId);
    return [Number(scan.ImagePositionPatient[2]), Array.from(slice.getPixelData())];
})"""
# For some pixels of each view, their place in LPS mm and whether they have a colour. The scan itself is grey.
PIXELS = """() => cornerstone.getEnabledElements().map(({viewport}) => {
    const {width, height} = viewport.canvas, pixels = [];
    const {data} = viewport.canvas.getContext("2d").getImageData(0, 0, width, height);
    for (let y = 0; y < height; y += 3) for (let x = 0; x < width; x += 3) {
        const rgb = data.subarray(4 * (y * width + x)).subarray(0, 3);
        pixels.push([...viewport.canvasToWorld([x, y]), Math.max(...rgb) - Math.min(...rgb) > 10]);
    }
    return pixels;
})"""
IS_PAINTED = f"() => ({PIXELS})().every(view => view.some(pixel => pixel[3]))"
DOWNLOAD_SEG = "() => commandsManager.runCommand('downloadSegmentation', {segmentationId: '1'}, 'SEGMENTATION')"


def evaluate(page, function):
    """Playwright takes seconds to hand over a long list item by item."""
    return json.loads(page.evaluate(f"() => JSON.stringify(({function})())"))


def connect(page, server):
    page.get_by_role("button", name="Confirm and Hide").click()
    page.wait_for_function(IS_LOADED, polling=200)
    page.fill("#monailabelServerURL", server.url)  # It has the port 8000 at first, whatever the server's is.
    page.locator(".settingsTable button").click()
    page.wait_for_function(HAS_MASK, polling=200)


def shown_masks(page, shape):
    """Return the (I, J, K) mask of each segment by its name, with K from the feet to the head."""
    values = np.stack([np.reshape(pixels, shape[1::-1]).T for _, pixels in sorted(evaluate(page, SLICES))], axis=-1)
    return {segment["label"]: values == segment["segmentIndex"] for segment in evaluate(page, SEGMENTS)}


def lies_in_a_ball(lps):
    ras = lps * [-1, -1, 1]
    return np.any([np.linalg.norm(ras - centre, axis=1) < radius for centre, radius, _ in balls.BALLS.values()], axis=0)


class TestInOhif:
    @pytest.fixture(scope="class")
    @classmethod
    def browser(cls):
        with chromium() as browser:
            yield browser

    @pytest.fixture(scope="class", params=["ascending", "descending"])
    @classmethod
    def scan(cls, site, request):
        return site.scans[request.param]

    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, browser, site, scan):
        """The scan is open, and the model has run on it. Loading OHIF is what takes time, so the tests share this."""
        with open_page(browser, viewport={"width": 1000, "height": 520}) as page:
            page.goto(f"{site.server.url}/ohif/monai-label?StudyInstanceUIDs={scan.study}")
            connect(page, site.server)
            with page.expect_response(lambda reply: "/infer/" in reply.url) as reply:
                page.get_by_role("button", name="Run").first.click()
            assert reply.value.ok, reply.value.text()
            page.wait_for_function(IS_PAINTED, polling=500)
            yield page

    def test_only_the_open_patients_study_is_listed(self, page, scan):
        assert page.get_by_text("15-Jan-2024").count() == 1  # All the patients' studies have this date.
        assert evaluate(page, SERIES) == [scan.series]

    def test_run_paints_each_label_where_it_belongs(self, page, scan):
        masks = shown_masks(page, scan.truth.shape)
        assert masks.keys() == balls.BALLS.keys()
        assert min(dice(masks[name], scan.truth == value) for value, name in enumerate(balls.BALLS, start=1)) > 0.9
        views = [np.array(view) for view in evaluate(page, PIXELS)]
        assert len(views) == 3
        assert min(dice(view[:, 3] > 0, lies_in_a_ball(view[:, :3])) for view in views) > 0.85

    def test_next_sample_names_a_patient_and_a_study(self, page, site):
        page.get_by_text("Active Learning", exact=True).click()
        page.get_by_role("button", name="Next Sample").click()
        cells = set(page.locator(".nextSampleForm table").inner_text().split())
        assert any({each.patient, each.study, each.series} <= cells for each in site.scans.values())

    def test_its_seg_is_mirrored_if_the_slices_ascend_and_is_read_with_a_warning(self, page, site, scan):
        """The command is the one behind Download DICOM SEG, for which only another mode has a button."""
        with page.expect_download() as download:
            page.evaluate(DOWNLOAD_SEG)
        download.value.save_as("download")
        written, notes = read_masks("download", scan.files[0].parent)
        assert notes.startswith("download (SEG Research Derived series") and "a segmentation from OHIF" in notes
        step = -1 if scan is site.scans["ascending"] else 1
        for name, mask in shown_masks(page, scan.truth.shape).items():
            np.testing.assert_array_equal(written[name], mask[..., ::step])

    def test_it_asks_other_hosts_only_for_its_font(self, page):
        assert {urlsplit(url).hostname for url in page.outside_requests} == {"fonts.googleapis.com"}
        assert page.script_errors == []
