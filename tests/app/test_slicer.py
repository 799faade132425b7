"""Slicer's own readers and segmentation logic judge the whole loop of Run, edit, Submit and Train."""

import itertools
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
import pytest
import requests
from scipy.spatial.transform import Rotation

import lowmem
from benchmarks.server import copy_app, serving
from lowmem.data.cached_cases import cache_case
from lowmem.volumes.files import open_volume, write_volume
from lowmem.volumes.geometry import Geometry
from run import INTERPRETER, SLICER_VENV
from tests.app.clients import AS_SLICER, default_options, mask_in, run, submit, wait_for
from tests.support import balls, nested
from tests.support.helpers import affine_for, blobs, dice, make_model, save_nifti
from tests.support.slicer_panel import Panel
from tests.volumes import header_forms as headers

needs_slicer = pytest.mark.skipif(
    not (SLICER_VENV / "installed.txt").exists(),
    reason="needs slicer-core, which 'python run.py test' installs on x86-64",
)
pytestmark = [needs_slicer, pytest.mark.slow]
TILT = np.array([[1, 0, 0], [0, 1, 0.3], [0, 0, 1]])


@pytest.fixture(scope="module")
def slicer(tmp_path_factory):
    log = tmp_path_factory.mktemp("slicer") / "log"
    command = [SLICER_VENV / INTERPRETER, Path(__file__).parents[1] / "support" / "slicer_side.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stderr=errors, **pipes) as process,
        ThreadPoolExecutor(1) as reader,
    ):

        def call(*arguments):
            print(json.dumps(arguments, default=os.fspath), file=process.stdin, flush=True)
            reply = reader.submit(process.stdout.readline).result(120)
            assert reply, log.read_text()[-2000:]
            return json.loads(reply)

        yield call
        process.kill()


def nifti(path, voxels, qform, sform, codes=(1, 1), units="mm"):
    image = nib.Nifti1Image(voxels, None)
    image.header.set_qform(qform, codes[0])
    image.header.set_sform(sform, codes[1])
    image.header.set_xyzt_units(units)
    nib.save(image, path)
    return path


@pytest.mark.parametrize("sform", ["elsewhere", "stretched", "tilted", "tilted elsewhere", "slightly tilted"])
def test_a_nifti_scan_lies_where_slicer_shows_it(slicer, tmp_path, sform):
    qform = affine_for("LPS", (1, 2, 3))
    other = affine_for("RAS", (1, 2, 3), (5, 5, 5)) if "elsewhere" in sform else qform.copy()
    other[:3, :3] *= 2 if sform == "stretched" else 1
    other[1, 2] = 0.004 if "slightly" in sform else 0.8 * ("tilted" in sform)
    compared = 0
    for *codes, units in itertools.product(range(3), range(3), ("mm", "meter")):
        path = nifti(tmp_path / "scan.nii", blobs((4, 5, 6)), qform, other, codes, units)
        if shown := slicer("open", path):
            np.testing.assert_allclose(open_volume(path).slicer_geometry.voxel_to_world, shown, rtol=1e-4, atol=1e-4)
            compared += 1
    assert compared >= 14  # it cannot read a tilt without a qform


def test_unusual_headers_lie_where_slicer_shows_them(slicer, tmp_path):
    paths = [headers.flawed_nifti(tmp_path / f"{seed}.nii", seed) for seed in range(60)]
    paths += [headers.write_nrrd(tmp_path / f"{name}.nrrd", *form) for name, form in headers.NRRDS.items()]
    paths += [headers.write_metaimage(tmp_path / f"{name}.mha", *form) for name, form in headers.METAIMAGES.items()]
    paths += [headers.write_analyze(tmp_path / f"{orient}.hdr", orient, "<") for orient in range(6)]
    for path in paths:
        volume, mask = open_volume(path), tmp_path / "mask.nrrd"
        write_volume(mask, volume.geometry, np.uint8, [np.ones(volume.geometry.shape)], volume.untilted)
        np.testing.assert_allclose(slicer("open", mask), slicer("open", path), rtol=1e-4, atol=2e-3, err_msg=path.name)


