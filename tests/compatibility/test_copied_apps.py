"""A user's copy of each release's app folder works on today's package."""

import ast
import importlib
import inspect
import io
import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.networks.nets import UNet

import lowmem
from benchmarks.server import serving
from sample_data.dicom import write_series
from tests.compatibility import client, examples, recorded, stored

U_NET = {"channels": [2, 4], "strides": [2], "num_res_units": 1}  # uncertainty needs inner layers to drop out


def sources_of(release):
    with zipfile.ZipFile(release / "app.zip") as archive:
        return {name: ast.parse(archive.read(name)) for name in archive.namelist() if name.endswith(".py")}


def imports_in(tree):
    """List the module, the name and the alias of each import from the package, also of those in functions."""
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in nodes if (node.module or "").startswith("lowmem")]
    return [(node.module, each.name, each.asname or each.name) for node in ours for each in node.names]


def imported(module, name):
    try:
        return getattr(importlib.import_module(module), name)
    except AttributeError:
        return importlib.import_module(f"{module}.{name}")


def test_every_import_resolves(release):
    wanted, missing = {each[:2] for tree in sources_of(release).values() for each in imports_in(tree)}, []
    for module, name in sorted(wanted):
        try:
            imported(module, name)
        except ImportError:
            missing.append(f"{module}.{name}")
    assert wanted
    assert missing == []


def test_every_call_of_an_imported_name_fits_its_signature(release):
    """This reaches the calls that only an error, a GPU or a DICOMweb archive leads to."""

    def meaning(node, names):
        if isinstance(node, ast.Attribute) and (owner := meaning(node.value, names)) is not None:
            return getattr(owner, node.attr)
        return names.get(node.id) if isinstance(node, ast.Name) else None

    faults = []
    for file, tree in sources_of(release).items():
        names = {alias: imported(module, name) for module, name, alias in imports_in(tree)}
        for node in ast.walk(tree):
            try:
                meaning(node, names)
                called = meaning(node.func, names) if isinstance(node, ast.Call) else None
                if getattr(called, "__module__", "") and not (
                    inspect.isclass(called) and issubclass(called, Exception)
                ):
                    plain = [each for each in node.args if not isinstance(each, ast.Starred)]
                    named = {each.arg: each for each in node.keywords if each.arg}
                    is_whole = len(plain) + len(named) == len(node.args) + len(node.keywords)
                    signature = inspect.signature(called)
                    (signature.bind if is_whole else signature.bind_partial)(*plain, **named)
            except (AttributeError, TypeError) as error:
                faults.append(f"{file}:{node.lineno}: {ast.unparse(node)}: {error}")
    assert faults == []


def test_attributes_that_only_rare_requests_use(tmp_path):
    """The copies read these of what the package returns, for DICOM, detached headers and replaced scans."""
    files, (scan, _, affine) = importlib.import_module("lowmem.volumes.files"), examples.phantom()
    studies = tmp_path / "studies"
    slices = write_series(studies / "cd", scan, affine)
    sitk.WriteImage(sitk.ReadImage(str(examples.save_scan(tmp_path / "scan.nii"))), str(studies / "scan.mhd"))

    volume = files.open_volume(studies / "scan.mhd")
    assert [path.name for path in volume.source.files] == ["scan.raw"]
    assert {path.name for path in files.open_label(volume.path).files} == {"scan.mhd", "scan.raw"}
    assert (volume.slope, volume.intercept, volume.dtype, volume.channels) == (1, 0, np.int16, 1)
    assert (volume.untilted, volume.segment_names) == (None, {})
    assert volume.as_shown.ras_axes == ((1, True), (2, True), (0, True))
    planes = [slab for _, _, slab in volume.read_slabs([1] * volume.geometry.shape[2])]
    np.testing.assert_array_equal(np.concatenate(planes, axis=2), scan)
    assert imported("lowmem.volumes.equality", "is_same_scan")(volume, files.open_volume(tmp_path / "scan.nii"))

    contents = imported("lowmem.volumes.dicom.headers", "contents_of")(slices[0])
    assert (contents.is_unknown, bool(contents.fault), len(contents.frames)) == (False, False, 1)
    tree = imported("lowmem.volumes.folders", "Tree").of(studies, [studies / "cd"])
    assert {*tree.volumes, *tree.closed, *(path for paths in tree.others.values() for path in paths)} == set(slices)
    findings = imported("lowmem.volumes.search", "find_scans")(studies, [studies / "cd"])
    assert [(each.name, each.path, bool(each.title)) for each in findings.scans] == [("cd", studies / "cd", True)]
    assert findings.left_out == []

    case = imported("lowmem.training.cases", "Case")("cd", studies / "cd", studies / "label")
    assert replace(case, names={1: "liver"}, fault="It cannot be downloaded.").label == studies / "label"


