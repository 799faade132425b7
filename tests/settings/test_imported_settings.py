"""The settings that imported models brought are read as users type them."""

import itertools

import numpy as np
import pytest
from nibabel import orientations

from lowmem import LowmemError
from lowmem.preprocessing.orientation import Orientation
from lowmem.settings.layers import parse_arguments, stored_format
from lowmem.volumes.geometry import Geometry
from tests.support.helpers import ORIENTATIONS, affine_for


@pytest.mark.parametrize(
    "typed", ["liver,left kidney", " liver , left kidney,", "[liver, left kidney]", ["liver", "left kidney", "liver"]]
)
def test_a_list_of_names(typed):
    assert parse_arguments(structures=typed).structures == ("liver", "left kidney")


@pytest.mark.parametrize(
    ("typed", "folds"), [("0,1", "01"), ("0 1", "01"), ([0, "fold_1"], "01"), (0, "0"), ("", ""), ("[3, 03]", "3")]
)
def test_folds(typed, folds):
    assert parse_arguments(folds=typed).folds == tuple(folds)


@pytest.mark.parametrize(
    "bad",
    [{"folds": "../x"}, {"folds": -1}, {"axes": "rrs"}, {"axes": "ijs"}, {"mirror_axes": 3}, {"structures": [["a"]]}],
)
def test_a_bad_value_is_refused_by_name(bad):
    with pytest.raises(LowmemError, match=f"{next(iter(bad))} cannot be"):
        parse_arguments(**bad)


@pytest.mark.parametrize(
    ("stated", "version"), [({"mirroring": True}, 1), ({"axes": "sar"}, 2), ({"activation": "sigmoid"}, 3)]
)
def test_weights_are_stored_in_the_oldest_format_that_has_their_settings(stated, version):
    assert stored_format(parse_arguments(**stated)) == version


@pytest.mark.parametrize("stored", ["RAS", "LPS", "IRP"])
def test_axes_are_named_as_nibabel_names_them(stored):
    file, voxels = Geometry((2, 3, 4), affine_for(stored)), np.arange(24).reshape(2, 3, 4)
    for codes in ORIENTATIONS:
        change = orientations.ornt_transform(orientations.axcodes2ornt(stored), orientations.axcodes2ornt(codes))
        found = Orientation.of(file, parse_arguments(axes=codes).axes).from_ras(file.file_to_ras(voxels))
        np.testing.assert_array_equal(found, orientations.apply_orientation(voxels, change))
    for order in itertools.permutations(range(3)):
        found = Orientation.of(file, "".join("ijk"[axis] for axis in order)).from_ras(file.file_to_ras(voxels))
        np.testing.assert_array_equal(found, voxels.transpose(order))
