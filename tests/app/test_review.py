"""The review page's routes, called in this process, store the very mask that is shown, as Train will read it."""

import asyncio
import gc
import shutil
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
from fastapi import HTTPException
from monailabel.config import settings

from lowmem import LowmemError
from lowmem.data.cached_cases import cache_case
from lowmem.data.cases import find_cases
from lowmem.utils.progress import report_progress
from lowmem.volumes.geometry import whole
from lowmem_app.app import RadiologyLowmem
from lowmem_app.pages import review, review_views
from lowmem_app.utils.temp_files import new_temp_folder
from sample_data.dicom import write_series
from tests.archive.fake import FakeArchive
from tests.dicom_output.helpers import read_back
from tests.support import balls, nested
from tests.support.helpers import make_model, read_with_itk, save_nifti

pytestmark = pytest.mark.slow

GRID = balls.centred("RAS", (1.5, 1.5, 1.5), (32, 26, 24))
TRUTH = balls.truth(*GRID)
WHOLE = nested.truth(*GRID)
VOXEL_ML = 1.5**3 / 1000


class Reviewer:
    """A reviewer calls the routes as the page's script does."""

    def __init__(self, folder, monkeypatch, models="m", archive="", **conf):
        self.studies = folder / "studies"
        for seed, name in enumerate(["a", "b", "c"]):
            save_nifti(self.studies / f"{name}.nii.gz", balls.scanned(*GRID, seed), GRID[1])
        balls.publish_knowing_weights(make_model(folder, "m", **balls.SETTINGS))
        nested.publish_knowing_weights(make_model(folder, "nested", **nested.SETTINGS))
        monkeypatch.setattr(settings, "MONAI_LABEL_DATASTORE_AUTO_RELOAD", False)
        conf = {"models": models, "cache_dir": str(folder / "cache"), "scribbles": "false", "sam2": "false"} | conf
        self.app = RadiologyLowmem(str(folder), archive or str(self.studies), conf)
        monkeypatch.setattr(review, "app_instance", lambda: self.app)
        self.page = review.ReviewPage(self.app._models, self.app._model_tasks, self.app._settings[0])

    def call(self, route, *arguments, has_hung_up=False):
        request = SimpleNamespace(is_disconnected=lambda: asyncio.sleep(0, has_hung_up))
        with new_temp_folder():
            return asyncio.run(getattr(self.page, route)(request, *arguments))

    def open(self, scan="a"):
        return self.call("scan", scan)["bare"]["view"]

    def run(self, model="m", scan="a"):
        return self.call("run", self.open(scan), model)

    def show(self, tag, scan="a"):
        return self.call("label", self.open(scan), tag)

    def accept(self, shown, agreed=""):
        return self.page.accept(shown["view"], SimpleNamespace(username="phantom"), agreed)

    def predict(self, model="m", **options):
        with new_temp_folder():
            self.app.infer({"model": model, "image": "a", "save_label": True} | options)

    def submit(self, voxels, names):
        upload = save_nifti(self.studies.parent / "upload.nii.gz", voxels, GRID[1])
        self.app.datastore().save_label("a", str(upload), "final", {"label_info": [{"name": name} for name in names]})

    def as_train_reads_it(self, model="m"):
        """Return the mask of each of the model's labels."""
        (case,), trained = find_cases(self.studies), self.app.model(model).training_settings()
        cached = cache_case(case, trained)
        codes = cached.label.read(whole(TRUTH.shape))
        return {name: np.isin(codes, cached.codes_of(n)) for n, name in enumerate(trained.labels, start=1)}


@pytest.fixture
def serve(tmp_path, monkeypatch):
    return lambda *models, **conf: Reviewer(tmp_path, monkeypatch, *models, **conf)


def volumes(shown):
    return {each["name"]: round(each["volume_ml"] / VOXEL_ML) for each in shown["structures"]}


def assert_balls(masks):
    np.testing.assert_equal(masks, {name: value == TRUTH for value, name in enumerate(balls.BALLS, start=1)})