def test_the_labels_that_weights_have_learnt_can_be_read(release, tmp_path):
    """The copies do so for `--conf labels` beside a built-in model."""
    weights = stored.unpack(release, tmp_path) / "app" / "model" / "organs.pt"
    assert list(imported("lowmem.models.checkpoint", "blank_checkpoint")(weights).trained["labels"]) == [
        "liver",
        "spleen",
    ]


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    """Lay out the old app and two scans. Only the models that crop have weights, so nothing is scored yet."""
    folder = tmp_path_factory.mktemp("copied")
    app = folder / "app"
    shutil.unpack_archive(release / "app.zip", app)
    for seed in range(2):  # with no case to hold out, Train always publishes
        examples.save_scan(folder / "studies" / f"case{seed}.nii.gz", seed)
    examples.write_model(app, "organs", examples.PLAIN | stored.SCHEDULE)
    examples.write_model(app, "clicked", examples.WITH_CLICKS)
    examples.write_model(app, "deep", examples.PLAIN | {"network": {"_target_": "UNet"} | U_NET})
    for name, settings in {"whole": examples.OBJECT, "sliced": examples.SLICES}.items():
        examples.write_model(app, name, settings | {"preload": True}, examples.hand_set_weights(settings))
    examples.write_model(app, "both", {"stages": ["whole", "sliced"]})
    return folder


@pytest.fixture(scope="module")
def server(release, folder):
    """Start the old app, and label each scan that Next Sample offers."""
    conf = recorded(release, "interface")["conf"] | examples.on_the_cpu(folder)
    conf |= {
        "models": "organs,clicked,deep,both",
        "epistemic_enabled": True,
        "epistemic_samples": 2,
        "network": "dynunet",
    }
    with serving(folder / "app", folder / "studies", conf) as server:
        assert client.ask(server, "POST", "/activelearning/random", json={}).json()["id"] in ("case0", "case1")
        for strategy in ("last", "first"):
            name = client.ask(server, "POST", f"/activelearning/{strategy}", json={}).json()["id"]
            reply = client.submit(server, name, *examples.phantom(int(name[-1]))[1:], folder)
            assert "warnings" not in reply
        yield server


@pytest.fixture(scope="module")
def masks(release):
    with np.load(release / "masks.npz") as archive:
        return dict(archive)


def upload_weights(server, name, weights):
    torch.save(weights, content := io.BytesIO())
    client.ask(server, "PUT", f"/model/{name}", files={"file": ("weights.pt", content.getvalue())})


def dice(mask, label):
    return 2 * np.sum(mask & label) / (mask.sum() + label.sum())


@pytest.mark.slow
def test_connect_next_sample_and_submit(server):
    info = client.ask(server, "GET", "/info/").json()
    types = {name: model["type"] for name, model in info["models"].items()}
    assert [types[name] for name in ("organs", "clicked", "both")] == ["segmentation", "deepedit", "deepgrow"]
    assert (info["datastore"]["completed"], info["labels"]) == (2, ["liver", "spleen", "background"])