def test_slicer_names_the_segments_of_a_seg_nrrd(slicer, tmp_path):
    model, grid = make_model(tmp_path, **balls.SETTINGS | {"labels": "liver:9,spleen:2,lesion:4"}), balls.centred()
    balls.publish_knowing_weights(model)
    slicer("open", scan := save_nifti(tmp_path / "scan.nii", balls.scanned(*grid), grid[1]))
    mask = lowmem.segment(scan, model, tmp_path / "mask.seg.nrrd", declared_values=True).path
    segments = slicer("load_segmentation", mask)
    medians = {name: slicer("describe", segment)[2] for name, segment in segments.items()}
    assert medians == pytest.approx({name: ball[2] for name, ball in balls.BALLS.items()}, abs=6)


def write_scans(studies):
    """Return, by scan name, the extension that Slicer submits and the grid on which it shows the balls."""
    studies.mkdir()
    grids = {}

    def scan(name, extension, **how):
        grids[name] = (extension, *balls.centred(**how))
        return balls.scanned(*grids[name][1:], seed=len(grids)), grids[name][2]

    def write(file_name, voxels, affine):
        write_volume(studies / file_name, Geometry(voxels.shape, affine), voxels.dtype, [voxels])

    write("plain.nii.gz", *scan("plain", ".nii.gz"))
    oblique = Rotation.from_rotvec([0.2, -0.1, 0.25]).as_matrix()
    write("côté 1.2.nrrd", *scan("côté 1.2", ".seg.nrrd", codes="PIR", shape=(44, 40, 40), turn=oblique))
    write("tilted.nrrd", *scan("tilted", ".nii.gz", turn=TILT))
    write("tilted too.nrrd", *scan("tilted too", ".seg.nrrd", turn=TILT))
    voxels, affine = scan("two forms", ".nrrd", codes="RAI")
    nifti(studies / "two forms.nii.gz", voxels, affine, affine_for("LPS", (1.2, 1.3, 1.5)), codes=(1, 2))
    voxels, affine = scan("tilted sform", ".seg.nrrd")
    tilted = affine.copy()
    tilted[:3, :3] = TILT @ affine[:3, :3]
    nifti(studies / "tilted sform.nii.gz", voxels, affine, tilted)
    write("unseen.nii", *scan("unseen", None, codes="SLA", shape=(40, 42, 34)))
    return grids


def assert_on_its_ball(slicer, name, grid):
    count, centre, median = slicer("describe", name)
    expected = np.argwhere(balls.truth(*grid) == list(balls.BALLS).index(name) + 1)
    assert count == pytest.approx(len(expected), rel=0.2), name
    np.testing.assert_allclose(centre, nib.affines.apply_affine(grid[1], expected.mean(axis=0)), atol=0.5)
    assert median == pytest.approx(balls.BALLS[name][2], abs=6), name


def edit(slicer, number, allows_overlap):
    """Correct what the first weights got wrong, add the label that they lack, and leave the list in a mess."""
    centre, radius, _ = balls.BALLS["lesion"]
    for name in ("liver", "spleen"):
        slicer("paint", name, (0, 0, 0), 1000, True)
        slicer("paint", name, *balls.BALLS[name][:2])
    slicer("remove", "lesion")
    for name in ("background", "my note", "lesion", "foreground_scribbles"):
        slicer("add", name)
    slicer("paint", "lesion", centre, radius)
    if allows_overlap:
        slicer("paint", "foreground_scribbles", balls.BALLS["spleen"][0], 3)
    else:
        slicer("paint", "liver", centre, radius, True)
    order = np.random.default_rng(number).permutation(["liver", "spleen", "lesion", "background", "my note"])
    for position, name in enumerate(order.tolist()):
        slicer("move", name, position)
    slicer("rename", "liver", "Liver")


