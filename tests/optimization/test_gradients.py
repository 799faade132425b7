"""Every way of saving memory gives the gradients of the plain step."""

import copy
from dataclasses import replace

import pytest
import torch
from monai.losses import DiceCELoss
from monai.networks import nets

from lowmem.data.batch import Batch
from lowmem.devices.placement import CPU, Placement
from lowmem.memory.estimate import profile_of
from lowmem.memory.tensor_counter import LiveBytes
from lowmem.networks import skip_connections
from lowmem.networks.build import build_network
from lowmem.networks.head import Head
from lowmem.optimization import loss
from lowmem.optimization.gradients import _seeded, backpropagate
from lowmem.settings.schema import Settings

DYNUNET = {"kernel_size": [3, 3, 3], "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [4, 8, 8]}
NETWORKS = {
    "SegResNet": {"init_filters": 8, "blocks_down": [1, 2], "blocks_up": [1], "dropout_prob": 0.2},
    "DynUNet": DYNUNET | {"res_block": True, "dropout": 0.1, "norm_name": "batch"},
    "UNet": {"channels": [4, 8, 8], "strides": [2, 2], "num_res_units": 2, "norm": "batch", "dropout": 0.1},
    "BasicUNet": {"features": [4, 4, 4, 8, 8, 4], "dropout": 0.1},
    "UNETR": {"feature_size": 4, "hidden_size": 16, "mlp_dim": 16, "num_heads": 2, "dropout_rate": 0.1},
    "SwinUNETR": {"feature_size": 12, "window_size": 3, "dropout_path_rate": 0.2, "drop_rate": 0.1},
}


def monai_loss(logits, truth):
    weight = torch.tensor([loss.BACKGROUND_WEIGHT] + [1.0] * (logits.shape[1] - 1), dtype=logits.dtype)
    options = {"to_onehot_y": True, "softmax": True, "batch": True, "squared_pred": True}
    return DiceCELoss(False, **options, lambda_dice=loss.DICE_WEIGHT, weight=weight)(logits, truth)


def seeded_batch(count, size, classes):
    random = torch.Generator().manual_seed(1)
    truth = torch.randint(classes, (count, 1, *size), generator=random, dtype=torch.uint8)
    return Batch(torch.randn(truth.shape, generator=random) + truth, truth, None, seed=7)


def assert_same_gradients(network, plain, tolerance):
    gradients, expected = (
        {name: each.grad for name, each in net.named_parameters() if each.grad is not None} for net in (network, plain)
    )
    largest = max(each.abs().max().item() for each in expected.values())
    torch.testing.assert_close(gradients, expected, atol=tolerance * largest, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_the_loss_in_pieces_has_monais_value_and_gradients(monkeypatch, seed):
    random = torch.Generator().manual_seed(seed)
    count, classes, features, *size = torch.randint(2, 8, (6,), generator=random).tolist()
    classes, with_head = (256 if seed < 2 else classes), seed % 2
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 97 * classes)
    shapes = [(count, features if with_head else classes, *size), (classes, features), (classes, 1)][
        : 1 + 2 * with_head
    ]
    inputs = [(3 * torch.randn(shape, generator=random, dtype=torch.float64)).requires_grad_() for shape in shapes]
    # The lowest classes but the background are absent.
    truth = torch.randint(classes, (count, 1, *size), generator=random, dtype=torch.uint8)
    truth[truth <= seed % 3] = 0
    head = Head(*inputs[1:]) if with_head else None

    ours = loss.loss_of(loss.class_sums(inputs[0], truth, head))
    expected = monai_loss(head(inputs[0].flatten(2)).unflatten(2, size) if head else inputs[0], truth)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(expected, inputs))


