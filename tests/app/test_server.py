"""MONAI Label's own client labels, trains and runs through a real server on loopback."""

import json
import shutil
import socket
from functools import partial

import numpy as np
import psutil
import pytest
import requests
import SimpleITK as sitk

import lowmem
from benchmarks import apps
from benchmarks.models import write_model
from benchmarks.server import copy_app, serving
from sample_data.phantom import write_studies
from tests.app.clients import AS_SLICER, default_options, wait_for
from tests.support.helpers import TINY_NETWORK, affine_for, blobs, dice, documented_code, read_with_itk, save_nifti

pytestmark = pytest.mark.slow

MODEL = "segmentation_custom"
STOCK_TRAIN_OPTIONS = {
    "name": "train_01",
    "early_stop_patience": -1,
    "train_batch_size": 1,
    "val_batch_size": 1,
    "multi_gpu": True,
    "gpus": "all",
    "dataset": "SmartCacheDataset",
    "dataloader": "ThreadDataLoader",
    "tracking": "mlflow",
    "tracking_uri": "",
    "tracking_experiment_name": "",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Write four phantoms without labels to `studies`, and their labels to `truth`."""
    folder = tmp_path_factory.mktemp("server")
    write_studies(folder / "studies", 4, 0, (48, 48, 32), (1.2, 1.2, 1.8), organs=2)
    shutil.move(folder / "studies" / "labels" / "final", folder / "truth")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        conf = {
            "models": f"segmentation,{MODEL}",
            f"{MODEL}.labels": "liver,spleen",
            f"{MODEL}.roi-size": 24,
            f"{MODEL}.network": json.dumps(TINY_NETWORK | {"dropout_prob": None}),
            f"{MODEL}.max_epochs": 3,
            "max_epochs": 7,
            "cache_dir": folder / "cache",
            "pretrained_path": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "sam2": "false",
            "network": "dynunet",
        }
        with serving(copy_app(folder / "app"), folder / "studies", conf) as server:
            yield server


def refusal(server, route, model=MODEL, image="phantom_000", **options):
    if route == "train":
        reply = requests.post(f"{server.url}/train/{model}", json=options)
    else:
        reply = requests.post(f"{server.url}/infer/{model}?image={image}", data={"params": json.dumps(options)})
    assert 400 <= reply.status_code < 500
    return reply.json()["detail"]


def test_connect(server):
    info = server.client.info()
    assert "config" not in info
    assert info["labels"] == list(info["models"]["segmentation"]["labels"])  # which has liver and spleen
    assert info["models"][MODEL]["labels"] == {"liver": 1, "spleen": 2}
    assert list(info["models"]["segmentation"]["labels"].values()) == list(range(1, 26))
    assert info["models"][MODEL]["type"] == "segmentation"
    assert info["trainers"][MODEL]["config"]["checkpointing"] == ["auto", "false", "true"]
    assert (list(info["strategies"]), info["scoring"]) == (["random", "first", "last"], {})
    assert (
        default_options(server, "models", MODEL)["roi_size"]
        == default_options(server, "trainers", MODEL)["roi_size"]
        == "24,24,24"
    )
    assert (
        default_options(server, "trainers", MODEL)["max_epochs"],
        default_options(server, "trainers", "segmentation")["max_epochs"],
    ) == (3, 7)
    assert info["models"].pop("Histogram+GraphCut")["type"] == "scribbles"
    info["models"].pop("GMM+GraphCut", None)
    for task in (*info["models"].values(), *info["trainers"].values()):
        assert task["config"]["all_in_gpu"] is False
        assert {type(value) for value in task["config"].values()} <= {bool, int, float, str, list}


def test_offline_the_server_starts_and_says_what_is_missing(server):
    assert "pretrained_segmentation.pt" in server.log.read_text()
    assert "ok    Packages: monailabel" in server.log.read_text()
    assert "could not be downloaded" in refusal(server, "infer", "segmentation")


def test_mistakes_reach_the_client_with_their_reason(server):
    assert "'max_epochs'" in refusal(server, "train", max_epoch=2)
    assert "learning_rate" in refusal(server, "train", learning_rate=0)
    assert "gpu_budget" in refusal(server, "infer", gpu_budget="8")
    assert "request cannot set" in refusal(server, "train", cache_dir="elsewhere")
    assert "request cannot set" in refusal(server, "infer", weights="other.pt")
    assert "'overlap'" in refusal(server, "infer", overlab=0.1)
    assert "result_extension" in refusal(server, "infer", result_extension="/../x.nii")
    assert "no scan" in refusal(server, "infer", image="absent")
    assert MODEL in refusal(server, "infer", "absent")


def submit_with_segments_reordered(server, folder, name):
    """Slicer numbers segments by position, and its `idx` counts a background segment that it leaves out."""
    truth = sitk.ReadImage(str(folder / "truth" / f"{name}.nii.gz"))
    sitk.WriteImage(sitk.ChangeLabel(truth, {1: 2, 2: 1}), str(folder / "upload.nii.gz"))
    label_info = [{"name": "spleen", "idx": 2}, {"name": "liver", "idx": 3}]
    server.client.save_label(name, str(folder / "upload.nii.gz"), params={"label_info": label_info})


def test_next_sample_submit_train_poll_run_and_stop(server, folder):
    client = server.client
    assert "no weights yet" in refusal(server, "infer")
    assert "no labelled scan" in refusal(server, "train")
    assert not client.train_status(check_if_running=True)

    for _ in range(3):
        submit_with_segments_reordered(server, folder, client.next_sample("random", {})["id"])
    unseen = client.next_sample("random", {})["id"]
    assert client.info()["datastore"]["completed"] == 3

    assert "What would work: set ram_budget=" in refusal(server, "train", ram_budget="20MiB")
    client.train_start(MODEL, default_options(server, "trainers", MODEL) | STOCK_TRAIN_OPTIONS)
    assert server.wait_for_training(300)["status"] == "DONE", server.log.read_text()[-3000:]
    name, stats = next(iter(client.info()["train_stats"].items()))
    assert (name, stats["epoch"], stats["total_epochs"], stats["val_cases"]) == (MODEL, 3, 3, 1)
    assert 0.8 < stats["best_metric"] <= 1
    assert list(stats["dice"]) == ["liver", "spleen"]

    path, reply = client.infer(MODEL, unseen, default_options(server, "models", MODEL) | AS_SLICER)
    (mask, affine), (truth, true_affine) = read_with_itk(path), read_with_itk(folder / "truth" / f"{unseen}.nii.gz")
    assert (list(reply["label_names"].items()), reply["warnings"]) == ([("liver", 1), ("spleen", 2)], [])
    for memory in (reply["memory"], stats["memory"]):
        assert min(memory["planned"]["ram_bytes"], memory["measured"]["ram_bytes"]) > 0
        assert {"network"} < set(memory["stages"])
    assert "What would work: set ram_budget=" in refusal(server, "infer", ram_budget="20MiB")
    assert path.endswith(".nrrd")
    assert mask.dtype == np.uint8
    np.testing.assert_allclose(affine, true_affine, atol=1e-4)
    assert min(dice(mask == value, truth == value) for value in (1, 2)) > 0.8

    # A volume that was opened in Slicer comes as a session, and the command line reads the submitted names too.
    sitk.WriteImage(sitk.ReadImage(str(folder / "studies" / f"{unseen}.nii.gz")), str(folder / "local.nrrd"))
    session = client.create_session(str(folder / "local.nrrd"))["session_id"]
    path, _ = client.infer(MODEL, "local", {"all_in_gpu": True}, session_id=session)
    client.remove_session(session)
    assert np.mean(read_with_itk(path)[0] == mask) > 0.999
    model = lowmem.load_model(MODEL, app_dir=folder / "app")
    assert lowmem.evaluate(model, lowmem.find_cases(folder / "studies")).mean > 0.8

    client.train_start(MODEL, {"max_epochs": 10_000, "steps_per_epoch": 2})
    assert "total_time" not in client.info()["train_stats"][MODEL]
    wait_for(lambda: client.info()["train_stats"][MODEL]["epoch"] >= 2)
    assert requests.post(f"{server.url}/train/{MODEL}", json={}).status_code == 429
    trainers = psutil.Process(server.process.pid).children(recursive=True)
    assert client.train_stop()["status"] == "STOPPED"
    assert psutil.wait_procs(trainers, timeout=20)[1] == []
    assert dice(read_with_itk(client.infer(MODEL, unseen, AS_SLICER)[0])[0] > 0, truth > 0) > 0.8

    client.train_start(MODEL, {"max_epochs": 1, "steps_per_epoch": 1})
    assert server.wait_for_training(300)["status"] == "DONE"


def test_our_masks_and_those_of_the_manuals_converted_stock_app_equal_the_stock_apps(tmp_path, pytestconfig):
    studies, names = tmp_path / "studies", ("RAS", "LPS")
    for codes in names:
        voxels, affine = blobs((170, 110, 40)), affine_for(codes, (1, 0.8, 2.5))
        save_nifti(studies / f"{codes}.nii.gz", voxels, affine)
        save_nifti(studies / "labels" / "final" / f"{codes}.nii.gz", (voxels > 30).astype(np.uint8), affine)
    model, masks = write_model(tmp_path, "small", classes=5, spacing_mm=1.5), []
    *_, infer, trainer = documented_code(pytestconfig.rootpath / "docs" / "how-to" / "use-the-transforms.md")
    recipe = {"lib/infers/segmentation.py": infer, "lib/trainers/segmentation.py": trainer}
    elsewhere = (
        "\nimport pathlib, platformdirs\n"
        f"platformdirs.user_cache_path = lambda *_, **__: pathlib.Path({str(tmp_path / 'cache')!r})\n"
    )
    recipe = {name: code + elsewhere for name, code in recipe.items()}
    for app in (apps.stock, apps.ours, partial(apps.stock, additions=recipe)):
        with app(model, studies) as server:
            masks.append([read_with_itk(server.client.infer(apps.MODEL, c, dict(AS_SLICER))[0]) for c in names])
            if len(masks) == 3:
                options = {
                    "max_epochs": 1,
                    "dataset": "Dataset",
                    "tracking": "None",
                    "multi_gpu": False,
                    "val_split": 0.5,
                }
                server.client.train_start(apps.MODEL, options)
                assert server.wait_for_training(300)["status"] == "DONE", server.log.read_text()[-3000:]
                assert "StreamingInferer" in server.log.read_text()
    assert len(list((tmp_path / "cache").rglob("label-*"))) == 1
    for others in masks[1:]:
        for (ours, our_affine), (stock, stock_affine) in zip(others, masks[0], strict=True):
            assert np.bincount(stock.ravel()).max() < 0.9 * stock.size
            assert np.mean(ours == stock) >= 0.999
            np.testing.assert_allclose(our_affine, stock_affine, atol=1e-4)


def test_labels_are_enough_and_train_resumes_after_stop(tmp_path, studies):
    app = copy_app(tmp_path / "app")
    (app / "models" / "organs.yaml").write_text("labels: [liver, spleen, kidney_right]")
    with serving(app, studies, {"models": "organs", "cache_dir": tmp_path / "cache"}) as server:
        client, tables = server.client, [default_options(server, kind, "organs") for kind in ("trainers", "models")]
        assert {tables[0][name] for name in ("spacing", "roi_size", "intensity", "batch_size")} == {"auto"}
        assert (tables[1]["roi_size"], tables[0]["multi_gpu"]) == ("auto", False)
        options = tables[0] | {"max_minutes": 2.0, "max_epochs": 12, "steps_per_epoch": 10, "multi_gpu": True}

        def has_validated():
            assert client.train_status()["status"] in ("SUBMITTED", "RUNNING"), server.log.read_text()[-3000:]
            return "best_metric" in client.info()["train_stats"]["organs"]

        client.train_start("organs", options)
        wait_for(has_validated, 300)
        client.train_stop()
        wait_for(lambda: not client.train_status(check_if_running=True), 30)
        first = client.info()["train_stats"]["organs"]

        client.train_start("organs", options)
        assert server.wait_for_training(300)["status"] == "DONE", server.log.read_text()[-3000:]
        stats = client.info()["train_stats"]["organs"]
        assert 10 * max(first["epoch"] - 1, 1) <= stats["resumed_at"] < 120
        assert (stats["epoch"], stats["report"], stats["settings"]) == (12, first["report"], first["settings"])
        assert stats["best_metric"] > first["best_metric"]
        assert [default_options(server, kind, "organs") for kind in ("trainers", "models")] == tables
        assert client.infer("organs", "phantom_000", tables[1] | AS_SLICER)[1]["warnings"] == []
