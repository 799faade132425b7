"""Small volumes and models, and the obvious whole-volume way to segment them."""

import importlib
import itertools
import os
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pydicom_seg
import pytest
import SimpleITK as sitk
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lowmem
from lowmem.evaluation.validation import Scores
from lowmem.models.checkpoint import write_checkpoint
from lowmem.networks.build import build_network

ORIENTATIONS = [
    "".join(codes) for axes in itertools.permutations(["RL", "AP", "SI"]) for codes in itertools.product(*axes)
]
TINY_NETWORK = {"_target_": "SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]}
CONVOLUTION = {"_target_": "monai.networks.blocks.Convolution", "kernel_size": 3, "conv_only": True}
ORGANS = "liver,spleen,kidney_right"
simulated = None if torch.cuda.is_available() else importlib.import_module("benchmarks.simulated")
needs_simulated_gpu = pytest.mark.skipif(simulated is None, reason="changes the GPU, so it needs the simulated one")


def affine_for(codes="RAS", spacing=(1.0, 1.0, 1.0), origin=(12.5, -40.0, 7.0)):
    affine = np.eye(4)
    affine[:3, :3] = 0
    for column, (axis, sign) in enumerate(nib.orientations.axcodes2ornt(codes)):
        affine[int(axis), column] = sign * spacing[column]
    affine[:3, 3] = origin
    return affine


def random_affine(random):
    affine = affine_for(random.choice(ORIENTATIONS), random.uniform(0.4, 4, 3), random.uniform(-200, 200, 3))
    affine[:3, :3] = Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3)).as_matrix() @ affine[:3, :3]
    return affine


def write_dicom_seg(path, slices, masks):
    """With pydicom-seg, on the series of the files `slices`. `masks` are (I, J, K), by name."""
    sources = [pydicom.dcmread(file, stop_before_pixels=True) for file in slices]
    code = {"CodeValue": "1", "CodingSchemeDesignator": "99X", "CodeMeaning": "tissue"}
    segments = [
        {"labelID": number, "SegmentLabel": name, "SegmentDescription": name, "SegmentAlgorithmType": "AUTOMATIC"}
        | {"SegmentAlgorithmName": "threshold"}
        | {"SegmentedPropertyCategoryCodeSequence": code, "SegmentedPropertyTypeCodeSequence": code}
        for number, name in enumerate(masks, start=1)
    ]
    template = pydicom_seg.template.from_dcmqi_metainfo({"segmentAttributes": [segments]})
    values = sum(mask * number for number, mask in enumerate(masks.values(), start=1))
    image = sitk.GetImageFromArray(values.T.astype(np.uint8))
    image.CopyInformation(sitk.ReadImage([str(file) for file in slices]))
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom_seg.MultiClassWriter(template, inplane_cropping=True).write(image, sources).save_as(path)
    return path


def shared_data(name):
    """Public data that is not part of the project."""
    folder = Path(os.environ.get("LOWMEM_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / name
    if not folder.is_dir():
        pytest.skip(f"needs the folder {name} in LOWMEM_TEST_DATA")
    return folder


def blobs(shape, seed=0):
    """Smooth int16 noise around zero, so that masks have borders and some voxels are exactly 0."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return np.rint(noise / noise.std() * 40 + 15).astype(np.int16)


def save_nifti(path, voxels, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, affine_for() if affine is None else affine, dtype=voxels.dtype), path)
    return Path(path)


def write_scan(folder):
    return save_nifti(folder / "scan.nii.gz", blobs((30, 26, 21)), affine_for("LPS", (1.1, 0.9, 2.0)))


def read_with_itk(path):
    """(I, J, K) voxels and their RAS affine, by the library that Slicer reads with."""
    image = sitk.ReadImage(str(path))
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return sitk.GetArrayFromImage(image).T, np.diag([-1, -1, 1, 1]) @ affine


def make_model(folder, name="m", **settings):
    defaults = {"labels": "a,b,c", "roi_size": 16, "network": CONVOLUTION, "cache_dir": folder / "cache"}
    return lowmem.load_model(name, defaults | {"device": "cpu"} | settings, folder)


def quick_model(folder, **settings):
    return make_model(folder, **{"labels": ORGANS, "max_epochs": 2, "steps_per_epoch": 3} | settings)


def publish_random_weights(model):
    settings = model.training_settings()
    network = build_network(settings, settings.seed).eval()
    write_checkpoint(model.published_path, network, settings)
    return network


def scripted_validation(monkeypatch, *means):
    """Every label gets the next of `means` in each validation, that of the served weights included."""
    scores = iter(means)

    def score(cases, network, settings, *_):
        mean = next(scores)
        return Scores({}, dict.fromkeys(settings.labels, mean), mean, {})

    monkeypatch.setattr("lowmem.training.fit.score", score)


def whole_volume_steps(settings):
    """The stock app's preprocessing for `radiology`, and MONAI's transforms for the other recipes."""
    spatial = [mt.Orientation("RAS", labels=None), mt.Spacing(settings.spacing)]
    if isinstance(settings.intensity, tuple):
        return spatial, [mt.ScaleIntensityRange(*settings.intensity, 0.0, 1.0, clip=True)]
    return spatial, {
        "radiology": [mt.NormalizeIntensity(nonzero=True), mt.GaussianSmooth(0.4), mt.ScaleIntensity(-1.0, 1.0)],
        "zscore": [mt.NormalizeIntensity()],
        "none": [],
    }[settings.intensity]


def whole_volume_input(path, settings):
    spatial, intensity = whole_volume_steps(settings)
    return mt.Compose([mt.LoadImage(ensure_channel_first=True), *spatial, *intensity])(path)


@torch.no_grad()
def whole_volume_mask(path, network, settings):
    spatial, intensity = whole_volume_steps(settings)
    resampled = mt.Compose(spatial)(mt.LoadImage(ensure_channel_first=True)(path))
    image = mt.Compose(intensity)(resampled.clone()).as_tensor()
    logits = sliding_window_inference(
        image[None], settings.roi_size, 1, network, settings.overlap, "gaussian", padding_mode="replicate"
    )[0]
    restored = MetaTensor(logits).copy_meta_from(resampled)
    for step in reversed(spatial):
        restored = step.inverse(restored)
    return restored.argmax(0).numpy()


def dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def layers_of(network):
    """As text: the shapes of its weights, and the plain attributes of each of its modules."""
    layers = {name: str(tensor.shape) for name, tensor in network.state_dict().items()}
    for name, module in network.named_modules():
        plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | tuple)}
        layers[name] = "" if module is network else str(sorted(plain.items()))
    return layers


def documented_code(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
