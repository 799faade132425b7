"""What the choice needs to know of a data set. It comes from the headers and a bounded sample of the cached voxels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowmem.cache.keys import digest
from lowmem.data.cached_cases import CachedCase
from lowmem.models.training_ranges import BELOW_MR
from lowmem.settings.schema import TrainSettings
from lowmem.volumes.geometry import Box, Geometry

_THICK_SLICE_RATIO = 3
_REACH = 16  # voxels around a labelled one
_BOXES, _FEWEST_BOXES_A_LABEL = 192, 4
WINDOW_MARGIN_HU = 100  # so that what borders on a label is not clipped to the label's own values


@dataclass(frozen=True)
class Fingerprint:
    """Along R, A and S."""

    spacing_mm: np.ndarray  # of a typical scan
    sides_mm: np.ndarray  # of the median scan
    thinnest_mm: float = math.inf  # the mean length of a line through the thinnest label
    intensity: str | tuple[float, float] = "zscore"

    @classmethod
    def of_headers(cls, scans: Sequence[Geometry]) -> "Fingerprint":
        in_ras = [scan.in_ras_order() for scan in scans]
        spacings = np.array([scan.spacing_mm for scan in in_ras])
        spacing = np.median(spacings, axis=0)
        # Among thick slices, the thinner ones hold detail that is worth keeping.
        is_thick = spacing > _THICK_SLICE_RATIO * spacing.min()
        spacing = np.where(is_thick, np.percentile(spacings, 10, axis=0, method="lower"), spacing)
        return cls(spacing, np.median(spacings * [scan.shape for scan in in_ras], axis=0))

    @classmethod
    def of(cls, cases: Sequence[CachedCase], settings: TrainSettings) -> "Fingerprint":
        scans = [case.image.scan for case in cases]
        is_ct = _are_ct(cases, settings)
        thicknesses, ranges = [], []
        cases = sorted(cases, key=lambda case: digest(case.name))
        for number in sorted({number for case in cases for number in case.class_of.values()}):
            lengths_mm, crossings, values = np.zeros(3), np.zeros(3), []
            for case, box in _boxes(cases, number, max(_BOXES // len(settings.labels), _FEWEST_BOXES_A_LABEL)):
                scan, codes = case.image.scan, case.label.read(box)
                inside, counts = case.to_classes(codes) == number, ~case.is_ignored(codes)
                lengths_mm += inside.sum() * scan.geometry.spacing_mm
                crossings += [_crossings(inside, counts, axis) for axis in range(3)]
                for channel in range(scan.channels * is_ct):
                    values.append(scan.read(box, channel)[inside][::7] * float(scan.slope) + scan.intercept)
            thicknesses.append((2 * lengths_mm / np.maximum(crossings, 1)).min())
            if is_ct:  # for each label by itself, or a small one would be clipped away
                ranges += np.percentile(np.concatenate(values), (0.5, 99.5)).tolist()
        found = replace(
            cls.of_headers([scan.geometry for scan in scans]), thinnest_mm=min(thicknesses, default=math.inf)
        )
        if not ranges:
            return found
        window = round(min(ranges) - WINDOW_MARGIN_HU, -1), round(max(ranges) + WINDOW_MARGIN_HU, -1)
        return replace(found, intensity=window)


def _are_ct(cases: Sequence[CachedCase], settings: TrainSettings) -> bool:
    """As the model says, or else the data set or DICOM, or else the voxels."""
    if settings.modality:
        return settings.modality == "CT"
    if (stated := {case.is_ct for case in cases}) in ({True}, {False}):
        return True in stated
    lows = np.median([case.image.scan.ranges for case in cases], axis=0)[:, 0]
    return bool((lows < BELOW_MR).all())


def _crossings(inside: np.ndarray, counts: np.ndarray, axis: int) -> int:
    """Of a label's border along `axis`. Where the voxels cease to count, the label need not end."""
    inside, counts = np.moveaxis(inside, axis, 0), np.moveaxis(counts, axis, 0)
    return int(np.count_nonzero((inside[1:] != inside[:-1]) & counts[1:] & counts[:-1]))


def _boxes(cases: Sequence[CachedCase], number: int, count: int) -> Iterator[tuple[CachedCase, Box]]:
    """Around voxels of one class, from as many cases as hold it."""
    holders = [case for case in cases if number in case.class_of.values()]
    random = np.random.default_rng(number)
    for n in range(count):
        case = holders[n % len(holders)]
        point, shape = random.choice(case.points_of(number)), case.label.geometry.shape
        yield (
            case,
            tuple(range(max(at - _REACH, 0), min(at + _REACH, size)) for at, size in zip(point, shape, strict=True)),
        )
