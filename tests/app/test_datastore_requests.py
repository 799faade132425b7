"""A real server serves a studies folder as it really fills up, and no request leaves anything broken behind."""

import io
import json
import os
import shutil
import sys
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pydicom
import pytest
import requests
import SimpleITK as sitk
from filelock import FileLock
from monailabel.datastore.local import LocalDatastoreModel

import lowmem
from benchmarks.server import copy_app, serving
from sample_data.dicom import write_series
from tests.app.clients import GRID, TRUTH, mask_in, run, submit, wait_for
from tests.support import balls
from tests.support.helpers import make_model, read_with_itk, save_nifti

pytestmark = pytest.mark.slow

VOXELS = balls.scanned(*GRID).astype(np.int16)
DECOMPOSED = unicodedata.normalize("NFD", "Jürgen")
LATIN_1 = ["Müller"] if sys.platform == "linux" else []  # other systems take no such file name
ONE_FILE = ["UPPER", "t1.nii.gz_crop", "twin", DECOMPOSED, "mha", *LATIN_1]
SEVERAL_FILES = ["hdr", "nhdr", "mhd", "cd_DICOM_S1", "app"]  # the server's working folder has an `app` too
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="limits the server's file sizes, or renames its folder")


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    studies = tmp_path_factory.mktemp("studies") / "studies"
    plain = save_nifti(studies / "twin.nii.gz", VOXELS, GRID[1])
    names = ["UPPER.NII.GZ", "t1.nii.gz_crop.nii.gz", f"{DECOMPOSED}.nii.gz"]
    for name in names + [os.fsdecode(f"{each}.nii.gz".encode("latin-1")) for each in LATIN_1]:
        shutil.copy(plain, studies / name)
    for extension in ("hdr", "nhdr", "mhd", "mha"):
        sitk.WriteImage(sitk.ReadImage(str(plain)), str(studies / f"{extension}.{extension}"))
    save_nifti(studies / "twin.nii", VOXELS[::-1], GRID[1])
    for series in ("cd/DICOM/S1", "app"):
        write_series(studies / series, VOXELS, GRID[1])
    (studies / "cd" / "README.TXT").write_text("Insert this disc.")
    (studies / "screenshot.png").write_bytes(b"\x89PNG")
    save_nifti(studies / "labels" / "final" / "Jürgen.nii.gz", TRUTH.astype(np.uint8), GRID[1])
    return studies


@pytest.fixture(scope="module")
def server(studies):
    app = copy_app(studies.parent / "app")
    balls.publish_knowing_weights(make_model(app, **balls.SETTINGS))
    studies.with_name("tmp").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(studies.with_name("tmp")))
        patch.setenv("MONAI_LABEL_SESSION_PATH", str(studies.with_name("sessions")))
        conf = {"models": "m", "m.labels": ",".join(balls.BALLS), "cache_dir": studies.with_name("cache")}
        with serving(app, studies, conf) as server:
            patch.undo()
            wait_for(lambda: set(SEVERAL_FILES) <= set(records(server)))
            yield server


def records(server):
    return server.client.datastore()["objects"]


def upload(server, image, path, name=None, params="{}"):
    files = {"file": (name or Path(path).name, Path(path).read_bytes())}
    return requests.put(f"{server.url}/datastore/", params={"image": image}, data={"params": params}, files=files)


def download(server, image, target):
    reply = requests.get(f"{server.url}/datastore/image", params={"image": image})
    assert reply.ok, reply.text
    Path(target).write_bytes(reply.content)
    return target


def mask_of(server, image, **options):
    return mask_in(run(server, image, query={"output": "image"}, result_extension=".nrrd", **options))[0]


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".dicom_series.json"
    }


def wait_until_no_temporary_files(studies):
    """MONAI Label's own temporary file, which holds the settings of its log, may stay."""
    tmp = studies.with_name("tmp")
    wait_for(lambda: not [each for each in tmp.rglob("*") if each.is_file() and each.suffix != ".json"], 10)
    assert not [*tmp.glob("lowmem-*"), *studies.rglob("*.partial")]


