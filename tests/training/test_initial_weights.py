"""Training starts from the served weights, whose labels are matched by name."""

import pytest
import torch

import lowmem
from lowmem.cache.store import Cache
from lowmem.networks.build import build_network
from lowmem.training.initial_weights import starting_network
from tests.support.helpers import (
    ORGANS,
    TINY_NETWORK,
    make_model,
    publish_random_weights,
)

NETWORKS = {
    "SegResNet": TINY_NETWORK,
    "UNet": {"_target_": "UNet", "channels": [4, 8], "strides": [2], "num_res_units": 2, "norm": "batch"},
    "DynUNet": {"_target_": "DynUNet", "kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
    | {"filters": [4, 4, 8]},
}


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("labels", ["c,a,b", "New,C,a,b", "a,b,c,new"])
def test_a_changed_label_list_starts_with_the_logits_of_the_labels_that_remain(tmp_path, network, labels):
    before = publish_random_weights(make_model(tmp_path, network=NETWORKS[network], seed=1))
    model = make_model(tmp_path, network=NETWORKS[network], labels=labels)
    after, image = starting_network(model, model.training_settings()).eval(), torch.randn(1, 1, 16, 16, 16)
    now = ["background", *labels.lower().split(",")]
    kept = [now.index(name) for name in ("background", "a", "b", "c")]
    torch.testing.assert_close(after(image)[:, kept], before(image))
    if "new" in now:
        assert (after(image).argmax(1) == now.index("new")).float().mean() < 0.01


@pytest.mark.parametrize("file_name", ["pretrained_segmentation.pt", "segmentation.pt"])
def test_the_stock_weights_start_a_model_of_some_of_their_labels(tmp_path, file_name):
    stock = build_network(lowmem.load_model("segmentation", {"network": TINY_NETWORK}).configured, 1).eval()
    (tmp_path / "model").mkdir()
    torch.save(stock.state_dict(), tmp_path / "model" / file_name)
    model = lowmem.load_model("segmentation", {"network": TINY_NETWORK, "labels": "Liver,spleen,tumour"})
    image = torch.randn(1, 1, 16, 16, 16)
    after = starting_network(model, model.training_settings()).eval()
    torch.testing.assert_close(after(image)[:, :3], stock(image)[:, [0, 5, 1]])


def test_damaged_stock_weights_of_other_labels_are_refused_before_any_scan_is_cached(studies):
    model = lowmem.load_model("segmentation", {"network": TINY_NETWORK, "labels": ORGANS, "device": "cpu"})
    model.weights_dir.mkdir(exist_ok=True)
    model.pretrained_path.write_text("<html>Please log in</html>")
    with pytest.raises(lowmem.LowmemError, match=model.pretrained_path.name):
        lowmem.train(model, studies)
    assert Cache(model.configured.cache_dir).entries() == []
