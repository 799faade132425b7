"""A bundle gives the mask that `monai.bundle run` gives."""

import copy

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.bundle import ConfigParser, run

import lowmem
from benchmarks import bundle_configs as configs
from benchmarks.bundle_configs import ARGMAX, SOFTMAX, invert, step, window
from benchmarks.common import read_voxels
from tests.support.bundles import UNET, assert_same_mask, awkward_scans, balanced_bundle
from tests.support.helpers import TINY_NETWORK, save_nifti

pytestmark = pytest.mark.slow

SEGRESNET = TINY_NETWORK | {"in_channels": 1, "out_channels": 3, "dropout_prob": 0.2}


@pytest.fixture(autouse=True)
def invertd_leaves_the_values_alone(monkeypatch):
    """MONAI 1.6 also undoes NormalizeIntensityd on the prediction. The zoo's bundles were made before it did."""
    monkeypatch.setattr(mt.NormalizeIntensity, "inverse", lambda self, data: (self.pop_transform(data), data)[1])


def saved(folder, scans):
    return [save_nifti(folder / f"scan{number}.nii.gz", *scan) for number, scan in enumerate(scans)]


def masks_of_monai(bundle, scans, **changes):
    output = bundle.with_name("theirs")
    config = str(bundle / "configs" / "inference.json")
    inputs = [list(map(str, scan)) if isinstance(scan, list) else str(scan) for scan in scans]
    run(
        config_file=config, bundle_root=str(bundle), scans=inputs, output_dir=str(output), logging_file=False, **changes
    )
    return [read_voxels(output / (scan[0] if isinstance(scan, list) else scan).name) for scan in scans]


def our_masks(source, scans):
    model = lowmem.load_model(source, {"device": "cpu"})
    outputs = [scan.with_name(f"ours_{scan.name}") for scan in scans]
    return [
        read_voxels(lowmem.segment(scan, model, output, declared_values=True).path)
        for scan, output in zip(scans, outputs, strict=True)
    ]


def assert_same_masks(ours, theirs, values=(0, 1, 2)):
    for found, expected in zip(ours, theirs, strict=True):
        assert_same_mask(found, expected, values)


def test_a_bundle_like_spleen_ct_segmentation(tmp_path):
    scans = saved(tmp_path, awkward_scans())
    bundle = balanced_bundle(tmp_path / "bundle", configs.spleen(UNET, [16, 16, 16]), scans[0])
    assert_same_masks(our_masks(bundle, scans), masks_of_monai(bundle, scans))


def test_a_bundle_like_swin_unetr_btcv_segmentation(tmp_path):
    scans = saved(tmp_path, awkward_scans()[1:3])
    network = {"_target_": "SwinUNETR", "in_channels": 1, "out_channels": 3, "feature_size": 12, "depths": [1] * 4}
    old = configs.swin_unetr(network | {"img_size": 96}, [32, 32, 64])
    current = copy.deepcopy(old) | {"network_def": network}  # MONAI itself no longer takes img_size.
    del current["preprocessing"]["transforms"][0]["reader"]  # Importing ITK takes many seconds.
    bundle = balanced_bundle(tmp_path / "bundle", current, scans[0])
    theirs = masks_of_monai(bundle, scans)
    ConfigParser.export_config_file(old, bundle / "configs" / "inference.json")
    assert_same_masks(our_masks(bundle, scans), theirs)


def test_a_bundle_like_wholebody_ct_segmentation_at_both_spacings(tmp_path):
    scans = saved(tmp_path, awkward_scans())
    bundle = balanced_bundle(tmp_path / "bundle", configs.whole_body(SEGRESNET, [16, 16, 16]), scans[0])
    assert_same_masks(our_masks(bundle, scans), masks_of_monai(bundle, scans))

    state = torch.load(bundle / "models" / "model.pt")
    state["conv_final.2.conv.weight"] = state["conv_final.2.conv.weight"].flip(0)
    state["conv_final.2.conv.bias"] = state["conv_final.2.conv.bias"].flip(0)
    torch.save({"model": state}, lowres := bundle / "models" / "model_lowres.pt")
    scans = saved(tmp_path / "coarse", awkward_scans(scale=2)[:1])
    theirs = masks_of_monai(bundle, scans, **{"displayable_configs#highres": False})
    assert_same_masks(our_masks(lowres, scans), theirs)


