"""nnU-Net's own preprocessing, sliding window and export, on arrays, beside the settings that stand for its plans."""

from dataclasses import dataclass, field
from functools import cached_property
from unittest import mock

import nibabel as nib
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from lowmem.cache.store import Cache
from lowmem.inference.planning import RunPlanner
from lowmem.inference.predict import predict
from lowmem.memory.job import start_job
from lowmem.networks.build import build_network
from lowmem.volumes.geometry import slices
from tests.support.helpers import ORIENTATIONS, affine_for, blobs, make_model

_CT = {"mean": 20.0, "std": 35.0, "percentile_00_5": -50.0, "percentile_99_5": 90.0}
# Each has nnU-Net's class, whether it uses the mask, and our recipe.
SCHEMES = {
    "ct": ("CTNormalization", False, "-50,90,first,to,-2,2"),
    "zscore": ("ZScoreNormalization", False, "zscore,first"),
    "masked": ("ZScoreNormalization", True, "zscore,masked,first"),
    "unit": ("RescaleTo01Normalization", False, "0,100,percentiles"),
    "none": ("NoNormalization", False, "none"),
}
_DATASET = {"labels": {"background": 0, "a": 1, "b": 2, "c": 3}}


@dataclass
class Plans:
    """A 2D configuration has two spacings and a patch with two sides."""

    spacing: tuple
    patch: tuple = (8, 12, 10)
    schemes: tuple = ("ct",)
    transpose: tuple = (0, 1, 2)
    reorients: bool = False
    step: float = 0.5
    is_cascade: bool = False
    more: dict = field(default_factory=dict)  # These are further settings of ours.

    def settings(self, folder, **more):
        is_2d, letters = len(self.patch) == 2, "sar" if self.reorients else "kji"
        network = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 3, "conv_only": True}
        own = {
            "resampling": "nnunet",
            "blending": "nnunet",
            "padding": "zero",
            "overlap": 1 - self.step,
            "axes": "".join(letters[axis] for axis in self.transpose),
            "spacing": (1,) * is_2d + tuple(self.spacing),
            "roi_size": (1,) * is_2d + tuple(self.patch),
            "intensity": ";".join(SCHEMES[scheme][2] for scheme in self.schemes),
            "cascade_channels": 3 * self.is_cascade,
            "network": network | {"in_channels": len(self.schemes), "spatial_dims": len(self.patch)},
        }
        return make_model(folder, **own | self.more | more).configured

    @cached_property
    def managers(self):
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        configuration = {
            "architecture": {},
            "patch_size": list(self.patch),
            "spacing": [float(mm) for mm in self.spacing],
            "normalization_schemes": [SCHEMES[scheme][0] for scheme in self.schemes],
            "use_mask_for_norm": [SCHEMES[scheme][1] for scheme in self.schemes],
        }
        for kind, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
            arguments = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
            configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
            configuration[f"resampling_fn_{kind}_kwargs"] = arguments
        plans = {
            "transpose_forward": list(self.transpose),
            "transpose_backward": np.argsort(self.transpose).tolist(),
            "foreground_intensity_properties_per_channel": dict.fromkeys("0123", _CT),
            "configurations": {"only": configuration},
        }
        return PlansManager(plans), PlansManager(plans).get_configuration("only")

    def preprocess(self, image, previous=None):
        """Return what nnU-Net shows its network of a NiBabel image, and the properties that its export needs."""
        from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

        def read(each):
            each = nib.as_closest_canonical(each) if self.reorients else each
            return each.get_fdata().reshape(*each.shape[:3], -1).T, each.header.get_zooms()[2::-1]

        voxels, spacing = read(image)
        classes = None if previous is None else read(previous)[0].astype(np.int16)
        preprocessor = DefaultPreprocessor(verbose=False)
        preprocessor._sample_foreground_locations = lambda *_, **__: {}  # Only training needs them.
        data, classes, properties = preprocessor.run_case_npy(
            voxels, classes, {"spacing": [float(mm) for mm in spacing]}, *self.managers, _DATASET
        )
        if previous is not None:
            data = np.concatenate([data, classes == np.arange(1, 4).reshape(3, 1, 1, 1)], dtype=np.float32)
        return data, properties

    def segment(self, image, network, previous=None, sums=torch.float32):
        """Return nnU-Net's mask in RAS order. Its own `sums` are fp16, whose rounding would hide small faults."""
        from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

        data, properties = self.preprocess(image, previous)
        predictor = nnUNetPredictor(self.step, use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
        own = network if len(self.patch) == 3 else _Flat(network)
        predictor.manual_initialization(own, *self.managers, None, _DATASET, "nnUNetTrainer", None)
        with mock.patch("torch.half", sums):
            logits = predictor.predict_sliding_window_return_logits(torch.from_numpy(np.ascontiguousarray(data)))
        mask = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *self.managers, predictor.label_manager, properties, num_threads_torch=1
        ).T
        return mask if self.reorients else in_ras(mask, image.affine)


class _Flat(torch.nn.Module):
    """Our 2D networks take patches that are one voxel thick, and nnU-Net's take flat ones."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, patches):
        return self.network(patches[:, :, None])[:, :, 0]


def in_ras(voxels, affine):
    return nib.orientations.apply_orientation(voxels, nib.io_orientation(affine))


@torch.no_grad()
def seeded_network(settings, scale=300):
    """The logits are large, since nnU-Net's sums in fp16 round them to whole numbers in the corners of a scan."""
    network = build_network(settings, 1).eval()
    for weights in network.parameters():
        weights.mul_(scale if weights.ndim > 1 else scale / 10)
    return network


def awkward_image(random, channels=1, spacings=(0.7, 1, 1.25, 1.5, 2.5, 4), least_side=1):
    """Draw a scan that may be oblique, anisotropic, thin or bordered with zeros, and has holes of zeros."""
    shape = random.integers(9, 24, 3)
    shape[random.integers(3)] = max(random.choice([1, 3, 12, 20, 20]), least_side)
    voxels = np.stack([blobs(shape, random.integers(2**31)) for _ in range(channels)], axis=-1)
    voxels[blobs(shape, random.integers(2**31)) < -20] = 0
    border = random.integers(0, 4, (3, 2)) * (random.random() < 0.6)
    voxels = np.pad(voxels, [*border, (0, 0)])
    affine = affine_for(random.choice(ORIENTATIONS), random.choice(spacings, 3))
    if random.random() < 0.4:
        affine[:3, :3] = Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3)).as_matrix() @ affine[:3, :3]
    return nib.Nifti1Image(voxels if channels > 1 else voxels[..., 0], affine)


def cached(image, folder, name="scan.nii"):
    """Return the image as NiBabel reads it back from a file, and its cache entry."""
    nib.save(image, folder / name)
    cache = Cache(folder / "cache")
    return nib.load(folder / name), (cache.scan if name.startswith("scan") else cache.label)(folder / name)


def streamed_blocks(scan, network, settings, **arguments):
    with start_job(settings, lambda budget: RunPlanner(settings, [scan.file], budget), scan.folder.parent) as job:
        return list(predict(scan, network, settings, job.fallback, **arguments))


def streamed_mask(scan, network, settings, **arguments):
    """Return the mask in RAS order. Its blocks must cover the scan once, or only the argument `box`."""
    mask, counts = np.zeros((2, *scan.geometry.shape), np.uint8)
    for block in streamed_blocks(scan, network, settings, **arguments):
        mask[slices(block.box)] = block.classes
        counts[slices(block.box)] += 1
    counts[slices(arguments.get("box", ()))] -= 1
    assert not counts.any()
    return mask
