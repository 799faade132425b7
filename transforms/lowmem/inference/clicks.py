"""From a caller's clicks, which go by name, to a model's classes and the labels of its mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lowmem.errors import LowmemError
from lowmem.preprocessing.clicks import NO_CLICKS, Clicks
from lowmem.preprocessing.orientation import Orientation
from lowmem.settings.schema import RunSettings
from lowmem.utils.label_names import name_key
from lowmem.volumes.labels import class_named, listing
from lowmem.volumes.volume import Volume

BACKGROUND = "background"
NamedClicks = dict[str, np.ndarray]  # (N, 3) voxels in RAS order


def named_clicks(clicks: Mapping[str, Sequence[Sequence[float]]], scan: Volume) -> NamedClicks:
    """From `[i, j, k]` voxel indices of the file."""
    named, shape = {}, scan.geometry.shape
    for name, points in clicks.items():
        try:
            voxels = np.rint(np.array(points, float).reshape(len(points), 3))
        except (TypeError, ValueError, OverflowError):
            message = f"The clicks of {name} cannot be {points!r}: give a list of voxel indices, as in [[i, j, k]]."
            raise LowmemError(message) from None
        if not (is_inside := ((voxels >= 0) & (voxels < shape)).all(axis=1)).all():
            raise LowmemError(
                f"The click {list(points[is_inside.argmin()])} of {name} lies outside {scan.path.name}, which has "
                f"{'x'.join(map(str, shape))} voxels. Move or delete it."
            )
        named[name] = Orientation.of(scan.geometry, "file").points_to_ras(voxels.astype(int))
    return named


@dataclass(frozen=True)
class Prompt:
    clicks: Clicks
    labels: dict[str, int]  # of the mask, in its order, with their declared values
    numbers: list[int]  # for each class that the model gives, its label's place in `labels` from 1, or else 0

    @classmethod
    def of(cls, named: NamedClicks, settings: RunSettings, model: str) -> "Prompt":
        organs = [name for name in named if name_key(name) != BACKGROUND]
        if settings.clicks == "none" and any(map(len, named.values())):
            raise LowmemError(f"Model {model!r} takes no clicks. Train it with the setting clicks=labels.")
        if settings.is_cropped and not any(len(named[name]) for name in organs):
            raise LowmemError(f"Model {model!r} needs a click inside what it is to segment.")
        if settings.clicks == "object":
            if len(organs) > 1:
                raise LowmemError(f"Model {model!r} segments one object at a time, not {listing(organs)}.")
            value = [1, *settings.labels.values()][class_named(organs[0], settings.labels)]
            return cls(_joined(named, {organs[0]: 1}), {organs[0]: value}, [0, 1])

        classes = {name: class_named(name, settings.labels) for name in organs}
        if unknown := [name for name in organs if len(named[name]) and not classes[name]]:
            raise LowmemError(
                f"Model {model!r} has no label {listing(unknown)}. Click on one of: {listing(settings.labels, 30)}."
            )
        clicks, labels = _joined(named, classes), settings.labels
        if settings.clicks == "centre":
            clicks = clicks[clicks.classes > 0]
            labels = {name: labels[name] for name, n in settings.class_numbers.items() if n in classes.values()}
        if settings.merged:
            return cls(clicks, {settings.merged: 1}, [0] + [1] * len(settings.labels))
        places = {name: number for number, name in enumerate(labels, start=1)}
        return cls(clicks, dict(labels), [0, *(places.get(name, 0) for name in settings.labels)])


def _joined(named: NamedClicks, classes: Mapping[str, int]) -> Clicks:
    return sum(
        (Clicks(np.full(len(voxels), classes.get(name, 0)), voxels) for name, voxels in named.items()), NO_CLICKS
    )