def test_every_scan_is_served_and_all_else_is_named_in_the_log(server, studies):
    assert sorted(records(server)) == sorted(ONE_FILE + SEVERAL_FILES)
    assert server.client.info()["datastore"] == {
        "total": len(ONE_FILE + SEVERAL_FILES),
        "completed": 1,
        "label_tags": {"final": 1},
    }
    log = server.log.read_text()
    assert all(name in log for name in ("screenshot.png", "README.TXT", "twin.nii is left out"))
    assert not any(name in log for name in ("hdr.img", "mhd.raw", "Left out as neither a volume nor DICOM: datastore"))
    assert "twin.nii is left out" in run(server, "twin").json()["warnings"][-1]
    for form in ("NFC", "NFD"):
        query = {"label": unicodedata.normalize(form, DECOMPOSED), "tag": "final"}
        assert requests.get(f"{server.url}/datastore/label", params=query).ok


@pytest.mark.parametrize("image", ONE_FILE + SEVERAL_FILES)
def test_each_opens_in_slicer_runs_and_takes_a_label(server, studies, image):
    info = requests.get(f"{server.url}/datastore/image/info", params={"image": image}).json()
    assert ("path" in info) == (image not in [*SEVERAL_FILES, *LATIN_1, "twin"])
    voxels, affine = read_with_itk(download(server, image, info["name"]))
    np.testing.assert_array_equal(voxels, VOXELS)
    np.testing.assert_allclose(affine, GRID[1], atol=1e-3)
    assert np.mean(mask_of(server, image) == TRUTH) > 0.99
    assert "warnings" not in submit(server, image).json()
    # The volume is now one that was opened locally, which Slicer uploads at every Run.
    before = {path: content for path, content in contents(studies).items() if "datastore" not in path.name}
    again = sitk.Cast(sitk.ReadImage(info["name"]), sitk.sitkFloat32)
    sitk.WriteImage(again[:, :, ::-1] if image in SEVERAL_FILES else again, "again.nrrd")
    assert upload(server, image, "again.nrrd").ok
    assert {path: content for path, content in contents(studies).items() if "datastore" not in path.name} == before
    assert records(server)[image]["labels"]["final"]["info"]["label_info"][0] == {"name": "liver"}


def test_batches_scribbles_downloads_and_train_take_them_all(server, studies):
    for image in ONE_FILE + SEVERAL_FILES:
        submit(server, image)
    results = requests.post(f"{server.url}/batch/infer/m?run_sync=true", json={"images": SEVERAL_FILES}).json()
    assert [each.get("error") for each in results.values()] == [None] * len(SEVERAL_FILES)
    assert all("original" in records(server)[image]["labels"] for image in SEVERAL_FILES)

    places, blank = np.argwhere(TRUTH == 1), save_nifti("blank.nii.gz", np.zeros_like(TRUTH, np.uint8), GRID[1])
    roi = np.stack([places.min(axis=0), places.max(axis=0)], axis=1).ravel().tolist()
    cuts = [
        server.client.infer("Histogram+GraphCut", each, {"roi": roi}, label_in=str(blank))[0] for each in ("mha", "app")
    ]
    np.testing.assert_array_equal(*(read_with_itk(each)[0] for each in cuts))

    names = zipfile.ZipFile(io.BytesIO(requests.get(f"{server.url}/datastore/dataset").content)).namelist()
    assert {"image/hdr/hdr.img", "image/app/IM0000", "image/UPPER.nii.gz", "label/app.nii.gz", "metadata.json"} < set(
        names
    )
    wait_until_no_temporary_files(studies)

    server.client.train_start("m", {"max_epochs": 1, "steps_per_epoch": 1, "workers": 0, "learning_rate": 1e-9})
    assert server.wait_for_training(300, 0.2)["status"] == "DONE", server.log.read_text()[-3000:]
    stats = server.client.info()["train_stats"]["m"]
    assert stats["train_cases"] + stats["val_cases"] == len(ONE_FILE + SEVERAL_FILES)
    found = {case.name for case in lowmem.find_cases(studies)}
    assert found == {unicodedata.normalize("NFC", each) for each in ONE_FILE + SEVERAL_FILES}


