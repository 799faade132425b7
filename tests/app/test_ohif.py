"""A real server has a real Orthanc as its studies, and goes round the loop. The tests run in the order of this file."""

import json
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest
import requests
import SimpleITK as sitk

import lowmem
from tests.app.clients import AS_SLICER, GRID, TRUTH, mask_in, run, submit, wait_for
from tests.app.ohif_page import TestInOhif  # noqa: F401
from tests.data.test_ohif_segmentations import OHIF, WARNING
from tests.dicom_output.helpers import read_back
from tests.support import balls
from tests.support.archive_site import archive_site, write_phantom
from tests.support.dicom_forms import edit
from tests.support.helpers import dice, make_model, read_with_itk, write_dicom_seg
from tests.support.orthanc import PASSWORD, USER

pytestmark = pytest.mark.slow

AS_OHIF = AS_SLICER | {"result_compress": False, "restore_label_idx": False}
# As Slicer sends it after the user has reordered the segments, and has left one empty.
NAMES = ["lesion", "kidney", "liver", "spleen"]
SUBMITTED = np.array([0, 3, 4, 1], np.uint8)[TRUTH]
ORDERS = ("ascending", "descending")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with archive_site(tmp_path_factory.mktemp("site")) as site:
        yield site


def in_orthanc(site, path, **options):
    return requests.get(f"{site.url}/{path}", auth=(USER, PASSWORD.encode()), **options)


def counts(site):
    return tuple(site.server.client.info()["datastore"][key] for key in ("completed", "total"))


def next_sample(site, strategy="random"):
    reply = requests.post(f"{site.server.url}/activelearning/{strategy}", json={})
    assert reply.ok, reply.text
    return reply.json()


def download(site, kind, **query):
    reply = requests.get(f"{site.server.url}/datastore/{kind}", params=query)
    assert reply.ok, reply.text
    (path := Path(reply.headers["Content-Disposition"].split('"')[1])).write_bytes(reply.content)
    return path


def run_as_ohif(site, scan, model="m"):
    """OHIF ignores the geometry, and lays the voxels on the slices in their order."""
    options = site.server.client.info()["models"][model]["config"] | AS_OHIF | {"label_prompt": [1, 2, 3]}
    url = f"{site.server.url}/infer/{model}?image={scan.series}&output=image"
    head, _, voxels = requests.post(url, files={"params": (None, json.dumps(options))}).content.partition(b"\n\n")
    assert {b"type: uint8", b"encoding: raw", b"sizes: %d %d %d" % scan.truth.shape} <= set(head.splitlines()), head
    return np.frombuffer(voxels, np.uint8).reshape(scan.truth.shape, order="F")


def test_the_server_starts_without_dcmqi_and_lists_the_archive(site):
    assert not list((site.folder / "app" / "bin").iterdir())
    info = site.server.client.info()
    assert info["datastore"] == {"total": 3, "completed": 0, "label_tags": {}}
    assert info["labels"] == list(balls.BALLS)
    assert info["models"]["m"]["labels"] == {"liver": 1, "spleen": 2, "lesion": 3}


def test_next_sample_names_the_study_for_ohif_and_a_file_for_slicer(site):
    sample = next_sample(site, "first")
    scan = min(site.scans.values(), key=lambda each: each.series)
    assert (sample["id"], sample["StudyInstanceUID"], sample["PatientID"]) == (scan.series, scan.study, scan.patient)
    assert Path(sample["path"]).name == sample["name"] == f"{scan.series}.nii.gz"
    for scan in map(site.scans.get, ORDERS):
        voxels, affine = read_with_itk(download(site, "image", image=scan.series))
        files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(scan.files[0].parent))  # as MONAI Label converts
        np.testing.assert_array_equal(voxels, sitk.GetArrayFromImage(sitk.ReadImage(files)).T)
        np.testing.assert_allclose(affine, scan.affine, atol=1e-4)


@pytest.mark.parametrize("name", [*ORDERS, "uneven"])
def test_run_gives_ohif_a_plane_for_each_slice_from_the_feet_up(site, name):
    scan = site.scans[name]
    assert np.mean(run_as_ohif(site, scan) == scan.truth) > 0.99