def assert_a_runs_warning_comes_before_its_mask(panel, slicer, server, studies, grids):
    def open_scan(name):
        slicer("open", next(studies.glob(f"{name}.n*")), server.client.info()["labels"])
        panel.open(name)

    def click_run():
        """Return the dialog's text, how many masks Slicer has got, and how many the server has made."""
        masks, made = panel.masks_imported, server.log.read_text().count("Segmented ")
        text = panel.click("onClickSegmentation")
        return text, panel.masks_imported - masks, server.log.read_text().count("Segmented ") - made

    open_scan("two forms")
    text, *counts = click_run()
    assert ("qform" in text, "Click Run to get the mask" in text, counts) == (True, True, [0, 1])
    assert click_run() == ("", 1, 0)
    assert_on_its_ball(slicer, "liver", grids["two forms"][1:])
    again, *counts = click_run()  # This may be someone else, at the same address.
    assert ("qform" in again, "training only" in text, "training only" in again, counts) == (True, True, False, [0, 1])
    open_scan("plain")
    assert click_run() == ("", 1, 1)

    open_scan("tilted sform")
    panel.set_options("infer", warning_dialog=False)
    assert click_run() == ("", 1, 1)
    panel.set_options("infer", warning_dialog=True)
    assert "qform" in click_run()[0]
    os.utime(studies / "tilted sform.nii.gz")  # a kept mask is not that of another scan, or of other weights
    assert click_run()[1:] == (0, 1)
    os.utime(studies.parent / "app" / "model" / "m.pt")
    assert click_run()[1:] == (0, 1)
    assert click_run() == ("", 1, 0)


def follow_training(panel):
    """Fire the panel's timer until the panel stops it, and return the text of the dialog that then opens."""
    wait_for(lambda: panel.click("monitorTraining") or panel.widget.timer is None, 300)
    return "\n".join(panel.dialogs)


def assert_a_train_that_dies_says_so(panel, server):
    assert panel.click("onTraining") == panel.click("onStopTraining") == follow_training(panel) == ""
    assert panel.ui.trainingProgressBar.tooltip == "Training: STOPPED"
    assert panel.click("onTraining") == panel.click("monitorTraining") == ""
    (trainer,) = psutil.Process(server.process.pid).children()
    trainer.kill()
    assert server.wait_for_training(30)["status"] == "ERROR"
    assert "The Train of m has failed. The trainer gave no reason" in follow_training(panel)
    assert panel.click("onClickFetchInfo") == ""
    assert panel.ui.appComboBox.currentText.startswith("⚠ Train of m: failed")
    assert "lack of memory" in " ".join(panel.ui.segmentationModelSelector.item_tooltips["m"].split())
    for info in (server.client.info(), requests.get(f"{server.url}/info/").json()):  # scripts see none of this
        assert ("⚠" in info["name"], "warning_dialog" in json.dumps(info)) == (False, False)


def test_run_edit_submit_train_and_run_again(slicer, tmp_path):
    studies, app = tmp_path / "studies", copy_app(tmp_path / "app")
    grids = write_scans(studies)
    balls.publish_knowing_weights(make_model(app, **balls.SETTINGS | {"labels": "spleen,liver"}))
    conf = balls.SETTINGS | {"network": json.dumps(balls.SETTINGS["network"]), "cache_dir": tmp_path / "cache"}
    conf["intensity"] = "[-100,200]"  # a flag's value cannot start with a hyphen
    with serving(app, studies, {"models": "m", **conf}) as server:

        def run_in_slicer(name):
            slicer("open", next(studies.glob(f"{name}.n*")), server.client.info()["labels"])
            mask, reply = server.client.infer("m", name, dict(AS_SLICER))
            slicer("import_result", mask, reply["label_names"])
            return " ".join(reply["warnings"])

        panel = Panel(server.url, tmp_path / "panel", slicer)
        assert_a_runs_warning_comes_before_its_mask(panel, slicer, server, studies, grids)
        for number, (name, (extension, *grid)) in enumerate(list(grids.items())[:-1]):
            warnings = run_in_slicer(name)
            assert ("qform" in warnings) == (name in ("two forms", "tilted sform"))
            assert_on_its_ball(slicer, "liver", grid)
            assert slicer("describe", "lesion")[0] == 0
            edit(slicer, number, allows_overlap=extension == ".seg.nrrd")
            label_info = slicer("save", upload := tmp_path / f"upload{extension}")
            reply = server.client.save_label(name, str(upload), params={"label_info": label_info})
            assert "my note" in reply["warnings"][0]

        layered = open_volume(studies / "labels" / "final" / "côté 1.2.nrrd")
        assert layered.channels > 1
        assert layered.geometry.shape < grids["côté 1.2"][1]
        settings = make_model(app, **balls.SETTINGS).configured
        for case in lowmem.find_cases(studies):
            cached = cache_case(case, settings)
            classes = cached.to_classes(cached.label.read(tuple(map(range, cached.label.geometry.shape))))
            expected = Geometry(*grids[case.name][1:]).file_to_ras(balls.truth(*grids[case.name][1:]))
            assert min(dice(classes == value, expected == value) for value in (1, 2, 3)) > 0.995, case.name

        assert_a_train_that_dies_says_so(panel, server)
        panel.set_options("train", pretrained=False, max_epochs=6, learning_rate=0.3)
        assert panel.click("onTraining") == ""
        dialog = follow_training(panel)
        assert panel.ui.trainingProgressBar.tooltip == "Training: DONE", server.log.read_text()[-3000:]
        assert ("lesion over Liver" in dialog, panel.click("onClickFetchInfo")) == (True, "")
        assert "warning(s)" in panel.ui.appComboBox.currentText
        stats = server.client.info()["train_stats"]["m"]
        assert (stats["skipped"], stats["train_cases"] + stats["val_cases"]) == ({}, 6)
        assert "lesion over Liver" in " ".join(stats["warnings"])
        for name, (_, *grid) in grids.items():
            run_in_slicer(name)
            for label in balls.BALLS:
                assert_on_its_ball(slicer, label, grid)