def test_a_series_that_is_still_being_copied_ends_up_whole_and_keeps_its_label_when_another_joins(server, studies):
    slices, target = write_series(Path("late"), VOXELS, GRID[1]), studies / "0late"
    target.mkdir()
    for path in slices[:20]:
        shutil.copy(path, target)
    wait_for(lambda: "0late" in records(server))
    assert mask_of(server, "0late").shape[2] == 20
    sample = server.client.next_sample("first", {})
    assert (sample["id"], sample["name"], sample.get("path")) == ("0late", "0late.nrrd", None)
    for path in slices[20:]:
        shutil.copy(path, target)
    assert np.mean(mask_of(server, "0late") == TRUTH) > 0.99
    assert submit(server, "0late").ok

    for path in write_series(Path("other"), VOXELS[..., :9], GRID[1], seed=1):
        shutil.copy(path, target / f"{path.name}b")
    wait_for(lambda: "0late" not in records(server))
    both = {name: bool(each["labels"]) for name, each in records(server).items() if name.startswith("0late")}
    assert {mask_of(server, name).shape[2]: is_labelled for name, is_labelled in both.items()} == {36: True, 9: False}

    before = sorted(contents(target).values())
    for name in sorted(both, key=both.get):
        remaining = name if name in records(server) else "0late"
        assert requests.delete(f"{server.url}/datastore/image", params={"id": remaining}).ok
    assert not target.exists()
    assert not [name for name in records(server) if name.startswith("0late")]
    assert sorted(path.read_bytes() for path in studies.glob(".earlier/0late*/*/0late/*")) == before


def test_another_scan_replaces_a_series_with_a_copy_kept_but_a_damaged_one_replaces_nothing(server, studies):
    write_series(Path("CT"), VOXELS, GRID[1])
    (Path("CT") / "notes.txt").write_text("mine")
    shutil.move("CT", studies / "CT")
    wait_for(lambda: submit(server, "CT").ok)
    other = save_nifti("other.nii.gz", VOXELS + 1, GRID[1])
    Path("cut.nii.gz").write_bytes(other.read_bytes()[:-500])
    assert "CT is not replaced" in upload(server, "CT", "cut.nii.gz").json()["detail"]
    assert "final" in records(server)["CT"]["labels"]
    assert upload(server, "CT", other).ok
    assert (records(server)["CT"]["image"]["ext"], records(server)["CT"]["labels"]) == (".nii.gz", {})
    assert [path.name for path in (studies / "CT").iterdir()] == ["notes.txt"]
    assert len([*studies.glob(".earlier/CT/*/CT/IM*")]) == VOXELS.shape[2]
    assert len([*studies.glob(".earlier/labels/final/CT/*.nii.gz")]) == 1


def test_each_run_and_submit_warns_of_a_series_that_is_spread_over_folders(server, studies):
    slices = write_series(Path("part1"), VOXELS, GRID[1], seed=2)
    Path("part2").mkdir()
    for path in slices[20:]:
        shutil.move(path, "part2")
    for name in ("part1", "part2"):
        shutil.move(name, studies / name)
    wait_for(lambda: {"part1", "part2"} <= set(records(server)))
    for reply in (run(server, "part1"), run(server, "part2"), submit(server, "part1", TRUTH[..., :20])):
        assert "The scans part1, part2 are of one DICOM series" in reply.json()["warnings"][-1]
    assert requests.delete(f"{server.url}/datastore/image?id=part2").ok
    assert "one DICOM series" not in run(server, "part1").text


def test_a_download_of_what_has_just_been_removed_is_not_found(server, studies):
    assert upload(server, "brief", save_nifti("brief.nii", VOXELS, GRID[1])).ok
    with FileLock(studies / ".lock", timeout=60):  # so that the server cannot take note of it
        (studies / "brief.nii").unlink()
        reply = requests.get(f"{server.url}/datastore/image?image=brief", timeout=60)
    assert (reply.status_code, reply.json()["detail"]) == (404, "brief.nii has just been removed.")
    wait_for(lambda: "brief" not in records(server))


