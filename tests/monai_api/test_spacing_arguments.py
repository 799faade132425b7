"""`SlabSpacing` takes the arguments of MONAI's `Spacing` and gives its result, or refuses them by name."""

import inspect
import itertools

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor
from monai.utils import GridSampleMode, GridSamplePadMode
from scipy.spatial.transform import Rotation

import lowmem
from tests.support.helpers import affine_for


def image_of(shape, spacing, turn=(0, 0, 0), seed=0):
    affine = affine_for("LPS", spacing)
    affine[:3, :3] = Rotation.from_rotvec(turn).as_matrix() @ affine[:3, :3]
    voxels = np.random.default_rng(seed).integers(1, 100, (2, *shape))
    return MetaTensor(torch.from_numpy(voxels).float(), affine=torch.from_numpy(affine))


def assert_same(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=0.02)
    np.testing.assert_allclose(ours.affine, expected.affine, atol=1e-4)


def test_pixdim_may_be_text_as_from_a_command_line():
    assert lowmem.SlabSpacing("1,2,3").pixdim == lowmem.SlabSpacing(["1", "2", "3"]).pixdim == (1, 2, 3)
    with pytest.raises(lowmem.LowmemError, match="spacing cannot be"):
        lowmem.SlabSpacing(["1", "2", "thick"])


@pytest.mark.slow
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["border", "zeros", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_each_padding_mode_equals_monais_both_ways(mode, padding_mode, align_corners):
    differs_from_border = False
    for seed in range(12):
        random = np.random.default_rng(seed)
        # An oblique scan has planes halfway between two of the other grid, and either is the nearest.
        turn = random.uniform(-0.3, 0.3, 3) * (seed % 2) * (mode == "bilinear")
        image, pixdim = image_of(random.integers(5, 20, 3), random.uniform(0.6, 2, 3), turn), random.uniform(0.5, 5, 3)
        arguments = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        ours, theirs = lowmem.SlabSpacing(pixdim, **arguments), mt.Spacing(pixdim, **arguments)
        there = ours(image), theirs(image)
        assert_same(*there)
        assert_same(ours.inverse(there[0].clone()), theirs.inverse(there[1].clone()))
        differs_from_border |= not torch.equal(there[0], lowmem.SlabSpacing(pixdim, mode)(image))
    assert differs_from_border == (padding_mode != "border")


@pytest.mark.slow
@pytest.mark.parametrize("padding_mode", ["zeros", "reflection"])
def test_round_spacings_equal_monais(padding_mode):
    for size, spacing, pixdim, mode in itertools.product(range(6, 12), (0.5, 1, 2), (1.5, 2), ("bilinear", "nearest")):
        image = image_of((size, size + 1, size + 2), (spacing,) * 3)
        expected = mt.Spacing(pixdim, mode=mode, padding_mode=padding_mode)(image)
        assert_same(lowmem.SlabSpacing(pixdim, mode, padding_mode)(image), expected)


@pytest.mark.parametrize("pixdim", [(1.7, 1.3), (1.7, -1, 0), torch.tensor([1.7, 1.3, 2.1, 1.0])], ids=str)
def test_pixdim_is_read_as_monai_reads_it(pixdim):
    image = image_of((9, 8, 7), (1.1, 0.9, 2.0))
    assert_same(lowmem.SlabSpacing(pixdim)(image), mt.Spacing(np.asarray(pixdim).tolist())(image))


def test_pixdim_may_be_text_as_the_setting_may_but_not_nan():
    assert lowmem.SlabSpacing("1.5x1.5x2").pixdim == (1.5, 1.5, 2)
    with pytest.raises(lowmem.LowmemError, match="nan"):
        lowmem.SlabSpacing(float("nan"))


def test_the_dictionary_form_takes_one_of_each_for_each_key():
    image = image_of((9, 8, 11), (1.1, 0.9, 1.0))
    data = {"image": image, "label": image.to(torch.uint8)}
    arguments = {
        "mode": (GridSampleMode.BILINEAR, "nearest"),
        "padding_mode": ("reflection", GridSamplePadMode.ZEROS),
        "align_corners": (True, None),
        "dtype": (np.float32, np.float64),
    }
    ours, expected = (kind(list(data), 3.7, **arguments)(data) for kind in (lowmem.SlabSpacingd, mt.Spacingd))
    for key in data:
        assert_same(ours[key], expected[key])
    assert (ours["label"].dtype, ours["label"].min()) == (torch.uint8, 0)
    assert list(lowmem.SlabSpacingd(["image", "absent"], 2, "nearest", True)(data)) == list(data)


@pytest.mark.parametrize("ensure_same_shape", [True, False])
def test_a_rounding_error_in_a_labels_spacing_keeps_its_shape(ensure_same_shape):
    data = {"image": image_of((10, 9, 9), (1.0001, 1, 1)), "label": image_of((10, 9, 9), (0.9999, 1, 1))}
    ours, expected = (
        kind(list(data), 2, ensure_same_shape=ensure_same_shape)(data) for kind in (lowmem.SlabSpacingd, mt.Spacingd)
    )
    assert (ours["image"].shape == ours["label"].shape) == ensure_same_shape
    assert_same(ours["label"], expected["label"])


@pytest.mark.parametrize(("name", "first"), [("Spacing", [2]), ("Spacingd", ["image", 2])])
def test_monais_defaults_are_accepted_and_what_cannot_be_done_is_named(name, first):
    ours, parameters = getattr(lowmem, f"Slab{name}"), inspect.signature(getattr(mt, name)).parameters.values()
    ours(*first, **{each.name: each.default for each in parameters if each.default is not each.empty})
    refused = {"diagonal": True, "scale_extent": True, "recompute_affine": True, "lazy": True}
    refused |= {"min_pixdim": (1, 1, 1), "max_pixdim": 3, "mode": 3, "padding_mode": "wrap", "paddingmode": "zeros"}
    for argument, value in refused.items():
        with pytest.raises((ValueError, TypeError), match=argument):
            ours(*first, **{argument: value})
    with pytest.raises(ValueError, match="mode cannot be False"):
        ours(*first, False, "nearest")  # MONAI's `diagonal` has this place.