def test_the_mask_that_is_accepted_is_the_one_shown_whatever_has_run_since(serve):
    reviewer = serve(**{"m.labels": "liver:5,spleen:1,lesion:9"})
    shown = reviewer.run()
    assert volumes(shown) == {name: (value == TRUTH).sum() for value, name in enumerate(balls.BALLS, start=1)}
    assert [TRUTH[tuple(each["voxel"])] for each in shown["structures"]] == [1, 2, 3]
    assert [each["means"][0] for each in shown["structures"]] == pytest.approx([100, -100, 200], abs=1)

    balls.publish_knowing_weights(make_model(reviewer.studies.parent, **balls.SETTINGS | {"intensity": "-100,500"}))
    assert volumes(reviewer.run()) != volumes(shown)
    reviewer.predict()
    assert reviewer.accept(shown) == {"warnings": []}
    assert_balls(reviewer.as_train_reads_it())
    info = reviewer.app.datastore().get_label_info("a", "final")
    assert info["accepted_in_review"] == {"model": "m", "weights": "m.pt", "warnings": [], "user": "phantom"}
    assert [each["name"] for each in info["label_info"]] == list(balls.BALLS)
    label = reviewer.show("final")
    assert (label["title"], label["may_accept"], volumes(label)) == ("Label, accepted from m", False, volumes(shown))
    with pytest.raises(LowmemError, match="Only a model's mask"):
        reviewer.accept(label)


def test_a_label_is_replaced_only_once_the_user_has_agreed_to_lose_that_very_one(serve):
    reviewer = serve()
    shown = reviewer.run()
    reviewer.submit(TRUTH.clip(0, 1), ["liver"])
    asked = reviewer.accept(shown)
    assert "has a label already" in asked["questions"][0]

    reviewer.submit(newer := TRUTH.clip(0, 2), ["liver", "cyst"])
    asked = reviewer.accept(shown, asked["key"])
    assert "Only that one has cyst" in asked["questions"][0]
    assert volumes(reviewer.show("final")).keys() == {"liver", "cyst"}
    assert reviewer.accept(shown, asked["key"]) == {"warnings": []}
    assert_balls(reviewer.as_train_reads_it())
    np.testing.assert_array_equal(read_with_itk(max(reviewer.studies.glob(".earlier/labels/final/a/*.gz")))[0], newer)


def test_a_run_reports_its_progress_and_is_kept_until_its_scan_changes(serve):
    reviewer, reports = serve(), []
    bare = reviewer.open()
    with report_progress(lambda _: reports.append(reviewer.page.progress("job")["progress"])):
        shown = reviewer.call("run", bare, "m", "job")
    assert any(each and each["what"].startswith("Patches") and each["done"] for each in reports)
    assert reviewer.page.progress("job") == {"has_started": False, "progress": None}
    assert [mask["view"] for mask in reviewer.call("scan", "a")["masks"]] == [shown["view"]]
    save_nifti(reviewer.studies / "a.nii.gz", balls.scanned(*GRID)[::-1], GRID[1])
    for action in (lambda: reviewer.accept(shown), lambda: reviewer.call("run", bare, "m")):
        with pytest.raises(HTTPException, match="has changed since this page opened it"):
            action()
    assert reviewer.call("scan", "a")["masks"] == []


def test_a_stored_prediction_is_accepted_as_it_was_shown_with_gaps_in_its_values(serve):
    """Slicer's idx would be read as places in the list, which would give these values other names."""
    reviewer = serve(**{"m.labels": "liver:3,spleen:1,lesion:5"})
    reviewer.predict(declared_values=True)
    shown = reviewer.show("original")
    reviewer.predict(structures="liver")
    assert (shown["title"], reviewer.accept(shown)) == ("Stored prediction of m", {"warnings": []})
    assert_balls(reviewer.as_train_reads_it())


def test_a_prediction_that_is_not_that_of_its_record_is_only_shown(serve):
    reviewer = serve()
    reviewer.predict()
    save_nifti(reviewer.app.datastore().get_label_uri("a", "original"), TRUTH * 2, GRID[1])
    shown = reviewer.show("original")
    assert list(volumes(shown)) == ["spleen", "value 4", "value 6"]
    assert not shown["may_accept"]
    assert "cannot be accepted" in shown["warnings"][0]
    assert "named as Train reads them for m" in shown["warnings"][1]