def test_the_dicom_slices_that_slicer_includes_are_kept_and_are_no_scans(server, studies):
    before, sent = records(server), []
    for seed, image in enumerate(["IMG0001", "IMG0001", r"C:\Temp\ScalarVolume_12\IMG0001", "app"]):
        sent.append(write_series(Path(f"export{seed}"), VOXELS[..., :1], GRID[1], seed)[0])
        assert upload(server, image, sent[-1], "IMG0001.dcm").json() == {"image": image}
    assert records(server) == before
    assert sorted(contents(studies / ".uploaded_dicom").values()) == sorted(path.read_bytes() for path in sent)


def test_a_multi_frame_upload_is_a_scan(server):
    slices = [pydicom.dcmread(path) for path in write_series(Path("frames"), VOXELS, GRID[1])]
    whole = slices[0]
    whole.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in slices]
    for group, each in zip(whole.PerFrameFunctionalGroupsSequence, slices, strict=True):
        group.PlanePositionSequence = [pydicom.Dataset()]
        group.PlanePositionSequence[0].ImagePositionPatient = each.ImagePositionPatient
    whole.NumberOfFrames, whole.PixelData = len(slices), b"".join(each.PixelData for each in slices)
    whole.save_as("1.2.3.dcm")
    assert upload(server, "", "1.2.3.dcm").json() == {"image": "1.2.3"}
    assert np.mean(mask_of(server, "1.2.3") == TRUTH) > 0.99
    assert submit(server, "1.2.3").ok
    assert upload(server, "1.2.3", save_nifti("copy.nii", VOXELS, GRID[1])).ok
    assert "final" in records(server)["1.2.3"]["labels"]
    for name in ("0.0", "9.9"):
        assert upload(server, name, "1.2.3.dcm").json() == {"image": "1.2.3"}
    assert "final" in records(server)["1.2.3"]["labels"]
    assert upload(server, "../outside", "1.2.3.dcm").status_code == 400


@pytest.mark.parametrize("extension", ["hdr", "nhdr", "mhd"])
def test_no_upload_is_a_header_that_names_another_file(server, studies, extension):
    header = studies / f"{extension}.{extension}"
    file = (header.name, header.read_bytes())
    session = requests.put(f"{server.url}/session/", files={"files": file}).json()["session_id"]
    replies = [
        upload(server, "pointer", header),
        requests.put(f"{server.url}/datastore/label?image=mha", files={"label": file}),
        run(server, files={"file": file}),
        run(server, query={"session_id": session}),
        requests.post(f"{server.url}/infer/Histogram+GraphCut?image=mha", files={"label": file}),
    ]
    assert [(each.status_code, "names another file" in each.text) for each in replies] == [(400, True)] * 5


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ('{"score": NaN}', "'score' in params holds NaN"),
        ('{"a": [{"b": -1e999}]}', "infinity"),
        (r'{"label_info": [{"name": "liver\ud800"}]}', "no Unicode character"),
        (r'{"\udcfc": 1}', "no Unicode character"),
        ('{"a": ' + "[" * 32 + "]" * 32 + "}", "limit is 32 levels"),
        ('{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "limit is 32 levels"),
        ('{"a": "' + "x" * 2**22 + '"}', "limit is 1 MiB|1024KB"),
    ],
    ids=["NaN", "infinity", "surrogate", "key", "deep", "very deep", "huge"],
)
def test_params_that_could_not_be_read_back_are_refused_by_every_route(server, studies, params, reason):
    label, before = save_nifti("label.nii.gz", TRUTH.astype(np.uint8), GRID[1]), records(server)
    replies = [
        upload(server, "new", label, params=params),
        requests.put(
            f"{server.url}/datastore/label?image=mha",
            data={"params": params},
            files={"label": ("a.nii.gz", label.read_bytes())},
        ),
        requests.put(f"{server.url}/datastore/image/info?image=mha", data={"info": params}),
        requests.put(f"{server.url}/datastore/label/info?label={DECOMPOSED}&tag=final", data={"info": params}),
        requests.post(f"{server.url}/infer/m?image=mha", data={"params": params}),
    ]
    for route in ("train/m", "train/", "batch/infer/m", "activelearning/first"):
        replies.append(
            requests.post(f"{server.url}/{route}", data=params, headers={"Content-Type": "application/json"})
        )
    for reply in replies:
        assert reply.status_code in (400, 413)
        assert any(each in reply.json()["detail"] for each in reason.split("|"))
    assert records(server) == before
    LocalDatastoreModel.model_validate_json((studies / "datastore_v2.json").read_text())


