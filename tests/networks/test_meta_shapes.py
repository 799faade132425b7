"""Our rules for meta tensors give the shapes and the bytes that real tensors have."""

import pytest
import torch
from monai.networks.nets import SegResNet, UNet

from lowmem.memory.tensor_counter import LiveBytes
from lowmem.networks import meta_shapes, skip_connections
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "build", [lambda: SegResNet(3, 8, 1, 4, blocks_down=(1, 1), blocks_up=(1,)), lambda: UNet(3, 1, 4, (4, 8), (2,), 3)]
)
def test_a_step_from_kept_answers_is_counted_as_by_torchs_rules(monkeypatch, build, dtype):
    def step():
        network = copy_to(build(), META).to(dtype)
        with MetaShapes(), LiveBytes("meta") as live:
            output = network(torch.zeros((2, 1, 8, 12, 4), dtype=dtype, device=META)).log_softmax(1)
            output.square().mean().backward()
        return output.shape, output.stride(), output.dtype, live.counter.peak_bytes, live.peak_with_copies

    first, second = step(), step()
    monkeypatch.setattr(meta_shapes, "_recalled", lambda op, args, kwargs: op(*args, **kwargs))
    assert first == second == step()


def test_a_kept_answer_serves_only_the_same_question():
    whole = torch.zeros((2, 3), dtype=torch.int32, device=META)
    with MetaShapes():
        for _ in range(2):
            assert [(whole * factor).dtype for factor in (1, 1.0)] == [torch.int32, torch.float32]
            assert [each.abs().stride() for each in (whole.T, whole.view(3, 2))] == [(1, 3), (2, 1)]
            assert [whole.sum(axis).shape for axis in (0, 1)] == [(3,), (2,)]
            assert whole.add_(1) is whole
            reshaped = torch.ops.aten._unsafe_view(whole, (6,))  # a view that does not declare itself as one
            assert reshaped.untyped_storage()._cdata == whole.untyped_storage()._cdata


def test_shapes_that_do_not_fit_are_refused():
    features = torch.zeros((1, 3, 4, 4, 4), device=META)
    with MetaShapes():
        with pytest.raises(RuntimeError, match="channel"):
            torch.nn.Conv3d(2, 2, 1, device=META)(features)
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            torch.cat([features, features[..., 1:]], dim=1)
