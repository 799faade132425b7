"""Fit an evenly spaced grid to the positions of slices, and tell missing slices from a change of thickness."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lowmem.errors import LowmemError
from lowmem.volumes.dicom.headers import Frame

# A slice may lie this many slices from an even grid without a note, and this many without being resampled.
_EVEN, NEARLY_EVEN = 0.02, 0.1
_ROUNDING_MM = 0.101  # some scanners state positions to a tenth of a millimetre
_HOLE_RATIO = 1.6  # a hole is this many times the distances around it. One missing slice gives 2, less some rounding.
_FINEST_SHARE = 1 / 8  # the least step as a share of the mean, so that two close slices cannot make a grid huge


@dataclass(frozen=True)
class SliceGrid:
    """A slice grid places the planes of a volume evenly along a line."""

    origin: np.ndarray  # (3,) in LPS millimetres
    step: np.ndarray  # (3,) from one plane to the next, in LPS millimetres
    samples: np.ndarray  # for each plane of the grid, the slice that it shows. A fraction lies between two slices.
    notes: tuple[str, ...] = ()


def rounding_mm(spacing: float) -> float:
    """Return how far rounding may move a slice. A missing slice moves some by a quarter of the spacing or more."""
    return min(_ROUNDING_MM, spacing / 5)


def tolerance_in_plane(axes: Sequence[float]) -> float:
    """Return how many mm the slices of one volume may be shifted sideways, which is usually half a pixel."""
    return max(float(np.linalg.norm(axes[:3])) / 2, 1.5 * _ROUNDING_MM)


def distance_from_line(positions: np.ndarray) -> float:
    """Return how many mm these (N, 3) positions stray from the line through the first and the last."""
    offsets = positions - positions[0]
    length = np.linalg.norm(offsets[-1])
    return float(np.linalg.norm(np.cross(offsets, offsets[-1] / length), axis=1).max()) if length else 0.0


def fit_slice_grid(path: Path, frames: Sequence[Frame], positions: np.ndarray) -> SliceGrid:
    """Fit a grid to ordered frames. It follows their (N, 3) positions and not their normal, to keep a gantry tilt."""
    count = len(frames)
    if count == 1:
        return SliceGrid(positions[0], frames[0].normal * (frames[0].thickness or 1), np.zeros(1))
    extent = positions[-1] - positions[0]
    even = SliceGrid(positions[0], extent / (count - 1), np.arange(count, dtype=float))
    length = float(np.linalg.norm(extent))
    mean = length / (count - 1)
    error_mm = np.linalg.norm(positions - even.origin - np.outer(even.samples, even.step), axis=1).max()
    heights = (positions - positions[0]) @ extent / length
    gaps = np.diff(heights)
    # Rounding changes a distance by at most one step along each of the three axes.
    if error_mm <= _EVEN * mean or (error_mm <= rounding_mm(mean) and np.ptp(gaps) <= _ROUNDING_MM * 3**0.5):
        return even

    usual = float(np.quantile(gaps, 0.5, method="lower"))

    def describe(gap: int) -> str:
        pair = f"{frames[gap].name} and {frames[gap + 1].name}"
        return f"{pair} are {gaps[gap]:.4g} mm apart, and most are {usual:.4g} mm"

    if error_mm <= NEARLY_EVEN * usual:
        found = describe(int(np.abs(gaps - usual).argmax()))
        note = f"The slices in {path} are slightly uneven: {found}. The mask is off by up to {error_mm:.2g} mm."
        return SliceGrid(even.origin, even.step, even.samples, (note,))
    if distance_from_line(positions) > tolerance_in_plane(frames[0].axes) or gaps.min() <= 0:
        raise LowmemError(
            f"The slices in {path} are shifted against each other, so they are not one volume. "
            "Give each volume a folder of its own."
        )
    runs = _runs(gaps)
    finest = float(min((gaps[run].mean() for run in runs if len(run) > 1), default=usual))
    holes = [_gap_with_skipped_number(gaps, finest, [f.number for f in frames]), _isolated_wide_gap(gaps, runs, usual)]
    if (gap := next((hole for hole in holes if hole is not None), None)) is not None:
        raise LowmemError(f"Some slices in {path} are missing: {describe(gap)}. Copy the whole series.")
    steps = round(length / max(finest, _FINEST_SHARE * mean))
    samples = np.interp(np.linspace(0, length, steps + 1), heights, even.samples).round(3)
    note = (
        f"The slices in {path} are between {gaps.min():.3g} and {gaps.max():.3g} mm apart. They are interpolated to "
        f"{steps + 1} slices {length / steps:.3g} mm apart, which is the mask's grid."
    )
    return SliceGrid(even.origin, extent / steps, samples, (note,))


def _runs(gaps: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each run of about equal gaps."""
    changes = np.abs(np.diff(gaps)) > np.minimum(gaps[1:], gaps[:-1]) / 4
    return np.split(np.arange(len(gaps)), np.flatnonzero(changes) + 1)


def _gap_with_skipped_number(gaps: np.ndarray, finest: float, numbers: list[int | None]) -> int | None:
    """Return the first gap that skips an instance number and has room for the skipped slices, or None."""
    steps = np.diff([number or 0 for number in numbers])
    if not ((steps > 0).all() or (steps < 0).all()):
        return None
    slots = np.abs(steps) / np.abs(steps).min()
    return next(iter(np.flatnonzero((slots > 1) & (gaps / slots > 0.75 * finest)).tolist()), None)


def _isolated_wide_gap(gaps: np.ndarray, runs: list[np.ndarray], usual: float) -> int | None:
    """Return the first gap that is a hole, and not a part that was scanned with thicker slices, or None."""
    parts = [run for run in runs if len(run) > 2]
    for run in (run for run in runs if len(run) <= 2):
        around = [part for part in parts if part[0] < run[0]][-1:] + [part for part in parts if part[0] > run[0]][:1]
        if gaps[run].mean() > _HOLE_RATIO * max((gaps[part].mean() for part in around), default=usual):
            return int(run[0])
    return None