def test_run_gives_slicer_the_grid_of_its_download(site):
    uid = site.scans["uneven"].series
    voxels, affine = mask_in(run(site.server, uid, query={"output": "image"}, **AS_SLICER))
    shown, shown_affine = read_with_itk(download(site, "image", image=uid))
    assert voxels.shape == shown.shape == GRID[0]
    np.testing.assert_allclose(affine, shown_affine, atol=1e-4)
    assert "are interpolated" in " ".join(run(site.server, uid).json()["warnings"])


@pytest.mark.parametrize("name", ORDERS)
def test_run_gives_a_dicom_seg_without_dcmqi(site, name):
    scan = site.scans[name]
    reply = run(site.server, scan.series, query={"output": "dicom_seg"}, label_info=[{"name": "liver"}])
    assert reply.headers["Content-Type"] == "application/dicom", reply.text
    (path := Path("mask.dcm")).write_bytes(reply.content)
    masks, names = read_back(path, scan.files[0].parent)
    assert names == list(balls.BALLS)
    assert min(dice(mask, scan.truth == value) for value, mask in enumerate(masks, start=1)) > 0.85


def test_the_status_page_names_a_series_by_its_patient(site):
    scan = site.scans["uneven"]
    assert run(site.server, scan.series).ok
    for section in ("recent", "scans"):
        page = requests.get(f"{site.server.url}/status/{section}").text
        assert (f"{scan.patient}, 2024-01-15" in page, "are interpolated" in page) == (True, True), section


def test_the_proxy_keeps_patients_apart(site):
    scan, proxy = site.scans["descending"], f"{site.server.url}/proxy/dicom"
    query = f"studies?00100020={scan.patient}&includefield=00081030&includefield=00080060"
    studies = requests.get(f"{proxy}/qido/{query}").json()
    assert [each["0020000D"]["Value"] for each in studies] == [[scan.study]]
    assert studies == in_orthanc(site, query).json()
    assert requests.get(f"{proxy}/wado/studies/1.2/series/1.3/metadata").status_code == 404

    image = pydicom.dcmread(scan.files[0])
    frame = f"studies/{scan.study}/series/{scan.series}/instances/{image.SOPInstanceUID}/frames/1"
    accept = {"Accept": 'multipart/related; type="application/octet-stream"; transfer-syntax=*'}
    reply = requests.get(f"{proxy}/wado/{frame}", headers=accept)
    assert reply.headers["Content-Type"].startswith("multipart/related") and image.PixelData in reply.content


def test_a_models_mask_is_no_label(site):
    scan = site.scans["ascending"]
    refusal = run(site.server, scan.series, save_label=True, label_tag="final")
    assert refusal.status_code == 400 and "person's label" in refusal.text
    assert run(site.server, scan.series, save_label=True, label_tag=None).ok
    stored = site.server.client.datastore()["objects"][scan.series]["labels"]
    assert list(stored) == ["original"] and stored["original"]["info"]["params"]["label_names"]["lesion"] == 3
    assert np.mean(read_with_itk(download(site, "label", label=scan.series, tag="original"))[0] == TRUTH) > 0.99
    assert not in_orthanc(site, "series?Modality=SEG").json()

    model = make_model(site.folder / "app", **balls.SETTINGS)
    site.store(lowmem.segment(scan.files[0].parent, model, "mask.dcm", format="dicom-seg").path)
    assert next_sample(site, "first")["id"] == min(each.series for each in site.scans.values())
    assert {next_sample(site)["id"] for _ in range(3)} == {each.series for each in site.scans.values()}
    assert counts(site) == (0, 3)


@pytest.fixture(scope="module")
def submitted(site):
    """Submit two scans twice each. Slicer may send the slices in the other order."""
    flip = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, GRID[0][2] - 1], [0, 0, 0, 1]])
    seen = []
    for scan, voxels, affine in zip(
        map(site.scans.get, ORDERS), (SUBMITTED, SUBMITTED[..., ::-1]), (GRID[1], GRID[1] @ flip), strict=True
    ):
        assert submit(site.server, scan.series, np.roll(TRUTH, 9, axis=0)).ok
        reply = submit(site.server, scan.series, voxels, NAMES, affine=affine)
        seen.append((reply.json(), counts(site)))
    return seen


def test_a_submit_counts_at_once_and_each_scan_counts_once(site, submitted):
    assert [count for _, count in submitted] == [(1, 3), (2, 3)]
    assert all("No model has the label kidney" in "".join(reply["warnings"]) for reply, _ in submitted)
    assert {next_sample(site)["id"] for _ in range(3)} == {site.scans["uneven"].series}


