"""The public transforms, each against the MONAI code that it replaces."""

import pickle
import re
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset, decollate_batch
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import SegResNet
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lowmem
from benchmarks.counting import counting
from lowmem.memory.tensor_counter import LiveBytes
from lowmem.monai_api import argmax, devices, spacing
from tests.support.gpus import Allocations
from tests.support.helpers import (
    ORIENTATIONS,
    affine_for,
    blobs,
    documented_code,
    needs_simulated_gpu,
    save_nifti,
    simulated,
)

LOAD = mt.LoadImage(ensure_channel_first=True)


def convolution(classes=4, dims=3, channels=1):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return getattr(torch.nn, f"Conv{dims}d")(channels, classes, 3, padding=1).requires_grad_(False)


def random_scan(folder, seed):
    random = np.random.default_rng(seed)
    affine = affine_for(random.choice(ORIENTATIONS), random.uniform(0.7, 2.5, 3))
    affine[:3, :3] = Rotation.from_rotvec(random.uniform(-0.2, 0.2, 3) * (seed % 2)).as_matrix() @ affine[:3, :3]
    return save_nifti(folder / "scan.nii", blobs(random.integers(9, 24, 3), seed), affine), random


@pytest.mark.parametrize("seed", range(12))
def test_slab_spacing_and_its_inverse_equal_spacing(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(spacing, "_SLAB_VOXELS", 700)
    path, random = random_scan(tmp_path, seed)
    image = LOAD(path)
    image, pixdim = torch.cat([image, -2 * image]), random.uniform(0.8, 2, 3)
    mode = "nearest" if seed % 3 == 0 else "bilinear"
    steps = lowmem.SlabSpacing(pixdim, mode), mt.Spacing(pixdim, mode=mode)
    there = [step(image) for step in steps]
    back = [step.inverse(each.clone()) for step, each in zip(steps, there, strict=True)]
    # On the way back, an oblique scan's middle plane lies halfway between two, and either is the nearest.
    for ours, expected in (there, back)[: 1 if mode == "nearest" and seed % 2 else 2]:
        assert np.isclose(ours, expected, atol=0.02).mean() > (0.999 if mode == "nearest" else 0.99999)
        np.testing.assert_allclose(ours.affine, expected.affine, atol=1e-4)
    assert [len(each.applied_operations) for each in (image, there[0], back[0])] == [0, 1, 0]


def test_invertd_undoes_the_dictionary_forms_after_a_loader(scan):
    def inverted(spacing):
        prepare = mt.Compose([mt.LoadImaged(["image", "label"], ensure_channel_first=True), spacing])
        (item,) = decollate_batch(next(iter(DataLoader(Dataset([{"image": scan, "label": scan}], prepare)))))
        return mt.Invertd("pred", prepare, "image", nearest_interp=True)(item | {"pred": (item["image"] > 9).float()})[
            "pred"
        ]

    arguments = (["image", "label"], 1.37), {"mode": ["bilinear", "nearest"]}
    expected, ours = (
        inverted(mt.Spacingd(*arguments[0], **arguments[1])),
        lowmem.SlabSpacingd(*arguments[0], **arguments[1]),
    )
    for step in (ours, lowmem.OnDeviced(["image", "label"], ours)):
        assert np.mean(inverted(step).numpy() == expected.numpy()) > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_restored_masks_equal_the_argmax_of_inverted_logits(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(argmax, "_SLAB_LOGITS", 3000)
    path, random = random_scan(tmp_path, seed)
    steps = [mt.Orientation("RAS", labels=None), mt.Spacing(random.uniform(0.8, 2, 3)), mt.Flip(1), mt.BorderPad(2)]
    prepare, network = mt.Compose([LOAD, *steps[: 2 + seed % 3]]), convolution()
    image = prepare(path)
    logits = SlidingWindowInferer(8)(image[None], network)[0]
    expected = prepare.inverse(logits.clone()).argmax(0, keepdim=True)
    for mask in (
        lowmem.SlabArgmax(restore=True)(logits),
        lowmem.SlabArgmaxd("pred", restore=True, ref_key="image")({"pred": logits.numpy(), "image": image})["pred"],
        lowmem.StreamingInferer(8, output="restored")(image[None], network)[0],
    ):
        # Beyond the last voxel, MONAI repeats the edge where we see the padding.
        inner = (slice(None), *[slice(2, -2) if seed % 3 == 2 else slice(None)] * 3)
        assert (mask.dtype, mask.shape, mask.applied_operations) == (torch.uint8, expected.shape, [])
        assert np.mean(mask.numpy()[inner] == expected.numpy()[inner]) > 0.999
        np.testing.assert_allclose(mask.affine, nib.load(path).affine, atol=1e-4)
    for mask in (lowmem.SlabArgmax()(logits), lowmem.StreamingInferer(8, output="mask")(image[None], network)[0]):
        assert np.mean(mask.numpy()[0] == logits.numpy().argmax(0)) > 0.999
        assert torch.equal(mask.affine, image.affine)


def test_what_was_cropped_away_is_background_and_a_rotation_is_refused(scan):
    image = LOAD(scan)
    logits = torch.cat([0 * image, 1 + 0 * image])
    expected = np.zeros(image.shape, np.uint8)
    expected[:, 3:20, :9, 5:] = 1
    cropped = mt.Orientation("SAR", labels=None)(mt.SpatialCrop(roi_start=(3, 0, 5), roi_end=(20, 9, 99))(logits))
    np.testing.assert_array_equal(lowmem.SlabArgmax(restore=True)(cropped), expected)
    shifted = mt.Affine(translate_params=(8, 0, 0), image_only=True)(logits)
    assert lowmem.SlabArgmax(restore=True)(shifted).sum() == image[:, 8:].numel()
    with pytest.raises(lowmem.LowmemError, match="rotated"):
        lowmem.SlabArgmax(restore=True)(mt.Rotate((0.1, 0, 0))(logits))
    with pytest.raises(lowmem.LowmemError, match="original_affine"):
        lowmem.SlabArgmax(restore=True)(logits.as_tensor())
    with pytest.raises(lowmem.LowmemError, match="257"):
        lowmem.SlabArgmax()(torch.zeros(257, 2, 2, 2))


@pytest.mark.parametrize("seed", range(24))
def test_the_inferer_gives_the_logits_of_the_sliding_window_inferer(seed):
    random, dims = np.random.default_rng(seed), (3, 3, 2, 1)[seed % 4]
    roi_size = random.integers(4, 10, dims)
    shape = random.integers(roi_size - 1, 20) if seed % 3 else roi_size - 1
    arguments = {
        "roi_size": [-1 if seed == 5 else int(size) for size in roi_size],
        "sw_batch_size": int(random.integers(1, 5)),
        "overlap": random.choice([0, 0.25, 0.6], dims).tolist(),
        "mode": random.choice(["constant", "gaussian"]),
        "sigma_scale": 0.2,
        "padding_mode": ["constant", "replicate", "reflect", "circular"][seed // 3 % 4],
        "cval": 3.0 * (seed // 3 % 4 == 0),
    }
    inputs, layer = torch.from_numpy(random.normal(size=(2, 2, *shape))).float(), convolution(3, dims, 2)

    def network(windows, gain, offset):
        return layer(windows) * gain + offset

    ours, expected = (
        kind(**arguments)(inputs, network, 2, offset=1) for kind in (lowmem.StreamingInferer, SlidingWindowInferer)
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_batch_from_a_loader_is_restored_without_its_logits(scan, monkeypatch):
    monkeypatch.setattr("lowmem.monai_api.inferer.SPILL_BYTES", 10**5)
    network = SegResNet(out_channels=100, blocks_down=(1, 1), blocks_up=(1,)).eval()
    prepare = mt.Compose([LOAD, mt.Orientation("RAS", labels=None), lowmem.SlabSpacing(1.2)])
    batch = next(iter(DataLoader(Dataset([scan, scan], prepare), batch_size=2)))
    with LiveBytes("cpu") as live:
        masks = lowmem.StreamingInferer(16, output="restored")(batch, network)
    assert live.counter.peak_bytes < 100 * batch[0].nbytes / 2
    with torch.no_grad():
        expected = lowmem.SlabArgmax(restore=True)(SlidingWindowInferer(16)(batch, network)[1])
    assert np.mean(decollate_batch(masks)[1].numpy() == expected.numpy()) > 0.999
    torch.testing.assert_close(masks[1].affine, expected.affine)


def test_the_callers_network_gives_logits_even_while_the_inferer_leaves_out_its_head():
    network, window, channels = (
        SegResNet(out_channels=20, blocks_down=(1,), blocks_up=()).eval(),
        torch.ones(1, 1, 4, 4, 4),
        [],
    )

    def meanwhile(module, inputs):
        if inputs[0].is_cpu and inputs[0] is not window:
            channels.append(network(window).shape[1])

    network.convInit.register_forward_pre_hook(meanwhile)
    lowmem.StreamingInferer(4, output="mask")(torch.zeros(1, 1, 4, 4, 4), network)
    assert channels == [20]


@pytest.mark.slow
@pytest.mark.parametrize("blend_on_gpu", [False, True])
def test_the_inferer_steps_down_and_leaves_the_network_where_it_was(gpu, blend_on_gpu):
    inputs, network = torch.from_numpy(blobs((20, 15, 14))).float()[None, None], convolution()
    expected = SlidingWindowInferer(8)(inputs, network)
    inferer = lowmem.StreamingInferer(8, 4, device=gpu.device if blend_on_gpu else None)
    inputs, network = inputs.to(gpu.device), network.to(gpu.device)
    with Allocations(gpu, []) as allocations:
        assert inferer(inputs, network).device == gpu.device
    later = range(min(12, allocations.count // 2), 10**6)
    with Allocations(gpu, later):
        logits = inferer(inputs, network)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)
    assert network.weight.device == gpu.device
    with Allocations(gpu, later), pytest.raises(lowmem.LowmemError, match="cannot move to the CPU"):
        inferer(inputs, lambda windows: network(windows))


@needs_simulated_gpu
def test_keys_move_to_the_gpu_together_and_only_if_they_fit(gpu):
    data = {"image": torch.ones(1, 8, 8, 8), "label": torch.ones(1, 8, 8, 8), "n": 1}
    move = lowmem.ToDeviceIfFitsd(["image", "label"], "cuda", copies=3)
    for room, device in [(3 * 4096, gpu.device), (3 * 4096 - 1, torch.device("cpu"))]:
        simulated.DRIVER.taken_by_others = gpu.total_bytes - 2**29 - room
        moved = move(data)
        assert (moved["image"].device, moved["label"].device, moved["n"]) == (device, device, 1)
        del moved


def test_without_the_gpu_both_stay_on_the_cpu():
    assert lowmem.ToDeviceIfFits("cuda:99")(np.ones(3)).is_cpu
    assert lowmem.OnDevice(torch.neg, "cuda:99")(torch.ones(1)).tolist() == [-1]


def test_a_failed_try_leaves_no_trace_in_the_metadata(scan, monkeypatch):
    stand_in = SimpleNamespace(device=torch.device("cpu", 0))
    monkeypatch.setattr(devices, "_usable_gpu", lambda _: stand_in)
    errors = [torch.OutOfMemoryError()]

    def fail_once(image):
        if errors:
            raise errors.pop()
        return image

    image, flip = LOAD(scan), mt.Flip(0)
    wrapped = lowmem.OnDevice(mt.Compose([flip, fail_once]))
    result = wrapped(image)
    assert (errors, len(image.applied_operations), len(result.applied_operations)) == ([], 0, 1)
    assert torch.equal(result.affine, flip(image).affine)
    assert torch.equal(wrapped.inverse(result), image)


def test_a_transform_on_the_gpu_gives_the_same_result_when_the_gpu_runs_out(gpu, scan, caplog, monkeypatch):
    # The simulated GPU's tensors are a subclass already, so they cannot be MetaTensors too.
    monkeypatch.setattr("monai.data.meta_obj._TRACK_META", simulated is None)
    seen = []

    def spoil(data):  # in place, and before the allocation that fails
        seen.append(data["image"].device.type)
        data["image"].mul_(2)
        return data

    def transformed(wrap):
        inner = mt.Compose(
            [
                mt.RandShiftIntensityd("image", 5, prob=1),
                spoil,
                mt.RandFlipd("image", 1),
                mt.RandScaleIntensityd("image", 0.5, prob=1),
            ]
        )
        outer = mt.Compose([wrap(inner)]).set_random_state(3)
        return outer({"image": LOAD(scan)})["image"]

    expected = transformed(lambda inner: lowmem.OnDeviced("image", inner, "cpu"))
    with counting(gpu) as counter, Allocations(gpu) as allocations:
        results = [transformed(lambda inner: lowmem.OnDeviced("image", inner))]
    with Allocations(gpu, [allocations.count]):
        results.append(transformed(lambda inner: lowmem.OnDeviced("image", inner)))
    assert seen == ["cpu", gpu.device.type, gpu.device.type, "cpu"]
    assert (counter.live_bytes, caplog.text.count("going on with the CPU")) == (0, 1)
    for result in results:
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-4)
    with pytest.raises(RuntimeError, match="shape"):
        lowmem.OnDevice(lambda image: image.view(7))(torch.ones(3))


def test_cached_patches_lie_where_their_affine_says(tmp_path, scan):
    source = nib.load(scan)
    label = save_nifti(tmp_path / "label.nii", (source.get_fdata() > 40).astype(np.uint8) * 9, source.affine)
    item, common = {"image": scan, "label": str(label), "id": 5}, {"roi_size": 12, "spacing": 1.3, "intensity": "none"}
    own = lowmem.LoadCachedPatchd(**common).set_random_state(0)(item)
    named = lowmem.LoadCachedPatchd(**common, labels={"a": 3, "b": 9}).set_random_state(0)(item)
    assert (own["id"], own["label"].unique().tolist()) == (5, [0, 9])
    assert torch.equal(named["label"], own["label"] // 9 * 2)
    unlabelled = lowmem.LoadCachedPatchd(**common, label_key=None)(item)["image"]
    for patch, file, order in [(own["image"], scan, 1), (own["label"], label, 0), (unlabelled, scan, 1)]:
        to_file = np.linalg.solve(source.affine, patch.affine.numpy())
        expected = ndimage.affine_transform(
            nib.load(file).get_fdata(), to_file, output_shape=(12,) * 3, order=order, mode="nearest"
        )
        assert np.isclose(patch[0], expected, atol=0.02).mean() > 0.99


def test_a_resubmitted_label_is_noticed_and_a_bad_one_is_named_at_once(tmp_path, scan):
    shape, affine = nib.load(scan).shape, nib.load(scan).affine
    item, loader = {"image": scan, "label": tmp_path / "label.nii.gz"}, lowmem.LoadCachedPatchd(8)
    for value in (1, 2):
        save_nifti(item["label"], np.full(shape, value, np.uint8), affine)
        assert loader(item)["label"].unique().tolist() == [value]
    save_nifti(item["label"], np.full(shape, 300, np.int16), affine)
    with pytest.raises(lowmem.LowmemError, match=re.escape("label.nii.gz holds the value 300")):
        lowmem.CachedPatchDataset([item], loader)


@pytest.mark.slow
def test_a_bundle_config_builds_a_dataset_whose_spawned_worker_draws_new_patches(tmp_path, studies):
    parser = ConfigParser(
        {
            "dataset": {
                "_target_": "lowmem.CachedPatchDataset",
                "data": [
                    {"image": str(case.scan), "label": str(case.label)} for case in lowmem.find_cases(studies)[:1]
                ],
                "loader": {"_target_": "lowmem.LoadCachedPatchd", "roi_size": 8, "cache_dir": str(tmp_path / "cache")},
                "transform": [
                    {"_target_": "lowmem.ToDeviceIfFitsd", "keys": ["image", "label"]},
                    {
                        "_target_": "lowmem.OnDeviced",
                        "keys": "image",
                        "transform": {"_target_": "ScaleIntensityd", "keys": "image"},
                    },
                    {
                        "_target_": "lowmem.SlabSpacingd",
                        "keys": ["image", "label"],
                        "pixdim": 0.7,
                        "mode": ["bilinear", "nearest"],
                    },
                ],
                "patches_per_scan": 6,
            },
            "rest": [
                {"_target_": "lowmem.StreamingInferer", "roi_size": 8},
                {"_target_": "lowmem.SlabArgmaxd", "keys": "pred"},
            ],
        }
    )
    (batch,) = DataLoader(
        parser.get_parsed_content("dataset"), batch_size=6, num_workers=1, multiprocessing_context="spawn", timeout=300
    )
    assert (batch["image"].shape, batch["label"].dtype, batch["image"].is_cpu) == (
        (6, 1, 16, 16, 16),
        torch.uint8,
        True,
    )
    assert len({tuple(affine[:3, 3].tolist()) for affine in batch["image"].affine}) == 6
    inferer, to_mask = pickle.loads(pickle.dumps(parser.get_parsed_content("rest")))
    assert to_mask({"pred": inferer(batch["image"], convolution())[0]})["pred"].shape == (1, 16, 16, 16)


def test_the_manuals_examples_run(pytestconfig, studies):
    case = lowmem.find_cases(studies)[0]
    names = {"scan": case.scan, "label": case.label, "network": convolution(), "roi_size": 16}
    for example in documented_code(pytestconfig.rootpath / "docs" / "how-to" / "use-the-transforms.md")[:2]:
        exec(example, names)
    assert names["mask"].shape == (1, *nib.load(case.scan).shape)
    assert names["batch"]["label"].shape == (2, 1, 16, 16, 16)
