"""nnU-Net's networks compute what the library's own do, in less memory."""

import json

import pytest
import torch
from dynamic_network_architectures.architectures import unet
from dynamic_network_architectures.building_blocks.residual import BottleneckD
from monai.networks import nets

import lowmem
from benchmarks.counting import counting
from lowmem.cli import main
from lowmem.data.batch import Batch
from lowmem.devices.placement import CPU, Placement
from lowmem.memory.estimate import profile_of
from lowmem.memory.tensor_counter import LiveBytes
from lowmem.models.checkpoint import read_checkpoint
from lowmem.networks import skip_connections
from lowmem.networks.build import build_network
from lowmem.optimization.gradients import backpropagate
from lowmem.optimization.loss import class_sums, loss_of
from lowmem.settings.schema import Settings
from lowmem.utils.units import GIB
from tests.support.nnunet import write_results

STAGES = {"features_per_stage": [4, 8, 8], "kernel_sizes": 3, "strides": [1, 2, 2], "n_conv_per_stage_decoder": 2}
ANISOTROPIC = {"kernel_sizes": [[1, 3, 3], [3, 1, 3], [3, 3, 3]], "strides": [[1, 1, 1], [1, 2, 2], [2, 1, 2]]}
CLASSES = {"BatchNorm": torch.nn.BatchNorm3d, "GELU": torch.nn.GELU, "BottleneckD": BottleneckD}
DEEPLY_SUPERVISED = {
    "SegResNetDS": {"init_filters": 4, "blocks_down": [1, 1, 1, 1], "dsdepth": 3},
    "DynUNet": {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [4] * 3}
    | {"deep_supervision": True},
}


def seeded_batch(size):
    random = torch.Generator().manual_seed(1)
    truth = torch.randint(3, (2, 1, *size), generator=random, dtype=torch.uint8)
    return Batch(torch.randn(truth.shape, generator=random, dtype=torch.float64) + truth, truth, None, seed=7)


def assert_same_step(settings, plain, main_output=lambda output: output, checkpointing=True):
    """Take a step with our network and with `plain`, which gets its weights. Return the peak bytes of ours."""
    network, batch, head = build_network(settings).double(), seeded_batch(settings.roi_size), profile_of(settings).head
    plain.double().load_state_dict(network.state_dict())
    plain.zero_grad()
    (expected := loss_of(class_sums(main_output(plain(batch.images)), batch.classes, None))).backward()
    assert head is not None
    assert head == profile_of(settings).training_head
    with LiveBytes("cpu") as live:
        loss = backpropagate(network, head, settings, batch, Placement(CPU, CPU, 2, checkpointing=checkpointing))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(network.state_dict(), plain.state_dict())
    # So exactly the weights that have a gradient are given to the optimiser and to DDP.
    ours = {name: each.grad for name, each in network.named_parameters() if each.requires_grad}
    theirs = {name: each.grad for name, each in plain.named_parameters() if "supervision" not in name}
    torch.testing.assert_close(ours, {name: gradient for name, gradient in theirs.items() if gradient is not None})
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(batch.images), plain.eval()(batch.images))
    plain.train()
    return live.counter.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("PlainConvUNet", {"n_conv_per_stage": 2}),
        ("PlainConvUNet", {"n_conv_per_stage": [1, 3, 2], "nonlin_first": True, "nonlin": "GELU"} | ANISOTROPIC),
        ("ResidualEncoderUNet", {"n_blocks_per_stage": [1, 2, 2], "norm_op": "BatchNorm"}),
        ("ResidualEncoderUNet", {"n_blocks_per_stage": 1, "block": "BottleneckD", "bottleneck_channels": 2}),
    ],
)
def test_slabs_and_checkpointing_change_no_logit_gradient_or_key(monkeypatch, name, arguments):
    settings = Settings(labels="a,b", network={"_target_": name} | STAGES | arguments, roi_size=(20, 8, 8))
    theirs = STAGES | {"conv_bias": True, "norm_op": torch.nn.InstanceNorm3d, "nonlin": torch.nn.LeakyReLU}
    theirs |= {key: CLASSES.get(str(value), value) for key, value in arguments.items()}
    theirs |= {"norm_op_kwargs": {"affine": True}, "nonlin_kwargs": {}}
    plain = getattr(unet, name)(input_channels=1, n_stages=3, conv_op=torch.nn.Conv3d, num_classes=3, **theirs)
    monkeypatch.setattr("lowmem.optimization.loss._LOGITS_AT_ONCE", 2**10)
    whole = assert_same_step(settings, plain, checkpointing=False)
    monkeypatch.setattr(skip_connections, "_FEWEST_VALUES", 1)
    assert assert_same_step(settings, plain) < 0.8 * whole


@pytest.mark.slow
@pytest.mark.parametrize("name", DEEPLY_SUPERVISED)
def test_a_network_with_deep_supervision_trains_on_its_main_output(name):
    settings = Settings(labels="a,b", network={"_target_": name} | DEEPLY_SUPERVISED[name], roi_size=(16, 8, 8))
    plain = getattr(nets, name)(spatial_dims=3, in_channels=1, out_channels=3, **DEEPLY_SUPERVISED[name])
    assert_same_step(settings, plain, lambda outputs: outputs[0] if isinstance(outputs, list) else outputs[:, 0])


@pytest.mark.slow
def test_totalsegmentators_shape_runs_in_2_gib_and_trains_in_4(capsys):
    def plans(**settings):
        settings |= {"labels": ",".join(f"l{n}" for n in range(24)), "network": "PlainConvUNet", "roi_size": 128}
        flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        main(["plan", "--model", "m", "--json", "--set", "precision=fp32", *flags])
        return json.loads(capsys.readouterr().out)

    run, train = plans(device="cuda", gpu_budget="4GiB").values()
    assert run["stages"]["network"] == train["stages"]["network"] != "cpu"
    assert run["gpu_bytes_with_margin"] < 2 * GIB
    assert train["gpu_bytes_with_margin"] < 4 * GIB


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"features": (8, 8, 16)}, {"residual": True, "spacing": (1.5, 1.5), "patch": (16, 16)}],
    ids=["3d", "2d"],
)
def test_fine_tuning_keeps_to_its_plan_and_its_weights_run_by_themselves(tmp_path, studies, gpu, monkeypatch, options):
    monkeypatch.setattr(skip_connections, "_FEWEST_VALUES", 8 * 16**3)
    folder = write_results(tmp_path / "results", labels=["spleen", "liver"], logit_size=1, **options)
    first = read_checkpoint(folder / "fold_0" / "checkpoint_final.pth").state
    stated = {"labels": "liver,spleen,kidney_right", "device": "cuda", "checkpointing": True, "precision": "fp32"}
    model = lowmem.load_model(folder, stated | {"max_epochs": 1, "steps_per_epoch": 2, "val_split": 0}, tmp_path)
    with counting(gpu) as counter:
        result = lowmem.train(model, lowmem.find_cases(studies)[:1])
    assert 0 < counter.peak_bytes <= result.memory["planned"]["gpu_bytes"]

    state = read_checkpoint(result.weights).state
    name = next(iter(first))
    assert state.keys() == first.keys()
    assert 0 < (state[name] - first[name]).abs().max() < 0.01
    assert state[name].data_ptr() == state[f"decoder.{name}"].data_ptr()
    folder.rename(tmp_path / "gone")
    alone = lowmem.load_model(result.weights, {"device": "cpu"}, tmp_path / "elsewhere")
    assert lowmem.segment(lowmem.find_cases(studies)[0].scan, alone, "mask.nii").path.is_file()
