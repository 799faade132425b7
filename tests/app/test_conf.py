"""The server's `--conf` flags choose and change its models."""

import pytest
import torch

import lowmem
from benchmarks.server import copy_app, serving
from lowmem_app.conf import models_from_conf
from tests.app.clients import AS_SLICER, default_options, mask_in, run
from tests.support.bundles import assert_same_mask, awkward_scans, balanced_bundle, tiny_bundle, tiny_config
from tests.support.helpers import ORGANS, read_with_itk, save_nifti


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"segmentation.roi_sise": "64"}, "'roi_size'"),
        ({"model": "segmentation"}, "'models'"),
        ({"segmentaton.labels": "a"}, "'segmentation'"),
        ({"models": "a/m.yaml,b/m.yaml"}, "both called"),
    ],
)
def test_a_mistyped_flag_is_refused_with_the_nearest_name(tmp_path, conf, message):
    copy_app(tmp_path / "app")
    with pytest.raises(lowmem.LowmemError, match=message):
        models_from_conf(conf, tmp_path / "app")


def test_flags_for_all_leave_the_other_stock_networks_as_they_are(tmp_path):
    models = models_from_conf({"models": "all", "spacing": "auto", "roi_size": "64", "max_epochs": "2"}, tmp_path)
    assert [name for name, model in models.items() if "spacing" in model.automatic] == [
        "segmentation",
        "segmentation_spleen",
    ]
    assert (models["deepgrow_2d"].configured.roi_size, models["deepgrow_2d"].configured.max_epochs) == (
        (1, 256, 256),
        2,
    )
    assert models_from_conf({"models": "deepedit", "roi_size": "64"}, tmp_path)["deepedit"].configured.roi_size[0] == 64


@pytest.mark.parametrize(("base", "stem"), [("deepedit", "own_dynunet"), ("deepedit_unetr", "own_unetr")])
def test_a_users_own_deepedit_finds_the_weights_that_the_stock_app_published(tmp_path, base, stem):
    (file := tmp_path / "own.yaml").write_text(f"extends: {base}\nlabels: {{spleen: 1, background: 0}}")
    (tmp_path / "model").mkdir()
    for expected in (stem, "own"):
        torch.save({}, weights := tmp_path / "model" / f"{expected}.pt")
        assert lowmem.load_model(file, app_dir=tmp_path).weights_path() == weights


def test_bundles_are_served_before_the_default_model_and_after_named_ones(tmp_path):
    tiny_bundle(tmp_path / "app" / "model" / "b_v1.2.3")
    other = tiny_bundle(tmp_path / "elsewhere" / "c")
    for conf, names in [
        ({"bundles": f"b_v1.2.3, {other}"}, ["b_v1.2.3", "c", "segmentation"]),
        ({"bundles": "b_v1.2.3", "models": f"deepedit,{other}"}, ["deepedit", "c", "b_v1.2.3"]),
        ({"bundles": "b_v1.2.3", "models": ""}, ["b_v1.2.3"]),
    ]:
        assert list(models_from_conf(conf, tmp_path / "app")) == names


def test_flags_for_all_leave_what_a_bundles_weights_mean_as_it_is(tmp_path):
    tiny_bundle(tmp_path / "model" / "b_v1.2.3")
    conf = {"bundles": "b_v1.2.3", "labels": "a,b,c", "spacing": "3", "max_epochs": "2", "b_v1.2.3.overlap": "0.1"}
    models = models_from_conf(conf, tmp_path)
    assert list(models["segmentation"].training_settings().labels) == ["a", "b", "c"]
    own = models["b_v1.2.3"].training_settings()
    assert (list(own.labels), own.spacing, own.max_epochs, own.overlap) == (["liver", "spleen"], (1.5, 1.5, 2), 2, 0.1)


@pytest.mark.slow
def test_a_bundle_is_fine_tuned_in_its_own_folder_and_is_still_served(tmp_path, studies):
    folder = tiny_bundle(tmp_path / "model" / "b")
    files = {file: file.read_bytes() for file in folder.rglob("*.*")}
    own = {"b.labels": ORGANS, "b.max_epochs": "1", "b.steps_per_epoch": "2", "device": "cpu"}
    lowmem.train(models_from_conf({"bundles": "b"} | own, tmp_path)["b"], lowmem.find_cases(studies))
    for conf in ({"bundles": "b"}, {"models": "b"}):
        model = models_from_conf(conf, tmp_path)["b"]
        assert (model.weights_path(), model.run_settings().overlap) == (tmp_path / "model" / "b.pt", 0.5)
        assert list(model.run_settings().labels) == ORGANS.split(",")
    assert all(file.read_bytes() == content for file, content in files.items())


def test_a_bundle_that_cannot_be_served_only_warns(tmp_path, caplog):
    tiny_bundle(tmp_path / "model" / "whole", tiny_config() | {"inferer": {"_target_": "SimpleInferer"}})
    conf = {"bundles": "whole,spleen_ct_v0.5.3", "spleen_ct_v0.5.3.overlap": "0.1"}
    assert list(models_from_conf(conf, tmp_path)) == ["segmentation"]
    assert "its inferer is SimpleInferer" in caplog.text
    assert f'download --name spleen_ct --version 0.5.3 --bundle_dir "{tmp_path / "model"}"' in caplog.text


@pytest.mark.slow
def test_a_server_runs_a_bundle_as_the_library_does(tmp_path):
    app = copy_app(tmp_path / "app")
    scan = save_nifti(tmp_path / "studies" / "one.nii.gz", *awkward_scans()[0])
    bundle = balanced_bundle(app / "model" / "m", tiny_config(), scan)
    expected = read_with_itk(lowmem.segment(scan, lowmem.load_model(bundle, {"device": "cpu"}), "mask.nii.gz").path)[0]
    conf = {"bundles": "m", "labels": "a,b,c,d", "cache_dir": tmp_path / "cache", "m.device": "cpu"}
    with serving(app, scan.parent, conf) as server:
        assert server.client.info()["models"]["m"]["labels"] == {"liver": 1, "spleen": 2}
        options = default_options(server, "models", "m") | AS_SLICER
        assert_same_mask(mask_in(run(server, query={"output": "image"}, **options))[0], expected, (0, 1, 2))