@pytest.mark.parametrize("order", ORDERS)
def test_another_program_reads_the_submit_from_the_archive(site, submitted, order, monkeypatch):
    monkeypatch.setenv("LOWMEM_ARCHIVE_USER", USER)
    monkeypatch.setenv("LOWMEM_ARCHIVE_PASSWORD", PASSWORD)
    scan = site.scans[order]
    lowmem.fetch_from_archive(site.url, "back", studies=scan.study, modalities="SEG")
    seg = max(map(highdicom.seg.segread, Path("back").rglob("*.dcm")), key=lambda each: len(each.SegmentSequence))
    assert [each.SegmentLabel for each in seg.SegmentSequence] == NAMES
    uids = [pydicom.dcmread(file).SOPInstanceUID for file in scan.files]
    pixels = seg.get_pixels_by_source_instance(uids, combine_segments=True, assert_missing_frames_are_empty=True)
    np.testing.assert_array_equal(pixels.T, SUBMITTED)


@pytest.fixture(scope="module")
def restarted(site, submitted):
    """Start again without any download, and without the conversion to NIfTI."""
    for name in "ab":
        settings = balls.SETTINGS | {"max_epochs": 1, "learning_rate": 0.3}
        (site.folder / "app" / "models" / f"{name}.yaml").write_text(json.dumps(settings))
    site.start(
        "empty", {"models": "a,b", "cache_dir": site.folder / "new cache"}, CONVERT_TO_NIFTI="false", CACHE_EXPIRY="1"
    )
    return site


@pytest.mark.parametrize("order", ORDERS)
def test_the_labels_come_back_after_a_restart(restarted, order):
    uid = restarted.scans[order].series
    wait_for(lambda: counts(restarted) == (2, 3))
    voxels, affine = read_with_itk(download(restarted, "label", label=uid, tag="final"))
    np.testing.assert_array_equal(voxels, SUBMITTED)
    np.testing.assert_allclose(affine, read_with_itk(download(restarted, "image", image=uid))[1], atol=1e-4)
    info = requests.get(f"{restarted.server.url}/datastore/label/info", params={"label": uid, "tag": "final"}).json()
    assert [each["name"] for each in info["label_info"]] == NAMES


def test_another_users_scan_and_label_are_noticed(restarted):
    scan = write_phantom(Path("other"), list(range(GRID[0][2])))
    masks = {"Lesion": TRUTH == 3, "liver": TRUTH == 1, "spleen": TRUTH == 2}
    edit(label := write_dicom_seg(Path("label.dcm"), scan.files, masks), **OHIF)
    restarted.store(Path("other"), label)
    wait_for(lambda: counts(restarted) == (3, 4))


def test_submit_then_next_sample_and_every_trainer_at_once(restarted):
    server, scan = restarted.server, restarted.scans["uneven"]
    sample = next_sample(restarted)
    assert (sample["id"], sample["StudyInstanceUID"]) == (scan.series, scan.study) and "path" not in sample
    assert submit(server, scan.series).json().get("warnings")[0].startswith("The scan's slices are unevenly spaced")
    assert next_sample(restarted) == {}

    assert requests.post(f"{server.url}/train/", json={"a": {"max_epochs": 0}}).status_code == 400
    assert set(requests.post(f"{server.url}/train/", json={"b": {"max_epochs": "6"}}).json()) == {"a", "b"}
    assert server.wait_for_training(300, 0.3)["status"] == "DONE", server.log.read_text()[-3000:]
    stats = server.client.info()["train_stats"]
    ends = [(name, each["stage"], each["epoch"]) for name, each in stats.items()]
    assert ends == [("b", "done", 6), ("a", "done", 1)]
    split = json.loads(next((restarted.folder / "app" / "model").rglob("split.json")).read_text())
    assert len({*split["train"], *split["validation"]}) == counts(restarted)[0] == counts(restarted)[1]
    (warning,) = [each for each in stats["b"]["warnings"] if WARNING in each]
    assert warning.startswith("PHANTOM-OTHER, 2024-01-15, CT 2 Three balls")
    mask = run_as_ohif(restarted, restarted.scans["descending"], "b")
    assert min(dice(mask == value, value == TRUTH) for value in (1, 2, 3)) > 0.85