@on_linux
def test_a_full_disk_stores_nothing_and_leaves_no_temporary_file(server, studies):
    assert submit(server, "mha").ok
    assert requests.put(
        f"{server.url}/datastore/image/info?image=UPPER", data={"info": json.dumps({"a": "x" * 300_000})}
    ).ok
    process, large = psutil.Process(server.process.pid), ("large.nii", bytes(600_000))
    limits, before, sessions = (
        process.rlimit(psutil.RLIMIT_FSIZE),
        contents(studies),
        contents(studies.with_name("sessions")),
    )
    process.rlimit(psutil.RLIMIT_FSIZE, (250_000, limits[1]))
    try:
        replies = [
            submit(server, "mha", TRUTH.clip(max=1)),
            submit(server, "mha", names=["spleen", "liver", "lesion"]),
            upload(server, "mha", save_nifti("other.nii.gz", VOXELS + 1, GRID[1])),
            requests.put(f"{server.url}/datastore/image", files={"file": large}),
            requests.put(f"{server.url}/datastore/label?image=mha", files={"label": large}),
            requests.put(f"{server.url}/session/", files={"files": large}),
            requests.get(f"{server.url}/datastore/dataset"),
            run(server, files={"file": large}),
        ]
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert [(each.status_code, "Free some disk space" in each.text) for each in replies] == [(400, True)] * 8
    failures = [
        requests.put(f"{server.url}/session/?uncompress=true", files={"files": ("cut.zip", b"PK\x03\x04")}),
        run(server, "mha", query={"output": "dicom_seg"}),
        run(server, files={"file": large}),
    ]
    assert not any(each.ok for each in failures)
    wait_until_no_temporary_files(studies)
    assert contents(studies) == before
    assert contents(studies.with_name("sessions")) == sessions


def test_info_and_the_records_are_served_while_a_submit_waits(server, studies):
    with ThreadPoolExecutor(1) as pool, FileLock(studies / ".lock", timeout=60) as lock:
        count = server.log.read_text().count("Saving Label")
        waiting = pool.submit(submit, server, "mha")
        wait_for(lambda: server.log.read_text().count("Saving Label") > count)
        for route in ("info/", "datastore/?output=all", "datastore/image?image=app"):
            assert requests.get(f"{server.url}/{route}", timeout=60).ok
        assert not waiting.done()
        lock.release()
        assert waiting.result(60).ok


@on_linux
@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_nothing_is_stored_while_the_folder_is_gone_and_nothing_is_lost(server, studies, leaves_mount_point):
    assert submit(server, "mha").ok
    before, scan, count = (
        records(server),
        save_nifti("new.nii", VOXELS, GRID[1]),
        server.log.read_text().count("is gone. N"),
    )
    away = studies.rename(studies.with_name("away"))
    try:
        if leaves_mount_point:
            studies.mkdir()
        replies = [
            submit(server, "mha"),
            upload(server, "new", scan),
            upload(server, "IMG0001", away / "app" / "IM0000"),
        ]
        replies += [requests.post(f"{server.url}/{route}", json={}) for route in ("train/m", "activelearning/first")]
        assert [(each.status_code, "is gone" in each.text) for each in replies] == [(400, True)] * 5
        wait_for(lambda: server.log.read_text().count("is gone. N") > count)
        assert (studies.exists(), list(studies.glob("*"))) == (leaves_mount_point, [])
    finally:
        away.rename(studies)
    assert records(server) == before
    assert submit(server, "mha").ok
    shutil.copy(scan, studies / "back.nii")
    wait_for(lambda: "back" in records(server), 30)
    (studies / "back.nii").unlink()
    wait_for(lambda: "back" not in records(server), 30)
