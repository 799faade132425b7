"""Make tiny scans, and models with hand-set weights, which a release and today's code are both given.

The recorded masks depend on every number here. Add examples, but leave the existing ones as they are.
"""

from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
import yaml
from scipy.spatial.transform import Rotation

import lowmem

CONVOLUTION = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 3, "conv_only": True}
PLAIN = {
    "labels": ["liver", "spleen"],
    "spacing": [1.63, 1.41, 1.79],
    "roi_size": 12,
    "intensity": [-100, 300],
    "network": CONVOLUTION,
}
WITH_CLICKS = PLAIN | {"clicks": "labels"}
OBJECT = PLAIN | {"clicks": "object", "axes": "slices", "crop": [0, 15, 15]}
SLICES = OBJECT | {"crop": [1, 15, 15], "roi_size": [1, 12, 12], "network": CONVOLUTION | {"spatial_dims": 2}}
CENTRE = PLAIN | {"clicks": "centre", "axes": "file", "crop": [15, 15, 11], "largest_cc": True}

CLICKS = {"liver": [[18, 4, 3]], "spleen": [[15, 14, 9]], "background": [[7, 7, 7]]}
ON_ONE_OBJECT = {"spleen": [[15, 14, 9], [13, 13, 10]], "background": [[17, 12, 9]]}
ROI = {"roi": [4, 17, 15, 3, 2, 11]}

# Each mode of Run has the settings of its model, or of its pipeline's stages, and the arguments of `segment`.
MODES = {
    "gaussian": (PLAIN, {}),
    "constant": (PLAIN | {"blending": "constant", "overlap": 0.25}, {}),
    "unblended": (PLAIN | {"blending": "none"}, {}),
    "edge_padding": (PLAIN | {"roi_size": 32}, {}),
    "zero_padding": (PLAIN | {"roi_size": 32, "padding": "zero"}, {}),
    "fast": (PLAIN | {"speed": "fast", "precision": "fp32"}, ROI),
    "roi": (PLAIN, ROI),
    "largest_cc": (PLAIN | {"largest_cc": True}, {}),
    "nearest": (PLAIN | {"restoring": "nearest"}, {}),
    "resize": (PLAIN | {"resize": True}, {}),
    "file_axes": (PLAIN | {"axes": "file"}, {}),
    "slice_axes": (PLAIN | {"axes": "slices"}, {}),
    "merged": (PLAIN | {"merged": "organs"}, {}),
    "declared_values": (PLAIN | {"labels": {"liver": 300, "spleen": 7}}, {"declared_values": True}),
    "radiology": (PLAIN | {"intensity": "radiology"}, {}),
    "zscore": (PLAIN | {"intensity": "zscore"}, {}),
    "percentiles": (PLAIN | {"intensity": [1, 99, "percentiles"]}, {}),
    "gaussian_clicks": (WITH_CLICKS, {"clicks": CLICKS}),
    "ball_clicks": (WITH_CLICKS | {"click_shape": "ball"}, {"clicks": CLICKS}),
    "scan_ball_clicks": (WITH_CLICKS | {"click_shape": "scan_ball", "blending": "gaussian"}, {"clicks": CLICKS}),
    "resized_clicks": (WITH_CLICKS | {"resize": True}, {"clicks": CLICKS}),
    "object": (OBJECT, {"clicks": ON_ONE_OBJECT}),
    "object_in_slices": (SLICES, {"clicks": ON_ONE_OBJECT}),
    "centre": (CENTRE, {"clicks": CLICKS}),
    "pipeline_of_boxes": ([CENTRE | {"crop": 5}, PLAIN | {"spacing": 0.73}], {"clicks": {"spleen": [[15, 14, 9]]}}),
    "pipeline_of_objects": ([OBJECT, SLICES], {"clicks": ON_ONE_OBJECT}),
}


def phantom(seed=0):
    """Return an int16 scan and its label, both (I, J, K), and their oblique RAS affine. The liver has two parts."""
    voxels, random = np.moveaxis(np.indices((23, 19, 14)), 0, -1), np.random.RandomState(seed)
    label = np.zeros(voxels.shape[:3], np.uint8)
    for value, centre, radius in [(1, (5, 6, 6), 5.6), (1, (20, 16, 1), 2.6), (2, (15, 13, 9), 4.6)]:
        label[((voxels - centre - random.randint(-1, 2, 3)) ** 2).sum(axis=-1) < radius**2] = value
    affine = np.eye(4)
    axes = np.array([[0, 0, -2.13], [-1.17, 0, 0], [0, -1.31, 0]])
    affine[:3] = np.c_[Rotation.from_rotvec([0.15, -0.1, 0.2]).as_matrix() @ axes, [12.5, -40, 7]]
    return (100 * label.astype(int) + random.randint(-20, 21, label.shape)).astype(np.int16), label, affine


def save(path, voxels, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine), path)
    return path


def save_scan(path, seed=0):
    scan, _, affine = phantom(seed)
    return save(path, scan, affine)


def voxels_of(path):
    """Return a file's (I, J, K) voxels, by the library that Slicer reads with."""
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path))).T


def hand_set_weights(settings, shifts=(0, 0, 0)):
    """Return a convolution that thresholds the scan and follows clicks. `shifts` are added to the classes' logits.

    Its kernel is lopsided, so that the order of the axes and the edges of the patches show in the mask.
    """
    clicks = settings.get("clicks")
    classes = 2 if clicks in ("object", "centre") else 3
    kernel = torch.zeros(3, 3, 3)
    kernel[1, 1, 1], kernel[2, 1, 1], kernel[1, 0, 1], kernel[1, 1, 2] = 0.61, 0.22, 0.11, 0.06
    weight = torch.zeros(classes, 1 + {None: 0, "centre": 1}.get(clicks, classes), 3, 3, 3)
    weight[:, 0] = torch.arange(classes).view(-1, 1, 1, 1) * kernel
    for channel in range(1, weight.shape[1]):  # the background's clicks come last
        weight[channel % classes, channel, 1, 1, 1] = 0.43
    bias = torch.tensor([0, -0.3774, -0.9946][:classes]) + torch.tensor(shifts[:classes])
    is_flat = settings["network"].get("spatial_dims") == 2
    return {"conv.weight": weight.sum(dim=2) if is_flat else weight, "conv.bias": bias}


def write_model(app, name, settings, weights=None):
    (app / "models").mkdir(parents=True, exist_ok=True)
    if weights:
        torch.save(weights, app / "models" / f"{name}_weights.pt")
        settings = settings | {"weights": f"{name}_weights.pt"}
    (app / "models" / f"{name}.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    return name


def on_the_cpu(folder):
    return {"device": "cpu", "cache_dir": Path(folder) / "cache"}


def mask_of(mode, folder, shifts=(0, 0, 0)):
    """Run one of `MODES` on the phantom, in `folder`, and return the (I, J, K) mask."""
    settings, arguments = MODES[mode]
    stages = [
        write_model(folder, f"stage{number}", each, hand_set_weights(each, shifts))
        for number, each in enumerate(settings if isinstance(settings, list) else [settings])
    ]
    if len(stages) > 1:
        model = lowmem.load_pipeline(write_model(folder, mode, {"stages": stages}), on_the_cpu(folder), folder)
    else:
        model = lowmem.load_model(stages[0], on_the_cpu(folder), folder)
    return voxels_of(lowmem.segment(save_scan(folder / "scan.nii"), model, folder / "mask.nrrd", **arguments).path)