def test_the_logits_of_a_whole_patch_never_exist(monkeypatch):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 2**14)
    settings = Settings(
        labels=[f"l{n}" for n in range(255)], network={"_target_": "SegResNet"} | NETWORKS["SegResNet"], roi_size=24
    )
    network, batch, head = (
        build_network(settings),
        seeded_batch(1, settings.roi_size, 256),
        profile_of(settings).training_head,
    )
    with LiveBytes("cpu") as live:
        backpropagate(network, head, settings, batch, Placement(CPU, CPU))
    assert live.counter.peak_bytes < 256 * 4 * 24**3


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_checkpointing_saves_memory_and_changes_no_gradient_statistic_or_key(name):
    size = (32, 32, 64) if "UNETR" in name or name == "BasicUNet" else (16, 16, 16)
    settings = Settings(labels="a,b", network={"_target_": name} | NETWORKS[name], roi_size=size)
    plain, batch, profile = build_network(settings).train(), seeded_batch(1, size, 3), profile_of(settings)
    networks, peaks = [copy.deepcopy(plain), copy.deepcopy(plain)], []
    with _seeded(batch.seed, CPU):
        expected = monai_loss(plain(batch.images), batch.classes)
    expected.backward()
    for checkpointing, network in enumerate(networks):
        with LiveBytes("cpu") as live, pytest.MonkeyPatch.context() as patch:
            patch.setattr(loss, "_LOGITS_AT_ONCE", 2**12)
            value = backpropagate(
                network, profile.training_head, settings, batch, Placement(CPU, CPU, checkpointing=bool(checkpointing))
            )
        peaks.append(live.counter.peak_bytes)
        torch.testing.assert_close(value, expected)
        assert_same_gradients(network, plain, 1e-3)
        torch.testing.assert_close(network.state_dict(), plain.state_dict())
        assert not any("forward" in vars(module) for module in network.modules())
    assert_same_gradients(*networks, 1e-6)
    assert peaks[1] < 0.9 * peaks[0]


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "size"),
    [
        ("DynUNet", DYNUNET | {"res_block": True}, (44, 8, 12)),
        ("DynUNet", DYNUNET | {"kernel_size": [[1, 3, 3], 3, 3], "strides": [1, [1, 2, 2], 2]}, (18, 8, 12)),
        ("BasicUNet", {"features": [4, 8, 4, 4, 4, 4]}, (38, 16, 32)),  # whose odd levels are padded, and joined whole
    ],
)
def test_joining_in_slabs_gives_monais_logits_and_gradients(monkeypatch, name, arguments, size, checkpointing):
    if name == "DynUNet":
        arguments = arguments | {"upsample_kernel_size": arguments["strides"][1:]}
    settings = Settings(labels="a,b", network={"_target_": name} | arguments, roi_size=size)
    network, batch = build_network(settings).double(), seeded_batch(2, size, 3)
    batch, plain = replace(batch, images=batch.images.double()), getattr(nets, name)(3, 1, 3, **arguments).double()
    plain.load_state_dict(network.state_dict())
    monai_loss(logits := plain(batch.images), batch.classes).backward()

    peaks = []
    for fewest in (2**40, 1):
        monkeypatch.setattr(skip_connections, "_FEWEST_VALUES", fewest)
        with torch.no_grad(), LiveBytes("cpu") as live:
            output = network(batch.images)
        peaks.append(live.counter.peak_bytes)
        torch.testing.assert_close(output, logits)
    assert peaks[1] < 0.85 * peaks[0]
    placement = Placement(CPU, CPU, 2, checkpointing=checkpointing)
    backpropagate(network, profile_of(settings).training_head, settings, batch, placement)
    assert_same_gradients(network, plain, 1e-6)


@pytest.mark.parametrize("micro_batch", [1, 2, 3])
def test_accumulating_gives_the_gradients_of_the_whole_batch(micro_batch):
    settings = Settings(labels="a,b", network={"_target_": "DynUNet"} | DYNUNET, roi_size=8)
    network, batch = build_network(settings).double(), seeded_batch(5, settings.roi_size, 3)
    batch.classes[:2] %= 2  # so that Dice differs between the micro-batches
    batch, plain = replace(batch, images=batch.images.double()), copy.deepcopy(network)
    expected = monai_loss(plain(batch.images), batch.classes)
    expected.backward()
    value = backpropagate(
        network, profile_of(settings).training_head, settings, batch, Placement(CPU, CPU, micro_batch)
    )
    torch.testing.assert_close(value, expected)
    assert_same_gradients(network, plain, 1e-7)  # MONAI sums its one-hot target in float32