def test_overlapping_segments_go_round_run_submit_and_train(slicer, tmp_path):
    studies, app = tmp_path / "studies", copy_app(tmp_path / "app")
    grids = {
        "one": balls.centred(spacing=(1.5, 1.5, 1.5)),
        "oblique": balls.centred("PIR", (1.5, 1.5, 1.5), turn=Rotation.from_rotvec([0.2, -0.1, 0.25]).as_matrix()),
    }
    for name, grid in grids.items():
        save_nifti(studies / f"{name}.nii.gz", balls.scanned(*grid), grid[1])
    nested.publish_knowing_weights(make_model(app, **nested.SETTINGS))
    conf = nested.SETTINGS | {"network": json.dumps(balls.SETTINGS["network"]), "cache_dir": tmp_path / "cache"}
    with serving(app, studies, {"models": "m", **conf, "intensity": "[-100,200]"}) as server:
        options = default_options(server, "models", "m") | AS_SLICER

        def assert_slicer_shows_the_labels_whole(name, path):
            slicer("open", studies / f"{name}.nii.gz", server.client.info()["labels"])
            assert path.endswith(".seg.nrrd")
            assert slicer("import_layers", path) == list(balls.BALLS)
            for label, mask in nested.truth(*grids[name]).items():
                count, centre, _ = slicer("describe", label)
                assert count == pytest.approx(mask.sum(), rel=0.03), label
                expected = nib.affines.apply_affine(grids[name][1], np.argwhere(mask).mean(axis=0))
                np.testing.assert_allclose(centre, expected, atol=0.3)

        # Slicer as it comes, and OHIF, can only take one label in each voxel.
        as_ohif = AS_SLICER | {"result_compress": False}
        for asked in (options, as_ohif):
            mask, _ = mask_in(run(server, query={"output": "image"}, **asked))
            np.testing.assert_array_equal(mask, balls.truth(*grids["one"]))
        assert "untick the option 'painted'" in run(server, **options).json()["warnings"][0]
        assert "OHIF cannot show" in run(server, **as_ohif, painted=False).text
        assert "one label in each voxel" in submit(server, "one", mask, affine=grids["one"][1]).json()["warnings"][0]

        batch = {"painted": False, "save_label": True, "label_tag": "original"}
        query = {"images": "all", "run_sync": True}
        assert requests.post(f"{server.url}/batch/infer/m", params=query, json=batch).ok
        assert_slicer_shows_the_labels_whole("one", server.client.download_label("one", "original"))

        for name in grids:
            assert_slicer_shows_the_labels_whole(name, server.client.infer("m", name, options | {"painted": False})[0])
            label_info = slicer("save", upload := tmp_path / "upload.seg.nrrd")
            assert "warnings" not in server.client.save_label(name, str(upload), params={"label_info": label_info})

        recipe = {"pretrained": False, "max_epochs": 4, "learning_rate": 0.5, "augment": False, "val_split": 0}
        server.client.train_start("m", recipe)
        assert server.wait_for_training(300)["status"] == "DONE", server.log.read_text()[-3000:]
        assert server.client.info()["train_stats"]["m"]["published"]
        assert_slicer_shows_the_labels_whole("one", server.client.infer("m", "one", options | {"painted": False})[0])
