"""The server's `--conf` flags choose and change its models."""

import pytest
import torch

import lowmem
from benchmarks.server import copy_app
from lowmem_app.conf import models_from_conf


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