def test_a_bundle_like_brats_mri_segmentation(tmp_path):
    files, scans = [], []
    for number, channels in enumerate(zip(*(awkward_scans(seed=10 * n) for n in range(4)), strict=True)):
        voxels, affine = (
            np.stack([(abs(each) + 1) * (n + 1) for n, (each, _) in enumerate(channels)], -1),
            channels[0][1],
        )
        voxels[:4] = voxels[:, -2:] = 0
        files.append([save_nifti(tmp_path / f"scan{number}_{n}.nii.gz", voxels[..., n], affine) for n in range(4)])
        scans.append(save_nifti(tmp_path / f"scan{number}.nii.gz", voxels, affine))
    config = configs.brats(SEGRESNET | {"in_channels": 4}, [24, 24, 16])
    bundle = balanced_bundle(tmp_path / "bundle", config, files[0], ("core", "whole", "enhancing"))
    assert lowmem.load_model(bundle).configured.labels == {"core": 1, "whole": 2, "enhancing": 4}
    assert_same_masks(our_masks(bundle, scans), masks_of_monai(bundle, files), (0, 1, 2, 4))


def test_a_bundle_like_prostate_mri_anatomy(tmp_path):
    scans = saved(tmp_path, awkward_scans(scale=0.37)[:3])
    bundle = balanced_bundle(
        tmp_path / "bundle", configs.prostate(UNET | {"dropout": 0.15, "strides": [1]}, [16, 16, 16]), scans[0]
    )
    ours = our_masks(bundle, scans)
    # At its borders the bundle writes fractions, where we take the nearest class.
    for found, written in zip(ours, masks_of_monai(bundle, scans), strict=True):
        is_class = np.isin(written, (0, 2))  # A 1 can also lie halfway between these.
        assert is_class.sum() > 1000 and np.mean(found[is_class] == written[is_class]) >= 0.999
    assert_same_masks(ours, masks_of_monai(bundle, scans, **{"postprocessing#transforms#2#nearest_interp": True}))


def test_sigmoids_go_back_as_probabilities(tmp_path):
    scans, config = saved(tmp_path, awkward_scans()[:2]), configs.brats(UNET, [16, 16, 16])
    config["preprocessing"]["transforms"] = [*configs.resampled(2.1), window(-57, 164) | {"b_max": 50}]
    bundle = balanced_bundle(tmp_path / "bundle", config, scans[0], ("core", "whole", "enhancing"))
    assert_same_masks(our_masks(bundle, scans), masks_of_monai(bundle, scans), (1, 2, 4))


def test_only_the_middle_planes_of_an_oblique_scan_can_take_another_neighbour(tmp_path):
    # Their voxels lie halfway between two of the network's, and in MONAI rounding errors decide for each by itself.
    voxels, affine = awkward_scans(scale=0.37)[2]
    scans = saved(tmp_path, [(voxels[:30, :28, :18], affine)])
    config = configs.config_of(UNET, [*configs.resampled(0.5), window(0, 99)], [ARGMAX, invert(True)], roi_size=16)
    bundle = balanced_bundle(tmp_path / "bundle", config, scans[0])
    masks = [*our_masks(bundle, scans), *masks_of_monai(bundle, scans)]
    for mask in masks:
        mask[14] = mask[:, 14] = mask[:, :, 9] = 0
    assert_same_mask(*masks, (0, 1, 2))


LOAD, SPACING = step("LoadImaged", ensure_channel_first=True), step("Spacingd", pixdim=[1.3, 1.1, 1.9])
OTHER_STEPS = {
    "crop after a window": [
        LOAD,
        window(-57, 164),
        step("CropForegroundd", source_key="image", margin=2, allow_smaller=True),
        step("Orientationd", axcodes="LPS"),
        SPACING,
    ],
    "percentiles along the file's axes": [
        LOAD,
        step("ScaleIntensityRangePercentilesd", lower=10, upper=90, b_min=-1, b_max=1, clip=True),
        SPACING,
    ],
    "a fixed z-score without resampling": [
        LOAD,
        step("Orientationd", axcodes="SAR"),
        window(0, 100),
        step("NormalizeIntensityd", subtrahend=0.4, divisor=0.2),
    ],
}


@pytest.mark.parametrize("name", OTHER_STEPS)
def test_other_steps_in_other_orders(tmp_path, name):
    scans = awkward_scans()[:2]
    for voxels, _ in scans:
        voxels[:7], voxels[..., -4:] = -58, -1000
    scans = saved(tmp_path, scans)
    config = configs.config_of(UNET, OTHER_STEPS[name], [invert(nearest=False), SOFTMAX, ARGMAX], roi_size=16)
    bundle = balanced_bundle(tmp_path / "bundle", config, scans[0])
    assert_same_masks(our_masks(bundle, scans), masks_of_monai(bundle, scans))
