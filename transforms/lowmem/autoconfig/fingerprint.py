"""Summarise a data set for the choice of settings, from the headers and a bounded sample of the cached voxels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowmem.cache.keys import digest
from lowmem.data.cached_cases import CachedCase
from lowmem.models.training_ranges import BELOW_MR
from lowmem.settings.schema import ModelSettings
from lowmem.volumes.geometry import Box, Geometry

_THICK_SLICE_RATIO = 3
_REACH = 16  # a sampled box reaches this many voxels from a labelled one
_BOXES, _FEWEST_BOXES_PER_LABEL = 192, 4
WINDOW_MARGIN_HU = 100  # so that what borders on a label is not clipped to the label's own values


@dataclass(frozen=True)
class Fingerprint:
    """A fingerprint, as in nnU-Net, describes a data set's typical scan. Its arrays run along R, A and S."""

    spacing_mm: np.ndarray  # the voxel size of a typical scan
    sides_mm: np.ndarray  # the extent of the median scan
    thinnest_mm: float = math.inf  # the mean length of a line through the thinnest label
    intensity: str | tuple[float, float] = "zscore"

    @classmethod
    def from_headers(cls, scans: Sequence[Geometry]) -> "Fingerprint":
        in_ras = [scan.in_ras_order() for scan in scans]
        spacings = np.array([scan.spacing_mm for scan in in_ras])
        spacing = np.median(spacings, axis=0)
        # Among thick slices, the thinner ones hold detail that is worth keeping.
        is_thick = spacing > _THICK_SLICE_RATIO * spacing.min()
        spacing = np.where(is_thick, np.percentile(spacings, 10, axis=0, method="lower"), spacing)
        return cls(spacing, np.median(spacings * [scan.shape for scan in in_ras], axis=0))

    @classmethod
    def from_cases(cls, cases: Sequence[CachedCase], settings: ModelSettings) -> "Fingerprint":
        """Add to the headers' facts the thinnest label and, for CT, a window that holds every label's values."""
        from_headers = cls.from_headers([case.image.scan.geometry for case in cases])
        is_ct = _are_ct(cases, settings)
        thicknesses, ranges = [], []
        cases = sorted(cases, key=lambda case: digest(case.name))
        for number in sorted({number for case in cases for number in case.present}):
            lengths_mm, crossings, values = np.zeros(3), np.zeros(3), []
            for case, box in _boxes(cases, number, max(_BOXES // len(settings.labels), _FEWEST_BOXES_PER_LABEL)):
                scan, codes = case.image.scan, case.label.read(box)
                inside, is_labelled = np.isin(codes, case.codes_of(number)), ~case.is_ignored(codes)
                lengths_mm += inside.sum() * scan.geometry.spacing_mm
                crossings += [_crossings(inside, is_labelled, axis) for axis in range(3)]
                for channel in range(scan.channels if is_ct else 0):
                    values.append(scan.read(box, channel)[inside][::7] * float(scan.slope) + scan.intercept)
            thicknesses.append((2 * lengths_mm / np.maximum(crossings, 1)).min())
            if is_ct:  # each label has a range of its own, or a small one would be clipped away
                ranges += np.percentile(np.concatenate(values), (0.5, 99.5)).tolist()
        found = replace(from_headers, thinnest_mm=min(thicknesses, default=math.inf))
        if not ranges:
            return found
        window = round(min(ranges) - WINDOW_MARGIN_HU, -1), round(max(ranges) + WINDOW_MARGIN_HU, -1)
        return replace(found, intensity=window)


def _are_ct(cases: Sequence[CachedCase], settings: ModelSettings) -> bool:
    """Tell CT by the model's `modality`, or else by the data set or the DICOM headers, or else by the voxels."""
    if settings.modality:
        return settings.modality == "CT"
    if (stated := {case.is_ct for case in cases}) in ({True}, {False}):
        return True in stated
    lows = np.median([case.image.scan.ranges for case in cases], axis=0)[:, 0]
    return bool((lows < BELOW_MR).all())


def _crossings(inside: np.ndarray, is_labelled: np.ndarray, axis: int) -> int:
    """Count the crossings of a label's border along `axis`. A label need not end where ignored voxels begin."""
    inside, is_labelled = np.moveaxis(inside, axis, 0), np.moveaxis(is_labelled, axis, 0)
    return int(np.count_nonzero((inside[1:] != inside[:-1]) & is_labelled[1:] & is_labelled[:-1]))


def _boxes(cases: Sequence[CachedCase], number: int, count: int) -> Iterator[tuple[CachedCase, Box]]:
    """Yield `count` boxes around voxels of the class `number`, spread over the cases that hold it."""
    holders = [case for case in cases if number in case.present]
    random = np.random.default_rng(number)
    for n in range(count):
        case = holders[n % len(holders)]
        point, shape = random.choice(case.sample_voxels(number)).astype(int), case.label.geometry.shape
        yield case, tuple(map(range, np.maximum(point - _REACH, 0), np.minimum(point + _REACH, shape)))