def test_the_user_is_asked_before_a_mask_teaches_that_structures_are_absent(serve):
    reviewer = serve("m,other", **{"m.structures": "liver,lesion", "other.labels": "Liver,aorta"})
    first, second = reviewer.accept(reviewer.run())["questions"]
    assert "does not cover these labels of m: spleen." in first
    assert "does not cover these labels of other: aorta." in second
    save_nifti(reviewer.studies / "b.nii.gz", np.zeros_like(TRUTH), GRID[1])
    empty = reviewer.run(scan="b")
    assert "m has found none" in empty["warnings"][-1]
    assert "The mask is empty" in reviewer.accept(empty)["questions"][0]
    assert reviewer.app.datastore().get_labeled_images() == []


def test_labels_that_overlap_are_shown_and_stored_whole(serve):
    reviewer = serve("nested,m")
    for options in ({}, {"painted": True, "result_extension": ".seg.nrrd"}):
        reviewer.predict("nested", **options)
        painted = reviewer.show("original")
        assert not painted["may_accept"]
        assert "later ones cover the earlier" in painted["warnings"][0]
    assert "nested will learn that its labels do not overlap" in reviewer.accept(reviewer.run("m"))["questions"][0]

    shown = reviewer.run("nested")
    assert volumes(shown) == {name: mask.sum() for name, mask in WHOLE.items()}
    assert sorted(shown["codes"].values()) == [(1,), (2,), (3, 1)]
    asked = reviewer.accept(shown)
    assert asked["questions"] == ["Structures overlap in the mask. Where they do, m will learn only the smaller one."]
    assert reviewer.accept(shown, asked["key"]) == {"warnings": []}
    np.testing.assert_equal(reviewer.as_train_reads_it("nested"), WHOLE)


def test_with_an_archive_the_mask_becomes_a_seg_there(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(settings, "MONAI_LABEL_DICOMWEB_CACHE_PATH", str(tmp_path / "downloads"))
    with FakeArchive() as archive:
        archive.pages = lambda matches, offset: matches[offset:]
        archive.instances += map(pydicom.dcmread, write_series(tmp_path / "ct", balls.scanned(*GRID), GRID[1]))
        reviewer = serve("nested", archive=archive.url)
        reviewer.app.datastore().index.serve(30)
        shown = reviewer.run("nested", uid := reviewer.page.next()["scan"])
        assert "questions" not in reviewer.accept(shown)
        (case,) = reviewer.app.datastore().cases()
        np.testing.assert_array_equal(read_back(case.label, case.scan)[0], list(WHOLE.values()))
        assert volumes(reviewer.show("final", uid)) == volumes(shown)
        assert "stays in the archive" in reviewer.accept(shown)["questions"][0]
        assert reviewer.page.next()["scan"] is None


def test_next_goes_round_the_unlabelled_scans_and_click_models_are_not_offered(serve):
    reviewer = serve("m,clicked", **{"clicked.labels": "liver", "clicked.clicks": "labels"})
    reviewer.submit(TRUTH, balls.BALLS)
    assert [reviewer.page.next(after)["scan"] for after in ("", "a", "b", "c")] == ["b", "b", "c", "b"]
    assert reviewer.call("scan", "a")["models"] == ["m", "clicked_seg"]
    with pytest.raises(HTTPException, match="Choose from: m, clicked_seg"):
        reviewer.run("clicked")


def test_a_slice_that_nobody_waits_for_is_not_read_and_old_masks_are_deleted(serve, monkeypatch):
    monkeypatch.setattr(review_views, "_MOST_VIEWS", 2)
    reviewer = serve()
    shown = reviewer.run()
    copy = reviewer.page._views.get(shown["view"]).proposal.file.path
    shutil.rmtree(reviewer.studies.parent / "cache")
    assert reviewer.call("slice", shown["view"], "axial", 0, has_hung_up=True).status_code == 499
    assert not (reviewer.studies.parent / "cache").exists()

    assert copy.exists()
    reviewer.open("b"), reviewer.open("c"), gc.collect()
    assert not copy.parent.exists()
    with pytest.raises(HTTPException, match="Reload the page"):
        reviewer.accept(shown)