@pytest.mark.slow
def test_train_and_run(server, folder):
    upload_weights(server, "organs", first := examples.hand_set_weights(examples.PLAIN))
    info = client.ask(server, "GET", "/info/").json()
    options = {kind: info[kind]["organs"]["config"] | {"device": "cpu"} for kind in ("trainers", "models")}
    gently = {"max_epochs": 2, "steps_per_epoch": 3, "learning_rate": 0.001}
    client.ask(server, "POST", "/train/organs", json=options["trainers"] | gently)
    assert server.wait_for_training(300, 0.3)["status"] == "DONE", server.log.read_text(errors="replace")[-3000:]
    stats = client.ask(server, "GET", "/info/").json()["train_stats"]["organs"]
    assert (stats["stage"], stats["epoch"], stats["train_cases"], stats["published"]) == ("done", 2, 2, True)
    model = lowmem.load_model("organs", examples.on_the_cpu(folder), folder / "app")
    change = torch.load(model.published_path, weights_only=True)["model"]["conv.bias"] - first["conv.bias"]
    assert 0 < change.abs().max() < 0.01
    scores = lowmem.evaluate(model, lowmem.find_cases(folder / "studies"))
    assert min(scores.by_label.values()) > 0.7  # so Submit has stored the segments' names

    mask, label = client.run(server, "organs", "case0", folder, **options["models"]), examples.phantom()[1]
    assert min(dice(mask == value, label == value) for value in (1, 2)) > 0.7


@pytest.mark.slow
def test_runs_with_clicks_give_the_releases_masks(server, folder, masks):
    upload_weights(server, "clicked", examples.hand_set_weights(examples.WITH_CLICKS))
    mask = client.run(server, "clicked", "case0", folder, **examples.CLICKS)
    np.testing.assert_array_equal(mask, masks["gaussian_clicks"])
    clicks = {"foreground": examples.ON_ONE_OBJECT["spleen"], "background": examples.ON_ONE_OBJECT["background"]}
    for model, mode in {"whole": "object", "sliced": "object_in_slices", "both": "pipeline_of_objects"}.items():
        np.testing.assert_array_equal(client.run(server, model, "case0", folder, **clicks), masks[mode], mode)


@pytest.mark.slow
def test_scribbles(server, folder):
    _, label, affine = examples.phantom()
    scan = examples.save(folder / "large.nii", np.int16(label == 2) * 200 - 100, affine @ np.diag([3, 3, 3, 1]))
    marks = np.zeros_like(label)
    marks[14:17, 12:15, 8:11], marks[2:10, 2:16, 3:12] = 1, 2
    marks = examples.save(folder / "marks.nii", marks, affine @ np.diag([3, 3, 3, 1]))
    files = {"file": (scan.name, scan.read_bytes()), "label": (marks.name, marks.read_bytes())}
    segments = [{"name": "foreground_scribbles", "id": 1}, {"name": "background_scribbles", "id": 2}]
    for roi in ([], [8, 22, 6, 18, 2, 13]):
        mask = client.run(server, "Histogram+GraphCut", "", folder, files, label_info=segments, roi=roi)
        assert dice(mask > 0, label == 2) > 0.8


@pytest.mark.slow
def test_downloads(server, folder):
    for route, path in [("image?image=case1", "."), ("label?label=case1&tag=final", "labels/final")]:
        content = client.ask(server, "GET", f"/datastore/{route}").content
        assert content == (folder / "studies" / path / "case1.nii.gz").read_bytes()
    with zipfile.ZipFile(io.BytesIO(client.ask(server, "GET", "/datastore/dataset").content)) as archive:
        assert sum(name.endswith(".nii.gz") for name in archive.namelist()) == 4
    assert client.ask(server, "GET", "/model/whole").content == (folder / "app/models/whole_weights.pt").read_bytes()


@pytest.mark.slow
def test_a_new_scan_is_scored_and_segmented_in_a_batch(server, folder):
    upload_weights(server, "deep", UNet(3, 1, 3, **U_NET).state_dict())
    files = {"file": ("new.nii.gz", examples.save_scan(folder / "new.nii.gz").read_bytes())}
    client.ask(server, "PUT", "/datastore/?image=new", data={"params": json.dumps({})}, files=files)
    assert client.ask(server, "POST", "/scoring/deep_epistemic?run_sync=true", json={}).json()["executed"] == 1
    client.ask(server, "POST", "/batch/infer/deep?images=unlabeled&run_sync=true", json={"label_tag": "original"})
    assert list(client.ask(server, "GET", "/datastore/?output=all").json()["objects"]["new"]["labels"]) == ["original"]
    client.ask(server, "DELETE", "/datastore/?id=new")
    assert not (folder / "studies" / "new.nii.gz").exists()
