"""Our rules for meta tensors give the shapes and the bytes that real tensors have."""

import pytest
import torch

from lowmem.memory.tensor_counter import LiveBytes
from lowmem.networks import skip_connections
from lowmem.networks.copies import META, copy_to
from lowmem.networks.meta_shapes import MetaShapes
from lowmem.networks.nnunet import PlainConvUNet, ResidualEncoderUNet


def shape_and_bytes(network, images):
    with LiveBytes(images.device.type) as live:
        return network(images).shape, live.counter.peak_bytes, live.peak_with_copies


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(
    ("cls", "shape"),
    [(PlainConvUNet, (2, 3, 16, 8, 12)), (ResidualEncoderUNet, (1, 3, 8, 8, 4)), (PlainConvUNet, (1, 3, 8, 12))],
)
def test_a_forward_pass_is_counted_as_with_real_tensors(monkeypatch, cls, shape, learns):
    monkeypatch.setattr(skip_connections, "_FEWEST_VALUES", 1)
    network = cls(len(shape) - 2, 3, 5, features_per_stage=(4, 6, 10))
    meta_network = copy_to(network, META)
    with torch.set_grad_enabled(learns):
        expected = shape_and_bytes(network, torch.zeros(shape))
        with MetaShapes():
            assert shape_and_bytes(meta_network, torch.zeros(shape, device=META)) == expected


def test_shapes_that_do_not_fit_are_refused():
    features = torch.zeros((1, 3, 4, 4, 4), device=META)
    with MetaShapes():
        with pytest.raises(RuntimeError, match="channel"):
            torch.nn.Conv3d(2, 2, 1, device=META)(features)
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            torch.cat([features, features[..., 1:]], dim=1)
